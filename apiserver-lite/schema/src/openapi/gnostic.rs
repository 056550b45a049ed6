//! The version 2 document as protobuf, the only form in which Go clients ask for it.
//!
//! The numbers are those of gnostic's `OpenAPIv2.proto`.

use serde_json::Value;

use crate::wire::Message;

pub(super) fn document(document: &Value) -> Message {
    let info = texts(&document["info"], &[(1, "title"), (2, "version")]);
    texts(document, &[(1, "swagger")])
        .with(2, info)
        .with(8, named(2, &document["paths"], path))
        .with(9, named(1, &document["definitions"], schema))
}

fn path(path: &Value) -> Message {
    let methods = [(2, "get"), (3, "put"), (4, "post"), (5, "delete"), (8, "patch")];
    let present = methods.into_iter().filter_map(|(number, method)| Some((number, path.get(method)?)));
    present.fold(Message::default(), |message, (number, found)| message.with(number, operation(found)))
}

fn operation(operation: &Value) -> Message {
    let mut message = texts(operation, &[(7, "consumes")]);
    for parameter in operation["parameters"].as_array().into_iter().flatten() {
        let query = texts(parameter, &[(2, "in"), (4, "name"), (6, "type")]);
        message = message.with(8, Message::of(1, Message::of(2, Message::of(3, query))));
    }
    with_extensions(message, 13, operation)
}

fn schema(source: &Value) -> Message {
    let mut message = texts(source, &[(1, "$ref"), (2, "format"), (19, "required")]);
    if let Some(values) = source.get("additionalProperties") {
        message = message.with(21, Message::of(1, schema(values)));
    }
    if source.get("type").is_some() {
        message = message.with(22, texts(source, &[(1, "type")]));
    }
    if let Some(items) = source.get("items") {
        message = message.with(23, Message::of(1, schema(items)));
    }
    if let Some(properties) = source.get("properties") {
        message = message.with(25, named(1, properties, schema));
    }
    with_extensions(message, 31, source)
}

/// Those of the keys that hold a string or a list of strings.
fn texts(source: &Value, keys: &[(u32, &str)]) -> Message {
    let mut message = Message::default();
    for &(number, key) in keys {
        let values = source[key].as_array().map_or(std::slice::from_ref(&source[key]), Vec::as_slice);
        message = values.iter().filter_map(Value::as_str).fold(message, |message, text| message.with(number, text));
    }
    message
}

/// An object, as a repeated pair of name and value.
fn named(number: u32, source: &Value, encode: fn(&Value) -> Message) -> Message {
    let pairs =
        source.as_object().into_iter().flatten().map(|(name, value)| Message::of(1, name).with(2, encode(value)));
    pairs.fold(Message::default(), |message, pair| message.with(number, pair))
}

/// An extension's value is carried as YAML text, of which JSON is a part.
fn with_extensions(message: Message, number: u32, source: &Value) -> Message {
    let extensions = source.as_object().into_iter().flatten().filter(|(name, _)| name.starts_with("x-"));
    extensions.fold(message, |message, (name, value)| {
        message.with(number, Message::of(1, name).with(2, Message::of(2, value.to_string())))
    })
}
