//! Recounts ResourceQuotas. Admission only ever adds to their usage; this gives back what is no longer used.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, ResourceQuota, Service};
use keelson_conventions::is_terminal;
use keelson_resources::{Cluster, quota};
use serde_json::{Value, json};

use crate::observe::{Change, Key, Kind, Object, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::after;

pub(crate) const RESOURCE_QUOTAS: Controller = Controller {
    names: &["resourcequota-controller", "resourcequota"],
    component: "resourcequota-controller",
    serial: false,
    wake,
    plan,
};

/// A charge can arrive before the object that it pays for. Recounting at that moment would hand the room out twice.
const SETTLING_TIME: Duration = Duration::from_millis(200);

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let may_alter_usage = match change.of::<Pod>() {
        Some(pod) => pod.alters(|pod| (is_terminal(pod), pod.metadata.generation)),
        None if change.old.is_none() || change.new.is_none() => true,
        None => {
            change.of::<Service>().is_some()
                || change.of::<PersistentVolumeClaim>().is_some()
                || change.of::<ResourceQuota>().is_some()
        }
    };
    let namespace = change.sides().next().filter(|_| may_alter_usage).map(Object::namespace);
    keys.extend(namespace.into_iter().flat_map(|namespace| world.within::<ResourceQuota>(namespace)).map(Object::key));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(object @ ResourceQuota { spec: Some(spec), status, .. }) = pass.object() else { return };
    let has_been_counted = status.as_ref().is_some_and(|status| status.hard == spec.hard && status.used.is_some());
    let settled = pass.world.seen(pass.key).and_then(|seen| seen.checked_add(SETTLING_TIME).ok());
    if let Some(settled) = settled.filter(|settled| has_been_counted && *settled > pass.now) {
        return plan.revisit(settled);
    }
    let (quota, contents) = (json!(object), Contents(pass.world));
    let is_unknown = |resource: &String| match contents.kind(resource) {
        Some(kind) => !pass.world.is_listed(kind),
        None => pass.world.discovered().is_none(),
    };
    if quota::counted(&quota).iter().any(is_unknown) {
        return plan.revisit(after(pass.now, 1));
    }
    plan.extend(Step::status(object, quota.get("status"), &quota::status(&quota, &contents)));
}

/// The caches, in the form that admission's own usage function reads.
struct Contents<'a>(&'a World);

impl Contents<'_> {
    fn kind(&self, resource: &str) -> Option<&Kind> {
        let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
        self.0.kinds().find(|kind| kind.plural == plural && kind.group == group)
    }
}

impl Cluster for Contents<'_> {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Value>> {
        self.0.object(&self.kind(resource)?.clone().key(namespace, name)).map(encode)
    }

    fn list(&self, resource: &str, namespace: &str) -> Vec<Arc<Value>> {
        self.kind(resource).into_iter().flat_map(|kind| self.0.objects(kind, namespace)).map(encode).collect()
    }
}

/// Objects of other kinds are only counted.
fn encode(object: &dyn Object) -> Arc<Value> {
    let whole = None
        .or_else(|| object.cast::<Pod>().map(|it| json!(it)))
        .or_else(|| object.cast::<Service>().map(|it| json!(it)))
        .or_else(|| object.cast::<PersistentVolumeClaim>().map(|it| json!(it)));
    Arc::new(whole.unwrap_or_else(|| json!({})))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, object, pod};

    #[test]
    fn usage_is_counted_at_once_and_given_back_when_objects_end_or_go() {
        let mut cluster = Cluster::default();
        cluster.create(pod("p", json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": "250m"}}}]})));
        cluster.create(object("Widget", "w", json!({})));
        let usage = |cpu, widgets| json!({"requests.cpu": cpu, "count/widgets.example.com": widgets});
        cluster.create(object("ResourceQuota", "q", json!({"spec": {"hard": usage("1", "5")}})));
        assert_eq!(cluster.only("ResourceQuota")["status"]["used"], usage("250m", "1"));

        cluster.patch("Pod", "p", json!({"status": {"phase": "Succeeded"}}));
        cluster.delete("Widget", "w", "Background");
        cluster.advance(1);
        assert_eq!(cluster.only("ResourceQuota")["status"]["used"], usage("0", "0"));
    }
}
