//! Cargo does not pass `[patch]` on, so a program that uses the library has a copy of the release's.

use std::collections::BTreeSet;
use std::fs;

use toml::Table;

use super::fixture;
use crate::support::project;

fn read(path: &str) -> Table {
    fs::read_to_string(project(path)).unwrap().parse().unwrap()
}

/// With the same patches, such a program resolves to the packages that this workspace builds with.
#[test]
fn the_patches_are_those_of_the_release() {
    let released: Table = fixture("patch.toml").parse().unwrap();
    assert_eq!(
        read("Cargo.toml")["patch"],
        released["patch"],
        "a further patch must be optional, and needs a test that builds without it"
    );

    // This also sees a patch that no longer applies, and one that is made in another file.
    let lock = read("Cargo.lock");
    let packages = lock["package"].as_array().unwrap().iter();
    let local: BTreeSet<_> = packages
        .filter(|package| package.get("source").is_none())
        .map(|package| package["name"].as_str().unwrap())
        .filter(|name| !name.starts_with("lorakiln"))
        .collect();
    let patched = released["patch"]["crates-io"].as_table().unwrap().keys().map(String::as_str);
    assert_eq!(local, patched.collect());
}
