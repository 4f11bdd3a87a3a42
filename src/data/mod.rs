//! Pictures, captions, buckets, and the cache of their encodings.

mod buckets;
mod cache;
pub mod caption;
mod colour;
mod dataset;
pub mod depth;
mod item;
mod listing;
mod metadata;
pub mod picture;
mod reader;

pub use cache::{Cache, Key, Passing};
pub use dataset::Dataset;
pub use item::{Item, Mask, View};
pub use listing::Listing;
pub use reader::Reader;

/// A picture's height and width, in pixels.
pub type Size = [usize; 2];
