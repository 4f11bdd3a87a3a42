//! The tensors that hold a frozen weight.

use lorakiln_shaders::DType;
use lorakiln_shaders::quant::Format;

use super::weight::Form;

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

    /// A run of rows may start at any multiple of this. 256 rows are whole blocks in every format.
    pub fn row_multiple(self) -> usize {
        match self {
            Self::Plain(_) => 16,
            Self::Packed { .. } => 256,
        }
    }

    /// The rows that one tensor holds, on a device with this `largest_buffer`. Only a matrix is
    /// ever divided between several.
    pub fn rows_per_tensor(self, form: Form, largest_buffer: u64) -> usize {
        if !matches!(form, Form::Matrix { .. }) || self.bytes(form) as u64 <= largest_buffer {
            return form.outputs();
        }
        let least = self.row_multiple();
        least * (largest_buffer as usize / self.bytes(Form::matrix(least, form.inputs()))).max(1)
    }

    /// The form of each of those tensors. Their bytes follow each other as in the whole.
    pub fn runs(self, form: Form, largest_buffer: u64) -> Vec<Form> {
        let rows = self.rows_per_tensor(form, largest_buffer);
        if rows >= form.outputs() {
            return vec![form];
        }
        let run = |first: usize| Form::matrix(rows.min(form.outputs() - first), form.inputs());
        (0..form.outputs()).step_by(rows).map(run).collect()
    }
}
