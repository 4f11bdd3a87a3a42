//! The pictures of kohya's configs.

use super::*;

#[test]
fn a_config_takes_only_the_pictures_directly_in_its_numbered_folders() {
    let place = Place::new();
    for (shade, name) in ["10_sks dog/a", "10_sks dog/originals/a", "rejects/b"].iter().enumerate()
    {
        put(&place, &format!("img/{name}.png"), [64, 64], 80 * shade as u8);
    }
    let config = "train_data_dir = 'img'\nresolution = '64,64'\nnetwork_module = 'networks.lora'";
    fs::write(place.at("kohya.toml"), config).unwrap();

    let ran = place.run("data kohya.toml").succeeded();
    ran.said("An epoch has 10,");
    assert_eq!(rows(&ran, &["caption"])["10_sks dog/a.png"], json!(["sks dog"]));
}

#[test]
fn a_windows_path_in_double_quotes_names_its_folder() {
    let place = Place::new();
    put(&place, "data/emma/a.png", [64, 64], 0);
    put(&place, "data/anna/a.png", [64, 64], 0);
    let toml = "[[datasets]]\nresolution = 64\n[[datasets.subsets]]\nimage_dir = \"data\\emma\"";
    let process = r#"{ type: sd_trainer, network: { type: lora }, datasets: [{ folder_path: "data\anna" }] }"#;
    let yaml = format!("job: extension\nconfig:\n  name: job\n  process:\n    - {process}");

    for (name, text) in [("emma.toml", toml), ("anna.yaml", &yaml)] {
        fs::write(place.at(name), text).unwrap();
        place.run(&format!("data {name} --resolution 64")).succeeded().said("Pictures: 1,");
    }
}

#[test]
fn a_dataset_toml_that_names_no_folder_takes_that_of_the_command() {
    let place = Place::new();
    let config =
        "[[datasets]]\nresolution = 32\n[[datasets.subsets]]\nimage_dir = ''\nnum_repeats = 2";
    fs::write(place.at("sets.toml"), config).unwrap();
    let train = "train sets.toml --model model --out lora.safetensors --steps 1";

    place.run(&format!("{train} --data subject")).succeeded();
    let understood = fs::read_to_string(place.at("lora.lorakiln.toml")).unwrap();
    assert!(understood.contains("data = \"subject\"") && understood.contains("repeats = 2"));
    let ran = place.run(train);
    assert_ne!(ran.status, Some(0));
    ran.said("--data");
}
