//! Safetensors files: reading through a memory map, and writing.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use lorakiln_shaders::DType;
use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use crate::error::{Error, Result};

const FETCH_AGAIN: &str = "the download probably stopped early; fetch this file again";

/// A mapped safetensors file. Opening it reads only the header.
#[derive(Clone)]
pub struct TensorFile {
    pub path: PathBuf,
    map: Arc<Mmap>,
    data_start: usize,
    header: Metadata,
}

/// A floating-point tensor in a mapped file.
#[derive(Clone)]
pub struct Stored {
    pub dtype: DType,
    pub shape: Vec<usize>,
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::file(path, "is a folder", "name a .safetensors file"));
        }
        let file = File::open(path).map_err(|error| Error::reading(path, &error))?;
        // SAFETY: nothing in lorakiln writes to a mapped file. If another program shortens it, the
        // process is killed, which a training run survives.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::reading(path, &error))?;
        let (data_start, header) =
            parse_header(&map).map_err(|(cause, remedy)| Error::file(path, cause, remedy))?;
        Ok(Self { path: path.into(), map: Arc::new(map), data_start, header })
    }

    pub fn keys(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        self.header.info(key).map(|info| &info.shape[..])
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn get(&self, key: &str) -> Result<Stored> {
        let lacks = || {
            Error::file(
                &self.path,
                format!("lacks the tensor `{key}`"),
                "check that it is the right file, and whole",
            )
        };
        let info = self.header.info(key).ok_or_else(lacks)?;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => {
                let cause = format!("holds `{key}` as {other}, which is not supported");
                return Err(Error::file(&self.path, cause, "use a copy in f16, bf16 or f32"));
            }
        };
        let range = self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1;
        Ok(Stored { dtype, shape: info.shape.clone(), map: self.map.clone(), range })
    }

    /// A tensor that holds one number, which files also store as an integer or a double.
    pub fn scalar(&self, key: &str) -> Option<f32> {
        let info = self.header.info(key)?;
        let bytes = &self.map[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        match info.dtype {
            Dtype::F64 => Some(f64::from_le_bytes(bytes.try_into().ok()?) as f32),
            Dtype::I64 => Some(i64::from_le_bytes(bytes.try_into().ok()?) as f32),
            Dtype::I32 => Some(i32::from_le_bytes(bytes.try_into().ok()?) as f32),
            _ => self.get(key).ok()?.values().first().copied(),
        }
    }
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }

    pub fn values(&self) -> Vec<f32> {
        widen(self.dtype, self.bytes())
    }

    /// One row of a matrix.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let size = self.shape[1] * self.dtype.size();
        widen(self.dtype, &self.bytes()[row * size..][..size])
    }

    /// Stops the pages that were read from counting as this process's memory.
    pub fn release(&self) {
        // SAFETY: the map is read-only and backed by the file, so its pages come back unchanged.
        #[cfg(unix)]
        unsafe {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            self.map.unchecked_advise_range(advice, self.range.start, self.range.len()).ok();
        }
    }
}

/// Decodes bytes that need not be aligned, as those in a file need not be.
pub fn widen(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut words = vec![0u32; bytes.len().div_ceil(4)];
    let aligned = &mut cast_slice_mut(&mut words)[..bytes.len()];
    aligned.copy_from_slice(bytes);
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    dtype.widen(aligned, &mut values);
    values
}

/// Where the data starts, and the header; or a cause and its remedy.
fn parse_header(bytes: &[u8]) -> Result<(usize, Metadata), (String, &'static str)> {
    let Some((length, rest)) =
        bytes.split_first_chunk::<8>().filter(|(_, rest)| rest.starts_with(b"{"))
    else {
        let (what, remedy) = match bytes {
            [] => ("is empty", FETCH_AGAIN),
            [b'P', b'K', ..] | [0x80, 2..=5, ..] => (
                "is a pickled checkpoint (.ckpt), which is not supported",
                "use its .safetensors version",
            ),
            [b'G', b'G', b'U', b'F', ..] => {
                ("is a GGUF file, which is not supported", "use its .safetensors version")
            }
            _ if bytes.starts_with(b"version https://git-lfs") => {
                ("is a Git LFS pointer, not the weights", "run `git lfs pull` in its repository")
            }
            _ if bytes.trim_ascii_start().starts_with(b"<") => {
                ("is a web page, not weights", "download it again; the site may want a login")
            }
            _ if bytes.len() <= 8 => ("ends before its header", FETCH_AGAIN),
            _ => ("is not a safetensors file", "name a .safetensors file"),
        };
        return Err((what.into(), remedy));
    };
    let text =
        usize::try_from(u64::from_le_bytes(*length)).ok().and_then(|length| rest.get(..length));
    let text = text.ok_or_else(|| {
        (format!("ends inside its header, after {} bytes", bytes.len()), FETCH_AGAIN)
    })?;
    let header: Metadata = serde_json::from_slice(text)
        .map_err(|error| (format!("has a damaged header: {error}"), "fetch this file again"))?;
    let (data_start, expected) =
        (8 + text.len(), (8 + text.len()).saturating_add(header.data_len()));
    if bytes.len() < expected {
        return Err((
            format!(
                "is truncated: it holds {} bytes, but its header describes {expected}",
                bytes.len()
            ),
            FETCH_AGAIN,
        ));
    }
    Ok((data_start, header))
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
