//! The folders that the user named, outside which nothing is read or written.

use std::path::{self, Component, Path, PathBuf};

use oxhttp::model::StatusCode;
use walkdir::WalkDir;

use super::http::{Answer, Refusal};
use crate::checkpoint::hub;
use crate::config::{TrainConfig, spelling, walk};
use crate::data::depth;
use crate::error::{Error, Result};
use crate::files;

#[derive(Clone)]
pub struct Folders(Vec<Folder>);

#[derive(Clone)]
struct Folder {
    shown: PathBuf,
    /// With no links in it. On Windows it is spelled as people do not.
    real: PathBuf,
}

impl Folders {
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| {
            let real = path.canonicalize().map_err(|error| Error::reading(path, &error))?;
            if !real.is_dir() {
                return Err(Error::file(path, "is a file", "name the folder that holds it"));
            }
            let plain = path::absolute(path).ok().filter(|_| cfg!(windows));
            Ok(Folder { shown: plain.unwrap_or(real.clone()), real })
        };
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn all(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|own| &*own.shown)
    }

    /// Where relative paths start, and new files go unless told otherwise.
    pub fn first(&self) -> &Path {
        &self.0[0].shown
    }

    /// The whole form of `path`, which need not exist, if it lies inside with its links followed.
    pub fn confine(&self, path: impl AsRef<Path>) -> Answer<PathBuf> {
        let whole = self.first().join(path);
        if self.holds(&whole) {
            return Ok(whole.components().collect());
        }
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            format!("`{}` leads outside the folders that this server may use", whole.display()),
            "start it again with that folder too: `lorakiln serve DIR DIR`",
        ))
    }

    /// The same for a file, or for a folder with every link in it.
    pub fn confine_all(&self, path: impl AsRef<Path>) -> Answer<PathBuf> {
        let whole = self.confine(path)?;
        let mut entries = WalkDir::new(&whole).follow_links(true).min_depth(1).into_iter();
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
            }
        }
        Ok(whole)
    }

    /// Demands that the model of a run that was started in `folder` lie inside.
    pub fn confine_model(&self, config: &TrainConfig, folder: &Path) -> Answer<()> {
        let is_id = |path: &Path| {
            hub::id(path).is_some() && path.iter().take(1).all(|owner| !folder.join(owner).exists())
        };
        let parts = config.model_options.files().into_iter().chain([config.model.clone()]);
        parts.filter(|path| !is_id(path)).try_for_each(|path| self.confine_setting(folder, &path))
    }

    /// Demands the same of all that it reads and writes.
    pub fn confine_run(&self, config: &TrainConfig, folder: &Path) -> Answer<()> {
        let beside = ["-samples", ".journal", ".state", ".lock", ".lorakiln.toml"];
        let beside = beside.map(|ending| files::beside(&config.out, ending));
        let pictures = config.all_pictures();
        for (own, list) in
            pictures.iter().filter_map(|own| Some((own, folder.join(own.depth.as_ref()?))))
        {
            if self.confine(&list)?.is_file() {
                let pairs = depth::pairs(&list, &folder.join(&own.folder))?;
                pairs
                    .into_iter()
                    .flat_map(<[_; 2]>::from)
                    .try_for_each(|path| self.confine(path).map(drop))?;
            }
        }
        self.confine_model(config, folder)?;
        // Only the model's own may be Hugging Face ids. The class pictures' folder may be implied.
        let rest = TrainConfig {
            model: PathBuf::new(),
            model_options: Default::default(),
            folders: pictures,
            ..config.clone()
        };
        walk::paths(&rest)
            .iter()
            .chain(&beside)
            .try_for_each(|path| self.confine_setting(folder, path))
    }

    fn confine_setting(&self, folder: &Path, path: &Path) -> Answer<()> {
        // What is not named yet is refused elsewhere, and is not the whole folder.
        if path == Path::new("") {
            return Ok(());
        }
        // Reading a config mends its paths, and the mended one might lead elsewhere.
        if path.to_str().is_some_and(|text| spelling::path(text) != path) {
            let cause = "has backslashes, quotes or spaces where a config cannot keep them";
            return Err(Error::file(path, cause, "choose a plainer name").into());
        }
        self.confine_all(folder.join(path)).map(drop)
    }

    pub fn holds(&self, whole: &Path) -> bool {
        // Merely looking at a network path would have Windows call that computer.
        let is_on_a_drive = |own: &Folder| {
            [&own.shown, &own.real]
                .iter()
                .any(|own| own.components().next() == whole.components().next())
        };
        if !self.0.iter().any(is_on_a_drive) {
            return false;
        }
        let Some(existing) = whole.ancestors().find(|own| own.symlink_metadata().is_ok()) else {
            return false;
        };
        let mut rest = whole.components().skip(existing.components().count());
        rest.all(|part| matches!(part, Component::Normal(_)))
            && existing
                .canonicalize()
                .is_ok_and(|real| self.0.iter().any(|own| real.starts_with(&own.real)))
    }
}
