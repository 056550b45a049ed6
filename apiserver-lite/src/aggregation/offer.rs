//! What an aggregated server says that it serves, in the form in which discovery passes it on.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) struct Offer {
    /// Each an `APIResourceDiscovery`.
    pub(crate) resources: Vec<Value>,
    /// The path and query of its OpenAPI document, if it has one.
    pub(crate) openapi: Option<String>,
}

/// An `APIResource`. Reading it by type keeps a wrong one out of the document that every client must be able to read.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    name: String,
    kind: String,
    singular_name: Option<String>,
    namespaced: Option<bool>,
    group: Option<String>,
    version: Option<String>,
    verbs: Option<Vec<String>>,
    short_names: Option<Vec<String>>,
    categories: Option<Vec<String>>,
}

impl Offer {
    /// From the server's `APIResourceList`, and its index of OpenAPI documents.
    pub(super) fn new(group: &str, version: &str, list: &Value, index: &Value) -> anyhow::Result<Self> {
        let listed = Option::<Vec<Listed>>::deserialize(&list["resources"]).context("it is not an APIResourceList")?;
        let mut resources = BTreeMap::new();
        for entry in listed.iter().flatten() {
            let kind = json!({
                "group": entry.group.as_deref().unwrap_or(group),
                "version": entry.version.as_deref().unwrap_or(version),
                "kind": entry.kind,
            });
            let verbs = entry.verbs.as_deref().unwrap_or_default();
            let (name, part) = entry.name.split_once('/').unwrap_or((&entry.name, ""));
            let scope = if entry.namespaced == Some(true) { "Namespaced" } else { "Cluster" };
            // Some servers list a subresource before its resource, or without it.
            let (resource, parts) = resources.entry(name).or_insert_with(|| {
                (
                    json!({"resource": name, "scope": scope, "singularResource": "", "responseKind": {}, "verbs": []}),
                    Vec::new(),
                )
            });
            if part.is_empty() {
                *resource = json!({
                    "resource": name, "scope": scope, "responseKind": kind, "verbs": verbs,
                    "singularResource": entry.singular_name.as_deref().unwrap_or_default(),
                    "shortNames": entry.short_names.as_deref().unwrap_or_default(),
                    "categories": entry.categories.as_deref().unwrap_or_default(),
                });
            } else {
                parts.push(json!({"subresource": part, "responseKind": kind, "verbs": verbs}));
            }
        }
        let whole = |(mut resource, parts): (Value, Vec<Value>)| {
            resource["subresources"] = parts.into();
            resource
        };
        // Only the query is the server's to choose, so that it cannot send clients anywhere else.
        let path = format!("apis/{group}/{version}");
        let url = index["paths"][&path]["serverRelativeURL"].as_str();
        let query = url.map(|url| url.find('?').and_then(|start| url.get(start..)).unwrap_or_default());
        let openapi = query.map(|query| format!("/openapi/v3/{path}{query}"));
        Ok(Self { resources: resources.into_values().map(whole).collect(), openapi })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_clients_could_not_read_is_not_passed_on() {
        let offer = |resources| Offer::new("g", "v1", &json!({"resources": resources}), &Value::Null);
        assert!(offer(json!([{"name": "things", "kind": "Thing", "verbs": "get"}])).is_err());
        assert_eq!(offer(json!([{"name": "things/log", "kind": "Log"}])).unwrap().resources[0]["resource"], "things");
    }
}
