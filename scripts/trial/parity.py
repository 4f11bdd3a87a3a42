"""One step through `lorakiln replay`: its latents, prediction, loss and every gradient against a reference."""

import json
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .doctor import precisions
from .runner import ROOT, Failed, Json, Once, Trial, Unmeasured

DOODLE = ROOT / "examples/doodle/model"
FIXTURES = ROOT / "tests/fixtures"
# The limits on the relative error of the forward results, and of any one gradient.
LIMITS = {"f32": (3e-4, 2e-3), "f16": (2e-2, 6e-2), "bf16": (1.2e-1, 4e-1)}
# As the tests run the steps that scripts/reference/families.py stored.
STORED = {"sd2": "--clip-skip 2 --max-tokens 150", "sdxl": "--max-tokens 225", "flux": "--max-tokens 24 --t5-mask"}
# Their layers are 8 wide, so rounding does not average out: the CPU's own gradients are off by 4e-2 in f16.
TINY_LIMITS = {"f32": LIMITS["f32"], "f16": (2e-2, 1.2e-1)}
# Each of these folders holds a whole model and its own step. They are 32 wide or more, which is enough for bf16.
WHOLE = ("z-image", "klein", "krea2", "anima", "chroma")
# These are written by widening the tiny model.
WIDENED = ("z-image", "klein", "krea2", "anima")
# Each family, with the precision that it trains in by default.
WIDE = {"sd15": "f16", "sdxl": "f16"} | dict.fromkeys(["flux", *WIDENED], "bf16")


@dataclass
class Step:
    name: str
    model: Path
    lora: Path
    batch: Path
    expected: Path
    flags: str = ""
    is_tiny: bool = False

    @property
    def limits(self) -> dict[str, tuple[float, float]]:
        return TINY_LIMITS if self.is_tiny else LIMITS

    def words(self, out: Path) -> list[object]:
        files = ["--model", self.model, "--lora", self.lora, "--batch", self.batch, "--out", out]
        return ["replay", *files, *self.flags.split()]


def read(file: Path) -> dict[str, Any]:
    """Flat tensors of a safetensors file in f32, with nothing but PyTorch."""
    import torch

    data = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    places = {key: entry["data_offsets"] for key, entry in json.loads(data[8:start]).items() if key != "__metadata__"}
    return {
        key: torch.frombuffer(data, dtype=torch.float32, offset=start + begin, count=(end - begin) // 4)
        for key, (begin, end) in places.items()
    }


def compare(ours: dict[str, Any], theirs: dict[str, Any], limits: tuple[float, float]) -> Json:
    def error(key: str, floor: float) -> float:
        if key not in ours or ours[key].shape != theirs[key].shape:
            return float("inf")
        ratio = (ours[key] - theirs[key]).double().norm() / max(theirs[key].double().norm().item(), floor)
        return float(ratio.nan_to_num(float("inf"), float("inf")))

    gradients = [key for key in theirs if key.endswith(".grad")]
    # Some gradients are zero but for rounding.
    floor = 0.05 * statistics.median(theirs[key].double().norm().item() for key in gradients)
    forward = max((error(key, 0), key) for key in theirs if key not in gradients)
    gradient = max((error(key, floor), key) for key in gradients)
    summary = f"Forward {forward[0]:.1e}, worst of {len(gradients)} gradients {gradient[0]:.1e}"
    for (value, key), limit in zip((forward, gradient), limits, strict=True):
        if value > limit:
            raise Failed(f"{key} is off by more than {limit:.1e}. {summary}")
    return {"summary": summary, "forward": forward[0], "gradient": gradient[0]}


def replay(trial: Trial, step: Step, label: str, backend: str, precision: str) -> Json:
    device = trial.device(backend)
    with trial.scratch() as folder:
        out = folder / "ours.safetensors"
        try:
            events = trial.lorakiln(label, *step.words(out), "--device", device, "--precision", precision, patient=True)
        except Failed as failure:
            if f"has no {precision}" in str(failure):
                raise Unmeasured(f"{device} has no {precision}") from failure
            raise
        result = compare(read(out), read(step.expected), step.limits[precision])
    return result | {"notices": [event["message"] for event in events if event["event"] == "notice"]}


def step_files(folder: Path) -> tuple[Path, Path, Path]:
    return folder / "lora.safetensors", folder / "batch.safetensors", folder / "expected.safetensors"


def stored_steps(folder: Path) -> list[Step]:
    steps = [Step("Doodle", DOODLE, *step_files(FIXTURES / "replay"))]
    for family, flags in STORED.items():
        model = shutil.copytree(FIXTURES / "families" / family, folder / family)
        for part in ("vae", "tokenizer"):
            shutil.copytree(DOODLE / part, model / part)
        files = (model / "lora.safetensors", FIXTURES / "families/batch.safetensors", model / "expected.safetensors")
        steps.append(Step(f"tiny {family}", model, *files, flags, is_tiny=True))
    for family in WHOLE:
        model = FIXTURES / "families" / family
        steps.append(Step(f"tiny {family}", model, *step_files(model)))
    klein = FIXTURES / "families/klein"
    lora, batch, expected = (klein / f"{name}.safetensors" for name in ("lora", "edit-batch", "edit-expected"))
    return [*steps, Step("tiny klein with references", klein, lora, batch, expected)]


def run_stored(trial: Trial) -> None:
    """Against diffusers' stored results. A lane keeps to one backend and precision, whose kernels it compiles."""

    def lane(steps: list[Step], label: str, backend: str, precision: str) -> None:
        for step in (candidate for candidate in steps if precision in candidate.limits):
            name = f"{step.name} against diffusers, {backend}, {precision}"
            trial.measure(name, label, partial(replay, trial, step, label, backend, precision))

    with trial.scratch() as folder:
        steps = stored_steps(folder)
        jobs = [
            partial(lane, steps, label, backend, precision)
            for label in trial.programs
            for precision in precisions(trial)
            for backend in trial.backends
        ]
        trial.side_by_side(jobs, 2 << 30)


def write_model(trial: Trial, family: str, model: Path, *flags: object) -> None:
    small = ["--small"] * trial.rehearse
    script = "widened_models.py" if family in WIDENED else "random_models.py"
    trial.python(f"speed/{script}", family, model, "--device", trial.machine.torch_device, *small, *flags)


def wide_step(trial: Trial, family: str, folder: Path) -> Step:
    """The reference is the CPU's step in f32, which the tests hold to diffusers'."""
    model = folder / family
    flags = "--max-tokens 16" if trial.rehearse and family == "flux" else ""
    # At 64 px SD 1.5's middle block has one query, whose faint gradient f16 cannot resolve.
    small = 128 if family == "sd15" else 64
    write_model(trial, family, model, "--replay", small if trial.rehearse else 512)
    step = Step(family, model, *step_files(model), flags)
    trial.lorakiln("current", *step.words(step.expected), "--device", "cpu", "--precision", "f32", patient=True)
    return step


def run_wide(trial: Trial) -> None:
    """At the published widths, where the kernels take the tiles that real training does."""

    def check(made: Callable[[], Step], label: str, backend: str, precision: str) -> Json:
        trial.device(backend)
        return replay(trial, made(), label, backend, precision)

    with trial.scratch() as folder:
        steps = {family: Once(partial(wide_step, trial, family, folder)) for family in WIDE}
        jobs = [
            partial(
                trial.measure,
                f"{family} at full width against the CPU, {backend}, {precision}",
                label,
                partial(check, steps[family], label, backend, precision),
            )
            for label in trial.programs
            for backend in trial.backends
            for family, usual in WIDE.items()
            for precision in dict.fromkeys([usual, "f16"])
        ]
        trial.side_by_side(jobs, 12 << 30)
