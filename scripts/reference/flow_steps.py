"""diffusers' training step and sampling, for each pipeline of `flow_models.py`."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep, encode_vae_image
from PIL.Image import Image
from torch import Tensor

from families import PROMPT, STEPS, T5_TOKENS, Tensors


def encode(family: str, pipe: Any, pixels: Tensor) -> Tensor:
    if family == "klein":
        return pipe._unpatchify_latents(pipe._encode_vae_image(pixels, None))
    if family in ("krea2", "anima"):
        return encode_vae_image(pixels, pipe.vae, None, "cpu", torch.float32)[:, :, 0]
    return (pipe.vae.encode(pixels).latent_dist.mean - pipe.vae.config.shift_factor) * pipe.vae.config.scaling_factor


def z_image(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
    text = pipe._encode_prompt(list(captions), "cpu")
    return -torch.stack(pipe.transformer(list(noisy[:, :, None]), 1 - sigma, text).sample)[:, :, 0]


def klein(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str], *references: Tensor) -> Tensor:
    text, text_ids = pipe.encode_prompt(captions, "cpu")
    patches = pipe._patchify_latents(noisy)
    tokens = pipe._pack_latents(patches)
    ids = pipe._prepare_latent_ids(patches)
    length = tokens.shape[1]
    if references:
        own = zip(*(reference.split(1) for reference in references), strict=True)
        each = [pipe.prepare_image_latents(list(pictures), 1, None, "cpu", torch.float32) for pictures in own]
        more_tokens, more_ids = map(torch.cat, zip(*each, strict=True))
        tokens = torch.cat([tokens, more_tokens], 1)
        ids = torch.cat([ids, more_ids], 1)
    out = pipe.transformer(tokens, text, sigma, img_ids=ids, txt_ids=text_ids).sample
    return pipe._unpatchify_latents(out[:, :length].transpose(1, 2).reshape(patches.shape))


def krea2(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
    text, mask = pipe.encode_prompt(captions, "cpu")
    rows, columns = noisy.shape[2:]
    positions = pipe.prepare_position_ids(text.shape[1], rows // 2, columns // 2, "cpu")
    out = pipe.transformer(pipe._pack_latents(noisy, *noisy.shape), text, sigma, positions, mask).sample
    return pipe._unpack_latents(out, 8 * rows, 8 * columns)[:, :, 0]


def anima(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
    prompt = AnimaTextEncoderStep.encode_prompt(pipe, captions, prepare_unconditional_embeds=False, device="cpu")
    keys = ["qwen_prompt_embeds", "t5_input_ids", "t5_attention_mask", "qwen_attention_mask"]
    text = pipe.text_conditioner(*(prompt[key] for key in keys))
    out = pipe.transformer(hidden_states=noisy[:, :, None], timestep=sigma, encoder_hidden_states=text).sample
    return out[:, :, 0]


def chroma(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
    text, text_ids, mask, *_ = pipe.encode_prompt(captions, do_classifier_free_guidance=False)
    count, _, rows, columns = noisy.shape
    tokens = pipe._pack_latents(noisy, *noisy.shape)
    ids = pipe._prepare_latent_image_ids(count, rows // 2, columns // 2, "cpu", torch.float32)
    mask = pipe._prepare_attention_mask(batch_size=count, sequence_length=len(ids), dtype=None, attention_mask=mask)
    out = pipe.transformer(tokens, text, sigma, ids, text_ids, mask).sample
    return pipe._unpack_latents(out, 8 * rows, 8 * columns, 8)


def kontext(pipe: Any, noisy: Tensor, sigma: Tensor, captions: list[str], reference: Tensor) -> Tensor:
    text, pooled, text_ids = pipe.encode_prompt(captions, max_sequence_length=T5_TOKENS)
    count, channels, rows, columns = noisy.shape
    tokens, more_tokens, ids, more_ids = pipe.prepare_latents(
        reference,
        count,
        channels,
        8 * rows,
        8 * columns,
        torch.float32,
        "cpu",
        latents=pipe._pack_latents(noisy, *noisy.shape),
    )
    all_tokens = torch.cat([tokens, more_tokens], 1)
    out = pipe.transformer(all_tokens, text, pooled, sigma, torch.cat([ids, more_ids]), text_ids, torch.ones(count))
    return pipe._unpack_latents(out.sample[:, : len(ids)], 8 * rows, 8 * columns, 8)


PREDICTORS: dict[str, Any] = {
    "z-image": z_image,
    "klein": klein,
    "krea2": krea2,
    "anima": anima,
    "chroma": chroma,
    "kontext": kontext,
}


def step(family: str, pipe: Any, batch: Tensors, captions: list[str]) -> Tensors:
    latents = encode(family, pipe, batch["pixels"])
    target = batch["noise"] - latents
    sigma = batch["timesteps"] / 1000
    noisy = latents + sigma[:, None, None, None] * target
    references = [batch[key] for key in sorted(batch) if key.startswith("reference.")]
    prediction = PREDICTORS[family](pipe, noisy, sigma, captions, *references)
    return {"latents": latents, "prediction": prediction, "loss": F.mse_loss(prediction, target)}


def draw(family: str, pipe: Any, noise: Tensor, guidance: float, references: list[Image]) -> Tensor:
    """[H, W, 3], from 0 to 255. A `guidance` of 1 is none, where some pipelines count from 0."""
    height, width = (8 * side for side in noise.shape[2:])
    options: dict[str, Any] = dict(prompt=PROMPT, num_inference_steps=STEPS, height=height, width=width)
    options |= dict(output_type="pt", guidance_scale=guidance - (family in ("z-image", "krea2")))
    if references:
        options["image"] = references
    if family == "kontext":
        options |= dict(max_sequence_length=T5_TOKENS, max_area=height * width, _auto_resize=False)
    if family == "anima":
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(options.pop("guidance_scale")))
        pictures = pipe(**options, latents=noise[:, :, None], output="images")
    elif family == "klein":
        pictures = pipe(**options, latents=pipe._patchify_latents(noise)).images
    else:
        start = noise if family == "z-image" else pipe._pack_latents(noise, *noise.shape)
        pictures = pipe(**options, latents=start).images
    return 255 * pictures[0].permute(1, 2, 0)
