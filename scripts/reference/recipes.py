"""Write tests/fixtures/recipes.json: 20 steps of each optimizer, schedule and loss option in PyTorch.

    pip install torch transformers bitsandbytes prodigyopt lion-pytorch
    python scripts/reference/recipes.py

Optimizers and schedules are their libraries' own. The losses are kohya's formulas and Marigold's, differentiated by
autograd. All random numbers come from `wave`, which the tests have too.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitsandbytes
import lion_pytorch
import prodigyopt
import torch
import transformers
from torch import Tensor
from torch.nn import functional

STEPS = 20
SHAPES = [(8, 520), (40, 8), (2, 3, 3, 3), (5, 2, 1, 1)]
CELLS = (12, 20)
CHANNELS = 4
Options = dict[str, Any]


def wave(purpose: str, step: int, count: int) -> Tensor:
    place = torch.arange(count, dtype=torch.float64)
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


def optimize(make: Callable[[list[Tensor]], Any], rate: float, options: Options) -> Options:
    count = sum(map(math.prod, SHAPES))
    start = 0.1 * wave("values", 0, count)
    weights = [tensor.clone().requires_grad_() for tensor in shaped(start)]
    optimizer = make(weights)
    average = start.clone()
    for step in range(1, STEPS + 1):
        gradient = 0.05 * (flat(weights).detach() - wave("target", 0, count)) + 0.02 * wave("gradient", step, count)
        for weight, grad in zip(weights, shaped(gradient), strict=True):
            weight.grad = grad
        if largest := options.get("largest_norm", 1.0):
            torch.nn.utils.clip_grad_norm_(weights, largest)
        optimizer.step()
        average.lerp_(flat(weights).detach(), 1 - options.get("average", 0.0))
    change = average - start
    return {"options": options, "rate": rate, "change": torch.cat([change[:-64:41], change[-64:]]).tolist()}


def optimizers() -> list[Options]:
    adamw = torch.optim.AdamW
    adafactor = transformers.Adafactor
    prodigy = prodigyopt.Prodigy
    tuned = {"beta1": 0.8, "beta2": 0.95, "weight_decay": 0.3}
    theirs = {"betas": (0.8, 0.95), "weight_decay": 0.3}
    fixed = {"relative_step": False, "scale_parameter": False}
    relative = {"relative_step": True, "scale_parameter": True}
    warming = relative | {"warmup_init": True}
    clipped = fixed | {"clip_threshold": 0.5, "decay_rate": -0.6}
    careful = {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 2.0, "d0": 1e-4}
    slow = {"decouple": False, "growth_rate": 1.5, "beta3": 0.9, "d0": 1e-4}
    cases: list[tuple[Callable[[list[Tensor]], Any], float, Options]] = [
        (lambda w: adamw(w, 0.01), 0.01, {}),
        (lambda w: adamw(w, 0.01, eps=1e-3, **theirs), 0.01, tuned | {"epsilon": 1e-3, "largest_norm": 0.0}),
        (lambda w: adamw(w, 0.01), 0.01, {"average": 0.9}),
        (lambda w: bitsandbytes.optim.AdamW8bit(w, 0.01), 0.01, {"kind": "adamw8bit"}),
        (lambda w: lion_pytorch.Lion(w, 0.01), 0.01, {"kind": "lion"}),
        (lambda w: lion_pytorch.Lion(w, 0.01, **theirs), 0.01, tuned | {"kind": "lion"}),
        (lambda w: adafactor(w, 0.01, **fixed), 0.01, {"kind": "adafactor"}),
        (lambda w: adafactor(w), 0.5, {"kind": "adafactor", "adafactor": relative}),
        (lambda w: adafactor(w, **warming), 0.5, {"kind": "adafactor", "adafactor": warming}),
        (
            lambda w: adafactor(w, 0.01, beta1=0.8, weight_decay=0.3, **clipped),
            0.01,
            {"kind": "adafactor", "beta1": 0.8, "weight_decay": 0.3, "adafactor": clipped},
        ),
        (lambda w: prodigy(w), 1.0, {"kind": "prodigy"}),
        (lambda w: prodigy(w, 0.7, **theirs, **careful), 0.7, tuned | {"kind": "prodigy", "prodigy": careful}),
        (lambda w: prodigy(w, **theirs, **slow), 1.0, tuned | {"kind": "prodigy", "prodigy": slow}),
    ]
    return [optimize(*case) for case in cases]


def schedules() -> list[Options]:
    results = []
    cases: list[tuple[str, dict[str, Any], Any]] = [
        ("constant_with_warmup", {"shape": "constant"}, {}),
        ("linear", {"shape": "linear"}, {}),
        ("cosine", {"shape": "cosine"}, {}),
        ("cosine_with_restarts", {"shape": "restarts", "cycles": 3}, {"num_cycles": 3}),
        ("polynomial", {"shape": "polynomial", "power": 2.0}, {"power": 2.0}),
    ]
    for name, options, theirs in cases:
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-5)
        shares = []
        schedule = transformers.get_scheduler(name, optimizer, 4, STEPS, theirs)
        for _ in range(STEPS):
            shares.append(schedule.get_last_lr()[0] / 1e-5)
            optimizer.step()
            schedule.step()
        results.append({"options": options | {"warm_up": 4}, "shares": shares})
    return results


def picture(purpose: str, step: int, cells: tuple[int, ...] = CELLS) -> Tensor:
    return wave(purpose, step, math.prod(cells) * CHANNELS).view(1, *cells, CHANNELS).permute(0, 3, 1, 2)


def uniform(purpose: str, step: int) -> float:
    return float(0.5 + wave(purpose, step, 1) / 2.9)


def noise_for(latents: Tensor, step: int, timestep: int, options: Options) -> Tensor:
    noise = picture("noise", step)
    if offset := options.get("noise_offset"):
        offset *= uniform("offset share", step) if options.get("random_offset") else 1
        offset = offset + options.get("adaptive_offset", 0) * latents.mean((2, 3), keepdim=True).abs()
        noise = noise + offset.clamp(min=0) * picture("offset", step, (1, 1))
    annealed = options.get("annealed_noise")
    if levels := 10 if annealed else options.get("multires_levels"):
        discount = annealed * timestep / 1000 if annealed else options.get("multires_discount", 0.3)
        cells: tuple[int, ...] = CELLS
        for level in range(levels):
            ratio = 2 + 2 * uniform(f"ratio {level}", step)
            cells = tuple(max(1, int(side / ratio**level)) for side in (cells if annealed else CELLS))
            coarse = functional.interpolate(picture(f"level {level}", step, cells), CELLS, mode="bilinear")
            noise = noise + coarse * discount**level
            if 1 in cells:
                break
        noise = noise / noise.std()
    return noise


def element_loss(error: Tensor, timestep: int, signal: float, strength: float, options: Options) -> Tensor:
    kind = options.get("kind", "l2")
    knee = options.get("knee", 0.1)
    scale = options.get("knee_scale", 1.0)
    if kind in ("l1", "l2"):
        return error.abs() if kind == "l1" else error.square()
    knee = {
        "constant": knee * scale,
        "exponential": scale * math.exp(math.log(knee) / 1000 * timestep),
        "snr": (1 - knee) / (1 + strength / signal) ** 2 + knee,
    }[options.get("knee_schedule", "snr")]
    return 2 * (knee if kind == "huber" else 1) * ((error.square() + knee**2).sqrt() - knee)


def timestep_weight(signal: float, strength: float, objective: str, options: Options) -> float:
    snr = (signal / strength) ** 2
    weight = options.get("prior_weight", 1.0)
    if gamma := options.get("min_snr"):
        weight *= min(snr, gamma) / (snr + 1 if objective == "v" else snr)
    snr = min(snr, 1000)
    if options.get("v_like_noise"):
        weight *= snr / (snr + 1)
    if options.get("debiased"):
        weight /= snr + 1 if objective == "v" else math.sqrt(snr)
    weights = {"sigma-sqrt": strength**-2, "cosmap": 2 / (math.pi * (1 - 2 * strength + 2 * strength**2))}
    return float(weight * weights.get(options.get("weighting", ""), 1.0))


def learn(objective: str, options: Options, masked: bool = False) -> Options:
    """Trains a gain and a bias for each channel."""
    left = torch.cumprod(1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2, 0)
    weights = torch.zeros(2, CHANNELS, 1, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.002)
    losses = []
    for step in range(1, STEPS + 1):
        timestep = 20 + step * 379 % 980
        latents = picture("latents", step) + 0.3
        signal = float(left[timestep].sqrt())
        strength = float((1 - left[timestep]).sqrt())
        if objective == "flow":
            signal = 1 - timestep / 1000
            strength = timestep / 1000
        noise = noise_for(latents, step, timestep, options)
        extra = options.get("input_noise", 0) * (
            uniform("input share", step) if options.get("random_input_noise") else 1
        )
        noisy = signal * latents + strength * (noise + extra * picture("input noise", step))
        target = {"epsilon": noise, "v": signal * noise - strength * latents, "flow": noise - latents}[objective]
        each = element_loss(weights[0] * noisy + weights[1] - target, timestep, signal, strength, options)
        if masked:
            each = each * wave("mask", step, math.prod(CELLS)).abs().view(CELLS) / 1.4
        loss = each.mean() * timestep_weight(signal, strength, objective, options)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {
        "objective": objective,
        "options": options,
        "masked": masked,
        "losses": losses,
        "weights": weights.flatten().tolist(),
    }


def losses() -> list[Options]:
    stable: list[Options] = [
        {},
        {"kind": "l1"},
        {"kind": "huber"},
        {"kind": "huber", "knee_schedule": "constant", "knee": 0.3, "knee_scale": 2.0},
        {"kind": "smooth-l1", "knee_schedule": "exponential", "knee_scale": 0.5},
        {"noise_offset": 0.3},
        {"noise_offset": 0.3, "random_offset": True, "adaptive_offset": -0.5},
        {"multires_levels": 6, "multires_discount": 0.5},
        {"multires_levels": 2, "noise_offset": 0.1},
        {"input_noise": 0.4, "random_input_noise": True},
    ]
    weighted: list[Options] = [{"min_snr": 2.0}, {"debiased": True}]
    flow: list[Options] = [{"weighting": "sigma-sqrt"}, {"weighting": "cosmap", "input_noise": 0.2}]
    cases = [("epsilon", options) for options in stable + weighted] + [
        ("v", options) for options in [*weighted, {"v_like_noise": True}, {"annealed_noise": 0.9}]
    ]
    results = [learn(*case) for case in cases + [("flow", options) for options in flow]]
    return [*results, learn("epsilon", {"prior_weight": 0.4, "min_snr": 5.0, "kind": "huber"}, masked=True)]


if __name__ == "__main__":
    text = json.dumps({"optimizers": optimizers(), "schedules": schedules(), "losses": losses()})
    short = json.dumps(json.loads(text, parse_float=lambda number: float(f"{float(number):.7g}")))
    (Path(__file__).resolve().parents[2] / "tests/fixtures/recipes.json").write_text(short + "\n")
