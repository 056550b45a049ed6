//! JSON parsing that notices keys given twice. The last one wins, as in Go.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::error::note;
use crate::path::Path;
use crate::{DecodeError, Dropped};

/// Parses JSON, and names the keys that were given twice.
pub fn decode_json(body: &[u8]) -> Result<(Value, Vec<Dropped>), DecodeError> {
    let mut parser = serde_json::Deserializer::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
    let mut dropped = Vec::new();
    let parsed = Builder { path: &Path::ROOT, dropped: &mut dropped }.deserialize(&mut parser);
    match parsed.and_then(|value| parser.end().map(|()| value)) {
        Ok(value) => Ok((value, dropped)),
        Err(error) => Err(DecodeError(format!("json parse error: {error}"))),
    }
}

struct Builder<'a> {
    path: &'a Path<'a>,
    dropped: &'a mut Vec<Dropped>,
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) =
            source.next_element_seed(Builder { path: &self.path.index(items.len()), dropped: self.dropped })?
        {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut entries = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let path = self.path.field(&key);
            let value = source.next_value_seed(Builder { path: &path, dropped: self.dropped })?;
            if entries.contains_key(&key) {
                note(self.dropped, || Dropped::Duplicate(path.to_string()));
            }
            entries.insert(key, value);
        }
        Ok(entries.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_repeated_key_is_named_and_its_last_value_wins() {
        let (value, dropped) = decode_json("\u{feff}{\"a\": [{\"b\": 1, \"b\": 2.5}]}".as_bytes()).unwrap();
        assert_eq!(value, json!({"a": [{"b": 2.5}]}));
        assert_eq!(dropped, [Dropped::Duplicate("a[0].b".into())]);
    }

    #[test]
    fn trailing_text_and_endless_nesting_are_refused() {
        assert!(decode_json(b"{} {}").is_err());
        assert!(decode_json(&[b'['; 100_000]).is_err());
    }
}
