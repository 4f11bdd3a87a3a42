"""The peer of `lorakiln bench sd15`: one LoRA training step of diffusers and PEFT at full size.

Weights are random, since time and memory do not depend on their values. Latents and text
embeddings count as cached. Rank 16 on every linear layer of the transformer blocks, f32 adapters
under autocast, fused AdamW, gradient clipping, PyTorch's fastest attention.

    pip install torch diffusers peft
    python scripts/torch_step.py 512 --device cpu
"""

import argparse
import resource
import statistics
import time

import torch
from diffusers import UNet2DConditionModel
from peft import LoraConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pixels", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    dtype = torch.bfloat16 if gpu else torch.float32

    # In all else, diffusers' defaults are Stable Diffusion 1's sizes.
    model = UNet2DConditionModel(cross_attention_dim=768).to(args.device, dtype).train().requires_grad_(False)
    targets = [
        name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and "attentions" in name
    ]
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in adapters:
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    latents = torch.randn(args.batch, 4, args.pixels // 8, args.pixels // 8, device=args.device, dtype=dtype)
    text = torch.randn(args.batch, 77, 768, device=args.device, dtype=dtype)
    timestep = torch.tensor([500], device=args.device)

    for checkpointing in (True, False):
        (model.enable_gradient_checkpointing if checkpointing else model.disable_gradient_checkpointing)()
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        times = []
        for _ in range(11 if gpu else 3):
            start = time.perf_counter()
            with torch.autocast(args.device, dtype=torch.bfloat16, enabled=gpu):
                prediction = model(latents, timestep, text).sample.float()
            loss = (prediction - torch.randn_like(prediction)).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(adapters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            times.append(time.perf_counter() - start)
        peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seconds = statistics.median(times[3 if gpu else 1 :])
        print(f"checkpointing={checkpointing}: {seconds:.3f} s a step, peak {peak / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
