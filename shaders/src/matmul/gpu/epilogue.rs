//! The epilogue, which scales a finished sum, adds to it and stores it, and the reduction of split-K.

use cubecl::prelude::*;

use super::{Job, Launch};
use crate::Tensor;
use crate::gpu::elementwise_grid;
use crate::gpu::tile::Quad;
use crate::matmul::Matmul;

/// A result that is added to is read through its own argument, as CUDA is promised that no two
/// arguments reach the same memory.
#[derive(CubeType, CubeLaunch)]
pub struct Epilogue {
    scale: f32,
    biased: u32,
    has_addend: u32,
    accumulates: u32,
}

#[cube]
pub fn write<O: Float>(
    sum: f32,
    bias: &[f32],
    addend: &[O],
    out: &mut [O],
    cell: usize,
    column: usize,
    epilogue: &Epilogue,
) {
    let mut value = sum * epilogue.scale;
    if epilogue.biased != 0 {
        value += bias[column];
    }
    if epilogue.has_addend != 0 {
        value += f32::cast_from(addend[cell]);
    }
    if epilogue.accumulates != 0 {
        value += f32::cast_from(out[cell]);
    }
    out[cell] = O::cast_from(value);
}

/// The same for four neighbours. `cell` and `column` count in fours.
#[cube]
pub fn write_quad<O: Float>(
    sums: Quad<f32>,
    bias: &[Quad<f32>],
    addend: &[Quad<O>],
    out: &mut [Quad<O>],
    cell: usize,
    column: usize,
    epilogue: &Epilogue,
) {
    let mut values = sums * Quad::<f32>::cast_from(epilogue.scale);
    if epilogue.biased != 0 {
        values += bias[column];
    }
    if epilogue.has_addend != 0 {
        values += Quad::<f32>::cast_from(addend[cell]);
    }
    if epilogue.accumulates != 0 {
        values += Quad::<f32>::cast_from(out[cell]);
    }
    out[cell] = Vector::cast_from(values);
}

/// Adds up the splits in a fixed order, so that a run repeats exactly.
#[cube(launch)]
fn reduce_splits<O: Float>(
    partial: &[f32],
    bias: &[f32],
    addend: &[O],
    out: &mut [O],
    epilogue: &Epilogue,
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
        write::<O>(sum, bias, addend, out, offset + ABSOLUTE_POS, ABSOLUTE_POS % columns, epilogue);
    }
}

impl Job<'_> {
    pub(super) fn epilogue(&self) -> EpilogueLaunch {
        let Matmul { scale, bias, addend, .. } = self.matmul;
        EpilogueLaunch::new(scale, bias.is_some().into(), addend.is_some().into(), self.adds.into())
    }
}

impl<'a> Launch<'a> {
    /// The job as its main kernel ends it: where the sum is split, with the bare parts.
    pub(super) fn target(&self, job: &Job<'a>) -> Job<'a> {
        let matmul = Matmul { scale: 1.0, bias: None, addend: None, ..job.matmul };
        self.partial.map_or(*job, |out| Job { matmul, out, offset: 0, adds: false })
    }

    /// Ends a job whose sum was split.
    pub(super) fn finish_split_k(&self, job: &Job) {
        let Some(partial) = self.partial else { return };
        let Matmul { b, bias, addend, .. } = job.matmul;
        let (count, dim) = elementwise_grid(job.matmul.cells());
        let optional = |tensor: Option<&Tensor>| partial.arg_of(tensor);
        reduce_splits::launch(
            self.card.launch(),
            count,
            dim,
            partial.arg(),
            optional(bias),
            optional(addend),
            job.out.arg(),
            job.epilogue(),
            job.offset,
            self.splits,
            job.matmul.cells(),
            b.rows,
            job.out.dtype().elem(),
        );
    }
}
