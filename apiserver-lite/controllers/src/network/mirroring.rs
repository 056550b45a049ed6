//! EndpointSlices for the Endpoints that users write for a Service without a selector.

use k8s_openapi::api::core::v1::{EndpointAddress, EndpointPort, Endpoints, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions};
use kube::api::ObjectMeta;

use super::backends::{Family, Port};
use super::packing::{Groups, Packer};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan};

pub(crate) const MIRRORING: Controller = Controller {
    names: &["endpointslice-mirroring-controller", "endpointslicemirroring"],
    component: "endpoint-slice-mirroring-controller",
    serial: false,
    wake,
    plan,
};

const PACKER: Packer = Packer { manager: "endpointslicemirroring-controller.k8s.io", slice_size: 1000 };
const SKIP_LABEL: &str = "endpointslice.kubernetes.io/skip-mirror";
/// Marks Endpoints that serve as an election's lock.
const LEADER: &str = "control-plane.alpha.kubernetes.io/leader";
const NOT_COPIED: [&str; 2] =
    ["kubectl.kubernetes.io/last-applied-configuration", "endpoints.kubernetes.io/last-change-trigger-time"];

fn wake(change: &Change, _: &World, keys: &mut Vec<Key>) {
    wake_self::<Endpoints>(change, keys);
    PACKER.wake::<Endpoints>(change, keys);
    keys.extend(change.of::<Service>().map(|it| Key::of::<Endpoints>(it.object.namespace(), it.object.name())));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let service = pass.world.get::<Service>(&pass.key.namespace, &pass.key.name);
    let is_manual = service.is_some_and(|service| (service as &dyn Object).selector().is_none());
    let is_mirrored = |it: &&Endpoints| {
        is_manual && !it.is_deleting() && it.label(SKIP_LABEL) != Some("true") && it.annotation(LEADER).is_none()
    };
    let Some(endpoints) = pass.object::<Endpoints>().filter(is_mirrored) else { return PACKER.remove_all(pass, plan) };

    let mut groups = Groups::new();
    for subset in endpoints.subsets.iter().flatten() {
        let mut ports: Vec<_> = subset.ports.iter().flatten().cloned().map(port).collect();
        ports.sort();
        let ready = subset.addresses.iter().flatten().map(|address| (address, true));
        let unready = subset.not_ready_addresses.iter().flatten().map(|address| (address, false));
        // Where an address is listed twice the later one counts, and ready must win.
        for (address, ready) in unready.chain(ready) {
            if let Some(family) = Family::of(&address.ip) {
                groups.entry((family, ports.clone())).or_default().push(endpoint(address.clone(), ready));
            }
        }
    }
    let ObjectMeta { labels, mut annotations, .. } = endpoints.metadata.clone();
    annotations.iter_mut().for_each(|annotations| annotations.retain(|name, _| !NOT_COPIED.contains(&name.as_str())));
    PACKER.pack(pass, endpoints, ObjectMeta { labels, annotations, ..Default::default() }, groups, plan);
}

fn port(EndpointPort { name, port, protocol, app_protocol }: EndpointPort) -> Port {
    Port {
        name: name.unwrap_or_default(),
        number: port,
        protocol: protocol.unwrap_or_else(|| "TCP".into()),
        app_protocol,
    }
}

fn endpoint(EndpointAddress { ip, hostname, node_name, target_ref }: EndpointAddress, ready: bool) -> Endpoint {
    let conditions = Some(EndpointConditions { ready: Some(ready), ..Default::default() });
    Endpoint { addresses: vec![ip], conditions, hostname, node_name, target_ref, ..Default::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, object, service};

    #[test]
    fn users_endpoints_are_mirrored_while_their_service_exists_and_go_with_it() {
        let mut cluster = Cluster::default();
        let subset = json!({"addresses": [{"ip": "10.0.0.1"}], "notReadyAddresses": [{"ip": "fd00::1"}], "ports": [{"port": 80}]});
        cluster.create(object("Endpoints", "web", json!({"subsets": [subset]})));
        assert_eq!((cluster.names("Endpoints").len(), cluster.names("EndpointSlice").len()), (1, 0));

        cluster.create(service(json!({"selector": null})));
        assert_eq!(cluster.names("EndpointSlice").len(), 2);
        for slice in cluster.list("EndpointSlice") {
            assert_eq!(slice["endpoints"][0]["conditions"]["ready"], slice["addressType"] == "IPv4");
        }

        cluster.delete("Service", "web", "Background");
        assert_eq!(cluster.list("EndpointSlice").chain(cluster.list("Endpoints")).count(), 0);
    }
}
