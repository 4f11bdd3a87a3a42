//! Chroma's denoiser, with diffusers' names: FLUX.1's blocks, with one small network in place of
//! all their modulation layers.

use crate::autograd::{Part, Scope};
use crate::families::flux::{FluxConfig, Modulated};
use crate::models::{Embedder, Model, Role, Value, sinusoids};
use crate::nn::{Linear, Norm};

#[derive(Clone, Debug)]
pub struct ChromaConfig {
    pub flux: FluxConfig,
    pub approximator: Approximator,
}

/// The network that gives every shift, scale and gate from the timestep and that vector's number.
#[derive(Clone, Copy, Debug)]
pub struct Approximator {
    pub inputs: usize,
    pub width: usize,
    pub layers: usize,
}

impl ChromaConfig {
    pub fn published() -> Self {
        let flux = FluxConfig { pooled: 0, guided: false, ..FluxConfig::dev() };
        Self { flux, approximator: Approximator { inputs: 64, width: 5120, layers: 5 } }
    }

    /// How many shifts, scales and gates there are.
    pub fn vectors(&self) -> usize {
        3 * self.flux.single_blocks + 12 * self.flux.double_blocks + 2
    }

    /// [vectors, inputs]: the sinusoids of the timestep, of a guidance of 0, and of each number.
    pub fn approximator_input(&self, timestep: f32) -> Vec<f32> {
        let quarter = self.approximator.inputs / 4;
        let shared = [sinusoids(timestep, quarter), sinusoids(0.0, quarter)].concat();
        let each = |vector: usize| {
            [shared.clone(), sinusoids(1000.0 * vector as f32, 2 * quarter)].concat()
        };
        (0..self.vectors()).flat_map(each).collect()
    }

    /// From noisy patches to their velocity, given so many `tokens` of text.
    pub fn model(&self, tokens: usize) -> Model {
        use Role::{Context, Latents, Time};
        let roles =
            [Time, Latents, Context, FluxConfig::ROPE, FluxConfig::MASK, FluxConfig::TARGET];
        let (mut model, [time, inputs @ ..]) = Model::new(Part::Denoiser, roles);
        let vectors = self.approximate(&mut model, time);
        let FluxConfig { single_blocks, double_blocks, .. } = self.flux;
        let width = self.flux.width();

        let modulation = |model: &mut Model, part: Modulated| {
            // Each run of vectors is its first and its length. The last two are swapped, to put the
            // scale before the shift.
            let runs = match part {
                Modulated::Single(block) => vec![(3 * block, 3)],
                Modulated::Picture(block) => vec![(3 * single_blocks + 6 * block, 6)],
                Modulated::Text(block) => {
                    vec![(3 * single_blocks + 6 * (double_blocks + block), 6)]
                }
                Modulated::Output => vec![(self.vectors() - 1, 1), (self.vectors() - 2, 1)],
            };
            model.stage(
                "",
                [vectors],
                |_| (),
                move |(), pass, [all]| {
                    let run = |(first, count): &(usize, usize)| {
                        pass.narrow(all.clone(), 1, first * width..(first + count) * width)
                    };
                    pass.chain(runs.iter().map(run), 1)
                },
            )
        };
        self.flux.blocks(&mut model, inputs, tokens, true, modulation);
        model.giving(Latents)
    }

    /// [B, vectors × C]
    fn approximate(&self, model: &mut Model, time: Value) -> Value {
        let Approximator { inputs, width, layers } = self.approximator;
        let path = "distilled_guidance_layer";
        let mut x = model
            .linear(&format!("{path}.in_proj"), time, |w| Linear::new(w, inputs, width).wide());
        for i in 0..layers {
            let build = |w: &Scope| {
                let norm = Norm::rms(w.at("norms").at(i), width, 1e-6);
                let mlp = Embedder::new(w.at("layers").at(i), width, width);
                (norm, Embedder { layers: [mlp.layers[0], mlp.layers[1].wide()], ..mlp })
            };
            x = model.stage(path, [x], build, |(norm, mlp), pass, [x]| {
                let h = mlp.forward(pass, norm.forward(pass, x.clone()));
                pass.add(h, x)
            });
        }
        let build = |w: &Scope| Linear::new(w.at("out_proj"), width, self.flux.width());
        model.stage(path, [x], build, |out_proj, pass, [x]| {
            let h = out_proj.forward(pass, pass.narrowed(1.0, x));
            let shape = [h.shape()[0], h.shape()[1] * h.shape()[2]];
            pass.reshape(h, &shape)
        })
    }
}
