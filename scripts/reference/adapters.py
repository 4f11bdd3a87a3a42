"""Write an adapter that mixes every kind and form on Doodle, and LyCORIS's results for it.

    pip install torch diffusers transformers safetensors lycoris-lora
    python scripts/reference/adapters.py

It uses the batch that `doodle.py` wrote.
"""

from typing import Any

import torch
from diffusers import DiffusionPipeline
from doodle import ROOT, Tensors, rounded, step
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from lycoris.modules.norms import NormModule
from safetensors.torch import load_file, save_file

BLOCK = "down_blocks.0.attentions.0.transformer_blocks.0"
ON_OUTPUTS = {"weight_decompose": True, "wd_on_out": True}
ON_INPUTS = {"weight_decompose": True, "wd_on_out": False}
TUCKER = {"use_tucker": True}

# Each layer's module, rank and options. A LoHa of rank 2 keeps to its factors, and one of rank 7 is formed.
MODULES: dict[str, tuple[Any, int, dict[str, Any]]] = {
    f"{BLOCK}.attn1.to_q": (LoConModule, 2, ON_OUTPUTS),
    f"{BLOCK}.attn1.to_k": (LohaModule, 2, {}),
    f"{BLOCK}.attn1.to_v": (LohaModule, 7, ON_OUTPUTS),
    f"{BLOCK}.attn1.to_out.0": (LohaModule, 2, ON_OUTPUTS),
    f"{BLOCK}.attn2.to_q": (LokrModule, 2, {"full_matrix": True}),
    f"{BLOCK}.attn2.to_k": (LokrModule, 2, {"decompose_both": True, **ON_INPUTS}),
    f"{BLOCK}.attn2.to_v": (LokrModule, 2, {"factor": 3, "unbalanced_factorization": True}),
    f"{BLOCK}.attn2.to_out.0": (LohaModule, 2, ON_INPUTS),
    f"{BLOCK}.ff.net.0.proj": (LokrModule, 2, {"factor": 4, **ON_OUTPUTS}),
    f"{BLOCK}.norm2": (NormModule, 0, {}),
    "down_blocks.0.attentions.0.norm": (NormModule, 0, {}),
    "down_blocks.0.attentions.0.proj_out": (LokrModule, 2, {"full_matrix": True, **ON_OUTPUTS}),
    "conv_in": (LohaModule, 7, {}),
    "conv_out": (LokrModule, 1, {}),
    "time_embedding.linear_2": (LohaModule, 2, {}),
    "down_blocks.0.resnets.0.norm1": (NormModule, 0, {}),
    "down_blocks.0.resnets.0.conv1": (LoConModule, 2, {**TUCKER, **ON_INPUTS}),
    "down_blocks.0.resnets.0.conv2": (LohaModule, 2, {**TUCKER, **ON_OUTPUTS}),
    "down_blocks.0.downsamplers.0.conv": (LokrModule, 2, {**TUCKER, **ON_OUTPUTS}),
    "mid_block.resnets.0.conv1": (LokrModule, 2, {"full_matrix": True, **ON_INPUTS}),
    "mid_block.resnets.0.conv2": (LoConModule, 1, ON_OUTPUTS),
    "mid_block.resnets.1.conv1": (LoConModule, 2, TUCKER),
    "mid_block.resnets.1.conv2": (LohaModule, 1, {}),
}


def adapt(layer: torch.nn.Module, name: str, kind: Any, rank: int, options: dict[str, Any]) -> Any:
    """A module whose values have all moved, so that each of them has a gradient."""
    module = kind(name, layer) if kind is NormModule else kind(name, layer, 1.0, rank, 1.5, **options)
    with torch.no_grad():
        for key, values in module.named_parameters():
            spread = 0.1 * values.abs() if key == "dora_scale" else 0.1
            values.copy_(rounded(values + spread * torch.randn_like(values)))
    module.apply_to()
    return module


def main() -> None:
    torch.manual_seed(0)
    pipe = DiffusionPipeline.from_pretrained(ROOT / "examples/doodle/model", dtype=torch.float32)
    modules = {}
    for path, (kind, rank, options) in MODULES.items():
        name = "lora_unet_" + path.replace(".", "_")
        modules[name] = adapt(pipe.unet.get_submodule(path), name, kind, rank, options)

    folder = ROOT / "tests/fixtures/replay"
    batch = {key: values.float() for key, values in load_file(folder / "batch.safetensors").items()}
    expected = step(pipe, batch)
    expected["loss"].backward()
    adapter: Tensors = {}
    for name, module in modules.items():
        adapter |= {f"{name}.{key}": values for key, values in module.state_dict().items()}
        expected |= {f"{name}.{key}.grad": values.grad for key, values in module.named_parameters()}
    for name, tensors, dtype in [("lycoris", adapter, torch.half), ("lycoris-expected", expected, torch.float)]:
        stored = {key: values.detach().to(dtype).contiguous() for key, values in tensors.items()}
        save_file(stored, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()
