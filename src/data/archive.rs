//! Unpacks a zip file of pictures into the cache, once.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use encoding_rs::{WINDOWS_1250, WINDOWS_1252};
use zip::{CompressionMethod, ZipArchive};

use super::listing::is_hidden;
use super::picture::Flaw;
use super::{choices, layout};
use crate::config::Subfolders;
use crate::error::{Error, Result};
use crate::size::describe;
use crate::{cancel, files};

/// The folder of the cache that holds what has been unpacked.
pub const UNPACKED: &str = "unpacked";
const MAX_ENTRIES: usize = 1_000_000;
/// Pictures hardly shrink, so one that grows more than this holds something else.
const MAX_GROWTH: u64 = 100;
/// Below this, any growth is harmless.
const ALWAYS_ALLOWED: u64 = 256 << 20;
/// What may lie beside the one folder that was zipped.
const NOTES: [&str; 2] = ["txt", "md"];
const UNPACK_IT: &str = "unpack it yourself, and give the folder";

type Archive = ZipArchive<BufReader<File>>;

pub fn is_zip(path: &Path) -> bool {
    files::extension(path) == "zip" && path.is_file()
}

/// A file in the archive, and where it goes.
struct Member {
    index: usize,
    path: PathBuf,
    bytes: u64,
}

/// The folder that stands for `zip`. What is not unpacked is added to `flaws`.
pub fn unpack(zip: &Path, cache: &Path, flaws: &mut Vec<(PathBuf, Flaw)>) -> Result<PathBuf> {
    let file = BufReader::new(files::open_plain(zip)?);
    let mut archive = ZipArchive::new(file).map_err(|error| damaged(zip, error))?;
    if archive.len() > MAX_ENTRIES {
        let cause = format!("holds {} files, and the limit is {MAX_ENTRIES}", archive.len());
        return Err(Error::file(zip, cause, UNPACK_IT));
    }
    let (members, digest) = members(zip, &archive, flaws)?;
    check_growth(zip, &members)?;

    // The name may give repeats and a caption, as a folder's does.
    let name = zip.file_stem().filter(|stem| !is_hidden(stem)).unwrap_or("pictures".as_ref());
    let root = cache.join(UNPACKED).join(&digest.to_hex()[..16]).join(name);
    fs::create_dir_all(&root).map_err(|error| Error::writing(&root, error))?;
    let is_missing = |member: &&Member| {
        !root.join(&member.path).metadata().is_ok_and(|file| file.len() == member.bytes)
    };
    let missing = Vec::from_iter(members.iter().filter(is_missing));
    files::check_disk_space(
        &root,
        missing.iter().map(|member| member.bytes).sum(),
        "the unpacked pictures",
        "set LORAKILN_CACHE to a folder on another disk",
    )?;
    for member in missing {
        cancel::check()?;
        write(zip, &mut archive, member, &root.join(&member.path))?;
    }

    // Zipping a folder puts everything under its name, which counts if it is numbered.
    let (notes, rest): (Vec<_>, Vec<_>) = members.iter().partition(|member| {
        member.path.iter().count() == 1 && NOTES.contains(&&*files::extension(&member.path))
    });
    let tops = rest.iter().map(|member| member.path.parent()?.iter().next());
    Ok(match Vec::from_iter(BTreeSet::from_iter(tops))[..] {
        [Some(only)] if layout::numbered(only, Subfolders::Numbered).is_none() => {
            let flaw = "lies outside the folder of pictures";
            flaws.extend(notes.iter().map(|note| (zip.join(&note.path), flaw.into())));
            root.join(only)
        }
        _ => root,
    })
}

/// The files to unpack, and a hash of their names and checksums.
fn members(
    zip: &Path,
    archive: &Archive,
    flaws: &mut Vec<(PathBuf, Flaw)>,
) -> Result<(Vec<Member>, blake3::Hash)> {
    // Windows writes names in its own code page, which one name is too short to show.
    let legacy = archive.file_names_raw().filter(|name| str::from_utf8(name).is_err());
    let encoding = files::guess_encoding(&Vec::from_iter(legacy).join(&b'\n'));
    // For Latin letters that is the one of DOS, which the detector lacks and the format names.
    let is_latin = [WINDOWS_1250, WINDOWS_1252].contains(&encoding);
    let mut hasher = blake3::Hasher::new();
    let mut members = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_data(index).map_err(|error| damaged(zip, error))?;
        let raw = entry.name_raw();
        let name = match str::from_utf8(raw) {
            Ok(name) => name.into(),
            Err(_) if is_latin => entry.name().map_err(|error| damaged(zip, error))?,
            Err(_) => encoding.decode(raw).0,
        };
        let name = name.replace('\\', "/");
        let Some(path) = enclosed(&name) else {
            let flaw = "has a path that leads out of its zip file";
            flaws.push((format!("{}/{name}", zip.display()).into(), flaw.into()));
            continue;
        };
        if name.ends_with('/') || path.file_name().is_none() || is_in_hiding(&path) {
            continue;
        }
        if entry.is_symlink() {
            flaws.push((zip.join(path), "is a link within a zip file".into()));
            continue;
        }
        if entry.encrypted() {
            return Err(Error::file(zip, "is locked with a password", UNPACK_IT));
        }
        if ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&entry.compression()) {
            return Err(Error::file(zip, "is compressed otherwise than by Deflate", UNPACK_IT));
        }
        hasher.update(format!("{name:?} {} {}", entry.size(), entry.crc32()).as_bytes());
        members.push(Member { index, path, bytes: entry.size() });
    }
    Ok((members, hasher.finalize()))
}

/// Whether a relative path is hidden. The choices about pictures travel with them.
pub fn is_in_hiding(path: &Path) -> bool {
    let visible = path.parent().filter(|_| path.ends_with(choices::NAME)).unwrap_or(path);
    visible.iter().any(is_hidden)
}

/// `name` as a path, unless it could lead out of the folder that it is joined to.
pub fn enclosed(name: &str) -> Option<PathBuf> {
    let has_drive = cfg!(windows) && name.contains(':');
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    let is_plain = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && !has_drive && !name.contains('\0')).then(|| parts.collect())
}

fn check_growth(zip: &Path, members: &[Member]) -> Result {
    let packed = zip.metadata().map_err(|error| Error::reading(zip, &error))?.len();
    let unpacked = members.iter().map(|member| member.bytes).fold(0, u64::saturating_add);
    if unpacked <= ALWAYS_ALLOWED.max(packed.saturating_mul(MAX_GROWTH)) {
        return Ok(());
    }
    let cause =
        format!("would unpack to {}, more than {MAX_GROWTH} times its size", describe(unpacked));
    Err(Error::file(zip, cause, format!("if you trust it, {UNPACK_IT}")))
}

fn write(zip: &Path, archive: &mut Archive, member: &Member, to: &Path) -> Result {
    let folder = files::folder(to);
    fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
    let packed = archive.by_index(member.index).map_err(|error| damaged(zip, error))?;
    // The limits hold for the sizes that the archive states, so no more than those is read.
    let mut packed = packed.take(member.bytes + 1);
    let mut is_damaged = false;
    let written = files::write_with(to, |file| {
        let copied = io::copy(&mut packed, file).and_then(|bytes| match bytes == member.bytes {
            true => Ok(()),
            false => Err(io::ErrorKind::InvalidData.into()),
        });
        is_damaged = copied.as_ref().is_err_and(|error| error.raw_os_error().is_none());
        copied
    });
    written.map_err(|error| match is_damaged {
        true => damaged(zip, format!("`{}` does not unpack", member.path.display())),
        false => error,
    })
}

fn damaged(zip: &Path, cause: impl std::fmt::Display) -> Error {
    Error::file(zip, format!("is damaged, or no zip file: {cause}"), "fetch or make it again")
}
