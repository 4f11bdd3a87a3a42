"""The heavy kernels, as the example `shapes` launches them."""

from pathlib import Path

from .lab import require

GROUPS = ["matmul", "convolution", "narrow", *(f"attention-{size}" for size in (40, 64, 80, 128, 160)), "vae"]


def kinds_in(group: str) -> dict[str, str]:
    """What each of a group's kinds of kernel is called, and how the names of its entry points start."""
    if group.startswith("attention"):
        return {f"{group} forward": "attention_forward", f"{group} backward": "attention_backward"}
    return {group: "attention_forward" if group == "vae" else "matmul"}


def kernels_of(group: str, folder: Path, suffix: str) -> dict[str, list[Path]]:
    found = {kind: sorted(folder.glob(f"{start}*{suffix}")) for kind, start in kinds_in(group).items()}
    for kind, files in found.items():
        require(files, f"`shapes` launched no kernel of {kind}")
    return found
