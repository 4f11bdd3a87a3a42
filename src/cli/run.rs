//! The flags of a run. Each overrides what its config says.

use std::path::PathBuf;

use clap::Args;

use super::args::{base_lora, word};
use super::flags::{Model, over};
use super::folder::{Folder, is_dataset};
use super::kind::Kind;
use super::presets::{self, Chosen};
use crate::config::Start;
use crate::config::foreign::{Flags, Resume};
use crate::config::{
    AdapterKind, BaseLora, DoraAxis, Fallback, LayerPreset, LokrOptions, LrSchedule, Naming,
    OptimizerKind, SamplePrompt, ScheduleOptions, Sources, Timesteps, TrainConfig, check_range,
    foreign,
};
use crate::error::{Error, Result};
use crate::event::Event;

#[derive(Args, Clone)]
pub struct Run {
    /// A config of lorakiln's, of kohya's trainer or its GUI, of ai-toolkit or of OneTrainer; kohya's flags may follow
    config: Option<PathBuf>,
    #[command(flatten)]
    model: Model,
    /// The folder or zip file of pictures, each with its caption in a .txt file of the same name; or kohya's dataset TOML, or a JSONL list; may be repeated
    #[arg(long, value_name = "DIR")]
    data: Vec<PathBuf>,
    /// The LoRA to write; with --full a checkpoint, which is a folder if the model is one
    #[arg(long, value_name = "FILE.safetensors")]
    out: Option<PathBuf>,
    /// Start from the recipe for a person, a style or an object, or adapt the layers of a preset of LyCORIS's; one of each may be given
    #[arg(long, value_parser = presets::parser())]
    preset: Vec<Chosen>,
    /// Optimizer steps [default: enough to see each picture 100 times, and 1000 to 3000 in all]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the pictures, in place of --steps
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Pictures in each optimizer step; memory never limits it [default: 1]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The LoRA's rank [default: 16]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// Scales the LoRA by alpha / rank [default: the rank]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    alpha: Option<f32>,
    /// The peak learning rate [default: 0.0002; with --full 0.00001; for Prodigy and D-Adaptation 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    lr: Option<f32>,
    /// Decides the order of the pictures and all noise [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// What to do while no plan fits the GPU [default: cpu]
    #[arg(long, value_parser = word::<Fallback>(&["cpu", "wait", "stop"]))]
    fallback: Option<Fallback>,
    /// Go on with the stored run although its pictures, captions or settings have changed
    #[arg(long = "continue", conflicts_with = "restart")]
    continues: bool,
    /// Start afresh, and set the stored run aside with all its files
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    reports: Reports,
    #[command(flatten)]
    recipe: Recipe,
    #[command(flatten)]
    kind: Kind,
    #[command(flatten)]
    adapter: Adapter,
    #[command(flatten)]
    flow: Flow,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Saves and samples")]
struct Reports {
    /// Also save the LoRA after every N steps
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// Also save it after every N epochs
    #[arg(long, value_name = "N")]
    save_every_epochs: Option<usize>,
    /// Keep only the last N saves by steps, and the last N by epochs
    #[arg(long, value_name = "N")]
    keep_saves: Option<usize>,
    /// Draw this before the first step and after the last; may be repeated
    #[arg(long, value_name = "TEXT")]
    sample_prompt: Vec<String>,
    /// A file of prompts in kohya's format, with options such as --w 640
    #[arg(long, value_name = "FILE")]
    sample_prompts: Option<PathBuf>,
    /// A picture to edit, for each sample prompt that names none of its own; may be repeated
    #[arg(long, value_name = "FILE")]
    sample_reference: Vec<PathBuf>,
    /// Also draw the prompts after every N steps
    #[arg(long, value_name = "N")]
    sample_every: Option<usize>,
    /// Also draw them after every N epochs
    #[arg(long, value_name = "N")]
    sample_every_epochs: Option<usize>,
    /// Score the samples' likeness to the pictures, and recommend a save; downloads DINOv2 once
    #[arg(long)]
    score: bool,
    /// Another DINOv2, as a folder or a Hugging Face id; implies --score [default: facebook/dinov2-small]
    #[arg(long, value_name = "M")]
    score_model: Option<PathBuf>,
    /// Write logs for TensorBoard in this folder
    #[arg(long, value_name = "DIR")]
    log: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Recipe")]
struct Recipe {
    /// [default: adamw]
    #[arg(long, value_parser = word::<OptimizerKind>(&["adamw", "adamw8bit", "adafactor", "lion", "prodigy", "adamw-schedule-free", "prodigy-schedule-free", "came", "dadapt-adam"]))]
    optimizer: Option<OptimizerKind>,
    /// How the rate falls [default: a cosine]
    #[arg(long, value_parser = word::<LrSchedule>(&["constant", "linear", "cosine", "restarts", "polynomial", "exponential", "annealing", "warm-restarts", "cosine-floor", "inverse-sqrt", "stable-decay", "ramp"]))]
    schedule: Option<LrSchedule>,
    /// The steps over which it rises first, or below 1 their share
    #[arg(long, value_name = "N")]
    warm_up: Option<f32>,
    /// Weight timesteps by min-SNR, usually with 5
    #[arg(long, value_name = "X")]
    min_snr: Option<f32>,
    /// Add this much noise to each channel as a whole
    #[arg(long, value_name = "X")]
    noise_offset: Option<f32>,
    /// Save a moving average of the weights, with a decay such as 0.99
    #[arg(long, value_name = "X")]
    ema: Option<f32>,
    /// After each step, scale each layer's change down to this norm, as kohya's scale_weight_norms
    #[arg(long, value_name = "X")]
    max_weight_norm: Option<f32>,
    /// Multiply the rate of the denoiser's up matrices by this (LoRA+), usually 16
    #[arg(long, value_name = "X")]
    lora_plus: Option<f32>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "LoRA")]
struct Adapter {
    /// What each layer's change is made of [default: lora]
    #[arg(long = "adapter", value_name = "KIND", value_parser = word::<AdapterKind>(&["lora", "lokr", "loha"]))]
    adapter_kind: Option<AdapterKind>,
    /// The most that a side of a LoKr's first matrix may be; less learns more [default: a square root]
    #[arg(long, value_name = "N")]
    lokr_factor: Option<usize>,
    /// Adapt the CLIP text encoders too, or with --full train them
    #[arg(long, visible_alias = "train-text")]
    text_lora: bool,
    /// Their peak learning rate; implies --text-lora [default: half of --lr]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    text_lr: Option<f32>,
    /// Adapt the UNet's resnets too (LoCon), their 3x3 kernels at this rank
    #[arg(long, value_name = "N")]
    conv_rank: Option<usize>,
    /// Those kernels' alpha [default: their rank]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    conv_alpha: Option<f32>,
    /// Give those kernels the Tucker form
    #[arg(long)]
    tucker: bool,
    /// Learn magnitudes too (DoRA)
    #[arg(long)]
    dora: bool,
    /// Give each input or each output a magnitude; implies --dora [default: input]
    #[arg(long, value_name = "AXIS", value_parser = word::<DoraAxis>(&["input", "output"]))]
    dora_axis: Option<DoraAxis>,
    /// Train the norms in the adapted blocks too
    #[arg(long)]
    train_norms: bool,
    /// Adapt only the denoiser's layers whose names contain one of these
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    layers: Option<Vec<String>>,
    /// Leave out those whose names contain one of these
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    skip_layers: Option<Vec<String>>,
    /// Go on from this LoRA or a run's state, with its layers, ranks and alphas
    #[arg(long, value_name = "FILE", conflicts_with_all = ["rank", "alpha"])]
    from_lora: Option<PathBuf>,
    /// Add this LoRA, such as a Turbo model's training adapter, to the frozen model while training; may be on Hugging Face, and repeated
    #[arg(long, value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
    base_lora: Vec<BaseLora>,
    /// How the file names its tensors [default: auto, which both ComfyUI and diffusers load]
    #[arg(long, value_parser = word::<Naming>(&["auto", "kohya", "diffusers"]))]
    naming: Option<Naming>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Timesteps of flow matching")]
struct Flow {
    /// How the share of noise is drawn [default: sigmoid]
    #[arg(long, value_parser = word::<Timesteps>(&["sigmoid", "uniform", "discrete", "logit-normal", "mode", "lognormal-blend", "inverted-parabola"]))]
    timesteps: Option<Timesteps>,
    /// Shift it towards pure noise; 1 leaves it [default: the model's; FLUX's goes by size, 3.16 at 1024 px]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    flow_shift: Option<f32>,
    /// The deviation of the normal draw [default: 1; the scale of mode, 1.29]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    timestep_scale: Option<f32>,
    /// The mean of the normal draw [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    timestep_mean: Option<f32>,
}

impl Run {
    pub fn config(self, mut flags: Flags, report: &dyn Fn(Event)) -> Result<TrainConfig> {
        let resume = Resume::take(&mut flags, &self.folder.ignore);
        // `--ignore` is for the config if there is one, and otherwise for a dataset TOML.
        let has_config = self.config.is_some() || !flags.is_empty();
        let ignored = self.folder.ignore.clone();
        let (ignore, ignore_in_dataset) =
            match has_config || !self.data.iter().any(|path| is_dataset(path)) {
                true => (&ignored[..], &[][..]),
                false => (&[][..], &ignored[..]),
            };
        let sources = Sources { file: self.config.as_deref(), flags, ignore };
        let (mut config, swap) = sources.read_with_swap(report)?;
        let parts = std::mem::take(&mut config.parts);

        let mut again = self.clone();
        // It may be a pipe, which can be read only once.
        again.reports.sample_prompts = None;
        again.reports.sample_reference.clear();
        let released = config.as_released();
        let mut config = self.apply(config, ignore_in_dataset, report)?;
        parts.complete(&mut config, report);
        let released = released.map(|read| again.clone().apply(read, ignore_in_dataset, &|_| ()));
        released.and_then(Result::ok).into_iter().for_each(|read| config.set_released(read));
        resume.explain(&config, report)?;
        if let Some(swap) = swap {
            swap.warn(&config, |ours| again.apply(ours, ignore_in_dataset, &|_| ()), report);
        }
        Ok(config)
    }

    fn apply(
        self,
        mut config: TrainConfig,
        ignore_in_dataset: &[String],
        report: &dyn Fn(Event),
    ) -> Result<TrainConfig> {
        let (preset, layers) = presets::sort(&self.preset)?;
        if layers.is_some() && self.adapter.from_lora.is_some() {
            return Err(Error::input(
                "--from-lora decides the layers, so --preset cannot",
                "leave one of them out",
            ));
        }
        self.folder.name_data(&mut config, &self.data, ignore_in_dataset, report)?;
        self.model.apply(&mut config.model, &mut config.model_options, report);
        over(&mut config.out, self.out);
        if self.steps.or(self.epochs).is_some() {
            config.steps = self.steps;
            config.epochs = self.epochs;
        }
        let outlasts_run =
            |warmup: &mut f32| self.steps.is_some_and(|steps| *warmup >= steps as f32);
        if config.schedule.warmup.take_if(outlasts_run).is_some() {
            report(Event::notice("the config's warm-up is left out, as it would outlast --steps"));
        }
        if let Some(batch) = self.batch {
            config.set_batch(batch, 1);
        }
        over(&mut config.alpha, self.alpha);
        over(&mut config.seed, self.seed);
        over(&mut config.fallback, self.fallback);
        over(&mut config.start, self.continues.then_some(Start::Continue));
        over(&mut config.start, self.restart.then_some(Start::Restart));

        self.kind.apply(&mut config, report);
        self.recipe.apply(&mut config);
        if let Some(preset) = preset {
            preset.apply_numbers(&mut config, self.adapter.from_lora.is_some());
        }
        over(&mut config.rank, self.rank);
        over(&mut config.learning_rate, self.lr);
        self.reports.apply(&mut config, report)?;
        self.adapter.apply(&mut config, layers, report);
        self.flow.apply(&mut config);
        let mut config = self.folder.apply(config, report)?;
        preset.into_iter().for_each(|preset| preset.apply_texts(&mut config));
        Ok(config)
    }
}

impl Reports {
    fn apply(self, config: &mut TrainConfig, report: &dyn Fn(Event)) -> Result {
        for (flag, epochs) in [
            ("--save-every-epochs", self.save_every_epochs),
            ("--sample-every-epochs", self.sample_every_epochs),
        ] {
            check_range(flag, epochs.unwrap_or(1), 1..=1_000_000_000)?;
        }
        over(&mut config.save_every, self.save_every);
        over(&mut config.saving.every_epochs, self.save_every_epochs);
        over(&mut config.samples.every_epochs, self.sample_every_epochs);
        over(&mut config.saving.keep, self.keep_saves);
        over(&mut config.saving.keep_epochs, self.keep_saves);
        over(&mut config.saving.log, self.log);
        over(&mut config.sample_every, self.sample_every);
        config.samples.score |= self.score || self.score_model.is_some();
        over(&mut config.samples.score_model, self.score_model);
        if !self.sample_prompt.is_empty() || self.sample_prompts.is_some() {
            let listed =
                self.sample_prompts.map(|file| foreign::prompt_file(&file, report)).transpose()?;
            config.sample_prompts = self.sample_prompt;
            config.samples.prompts = listed.unwrap_or_default();
        }
        give_references(config, &self.sample_reference)
    }
}

/// Gives `references` to each sample prompt that has none.
fn give_references(config: &mut TrainConfig, references: &[PathBuf]) -> Result {
    if references.is_empty() {
        return Ok(());
    }
    let plain = config.sample_prompts.drain(..);
    let prompts = &mut config.samples.prompts;
    prompts.splice(..0, plain.map(|prompt| SamplePrompt { prompt, ..SamplePrompt::default() }));
    if prompts.iter().all(|prompt| !prompt.references.is_empty()) {
        return Err(Error::input(
            "--sample-reference has no prompt that lacks references",
            "add --sample-prompt",
        ));
    }
    for prompt in prompts.iter_mut().filter(|prompt| prompt.references.is_empty()) {
        prompt.references = references.into();
    }
    Ok(())
}

impl Recipe {
    fn apply(self, config: &mut TrainConfig) {
        if let Some(kind) = self.optimizer.filter(|kind| *kind != config.optimizer.kind) {
            let previous_default = config.default_learning_rate();
            config.optimizer = config.optimizer.changed_to(kind);
            if config.default_learning_rate() != previous_default {
                config.learning_rate = config.default_learning_rate();
                config.adapter.text |= config.adapter.text_learning_rate.take().is_some();
                config.adapter.second_text_learning_rate = None;
            }
        }
        if let Some(shape) = self.schedule.filter(|shape| Some(*shape) != config.schedule.shape) {
            // What only the config's own shape takes goes with it.
            let ScheduleOptions { warmup, cycles, power, stop_text, .. } = config.schedule;
            let (shape, rest) = (Some(shape), ScheduleOptions::default());
            config.schedule = ScheduleOptions { shape, warmup, cycles, power, stop_text, ..rest };
        }
        over(&mut config.optimizer.max_weight_norm, self.max_weight_norm);
        over(&mut config.optimizer.lora_plus, self.lora_plus);
        over(&mut config.schedule.warmup, self.warm_up);
        over(&mut config.loss.min_snr, self.min_snr);
        over(&mut config.loss.noise_offset, self.noise_offset);
        over(&mut config.optimizer.ema_decay, self.ema);
    }
}

impl Adapter {
    fn apply(self, config: &mut TrainConfig, preset: Option<LayerPreset>, report: &dyn Fn(Event)) {
        if !self.base_lora.is_empty() {
            config.base_loras = self.base_lora;
        }
        let adapter = &mut config.adapter;
        if self.from_lora.is_some() && adapter.forget_shape() {
            report(Event::notice(
                "--from-lora decides the kind and the layers, and not the config",
            ));
        }
        preset.into_iter().for_each(|preset| adapter.take_preset(preset));
        if self.conv_rank.is_some() {
            adapter.admit_kernels(preset.is_some());
        }
        adapter.text |= self.text_lora;
        adapter.dora |= self.dora || self.dora_axis.is_some();
        adapter.tucker |= self.tucker;
        adapter.norms |= self.train_norms;
        if let Some(kind) = self.adapter_kind.filter(|kind| *kind != adapter.kind) {
            adapter.kind = kind;
            adapter.lokr = LokrOptions::default();
        }
        over(&mut adapter.lokr.factor, self.lokr_factor);
        over(&mut adapter.dora_axis, self.dora_axis);
        over(&mut adapter.text_learning_rate, self.text_lr);
        over(&mut adapter.conv_rank, self.conv_rank);
        over(&mut adapter.conv_alpha, self.conv_alpha);
        over(&mut adapter.layers, self.layers);
        over(&mut adapter.skip_layers, self.skip_layers);
        over(&mut adapter.from, self.from_lora);
        over(&mut adapter.naming, self.naming);
    }
}

impl Flow {
    fn apply(self, config: &mut TrainConfig) {
        if self.timesteps.is_some() {
            config.flow.mixture.clear();
        }
        over(&mut config.flow.timesteps, self.timesteps);
        over(&mut config.flow.shift, self.flow_shift);
        over(&mut config.flow.scale, self.timestep_scale);
        over(&mut config.flow.mean, self.timestep_mean);
    }
}
