//! All that a run needs to go on, and its file format, which `docs/formats.md` describes.

use std::collections::{BTreeMap, HashMap};

use lorakiln_shaders::DType;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::gradient::LossScale;
use super::optimizer::Optimizer;
use crate::weights::{Entry, serialize, widen};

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

impl State {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Optimizer { step, values, first, second } = &self.optimizer;
        let lists = [values, first, second];
        let header = Header {
            settings: self.settings.clone(),
            started: self.started,
            step: *step,
            loss_scale: self.scale,
            checksum: checksum(lists),
        };
        let header =
            serde_json::to_string(&header).expect("the header has only strings and numbers");
        let entries: Vec<_> = TENSORS
            .iter()
            .zip(lists)
            .map(|(key, list)| Entry::new(*key, DType::F32, &[list.len()], list))
            .collect();
        serialize(
            &entries,
            HashMap::from([
                ("lorakiln_state_version".into(), VERSION.to_string()),
                ("run".into(), header),
            ]),
        )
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
            let whole = checksum([&optimizer.values, &optimizer.first, &optimizer.second])
                == header.checksum;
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

fn checksum(lists: [&Vec<f32>; 3]) -> String {
    let mut hasher = blake3::Hasher::new();
    for list in lists {
        hasher.update(bytemuck::cast_slice(list));
    }
    hasher.finalize().to_string()
}
