//! URLs as Go reads them, which is without the normalising that browsers do.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const NOT_IN_PATHS: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');

/// An absolute URL or an absolute path. A part that it lacks is empty.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Url {
    pub(super) scheme: String,
    /// With the port.
    pub(super) host: String,
    pub(super) escaped_path: String,
    query: String,
}

impl Url {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (whole, _fragment) = split(text, '#');
        let (whole, query) = split(whole, '?');
        let (scheme, rest) = match whole.split_once(':') {
            _ if whole.starts_with('/') => ("", whole),
            parts => parts.filter(|(scheme, _)| is_scheme(scheme))?,
        };
        let (authority, path) = match rest.strip_prefix("//").filter(|_| !scheme.is_empty()) {
            Some(rest) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
            None => ("", if rest.starts_with('/') { rest } else { "" }),
        };
        let url = Self {
            scheme: scheme.to_ascii_lowercase(),
            host: authority.rsplit('@').next()?.into(),
            escaped_path: utf8_percent_encode(path, NOT_IN_PATHS).to_string(),
            query: query.into(),
        };
        let is_escape = |tail: &str| tail.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        let is_sound = !text.contains(char::is_control)
            && !authority.contains([' ', '\\', '^', '`', '{', '|', '}'])
            && url.hostname_and_port().1.bytes().all(|byte| byte.is_ascii_digit())
            && path.split('%').skip(1).all(is_escape);
        is_sound.then_some(url)
    }

    pub(super) fn hostname_and_port(&self) -> (&str, &str) {
        let parts = self.host.rsplit_once(':').filter(|_| !self.host.ends_with(']'));
        let (name, port) = parts.unwrap_or((&self.host, ""));
        (name.trim_matches(['[', ']']), port)
    }

    pub(super) fn query(&self) -> HashMap<String, Vec<String>> {
        let mut query = HashMap::<_, Vec<_>>::new();
        for (name, value) in form_urlencoded::parse(self.query.as_bytes()).into_owned() {
            query.entry(name).or_default().push(value);
        }
        query
    }
}

fn split(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.chars().all(|next| next.is_ascii_alphanumeric() || "+-.".contains(next))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_comes_apart_as_it_was_written() {
        for (text, expected) in [
            ("HTTPS://u:p@A.example:443/a b%2F?q#f", Some(["https", "A.example", "443", "/a%20b%2F"])),
            ("oci://[::1]", Some(["oci", "::1", "", ""])),
            ("file:///etc/hosts", Some(["file", "", "", "/etc/hosts"])),
            ("/a:b", Some(["", "", "", "/a:b"])),
            ("a.example/b:c", None),
            ("https://a b/", None),
            ("https://a:b/", None),
            ("https://a/%zz", None),
        ] {
            let url = Url::parse(text);
            let parts = url.as_ref().map(|url| {
                let (name, port) = url.hostname_and_port();
                [url.scheme.as_str(), name, port, &url.escaped_path]
            });
            assert_eq!(parts, expected, "{text}");
        }
    }
}
