//! What a proxy takes from a message's headers, and what it adds.

use std::net::IpAddr;

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, FORWARDED, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Version};

const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding", "upgrade"];

/// The other end of a client's connection.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) address: IpAddr,
    pub(crate) is_secure: bool,
}

/// The host and port that a request is for. `None` if that is missing or in doubt.
pub(crate) fn authority(request: &Parts) -> Option<Authority> {
    let mut hosts = request.headers.get_all(HOST).iter();
    let authority = match (request.uri.authority(), hosts.next(), hosts.next()) {
        (_, _, Some(_)) => return None,
        (Some(authority), ..) => authority.clone(),
        (None, Some(host), _) => host.as_bytes().try_into().ok()?,
        // Load balancers' health checks still speak like this.
        (None, None, _) if request.version == Version::HTTP_10 => Authority::from_static("localhost"),
        (None, None, _) => return None,
    };
    (!authority.as_str().contains('@')).then_some(authority)
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|it| it.eq_ignore_ascii_case(token))
}

/// Removes the headers that concern one connection only, but passes on a wish to upgrade it. An upgrade to HTTP/2 is not
/// passed on, since every later request in that tunnel would get around the rules.
pub(crate) fn cross_hop(headers: &mut HeaderMap) {
    let upgrades = has_token(headers, CONNECTION, "upgrade") && !has_token(headers, UPGRADE, "h2c");
    let upgrade = headers.get(UPGRADE).filter(|_| upgrades).cloned();
    let takes_trailers = has_token(headers, TE, "trailers");
    // The chunks say where the body ends, and a length beside them may well be another.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named: Vec<String> = tokens(headers, CONNECTION).map(String::from).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(upgrade) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, upgrade);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// Tells the backend who called and how. What the client says of that is not believed.
pub(crate) fn introduce(headers: &mut HeaderMap, authority: &Authority, caller: Caller) -> Option<()> {
    let (scheme, usual_port) = if caller.is_secure { ("https", 443) } else { ("http", 80) };
    let address = caller.address.to_string();
    let node = if caller.address.is_ipv6() { format!("\"[{address}]\"") } else { address.clone() };
    for (name, value) in [
        (HOST, authority.as_str()),
        (FORWARDED, &format!("for={node};host=\"{authority}\";proto={scheme}")),
        (HeaderName::from_static("x-forwarded-for"), &address),
        (HeaderName::from_static("x-forwarded-host"), authority.as_str()),
        (HeaderName::from_static("x-forwarded-port"), &authority.port_u16().unwrap_or(usual_port).to_string()),
        (HeaderName::from_static("x-forwarded-proto"), scheme),
        (HeaderName::from_static("x-real-ip"), &address),
    ] {
        headers.insert(name, value.parse().ok()?);
    }
    // HTTP/2 may send each cookie by itself, and HTTP/1 must have them in one line.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 {
        let joined = cookies.join(&b"; "[..]);
        headers.insert(COOKIE, joined.try_into().ok()?);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split('|').filter_map(|line| line.split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn only_an_upgrade_and_a_wish_for_trailers_cross_a_hop() {
        for (sent, passed) in [
            ("connection: close, X-Mine|x-mine: 1|keep-alive: 5|accept: */*", "accept: */*"),
            ("connection: keep-alive, Upgrade|upgrade: websocket", "connection: Upgrade|upgrade: websocket"),
            ("connection: Upgrade, HTTP2-Settings|upgrade: h2c|http2-settings: AA", ""),
            ("upgrade: websocket|te: gzip, trailers", "te: trailers"),
            ("content-length: 1|transfer-encoding: chunked", ""),
        ] {
            let mut sent = headers(sent);
            cross_hop(&mut sent);
            assert_eq!(sent, headers(passed));
        }
    }

    #[test]
    fn what_a_client_says_of_itself_is_replaced() {
        let mut sent =
            headers("x-forwarded-for: 192.0.2.9|x-forwarded-for: 192.0.2.8|forwarded: for=x|cookie: a=1|cookie: b=2");
        let caller = Caller { address: "2001:db8::1".parse().unwrap(), is_secure: true };
        introduce(&mut sent, &Authority::from_static("shop.example:8443"), caller).unwrap();
        let expected = "host: shop.example:8443|x-forwarded-host: shop.example:8443|x-forwarded-port: 8443|\
            x-forwarded-for: 2001:db8::1|x-real-ip: 2001:db8::1|x-forwarded-proto: https|cookie: a=1; b=2|\
            forwarded: for=\"[2001:db8::1]\";host=\"shop.example:8443\";proto=https";
        assert_eq!(sent, headers(expected));
    }

    #[test]
    fn a_request_has_one_host_or_none() {
        for (target, lines, expected) in [
            ("/", "host: a:81", Some("a:81")),
            ("http://b/", "host: a", Some("b")),
            ("/", "host: a|host: b", None),
            ("/", "host: a@b", None),
            ("/", "host: a\"b", None),
            ("/", "", None),
        ] {
            let (mut request, ()) = http::Request::get(target).body(()).unwrap().into_parts();
            request.headers = headers(lines);
            assert_eq!(authority(&request).as_ref().map(Authority::as_str), expected, "{lines}");
        }
    }
}
