//! A finished run's report: one HTML file that needs no other, no script and no network.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::DynamicImage;
use indicatif::HumanDuration;

use super::columns;
use super::history::{History, Recommended, Scored};
use crate::data::picture;
use crate::error::Result;
use crate::files;
use crate::size::describe;

const STYLE: [&str; 2] =
    [include_str!("../../../web/theme.css"), include_str!("../../../web/report.css")];
const GENERATOR: &str = r#"<meta name="generator" content="lorakiln "#;
/// These keep the file small enough to send.
const MAX_COLUMNS: usize = 12;
const MAX_SIDE: u32 = 512;

pub fn path(journal: &Path) -> PathBuf {
    files::beside(journal, files::run::REPORT)
}

/// It replaces the report from before the run was extended, of which it holds all. Any other file
/// of its name is kept under another.
pub fn write(history: &History) -> Result<PathBuf> {
    let path = path(&history.path);
    let name = escape(&history.name());
    let lines = |lines: Vec<String>| -> String {
        lines.iter().map(|line| format!("<li>{}</li>", escape(line))).collect()
    };
    let notes = history.notes.iter().map(|note| format!("After step {}: {}", note.step, note.text));
    let plan = history.plan.iter().flat_map(|plan| plan.description.clone());
    let config = history.spec.as_ref().map(|spec| escape(&spec.config));
    let sections = [
        ("Pictures", "div", grid(history)),
        ("Scores", "div", scores(history)),
        ("Loss", "div", chart(history)),
        ("Plan", "ul", lines(plan.collect())),
        ("What happened", "ul", lines(notes.collect())),
        ("Config", "pre", config.unwrap_or_default()),
    ];
    let sections: String = sections
        .iter()
        .filter(|(.., body)| !body.is_empty())
        .map(|(title, tag, body)| {
            format!("<section><h2>{title}</h2><{tag}>{body}</{tag}></section>\n")
        })
        .collect();

    let html = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
{GENERATOR}{}">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{name} · lorakiln</title>
<style>{}</style>
<main><h1>{name}</h1><p>{}</p>
{sections}</main>
</html>
"#,
        env!("CARGO_PKG_VERSION"),
        STYLE.concat(),
        escape(&summary(history)),
    );

    let is_report = || files::read_text(&path, 1 << 30).is_ok_and(|text| text.contains(GENERATOR));
    if path.exists() && !(path.is_file() && is_report()) {
        files::set_aside(&path)?;
    }
    files::write(&path, html.as_bytes()).map(|()| path)
}

fn summary(history: &History) -> String {
    let Some(outcome) = &history.outcome else { return String::new() };
    let spent = Duration::try_from_secs_f64(history.seconds_spent()).unwrap_or_default();
    let peak = (outcome.peak_vram_bytes > 0)
        .then(|| format!(", with a peak of {}", describe(outcome.peak_vram_bytes)));
    format!(
        "{} steps in {}, ending on {}{}.",
        outcome.steps,
        HumanDuration(spent),
        outcome.device,
        peak.unwrap_or_default()
    )
}

fn grid(history: &History) -> String {
    let mut columns = columns::columns(history);
    columns.retain(|column| column.samples.iter().any(Option::is_some));
    let all = columns.len();
    let count = columns.len().min(MAX_COLUMNS);
    if count == 0 {
        return String::new();
    }

    let shown: Vec<_> =
        (0..count).map(|index| &columns[index * (all - 1) / (count - 1).max(1)]).collect();
    let title = |step| if step == 0 { history.origin().into() } else { format!("Step {step}") };
    let head: String =
        shown.iter().map(|column| format!("<th scope=col>{}</th>", title(column.step))).collect();
    let row = |(index, prompt): (usize, &String)| {
        let prompt = escape(prompt);
        let cell = |column: &&columns::Column| {
            let source =
                column.samples[index].and_then(|(name, _)| embed(&history.sample_path(name)));
            source.map_or("<td>No picture</td>".into(), |source| {
                format!(r#"<td><img alt="{prompt}: {}" src="{source}"></td>"#, title(column.step))
            })
        };
        format!(
            "<tr><th scope=row>{prompt}</th>{}</tr>\n",
            shown.iter().map(cell).collect::<String>()
        )
    };
    let rows: String = history.prompts().iter().enumerate().map(row).collect();
    let remark =
        (count < all).then(|| format!("<p>{count} of the {all} steps that were drawn.</p>"));
    format!(
        "{}<div class=wide><table><tr><td></td>{head}</tr>\n{rows}</table></div>",
        remark.unwrap_or_default()
    )
}

fn scores(history: &History) -> String {
    let Some((_, (Scored { copying_limit, .. }, _))) = history.scores.last_key_value() else {
        return String::new();
    };
    let advice = history.recommended.as_ref().map(|Recommended { step, save, reason }| {
        format!(
            "<p><strong>Recommended: {}</strong>, of step {step}, as {}.</p>",
            escape(save),
            escape(reason)
        )
    });
    let row = |title: &str, tag: &str, text: &dyn Fn(usize, &Scored) -> String| {
        let cells = history
            .scores
            .iter()
            .map(|(step, (score, _))| format!("<{tag}>{}</{tag}>", text(*step, score)));
        format!("<tr><th scope=row>{title}</th>{}</tr>\n", cells.collect::<String>())
    };
    format!(
        "{}<p>Likeness is the mean cosine between a step's samples and the training pictures. Copying is the \
         greatest, and above {copying_limit:.3} a sample counts as a copy.</p><div class=wide><table>{}{}{}</table></div>",
        advice.unwrap_or_default(),
        row("Step", "th", &|step, _| step.to_string()),
        row("Likeness", "td", &|_, score| format!("{:.3}", score.likeness)),
        row("Copying", "td", &|_, score| format!("{:.3}", score.copying)),
    )
}

/// A picture as a `data:` address.
fn embed(path: &Path) -> Option<String> {
    let bytes = picture::read(path).ok()?;
    let whole = DynamicImage::from(picture::decode(&bytes).ok()?.0);
    let (kind, bytes) = match whole.width().max(whole.height()) {
        ..=256 => ("png", bytes),
        side => {
            let side = side.min(MAX_SIDE);
            ("jpeg", picture::jpeg(&whole.thumbnail(side, side).into_rgb8()))
        }
    };
    Some(format!("data:image/{kind};base64,{}", STANDARD.encode(bytes)))
}

fn chart(history: &History) -> String {
    let training: Vec<_> = history.curve().iter().map(|point| (point.step, point.smooth)).collect();
    let held_out: Vec<_> =
        history.held_out.iter().map(|(step, (loss, _))| (*step, *loss)).collect();
    let steps = history.step().max(1);
    let top =
        training.iter().chain(&held_out).map(|(_, loss)| *loss).fold(f32::MIN_POSITIVE, f32::max);

    let line = |class: &str, points: &[(usize, f32)]| {
        let coordinates = |(step, loss): &(usize, f32)| {
            format!("{:.2},{:.2} ", 100.0 * *step as f32 / steps as f32, 100.0 * (1.0 - loss / top))
        };
        format!(
            r#"<polyline class="{class}" points="{}"/>"#,
            points.iter().map(coordinates).collect::<String>()
        )
    };
    let key = |class: &str, name: &str, points: &[(usize, f32)]| {
        let last = points.last().map(|(_, loss)| {
            format!(r#"<span class="key {class}">{name}, ending at {}</span>"#, digits(*loss))
        });
        last.unwrap_or_default()
    };
    format!(
        r#"<p>{} {}</p><div class=chart><div class=losses><span>{top:.4}</span><span>0</span></div>
<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="The loss by step">{}{}</svg>
<div class=steps><span>0</span><span>Step {steps}</span></div></div>"#,
        key("training", "Training", &training),
        key("held-out", "Held out", &held_out),
        line("training", &training),
        line("held-out", &held_out),
    )
}

/// Three significant digits, as the page has them.
fn digits(loss: f32) -> String {
    let rounded = format!("{loss:.2e}");
    let exponent = rounded.split_once('e').and_then(|(_, power)| power.parse::<i32>().ok());
    format!("{loss:.*}", (2 - exponent.unwrap_or(0)).max(0) as usize)
}

/// For an element's text, or a quoted attribute.
fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(text.into(), |text: String, (sign, entity)| text.replace(*sign, entity))
}
