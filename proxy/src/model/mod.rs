//! Services, slices and pods in; changes to the table of frontends out. No I/O and no clock.
//!
//! An update marks its owner, a service or a pod, as dirty. `settle` then works out the `claims` of the dirty owners
//! alone, and reports the keys whose winning claim differs from the table.

mod claims;
mod explain;
mod objects;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use keelson_client::{Name, Update};
use keelson_dataplane::{Change, FrontendKey, Frontends, Mode, Settings};

pub(crate) use self::claims::Kind;
use self::claims::{Claim, Context};
pub(crate) use self::explain::{Decision, Outcome};
pub(crate) use self::objects::{PROXY_NAME_LABEL, Pod, Service, Slice};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Options {
    pub(crate) cluster_cidrs: Vec<IpNet>,
    pub(crate) masquerade_all: bool,
    pub(crate) masquerade_egress: bool,
    pub(crate) node_port_addresses: NodePortAddresses,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum NodePortAddresses {
    #[default]
    All,
    Primary,
    Within(Vec<IpNet>),
}

/// What the Node object says of this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NodeFacts {
    pub(crate) zone: Option<String>,
    pub(crate) primary_ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Service(Name),
    Pod(Name),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => write!(f, "service {name}"),
            Self::Pod(name) => write!(f, "pod {name}"),
        }
    }
}

/// What a load balancer is told on a service's health check node port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HealthCheck {
    pub(crate) port: u16,
    pub(crate) local_endpoints: usize,
    /// The node's addresses that answer.
    pub(crate) addresses: Vec<IpAddr>,
}

/// What follows from the updates since the last `settle`.
#[derive(Default)]
pub(crate) struct Settled {
    pub(crate) changes: Vec<Change>,
    pub(crate) health_checks: Vec<(Name, Option<HealthCheck>)>,
    /// What an owner asks for and does not get.
    pub(crate) warnings: Vec<(Owner, String)>,
    /// When the changes behind the changed slices happened.
    pub(crate) triggers: Vec<Timestamp>,
}

pub(crate) struct Model {
    context: Context,
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    /// Pairs of a service's name and the name of one of its slices.
    slices_by_service: BTreeSet<(Name, Box<str>)>,
    pods: BTreeMap<Name, Pod>,
    /// Nothing may be taken from the kernel on the strength of a partial picture.
    listed: Listed,
    dirty: BTreeSet<Owner>,
    triggers: Vec<Timestamp>,
    keys_by_owner: BTreeMap<Arc<Owner>, Vec<FrontendKey>>,
    /// The winner first.
    claims: BTreeMap<FrontendKey, Vec<(Arc<Owner>, Claim)>>,
    table: Frontends,
}

#[derive(Default)]
struct Listed {
    services: bool,
    slices: bool,
    pods: bool,
    node: bool,
}

/// Stores or removes the object, and tells whether that changed anything.
fn store<T: PartialEq>(objects: &mut BTreeMap<Name, T>, name: &Name, object: Option<T>) -> bool {
    let changed = objects.get(name) != object.as_ref();
    match object {
        Some(object) => objects.insert(name.clone(), object),
        None => objects.remove(name),
    };
    changed
}

impl Model {
    pub(crate) fn new(node_name: String, options: Options, mode: Mode) -> Self {
        Self {
            context: Context { node_name, options, node: NodeFacts::default(), addresses: Vec::new(), mode },
            services: BTreeMap::new(),
            slices: BTreeMap::new(),
            slices_by_service: BTreeSet::new(),
            pods: BTreeMap::new(),
            listed: Listed::default(),
            dirty: BTreeSet::new(),
            triggers: Vec::new(),
            keys_by_owner: BTreeMap::new(),
            claims: BTreeMap::new(),
            table: Frontends::new(),
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        matches!(self.listed, Listed { services: true, slices: true, pods: true, node: true })
    }

    pub(crate) fn table(&self) -> &Frontends {
        &self.table
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings {
            cluster_cidrs: self.context.options.cluster_cidrs.clone(),
            masquerade_egress: self.context.options.masquerade_egress,
            node_addresses: self.context.addresses.clone(),
        }
    }

    pub(crate) fn owner(&self, key: &FrontendKey) -> Option<&Owner> {
        self.holder(key).map(|(owner, _)| owner)
    }

    pub(crate) fn service_uid(&self, name: &Name) -> Option<&str> {
        self.services.get(name)?.uid.as_deref()
    }

    pub(crate) fn update_services(&mut self, update: Update<Service>) {
        self.listed.services |= matches!(update, Update::All(_));
        for (name, service) in update.into_each(&self.services) {
            if store(&mut self.services, &name, service) {
                self.dirty.insert(Owner::Service(name));
            }
        }
    }

    pub(crate) fn update_slices(&mut self, update: Update<Slice>) {
        let is_listing = matches!(update, Update::All(_));
        self.listed.slices |= is_listing;
        for (name, slice) in update.into_each(&self.slices) {
            let old = self.slices.get(&name);
            if old == slice.as_ref() {
                continue;
            }
            if let Some(old) = old {
                self.slices_by_service.remove(&(old.service.clone(), name.name.clone()));
                self.dirty.insert(Owner::Service(old.service.clone()));
            }
            if let Some(new) = &slice {
                self.slices_by_service.insert((new.service.clone(), name.name.clone()));
                self.dirty.insert(Owner::Service(new.service.clone()));
                let is_news = !is_listing && old.is_none_or(|old| old.triggered != new.triggered);
                self.triggers.extend(new.triggered.filter(|_| is_news));
            }
            store(&mut self.slices, &name, slice);
        }
    }

    pub(crate) fn update_pods(&mut self, update: Update<Pod>) {
        self.listed.pods |= matches!(update, Update::All(_));
        for (name, pod) in update.into_each(&self.pods) {
            if store(&mut self.pods, &name, pod) {
                self.dirty.insert(Owner::Pod(name));
            }
        }
    }

    pub(crate) fn set_node(&mut self, node: NodeFacts) {
        self.listed.node = true;
        self.set_context(Context { node, ..self.context.clone() });
    }

    pub(crate) fn set_addresses(&mut self, addresses: Vec<IpAddr>) {
        self.set_context(Context { addresses, ..self.context.clone() });
    }

    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.set_context(Context { mode, ..self.context.clone() });
    }

    fn set_context(&mut self, context: Context) {
        if context != self.context {
            self.context = context;
            self.dirty.extend(self.services.keys().cloned().map(Owner::Service));
            self.dirty.extend(self.pods.keys().cloned().map(Owner::Pod));
        }
    }

    pub(crate) fn settle(&mut self) -> Settled {
        let mut settled = Settled { triggers: std::mem::take(&mut self.triggers), ..Settled::default() };
        let mut touched = BTreeSet::new();
        for owner in std::mem::take(&mut self.dirty) {
            let claims = match &owner {
                Owner::Service(name) => self.settle_service(name, &mut settled),
                Owner::Pod(name) => self.pods.get(name).map_or_else(Vec::new, |pod| self.context.pod_claims(pod)),
            };
            self.replace_claims(Arc::new(owner), claims, &mut touched);
        }
        for key in touched {
            self.settle_key(key, &mut settled);
        }
        // Removals first, so that they make room.
        settled.changes.sort_by_key(|change| change.frontend.is_some());
        settled
    }

    fn settle_service(&self, name: &Name, settled: &mut Settled) -> Vec<Claim> {
        let (service, slices) = (self.services.get(name), self.slices_of(name));
        let port = service.and_then(|service| service.health_check_port);
        settled.health_checks.push((name.clone(), port.map(|port| self.health_check(port, &slices))));
        let Some(service) = service else { return Vec::new() };
        if !self.context.mode.offers(service.balancing) {
            let warning = format!("{} mode lacks the balancing that the service asks for", self.context.mode);
            settled.warnings.push((Owner::Service(name.clone()), warning));
        }
        self.context.service_claims(service, &slices)
    }

    /// Terminating endpoints do not count, so that the load balancer moves on while they still serve.
    fn health_check(&self, port: u16, slices: &[&Slice]) -> HealthCheck {
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        let local = endpoints.filter(|endpoint| endpoint.ready && self.context.place().holds(endpoint));
        let (v4, v6): (BTreeSet<_>, BTreeSet<_>) = local.map(|endpoint| endpoint.ip).partition(IpAddr::is_ipv4);
        let addresses = self.context.addresses.iter().copied().filter(|ip| self.context.serves_node_ports(ip));
        HealthCheck { port, local_endpoints: v4.len().max(v6.len()), addresses: addresses.collect() }
    }

    fn replace_claims(&mut self, owner: Arc<Owner>, claims: Vec<Claim>, touched: &mut BTreeSet<FrontendKey>) {
        for key in self.keys_by_owner.remove(&owner).unwrap_or_default() {
            self.claims.entry(key).or_default().retain(|(claimant, _)| *claimant != owner);
            touched.insert(key);
        }
        if !claims.is_empty() {
            self.keys_by_owner.insert(owner.clone(), claims.iter().map(|claim| claim.key).collect());
        }
        for claim in claims {
            touched.insert(claim.key);
            self.claims.entry(claim.key).or_insert_with(|| Vec::with_capacity(1)).push((owner.clone(), claim));
        }
    }

    fn settle_key(&mut self, key: FrontendKey, settled: &mut Settled) {
        let rivals = self.claims.entry(key).or_default();
        rivals.sort_by_key(|(owner, claim)| (claim.kind, claim.created, owner.clone()));
        let Some(((winner, claim), losers)) = rivals.split_first() else {
            self.claims.remove(&key);
            settled.changes.extend(self.table.remove(&key).map(|_| Change { key, frontend: None }));
            return;
        };
        for (loser, _) in losers.iter().filter(|(loser, _)| loser != winner) {
            settled.warnings.push((Owner::clone(loser), format!("{key} is already taken by {winner}")));
        }
        if self.table.get(&key) != Some(&claim.frontend) {
            self.table.insert(key, claim.frontend.clone());
            settled.changes.push(Change { key, frontend: Some(claim.frontend.clone()) });
        }
    }

    fn holder(&self, key: &FrontendKey) -> Option<(&Owner, &Claim)> {
        self.claims.get(key)?.first().map(|(owner, claim)| (&**owner, claim))
    }

    fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        let pairs = self.slices_by_service.range((service.clone(), Box::default())..);
        let own = pairs.take_while(|(owner, _)| owner == service);
        own.filter_map(|(_, name)| self.slices.get(&Name { name: name.clone(), ..service.clone() })).collect()
    }
}
