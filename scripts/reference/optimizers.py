"""Write tests/fixtures/optimizers.json: the optimizers that step only on the host, and PyTorch's schedules.

    pip install torch transformers prodigyopt schedulefree prodigy-plus-schedule-free came-pytorch dadaptation
    python scripts/reference/optimizers.py

The tensors are in two parameter groups, which stand for the denoiser and a text encoder.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import came_pytorch
import dadaptation
import prodigyopt
import prodigyplus
import schedulefree
import torch
from torch import Tensor
from torch.optim import lr_scheduler
from transformers import optimization

STEPS = 30
SHAPES = [(4, 70), (40, 4), (3, 33, 3, 3), (50,), (36, 5, 1, 1), (2, 3, 3, 3), (6, 7)]
FIRST_OF_TEXT = 4
COUNT = sum(map(math.prod, SHAPES))
Options = dict[str, Any]


def wave(purpose: str, step: int) -> Tensor:
    place = torch.arange(COUNT, dtype=torch.float64)
    return (1.4 * torch.sin(sum(purpose.encode()) + 12.9898 * step + (0.37 * place + 78.233) * place)).float()


def flat(tensors: list[Tensor]) -> Tensor:
    """In lorakiln's order, where a kernel's taps are outermost."""
    return torch.cat([(tensor.permute(2, 3, 0, 1) if tensor.dim() == 4 else tensor).flatten() for tensor in tensors])


def shaped(values: Tensor) -> list[Tensor]:
    parts = zip(values.split([math.prod(shape) for shape in SHAPES]), SHAPES, strict=True)
    return [
        (part.view(*shape[2:], *shape[:2]).permute(2, 3, 0, 1) if len(shape) == 4 else part.view(shape)).contiguous()
        for part, shape in parts
    ]


def optimize(make: Callable[..., Any], rates: list[float], options: Options, stop_text: int = STEPS) -> Options:
    start = 0.1 * wave("values", 0)
    weights = [tensor.clone().requires_grad_() for tensor in shaped(start)]
    parts = [weights[:FIRST_OF_TEXT], weights[FIRST_OF_TEXT:]]
    optimizer = make([{"params": part, "lr": rate} for part, rate in zip(parts, rates, strict=True)], lr=rates[0])
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(1, STEPS + 1):
        gradient = 0.05 * (flat(weights).detach() - wave("target", 0)) + 0.02 * wave("gradient", step)
        for place, (weight, grad) in enumerate(zip(weights, shaped(gradient), strict=True)):
            weight.grad = grad if step <= stop_text or place < FIRST_OF_TEXT else None
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    change = flat(weights).detach() - start
    return {"options": options, "rates": rates, "stop_text": stop_text, "change": change[::23].tolist()}


def prodigy_plus(table: Options, weight_decay: float = 0.0, text_rate: float = 1.0) -> Options:
    theirs = {"eps": None} if table.get("use_atan2") else {}
    theirs |= {key: value for key, value in table.items() if key != "use_atan2"}
    make = partial(prodigyplus.ProdigyPlusScheduleFree, weight_decay=weight_decay, **theirs)
    options = {"kind": "prodigy-schedule-free", "weight_decay": weight_decay, "prodigy_plus": table}
    return optimize(make, [1.0, text_rate], options)


def optimizers() -> list[Options]:
    adamw = schedulefree.AdamWScheduleFree
    # The settings are f32. Rounding the default betas so changes this library's own result by a thousandth.
    dadapt = partial(dadaptation.DAdaptAdam, betas=torch.tensor([0.9, 0.999]).tolist())
    tuned = {"beta1": 0.8, "beta2": 0.95, "weight_decay": 0.3}
    theirs = {"betas": (0.8, 0.95), "weight_decay": 0.3}
    powers = {"r": 0.5, "weight_lr_power": 1.0}
    careful = {"decouple": True, "use_bias_correction": True, "d0": 1e-4, "growth_rate": 1.2}
    came = {"beta3": 0.99, "instability_epsilon": 1e-2, "clip_threshold": 0.5}
    their_came = {"betas": (0.8, 0.95, 0.99), "eps": (1e-5, 1e-2), "clip_threshold": 0.5, "weight_decay": 0.3}
    return [
        optimize(adamw, [0.01, 0.003], {"kind": "adamw-schedule-free"}),
        optimize(
            partial(adamw, eps=1e-3, **theirs, **powers),
            [0.01, 0.01],
            tuned | {"kind": "adamw-schedule-free", "epsilon": 1e-3, "schedule_free": powers},
        ),
        optimize(came_pytorch.CAME, [1e-3, 3e-4], {"kind": "came"}),
        optimize(
            partial(came_pytorch.CAME, **their_came),
            [0.01, 0.01],
            tuned | {"kind": "came", "epsilon": 1e-5, "came": came},
        ),
        optimize(dadapt, [1.0, 1.0], {"kind": "dadapt-adam"}),
        optimize(partial(dadaptation.DAdaptAdam, **theirs), [0.7, 0.7], tuned | {"kind": "dadapt-adam"}),
        optimize(
            partial(dadaptation.DAdaptAdam, **theirs, **careful),
            [1.0, 1.0],
            tuned | {"kind": "dadapt-adam", "dadapt": careful},
        ),
        prodigy_plus({}),
        prodigy_plus({"d0": 1e-4, "d_coef": 1.1, "beta3": 0.9, "schedulefree_c": 20}, 0.3, 0.3),
        prodigy_plus({"d0": 1e-4, "split_groups": False, "d_limiter": False, "prodigy_steps": 9}, text_rate=0.3),
        prodigy_plus({"d0": 1e-4, "split_groups_mean": True, "weight_decay_by_lr": False}, 1e-3, 0.3),
        prodigy_plus({"d0": 1e-3, "use_bias_correction": True, "factored": False, "use_stableadamw": False}),
        prodigy_plus({"d0": 1e-4, "use_atan2": True, "use_orthograd": True}),
        prodigy_plus({"d0": 1e-4, "use_adopt": True, "use_cautious": True}),
        prodigy_plus({"d0": 1e-4, "use_speed": True, "use_grams": True}),
        optimize(torch.optim.AdamW, [0.01, 0.003], {}, stop_text=10),
        optimize(adamw, [0.01, 0.003], {"kind": "adamw-schedule-free"}, stop_text=10),
        optimize(
            partial(prodigyopt.Prodigy, d0=1e-4, **theirs),
            [1.0, 1.0],
            tuned | {"kind": "prodigy", "prodigy": {"d0": 1e-4}},
            stop_text=10,
        ),
        optimize(dadapt, [1.0, 1.0], {"kind": "dadapt-adam"}, stop_text=10),
    ]


def schedules() -> list[Options]:
    """The rates of two groups, whose peaks are 1e-4 and half of that."""
    floored = optimization.get_cosine_with_min_lr_schedule_with_warmup
    cases: list[tuple[Callable[[Any], Any], Options]] = [
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 8, 1e-5), {"shape": "annealing", "period": 8, "min_lr": 1e-5}),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS), {"shape": "annealing"}),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7), {"shape": "warm-restarts", "period": 7}),
        (
            lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2, 2e-5),
            {"shape": "warm-restarts", "period": 3, "period_factor": 2, "min_lr": 2e-5},
        ),
        (lambda o: lr_scheduler.LinearLR(o, total_iters=STEPS), {"shape": "ramp"}),
        (
            lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, STEPS),
            {"shape": "ramp", "first_lr_ratio": 1.0, "final_lr_ratio": 0.1},
        ),
        (
            lambda o: floored(o, 4, STEPS, 1.5, min_lr_rate=0.2),
            {"shape": "cosine-floor", "warmup": 4, "cycles": 3, "final_lr_ratio": 0.2},
        ),
        (lambda o: optimization.get_inverse_sqrt_schedule(o, 4), {"shape": "inverse-sqrt", "warmup": 4}),
        (
            lambda o: optimization.get_inverse_sqrt_schedule(o, 4, 9),
            {"shape": "inverse-sqrt", "warmup": 4, "period": 9},
        ),
        (
            lambda o: optimization.get_wsd_schedule(o, 4, 6, STEPS, min_lr_ratio=0.1),
            {"shape": "stable-decay", "warmup": 4, "cooldown": 0.2, "final_lr_ratio": 0.1},
        ),
    ]
    results = []
    for make, options in cases:
        groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in (1e-4, 5e-5)]
        optimizer = torch.optim.SGD(groups)
        schedule = make(optimizer)
        rates = []
        for _ in range(STEPS):
            rates += schedule.get_last_lr()
            optimizer.step()
            schedule.step()
        results.append({"options": options, "rates": rates})
    return results


if __name__ == "__main__":
    text = json.dumps({"optimizers": optimizers(), "schedules": schedules()})
    short = json.dumps(json.loads(text, parse_float=lambda number: float(f"{float(number):.7g}")))
    (Path(__file__).resolve().parents[2] / "tests/fixtures/optimizers.json").write_text(short + "\n")
