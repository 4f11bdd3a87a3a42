#!/usr/bin/env python3
"""What a step of `lorakiln bench` or `lorakiln train` asks of a card, counted by the stand-in driver.

    run steps.py LORAKILN ARGUMENT...

The command runs twice, with a copy of LORAKILN_CACHE if that is set. The first run passes the self-check,
and is ended among a real model's weights. The second skips every kernel. A step is found as the longest
stretch of its calls that comes again and again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

# lorakiln cuts its launches by the speed that it measured, which here is the interpreter's. These are
# put in its place, as guesses at an RTX 3060.
SPEEDS = {"portable": 5e12, "products": 2e13, "attention": 1.5e13, "memory": 3e11, "link": 1.2e10, "launch": 5e-6}
# `bench` times eight steps that are alike, so no stretch of two steps comes this often.
REPEATS = 7
COLUMNS = {"launch": "launches", "graph": "graphs", "wait": "waits", "stream-wait": "streams' waits"}
COPIES = {"upload": "MiB to the card", "download": "MiB back"}


def record(command: list[str], cache: Path, folder: Path, **settings: str) -> list[str]:
    """Returns the driver's log."""
    folder.mkdir()
    log = folder / "launches.tsv"
    log.touch()
    variables = os.environ | settings | {"GPU_LAB_KEEP": str(folder), "LORAKILN_CACHE": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=variables) as process:
        while process.poll() is None and "\nskipping\n" not in log.read_text():
            time.sleep(0.5)
        if process.returncode:
            sys.exit(process.returncode)
        process.kill()
    return log.read_text().splitlines()


def replace_speeds(cache: Path) -> None:
    for path in [*cache.glob("checked/*"), *cache.glob("speeds/*")]:
        found = json.loads(path.read_text() or "null")
        if isinstance(found, dict) and "speeds" in found:
            path.write_text(json.dumps(found | {"speeds": found["speeds"] | SPEEDS}))


def repeated_step(lines: list[str]) -> list[str]:
    """Every step reads something back, so the calls are cut there, and the pieces told by their launches."""
    pieces: list[list[str]] = [[]]
    for line in lines:
        pieces[-1].append(line)
        if line.startswith("download"):
            pieces.append([])
    launches = [tuple(line for line in piece if line.startswith(("launch", "graph"))) for piece in pieces]
    marks = [hash(own) for own in launches]
    best, most = [], 0
    for period in range(1, len(pieces) // REPEATS + 1):
        alike = 0
        for end in range(period, len(pieces)):
            alike = alike + 1 if marks[end] == marks[end - period] else 0
            if alike == (REPEATS - 1) * period:
                step = slice(end + 1 - period, end + 1)
                if (count := sum(map(len, launches[step]))) > most:
                    best, most = [line for piece in pieces[step] for line in piece], count
    return best


def print_counts(step: list[str]) -> None:
    totals: Counter[str] = Counter()
    for kind, *fields in (line.split("\t") for line in step):
        totals[kind] += int(fields[0]) if kind in COPIES else 1
    print(*COLUMNS.values(), *COPIES.values(), sep="\t")
    print(*(totals[kind] for kind in COLUMNS), *(f"{totals[kind] / 2**20:.2f}" for kind in COPIES), sep="\t")


def compiling(lines: list[str]) -> str:
    seconds = [float(line.split("\t")[1]) for line in lines if line.startswith("compile\t")]
    return f"{len(seconds)} kernels in {sum(seconds):.1f} s"


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        cache, given = Path(temporary, "cache"), os.environ.get("LORAKILN_CACHE", "")
        if os.path.isdir(given):
            shutil.copytree(given, cache, symlinks=True)
        first = record(sys.argv[1:], cache, Path(temporary, "first"), GPU_LAB_SKIP_AFTER_MIB="1024")
        replace_speeds(cache)
        second = record(sys.argv[1:], cache, Path(temporary, "second"), GPU_LAB_SKIP="1")
    if step := repeated_step(second):
        print_counts(step)
    print(f"NVRTC compiled {compiling(first)} for the self-check, and {compiling(second)} more.", file=sys.stderr)


if __name__ == "__main__":
    main()
