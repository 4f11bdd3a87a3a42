//! Matmuls with a frozen weight, which may be packed.

use std::ops::Range;

use lorakiln_shaders::matmul::{self, Convolution, Matmul, Matrix};
use lorakiln_shaders::quant::{self, Format};
use lorakiln_shaders::{DType, Tensor, layout, pointwise};

use super::weight::Form;

/// The most values of a packed weight that are unpacked at once.
const MAX_UNPACKED_VALUES: usize = 1 << 24;

/// The two factors of an adapter's matmul, if there is one.
type LoraFactors<'a> = Option<(&'a Tensor, Matrix<'a>)>;

/// How a frozen weight is held, on the host and on the device alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Plain(DType),
    /// For a linear layer's matrix only.
    Packed {
        format: Format,
        scale: f32,
    },
}

impl Storage {
    /// The shape and type of the tensor that holds a weight. Packed bytes travel as f32 words.
    pub fn tensor(self, form: Form) -> (Vec<usize>, DType) {
        match self {
            Self::Plain(dtype) => (form.device_shape(), dtype),
            Self::Packed { .. } => (vec![self.bytes(form).div_ceil(4)], DType::F32),
        }
    }

    pub fn bytes(self, form: Form) -> usize {
        match self {
            Self::Plain(dtype) => form.count() * dtype.size(),
            Self::Packed { format, .. } => {
                format.bytes(form.count()).expect("only whole blocks are packed")
            }
        }
    }
}

/// A matrix or a kernel on the device.
pub struct Frozen {
    pub tensor: Tensor,
    pub storage: Storage,
    pub form: Form,
    /// What it is unpacked to.
    pub dtype: DType,
}

/// What a matmul adds in the same pass.
#[derive(Clone, Copy, Default)]
pub struct Added<'a> {
    /// The two factors of a LoRA's share.
    pub lora: Option<(&'a Tensor, Matrix<'a>)>,
    pub earlier: Option<&'a Tensor>,
}

impl<'a> Added<'a> {
    fn to(self, matmul: Matmul<'a>) -> Matmul<'a> {
        matmul.with_lora(self.lora).with_addend(self.earlier)
    }
}

impl Frozen {
    /// The results of layers of one form, each with its bias, in one launch if none is packed.
    pub fn apply_each(
        layers: &[(Self, Option<&Tensor>, Added)],
        x: &Tensor,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Vec<Tensor> {
        if window.is_some() || layers.iter().any(|(layer, ..)| layer.is_packed()) {
            let apply =
                |(layer, bias, added): &(Self, _, _)| layer.apply(x, window, *bias, *added, dtype);
            return layers.iter().map(apply).collect();
        }
        let matmuls = layers.iter().map(|(layer, bias, added)| {
            added.to(Matmul::new(Matrix::of(x), Matrix::of(&layer.tensor).t())).with_bias(*bias)
        });
        let shape = x.shape_with_width(layers[0].0.form.outputs());
        matmul::compute_each(&Vec::from_iter(matmuls), &shape, dtype)
    }

    /// The gradient of the input that such layers share, from each one's `grad` and the two factors
    /// of its LoRA's share, plus any `earlier` one.
    pub fn shared_input_gradient(
        layers: &[(Self, &Tensor, LoraFactors)],
        window: Option<Convolution>,
        earlier: Option<&Tensor>,
    ) -> Tensor {
        if window.is_some() || layers.iter().any(|(layer, ..)| layer.is_packed()) {
            let mut sum = earlier.cloned();
            for (layer, grad, lora) in layers {
                let added = Added { lora: *lora, earlier: sum.as_ref() };
                sum = Some(layer.input_gradient(grad, window, added));
            }
            return sum.expect("a layer has a gradient");
        }
        let matmuls = layers.iter().enumerate().map(|(index, (layer, grad, lora))| {
            let added = Added { lora: *lora, earlier: earlier.filter(|_| index == 0) };
            added.to(Matmul::new(Matrix::of(grad), Matrix::of(&layer.tensor)))
        });
        let (layer, grad, _) = &layers[0];
        let shape = grad.shape_with_width(layer.form.inputs());
        matmul::compute_sum(&Vec::from_iter(matmuls), &shape, grad.dtype())
    }

    fn is_packed(&self) -> bool {
        matches!(self.storage, Storage::Packed { .. })
    }

    /// The layer's result. `window` is that of a convolution.
    pub fn apply(
        &self,
        x: &Tensor,
        window: Option<Convolution>,
        bias: Option<&Tensor>,
        added: Added,
        dtype: DType,
    ) -> Tensor {
        let outputs = self.form.outputs();
        if let Some(window) = window {
            let shape = [x.shape()[0], window.output[0], window.output[1], outputs];
            return added
                .to(Matmul::convolution(x, &self.tensor, window))
                .with_bias(bias)
                .compute(&shape, dtype);
        }

        let matmul = |rows: &Tensor, bias: Option<&Tensor>, added: Added| {
            let shape = x.shape_with_width(rows.rows());
            added
                .to(Matmul::new(Matrix::of(x), Matrix::of(rows).t()))
                .with_bias(bias)
                .compute(&shape, dtype)
        };
        if self.rows_per_piece() >= outputs {
            return matmul(&self.rows(0..outputs), bias, added);
        }

        let mut out = Tensor::empty(x.device(), &x.shape_with_width(outputs), dtype);
        for (range, rows) in self.pieces() {
            let bias = bias.map(|bias| layout::narrow(bias, 0, range.clone()));
            let part = matmul(&rows, bias.as_ref(), Added::default());
            layout::slice_assign(&mut out, x.shape().len() - 1, range.start, &part);
        }
        if let Some((hidden, up)) = added.lora {
            Matmul::new(Matrix::of(hidden), up).add_to(&mut out, 0);
        }
        added.earlier.map_or(out.clone(), |earlier| pointwise::add(&out, earlier))
    }

    /// The gradient of the layer's input, from `grad`, that of its result.
    pub fn input_gradient(
        &self,
        grad: &Tensor,
        window: Option<Convolution>,
        added: Added,
    ) -> Tensor {
        let inputs = self.form.inputs();
        let dtype = grad.dtype();
        if let Some(window) = window {
            let shape = [grad.shape()[0], window.input[0], window.input[1], inputs];
            return added
                .to(Matmul::input_gradient(grad, &self.tensor, window))
                .compute(&shape, dtype);
        }

        let shape = grad.shape_with_width(inputs);
        let part = |range: Range<usize>| match range.len() == grad.width() {
            true => grad.clone(),
            false => layout::narrow(grad, shape.len() - 1, range),
        };
        let mut sum = None;
        for (range, rows) in self.pieces() {
            let grad = part(range);
            let matmul = Matmul::new(Matrix::of(&grad), Matrix::of(&rows));
            match &mut sum {
                Some(sum) => matmul.add_to(sum, 0),
                None => sum = Some(added.to(matmul).compute(&shape, dtype)),
            }
        }
        sum.expect("a layer has outputs")
    }

    /// Runs of outputs with their weights: [rows, I], or all of a kernel, [9, O, I].
    pub fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Tensor)> {
        self.piece_ranges().map(|range| (range.clone(), self.rows(range)))
    }

    pub fn piece_ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let outputs = self.form.outputs();
        let rows_per_piece = self.rows_per_piece();
        (0..outputs)
            .step_by(rows_per_piece)
            .map(move |first| first..outputs.min(first + rows_per_piece))
    }

    /// The weights of a run of outputs. If they are packed, it starts at a multiple of 256.
    pub fn run(&self, rows: Range<usize>) -> Tensor {
        match self.storage {
            Storage::Plain(_) if rows.len() < self.form.outputs() => {
                layout::narrow(&self.tensor, self.tensor.shape().len() - 2, rows)
            }
            _ => self.rows(rows),
        }
    }

    /// Rows in a piece. A multiple of 256 starts a block in every format.
    fn rows_per_piece(&self) -> usize {
        match self.storage {
            Storage::Plain(_) => self.form.outputs(),
            Storage::Packed { .. } => (MAX_UNPACKED_VALUES / self.form.inputs() / 256).max(1) * 256,
        }
    }

    fn rows(&self, rows: Range<usize>) -> Tensor {
        let Storage::Packed { format, scale } = self.storage else { return self.tensor.clone() };
        let inputs = self.form.inputs();
        quant::dequantize(
            &self.tensor,
            format,
            scale,
            rows.start * inputs,
            &[rows.len(), inputs],
            self.dtype,
        )
    }
}

#[cfg(test)]
mod tests {
    use lorakiln_shaders::Device;

    use super::*;
    use crate::random::{generator, normal};
    use crate::testing::distance;

    /// The last layer is unpacked in two pieces.
    #[test]
    fn a_packed_layer_has_the_result_and_the_gradient_of_its_unpacked_copy() {
        let device = Device::cpu();
        let dtype = DType::F32;
        let random = |shape: &[usize]| {
            Tensor::from_values(
                &device,
                shape,
                dtype,
                &normal(&mut generator(0, "", shape), shape.iter().product()),
            )
        };
        for (format, outputs, inputs) in Format::ALL
            .map(|format| (format, 5, 512))
            .into_iter()
            .chain([(Format::Q8_0, 300, 1 << 16)])
        {
            let form = Form::matrix(outputs, inputs);
            let storage = Storage::Packed { format, scale: 0.5 };
            // Bytes this small make only finite numbers.
            let bytes: Vec<u8> = (0..storage.bytes(form)).map(|i| (i * 7 % 61) as u8).collect();
            let mut values = vec![0.0; form.count()];
            format.decode(&bytes, 0.5, &mut values);
            let words = Tensor::from_bytes(&device, &storage.tensor(form).0, dtype, |words| {
                words[..bytes.len()].copy_from_slice(&bytes)
            });
            let plain = Tensor::from_values(&device, &[outputs, inputs], dtype, &values);
            let x = random(&[3, inputs]);
            let grad = random(&[3, outputs]);
            let bias = random(&[outputs]);
            let hidden = random(&[3, 2]);
            let up = random(&[2, outputs]);
            let down = random(&[2, inputs]);
            let results = |tensor, storage| {
                let layer = Frozen { tensor, storage, form, dtype };
                let added = |factor, earlier| Added {
                    lora: Some((&hidden, Matrix::of(factor))),
                    earlier: Some(earlier),
                };
                let out = layer.apply(&x, None, Some(&bias), added(&up, &grad), dtype);
                let gradient = layer.input_gradient(&grad, None, added(&down, &x));
                [out.read().unwrap(), gradient.read().unwrap()]
            };
            let packed = results(words, storage);
            let plain = results(plain, Storage::Plain(dtype));
            assert!(
                distance(&packed[0], &plain[0]) < 1e-5 && distance(&packed[1], &plain[1]) < 1e-5,
                "{format}"
            );
        }
    }
}
