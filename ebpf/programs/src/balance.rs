//! Choosing a backend, for sockets and packets alike.

use crate::layout::{Address, Clients, Endpoint, Pair, Pool, Service, Slot, Visit, Visitor};
use crate::maps::{AFFINITY, FRONTENDS, MEMBERS, SECOND, SLOTS, active_node, add, count, find, in_range, now, random};
use crate::stage::arguments;

/// How many backends least-connections compares. Of a larger pool it takes a random run.
const CANDIDATES: u32 = 16;

pub struct Request {
    pub source: Address,
    pub client: Clients,
    /// Places the flow in a Maglev table.
    pub hash: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Choice {
    Backend,
    Refuse,
    Drop,
}

/// The service that new flows to `frontend` meet.
#[inline(always)]
pub fn service_at(frontend: &Endpoint) -> Option<&'static Service> {
    let service = find(&FRONTENDS, frontend)?;
    active_node()?;
    Some(service)
}

/// Fills in the backend of `pair`.
#[inline(always)]
pub fn choose(request: &Request, pair: &mut Pair) -> Choice {
    match try_to_choose(request, pair) {
        // The proxy may just have removed the generation that the first try began with.
        Choice::Drop => try_to_choose(request, pair),
        choice => choice,
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn try_to_choose(request: &Request, pair: &mut Pair) -> Choice {
    arguments!(request, pair else Choice::Drop);
    let Some(service) = find(&FRONTENDS, &pair.frontend) else { return Choice::Drop };
    if service.has(Service::RESTRICTED) && !in_range(&pair.frontend, service.generation, &request.source) {
        return Choice::Drop;
    }
    let pool = if request.client == Clients::OUTSIDE { &service.external } else { &service.internal };
    let len = pool.len;
    if len == 0 {
        return if pool.drops == 0 { Choice::Refuse } else { Choice::Drop };
    }
    if service.has(Service::AFFINITY) && revisit(request, service, pair) {
        return Choice::Backend;
    }
    let start = if service.has(Service::MAGLEV) { request.hash } else { random() } % len;
    let next = Slot { frontend: pair.frontend, generation: service.generation, index: pool.first + start };
    let mut search = Search { next, pool: *pool, best: next.index, least: u64::MAX };
    if service.has(Service::LEAST_CONNECTIONS) {
        let _ = (0..len.min(CANDIDATES)).all(|_| consider_next(&mut search));
        search.next.index = search.best;
    }
    let Some(backend) = find(&SLOTS, &search.next) else { return Choice::Drop };
    pair.backend = *backend;
    if service.has(Service::AFFINITY) {
        remember(request, pair);
    }
    Choice::Backend
}

/// A walk through a pool, for the backend with the fewest open connections.
struct Search {
    next: Slot,
    pool: Pool,
    best: u32,
    least: u64,
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn consider_next(search: &mut Search) -> bool {
    arguments!(search else false);
    let Search { next, pool, .. } = search;
    let Some(backend) = find(&SLOTS, next) else { return false };
    let Some(member) = find(&MEMBERS, &Pair { frontend: next.frontend, backend: *backend }) else { return false };
    if member.open < search.least {
        (search.best, search.least) = (next.index, member.open);
    }
    next.index = if next.index + 1 == pool.first + pool.len { pool.first } else { next.index + 1 };
    true
}

/// Takes the client's last backend, if it is recent and still serves such a client.
#[inline(never)]
fn revisit(request: &Request, service: &Service, pair: &mut Pair) -> bool {
    let Some(visit) = find(&AFFINITY, &Visitor { frontend: pair.frontend, client: request.source }) else {
        return false;
    };
    let now = now();
    pair.backend = visit.backend;
    let holds = now <= visit.seen + u64::from(service.affinity_seconds) * SECOND
        && find(&MEMBERS, pair).is_some_and(|member| member.serves.contains(request.client));
    if holds {
        visit.seen = now;
    }
    holds
}

#[inline(never)]
fn remember(request: &Request, pair: &Pair) {
    let visitor = Visitor { frontend: pair.frontend, client: request.source };
    // With the map full the client is served all the same.
    let _ = AFFINITY.insert(visitor, Visit { backend: pair.backend, seen: now() }, 0);
    count(|totals| &mut totals.entries_made, 1);
}

#[inline(always)]
pub fn connection_opened(pair: &Pair) {
    if let Some(member) = find(&MEMBERS, pair) {
        add(&mut member.connections, 1);
        add(&mut member.open, 1);
    }
}

#[inline(always)]
pub fn connection_closed(pair: &Pair) {
    // A backend that left and came back counts from zero, and never had this connection.
    if let Some(member) = find(&MEMBERS, pair)
        && add(&mut member.open, -1) as i64 <= 0
    {
        add(&mut member.open, 1);
    }
}
