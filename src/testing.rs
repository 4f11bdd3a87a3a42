//! What the library's own tests share: a tiny model, a GPU if there is one, and damage.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use lorakiln_shaders::DType;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::autograd::{Part, Weight};
use crate::containers::{LazyTensor, Safetensors, View};
use crate::device::{self, Gpu};
use crate::families::stable_diffusion::presets::SD1;
use crate::families::{Architecture, Models, Scale};
use crate::{files, random};

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(11),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    }
}

/// About the least that a single file of SD1 can describe.
pub fn tiny() -> Architecture {
    SD1.architecture(Scale::Tiny)
}

/// Writes [`tiny`] with random weights as a single file, after `change` has seen its entries.
pub fn write_tiny(path: &Path, change: impl FnOnce(&mut Vec<(String, Vec<usize>)>)) {
    write_single(path, &tiny(), change);
}

pub fn write_single(
    path: &Path,
    architecture: &Architecture,
    change: impl FnOnce(&mut Vec<(String, Vec<usize>)>),
) {
    let models = Models::new(architecture);
    let entry = |weight: &Weight| {
        let (prefix, is_renamed) = match (weight.part, architecture.preset.name) {
            (Part::Denoiser, _) => ("model.diffusion_model.", true),
            (Part::Vae, _) => ("first_stage_model.", true),
            (Part::Text(1), "FLUX.1") => ("text_encoders.t5xxl.transformer.", true),
            (Part::Text(1), _) => ("conditioner.embedders.1.model.", true),
            (_, "SDXL") => ("conditioner.embedders.0.transformer.", false),
            _ => ("cond_stage_model.transformer.", false),
        };
        let (key, view) = architecture.spellings(weight).swap_remove(is_renamed.into());
        let mut shape = weight.form.file_shape();
        if let View::Rows { total, .. } = view {
            shape[0] = total;
        }
        // Published files hold the VAE's attention as convolutions.
        if weight.part == Part::Vae && shape.len() == 2 {
            shape.extend([1, 1]);
        }
        (format!("{prefix}{key}"), shape)
    };
    let mut listing: Vec<_> =
        models.weights().map(entry).collect::<BTreeMap<_, _>>().into_iter().collect();
    change(&mut listing);
    let entry = |(key, shape): (String, Vec<usize>)| {
        let spread = (3.0 / shape.iter().skip(1).product::<usize>() as f32).sqrt();
        let values =
            random::uniform(&mut random::generator(0, &key, &[]), shape.iter().product(), spread);
        LazyTensor::floats(&key, DType::F16, &shape, move || values.clone())
    };
    let file = Safetensors::new(listing.into_iter().map(entry).collect(), &BTreeMap::new());
    files::write(path, &file.to_bytes()).unwrap();
}

/// The first WGSL adapter, software or not. Its absence is announced, or fails the test.
pub fn gpu() -> Option<Gpu> {
    let found = device::candidates(Some("webgpu".parse().unwrap()))
        .ok()
        .and_then(|(mut gpus, _)| gpus.pop());
    if found.is_none() {
        assert!(
            std::env::var_os("LORAKILN_REQUIRE_GPU").is_none(),
            "no GPU adapter, and LORAKILN_REQUIRE_GPU is set"
        );
        // Written past the test harness, which would swallow it.
        writeln!(
            std::io::stderr(),
            "\n*** NO GPU ADAPTER: PLANS WERE NOT TESTED ON ONE. Run scripts/test. ***\n"
        )
        .unwrap();
    }
    found
}

/// |a − b| ÷ |b|
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / b.iter().map(|b| b * b).sum::<f32>()).sqrt()
}

/// `bytes`, cut short or with something else in place of a few of the first `within`.
pub fn damaged(bytes: Vec<u8>, within: usize) -> impl Strategy<Value = Vec<u8>> {
    let telling: [&[u8]; 10] = [
        b"",
        b"\0",
        b"-",
        b"9",
        b"99999999999999999999",
        b"1e999",
        b"[",
        b"\"",
        b"\xFF\xFF\xFF\x7F",
        b"0",
    ];
    let patch = prop_oneof![
        prop::sample::select(telling.to_vec()).prop_map(Vec::from),
        prop::collection::vec(any::<u8>(), 1..4)
    ];
    (0..bytes.len().min(within), patch, 0..8usize).prop_map(move |(at, patch, way)| {
        let replaced =
            [patch.len(), patch.len(), patch.len(), patch.len(), 0, 1, 6, usize::MAX][way];
        [&bytes[..at], &patch, bytes.get(at.saturating_add(replaced)..).unwrap_or_default()]
            .concat()
    })
}

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// The result of `work`, and the most bytes that it asked for at once on this thread.
pub fn largest_allocation<R>(work: impl FnOnce() -> R) -> (R, usize) {
    LARGEST.set(0);
    (work(), LARGEST.get())
}

/// The most bytes that `work` held together on this thread.
pub fn peak_memory(work: impl FnOnce()) -> usize {
    HELD.set((0, 0));
    work();
    HELD.get().1 as usize
}

fn count_held(bytes: isize) {
    let (held, peak) = HELD.get();
    let held = held.saturating_add(bytes);
    HELD.set((held, peak.max(held)));
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        count_held(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        count_held(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count_held(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}
