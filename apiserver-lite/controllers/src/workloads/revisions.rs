//! Names for versions of a pod template.

use serde_json::Value;

use crate::values::NAME_ALPHABET;

/// A short name for `content`, stable across restarts and releases. `collisions` moves it off a name that is taken.
pub(super) fn hash(content: &Value, collisions: Option<i32>) -> String {
    let text = content.to_string();
    let bytes = text.bytes().chain(collisions.unwrap_or(0).to_le_bytes());
    let fnv = bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    fnv.to_string().bytes().map(|digit| char::from(NAME_ALPHABET[usize::from(digit) % NAME_ALPHABET.len()])).collect()
}

/// `owner-hash`, within the longest name that the API allows.
pub(super) fn name(owner: &str, hash: &str) -> String {
    let stem: String = owner.chars().take(252 - hash.len()).collect();
    format!("{}-{hash}", stem.trim_end_matches('.'))
}
