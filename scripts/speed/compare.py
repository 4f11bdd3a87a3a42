"""Measure lorakiln against PyTorch on this machine, and print the table in docs/performance.md.

    pip install torch diffusers peft transformers accelerate
    python scripts/speed/compare.py [WORD ...]

With words, only the rows that contain one of them run. A row whose device is missing is marked unmeasured.
The breakdown of each row that misses its target follows the table.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("LORAKILN", str(ROOT / "target/release/lorakiln"))
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
GIB = 1 << 30


@dataclass
class Row:
    bench: str
    device: str
    target: float
    flags: str = ""
    # Otherwise PyTorch's faster setting counts.
    checkpointing: bool = False


ROWS = [
    Row("sd15 512", "cuda", 1.5),
    Row("sdxl 1024", "cuda", 1.5),
    Row("sdxl 1024", "cuda", 1.0, "--vram 3GiB", checkpointing=True),
    Row("sdxl 1024 --batch 4", "cuda", 0.8),
    Row("flux 1024", "cuda", 0.7, checkpointing=True),
    Row("sd15 512", "vulkan", 1.0),
    Row("sdxl 1024", "vulkan", 1.0),
    Row("sdxl 1024", "vulkan", 0.7, "--vram 6GiB", checkpointing=True),
    Row("attention 4096", "cuda", 0.5),
    Row("sd15 512", "cpu", 1.2),
]


def objects(*words: str, **environment: str) -> list[dict[str, Any]]:
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


@functools.cache
def peer(words: str) -> dict[str, Any]:
    return objects(*PEER, *words.split())[-1]


def show(name: str, ours: str, theirs: str, ratio: float, target: float) -> None:
    verdict = "" if ratio >= target else ", missed"
    print(f"| {name} | {ours} | {theirs} | {ratio:.2f}{verdict} | {target} |", flush=True)


def speed(name: str, row: Row) -> dict[str, Any] | None:
    """Returns what `bench` said if the target was missed."""
    ours = objects(BINARY, "bench", *row.bench.split(), *row.flags.split(), "--device", row.device, "--json")[-1]
    command = row.bench if row.bench.startswith("attention") else f"step {row.bench}"
    settings = peer(f"{command} --device {'cpu' if row.device == 'cpu' else 'cuda'}")
    theirs = settings["checkpointing"] if row.checkpointing else min(settings.values(), key=lambda own: own["seconds"])
    seconds, memory = ours["seconds_per_step"], ours["peak_vram_bytes"] or ours["peak_tensor_bytes"]
    ratio = theirs["seconds"] / seconds
    cells = (f"{seconds:.3f} s, {memory / GIB:.2f} GiB", f"{theirs['seconds']:.3f} s, {theirs['bytes'] / GIB:.2f} GiB")
    show(name, *cells, ratio, row.target)
    return None if ratio >= row.target else ours


def portable(peak: float) -> None:
    words = [BINARY, "bench", "sdxl", "1024", "--device", "vulkan", "--json"]
    ours = objects(*words, LORAKILN_MATRIX_UNITS="off")[-1]
    rate = ours["flops"] / ours["seconds_per_step"] / 1e12
    show("sdxl 1024, portable", f"{rate:.1f} TFLOP/s", f"a peak of {peak} TFLOP/s", rate / peak, 0.35)


def until_first_step(words: list[str]) -> float:
    """The seconds from the command to the start of its first step."""
    start, found = time.perf_counter(), None
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        for event in map(json.loads, process.stdout or ()):
            if event["event"] == "step":
                found = time.perf_counter() - start - float(event["seconds"])
    return found or sys.exit(f"{' '.join(words)} took no step")


def start_up(device: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, data = f"{scratch}/model", Path(scratch, "pictures")
        peer(f"write {model}")
        data.mkdir()
        (data / "0.png").write_bytes((ROOT / "examples/doodle/subject/00.png").read_bytes())
        train = [BINARY, "train", "--model", model, "--data", str(data), "--caption", "a sks", "--steps", "1"]
        for run in ("first", "second"):
            ours = until_first_step([*train, "--out", f"{scratch}/{run}.safetensors", "--device", device, "--json"])
            start = time.perf_counter()
            loaded = objects(*PEER, "load", model, "--device", device)[-1]
            theirs = time.perf_counter() - start
    cell = f"{theirs:.2f} s, {loaded['after_imports']:.2f} s of them after its imports"
    show(f"start-up, {device}", f"{ours:.2f} s", cell, theirs / ours, 2.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--peak", type=float, help="the card's f32 peak in TFLOP/s, for the portable row")
    args = parser.parse_args()
    listed = objects(BINARY, "devices", "--json")
    real = {own["device"] for own in listed if own["kind"] != "software" and not own["problem"]}
    missed = {}

    def runs(name: str, target: float, possible: bool) -> bool:
        wanted = any(word in name for word in args.words)
        if wanted and not possible:
            print(f"| {name} | | | unmeasured | {target} |")
        return wanted and possible

    print("| Work | lorakiln | PyTorch | Ratio | Target |\n|---|---|---|---|---|")
    for row in ROWS:
        name = f"{row.bench} {row.flags}".strip() + f", {row.device}"
        if runs(name, row.target, row.device == "cpu" or {row.device, "cuda"} <= real):
            missed[name] = speed(name, row)
    if runs("sdxl 1024, portable", 0.35, "vulkan" in real and args.peak is not None):
        portable(args.peak)
    if runs("start-up", 2.0, possible=True):
        start_up("cuda" if "cuda" in real else "cpu")
    for name, timing in missed.items():
        if timing:
            print(f"\n{name}: {timing['idle_seconds']:.4f} s idle", *map(json.dumps, timing["breakdown"]), sep="\n")


if __name__ == "__main__":
    main()
