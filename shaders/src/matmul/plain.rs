//! The Burn engine's form. The result is cut into tiles, each of which is a few of Burn's matmuls.
//!
//! A convolution is matmuls too. Without autotuning, which takes 10 s for each shape, Burn's own is
//! a direct one on a GPU, and on the CPU it transposes its weights at each call.

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType as PlainType, Slice};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::matmul::init_matmul_output;
use burn_cubecl::tensor::CubeTensor;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::launch_ref;
use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;

use super::{Matmul, Matrix, Window};
use crate::plain::pieces::{Grid, LARGE, bytes_of, even_step, piece_len};
use crate::plain::{Plain, Region, Target, read, read_as_stored, zeros};
use crate::{Card, DType, DeviceError, FastPath, Tensor};

/// The tensors of a tile's size that Burn holds at once.
const COPIES: usize = 8;
/// Up to this many channels, a convolution's taps are joined for a single matmul (im2col).
const FEW_CHANNELS: usize = 32;
/// Up to this much arithmetic, a GPU takes the kernel that has the fewest variants to compile.
const SMALL_FLOPS: usize = 1 << 23;
/// From these sides on, double buffering repays its larger tiles.
const LARGE_SIDE: usize = 512;
/// The least side that fills matrix units.
const UNITS_SIDE: usize = 32;

/// Writes the result to `out` from `offset` on, or with `add` adds it there.
pub fn multiply(matmul: &Matmul, out: &mut Tensor, offset: usize, add: bool) {
    let device = matmul.device();
    let len = piece_len(device, COPIES, LARGE);
    let [rows, columns] = [matmul.a.rows, matmul.b.rows];
    let side = len.isqrt();
    let depth = match matmul.window {
        Some(_) if matmul.a.columns <= FEW_CHANNELS => matmul.depth(),
        Some(_) => matmul.a.columns,
        None => even_step(matmul.a.columns, len / rows.max(columns).min(side)),
    };
    let across = even_step(columns, (len / depth).min(side.max(len / rows)));
    // A picture is cut between its lines.
    let [height, line] = matmul.window.map_or([rows, 1], |window| window.result);
    let down = even_step(height, len / (line * depth.max(across)));
    let grid = Grid { extent: [rows / (height * line), height, columns], step: [1, down, across] };
    let of_source = matmul.window.map_or(0, |window| canvas_len(&window, down, matmul.a.columns));
    let rank = matmul.lora.map_or(0, |[hidden, _]| hidden.columns);
    let largest = (down * line * depth.max(across).max(rank)).max(across * depth.max(rank));

    let out = Target::of(out);
    grid.each(device, bytes_of(COPIES, largest.max(of_source)), false, &|[picture, lines, own]| {
        let first = picture.start * height;
        let rows = (first + lines.start) * line..(first + lines.end) * line;
        let region =
            Region::within([1, matmul.a.rows, columns], &[0..1, rows.clone(), own.clone()]);
        let mut tile = match &matmul.window {
            Some(window) => convolve(matmul, window, picture.start, lines, &own),
            None => sum_over_depth(matmul, &rows, &own, depth),
        };
        if matmul.scale != 1.0 {
            tile = tile * matmul.scale;
        }
        if let Some(lora) = matmul.lora() {
            tile = tile + sum_over_depth(&lora, &rows, &own, rank);
        }
        if let Some(bias) = matmul.bias {
            tile = tile + read(bias, Region { start: own.start, rows: 1, ..region });
        }
        if let Some(addend) = matmul.addend {
            tile = tile + read(addend, region);
        }
        let region = Region { start: offset + region.start, ..region };
        out.write(region, if add { tile + out.read(region) } else { tile });
    });
}

/// For each tap, what it reads of `source` for each pixel of the window's result.
pub fn unfold(source: &Tensor, window: &Window, out: &mut Tensor) {
    let device = source.device();
    let channels = source.width();
    let [height, width] = window.result;
    let down = even_step(height, piece_len(device, COPIES, LARGE) / (width * channels));
    let grid = Grid { extent: [source.shape()[0], height, 1], step: [1, down, 1] };
    let pitch = out.width();
    let out = Target::of(out);
    let bytes = bytes_of(COPIES, canvas_len(window, down, channels));
    grid.each(device, bytes, false, &|[picture, lines, _]| {
        let start = (picture.start * height + lines.start) * width * pitch;
        let rows = lines.len() * width;
        for (tap, pixels) in taps(source, window, picture.start, lines, false).enumerate() {
            out.write(Region { start: start + tap * channels, rows, len: channels, pitch }, pixels);
        }
    });
}

fn sum_over_depth(
    matmul: &Matmul,
    rows: &Range<usize>,
    columns: &Range<usize>,
    step: usize,
) -> Plain<2> {
    let narrow = takes_units(matmul);
    let terms = crate::cpu::spans(0..matmul.a.columns, step).map(|depths| {
        let a = block(&matmul.a, rows, &depths, narrow);
        product(matmul, a, block(&matmul.b, columns, &depths, narrow).transpose())
    });
    terms.reduce(|sum, term| sum + term).expect("a matmul has a depth")
}

fn convolve(
    matmul: &Matmul,
    window: &Window,
    picture: usize,
    lines: Range<usize>,
    columns: &Range<usize>,
) -> Plain<2> {
    let narrow = takes_units(matmul);
    let b = matmul.b;
    let pixels = taps(matmul.a.tensor, window, picture, lines, narrow);
    let weights = (0..matmul.taps()).map(|tap| {
        let of_tap = Matrix { offset: b.offset + tap * b.rows * b.columns, ..b };
        block(&of_tap, columns, &(0..b.columns), narrow)
    });
    if b.columns <= FEW_CHANNELS {
        let weights = Plain::cat(weights.collect(), 1);
        return product(matmul, Plain::cat(pixels.collect(), 1), weights.transpose());
    }
    let terms = pixels.zip(weights).map(|(x, weights)| product(matmul, x, weights.transpose()));
    terms.reduce(|sum, term| sum + term).expect("a kernel has a tap")
}

/// Part of a matrix, in f32 unless it is to stay `narrow`.
fn block(matrix: &Matrix, rows: &Range<usize>, columns: &Range<usize>, narrow: bool) -> Plain<2> {
    let (lines, run) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
    let pitch = matrix.pitch();
    let start = matrix.offset + lines.start * pitch + run.start;
    let region = Region { start, rows: lines.len(), len: run.len(), pitch };
    let stored = if narrow { read_as_stored } else { read }(matrix.tensor, region);
    if matrix.transposed { stored.transpose() } else { stored }
}

/// The places along `axis` that some `positions` of the result read, in a source whose pixels have
/// been spread apart by the window's shift.
fn reach(window: &Window, axis: usize, positions: &Range<usize>) -> Range<i32> {
    let last_tap = (window.size as i32 - 1) * window.direction;
    let at = |position: usize| position as i32 * window.stride + window.start[axis];
    at(positions.start) + last_tap.min(0)..at(positions.end - 1) + last_tap.max(0) + 1
}

fn canvas_len(window: &Window, lines: usize, channels: usize) -> usize {
    let width = reach(window, 1, &(0..window.result[1])).len().max(window.source[1]);
    reach(window, 0, &(0..lines)).len() * width * channels
}

/// For each tap, the pixel that it reads for each pixel in some `lines` of the result, or zeros.
fn taps(
    source: &Tensor,
    window: &Window,
    picture: usize,
    lines: Range<usize>,
    narrow: bool,
) -> impl Iterator<Item = Plain<2>> {
    let [height, width] = window.source;
    let channels = source.width();
    let counts = [lines.len(), window.result[1]];
    let reached = [reach(window, 0, &lines), reach(window, 1, &(0..counts[1]))];
    let spread = 1 << window.shift;
    let inside = [0, 1].map(|axis| {
        let first_from = |place: i32| (place.max(0) as usize).div_ceil(spread);
        first_from(reached[axis].start)..first_from(reached[axis].end).min(window.source[axis])
    });
    let every = |first: usize, count: usize, step: usize| {
        Slice::new(first as isize, Some((first + (count - 1) * step + 1) as isize), step as isize)
    };

    let dtype = if narrow { source.dtype() } else { DType::F32 };
    let dims = [reached[0].len(), reached[1].len(), channels];
    let mut canvas = zeros(source.device(), dims, dtype);
    if !inside.iter().any(Range::is_empty) {
        let all = [source.shape()[0], height, width * channels];
        let own = [
            picture..picture + 1,
            inside[0].clone(),
            inside[1].start * channels..inside[1].end * channels,
        ];
        let pixels = if narrow { read_as_stored } else { read }(source, Region::within(all, &own));
        let places = [0, 1].map(|axis| {
            let first = (inside[axis].start * spread) as i32 - reached[axis].start;
            every(first as usize, inside[axis].len(), spread)
        });
        canvas = canvas
            .slice_assign(places, pixels.reshape([inside[0].len(), inside[1].len(), channels]));
    }

    let Window { size, stride, direction, .. } = *window;
    (0..size * size).map(move |tap| {
        let tap = if direction > 0 { tap } else { size * size - 1 - tap };
        let firsts = [tap / size, tap % size];
        let places = [0, 1].map(|axis| every(firsts[axis], counts[axis], stride as usize));
        canvas.clone().slice(places).reshape([counts[0] * counts[1], channels])
    })
}

/// Whether it runs on matrix units, in its factors' own type. f32 never does, as Burn would round
/// it to TF32 there.
fn takes_units(matmul: &Matmul) -> bool {
    let dtype = matmul.a.tensor.dtype();
    let has_units = |card: &Card| card.units_for(FastPath::MatmulUnits, dtype).is_some();
    matmul.device().card().is_some_and(has_units)
        && matmul.b.tensor.dtype() == dtype
        && matmul.a.rows.min(matmul.b.rows).min(matmul.depth()) >= UNITS_SIDE
}

/// The kernels to try for these sides, the fastest first. The last runs on any card.
fn strategies([rows, depth, columns]: [usize; 3], on_units: bool) -> Vec<Strategy> {
    let is_large = rows.min(depth).min(columns) >= LARGE_SIDE;
    let is_small = 2 * rows * depth * columns <= SMALL_FLOPS;
    let choices = [
        (on_units && is_large).then(|| Strategy::DoubleCyclicCmma(Default::default())),
        on_units.then(|| Strategy::SimpleCyclicCmma(Default::default())),
        (!is_small).then(|| Strategy::SimpleUnit(Default::default())),
        Some(Strategy::Naive),
    ];
    choices.into_iter().flatten().collect()
}

/// `a * b` in f32, on the device of `matmul`, by the kernel of Burn's that suits their shapes.
fn product(matmul: &Matmul, a: Plain<2>, b: Plain<2>) -> Plain<2> {
    let Some(card) = matmul.device().card() else { return a.matmul(b) };
    let sides = [a.dims()[0], a.dims()[1], b.dims()[1]];
    let on_units = a.dtype() != PlainType::F32;
    let [a, b] = [a, b].map(|x| x.try_into_primitive::<CubeBackend>().expect("it is on the card"));
    let out = init_matmul_output(&a, &b, PlainType::F32);
    let element = |x: &CubeTensor| dtype_to_storage_type(x.dtype());
    let types = MatmulGlobalElems { lhs: element(&a), rhs: element(&b), out: element(&out) };
    let speeds = card.speeds();
    let speed = if on_units { speeds.matmul } else { speeds.portable };
    let client = card.launch_lasting(2.0 * sides.iter().product::<usize>() as f64 / speed);
    let launch = |strategy: Strategy| {
        let [a, b] = [&a, &b].map(|x| InputBinding::new(x.clone().binding(), element(x)));
        let mut types = MatmulElems::from_globals(&types);
        launch_ref(&strategy.into(), client, a, b, out.clone().binding(), &mut types).is_ok()
    };
    if !strategies(sides, on_units).into_iter().any(launch) {
        card.fail(DeviceError::Driver(format!("Burn has no matmul for the sides {sides:?}")));
    }
    Plain::from_primitive::<CubeBackend>(out)
}
