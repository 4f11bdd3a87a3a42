//! One comparison for each kernel, forward and backward, at any size.

use burn::tensor::{Gradients, Tensor as Plain};

use super::trial::{Fault, Trial};
use crate::attention::{self, Attention};
use crate::dropout::LoraDropout;
use crate::matmul::{self, Convolution, Matmul, Matrix};
use crate::norm::token::TokenNorm;
use crate::norm::{self, GroupNorm, Moments};
use crate::pointwise::{self, Activation, Gate};
use crate::quant::{self, Format};
use crate::scaling::Pairing;
use crate::{DType, Tensor, layout, scaling};

#[derive(Clone, Copy, Debug)]
pub struct AttentionCase {
    pub batch: usize,
    pub heads: usize,
    /// The query heads that share a key head.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub causal: bool,
    pub bias: Option<[usize; 4]>,
}

impl Trial<'_> {
    pub fn attention(&self, case: AttentionCase) -> Result<(), Fault> {
        let AttentionCase { batch, heads, group, queries, keys, head_size, causal, bias } = case;
        let (q, plain_q) = self.input([batch, queries, heads * head_size]);
        let [(k, plain_k), (v, plain_v)] =
            [(); 2].map(|()| self.input([batch, keys, heads / group * head_size]));
        let (bias, plain_bias) = bias.map(|shape| self.input_as(shape, DType::F32)).unzip();
        let inputs = [plain_q, plain_k, plain_v];
        let plain =
            attention::reference::attention(inputs.clone(), heads, causal.then_some(0), plain_bias);

        let ours = Attention { q, k, v, heads, causal, bias };
        let output = ours.forward();
        let (grad, gradients) = self.forward("attention", &output.out, plain)?;
        let names = [
            "attention's query gradient",
            "attention's key gradient",
            "attention's value gradient",
        ];
        let results = ours.backward(&output, &grad);
        (0..3).try_for_each(|i| self.compare(names[i], &results[i], inputs[i].grad(&gradients)))
    }

    /// With a LoRA's product in the same pass, and a tensor added, both ways.
    pub fn linear(&self, [rows, inputs, outputs]: [usize; 3], weights: DType) -> Result<(), Fault> {
        let (x, plain_x) = self.input([rows, inputs]);
        let (weight, plain_weight) = self.input_as([outputs, inputs], weights);
        let (bias, plain_bias) = self.input_as([1, outputs], DType::F32);
        let [(hidden, plain_hidden), (up, plain_up), (down, plain_down)] =
            [[rows, 5], [outputs, 5], [5, inputs]].map(|shape| self.input_as(shape, DType::F32));
        let (addend, plain_earlier) = self.input([rows, outputs]);
        let plain = plain_x.clone().matmul(plain_weight.transpose())
            + plain_hidden.clone().matmul(plain_up.transpose())
            + plain_bias
            + plain_earlier;

        let matmul = Matmul::new(Matrix::of(&x), Matrix::of(&weight).t())
            .with_lora(Some((&hidden, Matrix::of(&up).t())))
            .with_bias(Some(&bias))
            .with_addend(Some(&addend));
        let (grad, gradients) =
            self.forward("matmul", &matmul.compute(&[rows, outputs], self.dtype), plain)?;
        let matmul = Matmul::new(Matrix::of(&grad), Matrix::of(&weight));
        let plain = plain_x.grad(&gradients);
        self.compare(
            "matmul's input gradient",
            &matmul.compute(x.shape(), self.dtype),
            plain.clone(),
        )?;
        let ours =
            matmul.with_lora(Some((&hidden, Matrix::of(&down)))).compute(x.shape(), self.dtype);
        let plain = plain.map(|plain| plain + plain_hidden.matmul(plain_down).inner());
        self.compare("an adapted matmul's input gradient", &ours, plain)
    }

    /// The narrow products of a LoRA, whose f32 matrices lie in one flat tensor.
    pub fn adapter(&self, [rows, inputs, outputs]: [usize; 3], rank: usize) -> Result<(), Fault> {
        let (x, plain_x) = self.input([rows, inputs]);
        let (mut y, plain_y) = self.input([rows, outputs]);
        let (flat, plain_flat) = self.input_as([rank * (inputs + outputs)], DType::F32);
        let plain_down = plain_flat.clone().narrow(0, 0, rank * inputs).reshape([rank, inputs]);
        let plain_up =
            plain_flat.clone().narrow(0, rank * inputs, outputs * rank).reshape([outputs, rank]);
        let plain = plain_y
            + plain_x.clone().matmul(plain_down.transpose()).matmul(plain_up.transpose()) * 0.5;

        let down = Matrix::within(&flat, 0, rank, inputs);
        let up = Matrix::within(&flat, rank * inputs, outputs, rank);
        let hidden =
            Matmul::new(Matrix::of(&x), down.t()).scaled(0.5).compute(&[rows, rank], DType::F32);
        Matmul::new(Matrix::of(&hidden), up.t()).add_to(&mut y, 0);
        let (grad, gradients) = self.forward("an adapter", &y, plain)?;

        let pulled =
            Matmul::new(Matrix::of(&grad), up).scaled(0.5).compute(&[rows, rank], DType::F32);
        let mut of_flat = pointwise::zeros(self.device, flat.shape(), DType::F32);
        let both = [
            (Matmul::new(Matrix::of(&pulled).t(), Matrix::of(&x)), 0),
            (Matmul::new(Matrix::of(&grad).t(), Matrix::of(&hidden)), rank * inputs),
        ];
        matmul::add_each(&both, &mut of_flat);
        self.compare("an adapter's gradient", &of_flat, plain_flat.grad(&gradients))?;
        let of_x = Matmul::new(Matrix::of(&pulled), down).compute(x.shape(), self.dtype);
        self.compare("an adapter's input gradient", &of_x, plain_x.grad(&gradients))
    }

    pub fn convolution(
        &self,
        batch: usize,
        [inputs, outputs]: [usize; 2],
        shape: Convolution,
        weights: DType,
    ) -> Result<(), Fault> {
        let (x, plain_x) = self.input([batch, shape.input[0], shape.input[1], inputs]);
        let (weight, plain_weight) =
            self.input_as([shape.size * shape.size, outputs, inputs], weights);
        let (bias, plain_bias) = self.input_as([outputs], DType::F32);
        let plain = matmul::reference::convolution(
            plain_x.clone(),
            plain_weight.clone(),
            plain_bias,
            shape,
        );

        let ours = Matmul::convolution(&x, &weight, shape)
            .with_bias(Some(&bias))
            .compute(&plain.dims(), self.dtype);
        let (grad, gradients) = self.forward("convolution", &ours, plain)?;
        let ours = Matmul::input_gradient(&grad, &weight, shape).compute(x.shape(), self.dtype);
        self.compare("convolution's input gradient", &ours, plain_x.grad(&gradients))?;
        let unfolded = matmul::unfold(&grad, shape);
        let ours = Matmul::new(Matrix::of(&unfolded).t(), Matrix::of(&x))
            .compute(weight.shape(), DType::F32);
        self.compare("convolution's weight gradient", &ours, plain_weight.grad(&gradients))
    }

    pub fn group_norm(&self, shape: [usize; 3], groups: usize, silu: bool) -> Result<(), Fault> {
        let (x, plain_x) = self.input(shape);
        let [(weight, plain_weight), (bias, plain_bias)] =
            [(); 2].map(|()| self.input_as([1, 1, shape[2]], DType::F32));
        let ours = GroupNorm { groups, epsilon: 1e-2, weight, bias, silu };
        let plain = norm::reference::groups(
            plain_x.clone(),
            plain_weight,
            plain_bias,
            shape[2] / groups,
            &ours,
        );

        let moments = Moments::of(&x, groups);
        let (grad, gradients) = self.forward("group norm", &ours.apply(&x, &moments), plain)?;
        self.compare(
            "group norm's gradient",
            &ours.input_gradient(&x, &moments, &grad),
            plain_x.grad(&gradients),
        )
    }

    /// When modulated, `x` is f32 and each picture has weights of the trial's type.
    pub fn token_norm(
        &self,
        shape: [usize; 3],
        [modulated, centred, weighted, biased]: [bool; 4],
    ) -> Result<(), Fault> {
        let (dtype, rows, weights) = if modulated {
            (DType::F32, shape[0], self.dtype)
        } else {
            (self.dtype, 1, DType::F32)
        };
        let [(x, plain_x), (addend, plain_earlier)] = [(); 2].map(|()| self.input_as(shape, dtype));
        let [(weight, plain_weight), (bias, plain_bias)] =
            [(); 2].map(|()| self.input_as([rows, 1, shape[2]], weights));
        let ours = TokenNorm {
            epsilon: 1e-2,
            centred,
            weight: weighted.then_some(weight),
            bias: biased.then_some(bias),
            offset: modulated.into(),
        };
        let plain = norm::reference::tokens(
            plain_x.clone(),
            weighted.then_some(plain_weight),
            biased.then_some(plain_bias),
            &ours,
        );

        let (grad, gradients) = self.forward("token norm", &ours.apply(&x, self.dtype), plain)?;
        let plain = plain_x.grad(&gradients);
        self.compare(
            "token norm's gradient",
            &ours.input_gradient(&x, &grad, None),
            plain.clone(),
        )?;
        let plain = plain.map(|plain| plain + plain_earlier.inner());
        self.compare("token norm's gradient", &ours.input_gradient(&x, &grad, Some(&addend)), plain)
    }

    pub fn loss(&self, [batch, width]: [usize; 2]) -> Result<(), Fault> {
        let (x, plain_x) = self.input([batch, width, 1]);
        let (roots, plain_roots) = self.input_as([batch, width, 3], DType::F32);
        let targets = scaling::multiply(&roots, &roots, DType::F32);
        let plain_aims = [0, 1, 2].map(|part| plain_roots.clone().narrow(2, part, 1).square());
        let gradients = pointwise::reference::loss(plain_x.clone(), plain_aims).sum().backward();
        self.compare(
            "the loss's gradient",
            &pointwise::loss_gradient(&x, &targets),
            plain_x.grad(&gradients),
        )
    }

    /// The reference is the twin. The rows are the last two thirds of three pictures'.
    pub fn dropout(&self, [tokens, rank]: [usize; 2]) -> Result<(), Fault> {
        let [ours, plain] = [self.device, self.device.host()].map(|device| {
            let seeds = Tensor::from_values(device, &[3], DType::F32, &[5.0, 16_777_215.0, 77.0]);
            let mut x = Tensor::from_values(
                device,
                &[2 * tokens, rank],
                DType::F32,
                &vec![1.0; 2 * tokens * rank],
            );
            LoraDropout {
                seeds: &seeds,
                module: 9,
                rates: [0.3, 0.2, 0.1],
                first_row: tokens,
                rows: 3 * tokens,
            }
            .apply(&mut x);
            x
        });
        self.compare_values("dropout", &ours, &plain.values())
    }

    /// The last axis is even.
    pub fn pointwise(&self, shape: [usize; 3]) -> Result<(), Fault> {
        let (x, plain_x) = self.input(shape);
        for activation in Activation::ALL {
            let plain = pointwise::reference::activate(activation, plain_x.clone());
            let (grad, gradients) =
                self.forward("an activation", &pointwise::activate(activation, &x, None), plain)?;
            let ours = pointwise::activate(activation, &x, Some(&grad));
            self.compare("an activation's gradient", &ours, plain_x.grad(&gradients))?;
        }
        let plain = pointwise::reference::geglu(plain_x.clone());
        let (grad, gradients) = self.forward("GEGLU", &pointwise::geglu(&x, None), plain)?;
        self.compare(
            "GEGLU's gradient",
            &pointwise::geglu(&x, Some(&grad)),
            plain_x.grad(&gradients),
        )?;
        let plain = pointwise::reference::swiglu(plain_x.clone());
        let (grad, gradients) = self.forward("SwiGLU", &pointwise::swiglu(&x, None), plain)?;
        let ours = pointwise::swiglu(&x, Some(&grad));
        self.compare("SwiGLU's gradient", &ours, plain_x.grad(&gradients))?;
        self.compare("an offset", &pointwise::offset(&x, 1.0), Some(plain_x.clone() + 1.0))?;

        let (mut cleared, plain) = self.input(shape);
        pointwise::clear(&mut cleared);
        self.compare("clearing", &cleared, Some(plain * 0.0))?;

        let (y, plain_y) = self.input_as(shape, DType::F32);
        let plain = plain_x.clone() * 0.5 - plain_y * 3.0;
        self.compare(
            "a weighted sum",
            &pointwise::combine(0.5, &x, -3.0, &y, self.dtype),
            Some(plain),
        )?;
        let (rows, plain_rows) = self.input([shape[0], shape[2]]);
        self.compare(
            "a broadcast sum",
            &pointwise::add(&x, &rows),
            Some(plain_x + plain_rows.unsqueeze_dim(1)),
        )
    }

    pub fn gate(&self, shape: [usize; 3], activation: Activation) -> Result<(), Fault> {
        let [(gates, plain_gates), (values, plain_values)] = [(); 2].map(|()| self.input(shape));
        let ours = Gate { activation, gates, values, factor: 0.75 };
        let inputs = [plain_gates, plain_values];
        let plain = pointwise::reference::gate(activation, inputs.clone(), ours.factor);

        let (grad, gradients) = self.forward("an activated gate", &ours.forward(), plain)?;
        ours.backward(&grad).iter().zip(inputs).try_for_each(|(ours, plain)| {
            self.compare("an activated gate's gradient", ours, plain.grad(&gradients))
        })
    }

    /// `x` may be wider than the trial's type, as a transformer's residual stream may be.
    pub fn scaling(
        &self,
        shape @ [batch, tokens, width]: [usize; 3],
        dtype: DType,
    ) -> Result<(), Fault> {
        let (x, plain_x) = self.input_as(shape, dtype);
        let (y, plain_y) = self.input([batch, 1, width]);
        let plain = plain_x.clone() * plain_y.clone();
        let (grad, gradients) =
            self.forward("a gate", &scaling::multiply(&x, &y, self.dtype), plain)?;
        for (ours, plain) in [
            (scaling::multiply(&grad, &y, dtype), &plain_x),
            (scaling::sum_rows(&grad, Some(&x), batch), &plain_y),
        ] {
            self.compare("a gate's gradient", &ours, plain.grad(&gradients))?;
        }
        self.compare(
            "a sum of rows",
            &scaling::sum_rows(&x, None, batch),
            Some(plain_x.clone().sum_dim(1)),
        )?;
        let ours = scaling::rsqrt(&scaling::sum_rows(&x, Some(&x), 1));
        let squares = (plain_x.clone() * plain_x).sum_dim(0).sum_dim(1);
        self.compare("an inverse root", &ours, Some(squares.sqrt().recip()))?;

        let (x, plain_x) = self.input([batch, tokens, 4 * width]);
        let (cos_sin, plain_turns) = self.input_as([tokens, 2 * width], DType::F32);
        [Pairing::Adjacent, Pairing::Halves].into_iter().try_for_each(|pairing| {
            let plain = scaling::reference::rotate(plain_x.clone(), plain_turns.clone(), pairing);
            let ours = scaling::rotate(&x, &cos_sin, pairing, false);
            let (grad, gradients) = self.forward("rotation", &ours, plain)?;
            let ours = scaling::rotate(&grad, &cos_sin, pairing, true);
            self.compare("rotation's gradient", &ours, plain_x.grad(&gradients))
        })
    }

    /// Unpacks all but the first of some blocks of random bytes.
    pub fn unpacking(&self, format: Format) -> Result<(), Fault> {
        let (count, size) = format.block();
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        while values.len() < 1024 {
            let block = self.bytes(size);
            let mut decoded = vec![0.0; count];
            format.decode(&block, 0.5, &mut decoded);
            // Blocks of like size, so that no large one hides the others' errors.
            if decoded.iter().all(|value| value.abs() < 8.0)
                && decoded.iter().any(|value| value.abs() > 0.1)
            {
                bytes.extend(block);
                values.extend(decoded);
            }
        }
        let words = Tensor::from_bytes(self.device, &[bytes.len() / 4], DType::F32, |words| {
            words.copy_from_slice(&bytes)
        });
        let ours =
            quant::dequantize(&words, format, 0.5, count, &[values.len() - count], self.dtype);
        self.compare_values("unpacking", &ours, &values[count..])
    }

    pub fn layout(&self, shape: [usize; 4]) -> Result<(), Fault> {
        let (x, plain_x) = self.input(shape);
        let (y, plain_y) = self.input([shape[0], shape[1], shape[2], 3]);
        let mut joined = Tensor::empty(self.device, &x.shape_with_width(shape[3] + 3), self.dtype);
        layout::slice_assign(&mut joined, 3, 0, &x);
        layout::slice_assign(&mut joined, 3, shape[3], &y);
        self.compare(
            "joining",
            &joined,
            Some(Plain::cat(vec![plain_x.clone(), plain_y.clone()], 3)),
        )?;
        self.compare(
            "cutting",
            &layout::narrow(&joined, 3, shape[3]..shape[3] + 3),
            Some(plain_y),
        )?;

        let permuted = layout::permute(&x, shape, [2, 0, 3, 1]);
        self.compare("permuting", &permuted, Some(plain_x.clone().permute([2, 0, 3, 1])))?;

        let size = [2 * shape[1] - 1, 2 * shape[2]];
        let plain = layout::reference::upsample_nearest(plain_x.clone(), size);
        let (grad, gradients) =
            self.forward("enlarging", &layout::upsample_nearest(&x, size), plain)?;
        self.compare(
            "enlarging's gradient",
            &layout::upsample_nearest_gradient(&grad),
            plain_x.grad(&gradients),
        )
    }

    /// Compares two results, then draws a gradient for them and takes it through the reference.
    fn forward<const D: usize>(
        &self,
        kernel: &'static str,
        ours: &Tensor,
        plain: Plain<D>,
    ) -> Result<(Tensor, Gradients), Fault> {
        self.compare(kernel, ours, Some(plain.clone()))?;
        let (grad, plain_grad) = self.input(plain.dims());
        Ok((grad, (plain * plain_grad).sum().backward()))
    }
}
