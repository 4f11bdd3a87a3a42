"""Install lorakiln's wheel by its path into a fresh environment, and run it there without activating that.

    python tests/systems/install_wheel.py dist/lorakiln-0.1.0-py3-none-win_amd64.whl
    python tests/systems/install_wheel.py target/release/lorakiln        # packs the wheel first
    tests/gpu-lab/cuda/run python tests/systems/install_wheel.py target/release/lorakiln --cuda

`--cuda` fetches the extra of that name, which is about 700 MB, and needs a CUDA driver or the laboratory's stand-in.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# Those that would lead lorakiln to some other toolkit.
NAMING_A_TOOLKIT = ("CUDA_PATH", "CUDA_HOME", "CUDA_ROOT", "CONDA_PREFIX", "VIRTUAL_ENV", "LORAKILN_CUDA_TOOLKIT")


def output(*words: str | Path, **options: Any) -> str:
    return str(subprocess.run(words, check=True, stdout=subprocess.PIPE, encoding="utf-8", **options).stdout)


def install(wheel: Path, environment: Path, cuda: bool) -> Path:
    venv.create(environment)
    commands, suffix = (environment / "Scripts", ".exe") if sys.platform == "win32" else (environment / "bin", "")
    pip = [sys.executable, "-m", "pip", "--python", str(commands / f"python{suffix}"), "--disable-pip-version-check"]
    output(*pip, "install", "-q", *([f"{wheel}[cuda]"] if cuda else ["--no-index", str(wheel)]))
    return commands / f"lorakiln{suffix}"


def events(program: Path, here: Path, *words: str | Path) -> list[dict[str, Any]]:
    variables = {name: value for name, value in os.environ.items() if name not in NAMING_A_TOOLKIT}
    variables["LORAKILN_CACHE"] = str(here / "cache")
    return [json.loads(line) for line in output(program, *words, "--json", cwd=here, env=variables).splitlines()]


def trains(program: Path, here: Path) -> None:
    doodle, out = ROOT / "examples/doodle", here / "lora.safetensors"
    flags = ["--resolution", "32", "--rank", "1", "--steps", "1", "--device", "cpu"]
    done = events(
        program, here, "train", "--model", doodle / "model", "--data", doodle / "subject", "--out", out, *flags
    )
    assert [event["steps"] for event in done if event["event"] == "done"] == [1] and out.exists(), done
    print("ok: it trains, with its worker", flush=True)


def finds_its_toolkit(program: Path, here: Path, environment: Path) -> None:
    listed = events(program, here, "devices")
    assert [own["problem"] for own in listed if own["device"] == "cuda"] == [None], listed
    # The cache has a link to each library that was taken. On Windows it may be a copy.
    libraries = [*(here / "cache/cuda").glob("*/lib/*nvrtc*"), *(here / "cache/cuda").glob("*/lib/*cublasLt*")]
    assert len(libraries) >= 2, libraries
    if sys.platform != "win32":
        assert len(libraries) == 3 and all(own.resolve().is_relative_to(environment) for own in libraries), libraries
    print(f"ok: {program.relative_to(here)} finds the toolkit in its own environment", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a wheel, or a program to pack as one")
    parser.add_argument("--cuda", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        here, wheel = Path(scratch).resolve(), args.file.resolve()
        if wheel.suffix != ".whl":
            wheel = Path(output(sys.executable, ROOT / "scripts/wheel.py", wheel, "--out", here).strip())
        program = install(wheel, here / "environment", args.cuda)
        assert output(program, "--version").split() == wheel.name.split("-")[:2]
        print(f"ok: {wheel.name} installs", flush=True)
        trains(program, here)
        if args.cuda:
            finds_its_toolkit(program, here, here / "environment")
        if args.cuda and sys.platform != "win32":
            # As uv and pipx put it on the path.
            (here / "lorakiln").symlink_to(program)
            finds_its_toolkit(here / "lorakiln", here, here / "environment")


if __name__ == "__main__":
    main()
