//! The shapes that names take. Each check returns the reasons against a text, in the words that clients know.

const LABEL_PATTERN: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
const NAME_PATTERN: &str = "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]";
const ALPHANUMERIC_ENDS: &str = "and must start and end with an alphanumeric character";

/// A check: no reasons means that the text is well formed.
pub type Check = fn(&str) -> Vec<String>;

fn is_lower_alphanumeric(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

/// Whether the text is made of `plain` characters, with `joiners` allowed anywhere but at its ends.
fn is_joined(text: &str, plain: fn(&u8) -> bool, joiners: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(plain)
        && bytes.last().is_some_and(plain)
        && bytes.iter().all(|byte| plain(byte) || joiners.contains(byte))
}

fn is_label(text: &str) -> bool {
    is_joined(text, is_lower_alphanumeric, b"-")
}

fn is_name(text: &str) -> bool {
    is_joined(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn longer_than(limit: usize, text: &str) -> Vec<String> {
    if text.len() > limit { vec![format!("must be no more than {limit} characters")] } else { Vec::new() }
}

fn shape(rule: &str, examples: &[&str], pattern: &str) -> String {
    let examples: Vec<_> = examples.iter().map(|example| format!("'{example}', ")).collect();
    format!("{rule} (e.g. {}regex used for validation is '{pattern}')", examples.join(" or "))
}

/// One label of a host name, by RFC 1123.
pub fn dns_label(text: &str) -> Vec<String> {
    let mut reasons = longer_than(63, text);
    if is_label(text) {
        return reasons;
    }
    reasons.push(if text.split('.').all(is_label) {
        "must not contain dots".to_owned()
    } else {
        let rule = "a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-'";
        shape(&format!("{rule}, {ALPHANUMERIC_ENDS}"), &["my-name", "123-abc"], LABEL_PATTERN)
    });
    reasons
}

/// A label that starts with a letter, by RFC 1035.
pub fn dns_1035_label(text: &str) -> Vec<String> {
    let mut reasons = longer_than(63, text);
    if !is_label(text) || text.starts_with(|c: char| c.is_ascii_digit()) {
        let rule = "a DNS-1035 label must consist of lower case alphanumeric characters or '-', \
                    start with an alphabetic character, and end with an alphanumeric character";
        reasons.push(shape(rule, &["my-name", "abc-123"], "[a-z]([-a-z0-9]*[a-z0-9])?"));
    }
    reasons
}

/// Labels joined by dots.
pub fn dns_subdomain(text: &str) -> Vec<String> {
    let mut reasons = longer_than(253, text);
    if !text.split('.').all(is_label) {
        let rule = "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' or '.'";
        let pattern = format!(r"{LABEL_PATTERN}(\.{LABEL_PATTERN})*");
        reasons.push(shape(&format!("{rule}, {ALPHANUMERIC_ENDS}"), &["example.com"], &pattern));
    }
    reasons
}

/// A label or annotation key: a name with an optional domain in front.
pub fn qualified_name(text: &str) -> Vec<String> {
    let name_shape = || {
        let rule = format!("must consist of alphanumeric characters, '-', '_' or '.', {ALPHANUMERIC_ENDS}");
        shape(&rule, &["MyName", "my.name", "123-abc"], NAME_PATTERN)
    };
    let (mut reasons, name) = match text.split_once('/') {
        None => (Vec::new(), text),
        Some((_, name)) if name.contains('/') => {
            let prefix = "with an optional DNS subdomain prefix and '/' (e.g. 'example.com/MyName')";
            return vec![format!("a qualified name {} {prefix}", name_shape())];
        }
        Some(("", name)) => (vec!["prefix part must be non-empty".to_owned()], name),
        Some((prefix, name)) => (dns_subdomain(prefix).iter().map(|why| format!("prefix part {why}")).collect(), name),
    };
    if name.is_empty() {
        reasons.push("name part must be non-empty".to_owned());
    }
    reasons.extend(longer_than(63, name).iter().map(|why| format!("name part {why}")));
    if !is_name(name) {
        reasons.push(format!("name part {}", name_shape()));
    }
    reasons
}

pub fn label_value(text: &str) -> Vec<String> {
    let mut reasons = longer_than(63, text);
    if !text.is_empty() && !is_name(text) {
        let rule = "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' or '.'";
        let examples = ["MyValue", "my_value", "12345"];
        reasons.push(shape(&format!("{rule}, {ALPHANUMERIC_ENDS}"), &examples, &format!("({NAME_PATTERN})?")));
    }
    reasons
}

/// A key of a ConfigMap or Secret, which becomes a file's name.
pub fn data_key(text: &str) -> Vec<String> {
    let mut reasons = longer_than(253, text);
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        let rule = "a valid config key must consist of alphanumeric characters, '-', '_' or '.'";
        reasons.push(shape(rule, &["key.name", "KEY_NAME", "key-name"], "[-._a-zA-Z0-9]+"));
    }
    if text == "." || text == ".." {
        reasons.push(format!("must not be '{text}'"));
    } else if text.starts_with("..") {
        reasons.push("must not start with '..'".to_owned());
    }
    reasons
}

/// A port's name, by the rules for IANA service names.
pub fn port_name(text: &str) -> Vec<String> {
    let faults = [
        (
            text.is_empty() || !text.bytes().all(|byte| is_lower_alphanumeric(&byte) || byte == b'-'),
            "must contain only alpha-numeric characters (a-z, 0-9), and hyphens (-)",
        ),
        (!text.bytes().any(|byte| byte.is_ascii_lowercase()), "must contain at least one letter (a-z)"),
        (text.contains("--"), "must not contain consecutive hyphens"),
        (text.starts_with('-') || text.ends_with('-'), "must not begin or end with a hyphen"),
    ];
    let mut reasons = longer_than(15, text);
    reasons.extend(faults.iter().filter(|(found, _)| *found).map(|(_, why)| (*why).to_owned()));
    reasons
}

/// Anything that stays one segment of a URL's path.
pub fn path_segment(text: &str) -> Vec<String> {
    if text == "." || text == ".." {
        return vec![format!("may not be '{text}'")];
    }
    ['/', '%'].iter().filter(|c| text.contains(**c)).map(|c| format!("may not contain '{c}'")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_admits_its_own_and_no_other() {
        let long = "a".repeat(64);
        let cases: [(Check, &[&str], &[&str]); 8] = [
            (dns_label, &["a", "1-a"], &["", "a.b", "-a", "A", &long]),
            (dns_1035_label, &["a-1"], &["1a", "a-"]),
            (dns_subdomain, &["a.b-c", &long], &["a..b", ".a", "a_b"]),
            (qualified_name, &["A_b", "a.io/B"], &["", "/a", "a/", "a/b/c", "A/b", &long]),
            (label_value, &["", "A.b"], &["a b", "_a", "é"]),
            (data_key, &[".env", "A_b"], &["", ".", "..data", "a/b"]),
            (port_name, &["http-2"], &["80", "a--b", "a-very-long-port-name"]),
            (path_segment, &["system:A b"], &["..", "a/b", "a%"]),
        ];
        for (check, good, bad) in cases {
            good.iter().for_each(|text| assert_eq!(check(text), [""; 0], "{text}"));
            bad.iter().for_each(|text| assert!(!check(text).is_empty(), "{text}"));
        }
    }
}
