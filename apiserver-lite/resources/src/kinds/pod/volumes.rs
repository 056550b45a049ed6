//! Validation of a pod's volumes and of its containers' mounts.

use std::collections::{HashMap, HashSet};

use keelson_conventions::names;
use serde_json::Value;

use super::{container, requirements};
use crate::check::Field;
use crate::json::Json;
use crate::kinds::volume;
use crate::metadata;

const MIN_TOKEN_SECONDS: i64 = 600;
const MAX_TOKEN_SECONDS: i64 = 1 << 32;
const FILE_FIELDS: [&str; 5] =
    ["metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid"];

pub(super) fn validate(spec: &Field) {
    let mut seen = HashSet::new();
    for volume in spec.each("volumes") {
        let kinds: Vec<_> =
            volume.entries("").into_iter().map(|(kind, _)| kind).filter(|kind| *kind != "name").collect();
        match volume.choice(&kinds, "volume type") {
            Some(kind) => source(&volume.field(kind), kind),
            None => volume.required("must specify a volume type"),
        }
        volume.field("name").require_shaped(names::dns_label);
        volume.field("name").unique(&mut seen);
    }
}

fn source(source: &Field, kind: &str) {
    match kind {
        "emptyDir" if source.quantity("sizeLimit").is_some_and(|limit| limit.is_negative()) => {
            source.field("sizeLimit").forbidden("SizeLimit field must be a valid resource quantity");
        }
        "secret" | "configMap" => {
            source.field(if kind == "secret" { "secretName" } else { "name" }).require();
            file_mode(&source.field("defaultMode"));
            keyed_files(source);
        }
        "downwardAPI" => {
            file_mode(&source.field("defaultMode"));
            downward_files(source);
        }
        "projected" => projected(source),
        "persistentVolumeClaim" => source.require_all(&["claimName"]),
        "ephemeral" => {
            let template = source.field("volumeClaimTemplate");
            if template.require() {
                metadata::labels(&template.field("metadata.labels"));
                metadata::annotations(&template.field("metadata.annotations"));
                volume::claim_spec(&template.field("spec"));
            }
        }
        "image" => {
            source.field("reference").require();
            source.field("pullPolicy").one_of(&["Always", "IfNotPresent", "Never"]);
        }
        _ => volume::shared_source(source, kind),
    }
}

fn projected(volume: &Field) {
    file_mode(&volume.field("defaultMode"));
    let mut paths = HashSet::new();
    for source in volume.each("sources") {
        if source.entries("").len() > 1 {
            source.forbidden("may not specify more than 1 volume type per source");
        }
        for keyed in ["secret", "configMap"].iter().filter_map(|kind| source.present(kind)) {
            keyed.field("name").require();
            keyed_files(&keyed);
        }
        downward_files(&source.field("downwardAPI"));
        if let Some(token) = source.present("serviceAccountToken") {
            let seconds = token.field("expirationSeconds");
            if seconds.int("") < MIN_TOKEN_SECONDS {
                seconds.invalid("may not specify a duration less than 10 minutes");
            } else if seconds.int("") > MAX_TOKEN_SECONDS {
                seconds.invalid("may not specify a duration larger than 2^32 seconds");
            }
            file(&volume.showing(token.value));
        }
        for (_, files) in source.value.entries("") {
            if files.items("items").iter().any(|item| !paths.insert(item.text("path"))) {
                volume.invalid_as(files.text("name"), "conflicting duplicate paths");
            }
        }
    }
}

fn keyed_files(source: &Field) {
    for item in source.each("items") {
        item.field("key").require();
        file(&item);
    }
}

fn downward_files(source: &Field) {
    for item in source.each("items") {
        let item = source.showing(item.value);
        file(&item);
        match (item.present("fieldRef"), item.present("resourceFieldRef")) {
            (Some(_), Some(_)) => {
                item.invalid_as("resource", "fieldRef and resourceFieldRef can not be specified simultaneously")
            }
            (Some(reference), None) => container::field_reference(&reference, &FILE_FIELDS),
            (None, Some(reference)) => {
                reference.field("containerName").require();
                requirements::field_reference(&reference);
            }
            (None, None) => item.required("one of fieldRef and resourceFieldRef is required"),
        }
    }
}

/// A file that the kubelet writes. Names that start with two dots are its own, for swapping versions.
fn file(item: &Field) {
    let path = item.field("path");
    path.require();
    descending_path(&path);
    if path.str().starts_with("..") && !path.str().starts_with("../") {
        path.invalid("must not start with '..'");
    }
    file_mode(&item.field("mode"));
}

fn file_mode(mode: &Field) {
    if !(0..=0o777).contains(&mode.int("")) {
        mode.invalid("must be a number between 0 and 0777 (octal), both inclusive");
    }
}

/// A path that cannot leave the folder that it is relative to.
pub(super) fn descending_path(path: &Field) {
    if path.str().starts_with('/') {
        path.invalid("must be a relative path");
    }
    no_backsteps(path);
}

pub(crate) fn no_backsteps(path: &Field) {
    if path.str().split('/').any(|step| step == "..") {
        path.invalid("must not contain '..'");
    }
}

pub(super) fn mounts(container: &Field, volumes: &HashMap<&str, &Value>) {
    let mut paths = HashSet::new();
    let mut attach = |entry: &Field, path: &str| {
        let (name, path) = (entry.field("name"), entry.field(path));
        name.require();
        let volume = volumes.get(name.str()).copied();
        if volume.is_none() {
            name.not_found();
        }
        if path.require() && !paths.insert(path.shown("")) {
            path.invalid("must be unique");
        }
        volume
    };
    for mount in container.each("volumeMounts") {
        attach(&mount, "mountPath");
    }
    for mount in container.each_unnumbered("volumeMounts") {
        mount_options(&mount, container.flag("securityContext.privileged"));
    }
    for device in container.each("volumeDevices") {
        if attach(&device, "devicePath").is_some_and(|it| !it.has("persistentVolumeClaim") && !it.has("ephemeral")) {
            device
                .field("name")
                .invalid("can only use volume source type of PersistentVolumeClaim or Ephemeral for block mode");
        }
        no_backsteps(&device.field("devicePath"));
    }
}

fn mount_options(mount: &Field, privileged: bool) {
    descending_path(&mount.field("subPath"));
    descending_path(&mount.field("subPathExpr"));
    if !mount.lacks("subPath") && !mount.lacks("subPathExpr") {
        mount.field("subPathExpr").invalid("subPathExpr and subPath are mutually exclusive");
    }
    let (propagation, recursive) = (mount.field("mountPropagation"), mount.field("recursiveReadOnly"));
    propagation.one_of(&["Bidirectional", "HostToContainer", "None"]);
    if propagation.str() == "Bidirectional" && !privileged {
        propagation.forbidden("Bidirectional mount propagation is available only to privileged containers");
    }
    recursive.one_of(&["Disabled", "Enabled", "IfPossible"]);
    if matches!(recursive.str(), "Enabled" | "IfPossible") {
        if !mount.flag("readOnly") {
            recursive.forbidden("may only be specified when readOnly is true");
        }
        if !matches!(propagation.str(), "" | "None") {
            recursive.forbidden("may only be specified when mountPropagation is None or not specified");
        }
    }
}
