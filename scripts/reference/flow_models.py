"""Tiny random pipelines of the flow-matching families after FLUX.1, and their diffusers folders.

A part that two families share has a seed of its own, so that Git stores it once.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import flow_tokenizer
import torch
import torch.nn.functional as F
import transformers

import families
from families import randomized, rounded, t5_tokenizer

Scheduler = diffusers.FlowMatchEulerDiscreteScheduler
NETWORKS = ["transformer", "text_encoder", "text_conditioner", "vae"]
TEXT_WIDTH = 8
HEADS = dict(num_attention_heads=2, attention_head_dim=16)
VAE = dict(
    block_out_channels=[4, 8, 8, 8],
    layers_per_block=1,
    norm_num_groups=2,
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
)


def qwen_sizes(layers: int) -> dict[str, Any]:
    """The depth is the published one, since the families name their states by number."""
    return dict(
        vocab_size=len(flow_tokenizer.qwen_tokenizer()),
        num_hidden_layers=layers,
        hidden_size=TEXT_WIDTH,
        intermediate_size=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
    )


def damped(encoder: Any) -> Any:
    """So that the tokens still differ after 36 layers, and the caption matters."""
    for name, weight in randomized(encoder).named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.mul_(0.25)
        if name.endswith("embed_tokens.weight"):
            weight.mul_(4)
    return encoder


def qwen3(model_class: Any, layers: int) -> Any:
    torch.manual_seed(1)
    rope = dict(rope_type="default", rope_theta=1e6)
    config = transformers.Qwen3Config(**qwen_sizes(layers), rope_parameters=rope, tie_word_embeddings=True)
    return damped(model_class(config))


def qwen3_vl() -> Any:
    rope = dict(rope_type="default", rope_theta=5e6, mrope_interleaved=True, mrope_section=[2, 1, 1])
    tower = dict(depth=1, hidden_size=4, num_heads=1, intermediate_size=4, out_hidden_size=TEXT_WIDTH, patch_size=2)
    config = transformers.Qwen3VLConfig(
        text_config=qwen_sizes(36) | dict(rope_parameters=rope),
        vision_config=tower | dict(deepstack_visual_indexes=[], num_position_embeddings=4),
    )
    return damped(transformers.Qwen3VLModel(config))


def flux_vae() -> Any:
    torch.manual_seed(2)
    plain = dict(use_quant_conv=False, use_post_quant_conv=False)
    return randomized(
        diffusers.AutoencoderKL(**VAE, **plain, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159)
    )


def flux2_vae() -> Any:
    vae = randomized(diffusers.AutoencoderKLFlux2(**VAE))
    vae.bn.running_mean.copy_(rounded(0.3 * torch.randn(128)))
    vae.bn.running_var.copy_(rounded((0.5 * torch.randn(128)).exp()))
    return vae


def qwen_vae() -> Any:
    torch.manual_seed(3)
    vae = randomized(diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1))
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.copy_(rounded(1 + 0.1 * torch.randn_like(weight)))
    return vae


def z_image() -> Any:
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32, n_heads=2, n_kv_heads=2, n_layers=2, n_refiner_layers=1, cap_feat_dim=TEXT_WIDTH, axes_dims=[4, 6, 6]
    )
    # No config narrows this layer of 1024 × 256, and signs alone compress well.
    randomized(transformer).t_embedder.mlp[0].weight.sign_().div_(16)
    return diffusers.ZImagePipeline(
        Scheduler(shift=6.0),
        flux_vae(),
        qwen3(transformers.Qwen3ForCausalLM, 36),
        flow_tokenizer.qwen_tokenizer(),
        transformer,
    )


def klein() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        **HEADS,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=3 * TEXT_WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    return diffusers.Flux2KleinPipeline(
        Scheduler(shift=3.0, use_dynamic_shifting=True),
        flux2_vae(),
        qwen3(transformers.Qwen3ForCausalLM, 36),
        flow_tokenizer.qwen_tokenizer(),
        randomized(transformer),
    )


def krea2() -> Any:
    transformer = diffusers.Krea2Transformer2DModel(
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=24,
        text_hidden_dim=TEXT_WIDTH,
        text_num_attention_heads=1,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        axes_dims_rope=(4, 6, 6),
    )
    for name, weight in randomized(transformer).named_parameters():
        if "norm" in name:
            weight.sub_(1)  # Its norms add the 1 themselves.
    scheduler = Scheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    return diffusers.Krea2Pipeline(scheduler, qwen_vae(), qwen3_vl(), flow_tokenizer.qwen_tokenizer(), transformer)


def anima() -> Any:
    transformer = diffusers.CosmosTransformer3DModel(
        **HEADS,
        num_layers=1,
        text_embed_dim=16,
        adaln_lora_dim=8,
        rope_scale=(1.0, 4.0, 4.0),
        extra_pos_embed_type=None,
    )
    conditioner = diffusers.AnimaTextConditioner(
        source_dim=TEXT_WIDTH, target_dim=16, model_dim=16, num_layers=2, num_attention_heads=2, target_vocab_size=40
    )
    pipe = diffusers.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        scheduler=Scheduler(shift=3.0),
        vae=qwen_vae(),
        text_encoder=qwen3(transformers.Qwen3Model, 28),
        tokenizer=flow_tokenizer.qwen_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=randomized(conditioner),
        transformer=randomized(transformer),
    )
    return pipe


def pad_without_torchvision(transformer: Any) -> None:
    """Anima's denoiser needs torchvision only to append a channel of zeros, so this appends it."""

    def pad(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, options | {"hidden_states": F.pad(options["hidden_states"], (0, 0, 0, 0, 0, 0, 0, 1))}

    transformer.register_to_config(concat_padding_mask=False)
    transformer.register_forward_pre_hook(pad, with_kwargs=True)


def chroma() -> Any:
    transformer = diffusers.ChromaTransformer2DModel(
        **HEADS,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=12,
        axes_dims_rope=(4, 6, 6),
        approximator_hidden_dim=16,
        approximator_layers=2,
    )
    sizes = dict(vocab_size=40, d_model=12, d_ff=20, d_kv=8, num_heads=2, num_layers=2, feed_forward_proj="gated-gelu")
    t5 = randomized(transformers.T5EncoderModel(transformers.T5Config(**sizes)))
    pipe = diffusers.ChromaPipeline(Scheduler(shift=3.0), flux_vae(), t5, t5_tokenizer(), randomized(transformer))
    # The pipeline's mask is of floats, which attention adds to its scores, so it hides nothing until it is boolean.
    prepare = pipe._prepare_attention_mask
    pipe._prepare_attention_mask = lambda **options: prepare(**options).bool()
    return pipe


def kontext() -> Any:
    """The stored FLUX, which `families.py` wrote, in Kontext's pipeline."""
    folder = families.OUT / "flux"
    vae = diffusers.AutoencoderKL.from_pretrained(families.DOODLE / "vae", dtype=torch.float32)
    vae.register_to_config(shift_factor=0.0)
    pipe = diffusers.FluxKontextPipeline(
        Scheduler.from_pretrained(folder / "scheduler"),
        vae,
        transformers.CLIPTextModel.from_pretrained(folder / "text_encoder", dtype=torch.float32),
        transformers.CLIPTokenizer.from_pretrained(families.DOODLE / "tokenizer"),
        transformers.T5EncoderModel.from_pretrained(folder / "text_encoder_2", dtype=torch.float32),
        t5_tokenizer(),
        diffusers.FluxTransformer2DModel.from_pretrained(folder / "transformer", dtype=torch.float32),
    )
    for part in (pipe.vae, pipe.text_encoder, pipe.text_encoder_2, pipe.transformer):
        part.requires_grad_(False)
    return pipe


PIPELINES = {"z-image": z_image, "klein": klein, "krea2": krea2, "anima": anima, "chroma": chroma, "kontext": kontext}


def save_network(network: Any, folder: Path) -> None:
    """In f16, from which its weights were drawn. Its rotary tables must stay in f32."""
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    network.half().save_pretrained(folder)
    network.float()
    for name, buffer in network.named_buffers():
        buffer.copy_(buffers[name])
    (folder / "generation_config.json").unlink(missing_ok=True)


def save(family: str, pipe: Any, folder: Path) -> None:
    """Kontext's folder holds only what differs from FLUX's."""
    shutil.rmtree(folder, ignore_errors=True)
    pipe.save_config(folder)
    if family == "kontext":
        return
    pipe.scheduler.save_pretrained(folder / "scheduler")
    for name in NETWORKS:
        if (network := getattr(pipe, name, None)) is not None:
            save_network(network, folder / name)
    if family != "chroma":
        flow_tokenizer.save(pipe.tokenizer, folder / "tokenizer", in_one_file=family != "z-image")
    if t5_name := {"anima": "t5_tokenizer", "chroma": "tokenizer"}.get(family):
        (folder / t5_name).mkdir()
        tokenizer = json.loads(getattr(pipe, t5_name).backend_tokenizer.to_str())
        (folder / t5_name / "tokenizer.json").write_text(json.dumps(tokenizer))
