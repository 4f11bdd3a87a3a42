//! All that a run needs to go on, and its file format, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::gradient::LossScale;
use super::optimizer::Optimizer;

const VERSION: u32 = 1;
const TENSORS: [&str; 3] = ["values", "first_moment", "second_moment"];

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// What the run was started with, by the name that the user knows.
    pub settings: BTreeMap<String, String>,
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
    /// BLAKE3 of the three tensors' bytes.
    checksum: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    Newer,
}

/// A state as a safetensors file. It borrows the lists, as a copy may be gigabytes.
pub struct StateFile<'a> {
    header: Vec<u8>,
    lists: [&'a [f32]; 3],
}

impl StateFile<'_> {
    pub fn len(&self) -> usize {
        self.header.len() + self.lists.map(size_of_val).iter().sum::<usize>()
    }

    pub fn write(&self, to: &mut dyn Write) -> io::Result<()> {
        to.write_all(&self.header)?;
        self.lists.iter().try_for_each(|list| to.write_all(bytemuck::cast_slice(list)))
    }
}

impl State {
    pub fn file(&self) -> StateFile<'_> {
        let (lists, step) = (self.optimizer.lists(), self.optimizer.step);
        let run = Header {
            settings: self.settings.clone(),
            started: self.started,
            step,
            loss_scale: self.scale,
            checksum: checksum(lists),
        };
        let run = serde_json::to_string(&run).expect("the header has only strings and numbers");
        let metadata = json!({ "lorakiln_state_version": VERSION.to_string(), "run": run });
        let (mut header, len) = (json!({ "__metadata__": metadata }), lists[0].len());
        for (place, key) in TENSORS.into_iter().enumerate() {
            header[key] = json!({ "dtype": "F32", "shape": [len], "data_offsets": [4 * len * place, 4 * len * (place + 1)] });
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        StateFile { header: [&(header.len() as u64).to_le_bytes(), &header[..]].concat(), lists }
    }

    /// Reads a file of `len` bytes. Without its moments, a state is not checked, and serves only
    /// for saving the LoRA.
    pub fn read(mut from: impl Read, len: u64, with_moments: bool) -> Result<Self, Unreadable> {
        let tensors = read_header(&mut from, len).ok_or(Unreadable::Damaged)?;
        let text = |key: &str| tensors.metadata().as_ref()?.get(key);
        if text("lorakiln_state_version")
            .and_then(|version| version.parse::<u32>().ok())
            .is_some_and(|version| version > VERSION)
        {
            return Err(Unreadable::Newer);
        }
        let mut read = || {
            let (header, mut lists): (Header, [Vec<f32>; 3]) =
                (serde_json::from_str(text("run")?).ok()?, Default::default());
            for key in tensors.offset_keys() {
                let (place, info) =
                    (TENSORS.iter().position(|known| *known == key)?, tensors.info(&key)?);
                lists[place] = vec![0.0; (info.data_offsets.1 - info.data_offsets.0) / 4];
                from.read_exact(bytemuck::cast_slice_mut(&mut lists[place])).ok()?;
                if place == 0 && !with_moments {
                    break;
                }
            }
            let [values, first, second] = lists;
            let optimizer = Optimizer { step: header.step, values, first, second };
            let is_whole = !with_moments || checksum(optimizer.lists()) == header.checksum;
            is_whole.then_some(Self {
                settings: header.settings,
                started: header.started,
                scale: header.loss_scale,
                optimizer,
            })
        };
        read().ok_or(Unreadable::Damaged)
    }
}

/// The list of tensors, if it accounts for all `len` bytes of the file.
fn read_header(from: &mut impl Read, len: u64) -> Option<Metadata> {
    let mut length = [0; 8];
    from.read_exact(&mut length).ok()?;
    let data = len.checked_sub(8)?.checked_sub(u64::from_le_bytes(length))?;
    let tensors: Metadata =
        serde_json::from_reader(io::BufReader::new(from.take(u64::from_le_bytes(length)))).ok()?;
    (tensors.data_len() as u64 == data).then_some(tensors)
}

fn checksum(lists: [&[f32]; 3]) -> String {
    let mut hasher = blake3::Hasher::new();
    for list in lists {
        hasher.update(bytemuck::cast_slice(list));
    }
    hasher.finalize().to_string()
}
