//! The norms of frozen weights, at which a DoRA's magnitudes start.

use lorakiln_shaders::DType;

use crate::autograd::{Form, Storage, Types, Weight, WeightSource};
use crate::checkpoint::Checkpoint;
use crate::config::DoraAxis;

/// A multiple of this starts a block in every packed format.
const ROWS: usize = 256;

impl Checkpoint {
    /// For each input or each output of a layer, the norm of its weights as a device holds them.
    pub fn norms(&self, weight: &Weight, axis: DoraAxis) -> Vec<f32> {
        let quantize = self.options.quantize.map(|quantize| quantize.format());
        let types = Types { activations: DType::F32, native: [true; 3], quantize };
        let storage = self.storage(weight, types);
        let [inputs, outputs] = [weight.form.inputs(), weight.form.outputs()];
        let mut words = vec![0u32; storage.bytes(weight.form).div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..storage.bytes(weight.form)];
        self.fill(weight, storage, bytes);

        let mut squares = vec![0.0; if axis == DoraAxis::Input { inputs } else { outputs }];
        let mut values = Vec::new();
        for (piece, bytes) in bytes.chunks(storage.bytes(Form::matrix(ROWS, inputs))).enumerate() {
            values.resize((ROWS * inputs).min(weight.form.count() - piece * ROWS * inputs), 0.0);
            match storage {
                Storage::Plain(dtype) => dtype.decode(bytes, &mut values),
                Storage::Packed { format, scale } => format.decode(bytes, scale, &mut values),
            }
            for (row, values) in (piece * ROWS..).zip(values.chunks(inputs)) {
                let values = values.iter().map(|value| f64::from(value * value));
                match axis {
                    DoraAxis::Input => {
                        squares.iter_mut().zip(values).for_each(|(sum, x)| *sum += x)
                    }
                    DoraAxis::Output => squares[row % outputs] += values.sum::<f64>(),
                }
            }
        }
        squares.into_iter().map(|sum: f64| sum.sqrt() as f32).collect()
    }
}
