//! Recovery within one process, and the rules that guide it.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use image::RgbImage;
use proptest::test_runner::TestRunner;

use super::messages::Assignment;
use super::recovery::{Attempt, Recovery};
use super::*;
use crate::config::{TrainConfig, native};
use crate::error::{Error, ErrorKind};
use crate::event::Event;
use crate::hardware::{DeviceName, Precision};
use crate::job::state::{State, Unreadable};
use crate::job::{Job, fingerprint, workload};
use crate::planner::MemorySize;
use crate::session::{Caps, Session};
use crate::testing::{damaged, distance, largest_allocation, seeded, write_tiny};

/// Two steps of the tiny model, on two small pictures of different shapes.
pub fn short_run(folder: &Path) -> TrainConfig {
    write_tiny(&folder.join("tiny.safetensors"), |_| ());
    fs::create_dir(folder.join("pictures")).unwrap();
    for (width, height) in [(16, 16), (30, 10)] {
        let picture =
            RgbImage::from_fn(width, height, |x, y| [x as u8 * 8, y as u8 * 16, 99].into());
        picture.save(folder.join(format!("pictures/{width}.png"))).unwrap();
    }
    let mut config = TrainConfig::new(
        folder.join("tiny.safetensors"),
        folder.join("pictures"),
        folder.join("lora.safetensors"),
    );
    config.steps = Some(2);
    config.resolution = Some(16);
    config.rank = 2;
    config.caption = Some("a test".into());
    config.hardware.device = Some(DeviceName::CPU);
    config
}

fn read(bytes: &[u8]) -> Result<State, Unreadable> {
    State::read(bytes, bytes.len() as u64, true)
}

/// The run's last state and its notices. Its files are removed.
fn finish(config: &TrainConfig, refuse_allocation: Option<u64>) -> (State, Vec<String>) {
    let mut notices = Vec::new();
    let mut steps = Vec::new();
    let mut observe = |event: Option<&Event>| {
        match event {
            Some(Event::Notice { message }) => notices.push(message.clone()),
            Some(Event::Step { step, .. }) => steps.push(*step),
            _ => {}
        }
        ControlFlow::Continue(())
    };
    supervise(config, &mut observe, Hooks { refuse_allocation, ..Hooks::default() }).unwrap();
    assert_eq!(steps, [1, 2]);
    let state = read(&fs::read(config.out.with_extension("state")).unwrap()).unwrap();
    fs::remove_file(config.out.with_extension("state"))
        .and_then(|()| fs::remove_file(&config.out))
        .and_then(|()| fs::remove_file(config.out.with_file_name("lora-step00000002.safetensors")))
        .unwrap();
    (state, notices)
}

/// Every 37th tensor is tried, or with `LORAKILN_EVERY_ALLOCATION` set, each one.
#[test]
fn a_run_ends_the_same_whichever_tensor_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let config = short_run(folder.path());
    let (undisturbed, _) = finish(&config, None);
    let stride = if std::env::var_os("LORAKILN_EVERY_ALLOCATION").is_some() { 1 } else { 37 };
    let recovers = |number: &u64| {
        let (state, notices) = finish(&config, Some(*number));
        assert!(
            distance(&state.optimizer.values, &undisturbed.optimizer.values) < 1e-5,
            "after refusing allocation {number}"
        );
        notices.iter().any(|notice| notice.contains("refused"))
    };
    let tried = (0..).step_by(stride).take_while(recovers).count();
    assert!(tried * stride > 1000, "the run made only {} allocations", tried * stride);
}

#[test]
fn a_run_that_is_stopped_after_every_step_ends_bit_for_bit_as_an_unbroken_one() {
    let folder = tempfile::tempdir().unwrap();
    let random_settings = "steps=5 batch=3 rank=8 caption=a,b,c pictures.flip=true pictures.random_crop=true pictures.shuffle_tags=true
        pictures.caption_dropout=0.2 adapter.dropout=0.1 adapter.module_dropout=0.1 loss.multires_levels=3 optimizer.ema_decay=0.9
        saving.precision=f32";
    let base =
        random_settings.split_whitespace().try_fold(short_run(folder.path()), native::set).unwrap();
    for kind in ["adamw", "adamw8bit", "adafactor", "lion", "prodigy"] {
        let config = native::set(base.clone(), &format!("optimizer.kind={kind}")).unwrap();
        let [unbroken, broken] = [false, true].map(|stops| {
            let mut observe = |event: Option<&Event>| match event {
                Some(Event::Step { .. }) if stops => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            };
            let runs = (1..20).find(|_| match supervise(&config, &mut observe, Hooks::default()) {
                Err(error) if error.kind() == crate::ErrorKind::Interrupted => false,
                outcome => outcome.unwrap().steps == 5,
            });
            assert!(runs.is_some_and(|runs| runs > 2) == stops, "{runs:?}");
            let state = read(&fs::read(config.out.with_extension("state")).unwrap()).unwrap();
            fs::remove_file(config.out.with_extension("state")).unwrap();
            state.optimizer.lists().map(|list| bytemuck::cast_slice::<_, u32>(list).to_vec())
        });
        assert!(unbroken == broken, "{kind}");
    }
}

#[test]
fn a_sample_picture_that_fails_does_not_end_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = short_run(folder.path());
    let (undisturbed, _) = finish(&config, None);
    config.sample_prompts = vec!["a test".into()];
    let (state, notices) = finish(&config, Some(2000));
    assert!(
        notices[0].ends_with("going on without these sample pictures, from step 1"),
        "{notices:?}"
    );
    assert_eq!(state.optimizer, undisturbed.optimizer);
    assert_eq!(fs::read_dir(folder.path().join("lora-samples")).unwrap().count(), 1);

    fs::remove_dir_all(folder.path().join("lora-samples"))
        .and_then(|()| fs::write(folder.path().join("lora-samples"), ""))
        .unwrap();
    let (state, notices) = finish(&config, None);
    assert!(notices[0].starts_with("no sample pictures for step 0"), "{notices:?}");
    assert_eq!(state.optimizer, undisturbed.optimizer);
}

#[test]
fn a_rehearsal_reaches_the_planned_peak_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::open(
        &TrainConfig { sample_prompts: vec!["a test".into()], ..short_run(folder.path()) },
        &|_| (),
    )
    .unwrap();
    let request = workload::request(&job, &|_| ());
    let session = Session::for_rehearsal(request.clone(), request.place().unwrap()).unwrap();
    crate::commands::plan::rehearse(&job, &session).unwrap();
    assert_eq!(
        Some(session.placement.device.peak()),
        session.placement.phases.iter().map(|phase| phase.footprint.host).max()
    );
}

#[test]
fn a_state_survives_its_file_and_any_damage_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::open(&short_run(folder.path()), &|_| ()).unwrap();
    let state = State::first(&job, fingerprint::of(&job, &|_| ()).unwrap()).unwrap();
    let mut bytes = Vec::new();
    state.file().write(&mut bytes).unwrap();
    assert_eq!(read(&bytes).as_ref(), Ok(&state));
    let result = TestRunner::new(seeded(1000)).run(&damaged(bytes.clone(), 1200), |damaged| {
        let (result, largest) = largest_allocation(|| read(&damaged));
        // Only the header's padding, or a byte put back as it was, is no damage.
        proptest::prop_assert!(result.is_err() || result.as_ref() == Ok(&state));
        proptest::prop_assert!(largest <= bytes.len().max(1 << 16));
        Ok(())
    });
    result.unwrap();
    assert_eq!(read(&bytes[..bytes.len() - 1]), Err(Unreadable::Damaged));
    *bytes.last_mut().unwrap() ^= 1;
    assert_eq!(read(&bytes), Err(Unreadable::Damaged));
    let version = br#""lorakiln_state_version":""#;
    let at =
        bytes.windows(version.len()).position(|window| window == version).unwrap() + version.len();
    bytes[at] = b'4';
    assert_eq!(read(&bytes), Err(Unreadable::Newer));
}

fn on_gpu(trusted: bool) -> (Recovery, Attempt, Assignment) {
    let placed = Some((Precision::F16, MemorySize { vram: 4000, ram: 8000 }));
    let first = Assignment::new(&Default::default(), &Default::default(), Default::default());
    let assignment = Assignment { had_gpu: true, ..first };
    (
        Recovery::default(),
        Attempt { device: "vulkan".parse().ok(), placed, trusted, ..Attempt::default() },
        assignment,
    )
}

#[test]
fn the_same_failure_three_times_ends_the_run_unless_it_moved_on_between() {
    let (mut recovery, attempt, mut assignment) = on_gpu(true);
    let mut fail = |recovery: &mut Recovery| {
        recovery.after(Error::device("lost"), attempt, &mut assignment).is_ok()
    };
    assert!(fail(&mut recovery) && fail(&mut recovery));
    recovery.made_progress();
    assert_eq!([(); 3].map(|()| fail(&mut recovery)), [true, true, false]);
    assert_eq!(assignment.caps.soft_limit.vram, 3000);
}

#[test]
fn a_second_failure_while_scoring_ends_the_scoring_and_leaves_the_plan_alone() {
    let (mut recovery, attempt, mut assignment) = on_gpu(true);
    let may_score = [(); 2].map(|()| {
        let attempt = Attempt { scoring: true, ..attempt };
        recovery.after(Error::device("lost"), attempt, &mut assignment).unwrap();
        recovery.made_progress();
        assignment.may_score
    });
    assert_eq!((may_score, assignment.caps), ([true, false], crate::session::Caps::NONE));
}

#[test]
fn refusals_lower_the_budget_and_never_end_the_run() {
    let (mut recovery, attempt, mut assignment) = on_gpu(true);
    for _ in 0..20 {
        recovery
            .after(Error::device("full").of_kind(ErrorKind::OutOfMemory), attempt, &mut assignment)
            .unwrap();
    }
    assert_eq!((assignment.caps.vram, assignment.caps.soft_limit.vram), (3999, 3000));
}

#[test]
fn a_card_that_keeps_crashing_before_it_is_trusted_goes_to_burn_and_is_then_left_out() {
    let (mut recovery, attempt, mut assignment) = on_gpu(false);
    let card = vec![attempt.device.unwrap()];
    for avoided in [vec![], card.clone()] {
        for _ in 0..3 {
            recovery.after(Error::device("crashed"), attempt, &mut assignment).unwrap();
        }
        assert_eq!((&assignment.on_burn, &assignment.avoid), (&card, &avoided));
        assert_eq!(assignment.caps, Caps::NONE);
    }
}

#[test]
fn automatic_f16_that_overflows_gives_way_to_f32() {
    let (mut recovery, attempt, mut assignment) = on_gpu(true);
    recovery
        .after(Error::device("not finite").of_kind(ErrorKind::Unsound), attempt, &mut assignment)
        .unwrap();
    assert_eq!(assignment.hardware.precision, Precision::F32);
}

/// The notices of a run that ends well, and the state that it leaves.
fn run_to_end(config: &TrainConfig) -> (String, State) {
    let mut notices = String::new();
    let mut observe = |event: Option<&Event>| {
        if let Some(Event::Notice { message }) = event {
            notices += message;
        }
        ControlFlow::Continue(())
    };
    supervise(config, &mut observe, Hooks::default()).unwrap();
    (notices, read(&fs::read(config.out.with_extension("state")).unwrap()).unwrap())
}

fn steady_run(folder: &Path, steps: usize) -> TrainConfig {
    let config = TrainConfig { steps: Some(steps), ..short_run(folder) };
    native::set(config, "schedule.shape=constant").unwrap()
}

#[test]
fn a_run_keeps_its_config_if_a_later_release_reads_the_same_command_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let unbroken = steady_run(folder.path(), 4);
    let first = TrainConfig {
        out: folder.path().join("x.safetensors"),
        given: Some("a".into()),
        ..unbroken.clone()
    };
    let mut stop = |event: Option<&Event>| match event {
        Some(Event::Step { .. }) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    supervise(&first, &mut stop, Hooks::default()).unwrap_err();

    let corrected = TrainConfig { alpha: Some(16.0), ..first };
    let (notices, state) = run_to_end(&corrected);
    assert!(
        notices.contains("resuming") && notices.contains("read its config otherwise"),
        "{notices}"
    );
    assert_eq!(state.optimizer, run_to_end(&unbroken).1.optimizer);

    // The user's own change is one, and a run that starts afresh is read as it is now.
    let (notices, state) =
        run_to_end(&TrainConfig { given: Some("b".into()), ..corrected.clone() });
    assert!(
        notices.contains("differs in --alpha") && state.settings["--alpha"] == "16",
        "{notices}"
    );
    fs::write(folder.path().join("pictures/16.txt"), "new").unwrap();
    let again = TrainConfig { given: Some("b".into()), alpha: Some(8.0), ..corrected };
    assert_eq!(run_to_end(&again).1.settings["--alpha"], "8");
}

#[test]
fn a_run_keeps_its_captions_if_a_later_release_reads_the_same_files_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let whole = steady_run(folder.path(), 4);
    let caption = folder.path().join("pictures/16.txt");
    fs::write(&caption, "garbled").unwrap();
    let unbroken =
        run_to_end(&TrainConfig { out: folder.path().join("x.safetensors"), ..whole.clone() }).1;
    let mut stored = run_to_end(&TrainConfig { steps: Some(2), ..whole.clone() }).1;

    // The state is now that of a release which made "garbled" of this file.
    fs::write(&caption, "read well").unwrap();
    stored.record.sources = Job::open_verified(&whole, &|_| (), &|| Ok(())).unwrap().sources;
    fs::write(whole.out.with_extension("state"), stored.file().to_bytes()).unwrap();
    let (notices, state) = run_to_end(&whole);
    assert!(
        notices.contains("after step 2") && notices.contains("its pictures and captions otherwise"),
        "{notices}"
    );
    assert_eq!(state.optimizer, unbroken.optimizer);

    fs::write(&caption, "read will").unwrap();
    let (notices, _) = run_to_end(&whole);
    assert!(notices.contains("starting afresh") && notices.contains("16.txt"), "{notices}");
}
