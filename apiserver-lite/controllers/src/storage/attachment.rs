//! Asks for CSI volumes to be attached to the nodes whose pods need them, and detached from the others.
//!
//! A driver's attacher does the work: this controller makes and deletes its VolumeAttachments, and lists the attached
//! ones in the node's status. A kubelet mounts a volume only while its Node shows it as both attached and in use.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{AttachedVolume, Node, NodeStatus, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::{CSIDriver, VolumeAttachment};
use keelson_conventions::is_terminal;
use ring::digest::{SHA256, digest};
use serde_json::json;

use super::matching::is_reserved_for;
use super::{claim_ref, volume_name};
use crate::conditions::Condition;
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::{after, non_empty};
use crate::{nodes, pods};

pub(crate) const ATTACHMENTS: Controller = Controller {
    names: &["persistentvolume-attach-detach-controller", "attachdetach"],
    component: "attachdetach-controller",
    // Two nodes must not both see a volume as free.
    serial: true,
    wake,
    plan,
};

const CSI_PREFIX: &str = "kubernetes.io/csi/";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// How long a node that is not ready keeps the volumes that it last said were in use.
const UNMOUNT_PATIENCE_SECONDS: i64 = 360;

/// A PersistentVolume that a CSI driver provides.
#[derive(Clone, Copy)]
struct Disk<'a> {
    volume: &'a PersistentVolume,
    driver: &'a str,
    handle: &'a str,
}

impl<'a> Disk<'a> {
    fn named(world: &'a World, name: &str) -> Option<Self> {
        let volume = world.get::<PersistentVolume>("", name)?;
        let source = volume.spec.as_ref()?.csi.as_ref()?;
        Some(Self { volume, driver: &source.driver, handle: &source.volume_handle })
    }

    fn of_claim(world: &'a World, namespace: &str, name: &str) -> Option<Self> {
        let claim = world.get::<PersistentVolumeClaim>(namespace, name)?;
        Self::named(world, volume_name(claim)?).filter(|disk| is_reserved_for(disk.volume, claim))
    }

    /// `None` for an attachment that somebody else has made.
    fn of_attachment(world: &'a World, attachment: &VolumeAttachment) -> Option<Self> {
        let disk = Self::named(world, attachment.spec.source.persistent_volume_name.as_deref()?)?;
        (disk.attachment_to(&attachment.spec.node_name) == attachment.name()).then_some(disk)
    }

    /// Its name in a node's status.
    fn unique_name(self) -> String {
        format!("{CSI_PREFIX}{}^{}", self.driver, self.handle)
    }

    fn attachment_to(self, node: &str) -> String {
        attachment_name(self.driver, self.handle, node)
    }

    fn needs_attaching(self, world: &World) -> bool {
        world.get::<CSIDriver>("", self.driver).is_none_or(|driver| driver.spec.attach_required != Some(false))
    }

    fn is_shareable(self) -> bool {
        self.volume.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten()).any(|mode| mode.ends_with("Many"))
    }
}

/// The kubelet works out the same name.
fn attachment_name(driver: &str, handle: &str, node: &str) -> String {
    format!("csi-{}", hex::encode(digest(&SHA256, [handle, driver, node].concat().as_bytes())))
}

/// Whether it was made here, for a PersistentVolume that has been deleted since.
fn is_orphan(world: &World, attachment: &VolumeAttachment) -> bool {
    let hash = attachment.name().strip_prefix("csi-").and_then(|hash| hex::decode(hash).ok());
    let volume = attachment.spec.source.persistent_volume_name.as_deref();
    hash.is_some_and(|hash| hash.len() == SHA256.output_len())
        && volume.is_some_and(|name| world.get::<PersistentVolume>("", name).is_none())
}

fn node_key(name: &str) -> Key {
    Key::of::<Node>("", name)
}

fn nodes_of_claim<'a>(world: &'a World, namespace: &str, name: &str) -> impl Iterator<Item = Key> + use<'a> {
    world.find::<Pod>(Term::UsesClaim(namespace, name)).filter_map(pods::node_name).map(node_key)
}

/// The nodes that want a volume or have it.
fn nodes_of_volume(world: &World, volume: &PersistentVolume, keys: &mut Vec<Key>) {
    if let Some((namespace, name)) = claim_ref(volume).and_then(|it| it.namespace.as_ref().zip(it.name.as_ref())) {
        keys.extend(nodes_of_claim(world, namespace, name));
    }
    keys.extend(world.find::<VolumeAttachment>(Term::Attaches(volume.name())).map(|it| node_key(&it.spec.node_name)));
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if let Some(pod) = change.of::<Pod>().filter(|pod| pod.alters(|pod| (pods::node_name(pod), is_terminal(pod)))) {
        keys.extend(pods::claim_names(pod.object).next().and(pods::node_name(pod.object)).map(node_key));
    } else if let Some(claim) = change.of::<PersistentVolumeClaim>().filter(|claim| claim.alters(volume_name)) {
        keys.extend(nodes_of_claim(world, claim.object.namespace(), claim.object.name()));
    } else if let Some(volume) = change.of::<PersistentVolume>() {
        nodes_of_volume(world, volume.object, keys);
    } else if let Some(attachment) = change.of::<VolumeAttachment>().map(|changed| changed.object) {
        keys.push(node_key(&attachment.spec.node_name));
        Disk::of_attachment(world, attachment).into_iter().for_each(|disk| nodes_of_volume(world, disk.volume, keys));
    } else if change.of::<CSIDriver>().is_some_and(|driver| driver.alters(|it| it.spec.attach_required)) {
        keys.extend(world.all::<Node>().map(Object::key));
    } else if let Some(node) = change.of::<Node>() {
        let alters_volumes = node.alters(|it| it.status.as_ref().map(|it| (&it.volumes_in_use, &it.volumes_attached)));
        if alters_volumes || node.alters(|it| (nodes::is_ready(it), is_out_of_service(it))) {
            keys.push(node.object.key());
        }
    }
}

fn is_out_of_service(node: &Node) -> bool {
    nodes::taints(node).iter().any(|taint| taint.key == OUT_OF_SERVICE)
}

/// The volumes that the node's pods need, with those pods, by the name of their attachment.
fn wanted<'a>(world: &'a World, node: &str) -> BTreeMap<String, (Disk<'a>, Vec<&'a Pod>)> {
    let mut wanted = BTreeMap::new();
    for pod in world.find::<Pod>(Term::OnNode(node)).filter(|pod| !is_terminal(pod)) {
        let disks = pods::claim_names(pod).filter_map(|claim| Disk::of_claim(world, pod.namespace(), &claim));
        for disk in disks.filter(|disk| disk.needs_attaching(world)) {
            wanted.entry(disk.attachment_to(node)).or_insert((disk, Vec::new())).1.push(pod);
        }
    }
    wanted
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let (world, name, node) = (pass.world, pass.key.name.as_str(), pass.object::<Node>());
    let mut missing = node.map(|_| wanted(world, name)).unwrap_or_default();
    let (mut attached, mut detachments) = (Vec::new(), Vec::new());
    for attachment in world.find::<VolumeAttachment>(Term::OnNode(name)) {
        let (disk, users) = missing.remove(attachment.name()).unzip();
        let (disk, users) = (disk.or_else(|| Disk::of_attachment(world, attachment)), users.unwrap_or_default());
        if attachment.is_deleting() || disk.is_none() && !is_orphan(world, attachment) {
            continue;
        }
        if users.is_empty() && node.is_none_or(|node| has_let_go(pass, node, attachment, plan)) {
            detachments.push(Step::delete(attachment));
            continue;
        }
        let Some(disk) = disk else { continue };
        let status = attachment.status.clone().unwrap_or_default();
        let subject = format!("for volume {:?}", disk.volume.name());
        if status.attached {
            if !node.is_some_and(|node| listed(node).any(|it| it.name == disk.unique_name())) {
                let message = format!("AttachVolume.Attach succeeded {subject} ");
                users.iter().for_each(|pod| plan.normal(*pod, "SuccessfulAttachVolume", &message));
            }
            attached.push(disk.unique_name());
        } else if let Some(why) = status.attach_error.and_then(|error| error.message) {
            let message = format!("AttachVolume.Attach failed {subject} : {why}");
            users.iter().for_each(|pod| plan.warning(*pod, "FailedAttachVolume", &message));
        }
    }
    // This write fails if the kubelet has claimed a volume since we looked, and then nothing is detached.
    plan.extend(node.and_then(|node| list(node, attached)));
    plan.extend(detachments);
    missing.into_values().for_each(|(disk, users)| attach(world, disk, name, &users, plan));
}

/// A node that is ready is never overruled: its pods may still be writing.
fn has_let_go(pass: &Pass, node: &Node, attachment: &VolumeAttachment, plan: &mut Plan) -> bool {
    let in_use = node.status.iter().flat_map(|status| status.volumes_in_use.iter().flatten());
    let mut in_use = in_use.filter_map(|name| name.strip_prefix(CSI_PREFIX)?.split_once('^'));
    if !in_use.any(|(driver, handle)| attachment_name(driver, handle, node.name()) == attachment.name())
        || is_out_of_service(node)
    {
        return true;
    }
    let lost = nodes::condition(node, "Ready").filter(|ready| !ready.is_true()).and_then(Condition::since);
    let Some(deadline) = lost.map(|lost| after(lost, UNMOUNT_PATIENCE_SECONDS)) else { return false };
    if pass.now < deadline {
        plan.revisit(deadline);
    }
    pass.now >= deadline
}

fn listed(node: &Node) -> impl Iterator<Item = &AttachedVolume> {
    node.status.iter().flat_map(|status| status.volumes_attached.iter().flatten())
}

fn list(node: &Node, attached: Vec<String>) -> Option<Step> {
    let mut volumes: Vec<_> = listed(node).filter(|it| !it.name.starts_with(CSI_PREFIX)).cloned().collect();
    volumes.extend(attached.into_iter().map(|name| AttachedVolume { name, device_path: String::new() }));
    volumes.sort_by(|a, b| a.name.cmp(&b.name));
    let [old, new] = [listed(node).cloned().collect(), volumes]
        .map(|volumes| NodeStatus { volumes_attached: non_empty(volumes), ..NodeStatus::default() });
    Step::status(node, Some(&old), &new)
}

fn why_taken(world: &World, disk: Disk<'_>, node: &str) -> String {
    let claim = claim_ref(disk.volume).and_then(|it| it.namespace.as_ref().zip(it.name.as_ref()));
    let users = claim.into_iter().flat_map(|(namespace, name)| world.find::<Pod>(Term::UsesClaim(namespace, name)));
    let elsewhere = users.filter(|pod| !is_terminal(pod) && pods::node_name(pod).is_some_and(|other| other != node));
    match elsewhere.map(Object::name).collect::<Vec<_>>().as_slice() {
        [] => "Volume is already exclusively attached to one node and can't be attached to another".into(),
        names => format!("Volume is already used by pod(s) {}", names.join(", ")),
    }
}

fn attach(world: &World, disk: Disk<'_>, node: &str, users: &[&Pod], plan: &mut Plan) {
    let name = disk.volume.name();
    let mut attachments = world.find::<VolumeAttachment>(Term::Attaches(name));
    if !disk.is_shareable() && attachments.any(|other| other.spec.node_name != node) {
        let message = format!("Multi-Attach error for volume {name:?} {}", why_taken(world, disk, node));
        return users.iter().for_each(|pod| plan.warning(*pod, "FailedAttachVolume", &message));
    }
    let spec = json!({"attacher": disk.driver, "nodeName": node, "source": {"persistentVolumeName": name}});
    plan.push(Step::create_as(Key::of::<VolumeAttachment>("", &disk.attachment_to(node)), json!({"spec": spec})));
}
