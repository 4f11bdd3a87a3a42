//! What the two tuned kernels share: which 16-byte line each unit fetches at each step.
//!
//! The summed axis runs through segments, which are a convolution's taps or the terms of a sum.
//! The loop divides nothing, and tests one bound for each line: rows past the edge repeat the last
//! one, as their results are dropped anyway.

use cubecl::prelude::*;

use super::epilogue::{Epilogue, write_quad};
use super::window::{Taps, tap_offset, tap_origin, taps};
use super::{Job, Launch, corner};
use crate::gpu::span::{Span, pick, table};
use crate::gpu::stage::{Order, View};
use crate::gpu::tile::Quad;
use crate::matmul::{Matmul, Matrix};
use crate::{DType, Tensor};

/// The most matmuls in one launch.
pub const MAX_PARTS: usize = 3;
/// The values in a line.
pub const LINE: usize = 8;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub a: Order,
    pub b: Order,
    pub windowed: bool,
    /// The tile's rows and columns, and the depth of one step.
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub units: usize,
}

#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    pub rows: usize,
    pub columns: usize,
    /// Of one segment.
    depth: usize,
    /// How many of the parts make up each result.
    pub terms: usize,
    /// Where each part's factors start, in lines, and its bias and result, in fours.
    a: Sequence<usize>,
    b: Sequence<usize>,
    bias: Sequence<usize>,
    out: Sequence<usize>,
    pub lora: Lora,
    taps: Taps,
    epilogue: Epilogue,
    first_cube: usize,
}

/// The factors of the adapters' matmuls, in f32. Their depth is 0 if there are none.
#[derive(CubeType, CubeLaunch)]
pub struct Lora {
    a: Sequence<usize>,
    b: Sequence<usize>,
    depth: usize,
    /// From one of the right factor's rows to the next, and from one depth to the next.
    pitch: usize,
    pub step: usize,
}

/// What one cube works on. Cubes along Y share the summed axis between them.
#[derive(CubeType)]
pub struct Place {
    pub part: usize,
    pub first_row: usize,
    pub first_column: usize,
    first_step: usize,
    pub steps: usize,
    /// The depth of the adapters' matmuls that falls to this cube: all of it, or none.
    pub lora_depth: usize,
    /// Where its bias and its result start, in fours.
    bias: usize,
    out: usize,
}

#[cube]
impl Place {
    pub fn new(problem: &Problem, #[comptime] variant: Variant) -> Self {
        let height = comptime!(variant.rows);
        let width = comptime!(variant.columns);
        let down = problem.rows.div_ceil(height);
        let across = problem.columns.div_ceil(width);
        let cube = problem.first_cube + CUBE_POS_X as usize;
        let part = cube / (down * across);
        let (row, column) = corner(cube % (down * across), down, across);
        let segments = problem.terms * problem.taps.size * problem.taps.size;
        let steps = segments * problem.depth.div_ceil(comptime!(variant.depth));
        let split = CUBE_POS_Y as usize;
        let splits = CUBE_COUNT_Y as usize;
        let first_step = steps * split / splits;
        Place {
            part,
            first_row: row * height,
            first_column: column * width,
            first_step,
            steps: steps * (split + 1) / splits - first_step,
            lora_depth: select(split == 0, problem.lora.depth, 0),
            bias: pick::<usize>(&problem.bias, part),
            out: pick::<usize>(&problem.out, part) + split * problem.rows * (problem.columns / 4),
        }
    }

    /// The two factors of one term's LoRA: its hidden values, and its up matrix.
    pub fn lora_views(&self, problem: &Problem, term: usize) -> (View, View) {
        let lora = &problem.lora;
        let depth = self.lora_depth;
        let hidden =
            View { offset: pick::<usize>(&lora.a, term), rows: problem.rows, depth, pitch: depth };
        let up = View {
            offset: pick::<usize>(&lora.b, term),
            rows: problem.columns,
            depth,
            pitch: lora.pitch,
        };
        (hidden, up)
    }

    /// Ends the four sums at a row and a column of the tile.
    #[expect(clippy::too_many_arguments)]
    pub fn write<O: Float>(
        &self,
        sums: Quad<f32>,
        row: usize,
        column: usize,
        bias: &[Quad<f32>],
        addend: &[Quad<O>],
        out: &mut [Quad<O>],
        problem: &Problem,
    ) {
        let row = self.first_row + row;
        let column = self.first_column + column;
        if row < problem.rows && column < problem.columns {
            let cell = self.out + row * (problem.columns / 4) + column / 4;
            write_quad::<O>(
                sums,
                bias,
                addend,
                out,
                cell,
                self.bias + column / 4,
                &problem.epilogue,
            );
        }
    }
}

/// The step whose lines are fetched next.
#[derive(CubeType, CubeTypeMut)]
pub struct Cursor {
    segment: usize,
    /// A convolution's tap.
    down: usize,
    across: usize,
    depth: usize,
    /// Steps to go. After the last, every line is absent.
    left: i32,
}

#[cube]
impl Cursor {
    pub fn new(problem: &Problem, place: &Place, #[comptime] variant: Variant) -> Self {
        let pieces = max(problem.depth.div_ceil(comptime!(variant.depth)), 1);
        let segment = place.first_step / pieces;
        Cursor {
            segment,
            down: segment / problem.taps.size,
            across: segment % problem.taps.size,
            depth: place.first_step % pieces * comptime!(variant.depth),
            left: place.steps as i32,
        }
    }

    pub fn advance(&mut self, problem: &Problem, #[comptime] variant: Variant) {
        let deeper = self.depth + comptime!(variant.depth);
        let turn = select(deeper >= problem.depth, 1usize, 0usize);
        self.depth = select(deeper >= problem.depth, 0, deeper);
        self.segment += turn;
        self.left -= 1;
        if comptime!(variant.windowed) {
            let wraps = self.across + turn == problem.taps.size;
            self.down += select(wraps, 1usize, 0usize);
            self.across = select(wraps, 0, self.across + turn);
        }
    }
}

/// How one factor's share of a step is cut into lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    pub order: Order,
    pub is_left: bool,
    windowed: bool,
    /// It is staged as it is stored: in this many rows, of this many lines.
    pub rows: usize,
    pub lines: usize,
    /// The rows that the cube's units fetch at a time.
    pub stride: usize,
}

impl Variant {
    pub fn share(self, is_left: bool) -> Share {
        let (order, side) = if is_left { (self.a, self.rows) } else { (self.b, self.columns) };
        let (rows, length) =
            if order == Order::KMajor { (side, self.depth) } else { (self.depth, side) };
        let lines = length / LINE;
        Share { order, is_left, windowed: self.windowed, rows, lines, stride: self.units / lines }
    }
}

impl Share {
    pub fn rounds(self) -> usize {
        self.rows / self.stride
    }

    fn gathers(self) -> bool {
        self.is_left && self.windowed
    }
}

/// The staged row and line that this unit fetches in the first round.
#[cube]
pub fn slot(#[comptime] share: Share) -> (usize, usize) {
    (UNIT_POS as usize / comptime!(share.lines), UNIT_POS as usize % comptime!(share.lines))
}

/// This unit's lines of one factor, one for each round.
#[derive(CubeType)]
pub struct Lines {
    /// Where they lie at the first depth of the first tap.
    starts: Array<i32>,
    /// The taps that reach each one's pixel.
    masks: Array<u32>,
    #[cube(comptime)]
    share: Share,
}

#[cube]
impl Lines {
    pub fn new(problem: &Problem, place: &Place, #[comptime] share: Share) -> Self {
        let (first, rows) = if comptime!(share.is_left) {
            (place.first_row, problem.rows)
        } else {
            (place.first_column, problem.columns)
        };
        let (first_row, line) = slot(share);
        let mut starts = Array::<i32>::new(comptime!(share.rounds()));
        let mut masks = Array::<u32>::new(comptime!(share.rounds()));
        #[unroll]
        for round in 0..comptime!(share.rounds()) {
            let row = first_row + round * comptime!(share.stride);
            masks[round] = 0;
            if comptime!(share.order != Order::KMajor) {
                let column = min(first / LINE + line, rows / LINE - 1);
                starts[round] = (row * (rows / LINE) + column) as i32;
            } else if comptime!(share.gathers()) {
                let tap_origin = tap_origin(&problem.taps, min(first + row, rows - 1));
                starts[round] = tap_origin.pixel * (problem.depth / LINE) as i32 + line as i32;
                masks[round] = tap_origin.taps;
            } else {
                starts[round] = (min(first + row, rows - 1) * (problem.depth / LINE) + line) as i32;
            }
        }
        Lines { starts, masks, share }
    }

    /// Where a round's line lies at the cursor, and whether there is one.
    pub fn at(
        &self,
        #[comptime] round: usize,
        problem: &Problem,
        place: &Place,
        cursor: &Cursor,
    ) -> (usize, bool) {
        let share = comptime!(self.share);
        let pitch = problem.depth / LINE;
        let segment = if comptime!(share.gathers()) {
            problem.a[0usize] as i32
                + tap_offset(&problem.taps, cursor.down, cursor.across) * pitch as i32
        } else if comptime!(share.windowed) {
            (problem.b[0usize] + cursor.segment * (problem.columns * problem.depth / LINE)) as i32
        } else if comptime!(share.is_left) {
            pick::<usize>(&problem.a, place.part + cursor.segment) as i32
        } else {
            pick::<usize>(&problem.b, place.part + cursor.segment) as i32
        };
        let rows = if comptime!(share.is_left) { problem.rows } else { problem.columns };
        let (row, line) = slot(share);
        let (further, line_depth) = if comptime!(share.order == Order::KMajor) {
            (cursor.depth / LINE, line * LINE)
        } else {
            (cursor.depth * (rows / LINE), row + comptime!(round * share.stride))
        };
        let mut present = line_depth < select(cursor.left > 0, problem.depth - cursor.depth, 0);
        if comptime!(share.gathers()) {
            present = present && (self.masks[round] & (1u32 << (cursor.segment as u32 & 31))) != 0;
        }
        ((segment + further as i32 + self.starts[round]) as usize, present)
    }
}

/// A tuned kernel's buffers, in the order of its arguments, and all else that it is launched with.
pub struct Arguments<'a> {
    pub client: &'a cubecl::client::Client,
    pub count: CubeCount,
    pub buffers: [BufferArg; 7],
    pub problem: ProblemLaunch,
    pub variant: Variant,
    pub types: [ElemType; 2],
}

/// Calls `kernel` for each launch of the jobs, which are alike. `None` if they cannot share one.
pub fn launch(
    launch: &Launch,
    jobs: &[Job],
    summed: bool,
    [rows, columns, depth, units]: [usize; 4],
    kernel: impl Fn(Arguments),
) -> Option<()> {
    let card = launch.card;
    let Matmul { a, b, window, lora, .. } = jobs[0].matmul;
    (jobs.len() == 1 || window.is_none() && launch.splits == 1).then_some(())?;
    let terms = if summed { jobs.len() } else { 1 };
    let targets: Vec<_> = jobs[..jobs.len() / terms].iter().map(|job| launch.target(job)).collect();
    let first = &targets[0];
    // The buffer and the places of one kind of factor, where the jobs have it.
    let locate = |matrices: Vec<(&Tensor, usize)>, each: usize| {
        if matrices.is_empty() {
            return Some((None, Vec::new()));
        }
        let span = Span::of(matrices.iter().map(|(tensor, _)| *tensor))?;
        let places =
            Vec::from_iter(matrices.iter().map(|(tensor, offset)| span.place(tensor) + offset));
        Some((Some(span), places.into_iter().map(|place| place / each).collect()))
    };
    let factors = |which: &dyn for<'a> Fn(&Matmul<'a>) -> Option<Matrix<'a>>, each: usize| {
        let matrices = jobs.iter().filter_map(|job| which(&job.matmul));
        locate(matrices.map(|matrix| (matrix.tensor, matrix.offset)).collect(), each)
    };
    let located = [
        factors(&|matmul| Some(matmul.a), LINE)?,
        factors(&|matmul| Some(matmul.b), LINE)?,
        factors(&|matmul| Some(matmul.lora?[0]), 1)?,
        factors(&|matmul| Some(matmul.lora?[1]), 1)?,
        locate(targets.iter().filter_map(|job| Some((job.matmul.bias?, 0))).collect(), 4)?,
        locate(Vec::from_iter(first.matmul.addend.map(|tensor| (tensor, 0))), 4)?,
        locate(targets.iter().map(|job| (job.out, job.offset)).collect(), 4)?,
    ];
    let places = |which: usize| table(located[which].1.iter().copied(), MAX_PARTS);
    let (pitch, step) = lora.map_or((0, 0), |[_, b]| b.strides());
    let lora_depth = lora.map_or(0, |[a, _]| a.columns);
    let cubes = targets.len() * a.rows.div_ceil(rows) * b.rows.div_ceil(columns);
    let flops = 2 * rows * columns * terms * first.matmul.depth();
    for (client, cubes) in card.launches(cubes, flops, card.speeds().matmul) {
        kernel(Arguments {
            client,
            count: CubeCount::Static(cubes.len() as u32, launch.splits as u32, 1),
            buffers: located
                .each_ref()
                .map(|(span, _)| span.as_ref().map_or_else(|| b.tensor.arg_of(None), Span::arg)),
            problem: ProblemLaunch::new(
                a.rows,
                b.rows,
                a.columns,
                terms,
                places(0),
                places(1),
                places(4),
                places(6),
                LoraLaunch::new(places(2), places(3), lora_depth, pitch, step),
                taps(window),
                first.epilogue(),
                cubes.start,
            ),
            variant: Variant {
                a: a.order(),
                b: b.order(),
                windowed: window.is_some(),
                rows,
                columns,
                depth,
                units,
            },
            types: [a.tensor.dtype(), first.out.dtype()].map(DType::elem),
        });
    }
    launch.finish_split_k(&jobs[0]);
    Some(())
}
