//! Master weights in bf16. Stochastic rounding keeps, on average, steps too small for it.

pub fn to_f32(stored: &[u8]) -> Vec<f32> {
    let halves: &[u16] = bytemuck::cast_slice(stored);
    halves.iter().map(|half| f32::from_bits(u32::from(*half) << 16)).collect()
}

/// The noise is a hash of the step and of each value's place, counted from `start`, so a resumed
/// run rounds as an unbroken one does.
pub fn round(values: &[f32], stored: &mut [u8], step: usize, start: usize) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(stored);
    let key = mix(step as u32);
    for ((half, value), place) in halves.iter_mut().zip(values).zip(start..) {
        let noise = mix(mix(place as u32) ^ key) >> 16;
        *half = (value.to_bits().wrapping_add(noise) >> 16) as u16;
    }
}

/// MurmurHash3's finalizer.
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85EB_CA6B);
    let x = (x ^ x >> 13).wrapping_mul(0xC2B2_AE35);
    x ^ x >> 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_far_below_bf16s_precision_add_up() {
        let mut values = [[1.0f32, -1.0]; 2000].concat();
        let mut stored = vec![0u16; 4000];
        for step in 1..=1000 {
            values.iter_mut().for_each(|value| *value += 1e-4);
            round(&values, bytemuck::cast_slice_mut(&mut stored), step, 7);
            values = to_f32(bytemuck::cast_slice(&stored));
        }
        for (first, expected) in [(0, 1.1), (1, -0.9)] {
            let mean = values[first..].iter().step_by(2).sum::<f32>() / 2000.0;
            assert!((mean - expected).abs() < 2e-3, "{mean}");
        }
    }
}
