//! The server with references, training adapters and the parts of a model that reads text with Qwen3.

use std::fs;

use serde_json::{Value, json};

use super::{Server, each, form, is};
use crate::support::{Place, copy, project};

/// A place with a tiny klein, and the subject's pictures as references in `before`.
fn with_klein() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/families/klein"), &place.at("klein"));
    copy(&place.at("subject"), &place.at("before"));
    place
}

#[test]
fn parts_references_and_training_adapters_are_held_to_the_named_folders() {
    let place = with_klein();
    let outside = with_klein();
    let server = Server::start(&place, "");
    for (flag, path, ending) in [
        ("text-encoder", "klein/text_encoder/model.safetensors", ""),
        ("tokenizer", "klein/tokenizer", ""),
        ("references", "before", ""),
        ("sample-reference", "before/00.png", ""),
        ("base-lora", "klein/lora.safetensors", ""),
        ("base-lora", "klein/lora.safetensors", ":0.5"),
    ] {
        let plan = |place: &Place| {
            let value = format!("{}{ending}", place.at(path).display());
            let changes = json!({"model": "klein", "sample-prompt": "a", flag: value});
            server.send("POST", "api/plan", &form(changes))
        };
        assert_eq!(plan(&place).json()["error"], Value::Null, "{flag}");
        plan(&outside).refused(403, "leads outside");
    }
    #[cfg(unix)]
    {
        fs::remove_file(place.at("before/00.png")).unwrap();
        std::os::unix::fs::symlink(outside.at("before/00.png"), place.at("before/00.png")).unwrap();
        let linked = form(json!({"model": "klein", "references": "before"}));
        server.send("POST", "api/pictures", &linked).refused(403, "leads outside");
    }
}

#[test]
fn a_form_says_whether_a_model_is_distilled_and_its_forecast_fetches_nothing() {
    let place = with_klein();
    let server = Server::start(&place, "");
    let plan = |changes| server.send("POST", "api/plan", &form(changes)).json();
    for (value, line) in [(json!(true), "true"), (json!(false), "false"), (json!("false"), "false")]
    {
        let preview = plan(json!({"model": "klein", "distilled": value}));
        assert!(preview["config"].as_str().unwrap().contains(&format!("distilled = {line}")));
    }
    for (flag, id) in [("base-lora", "someone/adapter:0.5"), ("text-encoder", "someone/encoder")] {
        let preview = plan(json!({"model": "klein", flag: id}));
        assert!(preview["command"].as_str().unwrap().contains(&format!("--{flag} {id}")));
        assert_eq!([&preview["forecast"], &preview["error"]], [&Value::Null; 2]);
    }
}

#[test]
fn a_modular_folder_is_a_model_and_pictures_are_listed_only_on_request() {
    let place = Place::new();
    copy(&project("tests/fixtures/families/anima"), &place.at("anima"));
    let server = Server::start(&place, "");
    let kinds = |query| each(&server.get(&format!("api/folder?{query}")).json()["entries"], "kind");
    assert_eq!(kinds("path=."), json!(["folder", "diffusers", "diffusers"]));
    assert_eq!(kinds("path=subject"), json!([]));
    assert_eq!(kinds("path=subject&pictures=true"), json!(vec!["picture"; 12]));
}

#[test]
fn pairs_are_listed_and_a_trial_draws_an_edit_as_the_run_did() {
    let place = with_klein();
    let outside = Place::new();
    fs::remove_file(place.at("before/03.png")).unwrap();
    image::RgbImage::from_fn(256, 64, |x, y| [x as u8, y as u8, 0].into())
        .save(place.at("wide.png"))
        .unwrap();
    let server = Server::start(&place, "");
    let edit = form(json!({
        "model": "klein", "references": ["before"], "steps": 1, "distilled": true,
        "sample-prompt": "make it red", "sample-reference": "wide.png",
    }));

    let survey = server.send("POST", "api/pictures", &edit).json();
    assert_eq!(each(&survey["skipped"], "file"), json!(["03.png"]));
    let references = &survey["pictures"][0]["references"];
    assert_eq!(each(references, "file"), json!(["before/00.png"]));
    assert_eq!(each(references, "bucket"), json!([[32, 32]]));

    let route = server.queue(&edit);
    let run = server.wait(&route, is("finished"));
    let trials = format!("{route}/trials");
    let request = |references: &Value| json!({"prompt": "make it red", "references": references});
    let elsewhere = json!([outside.at("subject/00.png")]);
    server.send("POST", &trials, &request(&elsewhere)).refused(403, "leads outside");
    let number = &server.send("POST", &trials, &request(&run["references"])).json()["number"];
    let drawn = server.wait(&route, |run| run["trials"][0]["drawing"] == false);
    assert_eq!(drawn["trials"][0]["error"], Value::Null);

    let ours = image::load_from_memory(&server.get(&format!("{trials}/{number}")).body).unwrap();
    let runs = image::open(place.at("out/lora-samples/step00000000-1.png")).unwrap();
    assert!(
        ours == runs,
        "{}×{} and {}×{}",
        ours.width(),
        ours.height(),
        runs.width(),
        runs.height()
    );
}
