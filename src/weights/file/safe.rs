//! Safetensors: reading a header, and writing whole files.

use std::collections::HashMap;

use bytemuck::cast_slice_mut;
use lorakiln_shaders::DType;
use lorakiln_shaders::packed::Format;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use super::{Contents, FETCH_AGAIN, Flaw, Kind, Place};

/// `bytes` start with a header's length and its opening brace.
pub fn read(bytes: &[u8]) -> Result<Contents, Flaw> {
    let length =
        bytes.first_chunk().and_then(|length| usize::try_from(u64::from_le_bytes(*length)).ok());
    let text = length.and_then(|length| bytes[8..].get(..length));
    let text = text.ok_or_else(|| {
        (format!("ends inside its header, after {} bytes", bytes.len()), FETCH_AGAIN)
    })?;
    let header: Metadata = serde_json::from_slice(text)
        .map_err(|error| (format!("has a damaged header: {error}"), "fetch this file again"))?;
    let start = 8 + text.len();
    super::check_length(bytes, start.saturating_add(header.data_len()))?;
    let tensor = |key: String| {
        let info = header.info(&key)?;
        let kind = match info.dtype {
            Dtype::F32 => Kind::Float(DType::F32),
            Dtype::F16 => Kind::Float(DType::F16),
            Dtype::BF16 => Kind::Float(DType::BF16),
            Dtype::F8_E4M3 => Kind::Packed(Format::E4M3),
            Dtype::F8_E5M2 => Kind::Packed(Format::E5M2),
            other => Kind::Other(other.to_string()),
        };
        let range = start + info.data_offsets.0..start + info.data_offsets.1;
        Some((key, Place { kind, shape: info.shape.clone(), range, strides: None }))
    };
    let tensors = header.offset_keys().into_iter().filter_map(tensor).collect();
    Ok(Contents {
        container: "safetensors",
        tensors,
        metadata: header.metadata().clone().unwrap_or_default(),
    })
}

/// A tensor to be written.
pub struct Entry {
    key: String,
    dtype: DType,
    shape: Vec<usize>,
    words: Vec<u32>,
}

impl Entry {
    pub fn new(key: impl Into<String>, dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        let size = values.len() * dtype.size();
        let mut words = vec![0; size.div_ceil(4)];
        dtype.narrow(values, &mut cast_slice_mut(&mut words)[..size]);
        Self { key: key.into(), dtype, shape: shape.to_vec(), words }
    }
}

/// The bytes of a safetensors file.
pub fn serialize(entries: &[Entry], metadata: HashMap<String, String>) -> Vec<u8> {
    let views = entries.iter().map(|Entry { key, dtype, shape, words }| {
        let bytes = &bytemuck::cast_slice(words)[..shape.iter().product::<usize>() * dtype.size()];
        let dtype = match dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
        };
        (
            key,
            TensorView::new(dtype, shape.clone(), bytes).expect("the bytes were cut to the shape"),
        )
    });
    let metadata = Some(metadata).filter(|metadata| !metadata.is_empty());
    safetensors::serialize(views, metadata).expect("whole tensors can be serialized")
}
