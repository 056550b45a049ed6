//! The webhook that turns a custom resource from one of its versions into another.

use std::time::Duration;

use anyhow::{Context, ensure};
use keelson_conventions::names;
use serde_json::{Value, json};

use super::review_version;
use crate::{
    json::Json,
    remote::{Credentials, Remote},
    status::{Result, Status},
    store::Store,
};

const TIME: Duration = Duration::from_secs(30);

pub(crate) struct Converter {
    /// The definition's name.
    name: String,
    remote: Remote,
    review_version: String,
}

impl Converter {
    /// `None` for a definition whose versions differ in `apiVersion` only.
    pub(crate) fn of(definition: &Value) -> Option<Self> {
        let conversion = &definition["spec"]["conversion"];
        (conversion["strategy"] == "Webhook").then(|| Self {
            name: definition.name().to_owned(),
            remote: Remote::webhook(&conversion["webhook"]["clientConfig"], |_, _| Credentials::default()),
            review_version: review_version("apiextensions.k8s.io", &conversion["webhook"]["conversionReviewVersions"]),
        })
    }

    /// Converts all the objects in one call, and keeps their order.
    pub(crate) async fn convert(&self, store: &Store, objects: Vec<Value>, api_version: &str) -> Result<Vec<Value>> {
        let _place = self.remote.take_place(&self.name)?;
        let request = json!({"uid": uuid::Uuid::new_v4().to_string(), "desiredAPIVersion": api_version});
        let mut review = json!({"apiVersion": self.review_version, "kind": "ConversionReview", "request": request});
        review.set(&["request", "objects"], objects);
        let converted = self.remote.post(store, &review, TIME).await.and_then(|answer| read(&review, answer));
        converted.map_err(|cause| {
            let first = &review["request"]["objects"][0];
            let (from, kind) = (first["apiVersion"].text(), first["kind"].text());
            Status::internal(format!("conversion webhook for {from}, Kind={kind} failed: {cause:#}"))
        })
    }
}

fn read(review: &Value, mut answer: Value) -> anyhow::Result<Vec<Value>> {
    let (request, response) = (&review["request"], &answer["response"]);
    ensure!(response.is_object(), "no response provided");
    if review["apiVersion"] == "apiextensions.k8s.io/v1" {
        ensure!(response["uid"] == request["uid"], "expected response.uid={}, got {}", request["uid"], response["uid"]);
        for field in ["apiVersion", "kind"] {
            ensure!(answer[field] == review[field], "expected {field}={}, got {}", review[field], answer[field]);
        }
    }
    let why = response["result"]["message"].as_str().unwrap_or("response.result.status is not \"Success\"");
    ensure!(response["result"]["status"] == "Success", "{why}");
    let mut converted = match answer.pointer_mut("/response/convertedObjects").map(Value::take) {
        Some(Value::Array(converted)) => converted,
        _ => Vec::new(),
    };
    let sent = request["objects"].items();
    ensure!(converted.len() == sent.len(), "it returned {} objects, expected {}", converted.len(), sent.len());
    for (new, old) in converted.iter_mut().zip(sent) {
        restore_metadata(new, old, &request["desiredAPIVersion"])
            .with_context(|| format!("object {:?}", old.name()))?;
    }
    Ok(converted)
}

/// A conversion may change an object's labels and annotations, and nothing else that identifies or describes it.
fn restore_metadata(new: &mut Value, old: &Value, api_version: &Value) -> anyhow::Result<()> {
    ensure!(new["apiVersion"] == *api_version, "expected apiVersion={api_version}, got {}", new["apiVersion"]);
    for field in ["/kind", "/metadata/name", "/metadata/namespace", "/metadata/uid"] {
        let [new, old] = [&*new, old].map(|object| object.pointer(field).map_or("", Json::text));
        ensure!(new == old, "{} must stay {old:?}, but became {new:?}", field.replace('/', "."));
    }
    let mut metadata = old["metadata"].clone();
    for field in ["labels", "annotations"] {
        let entries = &new["metadata"][field];
        ensure!(entries.is_null() || entries.is_object(), "metadata.{field} is not a map");
        metadata.unset(&[field]);
        for (key, value) in entries.as_object().into_iter().flatten() {
            let is_label = |text| names::qualified_name(key).is_empty() && names::label_value(text).is_empty();
            let is_annotation = names::qualified_name(&key.to_ascii_lowercase()).is_empty();
            let valid =
                value.as_str().is_some_and(|text| if field == "labels" { is_label(text) } else { is_annotation });
            ensure!(valid, "metadata.{field}[{key:?}] is not valid");
            metadata.set(&[field, key], value.clone());
        }
    }
    new.set(&["metadata"], metadata);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(metadata: Value) -> anyhow::Result<Value> {
        let old = json!({"kind": "K", "metadata": {"name": "a", "labels": {"old": ""}, "finalizers": ["x/y"]}});
        let mut new = json!({"apiVersion": "g/v2", "kind": "K", "metadata": metadata});
        restore_metadata(&mut new, &old, &json!("g/v2")).map(|()| new["metadata"].take())
    }

    #[test]
    fn only_labels_and_annotations_can_be_converted() {
        let metadata = restored(json!({"name": "a", "annotations": {"new": "a b"}, "generation": 9})).unwrap();
        assert_eq!(metadata, json!({"name": "a", "annotations": {"new": "a b"}, "finalizers": ["x/y"]}));
        for metadata in
            [json!({"name": "b"}), json!({"name": "a", "labels": {"k": "a b"}}), json!({"name": "a", "labels": 1})]
        {
            assert!(restored(metadata.clone()).is_err(), "{metadata}");
        }
    }
}
