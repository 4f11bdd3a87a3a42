//! Turns amounts of cyan, magenta, yellow and black ink into sRGB.

use std::sync::Arc;

use moxcms::{ColorProfile, Layout, Transform16BitExecutor, TransformOptions};

use super::cicp::Converter;
use super::dot;

/// The most that the tables for a usual profile take while they are worked out.
pub const TABLE_BYTES: u64 = 8 << 20;
/// The pixels that are converted at once.
const BATCH: usize = 1024;

pub fn is_profile(bytes: &[u8]) -> bool {
    bytes.get(16..20) == Some(b"CMYK")
}

/// The colours that a profile's inks print.
pub struct Inks {
    /// To ProPhoto RGB. A table to sRGB would be wrong wherever inks come near the edge of its gamut.
    to_wide: Arc<Transform16BitExecutor>,
    /// From that, with the darkest print as black.
    narrowing: Converter,
}

impl Inks {
    /// There is none if the profile is damaged, or is not of inks.
    pub fn new(profile: &[u8]) -> Option<Self> {
        let profile = is_profile(profile).then(|| ColorProfile::new_from_slice(profile))?.ok()?;
        let wide = ColorProfile::new_pro_photo_rgb();
        let options = TransformOptions::default();
        let to_wide =
            profile.create_transform_16bit(Layout::Rgba, &wide, Layout::Rgb, options).ok()?;

        // This is black point compensation, as Photoshop and LittleCMS apply it.
        let mut darkest = [0; 3];
        to_wide.transform(&[u16::MAX; 4], &mut darkest).ok()?;
        let light = |signal: f32| signal.powf(1.8);
        let luminances = wide.rgb_to_xyz_matrix().to_f32().v[1];
        let black = dot(luminances, darkest.map(signal).map(light)).min(0.18);
        let narrowing =
            Converter::from_curve(|signal| (light(signal) - black) / (1.0 - black), &wide);
        Some(Self { to_wide, narrowing })
    }

    /// Replaces each pixel's four inks by three colours. An alpha stays after them.
    pub fn convert(&self, samples: &mut Vec<u8>, has_alpha: bool) {
        replace(samples, has_alpha, |inks, colours| {
            let inks = Vec::from_iter(inks.as_flattened().iter().map(|ink| u16::from(*ink) * 257));
            let mut wide = vec![[0; 3]; colours.len()];
            self.to_wide
                .transform(&inks, wide.as_flattened_mut())
                .expect("both have as many pixels");
            for (colour, wide) in colours.iter_mut().zip(wide) {
                *colour = self.narrowing.to_srgb(wide.map(signal));
            }
        });
    }
}

/// As [`Inks::convert`]. Without a profile, each ink takes away its share of one colour.
pub fn convert(samples: &mut Vec<u8>, has_alpha: bool, profile: Option<&[u8]>) {
    if let Some(inks) = profile.and_then(Inks::new) {
        return inks.convert(samples, has_alpha);
    }
    replace(samples, has_alpha, |inks, colours| {
        for (colour, [cyan, magenta, yellow, black]) in colours.iter_mut().zip(inks) {
            let paper = 1.0 - f32::from(*black) / 255.0;
            *colour = [cyan, magenta, yellow].map(|ink| (f32::from(255 - ink) * paper) as u8);
        }
    });
}

fn signal(value: u16) -> f32 {
    f32::from(value) / 65535.0
}

fn replace(samples: &mut Vec<u8>, has_alpha: bool, print: impl Fn(&[[u8; 4]], &mut [[u8; 3]])) {
    let before = 4 + usize::from(has_alpha);
    let after = before - 1;
    let count = samples.len() / before;
    for first in (0..count).step_by(BATCH) {
        let pixels = first..count.min(first + BATCH);
        let inks =
            pixels.clone().map(|pixel| [0, 1, 2, 3].map(|ink| samples[before * pixel + ink]));
        let mut colours = vec![[0; 3]; pixels.len()];
        print(&Vec::from_iter(inks), &mut colours);
        for (pixel, colour) in pixels.zip(colours) {
            samples[after * pixel..][..3].copy_from_slice(&colour);
            if has_alpha {
                samples[after * pixel + 3] = samples[before * pixel + 4];
            }
        }
    }
    samples.truncate(after * count);
}
