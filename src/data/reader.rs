//! Finds the pictures among a folder's files, with their captions, masks and buckets.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::buckets::Buckets;
use super::depth::DepthFile;
use super::footprint::Header;
use super::item::{Item, Mask};
use super::listing::{Listing, Sidecars, no_pictures};
use super::metadata::Metadata;
use super::{caption, picture};
use crate::cancel;
use crate::config::{Pictures, Subfolders, TrainConfig};
use crate::error::Result;
use crate::event::Event;
use crate::files::extension;

/// The most memory for pictures that are decoded at once, unless one takes more.
const MAX_BYTES_AT_ONCE: u64 = 256 << 20;
/// The headers that are read between two looks at whether to stop.
const GROUP: usize = 1024;

pub struct Reader<'a> {
    pub config: &'a TrainConfig,
    pub report: &'a dyn Fn(Event),
    /// Is told of each file that is left out, with the rest of a sentence about it.
    pub skip: &'a dyn Fn(&Path, &str),
}

impl Reader<'_> {
    /// Reads captions and the pictures' headers. A bucket's sides are multiples of `side_multiple`.
    pub fn scan(
        &self,
        listings: Vec<Listing>,
        resolution: usize,
        side_multiple: usize,
    ) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for (folder, listing) in listings.into_iter().enumerate() {
            let buckets = Buckets::new(&listing.options, resolution, side_multiple)?;
            self.scan_folder(folder, listing, &buckets, &mut items)?;
        }
        Ok(items)
    }

    /// Hashes every picture, and decodes those that are not `known`. Damaged ones are left out.
    /// An error from `check_stop` ends the work.
    pub fn verify(
        &self,
        mut items: Vec<Item>,
        known: impl Fn(&Item) -> bool + Sync,
        check_stop: impl Fn() -> Result,
    ) -> Result<Vec<Item>> {
        let budget = self
            .config
            .hardware
            .ram
            .map_or(MAX_BYTES_AT_ONCE, |ram| MAX_BYTES_AT_ONCE.min(ram / 4));
        let total = items.len();
        let mut is_usable = Vec::new();
        while is_usable.len() < total {
            check_stop()?;
            let rest = &mut items[is_usable.len()..];
            let sums = rest.iter().take(256).scan(0, |sum, item| {
                *sum += item.decoding_bytes;
                Some(*sum)
            });
            let count = sums.take_while(|sum| *sum <= budget).count().max(1);

            let flaws: Vec<_> =
                rest[..count].par_iter_mut().map(|item| verify(item, &known).err()).collect();
            for (item, flaw) in rest.iter().zip(flaws) {
                if let Some(flaw) = &flaw {
                    (self.skip)(&item.path, flaw);
                }
                is_usable.push(flaw.is_none());
            }
            (self.report)(Event::progress("reading pictures", is_usable.len(), total));
        }
        let mut marks = is_usable.into_iter();
        items.retain(|_| marks.next() == Some(true));
        Ok(items)
    }

    fn scan_folder(
        &self,
        folder: usize,
        listing: Listing,
        buckets: &Buckets,
        items: &mut Vec<Item>,
    ) -> Result {
        let Listing { options, mut files, masks, mut pairs } = listing;
        let first = items.len();
        let mut captions = Captions::gather(&options, &mut files)?;
        let mut masks = Sidecars::new(masks);
        let headers = read_headers(&files)?;
        let mut used_headers = Vec::new();
        let mut uncaptioned = Tally::default();
        let mut unmasked = Tally::default();
        items.reserve_exact(files.len());

        for (path, header) in files.into_iter().zip(headers) {
            let written =
                if options.depth.is_some() { None } else { captions.take(&path, self.report)? };
            let relative = path.strip_prefix(&options.folder).unwrap_or(&path);
            let found =
                header.and_then(|header| Ok((header, subfolder(relative, options.subfolders)?)));
            let is_listed = options.metadata.is_none() || written.is_some();
            let found = found.and_then(|found| {
                is_listed.then_some(found).ok_or("is not in the metadata file".into())
            });
            let (header, (repeats, folder_caption)) = match found {
                Ok(found) => found,
                Err(flaw) => {
                    (self.skip)(&path, &flaw);
                    continue;
                }
            };

            let texts = [
                written.as_deref(),
                Some(folder_caption),
                options.caption.as_deref(),
                self.config.caption.as_deref(),
            ];
            let text = texts.into_iter().flatten().find(|text| !text.is_empty());
            // A depth model is trained on the empty prompt.
            let text = if options.depth.is_some() { Some("") } else { text };
            uncaptioned.count_if(text.is_none() && self.config.caption.is_none(), &path);
            let trigger = self.config.trigger.as_deref().filter(|_| !options.regularization);
            let caption =
                caption::with_trigger(text.unwrap_or_default(), trigger.unwrap_or_default().trim());

            let mask_folder = options.depth.as_ref().or(options.masks.as_ref());
            let file = mask_folder.and_then(|mask_folder| {
                let file_name = relative.file_name().map_or(relative, Path::new);
                let candidates = [mask_folder.join(relative), mask_folder.join(file_name)];
                candidates.iter().find_map(|candidate| Some(masks.take(candidate, &[])?.into()))
            });
            let mask = match (pairs.remove(&path).or(file), &options.depth) {
                (Some(file), Some(_)) => Some(Mask::Depth(DepthFile::new(file, &options))),
                (None, Some(maps)) => {
                    (self.skip)(&path, &format!("has no depth map in `{}`", maps.display()));
                    continue;
                }
                (Some(file), None) => Some(Mask::File(file, [0; 32])),
                (None, None) => options.alpha_mask.then_some(Mask::Alpha),
            };
            let mask = mask.map(Box::new);
            unmasked.count_if(options.masks.is_some() && mask.is_none(), &path);

            let size = header.size;
            used_headers.push(header);
            let (bucket, scaled) = buckets.fit(size);
            let repeats = repeats * options.repeats;
            items.push(Item {
                path,
                caption,
                folder,
                repeats,
                size,
                scaled,
                bucket,
                digest: [0; 32],
                mask,
                decoding_bytes: 0,
            });
        }
        for (items, headers) in items[first..].chunks_mut(GROUP).zip(used_headers.chunks(GROUP)) {
            cancel::check()?;
            let pairs = items.par_iter_mut().zip(headers);
            pairs.for_each(|(item, header)| item.forecast_decoding(header));
        }

        let count = items.len() - first;
        if count == 0 {
            return Err(no_pictures(&options.folder));
        }
        let unused = Tally::of(captions.files.left_over());
        let unmatched = Tally::of(captions.listed.left_over());
        for (tally, what, remedy) in [
            (
                uncaptioned,
                format!("of {count} pictures have no caption"),
                "; add .txt files, or use --caption",
            ),
            (unmasked, format!("of {count} pictures have no mask, and train whole"), ""),
            (unused, "caption files are not used".into(), ""),
            (unmatched, "pictures in the metadata are not there".into(), ""),
        ] {
            if let Some(first) = tally.first {
                (self.report)(Event::notice(format!(
                    "{} {what}, such as `{}`{remedy}",
                    tally.count,
                    first.display()
                )));
            }
        }
        Ok(())
    }
}

/// The captions that are written down in one folder.
struct Captions {
    extensions: Vec<String>,
    files: Sidecars,
    listed: Metadata,
    /// With kohya's metadata file, a picture's own caption file is ignored.
    only_listed: bool,
}

impl Captions {
    /// Takes their files out of `files`.
    fn gather(options: &Pictures, files: &mut Vec<PathBuf>) -> Result<Self> {
        let extensions: Vec<String> = match &options.caption_extension {
            Some(named) => vec![named.trim_start_matches('.').to_lowercase()],
            None => caption::EXTENSIONS.map(Into::into).into(),
        };
        let is_caption = |extension: String| {
            caption::EXTENSIONS.contains(&&*extension) || extensions.contains(&extension)
        };
        let caption_files = files.extract_if(.., |path| is_caption(extension(path))).collect();

        let mut listed = Metadata::default();
        for file in files.extract_if(.., |path| path.ends_with("metadata.jsonl")) {
            listed.read(&file, crate::files::folder(&file), &options.separator)?;
        }
        if let Some(file) = &options.metadata {
            listed.read(file, &options.folder, &options.separator)?;
        }
        files.shrink_to_fit();
        Ok(Self {
            extensions,
            files: Sidecars::new(caption_files),
            listed,
            only_listed: options.metadata.is_some(),
        })
    }

    fn take(&mut self, picture: &Path, report: &dyn Fn(Event)) -> Result<Option<String>> {
        let listed = self.listed.take(picture);
        if self.only_listed {
            return Ok(listed);
        }
        let Some(file) = self.files.take(picture, &self.extensions) else { return Ok(listed) };
        let lines = caption::lines(file)?;
        if let count @ 2.. = lines.len() {
            report(Event::notice(format!(
                "only the first of the {count} lines in `{}` is the caption",
                file.display()
            )));
        }
        Ok(lines.into_iter().next().or(listed))
    }
}

/// How many files have something wrong with them, and the first.
#[derive(Default)]
struct Tally {
    count: usize,
    first: Option<PathBuf>,
}

impl Tally {
    fn of<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        let mut tally = Self::default();
        paths.for_each(|path| tally.count_if(true, path));
        tally
    }

    fn count_if(&mut self, holds: bool, path: &Path) {
        self.count += usize::from(holds);
        if holds && self.first.as_ref().is_none_or(|first| path < first) {
            self.first = Some(path.into());
        }
    }
}

/// The repeats and the caption that a picture has from its subfolder, such as `10_sks dog`.
fn subfolder(relative: &Path, meaning: Subfolders) -> Result<(usize, &str), picture::Flaw> {
    let name = relative.parent().and_then(|folders| folders.iter().next());
    let parts = name.and_then(|name| name.to_str()?.split_once('_'));
    let numbered = parts.and_then(|(repeats, text)| Some((repeats.parse().ok()?, text.trim())));
    match (meaning, numbered) {
        (Subfolders::Skip, _) if name.is_some() => {
            Err("is in a subfolder, and the config names none".into())
        }
        (Subfolders::Numbered, Some((0, _))) => Err("is in a folder of 0 repeats".into()),
        // Years and dates, as in `2024_holiday`, are not repeats.
        (Subfolders::Auto, Some(numbered @ (1..=1000, _)))
        | (Subfolders::Numbered, Some(numbered @ (1..=100_000, _))) => Ok(numbered),
        _ => Ok((1, "")),
    }
}

fn verify(item: &mut Item, known: impl Fn(&Item) -> bool) -> Result<(), picture::Flaw> {
    let bytes = picture::read(&item.path)?;
    item.digest = blake3::hash(&bytes).into();
    let (what, path) = match item.mask.as_deref() {
        Some(Mask::File(path, _)) => ("mask", path.clone()),
        Some(Mask::Depth(file)) => ("depth map", file.path.clone()),
        _ if known(item) => return Ok(()),
        _ => return picture::decode(&bytes).map(drop),
    };

    let of_mask = |flaw| format!("has a {what}, `{}`, that {flaw}", path.display());
    let mask_bytes = picture::read(&path).map_err(of_mask)?;
    match item.mask.as_deref_mut() {
        Some(Mask::File(_, digest)) => *digest = blake3::hash(&mask_bytes).into(),
        Some(Mask::Depth(file)) => file.digest = file.hash(&mask_bytes),
        _ => {}
    }
    if known(item) {
        return Ok(());
    }

    picture::decode(&bytes)?;
    match item.mask.as_deref() {
        Some(Mask::Depth(file)) => file.decode(&mask_bytes, item.size).map(drop),
        _ => picture::decode(&mask_bytes)
            .and_then(|(mask, _)| picture::check_shape(mask.dimensions(), item.size)),
    }
    .map_err(of_mask)
}

/// Each picture's header or flaw. A folder on a slow disk takes long, so this can be cancelled.
fn read_headers(files: &[PathBuf]) -> Result<Vec<Result<Header, String>>> {
    let mut headers = Vec::with_capacity(files.len());
    for group in files.chunks(GROUP) {
        cancel::check()?;
        headers.par_extend(group.par_iter().map(|path| picture::header(path)));
    }
    Ok(headers)
}
