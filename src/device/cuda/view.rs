//! Shows a toolkit to cudarc and CubeCL in the one layout that they know: libraries under plain
//! names on the library path, and all headers in `CUDA_PATH/include`.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

use walkdir::WalkDir;

use super::toolkit::Toolkit;
use crate::{files, system};

/// Holds the toolkit's version, in a process that has been given one.
pub const GIVEN: &str = "LORAKILN_CUDA_TOOLKIT";

/// The variables under which a process uses `toolkit`.
pub fn environment(toolkit: &Toolkit) -> io::Result<Vec<(&'static str, OsString)>> {
    let name = blake3::hash(format!("{toolkit:?}").as_bytes()).to_hex();
    let folder = std::path::absolute(files::cache_folder().join("cuda").join(&name[..16]))?;
    let toolkit_root = match &toolkit.headers[..] {
        [one] => one.parent(),
        _ => None,
    };
    if !folder.exists() {
        fs::create_dir_all(files::folder(&folder))?;
        let draft = tempfile::tempdir_in(files::folder(&folder))?;
        fill(draft.path(), toolkit, toolkit_root.is_none())?;
        // Another process may have been quicker.
        fs::rename(draft.path(), &folder)
            .or_else(|error| folder.metadata().map(drop).or(Err(error)))?;
    }

    let old = env::var_os(system::LIBRARY_PATH).unwrap_or_default();
    let old = env::split_paths(&old).filter(|folder| !folder.as_os_str().is_empty());
    // On Windows a link may not be possible, and cuBLASLt is too large to copy.
    let cublas = toolkit.cublas.iter().filter(|_| cfg!(windows));
    let last = cublas.map(|file| files::folder(file).to_owned());
    let libraries = env::join_paths([folder.join("lib")].into_iter().chain(old).chain(last));
    let [major, minor] = toolkit.version;
    Ok(vec![
        (system::LIBRARY_PATH, libraries.map_err(io::Error::other)?),
        ("CUDA_PATH", toolkit_root.unwrap_or(&folder).into()),
        (GIVEN, format!("{major}.{minor}").into()),
    ])
}

fn fill(folder: &Path, toolkit: &Toolkit, with_headers: bool) -> io::Result<()> {
    let place = |file: &Path, name: &Path| {
        fs::create_dir_all(files::folder(name))?;
        system::link(file, name).or_else(|_| fs::copy(file, name).map(drop))
    };
    let library = |name: &str| folder.join(format!("lib/{DLL_PREFIX}{name}{DLL_SUFFIX}"));
    place(&toolkit.compiler, &library("nvrtc"))?;
    place(
        &toolkit.builtins,
        &folder.join("lib").join(toolkit.builtins.file_name().unwrap_or_default()),
    )?;
    // Training does without it.
    if let Some(file) = &toolkit.cublas {
        system::link(file, &library("cublasLt")).ok();
    }
    for headers in toolkit.headers.iter().filter(|_| with_headers) {
        let mut links = files::LinkVisits::default();
        for file in WalkDir::new(headers).follow_links(true) {
            let file = file?;
            links.count(&file).map_err(io::Error::other)?;
            let name = folder
                .join("include")
                .join(file.path().strip_prefix(headers).map_err(io::Error::other)?);
            if file.file_type().is_file() && !name.exists() {
                place(file.path(), &name)?;
            }
        }
    }
    Ok(())
}
