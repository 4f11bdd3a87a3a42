//! The vision transformer (Dosovitskiy et al., 2021), as SigLIP, DINOv2 and timm have it. Its
//! weights have the names that transformers gives SigLIP's.

use super::encoder::{Layer, LayerConfig};
use super::stage::{Model, Role, Value};
use crate::autograd::{Part, Scope};
use crate::nn::{Linear, Norm, Table};

/// [1, tokens, C]: what is added to each token.
pub const POSITIONS: Role = Role::Named(Part::Vision, "positions");
/// [1, tokens]: each token's share of the pooled state.
pub const POOLING: Role = Role::Named(Part::Vision, "pooling");
const FEATURES: Role = Role::Named(Part::Vision, "features");

#[derive(Clone, Debug)]
pub struct VitConfig {
    /// The side of a picture and of a patch, in pixels.
    pub side: usize,
    pub patch: usize,
    pub layers: usize,
    pub layer: LayerConfig,
    pub has_class_token: bool,
    pub head: Head,
}

/// What is made of the last layer's states.
#[derive(Clone, Copy, Debug)]
pub enum Head {
    /// [1, C]: the class token's, after the norm.
    ClassToken,
    /// [1, `classes`]: logits, from the class token's state or from the mean of the patches'.
    Classifier { classes: usize, averages: bool, pools_before_norm: bool },
    /// [1, tokens, `width`]: Idefics3's connector (Laurençon et al., 2024), which makes a token of
    /// a language model from each square of `shuffle` × `shuffle` patches.
    Connector { shuffle: usize, width: usize },
}

impl VitConfig {
    /// The patches along a side.
    pub fn grid(&self) -> usize {
        self.side / self.patch
    }

    pub fn tokens(&self) -> usize {
        self.grid().pow(2) + usize::from(self.has_class_token)
    }

    /// The values of a patch, which are in the order (channel, row, column).
    pub fn patch_len(&self) -> usize {
        3 * self.patch.pow(2)
    }

    /// What the input [`POOLING`] holds.
    pub fn pooling(&self) -> Vec<f32> {
        let first_patch = usize::from(self.has_class_token);
        let share = |token: usize| match self.head {
            Head::Classifier { averages: true, .. } => {
                f32::from(token >= first_patch) / self.grid().pow(2) as f32
            }
            _ => f32::from(token == 0),
        };
        (0..self.tokens()).map(share).collect()
    }

    /// It takes one picture, whose [`Role::Pixels`] are [1, patches, values of a patch].
    pub fn model(&self) -> Model {
        let (mut model, [patches, positions, pooling]) =
            Model::new(Part::Vision, [Role::Pixels, POSITIONS, POOLING]);
        let mut x = self.embed(&mut model, patches, positions);
        for index in 0..self.layers {
            let path = format!("encoder.layers.{index}");
            x = model.stage(&path, [x], |w| Layer::new(w, self.layer), Layer::forward);
        }

        let pool = |model: &mut Model, x| {
            model.stage("", [x, pooling], |_| (), |(), pass, [x, shares]| pass.pick(x, shares))
        };
        match self.head {
            Head::ClassToken => {
                let x = pool(&mut model, x);
                self.last_norm(&mut model, x);
            }
            Head::Classifier { classes, pools_before_norm, .. } => {
                let x = if pools_before_norm { pool(&mut model, x) } else { x };
                let x = self.last_norm(&mut model, x);
                let x = if pools_before_norm { x } else { pool(&mut model, x) };
                model.linear("head", x, |w| Linear::new(w, self.layer.width, classes));
            }
            Head::Connector { shuffle, width } => {
                let x = self.last_norm(&mut model, x);
                self.connect(&mut model, x, shuffle, width);
            }
        }
        model.giving(FEATURES)
    }

    fn embed(&self, model: &mut Model, patches: Value, positions: Value) -> Value {
        let width = self.layer.width;
        let build = |w: &Scope| {
            let class_token = self.has_class_token.then(|| Table::new(w, "cls_token", 1, width));
            (Linear::new(w.at("patch_embedding"), self.patch_len(), width), class_token)
        };
        let inputs = [patches, positions];
        model.stage("embeddings", inputs, build, |(linear, class_token), pass, [x, positions]| {
            let mut x = linear.forward(pass, x); // [1, patches, C]
            if let Some(class_token) = class_token {
                x = pass.chain([class_token.repeated(pass, &x, 1), x], 1);
            }
            pass.add(x, positions)
        })
    }

    fn last_norm(&self, model: &mut Model, x: Value) -> Value {
        let LayerConfig { width, epsilon, .. } = self.layer;
        let build = |w: &Scope| Norm::layer(w.at("post_layernorm"), width, epsilon);
        model.stage("", [x], build, |norm, pass, [x]| norm.forward(pass, x))
    }

    fn connect(&self, model: &mut Model, x: Value, shuffle: usize, outputs: usize) -> Value {
        let squares = self.grid() / shuffle;
        let line = shuffle * self.layer.width;
        let build = |w: &Scope| Linear::unbiased(w.at("connector"), shuffle * line, outputs);
        model.stage("", [x], build, move |linear, pass, [x]| {
            let shape = [1, squares * squares, shuffle * line];
            let x = pass.permute(x, [squares, shuffle, squares, line], [0, 2, 1, 3], &shape);
            linear.forward(pass, x)
        })
    }
}
