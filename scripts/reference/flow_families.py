"""Write a tiny Z-Image, klein, Krea 2, Anima, Chroma and Kontext, each with a LoRA, and diffusers' results for them.

    pip install torch diffusers transformers safetensors pillow
    python scripts/reference/flow_families.py [FAMILY ...]

Beside the model, a family's folder has:

    lora, batch, expected        a step of `replay`, with a short, a longer and an empty caption
    cut-batch, cut-expected      a forward pass with a caption of more than 512 tokens
    edit-batch, edit-expected    klein's step with references; Kontext's own batch has one
    noise, picture               the start of sampling, and the picture for each case
    overflow.json                factors that take the denoiser past f16's range
"""

import json
import sys
from pathlib import Path
from typing import Any

import diffusers
import flow_models
import flow_overflow
import flow_steps
import flow_tokenizer
import torch
import torch.nn.functional as F
from flow_loras import Lora
from PIL import Image
from safetensors.torch import save_file

from families import GUIDANCE, OUT, STRENGTH, Tensors, rounded

CAPTIONS = ["a red star", 'A blue  ring, (long_hair), cafe\u0301 at 3pm, 2026,\na sign that reads "東京"', ""]
CUT_CAPTIONS = ["a blue ring on a green background, " * 70 + "a red star"]
# Height and width. diffusers samples with no reference under 64 px.
SIZE = (32, 48)
REFERENCE_SIZES = [(16, 32), (48, 16)]
SAMPLE_REFERENCE_SIZES = [(64, 80), (96, 64)]
CHANNELS = {"klein": 32, "kontext": 4}
REFERENCES = {"klein": 2, "kontext": 1}


def write(path: Path, tensors: Tensors, dtype: torch.dtype, captions: list[str] | None = None) -> None:
    converted = {key: value.detach().to(dtype).contiguous() for key, value in tensors.items()}
    save_file(converted, path.with_suffix(".safetensors"), {"captions": json.dumps(captions)} if captions else None)


def random_pictures(count: int, size: tuple[int, int]) -> torch.Tensor:
    return rounded(F.interpolate(torch.rand(count, 3, 5, 7) * 2 - 1, size))


def random_batch(family: str, count: int, references: int = 0, size: tuple[int, int] = SIZE) -> Tensors:
    batch = {
        "pixels": random_pictures(count, size),
        "noise": rounded(torch.randn(count, CHANNELS.get(family, 16), size[0] // 8, size[1] // 8)),
        "timesteps": torch.tensor([801.0, 37.0, 450.0][:count]),
    }
    return batch | {f"reference.{k}": random_pictures(count, REFERENCE_SIZES[k]) for k in range(references)}


def write_overflow(family: str, pipe: Any, batch: Tensors, path: Path) -> None:
    calls: list[Any] = []
    hook = pipe.transformer.register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True, prepend=True
    )
    flow_steps.step(family, pipe, batch, CAPTIONS)
    hook.remove()
    cases = flow_overflow.cases(family).items()
    found = {name: flow_overflow.measure(pipe.transformer, calls[0], *case) for name, case in cases}
    path.write_text(json.dumps(found, indent=1) + "\n")


def write_step(family: str, pipe: Any, lora: Lora, batch: Tensors, captions: list[str], prefix: str = "") -> None:
    lora.merge(1)
    expected = flow_steps.step(family, pipe, batch, captions)
    write(OUT / family / f"{prefix}batch", batch, torch.half, captions)
    if captions != CUT_CAPTIONS:
        expected |= lora.gradients(expected["loss"])
    write(OUT / family / f"{prefix}expected", expected, torch.float)


def write_references(family: str) -> list[Image.Image]:
    pictures = []
    for k, size in enumerate(SAMPLE_REFERENCE_SIZES[: REFERENCES[family]]):
        pixels = (127.5 * (random_pictures(1, size)[0] + 1)).round().byte()
        pictures.append(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
        pictures[k].save(OUT / family / f"reference-{k}.png")
    return pictures


@torch.no_grad()
def write_pictures(family: str, pipe: Any, lora: Lora) -> None:
    noise = random_batch(family, 1)["noise"]
    lora.merge(STRENGTH)
    pictures = {}
    if family != "kontext":
        pictures["base"] = flow_steps.draw(family, pipe, noise, GUIDANCE, [])
    if family in REFERENCES:
        pictures["edit"] = flow_steps.draw(family, pipe, noise, GUIDANCE, write_references(family))
    if family == "z-image":
        pipe.scheduler = flow_models.Scheduler(shift=3.0)
    if family in ("klein", "krea2"):
        pipe.register_to_config(is_distilled=True)
    if family in ("z-image", "klein", "krea2"):
        pictures["distilled"] = flow_steps.draw(family, pipe, noise, 1, [])
    write(OUT / family / "noise", {"noise": noise}, torch.half)
    write(OUT / family / "picture", pictures, torch.half)


def write_family(family: str) -> None:
    torch.manual_seed(0)
    folder = OUT / family
    pipe = flow_models.PIPELINES[family]()
    pipe.set_progress_bar_config(disable=True)
    flow_models.save(family, pipe, folder)
    if family == "anima":
        flow_models.pad_without_torchvision(pipe.transformer)
    if family == "z-image":
        flow_tokenizer.write_cases(folder / "tokenizer", folder / "tokens.json")

    batch = random_batch(family, len(CAPTIONS), references=int(family == "kontext"))
    if family != "kontext":
        write_overflow(family, pipe, batch, folder / "overflow.json")
    lora = Lora(family, pipe.transformer)
    write(folder / "lora", lora.file(), torch.half)
    write_step(family, pipe, lora, batch, CAPTIONS)
    if family != "kontext":
        write_step(family, pipe, lora, random_batch(family, 1, size=(16, 32)), CUT_CAPTIONS, "cut-")
    if family == "klein":
        write_step(family, pipe, lora, random_batch(family, 2, REFERENCES[family]), CAPTIONS[:2], "edit-")
    write_pictures(family, pipe, lora)


def main() -> None:
    diffusers.logging.set_verbosity_error()
    for family in sys.argv[1:] or flow_models.PIPELINES:
        write_family(family)


if __name__ == "__main__":
    main()
