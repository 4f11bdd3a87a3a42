//! What `data` finds, in words.

use std::cell::RefCell;

use super::terminal::Terminal;
use crate::commands::data::{self, ReferenceRow, Row, Showing};
use crate::commands::likeness::Flaw;
use crate::config::TrainConfig;
use crate::error::Result;

/// What `--vet` finds comes last, where it is seen after a long list. As JSON it is in the rows.
pub fn run(config: &TrainConfig, showing: Showing, terminal: &Terminal) -> Result {
    let found = RefCell::new(Vec::new());
    let show = |row| {
        terminal.result(&row, &describe(&row));
        found.borrow_mut().extend(findings(&row));
    };
    let summary = data::run(config, &showing, &show, &|event| terminal.show(&event))?;
    summary.iter().for_each(|line| terminal.remark(line));

    let mut found = found.into_inner();
    // A folder that is listed at several resolutions has each picture several times.
    found.sort();
    found.dedup();
    if showing.vets && found.is_empty() {
        found.push("No picture is a near-duplicate, unlike the rest or blurred.".into());
    }
    found.iter().for_each(|line| terminal.words(line));
    Ok(())
}

fn describe(row: &Row) -> String {
    match row {
        Row::Skipped { file, skipped } => format!("{file}: left out, as it {skipped}"),
        Row::Used {
            file,
            caption,
            repeats,
            bucket: [width, height],
            regularization,
            masked,
            references,
            ..
        } => {
            let marks = [
                (*repeats == 0, ", held out"),
                (*regularization, ", regularization"),
                (*masked, ", masked"),
            ];
            let marks: String =
                marks.into_iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark).collect();
            let describe = |ReferenceRow { file, bucket: [width, height], .. }: &_| {
                format!(", from {file} at {width}x{height}")
            };
            let references: String = references.iter().map(describe).collect();
            format!("{file}: {width}x{height}, {repeats} an epoch{marks}{references}: {caption:?}")
        }
    }
}

/// A line for each thing that `--vet` found in a picture.
fn findings(row: &Row) -> Vec<String> {
    let Row::Used { file, findings: Some(findings), .. } = row else { return Vec::new() };
    let describe = |flaw: &Flaw| match flaw {
        Flaw::NearDuplicate { of, .. } => format!("{file} is a near-duplicate of {of}."),
        Flaw::Stranger { cosine, usual } => format!(
            "{file} is unlike the rest: its nearest picture is at {cosine:.2}, where {usual:.2} is usual."
        ),
        Flaw::Blurred { width } => format!("{file} is blurred, by about {width:.1} px."),
    };
    findings.iter().map(describe).collect()
}
