"""What every check has to work with: the programs under test, and ways to run them."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parents[1]
ROOT = HERE.parents[1]
# The faster paths are to be checked even though they are no faster here.
ALL_PATHS = {"LORAKILN_MATRIX_UNITS": "on", "LORAKILN_EXTRAS": "on"}


class Failure(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


@dataclass(frozen=True)
class Figure:
    """A measurement, and the limit to which it is held."""

    what: str
    of: str
    value: float
    most: float | None = None
    least: float | None = None

    def holds(self) -> bool:
        return (self.most is None or self.value <= self.most) and (self.least is None or self.value >= self.least)


@dataclass(frozen=True)
class Programs:
    lorakiln: Path
    shapes: Path
    kernel_tests: Path

    @staticmethod
    def in_folder(folder: Path) -> "Programs":
        return Programs(folder / "lorakiln", folder / "shapes", folder / "kernel-tests")

    @staticmethod
    def built() -> "Programs":
        """Cargo is never run under `cuda/run`, whose variables would make it build everything again."""
        command = "cargo test --release --locked --no-run --message-format=json-render-diagnostics".split()
        messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
        found = {
            (one["target"]["name"], one["profile"]["test"]): Path(one["executable"])
            for one in messages
            if one.get("executable")
        }
        return Programs(found["lorakiln", False], found["shapes", False], found["lorakiln_shaders", True])


@dataclass
class Ran:
    command: str
    code: int
    stdout: str
    stderr: str

    def require(self, holds: object, otherwise: str) -> None:
        tails = "\n".join(self.stdout.splitlines()[-20:] + self.stderr.splitlines()[-20:])
        require(holds, "\n".join([otherwise, *self.faults()[:3], f"$ {self.command}", tails]))

    def faults(self) -> list[str]:
        return [line[line.index("gpu-lab: ") :] for line in self.stderr.splitlines() if "gpu-lab: " in line]

    def clean(self) -> "Ran":
        self.require(not self.faults(), "the stand-in found a fault")
        self.require("self-check found" not in self.stderr, "the self-check refused a path")
        self.require(self.code == 0, f"it ended with {self.code}")
        return self

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in map(json.loads, self.stdout.splitlines()) if event.get("event") == kind]


@dataclass(frozen=True)
class Lab:
    programs: Programs
    folder: Path
    """This check's own."""
    cache: Path
    """lorakiln's cache, which the checks of one lane share so that its self-check is remembered."""

    def run(self, *words: object, **variables: object) -> Ran:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("LORAKILN_", "GPU_LAB_"))}
        own = {"LORAKILN_CACHE": str(self.cache)} | {key: str(value) for key, value in variables.items()}
        command = [str(word) for word in words]
        done = subprocess.run(command, env=inherited | own, text=True, capture_output=True, stdin=subprocess.DEVNULL)
        line = shlex.join([f"{key}={value}" for key, value in own.items()] + command)
        with open(self.folder / "output.txt", "a") as log:
            print(f"$ {line}", done.stdout, done.stderr, sep="\n", file=log)
        return Ran(line, done.returncode, done.stdout, done.stderr)

    def on_cuda(self, arch: int, *words: object, **variables: object) -> Ran:
        return self.run(HERE / "cuda/run", *words, **(ALL_PATHS | {"GPU_LAB_ARCH": arch} | variables))

    def tool(self, path: str) -> Path:
        return Path(self.run(ROOT / "scripts/gpu-lab-tools").clean().stdout.strip(), path)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Lab], Iterable[Figure] | None]
    lane: str = ""
    """Checks of one lane run in turn, as the later ones use what the earlier have compiled."""
