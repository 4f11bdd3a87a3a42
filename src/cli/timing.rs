//! What `bench` measured, as a table.

use crate::commands::{Rate, Share, Timing};
use crate::config::word;
use crate::size;

pub fn describe(timing: &Timing) -> String {
    let Timing { device, seconds_per_step: step, launches, waits, .. } = *timing;
    let [tensors, vram, moved] =
        [timing.peak_tensor_bytes, timing.peak_vram_bytes, timing.moved_bytes].map(size::describe);
    let row = |&Share { name, calls, seconds, flops, bytes }: &Share| {
        let rate = |count: f64| {
            if count > 0.0 { format!("{:.1}", count / seconds / 1e9) } else { String::new() }
        };
        let share = 100.0 * seconds / step;
        let [flops, bytes] = [flops, bytes].map(rate);
        format!("{name:24}{calls:7}{seconds:10.4}{share:6.1}%{flops:>11}{bytes:>9}")
    };
    let head = [
        format!("{device}: {step:.3} s a step; tensors peak at {tensors}, GPU memory at {vram}"),
        format!(
            "{:.0} GFLOP/s, with {launches} launches, {waits} waits and {moved} copied in a step",
            timing.flops / step / 1e9
        ),
        format!(
            "\n{:24}{:>7}{:>10}{:>7}{:>11}{:>9}",
            "", "calls", "seconds", "share", "GFLOP/s", "GB/s"
        ),
    ];
    let idle = format!(
        "{:31}{:10.4}{:6.1}%",
        "idle",
        timing.idle_seconds,
        100.0 * timing.idle_seconds / step
    );
    head.into_iter()
        .chain(timing.breakdown.iter().map(row))
        .chain([idle])
        .collect::<Vec<_>>()
        .join("\n")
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
