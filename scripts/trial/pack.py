"""Pack one file that tries lorakiln on a real card, with no network, beside an installed PyTorch.

    cargo build --release && scripts/gpu-trial
    python3 dist/gpu-trial.pyz --help    # on the machine with the card

docs/gpu-trial.md describes its parts.
"""

import argparse
import hashlib
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import supplies

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lorakiln-dev/trial"
SOURCES = ("scripts/trial", "scripts/speed", "tests/fixtures/families", "tests/fixtures/replay")
DOODLE = ("examples/doodle/model", "examples/doodle/subject")
MOST_BYTES = 45 << 20
Fill = Callable[[Path], None]


def compress(fill: Fill, piece: Path, preset: int = 6) -> Path:
    """The window reaches from one program back to the other, so that what they share is stored once."""
    with tempfile.TemporaryDirectory(dir=piece.parent) as scratch:
        root = Path(scratch, "root")
        draft = Path(scratch, "draft")
        root.mkdir()
        fill(root)
        window = min(sum(path.stat().st_size for path in root.rglob("*")) + (1 << 20), 192 << 20)
        filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": preset, "dict_size": window}]
        with lzma.open(draft, "wb", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w|") as files:
            for path in sorted(root.iterdir()):
                files.add(path, path.name)
        return draft.replace(piece)


def cached(name: str, source: bytes, fill: Fill, preset: int = 6) -> Path:
    """The piece is made again only when `source` changes."""
    piece = CACHE / f"{name}-{hashlib.sha256(source).hexdigest()[:16]}.tar.xz"
    if not piece.exists():
        print(f"packing {name}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        for older in CACHE.glob(f"{name}-*.tar.xz"):
            older.unlink()
        compress(fill, piece, preset)
    return piece


def copy(folders: tuple[str, ...], root: Path) -> None:
    for folder in folders:
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))


def programs_and_doodle(programs: dict[str, Path]) -> Path:
    """One piece, as each program has Doodle inside it."""

    def fill(root: Path) -> None:
        copy(DOODLE, root)
        for label, file in programs.items():
            (root / "programs" / label).mkdir(parents=True)
            shutil.copyfile(file, root / "programs" / label / "lorakiln").chmod(0o755)

    doodle = sorted(path for folder in DOODLE for path in (ROOT / folder).rglob("*") if path.is_file())
    source = b"".join(file.read_bytes() for file in [*programs.values(), *doodle])
    # One program fits with a preset that takes a third of the time.
    return cached("programs", source, fill, 2 if len(programs) == 1 else 6)


def fetched() -> list[Path]:
    source = Path(supplies.__file__).read_bytes()
    pieces = [cached("python", source, supplies.python_packages), cached("cuda", source, supplies.cuda_headers)]
    try:
        return [*pieces, cached("vulkan", source, supplies.vulkan_loaders)]
    except (OSError, subprocess.CalledProcessError):
        print("note: the bundle has no Vulkan loader; that needs Debian's apt, with fresh lists", file=sys.stderr)
        return pieces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/lorakiln", help="the build to try")
    parser.add_argument("--baseline", type=Path, help="an earlier build to compare it with")
    parser.add_argument("--out", type=Path, default=ROOT / "dist/gpu-trial.pyz")
    args = parser.parse_args()
    programs = {label: file for label, file in [("current", args.program), ("baseline", args.baseline)] if file}
    for file in programs.values():
        if not file.is_file():
            parser.error(f"{file} is not a file; `cargo build --release` makes the program")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:
        draft = Path(scratch, "bundle")
        pieces = [
            compress(partial(copy, SOURCES), Path(scratch, "own.tar.xz")),
            *fetched(),
            programs_and_doodle(programs),
        ]
        with zipfile.ZipFile(draft, "w") as bundle:
            bundle.write(Path(__file__).with_name("launcher.py"), "__main__.py")
            for piece in pieces:
                bundle.write(piece, piece.name)
        size = draft.stat().st_size
        if size > MOST_BYTES:
            sizes = ", ".join(f"{piece.name} {piece.stat().st_size >> 10} KiB" for piece in pieces)
            sys.exit(f"the bundle is {size / (1 << 20):.1f} MiB, and may be {MOST_BYTES >> 20}: {sizes}")
        draft.replace(args.out)
    print(f"{args.out}: {size / (1 << 20):.1f} MiB")
