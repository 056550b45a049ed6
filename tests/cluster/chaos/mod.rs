//! Faults and upgrades under load.
//!
//! A `load` keeps the cluster busy from threads of its own, each of which checks its own promise: the `ledger` writes and
//! watches, `traffic` holds connections, and `churn` replaces pods and services. Meanwhile a test deals seeded `faults`
//! or makes an `upgrade`. A `census` before and after finds what leaked.

mod census;
mod churn;
mod faults;
mod ledger;
mod load;
mod session;
mod traffic;
mod upgrade;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use self::census::Census;
use self::faults::{Deck, Process};
use self::load::Load;
use crate::fixture::Cluster;

/// Faults follow each other faster than pods start. After this many, the pods get to show that they still do.
const FAULTS_PER_BREATH: usize = 8;

/// `cargo xtask chaos` sets these.
fn setting(name: &str) -> Option<u64> {
    std::env::var(format!("KEELSON_CHAOS_{name}")).ok().map(|value| value.parse().unwrap())
}

#[test]
fn faults_lose_no_write_break_no_connection_and_leak_nothing() {
    let (seed, planes) = (setting("SEED").unwrap_or(1), setting("CONTROL_PLANES").unwrap_or(1));
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = match planes {
        1 => Cluster::with_busybox(&[]),
        _ => Cluster::with_busybox(&["--control-planes", &planes.to_string(), "--etcd", etcd()]),
    };
    let mut processes = Process::all(&cluster);
    if planes == 1 {
        faults::shrink_the_disk(&cluster);
    }
    let load = Load::prepare(&cluster);
    let before = Census::take(&cluster);

    let began = Instant::now();
    let mut recoveries = BTreeMap::<_, Vec<Duration>>::new();
    load.during(|| {
        if planes > 1 {
            faults::lose_a_control_plane(&cluster, &mut processes, &mut random);
            recoveries.insert("lose a control plane".to_owned(), vec![timed(|| load.await_service())]);
        }
        let mut deck = Deck::new(&processes, planes);
        for number in 1..=setting("FAULTS").map_or(deck.size(), |faults| faults as usize) {
            let fault = deck.deal(&mut random);
            println!("{:6.1} s  {number:3}  {fault:?}", began.elapsed().as_secs_f64());
            let recovery = fault.inflict(&load, &mut random);
            recoveries.entry(fault.kind()).or_default().push(recovery + timed(|| load.await_service()));
            if number % FAULTS_PER_BREATH == 0 {
                load.await_pods();
            }
        }
    });
    println!("\nSeed {seed}, {planes} control plane(s), {:.0} s\n", began.elapsed().as_secs_f64());
    println!("{}\n{}", table(recoveries), load.figures());
    faults::switch(&cluster, &["ebpf"]);
    println!("{}", before.assert_nothing_leaked(&cluster));
}

/// `cargo xtask` unpacks the distribution's, unless one is on the path.
fn etcd() -> &'static str {
    let unpacked = concat!(env!("CARGO_MANIFEST_DIR"), "/target/etcd-server/usr/bin/etcd");
    if std::path::Path::new(unpacked).exists() { unpacked } else { "etcd" }
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

fn table(recoveries: BTreeMap<String, Vec<Duration>>) -> String {
    let mut table = "| Fault | Times | Median recovery | Longest |\n| --- | --- | --- | --- |\n".to_owned();
    for (kind, mut times) in recoveries {
        times.sort_unstable();
        let [median, longest] = [times.len() / 2, times.len() - 1].map(|place| times[place].as_millis());
        table += &format!("| {kind} | {} | {median} ms | {longest} ms |\n", times.len());
    }
    table
}
