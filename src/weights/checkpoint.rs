//! A checkpoint in any layout, seen under diffusers' names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;
use rayon::prelude::*;

use super::file::{Stored, TensorFile, widen};
use super::{Tokenizer, USE_SD1, folder, hub, single};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::layers::{Form, Weight};
use crate::memory::Source;
use crate::models::{Architecture, Model, Models, Part};

/// What a layout's reader knows.
pub(super) struct Layout {
    pub architecture: Architecture,
    /// The folder of the tokenizer's files, if the checkpoint has its own.
    pub tokenizer: Option<PathBuf>,
    pub files: HashMap<Part, Vec<TensorFile>>,
    /// The keys that a weight may have in those files, the usual one first.
    pub keys: fn(&Architecture, Part, &str) -> Vec<String>,
    /// What all of the UNet's keys start with.
    pub unet_prefix: &'static str,
}

/// Mapped weights, each checked against the shape that its model needs.
pub struct Checkpoint {
    /// The file or folder, also for a model that was named by its Hugging Face id.
    pub path: PathBuf,
    pub architecture: Architecture,
    pub models: Models,
    tokenizer: Option<PathBuf>,
    /// `None` for a model with made-up weights.
    tensors: Option<HashMap<Part, HashMap<String, Stored>>>,
}

impl Checkpoint {
    /// Opens a single file, a diffusers folder or a Hugging Face id. Only headers are read.
    pub fn open(name: &Path, report: &dyn Fn(Event)) -> Result<Self> {
        let path = match hub::id(name) {
            Some(id) => hub::Hub::from_environment().fetch(id, report)?,
            None if name.exists() => name.to_owned(),
            None => {
                return Err(Error::file(
                    name,
                    "does not exist",
                    "give a .safetensors checkpoint, a diffusers folder or a Hugging Face id",
                ));
            }
        };
        let layout = if path.is_dir() { folder::read(&path)? } else { single::read(&path)? };
        let models = Models::new(&layout.architecture);
        let tensors = Some(find_weights(&layout, &models)?);
        Ok(Self {
            path,
            architecture: layout.architecture,
            models,
            tokenizer: layout.tokenizer,
            tensors,
        })
    }

    /// A model in f16 whose weights are made up, for when only time and memory matter.
    pub fn made_up(architecture: Architecture) -> Self {
        Self {
            path: PathBuf::new(),
            models: Models::new(&architecture),
            architecture,
            tokenizer: None,
            tensors: None,
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.path, self.tokenizer.as_deref(), &self.architecture.clip)
    }

    /// The type of all of a model's matrices and kernels in the file, or f32 if they differ.
    pub fn stored_type(&self, model: &Model) -> DType {
        let large = model.weights().filter(|weight| !matches!(weight.form, Form::Vector(_)));
        let types = large.map(|weight| {
            self.stored(model.part, weight).map_or(DType::F16, |stored| stored.dtype)
        });
        types.reduce(|a, b| if a == b { a } else { DType::F32 }).unwrap_or(DType::F32)
    }

    /// The most bytes of the file that are in memory at once.
    pub fn largest_read(&self) -> u64 {
        let size = |model: &Model| {
            model
                .weights()
                .filter_map(|weight| Some(self.stored(model.part, weight)?.bytes().len()))
                .max()
        };
        self.models.all().into_iter().filter_map(size).max().unwrap_or(0) as u64
    }

    /// The text encoder's input for one padded caption.
    pub fn embed(&self, tokens: &[usize]) -> Vec<f32> {
        let tables = self.architecture.clip.embeddings();
        let [words, places] = tables
            .each_ref()
            .map(|table| self.stored(Part::Text, table).expect("made-up models read no text"));
        let row = |(place, token): (usize, &usize)| {
            words.row(*token).into_iter().zip(places.row(place)).map(|(a, b)| a + b)
        };
        tokens.iter().enumerate().flat_map(row).collect()
    }

    /// A hash of the first `sample` bytes of each of a model's weights.
    pub fn digest(&self, model: &Model, sample: usize) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for stored in model.weights().filter_map(|weight| self.stored(model.part, weight)) {
            hasher.update(&stored.bytes()[..stored.bytes().len().min(sample)]);
            stored.release();
        }
        hasher.finalize()
    }

    fn stored(&self, part: Part, weight: &Weight) -> Option<&Stored> {
        self.tensors.as_ref().map(|tensors| &tensors[&part][&weight.name])
    }
}

impl Source for Checkpoint {
    fn fill(&self, part: Part, weight: &Weight, dtype: DType, bytes: &mut [u8]) {
        let Some(stored) = self.stored(part, weight) else { return make_up(weight, dtype, bytes) };
        let (source, size) = (stored.bytes(), stored.dtype.size());
        let convert = |from: &[u8], to: &mut [u8]| match stored.dtype == dtype {
            true => to.copy_from_slice(from),
            false => dtype.narrow(&widen(stored.dtype, from), to),
        };
        if let Form::Kernel { outputs, inputs } = weight.form {
            bytes.par_chunks_mut(inputs * dtype.size()).enumerate().for_each_init(
                Vec::new,
                |row, (index, to)| {
                    let from = &source[(index % outputs * inputs * 9 + index / outputs) * size..];
                    row.resize(inputs * size, 0);
                    if size == 2 {
                        every_ninth::<2>(from, row)
                    } else {
                        every_ninth::<4>(from, row)
                    }
                    convert(row, to);
                },
            );
        } else {
            const PIECE: usize = 1 << 15;
            source
                .par_chunks(PIECE * size)
                .zip(bytes.par_chunks_mut(PIECE * dtype.size()))
                .for_each(|(from, to)| convert(from, to));
        }
        stored.release();
    }
}

fn every_ninth<const SIZE: usize>(from: &[u8], to: &mut [u8]) {
    let elements = from.as_chunks::<SIZE>().0.iter().step_by(9);
    to.as_chunks_mut::<SIZE>().0.iter_mut().zip(elements).for_each(|(to, from)| *to = *from);
}

/// Values that give each layer a gain of about 1, so that no number gets slow or infinite.
fn make_up(weight: &Weight, dtype: DType, bytes: &mut [u8]) {
    let shape = weight.form.file_shape();
    let spread = (3.0 / shape[1..].iter().product::<usize>() as f32).sqrt();
    let pattern =
        crate::random::uniform(&mut crate::random::generator(0, &weight.name, &[]), 10_007, spread);
    let pattern: Vec<f32> =
        pattern.into_iter().map(|value| half::f16::from_f32(value).into()).collect();
    for piece in bytes.chunks_mut(pattern.len() * dtype.size()) {
        dtype.narrow(&pattern[..piece.len() / dtype.size()], piece);
    }
}

fn find_weights(
    layout: &Layout,
    models: &Models,
) -> Result<HashMap<Part, HashMap<String, Stored>>> {
    let mut found: HashMap<Part, HashMap<String, Stored>> = HashMap::new();
    let mut used = HashSet::new();
    let tables = layout.architecture.clip.embeddings();
    let weights = models
        .all()
        .into_iter()
        .flat_map(|model| model.weights().map(|weight| (model.part, weight)));
    for (part, weight) in weights.chain(tables.iter().map(|table| (Part::Text, table))) {
        let (files, keys) =
            (&layout.files[&part], (layout.keys)(&layout.architecture, part, &weight.name));
        let mut places = keys.iter().flat_map(|key| files.iter().map(move |file| (file, key)));
        let (file, key) =
            places.find(|(file, key)| file.shape(key).is_some()).unwrap_or((&files[0], &keys[0]));
        let (stored, expected) = (file.get(key)?, weight.form.file_shape());
        let [has, needs] =
            [&stored.shape, &expected].map(|shape| shape.strip_suffix(&[1, 1]).unwrap_or(shape));
        if has != needs {
            let cause = format!(
                "holds `{key}` with the shape {:?}, where {expected:?} is needed",
                stored.shape
            );
            return Err(Error::file(&file.path, cause, USE_SD1));
        }
        used.extend((part == Part::Unet).then(|| key.clone()));
        found.entry(part).or_default().insert(weight.name.clone(), stored);
    }
    // A weight left over is a layer that the model would silently run without.
    for file in &layout.files[&Part::Unet] {
        if let Some(key) = file
            .keys()
            .iter()
            .find(|key| key.starts_with(layout.unet_prefix) && !used.contains(*key))
        {
            return Err(Error::file(
                &file.path,
                format!("has the weight `{key}`, which no Stable Diffusion 1.x UNet has"),
                USE_SD1,
            ));
        }
    }
    Ok(found)
}
