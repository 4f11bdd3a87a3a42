//! Finds the field that an error is about, so that the page can show it there.

use super::fields::Field;
use super::{Form, Forms};
use crate::config::schema::Kind;
use crate::config::spelling;
use crate::error::Error;
use crate::serve::http::Refusal;

impl Forms {
    pub fn placed(&self, form: &Form, refusal: Refusal) -> Refusal {
        let field = refusal.field.clone().or_else(|| self.at_fault(form, &refusal.error));
        Refusal { field, ..refusal }
    }

    pub fn at_fault(&self, form: &Form, error: &Error) -> Option<String> {
        let message = error.to_string();
        let filled = Vec::from_iter(self.fields.iter().filter(|own| !form.texts(own).is_empty()));
        let has_path = |field: &&Field| {
            let named = |text: &String| {
                let path = spelling::path(text);
                [self.folders.first().join(&path), path]
                    .iter()
                    .any(|path| message.contains(&format!("`{}`", path.display())))
            };
            field.kind == Kind::Path && form.texts(field).iter().any(named)
        };
        let fails_alike = |form: &Form| {
            let checked = self.parse(form).and_then(|(config, _)| config.check_settings());
            checked.is_err_and(|other| other == *error)
        };
        let is_cause = |field: &&Field| {
            let mut without = form.clone();
            without.0.remove(&field.name);
            !fails_alike(&without)
        };

        let filled = || filled.iter().copied();
        let field = first_named(filled(), &message)
            .or_else(|| filled().find(has_path))
            .or_else(|| fails_alike(form).then(|| filled().find(is_cause)).flatten())
            .or_else(|| first_named(self.fields.iter(), &message))
            .or_else(|| first_named(self.fields.iter(), error.remedy()));
        field.map(|field| field.name.clone())
    }
}

/// The one whose flag or key comes first in `text`.
fn first_named<'a>(
    fields: impl Iterator<Item = &'a Field> + Clone,
    text: &str,
) -> Option<&'a Field> {
    let words = text.split(|c: char| !c.is_alphanumeric() && !"-_.`".contains(c));
    words.map(|word| word.trim_end_matches('.')).find_map(|word| {
        let flag = word.trim_matches('`').strip_prefix("--");
        let key = word.strip_prefix('`').and_then(|word| word.strip_suffix('`'));
        let is_named = |field: &&Field| {
            flag == Some(&field.name) || key.is_some() && key == field.key.as_deref()
        };
        fields.clone().find(is_named)
    })
}
