//! Tells whether two pictures are one photograph, by laying their thumbnails over each other.
//!
//! Features alone cannot: a crop may move them further than a second shot of the same subject does.

use image::GrayImage;
use image::imageops::{self, FilterType};
use lorakiln_shaders::dot;

/// The side of a thumbnail, and of the grid at which two are compared.
pub const SIDE: usize = 48;
const GRID: usize = 24;
/// The most that is cut from one side of either picture, as a share of it.
const MAX_TRIM: f32 = 0.25;
const STEPS: [f32; 5] = [0.08, 0.04, 0.02, 0.01, 0.005];

/// What is cut from the left, the right, the top and the bottom: of the first picture where it is
/// positive, and of the second where it is negative.
type Trims = [f32; 4];

pub struct Thumbnail(GrayImage);

impl Thumbnail {
    pub fn new(grey: &GrayImage) -> Self {
        Self(imageops::resize(grey, SIDE as u32, SIDE as u32, FilterType::Triangle))
    }

    /// The correlation of the two pictures' edges, at the crop where their shades agree best.
    pub fn agreement(&self, other: &Self) -> f32 {
        let views = |trims: Trims| [self.view(trims), other.view(trims.map(|trim| -trim))];
        let tried = |trims: Trims| (correlation(views(trims)), trims);
        let mut best = tried([0.0; 4]);
        for step in STEPS {
            loop {
                let moved = |index: usize| {
                    let mut trims = best.1;
                    trims[index / 2] += if index.is_multiple_of(2) { step } else { -step };
                    (trims[index / 2].abs() <= MAX_TRIM).then(|| tried(trims))
                };
                let next = (0..8).filter_map(moved).max_by(|a, b| a.0.total_cmp(&b.0));
                let Some(next) = next.filter(|next| next.0 > best.0) else { break };
                best = next;
            }
        }
        correlation(views(best.1).map(|shades| edges(&shades)))
    }

    fn view(&self, trims: Trims) -> Vec<f32> {
        let [left, right, top, bottom] = trims.map(|trim| trim.max(0.0));
        // The first of the two pixels around a point of the grid, and the second's weight.
        let place = |index: usize, before: f32, after: f32| {
            let share = before + (index as f32 + 0.5) / GRID as f32 * (1.0 - before - after);
            let at = share * SIDE as f32 - 0.5;
            let first = (at as usize).min(SIDE - 2);
            (first, at - first as f32)
        };
        let shade = |index: usize| {
            let (y, down) = place(index / GRID, top, bottom);
            let (x, across) = place(index % GRID, left, right);
            let [upper, lower] = [y, y + 1].map(|y| {
                let [a, b] = [x, x + 1].map(|x| f32::from(self.0.as_raw()[y * SIDE + x]));
                a + across * (b - a)
            });
            upper + down * (lower - upper)
        };
        (0..GRID * GRID).map(shade).collect()
    }
}

fn edges(shades: &[f32]) -> Vec<f32> {
    let across = shades.chunks(GRID).flat_map(|row| row.iter().zip(&row[1..]));
    across.chain(shades.iter().zip(&shades[GRID..])).map(|(a, b)| b - a).collect()
}

fn correlation(pair: [Vec<f32>; 2]) -> f32 {
    let [a, b] = pair.map(|mut values| {
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        values.iter_mut().for_each(|value| *value -= mean);
        values
    });
    dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt().max(f32::MIN_POSITIVE)
}
