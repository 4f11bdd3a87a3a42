//! Takes weights from their files to the form that a device wants.

use super::Checkpoint;
use crate::autograd::{Form, Storage, Types, Weight, WeightSource};
use crate::containers::{Kind, StoredTensor, decode_unaligned, read_ahead};
use crate::random;
use std::borrow::Cow;

use lorakiln_shaders::DType;
use lorakiln_shaders::quant::Format;
use rayon::prelude::*;

/// Values that one task converts. Every format's block divides it.
const PIECE: usize = 1 << 15;

/// Weights that lie in mapped files.
pub trait Mapped {
    /// `None` for a weight that is made up.
    fn stored(&self, weight: &Weight) -> Option<&StoredTensor>;

    /// Whether `--quantize` is for this weight.
    fn may_quantize(&self, weight: &Weight) -> bool;
}

impl Mapped for Checkpoint {
    fn stored(&self, weight: &Weight) -> Option<&StoredTensor> {
        Checkpoint::stored(self, weight)
    }

    fn may_quantize(&self, weight: &Weight) -> bool {
        self.architecture.is_in_blocks(weight)
    }
}

impl<T: Mapped> WeightSource for T {
    /// With f32 activations a weight keeps the file's type where it can. Otherwise a plain weight
    /// takes the activations' type.
    fn storage(&self, weight: &Weight, types: Types) -> Storage {
        let stored = self.stored(weight);
        let form = weight.form;
        let (kind, scale) =
            stored.map_or((&Kind::Float(DType::F16), 1.0), |stored| (&stored.kind, stored.scale));
        let is_matrix = matches!(form, Form::Matrix { .. });
        let shrinks = |format: &Format| {
            let sizes = format.bytes(form.count()).zip(kind.bytes(form.count()));
            is_matrix
                && self.may_quantize(weight)
                && sizes.is_some_and(|(packed, in_file)| packed < in_file)
        };
        if let Some(format) = types.quantize.filter(shrinks) {
            return Storage::Packed { format, scale: 1.0 };
        }

        let runs_in_f32 = types.activations == DType::F32;
        match *kind {
            _ if form.is_flat() => Storage::Plain(DType::F32),
            Kind::Packed(format) if is_matrix => Storage::Packed { format, scale },
            Kind::Float(dtype) if runs_in_f32 && scale == 1.0 && types.native[dtype as usize] => {
                Storage::Plain(dtype)
            }
            Kind::Float(DType::F16) if runs_in_f32 && is_matrix => {
                Storage::Packed { format: Format::F16, scale }
            }
            Kind::Float(DType::BF16) if runs_in_f32 && is_matrix => {
                Storage::Packed { format: Format::BF16, scale }
            }
            _ => Storage::Plain(types.activations),
        }
    }

    fn fill(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]) {
        let Some(stored) = self.stored(weight) else { return make_up(weight, storage, bytes) };
        match (weight.form, storage) {
            (Form::Kernel { outputs, inputs }, Storage::Plain(dtype)) => {
                fill_kernel(stored, [outputs, inputs], dtype, bytes)
            }
            _ => {
                let is_as_stored = is_as_stored(stored, storage);
                let source = stored.bytes();
                let piece = stored.kind.bytes(PIECE).expect("whole blocks");
                let pieces = source
                    .par_chunks(piece)
                    .zip(bytes.par_chunks_mut(storage.bytes(Form::Vector(PIECE))));
                pieces.for_each(|(from, to)| match is_as_stored {
                    true => to.copy_from_slice(from),
                    false => encode(storage, &stored.decode(from), to),
                });
            }
        }
        stored.release();
    }

    fn lend(&self, weight: &Weight, storage: Storage, reader: &mut dyn FnMut(&[u8])) -> bool {
        let is_kernel = matches!(weight.form, Form::Kernel { .. });
        let Some(stored) = self.stored(weight) else { return false };
        if is_kernel || !is_as_stored(stored, storage) {
            return false;
        }
        reader(&stored.bytes());
        stored.release();
        true
    }

    fn bytes_read(&self, weight: &Weight) -> usize {
        self.stored(weight).map_or(2 * weight.form.count(), StoredTensor::span)
    }

    fn read_ahead(&self, weights: &[Weight]) {
        read_ahead(weights.iter().filter_map(|weight| self.stored(weight).cloned()).collect());
    }
}

fn is_as_stored(stored: &StoredTensor, storage: Storage) -> bool {
    match (&stored.kind, storage) {
        (Kind::Float(stored_dtype), Storage::Plain(dtype)) => {
            *stored_dtype == dtype && stored.scale == 1.0
        }
        (kind, Storage::Packed { format, .. }) => kind.block() == format.block(),
        _ => false,
    }
}

fn encode(storage: Storage, values: &[f32], bytes: &mut [u8]) {
    match storage {
        Storage::Plain(dtype) => dtype.encode(values, bytes),
        Storage::Packed { format: Format::F16, .. } => DType::F16.encode(values, bytes),
        Storage::Packed { format, .. } => format.encode(values, bytes),
    }
}

/// From [O, I, 3, 3] to [9, O, I].
fn fill_kernel(
    stored: &StoredTensor,
    [outputs, inputs]: [usize; 2],
    dtype: DType,
    bytes: &mut [u8],
) {
    let (source, stored_dtype) = match stored.kind {
        Kind::Float(stored_dtype) if stored.scale == 1.0 => (stored.bytes(), stored_dtype),
        _ => (Cow::Owned(bytemuck::cast_slice(&stored.values()).to_vec()), DType::F32),
    };
    let rows = bytes.par_chunks_mut(inputs * dtype.size()).enumerate();
    rows.for_each_init(Vec::new, |row, (index, to)| {
        let from =
            &source[(index % outputs * inputs * 9 + index / outputs) * stored_dtype.size()..];
        row.resize(inputs * stored_dtype.size(), 0);
        if stored_dtype.size() == 2 {
            every_ninth::<2>(from, row)
        } else {
            every_ninth::<4>(from, row)
        }
        if stored_dtype == dtype {
            to.copy_from_slice(row)
        } else {
            dtype.encode(&decode_unaligned(stored_dtype, row), to)
        }
    });
}

fn every_ninth<const SIZE: usize>(from: &[u8], to: &mut [u8]) {
    let elements = from.as_chunks::<SIZE>().0.iter().step_by(9);
    to.as_chunks_mut::<SIZE>().0.iter_mut().zip(elements).for_each(|(to, from)| *to = *from);
}

/// Values that give each layer a gain of about 1, so that no number gets slow or infinite.
fn make_up(weight: &Weight, storage: Storage, bytes: &mut [u8]) {
    let spread = (3.0 / (weight.form.taps() * weight.form.inputs()) as f32).sqrt();
    let count = weight.form.count().min(157 * 64);
    let pattern = random::uniform(&mut random::generator(0, &weight.name, &[]), count, spread);
    let pattern: Vec<f32> =
        pattern.into_iter().map(|value| half::f16::from_f32(value).into()).collect();
    let (first, rest) = bytes.split_at_mut(storage.bytes(Form::Vector(count)));
    encode(storage, &pattern, first);
    rest.par_chunks_mut(first.len()).for_each(|piece| piece.copy_from_slice(&first[..piece.len()]));
}
