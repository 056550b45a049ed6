//! OpenAPI documents, built when asked for.
//!
//! They hold what clients read: kubectl finds a resource's kind, its patch types and `fieldValidation` among the paths,
//! and computes patches and `explain` from the definitions. Subresources and most query parameters are left out.

mod definitions;
mod descriptions;
mod gnostic;

use serde_json::{Map, Value, json};

use self::definitions::{Definitions, Dialect};
use crate::Schema;

const RELEASE: &str = "1.34";
const PATCH_TYPES: [&str; 4] = [
    "application/apply-patch+yaml",
    "application/json-patch+json",
    "application/merge-patch+json",
    "application/strategic-merge-patch+json",
];

/// A resource as OpenAPI describes it.
#[derive(Clone, Debug)]
pub struct Served {
    pub schema: Schema,
    pub plural: String,
    pub namespaced: bool,
    /// As in discovery: `get`, `list`, `create`, ...
    pub verbs: Vec<String>,
}

/// The JSON document at `/openapi/v3/api/v1` or `/openapi/v3/apis/GROUP/VERSION`, given that version's resources.
pub fn openapi_v3(resources: &[Served]) -> Vec<u8> {
    let mut document = outline(resources, Dialect::V3);
    document["openapi"] = "3.0.0".into();
    document["components"]["schemas"] = Definitions::of(resources, Dialect::V3);
    document.to_string().into_bytes()
}

/// `/openapi/v2` as JSON, given every resource. Clients use it to validate, so it has no descriptions.
pub fn openapi_v2_json(resources: &[Served]) -> Vec<u8> {
    v2(resources).to_string().into_bytes()
}

/// `/openapi/v2` as `application/com.github.proto-openapi.spec.v2.v1.0+protobuf`.
pub fn openapi_v2_protobuf(resources: &[Served]) -> Vec<u8> {
    gnostic::document(&v2(resources)).0
}

fn v2(resources: &[Served]) -> Value {
    let mut document = outline(resources, Dialect::V2);
    document["swagger"] = "2.0".into();
    document["definitions"] = Definitions::of(resources, Dialect::V2);
    document
}

fn outline(resources: &[Served], dialect: Dialect) -> Value {
    let mut document = json!({"info": {"title": "Kubernetes", "version": RELEASE}, "paths": {}});
    for resource in resources {
        resource.add_paths(&mut document["paths"], dialect);
    }
    document
}

fn group_version_kind(api_version: &str, kind: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    json!({"group": group, "version": version, "kind": kind})
}

impl Served {
    fn add_paths(&self, paths: &mut Value, dialect: Dialect) {
        let api_version = self.schema.api_version();
        let root = if api_version.contains('/') { "apis" } else { "api" };
        let scope = if self.namespaced { "/namespaces/{namespace}" } else { "" };
        let collection = format!("/{root}/{api_version}{scope}/{}", self.plural);
        for verb in &self.verbs {
            let (suffix, method, action) = match verb.as_str() {
                "list" => ("", "get", "list"),
                "create" => ("", "post", "post"),
                "deletecollection" => ("", "delete", "deletecollection"),
                "get" => ("/{name}", "get", "get"),
                "update" => ("/{name}", "put", "put"),
                "patch" => ("/{name}", "patch", "patch"),
                "delete" => ("/{name}", "delete", "delete"),
                _ => continue,
            };
            let path = format!("{collection}{suffix}");
            let variables = ["namespace", "name"].into_iter().filter(|name| path.contains(&format!("{{{name}}}")));
            paths[&path]["parameters"] = variables.map(|name| parameter(name, "path", dialect)).collect();
            paths[&path][method] = self.operation(action, dialect);
        }
    }

    fn operation(&self, action: &str, dialect: Dialect) -> Value {
        let mut operation = json!({
            "responses": {"200": {"description": "OK"}},
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": group_version_kind(self.schema.api_version(), self.schema.kind()),
        });
        let types: &[&str] = match action {
            "post" | "put" => &["application/json"],
            "patch" if self.schema.is_custom() => &PATCH_TYPES[..3],
            "patch" => &PATCH_TYPES,
            _ => return operation,
        };
        let queries =
            ["dryRun", "fieldManager", "fieldValidation"].into_iter().chain((action == "patch").then_some("force"));
        operation["parameters"] = queries.map(|name| parameter(name, "query", dialect)).collect();
        match dialect {
            Dialect::V2 => operation["consumes"] = types.into(),
            Dialect::V3 => operation["requestBody"]["content"] = types.iter().map(|&name| (name, Map::new())).collect(),
        }
        operation
    }
}

fn parameter(name: &str, place: &str, dialect: Dialect) -> Value {
    let ty = if name == "force" { "boolean" } else { "string" };
    match dialect {
        Dialect::V2 => json!({"name": name, "in": place, "required": place == "path", "type": ty}),
        Dialect::V3 => json!({"name": name, "in": place, "required": place == "path", "schema": {"type": ty}}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table;

    fn served(api_version: &str, kind: &str) -> Served {
        let schema = Schema::builtin(api_version, kind).unwrap();
        Served {
            schema,
            plural: format!("{}s", kind.to_lowercase()),
            namespaced: true,
            verbs: vec!["patch".into(), "watch".into()],
        }
    }

    #[test]
    fn kubectl_finds_what_it_patches_and_explains_by() {
        let document: Value = serde_json::from_slice(&openapi_v3(&[served("apps/v1", "Deployment")])).unwrap();
        let patch = &document["paths"]["/apis/apps/v1/namespaces/{namespace}/deployments/{name}"]["patch"];
        assert_eq!(
            patch["x-kubernetes-group-version-kind"],
            json!({"group": "apps", "version": "v1", "kind": "Deployment"})
        );
        assert_eq!(patch["parameters"][2]["name"], "fieldValidation");
        let volumes = &document["components"]["schemas"]["io.k8s.api.core.v1.PodSpec"]["properties"]["volumes"];
        assert_eq!(volumes["x-kubernetes-patch-strategy"], "merge,retainKeys");
        assert_eq!(volumes["x-kubernetes-patch-merge-key"], "name");
        assert!(volumes["description"].as_str().unwrap().contains("volumes"));
    }

    #[test]
    fn every_reference_resolves() {
        let all: Vec<_> =
            table::entries().iter().filter_map(|entry| Some(served(entry.api_version?, entry.ident()))).collect();
        for (text, definitions) in [(openapi_v3(&all), "/components/schemas"), (openapi_v2_json(&all), "/definitions")]
        {
            let (document, text) = (serde_json::from_slice::<Value>(&text).unwrap(), String::from_utf8(text).unwrap());
            let names: Vec<_> =
                text.split(&format!("\"#{definitions}/")).skip(1).filter_map(|rest| rest.split('"').next()).collect();
            assert!(names.len() > 500);
            for name in names {
                assert!(document.pointer(definitions).unwrap()[name].is_object(), "{name}");
            }
        }
    }
}
