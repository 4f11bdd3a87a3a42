//! Addresses on the web, as far as following redirects needs them.

use ureq::http::Uri;

/// An absolute `http` or `https` address.
#[derive(Clone)]
pub struct Url(pub Uri);

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = escape(text, |byte| byte.is_ascii_graphic()).parse().ok()?;
        let is_web = ["http", "https"].contains(&uri.scheme_str()?);
        (is_web && !uri.host()?.is_empty()).then_some(Self(uri))
    }

    /// This address with more parts in its path. A slash within a part is escaped.
    pub fn below<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
        let parts = Vec::from_iter(parts.into_iter().map(|part| escape(part, is_plain)));
        let path = self.0.path().trim_end_matches('/');
        Self::parse(&format!("{}{path}/{}", self.root()?, parts.join("/")))
    }

    /// Where a `Location` leads from here, by RFC 3986.
    pub fn join(&self, location: &str) -> Option<Self> {
        let location = location.split('#').next()?;
        let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));
        if path.split('/').next()?.contains(':') {
            return Self::parse(location);
        } else if path.starts_with("//") {
            return Self::parse(&format!("{}:{location}", self.0.scheme_str()?));
        }
        let path = match path.chars().next() {
            None => self.0.path().into(),
            Some('/') => path.into(),
            Some(_) => format!("{}/{path}", self.0.path().rsplit_once('/')?.0),
        };
        let mut parts = Vec::new();
        for part in path.split('/').skip(1) {
            match part {
                "." => {}
                ".." => _ = parts.pop(),
                _ => parts.push(part),
            }
        }
        Self::parse(&format!("{}/{}{query}", self.root()?, parts.join("/")))
    }

    /// Whether both have one scheme, one host and one port.
    pub fn has_origin_of(&self, other: &Self) -> bool {
        let origin = |url: &Self| {
            let is_secure = url.0.scheme_str() == Some("https");
            let port = url.0.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
            (is_secure, url.host().to_ascii_lowercase(), port)
        };
        origin(self) == origin(other)
    }

    /// All that a message shows of it, as the rest may hold a password or a signature.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default()
    }

    fn root(&self) -> Option<String> {
        Some(format!("{}://{}", self.0.scheme_str()?, self.0.authority()?))
    }
}

fn escape(text: &str, is_plain: impl Fn(u8) -> bool) -> String {
    let escaped = |byte: u8| match is_plain(byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    #[test]
    fn a_location_leads_where_pythons_urljoin_says() {
        for (location, expected) in [
            ("http://cdn.test/x?a=b#c", "http://cdn.test/x?a=b"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?to=http://y/../z", "https://hub.test:8/x?to=http://y/../z"),
            ("x y", "https://hub.test:8/a/b/x%20y"),
            ("../../.././x", "https://hub.test:8/x"),
            ("?x", "https://hub.test:8/a/b/c?x"),
        ] {
            let joined = url("https://hub.test:8/a/b/c?d").join(location).unwrap();
            assert_eq!(joined.0.to_string(), expected);
        }
        assert!(url("https://hub.test").join("file:///x").is_none());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let hub = url("https://hub.test/mirror");
        assert!(url("https://HUB.test:443/x").has_origin_of(&hub));
        for other in [
            "http://hub.test",
            "https://hub.test:444",
            "https://cdn.hub.test",
            "https://hub.test@cdn.test",
        ] {
            assert!(!url(other).has_origin_of(&hub), "{other}");
        }
    }
}
