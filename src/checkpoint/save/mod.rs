//! Writes a model with some of its weights changed, in the layout that it came in.

mod folder;
mod tensors;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use lorakiln_shaders::DType;

pub use self::folder::check_folder;
pub use self::tensors::in_file_order;
use super::Checkpoint;
use crate::adapters::FullWeights;
use crate::autograd::{Part, Weight};
use crate::containers::{LazyTensor, NetworkFiles, Safetensors, TensorFile, variants};
use crate::diffusion::Objective;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::families::{FAMILIES, Family, depth};
use crate::{files, system};

pub struct Save<'a> {
    pub checkpoint: &'a Checkpoint,
    pub changed: Changed<'a>,
    /// `None` leaves each tensor as wide as it was.
    pub precision: Option<DType>,
    /// The longest side of the pictures that it was trained on.
    pub longest_side: usize,
    pub metadata: BTreeMap<String, String>,
}

/// The weights that are not as in the checkpoint's files.
#[derive(Clone, Copy)]
pub enum Changed<'a> {
    Trained {
        full: &'a FullWeights,
        values: &'a [f32],
    },
    /// These have their base LoRAs merged into them. `tick` is called before each tensor is
    /// written, and may end the writing.
    Merged {
        weights: &'a [Weight],
        tick: &'a dyn Fn() -> Result,
    },
}

/// What was noticed of the changed weights as they were written.
#[derive(Default)]
struct Findings {
    moved: Cell<bool>,
    overflowed: Cell<bool>,
}

impl Checkpoint {
    /// Fails if these weights could not be put back in their files.
    pub fn check_trainable(&self, full: &FullWeights) -> Result {
        for (weight, _) in &full.weights {
            if self.stored(weight).is_none() {
                continue;
            }
            let network = self.network(weight.part);
            if self.is_quantized(weight) {
                return Err(Error::file(
                    network.path(),
                    "is quantized, so it cannot be fine-tuned in full",
                    "use a copy in f16, bf16 or f32, or train a LoRA",
                ));
            }
            if !self.owns(network) {
                let cause =
                    "is no part of --model, so the result would have no place for it once trained";
                return Err(Error::file(
                    network.path(),
                    cause,
                    "leave --train-text out, or use a model that holds it",
                ));
            }
        }
        Ok(())
    }

    /// Whether a weight's file could not hold it once it has changed.
    pub fn is_quantized(&self, weight: &Weight) -> bool {
        self.network(weight.part).files[0].container() == "GGUF"
            || self.stored(weight).is_some_and(|stored| stored.kind.trained().is_none())
    }

    /// Whether a network is the model's own, and was not given beside it.
    pub fn owns(&self, network: &NetworkFiles) -> bool {
        let place = self.path.join(network.component.subfolder);
        network.path() == self.path || files::folder(network.path()) == place
    }
}

impl Save<'_> {
    /// Fails now if `out` is of the wrong kind, and says what the result will lack.
    pub fn check(&self, out: &Path, report: &dyn Fn(Event)) -> Result {
        let Checkpoint { path, networks, .. } = self.checkpoint;
        if path.is_dir() && files::extension(out) == "safetensors" {
            let cause = "is the name of a file, and the model is a folder, as the result will be";
            return Err(Error::file(out, cause, "name a folder as --out"));
        }
        if path.is_dir() {
            self.copied()?;
        }
        for network in networks.iter().filter(|network| !self.checkpoint.owns(network)) {
            let title = network.component.title;
            let file = network.path().display();
            report(Event::notice(format!(
                "the result will not hold the {title} of `{file}`; use the two together"
            )));
        }
        let left_out = self.model_files().flat_map(tensors::left_out);
        if let [first, rest @ ..] = &left_out.collect::<Vec<_>>()[..] {
            report(Event::notice(format!(
                "the result will leave out {} tensors that would no longer be true, such as `{first}`",
                rest.len() + 1
            )));
        }
        Ok(())
    }

    /// What it will take on the disk.
    pub fn bytes(&self) -> usize {
        let findings = Findings::default();
        let tensors = self.model_files().flat_map(|file| self.tensors(file, &findings));
        let tensor_bytes: usize = tensors.map(|tensor| tensor.len).sum();
        tensor_bytes + if self.checkpoint.path.is_dir() { self.copied_bytes() } else { 0 }
    }

    /// How many tensors it has.
    pub fn count(&self) -> usize {
        self.model_files().map(|file| self.tensors(file, &Findings::default()).len()).sum()
    }

    /// The result appears all at once, just after `make_way` is called.
    pub fn write(
        &self,
        path: &Path,
        make_way: &dyn Fn() -> Result,
        report: &dyn Fn(Event),
    ) -> Result {
        remove_drafts(path);
        let draft = draft(path);
        let findings = Findings::default();
        let [if_overflowed, if_unmoved] = match self.changed {
            Changed::Trained { .. } => {
                ["lower --lr, or add --set saving.precision=f32", "raise --lr or --steps"]
            }
            Changed::Merged { .. } => {
                ["lower the strengths, or add --save-precision f32", "raise the strengths"]
            }
        };
        let written = match self.checkpoint.path.is_dir() {
            true => self.write_folder(&draft, path, &findings),
            false => self.write_single(&draft, &findings),
        };
        let finish = || {
            written.map_err(|error| Error::writing(path, error))?;
            if findings.overflowed.get() {
                let message =
                    "the weights have grown beyond what their type holds, and were not saved";
                return Err(Error::new(ErrorKind::Unsound, message, if_overflowed));
            }
            // An empty folder holds no earlier result, so it is simply removed.
            fs::remove_dir(path).ok();
            make_way()?;
            system::rename(&draft, path).map_err(|error| Error::writing(path, error))
        };
        finish().inspect_err(|_| remove_drafts(path))?;
        if !findings.moved.get() {
            let path = path.display();
            report(Event::notice(format!(
                "no weight in `{path}` differs from the base model's; {if_unmoved}"
            )));
        }
        Ok(())
    }

    fn write_single(&self, path: &Path, findings: &Findings) -> io::Result<()> {
        let architecture = &self.checkpoint.architecture;
        let file = &self.checkpoint.network(Part::Denoiser).files[0];
        let is_stale = |key: &str| {
            ["ss_", "sshs_", "modelspec.hash"].iter().any(|start| key.starts_with(start))
        };
        let mut metadata = file.all_metadata();
        metadata.retain(|key, _| !is_stale(key));
        let mut tensors = self.tensors(file, findings);
        let schedule = &architecture.schedule;
        if !architecture.family().is_flow {
            // Once trained, a file's objective can no longer be guessed from its weights.
            let is_velocity = schedule.objective == Objective::Velocity;
            metadata.insert(
                "modelspec.prediction_type".into(),
                if is_velocity { "v" } else { "epsilon" }.into(),
            );
            let marks = tensors::MARKS
                .into_iter()
                .zip([is_velocity, schedule.zero_snr])
                .filter(|(_, holds)| *holds);
            tensors
                .extend(marks.map(|(key, _)| LazyTensor::floats(key, DType::F32, &[0], Vec::new)));
        }
        if architecture.is_depth() {
            metadata.insert(depth::TASK[0].into(), depth::TASK[1].into());
            metadata.insert(depth::SIDE.into(), self.longest_side.to_string());
        }
        self.write_tensors(path, tensors, metadata)
    }

    fn write_tensors<'a>(
        &self,
        path: &Path,
        mut tensors: Vec<LazyTensor<'a>>,
        mut metadata: BTreeMap<String, String>,
    ) -> io::Result<()>
    where
        Self: 'a,
    {
        if let Changed::Merged { tick, .. } = self.changed {
            let ticking = |tensor: LazyTensor<'a>| LazyTensor {
                write: Box::new(move |to| {
                    tick().map_err(io::Error::other).and_then(|()| (tensor.write)(to))
                }),
                ..tensor
            };
            tensors = tensors.into_iter().map(ticking).collect();
        }
        metadata.insert("format".into(), "pt".into());
        metadata.extend(self.metadata.clone());
        let mut file = fs::File::create_new(path)?;
        Safetensors::new(tensors, &metadata).write(&mut file).and_then(|()| file.sync_all())
    }

    /// The model's files of weights, each once, without any that were given beside it.
    fn model_files(&self) -> impl Iterator<Item = &TensorFile> {
        let Checkpoint { path, networks, .. } = self.checkpoint;
        let networks = networks.iter().filter(move |network| {
            if path.is_dir() {
                self.checkpoint.owns(network)
            } else {
                network.part() == Part::Denoiser
            }
        });
        networks.flat_map(|network| &network.files)
    }
}

/// A saved file, or a saved folder's denoiser, which has its metadata.
pub fn open(path: &Path) -> Option<TensorFile> {
    let in_folder = |family: &&Family| {
        path.join(family.denoiser.subfolder).join(variants::plain_name(family.denoiser.library))
    };
    let mut paths = [path.into()].into_iter().chain(FAMILIES.iter().map(in_folder));
    paths.find_map(|path| TensorFile::open(&path).ok())
}

/// Removes what a killed run left of its writing to `path`, be that a file or a folder.
pub fn remove_drafts(path: &Path) {
    // One that stays only takes room.
    fs::remove_dir_all(draft(path)).or_else(|_| fs::remove_file(draft(path))).ok();
    files::remove_drafts(path);
}

/// Where a whole model is put together before it appears at `path`.
pub fn draft(path: &Path) -> std::path::PathBuf {
    files::hidden(path, "model")
}
