//! Matmuls with a frozen weight, which may be packed, or divided between several tensors.

use std::ops::Range;

use lorakiln_shaders::matmul::{self, Convolution, Matmul, Matrix};
use lorakiln_shaders::{DType, Tensor, layout, pointwise, quant};

use super::storage::Storage;
use super::weight::Form;

/// The most values of a packed weight that are unpacked at once.
const MAX_UNPACKED_VALUES: usize = 1 << 24;

/// The two factors of an adapter's matmul, if there is one.
type LoraFactors<'a> = Option<(&'a Tensor, Matrix<'a>)>;

/// A matrix or a kernel on the device.
pub struct Frozen {
    /// Runs of its rows. There are several only if no buffer of the device holds them all.
    pub tensors: Vec<Tensor>,
    pub rows_per_tensor: usize,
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
    /// The results of layers of one form, each with its bias, in one launch if all are whole.
    pub fn apply_each(
        layers: &[(Self, Option<&Tensor>, Added)],
        x: &Tensor,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Vec<Tensor> {
        if window.is_some() || !layers.iter().all(|(layer, ..)| layer.is_whole()) {
            let apply =
                |(layer, bias, added): &(Self, _, _)| layer.apply(x, window, *bias, *added, dtype);
            return layers.iter().map(apply).collect();
        }
        let matmuls = layers.iter().map(|(layer, bias, added)| {
            added.to(Matmul::new(Matrix::of(x), Matrix::of(&layer.tensors[0]).t())).with_bias(*bias)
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
        if window.is_some() || !layers.iter().all(|(layer, ..)| layer.is_whole()) {
            let mut sum = earlier.cloned();
            for (layer, grad, lora) in layers {
                let added = Added { lora: *lora, earlier: sum.as_ref() };
                sum = Some(layer.input_gradient(grad, window, added));
            }
            return sum.expect("a layer has a gradient");
        }
        let matmuls = layers.iter().enumerate().map(|(index, (layer, grad, lora))| {
            let added = Added { lora: *lora, earlier: earlier.filter(|_| index == 0) };
            added.to(Matmul::new(Matrix::of(grad), Matrix::of(&layer.tensors[0])))
        });
        let (layer, grad, _) = &layers[0];
        let shape = grad.shape_with_width(layer.form.inputs());
        matmul::compute_sum(&Vec::from_iter(matmuls), &shape, grad.dtype())
    }

    /// Whether a matmul can read all of it as it lies.
    fn is_whole(&self) -> bool {
        matches!(self.storage, Storage::Plain(_)) && self.tensors.len() == 1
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
                .to(Matmul::convolution(x, &self.tensors[0], window))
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
            return matmul(&self.run(0..outputs), bias, added);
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
                .to(Matmul::input_gradient(grad, &self.tensors[0], window))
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
        self.piece_ranges().map(|range| (range.clone(), self.run(range)))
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
        let each = self.rows_per_tensor;
        let holders = rows.start / each..rows.end.div_ceil(each);
        if holders.len() == 1 {
            return self.run_in_one_tensor(rows);
        }
        let parts =
            holders.map(|index| rows.start.max(index * each)..rows.end.min((index + 1) * each));
        let parts = Vec::from_iter(parts.map(|part| self.run_in_one_tensor(part)));
        layout::concatenate(&parts, 0)
    }

    fn rows_per_piece(&self) -> usize {
        let least = self.storage.row_multiple();
        let unpacked = (MAX_UNPACKED_VALUES / self.form.inputs() / least).max(1) * least;
        match self.storage {
            Storage::Plain(_) => self.rows_per_tensor,
            Storage::Packed { .. } => unpacked,
        }
    }

    fn run_in_one_tensor(&self, rows: Range<usize>) -> Tensor {
        let tensor = &self.tensors[rows.start / self.rows_per_tensor];
        let first = rows.start % self.rows_per_tensor;
        let inputs = self.form.inputs();
        let axis = tensor.shape().len().saturating_sub(2);
        match self.storage {
            Storage::Packed { format, scale } => {
                let shape = [rows.len(), inputs];
                quant::dequantize(tensor, format, scale, first * inputs, &shape, self.dtype)
            }
            Storage::Plain(_) if rows.len() == tensor.shape()[axis] => tensor.clone(),
            Storage::Plain(_) => layout::narrow(tensor, axis, first..first + rows.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use lorakiln_shaders::Device;
    use lorakiln_shaders::quant::Format;

    use super::*;
    use crate::random::{generator, normal};
    use crate::testing::distance;

    /// The last layer is unpacked in two pieces, and the one before it lies in several tensors.
    #[test]
    fn a_packed_or_divided_layer_has_the_result_and_the_gradient_of_its_plain_copy() {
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
            .chain([(Format::Q8_0, 600, 512), (Format::Q8_0, 300, 1 << 16)])
        {
            let form = Form::matrix(outputs, inputs);
            let storage = Storage::Packed { format, scale: 0.5 };
            // Bytes this small make only finite numbers.
            let bytes: Vec<u8> = (0..storage.bytes(form)).map(|i| (i * 7 % 61) as u8).collect();
            let mut values = vec![0.0; form.count()];
            format.decode(&bytes, 0.5, &mut values);
            let x = random(&[3, inputs]);
            let grad = random(&[3, outputs]);
            let bias = random(&[outputs]);
            let hidden = random(&[3, 2]);
            let up = random(&[2, outputs]);
            let down = random(&[2, inputs]);
            let results = |storage: Storage, mut bytes: &[u8], largest_buffer| {
                let hold = |run: Form| {
                    let own = bytes.split_off(..storage.bytes(run)).unwrap();
                    let fill = |words: &mut [u8]| words[..own.len()].copy_from_slice(own);
                    Tensor::from_bytes(&device, &storage.tensor(run).0, dtype, fill)
                };
                let tensors = storage.runs(form, largest_buffer).into_iter().map(hold).collect();
                let rows_per_tensor = storage.rows_per_tensor(form, largest_buffer);
                let layer = Frozen { tensors, rows_per_tensor, storage, form, dtype };
                let added = |factor, earlier| Added {
                    lora: Some((&hidden, Matrix::of(factor))),
                    earlier: Some(earlier),
                };
                let out = layer.apply(&x, None, Some(&bias), added(&up, &grad), dtype);
                let gradient = layer.input_gradient(&grad, None, added(&down, &x));
                [out, gradient, layer.run(0..outputs)].map(|tensor| tensor.read().unwrap())
            };
            let plain = (Storage::Plain(dtype), bytemuck::cast_slice(&values));
            let packed = (storage, &bytes[..]);
            let expected = results(plain.0, plain.1, u64::MAX);
            let largest_buffer = if outputs == 600 { 150_000 } else { u64::MAX };
            for (storage, bytes) in [packed, plain] {
                assert_eq!(storage.runs(form, largest_buffer).len() > 2, outputs == 600);
                for (ours, expected) in
                    results(storage, bytes, largest_buffer).iter().zip(&expected)
                {
                    assert!(distance(ours, expected) < 1e-5, "{storage:?}");
                }
            }
        }
    }
}
