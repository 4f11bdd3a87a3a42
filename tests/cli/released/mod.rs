//! What the released lorakiln stored, took and answered, which every later one must too. Wording
//! may change, and names may not go. `tests/fixtures/released/record.py` says how to pin more.

mod names;
mod patch;
mod routes;
mod runs;

use std::fs;

use crate::support::project;

fn fixture(name: &str) -> String {
    fs::read_to_string(project("tests/fixtures/released").join(name)).unwrap()
}
