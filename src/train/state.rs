//! All that a run needs to go on, and its file format, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::gradient::LossScale;
use super::optimizer::Optimizer;

const VERSION: u32 = 2;
const TENSORS: [&str; 5] = ["values", "first_moment", "second_moment", "extra", "average"];
/// Far more than any settings take.
const MOST_HEADER: u64 = 16 << 20;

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
    /// BLAKE3 of the tensors' bytes, and since version 2 of their lengths and the fields above.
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
    lists: [&'a [f32]; 5],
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
            checksum: self.checksum(VERSION),
        };
        let run = serde_json::to_string(&run).expect("the header has only strings and numbers");
        let metadata = json!({ "lorakiln_state_version": VERSION.to_string(), "run": run });
        let (mut header, mut end) = (json!({ "__metadata__": metadata }), 0);
        for (key, list) in TENSORS.into_iter().zip(lists).filter(|(_, list)| !list.is_empty()) {
            end += size_of_val(list);
            header[key] = json!({ "dtype": "F32", "shape": [list.len()], "data_offsets": [end - size_of_val(list), end] });
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        StateFile { header: [&(header.len() as u64).to_le_bytes(), &header[..]].concat(), lists }
    }

    /// Reads a file of `len` bytes. Unless it is read `whole`, a state is not checked, and has only
    /// the [`Optimizer::result`], for saving the LoRA.
    pub fn read(mut from: impl Read, len: u64, whole: bool) -> Result<Self, Unreadable> {
        let tensors = read_header(&mut from, len).ok_or(Unreadable::Damaged)?;
        let text = |key: &str| tensors.metadata().as_ref()?.get(key);
        let version = match text("lorakiln_state_version").and_then(|version| version.parse().ok())
        {
            Some(version @ 1..=VERSION) => version,
            Some(0) | None => return Err(Unreadable::Damaged),
            Some(_) => return Err(Unreadable::Newer),
        };
        let result = if tensors.info("average").is_some() { "average" } else { "values" };
        let mut read = || {
            let (header, mut lists): (Header, [Vec<f32>; 5]) =
                (serde_json::from_str(text("run")?).ok()?, Default::default());
            for key in tensors.offset_keys() {
                let (place, (start, end)) = (
                    TENSORS.iter().position(|known| *known == key)?,
                    tensors.info(&key)?.data_offsets,
                );
                if whole || key == result {
                    let list = &mut lists[if whole { place } else { 0 }];
                    *list = vec![0.0; (end - start) / 4];
                    from.read_exact(bytemuck::cast_slice_mut(list)).ok()?;
                } else if lists[0].is_empty() {
                    io::copy(&mut from.by_ref().take((end - start) as u64), &mut io::sink())
                        .ok()?;
                }
            }
            let ([values, first, second, extra, average], Header { settings, started, step, .. }) =
                (lists, &header);
            let optimizer = Optimizer { step: *step, values, first, second, extra, average };
            let state = Self {
                settings: settings.clone(),
                started: *started,
                scale: header.loss_scale,
                optimizer,
            };
            (!whole || state.checksum(version) == header.checksum).then_some(state)
        };
        read().ok_or(Unreadable::Damaged)
    }

    fn checksum(&self, version: u32) -> String {
        let (mut hasher, lists) = (blake3::Hasher::new(), self.optimizer.lists());
        for list in lists {
            hasher.update(bytemuck::cast_slice(list));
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

/// The list of tensors, if it accounts for all `len` bytes of the file.
fn read_header(from: &mut impl Read, len: u64) -> Option<Metadata> {
    let mut length = [0; 8];
    from.read_exact(&mut length).ok()?;
    let data = len.checked_sub(8)?.checked_sub(u64::from_le_bytes(length))?;
    (u64::from_le_bytes(length) <= MOST_HEADER).then_some(())?;
    let tensors: Metadata =
        serde_json::from_reader(io::BufReader::new(from.take(u64::from_le_bytes(length)))).ok()?;
    (tensors.data_len() as u64 == data).then_some(tensors)
}
