//! The levels that a byte stands for, and blocks of such bytes on the host.

use std::sync::LazyLock;

use super::{BLOCK, WORDS};

/// For the first moment, and for the second, which has no sign.
pub static CODES: LazyLock<[Code; 2]> = LazyLock::new(|| [true, false].map(Code::new));

/// 256 levels up to 1, with twice as many in each power of ten as in the one below.
pub struct Code {
    pub levels: Vec<f32>,
    /// Halfway from each level to the next.
    pub bounds: Vec<f32>,
    /// By a number's upper 16 bits, the lowest level that may be its nearest.
    guesses: Vec<u8>,
}

impl Code {
    fn new(signed: bool) -> Self {
        let mut levels = vec![0.0, 1.0];
        for power in 0..7 {
            let count = 1 << (power + i32::from(!signed));
            let decade = (0..count).map(|i| {
                (10f64.powi(power - 6) * (0.1 + 0.9 * (f64::from(i) + 0.5) / f64::from(count)))
                    as f32
            });
            levels.extend(
                decade.flat_map(|level| [level].into_iter().chain(signed.then_some(-level))),
            );
        }
        levels.sort_by(f32::total_cmp);
        let bounds: Vec<_> = levels
            .windows(2)
            .map(|pair| pair[0].midpoint(pair[1]))
            .chain([f32::INFINITY])
            .collect();
        let guess = |upper: u32| {
            let least = f32::from_bits(upper << 16).min(f32::from_bits(upper << 16 | 0xFFFF));
            bounds.partition_point(|bound| *bound < least) as u8
        };
        Self { guesses: (0..1 << 16).map(guess).collect(), levels, bounds }
    }

    pub fn unpack(&self, stored: &[f32], len: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(len.next_multiple_of(BLOCK));
        for block in stored.chunks(WORDS) {
            let bytes: &[u8] = bytemuck::cast_slice(&block[1..]);
            values.extend(bytes.iter().map(|byte| block[0] * self.levels[usize::from(*byte)]));
        }
        values.truncate(len);
        values
    }

    pub fn pack(&self, values: &[f32], stored: &mut [f32]) {
        for (values, block) in values.chunks(BLOCK).zip(stored.chunks_mut(WORDS)) {
            let scale =
                values.iter().fold(f32::MIN_POSITIVE, |scale, value| scale.max(value.abs()));
            block[0] = scale;
            for (byte, value) in
                bytemuck::cast_slice_mut::<f32, u8>(&mut block[1..]).iter_mut().zip(values)
            {
                let share = value / scale;
                *byte = self.guesses[share.to_bits() as usize >> 16];
                while share > self.bounds[usize::from(*byte)] {
                    *byte += 1;
                }
            }
        }
    }
}
