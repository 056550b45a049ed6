//! The threads that keep a cluster busy, and the waits for them to show that it works.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use super::churn::Churn;
use super::ledger::Ledger;
use super::traffic::Traffic;
use crate::fixture::{Cluster, eventually};

#[derive(Debug, Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

/// Ends every thread once any has ended, as one does by a failed assertion.
#[derive(Default)]
pub(super) struct Shift {
    over: AtomicBool,
}

impl Shift {
    pub(super) fn lasts(&self) -> bool {
        !self.over.load(SeqCst)
    }

    fn work(&self, work: impl FnOnce()) {
        struct End<'a>(&'a Shift);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.over.store(true, SeqCst);
            }
        }
        let _end = End(self);
        work();
    }
}

pub(super) struct Load<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) traffic: Traffic,
    ledger: Ledger,
    churn: Churn,
    shift: Shift,
}

impl<'a> Load<'a> {
    /// Makes what stays to the end: the servers and their services.
    pub(super) fn prepare(cluster: &'a Cluster) -> Self {
        let traffic = Traffic::prepare(cluster);
        Self { cluster, traffic, ledger: Ledger::default(), churn: Churn::default(), shift: Shift::default() }
    }

    /// Runs `trouble` under the load, checks what is left to check, and removes what the churn made.
    pub(super) fn during(&self, trouble: impl FnOnce()) {
        let Self { cluster, traffic, ledger, churn, shift } = self;
        Churn::begin(cluster);
        thread::scope(|scope| {
            scope.spawn(|| shift.work(|| ledger.write(cluster, shift)));
            scope.spawn(|| shift.work(|| ledger.watch(cluster, shift)));
            scope.spawn(|| shift.work(|| churn.run(cluster, shift)));
            for route in &traffic.routes {
                scope.spawn(move || shift.work(|| route.run(cluster, shift)));
            }
            shift.work(|| {
                self.await_service();
                self.await_pods();
                trouble();
                self.await_service();
                self.await_pods();
            });
        });
        ledger.assert_watches_were_whole();
        traffic.assert_servers_never_restarted(cluster);
        Churn::end(cluster);
    }

    /// Waits for a write, a watch event, and an answer on every route.
    #[track_caller]
    pub(super) fn await_service(&self) {
        let routes = self.traffic.routes.iter().map(|route| (route.name.as_str(), &route.answers));
        self.await_each([("writes", &self.ledger.writes), ("watch", &self.ledger.events)].into_iter().chain(routes));
    }

    /// Waits for a pod to be made, scheduled, started and reported.
    #[track_caller]
    pub(super) fn await_pods(&self) {
        self.await_each([("pods", &self.churn.pods)].into_iter());
    }

    #[track_caller]
    fn await_each<'b>(&self, counters: impl Iterator<Item = (&'b str, &'b Counter)>) {
        // The first step may have begun before now.
        let goals = Vec::from_iter(counters.map(|(name, counter)| (name, counter, counter.get() + 2)));
        let stalled = || {
            assert!(self.shift.lasts(), "a check has failed: see above");
            Vec::from_iter(goals.iter().filter(|(_, counter, goal)| counter.get() < *goal).map(|(name, ..)| *name))
        };
        eventually(stalled, Vec::is_empty);
    }

    pub(super) fn figures(&self) -> String {
        let routes = &self.traffic.routes;
        let rows = [
            ("Acknowledged writes, none lost", self.ledger.writes.get()),
            ("Watch events, none skipped or out of order", self.ledger.events.get()),
            ("Pods started, none restarted", self.churn.pods.get()),
            ("Connections, none broken while its path was up", routes.iter().map(|it| it.connections.get()).sum()),
            ("Answers on them", routes.iter().map(|route| route.answers.get()).sum()),
        ];
        let rows = rows.map(|(what, count)| format!("| {what} | {count} |\n"));
        format!("| Meanwhile | Count |\n| --- | --- |\n{}", rows.concat())
    }
}
