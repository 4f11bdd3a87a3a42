"""Finds the card, and gives lorakiln the bundle's headers and Vulkan loader where the machine has none."""

import importlib.util
import os
import shutil
from pathlib import Path

from .runner import ROOT, Failed, Json, Trial

# Where NVIDIA's container runtime may leave the driver's manifests, and no loader looks.
CONTAINER = Path("/usr/local/nvidia/share")
MANIFESTS = {
    "VK_DRIVER_FILES": CONTAINER / "vulkan/icd.d/nvidia_icd.json",
    "__EGL_VENDOR_LIBRARY_FILENAMES": CONTAINER / "glvnd/egl_vendor.d/10_nvidia.json",
}


def completed_toolkits() -> list[dict[str, str]]:
    """For each of PyTorch's NVRTCs, an environment that names it with its own headers and the missing ones."""
    spec = importlib.util.find_spec("nvidia")
    found = []
    for packages in map(Path, spec and spec.submodule_search_locations or ()):
        for major, folders in [(13, ["cu13"]), (12, ["cuda_nvrtc", "cuda_runtime", "cublas"])]:
            if not (packages / folders[0] / f"lib/libnvrtc.so.{major}").exists():
                continue
            toolkit = ROOT / f"toolkit-{major}"
            shutil.rmtree(toolkit, ignore_errors=True)
            shutil.copytree(ROOT / f"cuda/{major}/include", toolkit / "include")
            (toolkit / "lib").mkdir()
            for folder in (packages / name for name in folders if (packages / name).exists()):
                shutil.copytree(folder / "include", toolkit / "include", dirs_exist_ok=True)
                for library in (folder / "lib").glob("lib*"):
                    (toolkit / "lib" / library.name).symlink_to(library)
            found.append({"CUDA_PATH": str(toolkit)})
    return found


def vulkan_loaders() -> list[dict[str, str]]:
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(ROOT / "vulkan")]))
    loaders = {"LD_LIBRARY_PATH": path}
    manifests = {name: str(file) for name, file in MANIFESTS.items() if file.exists()}
    return [loaders, loaders | manifests] if manifests else [loaders]


def usable(trial: Trial, listed: list[Json], backend: str) -> list[Json]:
    """The best card is listed first."""
    named = [entry for entry in listed if entry["device"].split(":")[0] == backend and not entry["problem"]]
    return [entry for entry in named if trial.rehearse or backend == "cpu" or entry["kind"] != "software"]


def list_devices(trial: Trial) -> list[Json]:
    """With the first remedy that works for each backend that is missing."""
    machine = trial.machine
    label = trial.programs[0]
    listed = trial.lorakiln(label, "devices")
    for backend, remedies in [("cuda", completed_toolkits), ("vulkan", vulkan_loaders)]:
        if backend not in trial.backends or usable(trial, listed, backend):
            continue
        for remedy in remedies():
            again = trial.lorakiln(label, "devices", variables=remedy)
            if usable(trial, again, backend):
                listed = again
                machine.environment |= remedy
                break
    return listed


def describe_torch(trial: Trial) -> Json:
    try:
        return trial.python("speed/peer_card.py", *["--cpu"] * trial.rehearse)[-1]
    except Failed as failure:
        return {"problem": str(failure)}


def find(trial: Trial) -> None:
    machine = trial.machine
    bundled = sorted((ROOT / "python").iterdir())
    machine.python_path = [str(package) for package in bundled if not importlib.util.find_spec(package.name)]
    listed = [entry for entry in list_devices(trial) if "device" in entry]
    chosen: list[Json] = []
    for backend in trial.backends:
        # Both backends should be of one card.
        found = sorted(
            usable(trial, listed, backend), key=lambda entry: all(entry["card"] != c["card"] for c in chosen)
        )
        chosen += found[:1]
        problems = [entry["problem"] for entry in listed if entry["device"].startswith(backend) and entry["problem"]]
        if found:
            machine.devices[backend] = found[0]["device"]
        elif problems:
            machine.absent[backend] = problems[0]
    if chosen:
        machine.card = chosen[0]["name"]
        machine.free_bytes = chosen[0]["free_bytes"] or 0
    torch = describe_torch(trial)
    machine.torch_device = "cuda" if "capability" in torch else "cpu"
    supplied = [*machine.environment, *(Path(package).name for package in machine.python_path)]
    found_here = {"devices": listed, "torch": torch, "supplied": supplied}
    note = ", ".join(f"{entry['device']} is {entry['name']}" for entry in chosen) or "no card was found; see log.txt"
    trial.record("machine", trial.programs[0], "ok" if chosen else "failed", note, found_here, 0)
