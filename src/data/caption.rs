//! Caption files.

use std::fs;
use std::path::Path;

use encoding_rs::{UTF_8, WINDOWS_1252};

use crate::error::{Error, Result};

/// The lines of a caption file that are not blank. It may be in UTF-8, UTF-16 or Windows-1252.
pub fn lines(path: &Path) -> Result<Vec<String>> {
    let bytes = fs::read(path).map_err(|error| Error::reading(path, &error))?;
    let encoding = if str::from_utf8(&bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let (text, _, damaged) = encoding.decode(&bytes);
    if damaged || text.contains('\0') {
        return Err(Error::file(path, "is not plain text", "save it again as UTF-8"));
    }
    Ok(text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(Into::into)
        .collect())
}

/// `caption`, with `trigger` at its start unless it has those words already.
pub fn triggered(caption: &str, trigger: &str) -> String {
    let words = |text: &str| {
        format!(
            " {} ",
            text.to_lowercase().split(|c: char| !c.is_alphanumeric()).collect::<Vec<_>>().join(" ")
        )
    };
    match caption {
        "" => trigger.into(),
        _ if trigger.is_empty() || words(caption).contains(&words(trigger)) => caption.into(),
        _ => format!("{trigger}, {caption}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn captions_read_alike_however_they_were_saved() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let utf16: Vec<u8> =
            "\u{feff}Zoë’s café\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            "Zoë’s café".as_bytes(),
            "\u{feff}\r\n Zoë’s café \r".as_bytes(),
            &utf16,
            b"Zo\xeb\x92s caf\xe9\n",
        ] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(lines(&path).unwrap(), ["Zoë’s café"]);
        }
        fs::write(&path, &utf16[2..]).unwrap();
        assert!(lines(&path).unwrap_err().to_string().ends_with("is not plain text"));
    }

    #[test]
    fn a_trigger_is_added_unless_it_is_there_as_a_whole_word() {
        assert_eq!(triggered("wearing masks", "sks"), "sks, wearing masks");
        assert_eq!(triggered("a photo of SKS, outside", "sks"), "a photo of SKS, outside");
        assert_eq!(triggered("", "sks"), "sks");
    }
}
