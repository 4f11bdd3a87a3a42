"""Write SD 1.5, SDXL or FLUX at its published widths, with random weights in f16, as a diffusers folder.

    random_models.py sdxl FOLDER
    random_models.py flux FOLDER --replay 512    also lora.safetensors and batch.safetensors, for `lorakiln replay`

The written FLUX has one block of each kind, and its T5 one layer. The tokenizers are the tests' own small ones.
"""

import argparse
import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from denoisers import SHALLOW_FLUX, adapted_layers, denoiser
from diffusers import AutoencoderKL
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, T5Config, T5EncoderModel

ROOT = Path(__file__).resolve().parents[2]
DOODLE = ROOT / "examples/doodle/model"
FAMILIES = ROOT / "tests/fixtures/families"
RANK = 16


def vae(family: str, small: bool) -> Any:
    flux = {"latent_channels": 16, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}
    return AutoencoderKL(
        block_out_channels=(8,) * 4 if small else (128, 256, 512, 512),
        layers_per_block=1 if small else 2,
        norm_num_groups=2 if small else 32,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        **(flux if family == "flux" else {}),
    )


def networks(family: str, small: bool) -> dict[str, Any]:
    """By their folders' names."""

    def clip(width: int, layers: int, **more: Any) -> Any:
        sizes = (8, 2) if small else (4 * width, layers)
        return CLIPTextConfig(
            hidden_size=width,
            intermediate_size=sizes[0],
            num_hidden_layers=sizes[1],
            num_attention_heads=width // 64,
            **more,
        )

    # A small model has narrow text encoders too, which its denoiser must then be told.
    first, second, t5 = (64, 64, 64) if small else (768, 1280, 4096)
    parts = {"vae": vae(family, small), "text_encoder": CLIPTextModel(clip(first, 12))}
    if family == "sd15":
        return parts | {"unet": denoiser(family, small, cross_attention_dim=first)}
    if family == "sdxl":
        widths = {"cross_attention_dim": first + second, "projection_class_embeddings_input_dim": second + 6 * 256}
        encoder = CLIPTextModelWithProjection(clip(second, 32, projection_dim=second, hidden_act="gelu"))
        return parts | {"text_encoder_2": encoder, "unet": denoiser(family, small, **widths)}
    sizes = {"d_model": t5, "d_ff": t5 * 5 // 2, "num_heads": t5 // 64, "num_layers": 1, "vocab_size": 64}
    return parts | {
        "text_encoder_2": T5EncoderModel(T5Config(**sizes, feed_forward_proj="gated-gelu")),
        "transformer": denoiser(family, small, **SHALLOW_FLUX, joint_attention_dim=t5, pooled_projection_dim=first),
    }


def random_weight(name: str, shape: torch.Size, device: str) -> torch.Tensor:
    """With a gain of 1 through each layer. T5 does not scale its scores, so its queries are smaller."""
    draw = torch.randn(shape, device=device)
    if len(shape) > 1:
        draw *= (0.2 if name.endswith("SelfAttention.q.weight") else 1) / math.sqrt(math.prod(shape[1:]))
    else:
        draw = 0.1 * draw + (0 if name.endswith("bias") else 1)
    return draw.half().cpu()


def write_network(network: Any, folder: Path, device: str) -> None:
    """The device draws one tensor at a time, so a small card is enough."""
    if hasattr(network, "save_config"):
        network.save_config(folder)
        file = "diffusion_pytorch_model.safetensors"
    else:
        network.config.architectures = [type(network).__name__]
        network.config.save_pretrained(folder)
        file = "model.safetensors"
    weights = {name: random_weight(name, weight.shape, device) for name, weight in network.named_parameters()}
    save_file(weights, folder / file, {"format": "pt"})


def write_replay(family: str, folder: Path, name: str, model: Any, pixels: int) -> None:
    lora = {}
    for path, layer in adapted_layers(family, model).items():
        lora[f"{name}.{path}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / layer.in_features**0.5
        lora[f"{name}.{path}.lora_B.weight"] = 0.05 * torch.randn(layer.out_features, RANK)
    save_file(lora, folder / "lora.safetensors")
    coarse = torch.nn.functional.interpolate(torch.rand(1, 3, 9, 9) * 1.6 - 0.8, (pixels, pixels))
    batch = {
        "pixels": coarse + 0.2 * torch.rand_like(coarse),
        "noise": torch.randn(1, 16 if name == "transformer" else 4, pixels // 8, pixels // 8),
        "timesteps": torch.tensor([437.0]),
    }
    save_file(batch, folder / "batch.safetensors", {"captions": json.dumps(["a red star on a green background"])})


def write(family: str, folder: Path, device: str, small: bool, replay: int | None = None) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):
        parts = networks(family, small)
    skipped = shutil.ignore_patterns(*parts, "*.safetensors")
    shutil.copytree(DOODLE if family == "sd15" else FAMILIES / family, folder, ignore=skipped)
    shutil.copytree(DOODLE / "tokenizer", folder / "tokenizer", dirs_exist_ok=True)
    for name, network in parts.items():
        write_network(network, folder / name, device)
    if replay:
        name = "transformer" if family == "flux" else "unet"
        write_replay(family, folder, name, parts[name], replay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=["sd15", "sdxl", "flux"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu", help="where the weights are drawn")
    parser.add_argument("--small", action="store_true", help="narrow, for a rehearsal")
    parser.add_argument("--replay", type=int, metavar="PIXELS")
    write(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
