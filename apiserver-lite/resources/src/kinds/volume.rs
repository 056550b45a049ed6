//! PersistentVolumes and the claims on them.

use itertools::Itertools;
use jiff::Timestamp;
use keelson_conventions::{Quantity, names};
use serde_json::Value;

use super::limits::amounts;
use super::pod::placement::node_selector;
use super::pod::round_amounts;
use super::pod::volumes::no_backsteps;
use crate::check::Field;
use crate::json::{Json, JsonMut, timestamp};
use crate::metadata;
use crate::rules::Rules;
use crate::table::{AGE, Printer, Row, UNSET, computed, text};

/// How a class was named before it had a field.
pub(crate) const LEGACY_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const SIZE: &str = "resources.requests.storage";
const ACCESS_MODES: [(&str, &str); 4] =
    [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];
/// The fields of a PersistentVolume's spec that are not its source.
#[rustfmt::skip]
const NOT_SOURCES: [&str; 9] = [
    "accessModes", "capacity", "claimRef", "mountOptions", "nodeAffinity", "persistentVolumeReclaimPolicy",
    "storageClassName", "volumeAttributesClassName", "volumeMode",
];

const STATUS: Printer =
    computed("Status", |row| if row.is_deleting() { "Terminating".into() } else { row.shown("status.phase") });
const CLASS: Printer = computed("StorageClass", |row| class_of(row).into());
const ATTRIBUTES_CLASS: Printer = text("VolumeAttributesClass", "spec.volumeAttributesClassName").or(UNSET);
const MODE: Printer = text("VolumeMode", "spec.volumeMode").or(UNSET).wide();

pub(crate) static CLAIM: Rules = Rules {
    default: default_claim,
    complete_status: |status| status.fill("phase", "Pending"),
    create: |claim, _, _| pair_data_sources(claim),
    update: |claim, _| pair_data_sources(claim),
    validate: validate_claim,
    validate_part: |claim, _| amounts(&claim.field("status.capacity")),
    columns: &[
        STATUS,
        text("Volume", "spec.volumeName"),
        computed("Capacity", |row| if row.lacks("spec.volumeName") { String::new() } else { capacity(row, "status") }),
        computed("Access Modes", |row| access_modes(row, "status.accessModes")),
        CLASS,
        ATTRIBUTES_CLASS,
        AGE,
        MODE,
    ],
    ..Rules::PLAIN
};

pub(crate) static VOLUME: Rules = Rules {
    default: |volume| {
        let spec = volume.slot("spec");
        spec.fill("persistentVolumeReclaimPolicy", "Retain");
        spec.fill("volumeMode", "Filesystem");
        round_amounts(spec, "capacity");
        default_source(spec);
    },
    complete_status: |status| status.fill("phase", "Pending"),
    create: |volume, _, now| time_phase(volume, &Value::Null, now),
    update: |volume, update| time_phase(volume, update.old, update.now),
    validate: |volume| volume_spec(&volume.field("spec")),
    columns: &[
        computed("Capacity", |row| capacity(row, "spec")),
        computed("Access Modes", |row| access_modes(row, "spec.accessModes")),
        text("Reclaim Policy", "spec.persistentVolumeReclaimPolicy"),
        STATUS,
        computed("Claim", |row| {
            ["namespace", "name"].iter().filter_map(|part| row.at("spec.claimRef")[part].as_str()).join("/")
        }),
        CLASS,
        ATTRIBUTES_CLASS,
        text("Reason", "status.reason"),
        AGE,
        MODE,
    ],
    ..Rules::PLAIN
};

/// The storage class of a volume or a claim.
pub(crate) fn class_of(object: &Value) -> &str {
    object.annotation(LEGACY_CLASS).unwrap_or(object.text("spec.storageClassName"))
}

pub(super) fn default_claim(claim: &mut Value) {
    default_claim_spec(claim);
    claim.fill("status.phase", "Pending");
}

pub(super) fn default_claim_spec(claim: &mut Value) {
    claim.fill("spec.volumeMode", "Filesystem");
    round_amounts(claim, "spec.resources.requests");
    round_amounts(claim, "spec.resources.limits");
}

/// The defaults of the sources that a pod's volume and a PersistentVolume have in common.
pub(super) fn default_source(holder: &mut Value) {
    let defaults = [
        ("hostPath", "type", ""),
        ("iscsi", "iscsiInterface", "default"),
        ("rbd", "pool", "rbd"),
        ("rbd", "user", "admin"),
        ("rbd", "keyring", "/etc/ceph/keyring"),
    ];
    for (source, field, value) in defaults {
        holder.at_mut(source).into_iter().for_each(|source| source.fill(field, value));
    }
}

pub(super) fn shared_source(source: &Field, kind: &str) {
    match kind {
        "hostPath" | "local" => {
            source.field("path").require();
            no_backsteps(&source.field("path"));
            let types =
                ["", "BlockDevice", "CharDevice", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket"];
            source.field("type").one_of(&types);
        }
        "nfs" => {
            source.require_all(&["server", "path"]);
            if !source.text("path").starts_with('/') {
                source.field("path").invalid("must be an absolute path");
            }
        }
        "csi" => source.field("driver").require_shaped(super::storage::driver_name),
        "iscsi" => source.require_all(&["targetPortal", "iqn"]),
        _ => {}
    }
}

/// `dataSourceRef` widened `dataSource`, which alone can name only a claim or a snapshot.
fn pair_data_sources(claim: &mut Value) {
    let source = (claim.text("spec.dataSource.apiGroup"), claim.text("spec.dataSource.kind"));
    let is_known = matches!(source, ("", "PersistentVolumeClaim") | ("snapshot.storage.k8s.io", "VolumeSnapshot"));
    if !is_known && !claim.has("spec.dataSourceRef") {
        claim.remove("spec.dataSource");
    }
    claim.fill("spec.dataSourceRef", claim.at("spec.dataSource").clone());
    if claim.lacks("spec.dataSourceRef.namespace") {
        claim.fill("spec.dataSource", claim.at("spec.dataSourceRef").clone());
    }
}

fn time_phase(volume: &mut Value, old: &Value, now: Timestamp) {
    const TIME: &str = "status.lastPhaseTransitionTime";
    volume.fill(TIME, old.at(TIME).clone());
    if old.is_null() || volume.at("status.phase") != old.at("status.phase") && volume.at(TIME) == old.at(TIME) {
        volume.set(TIME, timestamp(now));
    }
}

/// What a volume offers and a claim asks for alike.
fn terms(spec: &Field, size: &Field) {
    let modes = spec.field("accessModes");
    if modes.is_empty() {
        modes.required("at least 1 access mode is required");
    }
    for mode in modes.items("") {
        modes.showing(mode).one_of(&["ReadOnlyMany", "ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod"]);
    }
    if modes.lists("", "ReadWriteOncePod") && modes.items("").iter().any(|mode| mode != "ReadWriteOncePod") {
        modes.forbidden("may not use ReadWriteOncePod with other access modes");
    }
    if size.require() && size.quantity("").unwrap_or_default() <= Quantity::ZERO {
        size.invalid("must be greater than zero");
    }
    spec.field("storageClassName").shaped_if_set(names::dns_subdomain);
    spec.field("volumeAttributesClassName").shaped_if_set(names::dns_subdomain);
    spec.field("volumeMode").one_of(&["Block", "Filesystem"]);
}

pub(super) fn claim_spec(spec: &Field) {
    terms(spec, &spec.field("resources").key("storage").showing(spec.at(SIZE)));
    metadata::label_selector(&spec.field("selector"));
    for source in ["dataSource", "dataSourceRef"].iter().filter_map(|path| spec.present(path)) {
        source.require_all(&["name", "kind"]);
    }
}

fn validate_claim(claim: &Field) {
    let spec = claim.field("spec");
    claim_spec(&spec);
    if !spec.is_changed() {
        return;
    }
    let (old, mut rest) = (spec.before(), spec.value.clone());
    let bound = claim.text("status.phase") == "Bound";
    let open = [
        ("volumeName", old.lacks("volumeName")),
        ("storageClassName", !old.has("storageClassName")),
        (SIZE, bound),
        ("volumeAttributesClassName", bound),
    ];
    open.iter().filter(|(_, may_change)| *may_change).for_each(|(path, _)| rest.copy(path, old));
    if rest != *old {
        spec.forbidden(
            "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
        );
    }
    if spec.quantity(SIZE) < old.quantity(SIZE) && spec.quantity(SIZE) <= claim.quantity("status.capacity.storage") {
        spec.field(SIZE).forbidden("field can not be less than status.capacity");
    }
}

fn volume_spec(spec: &Field) {
    let capacity = spec.field("capacity");
    terms(spec, &if capacity.is_empty() { capacity } else { capacity.key("storage") });
    spec.field("persistentVolumeReclaimPolicy").one_of(&["Delete", "Recycle", "Retain"]);
    let affinity = spec.field("nodeAffinity");
    match affinity.present("required") {
        Some(required) => node_selector(&required),
        None if affinity.is_set() => affinity.field("required").required("must specify required node constraints"),
        None if spec.has("local") => affinity.required("Local volume requires node affinity"),
        None => {}
    }
    let kinds =
        spec.entries("").into_iter().map(|(kind, _)| kind).filter(|kind| !NOT_SOURCES.contains(kind)).collect_vec();
    let Some(kind) = spec.choice(&kinds, "volume type") else { return spec.required("must specify a volume type") };
    shared_source(&spec.field(kind), kind);
    if kind == "csi" {
        spec.field("csi.volumeHandle").require();
    }
    if spec.field(kind).is_changed() {
        spec.field("persistentvolumesource").forbidden("spec.persistentvolumesource is immutable after creation");
    }
    spec.field("volumeMode").immutable();
    if !affinity.before().is_null() {
        affinity.immutable();
    }
}

fn capacity(row: &Row, holder: &str) -> String {
    row.at(holder).quantity("capacity.storage").unwrap_or_default().to_string()
}

fn access_modes(row: &Row, path: &str) -> String {
    ACCESS_MODES.iter().filter(|(mode, _)| row.lists(path, mode)).map(|(_, short)| short).join(",")
}
