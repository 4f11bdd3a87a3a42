"""Write tests/fixtures/vision: tiny networks with random weights, and what transformers and timm make of pictures.

    pip install torch torchvision transformers timm scikit-image
    python scripts/reference/vision_networks.py

`published.json` has the same for the real SmolVLM-256M and DINOv2, on scikit-image's photographs.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/vision"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DINOV2 = "facebook/dinov2-small"
# They are PNG files, as no two JPEG decoders give quite the same pixels.
PHOTOGRAPHS = ["astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png"]
QUESTION = "Describe this image in one sentence."
SIZES = {"a.png": (70, 31), "b.png": (64, 30), "c.png": (29, 83), "d.png": (20, 20), "e.png": (90, 41)}
TAGS = [("general", 9), ("long_hair", 0), ("^_^", 0), ("1girl", 0), ("miku_(cosplay)", 4), ("a, b", 0), ("sky", 0)]
# The first is the WD tagger's own design, and the others are what else timm's files may hold.
TAGGERS: dict[str, dict[str, Any]] = {
    "tagger": {"class_token": False, "global_pool": "avg", "fc_norm": False, "act_layer": "gelu_tanh"},
    "tagger-token": {"init_values": 1.0},
    "tagger-fc-norm": {"global_pool": "avg"},
}


def photograph(name: str) -> Image.Image:
    return Image.open(Path(skimage.data.data_dir) / name).convert("RGB")


def answers(model: Any, processor: Any, pictures: list[Image.Image], tiles: int, limit: int) -> list[list[int]]:
    """The greedy tokens of pictures that go through the model together, without the token that ends each."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    inputs = processor(
        text=[processor.apply_chat_template(chat, add_generation_prompt=True)] * len(pictures),
        images=[[picture] for picture in pictures],
        size={"longest_edge": tiles * model.config.vision_config.image_size},
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    end = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False, eos_token_id=end)
    rows = [[*row, end] for row in tokens[:, inputs["input_ids"].shape[1] :].tolist()]
    return [row[: row.index(end)] for row in rows]


def features(model: Any, processor: Any, picture: Image.Image) -> list[float]:
    return rounded(model(**processor(images=picture, return_tensors="pt")).pooler_output[0])


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def shaken(model: Any) -> Any:
    """With weights under which every layer matters, and which bf16 holds exactly."""
    for name, weight in model.named_parameters():
        is_factor = weight.ndim == 1 and not name.endswith("bias")
        spread = weight[0].numel() ** -0.5 if name.endswith("weight") and weight.ndim > 1 else 0.3
        weight.copy_((is_factor + spread * torch.randn_like(weight)).bfloat16())
    return model.eval()


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


def tiny_smolvlm(pictures: dict[str, Image.Image]) -> dict[str, Any]:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    marks = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer.add_special_tokens(marks + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 16}),
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=marks[0]),
        image_seq_len=4,
        chat_template=transformers.AutoProcessor.from_pretrained(SMOLVLM).chat_template,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", "num_key_value_heads": 1, "vocab_size": tokenizer.get_vocab_size()}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        text_config=sizes | text,
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=tokenizer.token_to_id(marks[0]),
    )
    model = shaken(transformers.Idefics3ForConditionalGeneration(config))
    # Its answers should follow the picture, be letters, and end at different lengths.
    model.model.text_model.embed_tokens.weight *= 4
    model.model.vision_model.embeddings.patch_embedding.weight *= 8
    for layer in model.model.text_model.layers:
        layer.self_attn.q_proj.weight *= 4
    is_said = [letter.isascii() and letter.islower() for letter in letters] + [False, True] + [False] * 7
    model.lm_head.weight *= torch.tensor(is_said)[:, None]

    folder = FIXTURES / "smolvlm"
    config.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    save_file({key: value.bfloat16() for key, value in model.state_dict().items()}, folder / "model.safetensors")
    return {
        str(tiles): {name: answers(model, processor, [picture], tiles, 12)[0] for name, picture in pictures.items()}
        for tiles in (1, 2)
    }


def tiny_dinov2(pictures: dict[str, Image.Image]) -> dict[str, Any]:
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
    model = shaken(transformers.Dinov2Model(transformers.Dinov2Config(image_size=35, patch_size=5, **sizes)))
    processor = transformers.BitImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 20, "width": 20})
    model.save_pretrained(FIXTURES / "dinov2")
    processor.save_pretrained(FIXTURES / "dinov2")
    return {name: features(model, processor, picture) for name, picture in pictures.items()}


def tiny_tagger(folder: Path, arguments: dict[str, Any], pictures: dict[str, Image.Image]) -> dict[str, Any]:
    arguments = arguments | {"img_size": 24, "patch_size": 6, "embed_dim": 16, "depth": 2, "num_heads": 2}
    architecture = "vit_base_patch16_224"
    model = shaken(timm.create_model(architecture, num_classes=len(TAGS), **arguments))
    preprocessing = {"input_size": [3, 24, 24], "interpolation": "bicubic", "crop_pct": 1.0}
    preprocessing |= {"mean": [0.4, 0.5, 0.6], "std": [0.5, 0.4, 0.3]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": preprocessing}
    write_json(folder / "config.json", config)
    save_file(model.state_dict(), folder / "model.safetensors")
    rows = [f'{number},"{name}",{category},1\n' for number, (name, category) in enumerate(TAGS)]
    (folder / "selected_tags.csv").write_text("".join(["tag_id,name,category,count\n", *rows]))

    transform = timm.data.create_transform(**preprocessing)

    def probabilities(picture: Image.Image) -> list[float]:
        side = max(picture.size)
        square = Image.new("RGB", (side, side), "white")
        square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        return rounded(model(transform(square).flip(0)[None])[0].sigmoid())

    return {name: probabilities(picture) for name, picture in pictures.items()}


def published() -> dict[str, Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    tokens = {name: answers(model, processor, [photograph(name)], 1, 32)[0] for name in PHOTOGRAPHS}
    model = transformers.AutoModel.from_pretrained(DINOV2)
    processor = transformers.AutoImageProcessor.from_pretrained(DINOV2)
    return {"tokens": tokens, "features": {name: features(model, processor, photograph(name)) for name in PHOTOGRAPHS}}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    (FIXTURES / "pictures").mkdir(parents=True)
    pictures = {}
    for name, size in SIZES.items():
        colours = Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8))
        pictures[name] = colours.resize(size, Image.Resampling.NEAREST)
        pictures[name].save(FIXTURES / "pictures" / name)

    expected = {"smolvlm": tiny_smolvlm(pictures), "dinov2": tiny_dinov2(pictures)}
    expected |= {name: tiny_tagger(FIXTURES / name, arguments, pictures) for name, arguments in TAGGERS.items()}
    write_json(FIXTURES / "expected.json", expected)
    write_json(FIXTURES / "published.json", published())


if __name__ == "__main__":
    main()
