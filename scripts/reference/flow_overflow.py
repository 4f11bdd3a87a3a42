"""Factors for a denoiser's weights that take it past f16's range, and the proof that they do."""

import copy
import re
from typing import Any

import torch

F16_MAX = 65504
# The weights of all that adds to a residual stream. Every reader of a stream normalizes it, so they scale together.
FLUX_WRITERS = r"[a-z]+_embedder\.[a-z]+$|.*blocks\.\d+\.(attn\.to_(add_)?out|ff\w*\.(net\.2|linear_out)|proj_out)"
WRITERS = {
    "z-image": r"all_x_embedder|cap_embedder\.1|\w+_pad_token|.*_norm2\.",
    "klein": FLUX_WRITERS,
    "krea2": r"img_in|txt_in\.linear_2|transformer_blocks\.\d+\.(attn\.to_out|ff\.down)",
    "anima": r"patch_embed|transformer_blocks\.\d+\.(attn\d\.to_out|ff\.net\.2)",
    "chroma": FLUX_WRITERS,
}


def cases(family: str) -> dict[str, tuple[dict[str, int], str]]:
    """For each case, the factors by a pattern of the weights' names, and the layers whose input grows."""
    found = {"stream": ({WRITERS[family]: 2**15}, r"(all_final_layer\.2-1|final_layer|norm_out)")}
    if family == "z-image":
        found["gated product"] = ({r".*\.w1\.": 2**7, r".*\.w3\.": 2**8}, r".*\.w2")
    return found


def measure(transformer: Any, call: tuple[Any, Any], patterns: dict[str, int], watched: str) -> dict[str, Any]:
    """The weights' factors, and the largest input of the `watched` layers when the denoiser has `call` in f32."""
    scaled = copy.deepcopy(transformer)
    factors = {}
    for name, weight in scaled.named_parameters():
        for pattern, factor in patterns.items():
            if re.match(pattern, name):
                factors[name] = factor
                assert weight.mul_(factor).abs().max() < F16_MAX, f"{name} must itself fit in f16"
    peaks: list[float] = []
    for name, layer in scaled.named_modules():
        if re.fullmatch(watched, name):
            layer.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max().item()))
    with torch.no_grad():
        scaled(*call[0], **call[1])
    assert max(peaks) > F16_MAX, f"{watched} reaches only {max(peaks)}"
    return {"peak": round(max(peaks)), "factors": factors}
