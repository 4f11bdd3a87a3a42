"""The published denoisers as diffusers builds them, the layers that a LoRA adapts, and random inputs for a step."""

import re
from dataclasses import dataclass
from typing import Any

import diffusers
import torch

# What `lorakiln bench` gives every transformer.
TEXT_TOKENS = 512


@dataclass(frozen=True)
class Denoiser:
    class_name: str
    # In all else, the class's defaults are the published sizes.
    settings: dict[str, Any]
    # For rehearsals. The text's widths stay, so that the same inputs fit.
    small: dict[str, Any]
    # What the names of the linear layers contain that lorakiln adapts by default.
    adapted: str = "attentions|transformer_blocks"
    # The settings that count each kind of block.
    stacks: tuple[str, ...] = ()


SMALL_UNET = {"layers_per_block": 1, "transformer_layers_per_block": 1, "attention_head_dim": 1}
SHALLOW_FLUX = {"num_layers": 1, "num_single_layers": 1}
DENOISERS = {
    "sd15": Denoiser(
        "UNet2DConditionModel",
        {"cross_attention_dim": 768, "sample_size": 64},
        SMALL_UNET | {"block_out_channels": (64, 64, 64, 64)},
    ),
    "sdxl": Denoiser(
        "UNet2DConditionModel",
        {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        SMALL_UNET | {"block_out_channels": (64, 64, 64)},
    ),
    "flux": Denoiser(
        "FluxTransformer2DModel",
        {"guidance_embeds": True, "num_layers": 19, "num_single_layers": 38},
        SHALLOW_FLUX | {"num_attention_heads": 1},
        stacks=tuple(SHALLOW_FLUX),
    ),
    "z-image": Denoiser(
        "ZImageTransformer2DModel",
        {"n_layers": 30, "n_refiner_layers": 2, "axes_lens": [1536, 512, 512]},
        {"n_layers": 1, "n_refiner_layers": 1, "dim": 128, "n_heads": 1, "n_kv_heads": 1},
        adapted=r"^layers\.\d+\.(attention|feed_forward)\.",
        stacks=("n_layers", "n_refiner_layers"),
    ),
    "klein": Denoiser(
        "Flux2Transformer2DModel",
        {
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        SHALLOW_FLUX | {"num_attention_heads": 1},
        stacks=tuple(SHALLOW_FLUX),
    ),
    "krea2": Denoiser(
        "Krea2Transformer2DModel",
        {"num_layers": 28, "num_layerwise_text_blocks": 2, "num_refiner_text_blocks": 2},
        {
            "num_layers": 1,
            "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 0,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "intermediate_size": 64,
            "text_intermediate_size": 64,
        },
        adapted="",
        stacks=("num_layers", "num_layerwise_text_blocks", "num_refiner_text_blocks"),
    ),
    # Its 17th channel is given with the latents, as diffusers would need torchvision to append it.
    "anima": Denoiser(
        "CosmosTransformer3DModel",
        {
            "num_layers": 28,
            "num_attention_heads": 16,
            "in_channels": 17,
            "concat_padding_mask": False,
            "rope_scale": (1.0, 4.0, 4.0),
            "extra_pos_embed_type": None,
        },
        {"num_layers": 1, "num_attention_heads": 1},
        adapted=r"transformer_blocks\.\d+\.(attn|ff)",
        stacks=("num_layers",),
    ),
}


def denoiser(family: str, small: bool, blocks: int | None = None, **changes: Any) -> Any:
    """With `blocks`, it has only so many of each kind."""
    spec = DENOISERS[family]
    settings = spec.settings | changes | (spec.small if small else {})
    if blocks is not None:
        if not spec.stacks:
            raise SystemExit(f"{family} is not a stack of like blocks; leave --blocks out")
        settings |= {stack: min(settings[stack], blocks) for stack in spec.stacks}
    return getattr(diffusers, spec.class_name)(**settings)


def adapted_layers(family: str, model: Any) -> dict[str, torch.nn.Linear]:
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    return {name: layer for name, layer in linear.items() if re.search(DENOISERS[family].adapted, name)}


def inputs(family: str, pixels: int, batch: int) -> dict[str, Any]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape)

    cells = pixels // 8
    patches = (pixels // 16) ** 2
    match family:
        case "flux":
            return {
                "hidden_states": normal(patches, 64),
                "encoder_hidden_states": normal(TEXT_TOKENS, 4096),
                "pooled_projections": normal(768),
                "timestep": torch.rand(batch),
                "guidance": torch.ones(batch),
                "img_ids": torch.randn(patches, 3),
                "txt_ids": torch.randn(TEXT_TOKENS, 3),
            }
        case "z-image":
            return {
                "x": list(normal(16, 1, cells, cells)),
                "t": torch.rand(batch),
                "cap_feats": list(normal(TEXT_TOKENS, 2560)),
            }
        case "klein":
            return {
                "hidden_states": normal(patches, 128),
                "encoder_hidden_states": normal(TEXT_TOKENS, 7680),
                "timestep": torch.rand(batch),
                "img_ids": torch.randn(patches, 4),
                "txt_ids": torch.randn(TEXT_TOKENS, 4),
            }
        case "krea2":
            return {
                "hidden_states": normal(patches, 64),
                "encoder_hidden_states": normal(TEXT_TOKENS, 12, 2560),
                "timestep": torch.rand(batch),
                "position_ids": torch.randn(TEXT_TOKENS + patches, 3),
            }
        case "anima":
            return {
                "hidden_states": normal(17, 1, cells, cells),
                "timestep": torch.rand(batch),
                "encoder_hidden_states": normal(TEXT_TOKENS, 1024),
            }
    return {
        "sample": normal(4, cells, cells),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": normal(77, 2048 if family == "sdxl" else 768),
        "added_cond_kwargs": {"text_embeds": normal(1280), "time_ids": normal(6)} if family == "sdxl" else None,
    }


def predict(model: Any, given: dict[str, Any]) -> torch.Tensor:
    """Z-Image's denoiser gives a list of pictures."""
    prediction = model(**given).sample
    return (torch.stack(prediction) if isinstance(prediction, list) else prediction).float()
