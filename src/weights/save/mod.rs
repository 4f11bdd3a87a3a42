//! Writes a fully fine-tuned model in the layout that it came in.

mod folder;
mod tensors;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

use lorakiln_shaders::DType;

pub use self::folder::check_folder;
pub use self::tensors::in_file_order;
use super::file::{Kind, Lazy, stream};
use super::holder::Holder;
use super::layout::title;
use super::{Checkpoint, TensorFile, depth};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::layers::{Part, Tuned};
use crate::models::{Family, Objective};
use crate::{files, system};

pub struct Save<'a> {
    pub checkpoint: &'a Checkpoint,
    pub tuned: &'a Tuned,
    pub values: &'a [f32],
    /// `None` leaves each tensor as wide as it was.
    pub precision: Option<DType>,
    /// That of the pictures that it was trained on.
    pub longest_side: usize,
    pub metadata: BTreeMap<String, String>,
}

/// What was noticed of the trained weights as they were written.
#[derive(Default)]
struct Findings {
    moved: Cell<bool>,
    overflowed: Cell<bool>,
}

impl Checkpoint {
    /// Fails if these weights could not be put back in their files.
    pub fn check_tunable(&self, tuned: &Tuned) -> Result {
        for (weight, _) in &tuned.weights {
            let Some(stored) = self.stored(weight) else { continue };
            let holder = self.holder(weight.part);
            if holder.files[0].container() == "GGUF" || !matches!(stored.kind, Kind::Float(_)) {
                return Err(Error::file(
                    holder.path(),
                    "is quantized, so it cannot be fine-tuned in full",
                    "use a copy in f16, bf16 or f32, or train a LoRA",
                ));
            }
            if !self.owns(holder) {
                let cause =
                    "is no part of --model, so the result would have no place for it once trained";
                return Err(Error::file(
                    holder.path(),
                    cause,
                    "leave --train-text out, or use a model that holds it",
                ));
            }
        }
        Ok(())
    }

    /// Whether a network is the model's own, and was not given beside it.
    fn owns(&self, holder: &Holder) -> bool {
        let place = self.path.join(super::folder::subfolder(self.architecture.family, holder.part));
        holder.path() == self.path || files::folder(holder.path()) == place
    }
}

impl Save<'_> {
    /// Fails now if `out` is of the wrong kind, and says what the result will lack.
    pub fn check(&self, out: &Path, report: &dyn Fn(Event)) -> Result {
        let Checkpoint { path, holders, .. } = self.checkpoint;
        if path.is_dir() && files::extension(out) == "safetensors" {
            let cause =
                "is the name of a file, and the model is a folder, as its fine-tune will be";
            return Err(Error::file(out, cause, "name a folder as --out"));
        }
        for holder in holders.iter().filter(|holder| !self.checkpoint.owns(holder)) {
            let (title, file) = (title(holder.part), holder.path().display());
            report(Event::notice(format!(
                "the result will not hold the {title} of `{file}`; use the two together"
            )));
        }
        let own = self
            .own_files()
            .flat_map(|file| file.keys().filter(|key| tensors::kept(file, key).is_none()));
        if let [first, rest @ ..] = &own.collect::<Vec<_>>()[..] {
            report(Event::notice(format!(
                "the result will leave out {} tensors that training does not keep true, such as `{first}`",
                rest.len() + 1
            )));
        }
        Ok(())
    }

    /// What it will take on the disk.
    pub fn bytes(&self) -> usize {
        let findings = Findings::default();
        let own =
            self.own_files().flat_map(|file| self.tensors(file, &findings)).map(|own| own.len);
        own.sum::<usize>() + if self.checkpoint.path.is_dir() { self.copied_bytes() } else { 0 }
    }

    /// The result appears all at once, just after `make_way` is called.
    pub fn write(
        &self,
        path: &Path,
        make_way: &dyn Fn() -> Result,
        report: &dyn Fn(Event),
    ) -> Result {
        remove_drafts(path);
        let (draft, findings) = (draft(path), Findings::default());
        let written = match self.checkpoint.path.is_dir() {
            true => self.write_folder(&draft, &findings),
            false => self.write_single(&draft, &findings),
        };
        let finish = || {
            written.map_err(|error| Error::writing(path, error))?;
            if findings.overflowed.get() {
                let message =
                    "the weights have grown beyond what their type holds, and were not saved";
                return Err(Error::new(
                    ErrorKind::Unsound,
                    message,
                    "lower --lr, or add --set saving.precision=f32",
                ));
            }
            // An empty folder is nobody's result.
            fs::remove_dir(path).ok();
            make_way()?;
            system::rename(&draft, path).map_err(|error| Error::writing(path, error))
        };
        finish().inspect_err(|_| remove_drafts(path))?;
        if !findings.moved.get() {
            let path = path.display();
            report(Event::notice(format!(
                "no weight in `{path}` differs from the base model's; raise --lr or --steps"
            )));
        }
        Ok(())
    }

    fn write_single(&self, path: &Path, findings: &Findings) -> io::Result<()> {
        let (architecture, file) =
            (&self.checkpoint.architecture, &self.checkpoint.holder(Part::Denoiser).files[0]);
        let is_stale = |key: &str| {
            ["ss_", "sshs_", "modelspec.hash"].iter().any(|start| key.starts_with(start))
        };
        let own = file.all_metadata().filter(|(key, _)| !is_stale(key));
        let mut metadata: BTreeMap<_, _> =
            own.map(|(key, value)| (key.clone(), value.clone())).collect();
        let (mut tensors, schedule) = (self.tensors(file, findings), &architecture.schedule);
        if architecture.family != Family::Flux {
            // Once trained, an SD2 file's objective can no longer be guessed from its weights.
            let is_velocity = schedule.objective == Objective::Velocity;
            metadata.insert(
                "modelspec.prediction_type".into(),
                if is_velocity { "v" } else { "epsilon" }.into(),
            );
            let marks = tensors::MARKS
                .into_iter()
                .zip([is_velocity, schedule.zero_snr])
                .filter(|(_, holds)| *holds);
            tensors.extend(marks.map(|(key, _)| Lazy::floats(key, DType::F32, &[0], Vec::new)));
        }
        if architecture.is_depth() {
            metadata.insert(depth::TASK[0].into(), depth::TASK[1].into());
            metadata.insert(depth::SIDE.into(), self.longest_side.to_string());
        }
        self.write_tensors(path, &tensors, metadata)
    }

    fn write_tensors(
        &self,
        path: &Path,
        tensors: &[Lazy],
        mut metadata: BTreeMap<String, String>,
    ) -> io::Result<()> {
        metadata.insert("format".into(), "pt".into());
        metadata.extend(self.metadata.clone());
        let mut file = fs::File::create_new(path)?;
        stream(&mut file, tensors, &metadata).and_then(|()| file.sync_all())
    }

    /// The model's files of weights, each once, without any that were given beside it.
    fn own_files(&self) -> impl Iterator<Item = &TensorFile> {
        let Checkpoint { path, holders, .. } = self.checkpoint;
        let holders = holders.iter().filter(move |own| {
            if path.is_dir() { self.checkpoint.owns(own) } else { own.part == Part::Denoiser }
        });
        holders.flat_map(|holder| &holder.files)
    }
}

/// What a saved file, or a saved folder's denoiser, says under `key`.
pub fn metadata(path: &Path, key: &str) -> Option<String> {
    let inner = ["unet", "transformer"]
        .map(|name| path.join(name).join("diffusion_pytorch_model.safetensors"));
    let file = [path]
        .into_iter()
        .chain(inner.iter().map(|own| &**own))
        .find_map(|own| TensorFile::open(own).ok())?;
    file.metadata(key).map(Into::into)
}

/// Removes what a killed run left of its writing to `path`, be that a file or a folder.
pub fn remove_drafts(path: &Path) {
    // One that stays only takes room.
    fs::remove_dir_all(draft(path)).or_else(|_| fs::remove_file(draft(path))).ok();
    files::remove_drafts(path);
}

fn draft(path: &Path) -> std::path::PathBuf {
    let name = blake3::hash(path.file_name().unwrap_or_default().as_encoded_bytes());
    files::folder(path).join(format!(".lorakiln-model-{}", &name.to_hex()[..12]))
}
