//! Namespaces.

use keelson_conventions::names;
use serde_json::Value;

use crate::admission::validate_security_labels;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::{Rules, Selectable};
use crate::table::{AGE, text};
use crate::{Subresource, metadata};

pub(crate) static NAMESPACE: Rules = Rules {
    name: names::dns_label,
    default: label_with_name,
    complete_status: |status| status.fill("phase", "Active"),
    create: |namespace, _, _| {
        // A generated name was not known when the defaults were set.
        label_with_name(namespace);
        namespace.include("spec.finalizers", "kubernetes");
    },
    update: |namespace, update| {
        if update.part != Some(Subresource::Finalize) {
            namespace.copy("spec.finalizers", update.old);
        }
    },
    delete: |namespace, _| namespace.set("status.phase", "Terminating"),
    validate,
    validate_part: |namespace, part| if part == Subresource::Status { phase(namespace) } else { validate(namespace) },
    selectable: &[Selectable::path("status.phase")],
    columns: &[text("Status", "status.phase"), AGE],
    ..Rules::PLAIN
};

/// Lets a label selector pick a namespace by name.
fn label_with_name(namespace: &mut Value) {
    let name = namespace.name().to_owned();
    if !name.is_empty() {
        namespace.map("metadata.labels").insert("kubernetes.io/metadata.name".into(), name.into());
    }
}

fn validate(namespace: &Field) {
    for finalizer in namespace.each("spec.finalizers") {
        finalizer.shaped(names::qualified_name);
        metadata::qualified_finalizer(&finalizer);
    }
    validate_security_labels(&namespace.field("metadata.labels"));
}

fn phase(namespace: &Field) {
    let (expected, state) = if namespace.is_deleting() { ("Terminating", "not empty") } else { ("Active", "empty") };
    if namespace.text("status.phase") != expected {
        namespace
            .field("status.phase")
            .invalid(format_args!("may only be '{expected}' if `deletionTimestamp` is {state}"));
    }
}
