//! Fetches models and their parts from Hugging Face into the cache that its own clients use.
//!
//! The `hf-hub` crate is not used: its blocking client trusts only bundled certificates, which
//! fails behind company proxies, and its newer one brings an async runtime.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::gather::{self, Given};
use crate::autograd::Part;
use crate::containers::{Component, SCHEDULER, folder};
use crate::error::{Error, Result};
use crate::event::{Event, Unit};
use crate::families::{FAMILIES, detect};
use crate::{cancel, files};

/// `name` as a repository's id, if it has that form and does not look like a path.
pub fn id(name: &Path) -> Option<&str> {
    let (owner, repository) = name.to_str()?.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = [".safetensors", ".ckpt", ".gguf", ".bin", ".pt", ".sft", ".json"]
        .iter()
        .any(|ending| repository.ends_with(ending));
    name.to_str()
        .filter(|_| is_word(owner) && is_word(repository) && !is_file && !Path::new(owner).exists())
}

/// The folder of the diffusers model `id`, if all of it is in the cache. The hub is not asked.
pub fn cached(id: &str) -> Option<PathBuf> {
    Hub::offline().fetch_model(id, &[], &|_| ()).ok()
}

pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    agent: ureq::Agent,
}

/// One revision of one repository.
struct Snapshot<'a> {
    hub: &'a Hub,
    id: &'a str,
    root: PathBuf,
    commit: String,
    report: &'a dyn Fn(Event),
}

/// What the hub says of a file.
struct Remote {
    commit: String,
    /// For a large file, its SHA-256.
    etag: String,
}

impl Hub {
    pub fn from_environment() -> Self {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let caches = variable("XDG_CACHE_HOME")
            .map_or_else(|| dirs::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
        let home = variable("HF_HOME").map_or_else(|| caches.join("huggingface"), PathBuf::from);
        #[expect(deprecated, reason = "its successor needs CMake and NASM to build for Windows")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .user_agent(concat!("lorakiln/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(Duration::from_secs(5)))
            .timeout_connect(Some(Duration::from_secs(5)));
        Self {
            endpoint: variable("HF_ENDPOINT")
                .unwrap_or("https://huggingface.co".into())
                .trim_end_matches('/')
                .into(),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            token: variable("HF_TOKEN")
                .or_else(|| Some(fs::read_to_string(home.join("token")).ok()?.trim().into())),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())),
            agent: agent.build().into(),
        }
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
        let is_whole = |folder: &Path| gather::read(folder, given).is_ok();
        self.fetch(id, ("model_index.json", "a diffusers model"), is_whole, report, |snapshot| {
            snapshot.download_model(given)
        })
    }

    /// The folder of a repository that is one network, such as a VAE.
    pub fn fetch_network(
        &self,
        id: &str,
        component: &'static Component,
        report: &dyn Fn(Event),
    ) -> Result<PathBuf> {
        let is_whole = |folder: &Path| folder::network(folder, component).is_ok();
        self.fetch(id, ("config.json", "a single network"), is_whole, report, |snapshot| {
            snapshot.download_network("", component.part)
        })
    }

    pub fn fetch_file(&self, id: &str, name: &str, report: &dyn Fn(Event)) -> Result<PathBuf> {
        let marker = (name, &*format!("a repository with `{name}`"));
        let is_whole = |folder: &Path| folder.join(name).is_file();
        Ok(self
            .fetch(id, marker, is_whole, report, |snapshot| snapshot.download(name).map(drop))?
            .join(name))
    }

    /// The folder that holds a repository of the `kind` that has the file `marker`. A whole copy in
    /// the cache is used without asking the hub, so that a run always resumes on the weights that
    /// it began with.
    fn fetch(
        &self,
        id: &str,
        (marker, kind): (&str, &str),
        is_whole: impl Fn(&Path) -> bool,
        report: &dyn Fn(Event),
        download: impl FnOnce(&Snapshot) -> Result,
    ) -> Result<PathBuf> {
        let root = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let reference = root.join("refs/main");
        let commit = fs::read_to_string(&reference).unwrap_or_default().trim().to_owned();
        let mut snapshot = Snapshot { hub: self, id, root, commit, report };
        if is_whole(&snapshot.folder()) {
            return Ok(snapshot.folder());
        }
        if self.offline {
            return Err(Error::input(
                format!("`{id}` is neither a path nor in the Hugging Face cache"),
                "check the path, or unset HF_HUB_OFFLINE",
            ));
        }
        snapshot.commit = "main".into();
        let absent = || {
            Error::input(
                format!("`{id}` is neither a path nor {kind} on Hugging Face"),
                "check its spelling",
            )
        };
        snapshot.commit = snapshot.head(marker)?.ok_or_else(absent)?.commit;
        download(&snapshot)?;
        create_parent(&reference)?;
        files::write(&reference, snapshot.commit.as_bytes())?;
        Ok(snapshot.folder())
    }
}

impl Snapshot<'_> {
    fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    fn download_model(&self, given: &[Given]) -> Result {
        let small = [
            "model_index.json",
            SCHEDULER,
            "vae/config.json",
            "tokenizer/vocab.json",
            "tokenizer/merges.txt",
            "tokenizer/tokenizer.json",
            "tokenizer_2/tokenizer.json",
            // Only a full fine-tune's copy needs these.
            "tokenizer/tokenizer_config.json",
            "tokenizer/special_tokens_map.json",
            "tokenizer_2/vocab.json",
            "tokenizer_2/merges.txt",
            "tokenizer_2/tokenizer_config.json",
            "tokenizer_2/special_tokens_map.json",
        ];
        small.into_iter().try_for_each(|name| self.download(name).map(drop))?;
        let denoisers: BTreeSet<_> =
            FAMILIES.iter().map(|family| family.denoiser.subfolder).collect();
        denoisers
            .iter()
            .try_for_each(|name| self.download(&format!("{name}/config.json")).map(drop))?;

        // An unsupported model is refused before its gigabytes are fetched.
        let (architecture, _) = detect::from_configs(&self.folder())?;
        let is_given =
            |component: &Component| given.iter().any(|(flag, _)| component.flag == Some(flag));
        let mut wanted = architecture.preset.components().filter(|component| !is_given(component));
        wanted.try_for_each(|component| {
            self.download_network(&format!("{}/", component.subfolder), component.part)
        })
    }

    /// `within` is empty, or a subfolder and its slash.
    fn download_network(&self, within: &str, part: Part) -> Result {
        self.download(&format!("{within}config.json"))?;
        let mut names: Vec<_> =
            folder::weight_names(part).iter().map(|name| format!("{within}{name}")).collect();
        // What is here already comes first, then f16, which is half the download, and a pickle last.
        names.reverse();
        names.sort_by_key(|name| (!self.folder().join(name).exists(), name.ends_with(".bin")));
        for name in names {
            if !self.download(&name)? {
                continue;
            }
            if name.ends_with(".json") {
                let shards = folder::shards(&self.folder().join(name))?;
                shards
                    .iter()
                    .try_for_each(|shard| self.download(&format!("{within}{shard}")).map(drop))?;
            }
            break;
        }
        Ok(())
    }

    /// Whether the repository has the file, which is then in the snapshot.
    fn download(&self, name: &str) -> Result<bool> {
        let path = self.folder().join(name);
        if path.exists() {
            return Ok(true);
        }
        let Some(Remote { etag, .. }) = self.head(name)? else { return Ok(false) };
        let blob = self.root.join("blobs").join(&etag);
        if !blob.exists() {
            self.download_blob(name, &etag, &blob)?;
        }
        create_parent(&path)?;
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(
            format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1)),
            &path,
        );
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, &path);
        linked
            .or_else(|_| fs::rename(&blob, &path))
            .map_err(|error| Error::writing(&path, error))?;
        Ok(true)
    }

    fn download_blob(&self, name: &str, etag: &str, blob: &Path) -> Result {
        let partial = blob.with_extension("incomplete");
        let unwritable = |error: io::Error| Error::writing(&partial, error);
        create_parent(&partial)?;
        let mut file = File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(&partial)
            .map_err(unwritable)?;
        file.lock().map_err(unwritable)?;
        if blob.exists() {
            return Ok(());
        }

        let mut hasher = Sha256::new();
        let mut done = io::copy(&mut file, &mut hasher).map_err(unwritable)?;
        let request = self
            .authorize(self.hub.agent.get(self.url(name)))
            .header("Range", format!("bytes={done}-"));
        let response = request.call().map_err(|error| self.unreachable(error))?;
        match response.status().as_u16() {
            206 | 416 => {}
            200 => {
                file.set_len(0).map_err(unwritable)?;
                done = 0;
                hasher = Sha256::new();
            }
            status => return Err(self.refused(status)),
        }

        // 416 says that nothing was left to fetch.
        let left =
            if response.status() == 416 { Some(0) } else { response.body().content_length() };
        let total = done + left.unwrap_or(0);
        let mut body = response.into_body().into_reader().take(left.unwrap_or(u64::MAX));
        let mut buffer = vec![0; 1 << 20];
        loop {
            cancel::check()?;
            let count = body.read(&mut buffer).map_err(|error| self.unreachable(error))?;
            if count == 0 {
                break;
            }
            file.write_all(&buffer[..count]).map_err(unwritable)?;
            hasher.update(&buffer[..count]);
            done += count as u64;
            (self.report)(Event::Progress {
                task: format!("fetching {name}"),
                done,
                total: total.max(done),
                unit: Unit::Bytes,
            });
        }

        if etag.len() == 64 && format!("{:x}", hasher.finalize()) != etag {
            file.set_len(0).map_err(unwritable)?;
            return Err(Error::input(
                format!("`{name}` of `{}` arrived damaged", self.id),
                "run the command again",
            ));
        }
        crate::system::rename(&partial, blob).map_err(unwritable)
    }

    /// What the hub says of a file, or `None` if the repository lacks it.
    fn head(&self, name: &str) -> Result<Option<Remote>> {
        let mut url = self.url(name);
        // The hub redirects within itself for a renamed repository, and elsewhere for a large file.
        for _ in 0..5 {
            let request = self.authorize(self.hub.agent.head(&url)).config().max_redirects(0);
            let response = request
                .timeout_global(Some(Duration::from_secs(10)))
                .build()
                .call()
                .map_err(|error| self.unreachable(error))?;
            let header = |name: &str| {
                Some(
                    response
                        .headers()
                        .get(name)?
                        .to_str()
                        .ok()?
                        .trim_start_matches("W/")
                        .trim_matches('"'),
                )
            };
            // Both become file names.
            let hex = |name: &str| {
                header(name)
                    .filter(|text| !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit()))
                    .map(String::from)
            };
            match (response.status().as_u16(), header("location")) {
                (300..400, Some(location)) if location.starts_with('/') => {
                    url = format!("{}{location}", self.hub.endpoint)
                }
                (200..400, _) => {
                    let remote = hex("x-repo-commit").zip(hex("x-linked-etag").or(hex("etag")));
                    let (commit, etag) =
                        remote.ok_or_else(|| self.unreachable("the answer names no revision"))?;
                    return Ok(Some(Remote { commit, etag }));
                }
                (404, _) => return Ok(None),
                (status, _) => return Err(self.refused(status)),
            }
        }
        Err(self.unreachable("too many redirects"))
    }

    fn url(&self, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.hub.endpoint, self.id, self.commit)
    }

    /// ureq drops the token when it follows a redirect.
    fn authorize<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match &self.hub.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn refused(&self, status: u16) -> Error {
        if ![401, 403].contains(&status) {
            return self.unreachable(format!("HTTP status {status}"));
        }
        let message = format!(
            "`{}` is not a path, and on Hugging Face it is absent, private or gated",
            self.id
        );
        Error::input(
            message,
            "check its spelling; for a gated model, accept its terms and set HF_TOKEN to a token from huggingface.co/settings/tokens",
        )
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!(
            "`{}` is not a path, and cannot be fetched from Hugging Face: {cause}",
            self.id
        );
        Error::input(
            message,
            "check the path or the connection; a download goes on where it stopped",
        )
    }
}

fn create_parent(path: &Path) -> Result {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| Error::writing(path, error))
}
