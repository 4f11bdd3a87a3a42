//! How a reference is sized, and which part of it goes with each crop of its picture.

use super::buckets::{Buckets, covering};
use super::item::{Augmentation, Item};
use super::picture;
use crate::config::{MAX_SIDE, Pictures, ReferenceFit};
use crate::models::Size;

/// The area to which diffusers and ai-toolkit shrink a reference.
pub const USUAL_AREA: usize = 1024 * 1024;

/// How one folder's references are sized.
pub struct Sizing<'a> {
    pub options: &'a Pictures,
    pub buckets: &'a Buckets,
    pub side_multiple: usize,
}

impl Sizing<'_> {
    /// The bucket of a reference of `size` for `picture`, and the size that it is scaled to before
    /// that is cut from it.
    pub fn fit(&self, size: Size, picture: &Item) -> (Size, Size) {
        let is_aligned = picture::has_shape(size, picture.size);
        // What is left of it once it is cropped as its picture is.
        let cropped =
            [0, 1].map(|axis| rescaled(size[axis], picture.bucket[axis], picture.scaled[axis]));
        let (shown, shape) = if is_aligned { (cropped, picture.bucket) } else { (size, size) };
        let given = self.options.reference_resolution.map(area);

        let bucket = match (self.options.reference_fit, given) {
            (ReferenceFit::Auto, None) if !is_aligned => return self.buckets.fit(size),
            (ReferenceFit::Auto, None) | (ReferenceFit::Bucket, _) => picture.bucket,
            (ReferenceFit::Auto | ReferenceFit::Area, _) => {
                trimmed(at_area(shape, given.unwrap_or(area(picture.bucket))), self.side_multiple)
            }
            (ReferenceFit::Own, _) => {
                let fitted = capped(shown, given.unwrap_or(USUAL_AREA), self.side_multiple);
                if !is_aligned {
                    return fitted;
                }
                fitted.0
            }
        };
        let like_picture =
            [0, 1].map(|axis| rescaled(picture.scaled[axis], bucket[axis], picture.bucket[axis]));
        (bucket, if is_aligned { like_picture } else { covering(size, bucket) })
    }
}

/// As diffusers fits a reference: shrunk if it has more than `max_area` pixels, and then cropped to
/// multiples. It gives the bucket, and the size that is cut from.
pub fn capped(size: Size, max_area: usize, side_multiple: usize) -> (Size, Size) {
    let scaled = if area(size) > max_area { at_area(size, max_area) } else { size };
    let bucket = trimmed(scaled, side_multiple);
    let covers = scaled[0] >= bucket[0] && scaled[1] >= bucket[1];
    (bucket, if covers { scaled } else { covering(size, bucket) })
}

fn at_area([height, width]: Size, area: usize) -> Size {
    [area * height / width, area * width / height].map(usize::isqrt)
}

fn trimmed(size: Size, side_multiple: usize) -> Size {
    size.map(|side| (side.min(MAX_SIDE) / side_multiple).max(2) * side_multiple)
}

fn area([height, width]: Size) -> usize {
    height * width
}

/// `length` times `to` ÷ `from`, rounded.
fn rescaled(length: usize, to: usize, from: usize) -> usize {
    ((length * to + from / 2) / from).max(1)
}

impl Item {
    /// It and then its references.
    pub fn with_references(&self) -> impl Iterator<Item = &Self> + Clone {
        [self].into_iter().chain(&self.references)
    }

    pub fn reference_buckets(&self) -> Vec<Size> {
        self.references.iter().map(|reference| reference.bucket).collect()
    }

    /// The hashes of its references' files, one after another.
    pub fn reference_digests(&self) -> Vec<u8> {
        self.references.iter().flat_map(|reference| reference.digest).collect()
    }

    /// Each reference as it goes with this use of the picture. All are mirrored along with it, and
    /// those that have its shape are cropped along with it too.
    pub fn reference_views(
        &self,
        augmentation: Augmentation,
    ) -> impl Iterator<Item = (&Self, Augmentation)> {
        let is_centred = augmentation.crop == self.centre_crop().crop;
        self.references.iter().map(move |reference| {
            let along = |axis: usize| {
                augmentation.crop[axis] * reference.excess()[axis] / self.excess()[axis].max(1)
            };
            let follows = !is_centred && picture::has_shape(reference.size, self.size);
            let crop = if follows { [0, 1].map(along) } else { reference.centre_crop().crop };
            (reference, Augmentation { crop, ..augmentation })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FITS: [ReferenceFit; 4] =
        [ReferenceFit::Auto, ReferenceFit::Bucket, ReferenceFit::Area, ReferenceFit::Own];

    /// A picture at a resolution of 512, with one reference.
    fn pair(size: Size, reference: Size, fit: ReferenceFit, side: Option<usize>) -> Item {
        let reference_resolution = side.map(|side| [side; 2]);
        let options = Pictures { reference_fit: fit, reference_resolution, ..Pictures::default() };
        let buckets = Buckets::new(&options, 512, 16).unwrap();
        let (bucket, scaled) = buckets.fit(size);
        let mut item = Item { size, scaled, bucket, ..Item::default() };
        let sizing = Sizing { options: &options, buckets: &buckets, side_multiple: 16 };
        let (bucket, scaled) = sizing.fit(reference, &item);
        item.references.push(Item { size: reference, scaled, bucket, ..Item::default() });
        item
    }

    #[test]
    fn each_fit_gives_its_size() {
        use ReferenceFit::{Area, Auto, Bucket, Own};
        for (reference, fit, side, expected) in [
            ([100, 100], Auto, None, [512, 512]),
            ([1500, 2000], Auto, None, [448, 576]),
            ([1500, 2000], Auto, Some(256), [208, 288]),
            ([1500, 2000], Bucket, None, [512, 512]),
            ([1500, 2000], Area, None, [432, 576]),
            ([30, 40], Area, Some(1024), [880, 1168]),
            ([1500, 2000], Own, None, [880, 1168]),
            ([1500, 2000], Own, Some(4096), [1488, 2000]),
            ([300, 410], Own, None, [288, 400]),
            ([2000, 2000], Own, None, [1024, 1024]),
        ] {
            let item = pair([900, 900], reference, fit, side);
            assert_eq!(item.reference_buckets(), [expected], "{reference:?} {fit:?} {side:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]

        #[test]
        fn any_reference_covers_a_bucket_that_a_model_can_take(
            powers in [0.0..13.0f64, 0.0..13.0f64, 0.0..13.0f64, 0.0..13.0f64],
            (fit, is_alike) in (prop::sample::select(&FITS[..]), any::<bool>()),
        ) {
            let [a, b, c, d] = powers.map(|power| power.exp2() as usize);
            let item = pair([a, b], if is_alike { [a, b] } else { [c, d] }, fit, None);
            let Item { scaled, bucket, .. } = item.references[0];
            for axis in 0..2 {
                prop_assert!(bucket[axis] % 16 == 0 && (32..=MAX_SIDE).contains(&bucket[axis]));
                prop_assert!(scaled[axis] >= bucket[axis]);
            }
        }

        #[test]
        fn a_reference_of_its_pictures_shape_shows_the_same_part_at_any_crop(
            (size, times) in ([300..1500usize, 300..1500usize], 1..4usize),
            (fit, share) in (prop::sample::select(&FITS[..]), 0.0..=1.0f64),
        ) {
            let item = pair(size, size.map(|side| side * times), fit, None);
            let crop = item.excess().map(|excess| (excess as f64 * share) as usize);
            let view = Augmentation { crop, flipped: true };
            let (reference, its_view) = item.reference_views(view).next().unwrap();
            prop_assert!(its_view.flipped);
            for (axis, edge) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let place = |item: &Item, view: Augmentation| {
                    (view.crop[axis] + edge * item.bucket[axis]) as f64 / item.scaled[axis] as f64
                };
                let pixels = reference.scaled[axis].min(item.scaled[axis]) as f64;
                prop_assert!((place(&item, view) - place(reference, its_view)).abs() * pixels < 2.0);
            }
        }
    }
}
