//! Deployments: one ReplicaSet for each version of the template, and the move from the old ones to the new.

mod sizing;
mod status;
#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, ReplicaSet, ReplicaSetSpec};
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use keelson_conventions::is_terminal;
use kube::api::ObjectMeta;
use serde_json::json;

use self::sizing::{Limits, Size, Sizes};
use super::revisions;
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{claim, controller_key, wake_owners, wake_self};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::{length, non_zero, set};

pub(crate) const DEPLOYMENTS: Controller = Controller {
    names: &["deployment-controller", "deployment"],
    component: "deployment-controller",
    serial: false,
    wake,
    plan,
};

const HASH_LABEL: &str = "pod-template-hash";
const REVISION: &str = "deployment.kubernetes.io/revision";
const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
/// A Deployment's other annotations are copied to its newest set, which is how `rollout history` shows a cause.
const NOT_COPIED: [&str; 5] =
    ["kubectl.kubernetes.io/last-applied-configuration", REVISION, REVISION_HISTORY, DESIRED_REPLICAS, MAX_REPLICAS];
const HISTORY_CHARACTERS: usize = 2000;

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<Deployment>(change, keys);
    wake_owners::<Deployment, ReplicaSet>(change, world, keys);
    // Recreate waits for terminating pods, which no ReplicaSet counts.
    if let Some(pod) = change.of::<Pod>().filter(|pod| pod.new.is_none_or(is_terminal)) {
        let set = controller_key::<ReplicaSet>(pod.object).and_then(|key| world.object(&key));
        keys.extend(set.and_then(controller_key::<Deployment>));
    }
}

/// A Deployment and its sets.
struct Rollout<'a> {
    deployment: &'a Deployment,
    spec: &'a DeploymentSpec,
    limits: Limits,
    /// The set with the Deployment's template.
    new: Option<&'a ReplicaSet>,
    /// The others, oldest first.
    old: Vec<&'a ReplicaSet>,
}

/// What a pass did about the new set.
enum NewSet {
    Unchanged,
    Created(String),
    NameTaken,
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(deployment @ Deployment { spec: Some(spec), .. }) = pass.object() else { return };
    let mut old = claim::<ReplicaSet>(pass, deployment, |_| true, plan);
    old.sort_by_key(|set| (set.created(), revision(set)));
    let new = old.iter().position(|set| has_template(set, &spec.template)).map(|index| old.remove(index));
    let rollout = Rollout { deployment, spec, limits: Limits::of(spec), new, old };

    // Adoptions change the sets, so anything else waits for the pass that they cause.
    if !plan.steps.is_empty() {
        return;
    }
    let new_set = if deployment.is_deleting() { NewSet::Unchanged } else { rollout.advance(pass, plan) };
    rollout.report(&new_set, pass, plan);
}

impl Rollout<'_> {
    fn sets(&self) -> impl Iterator<Item = &ReplicaSet> {
        self.old.iter().copied().chain(self.new)
    }

    fn is_paused(&self) -> bool {
        self.spec.paused == Some(true)
    }

    fn advance(&self, pass: &Pass, plan: &mut Plan) -> NewSet {
        let mut sizes = Sizes { new: self.new.map(size), old: self.old.iter().map(|set| size(set)).collect() };
        if self.is_paused() || sizes.were_chosen_for_another_count(self.limits) {
            sizes.rescale(self.limits);
        } else if self.limits.recreate {
            sizes.recreate(self.limits, self.old_pods_remain(pass.world));
        } else {
            sizes.roll(self.limits);
        }

        let mut new_set = NewSet::Unchanged;
        match (self.new, sizes.new) {
            (Some(set), Some(size)) => plan.extend(self.resize(set, self.promote(set.clone()), size.replicas)),
            (None, Some(size)) => new_set = self.create(pass.world, size.replicas, plan),
            _ => {}
        }
        for (set, size) in self.old.iter().zip(sizes.old) {
            if size.replicas > 0 || replicas(set) > 0 {
                plan.extend(self.resize(set, (*set).clone(), size.replicas));
            }
        }
        if plan.steps.is_empty() && (self.is_paused() || self.is_complete()) {
            self.forget_history(plan);
        }
        new_set
    }

    fn old_pods_remain(&self, world: &World) -> bool {
        self.old.iter().any(|set| !is_drained(set) || world.controlled_by::<Pod>(*set).any(|pod| !is_terminal(pod)))
    }

    /// The revision of the new set, which is above all the others'.
    fn next_revision(&self) -> i64 {
        let after_old = self.old.iter().map(|set| revision(set)).max().unwrap_or(0).saturating_add(1);
        after_old.max(self.new.map_or(0, revision))
    }

    /// Marks a set as the newest revision. After a rollback it keeps a note of the revisions that it was before.
    fn promote(&self, mut newest: ReplicaSet) -> ReplicaSet {
        let (was, is) = (revision(&newest), self.next_revision());
        if was != 0 && was != is {
            let mut history = newest.annotation(REVISION_HISTORY).map_or(was.to_string(), |old| format!("{old},{was}"));
            while let Some((_, rest)) = history.split_once(',').filter(|_| history.len() > HISTORY_CHARACTERS) {
                history = rest.into();
            }
            set(&mut newest.metadata.annotations, REVISION_HISTORY, history);
        }
        let annotations = self.deployment.metadata.annotations.iter().flatten();
        for (name, value) in annotations.filter(|(name, _)| !NOT_COPIED.contains(&name.as_str())) {
            set(&mut newest.metadata.annotations, name, value);
        }
        set(&mut newest.metadata.annotations, REVISION, is);
        newest.spec.get_or_insert_default().min_ready_seconds = self.spec.min_ready_seconds.and_then(non_zero);
        newest
    }

    fn sized(&self, mut resized: ReplicaSet, replicas: i32) -> ReplicaSet {
        resized.spec.get_or_insert_default().replicas = Some(replicas);
        set(&mut resized.metadata.annotations, DESIRED_REPLICAS, self.limits.replicas);
        set(&mut resized.metadata.annotations, MAX_REPLICAS, self.limits.most());
        resized
    }

    fn resize(&self, set: &ReplicaSet, edited: ReplicaSet, to: i32) -> Option<Step> {
        Some(self.announce_scaling(Step::update(set, &self.sized(edited, to))?, replicas(set), to))
    }

    fn announce_scaling(&self, step: Step, from: i32, to: i32) -> Step {
        let direction = if to > from { "up" } else { "down" };
        let message = format!("Scaled {direction} replica set {} from {from} to {to}", step.target.name);
        if from == to { step } else { step.announce(self.deployment, "ScalingReplicaSet", message) }
    }

    fn create(&self, world: &World, replicas: i32, plan: &mut Plan) -> NewSet {
        let collisions = self.deployment.status.as_ref().and_then(|status| status.collision_count);
        let hash = revisions::hash(&json!(self.spec.template), collisions);
        let name = revisions::name(self.deployment.name(), &hash);
        if world.get::<ReplicaSet>(self.deployment.namespace(), &name).is_some() {
            return NewSet::NameTaken;
        }
        let (mut template, mut selector) = (self.spec.template.clone(), self.spec.selector.clone());
        let labels = &mut template.metadata.get_or_insert_default().labels;
        set(labels, HASH_LABEL, &hash);
        set(&mut selector.match_labels, HASH_LABEL, &hash);
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            namespace: self.deployment.metadata.namespace.clone(),
            labels: labels.clone(),
            owner_references: Some(vec![self.deployment.as_controller()]),
            ..Default::default()
        };
        let spec = ReplicaSetSpec { selector, template: Some(template), ..Default::default() };
        let created = self.sized(self.promote(ReplicaSet { metadata, spec: Some(spec), status: None }), replicas);
        let preamble = format!("Failed to create new replica set {name:?}: ");
        let step = Step::create(&created).or_warn(self.deployment, status::CREATE_ERROR, preamble);
        plan.push(self.announce_scaling(step, 0, replicas));
        NewSet::Created(name)
    }

    fn forget_history(&self, plan: &mut Plan) {
        let mut history: Vec<_> = self.old.iter().filter(|set| !set.is_deleting()).collect();
        history.sort_by_key(|set| revision(set));
        history.truncate(history.len().saturating_sub(length(self.spec.revision_history_limit.unwrap_or(10))));
        plan.extend(history.into_iter().filter(|set| is_drained(set)).map(|set| Step::delete(*set)));
    }
}

fn has_template(set: &ReplicaSet, template: &PodTemplateSpec) -> bool {
    let without_hash = |template: &PodTemplateSpec| {
        let mut meta = template.metadata.clone().unwrap_or_default();
        meta.labels.get_or_insert_default().remove(HASH_LABEL);
        meta
    };
    let own = set.spec.as_ref().and_then(|spec| spec.template.as_ref());
    own.is_some_and(|own| own.spec == template.spec && without_hash(own) == without_hash(template))
}

fn revision(set: &ReplicaSet) -> i64 {
    set.annotation(REVISION).and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn replicas(set: &ReplicaSet) -> i32 {
    set.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
}

/// Whether a set wants no pods, and its controller has confirmed that it has none.
fn is_drained(set: &ReplicaSet) -> bool {
    let status = set.status.as_ref().filter(|status| status.observed_generation >= set.metadata.generation);
    replicas(set) == 0 && status.is_some_and(|status| status.replicas == 0)
}

fn size(set: &ReplicaSet) -> Size {
    let noted = |name| set.annotation(name).and_then(|text| text.parse().ok());
    let available = set.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0);
    // Just after scaling down, the status still counts pods that are about to go.
    let available = available.min(replicas(set));
    Size { replicas: replicas(set), available, chosen_for: noted(DESIRED_REPLICAS), out_of: noted(MAX_REPLICAS) }
}
