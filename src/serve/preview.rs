//! What a form would do: its command, its config and its forecast.

use std::cell::RefCell;
use std::path::PathBuf;

use serde::Serialize;

use super::Site;
use super::form::{Form, ParsedForm};
use super::http::HttpResult;
use crate::checkpoint::hub::{self, Hub};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::commands::plan;
use crate::config::{BaseLora, Samples, Start, TrainConfig, native};
use crate::error::{Error, Result};
use crate::event::{Event, Forecast};
use crate::families;
use crate::vision::Dinov2;

#[derive(Serialize)]
pub struct Preview {
    command: String,
    config: String,
    /// With neither this nor an error, the model is still to be fetched.
    forecast: Option<Forecast>,
    error: Option<Error>,
    /// The field that `error` is about.
    field: Option<String>,
    /// Why the run cannot have its name.
    name_error: Option<Error>,
    notices: Vec<String>,
}

pub fn of(site: &Site, form: &Form) -> HttpResult<Preview> {
    let ParsedForm { mut config, command } = site.forms.read(form)?;
    let printed = native::print(&config);
    let name_error = site.runs.check_name(&config.out).err().map(|refusal| refusal.error);
    // The page starts new runs only, so what is stored under the name does not count.
    config.start = Start::Restart;
    if name_error.is_some() {
        config.out = PathBuf::new();
    }
    let (forecast, notices) = collect_notices(|report| {
        let forecast = forecast(&config, report)?;
        report_cut_prompts(&config, report);
        Ok(forecast)
    });
    let (forecast, error) = match forecast {
        Ok(forecast) => (forecast, None),
        Err(error) => (None, Some(error)),
    };
    let field = error.as_ref().and_then(|error| site.forms.at_fault(form, error));
    Ok(Preview { command, config: printed, forecast, error, field, name_error, notices })
}

fn report_cut_prompts(config: &TrainConfig, report: &dyn Fn(Event)) {
    let prompts = config.drawn_prompts();
    let Some(checkpoint) = local_model(config) else { return };
    for (prompt, cut) in prompts.iter().zip(cuts(&checkpoint, &prompts)) {
        let start: String = prompt.chars().take(40).collect();
        let Some([tokens, kept]) = cut else { continue };
        report(Event::notice(format!(
            "the sample prompt \"{start}…\" has {tokens} tokens, and is cut after {kept}"
        )));
    }
}

/// For each text that is too long for the model, its tokens and those that count. Without the
/// model's tokenizer at hand, none is known to be.
pub fn cuts(checkpoint: &Checkpoint, texts: &[String]) -> Vec<Option<[usize; 2]>> {
    let architecture = &checkpoint.architecture;
    let kept = architecture.networks.context_encoder().capacity();
    // A text has at most a token for each byte, and one before them. A tokenizer is slow to load.
    let is_long = |text: &String| text.len() >= kept;
    let tokenizer =
        texts.iter().any(is_long).then(|| Tokenizer::offline(checkpoint).ok()).flatten();
    let cut = |text: &String| {
        let tokens = tokenizer.as_ref().filter(|_| is_long(text))?.count(architecture, text);
        (tokens > kept).then_some([tokens, kept])
    };
    texts.iter().map(cut).collect()
}

/// The config's model, if it is here and sound. The forecast says what is wrong with it.
pub fn local_model(config: &TrainConfig) -> Option<Checkpoint> {
    Checkpoint::open_offline(&config.model, &config.model_options, &|_| ()).ok()
}

/// `None` if the model or a base LoRA is not here yet.
pub fn forecast(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Option<Forecast>> {
    config.check()?;
    let is_here = |lora: &BaseLora| {
        let is_cached = |(id, file)| Hub::offline().fetch_lora(id, file, &|_| ()).is_ok();
        hub::lora_id(&lora.file).is_none_or(is_cached)
    };
    let local = with_local_model(config).filter(|config| config.base_loras.iter().all(is_here));
    let Some(mut config) = local else { return Ok(None) };
    let Samples { score, score_model, .. } = &mut config.samples;
    if *score && Dinov2::open(score_model.as_deref(), &Hub::offline(), &|_| ()).is_err() {
        report(Event::notice(
            "the run will download DINOv2 to score its samples, which this forecast leaves out",
        ));
        *score = false;
    }
    plan::forecast(&config, report).map(Some)
}

/// `config` with a model that is on this computer, as looking must not start a download.
fn with_local_model(config: &TrainConfig) -> Option<TrainConfig> {
    let names = config.model_options.networks().map(|(_, name)| name).chain([&*config.model]);
    for (id, file) in names.filter_map(hub::file_id) {
        Hub::offline().fetch_file(id, file, &|_| ()).ok()?;
    }
    for (flag, name) in config.model_options.networks() {
        if let Some(id) = hub::id(name) {
            let component =
                families::components().find(|component| component.flag == Some(flag))?;
            Hub::offline().fetch_network(id, component, &|_| ()).ok()?;
        }
    }
    // A model that is given some of its parts has been fetched without them.
    let cached = |id| hub::cached(id).or_else(|| Some(local_model(config)?.path));
    let model = hub::id(&config.model).map_or(Some(config.model.clone()), cached)?;
    Some(TrainConfig { model, ..config.clone() })
}

/// Does `work`, and collects its notices.
pub fn collect_notices<T>(work: impl FnOnce(&dyn Fn(Event)) -> T) -> (T, Vec<String>) {
    let notices = RefCell::new(Vec::new());
    let result = work(&|event| {
        if let Event::Notice { message } = event {
            notices.borrow_mut().push(message);
        }
    });
    (result, notices.into_inner())
}
