//! The flags of a run and of a picture, and the configs that they make.

use std::path::PathBuf;

use clap::Args;

use super::args::word;
use crate::config::{
    AdapterOptions, Fallback, FlowOptions, Hardware, ModelOptions, Naming, Prediction, Quantize,
    SampleConfig, Sampler, Timesteps, TrainConfig,
};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: Model,
    /// The folder of pictures, each with its caption in a .txt file of the same name
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Optimizer steps [default: enough to see each picture 100 times, and 1000 to 3000 in all]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the pictures, in place of --steps
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Pictures in each optimizer step; memory never limits it
    #[arg(long, value_name = "N", default_value_t = usual().batch)]
    batch: usize,
    /// The side of a square picture; other shapes get the same area [default: the model's own]
    #[arg(long, value_name = "N")]
    resolution: Option<usize>,
    /// The LoRA's rank
    #[arg(long, value_name = "N", default_value_t = usual().rank)]
    rank: usize,
    /// Scales the LoRA by alpha / rank [default: the rank]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    alpha: Option<f32>,
    /// The peak learning rate
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = usual().learning_rate)]
    lr: f32,
    /// Decides the order of the pictures and all noise
    #[arg(long, value_name = "N", default_value_t = usual().seed)]
    seed: u64,
    /// The caption of pictures that have none
    #[arg(long, value_name = "TEXT")]
    caption: Option<String>,
    /// A word to put at the start of each caption that lacks it
    #[arg(long, value_name = "WORD")]
    trigger: Option<String>,
    /// Also save the LoRA after every N steps
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// Draw this before the first step and after the last; may be repeated
    #[arg(long, value_name = "TEXT")]
    sample_prompt: Vec<String>,
    /// Also draw the prompts after every N steps
    #[arg(long, value_name = "N")]
    sample_every: Option<usize>,
    /// What to do while no plan fits the GPU
    #[arg(long, default_value = "cpu", value_parser = word::<Fallback>(&["cpu", "wait", "stop"]))]
    fallback: Fallback,
    #[command(flatten)]
    adapter: Adapter,
    #[command(flatten)]
    flow: Flow,
}

#[derive(Args)]
pub struct Model {
    /// A checkpoint (.safetensors, .ckpt or GGUF), a diffusers folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    /// A VAE in place of the model's own
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    vae: Option<PathBuf>,
    /// FLUX's CLIP text encoder
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    clip_l: Option<PathBuf>,
    /// FLUX's T5 text encoder
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    t5: Option<PathBuf>,
    /// T5's tokenizer.json [default: the model's own, or else it is fetched once]
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    t5_tokenizer: Option<PathBuf>,
    /// Keep T5 and FLUX from attending to padding
    #[arg(long, help_heading = "Model")]
    t5_mask: bool,
    /// What the model predicts [default: what its files say]
    #[arg(long, help_heading = "Model", value_parser = word::<Prediction>(&["epsilon", "v"]))]
    prediction: Option<Prediction>,
    /// Whether its last timestep is pure noise [default: what its files say]
    #[arg(long, help_heading = "Model", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    zero_snr: Option<bool>,
    /// For SD1 and SD2, take CLIP's Nth layer from the end [default: 1]
    #[arg(long, help_heading = "Model", value_name = "N")]
    clip_skip: Option<usize>,
    /// The tokens of a text that count: 75, 150 or 225, or for FLUX up to 512
    #[arg(long, help_heading = "Model", value_name = "N")]
    max_tokens: Option<usize>,
    /// Pack the frozen transformers while loading; it changes the result a little
    #[arg(long, help_heading = "Model", value_parser = word::<Quantize>(&["int8", "nf4"]))]
    quantize: Option<Quantize>,
}

#[derive(Args)]
struct Adapter {
    /// Adapt the CLIP text encoders too
    #[arg(long, help_heading = "LoRA")]
    text_lora: bool,
    /// Their peak learning rate; implies --text-lora [default: half of --lr]
    #[arg(long, help_heading = "LoRA", value_name = "X", allow_negative_numbers = true)]
    text_lr: Option<f32>,
    /// Adapt the UNet's resnets too (LoCon), their 3x3 kernels at this rank
    #[arg(long, help_heading = "LoRA", value_name = "N")]
    conv_rank: Option<usize>,
    /// Those kernels' alpha [default: their rank]
    #[arg(long, help_heading = "LoRA", value_name = "X", allow_negative_numbers = true)]
    conv_alpha: Option<f32>,
    /// Learn a magnitude for each input too (DoRA)
    #[arg(long, help_heading = "LoRA")]
    dora: bool,
    /// Adapt only the denoiser's layers whose names contain one of these
    #[arg(long, help_heading = "LoRA", value_name = "TEXT,...", value_delimiter = ',')]
    layers: Vec<String>,
    /// Leave out those whose names contain one of these
    #[arg(long, help_heading = "LoRA", value_name = "TEXT,...", value_delimiter = ',')]
    skip_layers: Vec<String>,
    /// Go on from this LoRA, with its layers, ranks and alphas
    #[arg(long, help_heading = "LoRA", value_name = "FILE", conflicts_with_all = ["rank", "alpha"])]
    from_lora: Option<PathBuf>,
    /// How the file names its tensors
    #[arg(long, help_heading = "LoRA", default_value = "kohya", value_parser = word::<Naming>(&["kohya", "diffusers"]))]
    naming: Naming,
}

#[derive(Args)]
struct Flow {
    /// How the share of noise is drawn
    #[arg(long, help_heading = "FLUX's timesteps", default_value = "sigmoid", value_parser = word::<Timesteps>(&["sigmoid", "uniform", "discrete", "logit-normal", "mode"]))]
    timesteps: Timesteps,
    /// Shift it towards pure noise; 1 leaves it [default: by the picture's size, 3.16 at 1024 px]
    #[arg(
        long,
        help_heading = "FLUX's timesteps",
        value_name = "X",
        allow_negative_numbers = true
    )]
    flow_shift: Option<f32>,
    /// The deviation of the normal draw [default: 1; the scale of mode, 1.29]
    #[arg(
        long,
        help_heading = "FLUX's timesteps",
        value_name = "X",
        allow_negative_numbers = true
    )]
    timestep_scale: Option<f32>,
    /// The mean of the normal draw
    #[arg(
        long,
        help_heading = "FLUX's timesteps",
        value_name = "X",
        allow_negative_numbers = true,
        default_value_t = 0.0
    )]
    timestep_mean: f32,
}

#[derive(Args)]
pub struct Picture {
    #[command(flatten)]
    model: Model,
    /// A LoRA, LoCon or DoRA
    #[arg(long, value_name = "FILE")]
    lora: Option<PathBuf>,
    /// What the LoRA's effect is multiplied by
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = 1.0)]
    strength: f32,
    /// What to draw
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// What to steer away from
    #[arg(long, value_name = "TEXT", alias = "negative-prompt")]
    negative: Option<String>,
    /// The picture to write
    #[arg(long, value_name = "FILE.png")]
    out: PathBuf,
    /// Width and height [default: the model's own square]
    #[arg(long, value_name = "WxH", value_parser = sides)]
    size: Option<(usize, usize)>,
    /// [default: ddim; euler for FLUX]
    #[arg(long, value_parser = word::<Sampler>(&["ddim", "euler", "euler-a", "dpmpp-2m"]))]
    sampler: Option<Sampler>,
    /// Denoising steps; FLUX schnell needs only 4
    #[arg(long, value_name = "N", default_value_t = SampleConfig::STEPS)]
    steps: usize,
    /// How hard to push the picture towards the prompt [default: 7.5; SDXL 5; FLUX 3.5; under 256 px 2]
    #[arg(long, value_name = "X")]
    guidance: Option<f32>,
    /// Decides the starting noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Start from the tensor `noise` in this safetensors file, to compare with another tool
    #[arg(long, value_name = "FILE")]
    noise: Option<PathBuf>,
}

impl Model {
    pub fn into_parts(self) -> (PathBuf, ModelOptions) {
        let Self {
            model,
            vae,
            clip_l,
            t5,
            t5_tokenizer,
            t5_mask,
            prediction,
            zero_snr,
            clip_skip,
            max_tokens,
            quantize,
        } = self;
        (
            model,
            ModelOptions {
                vae,
                clip_l,
                t5,
                t5_tokenizer,
                prediction,
                zero_snr,
                clip_skip,
                max_tokens,
                t5_mask,
                quantize,
            },
        )
    }
}

impl Run {
    pub fn config(self, out: PathBuf, hardware: Hardware) -> TrainConfig {
        let ((model, model_options), adapter, flow) =
            (self.model.into_parts(), self.adapter, self.flow);
        TrainConfig {
            model,
            model_options,
            data: self.data,
            out,
            steps: self.steps,
            epochs: self.epochs,
            batch: self.batch,
            resolution: self.resolution,
            rank: self.rank,
            alpha: self.alpha,
            adapter: AdapterOptions {
                text: adapter.text_lora,
                text_learning_rate: adapter.text_lr,
                conv_rank: adapter.conv_rank,
                conv_alpha: adapter.conv_alpha,
                dora: adapter.dora,
                layers: adapter.layers,
                skip_layers: adapter.skip_layers,
                from: adapter.from_lora,
                naming: adapter.naming,
            },
            flow: FlowOptions {
                timesteps: flow.timesteps,
                shift: flow.flow_shift,
                scale: flow.timestep_scale,
                mean: flow.timestep_mean,
            },
            learning_rate: self.lr,
            seed: self.seed,
            caption: self.caption,
            trigger: self.trigger,
            save_every: self.save_every,
            sample_prompts: self.sample_prompt,
            sample_every: self.sample_every,
            fallback: self.fallback,
            hardware,
        }
    }
}

impl Picture {
    pub fn config(self, hardware: Hardware) -> SampleConfig {
        let (model, model_options) = self.model.into_parts();
        SampleConfig {
            model,
            model_options,
            lora: self.lora,
            strength: self.strength,
            prompt: self.prompt,
            negative_prompt: self.negative,
            out: self.out,
            size: self.size,
            steps: self.steps,
            sampler: self.sampler,
            guidance: self.guidance,
            seed: self.seed,
            noise: self.noise,
            hardware,
        }
    }
}

fn usual() -> TrainConfig {
    TrainConfig::new("", "", "")
}

fn sides(text: &str) -> Result<(usize, usize), &'static str> {
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    width
        .parse()
        .ok()
        .zip(height.parse().ok())
        .ok_or("give width and height in pixels, such as 512x768")
}
