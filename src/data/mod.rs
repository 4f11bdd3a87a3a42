//! Pictures, captions, buckets, and the cache of their encodings.

mod buckets;
mod cache;
mod caption;
mod folder;
pub mod picture;

pub use buckets::Buckets;
pub use cache::{Cache, Key};
pub use folder::{Dataset, Item, list};

/// A picture's height and width, in pixels.
pub type Size = [usize; 2];
