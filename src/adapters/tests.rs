//! The norm of each kind's change. `tests/cli/replay.rs` compares their maths with LyCORIS's.

use super::*;
use crate::autograd::{Form, Kronecker, Part};

/// A module of two fused layers, each with two inputs and one output.
fn module(kind: AdapterKind, rank: usize, structure: Structure) -> Module {
    let layer =
        |name: &str| Weight { part: Part::Denoiser, name: name.into(), form: Form::matrix(1, 2) };
    let kind = asked_for(&AdapterOptions { kind, ..AdapterOptions::default() });
    let spec = AdapterSpec { name: "qk".into(), kind, structure, rank, alpha: 0.5 * rank as f32 };
    let stage = [layer("q.weight"), layer("k.weight")];
    Adapters::new([&stage[..]], |_| Some(spec.clone())).modules.remove(0)
}

#[test]
fn a_change_has_its_norm_and_is_scaled_without_its_magnitudes() {
    let dora = Structure { dora: Some(DoraAxis::Output), ..Structure::default() };
    let kronecker = Kronecker { first: [2, 1], is_product: [false; 2] };
    // Each change is [[3, 4], [6, 8]], whose squared norm is 125.
    let cases = [
        (module(AdapterKind::Lora, 1, dora), vec![3.0, 4.0, 2.0, 4.0, 7.0, 7.0]),
        (
            module(AdapterKind::Lokr, 1, Structure { kronecker, ..dora }),
            vec![1.0, 2.0, 3.0, 4.0, 7.0, 7.0],
        ),
        (
            module(AdapterKind::Loha, 1, dora),
            vec![1.0, 2.0, 3.0, 2.0, 2.0, 2.0, 1.0, 2.0, 7.0, 7.0],
        ),
    ];
    for (module, mut values) in cases {
        assert!((module.norm(&values).unwrap() - 125f32.sqrt()).abs() < 1e-5);
        module.scale_change(&mut values, 2.0 / 125f32.sqrt());
        assert!((module.norm(&values).unwrap() - 2.0).abs() < 1e-5);
        assert!(values.ends_with(&[7.0, 7.0]));
    }
}
