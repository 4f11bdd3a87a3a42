//! How a HEIF picture is cropped, turned and mirrored once it is decoded.

use image::DynamicImage;

use super::boxes::Fields;
use super::container::Item;
use crate::data::picture::{Flaw, damaged};

#[derive(Clone, Copy)]
pub enum Transform {
    Crop {
        left: u32,
        top: u32,
        width: u32,
        height: u32,
    },
    /// So many quarters, against the clock.
    Turn(u64),
    Mirror {
        is_top_to_bottom: bool,
    },
}

impl Transform {
    /// In the order in which they apply. An item has at most one of each kind.
    pub fn all(item: &Item) -> Result<Vec<Self>, Flaw> {
        let mut size = item.size()?;
        let mut all = Vec::new();
        for (name, mut fields) in item.properties.iter().copied() {
            let step = match &name {
                b"clap" => Self::crop(fields, size)?,
                b"irot" => Self::Turn(fields.number(1)? & 3),
                b"imir" => Self::Mirror { is_top_to_bottom: fields.number(1)? & 1 == 0 },
                _ => continue,
            };
            size = step.size(size);
            all.push(step);
        }
        if all.len() > 3 { Err(damaged("it is turned or cropped twice")) } else { Ok(all) }
    }

    /// The box has the width, the height, and the offsets from the middle, each as a fraction.
    fn crop(mut clap: Fields, (whole_width, whole_height): (u32, u32)) -> Result<Self, Flaw> {
        let mut fraction = || -> Result<f64, Flaw> {
            Ok(f64::from(clap.number(4)? as i32) / clap.number(4)?.max(1) as f64)
        };
        let width = (fraction()?.round() as u32).clamp(1, whole_width);
        let height = (fraction()?.round() as u32).clamp(1, whole_height);
        let start = |offset: f64, spare: u32| ((offset + f64::from(spare) / 2.0) as u32).min(spare);
        let left = start(fraction()?, whole_width - width);
        let top = start(fraction()?, whole_height - height);
        Ok(Self::Crop { left, top, width, height })
    }

    /// What it makes of a width and a height.
    pub fn size(self, (width, height): (u32, u32)) -> (u32, u32) {
        match self {
            Self::Crop { width, height, .. } => (width, height),
            Self::Turn(1 | 3) => (height, width),
            Self::Turn(_) | Self::Mirror { .. } => (width, height),
        }
    }

    pub fn apply(self, picture: DynamicImage) -> DynamicImage {
        match self {
            Self::Crop { left, top, width, height } => picture.crop_imm(left, top, width, height),
            Self::Turn(1) => picture.rotate270(),
            Self::Turn(2) => picture.rotate180(),
            Self::Turn(3) => picture.rotate90(),
            Self::Turn(_) => picture,
            Self::Mirror { is_top_to_bottom: true } => picture.flipv(),
            Self::Mirror { is_top_to_bottom: false } => picture.fliph(),
        }
    }
}
