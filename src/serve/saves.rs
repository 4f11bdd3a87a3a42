//! What is done with a run's saves: downloading one, making a smaller or a bare copy, and a grid.

use std::io::{self, PipeWriter};
use std::path::{Path, PathBuf};
use std::{fs, thread};

use oxhttp::model::{Body, StatusCode};
use serde::Deserialize;
use walkdir::WalkDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::Site;
use super::folders::Folders;
use super::http::{self, HttpResult, Refusal};
use super::run::Run;
use super::tasks::Kind;
use super::work::{Words, Work, flag, hardware_flags};
use crate::commands::data::relative_name;
use crate::commands::sample::runs;
use crate::config::check_range;
use crate::error::Error;
use crate::files;

const SHEET: &str = "grid.png";

/// One of a run's saves, which is still there.
pub struct Save {
    pub path: PathBuf,
    pub step: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Export {
    save: String,
    rank: Option<usize>,
    #[serde(default)]
    strip: bool,
}

/// An empty list takes all the run's saves, a strength of 1, or the run's prompts and their seeds.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grid {
    saves: Vec<String>,
    strengths: Vec<f64>,
    prompts: Vec<String>,
    seeds: Vec<u32>,
}

impl Save {
    pub fn of(run: &Run, name: &str, folders: &Folders) -> HttpResult<Self> {
        let (step, _) = *run.history.saves.get(name).ok_or_else(|| Refusal::missing("save"))?;
        let path = folders.confine_all(run.history.path.with_file_name(name))?;
        if !path.exists() {
            let message = format!("`{name}`, of step {step}, is gone from its folder");
            return Err(Refusal::new(StatusCode::NOT_FOUND, message, "put it back"));
        }
        Ok(Self { path, step })
    }

    /// A whole model that is a folder comes as a zip file.
    pub fn download(self) -> HttpResult {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if !self.path.is_dir() {
            return Ok(http::download(http::file("application/octet-stream", &self.path)?, &name));
        }
        let (reader, writer) = io::pipe().map_err(|error| Error::reading(&self.path, &error))?;
        // A failure leaves the zip file without its directory, so it cannot pass for a whole one.
        thread::spawn(move || zip(&self.path, writer));
        let response = http::bytes("application/zip", Body::from_read(reader));
        Ok(http::download(response, &format!("{name}.zip")))
    }
}

fn zip(folder: &Path, to: PipeWriter) -> io::Result<()> {
    // It would write its directory if it were dropped.
    let mut archive = std::mem::ManuallyDrop::new(ZipWriter::new_stream(&to));
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::STORE).large_file(true);
    for entry in WalkDir::new(folder).follow_links(true) {
        let entry = entry?;
        if entry.file_type().is_file() {
            archive.start_file(relative_name(entry.path(), files::folder(folder)), options)?;
            io::copy(&mut fs::File::open(entry.path())?, &mut *archive)?;
        }
    }
    Ok(std::mem::ManuallyDrop::into_inner(archive).finish().map(drop)?)
}

/// Starts to resize a save, to strip it, or both. The result is named for its step.
pub fn export(site: &Site, id: &str, Export { save, rank, strip }: Export) -> HttpResult<u64> {
    check_range("the rank", rank.unwrap_or(1), 1..=1024)?;
    if rank.is_none() && !strip {
        return Err(Error::input("nothing is to be changed", "give a rank, or strip it").into());
    }
    let (Save { path, step }, run, identity) = site.runs.with(id, |run| {
        Ok((Save::of(run, &save, &site.folders)?, run.history.name(), run.history.identity()))
    })?;
    let resized = rank.map(|rank| format!("-rank{rank}")).unwrap_or_default();
    let name = format!("{run}-step{step:08}{resized}.safetensors");

    let commands = |scratch: &Path| {
        let out = scratch.join(&name);
        let between = match (rank, strip) {
            (None, _) => path.clone(),
            (_, true) => scratch.join("resized.safetensors"),
            (_, false) => out.clone(),
        };
        let lora = |command: &str, from: &Path, to: &Path, option| -> Words {
            vec!["lora".into(), command.into(), from.into(), flag("out", to), option]
        };
        let resize = |rank: usize| lora("resize", &path, &between, flag("rank", rank.to_string()));
        let strip = strip.then(|| lora("metadata", &between, &out, "--strip".into()));
        Ok(rank.map(resize).into_iter().chain(strip).collect())
    };
    let work = || Work::start(site.folders.first(), commands);
    site.tasks.start(Kind::Export, identity, Some(name.clone()), work)
}

/// Starts to draw the sheet of `lorakiln sample --grid`.
pub fn grid(site: &Site, id: &str, grid: Grid) -> HttpResult<u64> {
    let folders = &site.folders;
    let (mut words, folder, identity) = site.runs.with(id, |run| {
        let (config, folder) = run.config_and_folder()?;
        // The command reads the run's config file, and not its journal.
        let stored = folders.guarding(|| runs::Run::open(&config.out))?.config;
        folders.confine_drawing(&stored, folder)?;
        let mut words = vec!["sample".into(), flag("grid", folders.confine(&config.out)?)];
        for name in run.history.saves.keys() {
            folders.confine_all(run.history.path.with_file_name(name))?;
        }
        for name in &grid.saves {
            words.push(flag("lora", Save::of(run, name, folders)?.path));
        }
        words.extend(hardware_flags(&config.hardware));
        Ok((words, folder.to_owned(), run.history.identity()))
    })?;
    words.extend(grid.strengths.iter().map(|strength| flag("strength", strength.to_string())));
    words.extend(grid.prompts.iter().map(|prompt| flag("prompt", prompt)));
    words.extend(grid.seeds.iter().map(|seed| flag("seed", seed.to_string())));

    let command =
        |scratch: &Path| Ok(vec![[words, vec![flag("out", scratch.join(SHEET))]].concat()]);
    site.tasks.start(Kind::Grid, identity, Some(SHEET.into()), || Work::start(&folder, command))
}
