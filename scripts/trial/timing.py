"""lorakiln's kernels and whole steps, and PyTorch on the same work. Nothing here runs beside anything else."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from rows import ROWS, Row

from .parity import WIDENED
from .runner import PYTORCH, Failed, Json, Trial, Unmeasured

PORTABLE = Row("sdxl 1024", "vulkan", 0)
PORTABLE_NAME = "sdxl 1024 without matrix units, vulkan"
START_UP_NAME = "start-up, cuda"


def torch_device(trial: Trial) -> str:
    if not trial.rehearse and trial.machine.torch_device != "cuda":
        raise Unmeasured("PyTorch has no CUDA device")
    return trial.machine.torch_device


def time_kernels(trial: Trial, backend: str) -> list[Json]:
    # A baseline may not have this flag, so only the current build is asked.
    flags = ["--device", trial.device(backend), "--precision", "f16", *["--small"] * trial.rehearse]
    return trial.lorakiln("current", "bench", "--kernels", *flags)


def peer_kernels(trial: Trial, lines: list[Json]) -> list[Json]:
    with trial.scratch() as folder:
        (folder / "lines").write_text("".join(json.dumps(line) + "\n" for line in lines))
        timed = trial.python("speed/peer_kernels.py", folder / "lines", "--device", torch_device(trial))
    if wrong := [line for line in timed if "error" in line]:
        raise Failed(f"{wrong[0]['kernel']} {wrong[0]['shape']}: {wrong[0]['error']}", timed)
    return timed


def run_kernels(trial: Trial) -> None:
    for backend in trial.backends:
        found = trial.measure(f"kernels, {backend}", "current", partial(time_kernels, trial, backend))
        if lines := [line for line in found or () if "kernel" in line]:
            trial.measure(f"kernels, {backend}", PYTORCH, partial(peer_kernels, trial, lines))


def time_step(trial: Trial, label: str, row: Row, variables: Json | None = None) -> Json:
    words = [*row.bench.split(), *row.flags.split()]
    if trial.rehearse:
        # `bench` has no narrow models. Its attention takes the same flags, and gives the same fields.
        words[:2] = ["attention", "16"]
    return trial.lorakiln(label, "bench", *words, "--device", trial.device(row.device), variables=variables)[-1]


def peer_step(trial: Trial, row: Row) -> Json:
    words = row.peer.split()
    if trial.rehearse:
        words = ["64" if word in ("512", "1024", "4096") else word for word in words] + ["--small"]
    return trial.python("speed/peer.py", *words, "--device", torch_device(trial))[-1]


def run_rows(trial: Trial, wanted: Callable[[Row], bool], portable: bool = False) -> None:
    """The baseline is last, so it is what a deadline cuts off."""
    rows = [row for row in ROWS if row.device in trial.backends and wanted(row)]
    for label in trial.programs:
        for row in rows:
            trial.measure(row.name, label, partial(time_step, trial, label, row))
            if label == trial.programs[0] and row.device in trial.machine.devices:
                trial.measure(row.peer, PYTORCH, partial(peer_step, trial, row))
        if portable and PORTABLE.device in trial.backends:
            without_units = {"LORAKILN_MATRIX_UNITS": "off"}
            trial.measure(PORTABLE_NAME, label, partial(time_step, trial, label, PORTABLE, without_units))


def run_cuda_steps(trial: Trial) -> None:
    run_rows(trial, lambda row: row.device == "cuda" and not row.bench.startswith(("flux", *WIDENED)))


def run_flux_step(trial: Trial) -> None:
    run_rows(trial, lambda row: "flux" in row.bench)


def run_transformer_steps(trial: Trial) -> None:
    run_rows(trial, lambda row: row.device == "cuda" and row.bench.startswith(WIDENED))


def run_vulkan_steps(trial: Trial) -> None:
    run_rows(trial, lambda row: row.device == "vulkan", portable=True)


def start_up(trial: Trial, label: str) -> Any:
    flags = ["--device", trial.device("cuda"), "--peer-device", torch_device(trial), *["--small"] * trial.rehearse]
    variables = trial.environment(label)
    return trial.python("speed/start_up.py", trial.program(label), *flags, patient=True, variables=variables)[-1]


def run_start_up(trial: Trial) -> None:
    for label in trial.programs if "cuda" in trial.backends else ():
        trial.measure(START_UP_NAME, label, partial(start_up, trial, label))
