//! The rows that a CustomResourceDefinition adds to the table.

use keelson_schema::JsonPath;
use serde_json::{Value, json};

use crate::json::Json;
use crate::rules::Rules;
use crate::table::{Column, Row, label_list};
use crate::{Resource, Subresource};

static CUSTOM: Rules = Rules { columns: &[], ..Rules::GENERATIONAL };

impl Resource {
    /// A row for each version that the definition serves.
    pub fn from_definition(definition: &Value) -> Vec<Self> {
        let served = definition.items("spec.versions").iter().filter(|version| version.flag("served"));
        served.map(|version| row(definition, version)).collect()
    }

    /// The row of the version in which a definition's objects are stored, whether or not it is served.
    pub fn stored_by(definition: &Value) -> Option<Self> {
        let version = definition.items("spec.versions").iter().find(|version| version.flag("storage"))?;
        Some(row(definition, version))
    }
}

fn row(definition: &Value, version: &Value) -> Resource {
    // A name that another definition holds is asked for in the spec, but never accepted.
    let accepted = !definition.lacks("status.acceptedNames.plural") && !definition.lacks("status.acceptedNames.kind");
    let names = definition.at(if accepted { "status.acceptedNames" } else { "spec.names" });
    let list = |path| names.texts(path).into_iter().map(String::from).collect();
    let api_version = format!("{}/{}", definition.text("spec.group"), version.text("name"));
    let mut row = Resource::new(&api_version, names.text("kind"), names.text("plural"), &CUSTOM);
    (row.singular, row.list_kind) = (names.shown("singular"), names.shown("listKind"));
    (row.short_names, row.categories) = (list("shortNames"), list("categories"));
    (row.custom, row.unconditional_update) = (true, false);
    row.namespaced = definition.text("spec.scope") == "Namespaced";
    row.custom_fields = version.items("selectableFields").iter().map(|field| dotted(field, "jsonPath")).collect();
    if version.has("subresources.status") {
        row.subresources.push(Subresource::Status);
    }
    if let Some(scale) = version.at("subresources").get("scale") {
        row.subresources.push(Subresource::Scale);
        row.scale_paths = ScalePaths {
            wanted: dotted(scale, "specReplicasPath"),
            actual: dotted(scale, "statusReplicasPath"),
            selector: Some(dotted(scale, "labelSelectorPath")),
        };
    }
    let age = [json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})];
    let columns = Some(version.items("additionalPrinterColumns")).filter(|own| !own.is_empty()).unwrap_or(&age);
    (row.columns).extend(columns.iter().map(|column| Column {
        name: column.shown("name"),
        kind: column.shown("type"),
        format: column.shown("format"),
        description: column.shown("description"),
        priority: column.int("priority"),
    }));
    let cell = |column: &Value| CustomCell { kind: column.shown("type"), path: column.text("jsonPath").parse().ok() };
    row.custom_cells = columns.iter().map(cell).collect();
    row
}

fn dotted(holder: &Value, field: &str) -> String {
    holder.text(field).trim_start_matches('.').to_owned()
}

/// Where a kind keeps what its Scale shows.
#[derive(Clone)]
pub(crate) struct ScalePaths {
    pub(crate) wanted: String,
    pub(crate) actual: String,
    /// A selector in text form. Built-in kinds have a structured one in `spec.selector` instead.
    selector: Option<String>,
}

impl Default for ScalePaths {
    fn default() -> Self {
        Self { wanted: "spec.replicas".into(), actual: "status.replicas".into(), selector: None }
    }
}

impl ScalePaths {
    pub(crate) fn selector_of(&self, object: &Value) -> String {
        match &self.selector {
            Some(path) => object.text(path).to_owned(),
            None if object["kind"] == "ReplicationController" => label_list(object.at("spec.selector")),
            None => object.selector("spec.selector").unwrap_or_default().to_string(),
        }
    }
}

/// One of a definition's printer columns.
#[derive(Clone)]
pub(crate) struct CustomCell {
    kind: String,
    path: Option<JsonPath>,
}

impl CustomCell {
    /// A value of the wrong type leaves the cell empty.
    pub(crate) fn of(&self, row: &Row) -> Value {
        let Some(value) = self.path.as_ref().and_then(|path| path.first(row.object)) else { return Value::Null };
        match (self.kind.as_str(), value) {
            (_, Value::Null) => Value::Null,
            ("string", _) => value.shown("").into(),
            ("integer", Value::Number(number)) => number.as_i64().or(number.as_f64().map(|n| n as i64)).into(),
            ("number", Value::Number(_)) | ("boolean", Value::Bool(_)) => value.clone(),
            ("date", Value::String(_)) => value.time("").map_or("<invalid>".into(), |time| row.since(time)).into(),
            _ => Value::Null,
        }
    }
}
