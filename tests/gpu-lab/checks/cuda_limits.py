"""The limits on what NVIDIA's assembler makes of the heavy kernels, and on a step's launches."""

import csv
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .heavy import GROUPS, kernels_of
from .lab import HERE, Check, Figure, Lab

FITS_TWICE = ["matmul", "convolution", "attention-64"]
# By the last word of a kernel's kind.
INSTRUCTIONS_AN_MMA = {"matmul": 6, "convolution": 9, "forward": 8, "backward": 12}
BARRIERS = 3
LAUNCHES = 4000


def table(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(text.splitlines(), delimiter="\t"))


def assemble(lab: Lab, arch: str, files: list[Path], with_loop: bool) -> list[dict[str, int]]:
    flags = [] if with_loop else ["--no-loop"]
    rows = table(lab.run(sys.executable, HERE / "cuda/sass.py", *flags, arch, *files).clean().stdout)
    return [{name: int(value) for name, value in row.items() if name != "kernel"} for row in rows]


def loop_figures(group: str, kind: str, kernels: list[dict[str, int]]) -> Iterator[Figure]:
    blocks = min(one["blocks/SM"] for one in kernels)
    yield Figure("Cubes on one sm_86 SM", kind, blocks, least=2 if group in FITS_TWICE else None)
    if group in ("narrow", "vae"):
        return
    ratio = max(one["loop"] / one["HMMA"] if one["HMMA"] else math.inf for one in kernels)
    yield Figure("Instructions for each HMMA, sm_86", kind, ratio, most=INSTRUCTIONS_AN_MMA[kind.split()[-1]])
    if group.startswith("attention"):
        yield Figure("Barriers in the loop, CUDA", kind, max(one["BAR"] for one in kernels), most=BARRIERS)


def assembly(lab: Lab, arch: int, dtype: str) -> Iterator[Figure]:
    spilled, with_loop = {}, (arch, dtype) == (86, "f16")
    for group in GROUPS:
        folder = lab.folder / group
        lab.on_cuda(arch, lab.programs.shapes, "cuda", dtype, group, GPU_LAB_SKIP=1, GPU_LAB_KEEP=folder).clean()
        for kind, files in kernels_of(group, folder, ".ptx").items():
            kernels = assemble(lab, "90a" if arch == 90 else str(arch), files, with_loop)
            spilled[kind] = max(one["spilled"] for one in kernels)
            if with_loop:
                yield from loop_figures(group, kind, kernels)
    for kind, count in ({kind: count for kind, count in spilled.items() if count} or {"all": 0}).items():
        yield Figure(f"Bytes spilled, sm_{arch}", f"{kind}, {dtype}", count, most=0)


def launches(lab: Lab) -> Iterator[Figure]:
    bench = [lab.programs.lorakiln, "bench", "sdxl", 1024, "--device", "cuda", "--precision", "f16"]
    ran = lab.on_cuda(86, sys.executable, HERE / "cuda/steps.py", *bench, LORAKILN_EXTRAS="off").clean()
    ran.require(ran.stdout, "no step came again and again")
    [step] = table(ran.stdout)
    ran.require(step["graphs"] == "0", "the step was recorded")
    yield Figure("Launches in a step, before recording", "SDXL at 1024 px", int(step["launches"]), most=LAUNCHES)


CHECKS = [
    Check("launches", launches, "sm_86/f16"),
    *(
        Check(f"assembly/sm_{arch}/{dtype}", partial(assembly, arch=arch, dtype=dtype))
        for arch in (86, 90)
        for dtype in ("f16", "bf16")
    ),
]
