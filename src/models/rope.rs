//! The angles of the rotary position embedding (Su et al., 2021), along one axis or several.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::inputs::InputTensor;

/// A token's coordinates. Those beyond a [`Rope`]'s axes are not read.
pub type Position = [usize; 4];

#[derive(Clone, Debug)]
pub struct Rope {
    /// For each axis, the channels of a head that it rotates, and the base θ of their wavelengths.
    pub axes: Vec<(usize, f64)>,
}

impl Rope {
    pub fn new(axes: &[usize], theta: f64) -> Self {
        Self { axes: axes.iter().map(|channels| (*channels, theta)).collect() }
    }

    /// The same shares of a head of another size.
    pub fn resized(&self, head_size: usize) -> Self {
        let share =
            |(channels, theta): &(usize, f64)| (channels * head_size / self.head_size(), *theta);
        Self { axes: self.axes.iter().map(share).collect() }
    }

    pub fn head_size(&self) -> usize {
        self.axes.iter().map(|(channels, _)| channels).sum()
    }

    /// Whether it has a pair for every two channels of a head of this size.
    pub fn fits(&self, head_size: usize) -> bool {
        let is_sound =
            |(channels, theta): &(usize, f64)| channels.is_multiple_of(2) && *theta > 0.0;
        head_size > 0 && self.head_size() == head_size && self.axes.iter().all(is_sound)
    }

    /// [tokens, D] for the whole batch: each pair of channels' cosine and sine.
    pub fn input(&self, positions: impl IntoIterator<Item = Position>) -> InputTensor<'static> {
        let positions = Vec::from_iter(positions);
        let rope = self.clone();
        let shape = [positions.len(), self.head_size()];
        InputTensor::new(&shape, move |_, _| rope.table(&positions)).in_f32().shared()
    }

    /// The same for a text, whose tokens are counted along the first axis.
    pub fn in_order(&self, tokens: usize) -> InputTensor<'static> {
        self.input((0..tokens).map(|token| [token, 0, 0, 0]))
    }

    /// What [`Self::in_order`] holds for some of a text's tokens.
    pub fn angles(&self, tokens: Range<usize>) -> Vec<f32> {
        self.table(&Vec::from_iter(tokens.map(|token| [token, 0, 0, 0])))
    }

    fn table(&self, positions: &[Position]) -> Vec<f32> {
        let along = |(axis, &(channels, theta)): (usize, &(usize, f64))| -> HashMap<_, Vec<f32>> {
            let pair = |place: usize, i: usize| {
                let frequency = theta.powf(-2.0 * i as f64 / channels as f64);
                let (sin, cos) = (place as f64 * frequency).sin_cos();
                [cos as f32, sin as f32]
            };
            let places = BTreeSet::from_iter(positions.iter().map(|position| position[axis]));
            let pairs = |place| (place, (0..channels / 2).flat_map(|i| pair(place, i)).collect());
            places.into_iter().map(pairs).collect()
        };
        let axes = Vec::from_iter(self.axes.iter().enumerate().map(along));
        let mut table = Vec::with_capacity(positions.len() * self.head_size());
        for position in positions {
            axes.iter().zip(position).for_each(|(axis, place)| table.extend(&axis[place]));
        }
        table
    }
}
