//! The scheduler's state and its decisions. No I/O and no clock.

mod intake;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::time::Duration;

use crate::cluster::{Cluster, NodeId, Site};
use crate::filter::Filter;
use crate::observe::WATCHES;
use crate::pod::{Candidate, Footprint, Uid};
use crate::queue::{Cause, Queue, Report};
use crate::rejection::{Rejection, none_available, summarize};
use crate::volumes::VolumeStep;
use crate::{preempt, score};

/// In a large cluster the search stops once it has this many nodes to choose among, or a share of them if that is more.
const ENOUGH_NODES: usize = 100;

#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) pod: Rc<Footprint>,
    pub(crate) action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    Bind {
        node: String,
    },
    /// The pod is tried again when its claims are bound.
    PrepareVolumes {
        node: String,
        steps: Vec<VolumeStep>,
    },
    /// `first` is set when the pod's condition turns false, rather than only getting other words.
    Explain {
        report: Report,
        first: bool,
        victims: Vec<Rc<Footprint>>,
    },
}

enum Verdict {
    Fits(NodeId),
    NeedsVolumes(NodeId, Vec<VolumeStep>),
    /// A reason that holds for every node.
    Impossible(String),
    Rejected(Vec<(NodeId, Rejection)>),
}

pub(crate) struct Scheduler {
    cluster: Cluster,
    queue: Queue,
    /// Nothing is decided on a partial picture.
    unlisted: usize,
    /// Each search starts where the last one stopped, so that every node gets its turn.
    cursor: NodeId,
    random: fastrand::Rng,
}

impl Scheduler {
    pub(crate) fn new(random: fastrand::Rng) -> Self {
        Self { cluster: Cluster::default(), queue: Queue::default(), unlisted: WATCHES, cursor: 0, random }
    }

    pub(crate) fn has_work(&self) -> bool {
        self.unlisted == 0 && self.queue.has_ready()
    }

    /// Decides for the next pod. `None` if nothing is to be written; otherwise [`Self::finish`] must follow.
    pub(crate) fn decide(&mut self) -> Option<Decision> {
        let candidate = self.queue.pop()?;
        let pod = candidate.pod.clone();
        let action = match self.search(&candidate) {
            Verdict::Fits(node) => {
                // The room is taken at once, so that the next pod need not wait for the API server.
                let node = self.cluster.slots[node].name.clone();
                self.put(pod.clone(), &node);
                Some(Action::Bind { node })
            }
            Verdict::NeedsVolumes(node, steps) => {
                self.hold_room(&pod, Some(node));
                self.queue.listen(&pod.uid, [Cause::Node, Cause::Storage]);
                (!steps.is_empty())
                    .then(|| Action::PrepareVolumes { node: self.cluster.slots[node].name.clone(), steps })
            }
            Verdict::Impossible(message) => {
                self.hold_room(&pod, None);
                self.queue.listen(&pod.uid, [Cause::Node, Cause::Storage]);
                self.explain(&pod, message, Vec::new())
            }
            Verdict::Rejected(rejections) => self.wait_or_preempt(&candidate, &rejections),
        };
        if action.is_none() {
            self.queue.finish(&pod.uid, false);
        }
        Some(Decision { pod, action: action? })
    }

    /// Learns whether a decision was written. If not, returns how long to wait before [`Self::resume`].
    pub(crate) fn finish(&mut self, uid: &Uid, written: bool) -> Option<Duration> {
        let entry = self.queue.get(uid)?;
        if written {
            self.queue.finish(uid, self.cluster.placed(uid).is_some());
            return None;
        }
        // The next attempt makes all of its writes again.
        entry.victims.clear();
        entry.report.message.iter_mut().for_each(String::clear);
        self.take_off(uid);
        self.queue.pause(uid)
    }

    pub(crate) fn resume(&mut self, uid: &Uid) {
        self.queue.resume(uid);
    }

    fn search(&mut self, candidate: &Candidate) -> Verdict {
        let cluster = &self.cluster;
        if cluster.node_count == 0 {
            return Verdict::Impossible("no nodes available to schedule pods".into());
        }
        let filter = match Filter::new(candidate, cluster) {
            Ok(filter) => filter,
            Err(why) => return Verdict::Impossible(none_available(cluster.node_count, &why)),
        };
        let verdict = |site: Site| {
            filter.volumes.steps(site).map_or(Verdict::Fits(site.id), |steps| Verdict::NeedsVolumes(site.id, steps))
        };
        let nominated = cluster.nomination(&candidate.pod.uid).and_then(|node| cluster.site(node));
        if let Some(site) = nominated.filter(|&site| filter.check(site).is_ok()) {
            return verdict(site);
        }

        let percent = 50_usize.saturating_sub(cluster.node_count / 125).max(5);
        let enough = ENOUGH_NODES.max(cluster.node_count * percent / 100);
        let (mut fitting, mut rejections) = (Vec::new(), Vec::new());
        for site in (self.cursor..cluster.slots.len()).chain(0..self.cursor).filter_map(|node| cluster.site(node)) {
            match filter.check(site) {
                Ok(()) => fitting.push(site),
                Err(rejection) => rejections.push((site.id, rejection)),
            }
            if fitting.len() == enough {
                self.cursor = site.id + 1;
                break;
            }
        }
        score::best(candidate, cluster, &fitting, &mut self.random).map_or(Verdict::Rejected(rejections), verdict)
    }

    fn wait_or_preempt(&mut self, candidate: &Candidate, rejections: &[(NodeId, Rejection)]) -> Option<Action> {
        let pod = &candidate.pod;
        let mut message =
            summarize(self.cluster.node_count, rejections.iter().flat_map(|(_, rejection)| rejection.reasons()));
        let mut victims = Vec::new();
        if candidate.spec.preemption_policy.as_deref() == Some("Never") {
            self.hold_room(pod, None);
            message += " preemption: not eligible due to preemptionPolicy=Never.";
        } else if self.awaits_victims(pod, rejections) {
            message += " preemption: not eligible due to a terminating pod on the nominated node.";
        } else {
            let plan = preempt::plan(candidate, &mut self.cluster, rejections);
            self.hold_room(pod, plan.as_ref().ok().map(|plan| plan.node));
            match plan {
                Ok(plan) => victims = plan.victims,
                Err(why) => message += &format!(" preemption: {why}"),
            }
            self.queue.get(&pod.uid)?.victims = victims.iter().map(|victim| victim.uid.clone()).collect();
        }
        // A node names only its first objection, so the causes follow from the pod as well as from the rejections.
        let contended = rejections.iter().any(|(_, rejection)| rejection.is_contention());
        let social =
            !(candidate.spread.is_empty() && pod.affinities.near.is_empty() && pod.affinities.apart_from.is_empty())
                || rejections
                    .iter()
                    .any(|(_, rejection)| matches!(rejection, Rejection::OthersAntiAffinity | Rejection::ClaimInUse));
        let causes = [
            (Cause::Node, true),
            (Cause::Room, contended),
            (Cause::Peers, social),
            (Cause::Storage, !pod.claims.is_empty()),
        ];
        self.queue.listen(&pod.uid, causes.into_iter().filter_map(|(cause, applies)| applies.then_some(cause)));
        self.explain(pod, message, victims)
    }

    /// Whether room is being made for the pod already, so that it must not preempt a second time.
    fn awaits_victims(&mut self, pod: &Footprint, rejections: &[(NodeId, Rejection)]) -> bool {
        let Some(site) = self.cluster.nomination(&pod.uid).and_then(|node| self.cluster.site(node)) else {
            return false;
        };
        let Some(entry) = self.queue.get(&pod.uid) else { return false };
        // The watch may not yet show that its own victims are leaving; after a restart, only the watch knows of them.
        let leaving = |other: &Rc<Footprint>| {
            entry.victims.contains(&other.uid)
                || other.priority < pod.priority && other.preempted && other.cohort.terminating
        };
        rejections.iter().any(|(node, rejection)| *node == site.id && rejection.is_contention())
            && site.load.pods.values().any(leaving)
    }

    fn explain(&mut self, pod: &Footprint, message: String, mut victims: Vec<Rc<Footprint>>) -> Option<Action> {
        let nominated = self.cluster.nomination(&pod.uid).map(|node| self.cluster.slots[node].name.clone());
        let report = Report { message: Some(message), nominated };
        let before = std::mem::replace(&mut self.queue.get(&pod.uid)?.report, report.clone());
        victims.retain(|victim| !victim.cohort.terminating);
        (before != report || !victims.is_empty()).then(|| Action::Explain {
            report,
            first: before.message.is_none(),
            victims,
        })
    }
}
