//! Reading back, restarting, repairing, switching and cleaning up.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use fastrand::Rng;
use ipnet::IpNet;
use keelson_dataplane::{
    Dataplane, Family, Frontend, FrontendKey, Frontends, Masquerade, Mode, Presence, Protocol, Target, diff,
};

use crate::lab::Host::{self, A, B, Client, Outside};
use crate::lab::network::shell;
use crate::lab::traffic::{Flow, SILENCE};
use crate::lab::{Lab, all_to, cluster_ip, direct, each_client, eventually, kinds, node_port, target, usual_keys};

every_mode! {
    the_kernel_holds_what_was_applied,
    a_restart_disturbs_no_flow,
    a_restart_drops_what_went_meanwhile,
    a_flush_is_noticed_and_repaired,
    cleanup_removes_ours_and_nothing_else,
    draining_keeps_old_flows_and_takes_no_new_ones,
    a_switch_to_any_mode_breaks_no_connection,
}

ebpf_only! {
    no_new_connection_takes_the_source_port_of_the_earlier_mode,
    a_connection_that_was_translated_at_its_socket_keeps_its_port,
}

pub(crate) fn any_table(rng: &mut Rng) -> Frontends {
    let hosts = |rng: &mut Rng| Host::ALL.into_iter().filter(|_| rng.u8(..3) == 0).collect::<Vec<_>>();
    let keys = (1..=4).flat_map(|number| kinds().map(move |kind| cluster_ip(kind, number)));
    let any = |key: FrontendKey| {
        let internal = target(key, &hosts(rng));
        let ranges = hosts(rng).iter().map(|host| IpNet::from(host.ip(key.family()))).collect();
        let frontend = Frontend {
            external: [internal.clone(), target(key, &hosts(rng)), Target::Drop][rng.usize(..3)].clone(),
            internal,
            masquerade: rng.choice(Masquerade::ALL).unwrap(),
            source_ranges: (rng.u8(..4) == 0).then(|| IpNet::aggregate(&ranges)),
            affinity_seconds: (rng.u8(..4) == 0).then(|| rng.u32(1..=86_400)),
            ..Frontend::new(Target::Refuse)
        };
        (rng.u8(..4) != 0).then_some((key, frontend))
    };
    keys.filter_map(any).collect()
}

fn the_kernel_holds_what_was_applied(lab: &mut Lab) {
    let mut rng = Rng::with_seed(1);
    assert_eq!(
        (lab.dataplane.presence().unwrap(), lab.dataplane.read().unwrap()),
        (Presence::Absent, Frontends::new())
    );
    lab.sync(any_table(&mut rng));
    for round in 0..10 {
        lab.apply(&diff(&lab.table, &any_table(&mut rng)));
        let mut reader = lab.another(lab.dataplane.mode()).unwrap();
        assert_eq!(diff(&reader.read().unwrap(), &lab.table), [], "round {round}");
        assert_eq!(reader.presence().unwrap(), Presence::Active);
        assert!(lab.dataplane.is_intact().unwrap());
    }
    let key = usual_keys()[0];
    lab.sync(all_to(&[key], &[A]));
    let backend = A.ip(key.family()).to_string();
    assert!(lab.dataplane.entries(&key).unwrap().iter().any(|entry| entry.text.contains(&backend)));
}

fn open_flows(lab: &Lab, keys: &[FrontendKey]) -> Vec<(Flow, Host)> {
    let open = |mut flow: Flow| {
        let host = flow.ask(lab).host;
        (flow, host)
    };
    each_client(keys).map(|(client, key)| open(lab.dial(client, key))).collect()
}

#[track_caller]
fn assert_unmoved(lab: &Lab, flows: &mut [(Flow, Host)]) {
    for (flow, host) in flows {
        assert_eq!(flow.ask(lab).host, *host, "{}", flow.to);
    }
}

fn a_restart_disturbs_no_flow(lab: &mut Lab) {
    let sticky: Vec<_> = kinds().map(|kind| cluster_ip(kind, 2)).collect();
    let mut table = all_to(&sticky, &[A, B]);
    table.values_mut().for_each(|frontend| frontend.affinity_seconds = Some(600));
    lab.sync(table.into_iter().chain(all_to(&usual_keys(), &[A, B])));
    let visit = |lab: &Lab| each_client(&sticky).map(|(client, key)| lab.ask(client, key).host).collect::<Vec<_>>();
    let (mut flows, stuck_to) = (open_flows(lab, &usual_keys()), visit(lab));

    lab.restart();
    assert_unmoved(lab, &mut flows);
    flows.extend(open_flows(lab, &usual_keys()));
    lab.sync([]);
    assert_unmoved(lab, &mut flows);
    assert_eq!(visit(lab), stuck_to);
}

fn a_restart_drops_what_went_meanwhile(lab: &mut Lab) {
    let mut rng = Rng::with_seed(2);
    for _ in 0..4 {
        lab.restart();
        lab.table = any_table(&mut rng);
        lab.sync([]);
        assert_eq!(diff(&lab.dataplane.read().unwrap(), &lab.table), []);
    }
}

fn a_flush_is_noticed_and_repaired(lab: &mut Lab) {
    lab.sync(all_to(&usual_keys(), &[A]));
    let flushes = match lab.dataplane.mode() {
        Mode::Ebpf => ["/v1/links/connect4", "/v1/maps/slots", ""]
            .map(|pin| format!("rm -r {}{pin}", lab.ebpf.pin_path.display()))
            .into(),
        Mode::Nftables => vec!["nft flush ruleset".to_owned()],
        Mode::Ipvs if shell("command -v ipvsadm || true").is_empty() => vec!["nft flush ruleset".to_owned()],
        Mode::Ipvs => vec!["nft flush ruleset".to_owned(), "ipvsadm -C".to_owned()],
        Mode::Iptables => {
            vec!["iptables -t nat -F".to_owned(), "ip6tables -t nat -F; ip6tables -t nat -X".to_owned()]
        }
    };
    for flush in flushes {
        shell(&flush);
        assert!(!lab.dataplane.is_intact().unwrap(), "{flush}");
        lab.sync([]);
        assert!(lab.dataplane.is_intact().unwrap(), "{flush}");
        // Unpinned programs take a moment to go.
        eventually("every service answers", || {
            each_client(&usual_keys()).all(|(client, key)| lab.ask_in_vain(client, key).is_ok())
        });
    }
}

fn cleanup_removes_ours_and_nothing_else(lab: &mut Lab) {
    shell("iptables -t nat -N THEIRS; iptables -t nat -A PREROUTING -j THEIRS; nft add table inet theirs");
    let rules = || shell("iptables-save; ip6tables-save; nft list tables").to_lowercase();
    lab.dataplane.cleanup().unwrap();
    lab.settings.masquerade_egress = true;
    lab.sync(all_to(&usual_keys(), &[A]));
    assert_eq!(rules().contains("keelson"), lab.dataplane.mode() != Mode::Ebpf);

    lab.restart();
    lab.dataplane.cleanup().unwrap();
    assert_eq!(lab.dataplane.presence().unwrap(), Presence::Absent);
    let left = rules();
    assert!(
        !left.contains("keelson") && left.contains("-a prerouting -j theirs") && left.contains("inet theirs"),
        "{left}"
    );
    assert!(!lab.ebpf.pin_path.exists());
    for key in kinds().map(|kind| cluster_ip(kind, 1)) {
        assert!(lab.ask_in_vain(Client, key).is_err());
        assert_eq!(lab.ask(A, direct(Outside, key)).source.ip(), A.ip(key.family()));
    }
}

fn draining_keeps_old_flows_and_takes_no_new_ones(lab: &mut Lab) {
    let (tcp, udp): (Vec<_>, Vec<_>) = usual_keys().iter().partition(|key| key.protocol == Protocol::Tcp);
    lab.sync(all_to(&usual_keys(), &[A]));
    let (mut connections, mut datagrams) = (open_flows(lab, &tcp), open_flows(lab, &udp));
    lab.dataplane.drain().unwrap();
    lab.restart();
    assert_eq!(
        (lab.dataplane.presence().unwrap(), lab.dataplane.read().unwrap()),
        (Presence::Draining, Frontends::new())
    );
    assert_unmoved(lab, &mut connections);
    assert_unmoved(lab, &mut datagrams);
    assert!(lab.dataplane.open_flows().unwrap() >= connections.len() + datagrams.len());
    assert!(usual_keys().into_iter().all(|key| lab.ask_in_vain(Client, key).is_err()));

    lab.dataplane.forget_stale_flows(&diff(&lab.table, &all_to(&usual_keys(), &[B]))).unwrap();
    assert!(datagrams.iter_mut().all(|(flow, _)| flow.exchange(lab, 1, SILENCE).is_err()));
    assert_unmoved(lab, &mut connections);
    connections.clear();
    eventually("no flow is left", || lab.dataplane.open_flows().unwrap() == 0);

    lab.sync([]);
    assert_eq!(lab.ask(Client, tcp[0]).host, A);
}

/// What the proxy does once the new mode holds the table.
fn retire(lab: &mut Lab, old: &mut dyn Dataplane) {
    if old.mode() == Mode::Ebpf {
        lab.dataplane.avoid_open_sockets(&lab.table).unwrap();
    }
    old.drain().unwrap();
    old.avoid_foreign_flows().unwrap();
    lab.dataplane.avoid_foreign_flows().unwrap();
}

/// Each mode draws its ports by lot, so about ten of the new connections would draw one that is in use.
fn no_new_connection_takes_the_source_port_of_the_earlier_mode(lab: &mut Lab) {
    let key = node_port((Family::V4, Protocol::Tcp), 30080);
    lab.dataplane = lab.another(Mode::Nftables).unwrap();
    lab.sync(all_to(&[key], &[A]));
    let mut held = Vec::new();
    for mode in [Mode::Ebpf, Mode::Nftables] {
        held.extend((0..200).map(|_| lab.dial(Outside, key)));
        let taken = BTreeSet::from_iter(held.iter_mut().map(|flow| flow.ask(lab).source));
        let churn =
            |lab: &Lab| (0..1500).for_each(|_| assert!(!taken.contains(&lab.ask(Outside, key).source), "{mode}"));
        let next = lab.another(mode).unwrap();
        let mut old = std::mem::replace(&mut lab.dataplane, next);
        lab.sync([]);
        churn(lab);
        retire(lab, old.as_mut());
        churn(lab);
        held.iter().for_each(Flow::push_from_server);
    }
}

/// The kernel takes the port to be free, since the old socket is connected to the backend and the new one to the service.
fn a_connection_that_was_translated_at_its_socket_keeps_its_port(lab: &mut Lab) {
    let keys = Family::ALL.map(|family| cluster_ip((family, Protocol::Tcp), 1));
    // The proxy finds a pod's sockets through any of its processes. This one ends when its input does.
    let mut process = lab.network.on(Client, || Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    lab.sync(all_to(&keys, &[A]));
    let open = |lab: &Lab| {
        let mut flows = keys.map(|key| lab.dial_from_port(Client, 40000, key));
        flows.iter_mut().for_each(|flow| assert_eq!(flow.ask(lab).host, A));
        flows
    };
    let before = open(lab);
    let next = lab.another(Mode::Nftables).unwrap();
    let mut old = std::mem::replace(&mut lab.dataplane, next);
    lab.sync([]);
    retire(lab, old.as_mut());
    for mut flow in before.into_iter().chain(open(lab)) {
        flow.push_from_server();
        assert_eq!(flow.transfer(lab, 200_000).host, A);
    }
    process.wait().unwrap();
}

fn a_switch_to_any_mode_breaks_no_connection(lab: &mut Lab) {
    let first = lab.dataplane.mode();
    let mut keys = usual_keys();
    lab.settings.masquerade_egress = true;
    lab.sync(all_to(&keys, &[A]));
    keys.extend(kinds().map(|kind| direct(Outside, cluster_ip(kind, 1))));
    let mut flows = open_flows(lab, &keys);
    for mode in Mode::ALL.into_iter().filter(|mode| *mode != first).flat_map(|other| [other, first]) {
        let Some(next) = lab.another(mode).ok().filter(|_| mode != lab.dataplane.mode()) else { continue };
        println!("switching to {mode}");
        let mut old = std::mem::replace(&mut lab.dataplane, next);
        lab.sync([]);
        flows.extend(open_flows(lab, &keys));
        retire(lab, old.as_mut());
        // The first packet that the new mode sees of a connection may as well be the server's.
        flows.iter().for_each(|(flow, _)| flow.push_from_server());
        flows.extend(open_flows(lab, &keys));
        assert_unmoved(lab, &mut flows);
    }
}
