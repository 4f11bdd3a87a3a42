//! A file's tensors, with the changed weights put back under its own keys.

use std::collections::{BTreeSet, HashMap};

use lorakiln_shaders::DType;

use super::{Changed, Findings, Save};
use crate::adapters::transpose;
use crate::autograd::{Form, Weight};
use crate::containers::{Kind, LazyTensor, TensorFile, View};
use crate::families::detect;
use crate::host_buffer::release;

/// Empty tensors by which a single file says that it predicts v, and has zero terminal SNR.
pub const MARKS: [&str; 2] = ["v_pred", "ztsnr"];

/// From the order of the flat list.
pub fn in_file_order(form: Form, values: &[f32]) -> Vec<f32> {
    match form {
        Form::Kernel { outputs, inputs } => transpose(values, outputs * inputs),
        _ => values.into(),
    }
}

/// The tensors that a fine-tune does not inherit: an old EMA of the weights, which some tools would
/// load in place of the trained ones, an old adapter, and those of a type that safetensors lacks.
pub fn left_out(file: &TensorFile) -> BTreeSet<&str> {
    let is_left_out = |key: &&str| key.starts_with("model_ema.") || file.copy(key).is_none();
    file.keys().filter(is_left_out).chain(detect::adapter_keys(file)).collect()
}

impl<'a> Changed<'a> {
    fn weights(self) -> Vec<&'a Weight> {
        match self {
            Self::Trained { full, .. } => full.weights.iter().map(|(weight, _)| weight).collect(),
            Self::Merged { weights, .. } => weights.iter().collect(),
        }
    }
}

impl Save<'_> {
    pub(super) fn tensors<'a>(
        &'a self,
        file: &'a TensorFile,
        findings: &'a Findings,
    ) -> Vec<LazyTensor<'a>> {
        let mut trained = HashMap::<String, Vec<(&Weight, View)>>::new();
        for weight in self.changed.weights() {
            let (source, key, view) = self
                .checkpoint
                .network(weight.part)
                .locate(self.checkpoint.architecture.spellings(weight));
            if source.path == file.path {
                trained.entry(key).or_default().push((weight, view));
            }
        }

        let tensor = |key: &'a str| {
            let copy = file.copy(key)?;
            let parts = trained.remove(key).unwrap_or_default();
            let (Some(stored_dtype), Ok(stored)) = (file.kind(key)?.trained(), file.get(key))
            else {
                return Some(copy);
            };
            let is_weight = key.ends_with("weight") || key.ends_with("bias") || !parts.is_empty();
            let asked = self.precision.filter(|_| is_weight && stored.scale == 1.0);
            let dtype = asked.unwrap_or(stored_dtype);
            if parts.is_empty() && asked.is_none_or(|asked| stored.kind == Kind::Float(asked)) {
                return Some(copy);
            }
            let shape = match parts[..] {
                // A depth model's first convolution has more inputs than the file's.
                [(weight @ Weight { form: Form::Kernel { .. }, .. }, ..)] => {
                    weight.form.file_shape()
                }
                _ => stored.shape.clone(),
            };
            let values = move || {
                let mut values = stored.values();
                stored.release();
                parts.iter().for_each(|part| self.put(part, &mut values, dtype, findings));
                values
            };
            Some(LazyTensor::floats(key, dtype, &shape, values))
        };
        let left_out = left_out(file);
        let kept = file.keys().filter(|key| !MARKS.contains(key) && !left_out.contains(key));
        kept.filter_map(tensor).collect()
    }

    /// A changed weight, in the order of files.
    fn values(&self, weight: &Weight) -> Vec<f32> {
        let Changed::Trained { full, values } = self.changed else {
            return in_file_order(weight.form, &self.checkpoint.merged(weight));
        };
        let range = full.range(weight).expect("it is one of the trained weights");
        let trained = in_file_order(weight.form, &full.read(values, range.clone()));
        release(full.bytes(values, range));
        trained
    }

    /// Puts a weight in the tensor that it is the `view` of.
    fn put(
        &self,
        &(weight, view): &(&Weight, View),
        tensor: &mut Vec<f32>,
        dtype: DType,
        findings: &Findings,
    ) {
        let mut trained = self.values(weight);
        let len = trained.len();
        let mut start = 0;
        match view {
            View::Whole => tensor.resize(len, 0.0),
            View::Rows { start: row, len: rows, .. } => start = row * (len / rows),
            View::Transposed => trained = transpose(&trained, weight.form.inputs()),
            View::Swapped => trained.rotate_left(len / 2),
        }

        let max: f32 =
            if dtype == DType::F16 { half::f16::MAX.into() } else { half::bf16::MAX.into() };
        let overflows = || !trained.iter().all(|value| value.abs() <= max);
        findings.overflowed.update(|earlier| earlier || overflows());

        let rounded = |value: f32| match dtype {
            DType::F32 => value,
            DType::F16 => half::f16::from_f32(value).into(),
            DType::BF16 => half::bf16::from_f32(value).into(),
        };
        let earlier = &mut tensor[start..start + len];
        let differs = |(new, old): (&f32, &f32)| rounded(*new) != rounded(*old);
        findings.moved.update(|moved| moved || trained.iter().zip(&*earlier).any(differs));
        earlier.copy_from_slice(&trained);
    }
}
