//! What the Services ask of this node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Service;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::record;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Duties {
    /// Some Service has an address from the pool, which may come to this node.
    pub(crate) stand_by: bool,
    pub(crate) addresses: BTreeSet<IpAddr>,
}

/// Never ends.
pub(crate) async fn follow(client: Client, node: &str, duties: watch::Sender<Duties>) {
    let mut events = keelson_client::watch(Api::all(client), Config::default().fields("spec.type=LoadBalancer"));
    let mut services = Services::default();
    while let Some(event) = events.next().await {
        if let Some(new) = services.observe(event, node).filter(|new| *new != *duties.borrow()) {
            duties.send_replace(new);
        }
    }
}

/// By UID, each Service that has addresses from the pool, with those that this node answers for.
#[derive(Default)]
struct Services(BTreeMap<Option<String>, Vec<IpAddr>>);

impl Services {
    /// Says nothing on the word of half a list.
    fn observe(&mut self, event: Event<Service>, node: &str) -> Option<Duties> {
        let is_whole = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => self.0.clear(),
            Event::InitApply(service) | Event::Apply(service) if record::is_assigned(&service) => {
                let is_ours = record::announcer(&service) == Some(node);
                self.0.insert(service.uid(), record::addresses(&service).filter(|_| is_ours).collect());
            }
            Event::InitApply(service) | Event::Apply(service) | Event::Delete(service) => {
                self.0.remove(&service.uid());
            }
            Event::InitDone => {}
        }
        is_whole
            .then(|| Duties { stand_by: !self.0.is_empty(), addresses: self.0.values().flatten().copied().collect() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn service(announcer: &str, assigned: &str) -> Service {
        let condition = json!({"type": record::CONDITION, "status": assigned, "reason": "", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"});
        let status = json!({"conditions": [condition], "loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        let metadata = json!({"uid": "1", "annotations": {record::ANNOUNCER: announcer}});
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    #[test]
    fn a_node_answers_only_for_pool_addresses_that_were_given_to_it() {
        let mut services = Services::default();
        for (event, expected) in [
            (Event::Init, None),
            (Event::InitApply(service("here", "True")), None),
            (Event::InitDone, Some((true, 1))),
            (Event::Apply(service("there", "True")), Some((true, 0))),
            (Event::Apply(service("here", "False")), Some((false, 0))),
            (Event::Apply(service("here", "True")), Some((true, 1))),
            (Event::Delete(service("here", "True")), Some((false, 0))),
        ] {
            assert_eq!(services.observe(event, "here").map(|it| (it.stand_by, it.addresses.len())), expected);
        }
    }
}
