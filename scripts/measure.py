"""Repeat the memory figures in docs/performance.md. Linux only.

    python scripts/measure.py attention     attention's memory against its length
    python scripts/measure.py budget        a step's time and memory against --ram, on the CPU
    python scripts/measure.py flat          memory over 2,000 steps with mixed buckets

GPU memory is counted from outside, by tests/smallcard, which needs VK_DRIVER_FILES from
scripts/software-vulkan. `flat` needs Pillow.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("LORAKILN", str(ROOT / "target/release/lorakiln"))
MIB = 1 << 20


def on_card(mib: int, *flags: str) -> list[str]:
    return [sys.executable, str(ROOT / "tests/smallcard/smallcard.py"), str(mib), *flags, "--"]


def card_peak(stderr: str) -> float:
    return float(re.findall(r"smallcard: peak ([\d.]+) MiB", stderr)[-1])


def run(*words: object, card: list[str] | None = None) -> tuple[dict[str, Any], str, float]:
    """The last event, all of stderr, and the process's peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen([*(card or []), BINARY, *map(str, words), "--json"], stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(stderr.read())
        return json.loads(stdout.readlines()[-1]), stderr.read(), usage.ru_maxrss / 1024


def attention() -> None:
    print("tokens | tensors, MiB | on the card, MiB | CPU resident, MiB | CPU seconds")
    for tokens in (1024, 2048, 4096, 8192, 16384):
        cpu, _, resident = run("bench", "attention", tokens, "--device", "cpu")
        # Software Vulkan would take an hour over the longest. The first run passes the self-check.
        card = on_card(4096) if tokens == 1024 else on_card(4096, "--skip-kernels")
        _, stderr, _ = run("bench", "attention", tokens, "--precision", "f32", card=card)
        row = [cpu["peak_tensor_bytes"] / MIB, card_peak(stderr), resident, cpu["seconds_per_step"]]
        print(tokens, *(f"{figure:.2f}" for figure in row), sep=" | ", flush=True)


def budget() -> None:
    print("--ram | resident, MiB | seconds a step")
    for ram in ("8GiB", "3GiB", "1536MiB", "640MiB"):
        timing, _, resident = run("bench", "sd15", 512, "--device", "cpu", "--ram", ram)
        print(ram, f"{resident:.0f}", f"{timing['seconds_per_step']:.1f}", sep=" | ", flush=True)


def resident_mib(pid: int) -> float:
    """The resident memory of a process and all its descendants."""
    kibibytes = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for children in lists for child in children.read_text().split()]
    return sum(map(int, kibibytes)) / 1024 + sum(map(resident_mib, children))


def flat() -> None:
    from PIL import Image

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "pictures")
        data.mkdir()
        for index, size in enumerate([(64, 64), (96, 48), (48, 96), (128, 32), (32, 128), (80, 56)]):
            Image.open(ROOT / f"examples/doodle/subject/0{index}.png").resize(size).save(data / f"{index}.png")
        words = ["train", "--model", str(ROOT / "examples/doodle/model"), "--data", str(data), "--caption", "a sks"]
        words += ["--resolution", "32", "--precision", "f32"]
        # The long run on the card makes every allocation and skips the kernels, which would take software Vulkan
        # 20 minutes. One real step first passes the self-check and fills the cache.
        run(*words, "--out", f"{scratch}/first.safetensors", "--steps", 1, card=on_card(24))
        small = on_card(24, "--skip-kernels")
        for name, card, steps in [("vulkan", small, 100), ("vulkan", small, 2000), ("cpu", [], 2000)]:
            line = [*card, BINARY, *words, "--out", f"{scratch}/{name}-{steps}.safetensors", "--steps", str(steps)]
            line += ["--device", name, "--json"]
            with (
                tempfile.TemporaryFile("w+") as stderr,
                subprocess.Popen(line, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
            ):
                for event in map(json.loads, process.stdout or ()):
                    if event["event"] == "step" and event["step"] in (100, 500, 1000, 1500, 1990):
                        print(name, f"step {event['step']}: {resident_mib(process.pid):.0f} MiB resident", flush=True)
                    elif event["event"] in ("plan", "done", "notice"):
                        print(name, {key: value for key, value in event.items() if key != "description"}, flush=True)
                process.wait()
                stderr.seek(0)
                print(stderr.readlines()[-1], end="")


if __name__ == "__main__":
    figures = {"attention": attention, "budget": budget, "flat": flat}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=figures)
    figures[parser.parse_args().figure]()
