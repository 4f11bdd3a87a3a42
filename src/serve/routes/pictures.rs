//! The routes of the pictures that a run would train on.

use std::path::PathBuf;

use oxhttp::model::header::CACHE_CONTROL;
use serde::Deserialize;
use serde_json::json;

use super::CACHE_FOR_A_DAY;
use crate::data::{Listing, archive};
use crate::error::Error;
use crate::files;
use crate::models::Size;
use crate::serve::captions::{self, Captions, Edit};
use crate::serve::form::Form;
use crate::serve::http::{self, HttpResult, Refusal, Request, body, query};
use crate::serve::{Site, pictures, thumbnails};

/// The form says by which rules the captions are read.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Edits {
    form: Form,
    edits: Vec<Edit>,
}

pub fn route(site: &Site, request: &mut Request, route: (&str, &[&str])) -> HttpResult {
    let Site { folders, forms, .. } = site;
    Ok(match route {
        ("POST", ["pictures"]) => {
            let form = body(request)?;
            let survey = pictures::survey(&forms.read(&form)?.config);
            http::json(&survey.map_err(|error| forms.placed(&form, error.into()))?)
        }
        ("POST", ["pictures", "stamp"]) => {
            let listings = Listing::all(&forms.read(&body(request)?)?.config)?;
            http::json(&json!({"stamp": pictures::stamp(&listings)}))
        }
        ("GET", ["thumbnail"]) => {
            let path = PathBuf::from(query(request, "path").unwrap_or_default());
            // The pictures of a zip file are in the cache.
            let unpacked = files::cache_folder().join(archive::UNPACKED);
            let is_unpacked = path.starts_with(&unpacked) && files::is_within(&path, &unpacked);
            let path = if is_unpacked { path } else { folders.confine(path)? };
            let [scaled, bucket] = [size(request, "scaled")?, size(request, "bucket")?];
            let jpeg = thumbnails::body(path, scaled, bucket, crop(request)?)?;
            http::with_header(http::bytes("image/jpeg", jpeg), CACHE_CONTROL, CACHE_FOR_A_DAY)
        }
        ("PUT", ["picture"]) => {
            captions::choose(folders, body(request)?)?;
            http::json(&json!({}))
        }
        ("PUT", ["caption"]) => {
            let edit: Edit = body(request)?;
            let file = Captions::around(folders, &edit.picture)?.write(&edit)?;
            http::json(&json!({"file": file.to_string_lossy()}))
        }
        ("PUT", ["captions"]) => {
            let Edits { form, edits } = body(request)?;
            let mut captions = Captions::open(folders, &forms.read(&form)?.config)?;
            let write = |edit| match captions.write(edit) {
                Ok(file) => json!({"file": file.to_string_lossy()}),
                Err(Refusal { error, status, .. }) => {
                    json!({"error": error, "status": status.as_u16()})
                }
            };
            http::json(&Vec::from_iter(edits.iter().map(write)))
        }
        _ => return Err(Refusal::missing("route")),
    })
}

/// The size that is given as `WxH`.
fn size(request: &Request, name: &str) -> HttpResult<Size> {
    let text = query(request, name).unwrap_or_default();
    let side = |text: &str| text.parse().ok().filter(|side| (1..=1 << 30).contains(side));
    let size = text.split_once('x').and_then(|(width, height)| Some([side(height)?, side(width)?]));
    Ok(size.ok_or_else(|| Error::input(format!("`{name}` is not a size"), "give it as 512x768"))?)
}

fn crop(request: &Request) -> HttpResult<Option<[f32; 2]>> {
    let share = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    let read = |text: String| {
        let shares = text.split_once(',').and_then(|(left, top)| Some([share(left)?, share(top)?]));
        shares.ok_or_else(|| Error::input("`crop` is not two shares", "give it as 0.5,0"))
    };
    Ok(query(request, "crop").map(read).transpose()?)
}
