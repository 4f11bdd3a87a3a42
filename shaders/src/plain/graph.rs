//! A layer in plain Burn operations on whole tensors. Burn's own graph is kept for its backward pass.

use super::bridge::{fill, view};
use super::extension::{Root, track};
use super::pools::Claim;
use super::{Kernels, Plain};
use crate::Tensor;

/// What a layer declares in place of a dry run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    /// The bytes that Burn's graph holds between the two passes, apart from the inputs.
    pub kept: usize,
    /// The most bytes that either pass takes besides, with the result and the inputs' gradients.
    pub working: usize,
    /// The arithmetic of the forward pass. The backward pass is taken to have twice as much.
    pub flops: usize,
}

/// A forward pass that can be differentiated.
pub struct Graph<const D: usize> {
    /// What profiles call it.
    name: &'static str,
    /// Burn's graph reads these where they lie.
    inputs: Vec<(Tensor, bool)>,
    /// A dry device has none.
    nodes: Option<(Root<D>, Vec<Plain<D>>)>,
    allowance: Allowance,
    _kept: Claim,
}

type Layer<'a, const D: usize> = &'a dyn Fn(&Kernels, Vec<Plain<D>>) -> Plain<D>;

impl<const D: usize> Graph<D> {
    /// Fills `out` with what `layer` makes of the inputs, which it gets in their own types and with
    /// `D` axes. There is a graph if any input is marked true, as one whose gradient is wanted.
    pub fn forward(
        name: &'static str,
        inputs: Vec<(Tensor, bool)>,
        out: &mut Tensor,
        allowance: Allowance,
        layer: Layer<D>,
    ) -> Option<Self> {
        let device = out.device().clone();
        let kept = device.claim(allowance.kept);
        let _working = device.claim(allowance.working);
        let wanted = Vec::from_iter(inputs.iter().map(|(_, wanted)| *wanted));
        let is_tracked = wanted.contains(&true);

        let _running = device.run(name, allowance.flops, 2 * out.byte_size());
        let nodes = device.run_plainly(|| {
            let views = inputs.iter().map(|(x, _)| view(x, with_axes(x.shape())));
            let kernels = Kernels::of(&device);
            if !is_tracked {
                fill(out, layer(&kernels, views.collect()));
                return None;
            }
            let (views, leaves) = track(views, &wanted);
            let result = layer(&kernels, views);
            fill(out, result.clone().inner());
            Some((Root::after(&device, result), leaves))
        });
        device.take_on_pooled_failure();
        is_tracked.then(|| Self { name, inputs, nodes: nodes.flatten(), allowance, _kept: kept })
    }

    /// The gradient of each input that was marked, from `grad`, that of the result.
    pub fn backward(self, grad: &Tensor) -> Vec<Option<Tensor>> {
        let device = grad.device();
        let _working = device.claim(self.allowance.working);
        let room = |(x, wanted): &(Tensor, bool)| wanted.then(|| x.empty_like());
        let mut gradients = Vec::from_iter(self.inputs.iter().map(room));

        let _running = device.run(self.name, 2 * self.allowance.flops, 4 * grad.byte_size());
        device.run_plainly(|| {
            let (root, leaves) = self.nodes.expect("a device that computes has made the graph");
            let results = root.backward(grad.clone(), leaves.into_iter());
            gradients.iter_mut().flatten().zip(results).for_each(|(out, values)| fill(out, values));
        });
        device.take_on_pooled_failure();
        gradients
    }
}

/// `shape` with exactly `D` axes. Missing ones are put first, and extra ones join the second.
fn with_axes<const D: usize>(shape: &[usize]) -> [usize; D] {
    let mut dims = [1; D];
    match shape.len().checked_sub(D) {
        None | Some(0) => dims[D - shape.len()..].copy_from_slice(shape),
        Some(extra) => {
            dims.copy_from_slice(&shape[extra..]);
            dims[0] = shape[0];
            dims[1] = shape[1..extra + 2].iter().product();
        }
    }
    dims
}
