//! The networks as lists of stages, with what each stage is allowed of Burn's memory.
//!
//! A model that is trained gives a map, of which a multiple of the mean is its loss.

use burn::tensor::Tensor;
use lorakiln_shaders::plain::{Allowance, Cut, Kernels, Operation, each};
use lorakiln_shaders::{DType, Device};

use super::networks::{self, EPSILON, Layer, Network, Norm};
use super::parameters::{bind, declare};
use crate::autograd::{Part, Pass, Scope, Var};
use crate::models::{Model, Role, Value};
use crate::nn::Declared;

const fn role(name: &'static str) -> Role {
    Role::Named(Part::Denoiser, name)
}

const PICTURE: Role = role("picture");
/// The coarser scale's picture, enlarged. The generator's input is that with noise, and padded.
const COARSE: Role = role("coarse");
const NOISY: Role = role("noisy");
/// The gradient of the sum of the critic's scores by each of them.
const ONES: Role = role("ones");
const MAP: Role = role("map");

pub const GENERATOR: &str = "generator";
pub const CRITIC: &str = "critic";

/// The tensors of a piece that [`Norm::input_gradient`] holds, and of a picture that a loss does.
const NORM_COPIES: usize = 12;
const PICTURE_COPIES: usize = 12;

/// The critic's score for each patch of a picture.
pub fn score(critic: &Network) -> Model {
    let (mut model, [picture]) = Model::new(Part::Denoiser, [PICTURE]);
    network(&mut model, CRITIC, critic, picture);
    model.giving(MAP)
}

/// The gradient penalty at each pixel of a picture.
pub fn penalty(critic: &Network) -> Model {
    let (mut model, [picture, ones]) = Model::new(Part::Denoiser, [PICTURE, ONES]);
    let inputs = network(&mut model, CRITIC, critic, picture);
    let layers = critic.layers.iter().zip(inputs).enumerate().rev();
    let gradient = layers.fold(ones, |grad, (index, (layer, input))| {
        input_gradient(&mut model, &path(CRITIC, index), layer, [grad, input])
    });
    of_pictures(&mut model, [gradient], 1, |[gradient]| networks::penalty(gradient));
    model.giving(MAP)
}

/// The generator's picture.
pub fn drawing(generator: &Network) -> Model {
    let (mut model, inputs) = Model::new(Part::Denoiser, [NOISY, COARSE]);
    generate(&mut model, generator, inputs);
    model.giving(PICTURE)
}

/// The critic's scores for that picture.
pub fn adversarial(generator: &Network, critic: &Network) -> Model {
    let (mut model, inputs) = Model::new(Part::Denoiser, [NOISY, COARSE]);
    let fake = generate(&mut model, generator, inputs);
    network(&mut model, CRITIC, critic, fake);
    model.giving(MAP)
}

/// Its squared differences from the real picture.
pub fn reconstruction(generator: &Network) -> Model {
    let (mut model, [noisy, coarse, real]) = Model::new(Part::Denoiser, [NOISY, COARSE, PICTURE]);
    let fake = generate(&mut model, generator, [noisy, coarse]);
    of_pictures(&mut model, [fake, real], 3, |[fake, real]| (fake - real).square());
    model.giving(MAP)
}

fn generate(model: &mut Model, generator: &Network, [noisy, coarse]: [Value; 2]) -> Value {
    let residual = network(model, GENERATOR, generator, noisy)[networks::LAYERS];
    of_pictures(model, [residual, coarse], 3, |[residual, coarse]| {
        networks::refined(residual, coarse)
    })
}

fn path(network: &str, layer: usize) -> String {
    format!("{network}.layers.{layer}")
}

/// Appends a stage for each layer. Returns the input of each, and then the last one's result.
fn network(model: &mut Model, name: &str, network: &Network, x: Value) -> Vec<Value> {
    let mut values = vec![x];
    for (index, layer) in network.layers.iter().enumerate() {
        let build = |scope: &Scope| (layer.clone(), declare(layer, scope));
        values.push(model.stage(
            &path(name, index),
            [values[index]],
            build,
            |(layer, numbers), pass, [x]| {
                let [_, height, width, _] = dims(&x);
                let shape = [1, height - 2, width - 2, layer.kernel.dims()[2]];
                let allowance = allowance(pass.bound.device, layer, dims(&x));
                let weights = numbers.iter().map(|number| pass.weight(*number));
                run(pass, layer, x, weights, (shape, allowance), Layer::forward)
            },
        ));
    }
    values
}

/// Appends the stage that takes the gradient of a layer's result back to its `input`.
fn input_gradient(
    model: &mut Model,
    path: &str,
    layer: &Layer,
    [grad, input]: [Value; 2],
) -> Value {
    let build = |scope: &Scope| (layer.clone(), declare(layer, scope));
    model.stage(path, [grad, input], build, |(layer, numbers), pass, [grad, input]| {
        let weights = Vec::from_iter(numbers.iter().map(|number| pass.weight(*number)));
        let (of_norm, of_kernel) = weights.split_at(weights.len() - 1);
        let convolution = Layer { norm: None, ..layer.clone() };
        let shapes = [&dims(&grad)[..], &layer.kernel.dims()];
        let allowance =
            rehearsed(pass.bound.device, &[(Operation::transposed_convolution(), &shapes)]);
        let weights = of_kernel.iter().cloned();
        let grad = run(
            pass,
            &convolution,
            grad,
            weights,
            (dims(&input), allowance),
            Layer::convolution_gradient,
        );

        let [weight, bias] = of_norm else { return grad };
        let cut = Cut::Channels(dims(&input)[3]);
        pass.piecewise(
            [grad, input, weight.clone(), bias.clone()],
            cut,
            NORM_COPIES,
            Norm::input_gradient,
        )
    })
}

/// Calls a method of `layer`, with the stage's `weights` as its parameters.
fn run(
    pass: &Pass,
    layer: &Layer,
    x: Var,
    weights: impl Iterator<Item = Var>,
    (shape, allowance): ([usize; 4], Allowance),
    method: fn(&Layer, &Kernels, Tensor<4>) -> Tensor<4>,
) -> Var {
    let layer = layer.clone();
    let declared = Declared { name: "layers", shape: shape.into(), dtype: DType::F32, allowance };
    pass.plain(weights.chain([x]).collect(), declared, move |kernels, mut inputs| {
        let x = inputs.pop().expect("the input follows the weights");
        method(&bind(&layer, inputs), kernels, x)
    })
}

/// Appends a stage without weights, from pictures to one of so many `channels`.
fn of_pictures<const N: usize>(
    model: &mut Model,
    inputs: [Value; N],
    channels: usize,
    layer: fn([Tensor<4>; N]) -> Tensor<4>,
) -> Value {
    model.stage(
        "",
        inputs,
        |_| (),
        move |(), pass, inputs| {
            let input @ [_, height, width, _] = dims(&inputs[0]);
            let half = PICTURE_COPIES / 2 * bytes(input);
            let allowance = Allowance { kept: half, working: half, flops: 0 };
            let shape = vec![1, height, width, channels];
            let declared = Declared { name: "losses", shape, dtype: DType::F32, allowance };
            pass.plain(inputs.into(), declared, move |_, inputs| layer(each(inputs)))
        },
    )
}

/// That of [`Layer::forward`]. Its graph keeps the activation's result.
fn allowance(device: &Device, layer: &Layer, input: [usize; 4]) -> Allowance {
    let of_convolution = [&input[..], &layer.kernel.dims()];
    let of_norm = [&input[..], &input[3..], &input[3..]];
    let operations = [
        (Operation::convolution(), &of_convolution[..]),
        (Operation::instance_norm(EPSILON), &of_norm),
        (Operation::leaky_relu(), &[&input[..]]),
    ];
    match layer.norm {
        Some(_) => Allowance { kept: bytes(input), ..rehearsed(device, &operations) },
        None => rehearsed(device, &operations[..1]),
    }
}

/// The most that any of these operations takes on inputs of its shapes. Only a dry device asks.
fn rehearsed(device: &Device, operations: &[(Operation, &[&[usize]])]) -> Allowance {
    let asked = operations.iter().filter(|_| device.is_dry());
    asked.map(|(operation, shapes)| operation.rehearse(device, shapes)).fold(
        Allowance::default(),
        |all, one| Allowance {
            kept: 0,
            working: all.working.max(one.working),
            flops: all.flops + one.flops,
        },
    )
}

fn dims(x: &Var) -> [usize; 4] {
    x.shape().try_into().expect("a picture has four axes")
}

fn bytes(dims: [usize; 4]) -> usize {
    dims.iter().product::<usize>() * size_of::<f32>()
}
