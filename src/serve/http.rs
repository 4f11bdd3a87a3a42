//! Reads requests, and builds responses and errors.

use std::io::Read;
use std::path::Path;

use oxhttp::model::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use oxhttp::model::{Body, HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::error::{Error, ErrorKind};
use crate::files;

pub type Request = oxhttp::model::Request<Body>;
pub type Response = oxhttp::model::Response<Body>;
pub type HttpResult<T = Response> = Result<T, Refusal>;

pub const MAX_BODY_BYTES: u64 = 256 << 10;

/// An error, with the status that it is sent under.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub error: Error,
    /// The field of the form that it is about.
    pub field: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString, remedy: &str) -> Self {
        Self { status, error: Error::input(message.to_string(), remedy), field: None }
    }

    pub fn missing(what: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no such {what}"), "reload the page")
    }

    pub fn conflict(message: impl ToString, remedy: &str) -> Self {
        Self::new(StatusCode::CONFLICT, message, remedy)
    }

    pub fn response(&self) -> Response {
        let mut response = json(&json!({"error": self.error, "field": self.field}));
        *response.status_mut() = self.status;
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::BadInput | ErrorKind::OutOfMemory => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error, field: None }
    }
}

/// A header that is not text counts as an empty one.
pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

pub fn query(request: &Request, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into())
}

/// The request's JSON.
pub fn body<T: DeserializeOwned>(request: &mut Request) -> HttpResult<T> {
    let unreadable = |cause: String| {
        Error::input(format!("the request cannot be read: {cause}"), "docs/routes.md has its form")
    };
    let mut bytes = Vec::new();
    let mut limited = request.body_mut().take(MAX_BODY_BYTES + 1);
    let len = limited.read_to_end(&mut bytes).map_err(|error| unreadable(error.to_string()))?;
    if len as u64 > MAX_BODY_BYTES {
        return Err(too_large());
    }
    Ok(serde_json::from_slice(&bytes).map_err(|error| unreadable(error.to_string()))?)
}

pub fn too_large() -> Refusal {
    Refusal::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the request is larger than the limit, {} KiB", MAX_BODY_BYTES >> 10),
        "send less text",
    )
}

pub fn bytes(content_type: &'static str, body: impl Into<Body>) -> Response {
    with_header(Response::new(body.into()), CONTENT_TYPE, content_type)
}

pub fn json(value: &impl Serialize) -> Response {
    bytes("application/json", serde_json::to_vec(value).expect("answers are plain data"))
}

/// Streams a file, which may be far larger than memory.
pub fn file(content_type: &'static str, path: &Path) -> HttpResult {
    let opened = files::open_plain(path).map_err(|_| Refusal::missing("file"))?;
    Ok(bytes(content_type, Body::from_read(opened)))
}

/// Has the browser save the response as `name`.
pub fn download(response: Response, name: &str) -> Response {
    let encoded: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
    let encoded = encoded.replace('+', "%20").replace('*', "%2A");
    with_header(response, CONTENT_DISPOSITION, &format!("attachment; filename*=UTF-8''{encoded}"))
}

pub fn with_header(mut response: Response, name: HeaderName, value: &str) -> Response {
    let value = HeaderValue::from_str(value).expect("headers are printable");
    response.headers_mut().insert(name, value);
    response
}
