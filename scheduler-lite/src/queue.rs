//! The pods that need a node: ready ones in order of priority, the others until something happens that could help.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use keelson_client::Backoff;

use crate::pod::{Candidate, Uid};

/// A sort of update that can help a waiting pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    /// A node came, went or changed.
    Node,
    /// A pod left a node, shrank, or gave up the room held for it.
    Room,
    /// A pod that others may select came, went or was relabelled; or a namespace was.
    Peers,
    /// A claim, a volume, a class or what a CSI driver offers changed.
    Storage,
}

/// Higher priority first, then in order of arrival.
type Turn = (Reverse<i32>, u64);

#[derive(Debug)]
enum State {
    Ready(Turn),
    /// Its decision is being written. It is not tried again meanwhile, so that writes about a pod stay in order.
    Writing {
        woken: bool,
    },
    /// A write failed, and a timer is running.
    Paused,
    Waiting,
    /// Until the watch shows it on its node.
    Bound,
}

/// What the API says of why a pod waits.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Report {
    pub(crate) message: Option<String>,
    pub(crate) nominated: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) candidate: Rc<Candidate>,
    pub(crate) report: Report,
    /// The pods that were preempted for it.
    pub(crate) victims: Vec<Uid>,
    /// Of the pods that one update wakes, the one that has waited longest goes first.
    arrival: u64,
    state: State,
    backoff: Backoff,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    entries: HashMap<Uid, Entry>,
    ready: BTreeMap<Turn, Uid>,
    listeners: HashMap<Cause, HashSet<Uid>>,
    arrivals: u64,
}

impl Queue {
    pub(crate) fn get(&mut self, uid: &str) -> Option<&mut Entry> {
        self.entries.get_mut(uid)
    }

    pub(crate) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(crate) fn add(&mut self, candidate: Rc<Candidate>, report: Report) {
        let uid = candidate.pod.uid.clone();
        let backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
        self.entries.insert(
            uid.clone(),
            Entry { candidate, report, victims: Vec::new(), arrival: self.arrivals, state: State::Waiting, backoff },
        );
        self.wake(&uid);
    }

    pub(crate) fn remove(&mut self, uid: &str) {
        if let Some(Entry { state: State::Ready(turn), .. }) = self.entries.remove(uid) {
            self.ready.remove(&turn);
        }
        self.deafen(uid);
    }

    /// Takes the next pod, whose turn lasts until [`Self::finish`].
    pub(crate) fn pop(&mut self) -> Option<Rc<Candidate>> {
        let (_, uid) = self.ready.pop_first()?;
        let entry = self.entries.get_mut(&uid)?;
        entry.state = State::Writing { woken: false };
        Some(entry.candidate.clone())
    }

    pub(crate) fn listen(&mut self, uid: &Uid, causes: impl IntoIterator<Item = Cause>) {
        for cause in causes {
            self.listeners.entry(cause).or_default().insert(uid.clone());
        }
    }

    /// Ends a pod's turn after its writes succeeded.
    pub(crate) fn finish(&mut self, uid: &Uid, bound: bool) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.backoff.reset();
        let state = std::mem::replace(&mut entry.state, if bound { State::Bound } else { State::Waiting });
        if matches!(state, State::Writing { woken: true }) {
            self.wake(uid);
        }
    }

    /// Ends a pod's turn after a write failed. Returns how long until [`Self::resume`].
    pub(crate) fn pause(&mut self, uid: &str) -> Option<Duration> {
        let entry = self.entries.get_mut(uid)?;
        entry.state = State::Paused;
        Some(entry.backoff.fail())
    }

    pub(crate) fn resume(&mut self, uid: &Uid) {
        if let Some(entry @ Entry { state: State::Paused, .. }) = self.entries.get_mut(uid) {
            entry.state = State::Waiting;
            self.wake(uid);
        }
    }

    /// Wakes those of a cause's listeners that this instance of it could help.
    pub(crate) fn notify(&mut self, cause: Cause, could_help: impl Fn(&Candidate) -> bool) {
        let listeners = self.listeners.get(&cause).into_iter().flatten();
        let mut helped: Vec<_> = listeners
            .filter(|uid| self.entries.get(*uid).is_some_and(|entry| could_help(&entry.candidate)))
            .cloned()
            .collect();
        helped.sort_by_key(|uid| self.entries.get(uid).map(|entry| entry.arrival));
        helped.iter().for_each(|uid| self.wake(uid));
    }

    pub(crate) fn wake(&mut self, uid: &Uid) {
        self.deafen(uid);
        let Some(entry) = self.entries.get_mut(uid) else { return };
        match &mut entry.state {
            State::Writing { woken } => *woken = true,
            State::Waiting => {
                self.arrivals += 1;
                let turn = (Reverse(entry.candidate.pod.priority), self.arrivals);
                entry.state = State::Ready(turn);
                self.ready.insert(turn, uid.clone());
            }
            State::Ready(_) | State::Paused | State::Bound => {}
        }
    }

    fn deafen(&mut self, uid: &str) {
        for listeners in self.listeners.values_mut() {
            listeners.remove(uid);
        }
    }
}
