//! The sizes that a task is planned for.

use std::collections::{BTreeMap, BTreeSet};

use crate::models::Size;

/// The size of a picture and those of its references, in pixels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub size: Size,
    pub references: Vec<Size>,
    /// The tokens of its text, if that is not as long as a text can be.
    pub text: Option<usize>,
}

impl From<Size> for Shape {
    fn from(size: Size) -> Self {
        Self::new(size, Vec::new())
    }
}

impl Shape {
    /// With the longest text.
    pub fn new(size: Size, references: Vec<Size>) -> Self {
        Self { size, references, text: None }
    }

    /// The pixels of the picture and of its references.
    pub fn area(&self) -> usize {
        self.references.iter().chain([&self.size]).map(|[height, width]| height * width).sum()
    }

    /// The whole area, and the picture's own.
    pub fn areas(&self) -> (usize, usize) {
        (self.area(), self.size[0] * self.size[1])
    }

    /// The shapes that stand for `all` in the denoiser. It takes a picture and its references as
    /// one row of tokens, so of those with references only one is needed for each pair of areas.
    /// The largest of those come last.
    pub fn for_denoiser(all: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut plain = BTreeSet::new();
        let mut by_areas = BTreeMap::new();
        for shape in all {
            if shape.references.is_empty() {
                plain.insert(shape);
            } else {
                by_areas.insert(shape.areas(), shape);
            }
        }
        plain.into_iter().chain(by_areas.into_values()).collect()
    }

    /// `shapes`, after the same with texts of the `shorter` lengths. Smaller tensors take other
    /// kernels, and may leave other gaps in memory.
    pub fn with_texts(shapes: &[Self], shorter: &[usize]) -> Vec<Self> {
        let with_each = |shape: &Self| {
            Vec::from_iter(shorter.iter().map(|&text| Self { text: Some(text), ..shape.clone() }))
        };
        // Texts vary in length only beside a row of tokens.
        let by_areas = BTreeMap::from_iter(shapes.iter().map(|shape| (shape.areas(), shape)));
        by_areas.into_values().flat_map(with_each).chain(shapes.iter().cloned()).collect()
    }

    /// The shapes that stand for these pictures and references in the VAE, which takes each alone.
    pub fn for_encoder(pictures: &[Size], references: impl Iterator<Item = Size>) -> Vec<Self> {
        let others = references.filter(|size| !pictures.contains(size));
        let mut others = Vec::from_iter(BTreeSet::from_iter(others).into_iter().map(Self::from));
        others.sort_by_key(Self::area);
        pictures.iter().copied().map(Self::from).chain(others).collect()
    }
}
