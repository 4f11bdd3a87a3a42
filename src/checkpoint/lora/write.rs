//! Writes an adapter in kohya's naming, in ai-toolkit's or in diffusers'.

use std::collections::BTreeMap;

use lorakiln_shaders::DType;

use super::hashes::with_hashes;
use super::names::{self, Style};
use crate::adapters::{AdapterSpec, Adapters, LORA, Module, Parameter, Trainable, keys};
use crate::autograd::Weight;
use crate::config::{Naming, word};
use crate::containers::{LazyTensor, Safetensors, View};
use crate::families::Architecture;

/// The bytes of an adapter's file, with its hashes added to `metadata`, and the hash of its tensors.
pub fn write(
    lora: Trainable,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
    metadata: BTreeMap<String, String>,
) -> (Vec<u8>, String) {
    let file = sorted(tensors(lora, architecture, naming, dtype));
    let (file, hash) = with_hashes(file, metadata).expect("the tensors are in memory");
    (file.to_bytes(), hash)
}

/// The hashes are of the file as the safetensors library would write it, which sorts the keys.
pub(super) fn sorted(mut tensors: Vec<LazyTensor>) -> Safetensors {
    tensors.sort_by(|a, b| a.key.cmp(&b.key));
    Safetensors::new(tensors, &BTreeMap::new())
}

/// The length of that file without its metadata.
pub fn file_len(
    adapters: &Adapters,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
) -> usize {
    let tensors = tensors(Trainable { adapters, values: &[] }, architecture, naming, dtype);
    Safetensors::new(tensors, &BTreeMap::new()).len()
}

/// Whether this naming gives the file that the model's LoRAs have by default.
pub fn is_usual(naming: Naming, architecture: &Architecture) -> bool {
    Style::of(naming, architecture) == Style::of(Naming::Auto, architecture)
}

/// A warning, if a tool would skip some of the file's modules. ComfyUI knows a UNet's attention
/// layers only by the names that diffusers' attention processors once had.
pub fn naming_doubt(
    adapters: &Adapters,
    architecture: &Architecture,
    naming: Naming,
) -> Option<String> {
    if is_usual(naming, architecture) || adapters.modules.is_empty() {
        return None;
    }
    if architecture.family().has_peft_loras {
        return Some(format!(
            "under --naming {}, ComfyUI or diffusers may skip layers of a LoRA for {}; --naming auto gives a file that both load",
            word(naming),
            architecture.preset.name
        ));
    }
    let is_unet = architecture.family().denoiser.subfolder == "unet";
    let is_skipped = |module: &&Module| module.layers[0].name.contains(".to_");
    let skipped = adapters.modules.iter().filter(is_skipped).count();
    (is_unet && skipped > 0).then(|| {
        format!(
            "ComfyUI skips this LoRA's {skipped} attention layers under --naming diffusers; leave --naming out for a file that it and diffusers both load"
        )
    })
}

/// Gives modules their keys in one naming.
pub struct Namer<'a> {
    architecture: &'a Architecture,
    style: Style,
    /// Whether the layers have their original paths.
    are_original: bool,
}

impl<'a> Namer<'a> {
    /// For a file whose modules each have one of these lists of layers.
    pub fn new<'b>(
        architecture: &'a Architecture,
        naming: Naming,
        mut modules: impl Iterator<Item = &'b [Weight]>,
    ) -> Self {
        let style = Style::of(naming, architecture);
        let mut namer = Self { architecture, style, are_original: false };
        // Splitting a fused module is exact, and fusing separate ones would multiply the rank.
        let can_be_original = |layers: &[Weight]| {
            layers.len() > 1 || !matches!(namer.view(layers), View::Rows { .. })
        };
        namer.are_original = style != Style::Diffusers
            && architecture.preset.kohya_has_original_keys
            && modules.all(can_be_original);
        namer
    }

    pub fn has_original_paths(&self) -> bool {
        self.are_original
    }

    /// The tensors of a module, whose numbers lie in `values`.
    pub fn tensors<'b>(
        &self,
        module: &Module,
        values: &'b [f32],
        dtype: DType,
    ) -> Vec<LazyTensor<'b>> {
        // A module with PEFT's endings has no alpha.
        let is_peft = self.style != Style::Kohya && module.spec.kind.name() == LORA.name();
        let of_part = |(module, original): (Module, bool)| {
            let (name, view) = self.style.name(self.architecture, &module.layers[0], original);
            let key = |parameter: &Parameter| {
                let ending = parameter.endings[usize::from(is_peft && !parameter.is_magnitudes())];
                format!("{name}{ending}")
            };
            let alpha = (!is_peft).then(|| format!("{name}{}", keys::ALPHA));
            under_keys(&module, values, &key, alpha.as_deref(), view, dtype)
        };
        self.in_file(module).into_iter().flat_map(of_part).collect()
    }

    /// The modules that a file has for one, and for each whether it has its layer's original path.
    fn in_file(&self, module: &Module) -> Vec<(Module, bool)> {
        // A kind whose rows cannot be cut cannot be reordered either.
        let keeps_rows = !module.spec.kind.splits();
        let is_swapped = self.view(&module.layers) == View::Swapped;
        match self.are_original || module.layers.len() > 1 && keeps_rows {
            true => vec![(module.clone(), !(keeps_rows && is_swapped))],
            false => module.split().map(|share| (share, false)).collect(),
        }
    }

    fn view(&self, layers: &[Weight]) -> View {
        names::paths(self.architecture, &layers[0])[1].1
    }
}

fn tensors<'a>(
    Trainable { adapters, values }: Trainable<'a>,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
) -> Vec<LazyTensor<'a>> {
    let modules = adapters.modules.iter();
    let namer = Namer::new(architecture, naming, modules.clone().map(|module| &module.layers[..]));
    modules.flat_map(|module| namer.tensors(module, values, dtype)).collect()
}

/// A module's tensors in a file that has this `view` of its layer. With no key for its alpha, the
/// scale goes into the values.
pub(super) fn under_keys<'a>(
    module: &Module,
    values: &'a [f32],
    key: &dyn Fn(&Parameter) -> String,
    alpha_key: Option<&str>,
    view: View,
    dtype: DType,
) -> Vec<LazyTensor<'a>> {
    let form = module.form();
    let AdapterSpec { kind, rank, alpha, .. } = module.spec;
    let alpha = if module.has_rank() { alpha } else { rank as f32 };
    let mut tensors = Vec::new();
    for (parameter, range) in module.parameters() {
        let is_scaled = alpha_key.is_none() && parameter.is_up();
        let in_file = move || {
            let mut values = parameter.to_file_order(form, &values[range.clone()]);
            names::reorder(&mut values, parameter, view);
            if is_scaled {
                values.iter_mut().for_each(|value| *value *= alpha / rank as f32);
            }
            values
        };
        let dtype = if parameter.is_magnitudes() { DType::F32 } else { dtype };
        tensors.push(LazyTensor::floats(&key(parameter), dtype, &module.shape(parameter), in_file));
    }
    let alpha_key = alpha_key.filter(|_| kind.update().is_some());
    tensors
        .extend(alpha_key.map(|key| LazyTensor::floats(key, DType::F32, &[], move || vec![alpha])));
    tensors
}
