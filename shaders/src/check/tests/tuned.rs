//! The paths on matrix units, and how the self-check chooses among them. The laboratory runs these
//! on CUDA too. Software Vulkan emulates its matrix units slowly, and so gets fewer cases.

use std::collections::BTreeSet;

use super::*;
use crate::check::heavy::{self, Group};
use crate::{InjectedFault, Variant};

/// Each card that has matrix units, with each type that they take.
fn cards_with_units() -> Vec<(Card, DType)> {
    let each = [DType::F16, DType::BF16]
        .into_iter()
        .flat_map(|dtype| cards().map(move |card| (card, dtype)));
    let found: Vec<_> =
        each.filter(|(card, dtype)| card.offers(FastPath::MatmulUnits, *dtype)).collect();
    if found.is_empty() {
        writeln!(std::io::stderr(), "\n*** NO MATRIX UNITS: THEIR KERNELS WERE NOT TESTED. ***\n")
            .unwrap();
    }
    found
}

/// Those cards with the tuned paths on, and whether each is emulated.
fn tuned_devices() -> impl Iterator<Item = (Device, DType, bool)> {
    cards_with_units().into_iter().map(|(card, dtype)| {
        let is_emulated = card.is_emulated();
        let device = open(card, MEMORY + 256);
        for path in [FastPath::Narrow, FastPath::TunedMatmul, FastPath::TunedAttention] {
            assert_eq!(verify_path(&device, path, dtype, dtype, &|| ()), None);
        }
        (device, dtype, is_emulated)
    })
}

#[test]
fn every_path_passes_and_is_then_used() {
    for (card, dtype) in cards_with_units() {
        let device = open(card, MEMORY + 256);
        let needs = needs(dtype, &FastPath::ALL);
        assert_eq!(verify_arena(&device), Ok(()));
        for path in needs.offered(&device) {
            assert_eq!(verify_path(&device, path, dtype, dtype, &|| ()), None);
        }
        let card = device.card().unwrap();
        assert_eq!(card.paths_in_use(), needs.offered(&device));
        assert!(FastPath::UNITS.iter().all(|path| card.uses(*path)));
    }
}

#[test]
fn matmuls_match_on_ragged_sizes() {
    let shapes = convolutions(6..14);
    let cases = ([33..200usize, 5..70usize, 5..25usize], [5..12usize, 5..12usize], shapes);
    for (device, dtype, is_emulated) in tuned_devices() {
        let config = ProptestConfig {
            cases: if is_emulated { 2 } else { 8 },
            rng_seed: RngSeed::Fixed(7),
            max_shrink_iters: 0,
            failure_persistence: None,
            ..Default::default()
        };
        let trial = Trial::new(&device, dtype, 1);
        let result =
            TestRunner::new(config).run(&cases, |([rows, inputs, outputs], channels, shape)| {
                trial.linear([rows, 8 * inputs, 8 * outputs], dtype)?;
                Ok(trial.convolution(4, channels.map(|lines| 8 * lines), shape, dtype)?)
            });
        result.unwrap_or_else(|error| panic!("{dtype} on {}: {error}", name(&device)));
    }
}

#[test]
fn the_models_shapes_take_the_tuned_kernels_and_each_variant_passes() {
    for (device, dtype, is_emulated) in tuned_devices() {
        let tuned = heavy::GROUPS.into_iter().filter(|group| match group {
            Group::Attention(head_size) => !is_emulated || *head_size == 40,
            Group::Convolution => !is_emulated,
            Group::Vae => false,
            Group::Matmul | Group::Narrow => true,
        });
        let mut variants = heavy::variants(&Vec::from_iter(tuned), dtype);
        // Software Vulkan treats this head as AMD's cards do.
        let head_size = 80;
        let backward = true;
        variants.insert(Variant::Attention {
            dtype,
            head_size,
            causal: true,
            biased: true,
            backward,
        });
        let paths = variants.iter().map(|variant| path_of(*variant, device.card().unwrap()));
        assert!(
            paths.into_iter().all(|path| path.is_some_and(|path| FastPath::TUNED.contains(&path)))
        );
        let mut passed = BTreeSet::new();
        assert_eq!(verify_variants(&device, &variants, &mut passed, &|| ()), Ok(vec![]));
        assert!(passed.len() >= 10);
    }
}

#[test]
fn attention_matches_on_ragged_sizes() {
    for (device, dtype, is_emulated) in tuned_devices() {
        let cases = [
            (2, 3, 1, 1, 77, false),
            (1, 2, 2, 130, 1, false),
            (2, 1, 1, 128, 64, false),
            (1, 2, 2, 97, 150, true),
        ];
        for (batch, heads, group, queries, keys, causal) in cases {
            let biases = [None, Some([batch, 1, 1, keys])];
            for bias in biases.into_iter().take(if is_emulated { 1 } else { 2 }) {
                let head_size = if bias.is_some() { 64 } else { 40 };
                let case =
                    AttentionCase { batch, heads, group, queries, keys, head_size, causal, bias };
                assert_eq!(Trial::new(&device, dtype, 2).attention(case), Ok(()), "{case:?}");
            }
        }
    }
}

#[test]
fn attention_matches_with_grouped_heads_and_with_many_short_sequences() {
    for (device, dtype, is_emulated) in tuned_devices() {
        for case in GROUPED_CASES {
            // Software Vulkan has compiled the kernels for this head already.
            let plain = AttentionCase { head_size: 40, causal: false, bias: None, ..case };
            let case = if is_emulated { plain } else { case };
            assert_eq!(Trial::new(&device, dtype, 2).attention(case), Ok(()), "{case:?}");
        }
    }
}

/// Scores grow or shrink from tile to tile, and a bias hides all keys from the first query.
#[test]
fn attention_follows_growing_scores_and_gives_zeros_where_it_sees_nothing() {
    let tokens = 200;
    let width = 64;
    for (device, dtype, _) in tuned_devices() {
        let [ours, plain] = [&device, device.host()].map(|device| {
            let tensor = |value: &dyn Fn(f32, usize) -> f32| {
                let values =
                    Vec::from_iter((0..tokens * width).map(|i| value((i / width) as f32, i)));
                Tensor::from_values(device, &[1, tokens, width], dtype, &values)
            };
            let q = tensor(&|token, _| token.cos());
            let k = tensor(&|token, _| token / 24.0);
            let hidden = [&[f32::NEG_INFINITY], &vec![0.0; tokens - 1][..]].concat();
            let bias = Some(Tensor::from_values(device, &[1, 1, tokens, 1], DType::F32, &hidden));
            let v = tensor(&|_, i| (i as f32).sin());
            let attention = Attention { q, k, v: v.clone(), heads: 1, causal: false, bias };
            let output = attention.forward();
            let [.., of_values] = attention.backward(&output, &v);
            [output.out, of_values]
        });
        assert_eq!(ours[0].read().unwrap()[..width], [0.0; 64]);
        for (ours, plain) in ours.iter().zip(&plain) {
            assert_eq!(
                Trial::new(&device, dtype, 0).compare_values("attention", ours, &plain.values()),
                Ok(())
            );
        }
    }
}

#[test]
fn a_path_that_fails_gives_way_to_its_fallback() {
    for (card, dtype) in cards_with_units().into_iter().take(1) {
        let device = open(card.with_injected_fault(Some(InjectedFault::Tuned)), MEMORY);
        let card = device.card().unwrap();
        assert_eq!(verify_path(&device, FastPath::AttentionUnits, dtype, dtype, &|| ()), None);
        // As if the path had passed with another head, and this variant alone were wrong.
        card.set(FastPath::TunedAttention, card.width_of(FastPath::AttentionUnits));
        let variant = Variant::Attention {
            dtype,
            head_size: 40,
            causal: false,
            biased: false,
            backward: true,
        };
        let mut passed = BTreeSet::new();
        let rejected = verify_variants(&device, &[variant].into(), &mut passed, &|| ()).unwrap();
        assert!(
            matches!(
                rejected[..],
                [Rejected { path: FastPath::TunedAttention, fault: Fault::Wrong { .. } }]
            ),
            "{rejected:?}"
        );
        assert_eq!((path_of(variant, card), passed.len()), (Some(FastPath::AttentionUnits), 1));
    }
}

#[test]
fn a_path_that_fails_the_self_check_is_not_used() {
    for (card, dtype) in cards_with_units().into_iter().take(1) {
        let device = open(card.with_injected_fault(Some(InjectedFault::OnUnits)), MEMORY);
        let paths = [FastPath::AttentionUnits, FastPath::TunedAttention];
        for path in paths {
            let rejected = verify_path(&device, path, dtype, dtype, &|| ());
            assert!(
                matches!(rejected, Some(Rejected { fault: Fault::Wrong { .. }, .. })),
                "{rejected:?}"
            );
        }
        assert_eq!(device.card().unwrap().paths_in_use(), []);
        assert_eq!(check_attention(&Trial::new(&device, dtype, 3)), Ok(()));
    }
}

/// Which paths are faster is the machine's affair. That each is on or named as slower is not.
#[test]
fn tuning_checks_real_sizes_and_leaves_each_path_on_unless_it_is_slower() {
    for (device, dtype, _) in tuned_devices().take(1) {
        let card = device.card().unwrap();
        let kept = [FastPath::TunedAttention];
        let (tuning, rejected) = tune(&device, dtype, &kept, &|| ()).unwrap();
        assert_eq!((rejected, card.speeds()), (vec![], tuning.speeds));
        assert_eq!(card.uses(FastPath::TunedMatmul), tuning.slower.is_empty());
        assert!(
            card.uses(FastPath::TunedAttention) && tuning.speeds.matmul >= tuning.speeds.portable
        );
    }
}
