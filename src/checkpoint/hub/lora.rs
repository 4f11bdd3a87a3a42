//! Fetches a LoRA, which is named `OWNER/NAME/FILE`, or `OWNER/NAME` if it is the only one there.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::client::Client;
use super::repository::{Repository, file_id, id, is_weights};
use super::{Hub, snapshot::Snapshot};
use crate::error::{Error, Result};
use crate::event::Event;

const ENDING: &str = ".safetensors";
/// PEFT keeps the alphas of the first in the second.
const OF_PEFT: [&str; 2] = ["adapter_model.safetensors", "adapter_config.json"];

/// `name` as a repository's id and any file in it, if it has that form and does not look like a path.
pub fn lora_id(name: &Path) -> Option<(&str, Option<&str>)> {
    if let Some(id) = id(name) {
        return Some((id, None));
    }
    file_id(name).filter(|(_, file)| is_lora(file)).map(|(id, file)| (id, Some(file)))
}

fn is_lora(file: &str) -> bool {
    file.ends_with(ENDING) && is_weights(file)
}

impl Hub {
    pub fn fetch_lora(
        &self,
        id: &str,
        file: Option<&str>,
        report: &dyn Fn(Event),
    ) -> Result<PathBuf> {
        let name = file.map_or_else(|| self.only_lora(id, report), |file| Ok(file.into()))?;
        let marker = (&[&*name][..], &*format!("a repository with `{name}`"));
        let is_whole = |folder: &Path| folder.join(&name).is_file();
        let download = |snapshot: &Snapshot| {
            if let Some(within) = name.strip_suffix(OF_PEFT[0]) {
                snapshot.download(&format!("{within}{}", OF_PEFT[1]))?;
            }
            snapshot.download(&name).map(drop)
        };
        Ok(self.fetch(id, marker, is_whole, report, download)?.join(&name))
    }

    /// The name of a repository's one LoRA. The hub is not asked if the cache has just one.
    fn only_lora(&self, id: &str, report: &dyn Fn(Event)) -> Result<String> {
        let has_one = |folder: &Path| loras_in(folder).len() == 1;
        let cached = Self::offline().fetch(id, (&[], ""), has_one, report, |_| Ok(()));
        let names = match cached {
            Ok(folder) => loras_in(&folder),
            Err(error) if self.offline => return Err(error),
            Err(_) => {
                let repository = Repository::of(id);
                let client = Client::from_environment(repository, report)?;
                let all = client.heeding_cancel(|| client.list(repository.revision))?;
                all.into_iter().filter(|name| is_lora(name)).collect()
            }
        };
        match &names[..] {
            [only] => Ok(only.clone()),
            [] => Err(Error::input(
                format!("`{id}` is neither a path nor a repository that lists a LoRA"),
                format!("check its spelling, or name the file, as `{id}/FILE{ENDING}`"),
            )),
            [.., last] => Err(Error::input(
                format!("`{id}` holds {} files of weights", names.len()),
                format!("name one, such as `{id}/{last}`"),
            )),
        }
    }
}

fn loras_in(folder: &Path) -> Vec<String> {
    let name = |entry: walkdir::DirEntry| {
        Some(entry.path().strip_prefix(folder).ok()?.to_str()?.replace('\\', "/"))
    };
    WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter_map(name)
        .filter(|name| is_lora(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lora_is_a_repository_or_a_file_in_one() {
        let read = |name: &'static str| lora_id(Path::new(name));
        assert_eq!(read("a/b"), Some(("a/b", None)));
        assert_eq!(read("a/b@v1/c/d.safetensors"), Some(("a/b@v1", Some("c/d.safetensors"))));
        for path in ["a/b.safetensors", "/a/b/c.safetensors", "a/b/../c.safetensors", "a/b/c"] {
            assert_eq!(read(path), None, "{path}");
        }
        assert_eq!(read("src/b/c.safetensors"), None);
    }
}
