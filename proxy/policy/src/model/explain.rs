//! Which policy decides a connection. This reads the policies and not the table, so any node can answer for any pod.

use std::fmt;
use std::net::IpAddr;

use keelson_dataplane::FrontendKey;
use serde::{Deserialize, Serialize};

use super::{Model, grants};
use crate::policy::{Direction, Member, Rule};

/// A connection as the node at one of its ends sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leg {
    /// Egress is judged at the source, and ingress at the destination.
    pub direction: Direction,
    pub source: IpAddr,
    pub destination: FrontendKey,
    /// The node, if a process of its own is the client.
    pub opened_by: Option<String>,
}

/// What becomes of a leg whose pod is isolated.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ruling {
    #[serde(flatten)]
    pub leg: Leg,
    pub pod: String,
    pub allowed: bool,
    /// Those that allow it, or else those that isolate the pod.
    pub policies: Vec<String>,
}

impl fmt::Display for Ruling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Leg { direction, source, destination, .. } = &self.leg;
        let (leg, policies) =
            (format!("{source} to {destination}: {direction} of pod {}", self.pod), self.policies.join(", "));
        if self.allowed {
            write!(f, "allowed  {leg} is allowed by {policies}")
        } else {
            write!(f, "DROPPED  {leg} is isolated by {policies}, and no rule allows it")
        }
    }
}

impl Model {
    /// `None` if no policy has a say.
    pub(crate) fn rule_on(&self, leg: &Leg) -> Option<Ruling> {
        let (own, other) = match leg.direction {
            Direction::Ingress => (leg.destination.ip, leg.source),
            Direction::Egress => (leg.source, leg.destination.ip),
        };
        let (subject, peer) = (self.member_at(own)?, self.member_at(other));
        if own == other || leg.opened_by.as_deref() == Some(&*subject.pod.node) {
            return None;
        }
        let receiver = if leg.direction == Direction::Ingress { Some(subject) } else { peer };
        let allows = |rule: &Rule| {
            let has_peer = rule.has_block_around(other) || peer.is_some_and(|peer| rule.selects(peer));
            has_peer && rule.has_port(&leg.destination, receiver.map(|member| member.pod))
                || grants::dns_endpoints(rule, self.dns_stand_in()).any(|endpoint| endpoint == leg.destination)
        };
        let isolating = self.selecting(subject.name, subject.pod).filter(|it| it.1.isolates.contains(&leg.direction));
        let (allowing, silent): (Vec<_>, Vec<_>) = isolating.partition(|it| it.1.rules(leg.direction).any(&allows));
        let allowed = !allowing.is_empty();
        let policies = Vec::from_iter(if allowed { allowing } else { silent }.iter().map(|(name, _)| name.to_string()));
        (!policies.is_empty()).then(|| Ruling { leg: leg.clone(), pod: subject.name.to_string(), allowed, policies })
    }

    fn member_at(&self, ip: IpAddr) -> Option<Member<'_>> {
        let holders = self.pods.iter().filter(|(_, pod)| pod.ips.contains(&ip));
        holders.max_by_key(|(_, pod)| pod.created.clone()).map(|(name, pod)| self.member(name, pod))
    }
}
