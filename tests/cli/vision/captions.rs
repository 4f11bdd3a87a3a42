//! Which pictures get a caption, and what becomes of those that are there.

use serde_json::json;

use super::*;

fn texts(place: &Place) -> BTreeMap<String, String> {
    let files = place.contents("pictures").into_iter().filter(|(name, _)| !name.ends_with(".png"));
    files.map(|(name, bytes)| (name, String::from_utf8_lossy(&bytes).into())).collect()
}

fn write(place: &Place, name: &str, text: &str) {
    fs::write(place.at("pictures").join(name), text).unwrap();
}

#[test]
fn only_pictures_without_a_caption_get_one_and_the_trainer_reads_them() {
    let place = place();
    write(&place, "a.txt", "mine");
    write(&place, "b.caption", "mine too");
    write(&place, "c.txt", " \n");
    write(&place, "metadata.jsonl", r#"{"file_name": "d.png", "text": "listed"}"#);
    write(&place, "cut.png", "no picture");
    fs::create_dir(place.at("pictures/more")).unwrap();
    for name in ["more/f.png", "more/f.webp"] {
        copy(&place.at("pictures/a.png"), &place.at("pictures").join(name));
    }
    let before = texts(&place);

    let ran = place.run(&format!("{ASK} --trigger sks")).succeeded();
    ran.said("cut.png");
    ran.said("share a name with another");
    assert_eq!(*ran.events.last().unwrap(), json!({"event": "done", "written": 4, "kept": 3}));
    let mut changed = texts(&place);
    changed.retain(|name, text| before.get(name) != Some(text));
    assert_eq!(
        Vec::from_iter(changed.keys()),
        ["c.txt", "e.txt", "more/f.png.txt", "more/f.webp.txt"]
    );

    let read = by_file(&place.run("data pictures").succeeded(), "caption");
    assert_eq!([&read["a.png"], &read["b.png"], &read["d.png"]], ["mine", "mine too", "listed"]);
    for (name, caption) in by_file(&ran, "caption") {
        assert!(caption.as_str().unwrap().starts_with("sks") && read[&name] == caption, "{name}");
    }
    // With nothing to do, no model is needed.
    assert_eq!(place.run("caption pictures").succeeded().of("done")[0]["kept"], 7);
}

#[test]
fn each_overwriting_keeps_the_captions_that_it_replaces() {
    let place = place();
    write(&place, "a.txt", "mine");
    write(&place, "b.caption", "mine too");
    place.run(&format!("{ASK} --overwrite --trigger one")).succeeded().said("old captions are in");
    let first = texts(&place);
    place.run(&format!("{ASK} --overwrite --trigger two")).succeeded();

    let mut expected = BTreeMap::from(
        [("1/a.txt", "mine"), ("1/b.caption", "mine too")]
            .map(|(name, text)| (format!(".old-captions/{name}"), text.to_owned())),
    );
    for name in ["a", "b", "c", "d", "e"].map(|stem| format!("{stem}.txt")) {
        expected.insert(format!(".old-captions/2/{name}"), first[&name].clone());
        expected.insert(name.clone(), first[&name].replacen("one", "two", 1));
    }
    assert_eq!(texts(&place), expected);
    assert!(!place.run("data pictures").succeeded().stderr.contains("not used"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_stopped_or_killed_command_goes_on_where_it_was() {
    const PICTURES: usize = 205;
    let place = place();
    for number in 5..PICTURES {
        copy(&place.at("pictures/a.png"), &place.at(&format!("pictures/{number}.png")));
        write(&place, &format!("{number}.txt"), "mine");
    }
    // Its long lines fill the pipe, so it cannot finish before it has been stopped.
    let words = format!("{ASK} --overwrite --trigger {}", "s".repeat(4000));
    let mut captioned = Vec::new();
    for signal in ["INT", "KILL"] {
        let mut signal = Some(signal);
        let ran = watch(place.lorakiln(&words), |event, child| {
            if let Some(signal) = signal.take_if(|_| event["event"] == "caption") {
                crate::supervision::signal(signal, child.id());
            }
        });
        if ran.status.is_some() {
            assert_eq!(ran.status, Some(130), "{}", ran.stderr);
            ran.said(&format!(
                "interrupted after {} of {PICTURES} pictures",
                ran.of("caption").len()
            ));
        }
        captioned.extend(by_file(&ran, "caption").into_keys());
    }

    let last = place.run(&words).succeeded();
    assert!(
        !last.of("caption").is_empty()
            && by_file(&last, "caption").keys().all(|name| !captioned.contains(name))
    );
    let texts = texts(&place);
    let count = |start: &str, text: &str| {
        texts
            .iter()
            .filter(|(name, own)| {
                name.starts_with(start) && name.ends_with(".txt") && own.starts_with(text)
            })
            .count()
    };
    assert_eq!(
        [count("", "sss"), count(".old-captions/1/", "mine"), count(".old-captions", "")],
        [PICTURES, 200, 200]
    );
}

#[test]
fn what_a_stopped_command_replaced_is_named_once_other_settings_take_over() {
    let place = place();
    fs::create_dir_all(place.at("pictures/.old-captions/unfinished-0")).unwrap();
    write(&place, ".old-captions/unfinished-0/a.txt", "mine");
    write(&place, ".old-captions/unfinished-0/b.txt", "");
    write(&place, "a.txt", "theirs");
    place.run(&format!("{ASK} --overwrite")).succeeded().said("`pictures/.old-captions/1`");
    let mut old = texts(&place);
    old.retain(|name, _| name.starts_with('.'));
    assert_eq!(
        json!(old),
        json!({".old-captions/1/a.txt": "mine", ".old-captions/2/a.txt": "theirs"})
    );
}
