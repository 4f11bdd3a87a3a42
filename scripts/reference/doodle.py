"""Write the batch, the LoRA and diffusers' results that the test of `replay` compares with.

    pip install torch diffusers transformers safetensors
    python scripts/reference/doodle.py

The latents are 9 by 13, so that every level of the UNet has an odd side.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiffusionPipeline
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[2]
CAPTIONS = ["a red star on a blue background", "Zoë's  café, (3pm)"]
RANK = 1
ALPHA = 0.5
Tensors = dict[str, torch.Tensor]


def rounded(values: torch.Tensor) -> torch.Tensor:
    """Inputs are stored in f16, to keep the files small."""
    return values.half().float()


def adapt(layer: torch.nn.Module, name: str) -> Tensors:
    outputs, inputs, *kernel = layer.weight.shape
    down = rounded(torch.randn(RANK, inputs, *kernel) / inputs**0.5).requires_grad_()
    up = rounded(0.2 * torch.randn(outputs, RANK, *kernel)).requires_grad_()
    apply = F.conv2d if kernel else F.linear
    layer.register_forward_hook(lambda _, x, y: y + ALPHA / RANK * apply(apply(x[0], down), up))
    return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(ALPHA)}


def step(pipe: Any, batch: Tensors) -> Tensors:
    latents = pipe.vae.encode(batch["pixels"]).latent_dist.mean * pipe.vae.config.scaling_factor
    text, _ = pipe.encode_prompt(CAPTIONS, "cpu", 1, False)
    schedule = DDPMScheduler.from_config(pipe.scheduler.config)
    noisy = schedule.add_noise(latents, batch["noise"], batch["timesteps"].long())
    prediction = pipe.unet(noisy, batch["timesteps"], text).sample
    return {"latents": latents, "prediction": prediction, "loss": F.mse_loss(prediction, batch["noise"])}


def main() -> None:
    torch.manual_seed(0)
    pipe = DiffusionPipeline.from_pretrained(ROOT / "examples/doodle/model", dtype=torch.float32)
    lora: Tensors = {}
    for name, layer in pipe.unet.named_modules():
        if "attentions" in name and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            lora |= adapt(layer, "lora_unet_" + name.replace(".", "_"))
    batch = {
        "pixels": rounded(F.interpolate(torch.rand(2, 3, 5, 7) * 2 - 1, (72, 104))),
        "noise": rounded(torch.randn(2, 4, 9, 13)),
        "timesteps": torch.tensor([37.0, 801.0]),
    }
    expected = step(pipe, batch)
    expected["loss"].backward()
    expected |= {f"{key}.grad": value.grad for key, value in lora.items() if value.grad is not None}

    folder = ROOT / "tests/fixtures/replay"
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensors, dtype in [
        ("batch", batch, torch.half),
        ("lora", lora, torch.half),
        ("expected", expected, torch.float),
    ]:
        stored = {key: value.detach().to(dtype).contiguous() for key, value in tensors.items()}
        save_file(stored, folder / f"{name}.safetensors", {"captions": json.dumps(CAPTIONS)})


if __name__ == "__main__":
    main()
