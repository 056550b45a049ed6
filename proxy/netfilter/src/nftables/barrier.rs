//! Closes pods whose network policies cannot be programmed, with rules that any kernel with nftables takes.
//!
//! It knows no peers and no ports. It sits where the policy filter does, and so sees a connection's two real ends in
//! every mode. Conntrack tells it the answers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use ipnet::IpNet;
use keelson_dataplane::{Error, Family, Result};

use super::chains::{Chain, Hook, Rule, chain, goto, rule};
use super::expression::{Field, Step, Verdict};
use super::kernel::{Reader, TableId, Transaction, delete_table, has_chain};
use crate::netlink::Socket;

const TABLE: &str = "keelson-policy";
const SENDER: &str = "sender";
const RECEIVER: &str = "receiver";
const PASSING: &str = "passing";

/// After destinations are translated, and after IPVS has taken its packets from `input`.
const INPUT: Hook = Hook { kind: "filter", number: libc::NF_INET_LOCAL_IN, priority: 150 };
const FORWARD: Hook = Hook { kind: "filter", number: libc::NF_INET_FORWARD, priority: 50 };
/// IPVS forwards through this one.
const OUTPUT: Hook = Hook { number: libc::NF_INET_LOCAL_OUT, ..FORWARD };

/// The directions in which an address may have no new connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Closed {
    pub ingress: bool,
    pub egress: bool,
}

/// Makes the barrier `subjects`, where the longest prefix counts; none remove it. It outlasts the process. Nothing is
/// written if the kernel holds just that.
pub fn set_barrier(subjects: &BTreeMap<IpNet, Closed>) -> Result<()> {
    let mut socket = Socket::netfilter();
    let outcomes = Family::ALL.map(|family| {
        let own = subjects.iter().filter(|(net, _)| Family::of(net.addr()) == family);
        let mut own = Vec::from_iter(own.map(|(net, closed)| (*net, *closed)));
        own.sort_by_key(|(net, _)| Reverse(net.prefix_len()));
        write(&mut socket, family, &own)
    });
    let outcome = outcomes.into_iter().collect::<io::Result<()>>();
    outcome.map_err(|error| Error::failed(format!("change the nftables table {TABLE}"), error))
}

fn write(socket: &mut Socket, family: Family, subjects: &[(IpNet, Closed)]) -> io::Result<()> {
    if subjects.is_empty() {
        // A kernel without nftables has nothing to remove either.
        return if has_chain(socket, family, TABLE, PASSING) { delete_table(socket, family, TABLE) } else { Ok(()) };
    }
    let (table, chains) = (TableId { family, name: TABLE }, chains(family, subjects));
    // Each comment says all that its rule does.
    let wanted = chains.iter().flat_map(|it| it.rules.iter().map(|rule| (it.name.clone(), rule.comment.clone())));
    let held = Reader { socket, table }.rules()?;
    if wanted.eq(held) {
        return Ok(());
    }
    let mut transaction = Transaction::new(table);
    transaction.delete_table();
    transaction.add_table();
    chains.iter().for_each(|chain| transaction.add_chain(chain));
    transaction.commit(socket)
}

fn chains(family: Family, subjects: &[(IpNet, Closed)]) -> [Chain; 6] {
    let pods = subjects.iter().map(|(net, _)| *net).filter(|net| net.prefix_len() == net.max_prefix_len());
    let hairpins = pods.map(|pod| {
        pass(format!("{pod} to itself"), [Step::within(Field::Source, pod), Step::within(Field::Destination, pod)])
    });
    let answers = || pass("open connections", [Step::answered()]);
    let judge = |end: &str| rule(format!("judge the {end}"), [Step::Verdict(Verdict::Jump(end.into()))]);
    let onward = || rule("judge both ends", [goto(PASSING)]);
    [
        chain(SENDER, None, subjects.iter().map(|(net, closed)| gate(Field::Source, *net, closed.egress))),
        chain(RECEIVER, None, subjects.iter().map(|(net, closed)| gate(Field::Destination, *net, closed.ingress))),
        chain(PASSING, None, [answers()].into_iter().chain(hairpins).chain([judge(SENDER), judge(RECEIVER)])),
        chain("forward", Some(FORWARD), [onward()]),
        chain("output", Some(OUTPUT), of_the_node(family).chain([onward()])),
        // The node has an address of its own within its pod range.
        chain("input", Some(INPUT), of_the_node(family).chain([answers(), judge(SENDER)])),
    ]
}

fn gate(end: Field, net: IpNet, is_closed: bool) -> Rule {
    let (word, verdict) = if is_closed { ("drop", Verdict::Drop) } else { ("pass", Verdict::Return) };
    rule(format!("{word} {net}"), [Step::within(end, net), Step::Verdict(verdict)])
}

fn pass(what: impl std::fmt::Display, tests: impl IntoIterator<Item = Step>) -> Rule {
    rule(format!("pass {what}"), tests.into_iter().chain([Step::Verdict(Verdict::Return)]))
}

/// What no policy can forbid: the node's own packets, and IPv6's counterpart of ARP.
fn of_the_node(family: Family) -> impl Iterator<Item = Rule> {
    let is = |field, value| Step::Test { field, mask: None, value: vec![value], equal: true };
    let discovery = [("neighbour solicitations", 135), ("neighbour advertisements", 136)]
        .map(|(what, kind)| pass(what, [is(Field::Protocol, libc::IPPROTO_ICMPV6 as u8), is(Field::IcmpType, kind)]));
    [pass("the node", [Step::from_node()])]
        .into_iter()
        .chain(discovery.into_iter().filter(move |_| family == Family::V6))
}
