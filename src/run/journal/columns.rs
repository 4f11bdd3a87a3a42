//! A run's saves and sample pictures by step, as the page and the report lay them out.

use std::collections::BTreeMap;

use serde::Serialize;

use super::history::{History, Scored};

/// One saved or sampled step.
#[derive(Default, Serialize)]
pub struct Column<'a> {
    pub step: usize,
    /// The name of its LoRA, or of its whole model, which may be a folder.
    pub save: Option<&'a str>,
    is_folder: bool,
    pub score: Option<Scored>,
    /// For each prompt, the picture's name and the attempt that drew it.
    pub samples: Vec<Option<&'a (String, usize)>>,
}

/// In the order of their steps. A save that has been deleted is left out.
pub fn columns(history: &History) -> Vec<Column<'_>> {
    let mut columns = BTreeMap::new();
    let prompts = history.prompts().len();
    let blank = |step| Column {
        step,
        score: history.scores.get(&step).map(|(score, _)| *score),
        samples: vec![None; prompts],
        ..Column::default()
    };
    for (&(step, number), sample) in &history.samples {
        if !(1..=prompts).contains(&number) {
            continue;
        }
        columns.entry(step).or_insert_with(|| blank(step)).samples[number - 1] = Some(sample);
    }
    for (name, &(step, _)) in &history.saves {
        if let Ok(file) = history.path.with_file_name(name).metadata() {
            let column = columns.entry(step).or_insert_with(|| blank(step));
            column.save = Some(name.as_str());
            column.is_folder = file.is_dir();
        }
    }
    columns.into_values().collect()
}
