//! Has CubeCL keep compiled kernels on disk: PTX for CUDA, and SPIR-V for Vulkan.

use std::path::Path;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::records::RecordLevel;

/// Keeps them in `folder`, in a file that starts with `name`. Only the first call counts, and only
/// before a card is opened. Where the file cannot be used, kernels are compiled each time.
pub fn cache_kernels(folder: &Path, name: &str) {
    let mut config = CubeClRuntimeConfig::default();
    config.compilation.cache = true;
    config.environment.path = CacheConfig::Directory(folder.into());
    config.environment.name = name.into();
    config.environment.records.level = RecordLevel::Off;
    CubeClRuntimeConfig::try_set(config.override_from_env());
}
