//! Drops parts of a LoRA's hidden values. What goes depends only on each picture's seed and on the
//! value's place, so a pass that is recomputed, chunked or batched otherwise drops the same.

use burn::tensor::TensorData;
use cubecl::prelude::*;

use crate::cpu::each_row;
use crate::device::Runner;
use crate::gpu::elementwise_grid;
use crate::plain::pieces::{Grid, SMALL, bytes_of, piece_len};
use crate::plain::{Plain, Region, Target};
use crate::{DType, Tensor};

/// Draws are the upper 24 bits of a hash.
const DRAWS: f32 = 16_777_216.0;

#[derive(Clone, Copy)]
pub struct LoraDropout<'a> {
    /// A whole number below 2²⁴ for each picture, in f32.
    pub seeds: &'a Tensor,
    /// Tells the LoRA's modules apart.
    pub module: u32,
    /// The chance that one value goes, that one rank does for a picture, and that the module does.
    pub rates: [f32; 3],
    /// Where the tensor starts among the rows of all the pictures, and how many those are.
    pub first_row: usize,
    pub rows: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    module: u32,
    of_value: u32,
    of_rank: u32,
    of_module: u32,
    gain: f32,
    first_row: usize,
    each: usize,
    rank: usize,
}

impl LoraDropout<'_> {
    /// Changes `x`, [rows, rank] in f32. What is left of values and ranks grows to make up for the
    /// rest.
    pub fn apply(self, x: &mut Tensor) {
        assert!(
            x.dtype() == DType::F32
                && self.rows.is_multiple_of(self.seeds.count())
                && self.first_row + x.rows() <= self.rows
        );
        let Self { seeds, module, rates, first_row, .. } = self;
        let each = self.rows / self.seeds.count();
        let rank = x.width();
        let [of_value, of_rank, of_module] = rates.map(|rate| (rate * DRAWS) as u32);
        let gain = 1.0 / ((1.0 - rates[0]) * (1.0 - rates[1]));
        // Scales the values of one row that stay, and clears the others.
        let drop_from = |seeds: &[f32], row: usize, x: &mut [f32]| {
            let key = mix(mix(seeds[(first_row + row) / each] as u32) ^ module);
            for (column, x) in x.iter_mut().enumerate() {
                let place = (1 + (first_row + row) % each) * rank + column;
                let draw = |number: usize| mix(key ^ mix(number as u32)) >> 8;
                let stays = key >> 8 >= of_module
                    && draw(1 + column) >= of_rank
                    && draw(1 + place) >= of_value;
                *x = if stays { *x * gain } else { 0.0 };
            }
        };
        match x.device().clone().run("dropout", 0, 2 * x.byte_size()).runner {
            Runner::Cpu => {
                let seeds = seeds.values();
                x.update(|x| each_row(x, rank, |row, x| drop_from(&seeds, row, x)));
            }
            Runner::Burn => {
                // After a failure nothing is computed, and the device keeps it for the next read.
                let seeds = seeds.read().unwrap_or_default();
                mask_plainly(x, &|row, mask| drop_from(&seeds, row, mask));
            }
            Runner::Gpu(card) => {
                let options = OptionsLaunch::new(
                    module, of_value, of_rank, of_module, gain, first_row, each, rank,
                );
                let (count, dim) = elementwise_grid(x.count());
                lora_dropout::launch(card.launch(), count, dim, x.arg(), seeds.arg(), options);
            }
            Runner::Idle => {}
        }
    }
}

/// Multiplies each row of `x` by what `draw` makes of a row of ones, on the host.
fn mask_plainly(x: &mut Tensor, draw: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    let device = x.device().clone();
    let dims @ [_, rows, width] = [1, x.rows(), x.width()];
    let grid = Grid::fitting([1, rows, 1], piece_len(&device, 4, SMALL) / width);
    let x = Target::of(x);
    grid.each(&device, bytes_of(4, grid.cells() * width), false, &|[_, rows, _]| {
        let mut mask = vec![1.0f32; rows.len() * width];
        rows.clone().zip(mask.chunks_mut(width)).for_each(|(row, mask)| draw(row, mask));
        let mask = Plain::from_data(TensorData::new(mask, [rows.len(), width]), &device.for_burn());
        let region = Region::within(dims, &[0..1, rows, 0..width]);
        x.write(region, x.read(region) * mask);
    });
}

/// Wellons's `lowbias32`.
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7FEB_352D);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846C_A68B);
    x ^ (x >> 16)
}

#[cube]
fn mix_on_gpu(x: u32) -> u32 {
    let x = (x ^ (x >> 16)) * 0x7FEB_352Du32;
    let x = (x ^ (x >> 15)) * 0x846C_A68Bu32;
    x ^ (x >> 16)
}

#[cube]
fn draw_on_gpu(key: u32, number: usize) -> u32 {
    mix_on_gpu(key ^ mix_on_gpu(number as u32)) >> 8
}

#[cube(launch)]
fn lora_dropout(x: &mut [f32], seeds: &[f32], options: &Options) {
    if ABSOLUTE_POS < x.len() {
        let row = options.first_row + ABSOLUTE_POS / options.rank;
        let column = ABSOLUTE_POS % options.rank;
        let key =
            mix_on_gpu(mix_on_gpu(u32::cast_from(seeds[row / options.each])) ^ options.module);
        let place = (1 + row % options.each) * options.rank + column;
        let stays = key >> 8 >= options.of_module
            && draw_on_gpu(key, 1 + column) >= options.of_rank
            && draw_on_gpu(key, 1 + place) >= options.of_value;
        x[ABSOLUTE_POS] = select(stays, x[ABSOLUTE_POS] * options.gain, 0.0f32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn each_kind_drops_its_share_in_its_own_pattern() {
        let device = Device::cpu();
        let pictures = 2000;
        let tokens = 5;
        let rank = 8;
        let seeds = Tensor::from_values(
            &device,
            &[pictures],
            DType::F32,
            &Vec::from_iter((0..pictures).map(|seed| seed as f32)),
        );
        for (kind, mean) in [(0, 1.0), (1, 1.0), (2, 0.75)] {
            let mut x = Tensor::from_values(
                &device,
                &[pictures * tokens, rank],
                DType::F32,
                &vec![1.0; pictures * tokens * rank],
            );
            let rates = std::array::from_fn(|index| if index == kind { 0.25 } else { 0.0 });
            LoraDropout { seeds: &seeds, module: 7, rates, first_row: 0, rows: x.rows() }
                .apply(&mut x);
            let x = x.read().unwrap();
            let share =
                |of: &dyn Fn(f32) -> f32| x.iter().copied().map(of).sum::<f32>() / x.len() as f32;
            assert!(
                (share(&|x| f32::from(x == 0.0)) - 0.25).abs() < 0.03
                    && (share(&|x| x) - mean).abs() < 0.03
            );
            let repeats = |period: usize| {
                x.chunks(tokens * rank)
                    .all(|picture| picture[period..] == picture[..picture.len() - period])
            };
            assert_eq!([repeats(rank), repeats(1)], [kind > 0, kind > 1]);
        }
    }
}
