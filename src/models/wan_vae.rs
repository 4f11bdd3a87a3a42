//! Wan's video autoencoder (Wan Team, 2025), which Qwen-Image has too, with diffusers' names.
//!
//! On a single frame it is a network of plain convolutions: each uses only the last slice of its
//! kernel in time, and those that resample time do not run.

use lorakiln_shaders::pointwise::Activation::Silu;

use super::stage::{Model, Role, Value};
use super::vae::{VaeConfig, upsampler};
use crate::autograd::{Part, Pass, Scope, Var};
use crate::nn::{Conv, Linear, Norm};

pub fn encoder(config: &VaeConfig) -> Model {
    let (mut model, [pixels]) = Model::new(Part::Vae, [Role::Pixels]);
    let mut width = config.widths[0];
    let mut x = convolution(&mut model, "encoder.conv_in", pixels, |w| Conv::new(w, 3, width));

    let mut paths = (0..).map(|block| format!("encoder.down_blocks.{block}"));
    for (level, &next) in config.widths.iter().enumerate() {
        for path in paths.by_ref().take(config.resnets) {
            x = resnet(&mut model, &path, x, [width, next]);
            width = next;
        }
        for path in paths.by_ref().take(usize::from(level + 1 < config.widths.len())) {
            let path = format!("{path}.resample.1");
            x = convolution(&mut model, &path, x, |w| Conv::halving(w, width, 0));
        }
    }

    let x = middle(&mut model, "encoder", x, width);
    let moments = 2 * config.channels;
    let x = head(&mut model, "encoder", x, [width, moments]);
    projection(&mut model, "quant_conv", x, moments);
    model.giving(Role::Latents)
}

pub fn decoder(config: &VaeConfig) -> Model {
    let (mut model, [latents]) = Model::new(Part::Vae, [Role::Latents]);
    let channels = config.channels;
    let mut width = config.widest();
    let x = projection(&mut model, "post_quant_conv", latents, channels);
    let x = convolution(&mut model, "decoder.conv_in", x, |w| Conv::new(w, channels, width));

    let mut x = middle(&mut model, "decoder", x, width);
    for (block, &next) in config.widths.iter().rev().enumerate() {
        let path = format!("decoder.up_blocks.{block}");
        for i in 0..=config.resnets {
            x = resnet(&mut model, &format!("{path}.resnets.{i}"), x, [width, next]);
            width = next;
        }
        if block + 1 < config.widths.len() {
            x = upsampler(&mut model, &path, "upsamplers.0.resample.1", x, [width, width / 2]);
            width /= 2;
        }
    }

    head(&mut model, "decoder", x, [width, 3]);
    model.giving(Role::Pixels)
}

fn convolution(
    model: &mut Model,
    path: &str,
    x: Value,
    build: impl FnOnce(Scope) -> Conv,
) -> Value {
    model.stage("", [x], |w| build(w.at(path)), |conv, pass, [x]| conv.forward(pass, x))
}

/// The 1 × 1 convolution beside the latents.
fn projection(model: &mut Model, path: &str, x: Value, channels: usize) -> Value {
    model.linear(path, x, |w| Linear::pointwise(w, channels, channels))
}

fn head(model: &mut Model, half: &str, x: Value, [inputs, outputs]: [usize; 2]) -> Value {
    let build = |w: &Scope| Unit::new(w, ["norm_out", "conv_out"], inputs, outputs);
    model.stage(half, [x], build, |unit, pass, [x]| unit.forward(pass, x))
}

fn middle(model: &mut Model, half: &str, x: Value, width: usize) -> Value {
    let x = resnet(model, &format!("{half}.mid_block.resnets.0"), x, [width; 2]);
    let build = |w: &Scope| {
        let norm = norm(w.at("norm"), width);
        let to_qkv = Linear::pointwise(w.at("to_qkv"), width, 3 * width);
        (norm, to_qkv, Linear::pointwise(w.at("proj"), width, width))
    };
    let path = format!("{half}.mid_block.attentions.0");
    let x = model.stage(&path, [x], build, |(norm, to_qkv, proj), pass, [x]| {
        let h = norm.forward(pass, x.clone());
        let qkv = pass.split(to_qkv.forward(pass, h));
        let h = pass.attend(qkv, 1, false, None);
        proj.onto(pass, h, x)
    });
    resnet(model, &format!("{half}.mid_block.resnets.1"), x, [width; 2])
}

fn resnet(model: &mut Model, path: &str, x: Value, [inputs, outputs]: [usize; 2]) -> Value {
    let build = |w: &Scope| {
        let first = Unit::new(w, ["norm1", "conv1"], inputs, outputs);
        let second = Unit::new(w, ["norm2", "conv2"], outputs, outputs);
        let shortcut =
            (inputs != outputs).then(|| Linear::pointwise(w.at("conv_shortcut"), inputs, outputs));
        (first, second, shortcut)
    };
    model.stage(path, [x], build, |(first, second, shortcut), pass, [x]| {
        let h = first.forward(pass, x.clone());
        let h = second.forward(pass, h);
        match shortcut {
            Some(shortcut) => shortcut.onto(pass, x, h),
            None => pass.add(h, x),
        }
    })
}

/// Each pixel divided by its length, or by at least 10⁻¹², and times √C: an RMS norm.
fn norm(w: Scope, channels: usize) -> Norm {
    Norm::rms_named(&w, "gamma", channels, 1e-24 / channels as f32)
}

/// A norm, a SiLU and a convolution.
struct Unit {
    norm: Norm,
    conv: Conv,
}

impl Unit {
    fn new(w: &Scope, names: [&str; 2], inputs: usize, outputs: usize) -> Self {
        Self {
            norm: norm(w.at(names[0]), inputs),
            conv: Conv::new(w.at(names[1]), inputs, outputs),
        }
    }

    fn forward(&self, pass: &Pass, x: Var) -> Var {
        let h = self.norm.forward(pass, x);
        let h = pass.activate(Silu, h);
        self.conv.forward(pass, h)
    }
}
