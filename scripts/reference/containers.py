"""Write small GGUF, fp8 and pickled files with each format's own library, and the values that it reads back.

pip install torch safetensors gguf bitsandbytes
python scripts/reference/containers.py
"""

import argparse
import collections
import os
from pathlib import Path
from typing import Any

import bitsandbytes.functional
import gguf
import numpy
import torch
from safetensors.torch import save_file

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/containers"
Tensors = dict[str, torch.Tensor]
# Where each block has its f16 scales, which random bytes could make infinite.
SCALES = {"Q8_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
SCALES |= {"Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "IQ4_NL": [0], "IQ4_XS": [0]}


class Trap:
    """Makes a folder if its pickle is ever run."""

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return os.mkdir, ("the-pickle-ran",)


def write_gguf() -> Tensors:
    random = numpy.random.default_rng(0)
    writer = gguf.GGUFWriter(OUT / "packed.gguf", "flux")
    expected = {}
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    writer.add_float32("a.float", 0.5)
    writer.add_array("comfy.gguf.orig_shape.Q8_0", [16, 8, 2, 2])
    for name, places in SCALES.items():
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (512 // values, size), dtype=numpy.uint8)
        for place in places:
            blocks[:, place : place + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype("<f2").view(numpy.uint8)
        writer.add_tensor(name, blocks.reshape(2, -1), raw_dtype=kind)
        expected[name] = torch.from_numpy(gguf.dequantize(blocks.reshape(2, -1), kind))
    expected["Q8_0"] = expected["Q8_0"].reshape(16, 8, 2, 2)
    writer.add_tensor("IQ3_S", numpy.zeros((1, 110), numpy.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ3_S)
    writer.add_tensor("F64", doubles := random.normal(0, 1, (2, 3)))
    expected["F64"] = torch.from_numpy(doubles).float()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return expected


def write_fp8() -> Tensors:
    kinds = {"e4m3.weight": torch.float8_e4m3fn, "e5m2.weight": torch.float8_e5m2}
    kinds |= {"e4m3fnuz.weight": torch.float8_e4m3fnuz, "e5m2fnuz.weight": torch.float8_e5m2fnuz}
    stored = {key: torch.arange(256, dtype=torch.uint8).view(kind).reshape(2, 128) for key, kind in kinds.items()}
    expected = {key: value.float() for key, value in stored.items()}
    for layer, name in {"older": "scale_weight", "newer": "weight_scale"}.items():
        stored |= {f"{layer}.weight": torch.randn(2, 4).to(torch.float8_e4m3fn), f"{layer}.{name}": torch.tensor(0.3)}
        expected[f"{layer}.weight"] = stored[f"{layer}.weight"].float() * 0.3
    stored |= {"rows.weight": stored["older.weight"].clone(), "rows.scale_weight": torch.ones(2, 1)}
    stored |= {
        "mx.weight": stored["older.weight"].clone(),
        "mx.comfy_quant": torch.tensor(list(b'{"format":"mxfp8"}'), dtype=torch.uint8),
    }
    save_file(stored, OUT / "fp8.safetensors")
    return expected


def write_pickle() -> Tensors:
    shared = torch.randn(6, 8)
    weights = collections.OrderedDict(
        half=torch.randn(3, 4).half(),
        brain=torch.randn(5).bfloat16(),
        part=shared[2:5],
        turned=shared.t(),
        last=torch.randn(2, 3, 3, 3).to(memory_format=torch.channels_last),
        parameter=torch.nn.Parameter(torch.randn(2, 2)),
        scalar=torch.tensor(1.5),
    )
    extras = dict(
        epoch=-1, global_step=2**40, callbacks={Trap: Trap()}, arguments=argparse.Namespace(rate=0.1, seen={1})
    )
    torch.save(extras | dict(state_dict=weights | {"steps": torch.tensor(7)}), OUT / "lightning.ckpt")
    torch.save(weights, OUT / "plain.pt", pickle_protocol=4)
    return {key: value.detach().float().clone(memory_format=torch.contiguous_format) for key, value in weights.items()}


def write_rare_types() -> Tensors:
    weights = {
        "double": torch.arange(12, dtype=torch.float64).div(7).reshape(3, 4).t(),
        "eighth": torch.linspace(-2, 2, 12).to(torch.float8_e4m3fn).reshape(3, 4)[1:],
    }
    others = {"mask": torch.tensor([True, False]), "complex": torch.zeros(2, dtype=torch.complex64)}
    # With a name of 21 letters, the first entry in the zip's directory has 76 bytes.
    torch.save({"module": weights | others, "step": 3}, OUT / "deepspeed-model-state.pt")
    return {key: value.float().contiguous() for key, value in weights.items()}


def round_trips() -> Tensors:
    """Some values, and what is left of them in each format that lorakiln packs."""
    values = torch.randn(4, 128)
    q8 = gguf.GGMLQuantizationType.Q8_0
    return {
        "values": values,
        "through-int8": torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), q8), q8)),
        "through-nf4": bitsandbytes.functional.dequantize_nf4(
            *bitsandbytes.functional.quantize_nf4(values, blocksize=64)
        ),
    }


def main() -> None:
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    expected = write_gguf() | write_fp8() | write_pickle() | round_trips() | write_rare_types()
    save_file(expected, OUT / "expected.safetensors")


if __name__ == "__main__":
    main()
