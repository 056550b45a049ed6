//! What controllers ask about pods, and how they make and remove them.

use std::cmp::Reverse;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodTemplateSpec, Volume};
use keelson_conventions::{is_ready, is_terminal};
use kube::api::ObjectMeta;

use crate::conditions::{self, Condition};
use crate::observe::Object;
use crate::plan::{Pass, Plan, Step};
use crate::values::after;

/// Neither finished nor on its way out.
pub(crate) fn is_active(pod: &Pod) -> bool {
    !is_terminal(pod) && !pod.is_deleting()
}

pub(crate) fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub(crate) fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

pub(crate) fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    conditions::find(&pod.status.as_ref()?.conditions, kind)
}

/// The statuses of init containers, then of the others.
pub(crate) fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses])
        .flatten()
        .flatten()
}

/// The claim behind a volume: the one it names, or the one made for it if it is ephemeral.
pub(crate) fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
    named.or_else(|| volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name(), volume.name)))
}

pub(crate) fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|spec| &spec.volumes).flatten()
}

pub(crate) fn claim_names(pod: &Pod) -> impl Iterator<Item = String> {
    volumes(pod).filter_map(|volume| claim_name(pod, volume))
}

fn ready_since(pod: &Pod) -> Option<Timestamp> {
    condition(pod, "Ready").filter(|ready| ready.is_true())?.since()
}

/// Tells the pods that have been ready for long enough from the others.
#[derive(Clone, Copy)]
pub(crate) struct Availability {
    min_ready_seconds: i32,
    now: Timestamp,
}

impl Availability {
    /// Also asks for a pass when the next of `pods` becomes available, as no event will say so.
    pub(crate) fn new(min_ready_seconds: Option<i32>, pods: &[&Pod], now: Timestamp, plan: &mut Plan) -> Self {
        let this = Self { min_ready_seconds: min_ready_seconds.unwrap_or(0), now };
        let pending = pods.iter().filter_map(|pod| this.available_from(pod)).filter(|time| *time > now);
        pending.for_each(|time| plan.revisit(time));
        this
    }

    pub(crate) fn includes(self, pod: &Pod) -> bool {
        self.available_from(pod).is_some_and(|time| time <= self.now)
    }

    fn available_from(self, pod: &Pod) -> Option<Timestamp> {
        match self.min_ready_seconds {
            0 => is_ready(pod).then_some(Timestamp::MIN),
            seconds => Some(after(ready_since(pod)?, seconds)),
        }
    }
}

/// Sorts first the pod whose loss matters least. `neighbours` is how many of its kin share its node.
pub(crate) fn expendability(pod: &Pod, neighbours: usize) -> impl Ord + use<> {
    let phase = ["Pending", "Unknown"].iter().position(|name| *name == phase(pod)).unwrap_or(2);
    let cost = pod.annotation("controller.kubernetes.io/pod-deletion-cost").and_then(|text| text.parse::<i32>().ok());
    let restarts = container_statuses(pod).map(|status| status.restart_count).max().unwrap_or(0);
    let progress = (node_name(pod).is_some(), phase, is_ready(pod));
    (progress, cost.unwrap_or(0), Reverse((neighbours, ready_since(pod), restarts, pod.created())))
}

/// A new pod of `owner`, named with `prefix` and a random suffix.
pub(crate) fn from_template(pass: &Pass, owner: &dyn Object, template: &PodTemplateSpec, prefix: String) -> Pod {
    let ObjectMeta { labels, annotations, finalizers, .. } = template.metadata.clone().unwrap_or_default();
    let metadata = ObjectMeta {
        name: Some(pass.generate_name(&prefix)),
        generate_name: Some(prefix),
        namespace: Some(owner.namespace().into()),
        owner_references: Some(vec![owner.as_controller()]),
        labels,
        annotations,
        finalizers,
        ..Default::default()
    };
    Pod { metadata, spec: template.spec.clone(), status: None }
}

pub(crate) fn create(owner: &dyn Object, pod: &Pod) -> Step {
    let step = Step::create(pod).announce(owner, "SuccessfulCreate", format!("Created pod: {}", pod.name()));
    step.or_warn(owner, "FailedCreate", "Error creating: ")
}

pub(crate) fn delete(owner: &dyn Object, pod: &Pod) -> Step {
    let step = Step::delete(pod).announce(owner, "SuccessfulDelete", format!("Deleted pod: {}", pod.name()));
    step.or_warn(owner, "FailedDelete", "Error deleting: ")
}
