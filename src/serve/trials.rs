//! Tries prompts with a run's saves, each in a `lorakiln sample` of its own.
//!
//! The pictures last as long as the server.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Site;
use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use super::saves::Save;
use super::work::{Words, Work, base_lora_flags, flag, flags, hardware_flags, model_flags};
use super::{preview, tasks};
use crate::checkpoint::Checkpoint;
use crate::commands::sample::{grid, runs};
use crate::config::{
    MAX_REFERENCES, SampleConfig, TrainConfig, check_range, native, spelling, word,
};
use crate::error::{Error, Result};
use crate::run::journal::{History, SaveIdentity};

/// How many pictures are kept, over all runs.
const MAX_TRIALS: usize = 48;
const PICTURE: &str = "trial.png";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrialRequest {
    prompt: String,
    /// The name of one of the run's saves. `None` is the base model.
    save: Option<String>,
    strength: Option<f64>,
    seed: Option<u32>,
    /// Pictures to edit, within the named folders. `None` takes those of the run's own prompt.
    references: Option<Vec<String>>,
}

struct Trial {
    number: u64,
    run: String,
    request: TrialRequest,
    save: Option<SaveIdentity>,
    work: Work,
}

/// The newest is first.
#[derive(Default)]
pub struct Trials(Mutex<VecDeque<Trial>>);

/// Starts to draw, and gives the trial's number.
pub fn start(site: &Site, id: &str, mut request: TrialRequest) -> HttpResult<u64> {
    let folders = &site.folders;
    request.check()?;
    let (config, folder, save) = site.runs.with(id, |run| {
        let (config, folder) = run.config_and_folder()?;
        let save = |name: &String| {
            Save::of(run, name, folders).map(|save| (save.path, run.history.identity_of(name)))
        };
        let save = request.save.as_ref().map(save).transpose()?;
        Ok((Folders::absolute(config, folder), folder.to_owned(), save))
    })?;
    folders.confine_drawing(&config, &folder)?;

    let references = request.references.iter().flatten();
    let references = references.map(|text| folders.confine(spelling::path(text)));
    let references = references.collect::<HttpResult<_>>()?;
    let mut picture = picture(&config, &request, references);
    let (path, save) = save.unzip();
    match path {
        Some(path) if config.full => picture.model = path,
        path => picture.lora = path,
    }
    let shown = picture.references.iter().map(|path| path.display().to_string());
    request.references = Some(request.references.take().unwrap_or_else(|| shown.collect()));

    let mut trials = site.trials.followed();
    if trials.front().is_some_and(|trial| trial.work.status.is_running) {
        return Err(Refusal::conflict("another picture is being drawn", "wait for it"));
    }
    let work = Work::start(&folder, |scratch| Ok(vec![words(&picture, &scratch.join(PICTURE))]))?;
    let number = tasks::next_number(trials.front().map(|last| last.number));
    trials.push_front(Trial { number, run: id.into(), request, save: save.flatten(), work });
    trials.truncate(MAX_TRIALS);
    Ok(number)
}

impl TrialRequest {
    fn check(&self) -> Result {
        check_range("the strength", self.strength.unwrap_or(1.0), -10.0..=10.0)?;
        if self.prompt.len() > 4096 || self.prompt.contains('\0') {
            return Err(Error::input(
                "the prompt is too long, or is not plain text",
                "keep it within 4,096 bytes",
            ));
        }
        let references = self.references.as_ref().map_or(0, Vec::len);
        check_range("the number of references", references, 0..=MAX_REFERENCES)
    }
}

impl Trials {
    /// Those of one run. `download` is the name that a trial's save has now, if it still has one.
    pub fn of(&self, id: &str, history: &History) -> Value {
        let describe = |trial: &Trial| {
            let Trial { number, request, save, work, .. } = trial;
            let is_same = |name: &&String| {
                history.identity_of(name) == *save && history.path.with_file_name(name).exists()
            };
            let mut fields = native::tree(request);
            for (key, value) in [
                ("number", json!(number)),
                ("step", json!(save.as_ref().map_or(0, |(_, step, _)| *step))),
                ("download", json!(history.saves.keys().rfind(is_same))),
                ("drawing", json!(work.status.is_running)),
                ("error", json!(work.status.error)),
                ("notices", json!(work.status.notices)),
            ] {
                fields[key] = value;
            }
            fields
        };
        self.followed().iter().filter(|trial| trial.run == id).map(describe).collect()
    }

    pub fn picture(&self, id: &str, number: &str) -> HttpResult<PathBuf> {
        let is_wanted = |trial: &&Trial| trial.run == id && trial.number.to_string() == number;
        let path = self.followed().iter().find(is_wanted).map(|trial| trial.work.result(PICTURE));
        path.filter(|path| path.exists()).ok_or_else(|| Refusal::missing("picture"))
    }

    /// Ends any drawing, and forgets the trials of one run or of all.
    pub fn abandon(&self, id: Option<&str>) {
        self.followed().retain(|trial| id.is_some_and(|id| trial.run != id));
    }

    fn followed(&self) -> MutexGuard<'_, VecDeque<Trial>> {
        let mut trials = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        trials.iter_mut().for_each(|trial| trial.work.follow(&mut drop));
        trials
    }
}

/// What `request` asks for, without its save. One of the run's own prompts keeps its options.
fn picture(config: &TrainConfig, request: &TrialRequest, references: Vec<PathBuf>) -> SampleConfig {
    let prompt = config.as_drawn(&request.prompt);
    let row = row(config, &prompt);
    let is_row = row.is_some();
    let mut picture = row.unwrap_or_else(|| SampleConfig {
        seed: config.seed,
        model_options: config.model_options.clone(),
        ..grid::plain(&prompt)
    });
    let has_others = request.references.is_some() && references != picture.references;
    if !is_row || has_others {
        // An edit has the shape of its first reference.
        let is_edit = !references.is_empty();
        picture.size = config.resolution.filter(|_| !is_edit).map(|side| (side, side));
        picture.reference_resolution = config.resolution.filter(|_| is_edit);
        picture.references = references;
    }
    if config.samples.with_base_loras {
        picture.base_loras = config.base_loras.clone();
    }
    SampleConfig {
        model: config.model.clone(),
        seed: request.seed.map_or(picture.seed, u64::from),
        strength: request.strength.map_or(picture.strength, |strength| strength as f32),
        hardware: config.hardware.clone(),
        ..picture
    }
}

/// The run's own picture of `prompt`, if it has one.
fn row(config: &TrainConfig, prompt: &str) -> Option<SampleConfig> {
    let mut checkpoint = preview::local_model(config)?;
    let rows = runs::pictures(config, &checkpoint.architecture).ok()?;
    let mut row = rows.into_iter().find(|row| row.prompt == prompt)?;
    row.model_options = config.model_options.clone();
    // `sample` may make room for a long prompt, where the run has cut it.
    let capacity = |own: &Checkpoint| own.architecture.networks.context_encoder().capacity();
    let in_training = capacity(&checkpoint);
    checkpoint.fit_prompt(2 * in_training);
    if capacity(&checkpoint) != in_training {
        row.model_options.max_tokens.get_or_insert(in_training);
    }
    Some(row)
}

fn words(picture: &SampleConfig, out: &Path) -> Words {
    let SampleConfig { lora, references, base_loras, .. } = picture;
    let own = flags([
        ("prompt", Some(picture.prompt.clone())),
        ("negative", picture.negative_prompt.clone()),
        ("seed", Some(picture.seed.to_string())),
        ("size", picture.size.map(|(width, height)| format!("{width}x{height}"))),
        ("reference-resolution", picture.reference_resolution.map(|side| side.to_string())),
        ("steps", (!picture.prefers_model_steps).then(|| picture.steps.to_string())),
        ("sampler", picture.sampler.map(word)),
        ("guidance", picture.guidance.map(|guidance| guidance.to_string())),
        ("strength", lora.as_ref().map(|_| picture.strength.to_string())),
    ]);
    let files = lora.iter().map(|path| flag("lora", path));
    let files = files.chain(references.iter().map(|path| flag("reference", path)));
    [
        vec!["sample".into(), flag("out", out)],
        model_flags(&picture.model, &picture.model_options),
        base_lora_flags(base_loras),
        own,
        files.collect(),
        hardware_flags(&picture.hardware),
    ]
    .concat()
}
