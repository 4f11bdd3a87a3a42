"""The SPIR-V that is written for real cards is valid, and its heavy kernels keep within their limits."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .heavy import GROUPS, kernels_of
from .lab import HERE, Check, Figure, Lab, require
from .spirv import barriers_in_loop

DTYPES = {"nvidia": ["f32", "f16", "bf16"], "rdna3": ["f16"], "rdna2": ["f32", "f16"], "xe2": ["f16", "bf16"]}
BARRIERS = 6


def harvest(lab: Lab, card: str, dtype: str, group: str) -> Path:
    folder = lab.folder / f"{dtype}-{group}"
    lab.run(HERE / "vulkan/harvest", card, folder, lab.programs.shapes, "vulkan", dtype, group).clean()
    return folder


def require_valid(lab: Lab, folder: Path) -> int:
    """Returns how many modules there are."""
    validate = [lab.tool("spirv/bin/spirv-val"), "--target-env", "vulkan1.3", "--uniform-buffer-standard-layout"]
    modules = sorted(folder.glob("*.spv"))
    require(modules, f"no module was written to {folder.name}")
    verdicts = {module.name: lab.run(*validate, module) for module in modules}
    faults = [f"{name}: {ran.stderr.strip()}" for name, ran in verdicts.items() if ran.code]
    require(not faults, "\n".join([f"{len(faults)} of {len(modules)} modules are invalid", *faults[:3]]))
    return len(modules)


def validity(lab: Lab, card: str) -> Iterator[Figure]:
    count = sum(require_valid(lab, harvest(lab, card, dtype, "all")) for dtype in DTYPES[card])
    yield Figure("Valid SPIR-V modules", f"{card}, {' and '.join(DTYPES[card])}", count)


def spilled_registers(lab: Lab, modules: list[Path]) -> int:
    lines = lab.run(HERE / "vulkan/statistics", "navi31", *modules).clean().stdout.splitlines()
    reports = (dict(field.split("=") for field in line.split("\t")[1:]) for line in lines)
    return max(int(report["Spilled VGPRs"]) + int(report["Spilled SGPRs"]) for report in reports)


def heavy_kernels(lab: Lab, card: str) -> Iterator[Figure]:
    spilled, folders = {}, [harvest(lab, card, "f16", group) for group in GROUPS]
    for group, folder in zip(GROUPS, folders, strict=True):
        for kind, modules in kernels_of(group, folder, ".spv").items():
            if card == "rdna3":
                spilled[kind] = spilled_registers(lab, modules)
            if group.startswith("attention"):
                most = max(map(barriers_in_loop, modules))
                yield Figure(f"Barriers in the loop, Vulkan on {card}", kind, most, most=BARRIERS)
    if spilled:
        for kind, count in ({kind: count for kind, count in spilled.items() if count} or {"all": 0}).items():
            yield Figure("Registers spilled, Navi 31", f"{kind}, f16", count, most=0)
    for folder in folders:
        require_valid(lab, folder)


CHECKS = [
    *(Check(f"spirv/heavy/{card}", partial(heavy_kernels, card=card)) for card in ("rdna3", "nvidia")),
    *(Check(f"spirv/valid/{card}", partial(validity, card=card)) for card in DTYPES),
]
