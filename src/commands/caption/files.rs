//! Which pictures need a caption, where it goes, and where the one that it replaces is kept.
//!
//! With `--overwrite`, each old caption moves into a folder under [`OLD`] beside it, which is named for
//! the command's settings until the command has finished. A picture that had none gets an empty file
//! there. So the same command again can tell which pictures it has done.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use crate::config::TrainConfig;
use crate::data::{Item, LeftOut, Listing, Reader, Tally, caption, fold};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::{files, system};

/// It is hidden, so that no trainer reads it.
pub const OLD: &str = ".old-captions";
const UNFINISHED: &str = "unfinished-";

/// A picture that is to be captioned.
pub struct Wanted {
    pub item: Item,
    target: PathBuf,
    /// The file that its caption is read from now.
    current: Option<PathBuf>,
}

pub struct Captions {
    /// The name of the folders of old captions while they are being filled. `None` replaces nothing.
    unfinished: Option<String>,
    /// Those that hold the pictures.
    folders: BTreeSet<PathBuf>,
    /// The pictures that keep the caption that they have.
    kept: usize,
}

impl Captions {
    /// The pictures that `train` would find in `folder` and that have no caption. With a `recipe`
    /// to overwrite by, also those that have one that it did not write.
    pub fn find(
        folder: &Path,
        recipe: Option<&str>,
        report: &dyn Fn(Event),
    ) -> Result<(Self, Vec<Wanted>)> {
        if folder.is_file() {
            let remedy = "give the folder that holds the pictures; unpack a zip file first";
            return Err(Error::file(folder, "is not a folder", remedy));
        }
        let config = &TrainConfig::new("", folder, "");
        let left_out = LeftOut::new(report);
        let reader =
            Reader { config, report: &|_| (), skip: &|path, flaw| left_out.add(path, flaw) };
        let pictures = reader.scan_captions(Listing::all(config)?.remove(0))?;

        let stem = |item: &Item| fold(files::beside(&item.path, "").as_os_str());
        let mut stems = HashMap::<_, usize>::new();
        pictures.iter().for_each(|(item, _)| *stems.entry(stem(item)).or_default() += 1);
        let mut captions = Self {
            unfinished: recipe.map(|recipe| {
                format!("{UNFINISHED}{}", &blake3::hash(recipe.as_bytes()).to_hex()[..12])
            }),
            folders: pictures.iter().map(|(item, _)| files::folder(&item.path).into()).collect(),
            kept: 0,
        };
        let mut wanted = Vec::new();
        let mut namesakes = Tally::default();
        for (item, existing) in pictures {
            let is_namesake = stems[&stem(&item)] > 1;
            let target = match is_namesake {
                true => item.path.with_added_extension("txt"),
                false => item.path.with_extension("txt"),
            };
            let is_done = captions.old_place(&target).is_none_or(|old| is_there(&old));
            if existing.has_text && is_done {
                captions.kept += 1;
                continue;
            }
            namesakes.count_if(is_namesake, &item.path);
            wanted.push(Wanted { item, target, current: existing.file });
        }
        let remedy = ", so each caption's name keeps the picture's ending, as in `a.png.txt`";
        namesakes.report("pictures share a name with another", remedy, report);

        // A folder that cannot be written should not cost a download first.
        let mut probed = BTreeSet::new();
        let mut targets = wanted.iter().map(|wanted| &wanted.target);
        targets.try_for_each(|target| match probed.insert(files::folder(target)) {
            true => files::check_writable(target, &[]),
            false => Ok(()),
        })?;
        Ok((captions, wanted))
    }

    /// Returns false, and writes nothing, where that would replace a caption that it may not.
    pub fn write(&self, wanted: &Wanted, caption: &str) -> Result<bool> {
        let Wanted { target, current, .. } = wanted;
        let present =
            BTreeSet::from_iter(current.iter().chain([target]).filter(|file| is_there(file)));
        let has_text =
            |file: &&PathBuf| !caption::read(file).is_ok_and(|(text, _)| text.is_empty());
        if self.unfinished.is_none() && present.iter().any(has_text) {
            return Ok(false);
        }
        for file in present {
            // On a disk that ignores case, the two may be one file.
            if !is_there(file) {
                continue;
            }
            match self.old_place(file).filter(|_| has_text(&file)) {
                Some(old) => keep(file, &old)?,
                // An empty file of another name could be read in place of the new one.
                None => fs::remove_file(file).map_err(|error| Error::writing(file, error))?,
            }
        }
        if let Some(old) = self.old_place(target).filter(|old| !is_there(old)) {
            create_folder_of(&old)?;
            files::write(&old, b"")?;
        }
        files::write(target, format!("{caption}\n").as_bytes()).map(|()| true)
    }

    /// Closes what a stopped command with other settings has left, as its captions now count as old.
    pub fn begin(&self, report: &dyn Fn(Event)) -> Result {
        let Some(own) = &self.unfinished else { return Ok(()) };
        let is_left = |entry: &DirEntry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(UNFINISHED) && name != own)
        };
        let entries =
            self.folders.iter().flat_map(|folder| fs::read_dir(folder.join(OLD))).flatten();
        let left = Vec::from_iter(entries.flatten().filter(is_left).map(|entry| entry.path()));
        left.iter().try_for_each(|folder| close(folder, report))
    }

    /// Returns how many pictures have kept their captions.
    pub fn finish(self, report: &dyn Fn(Event)) -> Result<usize> {
        if let Some(own) = &self.unfinished {
            self.folders
                .iter()
                .try_for_each(|folder| close(&folder.join(OLD).join(own), report))?;
        }
        Ok(self.kept)
    }

    /// Where `file` is kept once it is replaced.
    fn old_place(&self, file: &Path) -> Option<PathBuf> {
        Some(files::folder(file).join(OLD).join(self.unfinished.as_ref()?).join(file.file_name()?))
    }
}

/// Takes the empty files out of a folder of old captions, if it is there, and gives it the next number.
fn close(folder: &Path, report: &dyn Fn(Event)) -> Result {
    let Ok(entries) = fs::read_dir(folder) else { return Ok(()) };
    let is_empty =
        |entry: &DirEntry| entry.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
    for mark in entries.flatten().filter(is_empty).map(|entry| entry.path()) {
        fs::remove_file(&mark).map_err(|error| Error::writing(&mark, error))?;
    }
    // Only an empty folder can be removed so.
    if fs::remove_dir(folder).is_ok() {
        fs::remove_dir(files::folder(folder)).ok();
        return Ok(());
    }
    let mut numbered = (1..).map(|number: usize| folder.with_file_name(number.to_string()));
    let free = numbered.find(|path| !is_there(path)).expect("numbers do not run out");
    system::rename(folder, &free).map_err(|error| Error::writing(&free, error))?;
    report(Event::notice(format!("the old captions are in `{}`", free.display())));
    Ok(())
}

/// A link that leads nowhere counts.
fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn keep(file: &Path, old: &Path) -> Result {
    create_folder_of(old)?;
    if is_there(old) {
        files::set_aside(old)?;
    }
    system::rename(file, old).map_err(|error| Error::writing(old, error))
}

fn create_folder_of(path: &Path) -> Result {
    let folder = files::folder(path);
    fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))
}
