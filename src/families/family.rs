//! What a family says of itself, before any checkpoint of it is opened.

use crate::error::Result;
use std::fmt;
use std::path::Path;

use super::architecture::Architecture;
use crate::adapters::Index;
use crate::autograd::Part;
use crate::config::{CaptionLines, Sampler};
use crate::containers::{Component, NetworkFiles, TensorFile};
use crate::diffusion::Objective;

type ReadFolder = fn(&Path) -> Result<(Architecture, Option<usize>)>;

/// Models that share their code: one kind of denoiser, and one way of reading its files.
pub struct Family {
    pub name: &'static str,
    /// Its published models. The last is the one whose step exercises the most kernels.
    pub presets: &'static [&'static Preset],

    /// How files keep its denoiser.
    pub denoiser: &'static Component,
    /// The denoiser's `_class_name` in a diffusers folder.
    pub denoiser_class: &'static str,
    /// Reads the denoiser's sizes and the schedule from a single file, which holds this denoiser.
    /// The other networks are left as in the preset.
    pub read_file: fn(&NetworkFiles) -> Result<Architecture>,
    /// The same from the configs in a diffusers folder, with the side of the latents that it was
    /// trained on, if they tell. The weights need not be there yet.
    pub read_folder: ReadFolder,
    /// The preset that an adapter's file is for, if its modules tell.
    pub adapted_preset: fn(&TensorFile, &Index) -> Option<&'static Preset>,

    /// The small files of its diffusers folders that not every family's have.
    pub other_files: &'static [&'static str],

    /// Those that it takes of [`ModelOptions::family_specific_flags`].
    pub flags: &'static [&'static str],
    /// What its models that edit pictures are called, if it has any.
    pub editor: Option<&'static str>,
    /// Whether its objective is flow matching.
    pub is_flow: bool,
    /// The side of the square of latent cells that the denoiser takes as one token, or else 1.
    pub patch: usize,
    /// Whether it was made in bf16, so that f16's range is tight for it.
    pub prefers_bf16: bool,
    /// Which lines of a caption count, unless the user says. A new family takes them all, as
    /// captioners write paragraphs.
    pub caption_lines: CaptionLines,
    /// The first is the default.
    pub samplers: &'static [Sampler],
    /// What the names of the denoiser's transformer weights contain.
    pub block_mark: &'static str,
    /// The same for the layers that `--conv-rank` adds.
    pub convolution_marks: &'static [&'static str],
    /// Whether LoRAs adapt the weight of this name by default. Without it, they adapt those that
    /// have the block mark.
    pub default_layers: Option<fn(&str) -> bool>,
    /// Whether its LoRAs are written with PEFT's endings under `diffusion_model.`, and not as kohya's.
    pub has_peft_loras: bool,
    /// What the keys start with that its denoiser's files may have, and that nothing uses.
    pub unused_keys: &'static [&'static str],
}

/// One of a family's published models, and every fine-tune of it.
pub struct Preset {
    pub family: &'static Family,
    pub name: &'static str,
    /// Its name for `lorakiln bench`, and any others that are accepted.
    pub ids: &'static [&'static str],
    /// What kohya's `ss_base_model_version` starts with.
    pub kohya_version: &'static str,
    /// Whether kohya's LoRAs name the denoiser's layers as the original files do, and not as
    /// diffusers does.
    pub kohya_has_original_keys: bool,
    pub vae: &'static Component,
    pub text_encoders: &'static [&'static Component],
    /// The side of the pictures that a model with this objective was trained on.
    pub resolution: fn(Objective) -> usize,
    /// The guidance to draw with, unless the user sets one.
    pub guidance: f32,
    /// Whether it learned to draw without a prompt from zeros, and not from an empty text.
    pub has_zero_negative: bool,
    /// Whether `--clip-skip` chooses the layer that it reads.
    pub has_clip_skip: bool,
    /// Whether `doctor` checks the kernels of a full-size run. Another preset's may be the same.
    pub is_examined: bool,
    /// Makes it without any file.
    pub build: fn(&'static Preset, Scale) -> Architecture,
}

/// How large a model to make.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    Published,
    /// About the least that a single file can describe. Shapes do not tell groups or heads, so
    /// those are as many as in the published model.
    Tiny,
    /// Small enough for a step to fit the self-check's memory.
    SelfCheck,
}

impl Preset {
    pub fn architecture(&'static self, scale: Scale) -> Architecture {
        (self.build)(self, scale)
    }

    /// The networks that it has beside its denoiser.
    pub fn other_components(&self) -> impl Iterator<Item = &'static Component> + use<> {
        [self.vae].into_iter().chain(self.text_encoders.iter().copied())
    }

    pub fn components(&self) -> impl Iterator<Item = &'static Component> + use<> {
        self.other_components().chain([self.family.denoiser])
    }

    pub fn component(&self, part: Part) -> &'static Component {
        self.components()
            .find(|component| component.part == part)
            .expect("a weight is of one of its networks")
    }
}

impl fmt::Debug for Preset {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}
