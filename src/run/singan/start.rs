//! Reads a SinGAN's picture, and decides whether its run resumes or starts afresh.

use super::{SinGanBrief, SinGanConfig};
use crate::config::check_range;
use crate::data::picture;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::files::run::{ENDINGS, LOCK, RunFiles, SAMPLES};
use crate::host_buffer::HostBuffer;
use crate::job::state::{Record, State};
use crate::job::{Fingerprint, clock};
use crate::run::{Stored, aside};
use crate::singan::{MAX_SIDE, MIN_SIDE, NAME, Recipe, Trained, Workload, fitted};
use crate::size::MIB;
use crate::train::optimizer::Optimizer;

/// The setting that tells a SinGAN's state from any other.
pub const TRAINER: &str = "the trainer";
const MAX_STEPS: usize = 1_000_000;

pub struct Beginning {
    pub brief: SinGanBrief,
    pub state: State,
    /// How many of the run's scales its result on the disk has.
    pub written: usize,
}

/// Refuses what can be refused before any file is read or made.
pub fn check(config: &SinGanConfig) -> Result {
    let SinGanConfig { picture, out, .. } = config;
    check_range("--max-size", config.max_size, MIN_SIDE..=MAX_SIDE)?;
    check_range("--steps", config.recipe.steps, 1..=MAX_STEPS)?;
    Workload::check(&config.hardware)?;
    files::check_writable(out, &[picture])?;
    if files::extension(out) != "safetensors" {
        return Err(Error::file(
            out,
            "is not the name of a safetensors file",
            "end it in .safetensors",
        ));
    }
    let files = RunFiles::of(out);
    if files::is_within(picture, &files.with(SAMPLES)) {
        return Err(Error::file(
            picture,
            "is among the pictures that this run writes",
            "choose another --out",
        ));
    }
    files::check_plain(&files.state())
}

pub fn begin(config: &SinGanConfig, files: &RunFiles, report: &dyn Fn(Event)) -> Result<Beginning> {
    let (brief, hash) = read(config)?;
    let scales = brief.scales();
    let lengths = Recipe::lengths(&scales);
    let lists = || lengths.map(|len| HostBuffer::from(vec![0.0; len]));
    let settings = [
        (TRAINER, NAME.to_owned()),
        ("the picture", hash),
        ("--max-size", brief.size[0].max(brief.size[1]).to_string()),
        ("--steps", config.recipe.steps.to_string()),
        ("--seed", config.recipe.seed.to_string()),
    ];
    let settings = Fingerprint::from(settings.map(|(name, value)| (name.into(), value)));
    let steps = scales.len() * config.recipe.steps;
    // Two states, the result, and two pictures of each scale.
    let bytes = 12 * lengths.iter().sum::<usize>() + 12 * brief.pixels.len();
    files::check_disk_space(
        files.folder(),
        bytes as u64 + MIB,
        "the run's files",
        "choose another --out",
    )?;

    let stored = if config.restart { None } else { Stored::current(files)? };
    let Some(stored) = stored else {
        let record = Record { family: Some(NAME.into()), steps: Some(steps), ..Record::default() };
        let optimizer = Optimizer::of(0, lists());
        // No two runs of one name may share it.
        let earlier =
            Stored::current(files).ok().flatten().map_or(0, |stored| stored.state.started);
        let started = clock::seconds().max(earlier + 1);
        let state = State { settings, started, optimizer, record, ..State::default() };
        return Ok(Beginning { brief, state, written: 0 });
    };

    check_alike(&stored, &settings)?;
    if stored.lengths != lengths || stored.step() > steps {
        return Err(Error::file(
            &stored.files.state(),
            "is damaged, so its run cannot be resumed",
            RESTART,
        ));
    }
    let state = stored.read_into(lists())?;
    let reached = config.recipe.trained(&scales, &brief.picture(), &state.optimizer);
    // The result is written before the state, so it may be a scale ahead.
    let is_own = |result: &Trained| {
        result.values.iter().zip(&reached.values).all(|(a, b)| a == b)
            && result.sizes == reached.sizes
    };
    let written = Trained::read(&files.out)
        .ok()
        .filter(is_own)
        .map_or(0, |result| result.scales().min(reached.scales()));
    report(Event::notice(match stored.step() {
        step if step < steps => format!("resuming after step {step} of {steps}"),
        _ if written < scales.len() => {
            "the run is finished, and its result is written again".into()
        }
        _ => format!(
            "Already finished, so `{}` is not written again. Add --restart to train anew",
            files.out.display()
        ),
    }));
    Ok(Beginning { brief, state, written })
}

const RESTART: &str = "add --restart to set it aside and start again, or choose another --out";

/// The picture at its finest scale, and a hash of its file.
fn read(config: &SinGanConfig) -> Result<(SinGanBrief, String)> {
    let path = &config.picture;
    let unusable = |flaw| Error::file(path, flaw, "name one picture, such as a JPEG or a PNG");
    let bytes = picture::read(path).map_err(unusable)?;
    let (image, _) = picture::decode(&bytes).map_err(unusable)?;
    let own = picture::size(&image);
    let size @ [height, width] = fitted(own, config.max_size);
    if height.min(width) < MIN_SIDE {
        let cause =
            format!("would be trained at {width}x{height}, and no side may be under {MIN_SIDE}");
        let remedy = if size == own {
            "use a larger picture"
        } else {
            "raise --max-size, or crop the picture"
        };
        return Err(Error::file(path, cause, remedy));
    }
    let pixels = picture::fit(&image, size, size, [0; 2]).into_raw();
    Ok((SinGanBrief { recipe: config.recipe, size, pixels }, blake3::hash(&bytes).to_string()))
}

/// Each scale builds on the coarser ones as they were trained, so no setting can change halfway.
fn check_alike(stored: &Stored, settings: &Fingerprint) -> Result {
    let path = stored.files.state();
    let earlier = &stored.state.settings;
    if earlier.get(TRAINER) != settings.get(TRAINER) {
        return Err(Error::file(
            &path,
            format!("is the state of a run that is not a {NAME}'s"),
            RESTART,
        ));
    }
    let differing = settings.iter().filter(|(name, value)| earlier.get(*name) != Some(value));
    let differences = Vec::from_iter(differing.map(|(name, _)| match earlier.get(name) {
        Some(value) if name.starts_with("--") => format!("{name} {value}"),
        _ => "another picture".into(),
    }));
    if differences.is_empty() {
        return Ok(());
    }
    let cause = format!("is of a run with {}", differences.join(" and "));
    Err(Error::file(&path, cause, format!("give the same again to resume it, or {RESTART}")))
}

/// Renames whatever has the run's names, so that it stays a run that can be resumed.
pub fn set_aside(files: &RunFiles, report: &dyn Fn(Event)) -> Result {
    let aside = files.next_aside();
    let others = ENDINGS.into_iter().filter(|ending| *ending != LOCK);
    let mut moves = Vec::from_iter(others.map(|ending| (files.with(ending), aside.with(ending))));
    moves.push((files.out.clone(), aside.out.clone()));
    moves.retain(|(from, _)| from.exists());
    aside::rename_all(&moves)?;
    let rescued = files.rescued().state();
    if rescued.exists() {
        files::set_aside(&rescued)?;
    }
    if let Some((from, to)) = moves.last() {
        let others = if moves.len() > 1 { ", with the files that go with it" } else { "" };
        report(Event::notice(format!(
            "the earlier `{}` is kept as `{}`{others}",
            from.display(),
            to.display()
        )));
    }
    Ok(())
}
