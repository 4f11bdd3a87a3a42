//! Aspect-ratio buckets, as kohya's trainer makes them.

use crate::config::{MAX_SIDE, Pictures, check_side};
use crate::error::{Error, Result};
use crate::models::Size;

/// What a folder's pictures are bucketed for when there is no model to decide it.
pub const DEFAULT_RESOLUTION: usize = 512;
pub const DEFAULT_SIDE_MULTIPLE: usize = 8;

pub enum Buckets {
    /// Sizes of about one area, the nearest of which a picture is scaled to cover.
    Listed(Vec<Size>),
    /// Each picture's own size, if that is within the area, cut to a multiple of the step.
    Native { area: usize, step: usize, min_side: usize },
}

impl Buckets {
    /// Unless the folder says otherwise, sides lie between 256, or half the resolution if that is
    /// less, and twice the resolution. `side_multiple` divides every side.
    pub fn new(options: &Pictures, resolution: usize, side_multiple: usize) -> Result<Self> {
        let [width, height] = options.resolution.unwrap_or([resolution; 2]);
        if !options.buckets {
            for side in [width, height] {
                check_side("the resolution", side, side_multiple)?;
            }
            return Ok(Self::Listed(vec![[height, width]]));
        }

        let area = width * height;
        let side = area.isqrt().max(2 * side_multiple);
        // kohya's step of 64, unless that is too coarse for the resolution or does not divide it.
        let mut steps = [64, 32, 16].into_iter().filter(|step| *step >= side_multiple);
        let default_step = steps
            .find(|step| side.is_multiple_of(*step) && side >= 8 * step)
            .unwrap_or(side_multiple);
        let step = options.bucket_step.unwrap_or(default_step).next_multiple_of(side_multiple);
        if !options.upscale {
            return Ok(Self::Native {
                area,
                step,
                min_side: (2 * side_multiple).next_multiple_of(step),
            });
        }

        let min_side =
            (options.min_bucket_side.unwrap_or((side / 2).min(256)) / step).max(1) * step;
        let max_side = options.max_bucket_side.unwrap_or(2 * side).next_multiple_of(step);
        if !(min_side..=max_side).contains(&side) {
            let message = format!(
                "a resolution of {side} is not among the buckets' sides, {min_side} to {max_side}"
            );
            return Err(Error::input(
                message,
                "change their least or longest side, or add --resolution",
            ));
        }

        let mut sizes = vec![[side / step * step; 2]];
        for side in (min_side..=max_side).step_by(step) {
            let other = max_side.min(area / side / step * step);
            if other >= min_side {
                sizes.extend([[side, other], [other, side]]);
            }
        }
        sizes.sort_by_key(|&[height, width]| (width, height));
        sizes.dedup();
        Ok(Self::Listed(sizes))
    }

    /// A picture's bucket, and the size that it is scaled to before the bucket is cut from it.
    pub fn fit(&self, size: Size) -> (Size, Size) {
        match *self {
            Self::Listed(ref sizes) => {
                let distance = |bucket: &&Size| {
                    if **bucket == size { -1.0 } else { (ratio(**bucket) - ratio(size)).abs() }
                };
                let nearest = sizes.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)));
                let bucket = *nearest.expect("the square is always there");
                (bucket, covering(size, bucket))
            }
            Self::Native { area, step, min_side } => {
                let scaled =
                    if size[0] * size[1] <= area { size } else { shrunk(size, area, step) };
                // A picture that is narrower than any bucket is enlarged, and not dropped.
                let bucket = scaled.map(|side| (side.min(MAX_SIDE) / step * step).max(min_side));
                let covers = scaled[0] >= bucket[0] && scaled[1] >= bucket[1];
                (bucket, if covers { scaled } else { covering(size, bucket) })
            }
        }
    }
}

/// The size to scale a picture to, so that it just covers its bucket.
pub fn covering(size: Size, bucket: Size) -> Size {
    let scale = f64::max(bucket[0] as f64 / size[0] as f64, bucket[1] as f64 / size[1] as f64);
    size.map(|side| (side as f64 * scale).round() as usize)
}

/// `size` shrunk to fit `area`. The side that keeps the aspect ratio better is a multiple of `step`.
fn shrunk(size: Size, area: usize, step: usize) -> Size {
    let ratio = ratio(size);
    let step = step as f64;
    let stepped = |side: f64| (side.round() / step).floor() * step;
    let width = stepped((area as f64 * ratio).sqrt());
    let height = stepped((area as f64 / ratio).sqrt());
    let by_width = (width / stepped(width / ratio) - ratio).abs()
        < (stepped(height * ratio) / height - ratio).abs();
    let by_width = by_width || height == 0.0;
    let size = if by_width { [width / ratio, width] } else { [height, height * ratio] };
    size.map(|side| side.round() as usize)
}

fn ratio([height, width]: Size) -> f64 {
    width as f64 / height as f64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(resolution: usize) -> Vec<Size> {
        let Ok(Buckets::Listed(sizes)) = Buckets::new(&Pictures::default(), resolution, 8) else {
            unreachable!()
        };
        sizes
    }

    /// Each row has widths first: the picture, its resolution and longest side, its bucket and
    /// scaled size, and those two without upscaling.
    #[test]
    fn buckets_agree_with_kohyas() {
        assert_eq!([512, 1024].map(|resolution| listed(resolution).len()), [17, 41]);
        for row in [
            [4032, 3024, 512, 1024, 576, 448, 597, 448, 512, 384, 512, 384],
            [1920, 1080, 512, 1024, 640, 384, 683, 384, 640, 384, 683, 384],
            [1000, 1500, 512, 1024, 384, 640, 427, 640, 384, 576, 384, 576],
            [300, 200, 512, 1024, 640, 384, 640, 427, 256, 192, 300, 200],
            [3000, 500, 512, 1024, 1024, 256, 1536, 256, 1152, 192, 1152, 192],
            [513, 511, 512, 1024, 512, 512, 514, 512, 512, 448, 513, 511],
            [4032, 3024, 1024, 2048, 1152, 896, 1195, 896, 1088, 832, 1109, 832],
            [4032, 3024, 1024, 1024, 1024, 768, 1024, 768, 1088, 832, 1109, 832],
            [1080, 1920, 1024, 2048, 768, 1344, 768, 1365, 768, 1344, 768, 1365],
        ] {
            let size = |at: usize| [row[at + 1], row[at]];
            for (upscale, at) in [(true, 4), (false, 8)] {
                let options =
                    Pictures { max_bucket_side: Some(row[3]), upscale, ..Pictures::default() };
                let fitted = Buckets::new(&options, row[2], 8).unwrap().fit(size(0));
                assert_eq!(fitted, (size(at), size(at + 2)), "{row:?}");
            }
        }
    }

    #[test]
    fn every_resolution_keeps_its_square_and_no_bucket_is_larger() {
        for resolution in (16..=1280).step_by(8) {
            let sizes = listed(resolution);
            assert!(
                sizes
                    .iter()
                    .all(|[h, w]| h * w <= resolution * resolution && h % 8 == 0 && w % 8 == 0)
            );
            assert_eq!(Buckets::Listed(sizes).fit([999, 999]).0, [resolution; 2]);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn any_picture_covers_a_bucket_that_a_model_can_take(
            powers in [0.0..16.0f64, 0.0..16.0f64],
            (steps, upscale) in (2..80usize, any::<bool>()),
        ) {
            let buckets = Buckets::new(&Pictures { upscale, ..Pictures::default() }, 16 * steps, 16).unwrap();
            let (bucket, scaled) = buckets.fit(powers.map(|power| power.exp2() as usize));
            prop_assert!((0..2).all(|axis| bucket[axis] > 0 && bucket[axis] % 16 == 0 && scaled[axis] >= bucket[axis]));
        }
    }
}
