//! Which of a commit's files are fetched, and their places in the cache.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::client::Client;
use super::{blob, create_parent};
use crate::checkpoint::gather::Given;
use crate::containers::{Component, INDEX, Library, MODULAR_INDEX, SCHEDULER, folder, variants};
use crate::error::{Error, Result};
use crate::families::{FAMILIES, detect};

/// The usual variants, with f16 first because it is half the download.
const PREFERRED: [&str; 4] = ["fp16", "", "bf16", "fp32"];

/// One commit of one repository.
pub struct Snapshot<'a> {
    pub client: &'a Client<'a>,
    /// The repository's folder in the cache.
    pub root: &'a Path,
    pub commit: &'a str,
}

pub fn folder(root: &Path, commit: &str) -> PathBuf {
    root.join("snapshots").join(commit)
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        folder(self.root, self.commit)
    }

    pub fn download_model(&self, given: &[Given]) -> Result {
        let small = [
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
        if !self.download(INDEX)? {
            self.download(MODULAR_INDEX)?;
        }
        small.into_iter().try_for_each(|name| self.download(name).map(drop))?;
        let denoisers: BTreeSet<_> =
            FAMILIES.iter().map(|family| family.denoiser.subfolder).collect();
        denoisers
            .iter()
            .try_for_each(|name| self.download(&format!("{name}/config.json")).map(drop))?;

        // An unsupported model is refused before its gigabytes are fetched.
        let (architecture, _) = detect::from_configs(&self.folder())?;
        let mut others = architecture.family().other_files.iter();
        others.try_for_each(|name| self.download(name).map(drop))?;
        let is_given =
            |component: &Component| given.iter().any(|(flag, _)| component.flag == Some(flag));
        let mut wanted = architecture.preset.components().filter(|component| !is_given(component));
        wanted.try_for_each(|component| {
            self.download_network(&format!("{}/", component.subfolder), component.library)
        })
    }

    /// `within` is empty, or a subfolder and its slash.
    pub fn download_network(&self, within: &str, library: Library) -> Result {
        self.download(&format!("{within}config.json"))?;
        if self.download_weights(within, variants::names(library, &PREFERRED))? {
            return Ok(());
        }
        let all = self.client.list(self.commit)?;
        let files = all.iter().filter_map(|name| Some(name.strip_prefix(within)?.to_owned()));
        let files = Vec::from_iter(files);
        match variants::unusual(library, &files)[..] {
            [first, second, ..] => Err(Error::input(
                format!(
                    "`{}` has only unusual variants of its weights, such as `{first}` and `{second}`",
                    self.client.repository.id
                ),
                "download the one that you want, and give its folder",
            )),
            // With none, opening the folder says that it holds no weights.
            ref only => self.download_weights(within, variants::names(library, only)).map(drop),
        }
    }

    /// Fetches the first of `names` that the repository has whole, and says whether there was one.
    fn download_weights(&self, within: &str, mut names: Vec<String>) -> Result<bool> {
        let folder = self.folder().join(within);
        let is_here = |name: &String| folder.join(name).exists();
        // An index may be here without any of its shards.
        let is_begun = |name: &String| match variants::is_index(name) {
            true => folder::shards(&folder.join(name)).is_ok_and(|all| all.iter().any(is_here)),
            false => is_here(name),
        };
        names.sort_by_cached_key(|name| !is_begun(name));
        'names: for name in names {
            if !self.download(&format!("{within}{name}"))? {
                continue;
            }
            if variants::is_index(&name) {
                for shard in folder::shards(&folder.join(name))? {
                    if !self.download(&format!("{within}{shard}"))? {
                        continue 'names;
                    }
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Whether the repository has the file, which is then in the snapshot.
    pub fn download(&self, name: &str) -> Result<bool> {
        let path = self.folder().join(name);
        if path.exists() {
            return Ok(true);
        }
        let Some(remote) = self.client.head(self.commit, name)? else { return Ok(false) };
        let blob = self.root.join("blobs").join(&remote.etag);
        if !blob.exists() {
            blob::download(self.client, self.commit, name, &remote, &blob)?;
        }
        create_parent(&path)?;
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(
            format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), remote.etag),
            &path,
        );
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, &path);
        // The link may be there already, from another process or from before its blob was deleted.
        if linked.is_err() && !path.exists() {
            fs::rename(&blob, &path).map_err(|error| Error::writing(&path, error))?;
        }
        Ok(true)
    }
}
