//! `sample` with several LoRAs, its grids, and the text in its pictures.

use std::fs::{self, File};
use std::io::BufReader;

use crate::families::with_families;
use crate::support::*;

const SMALL: &str = "--model model --size 32 --steps 2";

fn draw(place: &Place, flags: &str) -> Vec<u8> {
    place.run(&format!("sample {flags} --out x.png")).succeeded();
    place.pixels("x.png")
}

fn worst_difference(a: &[u8], b: &[u8]) -> u8 {
    a.iter().zip(b).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

fn parameters(place: &Place, name: &str) -> String {
    let reader =
        png::Decoder::new(BufReader::new(File::open(place.at(name)).unwrap())).read_info().unwrap();
    let info = reader.info();
    let plain =
        info.uncompressed_latin1_text.iter().map(|chunk| (&chunk.keyword, chunk.text.clone()));
    let unicode = info.utf8_text.iter().map(|chunk| (&chunk.keyword, chunk.get_text().unwrap()));
    plain.chain(unicode).find(|(keyword, _)| *keyword == "parameters").unwrap().1
}

/// With `lora`, which adapts the text encoder too, and `other`, which has other layers.
fn with_loras() -> Place {
    let place = Place::new();
    let usual = "train --model model --data subject --resolution 32 --lr 1e-2 --save-every 1";
    let prompts = "[[samples.prompts]]\nprompt = '[trigger] ring'\nnegative = 'star'\nwidth = 48\nsteps = 3\nguidance = 3\n\
        sampler = 'euler-a-karras'\nstrength = 0.5\n[[samples.prompts]]\nprompt = 'a star'\nsteps = 1";
    fs::write(place.at("run.toml"), format!("lorakiln_config_version = 1\n{prompts}")).unwrap();
    place.run(&format!("{usual} run.toml --out lora.safetensors --steps 2 --rank 2 --text-lora --trigger sks --seed 7")).succeeded();
    place
        .run(&format!("{usual} --out other.safetensors --adapter lokr --conv-rank 3 --steps 1"))
        .succeeded();
    place
}

#[test]
fn each_cell_of_a_grid_is_the_single_picture_with_its_settings() {
    let place = with_loras();
    let long = "red+".repeat(80);
    let axes = format!(
        "--lora other.safetensors --lora lora.safetensors:0.5 --strength -1,2 --prompt a+sks --prompt {long}"
    );
    place.run(&format!("sample --grid {SMALL} {axes} --seed 3 --out sheet.png")).succeeded();
    assert_eq!(place.names("sheet-cells").len(), 8);
    let sheet = place.pixels("sheet.png");
    for (cell, flags) in [
        (
            "lora1_strength-1_prompt1",
            "--lora other.safetensors --strength -1 --prompt a+sks".to_owned(),
        ),
        ("lora2_strength2_prompt1", "--lora lora.safetensors --prompt a+sks".into()),
        ("lora2_strength-1_prompt2", format!("--lora lora.safetensors:-0.5 --prompt {long}")),
    ] {
        let single = draw(&place, &format!("{SMALL} --seed 3 {flags}"));
        let cell = format!("sheet-cells/{cell}.png");
        assert!(
            fs::read(place.at("x.png")).unwrap() == fs::read(place.at(&cell)).unwrap(),
            "{cell}"
        );
        assert!(sheet.windows(96).any(|row| *row == single[..96]), "{cell}");
    }

    // The run's paths start where it was trained, and `other` has no second step.
    fs::create_dir(place.at("elsewhere")).unwrap();
    let mut command =
        place.lorakiln("sample --grid ../lora.safetensors ../other.safetensors --out runs.png");
    command.current_dir(place.at("elsewhere"));
    watch(command, |_, _| ()).succeeded();
    assert_eq!(place.names("elsewhere/runs-cells").len(), 6);
    let options = "--prompt sks+ring --negative star --size 48x32 --steps 3 --guidance 3 --sampler euler-a-karras --seed 7";
    for (cell, lora) in
        [("step1_run1", "lora-step00000001"), ("step2_run1", "lora"), ("step1_run2", "other")]
    {
        let single =
            draw(&place, &format!("--model model --lora {lora}.safetensors:0.5 {options}"));
        assert!(
            single == place.pixels(&format!("elsewhere/runs-cells/{cell}_prompt1.png")),
            "{cell}"
        );
    }

    let refused = |flags: &str| place.run(&format!("sample {flags} --out no.png"));
    refused("--grid lora.safetensors --strength 1,2 --seed 1,2")
        .said("2 steps by 2 strengths by 2 seeds by 2 prompts");
    refused("--grid other.safetensors").said("add --prompt");
    refused("--grid lora.safetensors --steps 0").said("--steps");
    refused(&format!("{SMALL} --prompt a --seed 1,2")).said("add --grid");
    assert!(!place.at("no.png").exists() && !place.at("no-cells").exists());
}

#[test]
fn several_loras_draw_as_their_sum_and_the_picture_says_how_it_was_drawn() {
    let place = with_loras();
    place.run("lora merge other.safetensors:0.5 lora.safetensors:-1 --save-precision f32 --out sum.safetensors").succeeded();
    let usual =
        format!("{SMALL} --negative blurry --sampler dpmpp-2m-karras --guidance 3 --seed 5");
    let sum = draw(&place, &format!("{usual} --prompt café --lora sum.safetensors"));
    let both = "--lora other.safetensors --lora lora.safetensors:-2 --strength 0.5";
    place
        .run(&format!("sample {usual} --prompt café {both} --out x.png"))
        .succeeded()
        .said("the earlier `x.png` was replaced");
    assert!(worst_difference(&sum, &place.pixels("x.png")) <= 1);

    let hash = |name: &str| {
        metadata(&place.at(&format!("{name}.safetensors")))["sshs_model_hash"][..12].to_owned()
    };
    let prompt = "café <lora:other:0.5> <lora:lora:-1>";
    let expected = format!(
        "{prompt}\nNegative prompt: blurry\nSteps: 2, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 3, Seed: 5, \
         Size: 32x32, Model: model, Lora hashes: \"other: {}, lora: {}\", Version: lorakiln {}",
        hash("other"),
        hash("lora"),
        env!("CARGO_PKG_VERSION")
    );
    assert_eq!(parameters(&place, "x.png"), expected);

    let pasted = format!("{usual} --prompt {}", prompt.replace(' ', "+"));
    assert!(worst_difference(&sum, &draw(&place, &format!("{pasted} --prompt-syntax"))) <= 1);
    place
        .run(&format!("sample {pasted} --out x.png"))
        .succeeded()
        .said("`<lora:other:0.5>` is read as plain words");
    assert!(worst_difference(&sum, &place.pixels("x.png")) > 5);
    place
        .run(&format!("sample {pasted} --prompt-syntax --lora-dir subject --out x.png"))
        .said("has no `other.safetensors`");

    if cfg!(unix) {
        fs::copy(place.at("sum.safetensors"), place.at("sum:2")).unwrap();
        assert!(sum == draw(&place, &format!("{usual} --prompt café --lora sum:2")));
    }
}

#[test]
fn a_weight_stresses_its_words_where_the_text_encoder_allows() {
    let place = with_families();
    for (family, has_effect) in [("model", true), ("flux", true), ("z-image", false)] {
        let usual = format!("--model {family} --size 32 --steps 1 --prompt-syntax --prompt");
        let plain = draw(&place, &format!("{usual} a+red+star"));
        assert!(plain == draw(&place, &format!("{usual} a+(red:1)+star")), "{family}");
        let weighted = place.run(&format!("sample {usual} a+(red:3)+star --out x.png")).succeeded();
        assert_eq!(plain != place.pixels("x.png"), has_effect, "{family}");
        assert_eq!(weighted.stderr.contains("weights have no effect"), !has_effect, "{family}");
    }
}
