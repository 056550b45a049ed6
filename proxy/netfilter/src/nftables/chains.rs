//! The rules. They name no service: all of that is in the sets.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use keelson_dataplane::{Family, Masquerade, Protocol, Settings};

use super::elements::{BYPASS_SLOT, OUTSIDE_SLOTS, Set, remember_chain};
use super::expression::{Field, Step, Verdict};
use super::shape::{Pick, Shape};
use crate::{FORMAT, MASQUERADE_MARK};

pub(super) const FORMAT_PREFIX: &str = "format-";
pub(super) const SERVICES: &str = "services";
pub(super) const DRAINING: &str = "draining";
const REFUSE: &str = "refuse";

const FRONTEND: [Field; 3] = [Field::Destination, Field::Protocol, Field::Port];
const DIALLED: [Field; 3] = [Field::DialledAddress, Field::Protocol, Field::DialledPort];

pub(super) struct Rule {
    /// Stored with the rule, for `nft list` and `explain`.
    pub(super) comment: String,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy)]
pub(super) struct Hook {
    pub(super) kind: &'static str,
    pub(super) number: i32,
    pub(super) priority: i32,
}

const PREROUTING: Hook = Hook { kind: "nat", number: libc::NF_INET_PRE_ROUTING, priority: libc::NF_IP_PRI_NAT_DST };
const OUTPUT: Hook = Hook { kind: "nat", number: libc::NF_INET_LOCAL_OUT, priority: libc::NF_IP_PRI_NAT_DST };
const INPUT: Hook = Hook { kind: "nat", number: libc::NF_INET_LOCAL_IN, priority: libc::NF_IP_PRI_NAT_SRC };
const POSTROUTING: Hook = Hook { kind: "nat", number: libc::NF_INET_POST_ROUTING, priority: libc::NF_IP_PRI_NAT_SRC };

pub(super) struct Chain {
    pub(super) name: String,
    pub(super) hook: Option<Hook>,
    pub(super) rules: Vec<Rule>,
}

pub(super) fn chain(name: impl Into<String>, hook: Option<Hook>, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name: name.into(), hook, rules: rules.into_iter().collect() }
}

pub(super) fn rule(comment: impl Into<String>, steps: impl IntoIterator<Item = Step>) -> Rule {
    Rule { comment: comment.into(), steps: steps.into_iter().collect() }
}

fn with(key: [Field; 3], last: Field) -> Vec<Field> {
    key.into_iter().chain([last]).collect()
}

pub(super) fn goto(chain: &str) -> Step {
    Step::Verdict(Verdict::Goto(chain.into()))
}

/// Conntrack picks up connections in mid-stream, such as those of a draining dataplane, and shows them to NAT as new.
fn pass_open_connections() -> [Rule; 2] {
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    const INIT: u8 = 1;
    let not_syn = Step::Test { field: Field::TcpFlags, mask: Some(vec![SYN | ACK]), value: vec![SYN], equal: false };
    let not_init = Step::Test { field: Field::FirstSctpChunk, mask: None, value: vec![INIT], equal: false };
    [(Protocol::Tcp, not_syn), (Protocol::Sctp, not_init)].map(|(protocol, test)| {
        rule("pass connections that are already open", [Step::protocol(protocol), test, Step::Verdict(Verdict::Return)])
    })
}

/// A chain that frontends share, and that exists for as long as one of them needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shared {
    Shape(Shape),
    Remember(u32),
}

impl Shared {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Shape(shape) => shape.chain(),
            Self::Remember(seconds) => remember_chain(*seconds),
        }
    }
}

/// Writes the chains of one family.
pub(super) struct Layout {
    family: Family,
    pods: Vec<IpNet>,
    masquerade_egress: bool,
    /// The address of the virtual services, in a table that leads to IPVS.
    ipvs: Option<IpAddr>,
}

impl Layout {
    pub(super) fn new(family: Family, settings: &Settings, ipvs: Option<IpAddr>) -> Self {
        let pods = settings.cluster_cidrs.iter().copied().filter(|cidr| Family::of(cidr.addr()) == family).collect();
        Self { family, pods, masquerade_egress: settings.masquerade_egress, ipvs }
    }

    pub(super) fn fixed(&self) -> Vec<Chain> {
        let dispatch = rule("find the frontend", [Step::Dispatch { key: FRONTEND.into(), map: Set::Frontends }]);
        let guards = [self.loopback()].into_iter().chain(self.ipvs.map(Into::into)).map(|private| {
            rule("for the node alone", [Step::within(Field::Destination, private), Step::Verdict(Verdict::Drop)])
        });
        let reset = rule("reset", [Step::protocol(Protocol::Tcp), Step::Reset]);
        let mut chains = vec![
            chain(format!("{FORMAT_PREFIX}{FORMAT}"), None, []),
            chain(REFUSE, None, [reset, rule("port unreachable", [Step::PortUnreachable])]),
            chain(SERVICES, None, pass_open_connections().into_iter().chain([dispatch])),
            chain("prerouting", Some(PREROUTING), guards.chain([rule("services", [goto(SERVICES)])])),
            chain("output", Some(OUTPUT), [rule("services", [goto(SERVICES)])]),
            chain("input", Some(INPUT), [Self::record_affinity()]),
            chain("postrouting", Some(POSTROUTING), self.postrouting()),
        ];
        chains.extend(self.ipvs.into_iter().flat_map(Self::undo_ipvs));
        chains
    }

    /// IPVS takes any packet from a backend to a client's port for a reply of its own, even where the client also dialled
    /// the backend directly. Conntrack knows better, and NAT has already corrected the flows that it translates.
    fn undo_ipvs(ip: IpAddr) -> [Chain; 2] {
        [("undo-ipvs-input", INPUT), ("undo-ipvs-output", POSTROUTING)].map(|(name, nat)| {
            let undo = rule(
                "restore the source that the client dialled",
                [Step::within(Field::Source, ip.into()), Step::RestoreSource],
            );
            chain(name, Some(Hook { kind: "filter", priority: nat.priority + 1, ..nat }), [undo])
        })
    }

    /// The rule does nothing, but a rule that asks about flows keeps conntrack running.
    pub(super) fn draining() -> [Chain; 2] {
        let keep = rule("keeps open flows translated", [Step::translated(), Step::Verdict(Verdict::Return)]);
        [chain(format!("{FORMAT_PREFIX}{FORMAT}"), None, []), chain(DRAINING, Some(POSTROUTING), [keep])]
    }

    pub(super) fn shared(&self, shared: &Shared) -> Chain {
        let rules = match *shared {
            Shared::Shape(shape) => self.serve(&shape),
            Shared::Remember(seconds) => {
                let remember = Step::Remember { key: with(DIALLED, Field::Source), map: Set::Affinity, seconds };
                vec![rule(format!("keep the client's backend for {seconds} s"), [remember])]
            }
        };
        chain(shared.name(), None, rules)
    }

    /// Only after translation does a packet show which backend was picked.
    fn record_affinity() -> Rule {
        rule("record affinity", [Step::translated(), Step::Dispatch { key: DIALLED.into(), map: Set::Sticky }])
    }

    fn postrouting(&self) -> Vec<Rule> {
        let marked = Step::has_bit(Field::Mark, MASQUERADE_MARK);
        // A tunnel would inherit the mark, and be masqueraded too.
        let unmark = Step::SetMark { bit: MASQUERADE_MARK, on: false };
        let hairpin = Step::Member { key: vec![Field::Source, Field::Destination], set: Set::Hairpin, expected: true };
        let mut rules = vec![
            Self::record_affinity(),
            rule("masquerade as marked", [marked, unmark, Step::Masquerade]),
            rule("masquerade hairpin", [Step::translated(), hairpin, Step::Masquerade]),
        ];
        if self.masquerade_egress {
            rules.extend(pass_open_connections());
            let inside = self.pods.iter().copied().chain([self.multicast()]);
            let leaving: Vec<_> = inside.map(|network| Step::within(Field::Destination, network).negated()).collect();
            rules.extend(self.pods.iter().map(|cidr| {
                let steps = [&[Step::within(Field::Source, *cidr)], &leaving[..], &[Step::Masquerade]].concat();
                rule("masquerade pod egress", steps)
            }));
        }
        rules
    }

    fn serve(&self, shape: &Shape) -> Vec<Rule> {
        let mut rules = Vec::new();
        if shape.ranged {
            let outsider = Step::Member { key: with(FRONTEND, Field::Source), set: Set::SourceRanges, expected: false };
            rules.push(rule("drop sources outside the ranges", [outsider, Step::Verdict(Verdict::Drop)]));
        }
        let mark = || Step::SetMark { bit: MASQUERADE_MARK, on: true };
        rules.push(match shape.masquerade {
            Masquerade::Always => rule("masquerade every client", [mark()]),
            Masquerade::Node | Masquerade::NonPod => rule("masquerade the node", [Step::from_node(), mark()]),
        });
        if shape.masquerade == Masquerade::NonPod {
            rules.push(rule("masquerade outside clients", self.not_pod().chain([mark()])));
        }
        let affinity = shape.affinity_seconds.is_some();
        for Rule { comment, steps } in shape.outside.iter().flat_map(|&pick| Self::pick(pick, OUTSIDE_SLOTS, affinity))
        {
            let outside = self.not_pod().chain([Step::from_node().negated()]);
            rules.push(rule(format!("outside clients: {comment}"), outside.chain(steps)));
        }
        let mut internal = Self::pick(shape.internal, 0, affinity);
        if let (Some(_), Pick::Among(_)) = (self.ipvs, shape.internal) {
            internal.insert(usize::from(affinity), Self::bypass_ipvs());
        }
        rules.extend(internal);
        rules
    }

    /// The node's own datagrams are not yet fragmented here, and IPVS drops what is larger than the backend's link.
    fn bypass_ipvs() -> Rule {
        let from_1_kib =
            Step::Test { field: Field::UdpLength, mask: Some(vec![0xfc, 0]), value: vec![0, 0], equal: false };
        let key = with(FRONTEND, Field::Random { first: BYPASS_SLOT, count: 1 });
        let steps =
            [Step::protocol(Protocol::Udp), from_1_kib, Step::from_node(), Step::Translate { key, map: Set::Backends }];
        rule("translate a large first datagram of the node without IPVS", steps)
    }

    fn pick(pick: Pick, first: u32, affinity: bool) -> Vec<Rule> {
        let drop = rule("drop", [Step::Verdict(Verdict::Drop)]);
        let count = match pick {
            Pick::Among(count) => count,
            Pick::Refuse => return vec![rule("refuse", [goto(REFUSE)])],
            Pick::Drop => return vec![drop],
        };
        let among = |count| Step::Translate { key: with(FRONTEND, Field::Random { first, count }), map: Set::Backends };
        let last = Step::Translate { key: with(FRONTEND, Field::Source), map: Set::Affinity };
        let mut rules = Vec::from_iter(affinity.then(|| rule("translate to the client's last backend", [last])));
        rules.push(rule(format!("translate to one of {count} slots from {first}, at random"), [among(count)]));
        // A packet that is here while a transaction commits sees the new elements through the old shape.
        rules.push(rule("translate to the first slot, if that one has just gone", [among(1)]));
        rules.push(drop);
        rules
    }

    fn not_pod(&self) -> impl Iterator<Item = Step> {
        self.pods.iter().map(|cidr| Step::within(Field::Source, *cidr).negated())
    }

    fn loopback(&self) -> IpNet {
        match self.family {
            Family::V4 => Ipv4Net::new_assert([127, 0, 0, 0].into(), 8).into(),
            Family::V6 => Ipv6Net::new_assert(std::net::Ipv6Addr::LOCALHOST, 128).into(),
        }
    }

    fn multicast(&self) -> IpNet {
        match self.family {
            Family::V4 => Ipv4Net::new_assert([224, 0, 0, 0].into(), 4).into(),
            Family::V6 => Ipv6Net::new_assert([0xff00, 0, 0, 0, 0, 0, 0, 0].into(), 8).into(),
        }
    }
}
