//! One name, through random sequences of all that a user may do with a run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::supervision::signal;
use crate::support::*;

const USUAL: &str =
    "train --model model --data subject --out me.safetensors --resolution 32 --lr 1e-3";

#[derive(Clone, Copy, Debug)]
enum Change {
    Nothing,
    Extend,
    /// Each of these is undone by being done again.
    Caption,
    Seed,
    Rank,
    Rename,
}

#[derive(Clone, Debug)]
struct Action {
    change: Change,
    start: &'static str,
    /// A signal, and how many steps the command takes before it.
    end: Option<(&'static str, usize)>,
    keeps_two: bool,
}

fn action() -> impl Strategy<Value = Action> {
    use Change::*;
    let changes =
        prop::sample::select(&[Nothing, Extend, Extend, Caption, Caption, Seed, Rank, Rename][..]);
    let starts = prop::sample::select(&["", "", "", "--continue", "--continue", "--restart"][..]);
    let ends = prop::option::of((prop::sample::select(&["INT", "KILL"][..]), 1..5usize));
    (changes, starts, ends, prop::bool::weighted(0.2))
        .prop_map(|(change, start, end, keeps_two)| Action { change, start, end, keeps_two })
}

#[derive(Default)]
struct History {
    extensions: usize,
    has_other_caption: bool,
    has_other_seed: bool,
    has_other_rank: bool,
    /// The bytes of each LoRA that was reported, with its run and its step.
    saved: BTreeMap<Vec<u8>, (String, u64)>,
}

impl History {
    fn act(&mut self, place: &Place, action: &Action) {
        match action.change {
            Change::Nothing => {}
            Change::Extend => self.extensions += 1,
            Change::Caption => self.has_other_caption ^= true,
            Change::Seed => self.has_other_seed ^= true,
            Change::Rank => self.has_other_rank ^= true,
            Change::Rename => {
                let [a, z] = ["subject/a.png", "subject/z.png"].map(|name| place.at(name));
                fs::rename(&a, &z).or_else(|_| fs::rename(&z, &a)).unwrap();
            }
        }
        fs::write(
            place.at("subject/01.txt"),
            ["a sks", "a sks, mended"][self.has_other_caption as usize],
        )
        .unwrap();
        let words = format!(
            "{USUAL} --steps {} --seed {} --rank {} --save-every 2 {} {}",
            9 + 3 * self.extensions,
            u8::from(self.has_other_seed),
            1 + u8::from(self.has_other_rank),
            if action.keeps_two { "--keep-saves 2" } else { "" },
            action.start,
        );

        let mut steps = 0;
        let mut reached = 0;
        let ran = watch(place.lorakiln(&words), |event, child| {
            if event["event"] == "step" {
                steps += 1;
                reached = event["step"].as_u64().unwrap();
                action
                    .end
                    .filter(|(_, after)| *after == steps)
                    .inspect(|(name, _)| signal(name, child.id()));
            } else if event["event"] == "saved" {
                // One that is gone already can only have been pruned.
                let Ok(bytes) = fs::read(place.at(event["path"].as_str().unwrap())) else {
                    return assert!(action.keeps_two, "{event}");
                };
                let (run, step) = trace(&bytes);
                assert!(
                    steps == 0 || step == reached,
                    "{event} holds step {step}, at step {reached}"
                );
                self.saved.insert(bytes, (run, step));
            }
        });
        let is_refusal = action.start == "--continue" && ran.stderr.contains("cannot be continued");
        let may_end_early = action.end.is_some() && matches!(ran.status, None | Some(130));
        assert!(ran.status == Some(0) || may_end_early || is_refusal, "{}", ran.stderr);
        self.check(place, action);
    }

    fn check(&mut self, place: &Place, action: &Action) {
        let files = place.contents("");
        let loras = || {
            files
                .iter()
                .filter(|(name, _)| name.starts_with("me") && name.ends_with(".safetensors"))
        };
        let present: BTreeSet<_> = loras().map(|(_, bytes)| bytes).collect();
        let current = files.get("me.state").map(|_| started(place, "me"));
        self.saved.retain(|bytes, (run, step)| {
            // A run that was killed before its state was written is the current one too.
            let may_be_pruned = action.keeps_two
                && *step % 2 == 0
                && current.as_ref().is_none_or(|current| current == run);
            assert!(present.contains(bytes) || may_be_pruned, "step {step} of run {run} is lost");
            present.contains(bytes)
        });

        // Each file's name leads to the state of its run, and says its step.
        for (name, bytes) in loras() {
            let (run, step) = trace(bytes);
            let name = name.strip_suffix(".safetensors").unwrap();
            let (stem, number) = name.split_once("-step").unwrap_or((name, ""));
            if let Some(number) = number.get(..8) {
                assert_eq!(number.parse(), Ok(step), "{name}");
            }
            // A save that was displaced within its run is marked at the end of its own name.
            if place.at(&format!("{stem}.state")).exists() && number.len() <= 8 {
                assert_eq!(started(place, stem), run, "{name} is not of its state's run");
            }
        }
    }
}

/// A LoRA's run and step, by its own account.
fn trace(bytes: &[u8]) -> (String, u64) {
    let header = safetensors::SafeTensors::read_metadata(bytes).unwrap().1;
    let said = header.metadata().as_ref().unwrap();
    (said["ss_training_started_at"].clone(), said["ss_steps"].parse().unwrap())
}

fn started(place: &Place, stem: &str) -> String {
    let run = &metadata(&place.at(&format!("{stem}.state")))["run"];
    serde_json::from_str::<serde_json::Value>(run).unwrap()["started"].to_string()
}

/// `PROPTEST_CASES` asks for more.
#[test]
fn every_lora_that_was_reported_stays_as_it_is_and_tells_its_run_and_step() {
    let cases = std::env::var("PROPTEST_CASES").map_or(5, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&prop::collection::vec(action(), 10), |actions| {
        let place = Place::new();
        fs::rename(place.at("subject/00.png"), place.at("subject/a.png")).unwrap();
        let mut history = History::default();
        actions.iter().for_each(|action| history.act(&place, action));
        prop_assert!(!history.saved.is_empty());
        Ok(())
    });
    result.unwrap();
}
