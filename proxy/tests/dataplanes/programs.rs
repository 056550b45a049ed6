//! The packet programs, run by the kernel on crafted packets. Each result must equal, byte for byte, a packet whose
//! checksums were computed afresh.

use std::fs;
use std::net::SocketAddr;

use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use fastrand::Rng;
use keelson_dataplane::{Family, Frontend, FrontendKey, Masquerade, Protocol};

use crate::lab::Host::{self, A, Outside};
use crate::lab::network::gateway;
use crate::lab::{Lab, cluster_ip, to};
use crate::wire::{ACK, FIN, Packet, RST, SYN};

ebpf_only! {
    each_protocol_is_translated_both_ways,
    masquerade_is_applied_and_undone,
    a_datagram_without_a_checksum_gets_none,
    the_middle_of_an_unknown_connection_is_passed_on,
    options_and_fragments_keep_their_places,
    an_error_quotes_what_its_receiver_sent,
    a_ping_from_a_pod_is_masqueraded,
    a_refusal_is_a_reset_or_an_error,
    a_packet_cut_short_is_never_half_translated,
}

const NEXT: i32 = -1;
const REDIRECT: i32 = 7;

/// The two packet programs, and the link that they are told a packet is on.
struct Hooks([SchedClassifier; 2]);

impl Hooks {
    /// Serves cluster address 1 of every family and protocol from `hosts`.
    fn new(lab: &mut Lab, masquerade: Masquerade, hosts: &[Host]) -> Self {
        lab.sync(keys().map(|key| (key, Frontend { masquerade, ..to(key, hosts) })));
        let folder = fs::read_dir(lab.ebpf.pin_path.join("v1/programs")).unwrap().next().unwrap().unwrap().path();
        Self(["ingress", "egress"].map(|name| SchedClassifier::from_pin(folder.join(name)).unwrap()))
    }

    fn run(&self, hook: usize, packet: &[u8]) -> (i32, Vec<u8>) {
        let ether_type = if packet[0] >> 4 == 4 { [0x08, 0x00] } else { [0x86, 0xdd] };
        let frame = [&[2; 12][..], &ether_type, packet].concat();
        // The fields `ingress_ifindex` and `ifindex` of a `__sk_buff`.
        let context = [&[0; 36][..], &Outside.link_index().to_ne_bytes(), &Outside.link_index().to_ne_bytes()].concat();
        let mut output = vec![0; 4096];
        let options = TestRunOptions {
            data_in: Some(&frame),
            data_out: Some(&mut output),
            ctx_in: Some(&context),
            ..Default::default()
        };
        let result = self.0[hook].test_run(options).unwrap();
        (result.return_value as i32, output[14..result.data_size_out as usize].into())
    }

    /// What leaves the node for a packet that arrives, were the kernel not to lower its hop limit.
    #[track_caller]
    fn forward(&self, packet: &[u8]) -> Vec<u8> {
        let (arrived, routed) = self.run(0, packet);
        let (left, sent) = self.run(1, &routed);
        assert_eq!([arrived, left], [NEXT; 2]);
        sent
    }

    #[track_caller]
    fn assert_forwards(&self, packet: Packet, expected: Packet) {
        assert_eq!(self.forward(&packet.bytes()), expected.bytes());
    }

    /// Opens a flow, and returns its source as the backend sees it.
    fn open(&self, client: SocketAddr, key: FrontendKey, source: std::net::IpAddr) -> SocketAddr {
        let sent = self.forward(&opening(key.protocol, client, key.address(), b"").bytes());
        SocketAddr::new(source, word(&sent, 0))
    }
}

/// The 16 bits at `offset` in the transport header.
fn word(packet: &[u8], offset: usize) -> u16 {
    let at = offset + if packet[0] >> 4 == 4 { 20 } else { 40 };
    u16::from_be_bytes([packet[at], packet[at + 1]])
}

fn keys() -> impl Iterator<Item = FrontendKey> {
    Family::ALL.into_iter().flat_map(|family| Protocol::ALL.map(|protocol| cluster_ip((family, protocol), 1)))
}

fn ends(key: FrontendKey) -> [SocketAddr; 3] {
    [Outside.at(key.family(), 40000), key.address(), A.at(key.family(), 8080)]
}

fn opening(protocol: Protocol, from: SocketAddr, to: SocketAddr, data: &[u8]) -> Packet {
    match protocol {
        Protocol::Tcp => Packet::tcp(from, to, SYN, [7, 0]),
        Protocol::Udp => Packet::udp(from, to, data),
        Protocol::Sctp => Packet::sctp(from, to, 1, data),
    }
}

fn later(protocol: Protocol, from: SocketAddr, to: SocketAddr, data: &[u8]) -> Packet {
    match protocol {
        Protocol::Tcp => {
            Packet::tcp(from, to, ACK, [data.len() as u32, data.iter().map(|&byte| u32::from(byte)).sum()])
        }
        Protocol::Udp => Packet::udp(from, to, data),
        Protocol::Sctp => Packet::sctp(from, to, 0, data),
    }
}

fn each_protocol_is_translated_both_ways(lab: &mut Lab) {
    let (hooks, mut rng) = (Hooks::new(lab, Masquerade::Node, &[A]), Rng::with_seed(1));
    for key in keys() {
        let ([client, service, backend], protocol) = (ends(key), key.protocol);
        hooks.assert_forwards(opening(protocol, client, service, b"?"), opening(protocol, client, backend, b"?"));
        for _ in 0..20 {
            let data: Vec<_> = (0..rng.usize(..1400)).map(|_| rng.u8(..)).collect();
            hooks.assert_forwards(later(protocol, backend, client, &data), later(protocol, service, client, &data));
            hooks.assert_forwards(later(protocol, client, service, &data), later(protocol, client, backend, &data));
        }
    }
}

fn masquerade_is_applied_and_undone(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Always, &[A]);
    for key in keys() {
        let ([client, service, backend], protocol) = (ends(key), key.protocol);
        let node = hooks.open(client, key, gateway(key.family()));
        assert!((1024..30000).contains(&node.port()));
        hooks.assert_forwards(later(protocol, backend, node, b"!"), later(protocol, service, client, b"!"));
        hooks.assert_forwards(later(protocol, client, service, b"?"), later(protocol, node, backend, b"?"));
    }
}

fn a_datagram_without_a_checksum_gets_none(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Node, &[A]);
    let [client, service, backend] = ends(cluster_ip((Family::V4, Protocol::Udp), 1));
    let unsummed = |to| {
        let mut packet = Packet::udp(client, to, b"?");
        packet.payload[6..8].fill(0);
        packet
    };
    hooks.assert_forwards(unsummed(service), unsummed(backend));
    // With its own checksum as its data, a datagram sums to zero, which must be written as all ones.
    let data = &Packet::udp(client, backend, &[0, 0]).payload[6..8];
    assert_eq!(Packet::udp(client, backend, data).payload[6..8], [0xff; 2]);
    hooks.assert_forwards(Packet::udp(client, service, data), Packet::udp(client, backend, data));
}

fn the_middle_of_an_unknown_connection_is_passed_on(lab: &mut Lab) {
    lab.settings.masquerade_egress = true;
    for hosts in [&[A][..], &[]] {
        let hooks = Hooks::new(lab, Masquerade::Always, hosts);
        for [client, service, pod] in keys().map(ends) {
            for (from, to) in [(client, service), (pod, client)] {
                let segments = [ACK, SYN | ACK, FIN | ACK, RST].map(|flags| Packet::tcp(from, to, flags, [1, 1]));
                for packet in segments.into_iter().chain([Packet::sctp(from, to, 0, b"data")]) {
                    hooks.assert_forwards(packet.clone(), packet);
                }
            }
        }
    }
}

fn options_and_fragments_keep_their_places(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Node, &[A]);
    for key in keys() {
        let [client, service, backend] = ends(key);
        let [sent, expected] = [service, backend].map(|to| opening(key.protocol, client, to, &[7; 1593]));
        assert_eq!(hooks.forward(&sent.bytes_with_options()), expected.bytes_with_options());
        if key.protocol == Protocol::Udp {
            let forwarded: Vec<_> = sent.fragments(9, 800).iter().map(|fragment| hooks.forward(fragment)).collect();
            assert_eq!(forwarded, expected.fragments(9, 800));
        }
    }
}

fn an_error_quotes_what_its_receiver_sent(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Always, &[A]);
    for key in keys().filter(|key| key.protocol != Protocol::Sctp) {
        let [client, service, backend] = ends(key);
        let (node, packet) =
            (hooks.open(client, key, gateway(key.family())), |from, to| later(key.protocol, from, to, b"odd"));
        let router = Host::B.ip(key.family());
        for quoted in [8, 100] {
            let (to_client, to_backend) = (packet(client, service), packet(backend, node));
            hooks.assert_forwards(
                packet(node, backend).too_big(router, quoted),
                to_client.too_big(service.ip(), quoted),
            );
            hooks.assert_forwards(
                packet(service, client).too_big(router, quoted),
                to_backend.too_big(node.ip(), quoted),
            );
        }
    }
}

fn a_ping_from_a_pod_is_masqueraded(lab: &mut Lab) {
    lab.settings.masquerade_egress = true;
    let hooks = Hooks::new(lab, Masquerade::Node, &[A]);
    for [pod, node, outside] in Family::ALL.map(|family| [A, Host::Node, Outside].map(|host| host.ip(family))) {
        let sent = hooks.forward(&Packet::echo(pod, outside, false, 77).bytes());
        assert_eq!(sent, Packet::echo(node, outside, false, word(&sent, 4)).bytes());
        hooks.assert_forwards(Packet::echo(outside, node, true, word(&sent, 4)), Packet::echo(outside, pod, true, 77));
    }
}

fn a_refusal_is_a_reset_or_an_error(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Node, &[]);
    for key in keys() {
        let [client, service, _] = ends(key);
        for packet in [1, 500].map(|len| opening(key.protocol, client, service, &vec![7; len])) {
            let expected = match key.protocol {
                Protocol::Tcp => Packet::tcp(service, client, RST | ACK, [0, 8]),
                Protocol::Udp | Protocol::Sctp => packet.port_unreachable(96),
            };
            assert_eq!(hooks.run(0, &packet.bytes()), (REDIRECT, expected.bytes()), "{key}");
        }
    }
}

fn a_packet_cut_short_is_never_half_translated(lab: &mut Lab) {
    let hooks = Hooks::new(lab, Masquerade::Node, &[A]);
    for key in keys() {
        let [client, service, _] = ends(key);
        let packet = opening(key.protocol, client, service, b"");
        let (bytes, header) = (packet.bytes(), packet.bytes().len() - packet.payload.len());
        for len in header..header + 4 {
            assert_eq!(hooks.run(0, &bytes[..len]), (NEXT, bytes[..len].into()), "{len} bytes to {key}");
        }
    }
}
