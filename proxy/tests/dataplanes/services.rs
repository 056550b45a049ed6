//! Where a new connection goes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use ipnet::IpNet;
use keelson_dataplane::{Client, Family, Frontend, FrontendKey, Masquerade, Protocol, Target};
use socket2::{Domain, Socket, Type};

use crate::lab::Host::{self, A, B, Node, Outside};
use crate::lab::{
    CLIENTS, Failure, Lab, all_to, cluster_ip, direct, each_client, kinds, network, node_port, skip, target, to,
    usual_keys,
};

every_mode! {
    every_client_reaches_a_pod,
    every_client_reaches_a_backend_on_a_host,
    sctp_is_carried,
    connections_spread_over_addresses_and_ports,
    a_mapped_address_reaches_an_ipv4_service,
    a_pod_reaches_itself,
    no_backend_means_refusal,
    outside_clients_have_a_target_of_their_own,
    a_load_balancer_address_is_served_and_left_to_its_announcer,
    masquerade_follows_the_frontend,
    source_ranges_admit_only_their_clients,
    affinity_holds_until_its_backend_leaves,
    affinity_ends_after_its_timeout,
    pod_egress_is_masqueraded_and_answers_are_not,
    a_loopback_frontend_serves_the_node_alone,
    other_ports_of_a_frontend_address_are_untouched,
}

fn every_client_reaches_a_pod(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    for (client, key) in each_client(&usual_keys()) {
        assert_eq!(lab.ask(client, key).host, A, "{client:?} to {key}");
    }
}

fn every_client_reaches_a_backend_on_a_host(lab: &mut Lab) {
    for host in [Node, Outside] {
        lab.sync(all_to(&usual_keys(), &[host]));
        for (client, key) in each_client(&usual_keys()) {
            assert_eq!(lab.ask(client, key).host, host, "{client:?} to {key}");
        }
    }
}

fn sctp_is_carried(lab: &mut Lab) {
    if let Err(error) = Socket::new(Domain::IPV6, Type::STREAM, Some(libc::IPPROTO_SCTP.into())) {
        return skip(&format!("this kernel has no SCTP sockets: {error}"));
    }
    lab.serve(Protocol::Sctp);
    let keys = Family::ALL.map(|family| (family, Protocol::Sctp)).map(|it| [cluster_ip(it, 1), node_port(it, 30080)]);
    lab.sync(all_to(&keys.concat(), &[A]));
    for (client, key) in each_client(&keys.concat()) {
        // There the node sizes its packets for loopback, and no mode gets larger ones through.
        let is_own_address = (client, key.ip) == (Node, Node.ip(key.family()));
        let len = if is_own_address { 1000 } else { 3000 };
        // Bound, because an association otherwise lists all of its host's addresses, which no proxy translates.
        assert_eq!(lab.dial_from_port(client, 0, key).transfer(lab, len).host, A, "{client:?} to {key}");
    }
}

fn connections_spread_over_addresses_and_ports(lab: &mut Lab) {
    for key in kinds().map(|kind| cluster_ip(kind, 1)) {
        let places = [(A, 8080), (A, 8081), (B, 8080)];
        let backends = places.map(|(host, port)| host.at(key.family(), port).into());
        lab.sync([(key, Frontend::new(Target::backends_or(backends, Target::Refuse)))]);
        let mut counts = BTreeMap::new();
        for answer in (0..300).map(|_| lab.ask(Host::Client, key)) {
            *counts.entry((answer.host, answer.port)).or_insert(0) += 1;
        }
        // Over five standard deviations either way.
        assert!(
            counts.keys().eq(&places) && counts.values().all(|count| (55..=145).contains(count)),
            "{key}: {counts:?}"
        );
    }
}

fn a_mapped_address_reaches_an_ipv4_service(lab: &mut Lab) {
    let keys: Vec<_> = usual_keys().into_iter().filter(|key| key.family() == Family::V4).collect();
    lab.settings.cluster_cidrs.truncate(1);
    lab.sync(all_to(&keys, &[A]));
    for (client, key) in each_client(&keys) {
        let mapped = FrontendKey { ip: format!("::ffff:{}", key.ip).parse().unwrap(), ..key };
        assert_eq!(lab.ask(client, mapped).host, A);
    }
}

fn a_pod_reaches_itself(lab: &mut Lab) {
    for masquerade in Masquerade::ALL {
        lab.sync(usual_keys().into_iter().map(|key| (key, Frontend { masquerade, ..to(key, &[A]) })));
        for key in usual_keys() {
            assert_eq!(lab.ask(A, key).host, A);
        }
    }
}

fn no_backend_means_refusal(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[]));
    for (client, key) in each_client(&usual_keys()) {
        // A netfilter rule that rejects the node's own datagram also fails the send.
        let fails_at_once = Err(Failure::Other(std::io::ErrorKind::PermissionDenied));
        let result = lab.try_ask(client, key);
        assert!(
            result == Err(Failure::Refused) || client == Node && result == fails_at_once,
            "{client:?} to {key}: {result:?}"
        );
    }
}

fn outside_clients_have_a_target_of_their_own(lab: &mut Lab) {
    let local = |key, external| (key, Frontend { external, masquerade: Masquerade::Node, ..to(key, &[A]) });
    lab.sync(usual_keys().into_iter().map(|key| local(key, target(key, &[B]))));
    for (client, key) in each_client(&usual_keys()) {
        assert_eq!(lab.ask(client, key).host, if client == Outside { B } else { A }, "{client:?} to {key}");
    }
    lab.sync(usual_keys().into_iter().map(|key| local(key, Target::Drop)));
    for key in usual_keys() {
        assert_eq!((lab.ask(Node, key).host, lab.ask(Host::Client, key).host), (A, A));
        assert_eq!(lab.ask_in_vain(Outside, key), Err(Failure::NotDelivered), "{key}");
    }
}

/// Every node serves the address, so one that answered ARP or NDP for it would take it from the announcer.
fn a_load_balancer_address_is_served_and_left_to_its_announcer(lab: &mut Lab) {
    let address = |family| network::pick(family, "10.99.0.150", "fd00:99::150");
    let keys =
        Vec::from_iter(kinds().map(|(family, protocol)| FrontendKey { ip: address(family), port: 80, protocol }));
    lab.sync(all_to(&keys, &[A]));
    for &key in &keys {
        assert_eq!(lab.ask_in_vain(Outside, key), Err(Failure::NotDelivered), "{key}");
    }
    for family in Family::ALL {
        lab.network.ip(Outside, &format!("route add {} via {}", address(family), Node.ip(family)));
    }
    // The policy Cluster with a backend back across the link, and the policy Local.
    for (backend, masquerade, seen) in [(Outside, Masquerade::Always, Node), (A, Masquerade::Node, Outside)] {
        lab.sync(keys.iter().map(|&key| (key, Frontend { masquerade, ..to(key, &[backend]) })));
        for &key in &keys {
            let answer = lab.ask(Outside, key);
            assert_eq!((answer.host, answer.source.ip()), (backend, seen.ip(key.family())), "{key}");
            assert_eq!(lab.ask(Host::Client, key).host, backend, "{key}");
        }
    }
}

fn masquerade_follows_the_frontend(lab: &mut Lab) {
    for masquerade in Masquerade::ALL {
        lab.sync(usual_keys().into_iter().map(|key| (key, Frontend { masquerade, ..to(key, &[A]) })));
        for (client, key) in each_client(&usual_keys()) {
            let mut flow = lab.dial(client, key);
            let (seen, case) = (flow.ask(lab).source, format!("{masquerade:?}, {client:?} to {key}"));
            if masquerade.applies_to(lab.settings.client_at(client.ip(key.family()))) {
                assert_eq!(lab.settings.client_at(seen.ip()), Client::Node, "{case}");
            } else {
                assert_eq!(seen, flow.source(), "{case}");
            }
        }
    }
}

fn source_ranges_admit_only_their_clients(lab: &mut Lab) {
    let keys: Vec<_> = kinds().map(|kind| cluster_ip(kind, 1)).collect();
    for admitted in [Some(Host::Client), Some(Node), Some(Outside), None] {
        let ranges = |key: FrontendKey| admitted.iter().map(|host| IpNet::from(host.ip(key.family()))).collect();
        lab.sync(keys.iter().map(|&key| (key, Frontend { source_ranges: Some(ranges(key)), ..to(key, &[A]) })));
        for (client, key) in each_client(&keys) {
            if Some(client) == admitted {
                assert_eq!(lab.ask(client, key).host, A);
            } else {
                let result = lab.ask_in_vain(client, key);
                assert!(
                    matches!(result, Err(Failure::NotDelivered | Failure::Other(_))),
                    "{client:?} to {key}: {result:?}"
                );
            }
        }
    }
}

fn sticky(key: FrontendKey, hosts: &[Host], seconds: u32) -> Frontend {
    Frontend { affinity_seconds: Some(seconds), ..to(key, hosts) }
}

#[track_caller]
fn only_backend(lab: &Lab, client: Host, key: FrontendKey) -> Host {
    let hosts: BTreeSet<_> = (0..16).map(|_| lab.ask(client, key).host).collect();
    assert_eq!(hosts.len(), 1, "{client:?} to {key}: {hosts:?}");
    *hosts.first().unwrap()
}

fn affinity_holds_until_its_backend_leaves(lab: &mut Lab) {
    lab.sync([]);
    for (client, key) in each_client(&kinds().map(|kind| cluster_ip(kind, 1)).collect::<Vec<_>>()) {
        lab.set(key, sticky(key, &[A, B], 600));
        let first = only_backend(lab, client, key);
        let other = if first == A { B } else { A };
        lab.set(key, sticky(key, &[A, B, Node], 600));
        assert_eq!(only_backend(lab, client, key), first, "{client:?} to {key}");
        lab.set(key, sticky(key, &[other, Node], 600));
        let second = only_backend(lab, client, key);
        assert_ne!(second, first);
        lab.set(key, sticky(key, &[A, B, Node], 600));
        assert_eq!(only_backend(lab, client, key), second, "{client:?} went back at {key}");
    }
}

fn affinity_ends_after_its_timeout(lab: &mut Lab) {
    let keys: Vec<_> = (1..=8).flat_map(|number| kinds().map(move |kind| cluster_ip(kind, number))).collect();
    lab.sync(keys.iter().map(|&key| (key, sticky(key, &[A, B], 1))));
    let visit = || keys.iter().map(|&key| lab.ask(Host::Client, key).host).collect::<Vec<_>>();
    let before = visit();
    std::thread::sleep(Duration::from_millis(1200));
    assert_ne!(visit(), before);
}

fn pod_egress_is_masqueraded_and_answers_are_not(lab: &mut Lab) {
    for masquerade_egress in [true, false] {
        lab.settings.masquerade_egress = masquerade_egress;
        lab.sync(all_to(&usual_keys(), &[Outside]));
        for key in kinds().map(|kind| cluster_ip(kind, 1)) {
            let seen = if masquerade_egress { Node } else { A }.ip(key.family());
            assert_eq!(lab.ask(A, direct(Outside, key)).source.ip(), seen);
            assert_eq!(lab.ask(A, key).source.ip(), seen);
            assert_eq!(lab.ask(A, direct(B, key)).source.ip(), A.ip(key.family()));
            assert_eq!(lab.ask(Outside, direct(A, key)).source.ip(), Outside.ip(key.family()));
        }
    }
}

fn a_loopback_frontend_serves_the_node_alone(lab: &mut Lab) {
    let key = FrontendKey { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), port: 30080, protocol: Protocol::Tcp };
    let keys = [key, FrontendKey { protocol: Protocol::Udp, ..key }];
    network::set("ipv4/conf/all/route_localnet", 0);
    lab.sync(all_to(&keys, &[A]));
    for key in keys {
        assert_eq!(lab.ask(Node, key).host, A);
        assert_eq!(lab.try_ask(Host::Client, key), Err(Failure::Refused));
    }
    // Netfilter needs this switch for such frontends, and it must not stay on after them.
    keys.into_iter().for_each(|key| lab.remove(key));
    assert_eq!(network::shell("cat /proc/sys/net/ipv4/conf/all/route_localnet").trim(), "0");
}

fn other_ports_of_a_frontend_address_are_untouched(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    for (kind, client) in kinds().flat_map(|kind| CLIENTS.map(|client| (kind, client))) {
        let mut flow = lab.dial(client, node_port(kind, 8080));
        let answer = flow.ask(lab);
        assert_eq!((answer.host, answer.source), (Node, flow.source()));
    }
}
