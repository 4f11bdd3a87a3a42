//! Warns of pictures that suffer from being fitted to their buckets.

use std::collections::HashSet;

use crate::config::Pictures;
use crate::data::{Dataset, Item};
use crate::event::Event;

pub fn warn(dataset: &Dataset, folders: &[Pictures], report: &dyn Fn(Event)) {
    if let Some((count, worst)) = tally(dataset, Item::is_upscaled, Item::scale) {
        report(Event::notice(format!(
            "{count} upscaled, `{}` by {:.1} times; the run may learn the blur, so use larger pictures or a lower --resolution",
            worst.path.display(),
            worst.scale(),
        )));
    }

    if let Some((count, worst)) = tally(dataset, Item::is_heavily_cropped, Item::cropped_share) {
        let remedy = match folders[worst.folder].buckets {
            true => "`lorakiln data` with --export shows what is left",
            false => "buckets are off, and --set pictures.buckets=true would keep more",
        };
        report(Event::notice(format!(
            "{count} heavily cropped, `{}` by {:.0}% of its area; {remedy}",
            worst.path.display(),
            100.0 * worst.cropped_share(),
        )));
    }
}

/// How many pictures have a flaw, as the start of a sentence, and the one that has it worst.
fn tally(
    dataset: &Dataset,
    has_flaw: fn(&Item) -> bool,
    degree: fn(&Item) -> f64,
) -> Option<(String, &Item)> {
    let flawed = || dataset.all().filter(|item| has_flaw(item));
    let worst = flawed().max_by(|a, b| degree(a).total_cmp(&degree(b)))?;
    // A picture may be listed at several resolutions.
    let count = match flawed().map(|item| &item.path).collect::<HashSet<_>>().len() {
        1 => "1 picture is".into(),
        count => format!("{count} pictures are"),
    };
    Some((count, worst))
}
