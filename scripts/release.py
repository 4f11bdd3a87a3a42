"""Build lorakiln's release archive, with shell completions, licences and checksums.

python scripts/release.py                                                # for this system
python scripts/release.py --target x86_64-pc-windows-gnu --runner wine   # for another
python scripts/release.py --wheel                                        # also the wheel of scripts/wheel.py
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
COMPLETIONS = {"bash": "lorakiln.bash", "zsh": "_lorakiln", "fish": "lorakiln.fish", "powershell": "_lorakiln.ps1"}
LICENCE_FILES = ("licen", "copying", "copyright", "notice", "unlicense")


def output(*words: str) -> str:
    return subprocess.run(words, cwd=ROOT, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def build(target: str | None) -> Path:
    flags = ["--target", target] if target else []
    messages = output("cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics", *flags)
    return next(Path(path) for line in messages.splitlines() if (path := json.loads(line).get("executable")))


def dependencies(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """The packages of others that the program is made of."""
    nodes = {node["id"]: node for node in metadata["resolve"]["nodes"]}
    found = set()
    waiting = [metadata["resolve"]["root"]]
    while waiting:
        found.add(package_id := waiting.pop())
        linked = (
            dep["pkg"] for dep in nodes[package_id]["deps"] if any(kind["kind"] is None for kind in dep["dep_kinds"])
        )
        waiting += [name for name in linked if name not in found]
    return [package for package in metadata["packages"] if package["id"] in found and package["source"]]


def licences(packages: list[dict[str, Any]]) -> str:
    """Each package's terms and authors, and then each text once, under the packages that carry it."""
    lines: list[str] = []
    texts: dict[str, list[str]] = {}
    for package in packages:
        name = f"{package['name']} {package['version']}"
        folder = Path(package["manifest_path"]).parent
        files = [path for path in folder.rglob("*") if path.name.lower().startswith(LICENCE_FILES) and path.is_file()]
        files = [path for path in sorted(files) if path.suffix != ".rs"]
        if not package["license"] and not files:
            raise SystemExit(f"{name} names no licence; find out its terms before releasing")
        credit = [package["license"] or "see its text below", *package["authors"], package["repository"]]
        lines.append(f"{name}: {', '.join(filter(None, credit))}")
        for path in files:
            texts.setdefault(path.read_text("utf-8", "replace").strip(), []).append(name)
    parts = [f"{'=' * 80}\n{', '.join(dict.fromkeys(names))}\n\n{text}" for text, names in texts.items()]
    return "\n\n".join(["lorakiln is built with these packages.", "\n".join(lines), *parts]) + "\n"


def checksums(files: list[Path], root: Path) -> bytes:
    """As `sha256sum --check` reads them."""
    lines = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(root).as_posix()}\n" for path in files
    )
    return "".join(lines).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", help="a Rust target other than this system's")
    parser.add_argument("--runner", help="the program that runs that target's programs here")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the archive")
    parser.add_argument("--wheel", action="store_true", help="also pack the program as a Python wheel")
    args = parser.parse_args()

    target = args.target or output("rustc", "--print", "host-tuple").strip()
    program = build(args.target)
    run = [*filter(None, [args.runner]), str(program)]
    metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", target))
    name = f"lorakiln-{output(*run, '--version').split()[1]}-{target}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name
        shutil.copytree(ROOT / "docs", folder / "docs")
        (folder / "examples").mkdir()
        for config in (ROOT / "examples").glob("*.toml"):
            shutil.copy(config, folder / "examples")
        for path in [program, ROOT / "README.md", ROOT / "LICENSE"]:
            shutil.copy2(path, folder)
        (folder / "THIRD-PARTY-LICENSES.txt").write_text(licences(dependencies(metadata)), "utf-8")
        (folder / "completions").mkdir()
        for shell, file in COMPLETIONS.items():
            (folder / "completions" / file).write_bytes(output(*run, "completions", shell).encode())
        (folder / "SHA256SUMS").write_bytes(checksums(sorted(filter(Path.is_file, folder.rglob("*"))), folder))
        kind = "zip" if "windows" in target else "gztar"
        made = [Path(shutil.make_archive(str(args.out.resolve() / name), kind, scratch, name))]
        if args.wheel:
            flags = ["--licence", str(folder / "THIRD-PARTY-LICENSES.txt"), "--out", str(args.out.resolve())]
            made.append(Path(output(sys.executable, "-X", "utf8", "scripts/wheel.py", str(program), *flags).strip()))
    for path in made:
        Path(f"{path}.sha256").write_bytes(checksums([path], path.parent))
        print(path)


if __name__ == "__main__":
    main()
