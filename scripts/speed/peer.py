"""PyTorch's side of scripts/speed/compare.py. Each command prints one JSON object.

    peer.py step FAMILY PIXELS    a LoRA step of diffusers and PEFT, with and without gradient checkpointing
    peer.py attention TOKENS      scaled_dot_product_attention, forward and backward, 8 heads of 40
    peer.py load FOLDER           loads the SD 1.5 of random_models.py as a trainer would

A step has rank 16 on the linear layers that lorakiln adapts, f32 adapters under autocast, fused AdamW, clipping, and
cached latents and text. Weights are random, since time and memory do not depend on their values.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from denoisers import adapted_layers, denoiser, inputs, predict


def timed(work: Callable[[], object], gpu: bool) -> dict[str, float]:
    """As `lorakiln bench` does: the median of the last 8 of 11 runs on a GPU, and of 2 of 3 on the CPU."""
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(11 if gpu else 3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": statistics.median(times[3 if gpu else 1 :]), "bytes": peak}


def step(
    family: str, pixels: int, batch: int, blocks: int | None, small: bool, device: str, dtype: torch.dtype
) -> dict[str, Any]:
    """Each setting that fits the card."""
    from peft import LoraConfig

    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            model = denoiser(family, small, blocks).train().requires_grad_(False)
            given = inputs(family, pixels, batch)
    except torch.OutOfMemoryError:
        return {}
    torch.set_default_dtype(torch.float32)
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=list(adapted_layers(family, model))))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in adapters:
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    gpu = device == "cuda"

    def once() -> float:
        with torch.autocast(device, dtype=torch.bfloat16, enabled=gpu):
            prediction = predict(model, given)
        loss = (prediction - torch.randn_like(prediction)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    results = {}
    for setting in ("checkpointing", "plain"):
        (model.disable_gradient_checkpointing if setting == "plain" else model.enable_gradient_checkpointing)()
        try:
            results[setting] = timed(once, gpu)
        except torch.OutOfMemoryError:
            optimizer.zero_grad()
    return results


def attention(tokens: int, device: str, dtype: torch.dtype) -> dict[str, Any]:
    q, k, v, grad = (torch.randn(1, 8, tokens, 40, device=device, dtype=dtype, requires_grad=True) for _ in range(4))

    def once() -> float:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return float(torch.autograd.grad(out, (q, k, v), grad)[2][0, 0, 0, 0].item())

    return {"plain": timed(once, device == "cuda")}


def load(folder: Path, device: str, dtype: torch.dtype) -> dict[str, Any]:
    from diffusers import StableDiffusionPipeline

    start = time.perf_counter()
    StableDiffusionPipeline.from_pretrained(folder, torch_dtype=dtype, safety_checker=None).to(device)
    return {"after_imports": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["step", "attention", "load"])
    parser.add_argument("words", nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--blocks", type=int, help="how many of each kind of a transformer's blocks to keep")
    parser.add_argument("--small", action="store_true", help="a narrow model, for a rehearsal")
    args = parser.parse_args()
    first = args.words[0]
    where = (args.device, torch.bfloat16 if args.device == "cuda" else torch.float32)
    commands: dict[str, Callable[[], dict[str, Any]]] = {
        "step": lambda: step(first, int(args.words[1]), args.batch, args.blocks, args.small, *where),
        "attention": lambda: attention(int(first), *where),
        "load": lambda: load(Path(first), *where),
    }
    print(json.dumps(commands[args.command]()), flush=True)


if __name__ == "__main__":
    main()
