//! What only eBPF mode has.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use aya::maps::{HashMap, Map, MapData};
use fastrand::Rng;
use keelson_dataplane::{
    Balancing, Change, Family, Frontend, FrontendKey, Frontends, Presence, Protocol, Target, diff,
};
use keelson_dataplane_ebpf::Capacity;

use crate::lab::Host::{A, B, Client, Node, Outside};
use crate::lab::network::shell;
use crate::lab::traffic::{PATIENCE, receive};
use crate::lab::{Lab, all_to, cluster_ip, direct, each_client, eventually, kinds, node_port, skip, to, usual_keys};
use crate::lifecycle::any_table;
use crate::wire::Packet;

ebpf_only! {
    a_full_map_rejects_only_what_does_not_fit,
    a_long_backend_list_is_edited_where_it_lies,
    a_full_flow_table_spares_open_flows_and_other_traffic,
    idle_flows_make_room_by_themselves,
    deleting_every_service_empties_the_maps,
    no_connection_fails_while_backends_change,
    no_connection_fails_while_a_long_list_is_edited,
    maglev_keeps_a_client_on_its_backend,
    least_connections_fills_the_emptiest_backend,
    counters_follow_connections_and_outlast_changes,
    a_new_link_is_hooked,
    a_link_made_while_the_proxy_is_down_is_served,
    pods_on_a_bridge_are_served,
    a_tunnel_without_link_headers_is_served,
    another_release_replaces_the_programs_in_place,
    maps_in_the_first_layout_are_read,
    an_unknown_layout_is_refused_by_name,
}

const TCP: (Family, Protocol) = (Family::V4, Protocol::Tcp);
const UDP: (Family, Protocol) = (Family::V4, Protocol::Udp);

fn a_full_map_rejects_only_what_does_not_fit(lab: &mut Lab) {
    lab.ebpf.capacity = Capacity { frontends: 8, backends: 16, ..Capacity::default() };
    lab.restart();
    let keys: Vec<_> = (1..=9).map(|number| cluster_ip(TCP, number)).collect();
    lab.sync(all_to(&keys[..7], &[A, B]));
    let offer = |lab: &mut Lab, key: FrontendKey, frontend| {
        let rejected = lab.dataplane.apply(&[Change { key, frontend: Some(frontend) }]).unwrap();
        assert_eq!(lab.dataplane.read().unwrap(), lab.table);
        assert_eq!(rejected[0].key, key);
        rejected[0].reason.clone()
    };
    assert_eq!(offer(lab, keys[7], to(keys[7], &[A])), "the BPF map `slots` is full");
    assert_eq!(offer(lab, keys[0], to(keys[0], &[A, B, Node])), "the BPF map `slots` is full");

    lab.set(keys[0], to(keys[0], &[Node, Outside]));
    lab.set(keys[0], to(keys[0], &[Node]));
    lab.set(keys[7], to(keys[7], &[B]));
    assert_eq!((lab.ask(Client, keys[0]).host, lab.ask(Client, keys[7]).host), (Node, B));
    assert_eq!(offer(lab, keys[8], to(keys[8], &[])), "the BPF map `frontends` is full");
    lab.remove(keys[1]);
    lab.set(keys[8], to(keys[8], &[A]));
    assert_eq!(lab.ask(Client, keys[8]).host, A);
}

fn a_long_backend_list_is_edited_where_it_lies(lab: &mut Lab) {
    let (key, mut rng) = (cluster_ip(TCP, 1), Rng::with_seed(4));
    lab.sync([]);
    for round in 0..12 {
        let backends = (1..=300).filter(|_| rng.u8(..4) > 0).map(|port| A.at(Family::V4, port).into());
        let frontend = Frontend::new(Target::backends_or(backends, Target::Refuse));
        let length = frontend.internal.backends().len();
        lab.set(key, Frontend { source_ranges: Some([A.ip(Family::V4).into()].into()), ..frontend });
        if round % 4 == 3 {
            lab.restart();
            lab.sync([]);
        }
        assert_eq!(lab.dataplane.read().unwrap(), lab.table, "round {round}");
        assert_eq!([count::<32, 24>(lab, "slots"), count::<48, 24>(lab, "members")], [length; 2]);
        assert!(lab.dataplane.entries(&key).unwrap()[0].text.contains("generation 0,"));
    }
}

fn a_full_flow_table_spares_open_flows_and_other_traffic(lab: &mut Lab) {
    lab.ebpf.capacity.flow_entries = 8;
    lab.restart();
    let key = cluster_ip(UDP, 1);
    lab.sync(all_to(&[key], &[A]));
    let mut flows = [(); 4].map(|()| lab.dial(Client, key));
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
    assert!(lab.ask_in_vain(Client, key).is_err());
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
    assert_eq!(lab.ask(Outside, direct(A, key)).host, A);
}

fn idle_flows_make_room_by_themselves(lab: &mut Lab) {
    lab.ebpf.capacity.flow_entries = 8;
    lab.restart();
    let (unanswered, key) = (cluster_ip(UDP, 1), cluster_ip(UDP, 2));
    let nobody = Target::backends_or([A.at(Family::V4, 9).into()], Target::Refuse);
    lab.sync([(unanswered, Frontend::new(nobody)), (key, to(key, &[A]))]);
    for port in 40000..40004 {
        lab.dial_from_port(Client, port, unanswered).client.send_to(b"?", &unanswered.address().into()).unwrap();
    }
    eventually("the table is full", || count::<40, 56>(lab, "flows") == 8);
    eventually("the table is empty", || count::<40, 56>(lab, "flows") == 0);
    assert!(lab.dataplane.counters().unwrap().iter().all(|counters| counters.open_connections == 0));
    assert_eq!(lab.ask(Client, key).host, A);
}

fn count<const KEY: usize, const VALUE: usize>(lab: &Lab, name: &str) -> usize {
    let map = Map::from_map_data(MapData::from_pin(lab.ebpf.pin_path.join("v1/maps").join(name)).unwrap()).unwrap();
    HashMap::<_, [u8; KEY], [u8; VALUE]>::try_from(map).unwrap().keys().count()
}

fn deleting_every_service_empties_the_maps(lab: &mut Lab) {
    let sizes =
        |lab: &Lab| [count::<24, 40>(lab, "frontends"), count::<32, 24>(lab, "slots"), count::<48, 24>(lab, "members")];
    let mut rng = Rng::with_seed(3);
    lab.sync([]);
    let idle = lab.dataplane.kernel_memory().unwrap().unwrap();
    for _ in 0..5 {
        lab.apply(&diff(&lab.table, &any_table(&mut rng)));
        lab.restart();
        lab.table = any_table(&mut rng);
        lab.sync([]);
    }
    assert!(sizes(lab).iter().all(|size| *size > 0));
    assert!(lab.dataplane.kernel_memory().unwrap().unwrap() > idle);
    lab.apply(&diff(&lab.table, &Frontends::new()));
    assert_eq!((sizes(lab), lab.dataplane.kernel_memory().unwrap()), ([0; 3], Some(idle)));
}

/// Runs `work` while another thread takes a frontend through its states, over and over.
fn while_changing<T>(lab: &mut Lab, key: FrontendKey, states: Vec<Frontend>, work: impl FnOnce(&Lab) -> T) -> T {
    lab.sync([(key, states[0].clone())]);
    let idle = lab.another(lab.dataplane.mode()).unwrap();
    let mut dataplane = std::mem::replace(&mut lab.dataplane, idle);
    let (running, stopped) = std::sync::mpsc::channel::<()>();
    let churn = std::thread::spawn(move || {
        for state in states.into_iter().cycle() {
            dataplane.apply(&[Change { key, frontend: Some(state) }]).unwrap();
            if stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Disconnected) {
                break;
            }
        }
    });
    let outcome = work(lab);
    drop(running);
    churn.join().unwrap();
    outcome
}

fn no_connection_fails_while_backends_change(lab: &mut Lab) {
    let key = cluster_ip(TCP, 1);
    let states = [&[A][..], &[A, B], &[B]].map(|hosts| to(key, hosts));
    let ask = |lab: &Lab| BTreeSet::from_iter((0..1000).map(|_| lab.ask(Client, key).host));
    assert!(while_changing(lab, key, states.into(), ask).is_subset(&[A, B].into()));
}

fn no_connection_fails_while_a_long_list_is_edited(lab: &mut Lab) {
    let (key, address) = (cluster_ip(TCP, 1), |port| A.at(Family::V4, port));
    let _listeners = lab.on(A, || Vec::from_iter((1..=150).map(|port| TcpListener::bind(address(port)).unwrap())));
    let state = |ports: RangeInclusive<u16>| {
        Frontend::new(Target::backends_or(ports.map(|port| address(port).into()), Target::Refuse))
    };
    let connect = |_| TcpStream::connect_timeout(&key.address(), PATIENCE).err();
    let failures = while_changing(lab, key, [1..=150, 41..=150, 1..=110].map(state).into(), |lab| {
        lab.on(Client, || Vec::from_iter((0..2000).filter_map(connect)))
    });
    assert!(failures.is_empty(), "{failures:?}");
}

fn maglev_keeps_a_client_on_its_backend(lab: &mut Lab) {
    for family in Family::ALL {
        let keys = [1, 2, 3].map(|number| cluster_ip((family, Protocol::Udp), number));
        let maglev = |key, hosts| (key, Frontend { balancing: Balancing::Maglev, ..to(key, hosts) });
        lab.sync([maglev(keys[0], &[A, B, Node]), maglev(keys[1], &[A, B, Node]), maglev(keys[2], &[A, B])]);
        let [first, alike, fewer] = keys.map(|key| {
            (40000..40100).map(|port| lab.dial_from_port(Outside, port, key).ask(lab).host).collect::<Vec<_>>()
        });
        assert_eq!(first, alike);
        assert_eq!(BTreeSet::from_iter(&first).len(), 3);
        assert!(first.iter().zip(fewer).filter(|(before, after)| **before != Node && *before != after).count() <= 3);
    }
}

fn least_connections_fills_the_emptiest_backend(lab: &mut Lab) {
    lab.sync([]);
    for (client, key) in [(Client, cluster_ip(TCP, 1)), (Outside, node_port(TCP, 30080)), (Client, cluster_ip(UDP, 1))]
    {
        let least = |hosts| Frontend { balancing: Balancing::LeastConnections, ..to(key, hosts) };
        let mut held = Vec::new();
        for (backends, expected) in [(&[A][..], A), (&[A, B], B), (&[A, B, Node], Node)] {
            lab.set(key, least(backends));
            for _ in 0..5 {
                let mut flow = lab.dial(client, key);
                assert_eq!(flow.ask(lab).host, expected, "{client:?} to {key}");
                held.push(flow);
            }
        }
    }
}

fn counters_follow_connections_and_outlast_changes(lab: &mut Lab) {
    let key = cluster_ip(TCP, 1);
    let of_a = |lab: &mut Lab| {
        let counters = lab.dataplane.counters().unwrap();
        let of_a = counters.iter().find(|it| it.frontend == key && it.backend.ip == A.ip(Family::V4)).unwrap();
        (of_a.connections, of_a.open_connections)
    };
    lab.sync(all_to(&[key], &[A]));
    let mut flows = [Client, Node, Outside].map(|client| lab.dial(client, key));
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
    lab.restart();
    lab.sync(all_to(&[key], &[A, B]));
    assert_eq!(of_a(lab), (3, 3));
    drop(flows);
    eventually("all are closed", || of_a(lab) == (3, 0));
}

fn replug_client(lab: &Lab) {
    lab.network.ip(Node, &format!("link delete {}", Client.link()));
    lab.network.plug(Client);
    lab.await_link(Client);
}

fn a_new_link_is_hooked(lab: &mut Lab) {
    let key = cluster_ip(UDP, 1);
    lab.sync(all_to(&[key], &[A]));
    replug_client(lab);
    // Only a hooked link's pod keeps its source.
    eventually("the link is hooked", || {
        lab.ask_in_vain(Client, key).is_ok_and(|it| it.source.ip() == Client.ip(Family::V4))
    });
    lab.network.ip(Node, &format!("link delete {}", B.link()));
    let pin = lab.ebpf.pin_path.join(format!("v1/links/egress-{}", B.link_index()));
    eventually("the pin of a deleted link is gone", || !pin.exists());
}

fn a_link_made_while_the_proxy_is_down_is_served(lab: &mut Lab) {
    let keys: Vec<_> = kinds().map(|kind| cluster_ip(kind, 1)).collect();
    for host in [A, Node, Outside] {
        lab.sync(all_to(&keys, &[host]));
        lab.restart();
        replug_client(lab);
        keys.iter().for_each(|&key| assert_eq!(lab.ask(Client, key).host, host));
    }
}

fn pods_on_a_bridge_are_served(lab: &mut Lab) {
    // Left to itself, the bridge would take the address of one port or the other.
    let mut node = String::from("link add pods address 02:00:00:00:00:01 up type bridge mcast_snooping 0\n");
    node += "address add 10.244.1.1/24 dev pods\naddress add fd00:244::1/64 dev pods nodad\n";
    for pod in [Client, A] {
        let (link, [v4, v6]) = (pod.link(), Family::ALL.map(|family| pod.ip(family)));
        node += &format!("route delete {v4}\nroute delete {v6}\naddress flush {link}\nlink set {link} master pods\n");
        lab.network.ip(pod, "route add 10.244.1.0/24 dev eth0\nroute add fd00:244::/64 dev eth0\nneighbour flush all");
    }
    lab.network.ip(Node, &node);
    [Client, A].into_iter().for_each(|pod| lab.await_link(pod));
    lab.sync(all_to(&usual_keys(), &[A]));
    for (client, key) in each_client(&usual_keys()) {
        assert_eq!(lab.ask(client, key).host, A, "{client:?} to {key}");
    }
}

fn a_tunnel_without_link_headers_is_served(lab: &mut Lab) {
    let Ok(mut tunnel) = open_tunnel(c"tunnel") else { return skip("this machine has no /dev/net/tun") };
    lab.network.ip(Node, "link set tunnel up\naddress add 10.244.2.1/24 dev tunnel");
    let (key, remote) = (cluster_ip(UDP, 1), "10.244.2.2:8080".parse::<SocketAddr>().unwrap());
    lab.sync([(key, Frontend::new(Target::backends_or([remote.into()], Target::Refuse)))]);
    for (client, seen) in [(Client, "10.244.1.2:40000"), (Node, "10.244.2.1:40000")] {
        let (flow, seen) = (lab.dial_from_port(client, 40000, key), seen.parse().unwrap());
        flow.client.send_to(b"?", &key.address().into()).unwrap();
        let mut packet = [0; 1500];
        // IPv6 has things of its own to say on a new link.
        eventually("the datagram is in the tunnel", || tunnel.read(&mut packet).is_ok() && packet[0] == 0x45);
        assert_eq!(packet[20..29], Packet::udp(seen, remote, b"?").payload);
        tunnel.write_all(&Packet::udp(remote, seen, b"!").bytes()).unwrap();
        assert_eq!(receive(&flow.client).unwrap(), (b"!".into(), key.address()));
    }
}

#[allow(unsafe_code)]
fn open_tunnel(name: &CStr) -> io::Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // An `ifreq`: the name, and then the flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.count_bytes()].copy_from_slice(name.to_bytes());
    request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(file) }
}

fn another_release_replaces_the_programs_in_place(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A, B]));
    let mut flows: Vec<_> =
        usual_keys().into_iter().flat_map(|key| [Client, Outside].map(|it| lab.dial(it, key))).collect();
    let before: Vec<_> = flows.iter_mut().map(|flow| flow.ask(lab)).collect();
    let programs = lab.ebpf.pin_path.join("v1/programs");
    fs::rename(fs::read_dir(&programs).unwrap().next().unwrap().unwrap().path(), programs.join("older")).unwrap();
    lab.restart();
    lab.sync([]);
    assert!(!programs.join("older").exists());
    assert_eq!(flows.iter_mut().map(|flow| flow.ask(lab)).collect::<Vec<_>>(), before);
}

fn maps_in_the_first_layout_are_read(lab: &mut Lab) {
    lab.sync([]);
    lab.restart();
    let spaced = |hex: &str| Vec::from_iter((0..hex.len()).step_by(2).map(|at| &hex[at..at + 2])).join(" ");
    for entry in include_str!("maps-v1.txt").lines().filter(|line| !line.starts_with('#')) {
        let [map, key, value] = Vec::from_iter(entry.split(' ')).try_into().unwrap();
        let (maps, key, value) = (lab.ebpf.pin_path.join("v1/maps"), spaced(key), spaced(value));
        shell(&format!("bpftool map update pinned {}/{map} key hex {key} value hex {value}", maps.display()));
    }
    let table = lab.dataplane.read().unwrap();
    let balancer = &table[&FrontendKey::new("198.51.100.7:80".parse().unwrap(), Protocol::Tcp)];
    let backends = Vec::from_iter(balancer.external.backends().iter().map(ToString::to_string));
    assert_eq!((table.len(), balancer.affinity_seconds), (2, Some(10_800)));
    assert_eq!(backends, ["10.244.9.2:8080", "10.244.9.3:8080"]);
    assert_eq!(Vec::from_iter(balancer.source_ranges.iter().flatten().map(ToString::to_string)), ["192.0.2.0/24"]);
    assert_eq!(lab.dataplane.counters().unwrap().iter().map(|counters| counters.connections).sum::<u64>(), 1);
}

fn an_unknown_layout_is_refused_by_name(lab: &mut Lab) {
    fs::create_dir_all(lab.ebpf.pin_path.join("v99/maps")).unwrap();
    let error = lab.dataplane.sync(&lab.settings, &Frontends::new()).unwrap_err().to_string();
    assert!(error.contains("v99") && error.contains("keelson proxy cleanup"), "{error}");
    assert_eq!(shell(&format!("cd {} && find .", lab.ebpf.pin_path.display())), ".\n./v99\n./v99/maps\n");
    lab.dataplane.cleanup().unwrap();
    assert_eq!(lab.dataplane.presence().unwrap(), Presence::Absent);
}
