//! The folders that the user named, outside which nothing is read or written.

use std::collections::BTreeSet;
use std::path::{self, Component, Path, PathBuf};

use oxhttp::model::StatusCode;
use walkdir::WalkDir;

use super::http::{HttpResult, Refusal};
use crate::checkpoint::hub;
use crate::config::{Pictures, Samples, TrainConfig, spelling, walk};
use crate::data::{depth, is_list, named_files};
use crate::error::{Error, Result};
use crate::files;
use crate::files::run::{ENDINGS, RunFiles};

#[derive(Clone)]
pub struct Folders(Vec<Folder>);

#[derive(Clone)]
struct Folder {
    shown: PathBuf,
    /// The canonical path, with no links in it. On Windows it starts with `\\?\`.
    real: PathBuf,
}

impl Folders {
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| {
            let real = path.canonicalize().map_err(|error| Error::reading(path, &error))?;
            if !real.is_dir() {
                return Err(Error::file(path, "is a file", "name the folder that holds it"));
            }
            let absolute = path::absolute(path).ok().filter(|_| cfg!(windows));
            Ok(Folder { shown: absolute.unwrap_or(real.clone()), real })
        };
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn all(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|folder| &*folder.shown)
    }

    /// Where relative paths start, and new files go unless told otherwise.
    pub fn first(&self) -> &Path {
        &self.0[0].shown
    }

    /// `path` made absolute, if it lies inside once its links are followed. It need not exist.
    pub fn confine(&self, path: impl AsRef<Path>) -> HttpResult<PathBuf> {
        let absolute = self.first().join(path);
        if self.holds(&absolute) {
            return Ok(absolute.components().collect());
        }
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            format!("`{}` leads outside the folders that this server may use", absolute.display()),
            "start it again with that folder too: `lorakiln serve DIR DIR`",
        ))
    }

    /// The same for a file, or for a folder with every link in it.
    pub fn confine_all(&self, path: impl AsRef<Path>) -> HttpResult<PathBuf> {
        let absolute = self.confine(path)?;
        let mut entries = WalkDir::new(&absolute).follow_links(true).min_depth(1).into_iter();
        let mut links = files::LinkVisits::default();
        while let Some(entry) = entries.next() {
            // Whoever reads the folder names what cannot be read.
            let Ok(entry) = entry else { continue };
            if entry.path_is_symlink() {
                self.confine(entry.path())?;
            }
            // No reader goes into these, and a clone's `.git` may be vast.
            if entry.file_type().is_dir() && entry.file_name().as_encoded_bytes().starts_with(b".")
            {
                entries.skip_current_dir();
            } else {
                links.count(&entry)?;
            }
        }
        Ok(absolute)
    }

    /// Does `work`, which may then read no file outside.
    pub fn guarding<T>(&self, work: impl FnOnce() -> T) -> T {
        let folders = self.clone();
        let guard = move |path: &Path| {
            let absolute = path::absolute(path).map_err(|error| Error::reading(path, &error))?;
            folders.confine(absolute).map(drop).map_err(|refusal| refusal.error)
        };
        files::guarding(guard, work)
    }

    /// Whether a command that runs in `folder` takes `path` for a name on Hugging Face.
    pub fn is_hub_id(path: &Path, folder: &Path) -> bool {
        (hub::id(path).is_some() || hub::file_id(path).is_some())
            && path.iter().take(1).all(|owner| !folder.join(owner).exists())
    }

    /// `config` as it reads from any working folder, given that its paths start in `folder`.
    pub fn absolute(config: &TrainConfig, folder: &Path) -> TrainConfig {
        let joined = |path: PathBuf| if path == Path::new("") { path } else { folder.join(path) };
        let mut absolute = walk::with_paths(config, joined);
        // Only weights can be on Hugging Face. Any other path of that form is a folder to be made.
        let weights = walk::with_paths(config, |path| match Self::is_hub_id(&path, folder) {
            true => path,
            false => joined(path),
        });
        absolute.model = weights.model;
        absolute.model_options = weights.model_options;
        absolute.base_loras = weights.base_loras;
        absolute.samples.score_model = weights.samples.score_model;
        absolute
    }

    /// Checks that all that a run's samples are drawn from lies inside.
    pub fn confine_drawing(&self, config: &TrainConfig, folder: &Path) -> HttpResult<()> {
        self.confine_model(config, folder)?;
        let loras = config.base_loras.iter().filter(|_| config.samples.with_base_loras);
        let references = config.samples.prompts.iter().flat_map(|sample| &sample.references);
        let mut paths = loras.map(|lora| &lora.file).chain(references);
        paths.try_for_each(|path| self.confine_setting(folder, path))
    }

    /// Checks that the model of a run that was started in `folder` lies inside.
    fn confine_model(&self, config: &TrainConfig, folder: &Path) -> HttpResult<()> {
        let is_id = |path: &Path| Self::is_hub_id(path, folder);
        let parts = config.model_options.files().into_iter().chain([config.model.clone()]);
        let parts = parts.chain(config.samples.score_model.clone());
        parts.filter(|path| !is_id(path)).try_for_each(|path| self.confine_setting(folder, &path))
    }

    /// Checks the same of all that the run reads and writes.
    pub fn confine_run(&self, config: &TrainConfig, folder: &Path) -> HttpResult<()> {
        let outputs = RunFiles::of(&folder.join(&config.out));
        let is_named = config.out != Path::new("");
        let beside = ENDINGS.into_iter().filter(|_| is_named).map(|ending| outputs.with(ending));
        let pictures = config.all_pictures();
        for options in &pictures {
            self.confine_rows(options, folder)?;
            let Some(depth) = &options.depth else { continue };
            let list = folder.join(depth);
            if self.confine(&list)?.is_file() {
                for (picture, depth_map) in depth::pairs(&list, &folder.join(&options.folder))? {
                    self.confine(picture)?;
                    self.confine(depth_map)?;
                }
            }
        }
        self.confine_model(config, folder)?;

        // Only the models' paths may be Hugging Face ids. The class pictures' folder may be implied.
        let rest = TrainConfig {
            model: PathBuf::new(),
            model_options: Default::default(),
            samples: Samples { score_model: None, ..config.samples.clone() },
            folders: pictures,
            ..config.clone()
        };
        // Each folder is walked for links, so one that is named twice is taken once.
        let paths: BTreeSet<_> = walk::paths(&rest).into_iter().chain(beside).collect();
        paths.iter().try_for_each(|path| self.confine_setting(folder, path))
    }

    /// A list of pictures, and a metadata file, name files that may lie anywhere.
    fn confine_rows(&self, options: &Pictures, folder: &Path) -> HttpResult<()> {
        let data = self.confine(folder.join(&options.folder))?;
        let metadata = options.metadata.as_ref().map(|file| self.confine(folder.join(file)));
        let paths = match metadata.transpose()?.filter(|file| file.is_file()) {
            _ if is_list(&data) => named_files(&data, files::folder(&data), folder, true)?,
            Some(file) => named_files(&file, &data, folder, false)?,
            None => Vec::new(),
        };
        paths.iter().try_for_each(|path| self.confine(path).map(drop))
    }

    fn confine_setting(&self, folder: &Path, path: &Path) -> HttpResult<()> {
        // An empty path is a setting not yet given. It is refused elsewhere, and does not mean `folder`.
        if path == Path::new("") {
            return Ok(());
        }
        // Reading a config normalizes its paths, and the normalized one might lead elsewhere.
        if path.to_str().is_some_and(|text| spelling::path(text) != path) {
            let cause = "has backslashes, quotes or spaces where a config cannot keep them";
            return Err(Error::file(path, cause, "choose a plainer name").into());
        }
        self.confine_all(folder.join(path)).map(drop)
    }

    pub fn holds(&self, absolute: &Path) -> bool {
        // Merely looking at a network path would have Windows call that computer.
        let drive = absolute.components().next();
        let is_on_drive = |folder: &Folder| {
            folder.shown.components().next() == drive || folder.real.components().next() == drive
        };
        if !self.0.iter().any(is_on_drive) {
            return false;
        }

        let Some(existing) = absolute.ancestors().find(|path| path.symlink_metadata().is_ok())
        else {
            return false;
        };
        let mut rest = absolute.components().skip(existing.components().count());
        rest.all(|part| matches!(part, Component::Normal(_)))
            && existing
                .canonicalize()
                .is_ok_and(|real| self.0.iter().any(|folder| real.starts_with(&folder.real)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_list_of_pictures_cannot_lead_outside() {
        let root = tempfile::tempdir().unwrap();
        let served = root.path().join("served");
        fs::create_dir(&served).unwrap();
        let folders = Folders::new(std::slice::from_ref(&served)).unwrap();
        let config = TrainConfig::new("", "list.jsonl", "");
        let status = |picture: &str, reference: &str| {
            let row = serde_json::json!({"image_path": picture, "control_path": reference});
            fs::write(served.join("list.jsonl"), row.to_string()).unwrap();
            folders.confine_run(&config, folders.first()).err().map(|refusal| refusal.status)
        };
        assert_eq!(status("a.png", "before/a.png"), None);
        assert_eq!(status("../a.png", "before/a.png"), Some(StatusCode::FORBIDDEN));
        assert_eq!(status("a.png", "../a.png"), Some(StatusCode::FORBIDDEN));
    }
}
