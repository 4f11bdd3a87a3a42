//! The Burn engine on a card, and the kernels that Burn programs call.

use super::*;
use crate::matmul::kernel_gradient;
use crate::plain::{Allowance, Graph, Kernels, Operation, Plain, each, pool_bytes};

fn waves(device: &Device, shape: &[usize], pitch: f32) -> Tensor {
    let values =
        (0..shape.iter().product()).map(|place: usize| (pitch * (place as f32).powf(1.1)).sin());
    Tensor::from_values(device, shape, DType::F32, &Vec::from_iter(values))
}

#[test]
fn the_self_check_passes_on_burn_with_attention_tiled_and_in_chunks() {
    let on_card = cards().take(1).map(|card| {
        let device = Device::gpu(card).on_burn(true);
        device.reserve(MEMORY).unwrap();
        device.reserve_pools(pool_bytes(1)).unwrap();
        (device, DType::F16)
    });
    for (device, dtype) in on_card.chain([(cpu_on_burn(), DType::BF16)]) {
        let dtype = if dtypes(&device).contains(&dtype) { dtype } else { DType::F32 };
        let needs = needs(dtype, &[FastPath::TiledAttention]);
        assert_eq!(verify(&device, &needs, &|| ()), Ok(vec![]), "on {}", name(&device));
    }
}

/// The channels take each of its ways: all taps at once, tap by tap, and Winograd's.
#[test]
fn a_kernels_gradient_is_the_sum_over_its_pixels() {
    let device = Device::cpu();
    for (batch, [height, width], inputs, outputs) in
        [(2, [5, 9], 20, 3), (2, [7, 4], 3, 12), (1, [1, 1], 16, 16), (2, [23, 38], 32, 48)]
    {
        let x = waves(&device, &[batch, height + 2, width + 2, inputs], 0.7);
        let grad = waves(&device, &[batch, height, width, outputs], 1.3);
        let ours = kernel_gradient(&x, &grad).read().unwrap();
        let [x, grad] = [x, grad].map(|tensor| tensor.read().unwrap());
        for (place, value) in ours.iter().enumerate() {
            let [tap, output, input] =
                [place / inputs / outputs, place / inputs % outputs, place % inputs];
            let term = |pixel: usize| {
                let row = pixel / width + pixel / width / height * 2 + tap / 3;
                let source = row * (width + 2) + pixel % width + tap % 3;
                grad[pixel * outputs + output] * x[source * inputs + input]
            };
            let expected: f32 = (0..batch * height * width).map(term).sum();
            assert!((value - expected).abs() < 2e-3, "{inputs} to {outputs}: {value}, {expected}");
        }
    }
}

#[test]
fn burns_autodiff_goes_through_the_tiled_attention_without_holding_its_scores() {
    const TOKENS: usize = 600;
    let gradients = |layer: &dyn Fn(&Kernels, [Plain<3>; 3]) -> Plain<3>| {
        let device = Device::cpu();
        let inputs = [0.3, 0.5, 0.9].map(|pitch| (waves(&device, &[1, TOKENS, 16], pitch), true));
        let mut out = Tensor::empty(&device, &[1, TOKENS, 16], DType::F32);
        let layer = |kernels: &Kernels, inputs| layer(kernels, each(inputs)).square();
        let graph = Graph::forward("test", inputs.into(), &mut out, Allowance::default(), &layer);
        let gradients = graph.unwrap().backward(&waves(&device, &[1, TOKENS, 16], 1.1));
        let values = gradients.into_iter().flat_map(|gradient| gradient.unwrap().read().unwrap());
        (Vec::from_iter(values), device.pooled_peak())
    };
    let (tiled, peak) =
        gradients(&|kernels, inputs| kernels.apply(Operation::attention(1, false, None), inputs));
    let (plain, _) = gradients(&|_, [q, k, v]| {
        burn::tensor::activation::softmax(q.matmul(k.transpose()) / 4.0, 2).matmul(v)
    });
    assert!(tiled.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-4));
    assert!(plain.iter().any(|value| value.abs() > 0.01));
    assert!(peak < (4 * TOKENS * TOKENS / 2) as u64, "{peak}");
}
