//! The backend extension, through which a Burn program calls this crate's kernels and Burn's
//! autodiff calls their gradients.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, backend_extension};
use burn_cubecl::CubeBackend;

use super::bridge::{Bridge, adopt};
use super::{Allowance, Plain};
use crate::{DType, Device, Tensor};

const MAX_INPUTS: usize = 3;

/// From the gradient of a result to that of each input that is wanted.
pub type Pullback = Arc<dyn Fn(Tensor, &[bool]) -> Vec<Option<Tensor>> + Send + Sync>;

/// Some kernels and their gradient, as one node of Burn's graph.
#[derive(Clone)]
pub struct Operation(Arc<dyn Fn(Vec<Tensor>) -> (Tensor, Pullback) + Send + Sync>);

/// A device's kernels, for Burn's tensors.
#[derive(Clone)]
pub struct Kernels(Device);

impl Operation {
    /// `forward` takes up to three inputs. Its pullback owns all that is kept for the backward pass.
    pub(super) fn new(
        forward: impl Fn(Vec<Tensor>) -> (Tensor, Pullback) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(forward))
    }

    /// What it is to be allowed on inputs of `shapes` in f32, found by running both its passes dry.
    /// That counts the inputs and the result too. `device` learns the variants of its kernels.
    pub fn rehearse(&self, device: &Device, shapes: &[&[usize]]) -> Allowance {
        let dry = if device.is_cpu() { Device::dry_cpu() } else { Device::dry_gpu(u64::MAX / 2) };
        let dry = dry.on_burn(device.is_on_burn());
        dry.pools(|pools| pools.piece_bytes = device.pools(|pools| pools.piece_bytes));
        let mut flops = 0;
        let variants = dry.variants(|| {
            let inputs = shapes.iter().map(|shape| Tensor::empty(&dry, shape, DType::F32));
            let (out, pullback) = self.0(inputs.collect());
            flops = dry.take_work().flops as usize;
            pullback(out, &vec![true; shapes.len()]);
        });
        variants.into_iter().for_each(|variant| device.note(variant));
        Allowance { kept: 0, working: (dry.peak() + dry.allowance_peak()) as usize, flops }
    }
}

impl Kernels {
    pub fn of(device: &Device) -> Self {
        Self(device.pooled().clone())
    }

    pub fn apply<const D: usize, const N: usize>(
        &self,
        operation: Operation,
        inputs: [Plain<D>; N],
    ) -> Plain<D> {
        // A node has a fixed number of parents, so the first stands in for any that are missing.
        let [first, second, third] =
            [0, 1, 2].map(|place| inputs.get(place).unwrap_or(&inputs[0]).clone().into_dispatch());
        drop(inputs);
        let call = Call { device: self.0.clone(), operation, inputs: N };
        Plain::from_dispatch(Dispatch::operate(first, second, third, call))
    }
}

struct Call {
    device: Device,
    operation: Operation,
    /// How many of the tensors count.
    inputs: usize,
}

impl Call {
    fn run<B: Bridge>(self, all: [FloatTensor<B>; MAX_INPUTS]) -> (FloatTensor<B>, Node) {
        let Self { device, operation, inputs } = self;
        let inputs = Vec::from_iter(all.into_iter().take(inputs).map(|x| B::import(x, &device)));
        let shapes = inputs.iter().map(|x| x.shape().to_vec()).collect();
        let (out, pullback) = operation.0(inputs);
        (B::export(out), Node { device, shapes, pullback })
    }
}

#[backend_extension(Cube, Flex, Autodiff)]
trait Extension: Backend {
    fn operate(
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        call: Call,
    ) -> FloatTensor<Self>;
}

impl Extension for Flex {
    fn operate(
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        call: Call,
    ) -> FloatTensor<Self> {
        call.run::<Self>([first, second, third]).0
    }
}

impl Extension for CubeBackend {
    fn operate(
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        call: Call,
    ) -> FloatTensor<Self> {
        call.run::<Self>([first, second, third]).0
    }
}

impl<B: Bridge, C: CheckpointStrategy> Extension for Autodiff<B, C> {
    fn operate(
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        call: Call,
    ) -> FloatTensor<Self> {
        let inputs = [first, second, third];
        let parents = inputs.each_ref().map(|x| x.node());
        let (out, node) = call.run::<B>(inputs.map(|x| x.into_primitive()));
        match Backward::<B, MAX_INPUTS>::prepare::<C>(Step, parents).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish(node, out),
            OpsKind::UnTracked(step) => step.finish(out),
        }
    }
}

#[derive(Debug)]
struct Step;

#[derive(Clone)]
struct Node {
    device: Device,
    shapes: Vec<Vec<usize>>,
    pullback: Pullback,
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an operation on {:?}", self.shapes)
    }
}

impl<B: Bridge> Backward<B, MAX_INPUTS> for Step {
    type State = Node;

    fn backward(self, ops: Ops<Node, MAX_INPUTS>, grads: &mut Gradients, _: &mut Checkpointer) {
        let Node { device, shapes, pullback } = ops.state;
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let grad = B::import(grads.consume::<B>(&ops.node), &device);
        let gradients = pullback(grad, &wanted[..shapes.len()]);
        for ((parent, gradient), shape) in ops.parents.into_iter().zip(gradients).zip(shapes) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                grads.register::<B>(parent.id, B::export(gradient.reshape(&shape)));
            }
        }
    }
}

/// Where Burn's backward pass starts. Burn starts only from a loss, so this stands for one whose
/// gradient by a result is whatever it is later given. It keeps nothing of that result.
pub(super) struct Root<const D: usize> {
    loss: Plain<D>,
    grad: Arc<Mutex<Option<Tensor>>>,
}

impl<const D: usize> Root<D> {
    pub fn after(device: &Device, result: Plain<D>) -> Self {
        let grad = Arc::<Mutex<Option<Tensor>>>::default();
        let given = grad.clone();
        let operation = Operation::new(move |inputs| {
            let given = given.clone();
            let loss = Tensor::empty(inputs[0].device(), &[1; D], DType::F32);
            let take = move || given.lock().unwrap_or_else(PoisonError::into_inner).take();
            (loss, Arc::new(move |_, _| vec![take()]))
        });
        Self { loss: Kernels::of(device).apply(operation, [result]), grad }
    }

    /// The gradient of each of `leaves`, with zeros for one that the result does not depend on.
    pub fn backward(self, grad: Tensor, leaves: impl Iterator<Item = Plain<D>>) -> Vec<Plain<D>> {
        *self.grad.lock().unwrap_or_else(PoisonError::into_inner) = Some(grad);
        let mut gradients = self.loss.backward();
        let take = |leaf: Plain<D>| {
            leaf.grad_remove(&mut gradients).unwrap_or_else(|| leaf.inner().zeros_like())
        };
        leaves.map(take).collect()
    }
}

/// `inputs` in Burn's graph, and apart from them those that are `wanted`.
pub(super) fn track<const D: usize>(
    inputs: impl IntoIterator<Item = Plain<D>>,
    wanted: &[bool],
) -> (Vec<Plain<D>>, Vec<Plain<D>>) {
    let tracked = |(x, wanted): (Plain<D>, &bool)| x.autodiff().set_require_grad(*wanted);
    let inputs = Vec::from_iter(inputs.into_iter().zip(wanted).map(tracked));
    let leaves = inputs.iter().zip(wanted).filter(|(_, wanted)| **wanted).map(|(x, _)| x.clone());
    let leaves = leaves.collect();
    (inputs, leaves)
}

/// By Burn's autodiff, the gradient of each of a layer's inputs that is `wanted`.
pub fn differentiate<const D: usize>(
    device: &Device,
    inputs: Vec<Plain<D>>,
    wanted: &[bool],
    grad: Plain<D>,
    layer: &dyn Fn(Vec<Plain<D>>) -> Plain<D>,
) -> Vec<Plain<D>> {
    let (inputs, leaves) = track(inputs, wanted);
    Root::after(device, layer(inputs)).backward(adopt(grad, device), leaves.into_iter())
}
