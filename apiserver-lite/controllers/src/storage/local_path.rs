//! The default storage class: a directory on the node where a claim's first pod lands.

use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::json;

use super::{DEFAULT_CLASS, PROVISIONED_BY, SELECTED_NODE, class_of, reclaim_policy, volume_name, volume_phase};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{controller_key, wake_self};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods;

pub(crate) const LOCAL_PATH: Controller =
    Controller { names: &["local-path-provisioner"], component: "local-path-provisioner", serial: false, wake, plan };

const PROVISIONER: &str = "keelson.dev/local-path";
const CLASS: &str = "local-path";
const HOSTNAME: &str = "kubernetes.io/hostname";
const SYSTEM_NAMESPACE: &str = "kube-system";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<PersistentVolumeClaim>(change, keys);
    wake_self::<PersistentVolume>(change, keys);
    super::wake_on_class(change, world, keys);
    keys.extend(change.of::<Pod>().and_then(|helper| controller_key::<PersistentVolume>(helper.object)));
    // This happens once in each run, so a user who deletes the class is not fought.
    if change.of::<Namespace>().is_some_and(|it| it.old.is_none() && it.object.name() == SYSTEM_NAMESPACE) {
        keys.push(Key::of::<StorageClass>("", CLASS));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(root) = pass.settings.local_path_dir.as_deref().map(|root| root.trim_end_matches('/')) else { return };
    if let Some(claim) = pass.object() {
        provision(pass.world, claim, root, plan);
    } else if let Some(volume) = pass.object() {
        reclaim(pass, volume, root, plan);
    } else if *pass.key == Key::of::<StorageClass>("", CLASS) && pass.object::<StorageClass>().is_none() {
        let class = json!({
            "metadata": {"annotations": {DEFAULT_CLASS: super::default_class(pass.world).is_none().to_string()}},
            "provisioner": PROVISIONER,
            "reclaimPolicy": "Delete",
            "volumeBindingMode": "WaitForFirstConsumer",
        });
        plan.push(Step::create_as(pass.key.clone(), class));
    }
}

fn provision(world: &World, claim: &PersistentVolumeClaim, root: &str, plan: &mut Plan) {
    let class = class_of(claim).and_then(|name| world.get::<StorageClass>("", name));
    let (Some(class), Some(spec)) = (class.filter(|class| class.provisioner == PROVISIONER), &claim.spec) else {
        return;
    };
    let name = format!("pvc-{}", claim.uid());
    if volume_name(claim).is_some() || claim.is_deleting() || world.get::<PersistentVolume>("", &name).is_some() {
        return;
    }
    let unsupported = [
        (class.volume_binding_mode.as_deref() != Some("WaitForFirstConsumer"), "volumeBindingMode Immediate"),
        (spec.volume_mode.as_deref() == Some("Block"), "volumeMode Block"),
        (spec.selector.is_some(), "a selector"),
        (spec.data_source.is_some() || spec.data_source_ref.is_some(), "a data source"),
        (spec.volume_attributes_class_name.is_some(), "a volume attributes class"),
    ];
    if let Some((_, feature)) = unsupported.iter().find(|(is_asked, _)| *is_asked) {
        return plan.warning(claim, "ProvisioningFailed", format!("{PROVISIONER} does not support {feature}"));
    }
    let Some(node_name) = claim.annotation(SELECTED_NODE) else { return };
    let Some(node) = world.get::<Node>("", node_name) else {
        // Removing the annotation asks the scheduler to choose again.
        return plan
            .push(Step::patch(claim, json!({"metadata": {"annotations": {SELECTED_NODE: null}}})).if_unchanged(claim));
    };
    let here = json!({"key": HOSTNAME, "operator": "In", "values": [node.label(HOSTNAME).unwrap_or(node_name)]});
    let volume = json!({
        "metadata": {"annotations": {PROVISIONED_BY: PROVISIONER, SELECTED_NODE: node_name}},
        "spec": {
            "accessModes": spec.access_modes,
            "capacity": spec.resources.as_ref().map(|resources| &resources.requests),
            "claimRef": claim.reference(),
            "hostPath": {"path": format!("{root}/{name}"), "type": "DirectoryOrCreate"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            "persistentVolumeReclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Delete"),
            "storageClassName": class.name(),
        },
    });
    let step = Step::create_as(Key::of::<PersistentVolume>("", &name), volume);
    let step = step.announce(claim, "ProvisioningSucceeded", format!("Successfully provisioned volume {name}"));
    plan.push(step.or_warn(claim, "ProvisioningFailed", ""));
}

fn reclaim(pass: &Pass, volume: &PersistentVolume, root: &str, plan: &mut Plan) {
    let is_due = volume.annotation(PROVISIONED_BY) == Some(PROVISIONER)
        && (volume_phase(volume), reclaim_policy(volume)) == (Some("Released"), "Delete");
    if !is_due || volume.is_deleting() {
        return;
    }
    let delete = Step::delete(volume).if_unchanged(volume);
    let Some(node) = volume.annotation(SELECTED_NODE).and_then(|name| pass.world.get::<Node>("", name)) else {
        return plan.push(delete);
    };
    let Some(image) = &pass.settings.local_path_helper_image else {
        let (name, node) = (volume.name(), node.name());
        let message = format!("{root}/{name} stays on {node}: removing it needs --local-path-helper-image");
        return plan.push(delete.alert(volume, "VolumeFilesKept", message));
    };
    let helper = Key::of::<Pod>(SYSTEM_NAMESPACE, &format!("delete-{}", volume.name()));
    match pass.world.get::<Pod>(&helper.namespace, &helper.name).map(|pod| (pod, pods::phase(pod))) {
        Some((_, "Succeeded")) => plan.push(delete),
        Some((pod, "Failed")) if !pod.is_deleting() => plan.push(Step::delete(pod)),
        Some(_) => {}
        None => plan.push(remover(helper, volume, node, root, image).or_warn(volume, "VolumeFailedDelete", "")),
    }
}

/// The directory comes from the volume's name, which holds no slash, and not from its path, which could be anything.
fn remover(key: Key, volume: &PersistentVolume, node: &Node, root: &str, image: &str) -> Step {
    let container = json!({
        "name": "remove",
        "image": image,
        "command": ["rm", "-rf", format!("/volumes/{}", volume.name())],
        "volumeMounts": [{"name": "volumes", "mountPath": "/volumes"}],
    });
    let spec = json!({
        "nodeName": node.name(),
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": false,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [{"name": "volumes", "hostPath": {"path": root, "type": "DirectoryOrCreate"}}],
    });
    Step::create_as(key, json!({"metadata": {"ownerReferences": [volume.as_controller()]}, "spec": spec}))
}
