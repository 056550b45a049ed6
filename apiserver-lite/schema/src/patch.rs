//! The three kinds of patch.

mod strategic;

use json_patch::PatchOperation;
use serde_json::Value;

use crate::PatchError;
use crate::path::{MAX_DEPTH, weigh};
use crate::shape::Shape;

const MAX_OPERATIONS: usize = 10_000;
/// What one JSON patch may copy or move in all. Each copy can double the object.
const MAX_COPIED_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchKind {
    Json,
    Merge,
    Strategic,
}

pub(crate) fn patch(shape: &Shape, kind: PatchKind, mut object: Value, patch: Value) -> Result<Value, PatchError> {
    match (kind, patch) {
        (PatchKind::Json, Value::Array(operations)) => run_operations(&mut object, operations)?,
        (PatchKind::Json, _) => return Err(PatchError::Malformed("a JSON patch must be a list of operations".into())),
        (PatchKind::Merge, patch @ Value::Object(_)) => json_patch::merge(&mut object, &patch),
        (PatchKind::Strategic, Value::Object(patch)) => object = strategic::merge_object(shape, object, patch)?,
        _ => return Err(PatchError::Malformed("a merge patch must be a JSON object".into())),
    }
    Ok(object)
}

fn run_operations(object: &mut Value, operations: Vec<Value>) -> Result<(), PatchError> {
    if operations.len() > MAX_OPERATIONS {
        return Err(PatchError::TooManyOperations { limit: MAX_OPERATIONS, count: operations.len() });
    }
    let mut copied = 0;
    for (index, operation) in operations.into_iter().enumerate() {
        let malformed = |cause| PatchError::Malformed(format!("operation {index} of the JSON patch: {cause}"));
        let mut operation: PatchOperation =
            serde_json::from_value(operation).map_err(|error| malformed(error.to_string()))?;
        copied += check_growth(object, &operation).ok_or_else(|| malformed(crate::DecodeError::too_deep().0))?;
        if copied > MAX_COPIED_BYTES {
            return Err(malformed(format!("the patch copies more than {MAX_COPIED_BYTES} bytes")));
        }
        forgive_absent_key(object, &mut operation);
        if matches!(&operation, PatchOperation::Test(test) if test.value.is_null() && test.path.resolve(object).is_err())
        {
            continue;
        }
        json_patch::patch_unsafe(object, std::slice::from_ref(&operation)).map_err(|error| {
            PatchError::Inapplicable(format!(
                "operation {index} of the JSON patch failed at {}: {}",
                error.path, error.kind
            ))
        })?;
    }
    Ok(())
}

/// The bytes that an operation copies, or `None` if it would nest the object too deeply.
fn check_growth(object: &Value, operation: &PatchOperation) -> Option<usize> {
    let levels = MAX_DEPTH.checked_sub(operation.path().count())?;
    let source = match operation {
        PatchOperation::Add(add) => return weigh(&add.value, levels).map(|_| 0),
        PatchOperation::Replace(replace) => return weigh(&replace.value, levels).map(|_| 0),
        PatchOperation::Remove(_) | PatchOperation::Test(_) => return Some(0),
        PatchOperation::Copy(copy) => &copy.from,
        PatchOperation::Move(shift) => &shift.from,
    };
    source.resolve(object).map_or(Some(0), |value| weigh(value, levels))
}

/// Upstream lets `replace` set a key that is absent, which clients need: an empty field is absent from the JSON.
fn forgive_absent_key(object: &Value, operation: &mut PatchOperation) {
    if let PatchOperation::Replace(replace) = operation
        && replace.path.parent().and_then(|parent| parent.resolve(object).ok()).is_some_and(Value::is_object)
    {
        let json_patch::ReplaceOperation { path, value } = std::mem::take(replace);
        *operation = PatchOperation::Add(json_patch::AddOperation { path, value });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn run(operations: Value) -> Result<Value, PatchError> {
        patch(&Shape::Any, PatchKind::Json, json!({"a": {"b": [1]}}), operations)
    }

    #[test]
    fn an_absent_key_can_be_replaced_and_tests_as_null() {
        let operations =
            json!([{"op": "test", "path": "/a/c", "value": null}, {"op": "replace", "path": "/a/c", "value": 2}]);
        assert_eq!(run(operations).unwrap(), json!({"a": {"b": [1], "c": 2}}));
    }

    #[test]
    fn a_failed_test_or_a_missing_path_is_inapplicable() {
        for operation in [
            json!({"op": "test", "path": "/a/b/0", "value": 2}),
            json!({"op": "remove", "path": "/x"}),
            json!({"op": "replace", "path": "/a/b/1", "value": 2}),
        ] {
            assert!(matches!(run(json!([operation])), Err(PatchError::Inapplicable(_))), "{operation}");
        }
    }

    #[test]
    fn a_patch_cannot_grow_an_object_without_bound() {
        let doubling = (0..64).map(|round| json!({"op": "copy", "from": "/a", "path": format!("/a/{round}")}));
        assert!(run(doubling.collect()).unwrap_err().to_string().contains("copies more than"));
        let deepening = vec![json!({"op": "copy", "from": "/a", "path": "/a/b"}); 200];
        assert!(run(deepening.into()).unwrap_err().to_string().contains("levels deep"));
        assert!(matches!(run(vec![json!({}); 10_001].into()), Err(PatchError::TooManyOperations { .. })));
    }

    const WRITER: crate::Writer =
        crate::Writer { manager: "m", subresource: "", separate_status: true, time: "2026-01-01T00:00:00Z" };

    fn pod(variables: usize) -> Value {
        let env = Vec::from_iter((0..variables).map(|number| json!({"name": format!("v{number}"), "value": "x"})));
        let container = json!({"name": "c", "env": env, "ports": [{"containerPort": 80, "protocol": "TCP"}]});
        let metadata = json!({"name": "p", "labels": {"a/b": "c"}, "finalizers": ["x", "y"]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
    }

    /// Patches or applies as the API server does, up to the object that it would store.
    fn write(kind: Option<PatchKind>, live: &Value, change: &Value) -> Option<Value> {
        let schema = crate::Schema::builtin("v1", "Pod").unwrap();
        let mut object = match kind {
            Some(kind) => schema.patch(kind, live.clone(), change.clone()).ok().filter(Value::is_object)?,
            None => schema.apply(Some(live), change.clone(), WRITER, false).ok()?,
        };
        schema.normalize(&mut object).ok()?;
        if kind.is_some() {
            schema.track(Some(live), &mut object, WRITER);
        }
        Some(object)
    }

    const WAYS: [Option<PatchKind>; 4] =
        [Some(PatchKind::Json), Some(PatchKind::Merge), Some(PatchKind::Strategic), None];

    #[test]
    fn fuzz_patches() {
        let operations = json!([
            {"op": "test", "path": "/metadata/labels/a~1b", "value": "c"},
            {"op": "copy", "from": "/spec/containers/0", "path": "/spec/containers/-"},
            {"op": "move", "from": "/metadata/finalizers/0", "path": "/metadata/finalizers/1"},
            {"op": "replace", "path": "/spec/nodeName", "value": "n"},
            {"op": "remove", "path": "/metadata/managedFields/0/fieldsV1/f:spec"},
        ]);
        let container = json!({
            "name": "c", "$setElementOrder/env": [{"name": "v2"}, {"name": "w"}], "$retainKeys": ["name", "env"],
            "env": [{"name": "w"}, {"name": "v0", "$patch": "delete"}],
        });
        let metadata = json!({"$deleteFromPrimitiveList/finalizers": ["x"], "labels": {"$patch": "replace"}});
        let live = write(Some(PatchKind::Merge), &json!({}), &pod(3)).unwrap();
        let strategic = json!({"metadata": metadata, "spec": {"containers": [container]}});
        keelson_fuzz::fuzz(&[operations, strategic, pod(2), live.clone()], |change| {
            let written = Vec::from_iter(WAYS.into_iter().filter_map(|way| write(way, &live, change)));
            for object in &written {
                let again = write(Some(PatchKind::Merge), object, &json!({})).unwrap();
                assert_eq!(again["spec"], object["spec"], "an empty patch changed what was stored");
            }
            !written.is_empty()
        });
    }

    #[test]
    fn cost_is_linear_in_the_object_and_the_patch() {
        for way in WAYS {
            let append = |number| json!({"op": "add", "path": "/metadata/finalizers/-", "value": format!("f{number}")});
            let change =
                |size| if way == Some(PatchKind::Json) { (0..size).map(append).collect() } else { pod(size * 2) };
            let input = |size| (pod(size), change(size));
            keelson_fuzz::assert_linear(&format!("{way:?}"), 200, input, |(live, change)| {
                write(way, live, change).unwrap()
            });
        }
    }
}
