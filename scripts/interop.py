"""Train short LoRAs on a model, and check that other tools get lorakiln's prediction from them.

    pip install torch diffusers transformers peft lycoris-lora
    python scripts/interop.py MODEL PICTURES

MODEL is a diffusers folder of any family. FLUX must have its real width, which diffusers assumes. Each LoRA is loaded
by diffusers, which must use every key. diffusers drops DoRA, so LyCORIS merges that into the weights instead. Each
figure is a relative error.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch
from lycoris.modules.locon import LoConModule
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
CAPTION = "a photo of sks"
SIDE = 64
TIMESTEP = 400
LIMIT = 3e-4


def lorakiln(*words: object) -> None:
    done = subprocess.run(["lorakiln", *map(str, words), "--device", "cpu"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


@torch.no_grad()
def predict(pipe: Any, latents: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    if isinstance(pipe, diffusers.FluxPipeline):
        text, pooled, text_ids = pipe.encode_prompt(CAPTION, None)
        share = torch.tensor([TIMESTEP / 1000])
        packed = pipe.transformer(
            hidden_states=pipe._pack_latents((1 - share) * latents + share * noise, *latents.shape),
            img_ids=pipe._prepare_latent_image_ids(1, SIDE // 16, SIDE // 16, "cpu", torch.float32),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            txt_ids=text_ids,
            timestep=share,
            guidance=torch.ones(1),
        ).sample
        return pipe._unpack_latents(packed, SIDE, SIDE, 8)
    text = pipe.encode_prompt(CAPTION, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False)
    sizes = torch.tensor([[SIDE, SIDE, 0, 0, SIDE, SIDE]]).float()
    added = {"text_embeds": text[2], "time_ids": sizes} if len(text) > 2 else None
    noisy = diffusers.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(
        latents, noise, torch.tensor([TIMESTEP])
    )
    return pipe.unet(noisy, TIMESTEP, text[0], added_cond_kwargs=added).sample


def load_with_diffusers(pipe: Any, path: Path) -> int:
    """Return how many numbers of the file's up matrices went unused."""
    pipe.load_lora_weights(path.parent, weight_name=path.name)
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    loaded = sum(weight.numel() for part in parts for name, weight in part.named_parameters() if "lora_B" in name)
    return sum(value.numel() for key, value in load_file(path).items() if "lora_up" in key or "lora_B" in key) - loaded


def merge_with_lycoris(pipe: Any, path: Path) -> int:
    """Return how many keys went unused. The names must be diffusers', with underscores."""
    lora: Tensors = {key: value.float() for key, value in load_file(path).items()}
    prefix, denoiser = ("transformer", pipe.transformer) if hasattr(pipe, "transformer") else ("unet", pipe.unet)
    for layer_path, layer in denoiser.named_modules():
        name = f"lora_{prefix}_{layer_path.replace('.', '_')}"
        if f"{name}.alpha" in lora:
            tensors = {
                key: lora.pop(f"{name}.{key}") for key in ["lora_down.weight", "lora_up.weight", "dora_scale", "alpha"]
            }
            rank = len(tensors["lora_down.weight"])
            module = LoConModule(
                name, layer, 1.0, rank, tensors["alpha"].item(), weight_decompose=True, wd_on_out=False
            )
            module.lora_down.weight.data.copy_(tensors["lora_down.weight"])
            module.lora_up.weight.data.copy_(tensors["lora_up.weight"])
            module.dora_scale.data.copy_(tensors["dora_scale"])
            layer.weight.data = module.get_merged_weight()[0].detach()
    return len(lora)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("model", type=Path)
    arguments.add_argument("pictures", type=Path)
    args = arguments.parse_args()
    is_flux = (args.model / "transformer").is_dir()
    is_xl = "XL" in (args.model / "model_index.json").read_text()
    conv = [] if is_flux else ["--conv-rank", "2"]
    kinds = {"kohya": ["--text-lora", *conv], "diffusers": ["--text-lora", "--naming", "diffusers", *conv]}
    # SDXL's modules have the original names, which this script does not map.
    kinds |= {} if is_xl else {"dora": ["--dora", *conv]}
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        batch = {
            "pixels": torch.rand(1, 3, SIDE, SIDE) * 2 - 1,
            "noise": torch.randn(1, 16 if is_flux else 4, SIDE // 8, SIDE // 8),
            "timesteps": torch.tensor([float(TIMESTEP)]),
        }
        save_file(batch, work / "batch", {"captions": json.dumps([CAPTION])})
        for kind, flags in kinds.items():
            lora = work / f"{kind}.safetensors"
            usual = ["--resolution", SIDE, "--steps", 2, "--rank", 4, "--alpha", 2, "--lr", 1e-2]
            lorakiln("train", "--model", args.model, "--data", args.pictures, "--out", lora, *usual, *flags)
            lorakiln("replay", "--model", args.model, "--lora", lora, "--batch", work / "batch", "--out", work / "ours")
            ours = load_file(work / "ours")
            pipe = diffusers.DiffusionPipeline.from_pretrained(args.model, dtype=torch.float32)
            before = predict(pipe, ours["latents"], batch["noise"])
            unused = (merge_with_lycoris if kind == "dora" else load_with_diffusers)(pipe, lora)
            theirs = predict(pipe, ours["latents"], batch["noise"])
            error, effect = (((other - theirs).norm() / theirs.norm()).item() for other in (ours["prediction"], before))
            print(f"{kind}: error {error:.1e}, where the LoRA's effect is {effect:.1e}; {unused} unused", flush=True)
            failed |= not error <= LIMIT < effect or unused != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
