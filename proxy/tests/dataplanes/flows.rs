//! What becomes of a flow once it is open, and of packets that are out of the ordinary.

use std::io::ErrorKind::AddrNotAvailable;
use std::net::{IpAddr, SocketAddr};

use keelson_dataplane::{Family, Frontend, FrontendKey, Masquerade, Mode, Protocol, diff};
use socket2::{Domain, Socket, Type};

use crate::lab::Host::{self, A, B, Client, Node, Outside};
use crate::lab::traffic::{PATIENCE, SILENCE, receive};
use crate::lab::{
    Failure, Lab, all_to, cluster_ip, direct, each_client, eventually, kinds, network, node_port, to, usual_keys,
};
use crate::wire::{ACK, Packet, RST, SYN};

every_mode! {
    a_udp_flow_moves_only_when_its_backend_leaves,
    no_datagram_follows_a_service_that_is_gone,
    a_udp_flow_that_began_too_early_finds_its_service,
    a_tcp_connection_outlives_its_backend_and_its_frontend,
    a_reused_source_port_never_reaches_a_removed_backend,
    one_udp_socket_tells_a_service_from_its_backend,
    two_routes_from_one_port_to_one_pod_both_work,
    a_flow_from_the_number_of_a_node_port_gets_its_answers,
    a_large_datagram_goes_there_and_back,
    fragments_arrive_in_any_order,
    a_transfer_crosses_a_narrow_link,
    a_segment_far_outside_the_window_resets_nothing,
    traffic_seen_in_one_direction_only_is_forwarded,
}

fn keys_of(protocol: Protocol) -> Vec<FrontendKey> {
    usual_keys().into_iter().filter(|key| key.protocol == protocol).collect()
}

fn keeping_source(key: FrontendKey, hosts: &[Host]) -> (FrontendKey, Frontend) {
    (key, Frontend { masquerade: Masquerade::Node, ..to(key, hosts) })
}

fn a_udp_flow_moves_only_when_its_backend_leaves(lab: &mut Lab) {
    let keys = keys_of(Protocol::Udp);
    lab.sync(all_to(&keys, &[A, B]));
    let mut flows: Vec<_> =
        each_client(&keys).flat_map(|case| [case; 8]).map(|(from, key)| lab.dial(from, key)).collect();
    let before: Vec<_> = flows.iter_mut().map(|flow| flow.ask(lab)).collect();
    lab.apply(&diff(&lab.table, &all_to(&keys, &[B, Node])));
    for (flow, before) in flows.iter_mut().zip(before) {
        let after = flow.ask(lab);
        assert!(if before.host == B { after == before } else { after.host != A }, "{}: {before:?}, {after:?}", flow.to);
    }
}

fn no_datagram_follows_a_service_that_is_gone(lab: &mut Lab) {
    let keys = keys_of(Protocol::Udp);
    for afterwards in [all_to(&keys, &[]), all_to(&[], &[])] {
        lab.sync(all_to(&keys, &[A]));
        let flows: Vec<_> = each_client(&keys).map(|(from, key)| lab.dial(from, key)).collect();
        // The send itself may be refused.
        let send = || flows.iter().for_each(|flow| drop(flow.client.send_to(b"?", &flow.to.address().into())));
        send();
        (0..flows.len()).for_each(|_| assert_eq!(lab.echo_datagram(None, PATIENCE).unwrap().0.host, A));
        lab.apply(&diff(&lab.table, &afterwards));
        send();
        assert!(lab.echo_datagram(None, SILENCE).is_err());
    }
}

fn a_udp_flow_that_began_too_early_finds_its_service(lab: &mut Lab) {
    let keys = keys_of(Protocol::Udp);
    lab.settings.masquerade_egress = true;
    lab.sync([]);
    let mut flows: Vec<_> = each_client(&keys).map(|(from, key)| lab.dial(from, key)).collect();
    for flow in &mut flows {
        flow.is_unconnected = true;
        flow.client.send_to(b"?", &flow.to.address().into()).unwrap();
    }
    assert!(lab.echo_datagram(None, SILENCE).is_err());
    lab.apply(&diff(&lab.table, &all_to(&keys, &[A])));
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
}

fn a_tcp_connection_outlives_its_backend_and_its_frontend(lab: &mut Lab) {
    let keys = keys_of(Protocol::Tcp);
    lab.sync(all_to(&keys, &[A]));
    let mut flows: Vec<_> = each_client(&keys).map(|(from, key)| lab.dial(from, key)).collect();
    for table in [all_to(&keys, &[A]), all_to(&keys, &[B]), all_to(&keys, &[]), all_to(&[], &[])] {
        lab.apply(&diff(&lab.table, &table));
        flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
    }
}

fn a_reused_source_port_never_reaches_a_removed_backend(lab: &mut Lab) {
    lab.sync([]);
    for key in keys_of(Protocol::Tcp) {
        for host in [A, B, B, A, B] {
            lab.set(key, to(key, &[host]));
            // A reset frees the port, as soon as no other test's child is holding the socket between fork and exec.
            eventually("the port is free", || {
                let mut flow = lab.dial_from_port(Outside, 40000, key);
                flow.client.set_linger(Some(std::time::Duration::ZERO)).unwrap();
                let reached = flow.exchange(lab, 1, PATIENCE).map(|answer| answer.host);
                assert!([Ok(host), Err(Failure::Other(AddrNotAvailable))].contains(&reached), "{key}: {reached:?}");
                reached.is_ok()
            });
        }
    }
}

fn one_udp_socket_tells_a_service_from_its_backend(lab: &mut Lab) {
    let keys = keys_of(Protocol::Udp);
    lab.sync(keys.iter().map(|&key| keeping_source(key, &[A])));
    for (client, key) in each_client(&keys) {
        for order in [[key, direct(A, key)], [direct(A, key), key]] {
            let mut flow = lab.dial(client, key);
            flow.is_unconnected = true;
            for to in [order, order].concat() {
                flow.to = to;
                assert_eq!(flow.ask(lab).host, A);
            }
        }
    }
}

fn two_routes_from_one_port_to_one_pod_both_work(lab: &mut Lab) {
    lab.sync(usual_keys().into_iter().map(|key| keeping_source(key, &[A])));
    for kind in kinds() {
        let (service, port) = (cluster_ip(kind, 1), node_port(kind, 30080));
        for (source, routes) in (40000..).zip([[service, port], [service, direct(A, port)], [direct(A, port), service]])
        {
            let mut flows = routes.map(|route| lab.dial_from_port(Outside, source, route));
            for turn in [0, 1, 0, 1] {
                let answer = flows[turn].ask(lab);
                assert_eq!((answer.host, answer.source.ip()), (A, Outside.ip(kind.0)));
            }
        }
    }
}

fn a_flow_from_the_number_of_a_node_port_gets_its_answers(lab: &mut Lab) {
    lab.settings.masquerade_egress = true;
    lab.sync(all_to(&usual_keys(), &[A]));
    for key in kinds().map(|kind| node_port(kind, 30080)) {
        let mut flows = [Node, Client].map(|client| lab.dial_from_port(client, key.port, direct(Outside, key)));
        for turn in [0, 1, 0, 1] {
            assert_eq!(flows[turn].ask(lab).host, Outside);
        }
    }
}

fn a_large_datagram_goes_there_and_back(lab: &mut Lab) {
    let keys = keys_of(Protocol::Udp);
    lab.sync(all_to(&keys, &[A, B]));
    for (client, key) in each_client(&keys) {
        if (lab.dataplane.mode(), client, key.ip) == (Mode::Ebpf, Node, Node.ip(key.family())) {
            // It was sized for loopback, and a program cannot fragment. The sender is told, as by a router.
            let first = lab.dial(client, key).exchange(lab, 9000, PATIENCE);
            assert!(matches!(first, Err(Failure::Other(_))), "{key}: {first:?}");
            // Linux learns no path MTU for an IPv6 address of its own.
            if key.family() == Family::V6 {
                continue;
            }
        }
        // The second leaves one byte for the last fragment.
        for len in [9000, if key.family() == Family::V4 { 2 * 1480 - 7 } else { 2 * 1448 - 7 }, 60000] {
            lab.dial(client, key).transfer(lab, len);
        }
    }
}

/// A socket that sends whole IP packets, or gets a copy of those of one protocol.
fn raw(lab: &Lab, host: Host, ip: IpAddr, protocol: i32) -> Socket {
    let domain = Domain::for_address(SocketAddr::new(ip, 0));
    let socket = lab.on(host, || Socket::new(domain, Type::RAW, Some(protocol.into()))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn inject(lab: &Lab, host: Host, to: IpAddr, packet: &[u8]) {
    raw(lab, host, to, libc::IPPROTO_RAW).send_to(packet, &SocketAddr::new(to, 0).into()).unwrap();
}

fn fragments_arrive_in_any_order(lab: &mut Lab) {
    let (keys, mut identification) = (keys_of(Protocol::Udp), 0);
    lab.sync(all_to(&keys, &[A, B]));
    let data: Vec<_> = (0..3 * 1200 - 7).map(|index| index as u8).collect();
    for (client, key) in each_client(&keys).filter(|(client, _)| *client != Node) {
        for order in [[3, 2, 1, 0], [1, 0, 3, 2], [0, 3, 2, 1]] {
            identification += 1;
            let flow = lab.dial_from_port(client, 0, key);
            let fragments = Packet::udp(flow.source(), key.address(), &data).fragments(identification, 1200);
            order.iter().for_each(|&index| inject(lab, client, key.ip, &fragments[index]));
            let arrived = lab.echo_datagram(None, PATIENCE).map(|(_, bytes)| bytes == data);
            assert_eq!(arrived, Ok(true), "{client:?} to {key} in the order {order:?}");
            assert!(receive(&flow.client).unwrap() == (data.clone(), key.address()));
        }
    }
}

fn a_transfer_crosses_a_narrow_link(lab: &mut Lab) {
    let keys = keys_of(Protocol::Tcp);
    lab.sync(all_to(&keys, &[A]));
    for (client, key) in each_client(&keys).filter(|(client, _)| *client != Node) {
        // Only the node knows, so the sender must learn it from the node's error.
        for narrow in [A, client] {
            let route = format!("{} dev {}", narrow.ip(key.family()), narrow.link());
            lab.network.ip(Node, &format!("route replace {route} mtu lock 1280"));
            assert_eq!(lab.dial(client, key).transfer(lab, 100_000).host, A);
            lab.network.ip(Node, &format!("route replace {route}"));
            for host in [A, client] {
                lab.network.on(host, || network::shell("ip -4 route flush cache; ip -6 route flush cache"));
            }
        }
    }
}

fn tcp_flags(ipv4_packet: &[u8]) -> u8 {
    ipv4_packet[20 + 13]
}

fn a_segment_far_outside_the_window_resets_nothing(lab: &mut Lab) {
    let key = node_port((Family::V4, Protocol::Tcp), 30080);
    for masquerade in [Masquerade::Node, Masquerade::Always] {
        lab.sync([(key, Frontend { masquerade, ..to(key, &[A]) })]);
        let mut flow = lab.dial(Outside, key);
        let (backend, seen) = (direct(A, key).address(), flow.ask(lab).source);
        let tap = raw(lab, A, key.ip, libc::IPPROTO_TCP);
        // At least one of these is far from the window, wherever that is.
        for sequence in [1 << 30, 3 << 30] {
            inject(lab, A, seen.ip(), &Packet::tcp(backend, seen, ACK, [sequence, sequence]).bytes());
        }
        assert_eq!(flow.ask(lab).host, A);
        tap.set_read_timeout(Some(SILENCE)).unwrap();
        while let Ok((packet, _)) = receive(&tap) {
            assert_eq!(tcp_flags(&packet) & RST, 0, "{masquerade:?}");
        }
    }
}

fn traffic_seen_in_one_direction_only_is_forwarded(lab: &mut Lab) {
    lab.settings.masquerade_egress = true;
    lab.sync(all_to(&usual_keys(), &[B]));
    for (from, to) in [(Outside, A), (A, Outside)] {
        let (source, destination) = (from.at(Family::V4, 5000 + from as u16), to.at(Family::V4, 6000));
        let tap = raw(lab, to, destination.ip(), libc::IPPROTO_TCP);
        for flags in [SYN | ACK, ACK] {
            let segment = Packet::tcp(source, destination, flags, [1, 1]);
            inject(lab, from, destination.ip(), &segment.bytes());
            assert_eq!(receive(&tap).unwrap().0[20..], segment.payload, "{from:?} to {to:?}");
        }
    }
}
