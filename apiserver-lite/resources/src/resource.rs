//! One row of the table, and the steps that every write takes whatever its kind.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::check::check;
use crate::custom::{CustomCell, ScalePaths};
use crate::json::{Json, JsonMut};
use crate::rules::{Generation, Rules, Update};
use crate::table::{Column, Printer, Row, with_name};
use crate::{FieldError, Subresource, User, metadata};

/// Where a resource's objects are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Own,
    /// With those of another row, of which this is a second form.
    View,
    /// Nowhere: creating one asks a question or gives an order.
    Review,
    /// Nowhere: each read takes a measurement.
    Measured,
}

/// How a view maps onto the row that stores its objects.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub(crate) of: &'static str,
    pub(crate) api_version: &'static str,
    pub(crate) to_stored: fn(&mut Value),
    pub(crate) from_stored: fn(&mut Value),
}

/// One resource in one version.
#[derive(Clone)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub list_kind: String,
    pub plural: String,
    pub singular: String,
    pub short_names: Vec<String>,
    pub categories: Vec<String>,
    pub namespaced: bool,
    pub storage: Storage,
    pub subresources: Vec<Subresource>,
    pub custom: bool,
    /// Whether a PUT may create the object.
    pub create_on_update: bool,
    /// Whether an update may leave out the resource version.
    pub unconditional_update: bool,
    /// Whether a delete answers with the object rather than a `Status`.
    pub returns_deleted_object: bool,
    api_version: String,
    qualified_name: String,
    pub(crate) rules: &'static Rules,
    pub(crate) view: Option<View>,
    pub(crate) columns: Vec<Column>,
    printers: Vec<&'static Printer>,
    pub(crate) custom_cells: Vec<CustomCell>,
    pub(crate) custom_fields: Vec<String>,
    pub(crate) scale_paths: ScalePaths,
}

/// Names.
impl Resource {
    pub(crate) fn new(api_version: &str, kind: &str, plural: &str, rules: &'static Rules) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let printers = with_name(rules.columns);
        Self {
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            list_kind: format!("{kind}List"),
            plural: plural.into(),
            singular: kind.to_lowercase(),
            short_names: Vec::new(),
            categories: Vec::new(),
            namespaced: true,
            storage: Storage::Own,
            subresources: Vec::new(),
            custom: false,
            create_on_update: false,
            unconditional_update: true,
            returns_deleted_object: false,
            api_version: api_version.into(),
            qualified_name: qualify(plural, group),
            rules,
            view: None,
            columns: printers.iter().copied().map(Column::from).collect(),
            printers,
            custom_cells: Vec::new(),
            custom_fields: Vec::new(),
            scale_paths: ScalePaths::default(),
        }
    }

    pub fn api_version(&self) -> &str {
        &self.api_version
    }

    /// As in `deployments.apps`.
    pub fn qualified_name(&self) -> &str {
        &self.qualified_name
    }

    /// As in `Deployment.apps`.
    pub fn qualified_kind(&self) -> String {
        qualify(&self.kind, &self.group)
    }

    /// The qualified name of the row whose objects this one serves.
    pub fn storage_name(&self) -> &str {
        self.view.map_or(&self.qualified_name, |view| view.of)
    }

    pub fn verbs(&self) -> &'static [&'static str] {
        match self.storage {
            Storage::Review => &["create"],
            Storage::Measured => &["get", "list"],
            _ if self.qualified_name == "namespaces" => {
                &["create", "delete", "get", "list", "patch", "update", "watch"]
            }
            _ => &["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"],
        }
    }

    pub fn subresource(&self, name: &str) -> Option<Subresource> {
        self.subresources.iter().copied().find(|subresource| subresource.name() == name)
    }

    fn has_status(&self) -> bool {
        self.subresources.contains(&Subresource::Status)
    }
}

pub(crate) fn qualify(name: &str, group: &str) -> String {
    if group.is_empty() { name.into() } else { format!("{name}.{group}") }
}

/// Writes. Each step takes an object in this row's own form.
impl Resource {
    pub fn to_stored(&self, mut object: Value) -> Value {
        if let Some(view) = self.view {
            (view.to_stored)(&mut object);
            object.set("apiVersion", view.api_version);
        }
        object
    }

    pub fn from_stored(&self, mut object: Value) -> Value {
        if let Some(view) = self.view {
            (view.from_stored)(&mut object);
            object.set("apiVersion", self.api_version());
        }
        object
    }

    pub fn default(&self, object: &mut Value) {
        (self.rules.default)(object);
    }

    /// Sets what the server, not the creator, decides. The name, namespace and uid must be there already.
    pub fn prepare_create(&self, object: &mut Value, user: &User, now: Timestamp) {
        metadata::drop_repeated_owners(object);
        object.remove("metadata.deletionTimestamp");
        object.remove("metadata.deletionGracePeriodSeconds");
        if self.rules.generation != Generation::Absent {
            object.set("metadata.generation", 1);
        }
        if self.has_status() && !self.rules.created_with_status {
            object.remove("status");
        }
        (self.rules.create)(object, user, now);
        self.complete_status(object);
    }

    /// Takes from `old` whatever an update through `part` may not change, and counts the generation.
    pub fn prepare_update(&self, object: &mut Value, old: &Value, part: Option<Subresource>, now: Timestamp) {
        let part = part.filter(|part| *part != Subresource::Scale);
        metadata::drop_repeated_owners(object);
        keep_server_metadata(object, old);
        match part {
            Some(Subresource::Status) if self.custom => keep_all_but(object, old, &["status"]),
            Some(Subresource::Status | Subresource::Approval) => object.copy("spec", old),
            _ if self.has_status() => object.copy("status", old),
            _ => {}
        }
        (self.rules.update)(object, &Update { old, part, now });
        self.complete_status(object);
        if part != Some(Subresource::Status) && self.starts_generation(object, old) {
            next_generation(object);
        }
    }

    /// Marks an object whose deletion has just begun.
    pub fn prepare_delete(&self, object: &mut Value, now: Timestamp) {
        if object.int("metadata.generation") > 0 {
            next_generation(object);
        }
        (self.rules.delete)(object, now);
    }

    fn complete_status(&self, object: &mut Value) {
        if self.has_status() && !self.custom {
            object.map("status");
            (self.rules.complete_status)(object.slot("status"));
        }
    }

    fn starts_generation(&self, object: &Value, old: &Value) -> bool {
        let is_content = |key: &str| !matches!(key, "metadata" | "apiVersion" | "kind");
        let mut keys = [object, old].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
        let counted = |key: &str| is_content(key) && (key != "status" || !self.has_status());
        match self.rules.generation {
            Generation::Absent => false,
            Generation::ContentAnd(path) if object.at(path) != old.at(path) => true,
            _ => keys.any(|key| counted(key) && object[key] != old[key]),
        }
    }

    pub fn validate_create(&self, object: &Value) -> Vec<FieldError> {
        self.validate(object, None, None)
    }

    pub fn validate_update(&self, object: &Value, old: &Value, part: Option<Subresource>) -> Vec<FieldError> {
        self.validate(object, Some(old), part)
    }

    fn validate(&self, object: &Value, old: Option<&Value>, part: Option<Subresource>) -> Vec<FieldError> {
        check(object, old, |object| {
            if self.storage != Storage::Review {
                metadata::validate(&object.field("metadata"), self.rules.name, self.namespaced);
            }
            if !self.custom {
                object.each("metadata.finalizers").for_each(|finalizer| metadata::qualified_finalizer(&finalizer));
            }
            match part {
                None | Some(Subresource::Scale) => (self.rules.validate)(object),
                Some(part) => (self.rules.validate_part)(object, part),
            }
        })
    }

    /// What a client should be told about an object that was accepted.
    pub fn warnings(&self, object: &Value) -> Vec<String> {
        (self.rules.warnings)(object)
    }

    /// The seconds that a deleted object gets to stop, or `None` if its kind has nothing to stop.
    pub fn grace_period(&self, object: &Value, requested: Option<i64>) -> Option<i64> {
        (self.rules.grace_period)(object, requested)
    }

    /// Whether finalizers keep a deleted object from going.
    pub fn is_held(&self, object: &Value) -> bool {
        !object.lacks("metadata.finalizers")
            || self.subresources.contains(&Subresource::Finalize) && !object.lacks("spec.finalizers")
    }
}

fn next_generation(object: &mut Value) {
    object.set("metadata.generation", object.int("metadata.generation").saturating_add(1));
}

fn keep_server_metadata(object: &mut Value, old: &Value) {
    object.copy("metadata.generation", old);
    object.copy("metadata.creationTimestamp", old);
    if old.is_deleting() {
        object.copy("metadata.deletionTimestamp", old);
    }
    for path in ["metadata.uid", "metadata.deletionGracePeriodSeconds"] {
        object.fill(path, old.at(path).clone());
    }
}

/// Undoes an update but for `paths`, and for the metadata that describes the write itself.
pub(crate) fn keep_all_but(object: &mut Value, old: &Value, paths: &[&str]) {
    let mut new = std::mem::replace(object, old.clone());
    for path in paths.iter().chain(&["apiVersion", "metadata.resourceVersion", "metadata.managedFields"]) {
        object.set(path, new.remove(path));
    }
}

/// Reads.
impl Resource {
    /// The fields that a selector may name, beyond `metadata.name` and `metadata.namespace`.
    pub fn selectable_fields(&self) -> impl Iterator<Item = &str> {
        self.rules.selectable.iter().map(|field| field.name).chain(self.custom_fields.iter().map(String::as_str))
    }

    pub fn selects_on(&self, field: &str) -> bool {
        matches!(field, "metadata.name" | "metadata.namespace") || self.selectable_fields().any(|own| own == field)
    }

    /// The value that a field selector compares.
    pub fn field<'a>(&self, object: &'a Value, field: &str) -> Cow<'a, str> {
        let selectable = self.rules.selectable.iter().find(|selectable| selectable.name == field);
        let (paths, absent) = selectable.map_or(([field, field], ""), |field| (field.paths, field.absent));
        match paths.into_iter().find(|path| !object.lacks(path)).map(|path| object.at(path)) {
            None => absent.into(),
            Some(Value::String(text)) => text.into(),
            Some(other) => other.to_string().into(),
        }
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// An object's row in a table, with a cell for each of the [`columns`](Self::columns).
    pub fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value> {
        let row = Row { object, now };
        let own = self.printers.iter().map(|printer| printer.cell(&row));
        let custom = self.custom_cells.iter().map(|cell| cell.of(&row));
        own.chain(custom).collect()
    }

    /// The object as an `autoscaling/v1` Scale.
    pub fn scale(&self, object: &Value) -> Value {
        let paths = &self.scale_paths;
        let mut scale = json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {}});
        for name in ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"] {
            scale.copy(&format!("metadata.{name}"), object);
        }
        scale.set("spec.replicas", Some(object.int(&paths.wanted)).filter(|replicas| *replicas != 0));
        scale.set("status.replicas", object.int(&paths.actual));
        scale.set("status.selector", Some(paths.selector_of(object)).filter(|selector| !selector.is_empty()));
        scale
    }

    /// Writes a Scale's replicas, and its preconditions, into the object.
    pub fn set_scale(&self, object: &mut Value, scale: &Value) -> Result<(), Vec<FieldError>> {
        let errors = check(scale, None, |scale| scale.non_negative(&["spec.replicas"]));
        if !errors.is_empty() {
            return Err(errors);
        }
        object.set(&self.scale_paths.wanted, scale.int("spec.replicas"));
        for path in ["metadata.resourceVersion", "metadata.uid"].into_iter().filter(|path| !scale.lacks(path)) {
            object.copy(path, scale);
        }
        Ok(())
    }
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.api_version, self.plural)
    }
}
