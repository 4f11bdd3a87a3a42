//! The routes of one run.

use oxhttp::model::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use serde::Deserialize;
use serde_json::json;

use super::{numbered, result};
use crate::config::Start;
use crate::run::journal::report;
use crate::serve::http::{self, HttpResult, Refusal, Request, body, query};
use crate::serve::run::Run;
use crate::serve::saves::{self, Save};
use crate::serve::{Site, trials, view};

/// A report is a file on disk, and so is trusted with nothing.
const REPORT_POLICY: &str =
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Extension {
    /// In all.
    steps: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Removal {
    delete_files: bool,
}

pub fn route(site: &Site, request: &mut Request, id: &str, route: (&str, &[&str])) -> HttpResult {
    let Site { runs, folders, forms, .. } = site;
    let name = query(request, "name").unwrap_or_default();
    let act = |action: &dyn Fn(&mut Run) -> HttpResult<()>| {
        let state = runs.with(id, |run| action(run).map(|()| run.state()));
        state.map(|state| http::json(&json!({"state": state})))
    };
    Ok(match route {
        ("GET", []) => {
            let describe = |run: &mut Run| view::detail(id, run, site.trials.of(id, &run.history));
            http::json(&runs.with(id, |run| Ok(describe(run)))?)
        }
        ("DELETE", []) => {
            let Removal { delete_files } = body(request)?;
            let identity = runs.with(id, |run| Ok(run.history.identity()))?;
            let kept = runs.remove(id, delete_files)?;
            site.tasks.abandon(Some(&identity));
            site.trials.abandon(Some(id));
            http::json(&json!({"kept": kept.map(|folder| folder.display().to_string())}))
        }
        ("GET", ["form"]) => {
            let (config, folder) = runs.with(id, |run| {
                let (config, folder) = run.config_and_folder()?;
                Ok((config.clone(), folder.to_owned()))
            })?;
            http::json(&forms.of_run(&config, &folder))
        }
        ("POST", ["stop"]) => act(&|run| run.stop(id))?,
        ("POST", ["save"]) => act(&|run| run.save())?,
        ("POST", ["resume"]) => act(&|run| run.resume(Start::Auto, folders))?,
        ("POST", ["continue"]) => act(&|run| run.resume(Start::Continue, folders))?,
        ("POST", ["restart"]) => act(&|run| run.resume(Start::Restart, folders))?,
        ("POST", ["extend"]) => {
            let Extension { steps } = body(request)?;
            act(&|run| run.extend(steps, folders))?
        }
        ("GET", ["sample"]) => {
            let path = runs.with(id, |run| {
                if !run.history.samples.values().any(|(known, _)| *known == name) {
                    return Err(Refusal::missing("picture"));
                }
                Ok(run.history.sample_path(&name))
            })?;
            let response = http::file("image/png", &folders.confine(path)?)?;
            http::with_header(response, CACHE_CONTROL, "private, max-age=60")
        }
        ("GET", ["save"]) => {
            let save = runs.with(id, |run| Save::of(run, &name, folders))?;
            if query(request, "step").is_some_and(|step| step != save.step.to_string()) {
                let message = format!("`{name}` is of step {} by now", save.step);
                return Err(Refusal::conflict(message, "reload the page"));
            }
            save.download()?
        }
        ("GET", ["report"]) => {
            let path = runs.with(id, |run| Ok(report::path(&run.history.path)))?;
            let response = http::file("text/html; charset=utf-8", &folders.confine(path)?)?;
            http::with_header(response, CONTENT_SECURITY_POLICY, REPORT_POLICY)
        }
        ("POST", ["export"]) => numbered(saves::export(site, id, body(request)?)?),
        ("POST", ["grid"]) => numbered(saves::grid(site, id, body(request)?)?),
        ("POST", ["trials"]) => numbered(trials::start(site, id, body(request)?)?),
        ("GET", ["trials", number]) => result(&site.trials.picture(id, number)?)?,
        _ => return Err(Refusal::missing("route")),
    })
}
