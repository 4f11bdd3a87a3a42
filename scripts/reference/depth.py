"""Write tests/fixtures/depth.safetensors: what diffusers' Marigold pipeline makes of a widened Doodle.

pip install torch diffusers transformers safetensors
python scripts/reference/depth.py
"""

import diffusers
import numpy as np
import torch
from doodle import ROOT
from PIL import Image
from safetensors.torch import save_file

WIDTH = 52
HEIGHT = 37
LEAST = 0.1
MOST = 3.0


def scores(prediction: np.ndarray) -> list[float]:
    """AbsRel and δ1 against the test's slope."""
    truth = np.arange(HEIGHT)[:, None] * (50 + np.arange(WIDTH)) / 1000
    valid = (truth > LEAST) & (truth < MOST)
    prediction = prediction[valid]
    truth = truth[valid]
    fitted = np.polyval(np.polyfit(prediction, truth, 1), prediction).clip(LEAST, MOST)
    return [np.mean(abs(fitted - truth) / truth), np.mean(np.maximum(fitted / truth, truth / fitted) < 1.25)]


def main() -> None:
    torch.manual_seed(0)
    base = diffusers.DiffusionPipeline.from_pretrained(ROOT / "examples/doodle/model", dtype=torch.float32)
    # The widened kernel is saved in f16, as Doodle is.
    base.unet.conv_in.weight.data = (base.unet.conv_in.weight.data.repeat(1, 2, 1, 1) / 2).half().float()
    picture = Image.open(ROOT / "examples/doodle/subject/00.png").crop((40, 40, 40 + WIDTH, 40 + HEIGHT))
    results = {"noise": torch.randn(1, 4, 5, 7)}
    for name, steps in [("DDIMScheduler", 4), ("LCMScheduler", 1)]:
        scheduler = getattr(diffusers, name).from_config(
            base.scheduler.config,
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            timestep_spacing="trailing",
        )
        pipe = diffusers.MarigoldDepthPipeline(
            base.unet, base.vae, scheduler, base.text_encoder, base.tokenizer, "depth"
        )
        depth = pipe(picture, steps, processing_resolution=0, latents=results["noise"]).prediction[0, :, :, 0]
        results |= {name: torch.tensor(depth).contiguous(), f"{name} scores": torch.tensor(scores(depth)).float()}
    save_file(results, ROOT / "tests/fixtures/depth.safetensors")


if __name__ == "__main__":
    main()
