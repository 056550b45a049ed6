//! What only IPVS mode has: its schedulers.

use std::collections::BTreeSet;

use keelson_dataplane::{Family, FrontendKey, Protocol};
use keelson_dataplane_netfilter::{Ipvs, Scheduler};

use crate::lab::Host::{A, B, Client};
use crate::lab::{Lab, all_to, cluster_ip};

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
