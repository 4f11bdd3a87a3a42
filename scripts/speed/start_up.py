"""Time a second run of SD 1.5 from its command to its first step, and diffusers' loading of the same files.

It prints one JSON object.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def until_first_step(words: list[str]) -> float:
    """The seconds from the command to the start of its first step."""
    start = time.perf_counter()
    found = None
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        for event in map(json.loads, process.stdout or ()):
            if event["event"] == "step":
                found = time.perf_counter() - start - float(event["seconds"])
    return found or sys.exit(f"{' '.join(words)} took no step")


def script(name: str, *words: str) -> str:
    return subprocess.run([sys.executable, HERE / name, *words], stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--device", default="cuda", help="lorakiln's")
    parser.add_argument("--peer-device", default="cuda", help="PyTorch's")
    parser.add_argument("--small", action="store_true", help="a narrow model and a small picture, for a rehearsal")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        data = Path(scratch, "pictures")
        script("random_models.py", "sd15", model, "--device", args.peer_device, *["--small"] * args.small)
        data.mkdir()
        shutil.copy(HERE.parents[1] / "examples/doodle/subject/00.png", data)
        train = [args.program, "train", "--model", model, "--data", str(data), "--caption", "a sks", "--steps", "1"]
        train += ["--resolution", "64" if args.small else "512", "--device", args.device, "--fallback", "stop"]
        for run in ("first", "second"):
            ours = until_first_step([*train, "--out", f"{scratch}/{run}.safetensors", "--json"])
            start = time.perf_counter()
            loaded = script("peer.py", "load", model, "--device", args.peer_device)
            theirs = time.perf_counter() - start
    print(json.dumps({"lorakiln": ours, "pytorch": theirs} | json.loads(loaded.splitlines()[-1])))


if __name__ == "__main__":
    main()
