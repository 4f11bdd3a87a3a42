"""Runs the laboratory's checks side by side, and prints their figures."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import computing, controls, cuda_limits, vulkan_limits
from .lab import HERE, Check, Failure, Figure, Lab, Programs

CHECKS = [*computing.CHECKS, *controls.CHECKS, *cuda_limits.CHECKS, *vulkan_limits.CHECKS]


def attempt(check: Check, programs: Programs, folder: Path) -> tuple[bool, list[Figure]]:
    lab = Lab(programs, folder / check.name, folder / "caches" / (check.lane or check.name))
    start = time.monotonic()
    lab.folder.mkdir(parents=True)
    figures: list[Figure] = []
    try:
        figures.extend(check.run(lab) or ())
        trouble = "\n".join(f"{one.what}, {one.of}: {one.value:.4g}" for one in figures if not one.holds())
    except Failure as failure:
        trouble = str(failure)
    except Exception:
        trouble = traceback.format_exc()
    line = f"{'FAILED' if trouble else 'ok':6} {check.name:34} {time.monotonic() - start:4.0f} s"
    print("\n       ".join([line, *trouble.splitlines()]), flush=True)
    return not trouble, figures


def print_table(figures: list[Figure]) -> None:
    rows = [["Figure", "Of", "Found", "Limit", ""]]
    for one in sorted(figures, key=lambda one: one.what):
        limit = f"<= {one.most:g}" if one.most is not None else f">= {one.least:g}" if one.least is not None else ""
        rows.append([one.what, one.of, f"{one.value:.4g}", limit, "" if one.holds() else "MISSED"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def run_all(checks: list[Check], programs: Programs, folder: Path, jobs: int) -> bool:
    lanes: dict[str, list[Check]] = {}
    for check in checks:
        lanes.setdefault(check.lane or check.name, []).append(check)
    with ThreadPoolExecutor(jobs) as pool:
        by_lane = pool.map(lambda lane: [attempt(check, programs, folder) for check in lane], lanes.values())
        results = [result for lane in by_lane for result in lane]
    if figures := [figure for _, figures in results for figure in figures]:
        print_table(figures)
    passed = sum(holds for holds, _ in results)
    print(f"\n{passed} of {len(results)} checks passed.")
    return passed == len(results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/gpu-lab/run", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only the checks whose names start so")
    parser.add_argument("--list", action="store_true", help="print the checks' names")
    parser.add_argument("--programs", type=Path, help="a folder with lorakiln, shapes and kernel-tests")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the kernels and the logs")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many run at once")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if not any(check.name.startswith(part) for check in CHECKS):
            parser.error(f"no check's name starts with {part}; --list shows them")
    checks = [check for check in CHECKS if check.name.startswith(tuple(arguments.parts or [""]))]
    if arguments.list:
        return print(*(check.name for check in checks), sep="\n")

    programs = Programs.in_folder(arguments.programs.resolve()) if arguments.programs else Programs.built()
    subprocess.run([HERE / "cuda/run", "true"], check=True)
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=arguments.keep.resolve(), prefix="run-"))
        print(f"Keeping everything in {folder}")
        sys.exit(not run_all(checks, programs, folder, arguments.jobs))
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not run_all(checks, programs, Path(temporary), arguments.jobs))


main()
