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
from pathlib import Path
from typing import Any

from rows import PORTABLE_TARGET, ROWS, START_UP_TARGET, Row

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("LORAKILN", str(ROOT / "target/release/lorakiln"))
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
GIB = 1 << 30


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
    theirs = row.counted(peer(f"{row.peer} --device {'cpu' if row.device == 'cpu' else 'cuda'}"))
    seconds = ours["seconds_per_step"]
    memory = ours["peak_vram_bytes"] or ours["peak_tensor_bytes"]
    if not theirs:
        print(f"| {name} | {seconds:.3f} s, {memory / GIB:.2f} GiB | out of memory | unmeasured | {row.target} |")
        return None
    ratio = theirs["seconds"] / seconds
    cells = (f"{seconds:.3f} s, {memory / GIB:.2f} GiB", f"{theirs['seconds']:.3f} s, {theirs['bytes'] / GIB:.2f} GiB")
    show(name, *cells, ratio, row.target)
    return None if ratio >= row.target else ours


def portable(peak: float) -> None:
    words = [BINARY, "bench", "sdxl", "1024", "--device", "vulkan", "--json"]
    ours = objects(*words, LORAKILN_MATRIX_UNITS="off")[-1]
    rate = ours["flops"] / ours["seconds_per_step"] / 1e12
    show("sdxl 1024, portable", f"{rate:.1f} TFLOP/s", f"a peak of {peak} TFLOP/s", rate / peak, PORTABLE_TARGET)


def start_up(device: str) -> None:
    script = str(Path(__file__).with_name("start_up.py"))
    found = objects(sys.executable, script, BINARY, "--device", device, "--peer-device", device)[-1]
    ours = found["lorakiln"]
    theirs = found["pytorch"]
    cell = f"{theirs:.2f} s, {found['after_imports']:.2f} s of them after its imports"
    show(f"start-up, {device}", f"{ours:.2f} s", cell, theirs / ours, START_UP_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--peak", type=float, help="the card's f32 peak in TFLOP/s, for the portable row")
    args = parser.parse_args()
    listed = objects(BINARY, "devices", "--json")
    real = {entry["device"] for entry in listed if entry["kind"] != "software" and not entry["problem"]}
    missed = {}

    def runs(name: str, target: float, possible: bool) -> bool:
        wanted = any(word in name for word in args.words)
        if wanted and not possible:
            print(f"| {name} | | | unmeasured | {target} |")
        return wanted and possible

    print("| Work | lorakiln | PyTorch | Ratio | Target |\n|---|---|---|---|---|")
    for row in ROWS:
        if runs(row.name, row.target, row.device == "cpu" or {row.device, "cuda"} <= real):
            missed[row.name] = speed(row.name, row)
    if runs("sdxl 1024, portable", PORTABLE_TARGET, "vulkan" in real and args.peak is not None):
        portable(args.peak)
    if runs("start-up", START_UP_TARGET, possible=True):
        start_up("cuda" if "cuda" in real else "cpu")
    for name, timing in missed.items():
        if timing:
            print(f"\n{name}: {timing['idle_seconds']:.4f} s idle", *map(json.dumps, timing["breakdown"]), sep="\n")


if __name__ == "__main__":
    main()
