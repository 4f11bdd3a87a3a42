//! Gives a folder's pictures their references, and names all that does not pair up.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::byproducts::is_picture;
use super::footprint::Header;
use super::item::Item;
use super::partners::{Found, Partners};
use super::picture::Flaw;
use super::reader::{Entry, Reader};
use super::reference::Sizing;
use super::tally::{self, Tally};
use crate::config::{MAX_REFERENCES, Pictures};
use crate::error::{Error, Result};
use crate::event::Event;

/// What is said of a picture whose reference has been named for a flaw of its own.
pub const UNUSABLE: &str = "has a reference that cannot be used";

/// The references of the pictures that count.
#[derive(Default)]
pub struct Pairing {
    headers: HashMap<PathBuf, Header>,
}

impl Pairing {
    /// Adds to each of `entries` its references from the folders of `options`, whose files are
    /// `folders`. A picture that cannot have its references is left out. `pictures` are the folder's
    /// files that are named as pictures, whether or not they count.
    pub fn new(
        reader: &Reader,
        options: &Pictures,
        pictures: &[PathBuf],
        folders: &[Vec<PathBuf>],
        entries: &mut Vec<Entry>,
    ) -> Result<Self> {
        if folders.is_empty() && entries.iter().all(|entry| entry.references.is_empty()) {
            return Ok(Self::default());
        }
        let partners = options.references.iter().zip(folders);
        let partners =
            partners.map(|(folder, files)| Partners::new(options, pictures, folder, files));
        let partners = Vec::from_iter(partners);
        let mut gaps = vec![BTreeSet::new(); partners.len()];
        let found = entries.iter().map(|entry| gather(reader, entry, &partners, &mut gaps));
        let found = Vec::from_iter(found);
        let is_unpaired = |found: &Result<Vec<_>, _>| found.as_ref().is_ok_and(Vec::is_empty);
        if let (Some(first), false) = (entries.first(), options.keep_unpaired)
            && found.iter().all(is_unpaired)
        {
            return Err(no_pairs(&options.references[0], &first.path));
        }
        report_folders(reader, options, folders, &partners, &gaps);

        let files = BTreeSet::from_iter(found.iter().flatten().flatten());
        let skip = |path: &Path, flaw: &str| (reader.skip)(path, &of_reference(flaw));
        let headers = Reader { skip: &skip, ..*reader }
            .pictures(files.into_iter().cloned().collect(), |_| ())?;
        let pairing = Self { headers: headers.into_iter().collect() };

        let mut found = found.into_iter();
        entries.retain_mut(|entry| {
            let found = found.next().expect("each entry has been looked up");
            let checked = found.and_then(|references| pairing.check(references, options));
            let taken = checked.map(|references| entry.references = references);
            taken.inspect_err(|flaw| (reader.skip)(&entry.path, flaw)).is_ok()
        });
        report_pictures(reader, entries);
        Ok(pairing)
    }

    fn check(&self, references: Vec<PathBuf>, options: &Pictures) -> Result<Vec<PathBuf>, Flaw> {
        // A table may mix pairs with plain pictures.
        let may_be_single = options.keep_unpaired || options.references.is_empty();
        match references.len() {
            0 if !may_be_single => {
                let folders =
                    tally::names(&options.references.iter().cloned().collect(), MAX_REFERENCES);
                Err(format!("has no reference in {folders}"))
            }
            count if count > MAX_REFERENCES => {
                Err(format!("has more references than the limit, {MAX_REFERENCES}"))
            }
            _ if references.iter().all(|path| self.headers.contains_key(path)) => Ok(references),
            _ => Err(UNUSABLE.into()),
        }
    }

    /// The reference at `path`, sized for `picture`.
    pub fn item(&self, path: PathBuf, picture: &Item, sizing: &Sizing) -> Item {
        let header = &self.headers[&path];
        let (bucket, scaled) = sizing.fit(header.size, picture);
        let mut reference = Item { path, size: header.size, scaled, bucket, ..Item::default() };
        reference.forecast_decoding(header);
        reference
    }
}

/// A picture's flaw, as it is said of a reference.
pub fn of_reference(flaw: &str) -> Flaw {
    format!("is a reference, and {flaw}")
}

/// Those that a table gives `entry`, and then those of each folder. `gaps` has for each folder the
/// pictures that have references, but none from it.
fn gather<'a>(
    reader: &Reader,
    entry: &'a Entry,
    partners: &[Partners<'a>],
    gaps: &mut [BTreeSet<PathBuf>],
) -> Result<Vec<PathBuf>, Flaw> {
    let mut references = entry.references.clone();
    let mut lacking = Vec::new();
    for (partners, gaps) in partners.iter().zip(gaps) {
        match partners.of(&entry.path) {
            Found::References(files) if files.is_empty() => lacking.push(gaps),
            Found::References(files) => references.extend(files.into_iter().map(Into::into)),
            Found::Rivals(files) => {
                let flaw = "is one of several references for the same place, so only one may stay";
                files.iter().for_each(|file| (reader.skip)(file, flaw));
                return Err("has several references for the same place".into());
            }
        }
    }
    for gaps in lacking.into_iter().filter(|_| !references.is_empty()) {
        gaps.insert(entry.path.clone());
    }
    Ok(references)
}

fn no_pairs(folder: &Path, picture: &Path) -> Error {
    let stem = picture.file_stem().unwrap_or_default().display();
    Error::file(
        folder,
        "holds a reference for none of the pictures",
        format!("name each after its picture, such as `{stem}.png` for `{}`", picture.display()),
    )
}

fn report_folders(
    reader: &Reader,
    options: &Pictures,
    folders: &[Vec<PathBuf>],
    partners: &[Partners],
    gaps: &[BTreeSet<PathBuf>],
) {
    for stray in partners.iter().flat_map(|partners| &partners.strays) {
        (reader.skip)(stray, "is a reference for no picture");
    }
    let others = folders.iter().flatten().filter(|file| !is_picture(file));
    Tally::of(others.map(PathBuf::as_path)).report(
        "files among the references are not named as pictures, and are not used",
        "",
        reader.report,
    );
    for (folder, gaps) in options.references.iter().zip(gaps) {
        let what = format!("nothing in `{}`, and so fewer references", folder.display());
        report_having(reader, gaps, &what);
    }
}

fn report_pictures(reader: &Reader, entries: &[Entry]) {
    let singles = entries.iter().filter(|entry| entry.references.is_empty());
    let singles = singles.map(|entry| entry.path.clone()).collect();
    report_having(reader, &singles, "no reference, and will be trained on without one");

    // Pictures of one stem in several subfolders may have been meant to have a reference each.
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for entry in entries {
        for reference in &entry.references {
            by_name.entry((reference, entry.path.file_stem())).or_default().push(&entry.path);
        }
    }
    let sharing = by_name.into_values().filter(|pictures| pictures.len() > 1).flatten();
    report_having(reader, &sharing.cloned().collect(), "the same name and the same reference");
}

fn report_having(reader: &Reader, pictures: &BTreeSet<PathBuf>, what: &str) {
    let names = tally::names(pictures, tally::MAX_NAMED);
    match pictures.len() {
        0 => {}
        1 => (reader.report)(Event::notice(format!("{names} has {what}"))),
        count => (reader.report)(Event::notice(format!("{count} pictures have {what}: {names}"))),
    }
}
