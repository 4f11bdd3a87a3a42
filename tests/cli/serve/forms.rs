//! The form's fields, and filling them from a config.

use std::fs;
use std::path::Path;

use lorakiln::TrainConfig;
use serde_json::{Value, json};

use super::{Server, form, is};
use crate::support::{Place, copy, project};

fn value_at(config: &str, key: &str) -> Option<Value> {
    let tree: Value = toml::from_str(config).unwrap();
    tree.pointer(&format!("/{}", key.replace('.', "/"))).cloned()
}

#[test]
fn each_field_sets_the_key_that_it_names() {
    let place = Place::new();
    let server = Server::start(&place, "");
    let config = |form: Value| {
        server.send("POST", "api/plan", &form).json()["config"].as_str().unwrap().to_owned()
    };
    let usual = config(json!({}));
    for field in server.get("api/setup").json()["fields"].as_array().unwrap() {
        let name = field["name"].as_str().unwrap();
        let Some(key) = field["key"].as_str() else {
            assert!(
                name.starts_with("sample-") || ["set", "reg-data", "keep-saves"].contains(&name),
                "{name}"
            );
            continue;
        };
        let choices = field["choices"].as_array().unwrap().iter().rev().cloned();
        let values = match (name, field["kind"].as_str().unwrap()) {
            ("device", _) => vec![json!("cuda:1")],
            ("vram" | "ram", _) => vec![json!("1GiB")],
            ("resolution", _) | (_, "integer" | "number") => vec![json!(48)],
            ("flow.shift_line", _) => vec![json!("[[1, 2], [3, 4]]")],
            (_, "array") => vec![json!("[3, 4]")],
            (_, "switch") => vec![json!(true)],
            (_, "choice") => choices.collect(),
            ("flow.mixture", _) => vec![json!("chance = 0.5")],
            ("adapter.groups", _) => vec![json!("layers = ['a']")],
            ("folders", _) => vec![json!("folder = 'subject'")],
            (_, "tables") => vec![json!("prompt = 'a'")],
            (_, "entries") => vec![json!("a.b=c")],
            _ => vec![json!("subject")],
        };
        let changes = |value| value_at(&config(json!({name: value})), key) != value_at(&usual, key);
        assert!(values.into_iter().any(changes), "{name} does not set {key}");
    }
}

#[test]
fn a_loaded_config_is_the_run_that_train_reads() {
    let place = Place::new();
    copy(&project("tests/fixtures/configs"), &place.at(""));
    let odd = "model = 'm'\nrank = 4\nsample_prompts = [\"a\\nb\"]\nhardware.vram = 1234567\n\
        saving = { keep = 2, metadata = { 'a.b' = '1.10' } }\nadapter.from = 'a.safetensors'\n\
        pictures = { separator = ' | ', prefix = 'true', buckets = false }\n\
        [[folders]]\nfolder = 'a'\nregularization = true\nprefix = ''\n[[folders]]\nfolder = 'b'";
    fs::write(place.at("odd.toml"), odd).unwrap();
    let examples = fs::read_dir(project("examples")).unwrap().map(|entry| entry.unwrap().path());
    let mut names = Vec::from(["odd.toml", "version-1.toml", "toolkit.yaml"].map(String::from));
    for path in examples.filter(|path| path.extension().is_some_and(|end| end == "toml")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        if name != "one-picture.toml" {
            copy(&path, &place.at(name));
            names.push(name.into());
        }
    }

    let server = Server::start(&place, "");
    for name in names {
        let filled = server.send("POST", "api/config", &json!({"path": name})).json();
        assert!(!filled["notices"].to_string().contains("cannot hold"), "{name}: {filled}");
        let texts =
            filled["form"].as_object().unwrap().values().filter_map(Value::as_array).flatten();
        assert!(texts.into_iter().all(|line| !line.as_str().unwrap().contains('\n')), "{filled}");
        let preview = server.send("POST", "api/plan", &filled["form"]).json();
        fs::write(place.at("shown.toml"), preview["config"].as_str().unwrap()).unwrap();
        let [mut shown, own] = ["shown.toml", &name].map(|file| read(&place, file));
        shown["saving"]["create_folder"] = own["saving"]["create_folder"].clone();
        if own["hardware"]["device"].is_null() {
            assert_eq!(shown["hardware"].as_object_mut().unwrap().remove("device").unwrap(), "cpu");
        }
        assert_eq!(shown, own, "{name}");
    }
}

/// With relative paths, and with every folder in one list.
fn read(place: &Place, file: &str) -> Value {
    let mut config = TrainConfig::open(place.at(file), |_| ()).unwrap();
    let mut first = std::mem::take(&mut config.pictures);
    first.folder = std::mem::take(&mut config.data);
    config.folders.insert(0, first);
    config.folders.retain(|pictures| pictures.folder != Path::new(""));
    let root = place.at("").canonicalize().unwrap().join("").display().to_string();
    toml::from_str(&config.to_toml().replace(&root, "")).unwrap()
}

#[test]
fn a_config_reads_nothing_outside_and_a_run_writes_nothing_there() {
    let place = Place::new();
    for folder in ["model", "subject"] {
        copy(&place.at(folder), &place.at("served").join(folder));
    }
    fs::write(place.at("private.txt"), "a private prompt").unwrap();
    let config =
        "network_module = 'networks.lora'\nsample_at_first = true\nsample_prompts = 'private.txt'";
    fs::write(place.at("served/kohya.toml"), config).unwrap();
    let server = Server::start(&place, "served");
    let load = |path: &str| server.send("POST", "api/config", &json!({"path": path}));
    load("../private.txt").refused(403, "leads outside");
    load("kohya.toml").refused(400, "leads outside");

    // It has the form of a file on Hugging Face.
    let run = server.queue(&form(json!({"set": "out=a/b/c.safetensors", "steps": 1})));
    server.wait(&run, is("finished"));
    assert!(place.at("served/a/b/c.safetensors").exists() && !place.at("a").exists());
}
