//! How like the training pictures another picture is, and whether it copies one of them.

use super::dinov2::Features;

/// The least and the most that the limit for copying may be. Below the first, the nearest picture
/// shows only the same kind of thing. Above the second, the pictures are near-duplicates of each other.
const COPYING_LIMITS: (f32, f32) = (0.85, 0.97);
/// So many pictures, evenly spread, tell how near the pictures are to each other.
const PROBES: usize = 256;

/// The training pictures.
pub struct Gallery {
    /// Never empty.
    features: Vec<Features>,
    /// A picture that is nearer than this to one of them copies it. It is the median of how near
    /// each comes to another, as a new picture of the subject would come about that near.
    pub copying_limit: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The mean cosine with the training pictures, which is DreamBooth's DINO score (Ruiz et al., 2023).
    pub likeness: f32,
    /// The greatest cosine with any one of them, and its number.
    pub copying: f32,
    pub nearest: usize,
}

impl Gallery {
    pub fn new(features: Vec<Features>) -> Self {
        let nearest_other = |(index, own): (usize, &Features)| {
            let others = features.iter().enumerate().filter(|(other, _)| *other != index);
            others.map(|(_, other)| own.cosine(other)).fold(-1.0, f32::max)
        };
        let probes = features.iter().enumerate().step_by(features.len().div_ceil(PROBES));
        let usual = median(probes.map(nearest_other).collect());
        Self { copying_limit: usual.clamp(COPYING_LIMITS.0, COPYING_LIMITS.1), features }
    }

    pub fn score(&self, picture: &Features) -> Score {
        let cosines = Vec::from_iter(self.features.iter().map(|own| own.cosine(picture)));
        let likeness = cosines.iter().sum::<f32>() / cosines.len() as f32;
        let nearest = cosines.into_iter().enumerate().min_by(|(_, a), (_, b)| b.total_cmp(a));
        let (nearest, copying) = nearest.expect("a gallery has a picture");
        Score { likeness, copying, nearest }
    }
}

impl Score {
    /// That of several pictures: their mean likeness, and the copying of the one that copies most.
    pub fn of_all(scores: &[Self]) -> Option<Self> {
        let likeness = scores.iter().map(|score| score.likeness).sum::<f32>() / scores.len() as f32;
        let nearest = scores.iter().max_by(|a, b| a.copying.total_cmp(&b.copying))?;
        Some(Self { likeness, ..*nearest })
    }
}

/// Of an even number, the greater of the middle two.
pub(super) fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(degrees: f32) -> Features {
        let (sin, cos) = degrees.to_radians().sin_cos();
        Features::new(vec![3.0 * cos, 3.0 * sin])
    }

    #[test]
    fn likeness_is_a_mean_and_copying_a_maximum() {
        let gallery = Gallery::new([0.0, 60.0, 90.0].map(at).into());
        let [first, second] = [0.0, 120.0].map(|degrees| gallery.score(&at(degrees)));
        let all = Score::of_all(&[second, first]).unwrap();
        let half_root = 0.75f32.sqrt();
        let found = [first.likeness, first.copying, second.copying, all.likeness, all.copying];
        let expected = [0.5, 1.0, half_root, (0.5 + half_root / 3.0) / 2.0, 1.0];
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?}");
        assert_eq!([first.nearest, second.nearest, all.nearest], [0, 2, 0]);
    }

    #[test]
    fn the_limit_is_how_near_the_pictures_are_to_each_other_within_bounds() {
        let limit = |all: &[f32]| Gallery::new(all.iter().copied().map(at).collect()).copying_limit;
        assert!((limit(&[0.0, 20.0, 40.0, 130.0]) - 20f32.to_radians().cos()).abs() < 1e-6);
        assert_eq!([limit(&[0.0]), limit(&[0.0, 90.0]), limit(&[0.0, 1.0])], [0.85, 0.85, 0.97]);
    }
}
