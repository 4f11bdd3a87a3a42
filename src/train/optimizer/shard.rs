//! One rank's part of the trained tensors, and where that lies in the optimizer's whole lists.

use std::ops::Range;

use lorakiln_shaders::optimizer::Prodigy;

use super::TensorShape;
use super::rule::Rule;
use crate::config::{OptimizerKind, OptimizerOptions};

/// Takes some numbers of one shard's, and gives those of every shard, in their order.
pub type Gather<'a> = &'a dyn Fn(&[f64]) -> Vec<f64>;

/// Neighbouring tensors. It never cuts one, as some optimizers need each whole.
#[derive(Clone)]
pub struct Shard {
    pub shapes: Vec<TensorShape>,
    /// Its place in the flat list, and the length of that.
    pub range: Range<usize>,
    pub of: usize,
}

impl Shard {
    pub fn whole(shapes: &[TensorShape]) -> Self {
        let of = shapes.iter().map(|shape| shape.count()).sum();
        Self { shapes: shapes.into(), range: 0..of, of }
    }

    /// About equal ones. A tensor goes to the shard in whose share its middle lies.
    pub fn all(shapes: &[TensorShape], count: usize) -> Vec<Self> {
        let of = Self::whole(shapes).of;
        let mut rest = shapes.iter().peekable();
        let mut end = 0;
        let shard = |number: usize| {
            let start = end;
            let mut shapes = Vec::new();
            while let Some(shape) =
                rest.next_if(|shape| (end + shape.count() / 2) * count < of * number)
            {
                end += shape.count();
                shapes.push(*shape);
            }
            Self { shapes, range: start..end, of }
        };
        (1..=count).map(shard).collect()
    }

    /// What it has of a `part` of the flat list, counted from its own start.
    pub fn within(&self, part: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.range;
        part.start.clamp(start, end) - start..part.end.clamp(start, end) - start
    }

    /// For each of the `shards` and each list but the values, the parts of the whole list that the
    /// shard's own is made of. Every shard has the end of the extra list, which they keep alike.
    pub fn parts(shards: &[Self], options: &OptimizerOptions) -> Vec<[Vec<Range<usize>>; 4]> {
        let mut ends = [0; 3];
        let of_tensors = |shard: &Self| {
            let starts = ends;
            for lengths in shard.shapes.iter().map(|shape| Rule::lengths(options, *shape)) {
                ends = [0, 1, 2].map(|list| ends[list] + lengths[list]);
            }
            [0, 1, 2].map(|list| starts[list]..ends[list])
        };
        let of_tensors = Vec::from_iter(shards.iter().map(of_tensors));
        let parts =
            |(Self { range, of, .. }, [first, second, extra]): (&Self, [Range<usize>; 3])| {
                let mut extra = match options.kind {
                    OptimizerKind::Prodigy => Prodigy::extra_ranges(range.clone(), *of).into(),
                    _ => vec![extra],
                };
                let end = ends[2] + Rule::shared_len(options.kind, *of);
                extra.push(end - Rule::shared_len(options.kind, 0)..end);
                let average = Vec::from_iter(options.keeps_average().then(|| range.clone()));
                [vec![first], vec![second], extra, average]
            };
        shards.iter().zip(of_tensors).map(parts).collect()
    }
}
