"""Train short LoRAs on a model, and check that other tools get lorakiln's prediction from them.

    pip install torch diffusers transformers peft lycoris-lora
    python scripts/interop.py MODEL PICTURES

MODEL is a diffusers folder of any family. FLUX must have its real width, which diffusers assumes. Each LoRA is loaded
by diffusers, which must use every key. The other kinds are loaded by LyCORIS's modules, which decide their own shapes.
For Z-Image, FLUX.2 klein, Krea 2 and Anima, diffusers loads every file, and a LoKr too where it can.
Each figure is a relative error.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from lycoris.modules.norms import NormModule
from safetensors import safe_open
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Counter = Callable[[torch.Tensor], Any]
# These have their steps in `reference/flow_steps.py`. They go by their denoisers' classes.
FLOW_FAMILIES = {
    "ZImageTransformer2DModel": "z-image",
    "Flux2Transformer2DModel": "klein",
    "Krea2Transformer2DModel": "krea2",
    "CosmosTransformer3DModel": "anima",
}
CAPTION = "a photo of sks"
SIDE = 64
TIMESTEP = 400
LIMIT = 3e-4
RANK = 4
ALPHA = 2

# The flags that train each kind, and the module and the options that LyCORIS makes it with.
LYCORIS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "dora": ("--dora", LoConModule, {"weight_decompose": True, "wd_on_out": False}),
    "dora-output": ("--dora-axis output", LoConModule, {"weight_decompose": True}),
    "lokr": ("--adapter lokr --lokr-factor 8", LokrModule, {"factor": 8}),
    "lokr-dora": (
        "--adapter lokr --set adapter.lokr.decompose_both=true --dora-axis output",
        LokrModule,
        {"decompose_both": True, "weight_decompose": True},
    ),
    "loha": ("--adapter loha", LohaModule, {}),
}
FOR_UNETS = {
    "lokr-tucker": ("--adapter lokr --tucker --train-norms", LokrModule, {"use_tucker": True}),
    "loha-tucker": ("--adapter loha --tucker", LohaModule, {"use_tucker": True}),
}


def lorakiln(*words: object) -> None:
    done = subprocess.run(["lorakiln", *map(str, words), "--device", "cpu"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def reference(name: str) -> Any:
    sys.path.append(str(Path(__file__).parent / "reference"))
    return importlib.import_module(name)


def flow_family(model: Path) -> str | None:
    config = model / "transformer/config.json"
    return FLOW_FAMILIES.get(json.loads(config.read_text())["_class_name"]) if config.exists() else None


def load_pipeline(model: Path) -> Any:
    if flow_family(model) != "anima":
        return diffusers.DiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    # Its index would send each part's loader to the published repository.
    networks = {
        "transformer": diffusers.CosmosTransformer3DModel,
        "text_conditioner": diffusers.AnimaTextConditioner,
        "text_encoder": transformers.Qwen3Model,
    }
    pipe = diffusers.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        **{name: kind.from_pretrained(model / name, dtype=torch.float32) for name, kind in networks.items()},
        tokenizer=transformers.Qwen2Tokenizer.from_pretrained(model / "tokenizer"),
        t5_tokenizer=transformers.T5Tokenizer.from_pretrained(model / "t5_tokenizer"),
    )
    reference("flow_models").pad_without_torchvision(pipe.transformer)
    return pipe


@torch.no_grad()
def predict(pipe: Any, latents: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    if family := FLOW_FAMILIES.get(type(getattr(pipe, "transformer", None)).__name__):
        share = torch.tensor([TIMESTEP / 1000])
        noisy = (1 - share) * latents + share * noise
        return reference("flow_steps").PREDICTORS[family](pipe, noisy, share, [CAPTION])
    if isinstance(pipe, diffusers.FluxPipeline):
        text, pooled, text_ids = pipe.encode_prompt(CAPTION, None)
        share = torch.tensor([TIMESTEP / 1000])
        packed = pipe.transformer(
            hidden_states=pipe._pack_latents((1 - share) * latents + share * noise, *latents.shape),
            img_ids=pipe._prepare_latent_image_ids(1, SIDE // 16, SIDE // 16, "cpu", torch.float32),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            txt_ids=text_ids,
            timestep=share,
            guidance=torch.ones(1),
        ).sample
        return pipe._unpack_latents(packed, SIDE, SIDE, 8)
    text = pipe.encode_prompt(CAPTION, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False)
    sizes = torch.tensor([[SIDE, SIDE, 0, 0, SIDE, SIDE]]).float()
    added = {"text_embeds": text[2], "time_ids": sizes} if len(text) > 2 else None
    noisy = diffusers.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(
        latents, noise, torch.tensor([TIMESTEP])
    )
    return pipe.unet(noisy, TIMESTEP, text[0], added_cond_kwargs=added).sample


def load_with_diffusers(pipe: Any, path: Path, count: Counter = torch.numel) -> int:
    """Return how many numbers of the file's up matrices, or of its LoKr's matrices, went unused."""
    pipe.load_lora_weights(path.parent, weight_name=path.name)
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    loaded = [pair for part in parts for pair in part.named_parameters()]
    return count_numbers(load_file(path).items(), count) - count_numbers(loaded, count)


def count_numbers(tensors: Iterable[tuple[str, torch.Tensor]], count: Counter) -> int:
    return sum(
        int(count(value)) for key, value in tensors if any(mark in key for mark in ("lora_up", "lora_B", "lokr_w"))
    )


def fused(layers: list[Any]) -> torch.nn.Module:
    """One layer that computes for all of these, as in the original files."""
    if len(layers) == 1:
        return layers[0]
    whole = torch.nn.Linear(layers[0].in_features, sum(layer.out_features for layer in layers))
    whole.weight.data = torch.cat([layer.weight for layer in layers])
    whole.bias.data = torch.cat([layer.bias for layer in layers])
    start = 0
    for layer in layers:
        rows = slice(start, start + layer.out_features)
        layer.forward = lambda x, rows=rows: whole(x)[..., rows]
        start = rows.stop
    return whole


def load_with_lycoris(pipe: Any, path: Path, kind: Any, options: dict[str, Any]) -> int:
    """Return how many keys went unused. The run's state tells which of diffusers' layers each module has."""
    lora: Tensors = {key: value.float() for key, value in load_file(path).items()}
    denoiser = pipe.transformer if hasattr(pipe, "transformer") else pipe.unet
    with safe_open(path.with_suffix(".state"), "pt") as state:
        layout = json.loads(state.metadata()["record"])["layout"]
    for entry in layout:
        paths = [path.replace(".", "_") for path in (entry["name"], entry["layers"][0])]
        starts = tuple(f"lora_{network}_{path}." for network in ("unet", "transformer") for path in paths)
        tensors = {key.split(".", 1)[1]: lora.pop(key) for key in list(lora) if key.startswith(starts)}
        layer = fused([denoiser.get_submodule(path) for path in entry["layers"]])
        module = NormModule("", layer) if "w_norm" in tensors else kind("", layer, 1.0, RANK, ALPHA, **options)
        assert tensors.keys() == module.state_dict().keys(), entry["name"]
        assert "alpha" not in tensors or tensors["alpha"] == module.alpha, entry["name"]
        module.load_state_dict(tensors)
        module.apply_to()
    return len(lora)


def kinds_for(model: Path) -> tuple[dict[str, list[str]], dict[str, tuple[str, Any, dict[str, Any]]]]:
    """The flags that train each file, and those of the files that LyCORIS loads."""
    if family := flow_family(model):
        kinds = {"auto": [], "diffusers": ["--naming", "diffusers"]}
        if family in ("z-image", "klein"):
            kinds["kohya"] = ["--naming", "kohya"]
            kinds["queries"] = ["--layers", "to_q"]
            kinds["lokr"] = ["--adapter", "lokr", "--lokr-factor", "2"]
            kinds["whole-lokr"] = [*kinds["lokr"], "--set", "adapter.lokr.full_matrix=true"]
        return kinds, {}
    is_flux = (model / "transformer").is_dir()
    conv = [] if is_flux else ["--conv-rank", "2"]
    kinds = {"kohya": ["--text-lora", *conv], "diffusers": ["--text-lora", "--naming", "diffusers", *conv]}
    of_lycoris = LYCORIS | ({} if is_flux else FOR_UNETS)
    # The state of this kind has diffusers' names, and SDXL's file has the original ones.
    if "XL" in (model / "model_index.json").read_text():
        del of_lycoris["dora"]
    kinds |= {kind: ["--preset", "full", *flags.split()] for kind, (flags, _, _) in of_lycoris.items()}
    return kinds, of_lycoris


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("model", type=Path)
    arguments.add_argument("pictures", type=Path)
    args = arguments.parse_args()
    kinds, of_lycoris = kinds_for(args.model)
    vae = json.loads((args.model / "vae/config.json").read_text())
    channels = vae.get("latent_channels") or vae["z_dim"]
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        batch = {
            "pixels": torch.rand(1, 3, SIDE, SIDE) * 2 - 1,
            "noise": torch.randn(1, channels, SIDE // 8, SIDE // 8),
            "timesteps": torch.tensor([float(TIMESTEP)]),
        }
        save_file(batch, work / "batch", {"captions": json.dumps([CAPTION])})
        for kind, flags in kinds.items():
            lora = work / f"{kind}.safetensors"
            usual = ["--resolution", SIDE, "--steps", 2, "--rank", RANK, "--alpha", ALPHA, "--lr", 1e-2]
            lorakiln("train", "--model", args.model, "--data", args.pictures, "--out", lora, *usual, *flags)
            lorakiln("replay", "--model", args.model, "--lora", lora, "--batch", work / "batch", "--out", work / "ours")
            ours = load_file(work / "ours")
            pipe = load_pipeline(args.model)
            before = predict(pipe, ours["latents"], batch["noise"])
            if kind in of_lycoris:
                unused = load_with_lycoris(pipe, lora, *of_lycoris[kind][1:])
            else:
                unused = load_with_diffusers(pipe, lora)
            theirs = predict(pipe, ours["latents"], batch["noise"])
            error, effect = (((other - theirs).norm() / theirs.norm()).item() for other in (ours["prediction"], before))
            print(f"{kind}: error {error:.1e}, where the LoRA's effect is {effect:.1e}; {unused} unused", flush=True)
            failed |= not error <= LIMIT < effect or unused != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
