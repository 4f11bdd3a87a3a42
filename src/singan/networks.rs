//! The generator and the critic of one scale. Each is five 3 × 3 convolutions without padding, with
//! batch norm and a leaky ReLU between them, so each pixel of a result sees 11 × 11 of the input.
//!
//! Pictures are [1, H, W, C].

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use lorakiln_shaders::plain::{Kernels, Operation};
use lorakiln_shaders::pointwise::LEAK;

pub const LAYERS: usize = 5;
/// The pixels that a network takes off each side of its input.
pub const MARGIN: usize = LAYERS;
pub const EPSILON: f32 = 1e-5;

#[derive(Module, Debug)]
pub struct Network {
    pub layers: Vec<Layer>,
}

/// A convolution, after the norm and the activation of the layer before it. Cut so, a network hands
/// on only one value for each layer, and the critic's gradient needs no other.
#[derive(Module, Debug)]
pub struct Layer {
    pub norm: Option<Norm>,
    /// [1, 9, O, I]
    pub kernel: Param<Tensor<4>>,
    /// Only the generator's last layer has one. A norm takes any other away again, and the critic's
    /// last cancels out of its loss.
    pub bias: Option<Param<Tensor<4>>>,
}

/// Batch norm. A batch is one picture, so the statistics are always that picture's own.
#[derive(Module, Debug)]
pub struct Norm {
    pub weight: Param<Tensor<4>>,
    pub bias: Param<Tensor<4>>,
}

impl Network {
    /// With `width` channels inside, and all its parameters at zero.
    pub fn generator(width: usize) -> Self {
        let mut network = Self::new(width, 3);
        network.layers[LAYERS - 1].bias = Some(zeros([1, 1, 1, 3]));
        network
    }

    pub fn critic(width: usize) -> Self {
        Self::new(width, 1)
    }

    fn new(width: usize, last: usize) -> Self {
        let layer = |index: usize| {
            let inputs = if index == 0 { 3 } else { width };
            let outputs = if index == LAYERS - 1 { last } else { width };
            let norm = || Norm { weight: zeros([1, 1, 1, inputs]), bias: zeros([1, 1, 1, inputs]) };
            Layer {
                norm: (index > 0).then(norm),
                kernel: zeros([1, 9, outputs, inputs]),
                bias: None,
            }
        };
        Self { layers: (0..LAYERS).map(layer).collect() }
    }
}

fn zeros(shape: [usize; 4]) -> Param<Tensor<4>> {
    Param::from_tensor(Tensor::zeros(shape, &burn::tensor::Device::flex()))
}

impl Layer {
    pub fn forward(&self, kernels: &Kernels, x: Tensor<4>) -> Tensor<4> {
        let h = match &self.norm {
            Some(norm) => kernels.apply(Operation::leaky_relu(), [norm.forward(kernels, x)]),
            None => x,
        };
        let out = kernels.apply(Operation::convolution(), [h, self.kernel.val()]);
        match &self.bias {
            Some(bias) => out + bias.val(),
            None => out,
        }
    }

    /// The gradient of the convolution's input, from that of its result. With
    /// [`Norm::input_gradient`] it is the layer's backward pass written as forward operations, which
    /// autodiff can differentiate once more.
    pub fn convolution_gradient(&self, kernels: &Kernels, grad: Tensor<4>) -> Tensor<4> {
        kernels.apply(Operation::transposed_convolution(), [grad, self.kernel.val()])
    }
}

impl Norm {
    fn forward(&self, kernels: &Kernels, x: Tensor<4>) -> Tensor<4> {
        kernels.apply(Operation::instance_norm(EPSILON), [x, self.weight.val(), self.bias.val()])
    }

    /// The gradient of the norm's input `x`, from that of the activation after it. These are some
    /// channels, [1, pixels, C], as each is treated alone.
    pub fn input_gradient([grad, x, weight, bias]: [Tensor<3>; 4]) -> Tensor<3> {
        let centred = x.clone() - x.mean_dim(1);
        let scale = (centred.clone().square().mean_dim(1) + EPSILON).sqrt().recip();
        let normalized = centred * scale.clone();

        let before_activation =
            normalized.clone().detach() * weight.clone().detach() + bias.detach();
        let slope = before_activation.greater_elem(0.0).float() * (1.0 - LEAK) + LEAK;
        let grad = grad * slope;

        let along_itself = (grad.clone() * normalized.clone()).mean_dim(1);
        (grad.clone() - grad.mean_dim(1) - normalized * along_itself) * (weight * scale)
    }
}

/// The generator's picture: its network's result as a residual on the `coarse` picture.
pub fn refined(residual: Tensor<4>, coarse: Tensor<4>) -> Tensor<4> {
    // Some drivers' tanh overflows far from zero.
    residual.clamp(-10.0, 10.0).tanh() + coarse
}

/// For each pixel, how far the norm of the critic's gradient is from 1, squared (Gulrajani et al.,
/// 2017). As in SinGAN's own code, that norm is over the pixel's colours.
pub fn penalty(gradient: Tensor<4>) -> Tensor<4> {
    ((gradient.square().sum_dim(3) + 1e-12).sqrt() - 1.0).square()
}
