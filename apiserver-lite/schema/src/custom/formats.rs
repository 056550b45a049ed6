//! The small languages inside strings: OpenAPI's formats, and Go's durations and regular expressions.

use std::net::{Ipv4Addr, Ipv6Addr};

use base64::Engine;
use jiff::{SignedDuration, Timestamp};
use keelson_conventions::names;
use regex::Regex;

use super::url::Url;
use crate::normalize::BASE64;

/// A format that is not known constrains nothing.
pub(super) fn conforms(format: &str, text: &str) -> bool {
    let hex_groups = |separator: char, lengths: &[usize]| {
        let groups = || text.split(separator);
        groups().map(str::len).eq(lengths.iter().copied())
            && groups().flat_map(str::bytes).all(|byte| byte.is_ascii_hexdigit())
    };
    match format {
        "byte" => BASE64.decode(text).is_ok(),
        "cidr" => text.parse::<ipnet::IpNet>().is_ok(),
        "date" => text.len() == "0000-00-00".len() && text.parse::<jiff::civil::Date>().is_ok(),
        "date-time" | "datetime" => text.parse::<Timestamp>().is_ok(),
        // This format has days and weeks too, which Go's durations lack.
        "duration" => duration(&text.replace(['d', 'w'], "h")).is_some(),
        "email" => text
            .split_once('@')
            .is_some_and(|(user, host)| !user.is_empty() && !host.is_empty() && !host.contains(['@', ' '])),
        "hostname" => names::dns_subdomain(&text.to_ascii_lowercase()).is_empty(),
        "ipv4" => text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        "k8s-long-name" => names::dns_subdomain(text).is_empty(),
        "k8s-short-name" => names::dns_label(text).is_empty(),
        "mac" => {
            hex_groups(':', &[2; 6]) || hex_groups('-', &[2; 6]) || hex_groups(':', &[2; 8]) || hex_groups('.', &[4; 3])
        }
        "uri" => Url::parse(text).is_some(),
        "uuid" | "uuid3" | "uuid4" | "uuid5" => hex_groups('-', &[8, 4, 4, 4, 12]) || hex_groups('-', &[32]),
        _ => true,
    }
}

/// What a format of CEL's library has against a text. `None` if there is no format of that name.
pub(super) fn complaints(format: &str, text: &str) -> Option<Vec<String>> {
    // What `generateName` holds may end with a dash.
    let completed =
        || text.strip_suffix('-').filter(|stem| !stem.is_empty()).map_or(text.into(), |stem| format!("{stem}a"));
    Some(match format {
        "dns1035Label" => names::dns_1035_label(text),
        "dns1123Label" => names::dns_label(text),
        "dns1123Subdomain" => names::dns_subdomain(text),
        "dns1035LabelPrefix" | "dns1123LabelPrefix" | "dns1123SubdomainPrefix" => {
            complaints(format.trim_end_matches("Prefix"), &completed())?
        }
        "labelValue" => names::label_value(text),
        "qualifiedName" => names::qualified_name(text),
        "byte" | "date" | "datetime" | "uri" | "uuid" => {
            Vec::from_iter((!conforms(format, text)).then(|| format!("invalid {format}")))
        }
        _ => return None,
    })
}

/// As in `1h30m` or `-1.5s`.
pub(super) fn duration(text: &str) -> Option<SignedDuration> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    let mut seconds = 0.0;
    while rest != "0" {
        let (number, tail) = rest.split_at(rest.find(|next: char| !next.is_ascii_digit() && next != '.')?);
        let (scale, tail) = UNITS.iter().find_map(|(unit, scale)| Some((scale, tail.strip_prefix(unit)?)))?;
        seconds += number.parse::<f64>().ok()? * scale;
        rest = if tail.is_empty() { "0" } else { tail };
    }
    SignedDuration::try_from_secs_f64(if text.starts_with('-') { -seconds } else { seconds }).ok()
}

/// Compiles Go's syntax, whose `\d` and `\w` are ASCII. That also keeps counted repetitions of them small.
pub(super) fn pattern(text: &str) -> Result<Regex, regex::Error> {
    let (mut translated, mut characters, mut in_class) = (String::new(), text.chars().peekable(), false);
    while let Some(character) = characters.next() {
        match character {
            '\\' => match characters.next() {
                Some('d') => translated.push_str("[0-9]"),
                Some('D') => translated.push_str("[^0-9]"),
                Some('w') => translated.push_str("[0-9A-Za-z_]"),
                Some('W') => translated.push_str("[^0-9A-Za-z_]"),
                Some('s') => translated.push_str(r"[\t\n\f\r ]"),
                Some('S') => translated.push_str(r"[^\t\n\f\r ]"),
                Some(class @ ('p' | 'P' | 'x')) if characters.peek() == Some(&'{') => {
                    translated.extend(['\\', class]);
                    translated.extend(characters.by_ref().take_while(|&next| next != '}').chain(['}']));
                }
                Some(literal @ ('<' | '>')) => translated.push(literal),
                escaped => translated.extend(['\\'].into_iter().chain(escaped)),
            },
            '[' if !in_class => {
                in_class = true;
                translated.extend(
                    [Some('['), characters.next_if_eq(&'^'), characters.next_if_eq(&']')].into_iter().flatten(),
                );
            }
            '[' if characters.peek() == Some(&':') => {
                translated.push('[');
                translated.extend(characters.by_ref().take_while(|&next| next != ']').chain([']']));
            }
            // Inside a class these are set operators here, and plain characters in Go.
            '[' | '&' | '~' if in_class => translated.extend(['\\', character]),
            // So is a brace that starts no repetition.
            '{' if !is_repetition(characters.clone()) => translated.push_str("\\{"),
            _ => {
                in_class &= character != ']';
                translated.push(character);
            }
        }
    }
    Regex::new(&translated)
}

/// Whether what follows a brace is as in `2}`, `2,}` or `2,5}`.
fn is_repetition(rest: impl Iterator<Item = char> + Clone) -> bool {
    rest.clone().next().is_some_and(|first| first.is_ascii_digit())
        && rest.clone().find(|next| !next.is_ascii_digit() && *next != ',') == Some('}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_in_go() {
        let cases = [
            (r"^\d+$", "12", "١٢"),
            (r"^[\w.-]+$", "a_.-", "é"),
            (r"^[[a]+$", "[a", "b"),
            (r"^[[:alpha:]&]$", "&", "1"),
            (r"^\<{.*}$", "<{a}", "a"),
            (r"^{name}a{1,2}\S$", "{name}aa\u{a0}", "{name}aa "),
            (r"^\p{L}{2}$", "éé", "1"),
        ];
        for (text, good, bad) in cases {
            let pattern = pattern(text).unwrap();
            assert!(pattern.is_match(good) && !pattern.is_match(bad), "{text}");
        }
    }

    #[test]
    fn formats_tell_good_from_bad() {
        let cases = [
            ("duration", "1h0.5ms", "1x"),
            ("duration", "0", ""),
            ("date-time", "2024-02-29T00:00:00Z", "2023-02-29T00:00:00Z"),
            ("uri", "https://a.example/b", "a.example"),
            ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
            ("cidr", "10.0.0.0/8", "10.0.0.0"),
        ];
        for (format, good, bad) in cases {
            assert!(conforms(format, good) && !conforms(format, bad), "{format}");
        }
    }
}
