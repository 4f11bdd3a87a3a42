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
    assert!((first_loss("") / first_loss("--dora --conv-rank 2 --text-lora") - 1.0).abs() < 1e-4);
    assert_eq!(
        read(&place.at("lora.safetensors"))["lora_unet_mid_block_resnets_0_conv1.dora_scale"].0,
        [1, 96, 1, 1]
    );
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
