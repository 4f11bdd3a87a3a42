//! Base LoRAs, which are part of the frozen model while a run trains. Their numbers stay in their
//! files, and are read whenever the weights of their stage are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use lorakiln_shaders::DType;

use super::read::LoraFile;
use crate::adapters::{Module, base};
use crate::autograd::{Base, Part, Slot, Structure, Weight};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::hub::{self, Hub};
use crate::config::{BaseLora, TrainConfig};
use crate::error::{Error, Result};
use crate::event::Event;

/// In the order in which they would be merged.
#[derive(Default)]
pub struct BaseLoras {
    loras: Vec<Opened>,
    /// Whether pictures are drawn with them too.
    pub are_drawn: bool,
}

struct Opened {
    file: LoraFile,
    strength: f32,
    /// The module of each layer.
    modules: HashMap<Weight, usize>,
    /// For each module that is a DoRA, once it is needed.
    gains: Vec<OnceLock<Vec<f32>>>,
    /// Hashes of what it does to the denoiser, and to the text encoders if it changes any.
    digests: (blake3::Hash, Option<blake3::Hash>),
}

/// One module among a stage's base LoRAs, and where its numbers start.
#[derive(Clone, Copy)]
struct Placed {
    lora: usize,
    module: usize,
    start: usize,
}

impl Checkpoint {
    /// Adds a run's base LoRAs, and warns if a distilled model has none.
    pub fn prepare_to_train(&mut self, config: &TrainConfig, report: &dyn Fn(Event)) -> Result {
        self.add_base_loras(&config.base_loras, config.full, report)?;
        self.base.are_drawn = config.samples.with_base_loras;
        self.distillation_doubt().into_iter().for_each(|doubt| report(Event::notice(doubt)));
        Ok(())
    }

    /// `is_full` says whether the model's own weights will be trained.
    pub fn add_base_loras(
        &mut self,
        loras: &[BaseLora],
        is_full: bool,
        report: &dyn Fn(Event),
    ) -> Result {
        BaseLora::check_all(loras)?;
        for BaseLora { file: name, strength } in loras {
            let file = LoraFile::open(&locate(name, report)?, self)?;
            if is_full && file.adapters.has_magnitudes() {
                return Err(Error::file(
                    name,
                    "is a DoRA, which rescales the very weights that a full fine-tune changes",
                    "give --full a base LoRA without magnitudes, or merge this one into the model",
                ));
            }
            file.notices.iter().for_each(|notice| report(Event::notice(notice)));
            self.base.loras.push(Opened::new(file, *strength)?);
        }
        Ok(())
    }

    fn distillation_doubt(&self) -> Option<String> {
        let architecture = &self.architecture;
        (architecture.networks.is_distilled() && self.base.loras.is_empty()).then(|| {
            let adapter = architecture.networks.training_adapter();
            format!(
                "{} was distilled to draw in a few steps, and training wears that away; train on the model that it was distilled from, or add --base-lora {}",
                architecture.name(),
                adapter.unwrap_or("with a training adapter")
            )
        })
    }

    /// Writes the numbers of [`BaseLoras::share`], in f32.
    pub fn fill_base(&self, weights: &[Weight], bytes: &mut [u8]) {
        for Placed { lora, module, start } in self.base.place(weights).0 {
            let values = self.base_values(lora, module);
            DType::F32.encode(&values, &mut bytes[4 * start..4 * (start + values.len())]);
        }
    }

    /// The slot and the numbers of each module that the first `count` base LoRAs have for a layer.
    pub(super) fn base_modules(&self, weight: &Weight, count: usize) -> Vec<(Slot, Vec<f32>)> {
        let loras = self.base.loras.iter().take(count).enumerate();
        let of_lora = |(place, lora): (usize, &Opened)| {
            let (module, slot) = lora.slot(weight)?;
            Some((slot.at_strength(lora.strength), self.base_values(place, module)))
        };
        loras.filter_map(of_lora).collect()
    }

    /// A module's numbers, with a DoRA's gains in place of its magnitudes.
    fn base_values(&self, place: usize, number: usize) -> Vec<f32> {
        let lora = &self.base.loras[place];
        let module = &lora.file.adapters.modules[number];
        let mut values = lora.file.unchecked_values(number);
        let Some(axis) = module.spec.structure.dora else { return values };
        let norms = |layer: &Weight| {
            let (_, slot) = lora.slot(layer).expect("the module has this layer");
            let update = Slot { structure: Structure { dora: None, ..slot.structure }, ..slot };
            let mut modules = self.base_modules(layer, place);
            modules.push((update, values.clone()));
            self.norms_with(layer, &modules, axis)
        };
        let gains = lora.gains[number].get_or_init(|| {
            let norms = Vec::from_iter(module.layers.iter().flat_map(norms));
            let pairs = values[values.len() - norms.len()..].iter().zip(norms);
            pairs.map(|(magnitude, norm)| if norm > 0.0 { magnitude / norm } else { 0.0 }).collect()
        });
        let start = values.len() - gains.len();
        values[start..].copy_from_slice(gains);
        values
    }
}

impl BaseLoras {
    /// The share of a stage with these `weights`, each of whose changes is multiplied by `scale`.
    pub fn share(&self, weights: &[Weight], scale: impl Fn(&Weight) -> f32) -> Option<Base> {
        let (placed, len) = self.place(weights);
        let slots = self.loras.iter().enumerate().map(|(place, lora)| {
            let slot = |weight: &Weight| {
                let (module, slot) = lora.slot(weight).filter(|_| !weight.is_norm())?;
                let found = placed.iter().find(|own| (own.lora, own.module) == (place, module))?;
                Some(slot.offset_by(found.start).at_strength(lora.strength * scale(weight)))
            };
            weights.iter().map(slot).collect()
        });
        (len > 0).then(|| base::share(len, slots.collect()))
    }

    /// What they add to a norm's weight or bias. Those are held in f32, so it can be merged.
    pub fn change_of_norm(&self, weight: &Weight) -> Option<Vec<f32>> {
        if self.loras.is_empty() || !weight.form.is_flat() {
            return None;
        }
        let len = weight.form.count();
        let (name, start) = match weight.name.strip_suffix(".bias") {
            Some(layer) => (format!("{layer}.weight"), len),
            None => (weight.name.clone(), 0),
        };
        let norm = Weight { name, ..weight.clone() };
        let changes = self.loras.iter().filter_map(|lora| {
            let values = lora.file.unchecked_values(*lora.modules.get(&norm)?);
            Some(Vec::from_iter(values.get(start..start + len)?.iter().map(|x| lora.strength * x)))
        });
        changes.reduce(|sum, change| sum.iter().zip(change).map(|(a, b)| a + b).collect())
    }

    /// Whether any of them changes this weight.
    pub fn changes(&self, weight: &Weight) -> bool {
        match weight.form.is_flat() {
            true => self.change_of_norm(weight).is_some(),
            false => self.loras.iter().any(|lora| lora.modules.contains_key(weight)),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.loras.iter().map(|lora| lora.file.path().to_owned())
    }

    /// What a resumed run must share of them. It is empty if there are none.
    pub fn fingerprint(&self) -> String {
        let of_denoiser = self.loras.iter().map(|lora| format!("{} ", lora.digests.0));
        of_denoiser.collect::<String>() + &self.text_fingerprint()
    }

    /// The same for the encodings of texts. It is empty if none changes a text encoder.
    pub fn text_fingerprint(&self) -> String {
        self.loras.iter().filter_map(|lora| Some(format!(" {}", lora.digests.1?))).collect()
    }

    /// The most host memory that reading one module takes, with the norms of a DoRA.
    pub fn reading_bytes(&self) -> usize {
        let bytes = |module: &Module| {
            let weight = 4 * module.form().count();
            let of_norms = weight + base::NORMS_WORK_BYTES.min(8 * weight);
            let is_dora = module.spec.structure.dora.is_some();
            4 * 4 * module.range().len() + if is_dora { of_norms } else { 0 }
        };
        let largest = |lora: &Opened| lora.file.adapters.modules.iter().map(bytes).max();
        self.loras.iter().filter_map(largest).sum()
    }

    /// The modules of a stage's matrices and kernels, and how many numbers they have in all.
    fn place(&self, weights: &[Weight]) -> (Vec<Placed>, usize) {
        let mut placed = Vec::new();
        let mut len = 0;
        for (place, lora) in self.loras.iter().enumerate() {
            let layers = weights.iter().filter(|weight| !weight.is_norm());
            let mut modules = Vec::from_iter(layers.filter_map(|layer| lora.modules.get(layer)));
            modules.sort();
            modules.dedup();
            for &module in modules {
                placed.push(Placed { lora: place, module, start: len });
                len += lora.file.adapters.modules[module].range().len();
            }
        }
        (placed, len)
    }
}

impl Opened {
    /// Reads each of the file's numbers once, which finds any damage.
    fn new(file: LoraFile, strength: f32) -> Result<Self> {
        let mut modules = HashMap::new();
        let mut of_denoiser = blake3::Hasher::new();
        let mut of_text = None;
        for (number, module) in file.adapters.modules.iter().enumerate() {
            let hasher = match module.part() {
                Part::Denoiser => &mut of_denoiser,
                _ => of_text.get_or_insert_with(blake3::Hasher::new),
            };
            hasher.update(bytemuck::cast_slice(&file.values(number)?));
            hasher.update(bytemuck::cast_slice(&[strength, module.spec.alpha]));
            for layer in &module.layers {
                hasher.update(layer.name.as_bytes());
                modules.insert(layer.clone(), number);
            }
        }
        let digests = (of_denoiser.finalize(), of_text.map(|hasher| hasher.finalize()));
        let gains = vec![OnceLock::new(); file.adapters.modules.len()];
        Ok(Self { file, strength, modules, gains, digests })
    }

    /// A layer's module, and its slot in a list of only that module's numbers.
    fn slot(&self, layer: &Weight) -> Option<(usize, Slot)> {
        let number = *self.modules.get(layer)?;
        let module = &self.file.adapters.modules[number];
        let mut slots = module.layers.iter().zip(module.slots(number, module.range().start));
        slots.find(|(own, _)| *own == layer).map(|(_, slot)| (number, slot))
    }
}

/// The file of a LoRA that may be named by its Hugging Face id.
pub fn locate(name: &Path, report: &dyn Fn(Event)) -> Result<PathBuf> {
    match hub::lora_id(name) {
        _ if name.exists() => Ok(name.into()),
        Some((id, file)) => Hub::from_environment().fetch_lora(id, file, report),
        None => Err(Error::file(
            name,
            "does not exist",
            "give a LoRA as a file, or from Hugging Face as OWNER/NAME/FILE.safetensors",
        )),
    }
}
