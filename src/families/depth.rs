//! How files say that they hold one of Marigold's depth models (Ke et al., 2024).

use std::path::Path;

use crate::containers::{JsonConfig, TensorFile};

/// The metadata by which a single file says that it predicts depth. Other UNets have eight inputs too.
pub const TASK: [&str; 2] = ["lorakiln_task", "depth"];

/// The metadata, and the key of `model_index.json`, with the longer side that suits a model.
pub const SIDE: &str = "default_processing_resolution";

pub const PIPELINE: &str = "MarigoldDepthPipeline";

/// The weight whose inputs are doubled, so that the denoiser is also given the picture.
pub const FIRST_LAYER: &str = "conv_in.weight";
/// The remedy for a model that cannot learn depth.
pub const USE_CAPABLE: &str = "choose Stable Diffusion 2 or 1.x";

pub fn is_folder_of_one(folder: &Path) -> bool {
    JsonConfig::read(&folder.join("model_index.json")).is_ok_and(|JsonConfig { value, .. }| {
        [PIPELINE, "MarigoldPipeline"].iter().any(|name| value["_class_name"] == *name)
            && value["prediction_type"].as_str().is_none_or(|kind| kind == "depth")
    })
}

pub fn is_file_of_one(file: &TensorFile) -> bool {
    file.metadata(TASK[0]) == Some(TASK[1])
}
