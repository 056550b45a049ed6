//! Chooses the node that answers for a Service's addresses. A move breaks connections, so a node keeps them for as long
//! as no other is better placed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use keelson_balancer::record::{self, ANNOUNCER, LEASE_NAMESPACE};
use serde_json::json;

use crate::conditions::{self, Condition};
use crate::network::packing::SERVICE_LABEL;
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::after;

pub(crate) const BALANCER_NODES: Controller = Controller {
    names: &["service-lb-announcer-controller"],
    component: "service-controller",
    serial: false,
    wake,
    plan,
};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let matters = |it: &&Service| record::is_assigned(it) || record::announcer(it).is_some();
    keys.extend(change.of::<Service>().and_then(|it| it.new).filter(matters).map(Object::key));
    for slice in change.of::<EndpointSlice>().iter().flat_map(|it| it.sides()) {
        let service = slice.label(SERVICE_LABEL).and_then(|name| world.get::<Service>(slice.namespace(), name));
        keys.extend(service.filter(matters).filter(|it| is_local(it)).map(Object::key));
    }
    // A renewal changes nothing, but a node that returns from silence begins a new tenure.
    let lease = change.of::<Lease>().filter(|it| it.object.namespace() == LEASE_NAMESPACE);
    if lease.is_some_and(|it| it.alters(|lease| lease.spec.as_ref().map(|spec| &spec.acquire_time)))
        || change.of::<Node>().is_some_and(|it| it.alters(|node| (is_ready(node), node.label(EXCLUDED).is_some())))
    {
        keys.extend(world.all::<Service>().filter(matters).map(Object::key));
    }
}

fn is_local(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.external_traffic_policy.as_deref() == Some("Local"))
}

fn is_ready(node: &Node) -> bool {
    node.status.as_ref().and_then(|status| conditions::find(&status.conditions, "Ready")).is_some_and(|it| it.is_true())
}

/// A node that would deliver the Service's traffic, if it came there.
struct Candidate<'a> {
    name: &'a str,
    /// Whether it has an endpoint that is not terminating, then whether its kubelet is ready.
    merit: (bool, bool),
    /// When its Lease runs out, by our own clock.
    expiry: Timestamp,
    /// Whether it has renewed its Lease for a whole term without a break.
    is_established: bool,
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(service) = pass.object::<Service>() else { return };
    let candidates = if record::is_assigned(service) { candidates(service, pass.world) } else { Vec::new() };
    let elected = elect(&candidates, service, pass.now);
    if let Some(elected) = elected {
        plan.revisit(if elected.expiry > pass.now { elected.expiry } else { after(pass.now, 1) });
    }
    let name = elected.map(|elected| elected.name);
    if name != record::announcer(service) {
        let step = Step::patch(service, json!({"metadata": {"annotations": {ANNOUNCER: name}}}));
        plan.push(match name {
            Some(name) => step.announce(service, "UpdatedLoadBalancer", format!("Announcing from {name}")),
            None => step,
        });
    }
}

fn elect<'a>(candidates: &'a [Candidate<'a>], service: &Service, now: Timestamp) -> Option<&'a Candidate<'a>> {
    let is_holder = |candidate: &Candidate| Some(candidate.name) == record::announcer(service);
    let holder = candidates.iter().find(|it| is_holder(it));
    // When the API returns from an outage, every node has been silent, and the first to speak is no better for it.
    let needs_witness = holder.is_some_and(|holder| holder.expiry <= now);
    let alive = candidates.iter().filter(|it| it.expiry > now && (it.is_established || !needs_witness));
    let lot = |candidate: &Candidate| {
        let mut hasher = DefaultHasher::new();
        (service.uid(), candidate.name).hash(&mut hasher);
        hasher.finish()
    };
    alive.max_by_key(|it| (it.merit, is_holder(it), lot(it))).or(holder)
}

fn candidates<'a>(service: &Service, world: &'a World) -> Vec<Candidate<'a>> {
    let endpoints = is_local(service).then(|| nodes_with_endpoints(service, world));
    let candidate = |lease: &'a Lease| {
        let node = world.get::<Node>("", lease.name()).filter(|node| node.label(EXCLUDED).is_none())?;
        let has_ready_endpoint = endpoints.as_ref().map_or(Some(true), |nodes| nodes.get(node.name()).copied())?;
        let spec = lease.spec.as_ref()?;
        let term = spec.lease_duration_seconds?;
        Some(Candidate {
            name: node.name(),
            merit: (has_ready_endpoint, is_ready(node)),
            expiry: after(world.seen(&lease.key())?.max(world.last_outage), term),
            is_established: after(spec.acquire_time.as_ref()?.0, term) <= spec.renew_time.as_ref()?.0,
        })
    };
    world.within::<Lease>(LEASE_NAMESPACE).filter_map(candidate).collect()
}

/// The nodes whose proxies have an endpoint to use, and whether it is a ready one.
fn nodes_with_endpoints<'a>(service: &Service, world: &'a World) -> BTreeMap<&'a str, bool> {
    let slices = world.find::<EndpointSlice>(Term::Labelled(service.namespace(), (SERVICE_LABEL, service.name())));
    let mut nodes = BTreeMap::new();
    for endpoint in slices.flat_map(|slice| &slice.endpoints) {
        let state = endpoint.conditions.clone().unwrap_or_default();
        let is_ready = state.ready != Some(false);
        let is_last_resort = state.serving == Some(true) && state.terminating == Some(true);
        if let Some(node) = endpoint.node_name.as_deref().filter(|_| is_ready || is_last_resort) {
            *nodes.entry(node).or_default() |= is_ready;
        }
    }
    nodes
}
