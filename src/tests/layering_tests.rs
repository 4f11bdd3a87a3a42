//! The source keeps to the layers that `docs/architecture.md` draws, and to its seams.

use std::fs;
use std::path::Path;

use walkdir::WalkDir;

/// Each module may use only those before it.
const LAYERS: &str =
    "size error cancel system files random hardware event subprocess mpi host_buffer
    config autograd nn adapters models diffusion containers text_encoders families checkpoint data
    device executor vision pipeline planner session sample train singan job run commands serve cli";

/// Each file of the library by its path under `src/`, without its tests.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = WalkDir::new(&root)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file());
    let read = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
        let text = fs::read_to_string(entry.path()).unwrap();
        (name, text.split("mod tests {").next().unwrap().to_owned())
    };
    let outside = ["lib.rs", "main.rs", "allocator.rs", "testing.rs", "tests/mod.rs"];
    files
        .map(read)
        .filter(|(name, _)| !name.ends_with("tests.rs") && !outside.contains(&&**name))
        .collect()
}

/// The modules that a file names from the crate's root and may not. A path that climbs to the root
/// with `super` counts as one, as it would hide the module that it leads to.
fn wrong_imports(name: &str, text: &str) -> Vec<String> {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    let module = name.split(['/', '.']).next().unwrap();
    let place = layers.iter().position(|layer| *layer == module);
    let allowed = &layers[..=place.unwrap_or_else(|| panic!("add `{module}` to LAYERS"))];

    let code: String = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .flat_map(str::split_whitespace)
        .collect();
    let word = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap().to_owned()
    };
    let named = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').map(word).collect(),
        None => vec![word(rest)],
    });
    let depth = name.trim_end_matches("/mod.rs").split('/').count();
    let to_root = "super::".repeat(depth);
    let climbs = code.replace("usesuper::*;", "").contains(&to_root).then_some(to_root);
    named
        .filter(|module| !module.is_empty() && !allowed.contains(&&**module))
        .chain(climbs)
        .collect()
}

#[test]
fn no_import_points_to_a_later_layer() {
    let text = "use crate::{error,\n run};\nfn f() { crate::cli::g(); crate::config::h(); super::super::job::i() }";
    assert_eq!(wrong_imports("nn/ops.rs", text), ["run", "cli", "super::super::"]);

    let sources = sources();
    assert!(sources.len() > 150);
    let wrong = sources.iter().map(|(name, text)| (name, wrong_imports(name, text)));
    let wrong: Vec<_> = wrong.filter(|(_, modules)| !modules.is_empty()).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn only_the_families_folder_names_a_family() {
    // The command line's help names them, and so do other trainers' configs.
    let may_name =
        |name: &str| name.starts_with("families/") || name.starts_with("config/foreign/");
    let is_help = |name: &str, line: &str| {
        name.starts_with("cli/")
            && (line.trim_start().starts_with("///") || line.contains("help_heading"))
    };

    let presets = crate::families::presets()
        .flat_map(|preset| [preset.family.name, preset.name, preset.ids[0]]);
    let names: Vec<_> = presets
        .chain(["stable_diffusion", "sd1", "sd2", "sd 1", "sd 2"])
        .map(str::to_lowercase)
        .collect();
    let mut found = Vec::new();
    for (name, text) in sources().iter().filter(|(name, _)| !may_name(name)) {
        let lines = text.lines().filter(|line| !is_help(name, line));
        // In a picture's file, chroma is its colour.
        let is_of_pictures = name.starts_with("data/picture/") || name.starts_with("data/colour/");
        let names = || names.iter().filter(|family| !(is_of_pictures && *family == "chroma"));
        let naming = lines.filter(|line| {
            let line = line.to_lowercase().replace("animat", "");
            names().any(|family| line.contains(family))
        });
        found.extend(naming.map(|line| format!("{name}: {}", line.trim())));
    }
    assert!(found.is_empty(), "{found:#?}");
}
