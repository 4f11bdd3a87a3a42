//! Merges predictions that each have a scale and a shift of their own.
//!
//! Marigold aligns them by BFGS. Fitting each to their median in turn has a closed form, and needs
//! no tolerance.

use super::score::fit;

const ROUNDS: usize = 10;

/// Their median once aligned, spanning 0…1. A single one is left as it is.
pub fn merge(mut members: Vec<Vec<f32>>) -> Vec<f32> {
    if members.len() == 1 {
        return members.remove(0);
    }
    members.iter_mut().for_each(|member| normalize(member));
    for _ in 0..ROUNDS {
        let middle = median(&members);
        for member in &mut members {
            let (scale, shift) = fit(member.iter().copied().zip(middle.iter().copied()));
            // One that disagrees with the rest is left as it is, and not inverted or flattened.
            if scale > 0.0 {
                member.iter_mut().for_each(|value| *value = scale * *value + shift);
            }
        }
    }
    median(&members)
}

/// The lower one, for an even count.
fn median(members: &[Vec<f32>]) -> Vec<f32> {
    let mut values = Vec::new();
    let at = |place: usize| {
        values.clear();
        values.extend(members.iter().map(|member| member[place]));
        *values.select_nth_unstable_by((members.len() - 1) / 2, f32::total_cmp).1
    };
    let mut middle: Vec<f32> = (0..members[0].len()).map(at).collect();
    normalize(&mut middle);
    middle
}

fn normalize(values: &mut [f32]) {
    let min = values.iter().copied().fold(f32::MAX, f32::min);
    let max = values.iter().copied().fold(f32::MIN, f32::max);
    values.iter_mut().for_each(|value| *value = (*value - min) / (max - min).max(1e-6));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::distance;

    #[test]
    fn scales_shifts_and_each_members_own_blunder_are_undone() {
        let truth: Vec<f32> = (0..=1000).map(|place| place as f32 / 1000.0).collect();
        let member = |number: usize| {
            let mut values: Vec<_> =
                truth.iter().map(|depth| 0.1 * number as f32 * depth + 0.3).collect();
            values[100 * number] = (number % 2) as f32;
            values
        };
        assert!(distance(&merge((1..=5).map(member).collect()), &truth) < 0.03);
    }
}
