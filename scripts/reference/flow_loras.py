"""Random LoRAs for the pipelines of `flow_models.py`, under the names that their files have."""

import re
from typing import Any

import torch

import families
from families import ALPHA, RANK, Targets, Tensors

# The linear layers that a family's trainers adapt.
ADAPTED = {
    "z-image": r"layers\.",
    "klein": r".*transformer_blocks\.",
    "krea2": "",
    "anima": r"transformer_blocks\.\d+\.(attn|ff)",
}
# From diffusers' names to the files'. The rules apply in turn, and layers that end up alike are joined by rows.
RENAMED: dict[str, dict[str, str]] = {
    "z-image": {},
    "klein": {
        r"^single_transformer_(.*)attn\.to_qkv_mlp_proj": r"single_\1linear1",
        r"^single_transformer_(.*)attn\.to_out": r"single_\1linear2",
        r"^transformer_": "double_",
        r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
        r"\.attn\.to_add_out": ".txt_attn.proj",
        r"\.attn\.to_[qkv]": ".img_attn.qkv",
        r"\.attn\.to_out\.0": ".img_attn.proj",
        r"\.ff\.": ".img_mlp.",
        r"\.ff_context\.": ".txt_mlp.",
        "linear_in": "0",
        "linear_out": "2",
    },
    "krea2": {
        "^img_in": "first",
        r"^time_embed\.linear_1": "tmlp.0",
        r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1",
        r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3",
        "^text_fusion": "txtfusion",
        "^transformer_": "",
        "^final_layer": "last",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        "to_([qkv])": r"w\1",
        r"\.ff\.": ".mlp.",
    },
    "anima": {
        "^transformer_": "",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        r"to_out\.0": "output_proj",
        "to_([qkv])": r"\1_proj",
        r"ff\.net\.0\.proj": "mlp.layer1",
        r"ff\.net\.2": "mlp.layer2",
    },
}


def targets(family: str, transformer: Any) -> Targets:
    found: Targets = {}
    if family not in ADAPTED:
        for block, (path, modules) in families.FLUX_MODULES.items():
            for name, layers in modules.items():
                if family != "chroma" or "mod" not in name:
                    parts = [transformer.get_submodule(f"{path}.{layer}") for layer in layers.split()]
                    found[f"lora_unet_{block}_{name}"] = parts
        return found
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.match(ADAPTED[family], name):
            for pattern, replacement in RENAMED[family].items():
                name = re.sub(pattern, replacement, name)
            found.setdefault(f"diffusion_model.{name}", []).append(layer)
    return found


class Lora:
    """FLUX.1's kin have kohya's keys. The others have PEFT's, with no alpha."""

    def __init__(self, family: str, transformer: Any) -> None:
        self.modules = targets(family, transformer)
        self.frozen = {name: torch.cat([layer.weight for layer in layers]) for name, layers in self.modules.items()}
        self.values = families.random_lora(self.frozen, dora=False)
        self.has_alpha = family not in ADAPTED

    def key(self, name: str) -> str:
        return name if self.has_alpha else name.replace("lora_down", "lora_A").replace("lora_up", "lora_B")

    def factor(self, name: str) -> float:
        return ALPHA / RANK if "lora_up" in name and not self.has_alpha else 1

    def merge(self, strength: float) -> None:
        families.merge(self.modules, self.frozen, self.values, strength)

    def file(self) -> Tensors:
        alphas = {f"{name}.alpha": torch.tensor(ALPHA) for name in self.modules if self.has_alpha}
        return alphas | {self.key(name): value * self.factor(name) for name, value in self.values.items()}

    def gradients(self, loss: torch.Tensor) -> Tensors:
        gradients = torch.autograd.grad(loss, list(self.values.values()))
        pairs = zip(self.values, gradients, strict=True)
        return {f"{self.key(name)}.grad": gradient / self.factor(name) for name, gradient in pairs}
