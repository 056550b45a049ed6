//! The policy filter, beside each mode.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use keelson_dataplane::{Family, FrontendKey, Mode, Protocol};
use keelson_dataplane_ebpf::filter::{Access, Capacity, Filter, Grant, MOST_RULES, RuleId, Table};
use keelson_dataplane_netfilter::{Closed, set_barrier};
use socket2::{Domain, Socket, Type};

use crate::lab::Host::{self, A, B, Client, Node, Outside};
use crate::lab::network::shell;
use crate::lab::traffic::{PATIENCE, SILENCE, receive};
use crate::lab::{Failure, Lab, all_to, cluster_ip, direct, kinds, node_port, skip, usual_keys};
use crate::wire::Packet;

every_mode! {
    ingress_admits_only_its_peers_and_the_node,
    egress_is_judged_by_the_real_backend,
    answers_pass_a_closed_direction,
    the_barrier_closes_isolated_directions_to_all_but_the_node,
}

ebpf_only! {
    ports_are_matched_by_protocol_range_and_destination,
    an_unknown_pod_is_held_until_it_is_known,
    an_open_connection_is_judged_again_after_a_change,
    a_rule_without_room_allows_nothing_until_there_is_some,
    the_filter_outlasts_a_restart_an_upgrade_and_a_switch,
    sctp_is_filtered,
}

const RULE: RuleId = RuleId(7);
const RANGES: [&str; 2] = ["10.244.1.0/24", "fd00:244::/64"];

fn pins(lab: &Lab) -> PathBuf {
    lab.ebpf.pin_path.with_file_name("keelson-policy")
}

/// `None` on a kernel that cannot run it.
fn filter(lab: &Lab, grants: u32) -> Option<Filter> {
    let filter = Filter::new(&pins(lab), Capacity { grants, connections: 4096 });
    filter.probe().inspect_err(|error| skip(&error.to_string())).ok().map(|()| filter)
}

fn enforce(lab: &Lab, table: &Table) -> Option<Filter> {
    let mut filter = filter(lab, 1024)?;
    assert_eq!(filter.sync(table).unwrap(), BTreeSet::new());
    Some(filter)
}

fn nets(host: Host) -> [IpNet; 2] {
    Family::ALL.map(|family| host.ip(family).into())
}

fn ingress(rules: &[RuleId]) -> Access {
    Access { ingress: Some(rules.into()), egress: None }
}

/// `pod` has `access` and the other pods are open, within closed pod ranges. `RULE` has `peers` and `ports`.
fn table(pod: Host, access: &Access, peers: &[Host], ports: &[Grant]) -> Table {
    let ranges = RANGES.map(|range| (range.parse().unwrap(), Access::CLOSED));
    let open = [Client, A, B].into_iter().flat_map(nets).map(|net| (net, Access::default()));
    let subjects = ranges.into_iter().chain(open).chain(nets(pod).map(|net| (net, access.clone()))).collect();
    let grants = peers.iter().flat_map(|&peer| nets(peer)).map(Grant::Peer).chain(ports.iter().copied());
    Table { subjects: Some(subjects), granted: grants.map(|grant| (RULE, grant)).collect(), revoked: Vec::new() }
}

fn servers(host: Host) -> impl Iterator<Item = FrontendKey> {
    kinds().map(move |kind| direct(host, cluster_ip(kind, 1)))
}

#[track_caller]
fn assert_dropped(lab: &Lab, from: Host, to: FrontendKey) {
    assert_eq!(lab.ask_in_vain(from, to), Err(Failure::NotDelivered), "{from:?} to {to}");
}

fn ingress_admits_only_its_peers_and_the_node(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    let Some(_filter) = enforce(lab, &table(A, &ingress(&[RULE]), &[Client], &[Grant::AnyPort])) else { return };
    for kind in kinds() {
        for key in [cluster_ip(kind, 1), node_port(kind, 30080), direct(A, cluster_ip(kind, 1))] {
            [Client, Node, A].into_iter().for_each(|from| assert_eq!(lab.ask(from, key).host, A));
        }
        assert_dropped(lab, B, cluster_ip(kind, 1));
        // Masquerading gives it the node's address, but not the node's privilege.
        assert_dropped(lab, Outside, node_port(kind, 30080));
    }
}

fn egress_is_judged_by_the_real_backend(lab: &mut Lab) {
    let keys = |number| Vec::from_iter(kinds().map(|kind| cluster_ip(kind, number)));
    lab.settings.masquerade_egress = true;
    lab.sync([(1, A), (2, B), (3, Node), (4, Outside)].into_iter().flat_map(|(n, host)| all_to(&keys(n), &[host])));
    let access = Access { ingress: Some(Vec::new()), egress: Some(vec![RULE]) };
    let Some(mut filter) = enforce(lab, &table(Client, &access, &[A, Outside], &[Grant::AnyPort])) else { return };
    for kind in kinds() {
        assert_eq!([1, 4].map(|number| lab.ask(Client, cluster_ip(kind, number)).host), [A, Outside]);
        [2, 3].into_iter().for_each(|number| assert_dropped(lab, Client, cluster_ip(kind, number)));
    }
    filter.apply(&table(Client, &access, &[Node], &[])).unwrap();
    keys(3).into_iter().for_each(|key| assert_eq!(lab.ask(Client, key).host, Node));
}

fn answers_pass_a_closed_direction(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    let access = Access { ingress: Some(vec![RULE]), egress: Some(Vec::new()) };
    let Some(_filter) = enforce(lab, &table(A, &access, &[Client, Outside], &[Grant::AnyPort])) else { return };
    for kind in kinds() {
        // As datagrams these are fragmented both ways.
        lab.dial(Client, cluster_ip(kind, 1)).transfer(lab, 5000);
        lab.dial(Outside, node_port(kind, 30080)).transfer(lab, 5000);
        lab.ask(Node, cluster_ip(kind, 1));
        let unserved = FrontendKey { port: 9, ..direct(A, cluster_ip(kind, 1)) };
        assert_eq!(lab.try_ask(Client, unserved), Err(Failure::Refused), "a reset or an ICMP error is an answer");
        assert_dropped(lab, A, direct(Client, unserved));
    }
}

fn the_barrier_closes_isolated_directions_to_all_but_the_node(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    let ranges = RANGES.map(|range| (range.parse().unwrap(), Closed { ingress: true, egress: true }));
    let pods = [(Client, false, false), (A, true, false), (B, false, true)];
    let pods =
        pods.into_iter().flat_map(|(pod, ingress, egress)| nets(pod).map(|net| (net, Closed { ingress, egress })));
    let mut subjects = BTreeMap::from_iter(pods.chain(ranges));
    set_barrier(&subjects).unwrap();
    for kind in kinds() {
        let service = cluster_ip(kind, 1);
        for (from, to) in [(Node, service), (A, service), (A, direct(Node, service)), (Client, direct(B, service))] {
            lab.ask(from, to);
        }
        for (from, to) in [
            (Client, service),
            (Outside, node_port(kind, 30080)),
            (B, direct(Client, service)),
            (B, direct(Node, service)),
        ] {
            assert_dropped(lab, from, to);
        }
    }

    let listing = || shell("nft --handle list table ip keelson-policy");
    let before = listing();
    set_barrier(&subjects).unwrap();
    assert_eq!(listing(), before, "what is in place is not written again");
    shell("nft flush table ip keelson-policy");
    set_barrier(&subjects).unwrap();
    let key = cluster_ip((Family::V4, Protocol::Udp), 1);
    assert_dropped(lab, Client, key);
    subjects.retain(|net, _| !nets(Client).contains(net));
    set_barrier(&subjects).unwrap();
    assert_dropped(lab, Client, direct(Outside, key));

    set_barrier(&BTreeMap::new()).unwrap();
    assert!(!shell("nft list tables").contains("keelson-policy"));
    lab.ask(Client, key);
}

fn ports_are_matched_by_protocol_range_and_destination(lab: &mut Lab) {
    let at = |host: Host, port, protocol| FrontendKey::new(host.at(Family::V4, port), protocol);
    let ports = [
        Grant::Ports { protocol: Protocol::Tcp, first: 7000, last: 8080 },
        Grant::PortAt(at(A, 8081, Protocol::Udp)),
        Grant::Endpoint(at(Outside, 8081, Protocol::Udp)),
    ];
    // The rule that counts is the last that fits.
    let rules = (100..).map(RuleId).take(MOST_RULES - 1).chain([RULE]).collect();
    let access = Access { ingress: None, egress: Some(rules) };
    let Some(_filter) = enforce(lab, &table(Client, &access, &[A, B], &ports)) else { return };
    for key in [at(A, 8080, Protocol::Tcp), at(A, 8081, Protocol::Udp), at(Outside, 8081, Protocol::Udp)] {
        lab.ask(Client, key);
    }
    for (host, port, protocol) in
        [(A, 8081, Protocol::Tcp), (A, 8080, Protocol::Udp), (B, 8081, Protocol::Udp), (Outside, 8080, Protocol::Tcp)]
    {
        assert_dropped(lab, Client, at(host, port, protocol));
    }
}

fn an_unknown_pod_is_held_until_it_is_known(lab: &mut Lab) {
    let known = table(A, &Access::default(), &[], &[]);
    let mut unknown = known.clone();
    unknown.subjects.as_mut().unwrap().retain(|net, _| !nets(A).contains(net));
    let Some(mut filter) = enforce(lab, &unknown) else { return };
    servers(A).for_each(|key| assert_dropped(lab, Client, key));
    servers(Outside).for_each(|key| assert_dropped(lab, A, key));
    filter.apply(&known).unwrap();
    servers(A).for_each(|key| assert_eq!(lab.ask(Client, key).host, A));
    servers(Outside).for_each(|key| assert_eq!(lab.ask(A, key).host, Outside));
}

fn an_open_connection_is_judged_again_after_a_change(lab: &mut Lab) {
    let access = Access { ingress: Some(vec![RULE]), egress: Some(Vec::new()) };
    let Some(mut filter) = enforce(lab, &table(A, &access, &[Client, B], &[Grant::AnyPort])) else { return };
    let open = |from, key| {
        let mut flow = lab.dial(from, key);
        flow.ask(lab);
        flow
    };
    let flows = Vec::from_iter(servers(A).map(|key| (open(Client, key), open(B, key))));
    filter.apply(&Table { revoked: nets(B).map(|net| (RULE, Grant::Peer(net))).into(), ..Table::default() }).unwrap();
    for (mut kept, mut cut) in flows {
        kept.push_from_server();
        kept.ask(lab);
        if cut.to.protocol == Protocol::Udp {
            assert_eq!(cut.exchange(lab, 1, SILENCE), Err(Failure::NotDelivered));
        }
    }
}

fn a_rule_without_room_allows_nothing_until_there_is_some(lab: &mut Lab) {
    let Some(mut filter) = filter(lab, 3) else { return };
    let filler = |last| (RuleId(1), Grant::Peer(IpAddr::from([192, 0, 2, last]).into()));
    let fillers = Vec::from([1, 2, 3].map(filler));
    filter.sync(&Table { granted: fillers.clone(), ..Table::default() }).unwrap();
    assert_eq!(filter.apply(&table(A, &ingress(&[RULE]), &[Client], &[Grant::AnyPort])).unwrap(), [RULE].into());
    servers(A).for_each(|key| assert_dropped(lab, Client, key));
    assert_eq!(filter.apply(&Table { revoked: fillers, ..Table::default() }).unwrap(), BTreeSet::new());
    servers(A).for_each(|key| assert_eq!(lab.ask(Client, key).host, A));
}

fn the_filter_outlasts_a_restart_an_upgrade_and_a_switch(lab: &mut Lab) {
    let key = cluster_ip((Family::V4, Protocol::Tcp), 1);
    lab.sync(all_to(&[key], &[A]));
    let admitting = |peers: &[Host]| table(A, &ingress(&[RULE]), peers, &[Grant::AnyPort]);
    let Some(first) = enforce(lab, &admitting(&[Client, B])) else { return };
    let mut flow = lab.dial(Client, key);
    flow.ask(lab);
    drop(first);
    assert_dropped(lab, Outside, key);

    let links = pins(lab).join("v1/links");
    let pinned = || BTreeSet::from_iter(fs::read_dir(&links).unwrap().map(|pin| pin.unwrap().path()));
    let own = pinned();
    own.iter().enumerate().for_each(|(index, pin)| fs::rename(pin, links.join(format!("earlier-{index}"))).unwrap());
    let mut second = enforce(lab, &admitting(&[Client])).unwrap();
    assert_eq!(pinned(), own);
    flow.push_from_server();
    assert_dropped(lab, B, key);

    lab.dataplane.cleanup().unwrap();
    lab.dataplane = lab.another(Mode::Nftables).unwrap();
    lab.sync([]);
    assert!(second.is_intact());
    lab.ask(Client, key);
    assert_dropped(lab, B, key);

    second.remove().unwrap();
    assert!(!pins(lab).exists());
    lab.ask(B, key);
}

/// With packets of its own making, so that it needs no SCTP in the kernel.
fn sctp_is_filtered(lab: &mut Lab) {
    const INIT: u8 = 1;
    let ports = [Grant::Ports { protocol: Protocol::Sctp, first: 9000, last: 9000 }];
    let Some(_filter) = enforce(lab, &table(A, &ingress(&[RULE]), &[Client], &ports)) else { return };
    let raw = |host| {
        let protocol = Some(i32::from(Protocol::Sctp.number()).into());
        lab.on(host, || Socket::new(Domain::IPV4, Type::RAW, protocol)).unwrap()
    };
    let (client, server) = (raw(Client), raw(A));
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    for port in [9001, 9000] {
        let packet = Packet::sctp(Client.at(Family::V4, 1234), A.at(Family::V4, port), INIT, &[0; 16]);
        client.send_to(&packet.payload, &A.at(Family::V4, 0).into()).unwrap();
    }
    let (first, _) = receive(&server).unwrap();
    assert_eq!(first[22..24], 9000_u16.to_be_bytes());
}
