"""Time a model's steps on one core, and then on two MPI ranks of one core each, at a batch of 2.

It prints one JSON object, with the medians of the steps after the first. Words after `--` go to `lorakiln train`.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

SUBJECT = Path(__file__).resolve().parents[2] / "examples/doodle/subject"


def medians(words: list[str]) -> dict[str, float]:
    output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    events: list[dict[str, Any]] = [json.loads(line) for line in output.splitlines()]
    steps = [event for event in events if event["event"] == "step"][1:]
    keys = [key for key in ("seconds", "waiting_seconds", "sent_bytes") if key in steps[0]]
    return {key: statistics.median(step[key] for step in steps) for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--mpirun", default="mpirun")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as scratch:

        def train(core: int, name: str) -> list[str]:
            run = ["train", "--model", args.model, "--data", str(SUBJECT), "--batch", "2", "--steps", str(args.steps)]
            flags = ["--device", "cpu", "--out", f"{scratch}/{name}.safetensors", "--json", *args.words]
            return ["taskset", "--cpu-list", str(core), args.program, *run, *flags]

        one = medians(train(cores[0], "one"))
        two = medians([args.mpirun, "-n", "1", *train(cores[0], "two"), ":", "-n", "1", *train(cores[1], "two")])
    ratios = {"speed_up": one["seconds"] / two["seconds"], "waiting_share": two["waiting_seconds"] / two["seconds"]}
    print(json.dumps({"one_rank": one, "two_ranks": two} | ratios))


if __name__ == "__main__":
    main()
