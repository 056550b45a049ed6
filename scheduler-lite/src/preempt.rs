//! Making room for a pod by evicting the fewest and least important pods of lower priority.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use jiff::Timestamp;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use keelson_conventions::Selector;

use crate::cluster::{Cluster, NodeId};
use crate::filter::Filter;
use crate::pod::{Candidate, Footprint};
use crate::rejection::{Rejection, summarize};

/// The search stops at this many nodes with a way to make room, provided that one of them breaks no budget.
const ENOUGH_PLANS: usize = 100;

#[derive(Debug)]
pub(crate) struct Budget {
    namespace: String,
    selector: Selector,
    allowed: i32,
    /// Pods that `allowed` has been charged for already.
    disrupted: BTreeSet<String>,
}

impl Budget {
    /// `None` for a budget that covers no pod.
    pub(crate) fn of(budget: PodDisruptionBudget) -> Option<Self> {
        let status = budget.status.unwrap_or_default();
        Some(Self {
            namespace: budget.metadata.namespace?,
            selector: budget.spec?.selector.as_ref()?.try_into().ok()?,
            allowed: status.disruptions_allowed,
            disrupted: status.disrupted_pods.into_iter().flatten().map(|(name, _)| name).collect(),
        })
    }

    fn charges(&self, pod: &Footprint) -> bool {
        self.namespace == pod.cohort.namespace
            && self.selector.matches(Some(&pod.cohort.labels))
            && !self.disrupted.contains(&pod.name)
    }
}

pub(crate) struct Plan {
    pub(crate) node: NodeId,
    pub(crate) victims: Vec<Rc<Footprint>>,
    /// How many of the victims a budget protects.
    violations: usize,
}

impl Plan {
    /// Lower is better.
    fn harm(&self) -> impl Ord + use<> {
        let foremost = self.victims.iter().map(|victim| importance(victim)).max();
        // Shifted to be positive, so that more victims never weigh less.
        let total: i64 = self.victims.iter().map(|victim| i64::from(victim.priority) - i64::from(i32::MIN)).sum();
        (self.violations, foremost.map(|(priority, _)| priority), total, self.victims.len(), foremost)
    }
}

/// Of equal priorities, the pod that has run longer has more to lose.
fn importance(pod: &Footprint) -> (i32, Reverse<Timestamp>) {
    (pod.priority, Reverse(pod.started.unwrap_or(Timestamp::MAX)))
}

/// The least harmful plan, or why there is none. The cluster is tried on, and left as it was.
pub(crate) fn plan(
    candidate: &Candidate,
    cluster: &mut Cluster,
    rejections: &[(NodeId, Rejection)],
) -> Result<Plan, String> {
    let (mut plans, mut reasons) = (Vec::new(), Vec::new());
    for &(node, ref rejection) in rejections {
        if !rejection.is_contention() {
            reasons.push("Preemption is not helpful for scheduling".into());
        } else if !cluster.slots[node].load.has_pod_below(candidate.pod.priority) {
            reasons.push("No preemption victims found for incoming pod".into());
        } else {
            match plan_on(node, candidate, cluster) {
                Ok(plan) => plans.push(plan),
                Err(why) => reasons.extend(why),
            }
        }
        if plans.len() >= ENOUGH_PLANS && plans.iter().any(|plan| plan.violations == 0) {
            break;
        }
    }
    plans.into_iter().min_by_key(Plan::harm).ok_or_else(|| summarize(cluster.node_count, reasons.into_iter()))
}

/// Takes every lesser pod off the node, then gives back as many as still leave room: protected ones first.
fn plan_on(node: NodeId, candidate: &Candidate, cluster: &mut Cluster) -> Result<Plan, Vec<String>> {
    let fits = |cluster: &Cluster| {
        let filter = Filter::new(candidate, cluster).map_err(|why| vec![why])?;
        filter.check(cluster.site(node).ok_or_else(Vec::new)?).map_err(|rejection| rejection.reasons())
    };
    let lesser = lesser_pods(node, candidate.pod.priority, cluster);
    for (pod, _) in &lesser {
        cluster.unplace(&pod.uid);
    }
    let possible = fits(cluster);
    let mut plan = Plan { node, victims: Vec::new(), violations: 0 };
    for (pod, protected) in lesser {
        cluster.place(&pod, node);
        if possible.is_ok() && fits(cluster).is_err() {
            cluster.unplace(&pod.uid);
            plan.victims.push(pod);
            plan.violations += usize::from(protected);
        }
    }
    plan.victims.iter().for_each(|victim| cluster.place(victim, node));
    possible.map(|()| plan)
}

/// The pods that could be evicted, each with whether that would break a budget, in the order to be spared.
fn lesser_pods(node: NodeId, priority: i32, cluster: &Cluster) -> Vec<(Rc<Footprint>, bool)> {
    let mut pods: Vec<_> = cluster.slots[node].load.pods.values().filter(|pod| pod.priority < priority).collect();
    pods.sort_by_key(|pod| (Reverse(importance(pod)), &pod.name));
    let mut spent = HashMap::<_, i32>::new();
    let mut is_protected = |pod: &Footprint| {
        let mut protected = false;
        for (key, budget) in cluster.budgets.iter().filter(|(_, budget)| budget.charges(pod)) {
            let spent = spent.entry(key).or_default();
            *spent += 1;
            protected |= *spent > budget.allowed;
        }
        protected
    };
    let mut pods: Vec<_> = pods.into_iter().map(|pod| (pod.clone(), is_protected(pod))).collect();
    // A pod that is leaving anyway is the last to be spared.
    pods.sort_by_key(|(pod, protected)| (pod.cohort.terminating, !protected));
    pods
}
