//! Latents as a transformer's tokens, each a patch of 2 × 2 cells.

use super::Size;
use super::inputs::{Extent, InputTensor};

/// How a patch's values are laid out.
#[derive(Clone, Copy)]
pub enum PatchOrder {
    /// (channel, row, column)
    ChannelsFirst,
    /// (row, column, channel)
    ChannelsLast,
}

impl PatchOrder {
    /// For each value of the patches, where it lies in latents of [h, w, `channels`].
    pub fn places(self, [height, width]: Size, channels: usize) -> impl Iterator<Item = usize> {
        (0..height * width * channels).map(move |i| {
            let patch = i / 4 / channels;
            let (channel, corner) = match self {
                Self::ChannelsFirst => (i / 4 % channels, i % 4),
                Self::ChannelsLast => (i % channels, i / channels % 4),
            };
            let row = patch / (width / 2) * 2 + corner / 2;
            let column = patch % (width / 2) * 2 + corner % 2;
            (row * width + column) * channels + channel
        })
    }

    /// [B, patches, 4 × `channels`]: the noisy picture's patches, and then each reference's.
    pub fn input(self, count: usize, extent: &Extent, channels: usize) -> InputTensor<'static> {
        let sizes = Vec::from_iter(extent.pictures());
        let shape = [count, extent.all_patches(), 4 * channels];
        InputTensor::new(&shape, move |input, _| {
            let references = input.references.iter().map(|reference| &reference.latents);
            let pictures = [&input.noisy].into_iter().chain(references).zip(&sizes);
            pictures
                .flat_map(|(latents, cells)| self.places(*cells, channels).map(|at| latents[at]))
                .collect()
        })
    }
}

impl Extent {
    /// The noisy picture's patches.
    pub fn patches(&self) -> usize {
        self.cells[0] * self.cells[1] / 4
    }

    /// Those and the references'.
    pub fn all_patches(&self) -> usize {
        self.pictures().map(|[height, width]| height * width / 4).sum()
    }

    /// For each of all the patches: its picture, counted from the noisy one, its row and its column.
    pub fn grid(&self) -> impl Iterator<Item = [usize; 3]> {
        self.pictures().enumerate().flat_map(|(picture, [height, width])| {
            let columns = width / 2;
            (0..height / 2 * columns).map(move |patch| [picture, patch / columns, patch % columns])
        })
    }

    fn pictures(&self) -> impl Iterator<Item = Size> {
        [self.cells].into_iter().chain(self.references.iter().copied())
    }
}
