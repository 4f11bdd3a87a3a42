//! Identifies this build of the program, and caches the kernels that it compiles.

use std::sync::Once;
use std::{env, fs};

use crate::files;

/// The builds whose compiled kernels are kept, the latest first.
const MAX_CACHED_BUILDS: usize = 3;

/// A name that changes whenever the program does.
pub fn identity() -> Option<String> {
    let file = env::current_exe().and_then(fs::metadata).ok()?;
    let hash = blake3::hash(format!("{:?}", (file.len(), file.modified().ok())).as_bytes());
    Some(hash.to_hex()[..16].into())
}

/// Has compiled kernels kept on disk, and removes those of old builds.
pub fn cache_kernels() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let folder = files::cache_folder().join("kernels");
        let Some(name) = identity() else { return };

        let mut builds: Vec<_> = fs::read_dir(&folder).into_iter().flatten().flatten().collect();
        builds.retain(|file| file.path().extension().is_some_and(|extension| extension == "db"));
        builds.sort_by_cached_key(|file| file.metadata().and_then(|file| file.modified()).ok());
        for old in builds.iter().rev().skip(MAX_CACHED_BUILDS) {
            // One that stays only takes a few megabytes.
            fs::remove_file(old.path()).ok();
        }
        lorakiln_shaders::cache_kernels(&folder, &name);
    });
}
