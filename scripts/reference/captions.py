"""Caption five photographs with transformers and then with lorakiln, on the CPU in f32, and compare tokens and time.

    pip install torch torchvision transformers timm scikit-image
    python scripts/reference/captions.py --tiles 4

transformers takes the pictures one by one, and with --batched also together. Its times include loading the model, but
not Python's imports. lorakiln's is that of the whole command.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from vision_networks import PHOTOGRAPHS, QUESTION, SMOLVLM, answers, photograph

BINARY = os.environ.get("LORAKILN", str(Path(__file__).resolve().parents[2] / "target/release/lorakiln"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--tiles", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--batched", action="store_true")
    args = parser.parse_args()

    weights = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    classes = transformers.Idefics3ForConditionalGeneration, transformers.Idefics3Processor
    start = time.perf_counter()
    model, processor = classes[0].from_pretrained(weights, dtype=torch.float32), classes[1].from_pretrained(weights)
    loading = time.perf_counter() - start
    pictures = [photograph(name) for name in PHOTOGRAPHS]
    start = time.perf_counter()
    expected = [answers(model, processor, [picture], args.tiles, args.max_tokens)[0] for picture in pictures]
    theirs = {"one by one": time.perf_counter() - start}
    if args.batched:
        start = time.perf_counter()
        answers(model, processor, pictures, args.tiles, args.max_tokens)
        theirs["together"] = time.perf_counter() - start
    del model

    with tempfile.TemporaryDirectory() as folder:
        for name, picture in zip(PHOTOGRAPHS, pictures, strict=True):
            picture.save(Path(folder) / name)
        flags = ["--model", args.model, "--prompt", QUESTION, "--tiles", args.tiles, "--max-tokens", args.max_tokens]
        start = time.perf_counter()
        output = subprocess.check_output([BINARY, "caption", folder, "--device", "cpu", "--json", *map(str, flags)])
        ours = time.perf_counter() - start
    rows = {row["file"]: row for row in map(json.loads, output.splitlines()) if row["event"] == "caption"}

    are_equal = [rows[name]["tokens"] == tokens for name, tokens in zip(PHOTOGRAPHS, expected, strict=True)]
    for name, tokens, is_equal in zip(PHOTOGRAPHS, expected, are_equal, strict=True):
        print(f"{name}: {len(tokens)} tokens, {'equal' if is_equal else 'DIFFERENT'}: {rows[name]['caption']}")
    print(f"lorakiln: {ours:.1f} s")
    for way, seconds in theirs.items():
        print(f"transformers, {way}: {loading:.1f} + {seconds:.1f} s, a ratio of {(loading + seconds) / ours:.2f}")
    sys.exit(not all(are_equal))


if __name__ == "__main__":
    main()
