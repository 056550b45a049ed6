//! Manifests and configuration files, in YAML or JSON, as users save them.

use serde_json::Value;

use crate::text::{EncodingError, decode_text};

const MAX_BYTES: usize = 16 << 20;
const MAX_YAML_DEPTH: usize = 64;
/// Counted after aliases are expanded, so a small file cannot grow without bound.
const MAX_YAML_NODES: usize = 250_000;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the text is larger than {MAX_BYTES} bytes")]
    TooLarge,
    #[error(transparent)]
    Encoding(#[from] EncodingError),
    #[error("invalid JSON: {0}")]
    Json(serde_json::Error),
    #[error("invalid YAML: {0}")]
    Yaml(String),
}

/// Every document in the text, without the empty ones.
///
/// Scalars follow YAML 1.1, as kubectl's do: `yes` is true, and `0644` is octal.
pub fn decode_documents(bytes: &[u8]) -> Result<Vec<Value>, DecodeError> {
    if bytes.len() > MAX_BYTES {
        return Err(DecodeError::TooLarge);
    }
    let text = decode_text(bytes)?;
    let text = text.as_ref();
    let mut documents = if text.trim_start().starts_with(['{', '[']) {
        // YAML's flow style opens the same way, but what fails as both was most likely meant as JSON.
        let json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
        json.or_else(|error| decode_yaml(text).map_err(|_| DecodeError::Json(error)))?
    } else {
        decode_yaml(text)?
    };
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

fn decode_yaml(text: &str) -> Result<Vec<Value>, DecodeError> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_YAML_DEPTH,
            max_nodes: MAX_YAML_NODES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_YAML_NODES },
        legacy_octal_numbers: true,
        // A snippet could carry a Secret's data into a log.
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| DecodeError::Yaml(error.to_string()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_documents() {
        let yaml = "# note\n---\na: |\n  x\n---\n---\nmode: 0644 # octal\n";
        let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let files: [Vec<u8>; 5] = [
            yaml.into(),
            format!("\u{feff}{}", yaml.replace('\n', "\r\n")).into(),
            utf16,
            "\u{feff}{\"a\": \"x\\n\"}\r\n{\"mode\": 420}".into(),
            "{a: \"x\\n\"}\n---\n{mode: 420}".into(),
        ];
        for file in files {
            assert_eq!(decode_documents(&file).unwrap(), [json!({"a": "x\n"}), json!({"mode": 420})]);
        }
    }

    #[test]
    fn a_fault_is_reported_with_its_line() {
        for file in [&b"a: 1\nb: ]\n"[..], b"{\n\"a\": }}", b"a: 1\nb: \xff", b"a: 1\na: 2"] {
            let message = decode_documents(file).unwrap_err().to_string();
            assert!(message.contains("line 2"), "{message}");
        }
    }

    #[test]
    fn runaway_nesting_and_aliases_are_refused() {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
        let bomb = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
        for file in [bomb, "[".repeat(100_000), "- ".repeat(1000)] {
            assert!(decode_documents(file.as_bytes()).is_err());
        }
    }
}
