//! The keys of the LoRAs that the newer families write, and other trainers' LoRAs for them.

use std::collections::BTreeSet;

use crate::families::with_families;
use crate::support::*;

/// Paths, each with the names of some layers under it.
type Layers = &'static [(&'static str, &'static str)];

/// Each family, its name, and the layers of its first blocks that a LoRA adapts by default.
const DEFAULTS: [(&str, &str, Layers); 4] = [
    (
        "z-image",
        "Z-Image",
        &[("layers.0.attention", "to_q to_k to_v to_out.0"), ("layers.0.feed_forward", "w1 w2 w3")],
    ),
    (
        "klein",
        "FLUX.2 klein 4B",
        &[
            ("double_blocks.0", "img_attn.qkv img_attn.proj img_mlp.0 img_mlp.2"),
            ("double_blocks.0", "txt_attn.qkv txt_attn.proj txt_mlp.0 txt_mlp.2"),
            ("single_blocks.0", "linear1 linear2"),
        ],
    ),
    (
        "krea2",
        "Krea 2",
        &[
            ("blocks.0", GATED_BLOCK),
            ("txtfusion.layerwise_blocks.0", GATED_BLOCK),
            ("txtfusion.refiner_blocks.0", GATED_BLOCK),
            ("", "first tmlp.0 tmlp.2 tproj.1 txtmlp.1 txtmlp.3 txtfusion.projector last.linear"),
        ],
    ),
    (
        "anima",
        "Anima",
        &[
            ("blocks.0.self_attn", "q_proj k_proj v_proj output_proj"),
            ("blocks.0.cross_attn", "q_proj k_proj v_proj output_proj"),
            ("blocks.0.mlp", "layer1 layer2"),
        ],
    ),
];
const GATED_BLOCK: &str = "attn.wq attn.wk attn.wv attn.wo attn.gate mlp.gate mlp.up mlp.down";

fn train(place: &Place, family: &str, out: &str, flags: &str) -> Ran {
    let usual = "--data subject --resolution 32 --steps 1 --lr 1e-2 --max-tokens 64 --set saving.precision=f32";
    place.run(&format!("train --model {family} --out {out}.safetensors {usual} {flags}"))
}

fn trained(place: &Place, family: &str, out: &str, flags: &str) -> Tensors {
    train(place, family, out, flags).succeeded();
    read(&place.at(&format!("{out}.safetensors")))
}

fn replay(place: &Place, family: &str, lora: &str) -> Tensors {
    let files = format!("--lora {lora}.safetensors --batch {family}/batch.safetensors");
    place.run(&format!("replay --model {family} --max-tokens 64 {files} --out result")).succeeded();
    read(&place.at("result"))
}

/// The keys of a module, without its name.
fn endings<'a>(lora: &'a Tensors, module: &str) -> Vec<&'a str> {
    lora.keys().filter_map(|key| key.strip_prefix(module)?.strip_prefix('.')).collect()
}

#[test]
fn each_family_writes_its_default_layers_as_ai_toolkit_does() {
    let place = with_families();
    for (family, name, layers) in DEFAULTS {
        let lora = trained(&place, family, family, "--rank 2 --alpha 1");
        let is_later = |key: &str| (1..9).any(|n| key.contains(&format!("s.{n}.")));
        let found = BTreeSet::from_iter(lora.keys().filter(|key| !is_later(key)).cloned());
        let paths = layers.iter().flat_map(|(within, layers)| {
            layers.split(' ').map(move |layer| format!("diffusion_model.{within}.{layer}"))
        });
        let keys = paths.flat_map(|path| {
            ["A", "B"].map(|side| format!("{}.lora_{side}.weight", path.replace("..", ".")))
        });
        assert_eq!(found, keys.collect(), "{family}");

        // Without its metadata, only the keys tell.
        write(&place.at("bare.safetensors"), &lora);
        let report = place.run("inspect bare.safetensors").succeeded().events.remove(0);
        assert_eq!([&report["kind"], &report["family"]], ["LoRA", name]);
        let other = if family == "anima" { "klein" } else { "anima" };
        train(&place, other, "x", "--from-lora bare.safetensors")
            .said(&format!("it is a LoRA for {name}"));
    }
}

#[test]
fn every_naming_holds_the_same_lora_and_a_run_goes_on_with_its_alpha() {
    let place = with_families();
    let flags = "--rank 2 --alpha 0.5 --ema 0.5";
    let usual = trained(&place, "z-image", "a", flags);
    let results = replay(&place, "z-image", "a");
    write(&place.at("bare.safetensors"), &usual);
    let of_bare = replay(&place, "z-image", "bare");
    let up = "diffusion_model.layers.0.attention.to_v.lora_B.weight.grad";
    assert!(distance(&results[up].1, &of_bare[up].1) < 1e-4);

    let next = trained(&place, "z-image", "b", "--from-lora a.safetensors --naming kohya");
    assert_eq!(next["lora_unet_layers_0_attention_to_v.alpha"].1, [0.5]);
    for (naming, key) in [
        ("kohya", "lora_unet_layers_0_attention_to_q.lora_up.weight"),
        ("diffusers", "transformer.layers.0.attention.to_q.lora_B.weight"),
    ] {
        let ran = train(&place, "z-image", "a", &format!("{flags} --naming {naming}")).succeeded();
        ran.said("may skip layers");
        assert!(read(&place.at("a.safetensors")).contains_key(key));
        let prediction = &replay(&place, "z-image", "a")["prediction"].1;
        assert!(distance(prediction, &results["prediction"].1) < 1e-5);
    }
}

#[test]
fn the_other_kinds_have_the_same_prefix_and_lycoris_endings() {
    let place = with_families();
    let fused = "diffusion_model.double_blocks.0.img_attn.qkv";
    for (family, flags, module, expected) in [
        ("klein", "--adapter lokr", fused, &["alpha", "lokr_w1", "lokr_w2"][..]),
        ("klein", "--dora-axis output", fused, &["dora_scale", "lora_A.weight", "lora_B.weight"]),
        (
            "klein",
            "--layers to_q",
            "transformer.transformer_blocks.0.attn.to_q",
            &["lora_A.weight", "lora_B.weight"],
        ),
        (
            "z-image",
            "--adapter loha --preset attn-only",
            "diffusion_model.layers.0.attention.to_k",
            &["alpha", "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"],
        ),
        ("krea2", "--train-norms", "diffusion_model.blocks.0.prenorm", &["scale.w_norm"]),
    ] {
        let lora = trained(&place, family, "a", &format!("--restart {flags}"));
        assert_eq!(endings(&lora, module), expected, "{family} {flags}");
        assert!(!lora.keys().any(|key| key.contains("mod.lin") || key.contains("pad_token")));
    }
    let next = trained(&place, "krea2", "next", "--from-lora a.safetensors");
    assert!(next.keys().eq(read(&place.at("a.safetensors")).keys()));
    train(&place, "anima", "b", "--text-lora").said("has no text encoder that can be trained");
}

#[test]
fn fused_attention_and_other_trainers_prefixes_are_read() {
    let place = with_families();
    let ours = read(&place.at("z-image/lora.safetensors"));
    let get = |layer: &str, side: &str| {
        ours[&format!("diffusion_model.layers.0.attention.{layer}.lora_{side}.weight")].clone()
    };
    let (down, ups) = (get("to_q", "A"), ["to_q", "to_k", "to_v"].map(|layer| get(layer, "B")));
    let mut apart = Tensors::new();
    for (layer, up) in ["to_q", "to_k", "to_v"].iter().zip(&ups) {
        apart.insert(format!("transformer.layers.0.attention.{layer}.lora_A.weight"), down.clone());
        apart.insert(format!("transformer.layers.0.attention.{layer}.lora_B.weight"), up.clone());
    }
    let up = (vec![3 * ups[0].0[0], ups[0].0[1]], ups.map(|(_, values)| values).concat());
    let fused = [("lora_down", down), ("lora_up", up)]
        .map(|(side, tensor)| (format!("lora_unet_layers_0_attention_qkv.{side}.weight"), tensor));
    write(&place.at("apart.safetensors"), &apart);
    write(&place.at("fused.safetensors"), &fused.into());
    let [apart, fused] = ["apart", "fused"].map(|lora| replay(&place, "z-image", lora));
    assert!(distance(&fused["prediction"].1, &apart["prediction"].1) < 1e-5);
    assert!(fused.contains_key("lora_unet_layers_0_attention_qkv.lora_up.weight.grad"));
    let next = trained(&place, "z-image", "next", "--from-lora fused.safetensors");
    assert_eq!(endings(&next, "diffusion_model.layers.0.attention").len(), 6);

    // OneTrainer's prefix, with kohya's modules for the conditioner and the text encoder.
    let of_denoiser = read(&place.at("anima/lora.safetensors")).into_iter();
    let mut lora: Tensors = of_denoiser
        .map(|(key, tensor)| (key.replace("diffusion_model.", "net."), tensor))
        .collect();
    let draw = |lora: &Tensors| {
        write(&place.at("other.safetensors"), lora);
        place.run("sample --model anima --lora other.safetensors --prompt a+star --size 32x32 --steps 1 --out x.png").succeeded();
        place.pixels("x.png")
    };
    let mut pictures = BTreeSet::from([draw(&lora)]);
    for (file, layer, module) in [
        (
            "text_conditioner/diffusion_pytorch_model",
            "blocks.0.cross_attn.v_proj",
            "lora_unet_llm_adapter_blocks_0_cross_attn_v_proj",
        ),
        ("text_encoder/model", "layers.0.mlp.up_proj", "lora_te_layers_0_mlp_up_proj"),
    ] {
        let weights = read(&place.at(&format!("anima/{file}.safetensors")));
        let (_, (shape, _)) = weights.iter().find(|(key, _)| key.contains(layer)).unwrap();
        for (side, shape) in [("down", [1, shape[1]]), ("up", [shape[0], 1])] {
            let values = (0..shape[0] * shape[1]).map(|index| (index as f32).sin()).collect();
            lora.insert(format!("{module}.lora_{side}.weight"), (shape.into(), values));
        }
        assert!(pictures.insert(draw(&lora)), "{module} changes nothing");
    }
    let report = place.run("inspect other.safetensors").succeeded().events.remove(0);
    assert_eq!(report["networks"].to_string(), r#"["denoiser","text conditioner","text encoder"]"#);
}

#[test]
fn inspect_names_a_folder_and_each_of_its_networks() {
    let place = with_families();
    let inspect = |path: &str| place.run(&format!("inspect {path}")).succeeded().events.remove(0);
    assert_eq!(inspect("anima")["family"], "Anima");
    for (path, kind) in [
        ("z-image/text_encoder/model.safetensors", "Qwen3 text encoder"),
        ("krea2/text_encoder", "Qwen3-VL text encoder"),
        ("krea2/vae", "Qwen-Image VAE"),
        ("klein/vae/diffusion_pytorch_model.safetensors", "VAE"),
    ] {
        assert_eq!(inspect(path)["kind"], kind, "{path}");
    }
}
