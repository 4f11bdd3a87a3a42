"""Time a step at the finest scale of a square picture in PyTorch, and then in lorakiln, on the CPU.

    pip install torch
    python scripts/reference/singan_speed.py 250

Both do the same work: three updates of the critic and three of the generator, with the coarser scales drawn anew
for each of the critic's. PyTorch takes two steps with channels first and two with channels last, and the fastest counts.
"""

import argparse
import json
import math
import os
import subprocess
import time
from pathlib import Path

import torch
from singan_networks import critic_backward, generate, generator_backward, network
from torch import Tensor
from torch.nn import functional

BINARY = os.environ.get("LORAKILN", str(Path(__file__).resolve().parents[2] / "target/release/lorakiln"))
UPDATES = 3


def seconds_per_step(pixels: int, layout: torch.memory_format) -> float:
    steps = math.ceil(math.log(pixels / 25, 4 / 3))
    sides = [round(pixels * (25 / pixels) ** (1 - scale / steps)) for scale in range(steps)] + [pixels]
    widths = [32 << min(scale // 4, 2) for scale in range(steps + 1)]
    *coarser, generator = [network(width, 3).to(memory_format=layout) for width in widths]
    critic = network(widths[-1], 1).to(memory_format=layout)
    of_critic, of_generator = [torch.optim.Adam(net.parameters(), 5e-4, (0.5, 0.999)) for net in (critic, generator)]

    def noise(side: int) -> Tensor:
        return torch.randn(1, 3, side, side).contiguous(memory_format=layout)

    @torch.no_grad()
    def draw_coarse() -> Tensor:
        picture = 0 * noise(sides[0])
        for net, side, finer in zip(coarser, sides, sides[1:], strict=False):
            picture = generate(net, picture + 0.1 * noise(side), picture)
            picture = functional.interpolate(picture, finer, mode="bicubic")
        return picture

    real, fixed = noise(pixels).clamp(-1, 1), draw_coarse()
    times = []
    for _ in range(2):
        start = time.perf_counter()
        own = 0.1 * noise(pixels)
        for _ in range(UPDATES):
            coarse = draw_coarse()
            with torch.no_grad():
                fake = generate(generator, coarse + own, coarse)
            of_critic.zero_grad()
            critic_backward(critic, real, fake, 0.3)
            of_critic.step()
        for _ in range(UPDATES):
            of_generator.zero_grad()
            generator_backward(generator, critic, (coarse + own, coarse), (fixed, fixed), real)
            of_generator.step()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pixels", type=int, nargs="+")
    print("| Finest scale | lorakiln | PyTorch | Ratio |\n|---|---|---|---|")
    for pixels in parser.parse_args().pixels:
        theirs = min(seconds_per_step(pixels, layout) for layout in (torch.contiguous_format, torch.channels_last))
        words = [BINARY, "bench", "singan", str(pixels), "--device", "cpu", "--json"]
        ours = json.loads(subprocess.run(words, capture_output=True, check=True).stdout.splitlines()[-1])
        seconds = ours["seconds_per_step"]
        print(f"| {pixels} px | {seconds:.2f} s | {theirs:.2f} s | {theirs / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
