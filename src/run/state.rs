//! All that a run needs to go on, and its file format, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Read};

use lorakiln_shaders::DType;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use super::clock;
use crate::checkpoint::lora;
use crate::containers::{LazyTensor, Safetensors, writer};
use crate::error::Result;
use crate::host_buffer::{HostBuffer, PIECE, each_piece, release};
use crate::job::{Fingerprint, Job};
use crate::train::LossScale;
use crate::train::optimizer::{Optimizer, tensor_shapes};

const VERSION: u32 = 2;
const TENSORS: [&str; 5] = ["values", "first_moment", "second_moment", "extra", "average"];
/// The index of the EMA among [`TENSORS`].
const EMA: usize = 4;
/// Far more than any settings take.
const MAX_HEADER_BYTES: u64 = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct State {
    /// What the run was started with, by the name that the user knows.
    pub settings: Fingerprint,
    /// In Unix seconds.
    pub started: u64,
    pub scale: LossScale,
    pub optimizer: Optimizer,
}

#[derive(Serialize, Deserialize)]
struct Header {
    settings: BTreeMap<String, String>,
    started: u64,
    step: usize,
    loss_scale: LossScale,
    /// BLAKE3 of the tensors' bytes, and since version 2 of their lengths and the fields above.
    checksum: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    Newer,
}

impl State {
    /// The state before a job's first step, or for a full fine-tune its outline.
    pub fn first(job: &Job, settings: Fingerprint) -> Result<Self> {
        let Job { config, checkpoint, adapters, .. } = job;
        let outline = Self { settings, started: clock::seconds(), ..Self::default() };
        let values = match &config.adapter.from {
            _ if config.full => return Ok(outline),
            Some(path) => lora::read(path, checkpoint)?.values,
            None => adapters.first_values(config.seed, &|weight| checkpoint.column_norms(weight)),
        };
        let optimizer = Optimizer::new(values, &config.optimizer, &tensor_shapes(adapters));
        Ok(Self { optimizer, ..outline })
    }

    /// The state as a file. It borrows the lists, as a copy may be gigabytes.
    pub fn file(&self) -> Safetensors<'_> {
        let run = Header {
            settings: self.settings.clone(),
            started: self.started,
            step: self.optimizer.step,
            loss_scale: self.scale,
            checksum: self.checksum(VERSION),
        };
        let run = serde_json::to_string(&run).expect("the header has only strings and numbers");
        let metadata =
            [("lorakiln_state_version".into(), VERSION.to_string()), ("run".into(), run)];
        let lists =
            TENSORS.into_iter().zip(self.optimizer.lists()).filter(|(_, list)| !list.is_empty());
        let tensors = lists.map(|(key, list)| LazyTensor {
            key: key.into(),
            dtype: writer::name(DType::F32).into(),
            shape: vec![list.len()],
            len: size_of_val(list),
            write: Box::new(move |to| {
                each_piece(list, |piece| to.write_all(bytemuck::cast_slice(piece)))
            }),
        });
        Safetensors::new(tensors.collect(), &metadata.into())
    }

    /// The state without its lists.
    pub fn outline(&self) -> Self {
        let optimizer = Optimizer { step: self.optimizer.step, ..Optimizer::default() };
        Self {
            settings: self.settings.clone(),
            started: self.started,
            scale: self.scale,
            optimizer,
        }
    }

    /// Reads a file of `len` bytes. Unless it is read `whole`, a state is not checked, and has only
    /// the [`Optimizer::result`], for saving the LoRA.
    pub fn read(mut from: impl Read, len: u64, whole: bool) -> Result<Self, Unreadable> {
        let opened = Opened::read(&mut from, len)?;
        let mut lists = <[HostBuffer; 5]>::default();
        if whole {
            for (index, len) in &opened.lists {
                lists[*index] = vec![0.0; *len].into();
            }
            return opened.fill(from, lists);
        }

        let has_ema = opened.lists.iter().any(|(index, _)| *index == EMA);
        let result_index = if has_ema { EMA } else { 0 };
        for (index, len) in &opened.lists {
            if *index == result_index {
                lists[0] = vec![0.0; *len].into();
                read_list(&mut from, &mut lists[0])?;
                break;
            }
            io::copy(&mut from.by_ref().take(4 * *len as u64), &mut io::sink())
                .map_err(|_| Unreadable::Damaged)?;
        }
        Ok(opened.state(lists))
    }

    /// Reads and checks it into `lists`, which must have its lengths.
    pub fn read_into(
        mut from: impl Read,
        len: u64,
        lists: [HostBuffer; 5],
    ) -> Result<Self, Unreadable> {
        Opened::read(&mut from, len)?.fill(from, lists)
    }

    /// Reads only its [`Self::outline`], unchecked.
    pub fn read_outline(mut from: impl Read, len: u64) -> Result<Self, Unreadable> {
        Ok(Opened::read(&mut from, len)?.state(Default::default()))
    }

    fn checksum(&self, version: u32) -> String {
        let mut hasher = blake3::Hasher::new();
        let lists = self.optimizer.lists();
        for piece in lists.iter().flat_map(|list| list.chunks(PIECE)) {
            hasher.update(bytemuck::cast_slice(piece));
            release(piece);
        }
        if version >= 2 {
            let rest = (
                lists.map(<[f32]>::len),
                &self.settings,
                self.started,
                self.optimizer.step,
                self.scale,
            );
            serde_json::to_writer(&mut hasher, &rest).expect("a hasher takes any plain data");
        }
        hasher.finalize().to_string()
    }
}

/// A file whose header has been read.
struct Opened {
    version: u32,
    header: Header,
    /// In the file's order, each list's index among [`TENSORS`] and its length.
    lists: Vec<(usize, usize)>,
}

impl Opened {
    fn read(from: &mut impl Read, len: u64) -> Result<Self, Unreadable> {
        let tensors = read_header(from, len).ok_or(Unreadable::Damaged)?;
        let text = |key: &str| tensors.metadata().as_ref()?.get(key);
        let version = match text("lorakiln_state_version").and_then(|version| version.parse().ok())
        {
            Some(version @ 1..=VERSION) => version,
            Some(0) | None => return Err(Unreadable::Damaged),
            Some(_) => return Err(Unreadable::Newer),
        };
        let list = |key: &String| {
            let (start, end) = tensors.info(key)?.data_offsets;
            Some((TENSORS.iter().position(|known| known == key)?, (end - start) / 4))
        };
        let header = text("run").and_then(|run| serde_json::from_str(run).ok());
        let lists: Option<_> = tensors.offset_keys().iter().map(list).collect();
        let (header, lists) = header.zip(lists).ok_or(Unreadable::Damaged)?;
        Ok(Self { version, header, lists })
    }

    fn state(&self, lists: [HostBuffer; 5]) -> State {
        let Header { settings, started, step, loss_scale, .. } = &self.header;
        State {
            settings: settings.clone(),
            started: *started,
            scale: *loss_scale,
            optimizer: Optimizer::of(*step, lists),
        }
    }

    fn fill(self, mut from: impl Read, mut lists: [HostBuffer; 5]) -> Result<State, Unreadable> {
        for (index, _) in &self.lists {
            read_list(&mut from, &mut lists[*index])?;
        }
        let state = self.state(lists);
        if state.checksum(self.version) != self.header.checksum {
            return Err(Unreadable::Damaged);
        }
        Ok(state)
    }
}

fn read_list(from: &mut impl Read, list: &mut [f32]) -> Result<(), Unreadable> {
    let read = |piece: &mut [f32]| {
        from.read_exact(bytemuck::cast_slice_mut(piece)).map(|()| release(piece))
    };
    list.chunks_mut(PIECE).try_for_each(read).map_err(|_| Unreadable::Damaged)
}

/// The list of tensors, if it accounts for all `len` bytes of the file.
fn read_header(from: &mut impl Read, len: u64) -> Option<Metadata> {
    let mut length = [0; 8];
    from.read_exact(&mut length).ok()?;
    let header_len = u64::from_le_bytes(length);
    let data_len = len.checked_sub(8)?.checked_sub(header_len)?;
    if header_len > MAX_HEADER_BYTES {
        return None;
    }
    let tensors: Metadata =
        serde_json::from_reader(io::BufReader::new(from.take(header_len))).ok()?;
    (tensors.data_len() as u64 == data_len).then_some(tensors)
}
