"""Teach Doodle depth, score it on unseen scenes, and compare with diffusers' Marigold pipeline.

pip install torch diffusers transformers
python scripts/quality/marigold.py WORK_DIR
"""

import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from running import DOODLE, lorakiln
from safetensors.torch import save_file


def best_constant(path: Path) -> float:
    """The least AbsRel of any one number, chosen for this very map."""
    truth = np.sort(np.array(Image.open(path), float), axis=None)
    truth = truth[truth > 0]
    weights = np.cumsum(1 / truth)
    return float(np.mean(abs(truth[np.searchsorted(weights, weights[-1] / 2)] - truth) / truth))


def main(work: Path) -> None:
    for name, count, seed in [("seen", 400, 0), ("unseen", 32, 1)]:
        subprocess.run([sys.executable, DOODLE / "scenes.py", work / name, str(count), str(seed)], check=True)
    data = ["--model", DOODLE / "model", "--data", work / "seen/pictures", "--depth", work / "seen/depth", "--flip"]
    lorakiln("train", *data, "--steps", 600, "--batch", 4, "--full", "--lr", 5e-4, "--out", work / "full")
    lorakiln(
        "train",
        *data,
        "--steps",
        600,
        "--batch",
        4,
        "--conv-rank",
        16,
        "--lr",
        2e-3,
        "--out",
        work / "lora.safetensors",
    )

    constant = np.mean([best_constant(path) for path in (work / "unseen/depth").iterdir()])
    print(f"the best constant: AbsRel {constant:.3f}")
    unseen = ["--data", work / "unseen/pictures", "--truth", work / "unseen/depth"]
    errors = []
    models: dict[str, list[object]] = {
        "full": [work / "full"],
        "full, ensemble of 5": [work / "full", "--ensemble", 5],
        "LoRA": [DOODLE / "model", "--lora", work / "lora.safetensors"],
    }
    for name, model in models.items():
        mean = lorakiln("depth", "--model", *model, *unseen, "--out", work / f"maps of {name}")[-1]
        print(f"{name}: AbsRel {mean['abs_rel']:.3f}, δ1 {mean['delta1']:.3f}")
        errors.append(mean["abs_rel"])

    picture = work / "unseen/pictures/0000.png"
    noise = torch.randn(1, 4, 16, 16)
    save_file({"noise": noise}, work / "noise")
    lorakiln("depth", "--model", work / "full", "--data", picture, "--noise", work / "noise", "--out", work / "one")
    pipe = diffusers.MarigoldDepthPipeline.from_pretrained(work / "full", dtype=torch.float32)
    theirs = pipe(Image.open(picture), latents=noise).prediction[0, :, :, 0]
    difference = abs(np.array(Image.open(work / "one/depth_bw/0000.png")) / 65535 - theirs).max()
    print(f"the largest difference from diffusers: {difference:.1e}")
    sys.exit(not (errors[0] <= constant / 2 and difference < 1e-3))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
