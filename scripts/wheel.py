"""Pack a built lorakiln as a Python wheel, whose extra `cuda` brings NVRTC, its headers and cuBLASLt.

    pip install wheel auditwheel    # the second is for Linux
    python scripts/wheel.py target/release/lorakiln

The wheel holds no Python. An installer puts the program among its environment's commands. Run this on the system that
the program is for, as the wheel's tag says what the program needs of that system.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The oldest CUDA that knows Blackwell. A newer one would need a newer driver, and 13 drops the cards before Turing.
CUDA = "12.8"
# nvcc's package is there for the headers under crt/.
CUDA_PACKAGES = ("cuda-nvrtc", "cuda-runtime", "cuda-nvcc", "cuda-cccl", "cublas")
WINDOWS_MACHINES = {0x8664: "win_amd64", 0xAA64: "win_arm64"}


def output(*words: str | Path) -> str:
    done = subprocess.run(words, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode:
        raise SystemExit(f"`{' '.join(map(str, words))}` failed with status {done.returncode}\n{done.stdout}")
    return done.stdout


def metadata(version: str, licences: list[Path]) -> str:
    manifest = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))
    needed = "extra == 'cuda' and sys_platform != 'darwin'"
    fields = [
        "Metadata-Version: 2.4",
        "Name: lorakiln",
        f"Version: {version}",
        f"Summary: {manifest['package']['description']}",
        f"License-Expression: {manifest['workspace']['package']['license']}",
        *(f"License-File: {file.name}" for file in licences),
        "Provides-Extra: cuda",
        *(f"Requires-Dist: nvidia-{name}-cu12=={CUDA}.*; {needed}" for name in CUDA_PACKAGES),
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", (ROOT / "README.md").read_text("utf-8")])


def lay_out(folder: Path, program: Path, version: str, licences: list[Path]) -> None:
    """All of a wheel but its tag and its list of files."""
    scripts = folder / f"lorakiln-{version}.data/scripts"
    info = folder / f"lorakiln-{version}.dist-info"
    scripts.mkdir(parents=True)
    command = scripts / ("lorakiln.exe" if program.suffix == ".exe" else "lorakiln")
    shutil.copyfile(program, command)
    command.chmod(0o755)
    (info / "licenses").mkdir(parents=True)
    for file in licences:
        shutil.copy(file, info / "licenses")
    (info / "METADATA").write_bytes(metadata(version, licences).encode())


def pack(folder: Path, platform: str, out: Path) -> Path:
    [info] = folder.glob("*.dist-info")
    fields = f"Wheel-Version: 1.0\nGenerator: lorakiln\nRoot-Is-Purelib: false\nTag: py3-none-{platform}\n"
    (info / "WHEEL").write_bytes(fields.encode())
    # -P keeps this file from being taken for that module.
    output(sys.executable, "-P", "-m", "wheel", "pack", folder, "--dest-dir", out)
    return out / f"{info.stem}-py3-none-{platform}.whl"


def linux_platform(folder: Path) -> str:
    """The oldest manylinux that has all the program's symbols. auditwheel reads only wheels, so it gets a draft."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = pack(folder, f"linux_{output('uname', '-m').strip()}", Path(scratch))
        tag = str(json.loads(output(sys.executable, "-P", "-m", "auditwheel", "show", "--json", draft))["overall_tag"])
    if tag.startswith("linux"):
        raise SystemExit("the program needs libraries that not every Linux has; `ldd` lists them")
    return tag


def macos_platform(program: Path) -> str:
    least = re.search(r"(?:minos|LC_VERSION_MIN_MACOSX\s.*\s+version) (\d+)\.(\d+)", output("otool", "-l", program))
    if not least:
        raise SystemExit("the program does not say which macOS it needs")
    # From 11 on, installers know only whole versions.
    major, minor = map(int, least.groups())
    version = f"10_{minor}" if major == 10 else f"{major + (minor > 0)}_0"
    return f"macosx_{version}_{output('lipo', '-archs', program).strip()}"


def platform_of(program: Path, folder: Path) -> str:
    with program.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x7fELF"):
        return linux_platform(folder)
    if head.startswith(b"\xcf\xfa\xed\xfe"):
        return macos_platform(program)
    if head.startswith(b"MZ"):
        machine = int.from_bytes(head[0x3C:0x40], "little") + len(b"PE\0\0")
        return WINDOWS_MACHINES[int.from_bytes(head[machine : machine + 2], "little")]
    raise SystemExit(f"{program} is not a program for Linux, macOS or Windows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("--licence", type=Path, action="append", default=[], help="a file to include beside LICENSE")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the wheel")
    args = parser.parse_args()
    if not args.program.is_file():
        parser.error(f"{args.program} is not a file; `cargo build --release` makes the program")

    version = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))["workspace"]["package"]["version"]
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lay_out(folder, args.program, version, [ROOT / "LICENSE", *args.licence])
        print(pack(folder, platform_of(args.program, folder), args.out))


if __name__ == "__main__":
    main()
