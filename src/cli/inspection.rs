//! What `inspect` found, in words.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use indicatif::HumanCount;

use crate::commands::Inspection;

pub fn describe(path: &Path, found: &Inspection) -> Vec<String> {
    let networks: Vec<_> = found.networks.iter().copied().collect();
    let mut rows = vec![
        ("file", format!("{} ({})", path.display(), found.container)),
        ("kind", found.kind.into()),
        match &found.fits[..] {
            [] => ("family", found.family.clone().unwrap_or("unknown".into())),
            presets => ("fits", presets.join(", ")),
        },
        ("objective", found.objective.clone().unwrap_or_default()),
        ("networks", networks.join(", ")),
        ("precision", tally(&found.precision, "numbers")),
        ("rank", tally(&found.ranks, "modules")),
        ("alpha", tally(&found.alphas, "modules")),
    ];
    rows.extend(found.settings.iter().map(|(key, value)| {
        (key.trim_start_matches("ss_").trim_start_matches("modelspec."), value.clone())
    }));
    rows.extend(found.objection.clone().map(|objection| ("not usable as it is", objection)));
    rows.extend(found.damage.iter().map(|damage| ("damage", damage.clone())));
    rows.extend(found.damage.is_empty().then(|| ("damage", "none found".into())));

    let line = |(name, value): (&str, String)| format!("{name:20}{value}");
    rows.into_iter().filter(|(_, value)| !value.is_empty()).map(line).collect()
}

fn tally(counts: &BTreeMap<impl Display, usize>, noun: &str) -> String {
    let entries =
        counts.iter().map(|(what, count)| format!("{what} ({} {noun})", HumanCount(*count as u64)));
    entries.collect::<Vec<_>>().join(", ")
}
