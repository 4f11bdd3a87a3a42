//! A run outlives its worker, and a worker never outlives its run.

use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use crate::support::*;

const STEPS: u64 = 150;

static CALM: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let place = Place::new();
    place.run(&words()).succeeded();
    place.changes("lora.safetensors")
});

fn words() -> String {
    format!("{TRAIN} --steps {STEPS} --save-every 4")
}

pub fn children(parent: u32) -> Vec<u32> {
    let lists = fs::read_dir(format!("/proc/{parent}/task"))
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("children")).ok());
    lists.collect::<Vec<_>>().join(" ").split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub fn signal(name: &str, pid: u32) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success()
    );
}

fn at_step_5(place: &Place, mut act: impl FnMut(&mut Child)) -> Ran {
    watch(place.lorakiln(&words()), |event, child| {
        if is_step(event, 5) {
            act(child);
        }
    })
}

#[test]
fn a_killed_or_hung_worker_is_replaced() {
    for (name, notice) in
        [("KILL", "the worker ended unexpectedly"), ("STOP", "the worker stopped answering")]
    {
        let place = Place::new();
        let ran = at_step_5(&place, |child| signal(name, children(child.id())[0])).succeeded();
        ran.said(notice);
        assert!(ran.steps().into_iter().eq(1..=STEPS));
        assert!(distance(&place.changes("lora.safetensors"), &CALM) < 0.02);
    }
}

#[test]
fn an_interrupted_or_killed_run_resumes_to_the_same_lora_and_leaves_no_orphan() {
    for (name, status) in [("INT", Some(130)), ("TERM", Some(130)), ("KILL", None)] {
        let (place, mut worker) = (Place::new(), 0);
        let ran = at_step_5(&place, |child| {
            worker = children(child.id())[0];
            signal(name, child.id());
        });
        assert_eq!(ran.status, status);
        let is_gone = || {
            fs::read_to_string(format!("/proc/{worker}/stat"))
                .map_or(true, |stat| stat.contains(") Z "))
        };
        assert!((0..300).any(|_| {
            thread::sleep(Duration::from_millis(100));
            is_gone()
        }));

        // A run that was asked to stop has saved every step that it reported.
        let saved = if status.is_some() { *ran.steps().last().unwrap() } else { 4 };
        assert!(place.run(&words()).succeeded().steps()[0] > saved);
        assert_eq!(place.changes("lora.safetensors"), *CALM);
    }
}

#[test]
fn a_second_run_may_not_write_the_same_lora() {
    let place = Place::new();
    at_step_5(&place, |child| {
        signal("STOP", child.id());
        let second = place.run(&words());
        signal("CONT", child.id());
        assert_eq!(second.status, Some(2));
        second.said("is being written by another run");
    })
    .succeeded();
}
