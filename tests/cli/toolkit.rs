//! Runs of ai-toolkit's and OneTrainer's recipes.

mod newer_families;

use std::fs;

use image::{GrayImage, Luma};
use serde_json::{Value, json};

use crate::families::with_families;
use crate::support::*;

const PRESERVING: &str = "--trigger sks --set loss.preservation_class=ring --set loss.preservation";

fn losses(ran: &Ran) -> Vec<f64> {
    ran.of("step").iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

/// The losses of a run that starts afresh.
fn fresh_losses(place: &Place, words: &str) -> Vec<f64> {
    fs::remove_file(place.at("lora.state")).ok();
    losses(&place.run(words).succeeded())
}

/// Writes `job.yaml`, an ai-toolkit job with this process.
fn write_job(place: &Place, process: Value) {
    let job = json!({ "job": "extension", "config": { "name": "kite", "process": [process] } });
    fs::write(place.at("job.yaml"), job.to_string()).unwrap();
}

/// A place whose folder `one` has one picture, `a.png`.
fn with_one_picture() -> Place {
    let place = Place::new();
    fs::create_dir(place.at("one")).unwrap();
    fs::copy(place.at("subject/00.png"), place.at("one/a.png")).unwrap();
    place
}

#[test]
fn flags_overrule_what_a_config_implies_of_the_layers() {
    let place = with_families();
    let plan = |config: &str, flags: &str| {
        let ran = place.run(&format!("plan {config} --data subject --out o.safetensors {flags}"));
        let ran = ran.succeeded();
        format!("{}{}", ran.stderr, ran.events.iter().map(Value::to_string).collect::<String>())
    };
    let model = json!({ "name_or_path": "flux", "is_flux": true });
    write_job(&place, json!({ "network": { "linear": 2 }, "model": model }));
    assert!(plan("job.yaml", "--rank 6 --resolution 32").contains("rank 6 and alpha 6"));
    assert!(plan("job.yaml", "--full --resolution 32").contains("the whole model"));

    let lora = project("tests/fixtures/replay/lora.safetensors");
    fs::copy(lora, place.at("other.safetensors")).unwrap();
    for module in ["networks.lora", "lycoris.kohya"] {
        let config = format!(
            "network_module = '{module}'\nnetwork_args = ['conv_dim=0']\nnetwork_train_unet_only = true"
        );
        fs::write(place.at("kohya.toml"), config).unwrap();
        let plan = |flags| plan("kohya.toml --model model --resolution 32", flags);
        assert!(plan("--conv-rank 9").contains("rank 9 and"), "{module}");
        assert!(plan("--from-lora other.safetensors").contains("going on from"), "{module}");
        assert!(plan("--preset unet-transformer-only").contains("on 120 layers"), "{module}");
    }
}

#[test]
fn a_job_without_a_network_fine_tunes_the_blocks_that_it_names() {
    let place = with_families();
    let blocks = ["transformer.single_transformer_blocks."];
    let process = json!({
        "model": { "name_or_path": "flux", "is_flux": true, "only_if_contains": blocks },
        "train": { "steps": 1, "lr": 1e-2, "bypass_guidance_embedding": true },
        "datasets": [{ "folder_path": "subject", "resolution": 32 }],
        "save": { "dtype": "float32" },
    });
    write_job(&place, process);
    place.run("train job.yaml --max-tokens 24").succeeded();
    let weights = |model: &str| {
        read(&place.at(model).join("transformer/diffusion_pytorch_model.safetensors"))
    };
    let (before, after) = (weights("flux"), weights("output/kite/kite"));
    assert!(before.keys().eq(after.keys()));
    for (key, tensor) in &before {
        assert_eq!(*tensor != after[key], key.starts_with("single_"), "{key}");
    }
    place.run("plan job.yaml --layers to_q").said("trains whole blocks");
}

#[test]
fn ai_toolkits_captions_are_whole_and_a_dropped_one_is_the_trigger() {
    let place = with_one_picture();
    let loss = |caption: &str, dropout: f32| {
        fs::write(place.at("one/a.txt"), caption).unwrap();
        let process = json!({
            "trigger_word": "sks", "network": { "linear": 2 }, "train": { "steps": 1, "lr": 1e-3 },
            "datasets": [{ "folder_path": "one", "resolution": 32, "caption_dropout_rate": dropout }],
            "model": { "name_or_path": "model" },
        });
        write_job(&place, process);
        fresh_losses(&place, "train job.yaml --out lora.safetensors")
    };
    let paragraphs = "a sks\r\n\r\non a green background";
    let whole = loss(paragraphs, 0.0);
    assert_eq!(whole, loss("a sks on a green background", 0.0));
    let dropped = loss(paragraphs, 1.0);
    assert_eq!(dropped, loss("sks", 0.0));
    assert_ne!(dropped, whole);
}

#[test]
fn output_preservation_adds_a_loss_that_starts_at_zero_and_grows_with_its_weight() {
    let place = Place::new();
    let train = format!("{} --steps 2 --schedule constant", TRAIN.replace("1e-3", "1e-2"));
    let plain = fresh_losses(&place, &format!("{train} --trigger sks"));
    let [once, thrice] =
        [1, 3].map(|weight| fresh_losses(&place, &format!("{train} {PRESERVING}={weight}")));

    // A new LoRA changes nothing, so all three take the same first step.
    assert!((once[0] / plain[0] - 1.0).abs() < 1e-5, "{once:?} {plain:?}");
    let [once, thrice] = [once, thrice].map(|losses| losses[1] - plain[1]);
    assert!(once > 1e-5 && (thrice / once - 3.0).abs() < 0.05, "{once} {thrice}");
}

#[test]
fn output_preservation_learns_the_same_when_resumed_and_in_little_memory() {
    let place = Place::new();
    let train = |name: &str, flags: &str| {
        let words = format!("{TRAIN} --schedule constant --shuffle-tags {PRESERVING}=5 {flags}");
        place.run(&words.replace("lora.safetensors", name)).succeeded()
    };
    train("whole.safetensors", "--steps 3");
    train("parts.safetensors", "--steps 2");
    assert_eq!(train("parts.safetensors", "--steps 3").steps(), [3]);
    let whole = place.changes("whole.safetensors");
    assert_eq!(place.changes("parts.safetensors"), whole);

    if has("vulkan") {
        let ran =
            train("card.safetensors", "--steps 3 --device vulkan --precision f32 --vram 18MiB");
        assert_ne!(ran.events.last().unwrap()["device"], "cpu");
        assert!(distance(&place.changes("card.safetensors"), &whole) < 0.01);
    }
}

#[test]
fn bypassed_guidance_trains_as_a_model_without_its_embedding() {
    let place = with_families();
    let train = format!("{} --steps 1 --max-tokens 8", TRAIN.replace("model model", "model flux"));
    let plain = fresh_losses(&place, &train);
    let bypassed = fresh_losses(&place, &format!("{train} --set loss.bypass_guidance=true"));
    let config = place.at("flux/transformer/config.json");
    edit(&config, r#""guidance_embeds": true"#, r#""guidance_embeds": false"#);
    let weights = config.with_file_name("diffusion_pytorch_model.safetensors");
    let mut tensors = read(&weights);
    tensors.retain(|key, _| !key.contains("guidance_embedder"));
    write(&weights, &tensors);
    assert_eq!(bypassed, fresh_losses(&place, &train));
    assert_ne!(bypassed, plain);
}

#[test]
fn ai_toolkits_anchored_name_adapts_only_the_double_blocks_each_projection_apart() {
    let place = with_families();
    let process = json!({
        "network": { "linear": 4, "network_kwargs": { "only_if_contains": ["transformer.transformer_blocks."] } },
        "datasets": [{ "folder_path": "subject", "resolution": 32 }],
        "train": { "steps": 1, "lr": 1e-3, "timestep_type": "weighted" },
        "model": { "name_or_path": "flux", "is_flux": true },
    });
    write_job(&place, process);
    place.run("train job.yaml --max-tokens 8").succeeded();

    let lora = read(&place.at("output/kite/kite.safetensors"));
    assert!(lora.keys().all(|key| !key.contains("single")), "{:?}", lora.keys());
    let of = |name: &str| &lora[&format!("lora_transformer_transformer_blocks_0_attn_{name}")].1;
    assert_eq!(of("to_q.alpha"), &[4.0]);
    assert_ne!(of("to_q.lora_down.weight"), of("to_k.lora_down.weight"));
}

#[test]
fn onetrainers_config_trains_and_uses_its_masks_only_in_masked_training() {
    let place = with_one_picture();
    let (width, height) = image::image_dimensions(place.at("one/a.png")).unwrap();
    GrayImage::from_pixel(width, height, Luma([0])).save(place.at("one/a-masklabel.png")).unwrap();
    fs::write(place.at("concepts.json"), r#"[{"path": "one"}]"#).unwrap();

    let [plain, masked] = [false, true].map(|is_masked| {
        let config = json!({
            "training_method": "LORA", "base_model_name": "model", "resolution": "32", "epochs": 1,
            "output_model_destination": "lora.safetensors", "learning_rate_warmup_steps": 0,
            "learning_rate": 1e-3, "lora_rank": 2, "masked_training": is_masked, "unmasked_weight": 0.25,
        });
        fs::write(place.at("config.json"), config.to_string()).unwrap();
        fresh_losses(&place, "train config.json")
    });
    assert_eq!(plain.len(), 1);
    assert!((masked[0] / plain[0] - 0.25).abs() < 1e-5, "{masked:?} {plain:?}");
    // Without a filter it adapts every layer.
    let lora = read(&place.at("lora.safetensors"));
    assert!(lora.contains_key("lora_unet_conv_in.lora_up.weight"));
}
