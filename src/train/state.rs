//! All that a run needs to go on, and its file format, which `docs/formats.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Write};

use lorakiln_shaders::DType;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::gradient::LossScale;
use super::optimizer::Optimizer;
use crate::weights::widen;

const VERSION: u32 = 1;
const TENSORS: [&str; 3] = ["values", "first_moment", "second_moment"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

impl State {
    pub fn without_lists(&self) -> Self {
        let optimizer = Optimizer { step: self.optimizer.step, ..Optimizer::new(Vec::new()) };
        Self { settings: self.settings.clone(), optimizer, ..*self }
    }

    /// Puts back the lists that were sent beside it.
    pub fn with_lists(mut self, lists: Vec<Vec<f32>>) -> Self {
        let Optimizer { values, first, second, .. } = &mut self.optimizer;
        [values, first, second].into_iter().zip(lists).for_each(|(own, list)| *own = list);
        self
    }

    /// Writes a safetensors file straight from the lists, as a copy may be gigabytes.
    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let (lists, step) = (self.optimizer.lists(), self.optimizer.step);
        let run = Header {
            settings: self.settings.clone(),
            started: self.started,
            step,
            loss_scale: self.scale,
            checksum: checksum(lists),
        };
        let metadata = json!({ "lorakiln_state_version": VERSION.to_string(), "run": serde_json::to_string(&run)? });
        let (mut header, len) = (json!({ "__metadata__": metadata }), lists[0].len());
        for (place, key) in TENSORS.into_iter().enumerate() {
            header[key] = json!({ "dtype": "F32", "shape": [len], "data_offsets": [4 * len * place, 4 * len * (place + 1)] });
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        to.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        lists.into_iter().try_for_each(|list| to.write_all(bytemuck::cast_slice(list)))
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(|_| Unreadable::Damaged)?;
        let text = |key: &str| header.metadata().as_ref()?.get(key);
        if text("lorakiln_state_version")
            .and_then(|version| version.parse::<u32>().ok())
            .is_some_and(|version| version > VERSION)
        {
            return Err(Unreadable::Newer);
        }
        let read = || {
            let (header, file): (Header, _) =
                (serde_json::from_str(text("run")?).ok()?, SafeTensors::deserialize(bytes).ok()?);
            let list = |key| {
                file.tensor(key)
                    .ok()
                    .filter(|list| list.dtype() == safetensors::Dtype::F32)
                    .map(|list| widen(DType::F32, list.data()))
            };
            let [values, first, second] = TENSORS.map(list);
            let optimizer =
                Optimizer { step: header.step, values: values?, first: first?, second: second? };
            let whole = checksum(optimizer.lists()) == header.checksum;
            whole.then_some(Self {
                settings: header.settings,
                started: header.started,
                scale: header.loss_scale,
                optimizer,
            })
        };
        read().ok_or(Unreadable::Damaged)
    }
}

fn checksum(lists: [&[f32]; 3]) -> String {
    let mut hasher = blake3::Hasher::new();
    for list in lists {
        hasher.update(bytemuck::cast_slice(list));
    }
    hasher.finalize().to_string()
}
