//! The tape, the values that flow in a stage, and the weights that a stage declares.
//!
//! A layer holds only the numbers of its weights. A [`Pass`] supplies the weights themselves, the
//! adapters, and the size above which work must be cut up, so layers and models never know where
//! anything lives.

mod affine;
mod bands;
mod base;
mod frozen;
mod pass;
mod slot;
mod source;
mod storage;
mod tape;
mod weight;

pub use self::affine::Affine;
pub use self::base::Base;
pub use self::pass::{Bindings, Limit, Pass, Var};
pub use self::slot::{AdapterMaths, Kronecker, LowRankBranch, Reached, Slot, Structure};
pub use self::source::{Types, WeightSource};
pub use self::storage::Storage;
pub use self::tape::{Backward, Gradients, Node, Recording};
pub use self::weight::{Form, Part, Scope, Weight};
