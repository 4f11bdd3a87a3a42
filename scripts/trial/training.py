"""Whole runs: the demo, and SDXL at its real size in the memory of a small card."""

import contextlib
import math
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from .parity import write_model
from .runner import ROOT, Failed, Json, Once, Trial

GIB = 1 << 30
BUDGET = 6 * GIB
# `--vram` leaves out the driver's own memory, which a measured peak includes.
DRIVER_BYTES = GIB


def follow(events: list[Json], device: str) -> Json:
    """A run passes only if it ended where it began, with every loss finite and no step taken twice."""
    steps, plans, notices = (
        [event for event in events if event["event"] == kind] for kind in ("step", "plan", "notice")
    )
    [done] = [event for event in events if event["event"] == "done"]
    found = {
        "losses": [event["loss"] for event in steps],
        "seconds_per_step": statistics.median(event["seconds"] for event in steps),
        "peak_vram_bytes": done["peak_vram_bytes"],
        "planned_vram_bytes": plans[-1]["vram_bytes"],
        "plan": plans[-1]["description"],
        "notices": [event["message"] for event in notices],
    }
    if done["device"] != device:
        raise Failed(f"it ended on {done['device']}", found)
    # The supervisor hides a failed worker from everything but the notices.
    if failures := [notice for notice in found["notices"] if ", from step " in notice]:
        raise Failed(f"it had to recover: {failures[0]}", found)
    if len(steps) != done["steps"] or not all(loss is not None and math.isfinite(loss) for loss in found["losses"]):
        raise Failed("a step is missing, or its loss is not finite", found)
    return found


def demo(trial: Trial, label: str, backend: str) -> Json:
    device = trial.device(backend)
    with trial.scratch() as folder:
        found = follow(trial.lorakiln(label, "demo", "--out", folder, "--device", device, patient=True), device)
        if label == "current":
            shutil.copy(folder / "before-after.png", trial.out / f"demo-{backend}.png")
    first = statistics.mean(found["losses"][:20])
    last = statistics.mean(found["losses"][-50:])
    summary = f"The loss goes from {first:.4f} to {last:.4f}, at {1000 * found['seconds_per_step']:.1f} ms a step"
    if last > 0.8 * first:
        raise Failed(f"it does not learn. {summary}", found)
    return found | {"summary": summary}


def run_demo(trial: Trial) -> None:
    """Its 300 steps are too many for an emulated card, so a rehearsal has them on the CPU."""
    backends = trial.backends
    if trial.rehearse:
        backends = ["cpu"]
        trial.machine.devices["cpu"] = "cpu"
    jobs = [
        partial(trial.measure, f"demo, {backend}", label, partial(demo, trial, label, backend))
        for label in trial.programs
        for backend in backends
    ]
    trial.side_by_side(jobs, 2 * GIB)


@contextlib.contextmanager
def watching_memory(device: str) -> Iterator[list[int]]:
    """Afterwards the list has the bytes in use on the card, ten times a second, if nvidia-smi is there."""
    used: list[int] = []
    if not shutil.which("nvidia-smi"):
        yield used
        return
    index = device.partition(":")[2] or "0"
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={index}"]
    before = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False).stdout
    with tempfile.TemporaryFile("w+") as lines:
        with subprocess.Popen([*query, "--loop-ms=100"], stdout=lines, stderr=subprocess.DEVNULL) as watcher:
            try:
                yield used
            finally:
                watcher.terminate()
        lines.seek(0)
        used += [int(line) << 20 for line in [before, *lines] if line.strip().isdigit()]


def sdxl(trial: Trial, model: Callable[[], Path], label: str, backend: str) -> Json:
    device = trial.device(backend)
    pixels, steps = (32, 2) if trial.rehearse else (1024, 12)
    flags = f"--resolution {pixels} --steps {steps} --vram {BUDGET // GIB}GiB --device {device} --fallback stop"
    # One picture after the last step, so that drawing and decoding must fit too.
    prompts = ["--set", "samples.skip_first=true", "--set", "samples.prompts=[{prompt='a sks', steps=2}]"]
    inputs = ["--model", model(), "--data", ROOT / "examples/doodle/subject"]
    with trial.scratch() as folder, watching_memory(trial.machine.devices.get("cuda", "cuda")) as used:
        out = ["--out", folder / "lora.safetensors"]
        found = follow(trial.lorakiln(label, "train", *inputs, *out, *flags.split(), *prompts), device)
        if not list(folder.glob("lora-samples/*.png")):
            raise Failed("it drew no sample picture", found)
    peak = found["peak_vram_bytes"]
    outside = max(used) - used[0] if len(used) > 1 else None
    summary = f"{found['seconds_per_step']:.3f} s a step, {found['planned_vram_bytes'] / GIB:.2f} GiB planned"
    summary += f", and with the driver's a peak of {peak / GIB:.2f} GiB"
    summary += "" if outside is None else f", or {outside / GIB:.2f} GiB by nvidia-smi"
    if found["planned_vram_bytes"] > BUDGET or max(peak, outside or 0) > BUDGET + DRIVER_BYTES:
        raise Failed(f"it went over its budget. {summary}", found)
    return found | {"summary": summary, "outside_peak_bytes": outside}


def run_sdxl(trial: Trial) -> None:
    def write(model: Path) -> Path:
        write_model(trial, "sdxl", model)
        return model

    with trial.scratch() as folder:
        model = Once(partial(write, folder / "model"))
        for label in trial.programs:
            for backend in trial.backends:
                trial.measure(f"SDXL under --vram 6GiB, {backend}", label, partial(sdxl, trial, model, label, backend))
