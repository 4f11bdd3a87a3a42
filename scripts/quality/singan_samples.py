"""Train SinGAN on one of scikit-image's photographs, and measure its samples.

    pip install scikit-image
    python scripts/quality/singan_samples.py DIR

docs/performance.md explains the measures. DIR/sheet.png has the photograph and its blurred copies, and then samples.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from running import lorakiln
from skimage import data

PATCH = 7
SAMPLES = 6


def values(picture: Image.Image) -> NDArray[np.float64]:
    return np.asarray(picture.convert("RGB"), float)


def patches(picture: Image.Image) -> NDArray[np.float64]:
    windows = np.lib.stride_tricks.sliding_window_view(values(picture), (PATCH, PATCH, 3))
    return windows.reshape(-1, 3 * PATCH * PATCH)


def nearest_distance(picture: Image.Image, photograph: Image.Image) -> float:
    own, known = patches(picture), patches(photograph)
    squares = (own**2).sum(1)[:, None] - 2 * own @ known.T + (known**2).sum(1)
    return float(np.sqrt(squares.min(1).clip(0) / own.shape[1]).mean())


def sliced_wasserstein(picture: Image.Image, photograph: Image.Image) -> float:
    """Between the two sets of patches, each patch less its mean colour."""
    directions = np.random.default_rng(0).normal(size=(3 * PATCH * PATCH, 512))
    directions /= np.linalg.norm(directions, axis=0)

    def projected(of: Image.Image) -> NDArray[np.float64]:
        pixels = patches(of).reshape(-1, PATCH * PATCH, 3)
        return np.sort((pixels - pixels.mean(1, keepdims=True)).reshape(len(pixels), -1) @ directions, axis=0)

    return float(np.abs(projected(picture) - projected(photograph)).mean())


def distances(pictures: list[Image.Image], photograph: Image.Image) -> str:
    measures = (sliced_wasserstein, nearest_distance)
    sliced, nearest = (np.mean([measure(one, photograph) for one in pictures]) for measure in measures)
    return f"sliced Wasserstein {sliced:.1f}, nearest patch {nearest:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photograph", default="coffee")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    folder, model = args.folder, args.folder / "singan.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    photograph = Image.fromarray(getattr(data, args.photograph)()).convert("RGB")
    photograph.thumbnail((96, 96), Image.Resampling.LANCZOS)
    photograph.save(folder / "photograph.png")
    lorakiln("singan", "train", folder / "photograph.png", "--out", model, "--steps", args.steps)

    def draw(seed: int, scale: int) -> Image.Image:
        path = folder / f"from-{scale}-seed-{seed}.png"
        lorakiln("singan", "sample", model, "--out", path, "--seed", seed, "--from-scale", scale)
        return Image.open(path)

    rows = [[photograph, *(photograph.filter(ImageFilter.GaussianBlur(radius)) for radius in (1, 2, 3))]]
    for radius, blurred in enumerate(rows[0][1:], 1):
        print(f"blurred by {radius} px: {distances([blurred], photograph)}")
    for scale in (0, 1):
        samples = [draw(seed, scale) for seed in range(SAMPLES)]
        apart = np.mean([np.sqrt(np.mean((values(a) - values(b)) ** 2)) for a, b in itertools.combinations(samples, 2)])
        print(f"from scale {scale}: {distances(samples, photograph)}, and {apart:.1f} from each other")
        rows.append(samples)

    width, height = photograph.size
    sheet = Image.new("RGB", (SAMPLES * width, len(rows) * height))
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            sheet.paste(picture, (x * width, y * height))
    sheet.save(folder / "sheet.png")


if __name__ == "__main__":
    main()
