//! Finds the pictures in a set that would harm a run. `docs/performance.md` has how the thresholds
//! were measured.

use std::cmp::Reverse;

use image::{RgbImage, imageops};
use rayon::prelude::*;

use super::blur;
use super::dinov2::Features;
use super::likeness::median;
use super::overlay::{self, Thumbnail};
use crate::data::picture;

/// Blur is measured with the longer side at most this, as finer detail is mostly lost in training.
const BLUR_SIDE: usize = 512;
const BLURRED_ABOVE: f32 = 1.4;
/// A picture's nearest few by their features are laid over it, if they are at least this near.
const NEIGHBOURS: usize = 8;
const MIN_COSINE: f32 = 0.7;
const DUPLICATE_ABOVE: f32 = 0.9;
/// A stranger's nearest picture is at less than this share of the usual cosine. A set has strangers
/// only if it has so many distinct pictures, and if those are usually this near to one another.
const STRANGER_BELOW: f32 = 0.5;
const MIN_PICTURES: usize = 4;
const MIN_USUAL: f32 = 0.4;

/// What is kept of a picture.
pub struct Inspected {
    features: Features,
    thumbnail: Thumbnail,
    blur: f32,
    pixels: u64,
    file_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// It is a lesser copy of the picture of this number.
    NearDuplicate { of: usize, cosine: f32 },
    /// Its `cosine` with the nearest other picture is far below the `usual` one.
    Stranger { cosine: f32, usual: f32 },
    /// The blur's deviation in pixels, with the picture at most 512 px long.
    Blurred { width: f32 },
}

impl Inspected {
    /// The host memory of one, beside its features.
    pub const BYTES: u64 = (size_of::<Self>() + overlay::SIDE.pow(2) + 16 * NEIGHBOURS) as u64;

    pub fn new(picture: RgbImage, features: Features, file_bytes: u64) -> Self {
        let pixels = u64::from(picture.width()) * u64::from(picture.height());
        let grey = imageops::grayscale(&picture::at_most(picture, BLUR_SIDE));
        Self {
            features,
            thumbnail: Thumbnail::new(&grey),
            blur: blur::width(&grey),
            pixels,
            file_bytes,
        }
    }

    fn is_blurred(&self) -> bool {
        self.blur > BLURRED_ABOVE
    }
}

/// What is wrong with each picture.
pub fn vet(pictures: &[Inspected]) -> Vec<Vec<Finding>> {
    let originals = originals(pictures);
    let distinct = Vec::from_iter((0..pictures.len()).filter(|index| originals[*index] == *index));
    let nearest_other = |index: &usize| {
        let others = distinct.iter().filter(|other| *other != index);
        let cosines =
            others.map(|other| pictures[*index].features.cosine(&pictures[*other].features));
        cosines.fold(-1.0, f32::max)
    };
    let nearest: Vec<f32> = distinct.par_iter().map(nearest_other).collect();
    let usual = (distinct.len() >= MIN_PICTURES).then(|| median(nearest.clone()));
    let usual = usual.filter(|usual| *usual >= MIN_USUAL);

    let findings = |(index, (picture, &of)): (usize, (&Inspected, &usize))| {
        let of_likeness = match distinct.binary_search(&index) {
            Ok(place) => usual
                .filter(|usual| nearest[place] < STRANGER_BELOW * usual)
                .map(|usual| Finding::Stranger { cosine: nearest[place], usual }),
            Err(_) => {
                let cosine = picture.features.cosine(&pictures[of].features);
                Some(Finding::NearDuplicate { of, cosine })
            }
        };
        let blurred = picture.is_blurred().then_some(Finding::Blurred { width: picture.blur });
        of_likeness.into_iter().chain(blurred).collect()
    };
    pictures.iter().zip(&originals).enumerate().map(findings).collect()
}

/// For each picture, the best of its copies: a sharp one, with the most pixels, in the largest file.
fn originals(pictures: &[Inspected]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..pictures.len());
    order.sort_by_key(|index| {
        let picture = &pictures[*index];
        (picture.is_blurred(), Reverse((picture.pixels, picture.file_bytes)))
    });
    let better_copy = |(place, index): (usize, &usize)| {
        let picture = &pictures[*index];
        let cosine = |other: &usize| (picture.features.cosine(&pictures[*other].features), *other);
        let near = order[..place].iter().map(cosine).filter(|(cosine, _)| *cosine >= MIN_COSINE);
        let mut near = Vec::from_iter(near);
        near.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut candidates = near.into_iter().take(NEIGHBOURS).map(|(_, other)| other);
        candidates.find(|other| {
            pictures[*other].thumbnail.agreement(&picture.thumbnail) > DUPLICATE_ABOVE
        })
    };
    let better: Vec<_> = order.par_iter().enumerate().map(better_copy).collect();

    let mut originals = vec![0; pictures.len()];
    for (index, better) in order.into_iter().zip(better) {
        originals[index] = better.map_or(index, |better| originals[better]);
    }
    originals
}
