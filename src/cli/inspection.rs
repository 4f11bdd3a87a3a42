//! What `inspect` found, in words.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use indicatif::HumanCount;

use crate::checkpoint::lora::private::TRIGGER;
use crate::commands::inspect::{Inspection, Public};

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
    rows.extend(found.public.iter().flat_map(public_rows));
    let settings = found.settings.iter().filter(|(key, _)| **key != TRIGGER);
    rows.extend(settings.map(|(key, value)| {
        (key.trim_start_matches("ss_").trim_start_matches("modelspec."), value.clone())
    }));
    rows.extend(found.objection.clone().map(|objection| ("not usable as it is", objection)));
    rows.extend(found.damage.iter().map(|damage| ("damage", damage.clone())));
    rows.extend(found.damage.is_empty().then(|| ("damage", "none found".into())));

    let line = |(name, value): (&str, String)| format!("{name:20}{value}");
    rows.into_iter().filter(|(_, value)| !value.is_empty()).map(line).collect()
}

fn public_rows(public: &Public) -> Vec<(&'static str, String)> {
    let or_none = |entry: &Option<String>| entry.clone().unwrap_or("none".into());
    let [file, tensors] = [&public.hashes.file_sha256, &public.hashes.tensors_sha256];
    vec![
        ("title", or_none(&public.title)),
        ("author", or_none(&public.author)),
        ("trigger", or_none(&public.trigger)),
        ("description", public.description.clone().unwrap_or_default()),
        ("license", public.license.clone().unwrap_or_default()),
        ("date", public.date.clone().unwrap_or_default()),
        ("thumbnail", if public.has_thumbnail { "yes" } else { "" }.into()),
        ("file's hash", format!("{file} (AutoV2 {})", &file[..10])),
        ("tensors' hash", format!("{tensors} (AutoV3 {})", &tensors[..12])),
        ("captions inside", private(&public.captions)),
        ("folder names inside", private(&public.folders)),
    ]
}

fn private(texts: &BTreeSet<String>) -> String {
    let Some(first) = texts.first() else { return "none".into() };
    let start = &first[..first.floor_char_boundary(40)];
    format!("{}, such as \"{start}\"; `lorakiln lora metadata --strip` removes them", texts.len())
}

fn tally(counts: &BTreeMap<impl Display, usize>, noun: &str) -> String {
    let entries =
        counts.iter().map(|(what, count)| format!("{what} ({} {noun})", HumanCount(*count as u64)));
    entries.collect::<Vec<_>>().join(", ")
}
