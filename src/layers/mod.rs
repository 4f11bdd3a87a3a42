//! The layers that models are made of, with their gradients.
//!
//! A layer holds only the numbers of its weights. A [`Pass`] supplies the weights themselves, the
//! adapters, and the size above which work must be cut up, so layers and models never know where
//! anything lives.

mod adapters;
mod affine;
mod bands;
mod chunks;
mod conv;
mod dora;
mod frozen;
mod linear;
mod norm;
mod ops;
mod pass;
mod scope;
mod shapes;
mod tape;
mod tuned;

pub use adapters::{Adapters, Choice, Dropout, Module, Slot};
pub use conv::Conv;
pub use frozen::Storage;
pub use linear::Linear;
pub use norm::Norm;
pub use pass::{Bound, Limit, Pass, Var};
pub use scope::{Form, Part, Scope, Weight};
pub use tape::{Recording, Sums};
pub use tuned::Tuned;
