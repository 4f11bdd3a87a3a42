"""Fine-tune Doodle on the demo's face with and without prior preservation, and see what is left of its shapes.

pip install torch diffusers transformers
python scripts/quality/prior.py WORK_DIR

diffusers draws each shape from the same noise with each model. A figure is how well the pixels of the asked colour
overlap the base model's (intersection over union). No prompt here is among the class prompts.
"""

import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from running import DOODLE, lorakiln

SHAPES = ["circle", "square", "triangle", "hexagon", "star", "flower", "ring", "cross", "moon", "bar"]
COLOURS = {"red": (220, 40, 40), "white": (245, 245, 245), "blue": (40, 90, 220)}
ASKED = [(shape, *pair) for pair in [("red", "green"), ("white", "blue"), ("blue", "pink")] for shape in SHAPES]
CLASS = [(shape, *pair) for pair in [("orange", "purple"), ("green", "black"), ("pink", "brown")] for shape in SHAPES]


def prompt(shape: str, colour: str, background: str) -> str:
    return f"a {colour} {shape} on a {background} background"


def draw(model: Path) -> np.ndarray:
    pipe = diffusers.DiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    return np.array(
        pipe(
            [prompt(*subject) for subject in ASKED], num_inference_steps=20, guidance_scale=2, generator=generator
        ).images
    )


def main(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    usual = ["train", "--full", "--model", DOODLE / "model", "--data", DOODLE / "subject", "--lr", 2e-4, "--batch", 4]
    prior = [word for subject in CLASS for word in ("--class-prompt", prompt(*subject))]
    lorakiln(*usual, "--steps", 300, "--out", work / "without")
    # Half of these steps' pictures are the class's, so the face is seen as often.
    lorakiln(*usual, "--steps", 600, "--out", work / "with", *prior, "--class-pictures", 60)

    rows = [draw(model) for model in (DOODLE / "model", work / "without", work / "with")]
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows])).save(work / "shapes.png")
    wanted = np.array([COLOURS[colour] for _, colour, _ in ASKED])[:, None, None]
    base, *others = (np.linalg.norm(row - wanted, axis=-1) < 70 for row in rows)
    without, kept = (np.mean((mask & base).sum((1, 2)) / (mask | base).sum((1, 2)).clip(1)) for mask in others)
    print(f"overlap with the base model's shapes: {without:.2f} without prior preservation, {kept:.2f} with it")
    sys.exit(not kept > without + 0.05)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
