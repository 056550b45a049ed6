//! Gives an object the form that it would have after Go decoded it into its struct and encoded it again.
//!
//! So one object has one form, whether it came as JSON, YAML or protobuf, and any typed client can read it.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use jiff::Timestamp;
use keelson_conventions::Quantity;
use serde_json::{Map, Value};

use crate::error::note;
use crate::path::{MAX_DEPTH, Path, weigh};
use crate::shape::{Alternative, Scalar, Shape, Struct};
use crate::{DecodeError, Dropped, table};

/// Like Go's, it lets the unused bits of the last character be anything.
pub(crate) const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true));

/// Go's zero time, 0001-01-01, which stands for no time at all.
const ZERO_TIME: i64 = -62_135_596_800;

/// Managed fields mirror the object, from this far down.
const MANAGED_FIELDS_DEPTH: usize = 5;

pub(crate) fn normalize(
    shape: &Shape,
    value: &mut Value,
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(), DecodeError> {
    if path.depth() > MAX_DEPTH {
        return Err(DecodeError::too_deep());
    }
    if value.is_null() {
        *value = zero(shape);
    }
    match (shape, value) {
        (Shape::Scalar(scalar), value) => normalize_scalar(*scalar, value, path),
        (Shape::Struct { of, .. }, Value::Object(entries)) => normalize_struct(of.get(), entries, path, dropped),
        (Shape::Map { values, .. }, Value::Object(entries)) => {
            entries.iter_mut().try_for_each(|(key, value)| normalize(values, value, &path.field(key), dropped))?;
            // A time has no zero value, and typed clients cannot read a null in its place.
            entries.retain(|_, value| !value.is_null());
            Ok(())
        }
        (Shape::List(list), Value::Array(items)) => normalize_items(&list.items, items, path, dropped),
        (Shape::Any | Shape::Opaque, value) => {
            let levels = MAX_DEPTH + MANAGED_FIELDS_DEPTH - path.depth();
            weigh(value, levels).map(drop).ok_or_else(DecodeError::too_deep)
        }
        (Shape::SchemaOr(Alternative::Bool), Value::Bool(_)) => Ok(()),
        (Shape::SchemaOr(Alternative::Schemas), Value::Array(items)) => {
            normalize_items(&table::json_schema(), items, path, dropped)
        }
        (Shape::SchemaOr(Alternative::Strings), Value::Array(items)) => {
            normalize_items(&Shape::Scalar(Scalar::String), items, path, dropped)
        }
        (Shape::SchemaOr(_), value) => normalize(&table::json_schema(), value, path, dropped),
        (Shape::List(_), value) => Err(mismatch(value, path, "array")),
        (Shape::Struct { .. } | Shape::Map { .. }, value) => Err(mismatch(value, path, "object")),
    }
}

fn normalize_items(
    shape: &Shape,
    items: &mut [Value],
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(), DecodeError> {
    items.iter_mut().enumerate().try_for_each(|(index, item)| normalize(shape, item, &path.index(index), dropped))
}

fn normalize_struct(
    definition: &Struct,
    entries: &mut Map<String, Value>,
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(), DecodeError> {
    for field in definition.fields.iter().filter(|field| field.is_filled_in()) {
        if entries.get(field.name.as_ref()).is_none_or(Value::is_null) {
            entries.insert(field.name.to_string(), zero(&field.shape));
        }
    }
    let mut outcome = Ok(());
    entries.retain(|name, value| {
        let path = path.field(name);
        let Some(field) = definition.field(name) else {
            note(dropped, || Dropped::Unknown(path.to_string()));
            return false;
        };
        if outcome.is_ok() && !value.is_null() {
            outcome = normalize(&field.shape, value, &path, dropped);
        }
        !field.omits(value)
    });
    outcome
}

fn zero(shape: &Shape) -> Value {
    match shape {
        Shape::Scalar(Scalar::String | Scalar::Bytes) => "".into(),
        Shape::Scalar(Scalar::Bool) => false.into(),
        Shape::Scalar(Scalar::Int32 | Scalar::Int64 | Scalar::Float | Scalar::IntOrString) => 0.into(),
        Shape::Scalar(Scalar::Quantity) => "0".into(),
        Shape::Scalar(Scalar::Time | Scalar::MicroTime) | Shape::Any | Shape::Opaque => Value::Null,
        Shape::Struct { .. } | Shape::Map { .. } | Shape::SchemaOr(_) => Map::new().into(),
        Shape::List(_) => Value::Array(Vec::new()),
    }
}

fn normalize_scalar(scalar: Scalar, value: &mut Value, path: &Path) -> Result<(), DecodeError> {
    let invalid = |cause: &dyn std::fmt::Display| DecodeError(format!("{path}: {cause}"));
    let quantity = |text: &str| text.trim().parse::<Quantity>().map_err(|error| invalid(&error));
    *value = match (scalar, &*value) {
        (Scalar::String | Scalar::IntOrString, Value::String(_))
        | (Scalar::Bool, Value::Bool(_))
        | (Scalar::Time | Scalar::MicroTime, Value::Null) => return Ok(()),
        (Scalar::Int32 | Scalar::IntOrString, Value::Number(_)) => {
            let fitting = integer(value).filter(|&number| i32::try_from(number).is_ok());
            fitting.ok_or_else(|| mismatch(value, path, "int32"))?.into()
        }
        (Scalar::Int64, Value::Number(_)) => integer(value).ok_or_else(|| mismatch(value, path, "int64"))?.into(),
        (Scalar::Float, Value::Number(number)) => integer(value).map_or_else(|| number.clone().into(), Value::from),
        (Scalar::Quantity, Value::String(text)) => quantity(text)?.to_string().into(),
        (Scalar::Quantity, Value::Number(number)) => {
            quantity(&integer(value).map_or_else(|| number.to_string(), |whole| whole.to_string()))?.to_string().into()
        }
        (Scalar::Bytes, Value::String(text)) => {
            let bytes = BASE64.decode(text.replace(['\r', '\n'], ""));
            BASE64.encode(bytes.map_err(|error| invalid(&format_args!("illegal base64 data: {error}")))?).into()
        }
        (Scalar::Time | Scalar::MicroTime, Value::String(text)) => {
            let time =
                text.parse().map_err(|_| invalid(&format_args!("parsing time {text:?}: not in RFC 3339 form")))?;
            format_time(scalar, time)
        }
        (Scalar::Bytes, _) => return Err(mismatch(value, path, "[]uint8")),
        _ => return Err(mismatch(value, path, &format!("{scalar:?}").to_lowercase())),
    };
    Ok(())
}

/// A number without a fraction, however it was written.
pub(crate) fn integer(value: &Value) -> Option<i64> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    value.as_i64().or_else(|| {
        value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= EXACT).map(|float| float as i64)
    })
}

pub(crate) fn format_time(scalar: Scalar, time: Timestamp) -> Value {
    match scalar {
        _ if time.as_second() <= ZERO_TIME => Value::Null,
        Scalar::MicroTime => format!("{time:.6}").into(),
        _ => format!("{time:.0}").into(),
    }
}

pub(crate) fn mismatch(value: &Value, path: &Path, wanted: &str) -> DecodeError {
    let found = match value {
        Value::Null => "null".into(),
        Value::Bool(_) => "bool".into(),
        Value::Number(number) if wanted.starts_with("int") => format!("number {number}"),
        Value::Number(_) => "number".into(),
        Value::String(_) => "string".into(),
        Value::Array(_) => "array".into(),
        Value::Object(_) => "object".into(),
    };
    let place = if path.depth() == 0 { "value".into() } else { format!("field {path}") };
    DecodeError(format!("json: cannot unmarshal {found} into {place} of type {wanted}"))
}

/// With its defaults, a `{}` in a list takes a kilobyte of memory, and a body has room for a million of them.
pub(crate) fn check_crowding(object: &Value) -> Result<(), DecodeError> {
    const MOST: usize = 100_000;
    fn count(value: &Value) -> usize {
        match value {
            Value::Array(items) => items.iter().map(|item| usize::from(item.is_object()) + count(item)).sum(),
            Value::Object(entries) => entries.values().map(count).sum(),
            _ => 0,
        }
    }
    if count(object) > MOST { Err(DecodeError(format!("its lists hold more than {MOST} objects"))) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::Schema;

    fn normalized(name: &str, mut value: Value) -> Result<(Value, Vec<Dropped>), DecodeError> {
        let mut dropped = Vec::new();
        normalize(&table::named(name).unwrap().shape(), &mut value, &Path::ROOT, &mut dropped)?;
        Ok((value, dropped))
    }

    #[test]
    fn an_object_takes_the_form_that_go_would_write() {
        let cases = [
            (
                "core.v1.Container",
                json!({"tty": false, "args": [], "image": null}),
                json!({"name": "", "resources": {}}),
            ),
            (
                "core.v1.SecurityContext",
                json!({"privileged": false, "runAsUser": 0.0}),
                json!({"privileged": false, "runAsUser": 0}),
            ),
            ("core.v1.ServicePort", json!({"nodePort": 0}), json!({"port": 0, "targetPort": 0})),
            (
                "core.v1.ResourceRequirements",
                json!({"limits": {"cpu": 0.5, "memory": "1024Mi", "x": null}, "requests": {}}),
                json!({"limits": {"cpu": "500m", "memory": "1Gi", "x": "0"}}),
            ),
            (
                "core.v1.Secret",
                json!({"data": {"a": "dh==\n", "b": ""}}),
                json!({"metadata": {}, "data": {"a": "dg==", "b": ""}}),
            ),
            (
                "meta.v1.ObjectMeta",
                json!({"creationTimestamp": "0001-01-01T00:00:00Z", "deletionTimestamp": "2024-01-01T01:00:00.9+01:00"}),
                json!({"deletionTimestamp": "2024-01-01T00:00:00Z"}),
            ),
            (
                "coordination.v1.LeaseSpec",
                json!({"renewTime": "2024-01-01T00:00:00Z"}),
                json!({"renewTime": "2024-01-01T00:00:00.000000Z"}),
            ),
            (
                "apiextensions.v1.JSONSchemaProps",
                json!({"default": false, "items": {"type": ""}}),
                json!({"default": false, "items": {}}),
            ),
        ];
        for (name, given, wanted) in cases {
            assert_eq!(normalized(name, given).unwrap(), (wanted, Vec::new()), "{name}");
        }
    }

    #[test]
    fn unknown_fields_are_dropped_and_named() {
        let (value, dropped) =
            normalized("core.v1.PodSpec", json!({"containers": [{"name": "c", "Image": "x"}]})).unwrap();
        assert_eq!(value, json!({"containers": [{"name": "c", "resources": {}}]}));
        assert_eq!(dropped, [Dropped::Unknown("containers[0].Image".into())]);
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_place() {
        let cases = [
            (json!({"ports": [{"containerPort": "80"}]}), "string into field ports[0].containerPort of type int32"),
            (json!({"ports": [{"containerPort": 1_u64 << 31}]}), "number 2147483648"),
            (json!({"ports": [{"containerPort": 1.5}]}), "number 1.5"),
            (json!({"env": {}}), "object into field env of type array"),
            (json!({"resources": {"limits": {"memory": "1 GB"}}}), "resources.limits.memory: quantities must match"),
        ];
        for (given, cause) in cases {
            let error = normalized("core.v1.Container", given).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn nesting_past_the_limit_is_refused() {
        let deep = |key: &str| (0..120).fold(json!({}), |inner, _| json!({key: inner}));
        assert!(normalized("apiextensions.v1.JSONSchemaProps", deep("not")).is_err());
        assert!(normalized("apps.v1.ControllerRevision", deep("data")).is_err());
    }

    /// Mostly of the right shape, with a wrong or odd value now and then.
    fn arbitrary(shape: &Shape, random: &mut fastrand::Rng) -> Value {
        if random.u8(..60) == 0 {
            let odd =
                [json!(null), json!(null), json!(""), json!(0), json!(1e3), json!(u64::MAX), json!([null]), json!({})];
            return random.choice(odd).unwrap();
        }
        match shape {
            Shape::Struct { of, .. } => {
                let mut chooser = random.fork();
                let chosen = of.get().fields.iter().filter(|_| chooser.u8(..4) == 0);
                chosen.map(|field| (field.name.to_string(), arbitrary(&field.shape, random))).collect()
            }
            Shape::Map { values, .. } => json!({"key": arbitrary(values, random)}),
            Shape::List(list) => json!([arbitrary(&list.items, random)]),
            Shape::Scalar(Scalar::Time) => json!("2024-02-29T12:00:00.5-07:00"),
            Shape::Scalar(Scalar::Quantity) => json!(1.5),
            shape => zero(shape),
        }
    }

    #[test]
    fn what_passes_is_stable_and_readable_by_typed_clients() {
        let (schema, mut random) = (Schema::builtin("v1", "Pod").unwrap(), fastrand::Rng::with_seed(1));
        let mut passed = 0;
        for _ in 0..1000 {
            let mut pod = json!({});
            for part in ["metadata", "spec", "status"] {
                pod[part] = arbitrary(schema.shape().child(part), &mut random);
            }
            if schema.normalize(&mut pod).is_ok() {
                let mut again = pod.clone();
                schema.normalize(&mut again).unwrap();
                assert_eq!(again, pod);
                serde_json::from_value::<Pod>(pod).unwrap();
                passed += 1;
            }
        }
        assert!(passed > 300, "{passed}");
    }
}
