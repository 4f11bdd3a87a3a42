"""Write where diffusers' schedulers end with a toy denoiser, for the test of the samplers.

pip install torch diffusers
python scripts/reference/samplers.py
"""

import itertools
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import numpy
import torch

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/samplers.json"
SCHEDULERS = {
    "ddim": diffusers.DDIMScheduler,
    "euler": diffusers.EulerDiscreteScheduler,
    "euler-a": diffusers.EulerAncestralDiscreteScheduler,
    "dpmpp-2m": diffusers.DPMSolverMultistepScheduler,
    "euler-karras": diffusers.EulerDiscreteScheduler,
    "dpmpp-2m-karras": diffusers.DPMSolverMultistepScheduler,
}
USUAL = dict(
    beta_start=0.00085,
    beta_end=0.012,
    beta_schedule="scaled_linear",
    steps_offset=1,
    clip_sample=False,
    set_alpha_to_one=False,
)


def follow(scheduler: Any) -> list[float]:
    x = torch.tensor([[0.7, -1.2, 0.1]]) * getattr(scheduler, "init_noise_sigma", 1)
    for step, timestep in enumerate(scheduler.timesteps):
        seen = scheduler.scale_model_input(x, timestep) if hasattr(scheduler, "scale_model_input") else x
        fresh = torch.sin(torch.tensor([[1.0, 2.0, 3.0]]) * (step + 1))
        with patch("diffusers.schedulers.scheduling_euler_ancestral_discrete.randn_tensor", return_value=fresh):
            x = scheduler.step(0.8 * torch.sin(seen + timestep / 500), timestep, x).prev_sample
    return x[0].tolist()


def main() -> None:
    cases = []
    objectives = [("epsilon", False), ("v_prediction", False), ("v_prediction", True)]
    spacings = {None: 20, "leading": 7, "trailing": 9, "linspace": 4}
    for sampler, (objective, zero_snr), spacing in itertools.product(SCHEDULERS, objectives, spacings):
        config: dict[str, Any] = USUAL | dict(prediction_type=objective, rescale_betas_zero_snr=zero_snr)
        config |= {"use_karras_sigmas": True} if sampler.endswith("karras") else {}
        scheduler = SCHEDULERS[sampler].from_config(config | ({"timestep_spacing": spacing} if spacing else {}))
        # Leading timesteps never reach pure noise, so lorakiln takes trailing ones instead.
        if zero_snr and scheduler.config.timestep_spacing == "leading":
            scheduler = SCHEDULERS[sampler].from_config(config | {"timestep_spacing": "trailing"})
        scheduler.set_timesteps(spacings[spacing])
        case = dict(sampler=sampler, objective=objective, zero_snr=zero_snr, spacing=spacing, steps=spacings[spacing])
        cases.append(case | dict(end=follow(scheduler)))
    flow = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    flow.set_timesteps(sigmas=numpy.linspace(1, 1 / 6, 6), mu=0.63)
    cases.append(dict(sampler="euler", objective="flow", zero_snr=False, spacing=None, steps=6, end=follow(flow)))
    OUT.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()
