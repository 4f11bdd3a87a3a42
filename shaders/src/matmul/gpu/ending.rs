//! What becomes of a finished sum.

use cubecl::prelude::*;

use super::{Job, Launch};
use crate::Tensor;
use crate::gpu::spread;
use crate::gpu::tile::Quad;
use crate::matmul::Matmul;

/// A result that is added to is read through its own argument, as CUDA is promised that no two
/// arguments reach the same memory.
#[derive(CubeType, CubeLaunch)]
pub struct Ending {
    scale: f32,
    biased: u32,
    onto_earlier: u32,
    onto_itself: u32,
}

#[cube]
pub fn write<O: Float>(
    sum: f32,
    bias: &[f32],
    earlier: &[O],
    out: &mut [O],
    cell: usize,
    column: usize,
    ending: &Ending,
) {
    let mut value = sum * ending.scale;
    if ending.biased != 0 {
        value += bias[column];
    }
    if ending.onto_earlier != 0 {
        value += f32::cast_from(earlier[cell]);
    }
    if ending.onto_itself != 0 {
        value += f32::cast_from(out[cell]);
    }
    out[cell] = O::cast_from(value);
}

/// The same for four neighbours. `cell` and `column` count in fours.
#[cube]
pub fn write_quad<O: Float>(
    sums: Quad<f32>,
    bias: &[Quad<f32>],
    earlier: &[Quad<O>],
    out: &mut [Quad<O>],
    cell: usize,
    column: usize,
    ending: &Ending,
) {
    let mut values = sums * Quad::<f32>::cast_from(ending.scale);
    if ending.biased != 0 {
        values += bias[column];
    }
    if ending.onto_earlier != 0 {
        values += Quad::<f32>::cast_from(earlier[cell]);
    }
    if ending.onto_itself != 0 {
        values += Quad::<f32>::cast_from(out[cell]);
    }
    out[cell] = Vector::cast_from(values);
}

/// Adds up the splits in a fixed order, so that a run repeats exactly.
#[cube(launch)]
fn join_splits<O: Float>(
    partial: &[f32],
    bias: &[f32],
    earlier: &[O],
    out: &mut [O],
    ending: &Ending,
    offset: usize,
    splits: usize,
    cells: usize,
    columns: usize,
    #[define(O)] _type: ElemType,
) {
    if ABSOLUTE_POS < cells {
        let mut sum = 0.0f32;
        for split in 0..splits {
            sum += partial[split * cells + ABSOLUTE_POS];
        }
        write::<O>(sum, bias, earlier, out, offset + ABSOLUTE_POS, ABSOLUTE_POS % columns, ending);
    }
}

impl Job<'_> {
    pub(super) fn ending(&self) -> EndingLaunch {
        let Matmul { scale, bias, earlier, .. } = self.matmul;
        EndingLaunch::new(scale, bias.is_some().into(), earlier.is_some().into(), self.adds.into())
    }
}

impl<'a> Launch<'a> {
    /// The job as its main kernel ends it: where the sum is split, with the bare parts.
    pub(super) fn target(&self, job: &Job<'a>) -> Job<'a> {
        let matmul = Matmul { scale: 1.0, bias: None, earlier: None, ..job.matmul };
        self.partial.map_or(*job, |out| Job { matmul, out, offset: 0, adds: false })
    }

    /// Ends a job whose sum was split.
    pub(super) fn join(&self, job: &Job) {
        let (Some(partial), Matmul { b, bias, earlier, .. }) = (self.partial, job.matmul) else {
            return;
        };
        let ((count, dim), optional) =
            (spread(job.matmul.cells()), |own: Option<&Tensor>| partial.arg_of(own));
        join_splits::launch(
            self.card.launch(),
            count,
            dim,
            partial.arg(),
            optional(bias),
            optional(earlier),
            job.out.arg(),
            job.ending(),
            job.offset,
            self.splits,
            job.matmul.cells(),
            b.rows,
            job.out.dtype().elem(),
        );
    }
}
