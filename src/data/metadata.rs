//! Captions that are listed in one file: Hugging Face's `metadata.jsonl` and `metadata.csv`, kohya's
//! two kinds, and musubi-tuner's, which has references too.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{self, Component, Path, PathBuf};

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::byproducts::is_picture;
use super::picture::Flaw;
use super::table::{self, Row};
use crate::config::{Conventions, Pictures, spelling};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;

pub const MAX_BYTES: u64 = 1 << 30;
/// The rows that show which columns a table has.
const SAMPLE_ROWS: usize = 100;

/// The columns that name a row's picture, and those of its caption, in order of precedence.
const FILE_COLUMNS: &str = "file_name image_path image_file_name file_names image_file_names \
    images_file_names filename image file path";
const CAPTION_COLUMNS: [&str; 3] = ["text", "caption", "prompt"];
const TAGS: &str = "tags";
/// The column of a row's reference. With a number after it, as in `_0`, there may be several.
const REFERENCE: &str = "control_path";
/// What the name of another column of captions is likely to contain.
const CAPTION_WORDS: &str = "text caption prompt description sentence";
/// Words in the names of columns that hold something else.
const OTHER_WORDS: &str = "id url link source license licence author split hash sha256 md5 date \
    negative file path name names mask conditioning";

/// Captions by each picture's absolute path, which in kohya's files may lack its extension.
#[derive(Default)]
pub struct Metadata {
    /// A caption has a line for each of its alternatives.
    captions: HashMap<PathBuf, String>,
    /// The files that go with a row's picture, such as its mask.
    companions: HashSet<PathBuf>,
    /// The references of the pictures that have any.
    references: HashMap<PathBuf, Result<Vec<PathBuf>, Flaw>>,
}

/// A table, and the folder that its names are relative to.
pub struct Source<'a> {
    pub file: &'a Path,
    pub text: &'a str,
    pub folder: &'a Path,
    pub options: &'a Pictures,
    /// Whether the user has given a caption for pictures that have none.
    pub has_caption: bool,
}

type Rows<'a> = Box<dyn Iterator<Item = (u64, Result<Row, String>)> + 'a>;

impl Metadata {
    pub fn add(&mut self, source: &Source, report: &dyn Fn(Event)) -> Result {
        let Some(mut rows) = source.rows()? else {
            report(Event::notice(format!(
                "`{}` gives no captions, as it has no column `file_name`",
                source.file.display()
            )));
            return Ok(());
        };
        let sample = Vec::from_iter(rows.by_ref().take(SAMPLE_ROWS));
        let sound = Vec::from_iter(sample.iter().filter_map(|(_, row)| row.as_ref().ok()));
        let columns = source.caption_columns(&sound, report)?;

        // A spreadsheet that merely lies in the folder does not stop the run.
        let is_optional = files::extension(source.file) == "csv"
            && source.options.metadata.as_deref() != Some(source.file);
        let mut flaws = Vec::new();
        for (line, row) in sample.into_iter().chain(rows) {
            let row = row.map_err(|cause| format!("is damaged in line {line}: {cause}"));
            let added = row.and_then(|row| {
                let named = file_column(&row).ok_or(format!("names no picture in line {line}"))?;
                self.add_row(source, &row, named, &columns);
                Ok(())
            });
            match added {
                Err(flaw) if is_optional => flaws.push(flaw),
                added => added.map_err(|flaw| source.wrong(flaw))?,
            }
        }
        if let Some(first) = flaws.first() {
            let (file, count) = (source.file.display(), flaws.len());
            report(Event::notice(format!(
                "`{file}` {first}; such rows are left out, {count} in all"
            )));
        }
        Ok(())
    }

    /// `named` is the column of the row's own picture. Each row of one picture adds a line, though
    /// other trainers keep only the last.
    fn add_row(&mut self, source: &Source, row: &Row, named: &str, columns: &[String]) {
        let caption = source.caption(row, columns);
        for name in texts(&row[named]) {
            let picture = source.locate(name);
            self.add_references(&picture, source.references(row));
            let lines = self.captions.entry(picture).or_default();
            if source.options.conventions != Conventions::Lorakiln {
                lines.clear();
            } else if !lines.is_empty() && !caption.is_empty() {
                lines.push('\n');
            }
            lines.push_str(&caption);
        }
        for (column, cell) in row.iter().filter(|(column, _)| *column != named) {
            let is_file = |name: &&str| is_named_for_files(column) || is_picture(name.as_ref());
            let companions = texts(cell).into_iter().filter(is_file);
            self.companions.extend(companions.map(|name| source.locate(name)));
        }
    }

    fn add_references(&mut self, picture: &Path, references: Result<Vec<PathBuf>, Flaw>) {
        let earlier = self.captions.contains_key(picture).then(|| self.references(picture));
        if earlier.is_some_and(|earlier| earlier != references) {
            let flaw = "is in several rows of the metadata, which give it different references";
            self.references.insert(picture.into(), Err(flaw.into()));
        } else if references != Ok(Vec::new()) {
            self.references.insert(picture.into(), references);
        }
    }

    /// Those that a table gives `picture`, or why it cannot have them.
    pub fn references(&self, picture: &Path) -> Result<Vec<PathBuf>, Flaw> {
        let path = (!self.references.is_empty()).then(|| key(picture));
        path.and_then(|path| self.references.get(&path).cloned()).unwrap_or(Ok(Vec::new()))
    }

    /// Takes out of `files` those that a table names only as references.
    pub fn take_references(&self, files: &mut Vec<PathBuf>) {
        let named = self.references.values().flatten().flatten();
        let named = HashSet::<_>::from_iter(named.map(|path| key(path)));
        files.retain(|file| named.is_empty() || !named.contains(&key(file)) || self.has(file));
    }

    /// Drops the references, and returns the pictures that had any.
    pub fn drop_references(&mut self) -> Vec<PathBuf> {
        self.references.drain().map(|(picture, _)| picture).collect()
    }

    pub fn has(&self, picture: &Path) -> bool {
        !self.captions.is_empty() && self.captions.contains_key(&key(picture))
    }

    pub fn take(&mut self, picture: &Path) -> Option<String> {
        let path = (!self.captions.is_empty()).then(|| key(picture))?;
        self.captions.remove(&path).or_else(|| self.captions.remove(&path.with_extension("")))
    }

    /// Whether a row names `picture` only as what goes with another.
    pub fn is_companion(&self, picture: &Path) -> bool {
        let path = (!self.companions.is_empty()).then(|| key(picture));
        path.is_some_and(|at| self.companions.contains(&at) && !self.captions.contains_key(&at))
    }

    pub fn left_over(&self) -> impl Iterator<Item = &Path> {
        self.captions.keys().map(PathBuf::as_path)
    }
}

impl<'a> Source<'a> {
    /// `None` for a CSV file that is about something else.
    fn rows(&self) -> Result<Option<Rows<'a>>> {
        let tidy = |row: Row| -> Row {
            row.into_iter().map(|(name, value)| (table::column_name(&name), value)).collect()
        };
        let no_table = |error| self.wrong(format!("is not a table of pictures: {error}"));
        let is_header = |names: &[String]| names.iter().any(|name| is_file_column(name));
        Ok(match &*files::extension(self.file) {
            "csv" | "tsv" => table::rows(self.text, is_header).map(|rows| Box::new(rows) as Rows),
            _ if self.text.trim_start().starts_with('[') => {
                let all: Vec<Row> = serde_json::from_str(self.text).map_err(no_table)?;
                Some(Box::new((1..).zip(all).map(move |(number, row)| (number, Ok(tidy(row))))))
            }
            "jsonl" => {
                let line_end = if self.text.contains('\n') { '\n' } else { '\r' };
                let lines = (1..).zip(self.text.split(line_end));
                let rows = lines.filter(|(_, line)| !line.trim().is_empty());
                Some(Box::new(rows.map(move |(number, line)| {
                    (number, serde_json::from_str(line).map(tidy).map_err(|why| why.to_string()))
                })))
            }
            _ => {
                let all: BTreeMap<String, Row> =
                    serde_json::from_str(self.text).map_err(no_table)?;
                Some(Box::new(all.into_iter().map(move |(name, row)| {
                    let mut row = tidy(row);
                    row.insert("file_name".into(), name.into());
                    (0, Ok(row))
                })))
            }
        })
    }

    /// The columns in which a row's caption is looked for. One that is guessed is reported.
    fn caption_columns(&self, sample: &[&Row], report: &dyn Fn(Event)) -> Result<Vec<String>> {
        let is_text = |text: &&str| {
            let is_truth = text.to_lowercase().parse::<bool>().is_ok();
            text.parse::<f64>().is_err() && !is_truth && !is_picture(text.as_ref())
        };
        let cells = sample.iter().flat_map(|row| row.iter());
        let worded = cells.filter(|(_, value)| texts(value).iter().any(is_text));
        let mut present = BTreeSet::from_iter(worded.map(|(name, _)| name.as_str()));
        present.retain(|name| !is_file_column(name));
        let listed = Vec::from_iter(present.iter().map(|name| format!("`{name}`"))).join(", ");

        if let Some(named) = &self.options.caption_column {
            let column = table::column_name(named);
            if !sample.is_empty() && !sample.iter().any(|row| row.contains_key(&column)) {
                let remedy = format!("set `caption_column` to one of {listed}");
                return Err(Error::file(self.file, format!("has no column `{named}`"), remedy));
            }
            return Ok(vec![column]);
        }
        let usual = CAPTION_COLUMNS.map(String::from).into();
        let is_usual = |name: &&str| CAPTION_COLUMNS.contains(name);
        if present.iter().any(is_usual) || self.options.conventions != Conventions::Lorakiln {
            return Ok(usual);
        }

        let is_other = |word: &str| OTHER_WORDS.split(' ').any(|other| other == word);
        present.retain(|name| !name.split('_').any(is_other));
        let is_likely = |name: &&str| CAPTION_WORDS.split(' ').any(|word| name.contains(word));
        if present.iter().any(is_likely) || present.contains(TAGS) || self.has_caption {
            present.retain(is_likely);
        }
        let file = self.file.display();
        let (columns, notice) = match Vec::from_iter(present)[..] {
            [] => return Ok(usual),
            [only] => (vec![only.into()], format!("the captions are `{only}` of `{file}`")),
            _ => (usual, format!("any of {listed} in `{file}` may be the captions, so none is")),
        };
        report(Event::notice(format!("{notice}; --set pictures.caption_column=NAME chooses")));
        Ok(columns)
    }

    /// A line for each of the row's captions, with the row's tags.
    fn caption(&self, row: &Row, columns: &[String]) -> String {
        let Pictures { separator, conventions, .. } = self.options;
        let cell = columns.iter().find_map(|column| row.get(column).filter(|cell| !cell.is_null()));
        let mut lines = cell.map(texts).unwrap_or_default();
        if self.options.draws_lines() || *conventions == Conventions::Kohya {
            lines = lines.into_iter().flat_map(str::lines).collect();
        }
        lines.retain(|line| !line.trim().is_empty());
        lines.resize(lines.len().max(1), "");

        let tags = row.get(TAGS).filter(|_| columns != [TAGS]).map(texts).unwrap_or_default();
        let with_tags = |line| {
            let parts = [line].into_iter().chain(tags.iter().copied());
            let parts = Vec::from_iter(parts.filter(|part| !part.trim().is_empty()));
            Vec::from_iter(parts.join(&format!("{separator} ")).split_whitespace()).join(" ")
        };
        // A list of tags is one caption.
        if columns == [TAGS] {
            return lines.join(&format!("{separator} "));
        }
        Vec::from_iter(lines.into_iter().map(with_tags)).join("\n")
    }

    /// A table that merely lies among the pictures may have come with them from anywhere, so it
    /// cannot lead out of their folder.
    fn references(&self, row: &Row) -> Result<Vec<PathBuf>, Flaw> {
        let paths = Vec::from_iter(reference_names(row).into_iter().map(|name| self.path(name)));
        let is_inside = |path: &PathBuf| {
            let relative = key(path).strip_prefix(key(&self.options.folder)).map(Path::to_owned);
            relative.is_ok_and(|path| path.components().all(|part| part != Component::ParentDir))
        };
        if self.options.metadata.as_deref() == Some(self.file) || paths.iter().all(is_inside) {
            return Ok(paths);
        }
        Err(format!(
            "has a reference outside its folder, which counts only if `{}` is given as --data",
            self.file.display()
        ))
    }

    fn locate(&self, name: &str) -> PathBuf {
        key(&self.path(name))
    }

    fn path(&self, name: &str) -> PathBuf {
        resolve(name, self.folder, Path::new(""))
    }

    fn wrong(&self, cause: String) -> Error {
        let remedy = "give each picture a row with its `file_name` or `image_path`, and its `text` or `caption`";
        Error::file(self.file, cause, remedy)
    }
}

/// The pictures that the rows of `file` name, in the order of their paths.
pub fn pictures(file: &Path, options: &Pictures) -> Result<Vec<PathBuf>> {
    let mut pictures = BTreeMap::new();
    for_each_row(file, options, |source, row| {
        let paths = picture_names(row).into_iter().map(|name| source.path(name));
        pictures.extend(paths.map(|path| (key(&path), path)));
    })?;
    Ok(BTreeSet::from_iter(pictures.into_values()).into_iter().collect())
}

/// The references that `file` names for the pictures in `folder`, and perhaps those pictures too,
/// as a run in the folder `working` would find them.
pub fn named_files(
    file: &Path,
    folder: &Path,
    working: &Path,
    with_pictures: bool,
) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for_each_row(file, &Pictures::default(), |_, row| {
        let pictures = picture_names(row).into_iter().filter(|_| with_pictures);
        paths.extend(
            pictures.chain(reference_names(row)).map(|name| resolve(name, folder, working)),
        );
    })?;
    Ok(paths)
}

/// The file of this `name`, however its accents are kept. kohya's and musubi-tuner's names may be
/// relative to the `working` folder, and not to that of the pictures.
fn resolve(name: &str, folder: &Path, working: &Path) -> PathBuf {
    let mut spellings = vec![name.to_owned(), name.nfc().collect(), name.nfd().collect()];
    spellings.dedup();
    let names = Vec::from_iter(spellings.iter().map(|name| spelling::path(name)));
    let within = |root: &Path| names.iter().map(|name| root.join(name)).find(|path| path.exists());
    within(folder).or_else(|| within(working)).unwrap_or_else(|| folder.join(&names[0]))
}

fn for_each_row(file: &Path, options: &Pictures, mut visit: impl FnMut(&Source, &Row)) -> Result {
    files::check_plain(file)?;
    let text = &files::read_text(file, MAX_BYTES)?;
    let source = Source { file, text, folder: &options.folder, options, has_caption: false };
    for (line, row) in source.rows()?.into_iter().flatten() {
        let row =
            row.map_err(|cause| source.wrong(format!("is damaged in line {line}: {cause}")))?;
        visit(&source, &row);
    }
    Ok(())
}

fn picture_names(row: &Row) -> Vec<&str> {
    file_column(row).map(|column| texts(&row[column])).unwrap_or_default()
}

/// In the order of their columns' numbers.
fn reference_names(row: &Row) -> Vec<&str> {
    let number = |column: &str| match column.strip_prefix(REFERENCE)? {
        "" => Some(None),
        rest => rest.strip_prefix('_')?.parse::<u64>().ok().map(Some),
    };
    let cells = row.iter().filter_map(|(column, cell)| Some(((number(column)?, column), cell)));
    let names = BTreeMap::from_iter(cells).into_values().flat_map(texts);
    names.filter(|name| !name.trim().is_empty()).collect()
}

fn is_file_column(name: &str) -> bool {
    FILE_COLUMNS.split(' ').any(|known| known == name) || is_named_for_files(name)
}

/// Hugging Face takes any column whose name ends so for one of pictures.
fn is_named_for_files(name: &str) -> bool {
    name.ends_with("_file_name") || name.ends_with("_file_names")
}

/// The column that names the row's own picture.
fn file_column(row: &Row) -> Option<&str> {
    let is_target = |name: &&str| ["target", "output", "edited"].iter().any(|to| name.contains(to));
    let others = row.keys().map(String::as_str).filter(|name| is_named_for_files(name));
    let mut names = FILE_COLUMNS.split(' ').chain(others.clone().filter(is_target)).chain(others);
    names.find(|name| row.get(*name).is_some_and(|value| !texts(value).is_empty()))
}

/// A cell's text, or each of those in its list.
fn texts(cell: &Value) -> Vec<&str> {
    match cell {
        Value::Array(list) => list.iter().filter_map(Value::as_str).collect(),
        _ => cell.as_str().into_iter().collect(),
    }
}

/// macOS keeps an accent in a file's name apart from its letter.
fn key(path: &Path) -> PathBuf {
    let absolute = path::absolute(path).unwrap_or_else(|_| path.into());
    match absolute.to_str() {
        Some(text) if !text.is_ascii() => text.nfc().collect::<String>().into(),
        _ => absolute,
    }
}
