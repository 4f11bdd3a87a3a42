//! What `bench` measured, as a table.

use crate::commands::{KernelTiming, Rate, Timing};
use crate::config::word;
use crate::size;

pub fn describe(timing: &Timing) -> Vec<String> {
    let Timing { device, seconds_per_step: step, launches, waits, .. } = *timing;
    let tensors = size::describe(timing.peak_tensor_bytes);
    let vram = size::describe(timing.peak_vram_bytes);
    let moved = size::describe(timing.moved_bytes);

    let mut lines = vec![
        format!("{device}: {step:.3} s a step; tensors peak at {tensors}, GPU memory at {vram}"),
        format!(
            "{:.0} GFLOP/s, with {launches} launches, {waits} waits and {moved} copied in a step",
            timing.flops / step / 1e9
        ),
        String::new(),
        format!(
            "{:24}{:>7}{:>10}{:>7}{:>11}{:>9}",
            "", "calls", "seconds", "share", "GFLOP/s", "GB/s"
        ),
    ];
    lines.extend(timing.breakdown.iter().map(|share| describe_share(share, step)));
    let idle_percent = 100.0 * timing.idle_seconds / step;
    lines.push(format!("{:31}{:10.4}{idle_percent:6.1}%", "idle", timing.idle_seconds));
    lines
}

/// One row of the table.
fn describe_share(share: &KernelTiming, step_seconds: f64) -> String {
    let KernelTiming { name, calls, seconds, flops, bytes } = *share;
    let rate = |count: f64| {
        if count > 0.0 { format!("{:.1}", count / seconds / 1e9) } else { String::new() }
    };
    let percent = 100.0 * seconds / step_seconds;
    format!("{name:24}{calls:7}{seconds:10.4}{percent:6.1}%{:>11}{:>9}", rate(flops), rate(bytes))
}

/// One line of `bench --kernels`.
pub fn describe_rate(rate: &Rate) -> String {
    let Rate { kernel, device, precision, path, seconds, flops, bytes, .. } = rate;
    let shape = Vec::from_iter(rate.shape.iter().map(usize::to_string)).join("x");
    let (amount, unit) = if *flops > 0.0 { (flops, "GFLOP/s") } else { (bytes, "GB/s") };
    format!(
        "{:27}{shape:20}{:11.3} ms{:11.1} {unit:9}{device} in {}, {path}",
        word(kernel),
        seconds * 1e3,
        amount / seconds / 1e9,
        word(precision)
    )
}
