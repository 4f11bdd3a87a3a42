//! The model that another trainer's config is for, as far as the config tells.

use std::path::Path;

use crate::config::parts::Parts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    StableDiffusion,
    Flux,
    Kontext,
    Chroma,
    ZImage,
    Klein4b,
    Klein9b,
    Krea2,
    Anima,
}

/// FLUX's shift, as `flow.shift_line`.
pub const FLUX_SHIFT: [[f32; 2]; 2] = [[256.0, 0.5], [4096.0, 1.15]];
/// That of Krea 2's sampler.
pub const KREA_SHIFT: [[f32; 2]; 2] = [[256.0, 0.5], [6400.0, 1.15]];

impl Family {
    pub fn is_flow(self) -> bool {
        self != Self::StableDiffusion
    }

    pub fn is_klein(self) -> bool {
        matches!(self, Self::Klein4b | Self::Klein9b)
    }

    pub fn takes_references(self) -> bool {
        self.is_klein() || self == Self::Kontext
    }

    /// Whether its guidance is an input, and not a second prediction.
    pub fn embeds_guidance(self) -> bool {
        matches!(self, Self::Flux | Self::Kontext)
    }

    /// CLIP is the only text encoder that lorakiln trains.
    pub fn has_clip(self) -> bool {
        self == Self::StableDiffusion || self.embeds_guidance()
    }

    /// What ai-toolkit fetches for a denoiser that comes alone.
    pub fn usual_parts(self) -> Parts {
        let with_qwen = |vae: &str, text_encoder: &str| Parts {
            vae: Some(vae.into()),
            text_encoder: Some(text_encoder.into()),
            ..Parts::default()
        };
        match self {
            Self::ZImage => self.parts_of(Path::new("Tongyi-MAI/Z-Image-Turbo")),
            Self::Chroma => self.parts_of(Path::new("ostris/Flex.1-alpha")),
            Self::Klein4b => with_qwen("ai-toolkit/flux2_vae/ae.safetensors", "Qwen/Qwen3-4B"),
            Self::Klein9b => with_qwen("ai-toolkit/flux2_vae/ae.safetensors", "Qwen/Qwen3-8B"),
            Self::Krea2 => with_qwen("Qwen/Qwen-Image", "Qwen/Qwen3-VL-4B-Instruct"),
            Self::StableDiffusion | Self::Flux | Self::Kontext | Self::Anima => Parts::default(),
        }
    }

    /// All but the denoiser of a diffusers folder or repository.
    pub fn parts_of(self, whole: &Path) -> Parts {
        let part = |is_needed: bool| is_needed.then(|| whole.to_owned());
        let folder = |name: &str| Some(whole.join(name)).filter(|folder| folder.is_dir());
        let has_t5 = self.embeds_guidance() || self == Self::Chroma;
        let t5_tokenizer = match self {
            Self::Anima => folder("t5_tokenizer"),
            _ if has_t5 => folder("tokenizer_2").or_else(|| folder("tokenizer")),
            _ => None,
        };
        Parts {
            vae: part(true),
            clip_l: part(self.embeds_guidance()),
            t5: folder("text_encoder_2").filter(|_| has_t5).or(part(has_t5)),
            text_encoder: part(!has_t5),
            tokenizer: folder("tokenizer").filter(|_| !has_t5),
            t5_tokenizer,
            are_for_repositories: false,
        }
    }
}

/// The `line` of a trainer that counts so many `tokens` for each of a picture's patches.
pub fn counting(tokens: f32, line: [[f32; 2]; 2]) -> [[f32; 2]; 2] {
    line.map(|[count, logarithm]| [count / tokens, logarithm])
}
