//! Pictures, captions, buckets, and the cache of their encodings.

pub mod archive;
mod buckets;
mod byproducts;
mod cache;
pub mod caption;
pub mod choices;
mod colour;
mod dataset;
pub mod depth;
mod footprint;
#[cfg(test)]
mod footprint_tests;
mod item;
mod layout;
mod listing;
mod loader;
mod metadata;
mod order;
mod pairing;
mod partners;
pub mod picture;
mod reader;
pub mod reference;
mod released;
pub mod table;
mod tags;
mod tally;
mod written;

pub use self::buckets::{DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE};
pub use self::byproducts::is_picture;
pub use self::cache::{Cache, Key, TemporaryCache};
pub use self::dataset::Dataset;
pub use self::depth::DepthMap;
pub use self::item::{Augmentation, Item, Mask};
pub use self::listing::{Listing, is_hidden, is_list};
pub use self::loader::{BatchItem, Loader, SampleGenerator};
pub use self::metadata::named_files;
pub use self::reader::Reader;
pub use self::tally::{LeftOut, Tally};
pub use self::written::{CaptionPlace, caption_places, fold};
