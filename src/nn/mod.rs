//! The layers that networks are made of, with their gradients: linear, convolution, norms,
//! attention, activations and reshaping.

mod chunks;
mod conv;
mod linear;
mod norm;
mod ops;
mod plain;
mod shapes;
mod table;

pub use self::conv::Conv;
pub use self::linear::Linear;
pub use self::norm::Norm;
pub use self::plain::Declared;
pub use self::table::Table;
