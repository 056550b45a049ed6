//! CustomResourceDefinitions: their names, versions and conditions. Their schemas are `keelson-schema`'s to check.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use keelson_conventions::names;
use keelson_schema::JsonPath;
use serde_json::{Value, json};

use super::webhook;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::Rules;
use crate::table::CREATED_AT;

const CLEANUP_FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";
const APPROVAL: &str = "api-approved.kubernetes.io";
const MAX_SELECTABLE_FIELDS: usize = 8;

pub(crate) static DEFINITION: Rules = Rules {
    default,
    complete_status: |status| {
        ["acceptedNames.kind", "acceptedNames.plural"].iter().for_each(|name| status.fill(name, ""))
    },
    create: |definition, _, _| record_storage_version(definition),
    update: |definition, _| record_storage_version(definition),
    delete,
    validate,
    validate_part: |definition, _| stored_versions(definition),
    columns: &[CREATED_AT],
    ..Rules::GENERATIONAL
};

/// Whether the definition's resource is to be served.
pub fn is_established(definition: &Value) -> bool {
    definition.is("Established")
}

/// Accepts the definition's names unless one of `others` holds them, and sets its conditions.
pub fn establish(definition: &mut Value, others: &[Arc<Value>], now: Timestamp) {
    let rivals =
        others.iter().filter(|it| it.at("spec.group") == definition.at("spec.group") && it.name() != definition.name());
    let taken: HashSet<_> =
        rivals.flat_map(|rival| claimed(rival.at("status.acceptedNames"))).map(|(_, name)| name).collect();
    let conflict = claimed(definition.at("spec.names")).into_iter().find(|(_, name)| taken.contains(name));
    let condition = |kind, holds, reason: &str, message: &str| json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message});
    let (accepted, established) = match conflict {
        None => (
            condition("NamesAccepted", true, "NoConflicts", "no conflicts found"),
            condition("Established", true, "InitialNamesAccepted", "the initial names have been accepted"),
        ),
        Some((reason, name)) => (
            condition("NamesAccepted", false, reason, &format!("{name:?} is already in use")),
            condition("Established", false, "NotAccepted", "not all names are accepted"),
        ),
    };
    if accepted["status"] == "True" {
        definition.set("status.acceptedNames", definition.at("spec.names").clone());
    }
    definition.set_condition(accepted, now);
    if !is_established(definition) {
        definition.set_condition(established, now);
    }
}

/// Each name that must be unique in its group, with the reason to give if it is not.
fn claimed(names: &Value) -> Vec<(&'static str, &str)> {
    let single = [
        ("PluralConflict", "plural"),
        ("SingularConflict", "singular"),
        ("KindConflict", "kind"),
        ("ListKindConflict", "listKind"),
    ];
    let short = names.texts("shortNames").into_iter().map(|name| ("ShortNamesConflict", name));
    single
        .into_iter()
        .map(|(reason, path)| (reason, names.text(path)))
        .chain(short)
        .filter(|(_, name)| !name.is_empty())
        .collect()
}

fn default(definition: &mut Value) {
    let spec = definition.slot("spec");
    let kind = spec.shown("names.kind");
    if !kind.is_empty() {
        spec.fill("names.singular", kind.to_lowercase());
        spec.fill("names.listKind", format!("{kind}List"));
    }
    spec.fill("conversion.strategy", "None");
    spec.at_mut("conversion.webhook.clientConfig.service").into_iter().for_each(|service| service.fill("port", 443));
}

fn record_storage_version(definition: &mut Value) {
    if let Some(version) = definition.items("spec.versions").iter().find(|version| version.flag("storage")) {
        definition.include("status.storedVersions", version.shown("name"));
    }
}

fn delete(definition: &mut Value, now: Timestamp) {
    definition.include("metadata.finalizers", CLEANUP_FINALIZER);
    let (reason, message) = (
        "InstanceDeletionPending",
        "CustomResourceDefinition marked for deletion; CustomResource deletion will begin soon",
    );
    definition
        .set_condition(json!({"type": "Terminating", "status": "True", "reason": reason, "message": message}), now);
}

fn validate(definition: &Field) {
    let spec = definition.field("spec");
    if definition.name() != format!("{}.{}", spec.text("names.plural"), spec.text("group")) {
        definition.field("metadata.name").invalid(r#"must be spec.names.plural+"."+spec.group"#);
    }
    group(definition);
    spec.field("scope").require_one_of(&["Cluster", "Namespaced"]);
    validate_names(&spec.field("names"));
    spec.field("versions").unique_by("name");
    for version in spec.each("versions") {
        version.field("name").shaped(names::dns_1035_label);

        validate_version(&version);
    }
    if spec.items("versions").iter().filter(|version| version.flag("storage")).count() != 1 {
        let names: Vec<_> = spec.items("versions").iter().map(|version| version.text("name")).collect();
        spec.field("versions").invalid_as(names, "must have exactly one version marked as storage version");
    }
    if spec.flag("preserveUnknownFields") {
        let detail =
            "cannot set to true, set x-kubernetes-preserve-unknown-fields to true in spec.versions[*].schema instead";
        spec.field("preserveUnknownFields").invalid(detail);
    }
    conversion(&spec.field("conversion"));
    if is_established(definition.before()) {
        spec.field("scope").immutable();
        spec.field("names.kind").immutable();
    }
    stored_versions(definition);
}

fn group(definition: &Field) {
    let group = definition.field("spec.group");
    group.require_shaped(names::dns_subdomain);
    if !group.is_empty() && !group.str().contains('.') {
        group.invalid("should be a domain with at least one dot");
    }
    if crate::find(group.str(), definition.text("spec.names.plural")).is_some() {
        definition.field("metadata.name").invalid("is the name of a built-in resource");
    }
    let within = |domain| group.str().strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    if (within("k8s.io") || within("kubernetes.io")) && definition.annotation(APPROVAL).is_none() {
        let detail = format!("protected groups must have approval annotation {APPROVAL:?}");
        definition.field("metadata.annotations").key(APPROVAL).required(detail);
    }
}

fn conversion(conversion: &Field) {
    conversion.field("strategy").one_of(&["None", "Webhook"]);
    if conversion.text("strategy") == "Webhook" {
        webhook::client_config(&conversion.field("webhook.clientConfig"));
        webhook::review_versions(&conversion.field("webhook.conversionReviewVersions"));
    } else {
        conversion.field("webhook.clientConfig").forbid("should not be set when strategy is not set to Webhook");
    }
}

fn validate_names(names: &Field) {
    names.field("plural").require_shaped(names::dns_1035_label);
    names.field("singular").require_shaped(names::dns_1035_label);
    for kind in [names.field("kind"), names.field("listKind")] {
        kind.require_shaped(|kind| names::dns_1035_label(&kind.to_ascii_lowercase()));
    }
    if names.has("listKind") && names.at("listKind") == names.at("kind") {
        names.field("listKind").invalid("kind and listKind may not be the same");
    }
    names.each("shortNames").chain(names.each("categories")).for_each(|name| name.shaped(names::dns_1035_label));
}

fn validate_version(version: &Field) {
    if !version.has("schema.openAPIV3Schema") {
        version.field("schema.openAPIV3Schema").required("schemas are required");
    }
    for column in version.each("additionalPrinterColumns") {
        column.field("name").require();
        column.field("type").require_one_of(&["boolean", "date", "integer", "number", "string"]);
        let path = column.field("jsonPath");
        if path.require() && !path.str().starts_with('.') {
            path.invalid("must be a simple json path starting with .");
        } else if let Err(fault) = path.str().parse::<JsonPath>() {
            path.invalid(fault);
        }
    }
    if let Some(scale) = version.present("subresources.scale") {
        path_under(&scale.field("specReplicasPath"), &[".spec"]);
        path_under(&scale.field("statusReplicasPath"), &[".status"]);
        scale.filled("labelSelectorPath").iter().for_each(|path| path_under(path, &[".spec", ".status"]));
    }
    version.field("selectableFields").at_most_items(MAX_SELECTABLE_FIELDS);
    version.field("selectableFields").unique_by("jsonPath");
    for selectable in version.each("selectableFields") {
        let path = selectable.field("jsonPath");
        let steps = path.str().split('.').skip(1);
        let schema = steps.fold(version.at("schema.openAPIV3Schema"), |schema, step| &schema["properties"][step]);
        if path.require() && !matches!(schema.text("type"), "string" | "boolean" | "integer") {
            path.invalid("must point to a field of type string, boolean or integer");
        }
    }
}

fn path_under(path: &Field, roots: &[&str]) {
    let is_under = |root: &&str| path.str().strip_prefix(root).is_some_and(|rest| rest.starts_with('.'));
    if path.require() && !roots.iter().any(is_under) {
        path.invalid(format_args!("should be a json path under {}", roots.join(" or ")));
    }
}

/// A version that objects may still be stored in cannot be dropped.
fn stored_versions(definition: &Field) {
    let versions = definition.by_name("spec.versions");
    for stored in definition.each("status.storedVersions") {
        if !versions.contains_key(stored.str()) {
            stored.invalid("missing from spec.versions; objects may still be stored in this version");
        }
    }
}
