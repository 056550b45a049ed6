//! Removing idle flows and affinities. The programs only note when each was last used.

use std::collections::HashMap;
use std::time::Duration;

use keelson_dataplane::Result;
use keelson_ebpf::{Expiry, Flow, Pair, Phase, SCTP, Service, TCP, Totals, Tuple};
use nix::time::{ClockId, clock_gettime};

use crate::maps::Maps;
use crate::pins::Pins;
use crate::{Step, sys};

/// How long a flow may be idle, given the phase of each direction. The figures are those of conntrack under kube-proxy,
/// except that a closed connection need not be remembered for long: a new one can take its place at once.
fn patience(protocol: u16, phases: [Phase; 2], is_crowded: bool) -> Duration {
    let has_connections = matches!(protocol, TCP | SCTP);
    let is_unanswered = phases.contains(&Phase::SILENT) || phases.contains(&Phase::OPENING);
    Duration::from_secs(match phases {
        _ if phases.contains(&Phase::RESET) => 10,
        [Phase::FINISHED, Phase::FINISHED] => 10,
        _ if is_unanswered && is_crowded => 3,
        _ if is_unanswered && has_connections => 120,
        _ if is_unanswered => 30,
        _ if phases.contains(&Phase::FINISHED) => 60 * 60,
        _ if has_connections => 24 * 60 * 60,
        _ => 120,
    })
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Census {
    expired: Vec<(Tuple, u64)>,
    /// The flows that stay, have not ended, and differ from what the kernel would do by itself.
    pub(crate) translating: usize,
}

fn census(flows: &HashMap<Tuple, Flow>, now: Duration, is_crowded: bool) -> Census {
    let mut census = Census::default();
    for (key, flow) in flows {
        let other = flows.get(&flow.to.reply()).filter(|other| other.to.reply() == *key);
        if flow.has(Flow::REPLY) && other.is_some() {
            continue;
        }
        // Without its other half, which may be a moment away, it has had no answer.
        let other = other.copied().unwrap_or_default();
        let phases = [flow.phase, other.phase];
        if now > Duration::from_nanos(flow.seen.max(other.seen)) + patience(key.protocol, phases, is_crowded) {
            census.expired.push((*key, flow.seen));
        } else if flow.to != *key && !phases.contains(&Phase::RESET) && phases != [Phase::FINISHED; 2] {
            census.translating += 1;
        }
    }
    census
}

pub(crate) fn now() -> Result<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(Duration::from).step(|| "read the clock".into())
}

/// Also returns how many entries there were.
pub(crate) fn sweep_flows(pins: &Pins, maps: &Maps) -> Result<(Census, usize)> {
    let mut flows = HashMap::new();
    maps.flows.for_each(|key, flow| {
        flows.insert(key, flow);
    })?;
    let census = census(&flows, now()?, flows.len() > maps.flows.capacity() / 4 * 3);
    let program = pins.open_program("expire")?;
    for &(key, seen) in &census.expired {
        sys::run(&program, &Expiry { key, seen, ..Expiry::default() }).step(|| "remove an idle flow".into())?;
    }
    Ok((census, flows.len()))
}

/// Returns how many entries there were.
fn sweep_affinity(maps: &Maps) -> Result<usize> {
    let (visits, now) = (maps.affinity.all()?, now()?);
    for (visitor, visit) in &visits {
        let service = maps.frontends.get(&visitor.frontend)?.filter(|service| service.has(Service::AFFINITY));
        let until =
            |service: Service| Duration::from_nanos(visit.seen) + Duration::from_secs(service.affinity_seconds.into());
        let holds = service.is_some_and(|service| now <= until(service))
            && maps.members.get(&Pair { frontend: visitor.frontend, backend: visit.backend })?.is_some();
        // A client that has come back since the list was made keeps its new entry.
        if !holds && maps.affinity.get(visitor)? == Some(*visit) {
            maps.affinity.remove(visitor)?;
        }
    }
    Ok(visits.len())
}

/// Sweeps as often as the tables' use calls for: a scan costs some milliseconds even when it finds little.
#[derive(Default)]
pub(crate) struct Sweeper {
    /// As of the last sweep.
    last: Option<(Totals, usize)>,
    rounds_skipped: u32,
}

impl Sweeper {
    pub(crate) fn round(&mut self, pins: &Pins, maps: &Maps) -> Result<()> {
        const CALM_ROUNDS: u32 = 4;
        let totals = maps.totals.only()?;
        if let Some((before, entries)) = self.last {
            let lost = totals.flows_lost.saturating_sub(before.flows_lost);
            let at_most = entries + 2 * totals.entries_made.saturating_sub(before.entries_made) as usize;
            let is_calm = lost == 0 && at_most < maps.flows.capacity() / 4;
            if is_calm && (at_most == 0 || self.rounds_skipped < CALM_ROUNDS) {
                self.rounds_skipped = self.rounds_skipped.saturating_add(1);
                return Ok(());
            }
            if lost > 0 {
                tracing::warn!(lost, "new flows found the map `flows` full, or no free source port");
            }
        }
        let entries = sweep_flows(pins, maps)?.1 + sweep_affinity(maps)?;
        *self = Self { last: Some((totals, entries)), rounds_skipped: 0 };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use keelson_ebpf::UDP;

    use super::*;

    const START: Duration = Duration::from_secs(1000);

    fn both_ways(protocol: u16, [out, back]: [Phase; 2]) -> HashMap<Tuple, Flow> {
        let key = Tuple { protocol, source_port: 1, destination_port: 2, ..Tuple::default() };
        let (to, seen) = (Tuple { destination_port: 3, ..key }, START.as_nanos() as u64);
        let reply = Flow { to: key.reply(), seen, phase: back, flags: Flow::REPLY, counted: 0 };
        HashMap::from([(key, Flow { to, seen, phase: out, ..Flow::default() }), (to.reply(), reply)])
    }

    #[test]
    fn a_flow_lasts_as_long_as_its_state_deserves() {
        let cases = [
            ("established", TCP, [Phase::OPEN, Phase::OPEN], false, 86_400, 1),
            ("established in a crowded table", TCP, [Phase::OPEN, Phase::OPEN], true, 86_400, 1),
            ("half closed", TCP, [Phase::OPEN, Phase::FINISHED], false, 3600, 1),
            ("closed", TCP, [Phase::FINISHED, Phase::FINISHED], false, 10, 0),
            ("refused", TCP, [Phase::OPENING, Phase::RESET], false, 10, 0),
            ("handshake never finished", TCP, [Phase::OPENING, Phase::OPEN], false, 120, 1),
            ("flood", TCP, [Phase::OPENING, Phase::OPEN], true, 3, 1),
            ("one-way datagrams", UDP, [Phase::OPEN, Phase::SILENT], false, 30, 1),
            ("answered datagrams", UDP, [Phase::OPEN, Phase::OPEN], false, 120, 1),
        ];
        for (name, protocol, phases, is_crowded, seconds, translating) in cases {
            let flows = both_ways(protocol, phases);
            let after = |seconds| census(&flows, START + Duration::from_secs(seconds), is_crowded);
            assert_eq!(after(seconds), Census { expired: Vec::new(), translating }, "{name}");
            assert_eq!((after(seconds + 1).expired.len(), after(seconds + 1).translating), (1, 0), "{name}");
        }
    }

    #[test]
    fn traffic_in_either_direction_keeps_both() {
        for direction in [0, Flow::REPLY] {
            let mut flows = both_ways(UDP, [Phase::OPEN; 2]);
            flows.values_mut().filter(|flow| flow.flags == direction).for_each(|flow| flow.seen *= 2);
            assert_eq!(census(&flows, START * 2, false).expired, []);
        }
    }

    #[test]
    fn half_a_flow_expires_too() {
        let mut flows = both_ways(TCP, [Phase::OPEN; 2]);
        flows.retain(|_, flow| flow.has(Flow::REPLY));
        assert_eq!(census(&flows, START * 2, false).expired.len(), 1);
    }
}
