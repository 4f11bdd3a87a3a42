//! Counts files that have something in common, so that one notice can speak of them all.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::event::Event;

/// The files that are named for each cause of being left out.
pub const MAX_NAMED: usize = 10;

/// How many files have something wrong with them, and the first.
#[derive(Default)]
pub struct Tally {
    count: usize,
    first: Option<PathBuf>,
}

impl Tally {
    pub fn of<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        let mut tally = Self::default();
        paths.for_each(|path| tally.count_if(true, path));
        tally
    }

    pub fn count_if(&mut self, holds: bool, path: &Path) {
        self.count += usize::from(holds);
        if holds && self.first.as_ref().is_none_or(|first| path < first) {
            self.first = Some(path.into());
        }
    }

    /// Says "3 `what`, such as a file`remedy`", unless there are none.
    pub fn report(&self, what: &str, remedy: &str, report: &dyn Fn(Event)) {
        let Some(first) = &self.first else { return };
        let count = self.count;
        report(Event::notice(format!("{count} {what}, such as `{}`{remedy}", first.display())));
    }
}

/// Gathers the files that are left out, and gives one notice for each cause when it is dropped.
pub struct LeftOut<'a> {
    by_flaw: RefCell<BTreeMap<String, BTreeSet<PathBuf>>>,
    report: &'a dyn Fn(Event),
}

impl<'a> LeftOut<'a> {
    pub fn new(report: &'a dyn Fn(Event)) -> Self {
        Self { by_flaw: RefCell::default(), report }
    }

    pub fn add(&self, path: &Path, flaw: &str) {
        self.by_flaw.borrow_mut().entry(flaw.into()).or_default().insert(path.into());
    }
}

impl Drop for LeftOut<'_> {
    fn drop(&mut self) {
        for (flaw, paths) in self.by_flaw.take() {
            let names = names(&paths, MAX_NAMED);
            (self.report)(Event::notice(match paths.len() {
                1 => format!("leaving out {names}, which {flaw}"),
                count => format!("leaving out {count} files, each of which {flaw}: {names}"),
            }));
        }
    }
}

/// The first `max` of `paths`, and how many more there are.
pub fn names(paths: &BTreeSet<PathBuf>, max: usize) -> String {
    let named = paths.iter().take(max).map(|path| format!("`{}`", path.display()));
    let rest = (paths.len() > max).then(|| format!("and {} more", paths.len() - max));
    Vec::from_iter(named.chain(rest)).join(", ")
}
