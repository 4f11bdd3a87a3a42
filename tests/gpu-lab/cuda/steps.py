#!/usr/bin/env python3
"""What each step of `lorakiln bench` or `lorakiln train` asks of a card, counted by the stand-in driver.

    run steps.py LORAKILN ARGUMENT...

Kernels are skipped once a GiB has gone to the card, which is after the self-check and in the middle of
a real model's weights. The first step also has all that came before it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

COLUMNS = {"launch": "launches", "graph": "graphs", "wait": "waits", "stream-wait": "streams' waits"}
COPIES = {"upload": "MiB to the card", "download": "MiB back"}


def ends_a_step(line: str) -> bool:
    event = json.loads(line)
    is_timed = event.get("task") == "timing" and event["done"] > 0
    return is_timed or event.get("event") == "step" or "seconds_per_step" in event


def record(command: list[str]) -> list[str]:
    """The driver's log. The command prints into it too, which puts its events in order with its calls."""
    with tempfile.TemporaryDirectory() as temporary:
        log = Path(os.environ.get("GPU_LAB_KEEP") or temporary, "launches.tsv")
        log.write_text("")
        variables = {"GPU_LAB_SKIP_AFTER_MIB": "1024", **os.environ, "GPU_LAB_KEEP": str(log.parent)}
        with open(log, "a") as output:
            if code := subprocess.run([*command, "--json"], stdout=output, env=variables).returncode:
                sys.exit(code)
        return log.read_text().splitlines()


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    steps: list[Counter[str]] = [Counter()]
    compiling = []
    for line in record(sys.argv[1:]):
        kind, *fields = line.split("\t")
        if kind == "compile":
            compiling.append(float(fields[0]))
        elif not line.startswith("{"):
            steps[-1][kind] += int(fields[0]) if kind in COPIES else 1
        elif ends_a_step(line):
            steps.append(Counter())
    print("step", *COLUMNS.values(), *COPIES.values(), sep="\t")
    for number, step in enumerate(steps[:-1], 1):
        print(number, *(step[kind] for kind in COLUMNS), *(f"{step[kind] / 2**20:.2f}" for kind in COPIES), sep="\t")
    print(f"NVRTC compiled {len(compiling)} kernels in {sum(compiling):.1f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
