//! The `lora` commands, and what `inspect` says of their results.

use std::collections::BTreeSet;
use std::fs;

use nalgebra::DMatrix;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::families::with_families;
use crate::support::*;

const UNET: &str = "unet/diffusion_pytorch_model.safetensors";

fn train(place: &Place, model: &str, out: &str, flags: &str) {
    let usual = "--data subject --resolution 32 --steps 2 --lr 1e-2 --set saving.precision=f32";
    place
        .run(&format!("train --model {model} --out {out}.safetensors {usual} {flags}"))
        .succeeded();
}

fn lora(place: &Place, words: &str, out: &str) -> Ran {
    place.run(&format!("lora {words} --out {out}.safetensors"))
}

fn prediction(place: &Place, model: &str, batch: &str, flags: &str) -> Vec<f32> {
    place.run(&format!("replay --model {model} --batch {batch} {flags} --out result")).succeeded();
    read(&place.at("result")).remove("prediction").unwrap().1
}

fn matrix((shape, values): &(Vec<usize>, Vec<f32>)) -> DMatrix<f64> {
    DMatrix::from_row_slice(shape[0], values.len() / shape[0], values).cast()
}

/// The change of a module in kohya's naming or in diffusers'.
fn change(lora: &Tensors, module: &str) -> DMatrix<f64> {
    let find = |endings: [&str; 2]| {
        endings.iter().find_map(|end| lora.get(&format!("{module}.{end}.weight")))
    };
    let [up, down] = [["lora_up", "lora_B"], ["lora_down", "lora_A"]]
        .map(|endings| matrix(find(endings).unwrap()));
    let alpha =
        lora.get(&format!("{module}.alpha")).map_or(down.nrows() as f64, |alpha| alpha.1[0].into());
    alpha / down.nrows() as f64 * up * down
}

#[track_caller]
fn assert_optimal(
    exact: &DMatrix<f64>,
    ours: &DMatrix<f64>,
    rank: usize,
    kept: &serde_json::Value,
) {
    let least = exact.singular_values().iter().skip(rank).map(|x| x * x).sum::<f64>().sqrt();
    assert!((exact - ours).norm() <= 1.005 * least + 1e-5 * exact.norm());
    assert!((kept.as_f64().unwrap() - ours.norm() / exact.norm()).abs() < 1e-4);
}

#[test]
fn resizing_and_extracting_leave_the_least_error_and_say_what_is_left() {
    let place = Place::new();
    train(&place, "model", "a", "--rank 6 --alpha 3 --conv-rank 4 --text-lora");
    let before = fs::read(place.at("a.safetensors")).unwrap();
    let resized = lora(&place, "resize a.safetensors --rank 2", "small").succeeded();
    let [whole, small] = ["a", "small"].map(|name| read(&place.at(&format!("{name}.safetensors"))));
    assert!(whole.keys().eq(small.keys()) && 3 * resized.of("layer").len() == whole.len());
    for row in resized.of("layer") {
        let name = row["name"].as_str().unwrap();
        assert_eq!(small[&format!("{name}.lora_down.weight")].0[0], 2);
        assert_optimal(&change(&whole, name), &change(&small, name), 2, &row["kept"]);
    }
    assert_eq!(metadata(&place.at("small.safetensors"))["ss_network_dim"], "2");

    let again = lora(&place, "resize a.safetensors --keep 90%", "small").succeeded();
    again.said("the earlier `small.safetensors` is now `small.old-1.safetensors`");
    assert!((0.9..0.99).contains(&again.of("kept")[0]["least"].as_f64().unwrap()));
    let ranks = BTreeSet::from_iter(again.of("layer").iter().map(|row| row["rank"].as_u64()));
    let varied = read(&place.at("small.safetensors"));
    let mut alphas = varied.iter().filter(|(key, _)| key.ends_with(".alpha"));
    assert!(ranks.len() > 1 && alphas.all(|(_, (_, alpha))| *alpha == [6.0]));
    lora(&place, "resize a.safetensors --rank 2", "a").said("is also an input");
    assert!(before == fs::read(place.at("a.safetensors")).unwrap());

    // The base is in f32 too, because the smallest changes are within the rounding of f16.
    for (strength, precision, out) in [(0, "f32", "base"), (2, "f32", "tuned"), (2, "f16", "half")]
    {
        let flags = format!("--model model --save-precision {precision} --out {out}");
        place.run(&format!("lora merge a.safetensors:{strength} {flags}")).succeeded();
    }
    let words =
        "extract --model base --tuned tuned --rank 3 --naming diffusers --save-precision f32";
    let extracted = lora(&place, words, "difference").succeeded();
    assert_eq!(extracted.of("layer").len(), resized.of("layer").len());
    let [base, tuned] = ["model", "tuned"].map(|model| read(&place.at(model).join(UNET)));
    let difference = read(&place.at("difference.safetensors"));
    for row in extracted.of("layer") {
        let name = row["name"].as_str().unwrap();
        let Some(key) = name.strip_prefix("unet.").map(|layer| format!("{layer}.weight")) else {
            continue;
        };
        assert_optimal(
            &(matrix(&tuned[&key]) - matrix(&base[&key])),
            &change(&difference, name),
            3,
            &row["kept"],
        );
    }
    for (base, tuned) in [("model", "model"), ("half", "tuned"), ("tuned", "half")] {
        let words = format!("extract --model {base} --tuned {tuned} --rank 3");
        lora(&place, &words, "none").said("in no layer");
    }
}

#[test]
fn a_merge_and_a_conversion_predict_as_the_loras_together_do_in_every_family() {
    let place = with_families();
    for (family, kind) in [
        ("sd2", "--adapter loha --conv-rank 2 --tucker --train-norms"),
        ("sdxl", "--adapter lokr --text-lora"),
        ("flux", "--set adapter.separate_qkv=true --max-tokens 24"),
        ("chroma", "--adapter lokr --max-tokens 24"),
        ("z-image", "--naming kohya --alpha 1 --max-tokens 24"),
        ("klein", "--preset full --alpha 1 --max-tokens 24"),
        ("krea2", "--adapter loha --max-tokens 24"),
        ("anima", "--naming diffusers --max-tokens 24"),
    ] {
        train(&place, family, family, &format!("--rank 2 {kind}"));
        // The fixture is a DoRA.
        if family == "sdxl" {
            train(&place, family, "plain", "--rank 3 --conv-rank 2");
            fs::rename(place.at("plain.safetensors"), place.at("sdxl/lora.safetensors")).unwrap();
        }
        let own_batch = format!("{family}/batch.safetensors");
        let batch = if place.at(&own_batch).exists() { &own_batch } else { "batch.safetensors" };
        let predict = |model: &str, flags: &str| {
            let tokens = if kind.contains("--max-tokens") { "--max-tokens 24" } else { "" };
            prediction(&place, model, batch, &format!("{flags} {tokens}"))
        };
        let [first, second] =
            [format!("{family}.safetensors:-0.7"), format!("{family}/lora.safetensors")];
        let together = predict(family, &format!("--base-lora {first} --lora {second}"));
        let assert_same = |model: &str, lora: &str| {
            let error = distance(&predict(model, &format!("--lora {lora}")), &together);
            assert!(error < 1e-4, "{model} with {lora}: {error}");
        };
        assert!(
            distance(&predict(family, &format!("--lora {second}")), &together) > 1e-3,
            "{family}"
        );

        place
            .run(&format!(
                "lora merge {first} --model {family} --save-precision f32 --out with-{family}"
            ))
            .succeeded();
        assert_same(&format!("with-{family}"), &second);
        lora(&place, &format!("convert {second} --naming auto --model {family}"), "usual")
            .succeeded();
        lora(&place, &format!("merge {first} usual.safetensors"), "sum").succeeded();
        assert_same(family, "sum.safetensors");
        lora(&place, "resize sum.safetensors --keep 1", "whole").succeeded();
        assert_same(family, "whole.safetensors");
    }

    // Layers that were trained apart are fused for kohya's names, and those that were split, at their own rank.
    let down = |name: &str, words: &str| {
        lora(&place, &format!("convert {words}"), name).succeeded();
        let converted = read(&place.at(&format!("{name}.safetensors")));
        converted
            .get("lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight")
            .map(|(shape, _)| shape[0])
    };
    assert_eq!(down("fused", "flux.safetensors --naming kohya"), Some(6));
    assert_eq!(down("split", "fused.safetensors --naming diffusers"), None);
    assert_eq!(down("again", "split.safetensors --naming kohya"), Some(6));
    let [apart, fused] = ["flux", "again"].map(|name| {
        prediction(
            &place,
            "flux",
            "batch.safetensors",
            &format!("--lora {name}.safetensors --max-tokens 24"),
        )
    });
    assert!(distance(&fused, &apart) < 1e-5);

    lora(&place, "extract --model flux --tuned with-flux --rank 2", "extracted").succeeded();
    assert!(
        read(&place.at("extracted.safetensors")).keys().all(|key| key.starts_with("transformer."))
    );

    lora(&place, "merge flux/lora.safetensors klein.safetensors", "x").said("is one for FLUX.1");
    lora(&place, "merge flux.safetensors chroma.safetensors", "x").said("is one for Chroma");
    let refusal = lora(&place, "merge klein.safetensors anima.safetensors", "x");
    refusal.said("is a LoRA for FLUX.2 klein 4B, and `anima.safetensors` is one for Anima");
    place
        .run("lora merge klein.safetensors --model anima --out x")
        .said("it is a LoRA for FLUX.2 klein 4B");
    lora(&place, "extract --model klein --tuned anima --rank 2", "x").said("and `anima` is Anima");
    assert!(!place.at("x").exists() && !place.at("x.safetensors").exists());
}

#[test]
fn a_dora_is_merged_only_into_its_model_and_keeps_its_magnitudes_when_resized() {
    let place = Place::new();
    train(&place, "model", "dora", "--rank 2 --dora");
    lora(&place, "merge dora.safetensors", "x").said("add --model");
    lora(&place, "convert dora.safetensors --naming diffusers", "x").said("no place for a DoRA");
    place
        .run("lora merge dora.safetensors:0.5 --model model --save-precision f32 --out merged")
        .succeeded();
    lora(&place, "resize dora.safetensors --rank 2", "same").succeeded();
    let draw = |flags: &str| {
        place
            .run(&format!("sample {flags} --prompt a+sks --size 32 --steps 2 --out x.png"))
            .succeeded();
        Vec::from_iter(place.pixels("x.png").into_iter().map(f32::from))
    };
    let expected = draw("--model model --lora dora.safetensors:0.5");
    assert!(distance(&draw("--model model"), &expected) > 1e-2);
    assert!(distance(&draw("--model merged"), &expected) < 1e-3);
    assert!(distance(&draw("--model model --lora same.safetensors:0.5"), &expected) < 1e-3);

    lora(&place, "convert dora.safetensors --save-precision f16", "half").succeeded();
    let [whole, half] =
        ["dora", "half"].map(|name| read(&place.at(&format!("{name}.safetensors"))));
    for (key, (_, values)) in &whole {
        let stored = |value: &f32| {
            if key.ends_with(".weight") { half::f16::from_f32(*value).to_f32() } else { *value }
        };
        assert!(half[key].1 == Vec::from_iter(values.iter().map(stored)), "{key}");
    }
}

#[test]
fn stripping_leaves_no_caption_or_folder_and_the_tensors_as_they_were() {
    let place = Place::new();
    fs::create_dir(place.at("holiday")).unwrap();
    fs::rename(place.at("subject"), place.at("holiday/3_jane doe")).unwrap();
    let flags = "--trigger zwx --set pictures.suffix=a+secret --set saving.metadata.modelspec.title=Jane+Doe";
    place.run(&format!("train --model model --data holiday --out a.safetensors --resolution 64,32 --steps 1 {flags}")).succeeded();
    let own = metadata(&place.at("a.safetensors"));
    assert_eq!([&own["modelspec.resolution"], &own["ss_resolution"]], ["64x32", "(64, 32)"]);
    humantime::parse_rfc3339(&own["modelspec.date"]).unwrap();
    let inspect =
        |name: &str| place.run(&format!("inspect {name}.safetensors")).succeeded().events.remove(0);
    let before = inspect("a");
    assert_eq!(
        [&before["title"], &before["trigger"], &before["folders"][0]],
        ["Jane Doe", "zwx", "3_jane doe"]
    );

    let picture = format!(
        "holiday/3_jane+doe/{}",
        place.names("holiday/3_jane doe").iter().find(|name| name.ends_with(".png")).unwrap()
    );
    let words =
        format!("metadata a.safetensors --strip --set modelspec.author=Zoë --thumbnail {picture}");
    lora(&place, &words, "public").succeeded().said("`modelspec.title` is removed too");
    let [original, public] =
        ["a", "public"].map(|name| fs::read(place.at(&format!("{name}.safetensors"))).unwrap());
    let text = String::from_utf8_lossy(&public).to_lowercase();
    let captions =
        before["captions"].as_array().unwrap().iter().map(|caption| caption.as_str().unwrap());
    assert!(captions.clone().count() > 2);
    for private in captions.filter(|caption| *caption != "zwx").chain(["jane", "holiday"]) {
        assert!(!text.contains(private), "{private}");
    }
    let tensors = |file: &[u8]| {
        file[8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize..].to_vec()
    };
    assert!(tensors(&original) == tensors(&public));

    let after = inspect("public");
    let hashes =
        [Sha256::digest(&public), Sha256::digest(tensors(&public))].map(|hash| format!("{hash:x}"));
    assert_eq!(after["hashes"], json!({"file_sha256": hashes[0], "tensors_sha256": hashes[1]}));
    assert_eq!(own["modelspec.hash_sha256"], format!("0x{}", hashes[1]));
    let shown =
        ["author", "trigger", "has_thumbnail", "captions", "folders"].map(|key| &after[key]);
    assert_eq!(json!(shown), json!(["Zoë", "zwx", true, [], []]));
    assert_eq!(place.run("lora metadata public.safetensors").events[0]["modelspec.author"], "Zoë");
}
