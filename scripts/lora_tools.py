"""Check and measure the `lora` commands. Linux only.

    pip install torch diffusers transformers peft lycoris-lora
    python scripts/lora_tools.py agree MODEL PICTURES    against NumPy and diffusers, on a diffusers folder
    python scripts/lora_tools.py resize                  a rank-128 SDXL LoRA, against a dense SVD of each layer
    python scripts/lora_tools.py merge FLUX              the memory of a merge into this single file

`agree` gives each error as a multiple of the least that its rank allows, and each prediction's as a relative error.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy
import torch
from interop import CAPTION, LIMIT, SIDE, TIMESTEP, Tensors, load_pipeline, load_with_diffusers, lorakiln, predict
from measure import run
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ENDINGS = {".lora_down.weight": ".lora_up.weight", ".lora_A.weight": ".lora_B.weight"}


def measured(*words: object) -> tuple[dict[str, Any], float, float]:
    """A command's last event, its seconds, and its peak resident memory in MiB."""
    # A child's peak starts at its parent's size, so a small process stands between the two.
    report = "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    between = [sys.executable, "-c", f"import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); {report}"]
    start = time.perf_counter()
    event, stderr, _ = run(*words, card=between)
    return event, time.perf_counter() - start, int(stderr.split()[-1]) / 1024


def changes(path: Path) -> dict[str, numpy.ndarray]:
    """Each module's change to its layer."""
    lora = {key: value.double().numpy() for key, value in load_file(path).items()}
    found = {}
    for key, down in lora.items():
        for ending, other in ENDINGS.items():
            if key.endswith(ending):
                name, rank = key.removesuffix(ending), len(down)
                scale = lora.get(f"{name}.alpha", rank) / rank
                found[name] = scale * lora[name + other].reshape(-1, rank) @ down.reshape(rank, -1)
    return found


def worst_excess(exact: dict[str, numpy.ndarray], ours: dict[str, numpy.ndarray], rank: int) -> float:
    def excess(name: str) -> float:
        least = numpy.linalg.norm(numpy.linalg.svd(exact[name], compute_uv=False)[rank:])
        rounding = 1e-4 * numpy.linalg.norm(exact[name])
        return float(numpy.linalg.norm(exact[name] - ours[name]) / max(least, rounding, 1e-30))

    return max(map(excess, ours))


def write_fine_tune(model: Path, tuned: Path) -> dict[str, numpy.ndarray]:
    """Add to each of the denoiser's matrices one of full rank, and return those."""
    denoiser = "unet" if (model / "unet").is_dir() else "transformer"
    added = {}
    for path in (tuned / denoiser).glob("*.safetensors"):
        weights = load_file(path)
        for key, weight in weights.items():
            if weight.dim() > 1:
                change = 0.02 * weight.float().std() * torch.randn(weight.shape)
                weights[key] = weight.float() + change
                added[f"{denoiser}.{key.removesuffix('.weight')}"] = change.flatten(1).double().numpy()
        save_file(weights, path, {"format": "pt"})
    return added


def agree(model: Path, pictures: Path, work: Path) -> bool:
    def file(name: str) -> Path:
        return work / f"{name}.safetensors"

    def tool(name: str, *words: object) -> None:
        lorakiln("lora", *words, "--out", file(name), "--save-precision", "f32")

    usual = ["--model", model, "--data", pictures, "--resolution", SIDE, "--steps", 4, "--lr", 3e-3]
    more = ["--conv-rank", 4, "--text-lora"] if (model / "unet").is_dir() else []
    lorakiln("train", *usual, "--out", file("a"), "--rank", 8, "--alpha", 4, *more)
    lorakiln("train", *usual, "--out", file("b"), "--rank", 4, "--seed", 1, "--adapter", "lokr", "--lokr-factor", 2)
    tool("resize", "resize", file("a"), "--rank", 2)
    tool("keep", "resize", file("a"), "--keep", 0.9)
    tool("from-lokr", "resize", file("b"), "--rank", 4)
    tool("merge", "merge", f"{file('a')}:0.7", f"{file('resize')}:-0.4", file("b"))
    tool("convert", "convert", file("a"), "--naming", "diffusers", "--model", model)
    tool("uneven", "resize", file("convert"), "--keep", 0.9)
    tool("mixed", "merge", file("uneven"), file("b"))
    tool("back", "convert", file("uneven"), "--naming", "auto", "--model", model)
    lorakiln("lora", "metadata", file("a"), "--strip", "--out", file("strip"))
    lorakiln("lora", "merge", f"{file('a')}:0", "--model", model, "--out", work / "tuned")
    added = write_fine_tune(model, work / "tuned")
    tool("extract", "extract", "--model", model, "--tuned", work / "tuned", "--rank", 4)
    tool("apart", "extract", "--model", model, "--tuned", work / "tuned", "--rank", 4, "--naming", "diffusers")

    excesses = [
        worst_excess(changes(file("a")), changes(file("resize")), 2),
        worst_excess(added, changes(file("apart")), 4),
    ]
    print(f"resize: {excesses[0]:.5f}; extract: {excesses[1]:.5f}")
    holds = max(excesses) <= 1.01

    vae = json.loads((model / "vae/config.json").read_text())
    batch = {
        "pixels": torch.rand(1, 3, SIDE, SIDE) * 2 - 1,
        "noise": torch.randn(1, vae.get("latent_channels") or vae["z_dim"], SIDE // 8, SIDE // 8),
        "timesteps": torch.tensor([float(TIMESTEP)]),
    }
    save_file(batch, work / "batch", {"captions": json.dumps([CAPTION])})
    together = ["--base-lora", f"{file('a')}:0.7", "--base-lora", f"{file('resize')}:-0.4", "--lora", file("b")]
    sources: dict[str, list[Any]] = {
        "merge": together,
        "convert": ["--lora", file("a")],
        "strip": ["--lora", file("a")],
    }
    for name in (
        "resize",
        "keep",
        "from-lokr",
        "merge",
        "convert",
        "uneven",
        "mixed",
        "back",
        "strip",
        "extract",
        "apart",
    ):
        loras = sources.get(name, ["--lora", file(name)])
        lorakiln("replay", "--model", model, *loras, "--batch", work / "batch", "--out", work / "ours")
        ours = load_file(work / "ours")
        pipe = load_pipeline(model)
        # diffusers drops the zeros of a module that was fused from separate ones.
        unused = load_with_diffusers(pipe, file(name), torch.count_nonzero if name == "back" else torch.numel)
        theirs = predict(pipe, ours["latents"], batch["noise"])
        error = ((ours["prediction"] - theirs).norm() / theirs.norm()).item()
        print(f"{name} in diffusers: error {error:.1e}; {unused} unused", flush=True)
        holds &= error <= LIMIT and unused == 0
    return holds


def random_lora(layers: dict[str, tuple[int, int]], rank: int) -> Tensors:
    lora = {}
    for layer, (outputs, inputs) in layers.items():
        name = "lora_unet_" + layer.replace(".", "_")
        lora[f"{name}.lora_down.weight"] = (torch.randn(rank, inputs) / inputs**0.5).half()
        lora[f"{name}.lora_up.weight"] = (0.02 * torch.randn(outputs, rank)).half()
        lora[f"{name}.alpha"] = torch.tensor(float(rank))
    return lora


def resize(work: Path) -> bool:
    """PyTorch takes only the thin SVD, and neither reads nor writes a file."""
    sys.path.append(str(Path(__file__).parent / "speed"))
    from denoisers import adapted_layers, denoiser

    with torch.device("meta"):
        unet = denoiser("sdxl", False)
    layers = {name: tuple(layer.weight.shape) for name, layer in adapted_layers("sdxl", unet).items()}
    lora = random_lora(layers, 128)
    save_file(lora, work / "large.safetensors")
    _, ours, resident = measured(
        "lora", "resize", work / "large.safetensors", "--rank", 32, "--out", work / "small.safetensors"
    )

    start = time.perf_counter()
    for key in (key for key in lora if key.endswith("lora_down.weight")):
        torch.linalg.svd(lora[key.replace("lora_down", "lora_up")].float() @ lora[key].float(), full_matrices=False)
    theirs = time.perf_counter() - start
    print(
        f"{len(layers)} layers: {ours:.1f} s in {resident:.0f} MiB; PyTorch {theirs:.1f} s; {theirs / ours:.1f} times"
    )
    return theirs >= 5 * ours


def merge(model: Path, work: Path) -> bool:
    with safe_open(model, "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys() if "_blocks." in key}
    layers = {key.removesuffix(".weight"): tuple(shape) for key, shape in shapes.items() if len(shape) == 2}
    save_file(random_lora(layers, 32), work / "lora.safetensors")
    done, seconds, resident = measured(
        "lora", "merge", work / "lora.safetensors", "--model", model, "--out", work / "m.safetensors"
    )
    print(f"{len(layers)} layers, {done['bytes'] / 1e9:.1f} GB: {seconds:.0f} s in {resident:.0f} MiB")
    return resident < 2048


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks: dict[str, Any] = {"agree": agree, "resize": resize, "merge": merge}
    arguments.add_argument("check", choices=checks)
    arguments.add_argument("paths", type=Path, nargs="*")
    args = arguments.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        sys.exit(not checks[args.check](*args.paths, Path(work)))


if __name__ == "__main__":
    main()
