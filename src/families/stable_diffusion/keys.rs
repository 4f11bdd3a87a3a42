//! The original names in Stable Diffusion's UNet.

use crate::containers::respell;
use crate::families::vae;
use crate::models::UnetConfig;

/// The original name of a UNet's weight.
pub fn original(name: &str, config: &UnetConfig) -> String {
    const RESNET: [(&str, &str); 6] = [
        ("norm1", "in_layers.0"),
        ("conv1", "in_layers.2"),
        ("time_emb_proj", "emb_layers.1"),
        ("norm2", "out_layers.0"),
        ("conv2", "out_layers.3"),
        ("conv_shortcut", "skip_connection"),
    ];
    let name = if name.contains(".resnets.") { respell(name, &RESNET) } else { name.into() };
    let Some((way, block, kind, index, rest)) = vae::split_block(&name) else {
        let others = [
            ("time_embedding.linear_1", "time_embed.0"),
            ("time_embedding.linear_2", "time_embed.2"),
            ("add_embedding.linear_1", "label_emb.0.0"),
            ("add_embedding.linear_2", "label_emb.0.2"),
            ("conv_in", "input_blocks.0.0"),
            ("mid_block.resnets.0", "middle_block.0"),
            ("mid_block.attentions.0", "middle_block.1"),
            ("mid_block.resnets.1", "middle_block.2"),
            ("conv_norm_out", "out.0"),
            ("conv_out", "out.2"),
        ];
        return respell(&name, &others);
    };
    let first = block * (config.resnets() + 1);
    let last = first + config.resnets();
    let place = usize::from(kind == "attentions");
    match (way, kind) {
        ("down_blocks", "downsamplers") => {
            format!("input_blocks.{}.0.{}", last + 1, rest.replace("conv", "op"))
        }
        ("down_blocks", _) => format!("input_blocks.{}.{place}.{rest}", first + index + 1),
        (_, "upsamplers") => {
            let attends = config.up[block][config.resnets()] > 0;
            format!("output_blocks.{last}.{}.{rest}", 1 + usize::from(attends))
        }
        _ => format!("output_blocks.{}.{place}.{rest}", first + index),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::autograd::Part;
    use crate::families::stable_diffusion::presets::Version;

    #[test]
    fn names_become_those_of_the_published_checkpoint() {
        let sd1 = Version::Sd1.unet();
        for (part, name, expected) in [
            (
                Part::Denoiser,
                "down_blocks.1.resnets.0.conv_shortcut.weight",
                "input_blocks.4.0.skip_connection.weight",
            ),
            (Part::Denoiser, "down_blocks.2.downsamplers.0.conv.bias", "input_blocks.9.0.op.bias"),
            (
                Part::Denoiser,
                "down_blocks.0.attentions.1.transformer_blocks.0.norm1.bias",
                "input_blocks.2.1.transformer_blocks.0.norm1.bias",
            ),
            (
                Part::Denoiser,
                "mid_block.resnets.1.time_emb_proj.weight",
                "middle_block.2.emb_layers.1.weight",
            ),
            (
                Part::Denoiser,
                "up_blocks.0.upsamplers.0.conv.weight",
                "output_blocks.2.1.conv.weight",
            ),
            (
                Part::Denoiser,
                "up_blocks.1.upsamplers.0.conv.weight",
                "output_blocks.5.2.conv.weight",
            ),
            (Part::Denoiser, "conv_norm_out.weight", "out.0.weight"),
            (
                Part::Vae,
                "decoder.up_blocks.3.resnets.0.conv_shortcut.weight",
                "decoder.up.0.block.0.nin_shortcut.weight",
            ),
            (
                Part::Vae,
                "decoder.up_blocks.0.upsamplers.0.conv.bias",
                "decoder.up.3.upsample.conv.bias",
            ),
            (
                Part::Vae,
                "encoder.down_blocks.0.downsamplers.0.conv.bias",
                "encoder.down.0.downsample.conv.bias",
            ),
            (
                Part::Vae,
                "encoder.mid_block.attentions.0.to_out.0.weight",
                "encoder.mid.attn_1.proj_out.weight",
            ),
            (
                Part::Vae,
                "encoder.mid_block.attentions.0.to_q.weight",
                "encoder.mid.attn_1.q.weight",
            ),
        ] {
            assert_eq!(
                if part == Part::Vae {
                    vae::other_keys(name, 4).remove(0).0
                } else {
                    original(name, &sd1)
                },
                expected
            );
        }
    }
}
