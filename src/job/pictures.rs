//! Compares a job's pictures with those that a stored run was trained on.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;

use crate::config::{Pictures, TrainConfig, native};
use crate::data::{Item, Listing, caption, choices, picture};
use crate::files;

/// The files that are named of each kind of difference.
const MAX_NAMED: usize = 3;
/// No larger file is read for captions.
const MAX_TEXT_BYTES: u64 = 1 << 30;

/// A hash of the files in a run's folders that does not depend on how they are understood: each
/// one's name and length, and the bytes of any that may hold text.
pub fn sources(config: &TrainConfig, listings: &[Listing]) -> String {
    let mut hasher = blake3::Hasher::new();
    let outputs = files::run::RunFiles::of(&config.out);
    for Listing { options, files, masks, references, .. } in listings {
        let lists = options.metadata.iter().chain(&options.depth);
        let choices = choices::files(files);
        let found = files.iter().chain(masks).chain(references.iter().flatten());
        for path in found.chain(lists).chain(&choices) {
            let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { continue };
            if path.file_name().is_some_and(|name| outputs.includes(name)) {
                continue;
            }
            hasher.update(path.as_os_str().as_encoded_bytes()).update(&file.len().to_le_bytes());
            let extension = files::extension(path);
            let named = options.caption_extension.as_ref().map(|end| end.to_lowercase());
            let is_list =
                [&options.metadata, &options.depth].iter().any(|list| list.as_ref() == Some(path));
            let is_text = is_list
                || ["txt", "caption", "json", "jsonl", "csv"].contains(&&*extension)
                || named.is_some_and(|named| named.trim_start_matches('.') == extension);
            if is_text && file.len() <= MAX_TEXT_BYTES {
                // One that cannot be read is reported by whatever needs it.
                std::fs::File::open(path)
                    .and_then(|file| hasher.update_reader(file).map(drop))
                    .ok();
            }
        }
    }
    hasher.finalize().to_string()
}

/// `present` in the order of `stored`, whatever its files are called now. New pictures come last.
pub fn in_stored_order(present: &[Item], stored: &[Item], folders: &[Pictures]) -> Vec<Item> {
    let places = pair(present, stored, folders);
    let mut placed = Vec::from_iter(present.iter().zip(places));
    placed.sort_by_key(|(_, place)| place.unwrap_or(usize::MAX));
    placed.into_iter().map(|(item, _)| item.clone()).collect()
}

/// Whether the pictures, masks and references of `stored` are still in their files, byte for byte.
pub fn are_intact(stored: &[Item], present: &[Item]) -> bool {
    // A file that is both is taken as the picture, which may have a mask.
    let present = present.iter().flat_map(|item| &item.references).chain(present);
    let by_path: HashMap<_, _> = present.map(|item| (&item.path, item)).collect();
    stored.iter().flat_map(Item::with_references).all(|item| match by_path.get(&item.path) {
        Some(now) if now.mask.is_some() == item.mask.is_some() => {
            now.digest == item.digest && now.mask_digest() == item.mask_digest()
        }
        _ => picture::read(&item.path).is_ok_and(|bytes| blake3::hash(&bytes) == item.digest),
    })
}

/// What differs, as phrases that name the files.
pub fn differences(present: &[Item], stored: &[Item], folders: &[Pictures]) -> Vec<String> {
    let mut is_kept = vec![false; stored.len()];
    let mut kinds: [Vec<String>; 8] = Default::default();
    for (item, place) in present.iter().zip(pair(present, stored, folders)) {
        let name = format!("`{}`", item.path.display());
        let Some(place) = place else {
            kinds[0].push(format!("{name} is new"));
            continue;
        };
        is_kept[place] = true;
        let earlier = &stored[place];
        let changes = [
            (item.digest != earlier.digest).then(|| format!("{name} is another picture")),
            (item.caption != earlier.caption).then(|| another_caption(&item.path)),
            (item.repeats != earlier.repeats).then(|| {
                format!("{name} has {} repeats and had {}", item.repeats, earlier.repeats)
            }),
            (item.mask_digest() != earlier.mask_digest())
                .then(|| format!("{name} has another mask")),
            other_references(item, earlier),
            (item.crop != earlier.crop).then(|| format!("{name} has another crop")),
        ];
        kinds[1..].iter_mut().zip(changes).for_each(|(kind, change)| kind.extend(change));
    }
    let gone = stored.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept);
    kinds[7].extend(gone.map(|(item, _)| format!("`{}` is gone", item.path.display())));
    kinds.into_iter().flat_map(first_few).collect()
}

fn other_references(item: &Item, earlier: &Item) -> Option<String> {
    let name = item.path.display();
    let (count, earlier_count) = (item.references.len(), earlier.references.len());
    if count != earlier_count {
        return Some(format!(
            "the references of `{name}` number {count}, and were {earlier_count}"
        ));
    }
    let mut both = item.references.iter().zip(&earlier.references);
    let (reference, _) = both.find(|(now, then)| now.digest != then.digest)?;
    Some(format!("`{name}` has another reference in `{}`", reference.path.display()))
}

fn another_caption(picture: &Path) -> String {
    let mut files = caption::EXTENSIONS.iter().map(|extension| picture.with_extension(extension));
    let file = files.find(|file| file.exists()).map(|file| format!(" in `{}`", file.display()));
    format!("`{}` has another caption{}", picture.display(), file.unwrap_or_default())
}

fn first_few(mut phrases: Vec<String>) -> Vec<String> {
    // A picture that is listed at several resolutions is named once.
    phrases.sort();
    phrases.dedup();
    if phrases.len() > MAX_NAMED {
        let rest = phrases.drain(MAX_NAMED..).count();
        phrases[MAX_NAMED - 1] += &format!(", and so for {rest} more");
    }
    phrases
}

/// For each of `present`, its place among `stored`: by all that it teaches, or else by its picture
/// alone, or else by its file's name.
fn pair(present: &[Item], stored: &[Item], folders: &[Pictures]) -> Vec<Option<usize>> {
    let mut first_alike = HashMap::new();
    let kind = |(index, folder): (usize, &Pictures)| {
        let settings = native::tree(&Pictures { folder: Default::default(), ..folder.clone() });
        *first_alike.entry(settings.to_string()).or_insert(index)
    };
    let kinds = folders.iter().enumerate().map(kind).collect();
    let mut pairing = Pairing {
        present,
        stored,
        kinds,
        places: vec![None; present.len()],
        taken: vec![false; stored.len()],
    };
    pairing.by(|item| {
        (item.digest, &item.caption, item.repeats, item.mask_digest(), item.reference_digests())
    });
    pairing.by(|item| item.digest);
    pairing.by(|item| item.path.file_name());
    pairing.places
}

struct Pairing<'a> {
    present: &'a [Item],
    stored: &'a [Item],
    /// For each folder, the first that has its settings.
    kinds: Vec<usize>,
    places: Vec<Option<usize>>,
    taken: Vec<bool>,
}

impl<'a> Pairing<'a> {
    /// Pairs those that are still single and share a key and a kind of folder, in their order.
    fn by<K: Hash + Eq>(&mut self, key: impl Fn(&'a Item) -> K) {
        let key = |item: &'a Item| (self.kinds.get(item.folder), key(item));
        let mut free = HashMap::<_, Vec<usize>>::new();
        for (place, item) in self.stored.iter().enumerate().rev().filter(|(at, _)| !self.taken[*at])
        {
            free.entry(key(item)).or_default().push(place);
        }
        let singles =
            self.present.iter().zip(&mut self.places).filter(|(_, place)| place.is_none());
        for (item, place) in singles {
            *place = free.get_mut(&key(item)).and_then(Vec::pop);
            place.inspect(|place| self.taken[*place] = true);
        }
    }
}
