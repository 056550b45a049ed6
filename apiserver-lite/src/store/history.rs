//! A collection's recent changes, which watches replay and earlier snapshots are rebuilt from.
//!
//! Besides the log of all changes there is one for each [`Topic`] that somebody follows. So a pod's change wakes its
//! own node's kubelet, and costs the other nodes nothing.

use std::{
    collections::{HashMap, VecDeque},
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{Object, PODS, Revision};

/// How long a change stays available to watches and to `continue` tokens.
pub(super) const AGE: Duration = Duration::from_secs(5 * 60);
/// How many bytes of superseded objects one collection's history may keep alive.
pub(super) const BYTES: usize = 16 << 20;
/// How many changes one collection's history may hold.
const LENGTH: usize = 100_000;

/// One committed write.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    /// The object as written; for a deletion, its last state at the deletion's revision.
    pub(crate) object: Arc<Object>,
    pub(crate) previous: Option<Arc<Object>>,
    pub(crate) deleted: bool,
}

impl Change {
    /// The bytes that only the history keeps alive.
    fn weight(&self) -> usize {
        let superseded = self.previous.as_ref().map_or(0, |previous| previous.json.len());
        superseded + if self.deleted { self.object.json.len() } else { 0 }
    }

    fn topics(&self, is_of_pod: bool) -> impl Iterator<Item = Topic> {
        let now = is_of_pod.then(|| self.object.node());
        let left = now.and_then(|now| Some(self.previous.as_ref()?.node()).filter(|before| *before != now));
        iter::once(Topic::Name(self.object.key.name().into()))
            .chain(now.into_iter().chain(left).cloned().map(Topic::Node))
    }
}

/// A part of a collection that can be followed alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// The objects of this name, in any namespace.
    Name(Arc<str>),
    /// The [`PODS`] that are on this node, or were before the change.
    Node(Arc<str>),
}

/// The history no longer reaches back to the revision asked for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Compacted {
    pub(crate) oldest: Revision,
}

/// The followers of some changes, who are to be woken once the cache is unlocked.
#[derive(Default)]
pub(super) struct Followers(Vec<watch::Sender<()>>);

impl Followers {
    pub(super) fn wake(self) {
        self.0.iter().for_each(|signal| signal.send_replace(()));
    }
}

struct Log {
    changes: VecDeque<(Instant, Change)>,
    /// Every change after this revision is in `changes`.
    complete_after: Revision,
    signal: watch::Sender<()>,
}

impl Log {
    fn new(complete_after: Revision) -> Self {
        Self { changes: VecDeque::new(), complete_after, signal: watch::Sender::new(()) }
    }

    fn after(&self, revision: Revision) -> impl DoubleEndedIterator<Item = &(Instant, Change)> {
        self.changes.range(self.changes.partition_point(|(_, change)| change.object.revision <= revision)..)
    }

    fn push(&mut self, change: Change, now: Instant, followers: &mut Followers) {
        self.changes.push_back((now, change));
        followers.0.push(self.signal.clone());
    }

    fn forget(&mut self, revision: Revision) {
        if self.changes.pop_front_if(|(_, oldest)| oldest.object.revision == revision).is_some() {
            self.complete_after = revision;
        }
    }
}

pub(super) struct History {
    all: Log,
    /// Each holds only changes that `all` has too.
    topics: HashMap<Topic, Log>,
    bytes: usize,
    is_of_pods: bool,
}

impl History {
    pub(super) fn new(collection: &str, start: Revision) -> Self {
        Self { all: Log::new(start), topics: HashMap::new(), bytes: 0, is_of_pods: collection == PODS }
    }

    /// Begins anew at a revision, and wakes every follower to learn of the gap.
    pub(super) fn restart(&mut self, start: Revision) {
        self.bytes = 0;
        for log in self.topics.values_mut().chain([&mut self.all]) {
            (log.changes, log.complete_after) = (VecDeque::new(), start);
            log.signal.send_replace(());
        }
    }

    /// A topic's log is kept for as long as the receiver is.
    pub(super) fn subscribe(&mut self, topic: Option<&Topic>, after: Revision) -> watch::Receiver<()> {
        let Some(topic) = topic else { return self.all.signal.subscribe() };
        let log = self.topics.entry(topic.clone()).or_insert_with(|| Log::new(Revision::MAX));
        let start = after.max(self.all.complete_after);
        if start < log.complete_after {
            let concerns = |(_, change): &&(Instant, Change)| change.topics(self.is_of_pods).any(|it| it == *topic);
            (log.changes, log.complete_after) = (self.all.after(start).filter(concerns).cloned().collect(), start);
        }
        log.signal.subscribe()
    }

    pub(super) fn since(
        &self,
        topic: Option<&Topic>,
        revision: Revision,
    ) -> Result<impl DoubleEndedIterator<Item = &Change>, Compacted> {
        let log = topic.and_then(|topic| self.topics.get(topic)).unwrap_or(&self.all);
        if revision < log.complete_after {
            return Err(Compacted { oldest: log.complete_after });
        }
        Ok(log.after(revision).map(|(_, change)| change))
    }

    pub(super) fn record(&mut self, change: Change, now: Instant, followers: &mut Followers) {
        for topic in change.topics(self.is_of_pods) {
            if let Some(log) = self.topics.get_mut(&topic) {
                log.push(change.clone(), now, followers);
            }
        }
        self.bytes += change.weight();
        self.all.push(change, now, followers);
        self.trim(now);
    }

    /// Lets go of old changes, of the topics that nobody follows any more, and of spare room.
    pub(super) fn compact(&mut self, now: Instant) {
        self.trim(now);
        self.topics.retain(|_, log| !log.signal.is_closed());
        for log in self.topics.values_mut().chain([&mut self.all]) {
            log.changes.shrink_to(log.changes.len() * 2);
        }
    }

    fn trim(&mut self, now: Instant) {
        while let Some((at, oldest)) = self.all.changes.front() {
            let too_much = self.bytes > BYTES || self.all.changes.len() > LENGTH;
            if !too_much && now.saturating_duration_since(*at) < AGE {
                break;
            }
            let revision = oldest.object.revision;
            for topic in oldest.topics(self.is_of_pods) {
                self.topics.entry(topic).and_modify(|log| log.forget(revision));
            }
            self.bytes -= oldest.weight();
            self.all.forget(revision);
        }
    }
}
