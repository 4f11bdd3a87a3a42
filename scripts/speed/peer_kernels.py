"""Time PyTorch on the shapes that `lorakiln bench --kernels --json` timed, and print one JSON object for each.

    lorakiln bench --kernels --json > kernels.jsonl
    python scripts/speed/peer_kernels.py kernels.jsonl

Matmul is cuBLAS's, convolution cuDNN's with channels last, and attention FlashAttention-2 where the card has it.
Copies are to and from pinned memory. The time is the card's alone: it is kept busy while the host queues the calls.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CALLS = 10
ROUNDS = 7
# About 10 ms, in which the host queues a round's calls.
HEAD_START_CYCLES = 20_000_000
# What does the work, and one call of it.
Work = tuple[str, Callable[[], object]]


def matmul(shape: list[int], backward: bool, **where: Any) -> Work:
    rows, depth, columns = shape
    x = torch.randn(rows, depth, **where)
    weight = torch.randn((depth, columns) if backward else (columns, depth), **where) / depth**0.5
    return "matmul", (lambda: x @ weight) if backward else (lambda: F.linear(x, weight))


def convolution(shape: list[int], backward: bool, **where: Any) -> Work:
    batch, height, width, inputs, outputs = shape
    x, grad, weight = (
        torch.randn(dims, **where).contiguous(memory_format=torch.channels_last)
        for dims in [(batch, inputs, height, width), (batch, outputs, height, width), (outputs, inputs, 3, 3)]
    )
    weight /= (9 * inputs) ** 0.5
    if not backward:
        return "convolution", lambda: F.conv2d(x, weight, padding=1)
    y = F.conv2d(x.requires_grad_(), weight, padding=1)
    return "convolution", lambda: torch.autograd.grad(y, x, grad, retain_graph=True)


def attention(shape: list[int], backward: bool, **where: Any) -> Work:
    batch, heads, tokens, size = shape
    q, k, v, grad = (torch.randn(batch, tokens, heads, size, **where).transpose(1, 2) for _ in range(4))
    # With gradients on, it keeps what the backward pass needs, as lorakiln does.
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

    def attend(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs)

    name = "FlashAttention-2"
    backend = SDPBackend.FLASH_ATTENTION
    try:
        out = attend(backend)
    except RuntimeError:
        # Cards before Ampere, f32, and heads above 256.
        name = "memory-efficient attention"
        backend = SDPBackend.EFFICIENT_ATTENTION
        out = attend(backend)
    if backward:
        return name, lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)
    return name, lambda: attend(backend)


def copy(size: int, download: bool, device: str) -> Work:
    there = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    here = torch.empty(size, dtype=torch.uint8, pin_memory=device == "cuda").copy_(there)
    to, source = (here, there) if download else (there, here)
    return "pinned copy", lambda: to.copy_(source, non_blocking=True)


def prepare(kernel: str, shape: list[int], precision: str, device: str) -> Work | None:
    if kernel in ("upload", "download", "streaming"):
        return copy(shape[0], kernel == "download", device)
    makers = {"matmul": matmul, "convolution": convolution, "attention": attention}
    maker = makers.get(kernel.removesuffix("_gradient").removesuffix("_input"))
    return maker(shape, kernel.endswith("_gradient"), device=device, dtype=DTYPES[precision]) if maker else None


def one_round(call: Callable[[], object], device: str) -> float:
    if device != "cuda":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    # lorakiln's f32 never uses TF32, which PyTorch's convolutions would.
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    lines = map(json.loads, args.lines.read_text().splitlines())
    for kernel, shape, precision in dict.fromkeys(
        (line["kernel"], (*line["shape"],), line["precision"]) for line in lines
    ):
        result: dict[str, Any] = {"kernel": kernel, "shape": shape, "precision": precision}
        try:
            if not (work := prepare(kernel, list(shape), precision, args.device)):
                continue
            # The first two rounds load the kernels and choose among them.
            times = [one_round(work[1], args.device) for _ in range(2 + ROUNDS)][2:]
            result |= {"path": work[0], "seconds": statistics.median(times)}
        except RuntimeError as error:
            result["error"] = str(error).splitlines()[0]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
