//! The older Endpoints object for each Service with a selector.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{EndpointAddress, EndpointPort, EndpointSubset, Endpoints, Service};
use keelson_conventions::is_ready;
use kube::api::ObjectMeta;

use super::backends::{self, Backends, HEADLESS_LABEL, Port};
use crate::observe::{Change, Key, Object, World};
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::pods;
use crate::values::{non_empty, set};

pub(crate) const ENDPOINTS: Controller =
    Controller { names: &["endpoints-controller", "endpoint"], component: COMPONENT, serial: false, wake, plan };

const COMPONENT: &str = "endpoint-controller";
const MANAGER_LABEL: &str = "endpoints.kubernetes.io/managed-by";
const OVER_CAPACITY: &str = "endpoints.kubernetes.io/over-capacity";
const CAPACITY: usize = 1000;

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    backends::wake_services(change, world, keys);
    keys.extend(change.of::<Endpoints>().map(|it| Key::of::<Service>(it.object.namespace(), it.object.name())));
    if let Some(service) = change.of::<Service>() {
        keys.push(service.object.key());
        // Only a deletion takes along Endpoints that a user wrote, since those may also come before their Service.
        keys.extend(
            service.new.is_none().then(|| Key::of::<Endpoints>(service.object.namespace(), service.object.name())),
        );
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Key { kind, namespace, name } = pass.key;
    let existing = pass.world.get::<Endpoints>(namespace, name);
    let Some(service) = pass.world.get::<Service>(namespace, name) else {
        if let Some(left) = existing.filter(|it| it.kind() == *kind || it.label(MANAGER_LABEL) == Some(COMPONENT)) {
            plan.extend([Step::expect(Key::of::<Service>(namespace, name), Expectation::Absent), Step::delete(left)]);
        }
        return;
    };
    let Some(backends) = Backends::of(service, pass.world).filter(|_| service.kind() == *kind) else { return };

    let blank = || ObjectMeta { name: Some(name.clone()), namespace: Some(namespace.clone()), ..Default::default() };
    let mut metadata = existing.map_or_else(blank, |existing| existing.metadata.clone());
    metadata.labels.clone_from(&service.metadata.labels);
    set(&mut metadata.labels, MANAGER_LABEL, COMPONENT);
    if backends::is_headless(backends.spec) {
        set(&mut metadata.labels, HEADLESS_LABEL, "");
    }
    let (subsets, truncated) = subsets(&backends);
    metadata.annotations.iter_mut().for_each(|annotations| drop(annotations.remove(OVER_CAPACITY)));
    if truncated {
        set(&mut metadata.annotations, OVER_CAPACITY, "truncated");
    }
    let wanted = Endpoints { metadata, subsets: non_empty(subsets) };
    plan.extend(existing.map_or_else(|| Some(Step::create(&wanted)), |existing| Step::update(existing, &wanted)));
}

/// Addresses grouped by the ports that they serve, and whether some did not fit. Ready ones get in first.
fn subsets(backends: &Backends) -> (Vec<EndpointSubset>, bool) {
    let mut members = Vec::new();
    for (pod, ip) in backends.families().into_iter().take(1).flat_map(|family| backends.addressed(family)) {
        let ports = backends.ports(pod);
        let is_reachable = !ports.is_empty() || backends.spec.ports.as_ref().is_none_or(Vec::is_empty);
        if is_reachable && (backends.publishes_unready() || !pod.is_deleting()) {
            members.push((!backends.publishes_unready() && !is_ready(pod), ip, pod, ports));
        }
    }
    members.sort_by_key(|(unready, ip, ..)| (*unready, *ip));
    let truncated = members.len() > CAPACITY;

    let mut subsets = BTreeMap::<Vec<Port>, EndpointSubset>::new();
    for (unready, ip, pod, ports) in members.into_iter().take(CAPACITY) {
        let subset = subsets.entry(ports).or_insert_with_key(|ports| EndpointSubset {
            ports: non_empty(ports.iter().cloned().map(endpoint_port).collect()),
            ..Default::default()
        });
        let list = if unready { &mut subset.not_ready_addresses } else { &mut subset.addresses };
        list.get_or_insert_default().push(EndpointAddress {
            ip: ip.into(),
            hostname: backends.hostname(pod),
            node_name: pods::node_name(pod).map(Into::into),
            target_ref: Some(backends::target(pod)),
        });
    }
    (subsets.into_values().collect(), truncated)
}

fn endpoint_port(Port { name, number, protocol, app_protocol }: Port) -> EndpointPort {
    EndpointPort { name: (!name.is_empty()).then_some(name), port: number, protocol: Some(protocol), app_protocol }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, pod, service};

    #[test]
    fn ready_and_unready_pods_are_listed_apart_and_terminating_ones_not_at_all() {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(service(json!({})));
        ["ready", "unready", "leaving"].into_iter().for_each(|name| cluster.create(pod(name, json!({}))));
        cluster.start_pods();
        cluster.patch("Pod", "unready", json!({"status": {"conditions": []}}));
        cluster.delete("Pod", "leaving", "Background");

        let subset = &cluster.only("Endpoints")["subsets"][0];
        for (list, name) in [("addresses", "ready"), ("notReadyAddresses", "unready")] {
            let names: Vec<_> = subset[list].as_array().unwrap().iter().map(|it| &it["targetRef"]["name"]).collect();
            assert_eq!(names, [name]);
        }
        assert_eq!(subset["ports"], json!([{"port": 8080, "protocol": "TCP"}]));
    }
}
