"""Score two runs of Doodle, and compare each save's likeness with a score of its colours that knows the subject.

    pip install torch diffusers transformers peft scipy
    python scripts/quality/scores.py WORK_DIR

The first run is the demo's. The second is made to overfit: it has three pictures and a high rank.
For the score of colours, diffusers draws twelve pictures with each save. It is how well each of the subject's colours
overlaps that colour in the closest training picture (intersection over union).
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from running import DOODLE, lorakiln
from scipy.stats import spearmanr

PALETTE = [
    (220, 40, 40), (245, 140, 30), (250, 220, 50), (50, 170, 70), (40, 90, 220), (140, 60, 190),
    (250, 160, 200), (120, 75, 40), (245, 245, 245), (130, 130, 130), (20, 20, 20),
]  # fmt: skip
PROMPTS = [f"a sks on a {colour} background" for colour in ("green", "pink", "gray", "purple")]


def colours(picture: Image.Image) -> np.ndarray:
    return np.square(np.array(picture.convert("RGB"), int)[:, :, None] - PALETTE).sum(-1).argmin(-1)


def overlap(drawn: np.ndarray, example: np.ndarray) -> float:
    own = [colour for colour in np.unique(example) if colour != example[2, 2] and (example == colour).mean() > 0.02]
    masks = [(drawn == colour, example == colour) for colour in own]
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in masks]))


def score_of_colours(save: Path) -> float:
    pipe = diffusers.DiffusionPipeline.from_pretrained(DOODLE / "model", dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    if save.exists():
        pipe.load_lora_weights(save)
    generator = torch.Generator().manual_seed(0)
    drawn = pipe(PROMPTS * 3, num_inference_steps=20, guidance_scale=2, generator=generator).images
    examples = [colours(Image.open(path)) for path in (DOODLE / "subject").glob("*.png")]
    return float(np.mean([max(overlap(colours(picture), example) for example in examples) for picture in drawn]))


def train(out: Path, *flags: object) -> list[dict[str, Any]]:
    prompts = [word for prompt in PROMPTS for word in ("--sample-prompt", prompt)]
    events = lorakiln("train", "--model", DOODLE / "model", "--out", out, "--lr", 2e-3, "--score", *prompts, *flags)
    for event in events:
        if event["event"] in ("score", "recommended"):
            print(event)
    return [event for event in events if event["event"] == "score"]


def main(work: Path) -> None:
    few = work / "few"
    few.mkdir(parents=True)
    usual = ["--data", DOODLE / "subject", "--rank", 8, "--batch", 4, "--steps", 300]
    scores = train(work / "usual.safetensors", *usual, "--sample-every", 20)
    known = [score_of_colours(work / f"usual-step{score['step']:08}.safetensors") for score in scores]
    print("Scores of colours:", np.round(known, 2))
    print(f"Spearman's correlation: {spearmanr([score['likeness'] for score in scores], known).statistic:.2f}")

    for path in (DOODLE / "subject").glob("0[0-2].*"):
        shutil.copy(path, few)
    overfitting = ["--data", few, "--rank", 32, "--batch", 3, "--steps", 600]
    train(work / "overfit.safetensors", *overfitting, "--sample-every", 50)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
