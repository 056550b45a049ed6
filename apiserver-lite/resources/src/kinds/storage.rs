//! The `storage.k8s.io` group.

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::{Value, json};

use super::limits::amount;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::Rules;
use crate::table::{AGE, CREATED_AT, NAME, NONE, Row, UNSET, computed, counted, flag, text};

pub(crate) static CLASS: Rules = Rules {
    default: |class| {
        class.fill("reclaimPolicy", "Delete");
        class.fill("volumeBindingMode", "Immediate");
    },
    validate: validate_class,
    columns: &[
        NAME.showing(class_name),
        text("Provisioner", "provisioner"),
        text("ReclaimPolicy", "reclaimPolicy"),
        text("VolumeBindingMode", "volumeBindingMode"),
        flag("AllowVolumeExpansion", "allowVolumeExpansion").typed("string"),
        AGE,
    ],
    ..Rules::PLAIN
};

pub(crate) static ATTRIBUTES_CLASS: Rules = Rules {
    validate: |class| {
        class.field("driverName").require_shaped(driver_name);
        class.field("parameters").require();
        frozen(class, &["driverName", "parameters"]);
    },
    columns: &[text("DriverName", "driverName"), AGE],
    ..Rules::PLAIN
};

pub(crate) static DRIVER: Rules = Rules {
    default: default_driver,
    validate: |driver| {
        let spec = driver.field("spec");
        spec.field("fsGroupPolicy").one_of(&["File", "None", "ReadWriteOnceWithFSType"]);
        spec.each("volumeLifecycleModes").for_each(|mode| mode.one_of(&["Persistent", "Ephemeral"]));
        spec.field("tokenRequests").unique_by("audience");
        spec.field("attachRequired").immutable();
        spec.field("volumeLifecycleModes").immutable();
    },
    columns: &[
        flag("AttachRequired", "spec.attachRequired"),
        flag("PodInfoOnMount", "spec.podInfoOnMount"),
        flag("StorageCapacity", "spec.storageCapacity"),
        computed("TokenRequests", |row| row.joined("spec.tokenRequests", "audience")).or(UNSET),
        flag("RequiresRepublish", "spec.requiresRepublish"),
        computed("Modes", |row| row.texts("spec.volumeLifecycleModes").iter().join(",")).or(NONE),
        AGE,
    ],
    ..Rules::PLAIN
};

pub(crate) static CSI_NODE: Rules = Rules {
    validate: |node| node_drivers(&node.field("spec.drivers")),
    columns: &[counted("Drivers", |row| row.items("spec.drivers").len().into()), AGE],
    ..Rules::PLAIN
};

pub(crate) static CAPACITY: Rules = Rules {
    validate: |capacity| {
        capacity.field("storageClassName").shaped(names::dns_subdomain);
        metadata::label_selector(&capacity.field("nodeTopology"));
        amount(&capacity.field("capacity"), "storage");
        capacity.field("storageClassName").immutable();
        capacity.field("nodeTopology").immutable();
    },
    columns: &[CREATED_AT],
    ..Rules::PLAIN
};

pub(crate) static ATTACHMENT: Rules = Rules {
    complete_status: |status| status.fill("attached", false),
    validate: |attachment| {
        attachment.field("spec.attacher").require_shaped(driver_name);
        attachment.field("spec.source").require();
        attachment.field("spec.source.persistentVolumeName").shaped_if_set(names::dns_subdomain);
        attachment.field("spec.nodeName").shaped(names::dns_subdomain);
        attachment.field("spec").immutable();
    },
    columns: &[
        text("Attacher", "spec.attacher"),
        text("PV", "spec.source.persistentVolumeName"),
        text("Node", "spec.nodeName"),
        flag("Attached", "status.attached"),
        AGE,
    ],
    ..Rules::PLAIN
};

pub(super) fn driver_name(name: &str) -> Vec<String> {
    names::dns_subdomain(&name.to_ascii_lowercase())
}

fn default_driver(driver: &mut Value) {
    let spec = driver.slot("spec");
    spec.fill("attachRequired", true);
    ["podInfoOnMount", "storageCapacity", "requiresRepublish", "seLinuxMount"]
        .iter()
        .for_each(|off| spec.fill(off, false));
    spec.fill("fsGroupPolicy", "ReadWriteOnceWithFSType");
    spec.fill("volumeLifecycleModes", json!(["Persistent"]));
}

fn node_drivers(drivers: &Field) {
    drivers.unique_by("name");
    let earlier = drivers.before().by_name("");
    for driver in drivers.each("") {
        driver.field("name").require_shaped(driver_name);
        driver.field("nodeID").require();
        driver.non_negative(&["allocatable.count"]);
        if earlier.get(driver.text("name")).is_some_and(|old| old["nodeID"] != *driver.at("nodeID")) {
            drivers.invalid_as(driver.value.clone(), "field is immutable");
        }
    }
}

/// Volumes that exist were made with these values.
fn frozen(class: &Field, paths: &[&str]) {
    for path in paths.iter().filter(|path| class.field(path).is_changed()) {
        class.field(path).forbidden(format_args!("updates to {path} are forbidden."));
    }
}

fn validate_class(class: &Field) {
    class.field("provisioner").require_shaped(|name| names::qualified_name(&name.to_ascii_lowercase()));
    class.field("reclaimPolicy").one_of(&["Delete", "Retain"]);
    class.field("volumeBindingMode").one_of(&["Immediate", "WaitForFirstConsumer"]);
    for term in class.each("allowedTopologies") {
        term.field("matchLabelExpressions").unique_by("key");
        for expression in term.each("matchLabelExpressions") {
            expression.field("key").shaped(names::qualified_name);
            expression.field("values").require();
            expression.field("values").unique_by("");
        }
    }
    frozen(class, &["parameters", "provisioner", "reclaimPolicy"]);
    class.field("volumeBindingMode").immutable();
}

fn class_name(class: &Row) -> String {
    if is_default_class(class) { format!("{} (default)", class.name()) } else { class.name().into() }
}

pub(crate) fn is_default_class(class: &Value) -> bool {
    let marks = ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];
    marks.iter().any(|mark| class.annotation(mark) == Some("true"))
}
