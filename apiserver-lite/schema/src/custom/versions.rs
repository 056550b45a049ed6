//! Semantic versions as rules read them.

use semver::{BuildMetadata, Version};

/// The build metadata is dropped, as it has no say in order or equality.
pub(super) fn parse(text: &str, normalize: bool) -> Option<Version> {
    let version = if normalize { Version::parse(&normalized(text)?) } else { Version::parse(text) };
    Some(Version { build: BuildMetadata::EMPTY, ..version.ok()? })
}

/// Without a `v` and leading zeros, and with zeros for the numbers that are left out.
fn normalized(text: &str) -> Option<String> {
    let mut parts = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(without_leading_zeros);
    Some(format!("{}.{}.{}", parts.next()?, parts.next().unwrap_or("0"), parts.next().unwrap_or("0")))
}

fn without_leading_zeros(mut part: &str) -> &str {
    while let Some(rest) = part.strip_prefix('0').filter(|rest| rest.starts_with(|next: char| next.is_ascii_digit())) {
        part = rest;
    }
    part
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loose_spelling_is_a_version_only_once_it_is_normalized() {
        for (text, is_exact, normal) in [
            ("1.2.3", true, Some("1.2.3")),
            ("1.2.3-rc.1+build.05", true, Some("1.2.3-rc.1")),
            ("v1.2.3", false, Some("1.2.3")),
            ("v1", false, Some("1.0.0")),
            ("1.20", false, Some("1.20.0")),
            ("01.00.00-rc", false, Some("1.0.0-rc")),
            ("1.2-rc", false, None),
            ("1+build", false, None),
            ("1.2.3-01", false, None),
            ("1.2.3.4", false, None),
            ("1..3", false, None),
            ("vv1", false, None),
            (" 1.2.3", false, None),
            ("", false, None),
        ] {
            assert_eq!(parse(text, false).is_some(), is_exact, "{text}");
            assert_eq!(parse(text, true).map(|version| version.to_string()).as_deref(), normal, "{text}");
        }
    }
}
