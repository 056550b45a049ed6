//! EndpointSlices for each Service with a selector.

use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointHints, ForNode, ForZone};
use keelson_conventions::is_ready;
use kube::api::ObjectMeta;

use super::backends::{self, Backends, HEADLESS_LABEL};
use super::packing::{Groups, Packer};
use crate::observe::{Change, Key, Object, Term, World};
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan};
use crate::pods;

pub(crate) const ENDPOINT_SLICES: Controller = Controller {
    names: &["endpointslice-controller", "endpointslice"],
    component: "endpoint-slice-controller",
    serial: false,
    wake,
    plan,
};

const PACKER: Packer = Packer { manager: "endpointslice-controller.k8s.io", slice_size: 100 };
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const TOPOLOGY_MODE: &str = "service.kubernetes.io/topology-mode";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<Service>(change, keys);
    backends::wake_services(change, world, keys);
    PACKER.wake::<Service>(change, keys);
    if let Some(node) = change.of::<Node>().filter(|node| node.alters(|node| node.label(ZONE_LABEL))) {
        let pods = world.find::<Pod>(Term::OnNode(node.object.name()));
        keys.extend(pods.flat_map(|pod| world.selecting::<Service>(pod)).map(Object::key));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    // The slices of a deleted Service are the garbage collector's.
    let Some(service) = pass.object::<Service>().filter(|service| !service.is_deleting()) else { return };
    let Some(backends) = Backends::of(service, pass.world) else { return PACKER.remove_all(pass, plan) };

    let mut groups = Groups::new();
    for family in backends.families() {
        for (pod, address) in backends.addressed(family) {
            if let Some(endpoint) = endpoint(&backends, pod, address, pass.world) {
                groups.entry((family, backends.ports(pod))).or_default().push(endpoint);
            }
        }
        // An empty slice tells readers that there are no endpoints, not that they are still unknown.
        if !groups.keys().any(|(found, _)| *found == family) {
            groups.insert((family, Vec::new()), Vec::new());
        }
    }
    let mut labels = service.metadata.labels.clone().unwrap_or_default();
    labels.remove(HEADLESS_LABEL);
    labels.extend(backends::is_headless(backends.spec).then(|| (HEADLESS_LABEL.into(), String::new())));
    PACKER.pack(pass, service, ObjectMeta { labels: Some(labels), ..Default::default() }, groups, plan);

    if !plan.steps.is_empty() && service.annotation(TOPOLOGY_MODE).is_some_and(|mode| mode.eq_ignore_ascii_case("auto"))
    {
        let message = format!("{TOPOLOGY_MODE} is not supported: set spec.trafficDistribution instead");
        plan.warning(service, "TopologyAwareHintsDisabled", message);
    }
}

fn endpoint(backends: &Backends, pod: &Pod, address: &str, world: &World) -> Option<Endpoint> {
    let node_name = pods::node_name(pod);
    let node = node_name.and_then(|name| world.get::<Node>("", name));
    if node.is_none() && !backends.publishes_unready() {
        return None;
    }
    let zone = node.and_then(|node| node.label(ZONE_LABEL));
    let (serving, terminating) = (is_ready(pod), pod.is_deleting());
    let ready = backends.publishes_unready() || (serving && !terminating);
    Some(Endpoint {
        addresses: vec![address.into()],
        conditions: Some(EndpointConditions {
            ready: Some(ready),
            serving: Some(serving),
            terminating: Some(terminating),
        }),
        hints: hints(backends.spec.traffic_distribution.as_deref(), zone, node_name).filter(|_| ready),
        hostname: backends.hostname(pod),
        node_name: node_name.map(Into::into),
        target_ref: Some(backends::target(pod)),
        zone: zone.map(Into::into),
        deprecated_topology: None,
    })
}

fn hints(distribution: Option<&str>, zone: Option<&str>, node: Option<&str>) -> Option<EndpointHints> {
    let node = match distribution? {
        "PreferClose" | "PreferSameZone" => None,
        "PreferSameNode" => node,
        _ => return None,
    };
    zone.or(node).map(|_| EndpointHints {
        for_zones: zone.map(|name| vec![ForZone { name: name.into() }]),
        for_nodes: node.map(|name| vec![ForNode { name: name.into() }]),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, pod, service};

    fn serving(spec: Value) -> Cluster {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(service(spec));
        cluster.create(pod("a", json!({})));
        cluster.start_pods();
        cluster
    }

    #[test]
    fn conditions_follow_the_pod() {
        let unready = json!({"status": {"conditions": []}});
        let deleting = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}});
        for (spec, change, expected) in [
            (json!({}), json!({}), json!({"ready": true, "serving": true, "terminating": false})),
            (json!({}), unready.clone(), json!({"ready": false, "serving": false, "terminating": false})),
            (json!({}), deleting, json!({"ready": false, "serving": true, "terminating": true})),
            (
                json!({"publishNotReadyAddresses": true}),
                unready,
                json!({"ready": true, "serving": false, "terminating": false}),
            ),
            (json!({}), json!({"status": {"phase": "Failed"}}), Value::Null),
            (json!({}), json!({"metadata": {"labels": null}}), Value::Null),
        ] {
            let mut cluster = serving(spec);
            cluster.patch("Pod", "a", change);
            assert_eq!(cluster.only("EndpointSlice")["endpoints"][0]["conditions"], expected);
        }
    }

    #[test]
    fn a_change_of_readiness_is_dated_and_any_other_change_is_not() {
        let trigger_time = |cluster: &Cluster| {
            cluster.only("EndpointSlice")["metadata"]["annotations"]["endpoints.kubernetes.io/last-change-trigger-time"]
                .clone()
        };
        let mut cluster = serving(json!({}));
        let unready = json!({"type": "Ready", "status": "False", "lastTransitionTime": "2030-01-02T03:04:05Z"});
        cluster.patch("Pod", "a", json!({"status": {"conditions": [unready]}}));
        assert_eq!(trigger_time(&cluster), "2030-01-02T03:04:05Z");
        cluster.patch("Pod", "a", json!({"metadata": {"labels": null}}));
        assert_eq!(trigger_time(&cluster), Value::Null);
    }

    #[test]
    fn each_family_and_each_meaning_of_a_named_port_gets_its_own_slice() {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(service(json!({"ipFamilies": ["IPv4", "IPv6"], "ports": [{"port": 80, "targetPort": "http"}]})));
        for (name, port) in [("a", 8080), ("b", 9090)] {
            cluster.create(pod(
                name,
                json!({"containers": [{"name": "main", "ports": [{"name": "http", "containerPort": port}]}]}),
            ));
        }
        cluster.start_pods();
        let describe =
            |slice: &Value| format!("{} {}", slice["addressType"].as_str().unwrap(), slice["ports"][0]["port"]);
        let mut slices: Vec<_> = cluster.list("EndpointSlice").map(describe).collect();
        slices.sort();
        assert_eq!(slices, ["IPv4 8080", "IPv4 9090", "IPv6 8080", "IPv6 9090"]);
    }

    #[test]
    fn hints_follow_the_traffic_distribution_and_the_zone() {
        let (zones, nodes) = (json!([{"name": "z"}]), json!([{"name": "node-1"}]));
        for (distribution, expected) in [
            (Value::Null, Value::Null),
            (json!("PreferClose"), json!({"forZones": zones})),
            (json!("PreferSameNode"), json!({"forZones": zones, "forNodes": nodes})),
        ] {
            let mut cluster = serving(json!({"trafficDistribution": distribution}));
            cluster.patch("Node", "node-1", json!({"metadata": {"labels": {super::ZONE_LABEL: "z"}}}));
            assert_eq!(cluster.only("EndpointSlice")["endpoints"][0]["hints"], expected);
        }
    }

    #[test]
    fn a_deleted_slice_returns_and_all_go_with_their_service() {
        let mut cluster = serving(json!({}));
        cluster.delete("EndpointSlice", &cluster.names("EndpointSlice").remove(0), "Background");
        assert_eq!(cluster.only("EndpointSlice")["endpoints"][0]["targetRef"]["name"], "a");
        cluster.delete("Service", "web", "Background");
        assert_eq!(cluster.list("EndpointSlice").chain(cluster.list("Endpoints")).count(), 0);
    }
}
