//! The settings that shape a LoRA, beyond its rank and alpha.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, first_that_holds, marks};
use crate::error::{Error, Result};

/// The default is a plain LoRA of the denoiser's transformers, in the model's usual naming.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct AdapterOptions {
    /// Whether CLIP is adapted too.
    pub text: bool,
    /// CLIP's peak learning rate, which implies `text`. `None` is half the denoiser's.
    pub text_learning_rate: Option<f32>,
    /// Adapts the UNet's resnets and samplers too (LoCon), their 3 × 3 kernels at this rank.
    pub conv_rank: Option<usize>,
    /// Those kernels' alpha. `None` is their rank.
    pub conv_alpha: Option<f32>,
    /// Whether each layer also learns magnitudes (DoRA), along `dora_axis`.
    pub dora: bool,
    /// If there are any, only the denoiser's layers whose names contain one of these are adapted.
    /// One that begins with `^` must begin the name.
    pub layers: Vec<String>,
    /// The denoiser's layers whose names contain one of these are not.
    pub skip_layers: Vec<String>,
    /// A LoRA to continue training. It decides the layers, their ranks and their alphas.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub from: Option<PathBuf>,
    /// How the file names its tensors.
    #[serde(serialize_with = "marks::not_learned")]
    pub naming: Naming,
    /// Whether only the text encoders are adapted, and not the denoiser.
    pub text_only: bool,
    /// The peak rate of a second text encoder. `None` is the first one's.
    pub second_text_learning_rate: Option<f32>,
    /// The chance that one of a module's hidden values is dropped.
    pub dropout: f32,
    /// The chance that one of a module's ranks is dropped for a picture.
    pub rank_dropout: f32,
    /// The chance that a whole module is dropped for a picture.
    pub module_dropout: f32,
    /// What each layer's change is made of.
    pub kind: AdapterKind,
    /// What `dora`'s magnitudes belong to.
    pub dora_axis: DoraAxis,
    /// What only a LoKr takes.
    pub lokr: LokrOptions,
    /// Whether 3 × 3 kernels are adapted in the Tucker form.
    pub tucker: bool,
    /// Whether the norms among the adapted blocks are trained too.
    pub norms: bool,
    /// The layers that LyCORIS's preset of this name adapts. `None` is the transformers, and with
    /// `conv_rank` the resnets and samplers.
    pub preset: Option<LayerPreset>,
    /// Whether layers that the original files fuse, such as queries, keys and values, each
    /// have a module of their own.
    pub separate_qkv: bool,
    /// Ranks and rates for some of the denoiser's layers. Of the groups that hold a layer, the last
    /// that gives a value decides it.
    pub groups: Vec<LayerGroup>,
}

/// What a layer's change is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AdapterKind {
    /// The product of two narrow matrices.
    #[default]
    Lora,
    /// A Kronecker product.
    Lokr,
    /// The element-wise product of two LoRAs.
    Loha,
}

/// What a DoRA has a magnitude for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DoraAxis {
    /// Each of a layer's inputs.
    #[default]
    Input,
    /// Each of its outputs, as in LyCORIS by default and in PEFT.
    Output,
}

/// A LoKr's settings, under LyCORIS's names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct LokrOptions {
    /// The most that a side of the first matrix may be. `None` splits each size evenly.
    pub factor: Option<usize>,
    /// Whether both matrices are whole, whatever the rank.
    pub full_matrix: bool,
    /// Whether the first matrix is a low-rank product too, where the rank is small enough.
    pub decompose_both: bool,
    /// Whether the first matrix has the larger part of the outputs.
    pub unbalanced_factorization: bool,
}

/// LyCORIS's sets of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LayerPreset {
    /// Transformers, resnets and samplers, and the layers at the UNet's ends.
    Full,
    /// The same without the 3 × 3 kernels.
    FullLin,
    /// The transformers.
    AttnMlp,
    /// Only the attention layers, in the text encoders too.
    AttnOnly,
    /// As `Full`, without the text encoders.
    UnetOnly,
    /// As `AttnMlp`, without the text encoders.
    UnetTransformerOnly,
    /// Resnets and samplers, and the convolutions at the UNet's ends.
    UnetConvblockOnly,
}

impl LayerPreset {
    /// Whether it adapts 3 × 3 kernels, at `conv_rank` or else at the rank.
    pub(crate) fn has_kernels(self) -> bool {
        matches!(self, Self::Full | Self::UnetOnly | Self::UnetConvblockOnly)
    }

    /// Whether it lets the text encoders be adapted.
    pub(crate) fn has_text(self) -> bool {
        matches!(self, Self::Full | Self::FullLin | Self::AttnMlp | Self::AttnOnly)
    }
}

/// Some of the denoiser's layers, such as a block's, and what they have otherwise than the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LayerGroup {
    /// Parts of the layers' names, as in [`AdapterOptions::layers`].
    pub layers: Vec<String>,
    /// Their rank, but for 3 × 3 kernels. 0 leaves them out.
    pub rank: Option<usize>,
    /// Their alpha. `None` is the run's, or else their rank.
    pub alpha: Option<f32>,
    /// The rank of their 3 × 3 kernels, if the run adapts such. 0 leaves them out.
    pub conv_rank: Option<usize>,
    /// Those kernels' alpha.
    pub conv_alpha: Option<f32>,
    /// What their learning rate is multiplied by. 0 leaves them out of a new LoRA.
    pub rate: Option<f32>,
    /// Whether the model may have none of these layers, which is otherwise an error.
    pub optional: bool,
    /// Whether its layers are adapted even where the run's preset has none of them.
    pub adds: bool,
    /// If there are any, it holds only for these models, by their names in `lorakiln bench`.
    pub models: Vec<String>,
}

/// How a LoRA file names its tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Naming {
    /// As kohya's trainer and musubi-tuner do.
    Kohya,
    /// As diffusers and PEFT do.
    Diffusers,
    /// In the form that both ComfyUI and diffusers load for the model. That is kohya's, or for the
    /// newer families ai-toolkit's.
    #[default]
    Auto,
}

impl AdapterOptions {
    pub(crate) fn dropouts(&self) -> [f32; 3] {
        [self.dropout, self.rank_dropout, self.module_dropout]
    }

    pub(crate) fn trains_text(&self) -> bool {
        self.text || self.text_only || self.text_learning_rate.is_some()
    }

    pub(super) fn check(&self) -> Result {
        for rate in self.dropouts() {
            check_range("the LoRA's dropout", rate, 0.0..=0.99)?;
        }
        check_range(
            "the second text encoder's rate",
            self.second_text_learning_rate.unwrap_or(0.0),
            0.0..=1e30,
        )?;
        check_range("--conv-rank", self.conv_rank.unwrap_or(1), 1..=1024)?;
        check_positive("--conv-alpha", self.conv_alpha.unwrap_or(1.0))?;
        check_positive("--text-lr", self.text_learning_rate.unwrap_or(1.0))?;
        if self.conv_alpha.is_some() && !self.has_kernels() {
            return Err(Error::input(
                "--conv-alpha has no convolutions to scale",
                "add --conv-rank",
            ));
        }

        self.groups.iter().try_for_each(LayerGroup::check)?;
        check_range("the number of groups of layers", self.groups.len(), 0..=1000)?;
        check_range("--lokr-factor", self.lokr.factor.unwrap_or(1), 1..=1 << 20)?;
        self.check_effects()?;

        let shape_flags = self.shape_flags();
        match first_that_holds(&shape_flags) {
            Some(flag) if self.from.is_some() => Err(Error::input(
                format!("{flag} cannot change the LoRA of --from-lora"),
                format!("leave {flag} out"),
            )),
            _ => Ok(()),
        }
    }

    /// Drops what shapes a new LoRA's modules, but for the groups' rates. Returns whether any of it
    /// was set.
    pub(crate) fn forget_shape(&mut self) -> bool {
        let rate_only = |LayerGroup { layers, rate, optional, models, .. }: LayerGroup| {
            rate.map(|_| LayerGroup { layers, rate, optional, models, ..LayerGroup::default() })
        };
        let plain = Self {
            text: self.text,
            text_only: self.text_only,
            text_learning_rate: self.text_learning_rate,
            second_text_learning_rate: self.second_text_learning_rate,
            from: self.from.clone(),
            naming: self.naming,
            dropout: self.dropout,
            rank_dropout: self.rank_dropout,
            module_dropout: self.module_dropout,
            groups: self.groups.iter().cloned().filter_map(rate_only).collect(),
            ..Self::default()
        };
        std::mem::replace(self, plain) != *self
    }

    /// Changes to `preset`, and drops the other settings that would add layers to it.
    pub(crate) fn take_preset(&mut self, preset: LayerPreset) {
        self.preset = Some(preset);
        self.groups.retain(|group| !group.adds);
        if !preset.has_kernels() {
            (self.conv_rank, self.conv_alpha, self.tucker) = (None, None, false);
            self.groups.iter_mut().for_each(|group| group.conv_rank = None);
        }
        if !preset.has_text() {
            (self.text, self.text_only) = (false, false);
            (self.text_learning_rate, self.second_text_learning_rate) = (None, None);
        }
    }

    /// Drops what keeps 3 × 3 kernels out of layers that are adapted, but for a preset that `stays`.
    pub(crate) fn admit_kernels(&mut self, stays: bool) {
        self.groups.iter_mut().for_each(|group| _ = group.conv_rank.take_if(|rank| *rank == 0));
        if self.preset == Some(LayerPreset::FullLin) && !stays {
            self.preset = Some(LayerPreset::Full);
        }
    }

    /// A notice of what `from` overrules. Other trainers' defaults set these, so they are no error.
    pub(crate) fn overruled(&self) -> Option<String> {
        self.from.as_ref()?;
        let setting = first_that_holds(&[
            ("the preset", self.preset.is_some()),
            ("the groups' ranks", self.groups.iter().any(LayerGroup::is_shaping)),
            ("`adapter.separate_qkv`", self.separate_qkv),
        ])?;
        Some(format!("the LoRA of --from-lora decides the modules, and not {setting}"))
    }

    fn has_kernels(&self) -> bool {
        self.preset.map_or(self.conv_rank.is_some(), LayerPreset::has_kernels)
    }

    /// Refuses what would have no effect.
    fn check_effects(&self) -> Result {
        let has_kernels = self.has_kernels();
        let has_kernel_group = self.groups.iter().any(|group| group.conv_rank.unwrap_or(0) > 0);
        let flaws = [
            (
                self.dora_axis != DoraAxis::Input && !self.dora,
                "--dora-axis has no DoRA to shape",
                "add --dora",
            ),
            (
                self.lokr != LokrOptions::default() && self.kind != AdapterKind::Lokr,
                "--lokr-factor and `adapter.lokr` are for a LoKr",
                "add --adapter lokr",
            ),
            (
                self.conv_rank.is_some() && !has_kernels,
                "this --preset has no 3 × 3 kernels for --conv-rank",
                "leave one of them out",
            ),
            (
                (self.tucker || has_kernel_group) && !has_kernels,
                "--tucker and a group's `conv_rank` are for 3 × 3 kernels, and none is adapted",
                "add --conv-rank",
            ),
            (
                self.trains_text() && !self.preset.is_none_or(LayerPreset::has_text),
                "this --preset leaves the text encoders out",
                "take another preset, or leave out --text-lora and --text-lr",
            ),
        ];
        let flaw = flaws.into_iter().find(|(is_flawed, ..)| *is_flawed);
        flaw.map_or(Ok(()), |(_, message, remedy)| Err(Error::input(message, remedy)))
    }

    /// Each setting that shapes a new LoRA's modules, and whether it is set.
    fn shape_flags(&self) -> [(&'static str, bool); 9] {
        [
            ("--text-lora", self.text),
            ("--conv-rank", self.conv_rank.is_some()),
            ("--dora", self.dora),
            ("--adapter", self.kind != AdapterKind::Lora),
            ("--tucker", self.tucker),
            ("--train-norms", self.norms),
            ("training only the text encoder", self.text_only),
            ("--layers", !self.layers.is_empty()),
            ("--skip-layers", !self.skip_layers.is_empty()),
        ]
    }
}

impl LayerGroup {
    pub(crate) fn leaves_out(&self) -> bool {
        [self.rank, self.conv_rank].contains(&Some(0)) || self.rate == Some(0.0)
    }

    fn is_shaping(&self) -> bool {
        self.rank.or(self.conv_rank).is_some() || self.alpha.or(self.conv_alpha).is_some()
    }

    fn check(&self) -> Result {
        if self.layers.is_empty() {
            return Err(Error::input(
                "one of `adapter.groups` names no layers",
                "give it a list such as layers = [\"up_blocks.1.\"]",
            ));
        }
        for rank in [self.rank, self.conv_rank].into_iter().flatten() {
            check_range("a group's rank", rank, 0..=1024)?;
        }
        for alpha in [self.alpha, self.conv_alpha].into_iter().flatten() {
            check_positive("a group's alpha", alpha)?;
        }
        check_range("a group's rate", self.rate.unwrap_or(1.0), 0.0..=1e6)
    }
}
