//! Which request does what. `docs/web.md` has the same list.

use std::io::{self, Read};
use std::path::{MAIN_SEPARATOR, Path};

use include_dir::{Dir, include_dir};
use oxhttp::model::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use oxhttp::model::{Body, HeaderValue, Method, StatusCode};
use serde_json::json;

use super::form::{Form, ParsedForm};
use super::http::{self, HttpResult, Refusal, Request, Response, body, header, query};
use super::thumbnails;
use super::{Site, browse, captions, pictures, preview, view};
use crate::commands::devices;
use crate::config::Start;
use crate::error::{Error, ErrorKind};
use crate::files;
use crate::models::Size;
use crate::run::journal::report;

static PAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/web");

const PAGE_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
/// A report is a file on disk, and so is trusted with nothing.
const REPORT_POLICY: &str =
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox";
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
    if request.body().len().is_some_and(|len| len > http::MAX_BODY_BYTES) {
        return Err(http::too_large());
    }
    // Another site's form cannot send this type.
    let is_json =
        header(request, "content-type").is_some_and(|value| value.starts_with("application/json"));
    if request.method() != Method::GET && !is_json {
        let remedy = "send it with Content-Type: application/json";
        return Err(Refusal::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "the request is not JSON",
            remedy,
        ));
    }

    let method = request.method().to_string();
    let path = request.uri().path().to_owned();
    let parts: Vec<_> = path.split('/').skip(1).collect();
    let folders = &site.folders;
    let form = |request: &mut Request| site.forms.read(&body(request)?, folders);
    Ok(match (&*method, &parts[..]) {
        ("GET", [""]) => page("index.html")?,
        ("GET", [name]) => page(name)?,
        ("GET", ["api", "setup"]) => http::json(&json!({
            "folders": Vec::from_iter(folders.all().map(|folder| folder.display().to_string())),
            "separator": MAIN_SEPARATOR,
            "form": site.forms.defaults(),
        })),
        ("GET", ["api", "devices"]) => http::json(&devices::list(&|_| ())),
        ("GET", ["api", "folder"]) => {
            let with_pictures = query(request, "pictures").is_some_and(|text| text == "true");
            http::json(&browse::list(folders, query(request, "path"), with_pictures)?)
        }
        ("POST", ["api", "demo"]) => http::json(&Form::of_demo(folders)?),
        ("POST", ["api", "plan"]) => http::json(&preview::of(form(request)?)),
        ("POST", ["api", "pictures"]) => http::json(&pictures::survey(&form(request)?.config)?),
        ("GET", ["api", "thumbnail"]) => {
            let path = folders.confine(query(request, "path").unwrap_or_default())?;
            let jpeg = thumbnails::body(path, size(request, "scaled")?, size(request, "bucket")?)?;
            http::with_header(http::bytes("image/jpeg", jpeg), CACHE_CONTROL, CACHE_FOR_A_DAY)
        }
        ("PUT", ["api", "caption"]) => {
            let file = captions::write(folders, body(request)?)?;
            http::json(&json!({"file": file.to_string_lossy()}))
        }
        ("GET", ["api", "runs"]) => http::json(&view::list(&site.runs.all())),
        ("POST", ["api", "runs"]) => http::json(&json!({"id": enqueue(site, form(request)?)?})),
        (_, ["api", "runs", id, rest @ ..]) => route_run(site, request, id, (&method, rest))?,
        _ => return Err(Refusal::missing("route")),
    })
}

fn route_run(site: &Site, request: &mut Request, id: &str, route: (&str, &[&str])) -> HttpResult {
    let Site { runs, folders, trials, .. } = site;
    let name = query(request, "name").unwrap_or_default();
    Ok(match route {
        ("GET", []) => {
            let detail = runs.with(id, |run| Ok(view::detail(id, run, trials.of(id))))?;
            http::json(&detail)
        }
        ("POST", ["stop"]) => {
            let state = runs.with(id, |run| run.stop(id).map(|()| run.state()))?;
            http::json(&json!({"state": state}))
        }
        ("POST", ["save"]) => {
            let state = runs.with(id, |run| run.save().map(|()| run.state()))?;
            http::json(&json!({"state": state}))
        }
        ("POST", [action @ ("resume" | "continue" | "restart")]) => {
            let start = match *action {
                "continue" => Start::Continue,
                "restart" => Start::Restart,
                _ => Start::Auto,
            };
            let state = runs.with(id, |run| run.resume(start, folders).map(|()| run.state()))?;
            http::json(&json!({"state": state}))
        }
        ("GET", ["sample"]) => {
            let path = runs.with(id, |run| {
                if !run.history.samples.values().any(|(known, _)| *known == name) {
                    return Err(Refusal::missing("picture"));
                }
                Ok(run.history.sample_path(&name))
            })?;
            let response = http::file("image/png", &folders.confine(path)?)?;
            http::with_header(response, CACHE_CONTROL, "private, max-age=60")
        }
        ("GET", ["save"]) => {
            let path = runs.with(id, |run| {
                if !run.history.saves.contains_key(&name) {
                    return Err(Refusal::missing("save"));
                }
                Ok(run.history.path.with_file_name(&name))
            })?;
            let response = http::file("application/octet-stream", &folders.confine(path)?)?;
            http::download(response, &name)
        }
        ("GET", ["report"]) => {
            let path = runs.with(id, |run| Ok(report::path(&run.history.path)))?;
            let response = http::file("text/html; charset=utf-8", &folders.confine(path)?)?;
            http::with_header(response, CONTENT_SECURITY_POLICY, REPORT_POLICY)
        }
        ("POST", ["trials"]) => {
            let request = body(request)?;
            let number = runs.with(id, |run| trials.start(id, run, request, folders))?;
            http::json(&json!({"number": number}))
        }
        ("GET", ["trials", number]) => {
            let response = http::bytes("image/png", trials.picture(id, number)?);
            http::with_header(response, CACHE_CONTROL, CACHE_FOR_A_DAY)
        }
        _ => return Err(Refusal::missing("route")),
    })
}

/// A run that could not start is refused now, and not when its turn comes.
fn enqueue(site: &Site, ParsedForm { config, .. }: ParsedForm) -> HttpResult<String> {
    if files::extension(&config.out) != "safetensors" {
        return Err(
            Error::input("the LoRA has no name that ends in .safetensors", "give it one").into()
        );
    }
    match preview::forecast(&config, &|_| ()) {
        // The run before it may hold that memory now.
        Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error.into()),
        _ => site.runs.add(&config),
    }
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

/// The size that is given as `WxH`.
fn size(request: &Request, name: &str) -> HttpResult<Size> {
    let text = query(request, name).unwrap_or_default();
    let side = |text: &str| text.parse().ok().filter(|side| (1..=1 << 30).contains(side));
    let size = text.split_once('x').and_then(|(width, height)| Some([side(height)?, side(width)?]));
    Ok(size.ok_or_else(|| Error::input(format!("`{name}` is not a size"), "give it as 512x768"))?)
}
