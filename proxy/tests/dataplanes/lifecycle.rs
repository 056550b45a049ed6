//! Reading back, restarting, repairing, switching and cleaning up.

use fastrand::Rng;
use ipnet::IpNet;
use keelson_dataplane::{Frontend, FrontendKey, Frontends, Masquerade, Mode, Presence, Protocol, Target, diff};

use crate::lab::Host::{self, A, B, Client, Outside};
use crate::lab::network::shell;
use crate::lab::traffic::{Flow, SILENCE};
use crate::lab::{Lab, all_to, cluster_ip, direct, each_client, eventually, kinds, target, usual_keys};

every_mode! {
    the_kernel_holds_what_was_applied,
    a_restart_disturbs_no_flow,
    a_restart_drops_what_went_meanwhile,
    a_flush_is_noticed_and_repaired,
    cleanup_removes_ours_and_nothing_else,
    draining_keeps_old_flows_and_takes_no_new_ones,
    a_switch_to_any_mode_breaks_no_connection,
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
        old.drain().unwrap();
        // The first packet that the new mode sees of a connection may as well be the server's.
        flows.iter().for_each(|(flow, _)| flow.push_from_server());
        flows.extend(open_flows(lab, &keys));
        assert_unmoved(lab, &mut flows);
    }
}
