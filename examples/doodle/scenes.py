"""Draw scenes of known depth: shapes before a slanted wall, in a haze that thickens with distance.

python scenes.py OUT_DIR COUNT [SEED]

OUT_DIR gets `pictures`, and `depth` in millimetres, with a patch of zeros where a sensor might have failed.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, HAZE = 128, np.array([235, 240, 245])


def scene(chance: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    slant = chance.uniform(0, 2 * np.pi)
    depth = 7.5 + 1.5 * (x * np.cos(slant) + y * np.sin(slant))
    colours = np.ones((SIDE, SIDE, 3)) * chance.permutation([20, 70, 140])
    for distance in sorted(chance.uniform(2, 5.5, chance.integers(2, 5)), reverse=True):
        cover = Image.new("1", (SIDE, SIDE))
        circle = (*chance.uniform(15, SIDE - 15, 2), 40 + 60 / distance - chance.uniform(20, 32))
        ImageDraw.Draw(cover).regular_polygon(circle, int(chance.choice([3, 4, 6, 30])), chance.uniform(0, 360), 1)
        depth[np.array(cover)], colours[np.array(cover)] = distance, chance.permutation([20, 70, 140])
    clear = np.exp(-depth / 7)[..., None]
    picture = clear * colours + (1 - clear) * HAZE
    top, left = chance.integers(0, SIDE - 10, 2)
    depth[top : top + 10, left : left + 10] = 0
    return picture.round().astype(np.uint8), (1000 * depth).round().astype(np.uint16)


def write(out: Path, count: int, seed: int = 0) -> None:
    chance = np.random.default_rng(seed)
    for number in range(count):
        for name, values in zip(["pictures", "depth"], scene(chance), strict=True):
            (out / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(out / name / f"{number:04}.png")


if __name__ == "__main__":
    write(Path(sys.argv[1]), *map(int, sys.argv[2:]))
