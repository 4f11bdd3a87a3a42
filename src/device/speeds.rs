//! The speeds that the self-check last measured on each device, from which `plan` forecasts time.

use std::fs;
use std::path::{Path, PathBuf};

use lorakiln_shaders::{DType, Speeds};
use serde::{Deserialize, Serialize};

use super::gpu::Gpu;
use crate::files;

#[derive(Serialize, Deserialize)]
struct Measurement {
    /// The size that the arena allowed. A small one does not fill a large card.
    side: usize,
    speeds: Speeds,
}

/// Those of a GPU, or else of the CPU.
pub fn measured(gpu: Option<&Gpu>, is_on_burn: bool, dtype: DType) -> Option<Speeds> {
    read(&record(gpu, is_on_burn, dtype)).map(|known| known.speeds)
}

/// Keeps a measurement, unless there is one at a larger size.
pub(super) fn keep(gpu: Option<&Gpu>, is_on_burn: bool, dtype: DType, side: usize, speeds: Speeds) {
    let record = record(gpu, is_on_burn, dtype);
    if read(&record).is_none_or(|known| known.side <= side) {
        write_record(&record, &Measurement { side, speeds });
    }
}

/// Writes JSON to the cache, if that can be done. What is missing there is computed again.
pub(super) fn write_record(path: &Path, contents: &impl Serialize) {
    if fs::create_dir_all(files::folder(path)).is_ok()
        && let Ok(bytes) = serde_json::to_vec(contents)
    {
        files::write(path, &bytes).ok();
    }
}

fn read(record: &Path) -> Option<Measurement> {
    serde_json::from_slice(&fs::read(record).ok()?).ok()
}

fn record(gpu: Option<&Gpu>, is_on_burn: bool, dtype: DType) -> PathBuf {
    let device = match gpu {
        Some(gpu) => format!("{} {} {}", gpu.name, gpu.model, gpu.driver),
        None => format!("{} threads", rayon::current_num_threads()),
    };
    let engine = if is_on_burn { " on Burn" } else { "" };
    let name = blake3::hash(format!("{device} {dtype}{engine}").as_bytes());
    files::cache_folder().join("speeds").join(name.to_hex())
}
