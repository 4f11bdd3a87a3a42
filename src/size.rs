//! Amounts of memory, in words.

pub const MIB: u64 = 1 << 20;

/// `512 MiB` or `1.25 GiB`, rounded up so that the amount named is always enough.
pub fn describe(bytes: u64) -> String {
    match bytes.div_ceil(MIB) {
        mib @ ..1024 => format!("{mib} MiB"),
        mib => format!("{:.2} GiB", (mib as f64 / 10.24).ceil() / 100.0),
    }
}
