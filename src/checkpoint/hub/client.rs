//! The requests about one repository, with their token, their redirects and their retries.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ureq::http::{self, Method};
use ureq::tls::{RootCerts, TlsConfig};

use super::environment;
use super::repository::Repository;
use super::retry::{self, Failure};
use super::url::Url;
use crate::cancel;
use crate::error::{Error, Result};
use crate::event::Event;

/// These are the hub too, wherever HF_ENDPOINT points. Mirrors send gated models' requests there.
const OFFICIAL_HUBS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];
const MAX_REDIRECTS: usize = 20;
const MAX_LISTING_BYTES: u64 = 64 << 20;

pub type Response = http::Response<ureq::Body>;

pub struct Client<'a> {
    pub repository: Repository<'a>,
    pub report: &'a dyn Fn(Event),
    endpoint: Url,
    /// With where it is from.
    token: Option<(String, String)>,
    head_timeout: Duration,
    download_timeout: Duration,
    agent: ureq::Agent,
    has_answered: Cell<bool>,
    /// The causes of the retries that the user has been told of.
    told: RefCell<HashSet<String>>,
}

/// What the hub says of a file.
pub struct Remote {
    pub commit: String,
    /// For a large file, its SHA-256.
    pub etag: String,
    pub size: Option<u64>,
}

impl<'a> Client<'a> {
    pub fn from_environment(repository: Repository<'a>, report: &'a dyn Fn(Event)) -> Result<Self> {
        #[expect(deprecated, reason = "its successor needs CMake and NASM to build for Windows")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let head_timeout = environment::timeout("HF_HUB_ETAG_TIMEOUT")?;
        let download_timeout = environment::timeout("HF_HUB_DOWNLOAD_TIMEOUT")?;
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("lorakiln/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(head_timeout))
            .timeout_connect(Some(head_timeout.max(download_timeout)));
        Ok(Self {
            repository,
            report,
            endpoint: environment::endpoint()?,
            token: environment::token()?,
            head_timeout,
            download_timeout,
            agent: agent.build().into(),
            has_answered: Cell::new(false),
            told: RefCell::default(),
        })
    }

    /// Does `work`, and closes its connections as soon as the call is cancelled.
    pub fn heeding_cancel<R>(&self, work: impl FnOnce() -> R) -> R {
        let Some(token) = cancel::watched() else { return work() };
        let agent = self.agent.clone();
        let (_working, ended) = mpsc::channel::<()>();
        let watch = move || {
            while ended.recv_timeout(retry::TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
                if token.is_cancelled() {
                    return agent.shutdown();
                }
            }
        };
        // Without the thread, a silent connection is given up at its timeout.
        thread::Builder::new().spawn(watch).ok();
        work()
    }

    /// What the hub says of a file, or `None` if the repository lacks it.
    pub fn head(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        let url = self.file_url(revision, name)?;
        self.retrying(&Cell::new(false), || {
            // A large file is described by the redirect to its bytes. Any other redirect, such as
            // that of a renamed repository, only says where to ask.
            let commit = RefCell::new(None);
            let describes_file = |response: &Response, leaves_hub: bool| {
                let mut commit = commit.borrow_mut();
                *commit = file_name(response, "x-repo-commit").or(commit.take());
                let has = |name| header(response, name).is_some();
                commit.is_some() && (has("x-linked-etag") || leaves_hub && has("etag"))
            };
            let response = self.send(Method::HEAD, &url, 0, describes_file)?;
            match (response.status().as_u16(), header(&response, "x-error-code")) {
                (200..400, _) => {}
                (404, None | Some("EntryNotFound")) => return Ok(None),
                _ => return Err(self.refused(&response).into()),
            }
            let commit = file_name(&response, "x-repo-commit").or(commit.take());
            let etag = file_name(&response, "x-linked-etag").or(file_name(&response, "etag"));
            let (commit, etag) = commit.zip(etag).ok_or_else(|| {
                self.failed("the answer names no revision", "check HF_ENDPOINT and any proxy")
            })?;
            let own_size = header(&response, "content-length");
            let size = header(&response, "x-linked-size")
                .or(own_size.filter(|_| response.status().is_success()));
            let size = size.and_then(|size| size.parse().ok()).filter(|size| *size > 0);
            Ok(Some(Remote { commit, etag, size }))
        })
    }

    /// One attempt to get a file from byte `start` on. The answer may still be a refusal.
    pub fn get(&self, commit: &str, name: &str, start: u64) -> Result<Response, Failure> {
        self.send(Method::GET, &self.file_url(commit, name)?, start, |_, _| false)
    }

    /// The names of all of a commit's files, or none if this hub does not list them.
    pub fn list(&self, commit: &str) -> Result<Vec<String>> {
        let parts = ["api", "models"].into_iter().chain(self.repository.name.split('/'));
        let url = self.url(parts.chain(["revision", commit]))?;
        let bytes = self.retrying(&Cell::new(false), || {
            let mut response = self.send(Method::GET, &url, 0, |_, _| false)?;
            let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES);
            body.read_to_vec().map_err(|error| self.broken(error))
        })?;
        let listing: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let files = listing["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| Some(file["rfilename"].as_str()?.into())).collect())
    }

    /// Repeats `attempt` while its failures may pass. One that sets `progressed` starts the count anew.
    pub fn retrying<R>(
        &self,
        progressed: &Cell<bool>,
        mut attempt: impl FnMut() -> Result<R, Failure>,
    ) -> Result<R> {
        let mut failures = 0;
        loop {
            cancel::check()?;
            let (cause, asked) = match attempt() {
                Ok(result) => return Ok(result),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient { cause, wait }) => (cause, wait),
            };
            cancel::check()?;
            if progressed.take() {
                failures = 0;
            }
            let wait = asked.unwrap_or(retry::backoff(failures));
            let seconds = wait.as_secs();
            if wait > retry::MAX_WAIT {
                let remedy = format!("try again in {} minutes, as it asks", seconds.div_ceil(60));
                return Err(self.failed(cause, remedy));
            } else if failures == retry::RETRIES {
                return Err(self.unreachable(format!("{cause}, in {} attempts", failures + 1)));
            }
            let is_long = wait > retry::backoff(retry::RETRIES);
            if self.told.borrow_mut().insert(cause.clone()) || is_long {
                let id = self.repository.id;
                let message = format!("fetching `{id}`: {cause}; trying again in {seconds} s");
                (self.report)(Event::notice(message));
            }
            retry::sleep(wait)?;
            failures += 1;
        }
    }

    /// Follows redirects, up to one that `is_enough` given whether it leads out of the hub. ureq
    /// would drop the token at the first, so they are followed here.
    fn send(
        &self,
        method: Method,
        url: &Url,
        start: u64,
        is_enough: impl Fn(&Response, bool) -> bool,
    ) -> Result<Response, Failure> {
        let mut url = url.clone();
        let mut has_left_hub = false;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_once(&method, &url, start, !has_left_hub)?;
            let status = response.status();
            let refusal = || format!("{} answers with HTTP status {status}", url.host());
            if retry::STATUSES.contains(&status.as_u16()) {
                let wait = retry::asked_wait(response.headers());
                return Err(Failure::Transient { cause: refusal(), wait });
            } else if has_left_hub && [401, 403].contains(&status.as_u16()) {
                return Err(self.unreachable(refusal()).into());
            }
            let location = response.headers().get("location").filter(|_| status.is_redirection());
            let Some(location) = location else { return Ok(response) };
            url = url
                .join(&String::from_utf8_lossy(location.as_bytes()))
                .ok_or_else(|| self.unreachable("a redirect leads to no address"))?;
            has_left_hub |= !self.is_hub(&url);
            if is_enough(&response, has_left_hub) {
                return Ok(response);
            }
        }
        Err(self.unreachable("too many redirects").into())
    }

    fn send_once(
        &self,
        method: &Method,
        url: &Url,
        start: u64,
        with_token: bool,
    ) -> Result<Response, Failure> {
        let (mut request, timeout) = match *method {
            Method::HEAD => (self.agent.head(&url.0), self.head_timeout),
            _ => (self.agent.get(&url.0), self.download_timeout),
        };
        // The sizes and ranges of a compressed answer would not be the file's.
        request = request.header("Accept-Encoding", "identity");
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        if let Some((token, _)) = self.token.as_ref().filter(|_| with_token) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let request = request
            .config()
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout));
        let response = request.build().call().map_err(|error| self.broken(error))?;
        self.has_answered.set(true);
        Ok(response)
    }

    fn is_hub(&self, url: &Url) -> bool {
        let mut official = OFFICIAL_HUBS.into_iter().filter_map(Url::parse);
        url.has_origin_of(&self.endpoint) || official.any(|hub| url.has_origin_of(&hub))
    }

    fn file_url(&self, revision: &str, name: &str) -> Result<Url> {
        let repository = self.repository.name.split('/');
        self.url(repository.chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url<'b>(&self, parts: impl Iterator<Item = &'b str>) -> Result<Url> {
        self.endpoint.below(parts).ok_or_else(|| self.unreachable("an address is too long"))
    }

    /// The failure of a connection.
    pub fn broken(&self, error: ureq::Error) -> Failure {
        let is_transient = retry::is_transient(&error, self.has_answered.get());
        let cause = match error {
            ureq::Error::Timeout(_) => "the connection stalled".into(),
            ureq::Error::Io(error) => format!("the connection failed ({error})"),
            other => other.to_string(),
        };
        if is_transient { Failure::transient(cause) } else { self.unreachable(cause).into() }
    }

    /// The error for an answer that is neither the file nor worth another request.
    pub fn refused(&self, response: &Response) -> Error {
        let Repository { id, name, revision } = self.repository;
        let code = header(response, "x-error-code");
        if code == Some("RevisionNotFound") {
            return Error::input(
                format!("`{name}` has no branch, tag or commit `{revision}` on Hugging Face"),
                "check what follows the `@`",
            );
        } else if ![401, 403].contains(&response.status().as_u16()) && code != Some("RepoNotFound")
        {
            return self.unreachable(format!("HTTP status {}", response.status()));
        }
        let state = if code == Some("GatedRepo") { "gated" } else { "absent, private or gated" };
        let token = match &self.token {
            Some((_, source)) => format!("the token in {source} gives no access to it"),
            None if environment::is_on(environment::NO_TOKEN) => {
                format!("{} keeps any token from being sent", environment::NO_TOKEN)
            }
            None => "no token is set".into(),
        };
        Error::input(
            format!("`{id}` is not a path, and on Hugging Face it is {state}; {token}"),
            "check its spelling; for a gated model, accept its terms and set HF_TOKEN to a token from huggingface.co/settings/tokens",
        )
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        self.failed(cause, "check the path or the connection; a download goes on where it stopped")
    }

    fn failed(&self, cause: impl Display, remedy: impl Display) -> Error {
        let id = self.repository.id;
        let message = format!("`{id}` is not a path, and cannot be fetched from Hugging Face");
        Error::input(format!("{message}: {cause}"), remedy)
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Whether a commit or an ETag can name a file in the cache, and no other.
pub fn is_file_name(text: &str) -> bool {
    (1..=200).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=+".contains(c))
}

fn file_name(response: &Response, name: &str) -> Option<String> {
    let text = header(response, name)?.trim_start_matches("W/").trim_matches('"');
    is_file_name(text).then(|| text.into())
}
