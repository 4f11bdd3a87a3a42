//! The pictures that a model is shown while it draws.

use std::path::Path;
use std::sync::Arc;

use image::RgbImage;

use crate::data::{Item, picture, reference};
use crate::error::{Error, Result};
use crate::families::{self, Architecture};
use crate::models::{Reference, Size};

/// A reference, fitted for the model. Clones share its pixels.
#[derive(Clone)]
pub struct Fitted {
    pub pixels: Arc<RgbImage>,
    /// The most memory that it took on its way from its file.
    pub decoding_bytes: u64,
}

impl Fitted {
    /// Reads a picture, and shrinks it if it has more than `max_area` pixels.
    pub fn read(path: &Path, max_area: usize, architecture: &Architecture) -> Result<Self> {
        let unusable = |flaw| Error::file(path, flaw, "give a picture as the reference");
        let header = picture::header(path).map_err(unusable)?;
        let (bucket, scaled) =
            reference::capped(header.size, max_area, architecture.side_multiple());
        let crop = Item { scaled, bucket, ..Item::default() }.centre_crop().crop;
        let colours = picture::open(path).map_err(unusable)?;
        Ok(Self {
            pixels: picture::fit(&colours, scaled, bucket, crop).into(),
            decoding_bytes: header.fitting_bytes(scaled, bucket),
        })
    }

    pub fn size(&self) -> Size {
        [self.pixels.height(), self.pixels.width()].map(|side| side as usize)
    }
}

/// The host memory for `references`: their pixels, their latents, and reading the largest.
pub fn memory_bytes<'a>(
    references: impl Iterator<Item = &'a Fitted> + Clone,
    architecture: &Architecture,
) -> u64 {
    let each = |fitted: &Fitted| fitted.pixels.len() + 4 * architecture.latents(fitted.size());
    let decoding = references.clone().map(|fitted| fitted.decoding_bytes).max().unwrap_or(0);
    references.map(each).sum::<usize>() as u64 + decoding
}

/// What the denoiser is shown of a picture of `size`, whose encoding is `moments`.
pub fn of_moments(architecture: &Architecture, size: Size, moments: &[f32]) -> Reference {
    let channels = architecture.vae.channels;
    let means = moments.chunks(2 * channels).flat_map(|cell| &cell[..channels]);
    Reference { size, latents: means.copied().collect() }
}

/// Refuses `what` unless the model takes references.
pub fn check_taken(architecture: &Architecture, what: &str) -> Result {
    if architecture.networks.takes_references() {
        return Ok(());
    }
    Err(Error::input(
        format!("{what} is not for {}, which takes no references", architecture.name()),
        format!("leave it out, or use {}", families::editors()),
    ))
}
