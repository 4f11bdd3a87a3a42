//! One picture of a run, and how it is loaded for training.

use std::path::{Path, PathBuf};

use image::{GrayImage, Luma, RgbImage, imageops};
use serde::{Deserialize, Serialize};

use super::buckets::DEFAULT_RESOLUTION;
use super::depth::{DepthFile, DepthMap};
use super::footprint::Header;
use super::picture;
use crate::error::{Error, Result};
use crate::files::any_path;
use crate::models::Size;

/// A picture that is enlarged by more than this factor counts as upscaled.
const UPSCALED_ABOVE: f64 = 1.05;
/// A picture that loses more than this share of its area counts as heavily cropped.
const HEAVILY_CROPPED_ABOVE: f64 = 0.25;

/// One picture. A run may have hundreds of thousands, so this is kept small.
///
/// A run's state lists its pictures in this form, so a new field needs a `#[serde(default)]`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Item {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub caption: String,
    /// Which of the run's folders it is from.
    pub folder: usize,
    /// How often it is seen in an epoch.
    pub repeats: usize,
    pub size: Size,
    /// What it is scaled to, before its bucket is cut from it.
    pub scaled: Size,
    pub bucket: Size,
    /// A hash of the file, once that has been verified.
    pub digest: [u8; 32],
    pub mask: Option<Box<Mask>>,
    /// The most memory that it and its mask take on their way from their files to its bucket.
    pub decoding_bytes: u64,
    /// Whether the first release gave it or its mask other colours, which a cache may still hold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_recoloured: bool,
    /// What the model is shown beside it. These have no caption, mask or references of their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<Item>,
    /// Where the user has put its crop: see [`super::choices::Choice::crop`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crop: Option<[f32; 2]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mask {
    /// The picture's own transparency.
    Alpha,
    /// The red channel of this file, which has this hash.
    File(#[serde(with = "any_path")] PathBuf, [u8; 32]),
    /// Where this depth map, which is to be learned, is valid.
    Depth(DepthFile),
}

/// The crop and the flip of one use of a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Augmentation {
    /// The pixels cut from the top and from the left of the scaled picture.
    pub crop: Size,
    pub flipped: bool,
}

impl Item {
    /// A picture that belongs to no folder and no run. Only its header is read.
    pub fn alone(path: PathBuf) -> Result<Self, picture::Flaw> {
        let header = picture::header(&path)?;
        let bucket = [DEFAULT_RESOLUTION; 2];
        let mut item = Self { path, size: header.size, scaled: bucket, bucket, ..Self::default() };
        item.forecast_decoding(&header);
        Ok(item)
    }

    /// The factor by which it is scaled.
    pub fn scale(&self) -> f64 {
        self.scaled[1] as f64 / self.size[1] as f64
    }

    /// Whether it is enlarged enough to warn of.
    pub fn is_upscaled(&self) -> bool {
        self.scale() > UPSCALED_ABOVE
    }

    /// The share of its area that is cut away to fit its bucket.
    pub fn cropped_share(&self) -> f64 {
        let area = |[height, width]: Size| (height * width) as f64;
        1.0 - area(self.bucket) / area(self.scaled)
    }

    /// Whether enough is cut away to warn of.
    pub fn is_heavily_cropped(&self) -> bool {
        self.cropped_share() > HEAVILY_CROPPED_ABOVE
    }

    /// How much larger than its bucket it is, once scaled.
    pub fn excess(&self) -> Size {
        [0, 1].map(|axis| self.scaled[axis].saturating_sub(self.bucket[axis]))
    }

    /// The centre crop, without a flip.
    pub fn centre_crop(&self) -> Augmentation {
        Augmentation { crop: self.excess().map(|excess| excess / 2), flipped: false }
    }

    /// The crop that it has unless one is drawn at random, without a flip.
    pub fn fixed_crop(&self) -> Augmentation {
        let Some([left, top]) = self.crop else { return self.centre_crop() };
        let [height, width] = self.excess();
        let cut = |share: f32, excess: usize| (share * excess as f32).round() as usize;
        Augmentation { crop: [cut(top, height), cut(left, width)], flipped: false }
    }

    /// The crop's offset from the top and from the left, after any flip.
    pub fn crop_offset(&self, Augmentation { crop: [top, left], flipped }: Augmentation) -> Size {
        [top, if flipped { self.excess()[1] - left } else { left }]
    }

    /// Works out `decoding_bytes` and `is_recoloured` from the picture's `header` and its mask's.
    pub fn forecast_decoding(&mut self, header: &Header) {
        // A picture whose mask cannot be read is left out before it is loaded.
        let mask_header = self.mask_file().and_then(|path| picture::header(path).ok());
        self.is_recoloured = mask_header.iter().chain([header]).any(|own| own.is_recoloured);
        let mask = match self.mask.as_deref() {
            Some(Mask::File(..)) => {
                mask_header.map(|mask| (mask.file_bytes, mask.mask_bytes(self.scaled, self.bucket)))
            }
            Some(Mask::Depth(file)) => {
                picture::header(&file.path).ok().map(|map| (map.file_bytes, map.depth_bytes()))
            }
            Some(Mask::Alpha) | None => None,
        };
        let (mask_file_bytes, mask_bytes) = mask.unwrap_or_default();
        // Each is decoded while the other's file is held, and the mask while any alpha is too.
        let with_picture = header.fitting_bytes(self.scaled, self.bucket) + mask_file_bytes;
        let with_mask = mask_bytes + header.file_bytes + header.alpha_bytes();
        self.decoding_bytes = with_picture.max(with_mask);
    }

    /// The most memory that loading it takes, while the picture before it is being encoded.
    pub fn loading_bytes(&self) -> u64 {
        // Each of the two has its colours, and a mask or a depth in metres.
        self.decoding_bytes + 2 * (3 + 4) * (self.bucket[0] * self.bucket[1]) as u64
    }

    /// The picture as the trainer sees it, and its mask, both of its bucket's size.
    pub fn load(&self, augmentation: Augmentation) -> Result<(RgbImage, Option<GrayImage>)> {
        let (colours, alpha) = read_again(&self.path, &self.digest)?;
        let mut fitted = picture::fit(&colours, self.scaled, self.bucket, augmentation.crop);
        drop(colours);
        let whole_mask = match self.mask.as_deref() {
            Some(Mask::File(path, digest)) => {
                let (mask, _) = read_again(path, digest)?;
                Some(GrayImage::from_fn(mask.width(), mask.height(), |x, y| {
                    Luma([mask[(x, y)][0]])
                }))
            }
            Some(Mask::Alpha) => alpha,
            Some(Mask::Depth(_)) | None => None,
        };
        let mut mask =
            whole_mask.map(|mask| picture::fit(&mask, self.scaled, self.bucket, augmentation.crop));
        if augmentation.flipped {
            imageops::flip_horizontal_in_place(&mut fitted);
            mask.iter_mut().for_each(imageops::flip_horizontal_in_place);
        }
        Ok((fitted, mask))
    }

    /// Its depth map as the trainer sees it, if it has one.
    pub fn load_depth(&self, augmentation: Augmentation) -> Result<Option<DepthMap>> {
        Ok(self.depth()?.map(|map| map.augmented(self, augmentation)))
    }

    pub fn depth(&self) -> Result<Option<DepthMap>> {
        let Some(Mask::Depth(file)) = self.mask.as_deref() else { return Ok(None) };
        let bytes = picture::read(&file.path).ok().filter(|bytes| file.hash(bytes) == file.digest);
        let map = bytes.and_then(|bytes| file.decode(&bytes, self.size).ok());
        map.map(Some).ok_or_else(|| changed(&file.path))
    }

    /// The picture as its file has it.
    pub fn load_original(&self) -> Result<RgbImage> {
        Ok(read_again(&self.path, &self.digest)?.0)
    }

    pub fn mask_file(&self) -> Option<&Path> {
        let Some(Mask::File(path, _)) = self.mask.as_deref() else { return None };
        Some(path)
    }

    /// Whether its mask file gives none of it any weight. This decodes that file.
    pub fn has_black_mask(&self) -> bool {
        let Some(Mask::File(path, digest)) = self.mask.as_deref() else { return false };
        read_again(path, digest).is_ok_and(|(mask, _)| is_black(&mask))
    }

    /// All that decides its mask.
    pub fn mask_digest(&self) -> &[u8] {
        match self.mask.as_deref() {
            Some(Mask::File(_, digest)) => digest,
            Some(Mask::Depth(file)) => &file.digest,
            Some(Mask::Alpha) => b"alpha",
            None => b"",
        }
    }
}

/// Only a mask's red channel counts.
pub fn is_black(mask: &RgbImage) -> bool {
    mask.pixels().all(|pixel| pixel[0] == 0)
}

fn read_again(path: &Path, digest: &[u8; 32]) -> Result<picture::Decoded> {
    let bytes = picture::read(path).ok().filter(|bytes| blake3::hash(bytes) == *digest);
    let decoded = bytes.and_then(|bytes| picture::decode(&bytes).ok());
    decoded.ok_or_else(|| changed(path))
}

fn changed(path: &Path) -> Error {
    Error::file(path, "has changed since the run started", "run the command again")
}
