//! Gives each LoadBalancer Service one address of each of its families.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, Node, Service, ServiceStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use keelson_balancer::record::{self, CONDITION};

use super::AddressRange;
use crate::observe::{Change, Key, Object, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::non_empty;

pub(crate) const BALANCER_ADDRESSES: Controller = Controller {
    names: &["service-lb-controller", "service"],
    component: "service-controller",
    serial: true,
    wake,
    plan,
};

/// `spec.loadBalancerIP` holds one address. This annotation holds one of each family.
const REQUESTED: &str = "keelson.dev/load-balancer-ips";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let Some(service) = change.of::<Service>() else { return };
    keys.extend(service.new.filter(|it| wants_address(it) || condition(it).is_some()).map(Object::key));
    let claims = |it: &Service| [occupied(it).collect(), requested(it).unwrap_or_default()].concat();
    if service.old.is_some_and(|old| !claims(old).is_empty()) && service.alters(claims) {
        let is_waiting = |it: &&Service| condition(it).is_some_and(|condition| condition.status != "True");
        keys.extend(world.all::<Service>().filter(is_waiting).map(Object::key));
    }
}

fn wants_address(service: &Service) -> bool {
    let spec = service.spec.as_ref();
    spec.is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer") && spec.load_balancer_class.is_none())
}

fn condition(service: &Service) -> Option<&Condition> {
    service.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == CONDITION)
}

/// The addresses outside the cluster's own ranges at which a Service is reached.
fn occupied(service: &Service) -> impl Iterator<Item = IpAddr> {
    let external = service.spec.iter().flat_map(|spec| &spec.external_ips).flatten();
    record::addresses(service).chain(external.filter_map(|ip| ip.parse().ok()))
}

fn requested(service: &Service) -> Result<Vec<IpAddr>, String> {
    let list = service.annotation(REQUESTED).or_else(|| service.spec.as_ref()?.load_balancer_ip.as_deref());
    let texts = list.unwrap_or_default().split(',').map(str::trim).filter(|text| !text.is_empty());
    texts.map(|text| text.parse().map_err(|_| format!("the requested {text:?} is not an IP address"))).collect()
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(service) = pass.object::<Service>() else { return };
    let old = service.status.clone().unwrap_or_default();
    let has_entries = old.load_balancer.as_ref().is_some_and(|it| it.ingress.iter().flatten().next().is_some());
    let is_anothers = has_entries && !record::is_assigned(service);
    let is_served = wants_address(service) && !pass.settings.load_balancer_pool.is_empty() && !is_anothers;
    let outcome = is_served.then(|| choose(service, &pass.settings.load_balancer_pool, pass.world));

    let addresses = outcome.clone().and_then(Result::ok).unwrap_or_default();
    let mut new = with_condition(old.clone(), outcome.as_ref(), pass);
    if !is_anothers && !record::addresses(service).eq(addresses.iter().copied()) {
        new.load_balancer.get_or_insert_default().ingress = non_empty(addresses.iter().map(entry).collect());
    }
    let step = Step::status(service, Some(&old), &new);
    plan.status = step.map(|step| match outcome {
        Some(Ok(_)) => step.announce(service, "EnsuredLoadBalancer", format!("Assigned {}", listed(&addresses))),
        Some(Err(cause)) => step.alert(service, "SyncLoadBalancerFailed", format!("No address: {cause}")),
        None => step,
    });
}

fn entry(address: &IpAddr) -> LoadBalancerIngress {
    LoadBalancerIngress { ip: Some(address.to_string()), ip_mode: Some("VIP".into()), ..Default::default() }
}

fn listed(addresses: &[IpAddr]) -> String {
    addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" and ")
}

fn with_condition(
    mut status: ServiceStatus,
    outcome: Option<&Result<Vec<IpAddr>, String>>,
    pass: &Pass,
) -> ServiceStatus {
    let mut conditions = status.conditions.take().unwrap_or_default();
    let position = conditions.iter().position(|condition| condition.type_ == CONDITION);
    let old = position.map(|position| conditions.remove(position));
    if let Some(outcome) = outcome {
        let (holds, reason) = if outcome.is_ok() { ("True", "FromPool") } else { ("False", "NoAddress") };
        let new = Condition {
            type_: CONDITION.into(),
            status: holds.into(),
            reason: reason.into(),
            message: outcome.as_ref().err().cloned().unwrap_or_default(),
            last_transition_time: old
                .filter(|old| old.status == holds)
                .map_or(Time(pass.now), |old| old.last_transition_time),
            observed_generation: None,
        };
        conditions.insert(position.unwrap_or(conditions.len()), new);
    }
    ServiceStatus { conditions: non_empty(conditions), ..status }
}

/// For each family: the requested address, else the one that the Service has, else the lowest that nobody wants.
fn choose(service: &Service, pool: &[AddressRange], world: &World) -> Result<Vec<IpAddr>, String> {
    let (requests, families) = (requested(service)?, families(service));
    let in_pool = |address: &IpAddr| pool.iter().any(|range| range.contains(*address));
    if let Some(address) = requests.iter().find(|address| !in_pool(address)) {
        return Err(format!("the requested {address} is not in the pool"));
    }
    if requests.len() != families.iter().filter(|ipv6| requests.iter().any(|it| it.is_ipv6() == **ipv6)).count() {
        return Err(format!(
            "the requested {} must be at most one of each of the Service's families",
            listed(&requests)
        ));
    }
    let others = || world.all::<Service>().filter(|other| other.uid() != service.uid());
    // Most passes keep what they have, and so look at no other object.
    let taken = LazyCell::new(|| others().flat_map(occupied).chain(node_addresses(world)).collect::<BTreeSet<_>>());
    let mut chosen = Vec::new();
    for &ipv6 in &families {
        let held = record::addresses(service).find(|address| address.is_ipv6() == ipv6 && in_pool(address));
        chosen.extend(match (requests.iter().find(|address| address.is_ipv6() == ipv6), held) {
            (Some(wanted), _) if held != Some(*wanted) && taken.contains(wanted) => {
                return Err(format!("the requested {wanted} is in use"));
            }
            (Some(&address), _) | (None, Some(address)) => Some(address),
            (None, None) => {
                let spoken_for: BTreeSet<_> = others().flat_map(|it| requested(it).unwrap_or_default()).collect();
                let mut all = pool.iter().flat_map(|range| range.addresses(ipv6));
                all.find(|address| !taken.contains(address) && !spoken_for.contains(address))
            }
        });
    }
    let policy = service.spec.as_ref().and_then(|spec| spec.ip_family_policy.as_deref());
    let needed = if policy == Some("RequireDualStack") { families.len() } else { 1 };
    if chosen.len() < needed { Err("the pool has no free address of the Service's family".into()) } else { Ok(chosen) }
}

/// For each of a Service's families, whether it is IPv6.
fn families(service: &Service) -> Vec<bool> {
    service.spec.iter().flat_map(|spec| &spec.ip_families).flatten().map(|family| family == "IPv6").collect()
}

fn node_addresses(world: &World) -> impl Iterator<Item = IpAddr> {
    let entries = world.all::<Node>().flat_map(|node| &node.status).flat_map(|status| &status.addresses).flatten();
    entries.filter_map(|entry| entry.address.parse().ok())
}
