//! Finds the pictures among a folder's files, with their captions, masks, references and buckets.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::buckets::{Buckets, DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE};
use super::byproducts::is_picture;
use super::caption::Captioner;
use super::depth::DepthFile;
use super::footprint::Header;
use super::item::{Item, Mask, is_black};
use super::layout::{self, Layout};
use super::listing::{Listing, Sidecars, no_pictures};
use super::pairing::{self, Pairing};
use super::reference::Sizing;
use super::tally::Tally;
use super::written::{Existing, Written};
use super::{byproducts, choices, picture, released};
use crate::cancel;
use crate::config::{CaptionLines, Conventions, Pictures, TrainConfig};
use crate::error::Result;
use crate::event::Event;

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

/// A picture that counts, with what its folder says of it.
pub(super) struct Entry {
    pub path: PathBuf,
    pub header: Header,
    pub caption: Option<String>,
    pub repeats: usize,
    /// OneTrainer's mask beside it.
    pub mask_label: Option<PathBuf>,
    pub references: Vec<PathBuf>,
}

impl Reader<'_> {
    /// Reads captions and the pictures' headers. A bucket's sides are multiples of `side_multiple`.
    /// `usual_lines` is what the model's family reads of a caption.
    pub fn scan(
        &self,
        listings: Vec<Listing>,
        resolution: usize,
        side_multiple: usize,
        usual_lines: CaptionLines,
    ) -> Result<Vec<Item>> {
        // A folder that is listed at several resolutions has its notices once.
        let said = RefCell::new(HashSet::new());
        let report = |event: Event| {
            if said.borrow_mut().insert(format!("{event:?}")) {
                (self.report)(event);
            }
        };
        let reader = Reader { report: &report, ..*self };
        let mut items = Vec::new();
        let mut empty = Vec::new();
        for (folder, listing) in listings.into_iter().enumerate() {
            let buckets = Buckets::new(&listing.options, resolution, side_multiple)?;
            let (first, path) = (items.len(), listing.options.folder.clone());
            reader.scan_folder(
                folder,
                listing,
                &buckets,
                side_multiple,
                usual_lines,
                &mut items,
            )?;
            empty.extend((items.len() == first).then_some(path));
        }
        if let (Some(folder), true) = (empty.first(), items.is_empty()) {
            return Err(no_pictures(folder));
        }
        empty.iter().for_each(|folder| (self.skip)(folder, "holds no pictures that can be used"));
        Ok(items)
    }

    /// The same for work that takes each picture whole, and has no use for its bucket.
    pub fn scan_unfitted(&self, listings: Vec<Listing>) -> Result<Vec<Item>> {
        self.scan(listings, DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, CaptionLines::All)
    }

    /// A folder's pictures, each with what is written for it. A folder's name does not count.
    pub fn scan_captions(&self, listing: Listing) -> Result<Vec<(Item, Existing)>> {
        let mut files = listing.files.clone();
        let mut options = listing.options.clone();
        options.conventions = layout::conventions(&options, &files);
        let quiet = Reader { report: &|_| (), skip: &|_, _| (), ..*self };
        let mut written = Written::gather(&options, CaptionLines::All, &mut files, &quiet)?;
        let items = self.scan_unfitted(vec![listing])?.into_iter();
        items.map(|item| written.existing(&item.path).map(|existing| (item, existing))).collect()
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
        let mut black = Tally::default();
        while is_usable.len() < total {
            check_stop()?;
            let rest = &mut items[is_usable.len()..];
            let sums = rest.iter().take(256).scan(0, |sum, item| {
                *sum += item.with_references().map(|one| one.decoding_bytes).max()?;
                Some(*sum)
            });
            let count = sums.take_while(|sum| *sum <= budget).count().max(1);

            let with_references = |item: &mut Item| {
                let references = item.references.iter_mut().map(|one| verify(one, &known).err());
                (Vec::from_iter(references), verify(item, &known))
            };
            let verdicts: Vec<_> = rest[..count].par_iter_mut().map(with_references).collect();
            for (item, (flaws, mut verdict)) in rest.iter().zip(verdicts) {
                for (reference, flaw) in item.references.iter().zip(flaws) {
                    let Some(flaw) = flaw else { continue };
                    (self.skip)(&reference.path, &pairing::of_reference(&flaw));
                    verdict = verdict.and(Err(pairing::UNUSABLE.into()));
                }
                match (&verdict, item.mask_file()) {
                    (Err(flaw), _) => (self.skip)(&item.path, flaw),
                    (Ok(is_black), Some(mask)) => black.count_if(*is_black, mask),
                    _ => {}
                }
                is_usable.push(verdict.is_ok());
            }
            (self.report)(Event::progress("reading pictures", is_usable.len(), total));
        }
        black.report("masks are wholly black", ", so their pictures teach nothing", self.report);
        let mut marks = is_usable.into_iter();
        items.retain(|_| marks.next() == Some(true));
        Ok(items)
    }

    fn scan_folder(
        &self,
        folder: usize,
        listing: Listing,
        buckets: &Buckets,
        side_multiple: usize,
        usual_lines: CaptionLines,
        items: &mut Vec<Item>,
    ) -> Result {
        let Listing { mut options, files, masks, references, ignores_references, mut pairs, flaws } =
            listing;
        options.conventions = layout::conventions(&options, &files);
        flaws.iter().for_each(|(path, flaw)| (self.skip)(path, flaw));
        let named = files.iter().filter(|path| !references.is_empty() && is_picture(path));
        let named = Vec::from_iter(named.cloned());
        let mut entries = match options.conventions {
            Conventions::FirstRelease => released::entries(self, &options, files)?,
            _ => self.entries(&options, options.lines(usual_lines), ignores_references, files)?,
        };
        let crops = choices::apply(self, &options, &mut entries)?;
        let pairing = Pairing::new(self, &options, &named, &references, &mut entries)?;
        let sizing = Sizing { options: &options, buckets, side_multiple };
        let first = items.len();
        let captioner = Captioner::new(&options, self.config.trigger.as_deref());
        let masks = Sidecars::new(masks);
        let mut headers = Vec::new();
        let mut uncaptioned = Tally::default();
        let mut unmasked = Tally::default();
        items.reserve_exact(entries.len());

        for Entry { path, header, caption, repeats, mask_label, references } in entries {
            let file = pairs.remove(&path).or_else(|| mask_file(&masks, &options, &path));
            let mask = match (file, &options.depth) {
                (Some(file), Some(_)) => Some(Mask::Depth(DepthFile::new(file, &options))),
                (None, Some(maps)) => {
                    (self.skip)(&path, &format!("has no depth map in `{}`", maps.display()));
                    continue;
                }
                (file, None) => {
                    let file = file.or(mask_label).map(|file| Mask::File(file, [0; 32]));
                    file.or(options.alpha_mask.then_some(Mask::Alpha))
                }
            };
            unmasked.count_if(options.masks.is_some() && mask.is_none(), &path);
            // A depth model is trained on the empty prompt.
            let caption = if options.depth.is_some() { Some(String::new()) } else { caption };
            let is_meant = self.config.caption.is_some() && !options.regularization;
            uncaptioned.count_if(caption.is_none() && !is_meant, &path);

            let size = header.size;
            headers.push(header);
            let (bucket, scaled) = buckets.fit(size);
            let item = items.push_mut(Item {
                crop: crops.get(&path).copied(),
                path,
                caption: captioner.with_trigger(&caption.unwrap_or_default()),
                folder,
                repeats: repeats.saturating_mul(options.repeats),
                size,
                scaled,
                bucket,
                mask: mask.map(Box::new),
                ..Item::default()
            });
            let references = references.into_iter().map(|path| pairing.item(path, item, &sizing));
            item.references = references.collect();
        }
        for (items, headers) in items[first..].chunks_mut(GROUP).zip(headers.chunks(GROUP)) {
            cancel::check()?;
            let pairs = items.par_iter_mut().zip(headers);
            pairs.for_each(|(item, header)| item.forecast_decoding(header));
        }

        let count = items.len() - first;
        let (what, remedy) = match options.regularization {
            true => {
                ("class pictures", "; add .txt files, or give their folder a name like `1_dog`")
            }
            false => ("pictures", "; add .txt files, or use --caption"),
        };
        uncaptioned.report(&format!("of {count} {what} have no caption"), remedy, self.report);
        let what = format!("of {count} pictures have no mask, and train whole");
        unmasked.report(&what, "", self.report);
        Ok(())
    }

    /// The pictures among `files` that count, by the folder's conventions.
    fn entries(
        &self,
        options: &Pictures,
        lines: CaptionLines,
        ignores_references: bool,
        mut files: Vec<PathBuf>,
    ) -> Result<Vec<Entry>> {
        let mut written = Written::gather(options, lines, &mut files, self)?;
        if ignores_references {
            Tally::of(written.listed.drop_references().iter().map(PathBuf::as_path)).report(
                "pictures have references in the metadata",
                "; the model takes none, so they are trained on without",
                self.report,
            );
        }
        written.listed.take_references(&mut files);
        let labels = take_mask_labels(options, &mut files);
        let pictures = self.pictures(files, |path| written.pass_over(path))?;
        let paths = Vec::from_iter(pictures.iter().map(|(path, _)| path.clone()));
        let layout =
            Layout::new(options, paths.iter().map(PathBuf::as_path), |path| written.has(path))?;
        let (own_repeats, own_caption) = layout.own_number().unwrap_or((1, ""));
        // The run's caption describes the subject.
        let of_run = self.config.caption.as_deref().filter(|_| !options.regularization);
        let given =
            options.caption.as_deref().into_iter().chain(of_run).find(|own| !own.is_empty());

        let subjects = self.subjects_within(options);
        let mut entries = Vec::new();
        let mut overruled = Tally::default();
        let mut labelled = Tally::default();
        for (index, (path, header)) in pictures.into_iter().enumerate() {
            let mask_label = labels.get(&byproducts::mask_label(&path)).cloned();
            let place = if written.listed.is_companion(&path) {
                Err("goes with another picture in the metadata".into())
            } else if subjects.iter().any(|folder| path.starts_with(folder)) {
                Err("shows the subject, and is no class picture".into())
            } else {
                layout.place(index)
            };
            let placed = place.and_then(|place| Ok((place, written.listed.references(&path)?)));
            let Ok((place, references)) = placed.inspect_err(|flaw| (self.skip)(&path, flaw))
            else {
                written.pass_over(&path);
                continue;
            };
            let text = if options.depth.is_some() { None } else { written.take(&path)? };
            if options.metadata.is_some() && text.is_none() {
                (self.skip)(&path, "is not in the metadata file");
                continue;
            }
            if options.conventions == Conventions::Musubi && text.is_none() && !written.has(&path) {
                (self.skip)(&path, "has no caption file, which musubi-tuner asks for");
                continue;
            }

            let text = text.filter(|text| !text.is_empty());
            let (repeats, named) = place.unwrap_or((own_repeats, ""));
            overruled.count_if(text.is_none() && !named.is_empty() && given.is_some(), &path);
            let mut others = [Some(named), given, Some(own_caption)].into_iter().flatten();
            let caption = text.or_else(|| others.find(|text| !text.is_empty()).map(Into::into));
            mask_label.iter().for_each(|label| labelled.count_if(true, label));
            entries.push(Entry { path, header, caption, repeats, mask_label, references });
        }

        layout.report(self.report);
        written.report(self.report);
        overruled.report(
            "pictures take their caption and repeats from their folder's name, and not from --caption",
            "; --set pictures.subfolders=plain ignores the names",
            self.report,
        );
        labelled.report("masks beside their pictures weight the loss", "", self.report);
        Ok(entries)
    }

    /// The folders of pictures to learn that lie within that of `class`, if it is a class's.
    fn subjects_within(&self, class: &Pictures) -> Vec<PathBuf> {
        let outer = class.regularization.then(|| class.folder.canonicalize().ok()).flatten();
        let Some(outer) = outer else { return Vec::new() };
        let within = |subject: &Pictures| {
            let real = subject.folder.canonicalize().ok().filter(|real| *real != outer)?;
            Some(class.folder.join(real.strip_prefix(&outer).ok()?))
        };
        let folders = self.config.all_pictures();
        folders.iter().filter(|folder| !folder.regularization).filter_map(within).collect()
    }

    /// Those of `files` whose headers are sound. A folder on a slow disk takes long, so this can be
    /// cancelled.
    pub(super) fn pictures(
        &self,
        files: Vec<PathBuf>,
        mut on_flaw: impl FnMut(&Path),
    ) -> Result<Vec<(PathBuf, Header)>> {
        let mut headers = Vec::with_capacity(files.len());
        for group in files.chunks(GROUP) {
            cancel::check()?;
            headers.par_extend(group.par_iter().map(|path| picture::header(path)));
        }
        let mut pictures = Vec::with_capacity(files.len());
        for (path, header) in files.into_iter().zip(headers) {
            match header {
                Ok(header) => pictures.push((path, header)),
                Err(flaw) => {
                    (self.skip)(&path, &flaw);
                    on_flaw(&path);
                }
            }
        }
        Ok(pictures)
    }
}

/// Takes OneTrainer's masks out of `files`, where they are to be used and their pictures are there.
fn take_mask_labels(options: &Pictures, files: &mut Vec<PathBuf>) -> HashSet<PathBuf> {
    let is_known = matches!(options.conventions, Conventions::Lorakiln | Conventions::OneTrainer);
    if !is_known || !options.mask_labels || options.depth.is_some() {
        return HashSet::new();
    }
    let wanted = files.iter().map(|path| byproducts::mask_label(path));
    let labels = HashSet::from_iter(wanted.filter(|label| files.binary_search(label).is_ok()));
    files.retain(|path| !labels.contains(path));
    labels
}

/// The picture's file in the folder of masks or depth maps, in a like subfolder or at its top.
fn mask_file(masks: &Sidecars, options: &Pictures, picture: &Path) -> Option<PathBuf> {
    let folder = options.depth.as_ref().or(options.masks.as_ref())?;
    let relative = picture.strip_prefix(&options.folder).unwrap_or(picture);
    let name = relative.file_name().map_or(relative, Path::new);
    let is_released = options.conventions == Conventions::FirstRelease;
    let extensions = if is_released { &[][..] } else { &picture::EXTENSIONS };
    let find = |place: &Path| masks.find(&folder.join(place), extensions);
    find(relative).or_else(|| find(name)).map(Into::into)
}

/// Returns whether its mask was decoded, and found to be black.
fn verify(item: &mut Item, known: impl Fn(&Item) -> bool) -> Result<bool, picture::Flaw> {
    let bytes = picture::read(&item.path)?;
    item.digest = blake3::hash(&bytes).into();
    let (what, path) = match item.mask.as_deref() {
        Some(Mask::File(path, _)) => ("mask", path.clone()),
        Some(Mask::Depth(file)) => ("depth map", file.path.clone()),
        _ if known(item) => return Ok(false),
        _ => return picture::decode(&bytes).map(|_| false),
    };

    let of_mask = |flaw| format!("has a {what}, `{}`, that {flaw}", path.display());
    let mask_bytes = picture::read(&path).map_err(of_mask)?;
    match item.mask.as_deref_mut() {
        Some(Mask::File(_, digest)) => *digest = blake3::hash(&mask_bytes).into(),
        Some(Mask::Depth(file)) => file.digest = file.hash(&mask_bytes),
        _ => {}
    }
    if known(item) {
        return Ok(false);
    }

    picture::decode(&bytes)?;
    match item.mask.as_deref() {
        Some(Mask::Depth(file)) => file.decode(&mask_bytes, item.size).map(|_| false),
        _ => picture::decode(&mask_bytes).and_then(|(mask, _)| {
            picture::check_shape(mask.dimensions(), item.size)?;
            Ok(is_black(&mask))
        }),
    }
    .map_err(of_mask)
}
