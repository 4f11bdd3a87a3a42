"""Compare lorakiln's text decoder with transformers', on published weights.

    pip install torch diffusers transformers safetensors
    python scripts/reference/real_decoder.py target/release/lorakiln Qwen/Qwen3-0.6B

Any Qwen3 or Llama of 28 layers or more will do, such as HuggingFaceTB/SmolLM2-135M-Instruct. It becomes the text
encoder of the stored tiny klein, so states 9, 18 and 27 are compared, for the caption's tokens and for the padding.
transformers is given the tokens that it finds by Qwen's rules in the model's own vocabulary.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import flow_tokenizer
import torch
import transformers
from flow_families import random_batch, write
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from families import OUT, randomized

CAPTIONS = [
    "a photo of sks dog, sitting on Grandma's sofa",
    '1girl,  long_hair, (masterpiece), cafe\u0301 at 3pm, 2026, a sign that reads "東京",\nwatercolour with soft edges',
    "",
    "A lighthouse stands on a cliff at dusk, and gulls circle above the waves. " * 40,
]
STATES = [9, 18, 27]
# The limits on the relative error of any one token's state.
LIMITS = {"f32": 3e-4, "f16": 2e-2, "bf16": 1.2e-1}


def write_tokenizer(source: Path, folder: Path) -> Any:
    """Another model's vocabulary may lack the tokens of thought, so they replace its last two whole tokens."""
    whole = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = whole["model"]["vocab"]
    added = whole["added_tokens"]
    lacking = [name for name in flow_tokenizer.THINKING if all(token["content"] != name for token in added)]
    for token, name in zip(reversed(added), lacking, strict=False):
        vocabulary[name] = vocabulary.pop(token["content"])
        token["content"] = name
    rules = json.loads(flow_tokenizer.qwen_tokenizer().backend_tokenizer.to_str())
    whole |= {key: rules[key] for key in ("normalizer", "pre_tokenizer")}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").unlink()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        pad_token=flow_tokenizer.PAD,
        chat_template=flow_tokenizer.TEMPLATE,
    )


def write_model(source: Path, folder: Path, width: int) -> None:
    shutil.copytree(OUT / "klein", folder, ignore=shutil.ignore_patterns("text_encoder"))
    shutil.copytree(source, folder / "text_encoder")
    model_class = diffusers.Flux2Transformer2DModel
    config = model_class.load_config(folder / "transformer") | {"joint_attention_dim": len(STATES) * width}
    randomized(model_class.from_config(config)).save_pretrained(folder / "transformer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lorakiln")
    parser.add_argument("model", help="a Hugging Face id")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="f32", choices=LIMITS)
    args = parser.parse_args()

    source = Path(snapshot_download(args.model, allow_patterns=["*.json", "model*.safetensors"]))
    encoder = transformers.AutoModel.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        batch = Path(scratch) / "batch.safetensors"
        out = Path(scratch) / "ours.safetensors"
        write_model(source, folder, encoder.config.hidden_size)
        tokenizer = write_tokenizer(source, folder / "tokenizer")
        timesteps = {"timesteps": torch.full([len(CAPTIONS)], 500.0)}
        write(batch, random_batch("klein", len(CAPTIONS)) | timesteps, torch.float, CAPTIONS)
        files: list[Any] = ["--model", folder, "--lora", folder / "lora.safetensors", "--batch", batch, "--out", out]
        hardware = ["--device", args.device, "--precision", args.precision]
        subprocess.run([args.lorakiln, "replay", *files, *hardware], check=True)
        ours = load_file(out)["text"].unflatten(2, (len(STATES), -1))

    theirs = diffusers.Flux2KleinPipeline._get_qwen3_prompt_embeds(encoder, tokenizer, CAPTIONS).reshape(ours.shape)
    errors = (ours - theirs).norm(dim=3) / theirs.norm(dim=3)
    for k, state in enumerate(STATES):
        peak = theirs[:, :, k].abs().max()
        median = errors[:, :, k].median()
        print(f"State {state}, with values up to {peak:.0f}: median {median:.1e}, worst {errors[:, :, k].max():.1e}")
    if not errors.max() <= LIMITS[args.precision]:
        sys.exit(f"a token is off by more than {LIMITS[args.precision]:.0e}")


if __name__ == "__main__":
    main()
