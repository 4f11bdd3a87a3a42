//! The networks' sizes from their weights' shapes, for files that have no configs.
//!
//! What shapes cannot tell, such as the number of heads, is as in the published models.

use super::holder::Holder;
use crate::models::{ClipConfig, Family, FluxConfig, T5Config, UnetConfig, VaeConfig};

/// `holder` has the original names.
pub fn unet(holder: &Holder, family: Family) -> Option<UnetConfig> {
    let side = |key: String, axis: usize| holder.plain_shape(&key)?.get(axis).copied();
    let width = |block: usize| side(format!("input_blocks.{block}.0.in_layers.2.weight"), 0);
    let depth = |block: String| {
        (0..)
            .map_while(|i| side(format!("{block}.1.transformer_blocks.{i}.norm1.weight"), 0))
            .count()
    };
    let resnets = (1..).map_while(width).count();
    let widths: Vec<_> = (1..).step_by(resnets + 1).map_while(width).collect();
    let depths = |way: &str, first: usize, count: usize| {
        let level = |level: usize| {
            (0..count)
                .map(|i| depth(format!("{way}.{}", first + level * (resnets + 1) + i)))
                .collect()
        };
        (0..widths.len()).map(level).collect()
    };
    let file = &holder.files[0];
    let any_key = file
        .keys()
        .find(|key| key.starts_with(holder.prefix) && key.ends_with(".attn2.to_k.weight"))?;
    let size_features = if family == Family::Sdxl { UnetConfig::sdxl().size_features } else { 0 };
    Some(UnetConfig {
        heads: widths
            .iter()
            .map(|width| if family == Family::Sd1 { 8 } else { width.div_ceil(64) })
            .collect(),
        down: depths("input_blocks", 1, resnets),
        middle: depth("middle_block".into()),
        up: depths("output_blocks", 0, resnets + 1),
        widths,
        linear_projections: family != Family::Sd1,
        context: *file.shape(any_key)?.get(1)?,
        pooled: side("label_emb.0.0.weight".into(), 1)
            .unwrap_or(0)
            .checked_sub(6 * size_features)?,
        size_features,
        ..UnetConfig::sd1()
    })
}

pub fn flux(holder: &Holder) -> Option<FluxConfig> {
    let (width, head_size) = (
        holder.side("x_embedder.weight", 0)?,
        holder.side("transformer_blocks.0.attn.norm_k.weight", 0)?,
    );
    Some(FluxConfig {
        channels: holder.side("x_embedder.weight", 1)?,
        heads: width.checked_div(head_size)?,
        axes: [2, 7, 7].map(|sixteenths| head_size * sixteenths / 16),
        inner_width: holder.side("transformer_blocks.0.ff.net.0.proj.weight", 0)?,
        double_blocks: holder.count(|i| format!("transformer_blocks.{i}.attn.norm_k.weight")),
        single_blocks: holder
            .count(|i| format!("single_transformer_blocks.{i}.attn.norm_k.weight")),
        context: holder.side("context_embedder.weight", 1)?,
        pooled: holder.side("time_text_embed.text_embedder.linear_1.weight", 1)?,
        guided: holder.shape("time_text_embed.guidance_embedder.linear_1.weight").is_some(),
    })
}

pub fn vae(holder: &Holder, usual: &VaeConfig) -> Option<VaeConfig> {
    let first = |level: usize, resnet: usize| {
        format!("encoder.down_blocks.{level}.resnets.{resnet}.conv1.weight")
    };
    Some(VaeConfig {
        channels: holder.side("decoder.conv_in.weight", 1)?,
        widths: (0..).map_while(|level| holder.side(&first(level, 0), 0)).collect(),
        resnets: holder.count(|resnet| first(0, resnet)),
        projected: holder.shape("quant_conv.weight").is_some(),
        ..*usual
    })
}

pub fn clip(holder: &Holder, usual: &ClipConfig, family: Family) -> Option<ClipConfig> {
    let inner = |layer: usize| format!("text_model.encoder.layers.{layer}.mlp.fc1.weight");
    let [vocabulary, width] = holder.shape("text_model.embeddings.token_embedding.weight")?[..]
    else {
        return None;
    };
    // SD2's files have one layer more than it uses.
    let unused =
        usize::from(family == Family::Sd2 && holder.plain_shape("positional_embedding").is_some());
    Some(ClipConfig {
        vocabulary,
        width,
        inner_width: holder.side(&inner(0), 0)?,
        heads: width.div_ceil(64),
        layers: holder.count(inner) - unused,
        projection: if usual.projection > 0 {
            holder.side("text_projection.weight", 0)?
        } else {
            0
        },
        ..*usual
    })
}

pub fn t5(holder: &Holder) -> Option<T5Config> {
    let inner = |layer: usize| format!("encoder.block.{layer}.layer.1.DenseReluDense.wi_0.weight");
    let [vocabulary, width] = holder.shape("shared.weight")?[..] else { return None };
    let [buckets, heads] =
        holder.shape("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight")?[..]
    else {
        return None;
    };
    Some(T5Config {
        vocabulary,
        width,
        inner_width: holder.side(&inner(0), 0)?,
        heads,
        head_size: holder
            .side("encoder.block.0.layer.0.SelfAttention.q.weight", 0)?
            .checked_div(heads)?,
        layers: holder.count(inner),
        buckets,
        ..T5Config::xxl()
    })
}
