//! Access control: checks the Host, the Origin and the token of a request.

use std::net::{IpAddr, SocketAddr};

use oxhttp::model::header::{LOCATION, SET_COOKIE};
use oxhttp::model::{Method, StatusCode, Uri};

use super::http;
use super::http::{HttpResult, Refusal, Request, Response, header};
use crate::error::{Error, Result};

const MIN_TOKEN_LEN: usize = 16;

pub struct Access {
    names: Vec<String>,
    token: Option<String>,
    /// Browsers share cookies among a host's ports, so each port has its own.
    cookie: String,
}

impl Access {
    /// A server that other computers can reach always has a token.
    pub fn new(address: SocketAddr, names: Vec<String>, token: Option<String>) -> Result<Self> {
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~".contains(c));
        if token.as_ref().is_some_and(|token| token.len() < MIN_TOKEN_LEN || !is_plain(token)) {
            return Err(Error::input(
                "the token is too short, or has characters that a link cannot carry",
                format!("give {MIN_TOKEN_LEN} or more letters, digits and dashes, or leave it out"),
            ));
        }
        if let Some(name) = names.iter().find(|name| name.is_empty() || !is_plain(name)) {
            return Err(Error::input(
                format!("--allow-host `{name}` is not a host name"),
                "give the name alone, with no http:// and no port",
            ));
        }
        let is_exposed = !address.ip().is_loopback() || !names.is_empty();
        let token = if token.is_none() && is_exposed { Some(random_token()?) } else { token };
        Ok(Self { names, token, cookie: format!("lorakiln-{}", address.port()) })
    }

    pub fn link(&self, address: SocketAddr) -> String {
        let token = self.token.as_ref().map(|token| format!("?token={token}"));
        format!("http://{address}/{}", token.unwrap_or_default())
    }

    /// Refuses a request, or lets it pass. The link with the token gets a redirect.
    pub fn admit(&self, request: &Request) -> HttpResult<Option<Response>> {
        self.check_source(request)?;
        if self.token.is_none() {
            return Ok(None);
        }

        let is_page = request.method() == Method::GET && request.uri().path() == "/";
        if let Some(token) = http::query(request, "token")
            && is_page
            && self.is_token(&token)
        {
            // The token moves to a cookie, and so out of the address bar.
            let cookie = format!("{}={token}; Path=/; HttpOnly; SameSite=Lax", self.cookie);
            let response = http::with_header(http::bytes("text/plain", ""), SET_COOKIE, &cookie);
            let mut response = http::with_header(response, LOCATION, "./");
            *response.status_mut() = StatusCode::SEE_OTHER;
            return Ok(Some(response));
        }

        let cookies = header(request, "cookie").unwrap_or_default().split(';');
        let cookies = cookies
            .filter_map(|cookie| cookie.trim().strip_prefix(&self.cookie)?.strip_prefix('='));
        let bearer =
            header(request, "authorization").and_then(|value| value.strip_prefix("Bearer "));
        if cookies.chain(bearer).any(|given| self.is_token(given)) {
            return Ok(None);
        }
        Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "this server asks for its token",
            "open the link that `lorakiln serve` printed, with its ?token=",
        ))
    }

    /// Keeps out other sites' pages, also those whose name has been pointed at this computer.
    fn check_source(&self, request: &Request) -> HttpResult<()> {
        let host = header(request, "host").unwrap_or_default();
        if !host_of(&format!("http://{host}")).is_some_and(|name| self.is_our_host(&name)) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                format!("this server does not answer to the Host `{host}`"),
                "open the link that `lorakiln serve` printed, or start it with --allow-host NAME",
            ));
        }
        // A proxy may have put its own target in the Host.
        let is_our_origin = |origin: &str| {
            ["http://", "https://"].iter().any(|scheme| origin.strip_prefix(scheme) == Some(host))
                || host_of(origin).is_some_and(|name| self.is_allowed_name(&name))
        };
        // Browsers send no Origin for a picture. Any site may link to the page itself.
        let is_embedded = request.uri().path() != "/"
            && matches!(header(request, "sec-fetch-site"), Some("cross-site" | "same-site"));
        if is_embedded || !header(request, "origin").is_none_or(is_our_origin) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "this request has a foreign Origin",
                "use lorakiln's own page",
            ));
        }
        Ok(())
    }

    /// Any port will do, as a tunnel has its own.
    fn is_our_host(&self, name: &str) -> bool {
        match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || self.token.is_some(),
            Err(_) => name.eq_ignore_ascii_case("localhost") || self.is_allowed_name(name),
        }
    }

    fn is_allowed_name(&self, name: &str) -> bool {
        self.names.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
    }

    /// Hashes are compared in constant time.
    fn is_token(&self, given: &str) -> bool {
        let hash = |text: &str| blake3::hash(text.as_bytes());
        self.token.as_ref().is_some_and(|token| hash(token) == hash(given))
    }
}

fn host_of(url: &str) -> Option<String> {
    Some(url.parse::<Uri>().ok()?.host()?.into())
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::input(format!("no token could be drawn: {error}"), "give one with --token")
    })?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
