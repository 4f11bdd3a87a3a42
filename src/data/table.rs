//! The rows of a CSV file, however a spreadsheet or pandas saved it.

use serde_json::{Map, Value};

/// The names of a row's columns, with their values.
pub type Row = Map<String, Value>;

const DELIMITERS: [u8; 3] = *b",;\t";
/// A title, or Excel's `sep=;`, may come before the header.
const MAX_ROWS_ABOVE: usize = 10;
/// A longer cell is not taken for a list.
const MAX_LIST_BYTES: usize = 16 << 10;

/// Each row with the number of its line, or what is wrong there. The header is the first row that
/// `is_header`, and `None` means that there is no such row.
pub fn rows(
    text: &str,
    is_header: impl Fn(&[String]) -> bool,
) -> Option<impl Iterator<Item = (u64, Result<Row, String>)>> {
    let with_header = |delimiter| {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        let mut records = builder.from_reader(text.as_bytes()).into_records().flatten();
        let above = records.by_ref().take(MAX_ROWS_ABOVE);
        let mut names = above.map(|record| Vec::from_iter(record.iter().map(column_name)));
        let header = names.find(|names| is_header(names))?;
        Some((header, records))
    };
    let candidates = DELIMITERS.into_iter().rev().filter_map(with_header);
    let (header, records) = candidates.max_by_key(|(header, _)| header.len())?;

    let is_open = text.matches('"').count() % 2 == 1;
    let runs_to_the_end =
        move |cell: &str| is_open && cell.contains('\n') && text.trim_end().ends_with(cell);
    let is_blank = |record: &csv::StringRecord| record.iter().all(str::is_empty);
    Some(records.filter(move |record| !is_blank(record)).map(move |record| {
        let line = record.position().map_or(0, csv::Position::line);
        if record.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            return (line, Err("it has more cells than the header, so quotes are missing".into()));
        }
        if record.iter().any(runs_to_the_end) {
            return (line, Err("a quote is never closed".into()));
        }
        let cells = header.iter().zip(&record).filter(|(_, cell)| !cell.is_empty());
        (line, Ok(cells.map(|(name, cell)| (name.clone(), value(cell))).collect()))
    }))
}

/// One spelling for `file_name`, `File Name` and `file-name`.
pub fn column_name(written: &str) -> String {
    let words = written.split(|c: char| c.is_whitespace() || c == '-');
    Vec::from_iter(words.filter(|word| !word.is_empty())).join("_").to_lowercase()
}

/// pandas writes a list as Python does, which YAML reads. NumPy's has no commas.
fn value(cell: &str) -> Value {
    let is_list = (cell.starts_with("['") || cell.starts_with("[\""))
        && cell.len() <= MAX_LIST_BYTES
        && !cell.contains('*');
    let read = |text: &str| serde_norway::from_str::<Vec<String>>(text).ok();
    let with_commas = || cell.replace("' '", "', '").replace("'\n '", "', '");
    let list = is_list.then(|| read(cell).or_else(|| read(&with_commas())));
    list.flatten().map_or_else(|| cell.into(), Value::from)
}
