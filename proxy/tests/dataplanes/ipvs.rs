//! What needs IPVS: its schedulers, and the takeover from kube-proxy's IPVS mode.

use std::collections::BTreeSet;

use keelson_dataplane::{Family, FrontendKey, Protocol};
use keelson_dataplane_netfilter::{Ipvs, KubeProxyRules, Scheduler};

use crate::lab::Host::{A, B, Client};
use crate::lab::network::shell;
use crate::lab::{Lab, all_to, cluster_ip, direct, eventually};

mod each_scheduler_picks_in_its_own_way {
    in_mode!(ipvs, Ipvs, each_scheduler_picks_in_its_own_way);
}

fn each_scheduler_picks_in_its_own_way(lab: &mut Lab) {
    let key: FrontendKey = cluster_ip((Family::V4, Protocol::Tcp), 1);
    let restart_with = |lab: &mut Lab, scheduler| {
        lab.dataplane = Box::new(Ipvs::new(scheduler));
        lab.sync(all_to(&[key], &[A, B]));
        let named = format!("({scheduler})");
        assert!(lab.dataplane.entries(&key).unwrap().iter().any(|entry| entry.place.ends_with(&named)));
    };
    let picks = |lab: &Lab, count| (0..count).map(|_| lab.ask(Client, key).host).collect::<Vec<_>>();

    restart_with(lab, Scheduler::Lc);
    let mut held = lab.dial(Client, key);
    let busy = held.ask(lab).host;
    assert_ne!(picks(lab, 1), [busy]);
    restart_with(lab, Scheduler::Rr);
    assert!(picks(lab, 6).windows(2).all(|pair| pair[0] != pair[1]));
    restart_with(lab, Scheduler::Sh);
    assert_eq!(BTreeSet::from_iter(picks(lab, 6)).len(), 1);
    restart_with(lab, Scheduler::Mh);
    assert_eq!(BTreeSet::from_iter(picks(lab, 24)).len(), 2);
    assert_eq!(held.ask(lab).host, busy);
}

mod kube_proxys_virtual_services_go_with_their_last_connection {
    in_mode!(ipvs, Ipvs, kube_proxys_virtual_services_go_with_their_last_connection);
}

fn kube_proxys_virtual_services_go_with_their_last_connection(lab: &mut Lab) {
    let [busy, idle] = [1, 2].map(|number| cluster_ip((Family::V4, Protocol::Tcp), number));
    shell("ip link add kube-ipvs0 type dummy; echo 1 >/proc/sys/net/ipv4/vs/conntrack; ipvsadm -A -t 192.0.2.1:80");
    // kube-proxy's chains keep conntrack running.
    shell("iptables -t nat -N KUBE-SERVICES; iptables -t nat -A KUBE-SERVICES -j MASQUERADE");
    for key in [busy, idle] {
        let (service, server) = (key.address(), direct(A, key).address());
        shell(&format!("ip address add {} dev kube-ipvs0; ipvsadm -A -t {service} -s rr", key.ip));
        shell(&format!("ipvsadm -a -t {service} -r {server} -m"));
    }
    let mut held = lab.dial(Client, busy);
    assert_eq!(held.ask(lab).host, A);

    lab.sync(all_to(&[busy, idle], &[B]));
    KubeProxyRules::find().unwrap().remove().unwrap();
    assert!(KubeProxyRules::find().unwrap().is_draining());
    assert!(!shell("ipvsadm -Sn").contains(&idle.address().to_string()));
    assert_eq!([held.ask(lab).host, lab.ask(Client, busy).host, lab.ask(Client, idle).host], [A, B, B]);

    drop(held);
    eventually("all of it is gone", || KubeProxyRules::find().map(|rules| rules.remove().unwrap()).is_none());
    assert!(shell("ipvsadm -Sn").contains("192.0.2.1:80"), "another program's service must stay");
    assert_eq!(lab.ask(Client, busy).host, B);
}
