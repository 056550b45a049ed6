//! Turns the protobuf that Go clients send into the JSON that they would have sent.

use base64::Engine;
use jiff::Timestamp;
use serde_json::{Map, Value};

use crate::normalize::{BASE64, format_time};
use crate::path::MAX_DEPTH;
use crate::shape::{Alternative, Field, Scalar, Shape, Struct};
use crate::wire::{Reader, Wire, malformed};
use crate::{DecodeError, decode_json, table};

const MAGIC: &[u8] = b"k8s\0";
const EMPTY: Wire = Wire::Bytes(&[]);

/// Reads `application/vnd.kubernetes.protobuf` of any built-in kind, `DeleteOptions` included.
pub fn decode_protobuf(body: &[u8]) -> Result<Value, DecodeError> {
    let envelope = body.strip_prefix(MAGIC).ok_or_else(|| malformed("the body does not start with \"k8s\\0\""))?;
    let [type_meta, raw] = Wire::Bytes(envelope).first_fields()?;
    let [api_version, kind] = type_meta.unwrap_or(EMPTY).first_fields()?.map(|text| text.unwrap_or(EMPTY).text());
    let (api_version, kind) = (api_version?, kind?);
    let entry = table::kind(&api_version, &kind)
        .ok_or_else(|| DecodeError(format!("no kind {kind:?} is registered for version {api_version:?}")))?;

    let mut object = Map::from_iter([("apiVersion".into(), api_version.into()), ("kind".into(), kind.into())]);
    read_struct(entry.definition(), 0, raw.unwrap_or(EMPTY), &mut object, 0)?;
    Ok(object.into())
}

/// `prefix` is the number of the inlined struct that the message stands for, or zero.
fn read_struct(
    definition: &Struct,
    prefix: u32,
    message: Wire,
    object: &mut Map<String, Value>,
    depth: usize,
) -> Result<(), DecodeError> {
    let mut reader = Reader(message.bytes()?);
    while let Some((number, wire)) = reader.field()? {
        // Fields of later releases are skipped, as protobuf intends.
        let Ok(number) = u8::try_from(number) else { continue };
        let number = prefix << 8 | u32::from(number);
        if let Some(field) = definition.fields.iter().find(|field| field.number == number) {
            read_field(field, wire, object, depth + 1)?;
        } else if definition.fields.iter().any(|field| [field.number >> 8, field.number >> 16].contains(&number)) {
            read_struct(definition, number, wire, object, depth)?;
        }
    }
    Ok(())
}

fn read_field(field: &Field, wire: Wire, object: &mut Map<String, Value>, depth: usize) -> Result<(), DecodeError> {
    let name = field.name.as_ref();
    match &field.shape {
        Shape::List(list) => {
            if let Value::Array(items) = object.entry(name).or_insert_with(|| Value::Array(Vec::new())) {
                read_items(&list.items, wire, items, depth + 1)?;
            }
        }
        Shape::Map { values, .. } => {
            let [key, value] = wire.first_fields()?.map(|part| part.unwrap_or(EMPTY));
            if let Value::Object(entries) = object.entry(name).or_insert_with(|| Map::new().into()) {
                entries.insert(key.text()?, read(values, value, depth + 1)?);
            }
        }
        shape => {
            // Go sends every field that is not a pointer, set or not.
            let value = read(shape, wire, depth)?;
            if !field.omits(&value) {
                object.insert(name.to_owned(), value);
            }
        }
    }
    Ok(())
}

fn read_items(shape: &Shape, wire: Wire, items: &mut Vec<Value>, depth: usize) -> Result<(), DecodeError> {
    if let (Shape::Scalar(Scalar::Int32 | Scalar::Int64), Wire::Bytes(packed)) = (shape, wire) {
        let mut reader = Reader(packed);
        while !reader.0.is_empty() {
            items.push(read(shape, Wire::Varint(reader.varint()?), depth)?);
        }
    } else {
        items.push(read(shape, wire, depth)?);
    }
    Ok(())
}

fn read(shape: &Shape, wire: Wire, depth: usize) -> Result<Value, DecodeError> {
    if depth > MAX_DEPTH {
        return Err(DecodeError::too_deep());
    }
    match shape {
        Shape::Scalar(scalar) => read_scalar(*scalar, wire),
        Shape::Struct { of, .. } => {
            let mut object = Map::new();
            read_struct(of.get(), 0, wire, &mut object, depth)?;
            Ok(object.into())
        }
        Shape::Any | Shape::Opaque => match wire.first_fields::<1>()?[0].unwrap_or(EMPTY).bytes()? {
            [] => Ok(Value::Null),
            json => Ok(decode_json(json)?.0),
        },
        // A map's values cannot be repeated, so such a list comes wrapped in a message.
        Shape::List(list) => read_repeated(&list.items, wire, 1, depth),
        Shape::Map { .. } => Err(malformed("a map inside a list or map")),
        Shape::SchemaOr(alternative) => match (alternative, wire.first_fields()?) {
            (Alternative::Bool, [_, Some(schema)])
            | (Alternative::Schemas | Alternative::Strings, [Some(schema), _]) => {
                read(&table::json_schema(), schema, depth)
            }
            (Alternative::Bool, [allows, None]) => read_scalar(Scalar::Bool, allows.unwrap_or(Wire::Varint(0))),
            (Alternative::Schemas, _) => read_repeated(&table::json_schema(), wire, 2, depth),
            (Alternative::Strings, _) => read_repeated(&Shape::Scalar(Scalar::String), wire, 2, depth),
        },
    }
}

fn read_repeated(shape: &Shape, message: Wire, wanted: u32, depth: usize) -> Result<Value, DecodeError> {
    let (mut reader, mut items) = (Reader(message.bytes()?), Vec::new());
    while let Some((number, wire)) = reader.field()? {
        if number == wanted {
            read_items(shape, wire, &mut items, depth + 1)?;
        }
    }
    Ok(items.into())
}

fn read_scalar(scalar: Scalar, wire: Wire) -> Result<Value, DecodeError> {
    let number = |field: Option<Wire>| field.map_or(Ok(0), Wire::varint);
    Ok(match scalar {
        Scalar::String => wire.text()?.into(),
        Scalar::Bool => (wire.varint()? != 0).into(),
        Scalar::Int32 => (wire.varint()? as i32).into(),
        Scalar::Int64 => (wire.varint()? as i64).into(),
        Scalar::Float => match wire {
            Wire::Fixed64(bits) => f64::from_bits(bits).into(),
            _ => return Err(malformed("expected a double")),
        },
        Scalar::Bytes => BASE64.encode(wire.bytes()?).into(),
        Scalar::Quantity => wire.first_fields::<1>()?[0].unwrap_or(Wire::Bytes(b"0")).text()?.into(),
        Scalar::IntOrString => match wire.first_fields()? {
            [is_string, integer, _] if number(is_string)? == 0 => (number(integer)? as i32).into(),
            [_, _, text] => text.unwrap_or(EMPTY).text()?.into(),
        },
        Scalar::Time | Scalar::MicroTime => match wire.first_fields()? {
            [None, None] => Value::Null,
            [seconds, nanoseconds] => {
                let time = Timestamp::new(number(seconds)? as i64, number(nanoseconds)? as i32);
                format_time(scalar, time.map_err(malformed)?)
            }
        },
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::wire::Message;

    fn body(api_version: &str, kind: &str, raw: Message) -> Vec<u8> {
        [MAGIC, &Message::of(1, Message::of(1, api_version).with(2, kind)).with(2, raw).0].concat()
    }

    fn pod() -> Vec<u8> {
        let label = Message::of(1, "app").with(2, "web");
        let metadata =
            Message::of(1, "p").with(2, "").with(8, "").with(9, Message::default().with_varint(1, 60)).with(11, label);
        let config_map = Message::of(1, Message::of(1, "settings")).with_varint(4, 0);
        let volume = Message::of(1, "v").with(2, Message::of(19, config_map));
        let port = Message::default().with_varint(1, 1).with_varint(2, 0).with(3, "http");
        let probe = Message::of(1, Message::of(3, Message::of(1, port).with(2, ""))).with_varint(2, 0);
        let limits = Message::of(1, Message::of(1, "cpu").with(2, Message::of(1, "500m")));
        let container =
            Message::of(1, "c").with(3, "a").with(3, "b").with(8, limits).with(10, probe).with(200, "later");
        let security = Message::default().with_varint(4, 1).with(4, [2, 3]);
        let spec = Message::of(1, volume)
            .with(2, container)
            .with_varint(4, 0)
            .with_varint(11, 0)
            .with(14, security)
            .with_varint(25, -1);
        body("v1", "Pod", Message::of(1, metadata).with(2, spec))
    }

    #[test]
    fn inlined_structs_are_flattened_and_only_pointers_keep_a_zero() {
        let container = json!({
            "name": "c", "command": ["a", "b"], "resources": {"limits": {"cpu": "500m"}},
            "livenessProbe": {"tcpSocket": {"port": "http"}},
        });
        let wanted = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": "p", "deletionTimestamp": "1970-01-01T00:01:00Z", "labels": {"app": "web"}},
            "spec": {
                "volumes": [{"name": "v", "configMap": {"name": "settings", "optional": false}}], "containers": [container],
                "terminationGracePeriodSeconds": 0, "securityContext": {"supplementalGroups": [1, 2, 3]}, "priority": -1,
            },
        });
        assert_eq!(decode_protobuf(&pod()).unwrap(), wanted);
    }

    #[test]
    fn a_list_inside_a_map_is_unwrapped() {
        let spec = Message::of(5, Message::of(1, "scopes").with(2, Message::of(1, "a").with(1, "b")));
        let review =
            decode_protobuf(&body("authorization.k8s.io/v1", "SubjectAccessReview", Message::of(2, spec))).unwrap();
        assert_eq!(review["spec"], json!({"extra": {"scopes": ["a", "b"]}}));
    }

    #[test]
    fn delete_options_belong_to_every_group_and_other_kinds_to_one() {
        let options = decode_protobuf(&body("apps/v1", "DeleteOptions", Message::default().with_varint(1, 0))).unwrap();
        assert_eq!(options["gracePeriodSeconds"], 0);
        assert!(decode_protobuf(&body("apps/v1", "Pod", Message::default())).is_err());
    }

    #[test]
    fn fuzz_protobuf() {
        let schema =
            Message::of(5, "object").with(29, Message::of(1, "a").with(2, Message::of(24, Message::of(1, ""))));
        let version = Message::of(1, "v1").with(4, Message::of(1, schema));
        let definition =
            body("apiextensions.k8s.io/v1", "CustomResourceDefinition", Message::of(2, Message::of(7, version)));
        keelson_fuzz::fuzz(&[pod(), definition], |body| {
            let Ok(mut object) = decode_protobuf(body) else { return false };
            let [version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap());
            crate::Schema::builtin(version, kind).unwrap().normalize(&mut object).is_ok()
        });
    }

    #[test]
    fn cost_is_linear_in_the_body() {
        let containers = |count| (0..count).fold(Message::default(), |spec, _| spec.with(2, Message::of(1, "c")));
        let pod = |count| body("v1", "Pod", Message::of(2, containers(count)));
        keelson_fuzz::assert_linear("containers", 1000, pod, |body| decode_protobuf(body).unwrap());
    }
}
