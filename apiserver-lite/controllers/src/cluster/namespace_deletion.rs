//! Empties a deleted namespace, and then lets it go.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Event, Namespace, NamespaceCondition, NamespaceSpec, NamespaceStatus, Pod};
use serde_json::json;

use crate::conditions::{self, Condition};
use crate::observe::{Change, Key, Kind, Object, World};
use crate::plan::{Action, Controller, Expectation, Pass, Plan, Step};
use crate::values::{after, non_empty};

pub(crate) const NAMESPACE_DELETION: Controller = Controller {
    names: &["namespace-controller", "namespace"],
    component: "namespace-controller",
    serial: false,
    wake,
    plan,
};

const FINALIZER: &str = "kubernetes";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let namespace = change.sides().last().and_then(|it| it.cast().or_else(|| world.get("", it.namespace())));
    keys.extend(namespace.filter(|namespace: &&Namespace| namespace.is_deleting()).map(Object::key));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(namespace) = pass.object::<Namespace>().filter(|namespace| namespace.is_deleting()) else { return };
    let finalizers = namespace.spec.iter().flat_map(|spec| &spec.finalizers).flatten();
    let (ours, others): (Vec<_>, Vec<_>) = finalizers.cloned().partition(|finalizer| finalizer == FINALIZER);
    if ours.is_empty() {
        return;
    }
    let (world, name) = (pass.world, namespace.name());
    let kinds = || world.kinds().filter(|kind| kind.namespaced);
    let contents: Vec<_> = kinds().flat_map(|kind| world.objects(kind, name)).collect();

    if contents.is_empty() && world.knows_every_kind() {
        plan.push(Step::new(Key::of::<Event>(name, ""), Action::DeleteAll));
        plan.extend(kinds().map(|kind| Step::expect(kind.clone().key(name, ""), Expectation::Empty)));
        let finalized = Namespace { spec: Some(NamespaceSpec { finalizers: non_empty(others) }), ..namespace.clone() };
        return plan.push(Step::new(namespace.key(), Action::Finalize(json!(finalized))));
    }
    if !world.knows_every_kind() {
        plan.revisit(after(pass.now, 1));
    }
    // Pods go first, so that none runs without its network policies or configuration.
    let has_pods = world.within::<Pod>(name).next().is_some();
    let doomed = contents.iter().filter(|it| !it.is_deleting() && (!has_pods || it.kind() == Kind::of::<Pod>()));
    plan.extend(doomed.map(|object| Step::delete(*object).or_warn(namespace, "ContentDeletionFailed", "")));
    // Most namespaces empty at once, and need no report of what holds them up.
    if plan.steps.is_empty() || pass.previous.refusal.is_some() {
        plan.report(namespace, namespace.status.as_ref(), &status(pass, namespace, &contents));
    }
}

fn status(pass: &Pass, namespace: &Namespace, contents: &[&dyn Object]) -> NamespaceStatus {
    let resources =
        tally(contents.iter().map(|object| object.kind()).map(|kind| format!("{}.{}", kind.plural, kind.group)), "has");
    let finalizers = tally(contents.iter().flat_map(|object| object.finalizers()).cloned(), "in");
    let problems = [
        (
            ["NamespaceDeletionDiscoveryFailure", "ResourcesDiscovered", "DiscoveryFailed"],
            "All resources successfully discovered",
            (!pass.world.knows_every_kind()).then(|| "Discovery failed for some groups".into()),
        ),
        (
            ["NamespaceDeletionContentFailure", "ContentDeleted", "ContentDeletionFailed"],
            "All content successfully deleted, may be waiting on finalization",
            pass.previous.refusal.as_ref().map(|(_, cause)| format!("Failed to delete all resource types: {cause}")),
        ),
        (
            ["NamespaceContentRemaining", "ContentRemoved", "SomeResourcesRemain"],
            "All content successfully removed",
            resources.map(|list| format!("Some resources are remaining: {list}")),
        ),
        (
            ["NamespaceFinalizersRemaining", "ContentHasNoFinalizers", "SomeFinalizersRemain"],
            "All content-preserving finalizers finished",
            finalizers.map(|list| format!("Some content in the namespace has finalizers remaining: {list}")),
        ),
    ];
    let mut status =
        NamespaceStatus { phase: Some("Terminating".into()), ..namespace.status.clone().unwrap_or_default() };
    for ([kind, good_reason, bad_reason], all_is_well, problem) in problems {
        let condition = match problem {
            Some(message) => NamespaceCondition::new(kind, "True", bad_reason, &message, pass.now),
            None => NamespaceCondition::new(kind, "False", good_reason, all_is_well, pass.now),
        };
        conditions::set(&mut status.conditions, condition);
    }
    status
}

/// Such as `pods. has 2 resource instances, secrets. has 1 resource instances`.
fn tally(names: impl Iterator<Item = String>, link: &str) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let parts = counts.iter().map(|(name, count)| format!("{name} {link} {count} resource instances"));
    non_empty(parts.collect()).map(|parts| parts.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, object, pod};

    #[test]
    fn pods_go_first_and_a_finalizer_holds_the_namespace_and_is_named() {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(object("Namespace", "test", json!({"spec": {"finalizers": ["kubernetes"]}})));
        cluster.create(object("Widget", "held", json!({"metadata": {"finalizers": ["example.com/hold"]}})));
        cluster.create(pod("p", json!({})));
        cluster.start_pods();

        cluster.delete("Namespace", "test", "Background");
        assert_eq!(cluster.names("ServiceAccount"), ["default"]);
        cluster.finish_deletions();
        assert_eq!(cluster.names("ServiceAccount").len(), 0);
        assert_eq!(cluster.condition("Namespace", "test", "NamespaceFinalizersRemaining"), "True SomeFinalizersRemain");

        cluster.patch("Widget", "held", json!({"metadata": {"finalizers": null}}));
        assert_eq!(cluster.names("Namespace").len(), 0);
    }
}
