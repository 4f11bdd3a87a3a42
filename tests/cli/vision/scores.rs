//! A scored run, with the tiny DINOv2. Its figures mean nothing, but they must reach everything.

use super::*;

const SCORED: &str = "--sample-prompt a+sks --set samples.skip_first=true --score-model dinov2";

fn scores(ran: &Ran) -> BTreeMap<u64, [f32; 2]> {
    let score = |event: &Value| {
        let figures = ["likeness", "copying"].map(|name| event[name].as_f64().unwrap() as f32);
        (event["step"].as_u64().unwrap(), figures)
    };
    ran.of("score").into_iter().map(score).collect()
}

#[test]
fn scores_reach_the_events_the_log_and_the_report_and_change_nothing_that_is_learned() {
    let place = place();
    let ran =
        place.run(&format!("{TRAIN} --steps 4 --sample-every 2 --log logs {SCORED}")).succeeded();
    let scores = scores(&ran);
    assert_eq!(Vec::from_iter(scores.keys().copied()), [2, 4]);
    assert!(place.at("lora-step00000002.safetensors").exists());
    let [recommended, done] = ran.events.last_chunk().unwrap();
    assert_eq!([&recommended["event"], &done["event"]], ["recommended", "done"]);
    assert!(place.at(recommended["path"].as_str().unwrap()).exists());

    let alone = place
        .run("score --data subject lora-samples/step00000004-1.png --model dinov2")
        .succeeded();
    assert_eq!(alone.events[0]["likeness"].as_f64().unwrap() as f32, scores[&4][0]);
    let log = place.contents("logs").into_values().next().unwrap();
    let entry = [&b"score/likeness\x15"[..], &scores[&2][0].to_le_bytes()].concat();
    assert!(log.windows(entry.len()).any(|bytes| bytes == entry));
    let report = fs::read_to_string(place.at("lora.report.html")).unwrap();
    assert!(
        report.contains(&format!("<td>{:.3}</td>", scores[&2][1]))
            && report.contains("Recommended: lora")
    );

    place.run(&format!("{} --steps 4", TRAIN.replace("lora.", "plain."))).succeeded();
    assert_eq!(place.changes("lora.safetensors"), place.changes("plain.safetensors"));
}

#[test]
fn a_run_without_the_model_goes_on_and_can_be_scored_afterwards() {
    let place = place();
    let words = format!("{TRAIN} --steps 4 --save-every 2 --sample-prompt a+sks --score");
    let offline = place.run(&words).succeeded();
    offline.said(
        "the run is not scoring its samples, as `facebook/dinov2-small` is neither a path nor in",
    );
    assert!(offline.of("score").is_empty() && offline.of("recommended").is_empty());

    let measured =
        place.run(&format!("{} --score-model dinov2 --measure", words.replace("train", "plan")));
    assert!(
        measured.succeeded().of("plan")[0]["description"].to_string().contains("Scoring samples")
    );
    let later = place.run(&format!("{words} --score-model dinov2")).succeeded();
    assert!(later.steps().is_empty() && later.of("recommended").len() == 1);
    assert_eq!(Vec::from_iter(scores(&later).into_keys()), [0, 2, 4]);
    assert!(fs::read_to_string(place.at("lora.report.html")).unwrap().contains("Likeness"));
    refused(&place, &format!("{TRAIN} --score"), "--score has no sample pictures to score");
}

#[test]
fn a_training_picture_is_a_copy_of_itself() {
    let place = place();
    let ran = place.run("score --data pictures pictures/c.png --model dinov2").succeeded();
    let [picture, all] = &ran.events[..] else { panic!("{:?}", ran.events) };
    assert!(
        picture["nearest"] == "c.png" && picture["copies"] == true && all["recommended"].is_null()
    );
    refused(&place, "score --data pictures none.png --model dinov2", "`none.png` does not exist");
    refused(&place, "score --data pictures dinov2 --model dinov2", "`dinov2` holds no pictures");
}
