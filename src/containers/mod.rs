//! The files that hold weights, read through a memory map: safetensors, PyTorch's pickles, GGUF,
//! and the folders of diffusers.

pub mod folder;
mod gguf;
mod json;
mod kind;
mod network;
mod pickle;
mod safe;
mod stored;
#[cfg(test)]
mod tests;
mod torch;
pub mod variants;
pub mod writer;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

pub use self::folder::{INDEX, MODULAR_INDEX, SCHEDULER};
pub use self::json::JsonConfig;
pub use self::kind::Kind;
pub use self::network::{Component, NetworkFiles, Spelling, is_same_shape, respell};
pub use self::stored::{StoredTensor, View, decode_unaligned, read_ahead};
pub use self::variants::Library;
pub use self::writer::{LazyTensor, Safetensors};
use crate::error::{Error, Result};
use crate::{files, system};

/// The remedy for a model that cannot be trained. Opening a checkpoint spells it out.
pub const USE_SUPPORTED: &str = "choose a checkpoint of a supported family";
const FETCH_AGAIN: &str = "the download probably stopped early; fetch this file again";

/// Why a file cannot be read, as the rest of a sentence about it, and the remedy.
type Flaw = (String, &'static str);

/// What a container's header says.
struct Contents {
    container: &'static str,
    tensors: Vec<(String, Place)>,
    metadata: HashMap<String, String>,
}

/// Where a tensor lies. Its reader has checked that all of it is within the file.
#[derive(Clone)]
struct Place {
    kind: Kind,
    shape: Vec<usize>,
    range: Range<usize>,
    /// In elements, unless it is dense and row-major.
    strides: Option<Vec<usize>>,
}

/// A mapped file. Opening it reads only the header.
#[derive(Clone)]
pub struct TensorFile {
    pub path: PathBuf,
    map: Arc<Mmap>,
    contents: Arc<Contents>,
    index: Arc<HashMap<String, usize>>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::file(path, "is a folder", "name a .safetensors file"));
        }
        let file = files::open_plain(path)?;
        // SAFETY: nothing in lorakiln writes to a mapped file. If another program shortens it, the
        // process is killed, which a training run survives.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::reading(path, &error))?;
        let contents = read(&map).map_err(|(cause, remedy)| Error::file(path, cause, remedy))?;
        let index = contents.tensors.iter().map(|(key, _)| key.clone()).zip(0..).collect();
        Ok(Self {
            path: path.into(),
            map: map.into(),
            contents: contents.into(),
            index: Arc::new(index),
        })
    }

    pub fn container(&self) -> &'static str {
        self.contents.container
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> + Clone {
        self.contents.tensors.iter().map(|(key, _)| key.as_str())
    }

    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        self.place(key).map(|place| &place.shape[..])
    }

    pub fn kind(&self, key: &str) -> Option<&Kind> {
        self.place(key).map(|place| &place.kind)
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.contents.metadata.get(key).map(String::as_str)
    }

    pub fn all_metadata(&self) -> BTreeMap<String, String> {
        self.contents.metadata.clone().into_iter().collect()
    }

    /// A tensor of any type, to be copied as it is, unless safetensors has no such type.
    pub fn copy<'a>(&self, key: &str) -> Option<LazyTensor<'a>> {
        let stored = StoredTensor::new(self.map.clone(), self.place(key)?.clone(), 1.0);
        let is_safe = self.container() == "safetensors";
        let dtype = match &stored.kind {
            Kind::Other(name) if is_safe => name.clone(),
            kind => kind.safetensors_name()?.into(),
        };
        let len = if is_safe { stored.span() } else { stored.kind.bytes(stored.count())? };
        let shape = stored.shape.clone();
        let write = move |to: &mut dyn Write| {
            stored
                .bytes()
                .chunks(1 << 24)
                .try_for_each(|piece| to.write_all(piece).map(|()| stored.release()))
        };
        Some(LazyTensor { key: key.into(), dtype, shape, len, write: Box::new(write) })
    }

    /// A [`Self::copy`] of each tensor that can have one, in the order in which they lie.
    pub fn copies<'a>(&self) -> Vec<LazyTensor<'a>> {
        let mut tensors = Vec::from_iter(&self.contents.tensors);
        tensors.sort_by_key(|(_, place)| (place.range.start, place.range.end));
        tensors.into_iter().filter_map(|(key, _)| self.copy(key)).collect()
    }

    /// All the bytes from the first tensor's on, as [`Self::pieces`].
    pub fn data(&self) -> impl Iterator<Item = &[u8]> {
        let starts = self.contents.tensors.iter().map(|(_, place)| place.range.start);
        self.pieces(starts.min().unwrap_or(self.len()))
    }

    /// The bytes from `start` on. A piece leaves memory when the next is asked for.
    pub fn pieces(&self, start: usize) -> impl Iterator<Item = &[u8]> {
        const PIECE: usize = 1 << 24;
        self.map[start..].chunks(PIECE).enumerate().map(move |(number, piece)| {
            let at = start + number * PIECE;
            system::release_pages(&self.map, at.saturating_sub(PIECE)..at);
            piece
        })
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// A tensor of numbers, with its scale if it is scaled fp8.
    pub fn get(&self, key: &str) -> Result<StoredTensor> {
        let lacks = || {
            Error::file(
                &self.path,
                format!("lacks the tensor `{key}`"),
                "check that it is the right file, and whole",
            )
        };
        let place = self.place(key).ok_or_else(lacks)?;
        if let Kind::Other(other) = &place.kind {
            let cause = format!("holds `{key}` as {other}, which is not supported");
            let remedy = "use a copy in f16, bf16, f32 or fp8, or a GGUF from Q2_K to Q8_0";
            return Err(Error::file(&self.path, cause, remedy));
        }
        let scale = key.strip_suffix(".weight").map_or(Ok(1.0), |layer| self.scale(layer))?;
        Ok(StoredTensor::new(self.map.clone(), place.clone(), scale))
    }

    /// A tensor that holds one number, which files also store as an integer.
    pub fn scalar(&self, key: &str) -> Option<f32> {
        let place = self.place(key).filter(|place| place.shape.iter().all(|side| *side == 1))?;
        let bytes = &self.map[place.range.clone()];
        match &place.kind {
            Kind::Other(name) if name == "I64" => {
                Some(i64::from_le_bytes(*bytes.first_chunk()?) as f32)
            }
            Kind::Other(name) if name == "I32" => {
                Some(i32::from_le_bytes(*bytes.first_chunk()?) as f32)
            }
            _ => self.get(key).ok()?.values().first().copied(),
        }
    }

    /// Whether a tensor only says how another is quantized.
    pub fn is_annotation(key: &str) -> bool {
        let last = key.rsplit('.').next().unwrap_or(key);
        ["scaled_fp8", "scale_weight", "scale_input", "weight_scale", "input_scale", "comfy_quant"]
            .contains(&last)
    }

    /// What a layer's stored weight is multiplied by. An ignored scale would give only noise, so
    /// any scheme but one number for the whole layer is refused.
    fn scale(&self, layer: &str) -> Result<f32> {
        let refuse = |what: String| {
            let cause = format!("quantizes `{layer}` {what}, which is not supported");
            Error::file(&self.path, cause, "use a copy in bf16, fp8, scaled fp8 or GGUF")
        };
        let note =
            self.place(&format!("{layer}.comfy_quant")).map(|place| &self.map[place.range.clone()]);
        let note = note.and_then(|note| serde_json::from_slice::<serde_json::Value>(note).ok());
        if let Some(format) = note
            .as_ref()
            .and_then(|note| note["format"].as_str())
            .filter(|format| !is_plain_fp8(format))
        {
            return Err(refuse(format!("as {format}")));
        }
        let mut keys =
            ["scale_weight", "weight_scale"].map(|name| format!("{layer}.{name}")).into_iter();
        let Some(key) = keys.find(|key| self.place(key).is_some()) else { return Ok(1.0) };
        self.scalar(&key).ok_or_else(|| refuse("with more than one scale".into()))
    }

    fn place(&self, key: &str) -> Option<&Place> {
        self.index.get(key).map(|index| &self.contents.tensors[*index].1)
    }
}

/// Whether ComfyUI's name for a layer's format is that of fp8 with one scale.
pub fn is_plain_fp8(format: &str) -> bool {
    ["float8_e4m3fn", "float8_e5m2"].contains(&format)
}

fn read(bytes: &[u8]) -> Result<Contents, Flaw> {
    let (what, remedy) = match bytes {
        [b'P', b'K', 3, 4, ..] => return torch::read(bytes),
        [b'G', b'G', b'U', b'F', ..] => return gguf::read(bytes),
        [_, _, _, _, _, _, _, _, b'{', ..] => return safe::read(bytes),
        [] => ("is empty", FETCH_AGAIN),
        [0x80, 2..=5, ..] => (
            "is a pickle from before PyTorch 1.6, which is not supported",
            "use its .safetensors version",
        ),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            ("is a Git LFS pointer, not the weights", "run `git lfs pull` in its repository")
        }
        _ if bytes.trim_ascii_start().starts_with(b"<") => {
            ("is a web page, not weights", "download it again; the site may want a login")
        }
        _ if bytes.len() <= 8 => ("ends before its header", FETCH_AGAIN),
        _ => ("is not a safetensors, .ckpt or GGUF file", "name a file of weights"),
    };
    Err((what.into(), remedy))
}

fn check_length(bytes: &[u8], expected: usize) -> Result<(), Flaw> {
    if bytes.len() >= expected {
        return Ok(());
    }
    Err((
        format!(
            "is truncated: it holds {} bytes, but its header describes {expected}",
            bytes.len()
        ),
        FETCH_AGAIN,
    ))
}

/// The elements in `shape`, unless they are beyond counting.
fn count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, side| count.checked_mul(*side))
}

/// The bytes of a file whose parts are not aligned, taken from the front.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    /// A little-endian number of `len` bytes.
    fn number(&mut self, len: usize) -> Option<usize> {
        self.take(len)?
            .iter()
            .rev()
            .try_fold(0usize, |sum, byte| Some(sum.checked_mul(256)? + usize::from(*byte)))
    }

    /// As many bytes as the number before them, of `len` bytes, says.
    fn counted(&mut self, len: usize) -> Option<&'a [u8]> {
        self.number(len).and_then(|len| self.take(len))
    }
}
