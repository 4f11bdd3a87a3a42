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
    spec, found = importlib.util.find_spec("nvidia"), []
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
    loaders, manifests = {"LD_LIBRARY_PATH": path}, {name: str(own) for name, own in MANIFESTS.items() if own.exists()}
    return [loaders, loaders | manifests] if manifests else [loaders]


def usable(trial: Trial, listed: list[Json], backend: str) -> list[Json]:
    """The best card is listed first."""
    named = [own for own in listed if own["device"].split(":")[0] == backend and not own["problem"]]
    return [own for own in named if trial.rehearse or backend == "cpu" or own["kind"] != "software"]


def list_devices(trial: Trial) -> list[Json]:
    """With the first remedy that works for each backend that is missing."""
    machine, label = trial.machine, trial.programs[0]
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
    machine.python_path = [str(own) for own in bundled if not importlib.util.find_spec(own.name)]
    listed = [own for own in list_devices(trial) if "device" in own]
    chosen: list[Json] = []
    for backend in trial.backends:
        # Both backends should be of one card.
        found = sorted(usable(trial, listed, backend), key=lambda own: all(own["card"] != c["card"] for c in chosen))
        chosen += found[:1]
        problems = [own["problem"] for own in listed if own["device"].startswith(backend) and own["problem"]]
        if found:
            machine.devices[backend] = found[0]["device"]
        elif problems:
            machine.absent[backend] = problems[0]
    if chosen:
        machine.card, machine.free_bytes = chosen[0]["name"], chosen[0]["free_bytes"] or 0
    torch = describe_torch(trial)
    machine.torch_device = "cuda" if "capability" in torch else "cpu"
    supplied = [*machine.environment, *(Path(own).name for own in machine.python_path)]
    found_here = {"devices": listed, "torch": torch, "supplied": supplied}
    note = ", ".join(f"{own['device']} is {own['name']}" for own in chosen) or "no card was found; see log.txt"
    trial.record("machine", trial.programs[0], "ok" if chosen else "failed", note, found_here, 0)
