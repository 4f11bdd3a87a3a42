//! Full fine-tunes, within one process.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use super::*;
use crate::adapters::transpose;
use crate::autograd::{Part, Weight};
use crate::checkpoint::save::in_file_order;
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::config::{TrainConfig, native};
use crate::containers::TensorFile;
use crate::diffusion::Example;
use crate::error::ErrorKind;
use crate::families::flux::FLUX1;
use crate::families::stable_diffusion::presets::{SD1, SD2, SDXL};
use crate::families::{Models, Scale};
use crate::hardware::DeviceName;
use crate::job::{full, workload};
use crate::models::{DenoiserInput, Text};
use crate::planner::Spill;
use crate::run::tests::short_run;
use crate::run::{Hooks, supervise};
use crate::session::Session;
use crate::testing::{distance, write_single};

fn full_run(folder: &Path, settings: &str) -> TrainConfig {
    let config = TrainConfig { rank: 16, ..short_run(folder) };
    ["full=true"]
        .into_iter()
        .chain(settings.split_whitespace())
        .try_fold(config, native::set)
        .unwrap()
}

/// The state that the run ends in. Its file is removed.
fn take_state(config: &TrainConfig) -> State {
    let path = config.out.with_extension("state");
    let bytes = fs::read(&path).and_then(|bytes| fs::remove_file(&path).map(|()| bytes)).unwrap();
    State::read(&bytes[..], bytes.len() as u64, true).unwrap()
}

/// `scripts/reference/full.py` took them with diffusers' UNet, on the batch of the test of `replay`.
#[test]
fn ten_steps_of_adamw_are_pytorchs_wherever_the_lists_live() {
    let folder = tempfile::tempdir().unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let open =
        |name: &str| TensorFile::open(&root.join("tests/fixtures/replay").join(name)).unwrap();
    let batch = open("batch.safetensors");
    let replayed = open("expected.safetensors");
    let expected = open("full.safetensors");
    let doodle = root.join("examples/doodle");
    let mut config =
        TrainConfig::new(doodle.join("model"), doodle.join("subject"), folder.path().join("tuned"));
    config.full = true;
    config.adapter.text = true;
    config.hardware.device = Some(DeviceName::CPU);
    let job = Job::open(&config, &|_| ()).unwrap();
    let link = Uplink::new(Default::default(), std::sync::mpsc::channel().1, |_, _| ());
    let session = Session::open(workload::request(&job, &|_| ()), |_, _| ()).unwrap();

    let architecture = &job.checkpoint.architecture;
    let tokenizer = Tokenizer::of(&job.checkpoint, &|_| ()).unwrap();
    let captions: Vec<String> = serde_json::from_str(batch.metadata("captions").unwrap()).unwrap();
    let example = |index: usize| {
        let [latents, noise] = [replayed.get("latents"), batch.get("noise")]
            .map(|all| transpose(&all.unwrap().values()[index * 468..][..468], 9 * 13));
        let text =
            Text { tokens: tokenizer.encode(architecture, &captions[index]), ..Default::default() };
        let timestep = batch.get("timesteps").unwrap().values()[index];
        Example::noised(
            &architecture.schedule,
            DenoiserInput { timestep, ..DenoiserInput::new([72, 104], text) },
            &latents,
            &noise,
        )
    };
    let examples = [0, 1].map(example);
    let rates = [(0..job.adapters.len(), 1e-4)];
    let [in_memory, on_disk] = [Spill::Nothing, Spill::Gradient].map(|spill| {
        let mut state = State::default();
        let zeros = |list, len| full::optimizer_list(&job, spill, list, len);
        FullTrainer::open(&job, &zeros, &mut state, &link, &|_| ()).unwrap();
        let mut stepper = FullStepper::new(&job, spill, &link).unwrap();
        let first = state.optimizer.values.to_vec();
        let losses: Vec<_> = (0..10)
            .map(|_| stepper.step(&session, &mut state, &examples, &rates).unwrap())
            .collect();
        (losses, crate::diffusion::blend((1.0, -1.0), &state.optimizer.values, &first))
    });
    assert!(in_memory == on_disk);

    // The fixture has eight evenly spaced numbers of each weight, in the order of their names.
    let sample = |(weight, range): &(Weight, std::ops::Range<usize>)| {
        let values = in_file_order(weight.form, &in_memory.1[range.clone()]);
        (
            (weight.part != Part::Denoiser, weight.name.clone()),
            (0..8).map(|index| values[index * values.len() / 8]).collect(),
        )
    };
    let samples: BTreeMap<_, Vec<f32>> = job.adapters.full.weights.iter().map(sample).collect();
    let errors = [(in_memory.0, "losses"), (samples.into_values().flatten().collect(), "changes")]
        .map(|(ours, key)| distance(&ours, &expected.get(key).unwrap().values()));
    println!("{errors:?}");
    assert!(errors[0] < 1e-4 && errors[1] < 2e-3, "{errors:?}");
}

#[test]
fn each_familys_single_file_is_saved_with_the_trained_weights_in_their_places() {
    let published = [&SD1, &SD2, &SDXL, &FLUX1].map(|preset| (preset, false));
    for (preset, is_comfyuis) in published.into_iter().chain([(&FLUX1, true)]) {
        let folder = tempfile::tempdir().unwrap();
        let config = full_run(folder.path(), "adapter.text=true saving.precision=f32");
        write_single(&config.model, &preset.architecture(Scale::Tiny), |listing| {
            for (key, _) in listing.iter_mut().filter(|_| is_comfyuis) {
                *key = key.replace("model.diffusion_", "diffusion_").replace(".scale", ".weight");
            }
        });
        let base = Checkpoint::open(&config.model, &config.model_options, &|_| ()).unwrap();
        let job = Job::new(config.clone(), base, Default::default()).unwrap();
        let values = crate::random::uniform(
            &mut crate::random::generator(0, "", &[]),
            job.adapters.len(),
            1.0,
        );
        full::save(&job, &values).write(&config.out, &|| Ok(()), &|_| ()).unwrap();

        let saved = Checkpoint::open(&config.out, &config.model_options, &|_| ()).unwrap();
        let read = |checkpoint: &Checkpoint, weight: &Weight| {
            let mut values = vec![0f32; weight.form.count()];
            checkpoint.fill(
                weight,
                Storage::Plain(lorakiln_shaders::DType::F32),
                bytemuck::cast_slice_mut(&mut values),
            );
            values
        };
        for weight in saved.models.weights() {
            let trained = job.adapters.full.range(weight).map(|range| values[range].to_vec());
            assert!(
                read(&saved, weight) == trained.unwrap_or_else(|| read(&job.checkpoint, weight)),
                "{preset:?} {}",
                weight.name
            );
        }
        assert_eq!(
            saved.architecture.schedule.objective,
            job.checkpoint.architecture.schedule.objective
        );
    }
}

#[test]
fn stops_and_refused_memory_change_no_bit_of_the_result() {
    for settings in [
        "optimizer.ema_decay=0.9 adapter.text=true",
        "optimizer.kind=adafactor optimizer.bf16_weights=true",
        "optimizer.kind=adamw8bit",
    ] {
        let folder = tempfile::tempdir().unwrap();
        let config = full_run(folder.path(), &format!("steps=4 learning_rate=1e-3 {settings}"));
        let [unbroken, stopped, refused] =
            [(false, None), (true, None), (false, Some(2500))].map(|(stops, refusal)| {
                let mut recoveries = Vec::new();
                let mut observe = |event: Option<&Event>| match event {
                    Some(Event::Step { .. }) if stops => ControlFlow::Break(()),
                    Some(Event::Notice { message }) if message.contains("refused") => {
                        recoveries.push(message.clone());
                        ControlFlow::Continue(())
                    }
                    _ => ControlFlow::Continue(()),
                };
                let runs = (1..20).find(|_| {
                    match supervise(
                        &config,
                        &mut observe,
                        Hooks { refuse_allocation: refusal, ..Hooks::default() },
                    ) {
                        Err(error) if error.kind() == ErrorKind::Interrupted => false,
                        outcome => outcome.unwrap().steps == 4,
                    }
                });
                assert_eq!(runs.unwrap() > 1, stops);
                assert!(
                    refusal.is_none() || !recoveries[0].ends_with("from step 1"),
                    "{recoveries:?}"
                );
                take_state(&config)
                    .optimizer
                    .lists()
                    .map(|list| bytemuck::cast_slice::<_, u32>(list).to_vec())
            });
        assert!(unbroken == stopped && unbroken == refused, "{settings}");
    }
}

/// Stored states rely on this order.
#[test]
fn the_flat_list_keeps_its_order() {
    let digests = [&SD1, &SD2, &SDXL, &FLUX1].map(|preset| {
        let full = Models::new(&preset.architecture(Scale::Published)).full(|_| true, false).full;
        let names: String = full
            .weights
            .iter()
            .map(|(weight, range)| format!("{} {range:?}", weight.name))
            .collect();
        (full.len(), blake3::hash(names.as_bytes()).to_hex()[..8].to_owned())
    });
    assert_eq!(
        digests,
        [
            (982_581_444, "c183b626"),
            (1_206_298_564, "95836839"),
            (3_378_094_596, "6c4aff8c"),
            (12_024_468_800, "07429551")
        ]
        .map(|(len, digest)| (len, digest.to_owned()))
    );
}
