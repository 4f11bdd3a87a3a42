//! Finds each picture's references among the files of the folders that hold them.
//!
//! A reference has its picture's stem, as in ai-toolkit, or that stem and a number, as in
//! musubi-tuner. It lies in a subfolder like its picture's, or at the top of its folder.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::byproducts::is_picture;
use super::written::fold;
use crate::config::{Conventions, Pictures};

/// The subfolder that a file is in, and its stem.
type Name<'a> = (&'a Path, &'a OsStr);

/// A reference's file, and any number at the end of its name.
type Numbered<'a> = (Option<u64>, &'a Path);

/// What one folder of references has for a picture.
pub enum Found<'a> {
    /// In their order. There may be none.
    References(Vec<&'a Path>),
    /// Files that claim the same place, such as `a.png` and `a.jpg`.
    Rivals(Vec<&'a Path>),
}

/// One folder's references, by the pictures that they are named after.
pub struct Partners<'a> {
    root: &'a Path,
    by_name: BTreeMap<Name<'a>, Vec<Numbered<'a>>>,
    /// The files that belong to no picture.
    pub strays: Vec<&'a Path>,
}

impl<'a> Partners<'a> {
    /// `pictures` are all in the folder of `options`, also those that will be left out. `files`
    /// are the pictures in `folder`.
    pub fn new(
        options: &'a Pictures,
        pictures: &'a [PathBuf],
        folder: &'a Path,
        files: &'a [PathBuf],
    ) -> Self {
        let root = &*options.folder;
        let stems = Stems::of(pictures.iter().map(|path| name(path, root)));
        let has_numbers = options.conventions != Conventions::AiToolkit;
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        let mut strays = Vec::new();
        for file in files.iter().filter(|file| is_picture(file)) {
            let (subfolder, stem) = name(file, folder);
            // With the pictures `a` and `a_1`, the reference `a_1` is the second's.
            let whole = stems.find(subfolder, stem).map(|owner| (owner, None));
            let numbered = || {
                let (stem, number) = split_number(stem).filter(|_| has_numbers)?;
                Some((stems.find(subfolder, stem)?, Some(number)))
            };
            match whole.or_else(numbered) {
                Some((owner, number)) => {
                    by_name.entry((subfolder, owner)).or_default().push((number, &**file))
                }
                None => strays.push(&**file),
            }
        }
        by_name.values_mut().for_each(|files| files.sort());

        let mut partners = Self { root, by_name, strays };
        let used = pictures.iter().filter_map(|picture| partners.name_for(picture));
        let used = HashSet::<_>::from_iter(used);
        let unused = partners.by_name.iter().filter(|(name, _)| !used.contains(name));
        let unused = Vec::from_iter(unused.flat_map(|(_, files)| files).map(|(_, file)| *file));
        partners.strays.extend(unused);
        partners
    }

    pub fn of(&self, picture: &'a Path) -> Found<'a> {
        let files = self.name_for(picture).map_or(&[][..], |name| &self.by_name[&name]);
        let paths = |files: &[Numbered<'a>]| files.iter().map(|(_, file)| *file).collect();
        match files.chunk_by(|a, b| a.0 == b.0).find(|alike| alike.len() > 1) {
            Some(rivals) => Found::Rivals(paths(rivals)),
            None => Found::References(paths(files)),
        }
    }

    fn name_for(&self, picture: &'a Path) -> Option<Name<'a>> {
        let (subfolder, stem) = name(picture, self.root);
        [(subfolder, stem), (Path::new(""), stem)]
            .into_iter()
            .find(|name| self.by_name.contains_key(name))
    }
}

/// The pictures' stems, under their subfolders and again under the top.
struct Stems<'a>(HashMap<(&'a Path, String), Vec<&'a OsStr>>);

impl<'a> Stems<'a> {
    fn of(names: impl Iterator<Item = Name<'a>>) -> Self {
        let mut stems = HashMap::<_, Vec<_>>::new();
        for (subfolder, stem) in names {
            for place in [subfolder, Path::new("")] {
                let spellings = stems.entry((place, fold(stem))).or_default();
                spellings.extend((!spellings.contains(&stem)).then_some(stem));
            }
        }
        Self(stems)
    }

    /// That very stem, or else one that differs only in case or in how its accents are kept.
    fn find(&self, subfolder: &'a Path, stem: &OsStr) -> Option<&'a OsStr> {
        let spellings = self.0.get(&(subfolder, fold(stem)))?;
        spellings.iter().find(|own| **own == stem).or(spellings.first()).copied()
    }
}

fn name<'a>(path: &'a Path, root: &Path) -> Name<'a> {
    let subfolder = path.strip_prefix(root).ok().and_then(Path::parent);
    (subfolder.unwrap_or(Path::new("")), path.file_stem().unwrap_or_default())
}

/// The two parts of a stem such as `cat_0001`.
fn split_number(stem: &OsStr) -> Option<(&OsStr, u64)> {
    let (start, digits) = stem.to_str()?.rsplit_once('_')?;
    let number = digits.parse().ok().filter(|_| !digits.starts_with('+'))?;
    Some((start.as_ref(), number))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each picture is given, and last the strays.
    fn paired(conventions: Conventions, pictures: &str, references: &str) -> Vec<String> {
        let paths = |folder: &str, names: &str| {
            Vec::from_iter(names.split(' ').map(|name| Path::new(folder).join(name)))
        };
        let (pictures, files) = (paths("data", pictures), paths("refs", references));
        let options = Pictures { folder: "data".into(), conventions, ..Pictures::default() };
        let partners = Partners::new(&options, &pictures, "refs".as_ref(), &files);
        let names = |files: &[&Path]| {
            let names = files.iter().map(|file| file.to_str().unwrap()[5..].to_owned());
            Vec::from_iter(names).join(" ")
        };
        let each = pictures.iter().map(|picture| match partners.of(picture) {
            Found::References(files) => names(&files),
            Found::Rivals(files) => format!("rivals {}", names(&files)),
        });
        each.chain([names(&partners.strays)]).collect()
    }

    #[test]
    fn numbers_order_references_and_a_whole_stem_comes_before_them() {
        let (pictures, files) =
            ("a.jpg a_1.jpg b.png", "a_10.png a_0002.webp a.png a_1.png a_1_0.png");
        assert_eq!(
            paired(Conventions::Lorakiln, pictures, files),
            ["a.png a_0002.webp a_10.png", "a_1.png a_1_0.png", "", ""]
        );
        assert_eq!(
            paired(Conventions::AiToolkit, pictures, files),
            ["a.png", "a_1.png", "", "a_10.png a_0002.webp a_1_0.png"]
        );
    }

    #[test]
    fn a_like_subfolder_comes_before_the_top() {
        assert_eq!(
            paired(
                Conventions::Lorakiln,
                "x/a.png y/a.png x/b.png",
                "a.png x/a.png b.png x/b.png z/b.png"
            ),
            ["x/a.png", "a.png", "x/b.png", "z/b.png b.png"]
        );
    }

    #[test]
    fn case_and_accents_do_not_part_a_pair_and_two_files_for_one_place_are_rivals() {
        assert_eq!(
            paired(
                Conventions::Lorakiln,
                "Café.jpg b.png B.png c.png d.png",
                "cafe\u{301}.PNG B.png b.png c.jpg c.png d_0.png d_00.png"
            ),
            [
                "cafe\u{301}.PNG",
                "b.png",
                "B.png",
                "rivals c.jpg c.png",
                "rivals d_0.png d_00.png",
                ""
            ]
        );
    }
}
