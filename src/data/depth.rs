//! Depth maps: reading them, finding their valid pixels, and normalizing them for training.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{DynamicImage, ImageFormat, ImageReader};
use serde::{Deserialize, Serialize};

use super::item::{Augmentation, Item};
use super::picture;
use super::picture::Flaw;
use crate::config::Pictures;
use crate::error::{Error, Result};
use crate::files;
use crate::files::any_path;
use crate::models::Size;

/// Enough for a million pairs.
const MAX_LIST_BYTES: u64 = 256 << 20;

/// A picture's depth map, and how to read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DepthFile {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    unit: f32,
    pub range: [f32; 2],
    /// A hash of the file and of the two above, once that has been verified.
    pub digest: [u8; 32],
}

/// In metres, row by row.
pub struct DepthMap {
    pub size: Size,
    pub metres: Vec<f32>,
    range: [f32; 2],
}

impl DepthFile {
    pub fn new(path: PathBuf, options: &Pictures) -> Self {
        Self { path, unit: options.depth_unit, range: options.depth_range, digest: [0; 32] }
    }

    pub fn hash(&self, bytes: &[u8]) -> [u8; 32] {
        let reading = [self.unit, self.range[0], self.range[1]].map(f32::to_le_bytes);
        blake3::Hasher::new().update(bytes).update(reading.as_flattened()).finalize().into()
    }

    /// The map of a picture of `size`, which it must have the shape of.
    pub fn decode(&self, bytes: &[u8], size: Size) -> Result<DepthMap, Flaw> {
        // This enforces the limit on pixels, so the decoder needs none.
        picture::measure(&self.path)?;
        let mut reader = ImageReader::with_format(Cursor::new(bytes), ImageFormat::Png);
        reader.no_limits();
        let map = match reader.decode() {
            Ok(DynamicImage::ImageLuma16(map)) => map,
            Err(error) if bytes.starts_with(b"\x89PNG") => {
                return Err(format!("is damaged: {error}"));
            }
            _ => return Err("is not a grey PNG of 16 bits".into()),
        };
        picture::check_shape(map.dimensions(), size)?;

        let metres = map.iter().map(|value| f32::from(*value) / self.unit).collect();
        let map = DepthMap {
            size: [map.height(), map.width()].map(|side| side as usize),
            metres,
            range: self.range,
        };
        let [min, max] = self.range;
        match map.metres.iter().any(|metres| map.is_valid(*metres)) {
            true => Ok(map),
            false => Err(format!(
                "has no depth between {min} and {max} m, at {} to the metre",
                self.unit
            )),
        }
    }
}

impl DepthMap {
    pub fn is_valid(&self, metres: f32) -> bool {
        self.range[0] < metres && metres < self.range[1]
    }

    /// The map, scaled, cropped and flipped as the item is. Each pixel takes its nearest, as
    /// interpolating across an edge would give a depth that no surface has.
    pub fn augmented(&self, item: &Item, augmentation: Augmentation) -> Self {
        let [height, width] = item.bucket;
        let nearest = |axis: usize, position: usize| {
            let at = (2 * (augmentation.crop[axis] + position) + 1) * self.size[axis]
                / (2 * item.scaled[axis]);
            at.min(self.size[axis] - 1)
        };
        let pixel = |index: usize| {
            let column =
                if augmentation.flipped { width - 1 - index % width } else { index % width };
            self.metres[nearest(0, index / width) * self.size[1] + nearest(1, column)]
        };
        Self { size: item.bucket, metres: (0..height * width).map(pixel).collect(), ..*self }
    }

    /// As [H, W, 3] for the VAE. The 2% and 98% quantiles of valid depth become −1 and 1.
    pub fn normalized(&self) -> Vec<f32> {
        let mut valid: Vec<_> =
            self.metres.iter().copied().filter(|metres| self.is_valid(*metres)).collect();
        valid.sort_unstable_by(f32::total_cmp);
        let quantile = |fraction: f64| {
            let at = fraction * valid.len().saturating_sub(1) as f64;
            let value = |index: f64| valid.get(index as usize).copied().unwrap_or(0.0);
            let below = value(at.floor());
            let above = value(at.ceil());
            below + at.fract() as f32 * (above - below)
        };
        let near = quantile(0.02);
        let far = quantile(0.98);

        let value = |metres: &f32| {
            [(2.0 * (metres - near) / (far - near).max(1e-6) - 1.0).clamp(-1.0, 1.0); 3]
        };
        self.metres.iter().flat_map(value).collect()
    }

    /// For each square of `side` pixels, 1 if all of them are valid and otherwise 0.
    pub fn valid_cells(&self, side: usize) -> Vec<f32> {
        let [height, width] = self.size;
        let mut cells = vec![1.0; height / side * (width / side)];
        for (index, metres) in self.metres.iter().enumerate() {
            if !self.is_valid(*metres) {
                cells[index / width / side * (width / side) + index % width / side] = 0.0;
            }
        }
        cells
    }
}

/// Each picture and its depth map, from a list of Marigold's whose paths start in `folder`.
pub fn pairs(list: &Path, folder: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let text = files::read_text(list, MAX_LIST_BYTES)?;
    let pair = |(number, line): (usize, &str)| {
        // A third path is a filled map, which is of no use here.
        let mut paths = line.split_whitespace().map(|path| folder.join(path));
        paths.next().zip(paths.next()).ok_or_else(|| {
            Error::file(
                list,
                format!("has no pair in line {number}"),
                "give a picture's path, a space, and its depth map's",
            )
        })
    };
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ramp() -> DepthMap {
        DepthMap {
            size: [4, 26],
            metres: (0..104).map(|metres| metres as f32).collect(),
            range: [0.0, 102.0],
        }
    }

    #[test]
    fn only_valid_depth_sets_the_scale_and_one_invalid_pixel_spoils_its_cell() {
        let values = ramp().normalized();
        assert_eq!(
            [0, 3, 27, 51, 99, 103].map(|index| values[3 * index + 2]),
            [-1.0, -1.0, -0.5, 0.0, 1.0, 1.0]
        );
        assert_eq!(ramp().valid_cells(2), [&[0.0][..], &[1.0; 24], &[0.0]].concat());
    }

    #[test]
    fn a_map_is_scaled_cut_and_mirrored_with_its_picture() {
        let item = Item { scaled: [2, 13], bucket: [1, 3], ..Item::default() };
        let augmented =
            |flipped| ramp().augmented(&item, Augmentation { crop: [1, 2], flipped }).metres;
        assert_eq!([false, true].map(augmented), [[83.0, 85.0, 87.0], [87.0, 85.0, 83.0]]);
    }
}
