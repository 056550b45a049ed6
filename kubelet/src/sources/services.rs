//! The environment variables through which a container finds services without DNS.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Service;
use kube::runtime::watcher::Event;
use tokio::sync::watch;

use crate::kubelet::Kubelet;
use crate::pod::Spec;
use crate::runtime_config::env::Environment;

const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(2);

/// By namespace, then by name.
type Links = BTreeMap<String, BTreeMap<String, Link>>;

/// All that is kept of a service.
struct Link {
    ip: IpAddr,
    ports: Vec<Port>,
}

struct Port {
    name: Option<String>,
    protocol: String,
    number: u16,
}

/// `None` until the services have been listed.
pub(crate) struct Services(watch::Sender<Option<Links>>);

impl Services {
    pub(crate) fn new(has_api: bool) -> Self {
        Self(watch::Sender::new((!has_api).then(Links::new)))
    }

    pub(crate) async fn follow(kubelet: Arc<Kubelet>, client: kube::Client) {
        let known = &kubelet.services.0;
        let mut events = kubelet.watch(kube::Api::<Service>::all(client), "");
        let mut listing = Links::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listing.clear(),
                Event::InitApply(service) => apply(&mut listing, service),
                Event::InitDone => drop(known.send_replace(Some(std::mem::take(&mut listing)))),
                Event::Apply(service) => known.send_modify(|links| apply(links.get_or_insert_default(), service)),
                Event::Delete(service) => {
                    known.send_modify(|links| apply(links.get_or_insert_default(), Service { spec: None, ..service }));
                }
            }
        }
    }

    /// A static pod may be the API server itself, so it does not wait for one.
    pub(crate) async fn variables(&self, spec: &Spec) -> anyhow::Result<Environment> {
        if !super::manifests::is_static(&spec.pod) {
            let listed =
                tokio::time::timeout(FIRST_LIST_PATIENCE, self.0.subscribe().wait_for(Option::is_some)).await.is_ok();
            ensure!(listed, "services have not yet been read at least once, cannot construct envvars");
        }
        Ok(self.0.borrow().as_ref().map(|links| variables(links, spec)).unwrap_or_default())
    }
}

fn apply(links: &mut Links, service: Service) {
    let (namespace, name) = (service.metadata.namespace.unwrap_or_default(), service.metadata.name.unwrap_or_default());
    let spec = service.spec.unwrap_or_default();
    let ports = spec.ports.into_iter().flatten().map(|port| Port {
        name: port.name.filter(|name| !name.is_empty()),
        protocol: port.protocol.as_deref().unwrap_or("TCP").to_lowercase(),
        number: u16::try_from(port.port).unwrap_or(0),
    });
    let neighbours = links.entry(namespace.clone()).or_default();
    match spec.cluster_ip.and_then(|ip| ip.parse().ok()) {
        Some(ip) => neighbours.insert(name, Link { ip, ports: ports.collect() }),
        None => neighbours.remove(&name),
    };
    if neighbours.is_empty() {
        links.remove(&namespace);
    }
}

fn variables(links: &Links, spec: &Spec) -> Environment {
    let api = links.get("default").and_then(|services| services.get_key_value("kubernetes"));
    let neighbours = links.get(spec.namespace()).filter(|_| spec.spec().enable_service_links != Some(false));
    let mut variables = Environment::new();
    for (name, Link { ip, ports }) in api.into_iter().chain(neighbours.into_iter().flatten()) {
        let mut set = |suffix: &str, value: String| {
            variables.insert(format!("{name}_{suffix}").to_uppercase().replace('-', "_"), value)
        };
        set("SERVICE_HOST", ip.to_string());
        for (at, Port { name, protocol, number }) in ports.iter().enumerate() {
            let url = format!("{protocol}://{}", SocketAddr::new(*ip, *number));
            if at == 0 {
                set("SERVICE_PORT", number.to_string());
                set("PORT", url.clone());
            }
            if let Some(name) = name {
                set(&format!("SERVICE_PORT_{name}"), number.to_string());
            }
            for (part, value) in
                [("", url), ("_PROTO", protocol.clone()), ("_PORT", number.to_string()), ("_ADDR", ip.to_string())]
            {
                set(&format!("PORT_{number}_{protocol}{part}"), value);
            }
        }
    }
    variables
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::example::spec;

    #[test]
    fn a_pod_sees_the_api_and_its_own_namespace() {
        let mut links = Links::new();
        for (namespace, name, ip) in [
            ("default", "kubernetes", "10.96.0.1"),
            ("ns", "my-db", "fd00::2"),
            ("ns", "headless", "None"),
            ("far", "x", "10.96.0.3"),
        ] {
            let spec = json!({"clusterIP": ip, "ports": [{"name": "sql-1", "port": 5432}]});
            apply(
                &mut links,
                serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}))
                    .unwrap(),
            );
        }
        let all = variables(&links, &spec(json!({})));
        assert_eq!(all["MY_DB_PORT_5432_TCP"], "tcp://[fd00::2]:5432");
        assert_eq!(all["MY_DB_SERVICE_PORT_SQL_1"], "5432");
        assert!(all.keys().all(|key| key.starts_with("MY_DB_") || key.starts_with("KUBERNETES_")));
        let unlinked = variables(&links, &spec(json!({"enableServiceLinks": false})));
        assert!(unlinked.len() == 8 && unlinked["KUBERNETES_SERVICE_HOST"] == "10.96.0.1");
    }
}
