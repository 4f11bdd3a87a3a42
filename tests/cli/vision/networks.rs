//! The tiny networks against their own libraries, and their files as they may be found.

use serde_json::json;

use super::*;
use crate::hub::mock::{Answer, Server};

#[test]
fn sentences_equal_transformers_on_each_engine_and_device() {
    let expected = expected("expected.json");
    let mut ways = vec![("1", ""), ("2", ""), ("2", "--engine burn")];
    ways.extend(has("vulkan").then_some(("2", "--device vulkan")));
    for (tiles, flags) in ways {
        let ran = place().run(&format!("{ASK} --tiles {tiles} {flags}")).succeeded();
        assert_eq!(json!(by_file(&ran, "tokens")), expected["smolvlm"][tiles], "{tiles} {flags}");
        assert!(ran.of("plan")[0]["micro_batch"].as_u64() > Some(1));
    }
}

#[test]
fn tags_have_timms_probabilities_in_each_of_its_layouts() {
    let names = ["long hair", "^_^", "1girl", "miku (cosplay)", "a, b", "sky"];
    let mut expected = expected("expected.json");
    for model in ["tagger", "tagger-token", "tagger-fc-norm"] {
        let words =
            format!("caption pictures --model {model} --threshold 0 --character-threshold 0");
        let mut found = by_file(&place().run(&words).succeeded(), "tags");
        for (file, tags) in &mut found {
            let pairs: Vec<(String, f32)> = serde_json::from_value(tags.take()).unwrap();
            assert_eq!(pairs[0].0, "miku (cosplay)");
            assert!(pairs[1..].is_sorted_by(|a, b| a.1 >= b.1) && pairs.len() == names.len());
            let probabilities = BTreeMap::from_iter(pairs);
            *tags = json!(names.map(|name| probabilities[name]));
            // The first class is a rating.
            expected[model][file].as_array_mut().unwrap().remove(0);
        }
        // timm resizes with Pillow, which rounds a few pixels the other way.
        assert_near(&found, &expected[model], 1e-3);
    }
}

#[test]
fn only_tags_above_the_threshold_are_written_however_their_list_was_saved() {
    let place = place();
    let list = fs::read_to_string(place.at("tagger/selected_tags.csv")).unwrap();
    let saved = format!(
        "\u{FEFF}{}",
        list.replace("name,", "Name,").replace(",0,", ",0.0,").replace('\n', "\r\n")
    );
    fs::write(place.at("tagger/selected_tags.csv"), saved).unwrap();
    place
        .run(
            "caption pictures --model tagger --threshold 0.5 --character-threshold 1 --trigger sks",
        )
        .succeeded();

    let probabilities = numbers(&expected("expected.json")["tagger"]["a.png"]);
    let general = [(1, "long hair"), (2, "^_^"), (3, "1girl"), (5, "a, b"), (6, "sky")];
    let mut passing =
        Vec::from_iter(general.into_iter().filter(|(class, _)| probabilities[*class] > 0.5));
    assert!((1..general.len()).contains(&passing.len()));
    passing.sort_by(|a, b| probabilities[b.0].total_cmp(&probabilities[a.0]));
    let tags = Vec::from_iter(passing.into_iter().map(|(_, name)| name)).join(", ");
    assert_eq!(fs::read_to_string(place.at("pictures/a.txt")).unwrap(), format!("sks, {tags}\n"));
}

#[test]
fn features_equal_transformers() {
    let place = place();
    let mut command = place.lorakiln("score --data subject pictures --model dinov2 --features");
    command.env("LORAKILN_CACHE", place.at("cache"));
    let ran = watch(command, |_, _| ()).succeeded();
    assert_near(&by_file(&ran, "features"), &expected("expected.json")["dinov2"], 1e-4);
}

#[test]
fn a_model_that_will_not_do_is_refused_by_its_file_and_cause() {
    let cases = [
        ("smolvlm/config.json", "\"silu\"", "\"relu\"", "sets `hidden_act` to \"relu\""),
        (
            "smolvlm/config.json",
            "\"patch_size\": 4",
            "\"patch_size\": 0",
            "has sizes that no such network can have",
        ),
        (
            "smolvlm/config.json",
            "\"intermediate_size\": 24",
            "\"intermediate_size\": 8",
            "use a model such as HuggingFaceTB/",
        ),
        ("smolvlm/tokenizer.json", "<image>", "<other>", "lacks SmolVLM's special tokens"),
        (
            "tagger/config.json",
            "vit_base_patch16_224",
            "eva02_large",
            "is of eva02_large, where SmolVLM or a WD tagger's ViT is needed",
        ),
        ("tagger/config.json", "\"avg\"", "\"map\"", "sets `global_pool`"),
        ("tagger/selected_tags.csv", "6,\"sky\",0,1\n", "", "lists 6 tags, but the model has 7"),
        ("tagger/selected_tags.csv", "\"sky\",0", "\"sky\",x", "is wrong in line 8"),
    ];
    let place = place();
    for (file, from, to, text) in cases {
        edit(&place.at(file), from, to);
        refused(
            &place,
            &format!("caption pictures --model {}", file.split('/').next().unwrap()),
            text,
        );
        copy(&project("tests/fixtures/vision").join(file), &place.at(file));
    }
    refused(&place, "caption pictures --model tagger --prompt person", "where SmolVLM is needed");
    refused(&place, "caption pictures --tags --tiles 2", "only the flags of one kind");
    refused(&place, &format!("{ASK} --prompt <image>"), "one of the model's special tokens");
    refused(&place, "score --data subject pictures --model smolvlm", "where DINOv2 is needed");
    assert_eq!(place.names("pictures").len(), 5);
}

#[test]
fn a_model_comes_from_the_hub_once_and_a_wrong_one_before_its_weights() {
    let place = place();
    let folder = place.at("tagger");
    let hub = Server::new(move |request, _| Answer::of_hub(&folder, request));
    let online = |words: &str| {
        let mut command = hub.serve(place.lorakiln(words));
        command.env("HF_TOKEN", "secret");
        watch(command, |_, _| ())
    };
    online("caption pictures --model owner/doodle --prompt style").said("where SmolVLM is needed");
    assert!(hub.requests().iter().all(|request| !request.path.contains("safetensors")));
    online("caption pictures --model owner/doodle").succeeded();
    let ran =
        place.run("caption pictures --model owner/doodle --overwrite --trigger sks").succeeded();
    assert_eq!(ran.of("done")[0]["written"], 5);
}
