//! The GPU kernels. Each of the four needs sums over a whole tensor from the one before it.

use cubecl::prelude::*;

use super::Adafactor;
use crate::gpu::reduce::{UNITS, cube_sum};
use crate::gpu::{Card, grid};
use crate::optimizer::rates::{Rates, rate_at};
use crate::optimizer::table::{Entry, Slot, Table, find, look_up};
use crate::optimizer::{Shape, Step};
use crate::{DType, Device, Tensor};

pub const LAUNCHES: u64 = 4;

/// A row or column of up to this many values is summed by one unit, and a longer one by a cube.
const SHORT: usize = 128;

/// The values of a tensor that one cube measures and updates.
const PIECE: usize = 2048;

/// What the kernels need beside a buffer's lists.
pub struct Tables {
    lines: Table,
    pieces: Table,
    /// For each tensor, the mean of its rows' moments if it is one matrix, and then its rate. They
    /// share a buffer, as WebGPU binds only eight.
    of_tensors: Tensor,
    /// For each piece, the sums of the squares of its update and of its values.
    sums: Tensor,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    grad_scale: f32,
    fresh: f32,
    epsilon: f32,
    scale_parameter: u32,
    min_scale: f32,
    clip_threshold: f32,
    has_first: u32,
    beta: f32,
    weight_decay: f32,
}

impl Tables {
    pub fn new(device: &Device, slots: &[Slot]) -> Self {
        let lines = Table::new(device, slots, |Shape { groups, rows, columns }| {
            cubes_for(groups * rows, columns) + cubes_for(groups * columns, rows)
        });
        let pieces = Table::new(device, slots, |shape| shape.count().div_ceil(PIECE));
        let of_tensors = Tensor::empty(device, &[slots.len(), 2], DType::F32);
        let sums = Tensor::empty(device, &[pieces.cube_count(), 2], DType::F32);
        Self { lines, pieces, of_tensors, sums }
    }

    /// Changes the values and the moments.
    pub fn launch(
        &self,
        card: &Card,
        adafactor: Adafactor,
        step: Step,
        [values, first, second]: [&Tensor; 3],
        gradient: &Tensor,
        rates: &Rates,
    ) {
        let Self { lines, pieces, of_tensors, sums } = self;
        let dim = CubeDim::new_1d(UNITS as u32);

        let cubes = lines.cube_count();
        average_lines::launch(
            card.launch(),
            grid(cubes),
            dim,
            second.arg(),
            gradient.arg(),
            lines.arg(),
            cubes,
            options(adafactor, step),
        );

        average_rows::launch(
            card.launch(),
            grid(of_tensors.rows()),
            dim,
            of_tensors.arg(),
            second.arg(),
            pieces.arg(),
            rates.arg(),
            of_tensors.rows(),
        );

        let cubes = pieces.cube_count();
        measure_update::launch(
            card.launch(),
            grid(cubes),
            dim,
            sums.arg(),
            values.arg(),
            second.arg(),
            gradient.arg(),
            of_tensors.arg(),
            pieces.arg(),
            cubes,
            step.grad_scale,
        );

        apply_update::launch(
            card.launch(),
            grid(cubes),
            dim,
            values.arg(),
            first.arg_of(adafactor.beta1.map(|_| first)),
            second.arg(),
            gradient.arg(),
            of_tensors.arg(),
            sums.arg(),
            pieces.arg(),
            cubes,
            options(adafactor, step),
        );
    }
}

fn options(adafactor: Adafactor, step: Step) -> OptionsLaunch {
    OptionsLaunch::new(
        step.grad_scale,
        adafactor.fresh(step),
        adafactor.epsilon,
        adafactor.scale_parameter.into(),
        adafactor.min_scale,
        adafactor.clip_threshold,
        adafactor.beta1.is_some().into(),
        adafactor.beta1.unwrap_or(0.0),
        adafactor.weight_decay,
    )
}

/// The cubes that sum so many rows or columns of this length.
#[cube]
fn cubes_for(lines: usize, length: usize) -> usize {
    select(length > SHORT, lines, lines.div_ceil(UNITS))
}

/// Brings the second moments up to date. A tensor's first cubes take its rows, and the rest its
/// columns.
#[cube(launch)]
fn average_lines(
    second: &mut [f32],
    gradient: &[f32],
    table: &[u32],
    cubes: usize,
    options: &Options,
) {
    if CUBE_POS < cubes {
        let entry = find(table, CUBE_POS);
        let all_rows = entry.groups * entry.rows;
        let all_columns = entry.groups * entry.columns;
        let row_cubes = cubes_for(all_rows, entry.columns);
        let in_tensor = CUBE_POS - entry.first_cube;
        let is_row = in_tensor < row_cubes;
        let cube = in_tensor - select(is_row, 0usize, row_cubes);
        let lines = select(is_row, all_rows, all_columns);
        let length = select(is_row, entry.columns, entry.rows);
        let stride = select(is_row, entry.groups, all_columns);

        let is_long = length > SHORT;
        let unit = UNIT_POS as usize;
        let line = select(is_long, cube, cube * UNITS + unit);
        let start = entry.start + line / stride * stride * length + line % stride;
        let mut of_unit = 0.0f32;
        if line < lines {
            let first = select(is_long, unit, 0usize);
            let leap = select(is_long, UNITS, 1usize);
            for i in range_stepped(first, length, leap) {
                let grad = gradient[start + i * stride] * options.grad_scale;
                of_unit += grad * grad + options.epsilon;
            }
        }
        let of_cube = cube_sum(of_unit);
        if line < lines && (unit == 0 || !is_long) {
            let mean = select(is_long, of_cube, of_unit) / f32::cast_from(length);
            let at = entry.moments + select(is_row, 0usize, all_rows) + line;
            second[at] = second[at] * (1.0 - options.fresh) + options.fresh * mean;
        }
    }
}

/// A cube takes one tensor. A kernel's matrices have few rows, which [`update`] averages itself.
#[cube(launch)]
fn average_rows(
    of_tensors: &mut [f32],
    second: &[f32],
    table: &[u32],
    rates: &[u32],
    cubes: usize,
) {
    if CUBE_POS < cubes {
        let entry = look_up(table, CUBE_POS);
        let mut of_unit = 0.0f32;
        for row in range_stepped(UNIT_POS as usize, entry.rows, UNITS) {
            of_unit += second[entry.moments + row];
        }
        let of_cube = cube_sum(of_unit);
        if UNIT_POS == 0 {
            of_tensors[2 * entry.tensor] = of_cube / f32::cast_from(entry.rows);
            of_tensors[2 * entry.tensor + 1] = rate_at(rates, entry.start);
        }
    }
}

#[cube(launch)]
fn measure_update(
    sums: &mut [f32],
    values: &[f32],
    second: &[f32],
    gradient: &[f32],
    of_tensors: &[f32],
    table: &[u32],
    cubes: usize,
    grad_scale: f32,
) {
    if CUBE_POS < cubes {
        let cube = CUBE_POS;
        let entry = find(table, cube);
        let start = (cube - entry.first_cube) * PIECE;
        let end = min(start + PIECE, entry.count);
        let mut of_update = 0.0f32;
        let mut of_values = 0.0f32;
        for place in range_stepped(start + UNIT_POS as usize, end, UNITS) {
            let at = entry.start + place;
            let change = update(gradient[at] * grad_scale, second, of_tensors, &entry, place);
            of_update += change * change;
            of_values += values[at] * values[at];
        }
        let of_update = cube_sum(of_update);
        let of_values = cube_sum(of_values);
        if UNIT_POS == 0 {
            sums[2 * cube] = of_update;
            sums[2 * cube + 1] = of_values;
        }
    }
}

#[cube(launch)]
fn apply_update(
    values: &mut [f32],
    first: &mut [f32],
    second: &[f32],
    gradient: &[f32],
    of_tensors: &[f32],
    sums: &[f32],
    table: &[u32],
    cubes: usize,
    options: &Options,
) {
    if CUBE_POS < cubes {
        let cube = CUBE_POS;
        let entry = find(table, cube);
        let update_size = root_mean_square(sums, &entry, 0usize);
        let value_size = max(root_mean_square(sums, &entry, 1usize), options.min_scale);
        let learning_rate = select(options.scale_parameter != 0, value_size, 1.0f32)
            * of_tensors[2 * entry.tensor + 1];
        let clipped_rate = learning_rate / max(update_size / options.clip_threshold, 1.0f32);

        let start = (cube - entry.first_cube) * PIECE;
        let end = min(start + PIECE, entry.count);
        for place in range_stepped(start + UNIT_POS as usize, end, UNITS) {
            let at = entry.start + place;
            let grad = gradient[at] * options.grad_scale;
            let mut change = update(grad, second, of_tensors, &entry, place) * clipped_rate;
            if options.has_first != 0 {
                change = options.beta * first[at] + (1.0 - options.beta) * change;
                first[at] = change;
            }
            values[at] = values[at] * (1.0 - learning_rate * options.weight_decay) - change;
        }
    }
}

/// The update at `place` in its tensor, before it is clipped and scaled by the rate.
#[cube]
fn update(grad: f32, second: &[f32], of_tensors: &[f32], entry: &Entry, place: usize) -> f32 {
    let width = entry.groups * entry.columns;
    let of_group = entry.moments + place % entry.groups;
    let mut row_mean = of_tensors[2 * entry.tensor];
    if entry.groups > 1 {
        let mut sum = 0.0f32;
        for row in 0..entry.rows {
            sum += second[of_group + row * entry.groups];
        }
        row_mean = sum / f32::cast_from(entry.rows);
    }
    let of_row = second[of_group + place / width * entry.groups];
    let of_column = second[entry.moments + entry.groups * entry.rows + place % width];
    // Either moment may be as small as epsilon, so their product could underflow.
    grad / of_column.sqrt() / (of_row / row_mean).sqrt()
}

/// That of a whole tensor's update or of its values, from its pieces' sums.
#[cube]
fn root_mean_square(sums: &[f32], entry: &Entry, which: usize) -> f32 {
    let mut of_unit = 0.0f32;
    for piece in range_stepped(UNIT_POS as usize, entry.cubes, UNITS) {
        of_unit += sums[2 * (entry.first_cube + piece) + which];
    }
    (cube_sum(of_unit) / f32::cast_from(entry.count)).sqrt()
}
