//! Folders and captions as the first release read them, for the runs that it began. Nothing here
//! may be corrected.

use std::path::{Path, PathBuf};

use encoding_rs::WINDOWS_1252;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::listing::Sidecars;
use super::metadata::{self, Metadata, Source};
use super::reader::{Entry, Reader};
use super::{caption, layout};
use crate::config::Pictures;
use crate::error::Result;
use crate::files::{self, extension};

/// Every picture among `files`, with the first line of the caption that has its very stem.
pub fn entries(reader: &Reader, options: &Pictures, mut files: Vec<PathBuf>) -> Result<Vec<Entry>> {
    let extensions: Vec<String> = match &options.caption_extension {
        Some(named) => vec![named.trim_start_matches('.').to_lowercase()],
        None => caption::EXTENSIONS.map(Into::into).into(),
    };
    let is_caption =
        |end: String| caption::EXTENSIONS.contains(&&*end) || extensions.contains(&end);
    let caption_files = files.extract_if(.., |path| is_caption(extension(path))).collect();
    let captions = Sidecars::new(caption_files);

    let mut listed = Metadata::default();
    let tables = Vec::from_iter(files.extract_if(.., |path| path.ends_with("metadata.jsonl")));
    let own = options.metadata.iter().map(|file| (file, &*options.folder));
    for (file, folder) in tables.iter().map(|file| (file, files::folder(file))).chain(own) {
        let text = &read_text(file, metadata::MAX_BYTES)?;
        listed.add(&Source { file, text, folder, options, has_caption: false }, reader.report)?;
    }

    let mut entries = Vec::new();
    for (path, header) in reader.pictures(files, |_| ())? {
        let has_own = options.metadata.is_none() && options.depth.is_none();
        let file = captions.find(&path, &extensions).filter(|_| has_own);
        let written = file.map(first_line).transpose()?.flatten().or(listed.take(&path));
        let relative = path.strip_prefix(&options.folder).unwrap_or(&path);
        let place = match layout::subfolder(relative, options.subfolders) {
            _ if header.is_new => Err("could not be opened when this run began".into()),
            _ if options.metadata.is_some() && written.is_none() => {
                Err("is not in the metadata file".into())
            }
            place => place,
        };
        let Ok(place) = place.inspect_err(|flaw| (reader.skip)(&path, flaw)) else { continue };

        let (repeats, named) = place.unwrap_or((1, ""));
        let given = [options.caption.as_deref(), reader.config.caption.as_deref()];
        let texts = [written.as_deref(), Some(named)].into_iter().chain(given);
        let caption = texts.flatten().find(|text| !text.is_empty()).map(Into::into);
        entries.push(Entry {
            path,
            header,
            caption,
            repeats,
            mask_label: None,
            references: Vec::new(),
        });
    }
    Ok(entries)
}

fn first_line(file: &Path) -> Result<Option<String>> {
    files::check_plain(file)?;
    let text = read_text(file, caption::MAX_BYTES)?;
    Ok(text.split(['\r', '\n']).map(str::trim).find(|line| !line.is_empty()).map(Into::into))
}

/// Whatever is not Unicode is Windows-1252.
fn read_text(file: &Path, max_bytes: u64) -> Result<String> {
    let bytes = files::read_file_or_pipe(file, max_bytes)?;
    let encoding = if str::from_utf8(&bytes).is_ok() { encoding_rs::UTF_8 } else { WINDOWS_1252 };
    Ok(encoding.decode(&bytes).0.into())
}

/// Mixed tags are joined by a comma and a space, whatever lay between them.
pub fn mix_tags(
    text: &str,
    options: &Pictures,
    trigger: &str,
    generator: Option<&mut ChaCha8Rng>,
) -> String {
    let tags = |text| {
        let tags = str::split(text, &options.separator).map(str::trim);
        Vec::from_iter(tags.filter(|tag| !tag.is_empty()))
    };
    let marked = options.keep_tags_separator.as_ref().and_then(|mark| {
        let (first, rest) = text.split_once(mark)?;
        let (free, last) = rest.split_once(mark).unwrap_or((rest, ""));
        Some([first, free, last].map(tags))
    });
    let [first, mut free, last] = marked.unwrap_or_else(|| {
        let mut first = tags(text);
        let kept = options.keep_tags.max((first.first() == Some(&trigger)).into());
        let free = first.split_off(kept.min(first.len()));
        [first, free, Vec::new()]
    });
    if let Some(generator) = generator {
        if options.shuffle_tags {
            free.shuffle(generator);
        }
        free.retain(|_| generator.random::<f32>() >= options.tag_dropout);
    }
    [first, free, last].concat().join(", ")
}
