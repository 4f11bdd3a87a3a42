"""The CUDA kernels compute what they should: in their tests, in `doctor`, and in training."""

import json
import math
import shutil
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .lab import ROOT, Check, Figure, Lab, Ran

DOODLE = ROOT / "examples/doodle"
# How far a LoRA may be from the CPU's, as a share of its length. AdamW's first steps take little but
# the sign of each gradient, so rounding moves the weights whose gradient is near zero a long way.
TOLERANCE = {"f16": 0.05, "bf16": 0.15}
# Too little for Doodle's weights to stay on the card.
TIGHT = ["--vram", "20MiB"]


def kernel_tests(lab: Lab, arch: int) -> None:
    # While one thread captures a graph, CUDA lets no other wait.
    command = [lab.programs.kernel_tests, "check::tests::tuned", "--test-threads=1"]
    ran = lab.on_cuda(arch, *command, LORAKILN_TEST_DEVICE="cuda").clean()
    ran.require("ok. 0 passed" not in ran.stdout, "no test has that name")


def doctor(lab: Lab, arch: int, precision: str) -> None:
    lab.on_cuda(arch, lab.programs.lorakiln, "doctor", "--device", "cuda", "--precision", precision).clean()


def few_pictures(lab: Lab) -> Path:
    """Encoding a picture takes the interpreter as long as a step."""
    folder = lab.cache / "pictures"
    if not folder.exists():
        folder.mkdir(parents=True)
        for caption in sorted(DOODLE.glob("subject/*.txt"))[:2]:
            for file in caption.parent.glob(f"{caption.stem}.*"):
                shutil.copy(file, folder)
    return folder


def training_command(lab: Lab, out: Path, *flags: object) -> list[object]:
    config = lab.folder / "exact.toml"
    config.write_text('[saving]\nprecision = "f32"\n')
    inputs = [config, "--model", DOODLE / "model", "--data", few_pictures(lab)]
    # The third step is the first that can be replayed from a recording.
    return [lab.programs.lorakiln, "train", "--json", *inputs, "--out", out, "--resolution", 64, "--steps", 4, *flags]


def learned(path: Path) -> list[float]:
    """The halves of a LoRA that start as zeros."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    places = [one["data_offsets"] for name, one in sorted(json.loads(data[8:start]).items()) if "lora_up" in name]
    return [value for a, b in places for (value,) in struct.iter_unpack("<f", data[start + a : start + b])]


def require_plan(ran: Ran, precision: str, streams: bool) -> None:
    plans = ran.events("plan")
    ran.require(len(plans) == 1, "it had to plan again")
    ran.require(plans[0]["device"].startswith("cuda") and plans[0]["precision"] == precision, "it ran elsewhere")
    ran.require(any("stream their weights" in line for line in plans[0]["description"]) == streams, "a wrong plan")


def training(lab: Lab, arch: int, precision: str, rank: int, streams: bool) -> Iterator[Figure]:
    ours, theirs = lab.folder / "cuda.safetensors", lab.folder / "cpu.safetensors"
    flags = ["--rank", rank, "--device", "cuda", "--precision", precision, *(TIGHT if streams else [])]
    require_plan(lab.on_cuda(arch, *training_command(lab, ours, *flags)).clean(), precision, streams)
    lab.run(*training_command(lab, theirs, "--rank", rank, "--device", "cpu")).clean()
    distance = math.dist(learned(ours), learned(theirs)) / math.hypot(*learned(theirs))
    of = f"sm_{arch}, {precision}, rank {rank}{', streamed' * streams}"
    yield Figure("Distance of Doodle's LoRA from the CPU's", of, distance, most=TOLERANCE[precision])


def checks_of(arch: int, precision: str, with_doctor: bool, runs: list[tuple[int, bool]]) -> Iterator[Check]:
    lane = f"sm_{arch}/{precision}"
    if with_doctor:
        yield Check(f"doctor/{lane}", partial(doctor, arch=arch, precision=precision), lane)
    for rank, streams in runs:
        run = partial(training, arch=arch, precision=precision, rank=rank, streams=streams)
        yield Check(f"training/{lane}/rank-{rank}{'-streamed' * streams}", run, lane)


CHECKS = [
    *checks_of(86, "f16", True, [(8, False), (4, False), (8, True)]),
    *checks_of(86, "bf16", True, [(8, False), (4, True)]),
    *(Check(f"kernels/sm_{arch}", partial(kernel_tests, arch=arch)) for arch in (86, 75)),
    *checks_of(75, "f16", True, [(8, False), (4, True)]),
    # This card only stores bf16. Training's own self-check covers those kernels.
    *checks_of(75, "bf16", False, [(8, False)]),
]
