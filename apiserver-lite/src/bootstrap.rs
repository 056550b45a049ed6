//! The objects that every cluster has. They take the same pipeline as any other write.

use std::{net::SocketAddr, sync::Arc};

use futures::future::join_all;
use http::StatusCode;
use keelson_resources::{User, rbac};
use serde_json::{Value, json};

use crate::{
    aggregation,
    authn::{Identity, MASTERS},
    catalog::Kind,
    json::Json,
    rest::Call,
    server::Server,
    status::{Result, Status},
};

const NAMESPACES: [&str; 4] = ["default", "kube-node-lease", "kube-public", "kube-system"];

/// Brings a stored object up to what the server wants of it.
type Repair = fn(stored: &mut Value, wanted: &Value);

/// A call that the server makes under its own name.
pub(crate) fn own_call(server: &Arc<Server>, kind: Arc<Kind>, namespace: &str, name: &str) -> Call {
    Call::on_behalf(
        Arc::clone(server),
        kind,
        Arc::new(User::authenticated("system:apiserver", [MASTERS])),
        namespace,
        name,
    )
}

pub(crate) async fn install(server: &Arc<Server>) -> Result<()> {
    maintain(server).await?;
    ensure_all(server, rbac::bootstrap(), restore_grants).await
}

/// Puts back the system namespaces and priority classes, the built-in APIServices, and the `kubernetes` ServiceCIDR and Service.
pub(crate) async fn maintain(server: &Arc<Server>) -> Result<()> {
    let namespaces =
        NAMESPACES.map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
    let classes = [("cluster", 2_000_000_000), ("node", 2_000_001_000)].map(|(scope, value)| {
        json!({
            "apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass",
            "metadata": {"name": format!("system-{scope}-critical")},
            "value": value,
            "description": format!("For pods that the {scope} cannot work without."),
        })
    });
    let ranges = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR",
        "metadata": {"name": "kubernetes"},
        "spec": {"cidrs": server.allocator.ranges()},
    });
    ensure_all(
        server,
        namespaces.into_iter().chain(classes).chain([ranges]).chain(aggregation::builtin_services()).collect(),
        |_, _| (),
    )
    .await?;
    advertise(server).await
}

/// Points the `kubernetes` Service at the servers that are present, and publishes whom they trust.
pub(crate) async fn advertise(server: &Arc<Server>) -> Result<()> {
    match server.store.attend(server.address).await {
        Ok(present) => {
            let mut objects = own_service(server, present);
            objects.push(server.authenticator.published.clone());
            ensure_all(server, objects, restore_addresses).await?;
        }
        // Not a reason to refuse to start: an etcd that is out of space still serves reads.
        Err(error) => tracing::warn!("cannot tell the other API servers of this one: {error:#}"),
    }
    Ok(())
}

/// Every server comes to the same objects, so none undoes another's. They have one port and one family: the first's.
fn own_service(server: &Server, mut present: Vec<SocketAddr>) -> Vec<Value> {
    present.sort_by_key(|peer| (peer.ip().is_loopback(), peer.to_string()));
    let first = present.first().unwrap_or(&server.address);
    let (address, port) = (first.ip(), first.port());
    let alike = |peer: &&SocketAddr| peer.port() == port && peer.is_ipv4() == address.is_ipv4();
    let addresses = || present.iter().filter(alike).map(SocketAddr::ip).filter(|ip| !ip.is_loopback());
    let metadata = |labels: Value| json!({"namespace": "default", "name": "kubernetes", "labels": labels});
    let ports = json!([{"name": "https", "port": port, "protocol": "TCP"}]);
    let service = json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": metadata(json!({"component": "apiserver", "provider": "kubernetes"})),
        "spec": {
            "clusterIP": server.allocator.first_address(),
            "ports": [{"name": "https", "port": 443, "protocol": "TCP", "targetPort": port}],
        },
    });
    let endpoints = json!({
        "apiVersion": "v1", "kind": "Endpoints",
        "metadata": metadata(json!({"endpointslice.kubernetes.io/skip-mirror": "true"})),
        "subsets": [{"addresses": addresses().map(|ip| json!({"ip": ip})).collect::<Value>(), "ports": ports}],
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": metadata(json!({"kubernetes.io/service-name": "kubernetes"})),
        "addressType": if address.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": addresses().map(|ip| json!({"addresses": [ip], "conditions": {"ready": true}})).collect::<Value>(),
        "ports": ports,
    });
    // No pod could reach a server that advertises loopback, and no endpoint may name it.
    if address.is_loopback() { vec![service] } else { vec![service, endpoints, slice] }
}

fn restore_addresses(stored: &mut Value, wanted: &Value) {
    for (pointer, value) in
        ["/spec/ports", "/subsets", "/endpoints", "/ports", "/data"].map(|pointer| (pointer, wanted.pointer(pointer)))
    {
        if let Some(value) = value {
            stored.set(&pointer.split('/').skip(1).collect::<Vec<_>>(), value.clone());
        }
    }
}

/// Adds the rules and subjects that a default role or binding lacks, and removes none. Its owner can opt out.
fn restore_grants(stored: &mut Value, wanted: &Value) {
    let opted_out = stored["metadata"]["annotations"]["rbac.authorization.kubernetes.io/autoupdate"] == "false";
    // The rules of an aggregated role are its controller's business.
    if opted_out || stored["aggregationRule"].is_object() {
        return;
    }
    for field in ["rules", "subjects"] {
        let present = stored[field].items();
        let missing: Vec<_> = wanted[field].items().iter().filter(|grant| !present.contains(grant)).cloned().collect();
        if !missing.is_empty() {
            stored.set(&[field], [present, &missing].concat());
        }
    }
}

/// All at once, so that they share commits.
async fn ensure_all(server: &Arc<Server>, objects: Vec<Value>, repair: Repair) -> Result<()> {
    // Boxed, as each would otherwise hold the room for a whole write in one large allocation.
    join_all(objects.into_iter().map(|wanted| Box::pin(ensure(server, wanted, repair)))).await.into_iter().collect()
}

async fn ensure(server: &Arc<Server>, wanted: Value, repair: Repair) -> Result<()> {
    let kind =
        server.catalog.of(wanted["apiVersion"].text(), wanted["kind"].text()).ok_or_else(Status::no_such_path)?;
    let call = own_call(server, kind, wanted.namespace(), wanted.name());
    let wanted = call.complete(wanted, &[])?;
    let outcome = match call.current().map(|stored| stored.value()) {
        Ok(stored) => {
            let mut repaired = stored.clone();
            repair(&mut repaired, &wanted);
            if repaired == stored {
                return Ok(());
            }
            call.replace(repaired).await
        }
        Err(_) => match call.create(wanted).await {
            // Another server has made it meanwhile, and with it taken its address.
            Err(_) if call.current().is_ok() => return Ok(()),
            created => created,
        },
    };
    match outcome {
        // Someone else is writing it, and the next round will look at the result.
        Err(status) if status.code() == StatusCode::CONFLICT => Ok(()),
        outcome => outcome.map(drop),
    }
}
