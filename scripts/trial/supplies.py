"""Fetches what a machine with PyTorch may still lack. Each function fills a folder that mirrors the bundle."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# All are pure Python, and are used only where they are not installed.
PYTHON = ("diffusers==0.43.0", "peft==0.22.0", "accelerate==1.16.0", "importlib_metadata==10.2.0", "zipp==4.1.2")
# By CUDA's major version, the packages with the headers that PyTorch's own leave out.
HEADERS = {
    12: ("nvidia-cuda-nvcc-cu12==12.8.*", "nvidia-cuda-cccl-cu12==12.8.*"),
    13: ("nvidia-cuda-crt==13.0.*", "nvidia-cuda-cccl==13.0.*"),
}
# NVIDIA's Vulkan driver opens these when there is no display.
LOADERS = ("libvulkan1", "libegl1", "libglvnd0", "libopengl0", "libgl1", "libglx0", "libgles2")


def unpack_wheels(packages: tuple[str, ...], folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-P", "-m", "pip", "download", "-q", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--only-binary=:all:", "--dest", scratch, *packages], check=True)
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as files:
                files.extractall(folder)


def python_packages(root: Path) -> None:
    """Each in a folder of its own, so that it can be taken or left alone."""
    for package in PYTHON:
        unpack_wheels((package,), root / "python" / package.split("==")[0])


def cuda_headers(root: Path) -> None:
    for major, packages in HEADERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            unpack_wheels(packages, Path(scratch))
            for headers in Path(scratch).glob("nvidia/*/include"):
                unused = shutil.ignore_patterns("cub", "thrust", "*.py")
                shutil.copytree(headers, root / f"cuda/{major}/include", ignore=unused, dirs_exist_ok=True)
            for licence in Path(scratch).glob("*.dist-info/**/License.txt"):
                shutil.copy(licence, root / f"cuda/{major}")


def vulkan_loaders(root: Path) -> None:
    """Debian's or Ubuntu's, whose C library the program was built against too."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", "-oAPT::Sandbox::User=root", *LOADERS], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, scratch], check=True)
        (root / "vulkan").mkdir(parents=True)
        # Under the names that they are loaded by, which are links.
        for library in Path(scratch).glob("usr/lib/*/lib*.so.[0-9]"):
            shutil.copy(library, root / "vulkan")
        for licence in Path(scratch).glob("usr/share/doc/*/copyright"):
            shutil.copy(licence, root / f"vulkan/{licence.parent.name}.copyright")
