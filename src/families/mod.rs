//! The families of diffusion models. Each is a folder here, and a line in [`FAMILIES`].
//!
//! Nothing outside this folder names a family. It asks a [`Family`], a [`Preset`] or a checkpoint's
//! [`Networks`] for the fact that it needs.

pub mod anima;
mod architecture;
pub mod chroma;
pub mod depth;
pub mod detect;
mod family;
mod flow;
pub mod flux;
pub mod klein;
pub mod krea2;
mod models;
mod networks;
pub mod options;
pub mod stable_diffusion;
pub mod vae;
mod wan_vae;
pub mod z_image;

pub use self::architecture::Architecture;
pub use self::depth::FIRST_LAYER;
pub use self::detect::Detected;
pub use self::family::{Family, Preset, Scale};
pub use self::models::Models;
pub use self::networks::{Guidance, Networks};
use crate::containers::{Component, USE_SUPPORTED};
use crate::error::Error;

/// The first one's first preset stands in wherever any model will do. Files are recognized from the
/// last to the first, so a family comes after any whose keys it shares.
pub static FAMILIES: &[&Family] = &[
    &stable_diffusion::FAMILY,
    &flux::FAMILY,
    &chroma::FAMILY,
    &z_image::FAMILY,
    &klein::FAMILY,
    &krea2::FAMILY,
    &anima::FAMILY,
];

pub fn presets() -> impl Iterator<Item = &'static Preset> + Clone {
    FAMILIES.iter().flat_map(|family| family.presets).copied()
}

/// Every network of every preset.
pub fn components() -> impl Iterator<Item = &'static Component> {
    presets().flat_map(Preset::components)
}

/// The names of the families that have some property, for a message.
pub fn names(has: impl Fn(&Family) -> bool) -> String {
    alternatives(FAMILIES.iter().filter(|family| has(family)).map(|family| family.name))
}

/// The names of the models that take references, for a message.
pub fn editors() -> String {
    alternatives(FAMILIES.iter().filter_map(|family| family.editor))
}

/// The error with the supported models spelled out, if its remedy is to choose one of them.
pub fn with_supported_names(error: Error) -> Error {
    if error.remedy() != USE_SUPPORTED {
        return error;
    }
    Error::input(
        error,
        format!("choose a {} checkpoint", alternatives(presets().map(|preset| preset.name))),
    )
}

/// "a, b or c"
fn alternatives<'a>(names: impl Iterator<Item = &'a str>) -> String {
    match &Vec::from_iter(names)[..] {
        [first @ .., last] if !first.is_empty() => format!("{} or {last}", first.join(", ")),
        names => names.concat(),
    }
}
