//! The variables that `huggingface_hub` reads, read as it reads them. An empty one is unset.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf, is_separator};
use std::time::Duration;

use regex::{Captures, Regex};

use super::url::Url;
use crate::error::{Error, Result};
use crate::files;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TOKEN_BYTES: u64 = 64 << 10;
/// With this set, `huggingface_hub` sends no token, be it in a file or in a variable.
pub const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

pub fn cache() -> PathBuf {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    named.unwrap_or_else(|| home().join("hub"))
}

pub fn is_offline() -> bool {
    is_on(if text("HF_HUB_OFFLINE").is_some() { "HF_HUB_OFFLINE" } else { "TRANSFORMERS_OFFLINE" })
}

pub fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

pub fn endpoint() -> Result<Url> {
    let address = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    Url::parse(&address).ok_or_else(|| {
        Error::input(
            "HF_ENDPOINT is not the address of a hub",
            "set it to one that starts with https:// or http://, or unset it",
        )
    })
}

/// How long the hub may be silent, by the variable `name`.
pub fn timeout(name: &str) -> Result<Duration> {
    let Some(value) = text(name) else { return Ok(DEFAULT_TIMEOUT) };
    match value.parse::<f64>() {
        Ok(0.0) => Ok(DEFAULT_TIMEOUT),
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.clamp(1e-3, 1e6))),
        _ => Err(Error::input(
            format!("{name} is `{value}`, which is not a number of seconds"),
            "set it to one such as 30, or unset it",
        )),
    }
}

/// The user's token, and where it is from.
pub fn token() -> Result<Option<(String, String)>> {
    if is_on(NO_TOKEN) {
        return Ok(None);
    }
    let mut variables = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter();
    let (token, source) = match variables.find_map(|name| Some((text(name)?, name.to_owned()))) {
        Some(found) => found,
        None => {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
            (read_token(&file)?, format!("`{}`", file.display()))
        }
    };
    let token = token.replace(['\r', '\n'], "").trim().to_owned();
    if !token.chars().all(|c| c.is_ascii_graphic()) {
        return Err(Error::input(
            format!("the token in {source} has characters that no token has"),
            "copy it again from huggingface.co/settings/tokens",
        ));
    }
    Ok((!token.is_empty()).then_some((token, source)))
}

fn read_token(file: &Path) -> Result<String> {
    if !file.exists() || file == Path::new("/dev/null") {
        return Ok(String::new());
    }
    let bytes = files::read_plain(file, MAX_TOKEN_BYTES)?;
    // This goes by a byte order mark, so it also reads the UTF-16 that PowerShell writes.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| users_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

fn users_home() -> PathBuf {
    dirs::home_dir().unwrap_or_default()
}

/// A variable, without the carriage return that a script from Windows leaves on it.
fn text(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    match env::var_os(name).map(OsString::into_string)? {
        Ok(value) if value.is_empty() => None,
        Ok(value) => Some(expand(&value, &users_home(), |name| env::var(name).ok())),
        Err(raw) => Some(raw.into()),
    }
}

/// Replaces a first `~` and the variables that are set, as Python's `expanduser` and `expandvars` do.
fn expand(path: &str, home: &Path, variable: impl Fn(&str) -> Option<String>) -> PathBuf {
    let pattern = match cfg!(windows) {
        true => r"\$([A-Za-z0-9_]+)|\$\{([^}]*)\}|%([^%]+)%",
        false => r"\$([A-Za-z0-9_]+)|\$\{([^}]*)\}",
    };
    let pattern = Regex::new(pattern).expect("the pattern is valid");
    let value = |found: &Captures| {
        let (whole, [name]) = found.extract();
        variable(name).unwrap_or_else(|| whole.into())
    };
    let replace = |text: &str| pattern.replace_all(text, value).into_owned();
    match path.strip_prefix('~').filter(|rest| rest.chars().next().is_none_or(is_separator)) {
        Some(rest) => home.join(replace(rest).trim_start_matches(is_separator)),
        None => replace(path).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_expanded_as_python_expands_it() {
        let variable = |name: &str| (name == "DISK").then(|| "/disk".into());
        for (path, expected) in [
            ("~", "/me"),
            ("~/hf", "/me/hf"),
            ("~/$DISK", "/me/disk"),
            ("$DISK/hf", "/disk/hf"),
            ("${DISK}2/~", "/disk2/~"),
            ("$DISK2/${NONE}/$", "$DISK2/${NONE}/$"),
            ("~hf", "~hf"),
        ] {
            assert_eq!(expand(path, Path::new("/me"), variable), Path::new(expected));
        }
    }
}
