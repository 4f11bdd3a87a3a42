//! How CLIP's states condition the UNet.

use super::keys;
use super::presets::Version;
use crate::autograd::{Part, Weight};
use crate::config::{ModelOptions, check_range};
use crate::containers::{Spelling, View};
use crate::diffusion::Objective;
use crate::error::{Error, Result};
use crate::families::architecture::{are_few, divides, first_broken};
use crate::families::networks::{Guidance, Networks};
use crate::models::{Extent, InputTensor, Model, Role, UnetConfig, VaeConfig, Value, sinusoids};
use crate::text_encoders::{Clip, TextEncoder, clip};

#[derive(Debug)]
pub struct StableDiffusion {
    pub version: Version,
    pub clips: Vec<Clip>,
    pub unet: UnetConfig,
}

impl Networks for StableDiffusion {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        self.clips.iter().map(|clip| clip as _).collect()
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        self.clips.iter_mut().map(|clip| clip as _).collect()
    }

    fn context_encoder(&self) -> &dyn TextEncoder {
        &self.clips[0]
    }

    fn context(&self) -> [usize; 2] {
        [self.clips[0].capacity() + 2, self.clips.iter().map(|clip| clip.config.width).sum()]
    }

    fn pooled(&self) -> usize {
        self.clips.get(1).map_or(0, |second| second.config.projection)
    }

    fn text_model(&self) -> Model {
        let from_end = |states: &[Value], place: usize| states[states.len() - place];
        let first = &self.clips[0];
        let runs = first.runs;
        let Some(second) = self.clips.get(1) else {
            let (mut model, [embeddings]) = Model::new(Part::Text(0), [first.embeddings()]);
            let states = first.config.layers(&mut model, embeddings);
            let context = model.stage(
                "",
                [from_end(&states, first.skip)],
                |w| first.config.final_norm(w),
                move |norm, pass, [x]| {
                    let x = norm.forward(pass, x);
                    clip::join_runs(pass, x, runs)
                },
            );
            return Model { outputs: vec![(Role::Context, context)], ..model };
        };

        // SDXL joins the last but one states of both, and pools the second's last.
        let roles = [first.embeddings(), second.embeddings(), second.end_tokens()];
        let (mut model, [first_embeddings, second_embeddings, end_tokens]) =
            Model::new(Part::Text(0), roles);
        let first_states = first.config.layers(&mut model, first_embeddings);
        model.part = Part::Text(1);
        let second_states = second.config.layers(&mut model, second_embeddings);
        let context = model.stage(
            "",
            [from_end(&first_states, 2), from_end(&second_states, 2)],
            |_| (),
            move |(), pass, [first, second]| {
                let x = pass.join(first, second);
                clip::join_runs(pass, x, runs)
            },
        );
        let pooled = second.config.pool(&mut model, from_end(&second_states, 1), end_tokens);
        Model { outputs: vec![(Role::Context, context), (Role::Pooled, pooled)], ..model }
    }

    fn denoiser(&self) -> Model {
        self.unet.model()
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        let [height, width] = extent.cells;
        let UnetConfig { channels, size_features, .. } = self.unet;
        let latents_shape = [count, height, width, self.unet.inputs()];
        match role {
            Role::Latents if self.unet.is_depth => {
                InputTensor::new(&latents_shape, move |input, _| {
                    let cells = input.picture.chunks(channels).zip(input.noisy.chunks(channels));
                    cells
                        .flat_map(|(picture, noisy)| picture.iter().chain(noisy))
                        .copied()
                        .collect()
                })
            }
            Role::Latents => InputTensor::new(&latents_shape, |input, _| input.noisy.clone()),
            Role::Time => {
                InputTensor::sinusoids(count, self.unet.widths[0], |input| input.timestep)
            }
            UnetConfig::SIZES => InputTensor::new(&[count, 6 * size_features], move |input, _| {
                let sides = [input.original, input.crop, input.size].into_iter().flatten();
                sides.flat_map(|side| sinusoids(side as f32, size_features)).collect()
            }),
            _ => unreachable!("a UNet has no input {role:?}"),
        }
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        (keys::original(&weight.name, &self.unet), View::Whole)
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let Self { clips, unet, .. } = self;
        let mut levels = unet.widths.iter().zip(&unet.heads);
        clips.iter().find_map(Clip::flaw).or_else(|| {
            first_broken([
                (
                    clips.iter().all(|clip| clip.config.positions == clips[0].config.positions),
                    "its text encoder has too few positions",
                ),
                (
                    are_few(&[unet.widths.len(), unet.resnets()])
                        && unet.depths().all(|depth| depth <= 64),
                    "it has too few or too many layers",
                ),
                (unet.channels == vae.channels, "its UNet and its VAE have different latents"),
                (
                    unet.context == self.context()[1]
                        && unet.pooled == self.pooled()
                        && unet.size_features.is_multiple_of(2),
                    "its UNet does not fit its text encoder",
                ),
                (
                    unet.widths
                        .iter()
                        .all(|width| divides(unet.groups, *width) && divides(2, *width)),
                    "its UNet's groups do not divide its widths",
                ),
                (
                    unet.heads.len() == unet.widths.len()
                        && levels.all(|(width, heads)| divides(*heads, *width)),
                    "its UNet's heads do not divide its widths",
                ),
            ])
        })
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        if let Some(skip) = options.clip_skip {
            check_range("--clip-skip", skip, 1..=self.clips[0].config.layers)?;
            self.clips[0].skip = skip;
        }
        match options.max_tokens {
            Some(_) if self.unet.is_depth => {
                return Err(Error::input("--max-tokens is not for a depth model", "leave it out"));
            }
            Some(tokens @ (75 | 150 | 225)) => self.set_runs(tokens / 75),
            Some(tokens) => {
                return Err(Error::input(
                    format!("--max-tokens cannot be {tokens}"),
                    "give 75, 150 or 225",
                ));
            }
            None => {}
        }
        Ok(())
    }

    fn fit_prompt(&mut self, tokens: usize) {
        let per_run = self.clips[0].capacity() / self.clips[0].runs;
        self.set_runs(tokens.div_ceil(per_run).clamp(1, 3));
    }

    fn variant(&self) -> &'static str {
        if self.unet.is_depth { " for depth" } else { "" }
    }

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    fn lora_metadata(&self, objective: Objective) -> Vec<(&'static str, String)> {
        let is_velocity = objective == Objective::Velocity;
        let (version, architecture, implementation) = match (self.version, is_velocity) {
            (Version::Sd1, false) => ("sd_v1", "stable-diffusion-v1", "diffusers"),
            (Version::Sd1, true) => ("sd_v1_v", "stable-diffusion-v1", "diffusers"),
            (Version::Sd2, false) => ("sd_v2", "stable-diffusion-v2-512", "diffusers"),
            (Version::Sd2, true) => ("sd_v2_v", "stable-diffusion-v2-768-v", "diffusers"),
            (Version::Sdxl, _) => (
                "sdxl_base_v1-0",
                "stable-diffusion-xl-v1-base",
                "https://github.com/Stability-AI/generative-models",
            ),
        };
        let mut pairs = vec![
            ("ss_network_module", "networks.lora".into()),
            ("ss_base_model_version", version.into()),
            ("modelspec.architecture", format!("{architecture}/lora")),
            ("modelspec.implementation", implementation.into()),
            ("modelspec.prediction_type", if is_velocity { "v" } else { "epsilon" }.into()),
        ];
        let clip = &self.clips[0];
        if self.version == Version::Sd2 {
            pairs.push(("ss_v2", "True".into()));
        }
        if clip.skip > 1 {
            pairs.extend(
                ["ss_clip_skip", "modelspec.encoder_layer"].map(|key| (key, clip.skip.to_string())),
            );
        }
        if clip.runs > 1 {
            pairs.push(("ss_max_token_length", clip.capacity().to_string()));
        }
        pairs
    }

    fn is_depth(&self) -> bool {
        self.unet.is_depth
    }

    fn turn_to_depth(&mut self) -> bool {
        if self.version == Version::Sdxl {
            return false;
        }
        self.unet.is_depth = true;
        self.clips[0].is_bare = true;
        self.set_runs(1);
        true
    }
}

impl StableDiffusion {
    fn set_runs(&mut self, runs: usize) {
        self.clips.iter_mut().for_each(|clip| clip.runs = runs);
    }
}
