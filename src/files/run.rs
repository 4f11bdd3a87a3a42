//! The names of the files that a run keeps beside its result.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::any_path;

pub const STATE: &str = ".state";
pub const JOURNAL: &str = ".journal";
pub const LOCK: &str = ".lock";
pub const CONFIG: &str = ".lorakiln.toml";
pub const REPORT: &str = ".report.html";
pub const SAMPLES: &str = "-samples";
/// Each of those.
pub const ENDINGS: [&str; 6] = [STATE, JOURNAL, LOCK, CONFIG, REPORT, SAMPLES];

const WEIGHTS: &str = ".safetensors";
/// Comes before a number in the names of a run whose usual ones are taken.
const SPARE: &str = ".run-";
/// Comes before the number of a run that was set aside.
const OLD: &str = ".old-";

/// A run's result, and what the names of its other files start with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunFiles {
    #[serde(with = "any_path")]
    pub out: PathBuf,
    #[serde(with = "any_path")]
    stem: PathBuf,
    /// Where its files go while their folder cannot take them.
    #[serde(with = "any_path")]
    rescue: PathBuf,
}

/// What a numbered save is named for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Number {
    Step(usize),
    Epoch(usize),
}

impl RunFiles {
    /// The files of `me.safetensors` start with `me`, and those of any other result with its whole
    /// name. Where two results would share them, the first to have printed its config keeps them.
    pub fn of(out: &Path) -> Self {
        let whole = out.with_file_name(out.file_name().unwrap_or_default());
        // The first release took any extension off, and its runs keep their files.
        let short = super::beside(out, "");
        let usual = if is_weights(out) { &short } else { &whole };
        let spares = (2..).map(|number| with(&whole, &format!("{SPARE}{number}")));

        let is_ours = |stem: &PathBuf| match owner(stem) {
            Some(owner) => owner == without_old(&name(out)),
            None => *stem == short && is_orphan(stem),
        };
        let is_legacy = is_ours(&short) && !with(usual, STATE).exists();
        // One that was taken when this run began may have been given up since.
        let ours =
            [usual.clone(), whole.clone()].into_iter().chain(spares.clone().take(1)).find(is_ours);
        let mut stems = [usual.clone(), whole.clone()].into_iter().chain(spares);
        let first_free = || stems.find(|stem| owner(stem).is_none() || is_ours(stem));
        let stem = ours.or(is_legacy.then(|| short.clone())).or_else(first_free);
        Self::new(out.into(), stem.expect("numbers do not run out"))
    }

    fn new(out: PathBuf, stem: PathBuf) -> Self {
        let folder = super::folder(&stem);
        let real = folder.canonicalize().unwrap_or(folder.into());
        let hash = super::short_hash(real.join(stem.file_name().unwrap_or_default()).as_os_str());
        let rescue = super::cache_folder().join("rescued").join(hash);
        Self { out, stem, rescue: std::path::absolute(&rescue).unwrap_or(rescue) }
    }

    /// The file that has one of the [`ENDINGS`].
    pub fn with(&self, ending: &str) -> PathBuf {
        with(&self.stem, ending)
    }

    pub fn state(&self) -> PathBuf {
        self.with(STATE)
    }

    pub fn folder(&self) -> &Path {
        super::folder(&self.stem)
    }

    /// A numbered save, which for a whole model may be a folder.
    pub fn save(&self, number: Number, is_folder: bool) -> PathBuf {
        self.with(&(number.ending() + if is_folder { "" } else { WEIGHTS }))
    }

    /// What a path in the run's folder is numbered for, if it has the name of one of its saves.
    pub fn number_of(&self, path: &Path) -> Option<Number> {
        Number::parse(self.ending_of(path.file_name()?)?)
    }

    /// Whatever has the name of a numbered save, in the order of the numbers.
    pub fn saves(&self) -> Vec<(Number, PathBuf)> {
        let paths = self.names().map(|name| self.stem.with_file_name(name));
        let mut saves =
            Vec::from_iter(paths.filter_map(|path| Some((self.number_of(&path)?, path))));
        saves.sort();
        saves
    }

    /// Whether a name in the run's folder is one of the run's, or of one that it set aside.
    pub fn includes(&self, other: &OsStr) -> bool {
        let other = without_old(&other.to_string_lossy());
        let ending = other.strip_prefix(&without_old(&name(&self.stem)));
        other == without_old(&name(&self.out))
            || ending.is_some_and(|end| ENDINGS.contains(&end) || Number::parse(end).is_some())
    }

    /// The files of a run that was set aside under this number. It is a run like any other.
    pub fn aside(&self, number: usize) -> Self {
        let stem = self.with(&format!("{OLD}{number}"));
        let ending = self.out.file_name().and_then(|name| self.ending_of(name));
        let ending = ending.filter(|ending| !ending.is_empty() || !is_weights(&self.out));
        let out = with(&stem, ending.unwrap_or(if is_weights(&self.out) { WEIGHTS } else { "" }));
        Self::new(out, stem)
    }

    /// The numbers under which anything has been set aside.
    fn aside_numbers(&self) -> BTreeSet<usize> {
        let number = |name: OsString| {
            let rest = self.ending_of(&name)?.strip_prefix(OLD)?;
            rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        self.names().filter_map(number).collect()
    }

    /// The files of each run that was set aside, the latest last.
    pub fn asides(&self) -> impl Iterator<Item = Self> {
        self.aside_numbers().into_iter().map(|number| self.aside(number))
    }

    /// The next run to be set aside. Its number is above all that are taken, so that it is never
    /// mixed with what is left of another.
    pub fn next_aside(&self) -> Self {
        let first = self.aside_numbers().last().map_or(1, |last| last.saturating_add(1));
        // A disk that ignores case may have it under another spelling.
        let is_free = |aside: &Self| {
            !aside.out.exists() && ENDINGS.iter().all(|ending| !aside.with(ending).exists())
        };
        (first..=usize::MAX)
            .chain(1..)
            .map(|number| self.aside(number))
            .find(is_free)
            .expect("numbers do not run out")
    }

    /// The same names in the run's rescue folder, which may not exist.
    pub fn rescued(&self) -> Self {
        let moved = |path: &Path| self.rescue.join(path.file_name().unwrap_or_default());
        Self { out: moved(&self.out), stem: moved(&self.stem), rescue: self.rescue.clone() }
    }

    fn names(&self) -> impl Iterator<Item = OsString> {
        fs::read_dir(self.folder()).into_iter().flatten().flatten().map(|entry| entry.file_name())
    }

    fn ending_of<'a>(&self, name: &'a OsStr) -> Option<&'a str> {
        let stem = self.stem.file_name()?.as_encoded_bytes();
        str::from_utf8(name.as_encoded_bytes().strip_prefix(stem)?).ok()
    }
}

impl Number {
    /// As kohya's trainer has it.
    fn ending(self) -> String {
        match self {
            Self::Step(step) => format!("-step{step:08}"),
            Self::Epoch(epoch) => format!("-{epoch:06}"),
        }
    }

    /// From all that follows the run's name.
    pub fn parse(ending: &str) -> Option<Self> {
        let ending = ending.strip_suffix(WEIGHTS).unwrap_or(ending);
        let number = match ending.strip_prefix("-step") {
            Some(digits) => Self::Step(digits.parse().ok()?),
            None => Self::Epoch(ending.strip_prefix('-')?.parse().ok()?),
        };
        // Eight digits are a date.
        (number.ending() == ending && !matches!(number, Self::Epoch(1_000_000..))).then_some(number)
    }
}

/// A name as it was before it was set aside.
pub fn without_old(name: &str) -> String {
    let mut parts = name.split(OLD);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |name, part| match part.trim_start_matches(|c: char| c.is_ascii_digit()) {
        rest if rest.len() < part.len() => name + rest,
        _ => name + OLD + part,
    })
}

/// The result that the config of `stem` names, if that result's files could start with `stem`.
fn owner(stem: &Path) -> Option<String> {
    let path = Some(with(stem, CONFIG)).filter(|path| path.is_file())?;
    let config: toml::Table = super::read_text(&path, 8 << 20).ok()?.parse().ok()?;
    let out = config.get("out")?.as_str()?.trim_end_matches(['/', '\\']);
    let out = without_old(out.rsplit(['/', '\\']).next()?);
    let stem = without_old(&name(stem));
    let is_spare = stem.starts_with(&format!("{out}{SPARE}"));
    (is_spare || stem == out || stem == name(&super::beside(Path::new(&out), ""))).then_some(out)
}

/// Whether there is a state whose config is gone, and that no result of its own name explains.
fn is_orphan(stem: &Path) -> bool {
    with(stem, STATE).exists() && !stem.exists() && !with(stem, WEIGHTS).exists()
}

fn is_weights(path: &Path) -> bool {
    super::extension(path) == WEIGHTS[1..]
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn with(stem: &Path, ending: &str) -> PathBuf {
    let mut path = stem.as_os_str().to_owned();
    path.push(ending);
    path.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state_of(folder: &Path, out: &str) -> String {
        name(&RunFiles::of(&folder.join(out)).state())
    }

    fn claim(folder: &Path, stem: &str, out: &str) {
        fs::write(folder.join(format!("{stem}{CONFIG}")), format!("out = 'a\\b/{out}'")).unwrap();
    }

    #[test]
    fn no_two_results_share_a_state() {
        let outs = ["m", "m.safetensors", "m.sft", "m.5", "m.5.safetensors", "m.run-2"];
        for first in 0..outs.len() {
            let folder = tempfile::tempdir().unwrap();
            let start = |out: &&'static str| {
                let state = state_of(folder.path(), out);
                claim(folder.path(), state.strip_suffix(STATE).unwrap(), out);
                (state, *out)
            };
            let runs = Vec::from_iter(outs.iter().cycle().skip(first).take(outs.len()).map(start));
            assert_eq!(BTreeSet::from_iter(runs.iter().map(|(state, _)| state)).len(), outs.len());
            assert!(runs.iter().all(|(state, out)| *state == state_of(folder.path(), out)));
        }
    }

    #[test]
    fn a_run_of_the_first_release_keeps_its_shortened_names() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("m-v1.state"), "").unwrap();
        assert_eq!(state_of(folder.path(), "m-v1.5"), "m-v1.state");
        claim(folder.path(), "m-v1", "m-v1.5");
        let states = ["m-v1.5", "m-v1.6"].map(|out| state_of(folder.path(), out));
        assert_eq!(states, ["m-v1.state", "m-v1.6.state"]);
    }

    #[test]
    fn a_run_that_is_set_aside_is_found_by_its_results_name() {
        let folder = tempfile::tempdir().unwrap();
        for (out, expected) in [("me.safetensors", "me.old-2.safetensors"), ("m.5", "m.5.old-2")] {
            let files = RunFiles::of(&folder.path().join(out));
            let aside = files.aside(2);
            assert_eq!(name(&aside.out), expected);
            claim(folder.path(), &name(&aside.stem), out);
            assert_eq!(RunFiles::of(&aside.out), aside);
            assert_eq!(files.next_aside(), files.aside(3));
            assert!(files.includes(aside.with(SAMPLES).file_name().unwrap()));
            assert!(!files.includes("me-2024".as_ref()) && !files.includes("me-20240101".as_ref()));
        }
    }
}
