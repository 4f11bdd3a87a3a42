"""Try lorakiln on this machine's card, beside its PyTorch. No network is used.

    python3 gpu-trial.pyz                  every part, and then the report
    python3 gpu-trial.pyz doctor kernels   these parts alone
    python3 gpu-trial.pyz report           the tables of all that has been measured

Each measurement is added to results.jsonl as it ends, and is not repeated once it has succeeded. The exit status is 1
if something failed, apart from the baseline. A missed target is no failure.
"""

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from . import doctor, machine, parity, report, timing, training
from .runner import ROOT, Trial, read_records

PARTS = {
    "doctor": doctor.run,
    "parity": parity.run_stored,
    "parity-wide": parity.run_wide,
    "demo": training.run_demo,
    "sdxl": training.run_sdxl,
    "kernels": timing.run_kernels,
    "steps-cuda": timing.run_cuda_steps,
    "steps-flux": timing.run_flux_step,
    "steps-transformers": timing.run_transformer_steps,
    "steps-vulkan": timing.run_vulkan_steps,
    "start-up": timing.run_start_up,
}
NAMES = [*PARTS, "report"]


def arguments() -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=", ".join(NAMES))
    add("--out", type=Path, default=Path("gpu-trial-results"), help="the folder for the results (%(default)s)")
    add("--work", type=Path, help="where the bundle is unpacked, and models are written (~/.cache/lorakiln-trial)")
    add("--device", action="append", choices=["cuda", "vulkan", "cpu"], help="may be repeated (cuda and vulkan)")
    add("--no-baseline", action="store_true", help="leave out the earlier build, if the bundle has one")
    add("--seconds", type=float, default=540, help="the deadline of each part (%(default)s)")
    add("--total-seconds", type=float, default=float("inf"), help="that of all the parts together")
    add("--results", type=Path, action="append", default=[], help="another results.jsonl to report on too")
    add("--rehearse", action="store_true", help="tiny sizes, software devices, and PyTorch on the CPU")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in NAMES]:
        parser.error(f"`{unknown[0]}` is not a part; they are {', '.join(NAMES)}")
    if absent := [file for file in args.results if not file.is_file()]:
        parser.error(f"`{absent[0]}` is not a file")
    return args


def run_parts(args: argparse.Namespace, names: list[str]) -> int:
    """The number of failures."""
    has_baseline = (ROOT / "programs/baseline").exists() and not args.no_baseline
    backends = list(dict.fromkeys(args.device or ["cuda", "vulkan"]))
    trial = Trial(args.out.resolve(), ["current", *["baseline"] * has_baseline], backends, args.rehearse)
    began = time.monotonic()
    end = began + args.total_seconds
    for name, part in [("machine", machine.find), *((name, PARTS[name]) for name in names)]:
        trial.begin(name, min(began + args.seconds, end) - time.monotonic())
        try:
            part(trial)
        except Exception as error:
            trial.append("log.txt", traceback.format_exc())
            trial.record(name, "current", "failed", f"{type(error).__name__}: {error}", None, time.monotonic() - began)
        # Finding the card counts towards the first part.
        began = began if name == "machine" else time.monotonic()
        (trial.out / "report.md").write_text(report.text(trial.records), "utf-8")
    return trial.failures


def main() -> None:
    args = arguments()
    # So that the commands under way are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = [part for part in args.parts or NAMES if part != "report"]
    try:
        failures = run_parts(args, names) if names else 0
    except KeyboardInterrupt:
        sys.exit(130)
    if "report" in (args.parts or NAMES):
        text = report.text(
            [record for file in [*args.results, args.out / "results.jsonl"] for record in read_records(file)]
        )
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "report.md").write_text(text, "utf-8")
        print(f"\n{text}", end="")
    sys.exit(1 if failures else 0)
