//! What a form would do: its command, its config and its forecast.

use std::cell::RefCell;

use serde::Serialize;

use super::form::ParsedForm;
use crate::checkpoint::hub::{self, Hub};
use crate::commands::plan;
use crate::config::{BaseLora, Samples, TrainConfig, native};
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
    notices: Vec<String>,
}

pub fn of(ParsedForm { config, command }: ParsedForm) -> Preview {
    let (forecast, notices) = collect_notices(|report| forecast(&config, report));
    let (forecast, error) = match forecast {
        Ok(forecast) => (forecast, None),
        Err(error) => (None, Some(error)),
    };
    Preview { command, config: native::print(&config), forecast, error, notices }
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
pub fn with_local_model(config: &TrainConfig) -> Option<TrainConfig> {
    for (flag, name) in config.model_options.networks() {
        if let Some(id) = hub::id(name) {
            let component =
                families::components().find(|component| component.flag == Some(flag))?;
            Hub::offline().fetch_network(id, component, &|_| ()).ok()?;
        }
    }
    let model = hub::id(&config.model).map_or(Some(config.model.clone()), hub::cached)?;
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
