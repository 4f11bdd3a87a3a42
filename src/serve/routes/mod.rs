//! Which request does what. `docs/routes.md` has the same list.

mod pictures;
mod run;

use std::io::{self, Read};
use std::path::{MAIN_SEPARATOR, Path};

use include_dir::{Dir, include_dir};
use oxhttp::model::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use oxhttp::model::{Body, HeaderValue, Method, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::form::Form;
use super::http::{self, HttpResult, Refusal, Request, Response, body, header, query};
use super::{Site, browse, preparing, preview, uploads, view};
use crate::commands::devices;
use crate::config::{PRESETS, Start, TrainConfig, native};
use crate::error::{Error, ErrorKind};
use crate::files;

static PAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/web");

const PAGE_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
/// For a picture whose address changes when it does.
const CACHE_FOR_A_DAY: &str = "private, max-age=86400";

pub fn handle(site: &Site, request: &mut Request) -> Response {
    let result = match site.access.admit(request) {
        Ok(None) => route(site, request),
        Ok(Some(redirect)) => Ok(redirect),
        Err(refusal) => Err(refusal),
    };
    let mut response = result.unwrap_or_else(|refusal| refuse(request, &refusal));

    let default_headers = [
        (CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in default_headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn refuse(request: &mut Request, refusal: &Refusal) -> Response {
    // A sender that is cut off may miss the response, so the body is drained, up to a limit.
    let limit = 16 * http::MAX_BODY_BYTES;
    let drained = io::copy(&mut request.body_mut().take(limit), &mut io::sink()).unwrap_or(limit);
    if drained == limit || refusal.status == StatusCode::UNAUTHORIZED {
        *request.body_mut() = Body::empty();
        request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if request.uri().path() != "/" {
        return refusal.response();
    }
    let text = format!("error: {}\n help: {}\n", refusal.error, refusal.error.remedy());
    let mut response = http::bytes("text/plain; charset=utf-8", text);
    *response.status_mut() = refusal.status;
    response
}

fn route(site: &Site, request: &mut Request) -> HttpResult {
    let method = request.method().to_string();
    let path = request.uri().path().to_owned();
    let parts: Vec<_> = path.split('/').skip(1).collect();
    let Site { folders, forms, runs, tasks, .. } = site;
    if (&*method, &*path) == ("PUT", "/api/upload") {
        check_type(request, "application/octet-stream", "a file")?;
        let [folder, name] = ["folder", "name"].map(|key| query(request, key).unwrap_or_default());
        return Ok(http::json(&uploads::receive(folders, &folder, &name, request.body_mut())?));
    }
    if request.body().len().is_some_and(|len| len > http::MAX_BODY_BYTES) {
        return Err(http::too_large());
    }
    if request.method() != Method::GET {
        check_type(request, "application/json", "JSON")?;
    }

    Ok(match (&*method, &parts[..]) {
        ("GET", [""]) => page("index.html")?,
        ("GET", [name]) => page(name)?,
        ("GET", [folder @ ("form" | "pictures" | "runs"), name]) => {
            page(&format!("{folder}/{name}"))?
        }
        ("GET", ["api", "setup"]) => http::json(&json!({
            "folders": Vec::from_iter(folders.all().map(|folder| folder.display().to_string())),
            "separator": MAIN_SEPARATOR,
            "form": forms.defaults,
            "fields": forms.fields,
            "upload_limits": uploads::limits(),
            "presets": native::tree(&PRESETS),
        })),
        ("GET", ["api", "devices"]) => http::json(&devices::list(&|_| ())),
        ("GET", ["api", "folder"]) => {
            let [pictures, files] = ["pictures", "files"]
                .map(|key| query(request, key).is_some_and(|text| text == "true"));
            let wanted = browse::Wanted { pictures, files };
            http::json(&browse::list(folders, query(request, "path"), wanted)?)
        }
        ("POST", ["api", "demo"]) => http::json(&forms.of_demo()?),
        ("POST", ["api", "config"]) => {
            let Loading { path, ignore } = body(request)?;
            http::json(&forms.of_config(&path, &ignore)?)
        }
        ("POST", ["api", "plan"]) => http::json(&preview::of(site, &body(request)?)?),
        ("GET", ["api", "tasks"]) => http::json(&tasks.list()),
        ("POST", ["api", "tasks"]) => numbered(preparing::start(site, body(request)?)?),
        ("POST", ["api", "tasks", number, "stop"]) => {
            http::json(&tasks.stop(number).map(|()| json!({}))?)
        }
        ("GET", ["api", "tasks", number]) => result(&tasks.result(number)?)?,
        ("GET", ["api", "runs"]) => http::json(&view::list(&runs.watch())),
        ("POST", ["api", "runs"]) => http::json(&json!({"id": enqueue(site, &body(request)?)?})),
        (_, ["api", "runs", id, rest @ ..]) => run::route(site, request, id, (&method, rest))?,
        (_, ["api", rest @ ..]) => pictures::route(site, request, (&method, rest))?,
        _ => return Err(Refusal::missing("route")),
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Loading {
    path: String,
    #[serde(default)]
    ignore: Vec<String>,
}

/// Another site's form can send neither of the types that the server takes.
fn check_type(request: &Request, wanted: &str, name: &str) -> HttpResult<()> {
    if header(request, "content-type").is_some_and(|value| value.starts_with(wanted)) {
        return Ok(());
    }
    Err(Refusal::new(
        StatusCode::UNSUPPORTED_MEDIA_TYPE,
        format!("the request is not {name}"),
        &format!("send it with Content-Type: {wanted}"),
    ))
}

fn numbered(number: u64) -> Response {
    http::json(&json!({"number": number}))
}

/// The picture or the LoRA that a task or a trial has made.
fn result(path: &Path) -> HttpResult {
    if files::extension(path) == "png" {
        return Ok(http::with_header(
            http::file("image/png", path)?,
            CACHE_CONTROL,
            CACHE_FOR_A_DAY,
        ));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(http::download(http::file("application/octet-stream", path)?, &name))
}

/// A run that could not start is refused now, and not when its turn comes.
fn enqueue(site: &Site, form: &Form) -> HttpResult<String> {
    let config = site.forms.read(form)?.config;
    let add = || {
        // A whole model may be a folder.
        let is_named = config.full && config.out.file_name().is_some();
        if !is_named && files::extension(&config.out) != "safetensors" {
            let message = "the LoRA has no name that ends in .safetensors";
            return Err(Error::input(message, "give --out one").into());
        }
        site.runs.check_name(&config.out)?;
        match preview::forecast(&TrainConfig { start: Start::Restart, ..config.clone() }, &|_| ()) {
            // The run before it may hold that memory now.
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error.into()),
            _ => site.runs.add(&config),
        }
    };
    add().map_err(|refusal| site.forms.placed(form, refusal))
}

fn page(name: &str) -> HttpResult {
    let content_type = match &*files::extension(Path::new(name)) {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return Err(Refusal::missing("file")),
    };
    let file = PAGE.get_file(name).ok_or_else(|| Refusal::missing("file"))?;
    Ok(http::bytes(content_type, file.contents()))
}
