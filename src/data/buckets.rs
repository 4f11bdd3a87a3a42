//! Aspect-ratio buckets, as kohya's trainer makes them.

use super::Size;

/// Sizes of about one area, whose sides lie between 256, or half the resolution if that is less,
/// and twice the resolution.
pub struct Buckets(Vec<Size>);

impl Buckets {
    /// `resolution` is a multiple of `factor`, the side of a latent cell.
    pub fn new(resolution: usize, factor: usize) -> Self {
        // kohya's step of 64, unless that is too coarse for the resolution or does not divide it.
        let mut steps = [64, 32, 16].into_iter().filter(|step| *step >= factor);
        let step = steps
            .find(|step| resolution.is_multiple_of(*step) && resolution >= 8 * step)
            .unwrap_or(factor);
        let (least, most) = (((resolution / 2).min(256) / step).max(1) * step, 2 * resolution);
        let mut sizes = vec![[resolution; 2]];
        for side in (least..=most).step_by(step) {
            let other = most.min(resolution * resolution / side / step * step);
            if other >= least {
                sizes.extend([[side, other], [other, side]]);
            }
        }
        sizes.sort_by_key(|&[height, width]| (width, height));
        sizes.dedup();
        Self(sizes)
    }

    /// The bucket of this very size, or else the first with the nearest ratio.
    pub fn nearest(&self, size: Size) -> Size {
        let ratio = |[height, width]: Size| width as f64 / height as f64;
        let distance = |bucket: &Size| {
            if *bucket == size { -1.0 } else { (ratio(*bucket) - ratio(size)).abs() }
        };
        self.0
            .iter()
            .copied()
            .min_by(|a, b| distance(a).total_cmp(&distance(b)))
            .expect("the square is always there")
    }
}

/// The size to scale a picture to, so that it just covers its bucket.
pub fn covering(size: Size, bucket: Size) -> Size {
    let scale = f64::max(bucket[0] as f64 / size[0] as f64, bucket[1] as f64 / size[1] as f64);
    size.map(|side| (side as f64 * scale).round() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_agree_with_kohyas() {
        assert_eq!([512, 1024].map(|resolution| Buckets::new(resolution, 8).0.len()), [17, 41]);
        for (size, bucket, scaled) in [
            ([3024, 4032], [448, 576], [448, 597]),
            ([1080, 1920], [384, 640], [384, 683]),
            ([1500, 1000], [640, 384], [640, 427]),
            ([200, 300], [384, 640], [427, 640]),
            ([500, 3000], [256, 1024], [256, 1536]),
            ([511, 513], [512, 512], [512, 514]),
        ] {
            assert_eq!(
                (Buckets::new(512, 8).nearest(size), covering(size, bucket)),
                (bucket, scaled)
            );
        }
    }

    #[test]
    fn every_resolution_keeps_its_square_and_no_bucket_is_larger() {
        for resolution in (16..=1280).step_by(8) {
            let buckets = Buckets::new(resolution, 8);
            assert_eq!(buckets.nearest([999, 999]), [resolution; 2]);
            assert!(
                buckets
                    .0
                    .iter()
                    .all(|[h, w]| h * w <= resolution * resolution && h % 8 == 0 && w % 8 == 0)
            );
        }
    }
}
