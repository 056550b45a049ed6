//! Deletes objects whose owners are gone, and carries out the orphan and foreground policies.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::observe::{Change, Key, Object, World};
use crate::ownership::disown;
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::values::after;

pub(crate) const GARBAGE_COLLECTOR: Controller = Controller {
    names: &["garbage-collector-controller", "garbagecollector"],
    component: "garbage-collector-controller",
    serial: false,
    wake,
    plan,
};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";
/// How long one kind that cannot be listed may hold up deletions, in seconds.
const LISTING_PATIENCE: i64 = 30;
/// How often an owner of a kind that is not served is looked for again, in seconds.
const UNKNOWN_KIND_RETRY: i64 = 10;

fn awaits(object: &dyn Object, finalizer: &str) -> bool {
    object.is_deleting() && object.has_finalizer(finalizer)
}

fn is_waiting(object: &dyn Object) -> bool {
    awaits(object, ORPHAN) || awaits(object, FOREGROUND)
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let (old, new) = (change.old.as_deref(), change.new.as_deref());
    let owners_changed = old.map(Object::owners).unwrap_or_default() != new.map(Object::owners).unwrap_or_default();
    keys.extend(new.filter(|new| owners_changed || is_waiting(*new)).map(Object::key));
    if owners_changed {
        let owners = change.sides().flat_map(|side| side.owners().iter().filter_map(move |it| world.owner(side, it)));
        keys.extend(owners.filter(|owner| is_waiting(*owner)).map(Object::key));
    }
    if let Some(owner) = new.map_or(old, |new| awaits(new, FOREGROUND).then_some(new)) {
        keys.extend(world.dependents(owner).map(Object::key));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    match pass.world.object(pass.key) {
        Some(owner) if is_waiting(owner) => release(pass, owner, plan),
        Some(dependent) if !dependent.is_deleting() => collect(pass, dependent, plan),
        _ => {}
    }
}

/// Lets a deleted owner go, once its dependents are orphaned or gone.
fn release(pass: &Pass, owner: &dyn Object, plan: &mut Plan) {
    let world = pass.world;
    let knows_dependents = world.discovered().is_some_and(|time| {
        world.kinds().all(|kind| world.is_listed(kind)) || after(time, LISTING_PATIENCE) <= pass.now
    });
    if !knows_dependents {
        return plan.revisit(after(pass.now, 1));
    }
    if awaits(owner, ORPHAN) {
        plan.extend(world.dependents(owner).map(|dependent| disown(dependent, owner.uid())));
        // A pod may be created while its siblings are being orphaned, so only a pass that finds none lets go.
        if plan.steps.is_empty() {
            plan.push(Step::remove_finalizer(owner, ORPHAN));
        }
        return;
    }
    let blocks = |it: &OwnerReference| it.uid == owner.uid() && it.block_owner_deletion == Some(true);
    if !world.dependents(owner).any(|dependent| dependent.owners().iter().any(blocks)) {
        plan.push(Step::remove_finalizer(owner, FOREGROUND));
    }
}

/// Deletes an object that has no owner left, or else drops the owners that it has lost.
fn collect(pass: &Pass, object: &dyn Object, plan: &mut Plan) {
    let (mut kept, mut is_awaited) = (Vec::new(), false);
    for owner in object.owners() {
        match (pass.world.owner(object, owner), pass.world.owner_key(object, owner)) {
            (Some(found), _) if awaits(found, FOREGROUND) => is_awaited = true,
            (Some(_), _) => kept.push(owner.clone()),
            (None, None) => {
                kept.push(owner.clone());
                plan.revisit(after(pass.now, UNKNOWN_KIND_RETRY));
            }
            (None, Some(key)) if key.kind.namespaced && object.namespace().is_empty() => {
                kept.push(owner.clone());
                let message = format!("its owner, {} {}, would need a namespace to be found", owner.kind, owner.name);
                plan.warning(object, "OwnerRefInvalidNamespace", message);
            }
            // The owner may only be too new for its cache.
            (None, Some(key)) => plan.push(Step::expect(key, Expectation::Gone(owner.uid.clone()))),
        }
    }
    if kept.len() == object.owners().len() {
        return;
    }
    if !kept.is_empty() {
        return plan.push(Step::set_owners(object, kept));
    }
    let dependents: Vec<_> = pass.world.dependents(object).collect();
    let blocks = object.owners().iter().any(|owner| owner.block_owner_deletion == Some(true));
    if is_awaited && blocks && dependents.iter().any(|dependent| awaits(*dependent, FOREGROUND)) {
        // The owners may form a cycle, in which each would wait for the next for ever.
        let unblocked = |owner: &OwnerReference| OwnerReference { block_owner_deletion: Some(false), ..owner.clone() };
        plan.push(Step::set_owners(object, object.owners().iter().map(unblocked).collect()));
        return plan.push(Step::delete(object).with_option("propagationPolicy", "Foreground"));
    }
    let policy = if (is_awaited && !dependents.is_empty()) || object.has_finalizer(FOREGROUND) {
        "Foreground"
    } else if object.has_finalizer(ORPHAN) {
        "Orphan"
    } else {
        "Background"
    };
    plan.push(Step::delete(object).with_option("propagationPolicy", policy).if_unchanged(object));
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, object, workload};

    fn owned_by(cluster: &Cluster, owners: &[(&str, &str)]) -> Value {
        let reference = |&(kind, name): &(&str, &str)| {
            let owner = cluster.get(kind, name);
            json!({"apiVersion": owner["apiVersion"], "kind": kind, "name": name, "uid": owner["metadata"]["uid"], "blockOwnerDeletion": true})
        };
        json!({"metadata": {"ownerReferences": owners.iter().map(reference).collect::<Vec<_>>()}})
    }

    #[test]
    fn each_policy_leaves_what_it_should_before_and_after_the_pods_stop() {
        for (policy, before, after) in
            [("Background", [0, 0, 1], [0; 3]), ("Foreground", [1; 3], [0; 3]), ("Orphan", [0, 1, 1], [0, 1, 1])]
        {
            let mut cluster = Cluster::with_nodes(1);
            cluster.create(workload("Deployment", "web", json!({})));
            cluster.start_pods();
            let counts = |cluster: &Cluster| ["Deployment", "ReplicaSet", "Pod"].map(|kind| cluster.names(kind).len());
            cluster.delete("Deployment", "web", policy);
            assert_eq!(counts(&cluster), before, "{policy}");
            cluster.finish_deletions();
            assert_eq!(counts(&cluster), after, "{policy}");
        }
    }

    #[test]
    fn an_object_lives_until_its_last_owner_goes_whatever_their_kinds() {
        let mut cluster = Cluster::default();
        cluster.create(object("Widget", "a", json!({})));
        cluster.create(object("ConfigMap", "b", json!({})));
        cluster.create(object("Widget", "shared", owned_by(&cluster, &[("Widget", "a"), ("ConfigMap", "b")])));
        cluster.delete("Widget", "a", "Foreground");
        assert_eq!(cluster.only("Widget")["metadata"]["ownerReferences"].as_array().unwrap().len(), 1);
        cluster.delete("ConfigMap", "b", "Background");
        assert_eq!(cluster.names("Widget").len(), 0);
    }

    #[test]
    fn an_owner_that_cannot_be_looked_up_is_not_taken_for_gone() {
        for (kind, api_version, owner_kind, left) in
            [("ConfigMap", "v1", "Pod", 0), ("ConfigMap", "unknown.io/v1", "Pod", 1), ("ClusterRole", "v1", "Pod", 1)]
        {
            let mut cluster = Cluster::default();
            let owner = json!({"apiVersion": api_version, "kind": owner_kind, "name": "x", "uid": "x"});
            cluster.create(object(kind, "dependent", json!({"metadata": {"ownerReferences": [owner]}})));
            assert_eq!(cluster.names(kind).len(), left);
        }
    }

    #[test]
    fn a_cycle_of_owners_is_deleted_in_the_foreground() {
        let mut cluster = Cluster::default();
        cluster.create(object("Widget", "a", json!({})));
        cluster.create(object("Widget", "b", owned_by(&cluster, &[("Widget", "a")])));
        cluster.patch("Widget", "a", owned_by(&cluster, &[("Widget", "b")]));
        cluster.delete("Widget", "a", "Foreground");
        assert_eq!(cluster.names("Widget").len(), 0);
    }
}
