//! One picture from a prompt.

use image::RgbImage;

use crate::config::{SampleConfig, check_range, check_side};
use crate::data::picture;
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::files;
use crate::models::Schedule;
use crate::pipeline::{Request, Session, Task, Workload};
use crate::sample::{self, Drawing};
use crate::weights::{Checkpoint, lora};

pub fn run(config: &SampleConfig, report: &dyn Fn(Event)) -> Result {
    let inputs: Vec<_> = [Some(&config.model), config.lora.as_ref()]
        .into_iter()
        .flatten()
        .map(|path| path.as_path())
        .collect();
    files::check_writable(&config.out, &inputs)?;
    if !config.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
        return Err(Error::file(&config.out, "is not the name of a PNG file", "end it in .png"));
    }
    let pictures = draw(config, &[&config.prompt], report)?;
    picture::write_png(&config.out, &pictures[0])?;
    report(Event::Saved { path: config.out.clone() });
    Ok(())
}

/// Draws each of `prompts` in place of the config's own, with seeds that count up from its seed.
pub fn draw(
    config: &SampleConfig,
    prompts: &[&str],
    report: &dyn Fn(Event),
) -> Result<Vec<RgbImage>> {
    check_range("--steps", config.steps, 1..=Schedule::STEPS)?;
    check_range("--guidance", config.guidance.unwrap_or(0.0), 0.0..=100.0)?;
    let checkpoint = Checkpoint::open(&config.model, report)?;
    let side = checkpoint.architecture.resolution;
    let size = config.size.map_or([side; 2], |(width, height)| [height, width]);
    size.iter().try_for_each(|side| {
        check_side("a side of --size", *side, checkpoint.architecture.vae.factor())
    })?;
    let [unet, text] = config
        .lora
        .as_ref()
        .map(|path| lora::read(path, &checkpoint))
        .transpose()?
        .unwrap_or_default();
    let tokenizer = checkpoint.tokenizer()?;
    tokenizer.report_cuts(prompts.iter().copied(), report);

    let workload = Workload {
        checkpoint: &checkpoint,
        tasks: [Task::ReadText, Task::Denoise, Task::Decode].map(|task| (task, vec![size])).into(),
        batch: 1,
        unet_adapters: &unet.adapters,
        text_adapters: Some(&text.adapters),
        held: (4 * (unet.adapters.len() + text.adapters.len())) as u64,
    };
    let session = Session::open(Request::new(workload, &config.hardware, report), |_, _| ())?;
    let reader = session.load(Task::ReadText, &|| ());
    let read = |prompt| {
        reader
            .read_text(Some(text.lora()), &checkpoint.embed(&tokenizer.encode(prompt).0))
            .map_err(from_device)
    };
    let (empty, &SampleConfig { steps, guidance, .. }) = (read("")?, config);
    let drawing = |(index, prompt): (u64, _)| {
        Ok(Drawing {
            prompt: read(prompt)?,
            empty: empty.clone(),
            size,
            steps,
            guidance,
            seed: config.seed.wrapping_add(index),
        })
    };
    let drawings = (0..).zip(prompts.iter().copied()).map(drawing).collect::<Result<Vec<_>>>()?;
    drop(reader);
    sample::draw(&session, unet.lora(), &drawings, &|| ())
}
