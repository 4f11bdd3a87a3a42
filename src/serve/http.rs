//! What requests carry, and the forms that answers take.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use oxhttp::model::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use oxhttp::model::{Body, HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::error::{Error, ErrorKind};

pub type Request = oxhttp::model::Request<Body>;
pub type Response = oxhttp::model::Response<Body>;
pub type Answer<T = Response> = Result<T, Refusal>;

pub const MOST_BYTES: u64 = 256 << 10;

/// An error, with the status that it is sent under.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub error: Error,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString, remedy: &str) -> Self {
        Self { status, error: Error::input(message.to_string(), remedy) }
    }

    pub fn missing(what: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no such {what}"), "reload the page")
    }

    pub fn conflict(message: impl ToString, remedy: &str) -> Self {
        Self::new(StatusCode::CONFLICT, message, remedy)
    }

    pub fn response(&self) -> Response {
        let mut response = json(&json!({"error": self.error}));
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
        Self { status, error }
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
pub fn body<T: DeserializeOwned>(request: &mut Request) -> Answer<T> {
    let unreadable = |cause: String| {
        Error::input(format!("the request cannot be read: {cause}"), "docs/web.md has its form")
    };
    let mut bytes = Vec::new();
    let read = request.body_mut().take(MOST_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|error| unreadable(error.to_string()))? as u64 > MOST_BYTES {
        return Err(too_large());
    }
    Ok(serde_json::from_slice(&bytes).map_err(|error| unreadable(error.to_string()))?)
}

pub fn too_large() -> Refusal {
    Refusal::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the request is larger than the limit, {} KiB", MOST_BYTES >> 10),
        "send less text",
    )
}

pub fn bytes(kind: &'static str, body: impl Into<Body>) -> Response {
    with(Response::new(body.into()), CONTENT_TYPE, kind)
}

pub fn json(value: &impl Serialize) -> Response {
    bytes("application/json", serde_json::to_vec(value).expect("answers are plain data"))
}

/// Streams a file, which may be far larger than memory.
pub fn file(kind: &'static str, path: &Path) -> Answer {
    let opened = File::open(path).ok().filter(|_| path.is_file());
    Ok(bytes(kind, Body::from_read(opened.ok_or_else(|| Refusal::missing("file"))?)))
}

/// Has the browser save the answer as `name`.
pub fn download(response: Response, name: &str) -> Response {
    let encoded: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
    let encoded = encoded.replace('+', "%20").replace('*', "%2A");
    with(response, CONTENT_DISPOSITION, &format!("attachment; filename*=UTF-8''{encoded}"))
}

pub fn with(mut response: Response, name: HeaderName, value: &str) -> Response {
    let value = HeaderValue::from_str(value).expect("headers are printable");
    response.headers_mut().insert(name, value);
    response
}
