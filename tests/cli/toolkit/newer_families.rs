//! Other trainers' configs for the newer families, run on tiny models.

use std::fs;

use crate::families::with_families;
use crate::support::*;

const DATASET: &str = "[general]\nresolution = 64\ncaption_extension = '.txt'
    [[datasets]]\nimage_directory = 'subject'\n";

/// The names of a LoRA's modules, without their prefix.
fn modules(place: &Place, name: &str) -> Vec<String> {
    let keys = read(&place.at(name)).into_keys();
    let module = |key: String| {
        Some(key.strip_suffix(".lora_A.weight")?.trim_start_matches("diffusion_model.").into())
    };
    keys.filter_map(module).collect()
}

/// The counts follow from the tiny models' blocks: Z-Image has 2 and a refiner of each kind, klein
/// a double and 2 single, Krea 2 one and 4 for its text, and Anima one.
#[test]
fn a_lora_has_the_layers_that_its_trainer_adapts() {
    let place = with_families();
    fs::write(place.at("musubi.toml"), DATASET).unwrap();
    let musubi = |model: &str, module: &str| {
        format!(
            "--dit {model} --network_module networks.lora_{module} --dataset_config musubi.toml"
        )
    };
    let toolkit = |model: &str, arch: &str, filter: &str| {
        let process = format!(
            "model: {{arch: {arch}, name_or_path: {model}}}, \
             network: {{linear: 4, network_kwargs: {{{filter}}}}}, \
             datasets: [{{folder_path: subject, resolution: 64}}], train: {{timestep_type: weighted}}"
        );
        let job = format!("job: extension\nconfig: {{name: job, process: [{{{process}}}]}}");
        let file = format!("{arch}{}.yaml", filter.len());
        fs::write(place.at(&file), job).unwrap();
        file
    };
    let kohya = "--pretrained_model_name_or_path anima --network_module networks.lora_anima \
                 --data subject --resolution 64";

    for (index, (config, count, one)) in [
        (musubi("z-image", "zimage"), 2 * 7, "layers.1.attention.to_k"),
        (musubi("klein", "flux_2"), 8 + 2 * 2, "double_blocks.0.txt_attn.qkv"),
        (musubi("krea2", "krea2"), 5 * 8 + 8, "txtfusion.projector"),
        (toolkit("z-image", "zimage", ""), 2 * 8, "layers.0.adaLN_modulation.0"),
        (
            toolkit("z-image", "zimage", "ignore_if_contains: [adaLN]"),
            2 * 7,
            "layers.0.feed_forward.w3",
        ),
        (
            toolkit("z-image", "zimage", "only_if_contains: [adaLN]"),
            2,
            "layers.1.adaLN_modulation.0",
        ),
        (toolkit("krea2", "krea2", ""), 5 * 8, "txtfusion.refiner_blocks.1.mlp.up"),
        (toolkit("anima", "anima", ""), 16, "blocks.0.adaln_modulation_mlp.2"),
        (kohya.into(), 10, "blocks.0.cross_attn.output_proj"),
        (
            format!(
                "{kohya} --network_args exclude_patterns=['.*attn.*'] include_patterns=['final.*']"
            ),
            2 + 3,
            "final_layer.linear",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let out = format!("{index}.safetensors");
        place.run(&format!("train {config} --steps 1 --out {out}")).succeeded();
        let modules = modules(&place, &out);
        assert_eq!(modules.len(), count, "{config}: {modules:?}");
        assert!(modules.iter().any(|module| module == one), "{config}: {modules:?}");
    }
}

#[test]
fn a_denoiser_alone_takes_its_parts_from_the_extras_unless_a_flag_names_a_whole_model() {
    let place = with_families();
    copy(&place.at("z-image/transformer"), &place.at("tuned/transformer"));
    let write_job = |extras: &str| {
        let job = format!(
            "job: extension\nconfig: {{name: job, process: [{{network: {{linear: 4}}, \
             model: {{arch: zimage, name_or_path: tuned, extras_name_or_path: {extras}}}, \
             datasets: [{{folder_path: subject, resolution: 64}}]}}]}}"
        );
        fs::write(place.at("job.yaml"), job).unwrap();
    };
    write_job("z-image");
    place.run("plan job.yaml").succeeded().said("--text-encoder `z-image`");

    write_job("owner/turbo");
    let ran = place.run("plan job.yaml");
    assert_eq!(ran.status, Some(2));
    ran.said("`owner/turbo` is neither a path nor in the Hugging Face cache");
    place.run("plan job.yaml --model z-image").succeeded();
}
