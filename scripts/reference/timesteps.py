"""Write the quantiles of σ that other trainers' own code draws, for the test of timesteps.

pip install torch diffusers
python scripts/reference/timesteps.py MUSUBI_TUNER SD_SCRIPTS AI_TOOLKIT ONETRAINER

Each argument is a checkout. Only the functions that draw are taken from it, so that none of its packages is needed.
"""

import ast
import json
import math
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy
import torch

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/timesteps.json"
DRAWS = 200_000
QUANTILES = [0.03, 0.25, 0.5, 0.75, 0.97]
# The picture is 768 px square, where no two rules of shifting agree.
SIDE = 768
PATCHES = (SIDE // 16) ** 2

Case = dict[str, Any]


def definitions(file: Path, *names: str, **scope: Any) -> dict[str, Any]:
    """Run the functions, methods and classes of these names, and nothing else of the file."""
    nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
    found = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names]
    scope |= dict(torch=torch, math=math, np=numpy)
    exec("\n".join(["from __future__ import annotations", *map(ast.unparse, found)]), scope)
    return scope


def latents(count: int, is_packed: bool = False) -> torch.Tensor:
    """Only their shape counts, so they take no memory."""
    side = SIDE // (16 if is_packed else 8)
    return torch.zeros(1).expand(count, 0, side, side)


def case(sigmas: torch.Tensor, **source: Any) -> Case:
    quantiles = numpy.quantile(sigmas.flatten().double().numpy(), QUANTILES)
    return source | dict(sigmas=[round(float(sigma), 4) for sigma in quantiles])


def toml(settings: dict[str, Any]) -> str:
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())


def arguments(**settings: Any) -> SimpleNamespace:
    usual = dict(discrete_flow_shift=1.0, sigmoid_scale=1.0, weighting_scheme="none", ip_noise_gamma=None)
    levels = dict(logit_mean=0.0, logit_std=1.0, mode_scale=1.29, min_timestep=None, max_timestep=None)
    return SimpleNamespace(**(usual | levels | dict(preserve_distribution_shape=False) | settings))


def level_sigmas(scheduler: Any, timesteps: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """What both trainers' `get_sigmas` finds, with a search for each draw that would take minutes."""
    return (timesteps / 1000).view(-1, 1, 1, 1)


def musubi(root: Path) -> Iterator[Case]:
    source = root / "src/musubi_tuner"
    helpers = runpy.run_path(str(source / "training/timesteps.py")) | dict(get_sigmas=level_sigmas)
    utils = SimpleNamespace(**definitions(source / "utils/train_utils.py", "get_lin_function"))
    name = "get_noisy_model_input_and_timesteps"
    function = definitions(source / "training/trainer_base.py", name, train_utils=utils, **helpers)[name]
    bases = dict(SchedulerMixin=diffusers.SchedulerMixin, ConfigMixin=diffusers.ConfigMixin)
    scheduler = definitions(
        source / "modules/scheduling_flow_match_discrete.py",
        "FlowMatchDiscreteScheduler",
        register_to_config=diffusers.configuration_utils.register_to_config,
        **bases,
    )["FlowMatchDiscreteScheduler"]

    def draw(module: str, **settings: Any) -> torch.Tensor:
        args = arguments(**(dict(timestep_sampling="sigma") | settings))
        pictures = latents(DRAWS // 4 if args.preserve_distribution_shape else DRAWS, module == "flux_2")
        trainer = SimpleNamespace(num_timestep_buckets=None)
        levels = scheduler(shift=args.discrete_flow_shift, reverse=True, solver="euler")
        _, timesteps = function(trainer, args, pictures, pictures, None, levels, "cpu", torch.float32)
        # It adds 1 to the timestep of a continuous draw, after the noise has been mixed in.
        return torch.as_tensor(timesteps - int(args.timestep_sampling != "sigma")) / 1000

    yield case(draw("zimage", timestep_sampling="shift", discrete_flow_shift=2.0), preset="z-image")
    yield case(draw("flux_2", timestep_sampling="flux2_shift"), preset="klein")
    yield case(draw("flux_2", timestep_sampling="flux2_shift"), preset="klein-9b")
    yield case(draw("krea2", timestep_sampling="krea2_shift"), preset="krea2")

    sized = "flux_shift flux2_shift qwen_shift krea2_shift ideogram4_shift qinglong_flux qinglong_qwen".split()
    limits = dict(discrete_flow_shift=3.0, min_timestep=200, max_timestep=700)
    others: list[dict[str, Any]] = [
        dict(discrete_flow_shift=3.0),
        dict(weighting_scheme="logit_normal", logit_mean=0.5, logit_std=1.5),
        dict(weighting_scheme="mode", **limits),
        dict(timestep_sampling="uniform", discrete_flow_shift=3.0),
        dict(timestep_sampling="sigmoid", sigmoid_scale=1.3),
        dict(timestep_sampling="shift"),
        dict(timestep_sampling="shift", **limits),
        dict(timestep_sampling="shift", preserve_distribution_shape=True, **limits),
        dict(timestep_sampling="logsnr", logit_mean=-6.0, logit_std=2.0),
        dict(timestep_sampling="qinglong_flux", logit_mean=-6.0, logit_std=2.0),
    ]
    runs = [(module, dict(timestep_sampling=word)) for module in ["zimage", "flux_2"] for word in sized]
    for module, settings in runs + [("krea2", settings) for settings in others]:
        text = toml(dict(dit="model", network_module=f"networks.lora_{module}") | settings)
        yield case(draw(module, **settings), file="musubi.toml", text=text)


def kohya(root: Path) -> Iterator[Case]:
    names = ["get_noisy_model_input_and_timesteps", "get_lin_function", "time_shift"]
    names.append("compute_density_for_timestep_sampling")
    function = definitions(root / "library/flux_train_utils.py", *names, get_sigmas=level_sigmas)[names[0]]

    def draw(**settings: Any) -> torch.Tensor:
        args = arguments(**settings)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=args.discrete_flow_shift)
        return torch.as_tensor(function(args, scheduler, latents(DRAWS), latents(DRAWS), "cpu", torch.float32)[2])

    yield case(draw(timestep_sampling="sigmoid"), preset="anima")
    yield case(draw(timestep_sampling="flux_shift"), preset="flux")

    models: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (dict(network_module="networks.lora_anima"), dict(timestep_sampling="sigmoid")),
        (
            dict(network_module="networks.lora_flux", model_type="chroma"),
            dict(timestep_sampling="sigma", discrete_flow_shift=3.0),
        ),
    ]
    for model, defaults in models:
        for word in [None, "sigma", "uniform", "shift", "flux_shift"]:
            settings = dict(timestep_sampling=word) if word else {}
            yield case(draw(**(defaults | settings)), file="kohya.toml", text=toml(model | settings))


def toolkit(root: Path) -> Iterator[Case]:
    name = "CustomFlowMatchEulerDiscreteScheduler"
    scheduler = definitions(
        root / "toolkit/samplers/custom_flowmatch_sampler.py",
        name,
        "calculate_shift",
        FlowMatchEulerDiscreteScheduler=diffusers.FlowMatchEulerDiscreteScheduler,
    )[name]
    # `BaseSDTrainProcess` takes the patch's size from the transformer's config, which has 2 for none of these.
    models = {
        "zimage": "z_image/z_image.py",
        "flux2_klein_4b": "flux2/flux2_model.py",
        "krea2": "krea2/krea2.py",
        "anima": "anima/anima.py",
        "chroma": "chroma/chroma_model.py",
        "flux_kontext": "flux_kontext/flux_kontext.py",
    }
    runs = [(arch, "shift") for arch in models] + [("zimage", word) for word in ["sigmoid", "linear", "weighted"]]
    for arch, word in runs:
        body = ast.parse((root / "extensions_built_in/diffusion_models" / models[arch]).read_text()).body
        assignments = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
        levels = scheduler(**ast.literal_eval(assignments["scheduler_config"]))
        timesteps = levels.set_train_timesteps(DRAWS, "cpu", word, latents(1, arch.startswith("flux2")), 1)
        process = dict(model=dict(arch=arch), network=dict(linear=4), train=dict(timestep_type=word))
        text = json.dumps(dict(job="extension", config=dict(name="job", process=[process])))
        yield case(timesteps / 1000, file="job.json", text=text)


def onetrainer(root: Path) -> Iterator[Case]:
    kinds = "UNIFORM LOGIT_NORMAL HEAVY_TAIL BETA COS_MAP SIGMOID INVERTED_PARABOLA".split()
    name = "_get_timestep_discrete"
    function = definitions(
        root / "modules/modelSetup/mixin/ModelSetupNoiseMixin.py",
        name,
        TimestepDistribution=SimpleNamespace(**{kind: kind for kind in kinds}),
    )[name]
    usual = dict(timestep_shift=1.0, min_noising_strength=0, max_noising_strength=1, noising_bias=0, noising_weight=0)
    parabola = dict(model_type="CHROMA_1", timestep_distribution="INVERTED_PARABOLA", noising_weight=7.7)
    runs: list[dict[str, Any]] = [
        dict(model_type="Z_IMAGE", timestep_distribution="LOGIT_NORMAL"),
        dict(model_type="FLUX_2", timestep_distribution="LOGIT_NORMAL", dynamic_timestep_shifting=True),
        parabola,
        parabola | dict(noising_bias=0.2, timestep_shift=2.0, min_noising_strength=0.3),
    ]
    size = dict(base_image_seq_len=256, max_image_seq_len=4096, base_shift=0.5, max_shift=1.15)
    model = SimpleNamespace(noise_scheduler=SimpleNamespace(config=SimpleNamespace(**size)))
    by_size = definitions(root / "modules/model/Flux2Model.py", "calculate_timestep_shift")["calculate_timestep_shift"]
    for settings in runs:
        shift = by_size(model, SIDE // 8, SIDE // 8) if settings.get("dynamic_timestep_shifting") else None
        setup, config = SimpleNamespace(**{"__weights": None}), SimpleNamespace(**(usual | settings))
        timesteps = function(setup, 1000, False, torch.default_generator, DRAWS, config, shift)
        text = json.dumps(dict(training_method="LORA") | settings)
        yield case((timesteps + 1) / 1000, file="onetrainer.json", text=text)


def main() -> None:
    torch.manual_seed(0)
    readers = zip([musubi, kohya, toolkit, onetrainer], sys.argv[1:], strict=True)
    cases = ",\n".join(json.dumps(case) for read, root in readers for case in read(Path(root)))
    OUT.write_text(f'{{"patches": {PATCHES}, "quantiles": {QUANTILES}, "cases": [\n{cases}\n]}}\n')


if __name__ == "__main__":
    main()
