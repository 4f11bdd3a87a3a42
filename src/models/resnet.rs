//! The residual block that the UNet and the VAE share (He et al., 2016; Ho et al., 2020).

use crate::autograd::{Pass, Scope, Var};
use crate::nn::{Conv, Linear, Norm};

/// The settings of a network's group norms.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub count: usize,
    pub epsilon: f32,
}

impl Groups {
    pub fn norm(self, scope: Scope, channels: usize) -> Norm {
        Norm::group(scope, channels, self.count, self.epsilon)
    }
}

pub struct Resnet {
    norm1: Norm,
    conv1: Conv,
    time_emb_proj: Option<Linear>,
    norm2: Norm,
    conv2: Conv,
    conv_shortcut: Option<Linear>,
}

impl Resnet {
    pub fn new(
        w: &Scope,
        inputs: usize,
        outputs: usize,
        time: Option<usize>,
        groups: Groups,
    ) -> Self {
        Self {
            norm1: groups.norm(w.at("norm1"), inputs).then_silu(),
            conv1: Conv::new(w.at("conv1"), inputs, outputs),
            time_emb_proj: time.map(|time| Linear::new(w.at("time_emb_proj"), time, outputs)),
            norm2: groups.norm(w.at("norm2"), outputs).then_silu(),
            conv2: Conv::new(w.at("conv2"), outputs, outputs),
            conv_shortcut: (inputs != outputs)
                .then(|| Linear::pointwise(w.at("conv_shortcut"), inputs, outputs)),
        }
    }

    /// `x` is [B, H, W, C], and `time`, [B, T], has been through its SiLU.
    pub fn forward(&self, pass: &Pass, x: Var, time: Option<Var>) -> Var {
        let h = self.norm1.forward(pass, x.clone());
        let mut h = self.conv1.forward(pass, h);
        if let Some((projection, time)) = self.time_emb_proj.zip(time) {
            let time = projection.forward(pass, time);
            h = pass.shift(h, time);
        }

        let h = self.norm2.forward(pass, h);
        match self.conv_shortcut {
            Some(shortcut) => {
                let h = self.conv2.forward(pass, h);
                shortcut.onto(pass, x, h)
            }
            None => self.conv2.onto(pass, h, x),
        }
    }
}

/// The norm, SiLU and convolution that end a network.
pub struct Head {
    conv_norm_out: Norm,
    conv_out: Conv,
}

impl Head {
    pub fn new(w: &Scope, inputs: usize, outputs: usize, groups: Groups) -> Self {
        Self {
            conv_norm_out: groups.norm(w.at("conv_norm_out"), inputs).then_silu(),
            conv_out: Conv::new(w.at("conv_out"), inputs, outputs),
        }
    }

    pub fn forward(&self, pass: &Pass, [x]: [Var; 1]) -> Var {
        let h = self.conv_norm_out.forward(pass, x);
        self.conv_out.forward(pass, h)
    }
}
