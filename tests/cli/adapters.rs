//! The kinds of LoRA that a run trains, and what `inspect` says of them.

use std::fs;

use serde_json::json;

use crate::families::with_families;
use crate::support::*;

#[test]
fn layers_are_chosen_by_name_and_the_text_encoder_has_its_own_rate() {
    let place = Place::new();
    place.run(&format!("{TRAIN} --steps 1 --conv-rank 3 --layers mid_block,input_blocks.1.0 --skip-layers attn1 --text-lr 1e-4")).succeeded();
    let lora = read(&place.at("lora.safetensors"));
    let wanted = ["lora_te_", "lora_unet_mid_block", "lora_unet_down_blocks_0_resnets_0"];
    assert!(
        lora.keys()
            .all(|key| wanted.iter().any(|start| key.starts_with(start)) && !key.contains("attn1"))
    );
    assert_eq!(lora["lora_unet_mid_block_resnets_0_conv1.lora_down.weight"].0, [3, 96, 3, 3]);
    // AdamW's first step moves a weight by its rate.
    for (module, rate) in [
        ("lora_unet_mid_block_resnets_0_time_emb_proj", 1e-3),
        ("lora_te_text_model_encoder_layers_0_mlp_fc1", 1e-4),
    ] {
        let largest = lora[&format!("{module}.lora_up.weight")]
            .1
            .iter()
            .fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!((largest / rate - 1.0).abs() < 0.01, "{module} moved by {largest}");
    }
    place
        .run(&format!("{TRAIN} --steps 1"))
        .succeeded()
        .said("differs in --conv-rank or --conv-alpha and --layers");
}

#[test]
fn a_dora_starts_as_the_base_model() {
    let place = Place::new();
    let first_loss = |flags: &str| {
        place.run(&format!("{TRAIN} --steps 1 {flags}")).succeeded().of("step")[0]["loss"]
            .as_f64()
            .unwrap()
    };
    let plain = first_loss("");
    assert!((plain / first_loss("--dora --conv-rank 2 --text-lora") - 1.0).abs() < 1e-4);
    let shape = |key: &str| {
        let key = format!("lora_unet_mid_block_resnets_0_{key}");
        read(&place.at("lora.safetensors"))[&key].0.clone()
    };
    assert_eq!(shape("conv1.dora_scale"), [1, 96, 1, 1]);

    let lokr = "--adapter lokr --lokr-factor 4 --dora-axis output --preset full --train-norms";
    assert!((plain / first_loss(lokr) - 1.0).abs() < 1e-4);
    let shapes =
        ["conv1.dora_scale", "conv1.lokr_w1", "conv1.lokr_w2_b", "norm1.b_norm"].map(shape);
    assert_eq!(shapes, [&[96, 1, 1, 1][..], &[4, 4], &[2, 24 * 9], &[96]]);
    let arguments = &metadata(&place.at("lora.safetensors"))["ss_network_args"];
    assert!(arguments.contains(r#""algo":"lokr""#) && arguments.contains(r#""factor":"4""#));
}

#[test]
fn presets_and_groups_choose_the_layers_their_ranks_and_their_rates() {
    let place = Place::new();
    let modules = |flags: &str| {
        place.run(&format!("{TRAIN} --steps 1 --restart {flags}")).succeeded();
        read(&place.at("lora.safetensors"))
    };
    let marks =
        ["conv_in.", "time_embedding", "time_emb_proj", "conv1.", "ff_net", "attn1", "mlp_fc"];
    for (flags, has) in [
        ("full --text-lora", [1, 1, 1, 1, 1, 1, 1]),
        ("full-lin", [0, 1, 1, 0, 1, 1, 0]),
        ("attn-only --text-lora", [0, 0, 0, 0, 0, 1, 0]),
        ("unet-convblock-only", [1, 0, 1, 1, 0, 0, 0]),
    ] {
        let lora = modules(&format!("--preset {flags}"));
        let found = marks.map(|mark| i32::from(lora.keys().any(|key| key.contains(mark))));
        assert_eq!(found, has, "{flags}");
    }

    let groups = r#"
        [[adapter.groups]]
        layers = ["^mid_block", "^up_blocks"]
        rank = 5
        rate = 0.5
        [[adapter.groups]]
        layers = ["^up_blocks"]
        rank = 0
        [[adapter.groups]]
        layers = ["attn1"]
        rank = 0
        models = ["sdxl"]
    "#;
    fs::write(place.at("groups.toml"), groups).unwrap();
    let lora = modules("groups.toml");
    assert!(lora.keys().all(|key| !key.contains("up_blocks")));
    // AdamW's first step moves a weight by its rate.
    for (block, rank, rate) in [("mid_block", 5, 5e-4), ("down_blocks_0", 2, 1e-3)] {
        let layer = "attentions_0_transformer_blocks_0_attn1_to_v";
        let (shape, up) = &lora[&format!("lora_unet_{block}_{layer}.lora_up.weight")];
        let largest = up.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!(shape[1] == rank && (largest / rate - 1.0).abs() < 0.01, "{block}: {largest}");
    }
    edit(&place.at("groups.toml"), "^mid_block", "^attentions");
    place.run(&format!("{TRAIN} groups.toml")).said("has `^attentions` in its name");
}

#[test]
fn a_run_goes_on_from_any_kind_and_names_what_it_leaves_out() {
    let place = Place::new();
    let mut lora = read(&project("tests/fixtures/replay/lycoris.safetensors"));
    let keys = Vec::from_iter(lora.keys().cloned());
    for (ours, theirs) in [("w_norm", "diff"), ("b_norm", "diff_b")] {
        let norm = "lora_unet_down_blocks_0_resnets_0_norm1";
        let values = lora.remove(&format!("{norm}.{ours}")).unwrap();
        lora.insert(format!("{norm}.{theirs}"), values);
    }
    lora.insert("bundle_emb.sks.string_to_param.*".into(), (vec![1, 64], vec![0.5; 64]));
    lora.insert("lora_unet_conv_in.diff_b".into(), (vec![48], vec![0.5; 48]));
    write(&place.at("other.safetensors"), &lora);
    let train = "train --model model --data subject --resolution 32 --steps 1 --lr 1e-3";
    let ran = place.run(&format!("{train} --out lora.safetensors --from-lora other.safetensors"));
    let ran = ran.succeeded();
    ran.said("`bundle_emb.sks.string_to_param.*` is left out");
    ran.said("`lora_unet_conv_in.diff_b` is left out");
    ran.said("norm1.diff_b` are read as changes to norms");

    let before = read(&project("tests/fixtures/replay/lycoris.safetensors"));
    let after = read(&place.at("lora.safetensors"));
    assert!(after.keys().eq(&keys));
    for (key, (shape, values)) in before.iter().filter(|(key, _)| !key.ends_with(".alpha")) {
        let moved = distance(&after[key].1, values);
        assert!(after[key].0 == *shape && (1e-4..0.1).contains(&moved), "{key} moved by {moved}");
    }
    let report = place.run("inspect lora.safetensors").succeeded().events.remove(0);
    assert_eq!((&report["kind"], &report["damage"]), (&json!("LoKr"), &json!([])));
    // Its state lists every module's form.
    place.run(&format!("{train} --out again.safetensors --from-lora lora.state")).succeeded();
    assert!(read(&place.at("again.safetensors")).keys().eq(&keys));

    lora.retain(|key, _| key.contains(".diff"));
    write(&place.at("other.safetensors"), &lora);
    let ran = place.run("sample --model model --lora other.safetensors --prompt x --out x.png");
    ran.said("is LyCORIS's `full`");
}

#[test]
fn a_lokr_of_every_layer_of_flux_is_read_back() {
    let place = with_families();
    fs::write(place.at("all.toml"), "[[adapter.groups]]\nlayers = ['^']\nadds = true").unwrap();
    let train = "--model flux --data subject --resolution 32 --steps 1 --lr 1e-3 --max-tokens 24";
    place.run(&format!("train all.toml {train} --adapter lokr --out a.safetensors")).succeeded();
    place.run(&format!("train {train} --from-lora a.safetensors --out b.safetensors")).succeeded();
    let [first, second] = ["a.safetensors", "b.safetensors"].map(|name| read(&place.at(name)));
    assert!(first.keys().eq(second.keys()));
    // The original files have this layer's rows in another order.
    assert!(first.contains_key("lora_transformer_norm_out_linear.lokr_w1"));
    assert!(first.contains_key("lora_unet_single_blocks_0_linear1.lokr_w1"));
}

#[test]
fn diffusers_naming_warns_of_comfyui_and_takes_only_a_plain_lora() {
    let place = Place::new();
    let plan = "plan --model model --data subject --out lora.safetensors --naming diffusers";
    place.run(plan).succeeded().said("ComfyUI skips this LoRA's 80 attention layers");
    place.run(&format!("{plan} --adapter loha")).said("has no place for a LoHa");
}

#[test]
fn a_run_goes_on_from_a_lora_in_pefts_naming_with_its_alpha() {
    let (place, layer) = (Place::new(), "mid_block.attentions.0.transformer_blocks.0.attn1.to_v");
    let matrices = [("A", vec![2, 96]), ("B", vec![96, 2])].map(|(which, shape)| {
        (format!("base_model.model.{layer}.lora_{which}.weight"), (shape, vec![0.125; 192]))
    });
    fs::create_dir(place.at("peft")).unwrap();
    write(&place.at("peft/adapter_model.safetensors"), &matrices.into());
    fs::write(place.at("peft/adapter_config.json"), json!({ "r": 2, "lora_alpha": 6 }).to_string())
        .unwrap();
    place.run("train --model model --data subject --out lora.safetensors --resolution 32 --steps 1 --lr 1e-3 --from-lora peft").succeeded();
    let (lora, module) =
        (read(&place.at("lora.safetensors")), format!("lora_unet_{}", layer.replace('.', "_")));
    assert_eq!((lora.len(), &lora[&format!("{module}.alpha")].1[..]), (3, &[6.0][..]));
    assert!(
        (1e-3..2e-2)
            .contains(&distance(&lora[&format!("{module}.lora_up.weight")].1, &[0.125; 192]))
    );
}

#[test]
fn inspect_tells_what_a_file_is_and_finds_damage() {
    let place = with_families();
    place.run(&format!("{TRAIN} --steps 1 --conv-rank 3")).succeeded();
    let inspect = |name: &str| place.run(&format!("inspect {name}"));
    let (lora, model) = (
        inspect("lora.safetensors").succeeded().events.remove(0),
        inspect("sd2").succeeded().events.remove(0),
    );
    assert_eq!(
        [&lora["kind"], &lora["family"], &lora["settings"]["ss_learning_rate"]],
        ["LoCon", "Stable Diffusion 1.x", "0.001"]
    );
    assert!(
        lora["ranks"]["2"].is_u64()
            && lora["ranks"]["3"].is_u64()
            && lora["precision"]["f16"].is_u64()
    );
    assert_eq!(
        [&model["kind"], &model["family"], &model["objective"]],
        ["checkpoint", "Stable Diffusion 2", "v-prediction with zero terminal SNR"]
    );

    let mut bytes = fs::read(place.at("lora.safetensors")).unwrap();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xFF);
    fs::write(place.at("lora.safetensors"), bytes).unwrap();
    let ran = inspect("lora.safetensors");
    let damage = ran.events[0]["damage"].to_string();
    assert!(
        ran.status == Some(2)
            && damage.contains("do not match the hash")
            && damage.contains("not finite"),
        "{damage}"
    );
}
