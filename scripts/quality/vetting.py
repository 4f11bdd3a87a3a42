"""Plant flawed pictures among each subject of a dataset, and count what `lorakiln data --vet` names.

    pip install pillow
    python scripts/quality/vetting.py DATASET

DATASET has a folder of JPEG photographs for each subject, as `dataset` in github.com/google/dreambooth has.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image, ImageFilter

BINARY = os.environ.get("LORAKILN", str(Path(__file__).resolve().parents[2] / "target/release/lorakiln"))
PLANTED = {
    "resized.png": "near_duplicate",
    "recompressed.jpg": "near_duplicate",
    "cropped.png": "near_duplicate",
    "blurred.png": "blurred",
    "stranger.jpg": "stranger",
}


def plant(folder: Path, photographs: list[Path], stranger: Path) -> None:
    """The last photograph is there only blurred."""
    for path in photographs[:-1]:
        shutil.copy(path, folder)
    first, second, third, last = (Image.open(photographs[index]).convert("RGB") for index in (0, 1, 2, -1))
    first.reduce(3).save(folder / "resized.png", compress_level=1)
    second.save(folder / "recompressed.jpg", quality=25)
    third.crop((third.width // 10, third.height // 20, *third.size)).save(folder / "cropped.png", compress_level=1)
    last.filter(ImageFilter.GaussianBlur(max(last.size) / 256)).save(folder / "blurred.png", compress_level=1)
    shutil.copy(stranger, folder / "stranger.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    folders = [folder for folder in sorted(parser.parse_args().dataset.iterdir()) if folder.is_dir()]
    subjects = [sorted(folder.glob("*.jpg")) for folder in folders]

    found: Counter[str] = Counter()
    sound = 0
    for index, photographs in enumerate(subjects):
        with tempfile.TemporaryDirectory() as folder:
            plant(Path(folder), photographs, subjects[(index + len(subjects) // 2) % len(subjects)][0])
            command = [BINARY, "data", folder, "--vet", "--json"]
            rows = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
        sound += len(photographs) - 1
        for row in map(json.loads, rows):
            kinds = [finding["kind"] for finding in row["findings"]]
            planted = PLANTED.get(row["file"])
            found[row["file"] if planted else "wrongly"] += planted in kinds if planted else bool(kinds)
            if kinds != ([planted] if planted else []):
                print(f"{folders[index].name}/{row['file']}: {row['findings']}")
    for name in PLANTED:
        print(f"{name}: {found[name]} of {len(subjects)} named")
    print(f"sound photographs: {found['wrongly']} of {sound} named")


if __name__ == "__main__":
    main()
