//! Reads a typed value from a file that a user wrote, and says where it is wrong.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const LARGEST_FILE: u64 = 1 << 20;

/// A document's value, and the fields in it that the type does not have.
pub(crate) struct Parsed<T> {
    pub value: T,
    pub unknown: Vec<String>,
}

/// Blocks.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string())? as u64 {
        ..=LARGEST_FILE => Ok(bytes),
        _ => Err("it is larger than 1 MiB".into()),
    }
}

/// `text` is the file that `document` came from. An error names the field at fault and its line.
pub(crate) fn parse<T: DeserializeOwned + Serialize>(document: Value, text: &str) -> Result<Parsed<T>, String> {
    match serde_json::from_value::<T>(document.clone()) {
        Ok(value) => {
            let mut unknown = Vec::new();
            missing_from(&serde_json::to_value(&value).unwrap_or_default(), &document, "", &mut unknown);
            Ok(Parsed { value, unknown })
        }
        Err(error) => {
            let message = error.to_string();
            let fails_alike =
                |value: &Value| serde_json::from_value::<T>(value.clone()).is_err_and(|it| it.to_string() == message);
            let path = culprit(document, &fails_alike);
            let line = line_of(&path, text).map(|line| format!("line {line}: ")).unwrap_or_default();
            Err(if path.is_empty() { message } else { format!("{line}{}: {message}", path.join(".")) })
        }
    }
}

/// Serde does not say where it failed, so this drops every part without which it still fails in the same way.
fn culprit(mut document: Value, fails_alike: &dyn Fn(&Value) -> bool) -> Vec<String> {
    let (mut pointer, mut path) = (String::new(), Vec::new());
    loop {
        let children: Vec<(String, Value)> = match document.pointer(&pointer) {
            Some(Value::Object(fields)) => fields.iter().map(|(key, value)| (key.clone(), value.clone())).collect(),
            Some(Value::Array(items)) => {
                items.iter().enumerate().map(|(at, item)| (at.to_string(), item.clone())).collect()
            }
            _ => return path,
        };
        let is_list = document.pointer(&pointer).is_some_and(Value::is_array);
        let with = |content: Value| {
            let mut trial = document.clone();
            trial.pointer_mut(&pointer).into_iter().for_each(|place| *place = content.clone());
            trial
        };
        // If it fails even when empty, the fault is this part's own type.
        if fails_alike(&with(if is_list { serde_json::json!([]) } else { serde_json::json!({}) })) {
            return path;
        }
        let alone = |key: &str, value: &Value| {
            with(if is_list { serde_json::json!([value]) } else { serde_json::json!({key: value}) })
        };
        let Some((key, value)) = children.into_iter().find(|(key, value)| fails_alike(&alone(key, value))) else {
            return path;
        };
        document = alone(&key, &value);
        pointer += &if is_list { "/0".into() } else { format!("/{}", key.replace('~', "~0").replace('/', "~1")) };
        path.push(key);
    }
}

/// Follows the keys of `path` down the text. Inside a list, that finds the first item with such a field.
fn line_of(path: &[String], text: &str) -> Option<usize> {
    let mut offset = 0;
    for key in path.iter().filter(|key| key.parse::<usize>().is_err()) {
        let rest = text.get(offset..)?;
        let is_key = |at: &usize| {
            let (before, after) = (&rest[..*at], &rest[at + key.len()..]);
            !before.ends_with(char::is_alphanumeric) && after.trim_start_matches(['"', ' ']).starts_with(':')
        };
        offset += rest.match_indices(key.as_str()).map(|(at, _)| at).find(is_key)?;
    }
    Some(text.get(..offset)?.matches('\n').count() + 1)
}

fn missing_from(known: &Value, given: &Value, path: &str, unknown: &mut Vec<String>) {
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    match (known, given) {
        (Value::Object(known), Value::Object(given)) => {
            for (key, value) in given.iter().filter(|(_, value)| !value.is_null()) {
                match known.get(key) {
                    Some(known) => missing_from(known, value, &below(key), unknown),
                    None => unknown.push(below(key)),
                }
            }
        }
        (Value::Array(known), Value::Array(given)) => {
            for (at, (known, given)) in known.iter().zip(given).enumerate() {
                missing_from(known, given, &below(&at.to_string()), unknown);
            }
        }
        _ => {}
    }
}
