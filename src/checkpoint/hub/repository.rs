//! How a repository is named: `OWNER/NAME`, or `OWNER/NAME@REVISION` for a branch, a tag or a commit.

use std::path::Path;

const FILE_ENDINGS: [&str; 7] = [".safetensors", ".ckpt", ".gguf", ".bin", ".pt", ".sft", ".json"];

#[derive(Clone, Copy)]
pub struct Repository<'a> {
    /// As the user wrote it.
    pub id: &'a str,
    /// With its owner.
    pub name: &'a str,
    pub revision: &'a str,
}

impl<'a> Repository<'a> {
    pub fn of(id: &'a str) -> Self {
        let (name, revision) = id.split_once('@').unwrap_or((id, "main"));
        Self { id, name, revision }
    }

    /// Its folder in the cache.
    pub fn folder_name(&self) -> String {
        format!("models--{}", self.name.replace('/', "--"))
    }
}

/// `name` as a repository's id, if it has that form and does not look like a path.
pub fn id(name: &Path) -> Option<&str> {
    let repository = Repository::of(name.to_str()?);
    let (owner, name) = repository.name.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = |name: &str| FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
    let is_id = is_word(owner) && is_word(name) && is_revision(repository.revision);
    let is_path = || is_file(name) || is_file(repository.revision) || Path::new(owner).exists();
    (is_id && !is_path()).then_some(repository.id)
}

/// `OWNER/NAME/FILE` as a repository's id and a file of weights in it, if it does not look like a path.
pub fn file_id(name: &Path) -> Option<(&str, &str)> {
    let text = name.to_str()?;
    let (at, _) = text.match_indices('/').nth(1)?;
    let file = &text[at + 1..];
    is_weights(file).then_some((id(Path::new(&text[..at]))?, file))
}

/// Whether a repository's file holds weights, and stays within its folder in the cache.
pub fn is_weights(file: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.');
    let has_ending = [".safetensors", ".gguf"].iter().any(|ending| file.ends_with(ending));
    has_ending && !file.contains(['\\', ':']) && file.split('/').all(is_part)
}

/// Whether a revision is a commit's whole hash, which never names anything else.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit())
}

/// Git's rules for names, which also keep a revision's file within the cache.
fn is_revision(revision: &str) -> bool {
    let is_forbidden = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.');
    !revision.contains(is_forbidden) && revision.split('/').all(is_part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_may_name_a_revision_and_no_path_is_an_id() {
        for name in ["a/b", "a/b@v1.0", "a/b@refs/pr/7", "a/b@größer"] {
            assert_eq!(id(Path::new(name)), Some(name));
        }
        let paths =
            ["a/b@", "a/b@../c", "a/b@/c", "a/b@c:d", "a/b@2.ckpt", "a@b/c", "a/b/c", "src/b@c"];
        for name in paths {
            assert_eq!(id(Path::new(name)), None, "{name}");
        }
    }
}
