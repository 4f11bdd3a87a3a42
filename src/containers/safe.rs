//! The header of a safetensors file.

use safetensors::tensor::Metadata;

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
        let kind = Kind::named(&info.dtype.to_string());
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
