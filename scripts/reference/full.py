"""Write tests/fixtures/replay/full.safetensors: ten steps of AdamW on all of Doodle's UNet and text encoder.

pip install torch diffusers transformers safetensors
python scripts/reference/full.py
"""

import torch
from diffusers import DiffusionPipeline
from doodle import ROOT, step
from safetensors.torch import load_file, save_file


def main() -> None:
    folder = ROOT / "tests/fixtures/replay"
    batch = {key: value.float() for key, value in load_file(folder / "batch.safetensors").items()}
    pipe = DiffusionPipeline.from_pretrained(ROOT / "examples/doodle/model", dtype=torch.float32)
    pipe.vae.requires_grad_(False)
    weights = [weight for part in (pipe.unet, pipe.text_encoder) for _, weight in sorted(part.named_parameters())]
    first = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.AdamW(weights, 1e-4)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = step(pipe, batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        losses.append(loss.item())
    changes = [
        (now - then).flatten()[torch.arange(8) * now.numel() // 8] for now, then in zip(weights, first, strict=True)
    ]
    save_file({"losses": torch.tensor(losses), "changes": torch.cat(changes).detach()}, folder / "full.safetensors")


if __name__ == "__main__":
    main()
