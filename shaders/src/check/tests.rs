//! Every kernel against its reference on ragged sizes: on the CPU, and for real on the first GPU
//! adapter, software or not, through both SPIR-V and WGSL. With `LORAKILN_TEST_DEVICE=cuda` the first
//! CUDA device takes their place.

mod on_burn;
mod tuned;

use std::io::Write;
use std::sync::LazyLock;

use burn::tensor::wgpu::{WgpuBackend, wgpu};
use burn::tensor::{Device as BurnDevice, DeviceKind};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use crate::attention::Attention;
use crate::norm::Moments;
use crate::pointwise::Gate;
use crate::{Card, DeviceError, Tensor, layout, open_wgsl, pointwise};

/// The native backend, then WGSL.
static GPUS: LazyLock<Vec<BurnDevice>> = LazyLock::new(|| {
    if std::env::var("LORAKILN_TEST_DEVICE").is_ok_and(|name| name == "cuda") {
        return vec![BurnDevice::cuda(0)];
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN | wgpu::Backends::METAL,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let Ok(adapter) = cubecl::future::block_on(instance.request_adapter(&Default::default()))
    else {
        assert!(
            std::env::var_os("LORAKILN_REQUIRE_GPU").is_none(),
            "no GPU adapter, and LORAKILN_REQUIRE_GPU is set"
        );
        // Written past the test harness, which would swallow it.
        writeln!(
            std::io::stderr(),
            "\n*** NO GPU ADAPTER: THE GPU KERNELS WERE NOT TESTED. Run scripts/test. ***\n"
        )
        .unwrap();
        return Vec::new();
    };
    let api = if cfg!(target_os = "macos") { WgpuBackend::Metal } else { WgpuBackend::Vulkan };
    let native =
        BurnDevice::wgpu_options().device_kind(DeviceKind::DefaultDevice).graphics_api(api).init();
    vec![native.unwrap(), open_wgsl(&instance, &adapter).unwrap()]
});

pub fn open(card: Card, bytes: u64) -> Device {
    let device = Device::gpu(card);
    device.reserve(bytes).unwrap();
    device
}

pub fn cards() -> impl Iterator<Item = Card> {
    GPUS.iter().map(|gpu| Card::new(gpu).unwrap()).map(|card| {
        let is_emulated = card.client.properties().identity.name.contains("llvmpipe");
        card.emulated(is_emulated)
    })
}

fn devices() -> Vec<Device> {
    // The second of two has the adapters' kernel, and the first its fallback.
    let gpus: Vec<_> = cards().map(|card| open(card, 32 << 20)).collect();
    gpus.last().and_then(Device::card).into_iter().for_each(|card| card.turn_on(FastPath::Narrow));
    gpus.into_iter().chain([Device::cpu()]).collect()
}

fn dtypes(device: &Device) -> Vec<DType> {
    device.card().map_or(DType::ALL.to_vec(), |card| card.dtypes().to_vec())
}

fn name(device: &Device) -> &'static str {
    device.card().map_or(if device.is_on_burn() { "Burn's cpu" } else { "cpu" }, Card::runtime)
}

/// The CPU on the Burn engine, with pieces so small that most cases are cut.
fn cpu_on_burn() -> Device {
    let device = Device::cpu().on_burn(true);
    device.limit_pieces(300_000);
    device
}

/// Runs seeded cases in f32 on every device. GPUs get fewer, as each may compile a kernel.
fn on_every_device<S: Strategy>(cases: S, run: impl Fn(&Trial, S::Value) -> Result<(), Fault>) {
    for device in devices().into_iter().chain([cpu_on_burn()]) {
        let cases_here = if device.is_cpu() && !device.is_on_burn() { 48 } else { 8 };
        let config = ProptestConfig {
            cases: cases_here,
            rng_seed: RngSeed::Fixed(7),
            max_shrink_iters: 0,
            failure_persistence: None,
            ..Default::default()
        };
        let result = TestRunner::new(config)
            .run(&cases, |case| Ok(run(&Trial::new(&device, DType::F32, 1), case)?));
        result.unwrap_or_else(|error| panic!("on {}: {error}", name(&device)));
    }
}

fn needs(dtype: DType, paths: &[FastPath]) -> Needs {
    Needs { dtype, weights: dtype, formats: vec![], paths: paths.into() }
}

#[test]
fn attention_matches_on_ragged_sizes() {
    let sizes = (1..3usize, 1..4usize, 1..200usize, 1..200usize, 8..=48usize);
    on_every_device(
        (sizes, 1..3usize, any::<bool>(), any::<Option<[bool; 4]>>()),
        |trial, (sizes, group, causal, bias)| {
            let (batch, key_heads, queries, keys, head_size) = sizes;
            let heads = key_heads * group;
            let full = [batch, heads, queries, keys];
            let bias = bias
                .map(|kept| std::array::from_fn(|axis| if kept[axis] { full[axis] } else { 1 }));
            trial.attention(AttentionCase {
                batch,
                heads,
                group,
                queries,
                keys,
                head_size,
                causal,
                bias,
            })
        },
    );
}

#[test]
fn attention_matches_for_every_models_head_size_and_over_several_cpu_tiles() {
    for device in devices() {
        for (head_size, queries, keys) in [
            (8, 131, 1100),
            (40, 67, 77),
            (64, 70, 77),
            (80, 65, 77),
            (128, 66, 65),
            (160, 30, 65),
            (512, 9, 66),
        ] {
            let case = AttentionCase {
                batch: 1,
                heads: 1,
                group: 1,
                queries,
                keys,
                head_size,
                causal: false,
                bias: None,
            };
            assert_eq!(
                Trial::new(&device, DType::F32, 2).attention(case),
                Ok(()),
                "{case:?} on {}",
                name(&device)
            );
        }
    }
}

/// As in a decoder whose captions are padded, and as across the few states of each of many tokens.
pub const GROUPED_CASES: [AttentionCase; 2] = {
    let padded = AttentionCase {
        batch: 2,
        heads: 6,
        group: 3,
        queries: 67,
        keys: 67,
        head_size: 128,
        causal: true,
        bias: Some([2, 1, 1, 67]),
    };
    [
        padded,
        AttentionCase {
            batch: 9,
            heads: 2,
            group: 1,
            queries: 12,
            keys: 12,
            causal: false,
            bias: None,
            ..padded
        },
    ]
};

#[test]
fn attention_matches_with_grouped_heads_and_with_many_short_sequences() {
    for (device, case) in
        devices().iter().flat_map(|device| GROUPED_CASES.map(|case| (device, case)))
    {
        let result = Trial::new(device, DType::F32, 2).attention(case);
        assert_eq!(result, Ok(()), "{case:?} on {}", name(device));
    }
}

#[test]
fn attention_matches_on_the_cpu_for_a_lone_query_and_where_causal_tiles_are_skipped() {
    let cases = [(1, 301, false, Some([2, 1, 1, 301])), (1, 7, true, None), (600, 600, true, None)];
    for (queries, keys, causal, bias) in cases {
        let case = AttentionCase {
            batch: 2,
            heads: 4,
            group: 2,
            queries,
            keys,
            head_size: 12,
            causal,
            bias,
        };
        assert_eq!(Trial::new(&Device::cpu(), DType::F32, 2).attention(case), Ok(()), "{case:?}");
    }
}

#[test]
fn a_gates_factor_keeps_its_product_within_f16() {
    for device in devices().into_iter().filter(|device| dtypes(device).contains(&DType::F16)) {
        let large = Tensor::from_values(&device, &[1, 4], DType::F16, &[1024.0; 4]);
        let factor = 1.0 / 256.0;
        let gate = Gate {
            activation: Activation::Silu,
            gates: large.clone(),
            values: large.clone(),
            factor,
        };
        assert_eq!(gate.forward().read(), Ok(vec![4096.0; 4]));
        assert_eq!(
            gate.backward(&large).map(|grad| grad.read()),
            [(); 2].map(|()| Ok(vec![4096.0; 4]))
        );
    }
}

#[test]
fn masked_keys_get_no_weight_and_a_query_that_sees_nothing_gets_zeros() {
    for device in devices() {
        let tensor = |shape: &[usize], values: &[f32]| {
            Tensor::from_values(&device, shape, DType::F32, values)
        };
        let x = tensor(&[1, 2, 8], &[[1.0; 8], [3.0; 8]].concat());
        let hidden = f32::NEG_INFINITY;
        let bias = Some(tensor(&[1, 1, 2, 2], &[0.0, hidden, hidden, hidden]));
        let attention =
            Attention { q: x.clone(), k: x.clone(), v: x.clone(), heads: 1, causal: false, bias };
        let output = attention.forward();
        let expected = [[1.0; 8], [0.0; 8]].concat();
        assert_eq!(output.out.read().unwrap(), expected, "on {}", name(&device));
        let gradients = attention.backward(&output, &x).map(|gradient| gradient.read().unwrap());
        for (gradient, expected) in
            gradients.iter().zip([&vec![0.0; 16], &vec![0.0; 16], &expected])
        {
            assert!(
                gradient.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
                "on {}",
                name(&device)
            );
        }
    }
}

/// Each tile of keys scores far above the last, or far below, so rows are rescaled again and again.
#[test]
fn attention_follows_scores_that_outgrow_their_headroom() {
    let tokens = 200;
    let width = 40;
    let results = devices().into_iter().map(|device| {
        let tensor = |value: &dyn Fn(f32, usize) -> f32| {
            let values: Vec<_> =
                (0..tokens * width).map(|i| value((i / width) as f32, i)).collect();
            Tensor::from_values(&device, &[1, tokens, width], DType::F32, &values)
        };
        let q = tensor(&|token, _| token.cos());
        let k = tensor(&|token, _| token / 12.0);
        let v = tensor(&|_, i| (i as f32).sin());
        Attention { q, k, v, heads: 1, causal: false, bias: None }.forward().out.read().unwrap()
    });
    let plain: Vec<f32> = (0..tokens * width)
        .map(|i| {
            let weight =
                |key| (((i / width) as f64).cos() * key as f64 / 12.0 * 40f64.sqrt()).exp();
            let mixed =
                (0..tokens).map(|key| weight(key) * ((key * width + i % width) as f64).sin());
            (mixed.sum::<f64>() / (0..tokens).map(weight).sum::<f64>()) as f32
        })
        .collect();
    for result in results {
        assert!(result.iter().zip(&plain).all(|(ours, plain)| (ours - plain).abs() < 1e-4));
    }
}

#[test]
fn work_that_repeats_is_replayed_as_one_launch() {
    for device in cards().map(|card| open(card, MEMORY)) {
        device.card().unwrap().turn_on(FastPath::Replay);
        let replays = crate::GraphCache::default();
        let x = Tensor::from_values(&device, &[1, 1], DType::F32, &[1.0]);
        let launches = [(); 4].map(|()| {
            let out = replays.run(&device, vec![x.clone()], || {
                (0..5).fold(x.clone(), |x, _| pointwise::add(&x, &x))
            });
            assert_eq!(out.read(), Ok(vec![32.0]));
            device.take_work().launches
        });
        assert_eq!(launches, [5, 6, 1, 1]);
    }
}

/// Otherwise the card would stand idle while the host runs through the whole of a step.
#[test]
fn a_replay_starts_at_the_first_launch_after_each_copy() {
    for device in cards().map(|card| open(card, MEMORY)) {
        device.card().unwrap().turn_on(FastPath::Replay);
        let replays = crate::GraphCache::default();
        let x = Tensor::from_values(&device, &[1, 1], DType::F32, &[1.0]);
        let work = || {
            device.take_work();
            let doubled = pointwise::add(&x, &x);
            let before_copy = device.take_work().launches;
            let y = Tensor::from_values(&device, &[1, 1], DType::F32, &[3.0]);
            let during_copy = device.take_work().launches;
            let sum = pointwise::add(&doubled, &y);
            (sum, [before_copy, during_copy, device.take_work().launches])
        };
        for _ in 0..2 {
            replays.run(&device, vec![x.clone()], work);
        }
        let (sum, launches) = replays.run(&device, vec![x.clone()], work);
        assert_eq!(launches, [1, 0, 1]);
        assert_eq!(sum.read(), Ok(vec![5.0]));
    }
}

/// In half precision such a tensor ends in two spare bytes, which once shifted the pairing of rows.
#[test]
fn rows_are_paired_rightly_where_a_tensor_has_an_odd_length() {
    for device in devices().into_iter().filter(|device| dtypes(device).contains(&DType::F16)) {
        let tensor = |shape: &[usize], values: &[f32]| {
            Tensor::from_values(&device, shape, DType::F16, values)
        };
        let x = tensor(&[3, 3, 1], &[1.0; 9]);
        let each = tensor(&[3, 1], &[1.0, 2.0, 3.0]);
        let expected = [1.0, 2.0, 3.0].map(|value| [value; 3]).concat();
        assert_eq!(crate::scaling::multiply(&x, &each, DType::F16).read(), Ok(expected.clone()));
        assert_eq!(pointwise::combine(0.0, &x, 1.0, &each, DType::F16).read(), Ok(expected));
    }
}

#[test]
fn attention_memory_grows_linearly() {
    let peak = |tokens| {
        let device = Device::dry_gpu(1 << 31);
        let x = || Tensor::empty(&device, &[1, tokens, 320], DType::F16);
        let attention = Attention { q: x(), k: x(), v: x(), heads: 8, causal: false, bias: None };
        attention.backward(&attention.forward(), &x());
        device.peak()
    };
    assert_eq!(peak(16_384), 16 * peak(1024));
}

#[test]
fn matmuls_match_on_ragged_sizes() {
    on_every_device([1..700usize, 1..700usize, 1..400usize], |trial, sizes| {
        trial.linear(sizes, DType::F32)
    });
    on_every_device(
        ([1..1500usize, 1..50usize, 1..50usize], 1..20usize),
        |trial, (sizes, rank)| trial.adapter(sizes, rank),
    );
}

/// Convolutions of each size, stride and padding, on pictures whose sides are in `sides`.
fn convolutions(sides: std::ops::Range<usize>) -> impl Strategy<Value = Convolution> + Clone {
    let sizes = prop::sample::select(vec![1, 3]);
    let parts = (sizes, 1..=2usize, [0..2usize, 0..2usize], [sides.clone(), sides]);
    parts.prop_map(|(size, stride, padded, input)| Convolution {
        size,
        stride,
        padding: padded.map(|padded| padded * (size / 2)),
        input,
        output: input.map(|side| side.div_ceil(stride)),
    })
}

#[test]
fn convolutions_match_on_ragged_sizes() {
    on_every_device(
        (1..3usize, [1..150usize, 1..40usize], convolutions(1..14)),
        |trial, (batch, channels, shape)| trial.convolution(batch, channels, shape, DType::F32),
    );
}

/// These are wide and large enough for Winograd's method, and the last has several blocks of tiles.
#[test]
fn large_convolutions_match_on_the_cpu() {
    for (batch, channels, input, weights) in [
        (1, [128, 144], [15, 17], DType::F32),
        (2, [160, 128], [13, 18], DType::F16),
        (2, [32, 64], [17, 22], DType::F32),
        (1, [48, 96], [21, 19], DType::F16),
        (1, [128, 128], [67, 70], DType::BF16),
    ] {
        let shape = Convolution { size: 3, stride: 1, padding: [1; 2], input, output: input };
        assert_eq!(
            Trial::new(&Device::cpu(), DType::F32, 1).convolution(batch, channels, shape, weights),
            Ok(())
        );
    }
}

#[test]
fn norms_match_on_ragged_sizes() {
    on_every_device(
        (1..3usize, 1..900usize, 1..5usize, 1..12usize, any::<[bool; 4]>()),
        |trial, (batch, pixels, groups, each, options)| {
            trial.group_norm([batch, pixels, groups * each], groups, options[0])?;
            trial.token_norm([batch, groups, pixels], options)
        },
    );
}

#[test]
fn moments_of_bands_merge_to_those_of_the_picture_even_far_from_zero() {
    for device in devices() {
        let values: Vec<f32> =
            (0..6000).map(|i| 300.0 + (i as f32 * 0.7).sin() + (i / 3000) as f32).collect();
        let x = Tensor::from_values(&device, &[1, 50, 30, 4], DType::F32, &values);
        let [weight, bias] =
            [1.0, 0.0].map(|value| Tensor::from_values(&device, &[4], DType::F32, &[value; 4]));
        let norm = crate::norm::GroupNorm { groups: 1, epsilon: 0.0, weight, bias, silu: false };
        let [top, bottom] = [0..7, 7..50].map(|rows| Moments::of(&layout::narrow(&x, 1, rows), 1));
        let normal = norm.apply(&x, &top.merged(&bottom)).read().unwrap();
        let mean = |power| normal.iter().map(|value| value.powi(power)).sum::<f32>() / 6000.0;
        assert!(mean(1).abs() < 1e-3 && (mean(2) - 1.0).abs() < 1e-3, "on {}", name(&device));
    }
}

#[test]
fn small_kernels_match_on_ragged_sizes() {
    on_every_device([1..4usize, 1..9usize, 1..9usize, 1..40usize], |trial, shape| {
        trial.pointwise([shape[0], shape[1], 2 * shape[3]])?;
        trial.scaling([shape[0], shape[1] * shape[2] * 3, shape[3]], DType::F32)?;
        trial.gate([shape[0], shape[1], shape[2] * shape[3] * 7], Activation::Sigmoid)?;
        trial.loss([shape[0], shape[1] * shape[3]])?;
        if !trial.device.is_on_burn() {
            trial.optimizer(1 + shape.iter().product::<usize>() * 40)?;
        }
        trial.dropout([shape[1], shape[3]])?;
        trial.layout(shape)
    });
}

#[test]
fn the_self_check_passes_in_every_type_within_its_memory() {
    for device in cards().map(|card| open(card, MEMORY)).chain([Device::cpu()]) {
        for dtype in dtypes(&device) {
            let weights = if dtypes(&device).contains(&DType::F16) && dtype == DType::F32 {
                DType::F16
            } else {
                dtype
            };
            let paths = [FastPath::Narrow, FastPath::Cublas, FastPath::Overlap, FastPath::Replay];
            let needs = Needs { weights, formats: Format::ALL.into(), ..needs(dtype, &paths) };
            assert_eq!(verify(&device, &needs, &|| ()), Ok(vec![]), "{dtype} on {}", name(&device));
        }
    }
}

#[test]
fn a_step_that_is_wrong_only_as_a_whole_loses_its_paths_and_then_its_device() {
    let fault = Fault::Wrong { kernel: "a step", error: 1.0, limit: 0.1 };
    for device in cards().map(|card| open(card, MEMORY)) {
        let card = device.card().unwrap();
        [FastPath::MatmulUnits, FastPath::AttentionUnits]
            .into_iter()
            .for_each(|path| card.turn_on(path));
        let step = || if card.uses(FastPath::AttentionUnits) { Err(fault.clone()) } else { Ok(()) };
        let rejected = Rejected { path: FastPath::AttentionUnits, fault: fault.clone() };
        assert_eq!(verify_whole(&device, &step), Ok(vec![rejected]));
        assert_eq!(card.paths_in_use(), [FastPath::MatmulUnits]);
        assert_eq!(verify_whole(&device, &|| Err(fault.clone())), Err(fault.clone()));
    }
}

#[test]
fn a_device_that_runs_out_says_so_on_reading_and_gives_no_values() {
    for device in cards().map(|card| open(card, 1 << 20)) {
        let small = pointwise::zeros(&device, &[1, 16], DType::F32);
        assert_eq!(small.read(), Ok(vec![0.0; 16]));
        let large = pointwise::zeros(&device, &[1, 1 << 20], DType::F32);
        assert_eq!(
            pointwise::add(&large, &large).read(),
            Err(DeviceError::Refused { bytes: 4 << 20 })
        );
        assert!(small.read().is_err());
    }
}
