//! Image names: `[registry/]path[:tag][@digest]`.

const DEFAULT_REGISTRY: &str = "docker.io";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Reference<'a> {
    pub registry: &'a str,
    pub path: String,
    /// Whether the name has a tag or a digest.
    pub versioned: bool,
}

impl<'a> Reference<'a> {
    pub(crate) fn parse(image: &'a str) -> Result<Self, &'static str> {
        let (named, digest) = image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
        let (registry, rest) = match named.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (DEFAULT_REGISTRY, named),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        if path.contains(|letter: char| letter.is_ascii_uppercase()) {
            return Err("invalid reference format: repository name must be lowercase");
        }
        let is_word = |text: &str, extra: &str| {
            !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric() || extra.contains(letter))
        };
        let is_edge = |letter: char| letter.is_ascii_alphanumeric();
        let valid = is_word(registry, ".-:[]")
            && path.split('/').all(|part| is_word(part, "._-") && part.starts_with(is_edge) && part.ends_with(is_edge))
            && tag.is_none_or(|tag| is_word(tag, "._-") && tag.len() <= 128 && !tag.starts_with(['.', '-']))
            && digest.is_none_or(|digest| {
                digest.split_once(':').is_some_and(|(_, hex)| hex.len() >= 32 && is_word(hex, ""))
            });
        if !valid {
            return Err("invalid reference format");
        }
        let official = registry == DEFAULT_REGISTRY && !path.contains('/');
        let path = if official { format!("library/{path}") } else { path.into() };
        Ok(Self { registry, path, versioned: tag.or(digest).is_some() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_split_into_registry_and_path() {
        for (image, registry, path, versioned) in [
            ("nginx", "docker.io", "library/nginx", false),
            ("team/app:1.2", "docker.io", "team/app", true),
            ("localhost/app", "localhost", "app", false),
            ("[::1]:5000/a/b:v", "[::1]:5000", "a/b", true),
            ("r.test/app@sha256:0123456789abcdef0123456789abcdef", "r.test", "app", true),
        ] {
            assert_eq!(Reference::parse(image), Ok(Reference { registry, path: path.into(), versioned }));
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        for image in ["", "Nginx", "a b", "app:", "app:-x", "a//b", "app@sha256:1", "http://r.test/app", "app:1:2"] {
            assert!(Reference::parse(image).is_err(), "{image}");
        }
    }
}
