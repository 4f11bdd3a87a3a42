//! Names each picture's encoding in the cache.

use crate::checkpoint::Checkpoint;
use crate::data::{Augmentation, Cache, Item, Key};
use crate::error::Result;
use crate::files;

/// The cache, and what names a picture's entry in it.
pub struct PictureCache {
    pub(super) cache: Cache,
    /// A hash of the encoder's weights and settings.
    vae: String,
}

impl PictureCache {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let vae = checkpoint.digest(checkpoint.models.encoder.weights(), |_| usize::MAX);
        Ok(Self {
            cache: Cache::open(&files::cache_folder())?,
            vae: format!("{vae} {:?}", checkpoint.architecture.vae),
        })
    }

    /// Whether the picture has been encoded before, and so can be decoded.
    pub fn knows(&self, item: &Item) -> bool {
        self.cache.has(self.key(item, item.fixed_crop()))
    }

    pub(super) fn key(&self, item: &Item, augmentation: Augmentation) -> Key {
        // Caches on the disk are keyed by this text. Another would have every picture encoded again.
        let Augmentation { crop, flipped } = augmentation;
        let colours = if item.is_recoloured { " recoloured" } else { "" };
        let seen = format!(
            "{:?} {:?} View {{ crop: {crop:?}, flipped: {flipped} }}{colours}",
            item.scaled, item.bucket
        );
        Key::new(&[self.vae.as_bytes(), &item.digest, item.mask_digest(), seen.as_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_picture_whose_colours_were_corrected_is_not_known_by_its_old_encoding() {
        let folder = tempfile::tempdir().unwrap();
        let pictures =
            PictureCache { cache: Cache::open(folder.path()).unwrap(), vae: "vae".into() };
        let old = Item::default();
        pictures.cache.put(pictures.key(&old, old.fixed_crop()), &[1.0]).unwrap();
        assert!(pictures.knows(&old) && !pictures.knows(&Item { is_recoloured: true, ..old }));
    }
}
