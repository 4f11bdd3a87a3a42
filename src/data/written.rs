//! Finds the captions that are written down in a folder, in files of their own or in tables.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use super::byproducts::is_picture;
use super::listing::Listing;
use super::metadata::{self, Metadata, Source};
use super::reader::Reader;
use super::tally::{self, Tally};
use super::{caption, layout};
use crate::config::{CaptionLines, Conventions, Pictures};
use crate::error::Result;
use crate::event::Event;
use crate::files::{self, extension};

const TABLES: [&str; 3] = ["metadata.jsonl", "metadata.csv", "metadata.parquet"];
/// The files that are named for each encoding that is not Unicode.
const MAX_NAMED: usize = 200;

pub struct Written<'a> {
    options: &'a Pictures,
    lines: CaptionLines,
    /// What a caption file's name ends in, in order of precedence.
    endings: Vec<String>,
    /// In the order of their `folded` names.
    files: Vec<CaptionFile>,
    pub listed: Metadata,
    by_encoding: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    shortened: Tally,
    /// Those that kohya's trainer would not have found.
    beyond_kohya: Tally,
}

/// What is written down for a picture.
pub struct Existing {
    /// Its own caption file, which may be empty.
    pub file: Option<PathBuf>,
    /// Whether that, or a table, has words for it.
    pub has_text: bool,
}

/// Where a picture's caption is to be written.
pub struct CaptionPlace {
    /// The file that is read for it, or would be. Pictures of one name may share it.
    pub file: PathBuf,
    /// A name that no other picture's caption has, if the folder's conventions know one.
    pub own: Option<PathBuf>,
}

struct CaptionFile {
    folded: String,
    path: PathBuf,
    /// Whether a picture has its name to the letter.
    is_claimed: bool,
    is_used: bool,
}

impl<'a> Written<'a> {
    /// Takes the caption files and the tables out of `files`.
    pub fn gather(
        options: &'a Pictures,
        lines: CaptionLines,
        files: &mut Vec<PathBuf>,
        reader: &Reader,
    ) -> Result<Self> {
        let mut written = Self::of_files(options, lines, files);
        written.read_tables(files, reader)?;
        files.shrink_to_fit();
        written.mark_claimed(files);
        Ok(written)
    }

    /// Takes the caption files out of `files`.
    fn of_files(options: &'a Pictures, lines: CaptionLines, files: &mut Vec<PathBuf>) -> Self {
        let endings = endings(options);
        let is_caption = |path: &mut PathBuf| {
            let name = path.to_string_lossy().to_lowercase();
            caption::EXTENSIONS.contains(&&*extension(path))
                || endings.iter().any(|ending| name.ends_with(ending))
        };
        let file = |path: PathBuf| CaptionFile {
            folded: fold(path.as_os_str()),
            path,
            is_claimed: false,
            is_used: false,
        };
        let mut caption_files = Vec::from_iter(files.extract_if(.., is_caption).map(file));
        caption_files.sort_by(|a, b| a.folded.cmp(&b.folded));

        Self {
            options,
            lines,
            endings,
            files: caption_files,
            listed: Metadata::default(),
            by_encoding: BTreeMap::new(),
            shortened: Tally::default(),
            beyond_kohya: Tally::default(),
        }
    }

    fn mark_claimed(&mut self, pictures: &[PathBuf]) {
        for picture in pictures {
            if let Some(index) = self.find(picture, true) {
                self.files[index].is_claimed = true;
            }
        }
    }

    fn read_tables(&mut self, files: &mut Vec<PathBuf>, reader: &Reader) -> Result {
        let options = self.options;
        let is_table = |path: &mut PathBuf| {
            let name = path.file_name().unwrap_or_default();
            TABLES.iter().any(|table| name.eq_ignore_ascii_case(table))
        };
        let mut read = |file: &Path, folder: &Path| {
            let (text, encoding) = files::read_text_naming_encoding(file, metadata::MAX_BYTES)?;
            encoding.map(|name| self.by_encoding.entry(name).or_default().insert(file.into()));
            let has_caption = options.caption.is_some() || reader.config.caption.is_some();
            let source = Source { file, text: &text, folder, options, has_caption };
            self.listed.add(&source, reader.report)
        };
        for file in files.extract_if(.., is_table) {
            if options.conventions != Conventions::Lorakiln {
                let trainer = options.conventions.trainer();
                (reader.skip)(&file, &format!("is a table that {trainer} does not read"));
            } else if extension(&file) == "parquet" {
                (reader.skip)(&file, "is in Parquet, and gives captions only if saved as CSV");
            } else {
                read(&file, files::folder(&file))?;
            }
        }
        options.metadata.iter().try_for_each(|file| read(file, &options.folder))
    }

    /// Whether `picture` has a caption file of its very name, or a row in a table.
    pub fn has(&self, picture: &Path) -> bool {
        self.find(picture, true).is_some() || self.listed.has(picture)
    }

    /// The caption that is written for `picture`. Where a line is drawn, it has them all.
    pub fn take(&mut self, picture: &Path) -> Result<Option<String>> {
        let listed = self.listed.take(picture);
        // With kohya's metadata file, a picture's own caption file is ignored.
        let own = self.options.metadata.is_none().then(|| self.claim(picture)).flatten();
        let text = own.as_deref().map(|file| self.read(file)).transpose()?;
        let Some(text) = text.filter(|text| !text.is_empty()).or(listed) else { return Ok(None) };

        let mut lines = text.lines().filter(|line| !line.is_empty());
        Ok(Some(match self.lines {
            CaptionLines::All => text,
            CaptionLines::Random => Vec::from_iter(lines).join("\n"),
            CaptionLines::First => {
                let first = lines.next().unwrap_or_default();
                self.shortened.count_if(lines.next().is_some(), own.as_deref().unwrap_or(picture));
                first.into()
            }
        }))
    }

    pub fn existing(&mut self, picture: &Path) -> Result<Existing> {
        let has_text = self.take(picture)?.is_some_and(|text| !text.is_empty());
        Ok(Existing { file: self.claim(picture), has_text })
    }

    /// Takes the caption of a file that is left out, which is then no stray.
    pub fn pass_over(&mut self, picture: &Path) {
        self.listed.take(picture);
        self.claim(picture);
    }

    fn claim(&mut self, picture: &Path) -> Option<PathBuf> {
        let index = self.find(picture, true).or_else(|| self.find(picture, false))?;
        self.files[index].is_used = true;
        Some(self.files[index].path.clone())
    }

    /// A file that is not `exact` may differ in case, as on the disks of Windows and macOS.
    fn find(&self, picture: &Path, exact: bool) -> Option<usize> {
        let with_ending = |base: &PathBuf, ending: &str| {
            let folded = fold(base.as_os_str()) + ending;
            let first = self.files.partition_point(|file| file.folded < folded);
            let alike = self.files[first..].iter().take_while(|file| file.folded == folded);
            let fits = |file: &CaptionFile| match exact {
                true => bytes(&file.path).starts_with(bytes(base)),
                false => !file.is_claimed,
            };
            Some(first + alike.into_iter().position(fits)?)
        };
        let bases = bases(picture, self.options.conventions);
        bases.iter().find_map(|base| self.endings.iter().find_map(|end| with_ending(base, end)))
    }

    fn read(&mut self, file: &Path) -> Result<String> {
        let (text, encoding) = caption::read(file)?;
        encoding.map(|name| self.by_encoding.entry(name).or_default().insert(file.into()));
        let Pictures { conventions, caption_extension, .. } = self.options;
        let is_kohyas = *conventions == Conventions::Kohya && caption_extension.is_none();
        self.beyond_kohya.count_if(is_kohyas && extension(file) == "txt", file);
        Ok(text)
    }

    pub fn report(&self, report: &dyn Fn(Event)) {
        for (encoding, paths) in &self.by_encoding {
            report(Event::notice(files::guess_notice(&tally::names(paths, MAX_NAMED), encoding)));
        }
        self.shortened.report(
            "captions have more lines than the first, which alone is read",
            "; --caption-lines all reads them whole, and --caption-lines random draws one each time (`pictures.caption_lines`)",
            report,
        );
        self.beyond_kohya.report(
            "captions are read from .txt files",
            ", though kohya would need `caption_extension` to find them",
            report,
        );
        let unused = self.files.iter().filter(|file| !file.is_used).map(|file| &*file.path);
        Tally::of(unused).report("caption files are not used", "", report);
        Tally::of(self.listed.left_over()).report(
            "pictures in the metadata are not there",
            "",
            report,
        );
    }
}

/// The place of each picture's caption, by the rules that it is read by.
pub fn caption_places(listing: Listing) -> HashMap<PathBuf, CaptionPlace> {
    let Listing { mut options, mut files, .. } = listing;
    options.conventions = layout::conventions(&options, &files);
    let mut written = Written::of_files(&options, CaptionLines::All, &mut files);
    files.retain(|path| is_picture(path));
    written.mark_claimed(&files);
    let ending = written.endings.iter().find(|ending| *ending == ".txt");
    let ending = ending.unwrap_or(&written.endings[0]).clone();

    let stem = |picture: &Path| fold(files::beside(picture, "").as_os_str());
    let mut namesakes = HashMap::<_, usize>::new();
    files.iter().for_each(|picture| *namesakes.entry(stem(picture)).or_default() += 1);
    let place = |picture: PathBuf| {
        let mut own = picture.clone().into_os_string();
        own.push(&ending);
        let own = (options.conventions == Conventions::Lorakiln).then(|| PathBuf::from(own));
        let file = written.claim(&picture);
        let file = file.or(own.clone().filter(|_| namesakes[&stem(&picture)] > 1));
        let file = file.unwrap_or_else(|| files::beside(&picture, &ending));
        (picture, CaptionPlace { file, own })
    };
    files.into_iter().map(place).collect()
}

fn endings(options: &Pictures) -> Vec<String> {
    let named = options.caption_extension.as_deref().map(str::to_lowercase);
    let usual: &[&str] = match (named, options.conventions) {
        // Such as `_tags.txt`.
        (Some(named), _) if named.starts_with(['_', '-']) => return vec![named],
        (Some(named), _) => return vec![format!(".{}", named.trim_start_matches('.'))],
        (None, Conventions::Kohya) => &["caption", "txt"],
        (None, Conventions::AiToolkit | Conventions::OneTrainer | Conventions::Musubi) => &["txt"],
        (None, _) => &caption::EXTENSIONS,
    };
    usual.iter().map(|extension| format!(".{extension}")).collect()
}

/// What the name of a picture's caption file may start with, in order of precedence.
fn bases(picture: &Path, conventions: Conventions) -> Vec<PathBuf> {
    // kohya's tool for faces adds four numbers to a name.
    let uncropped =
        || Some(picture.with_file_name(picture.file_stem()?.to_str()?.rsplitn(5, '_').nth(4)?));
    let other = match conventions {
        Conventions::Lorakiln => Some(picture.into()),
        Conventions::Kohya => uncropped(),
        _ => None,
    };
    [files::beside(picture, "")].into_iter().chain(other).collect()
}

/// One spelling for names that differ in case, or in how their accents are kept.
pub fn fold(name: &OsStr) -> String {
    name.to_string_lossy().nfc().flat_map(char::to_lowercase).collect()
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}
