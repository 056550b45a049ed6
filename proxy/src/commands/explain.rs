//! Finds the node that a connection meets first, and asks its proxy where it goes and what the policies say.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_dataplane::FrontendKey;
use keelson_policy::{Direction, Judgement, Leg};
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::proxies::{Proxies, api_error};
use crate::model::Outcome;
use crate::node::addresses;
use crate::query::{Explanation, PolicyQuery, Query};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Explained {
    #[serde(flatten)]
    pub(super) service: Explanation,
    pub(super) network_policy: Judgement,
}

pub(super) async fn run(
    proxies: &Proxies,
    frontend: FrontendKey,
    from: Option<&str>,
    namespace: &str,
    node: Option<&str>,
) -> Result<Explained> {
    let nodes = proxies.nodes(None).await?;
    let holder = |ip: IpAddr| nodes.iter().find(|node| holds(node, ip)).map(ResourceExt::name_any);
    let (source, home) = match from.map(|from| (from, from.parse::<IpAddr>())) {
        None => (None, None),
        Some((_, Ok(ip))) => (Some(ip.to_canonical()), holder(ip.to_canonical())),
        Some((name, _)) => match nodes.iter().find(|node| node.name_any() == name) {
            Some(node) => (address_like(node, frontend.ip), Some(name.to_owned())),
            None => locate_pod(proxies, name, namespace, &frontend).await?,
        },
    };
    ensure!(source.is_none_or(|ip| ip.is_ipv4() == frontend.ip.is_ipv4()), "the source is not of the address's family");
    // A node's address is translated by that node, wherever the client is.
    let dialled = nodes.iter().find(|node| addresses(node).any(|(_, ip)| ip == frontend.ip)).map(ResourceExt::name_any);
    let left = nodes.iter().find(|node| Some(node.name_any()) == home && dialled.is_some() && dialled != home);
    let behind = left.and_then(|node| address_like(node, frontend.ip));
    let met = node.map(Into::into).or(dialled).or(home).or(nodes.first().map(ResourceExt::name_any));
    let service: Explanation =
        proxies.ask(&met.unwrap_or_default(), &Query::Explain { frontend, source, behind }).await?;
    let query = PolicyQuery::Judge(legs(&service, source, behind.is_some(), &nodes));
    // The proxy of an earlier release still has the rest to say.
    let unanswered = |error| Judgement { rulings: Vec::new(), caveats: vec![format!("{error:#}")] };
    Ok(Explained { network_policy: proxies.ask(&service.node, &query).await.unwrap_or_else(unanswered), service })
}

/// The connection to each possible backend, as each of its two ends is judged. `travels` says whether it leaves the
/// client's node as it was dialled.
fn legs(found: &Explanation, source: Option<IpAddr>, travels: bool, nodes: &[Node]) -> Vec<Leg> {
    let met =
        nodes.iter().find(|node| node.name_any() == found.node).and_then(|it| address_like(it, found.frontend.ip));
    let Some(client) = source.or(met) else { return Vec::new() };
    let own_node = nodes.iter().find(|node| !travels && addresses(node).any(|(_, ip)| ip == client));
    let leg = |direction, source, destination| Leg {
        direction,
        source,
        destination,
        opened_by: own_node.map(ResourceExt::name_any),
    };
    let Some(decision) = &found.decision else {
        return [Direction::Egress, Direction::Ingress].map(|direction| leg(direction, client, found.frontend)).into();
    };
    let mut legs = Vec::from_iter(travels.then(|| leg(Direction::Egress, client, found.frontend)));
    for judged in decision.backends.iter().filter(|it| it.chosen && decision.outcome == Outcome::Forwarded) {
        let backend = FrontendKey::new(judged.backend.address(), found.frontend.protocol);
        let is_masqueraded = decision.masqueraded && judged.node.as_ref() != Some(&found.node);
        let arriving = if is_masqueraded { met } else { found.source };
        legs.extend((!travels).then(|| leg(Direction::Egress, client, backend)));
        legs.push(leg(Direction::Ingress, arriving.unwrap_or(client), backend));
    }
    legs
}

fn address_like(node: &Node, like: IpAddr) -> Option<IpAddr> {
    addresses(node).map(|(_, ip)| ip).find(|ip| ip.is_ipv4() == like.is_ipv4())
}

fn holds(node: &Node, ip: IpAddr) -> bool {
    let mut pod_cidrs = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    addresses(node).any(|(_, own)| own == ip)
        || pod_cidrs.any(|cidr| cidr.parse().is_ok_and(|cidr: IpNet| cidr.contains(&ip)))
}

/// The pod's address in the frontend's family, and its node.
async fn locate_pod(
    proxies: &Proxies,
    name: &str,
    namespace: &str,
    frontend: &FrontendKey,
) -> Result<(Option<IpAddr>, Option<String>)> {
    let (namespace, name) = name.split_once('/').unwrap_or((namespace, name));
    let pod = Api::<Pod>::namespaced(proxies.client.clone(), namespace).get_opt(name).await.map_err(api_error)?;
    let pod =
        pod.with_context(|| format!("{name:?} is not an address, a node, or a pod in the namespace {namespace}"))?;
    let listed = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
    let ip = listed.filter_map(|entry| entry.ip.parse().ok()).find(|ip: &IpAddr| ip.is_ipv4() == frontend.ip.is_ipv4());
    let ip =
        ip.with_context(|| format!("the pod {namespace}/{name} has no address in the family of {}", frontend.ip))?;
    Ok((Some(ip), pod.spec.and_then(|spec| spec.node_name)))
}
