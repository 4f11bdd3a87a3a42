//! Fetches models and their parts from Hugging Face into the cache that its own clients use. It
//! follows `huggingface_hub` in its variables, its redirects and its retries.
//!
//! The `hf-hub` crate is not used. In version 1.0.0 a plain download has no timeout, is not tried
//! again if it breaks off, and starts from its first byte the next time. The crate also takes a `~`
//! in `HF_HOME` literally, and brings Tokio, reqwest and the Xet client with it.

mod blob;
mod client;
mod environment;
mod lora;
mod repository;
mod retry;
mod snapshot;
mod url;

use std::fs;
use std::path::{Path, PathBuf};

use self::client::Client;
pub use self::lora::lora_id;
use self::repository::{Repository, is_commit};
pub use self::repository::{file_id, id};
use self::snapshot::Snapshot;
use super::gather::{self, Given};
use crate::containers::{Component, INDEX, MODULAR_INDEX, folder};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;

/// Far more than a commit's hash.
const MAX_REFERENCE_BYTES: u64 = 1 << 10;
/// A fine-tune is often published without the parts that it has not changed, and with no index.
const LONE_DENOISER: &str = "transformer/config.json";

/// The folder of the diffusers model `id`, if all of it is in the cache. The hub is not asked.
pub fn cached(id: &str) -> Option<PathBuf> {
    Hub::offline().fetch_model(id, &[], &|_| ()).ok()
}

pub struct Hub {
    cache: PathBuf,
    offline: bool,
}

impl Hub {
    pub fn from_environment() -> Self {
        Self { cache: environment::cache(), offline: environment::is_offline() }
    }

    /// One that only looks in the cache.
    pub fn offline() -> Self {
        Self { offline: true, ..Self::from_environment() }
    }

    /// The folder of a diffusers model, but for the networks that are `given` elsewhere.
    pub fn fetch_model(
        &self,
        id: &str,
        given: &[Given],
        report: &dyn Fn(Event),
    ) -> Result<PathBuf> {
        let is_whole = |folder: &Path| gather::read(folder, given, true).is_ok();
        self.fetch(
            id,
            (&[INDEX, MODULAR_INDEX, LONE_DENOISER], "a diffusers model"),
            is_whole,
            report,
            |snapshot| snapshot.download_model(given),
        )
    }

    /// The folder of a repository that is one network, such as a VAE, or that network's
    /// subfolder in a whole model's.
    pub fn fetch_network(
        &self,
        id: &str,
        component: &'static Component,
        report: &dyn Fn(Event),
    ) -> Result<PathBuf> {
        let find = |root: &Path| {
            let mut folders = [root.to_owned(), root.join(component.subfolder)].into_iter();
            folders.find(|folder| folder::network(folder, component).is_ok())
        };
        let download = |snapshot: &Snapshot| {
            let is_model = snapshot.download(INDEX)? || snapshot.download(MODULAR_INDEX)?;
            let within = if is_model { format!("{}/", component.subfolder) } else { String::new() };
            snapshot.download_network(&within, component.library)
        };
        let kind = (&["config.json", INDEX, MODULAR_INDEX][..], "a network or a diffusers model");
        let root = self.fetch(id, kind, |root| find(root).is_some(), report, download)?;
        Ok(find(&root).unwrap_or(root))
    }

    /// The folder of a repository that is one network and no part of a diffusion model. From its
    /// config, `needs` names its other files, or refuses it before its weights are fetched.
    pub fn fetch_standalone(
        &self,
        id: &str,
        component: &'static Component,
        needs: &dyn Fn(&Path) -> Result<&'static [&'static str]>,
        report: &dyn Fn(Event),
    ) -> Result<PathBuf> {
        let is_whole = |root: &Path| {
            needs(root).is_ok_and(|names| names.iter().all(|name| root.join(name).exists()))
                && folder::network(root, component).is_ok()
        };
        let download = |snapshot: &Snapshot| {
            snapshot.download("config.json")?;
            needs(&snapshot.folder())?
                .iter()
                .try_for_each(|name| snapshot.download(name).map(drop))?;
            snapshot.download_network("", component.library)
        };
        self.fetch(id, (&["config.json"], "a model"), is_whole, report, download)
    }

    pub fn fetch_file(&self, id: &str, name: &str, report: &dyn Fn(Event)) -> Result<PathBuf> {
        let marker = (&[name][..], &*format!("a repository with `{name}`"));
        let is_whole = |folder: &Path| folder.join(name).is_file();
        Ok(self
            .fetch(id, marker, is_whole, report, |snapshot| snapshot.download(name).map(drop))?
            .join(name))
    }

    /// The folder that holds a repository of the `kind` that has one of the `markers`. A whole copy in
    /// the cache is used without asking the hub, so that a run always resumes on the weights that
    /// it began with.
    fn fetch(
        &self,
        id: &str,
        (markers, kind): (&[&str], &str),
        is_whole: impl Fn(&Path) -> bool,
        report: &dyn Fn(Event),
        download: impl FnOnce(&Snapshot) -> Result,
    ) -> Result<PathBuf> {
        let repository = Repository::of(id);
        let root = self.cache.join(repository.folder_name());
        let reference = root.join("refs").join(repository.revision);
        let known = match is_commit(repository.revision) {
            true => Some(repository.revision.to_ascii_lowercase()),
            false => read_reference(&reference)?,
        };
        let folder = known.map(|commit| snapshot::folder(&root, &commit));
        if let Some(folder) = folder.filter(|folder| is_whole(folder)) {
            return Ok(folder);
        }
        if self.offline {
            return Err(Error::input(
                format!("`{id}` is neither a path nor in the Hugging Face cache"),
                "check the path, or unset HF_HUB_OFFLINE",
            ));
        }

        let client = Client::from_environment(repository, report)?;
        let absent = || {
            Error::input(
                format!("`{id}` is neither a path nor {kind} on Hugging Face"),
                "check its spelling",
            )
        };
        client.heeding_cancel(|| {
            let mut heads = markers.iter().map(|marker| client.head(repository.revision, marker));
            let commit = heads.find_map(Result::transpose).ok_or_else(absent)??.commit;
            let snapshot = Snapshot { client: &client, root: &root, commit: &commit };
            download(&snapshot)?;
            if !is_commit(repository.revision) {
                create_parent(&reference)?;
                files::write(&reference, commit.as_bytes())?;
            }
            Ok(snapshot.folder())
        })
    }
}

/// The commit that a branch or a tag had when it was last fetched.
fn read_reference(path: &Path) -> Result<Option<String>> {
    // `refs/pr` is a folder once `refs/pr/1` has been fetched.
    if !path.exists() || path.is_dir() {
        return Ok(None);
    }
    let bytes = files::read_plain(path, MAX_REFERENCE_BYTES)?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    Ok(Some(text.trim().to_owned()).filter(|commit| client::is_file_name(commit)))
}

fn create_parent(path: &Path) -> Result {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| Error::writing(path, error))
}
