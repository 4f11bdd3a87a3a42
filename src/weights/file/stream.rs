//! Writes safetensors a tensor at a time, for files that need not fit in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use lorakiln_shaders::DType;
use serde_json::json;

type Writer<'a> = dyn Fn(&mut dyn Write) -> io::Result<()> + 'a;

/// A tensor whose bytes are made when its turn comes.
pub struct Lazy<'a> {
    pub(super) key: String,
    /// As safetensors spells it.
    pub(super) dtype: String,
    pub(super) shape: Vec<usize>,
    /// In bytes.
    pub len: usize,
    pub(super) write: Box<Writer<'a>>,
}

impl<'a> Lazy<'a> {
    pub fn floats(
        key: &str,
        dtype: DType,
        shape: &[usize],
        values: impl Fn() -> Vec<f32> + 'a,
    ) -> Self {
        let write = move |to: &mut dyn Write| {
            let mut words = Vec::<u32>::new();
            values().chunks(1 << 20).try_for_each(|piece| {
                words.resize(piece.len(), 0);
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..piece.len() * dtype.size()];
                dtype.narrow(piece, bytes);
                to.write_all(bytes)
            })
        };
        let len = shape.iter().product::<usize>() * dtype.size();
        Self {
            key: key.into(),
            dtype: name(dtype).into(),
            shape: shape.into(),
            len,
            write: Box::new(write),
        }
    }
}

pub fn stream(
    to: &mut dyn Write,
    tensors: &[Lazy],
    metadata: &BTreeMap<String, String>,
) -> io::Result<()> {
    // With the widest types first, each tensor is aligned, as PyTorch needs.
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|own| Reverse(own.len.checked_div(own.shape.iter().product())));
    let (mut header, mut end) = (json!({ "__metadata__": metadata }), 0);
    for Lazy { key, dtype, shape, len, .. } in &tensors {
        header[key] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + len] });
        end += len;
    }
    let (mut header, mut to) = (header.to_string().into_bytes(), BufWriter::new(to));
    header.resize(header.len().next_multiple_of(8), b' ');
    to.write_all(&(header.len() as u64).to_le_bytes())?;
    to.write_all(&header)?;
    tensors.iter().try_for_each(|own| (own.write)(&mut to))?;
    to.flush()
}

pub(super) fn name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "F32",
        DType::F16 => "F16",
        DType::BF16 => "BF16",
    }
}
