"""Write one of the tests' tiny models with a transformer of its published width, and a step for `lorakiln replay`.

    widened_models.py z-image FOLDER --replay 512

The transformer has random weights and the tiny model's few blocks. The text encoder and the VAE stay tiny.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
from random_models import FAMILIES, write_network, write_replay
from safetensors import safe_open
from safetensors.torch import load_file, save_file

# The published sizes of a head and of its rotary axes.
HEADS: dict[str, dict[str, Any]] = {
    "z-image": {"axes_dims": [32, 48, 48], "dim": 128, "n_heads": 1, "n_kv_heads": 1},
    "klein": {"axes_dims_rope": [32, 32, 32, 32], "attention_head_dim": 128},
    "krea2": {"axes_dims_rope": [32, 48, 48], "attention_head_dim": 128},
    "anima": {"attention_head_dim": 128},
}
WIDTHS: dict[str, dict[str, Any]] = {
    "z-image": {"dim": 3840, "n_heads": 30, "n_kv_heads": 30},
    "klein": {"num_attention_heads": 24},
    "krea2": {"num_attention_heads": 48, "num_key_value_heads": 12, "intermediate_size": 16384},
    "anima": {"num_attention_heads": 16, "adaln_lora_dim": 256},
}


def redraw_noise(batch: Path, channels: int) -> None:
    with safe_open(batch, "pt") as file:
        captions = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(batch).items()}
    tensors["noise"] = torch.randn(1, channels, *tensors["noise"].shape[2:])
    save_file(tensors, batch, captions)


def write(family: str, folder: Path, device: str, small: bool, replay: int) -> None:
    torch.manual_seed(0)
    tiny = FAMILIES / family
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("transformer", "*expected.safetensors"))
    config = json.loads((tiny / "transformer/config.json").read_text()) | HEADS[family]
    with torch.device("meta"):
        model = getattr(diffusers, config["_class_name"]).from_config(config | ({} if small else WIDTHS[family]))
    write_network(model, folder / "transformer", device)
    write_replay(family, folder, "transformer", model, replay)
    redraw_noise(folder / "batch.safetensors", load_file(tiny / "batch.safetensors")["noise"].shape[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=WIDTHS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu", help="where the weights are drawn")
    parser.add_argument("--small", action="store_true", help="with few heads, for a rehearsal")
    parser.add_argument("--replay", type=int, metavar="PIXELS", required=True)
    write(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
