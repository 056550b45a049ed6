//! Who owns which field: server-side apply, and the record that every other write leaves in `managedFields`.

mod compare;
mod field_set;
mod managers;
mod merge;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::compare::{Difference, fields_of};
use self::field_set::FieldSet;
pub use self::managers::is_unchanged;
use self::managers::{Manager, Managers, Operation};
use crate::{PatchError, Schema, Violation};

const LAST_APPLIED: &str = "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration";

/// Who writes, and through which door.
#[derive(Clone, Copy, Debug)]
pub struct Writer<'a> {
    /// `fieldManager`, or else the user agent up to its first slash.
    pub manager: &'a str,
    /// Empty for the resource itself.
    pub subresource: &'a str,
    /// Whether the resource has a status subresource, so that other writes do not own `status`.
    pub separate_status: bool,
    /// RFC 3339, in whole seconds.
    pub time: &'a str,
}

impl Writer<'_> {
    /// Whether a write through this door can change a top-level field.
    fn reaches(&self, field: &str) -> bool {
        match self.subresource {
            "status" | "approval" => matches!(field, "status" | "metadata"),
            _ => !(self.separate_status && field == "status"),
        }
    }
}

pub(crate) fn track(schema: &Schema, old: Option<&Value>, new: &mut Value, writer: Writer) {
    // A client may edit the record through the main resource. One that is unaware of it keeps the stored record.
    let edited = managers::take_record(new).filter(|_| writer.subresource.is_empty()).and_then(Managers::parse);
    let mut managers = edited.or_else(|| Managers::stored(old?)).unwrap_or_default();
    // An object whose record was cleared stays untracked until it is next applied.
    if old.is_none() || !managers.0.is_empty() {
        record_update(schema, &mut managers, old.unwrap_or(&schema.blank()), new, writer);
        managers.store(new);
    }
}

fn record_update(schema: &Schema, managers: &mut Managers, old: &Value, new: &Value, writer: Writer) {
    let Difference { changed, removed } = Difference::of_objects(schema.shape(), old, new, writer);
    for manager in &mut managers.0 {
        manager.fields.subtract(&changed);
        manager.fields.subtract(&removed);
    }
    if !changed.is_empty() {
        let mut updater = Manager::new(writer, Operation::Update, schema.api_version(), changed);
        updater.fields.extend(managers.take(&updater).unwrap_or_default());
        managers.0.push(updater);
    }
}

pub(crate) fn apply(
    schema: &Schema,
    live: Option<&Value>,
    config: Value,
    writer: Writer,
    force: bool,
) -> Result<Value, PatchError> {
    check_config(schema, &config)?;
    let (shape, blank) = (schema.shape(), schema.blank());
    let mut managers = live.and_then(Managers::stored).unwrap_or_default();
    if let Some(live) = live.filter(|_| managers.0.is_empty()) {
        record_update(
            schema,
            &mut managers,
            &blank,
            live,
            Writer { manager: "before-first-apply", subresource: "", ..writer },
        );
    }
    let live = live.unwrap_or(&blank);

    let mut fields = fields_of(shape, &config)
        .map_err(|cause| PatchError::Malformed(format!("failed to create typed patch object: {cause}")))?;
    fields.retain_fields(|name| writer.reaches(name));
    let mut applier = Manager::new(writer, Operation::Apply, schema.api_version(), fields);
    let last_applied =
        (writer.manager == "kubectl" && live.pointer(LAST_APPLIED).is_some()).then(|| without_annotation(&config));

    let mut merged = merge::merge(shape, live.clone(), config);
    if let Some(previous) = managers.take(&applier) {
        let owners: Vec<_> = managers.0.iter().chain([&applier]).map(|manager| &manager.fields).collect();
        merge::prune(shape, &mut merged, &previous, &owners);
    }

    let Difference { changed, removed } = Difference::of_objects(shape, live, &merged, writer);
    if !force {
        let mut contested = changed.clone();
        if last_applied.is_some() {
            contested.subtract(&applied_by_kubectl(schema, live, writer));
        }
        refuse_conflicts(&managers, &contested)?;
    }
    for manager in &mut managers.0 {
        manager.fields.subtract(&changed);
        manager.fields.subtract(&removed);
    }
    if let Some((text, annotation)) = last_applied.zip(merged.pointer_mut(LAST_APPLIED)) {
        *annotation = text.into();
    }
    applier.fields.drop_unowned();
    managers.0.push(applier);
    managers.store(&mut merged);
    Ok(merged)
}

fn check_config(schema: &Schema, config: &Value) -> Result<(), PatchError> {
    let refuse = |message: String| Err(PatchError::Malformed(message));
    if config["apiVersion"] != schema.api_version() {
        let (given, wanted) = (config["apiVersion"].as_str().unwrap_or_default(), schema.api_version());
        return refuse(format!(
            "Incorrect version specified in apply patch. Specified patch version: {given}, expected: {wanted}"
        ));
    }
    if config["kind"] != schema.kind() {
        return refuse(format!("invalid object type: the kind is {}, expected {:?}", config["kind"], schema.kind()));
    }
    if !config["metadata"]["managedFields"].is_null() {
        return refuse("metadata.managedFields must be nil".into());
    }
    // Whatever `fieldValidation` says: a field that is not stored cannot be owned.
    match schema.normalize(&mut config.clone()).map_err(|error| PatchError::Malformed(error.0))?.first() {
        Some(crate::Dropped::Unknown(path)) => {
            refuse(format!("failed to create typed patch object: .{path}: field not declared in schema"))
        }
        _ => Ok(()),
    }
}

/// What client-side `kubectl apply` set and nobody changed since. `kubectl apply --server-side` may take it over.
fn applied_by_kubectl(schema: &Schema, live: &Value, writer: Writer) -> FieldSet {
    let annotation = live.pointer(LAST_APPLIED).and_then(Value::as_str).unwrap_or_default();
    let applied = serde_json::from_str(annotation).unwrap_or_default();
    let mut fields = fields_of(schema.shape(), &applied).unwrap_or_default();
    let since = Difference::of_objects(schema.shape(), &applied, live, writer);
    fields.subtract(&since.changed);
    fields.subtract(&since.removed);
    fields
}

/// The text that keeps a later client-side `kubectl apply` working.
fn without_annotation(config: &Value) -> String {
    let mut config = config.clone();
    if let Some(Value::Object(annotations)) = config.pointer_mut("/metadata/annotations") {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    format!("{config}\n")
}

fn refuse_conflicts(managers: &Managers, contested: &FieldSet) -> Result<(), PatchError> {
    let (mut causes, mut lines) = (Vec::new(), Vec::new());
    for manager in &managers.0 {
        let paths = manager.fields.paths_shared_with(contested);
        if !paths.is_empty() {
            lines.push(format!("conflicts with {manager}:\n- {}", paths.join("\n- ")));
        }
        let cause =
            |field| Violation { field, reason: "FieldManagerConflict", message: format!("conflict with {manager}") };
        causes.extend(paths.into_iter().map(cause));
    }
    let message = match causes.as_slice() {
        [] => return Ok(()),
        [only] => format!("Apply failed with 1 conflict: {}: {}", only.message, only.field),
        _ => format!("Apply failed with {} conflicts: {}", causes.len(), lines.join("\n")),
    };
    Err(PatchError::Conflict { message, causes })
}
