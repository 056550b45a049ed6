//! Reading and writing objects as JSON values, without ever panicking on their shape.

use jiff::Timestamp;
use serde_json::{Map, Value};

pub(crate) trait Json {
    /// The string, or an empty one for anything else.
    fn text(&self) -> &str;
    /// The array's items, or none for anything else.
    fn items(&self) -> &[Value];
    /// The strings among the array's items.
    fn texts(&self) -> Vec<String>;
    fn time(&self) -> Option<Timestamp>;
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    fn is_being_deleted(&self) -> bool;
    /// Sets the field at a path, making objects on the way.
    fn set(&mut self, path: &[&str], value: impl Into<Value>);
    fn unset(&mut self, path: &[&str]);
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn texts(&self) -> Vec<String> {
        self.items().iter().filter_map(Value::as_str).map(str::to_owned).collect()
    }

    fn time(&self) -> Option<Timestamp> {
        self.as_str()?.parse().ok()
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn namespace(&self) -> &str {
        self["metadata"]["namespace"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn is_being_deleted(&self) -> bool {
        self["metadata"]["deletionTimestamp"].is_string()
    }

    fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        let field = path.iter().fold(self, |parent, key| {
            if !parent.is_object() {
                *parent = Value::Object(Map::new());
            }
            &mut parent[*key]
        });
        *field = value.into();
    }

    fn unset(&mut self, path: &[&str]) {
        let Some((last, parents)) = path.split_last() else { return };
        if let Some(Value::Object(parent)) = parents.iter().try_fold(self, |parent, key| parent.get_mut(*key)) {
            parent.remove(*last);
        }
    }
}

pub(crate) fn encode(value: &Value) -> Vec<u8> {
    // A `Value` has only string keys and a `Vec` takes any write, so this cannot fail.
    serde_json::to_vec(value).unwrap_or_default()
}

/// RFC 3339 in whole seconds, as the API writes times.
pub(crate) fn timestamp(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub(crate) fn is_deeper_than(value: &Value, limit: usize) -> bool {
    let deeper = |child| is_deeper_than(child, limit - 1);
    match value {
        Value::Array(items) => limit == 0 || items.iter().any(deeper),
        Value::Object(fields) => limit == 0 || fields.values().any(deeper),
        _ => false,
    }
}

/// The length of the encoding, without making it.
pub(crate) fn encoded_len(value: &Value) -> usize {
    struct Count(usize);
    impl std::io::Write for Count {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    serde_json::to_writer(&mut count, value).map_or(usize::MAX, |()| count.0)
}
