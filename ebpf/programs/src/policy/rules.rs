//! Whether the pod at one end of a connection allows it.

use crate::kernel::any_below;
use crate::layout::{Address, Endpoint, Tuple};
use crate::maps::{is_granted, subject_at};
use crate::policy::{Grant, MOST_RULES};

#[derive(Clone, Copy)]
pub enum Side {
    Sender,
    Receiver,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// That end is not on this node.
    NoPod,
    Allowed,
    Denied,
}

#[inline(never)]
pub fn verdict(opener: &Tuple, side: Side) -> Verdict {
    let (own, peer) = match side {
        Side::Sender => (&opener.source, &opener.destination),
        Side::Receiver => (&opener.destination, &opener.source),
    };
    let Some(subject) = subject_at(own) else { return Verdict::NoPod };
    let rules = match side {
        Side::Sender => &subject.egress,
        Side::Receiver => &subject.ingress,
    };
    let has_allowed = |index: u32| allows(rules.ids[index as usize % MOST_RULES], peer, opener);
    if rules.is_isolated == 0 || any_below(rules.len, has_allowed) { Verdict::Allowed } else { Verdict::Denied }
}

#[inline(never)]
fn allows(rule: u64, peer: &Address, opener: &Tuple) -> bool {
    let receiver = opener.receiver();
    let anywhere = Endpoint::new(Address::default(), receiver.port, receiver.protocol);
    is_granted(&Grant::peer(rule, *peer, peer.is_v4(), 128))
        && (is_granted(&Grant::ports(rule, &anywhere, 32)) || is_granted(&Grant::ports(rule, &receiver, 32)))
        || is_granted(&Grant::endpoint(rule, &receiver))
}
