//! Published networks that look at pictures: SmolVLM writes sentences, the WD tagger gives tags, and
//! DINOv2's features tell how alike pictures are. One vision transformer serves them all.

mod blur;
mod decoder;
mod dinov2;
mod encoder;
mod files;
mod likeness;
mod overlay;
mod smolvlm;
mod tagger;
mod vetting;

pub use self::decoder::Decoder;
pub use self::dinov2::{Dinov2, Embedder, Features};
pub use self::encoder::Encoder;
pub use self::files::{Kind, Network, Source};
pub use self::likeness::{Gallery, Score};
pub use self::smolvlm::{SmolVlm, Tiling};
pub use self::tagger::{Tagger, Thresholds};
pub use self::vetting::{Finding, Inspected, vet};
