//! Which of a folder's files are trained on, and with what caption, as people and other trainers
//! lay them out.

use std::fs;
use std::io::Write;

use image::{Rgb, RgbImage};
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;

use crate::support::*;

const BRIEF: &str = "train --model model --out o.safetensors --resolution 32 --rank 2 --restart";

fn png(shade: u8) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    let picture = RgbImage::from_pixel(32, 32, Rgb([shade; 3]));
    picture.write_to(&mut bytes, image::ImageFormat::Png).unwrap();
    bytes.into_inner()
}

fn put(place: &Place, name: &str, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(place.at(name).parent().unwrap()).unwrap();
    fs::write(place.at(name), bytes).unwrap();
}

/// A place with these pictures, whose names `|` parts, and these texts.
fn with(pictures: &str, texts: &[(&str, &str)]) -> Place {
    let place = Place::new();
    (100..).zip(pictures.split('|')).for_each(|(shade, name)| put(&place, name, png(shade)));
    texts.iter().for_each(|(name, text)| put(&place, name, text));
    place
}

fn data(place: &Place, words: &str) -> Ran {
    place.run(&format!("data {words} --resolution 32")).succeeded()
}

/// Each picture that is trained on, with its caption and its repeats.
fn used(ran: &Ran) -> Value {
    let rows = ran.events.iter().filter(|row| row.get("skipped").is_none());
    let row = |row: &Value| {
        (row["file"].as_str().unwrap().to_owned(), json!([row["caption"], row["repeats"]]))
    };
    Value::Object(rows.map(row).collect())
}

fn why<'a>(ran: &'a Ran, file: &str) -> &'a str {
    ran.events.iter().find(|row| row["file"] == file).unwrap()["skipped"].as_str().unwrap()
}

fn losses(place: &Place, words: &str) -> Vec<f64> {
    // At this rate the LoRA stays too small to change a loss.
    let ran = place.run(&format!("{BRIEF} --lr 1e-20 --set saving.precision=f32 {words}"));
    ran.succeeded().of("step").iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

#[test]
fn nothing_of_the_subjects_caption_reaches_class_pictures() {
    let config =
        "data = 'mine'\n[pictures]\ncaption = 'sks dog'\nprefix = 'my'\nsuffix = 'at home'";
    let place = with("mine/a.png|class/r.png", &[("run.toml", config)]);
    let ran = data(&place, "mine --reg-data class --instance-prompt a+dog --trigger sks");
    assert_eq!(used(&ran), json!({"a.png": ["sks, a dog", 1], "class/r.png": ["", 1]}));
    ran.said("1 of 1 class pictures have no caption");
    let ran = data(&place, "run.toml --reg-data class");
    assert_eq!(used(&ran), json!({"a.png": ["my sks dog at home", 1], "class/r.png": ["", 1]}));
}

#[test]
fn a_subject_within_the_class_folder_is_no_class_picture() {
    let place = with("dogs/mine/a.png|dogs/r.png", &[]);
    let ran = data(&place, "dogs/mine --reg-data dogs --repeats 2");
    assert_eq!(used(&ran), json!({"a.png": ["", 2], "dogs/r.png": ["", 2]}));
}

#[test]
fn surplus_class_pictures_have_one_notice() {
    let place = with("mine/a.png|class/0.png|class/1.png|class/2.png|class/3.png", &[]);
    let ran = place.run(&format!("{BRIEF} --steps 1 --data mine --reg-data class")).succeeded();
    ran.said("leaving out 3 files, each of which is beyond");
    assert_eq!(ran.stderr.matches("leaving out").count(), 1);
}

#[test]
fn captions_in_code_pages_are_read_and_named() {
    let place = with("d/gbk.png|d/shift-jis.png", &[]);
    let texts = ["1girl，蓝色头发，smile", "青い髪の少女, 笑顔"];
    put(&place, "d/gbk.txt", encoding_rs::GBK.encode(texts[0]).0);
    put(&place, "d/shift-jis.txt", encoding_rs::SHIFT_JIS.encode(texts[1]).0);
    let ran = data(&place, "d");
    assert_eq!(used(&ran), json!({"gbk.png": [texts[0], 1], "shift-jis.png": [texts[1], 1]}));
    ran.said("`d/gbk.txt` as GBK");
    ran.said("`d/shift-jis.txt` as Shift_JIS");

    let config = format!("data = 'd'\ntrigger = '{}'\n", texts[1]);
    put(&place, "run.toml", encoding_rs::SHIFT_JIS.encode(&config).0);
    let ran = data(&place, "run.toml");
    assert_eq!(used(&ran)["gbk.png"][0], format!("{}, {}", texts[1], texts[0]));
    ran.said("`run.toml` as Shift_JIS");
}

#[test]
fn what_trainers_keep_beside_pictures_is_left_out_and_onetrainers_masks_are_used() {
    let beside = "d/a-condlabel.png|d/a_mask.png|d/masks/a.png|d/_controls/a.depth.jpg|d/rejects/b.png|\
        d/out/sample/x_e000001_00.png|d/me-samples/step00000010-1.png|d/me-class/0123abcd-0001.png";
    let place = with(&format!("d/a.png|d/masks/venice.png|d/first-class/c.png|{beside}"), &[]);
    put(&place, "d/a-masklabel.png", png(51));
    let ran = data(&place, "d --caption sks --export seen");
    let kept = json!(["sks", 1]);
    assert_eq!(
        used(&ran),
        json!({"a.png": kept, "masks/venice.png": kept, "first-class/c.png": kept})
    );
    assert_eq!(why(&ran, "masks/a.png"), "is a mask");
    assert_eq!(image::open(place.at("seen/a.png.mask.png")).unwrap().into_luma8()[(3, 3)].0, [51]);

    let ran = data(&place, "d --set pictures.mask_labels=false");
    assert!(ran.events.iter().all(|row| row["masked"] != true));
    assert_eq!(why(&ran, "a-masklabel.png"), "is a mask");
    let ran = data(&place, "d --caption sks --set pictures.subfolders=plain");
    assert_eq!(used(&ran)["rejects/b.png"], kept);
    assert_eq!(used(&data(&place, "d/rejects --caption sks")), json!({"b.png": kept}));
}

#[test]
fn byproducts_are_known_by_the_words_of_their_names_and_a_caption_shows_a_subject() {
    let beside = "d/class/r.png|d/reg_data/1_dog/r.png|d/_rejected/b.png|d/masks/a_mask.png|\
        d/images_mask/a.png.png|d/depth_maps/a.png|d/mask_a.png|d/a.png.mask.png";
    let texts = [("d/mask/a.txt", "own"), ("d/a_mask.txt", "own"), ("d/samples/c.txt", "own")];
    let place =
        with(&format!("d/a.png|d/mask/a.png|d/a_mask.png|d/samples/c.png|{beside}"), &texts);
    let own = json!(["own", 1]);
    assert_eq!(
        used(&data(&place, "d --caption sks")),
        json!({"a.png": ["sks", 1], "mask/a.png": own, "a_mask.png": own, "samples/c.png": own})
    );
}

#[test]
fn each_trainers_conventions_take_the_files_that_it_would() {
    let names = "d/10_sks dog/a.png|d/10_sks dog/a-masklabel.png|d/10_sks dog/b.tif|\
        d/10_sks dog/originals/a.png|d/2/c.bmp|d/rejects/b.png|d/_controls/a.png|d/top.png";
    let place = with(names, &[]);
    let files = |conventions: &str, subfolders: &str| {
        let flags =
            format!("pictures.conventions={conventions} --set pictures.subfolders={subfolders}");
        let ran = data(&place, &format!("d --set {flags}"));
        Vec::from_iter(used(&ran).as_object().unwrap().keys().cloned()).join("|")
    };
    let sorted = |names: &str| {
        let mut names = Vec::from_iter(names.split('|').map(String::from));
        names.sort();
        names
    };
    for (conventions, subfolders, expected) in [
        ("kohya", "numbered", "10_sks dog/a.png|10_sks dog/a-masklabel.png|2/c.bmp"),
        ("kohya", "skip", "top.png"),
        (
            "ai-toolkit",
            "plain",
            "10_sks dog/a.png|10_sks dog/a-masklabel.png|10_sks dog/originals/a.png|rejects/b.png|top.png",
        ),
        (
            "onetrainer",
            "plain",
            "10_sks dog/a.png|10_sks dog/b.tif|10_sks dog/originals/a.png|2/c.bmp|rejects/b.png|_controls/a.png|top.png",
        ),
    ] {
        assert_eq!(sorted(&files(conventions, subfolders)), sorted(expected), "{conventions}");
    }
}

#[test]
fn numbered_folders_count_wherever_they_are_named_from() {
    let place =
        with("p/img/10_sks dog/a.png|p/reg/1_dog/r.png|p/model/sample/last_e000001_00.png", &[]);
    let refused = place.run("data p --caption sks");
    assert_eq!(refused.status, Some(2));
    refused.said("`p/reg` as --reg-data");
    assert_eq!(
        used(&data(&place, "p --reg-data p/reg")),
        json!({"img/10_sks dog/a.png": ["sks dog", 10], "reg/1_dog/r.png": ["dog", 10]})
    );
    assert_eq!(
        used(&data(&place, "p/img/10_sks+dog --reg-data p/reg/1_dog")),
        json!({"a.png": ["sks dog", 10], "p/reg/1_dog/r.png": ["dog", 10]})
    );
    let ran = data(&place, "p/img/10_sks+dog --caption mine --repeats 3");
    assert_eq!(used(&ran), json!({"a.png": ["mine", 3]}));
}

#[test]
fn folders_names_that_replace_the_caption_are_reported() {
    let place = with("d/01_portraits/a.png|d/12_outdoors/b.png", &[]);
    data(&place, "d --caption sks").said("2 pictures take their caption and repeats from");
    assert!(!data(&place, "d").stderr.contains("take their caption"));
}

#[test]
fn a_trigger_that_would_be_cut_is_put_first() {
    let long = "a red star on a blue background, ".repeat(12);
    let texts = [("late/a.txt", &*format!("{long}sks")), ("first/a.txt", &format!("sks, {long}"))];
    let place = with("late/a.png", &texts);
    copy(&place.at("late/a.png"), &place.at("first/a.png"));
    let late = losses(&place, "--steps 1 --data late --trigger sks");
    assert_eq!(late, losses(&place, "--steps 1 --data first"));
    assert_ne!(late, losses(&place, "--steps 1 --data late"));
}

#[test]
fn paragraphs_are_read_as_the_setting_says() {
    let texts = [("d/a.txt", "Here:\r\n\r\nA pier. \r\nGrey.\r\n"), ("d/b.txt", "one\ntwo")];
    let place = with("d/a.png|d/b.png", &texts);
    let first = data(&place, "d");
    first.said("2 captions have more lines");
    assert_eq!(first.stderr.matches("--caption-lines all").count(), 1);
    for (flags, expected) in [
        ("", "sks, Here:"),
        ("--caption-lines all", "sks, Here:\n\nA pier.\nGrey."),
        ("--caption-lines random", "sks, Here:\nsks, A pier.\nsks, Grey."),
        ("--set pictures.conventions=ai-toolkit", "sks Here:\n\nA pier.\nGrey."),
    ] {
        assert_eq!(used(&data(&place, &format!("d --trigger sks {flags}")))["a.png"][0], expected);
    }
}

#[test]
fn each_step_trains_on_one_line_or_one_choice() {
    let place = with("d/a.png", &[]);
    let run = |caption: &str, flags: &str| {
        put(&place, "d/a.txt", caption);
        losses(&place, &format!("--steps 6 --data d {flags}"))
    };
    let [star, ring] = ["a star", "a ring"].map(|caption| run(caption, ""));
    let toolkit = "--trigger a+ring --caption-dropout 0.5 --set pictures.conventions=ai-toolkit";
    let dropped = run("a ring", toolkit);
    assert_eq!(dropped, ring);
    for drawn in [
        run("a star\na ring", "--caption-lines random"),
        run("a {star|ring}", "--set pictures.wildcards=true"),
    ] {
        assert!((0..6).all(|step| [star[step], ring[step]].contains(&drawn[step])));
        assert!(drawn != star && drawn != ring);
    }
}

#[test]
fn tables_give_captions_in_the_forms_that_they_come_in() {
    let row = |cells: &str| format!("{{\"file_name\": \"a.png\", {cells}}}\n");
    for (name, text) in [
        ("metadata.csv", "file_name,text\na.png,\"a star, red\"\n".into()),
        (
            "metadata.csv",
            "\u{feff}My set;\r\n;\r\nFile Name;Caption\r\na.png;a star, red\r\n".into(),
        ),
        ("metadata.csv", ",file_name,captions\n0,a.png,\"['a star, red', 'b']\"\n".into()),
        ("metadata.csv", "file_name,captions\na.png,\"['a star, red' 'b']\"\n".into()),
        ("metadata.csv", "file_name,text\na.png,\"a star, red\"\na.png,b\n".into()),
        ("metadata.jsonl", row(r#""additional_feature": "a star, red", "id": "x1", "width": 3"#)),
        ("metadata.jsonl", row(r#""text": ["a star, red", "a star"]"#)),
        ("metadata.jsonl", row(r#""caption": "a star", "tags": ["red"]"#)),
        ("metadata.jsonl", format!("[{}]", row(r#""text": "a star, red""#))),
        ("metadata.jsonl", row(r#""label": "x", "en_text": "a star, red""#)),
    ] {
        let place = with("d/a.png", &[(&format!("d/{name}"), &text)]);
        assert_eq!(used(&data(&place, "d")), json!({"a.png": ["a star, red", 1]}), "{text}");
    }

    let text = row(r#""en": "a star", "de": "ein Stern", "edges_file_name": "b.png""#);
    let place = with("d/a.png|d/b.png", &[("d/metadata.jsonl", &text)]);
    data(&place, "d").said("any of `de`, `en`");
    let ran = data(&place, "d --set pictures.caption_column=de");
    assert_eq!(used(&ran), json!({"a.png": ["ein Stern", 1]}));
    put(&place, "d/metadata.csv", "file_name,text\na.png,a star, red");
    data(&place, "d").said("is damaged in line 2");
    put(&place, "d/metadata.csv", "file_name,text\na.png,\"a star\nb.png,a ring\n");
    data(&place, "d").said("a quote is never closed");

    let text = "file_name,camera,control_image\na.png,Canon,b.png";
    let place = with("d/a.png|d/b.png", &[("d/metadata.csv", text)]);
    assert_eq!(used(&data(&place, "d --caption sks")), json!({"a.png": ["sks", 1]}));
}

#[test]
fn a_caption_is_found_under_the_names_that_tools_give_it() {
    let texts = [("d/k.jpg.txt", "kept extension"), ("d/img_1.txt", "other case")];
    let place = with("d/k.jpg|d/IMG_1.JPG", &texts);
    assert_eq!(
        used(&data(&place, "d")),
        json!({"k.jpg": ["kept extension", 1], "IMG_1.JPG": ["other case", 1]})
    );
}

fn zipped(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(*name, SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn replace_all(bytes: &mut [u8], from: &[u8], to: &[u8]) {
    while let Some(at) = bytes.windows(from.len()).position(|window| window == from) {
        bytes[at..at + to.len()].copy_from_slice(to);
    }
}

#[test]
fn a_zip_file_is_read_as_its_folder_is() {
    let place = Place::new();
    let mut zip = zipped(&[
        ("photos/a.png", &png(1)),
        ("photos/a.txt", b"own"),
        ("photos\\3_XXXXXXXXXXXX\\b.png", &png(2)),
        ("__MACOSX/photos/._a.png", b"litter"),
        ("../c.png", &png(3)),
    ]);
    replace_all(&mut zip, b"XXXXXXXXXXXX", &encoding_rs::SHIFT_JIS.encode("青い髪の少女").0);
    put(&place, "photos.zip", zip);
    let ran = data(&place, "photos.zip");
    assert_eq!(
        used(&ran),
        json!({"a.png": ["own", 1], "3_青い髪の少女/b.png": ["青い髪の少女", 3]})
    );
    assert_eq!(why(&ran, "photos.zip/../c.png"), "has a path that leads out of its zip file");
    assert_eq!(losses(&place, "--steps 1 --data photos.zip").len(), 1);

    let mut zip = zipped(&[("10_sks cafX/a.png", &png(1)), ("readme.txt", b"")]);
    replace_all(&mut zip, b"cafX", b"caf\x82");
    put(&place, "numbered.zip", zip);
    let ran = data(&place, "numbered.zip --caption other");
    assert_eq!(used(&ran), json!({"10_sks café/a.png": ["sks café", 10]}));
}

#[test]
fn a_zip_file_that_is_cut_or_misstates_its_size_is_refused() {
    let place = Place::new();
    let sound = zipped(&[("a.png", &[0; 0x1_2345])]);
    let stating = |bytes: u32| {
        let mut zip = sound.clone();
        replace_all(&mut zip, &0x1_2345u32.to_le_bytes(), &bytes.to_le_bytes());
        zip
    };
    for (zip, cause) in [
        (sound[..sound.len() / 2].to_vec(), "is damaged"),
        (stating(1 << 30), "more than 100 times its size"),
        (stating(100), "`a.png` does not unpack"),
    ] {
        put(&place, "photos.zip", zip);
        let ran = place.run("data photos.zip");
        assert_eq!(ran.status, Some(2));
        ran.said(cause);
    }
}

#[cfg(unix)]
#[test]
fn broken_links_loops_and_empty_folders_are_named_and_the_run_goes_on() {
    let place = with("d/a.png", &[]);
    let links =
        [("../gone.png", "gone.png"), ("../gone.txt", "a.txt"), (".", "self"), ("..", "up")];
    for (target, name) in links {
        std::os::unix::fs::symlink(target, place.at("d").join(name)).unwrap();
    }
    ["d/5_cat", "none"].iter().for_each(|name| fs::create_dir(place.at(name)).unwrap());
    assert_eq!(used(&data(&place, "d")), json!({"a.png": ["", 1]}));
    let ran = place.run(&format!("{BRIEF} --steps 1 --data d --data none")).succeeded();
    for text in [
        "leads nowhere: `d/a.txt`, `d/gone.png`",
        "that it lies in: `d/self`, `d/up`",
        "`d/5_cat`, which is an empty folder",
        "`none`, which holds no pictures",
    ] {
        ran.said(text);
    }
    assert_eq!(place.run("data none --reg-data d").status, Some(2));
}
