"""The whole steps of docs/performance.md, and their targets as ratios of lorakiln's speed to PyTorch's."""

from dataclasses import dataclass
from typing import Any

# Without matrix units, as a share of the card's f32 peak.
PORTABLE_TARGET = 0.35
START_UP_TARGET = 2.0


@dataclass(frozen=True)
class Row:
    bench: str
    device: str
    target: float
    flags: str = ""
    # Otherwise PyTorch's faster setting counts.
    checkpointing: bool = False

    @property
    def name(self) -> str:
        return f"{self.bench} {self.flags}".strip() + f", {self.device}"

    @property
    def peer(self) -> str:
        """The same work, as words for peer.py."""
        return self.bench if self.bench.startswith("attention") else f"step {self.bench}"

    def counted(self, settings: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """Of the settings that peer.py could fit in the card, the one to compare with."""
        if self.checkpointing:
            return settings.get("checkpointing")
        return min(settings.values(), key=lambda timing: timing["seconds"], default=None)


ROWS = [
    Row("sd15 512", "cuda", 1.5),
    Row("sdxl 1024", "cuda", 1.5),
    Row("sdxl 1024", "cuda", 1.0, "--vram 3GiB", checkpointing=True),
    Row("sdxl 1024 --batch 4", "cuda", 0.8),
    Row("flux 1024", "cuda", 0.7, checkpointing=True),
    Row("z-image 1024", "cuda", 0.7, checkpointing=True),
    Row("klein 1024", "cuda", 0.7, checkpointing=True),
    Row("krea2 1024", "cuda", 0.7, checkpointing=True),
    Row("anima 1024", "cuda", 0.7, checkpointing=True),
    Row("sd15 512", "vulkan", 1.0),
    Row("sdxl 1024", "vulkan", 1.0),
    Row("sdxl 1024", "vulkan", 0.7, "--vram 6GiB", checkpointing=True),
    Row("attention 4096", "cuda", 0.5),
    Row("sd15 512", "cpu", 1.2),
    Row("sd15 512", "cpu", 0.67, "--engine burn"),
    Row("z-image 512 --blocks 2", "cpu", 1.2),
    # One double block and one single block.
    Row("klein 512 --blocks 1", "cpu", 1.2),
]
