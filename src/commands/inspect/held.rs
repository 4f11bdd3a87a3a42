//! Which presets' networks a file, or the folder of one network, holds.

use std::path::Path;

use crate::autograd::Part;
use crate::containers::{Component, NetworkFiles, TensorFile, folder};
use crate::families::{self, Models, Preset, Scale, vae};

/// A network that a file or a folder holds, taken as one of a preset's.
pub struct Held {
    pub preset: &'static Preset,
    pub files: NetworkFiles,
}

impl Held {
    /// Every way to take the networks in `file`, or in the folder at `path`.
    pub fn all(path: &Path, file: &TensorFile) -> Vec<Self> {
        let find = |component: &'static Component| match path.is_dir() {
            true => folder::network(path, component).ok(),
            false => NetworkFiles::within(component, file),
        };
        let of_preset = |preset: &'static Preset| {
            preset.components().filter_map(find).map(move |files| Self { preset, files })
        };
        let is_marked = |held: &Self| held.files.shape(held.files.component.marker_key).is_some();
        families::presets().flat_map(of_preset).filter(is_marked).collect()
    }

    /// Whether the preset takes a network of this kind.
    pub fn is_accepted(&self) -> bool {
        let Self { preset, files } = self;
        let mut architecture = preset.architecture(Scale::Published);
        match files.part() {
            Part::Text(index) => {
                architecture.networks.text_encoders_mut()[index].read_sizes(files).is_ok()
            }
            Part::Vae => vae::read(files.path(), files, &architecture.vae).is_ok(),
            Part::Denoiser => true,
            Part::Vision => false,
        }
    }

    /// Whether it also has the shapes of the published model's.
    pub fn fits(&self) -> bool {
        let architecture = self.preset.architecture(Scale::Published);
        let models = Models::new(&architecture);
        let mut own = models.weights().filter(|weight| weight.part == self.files.part());
        own.all(|weight| self.files.find(architecture.spellings(weight), weight.form).is_ok())
    }
}
