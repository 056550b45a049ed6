//! The HorizontalPodAutoscaler.
//!
//! Each period, a pass reads the target's scale and the autoscaler's `metrics`. For each of those, `replicas` says how
//! many would meet its target. The largest count goes through the `behavior`, which damps and bounds it, and is written
//! to the scale. The `report` tells users how that went.

mod behavior;
mod metrics;
mod replicas;
mod report;
#[cfg(test)]
mod tests;
mod tuning;

use k8s_openapi::api::autoscaling::v1::Scale;
use k8s_openapi::api::autoscaling::v2::{
    CrossVersionObjectReference, HorizontalPodAutoscaler as Autoscaler, HorizontalPodAutoscalerSpec as Spec,
    MetricStatus,
};
use k8s_openapi::api::core::v1::Pod;
use keelson_conventions::Selector;
use serde_json::json;

pub(crate) use self::behavior::History;
use self::metrics::Inquiry;
use self::replicas::Workload;
use self::report::{ABLE, ACTIVE, Report};
pub(crate) use self::tuning::Tuning;
use crate::observe::{Change, Key, Object, World};
use crate::plan::{Action, Controller, Pass, Plan, Step};
use crate::questions::{self, Unanswered};

pub(crate) const AUTOSCALERS: Controller = Controller {
    names: &["horizontal-pod-autoscaler-controller", "horizontalpodautoscaling"],
    component: "horizontal-pod-autoscaler",
    serial: false,
    wake,
    plan,
};

fn wake(change: &Change, _: &World, keys: &mut Vec<Key>) {
    keys.extend(change.of::<Autoscaler>().filter(|it| it.alters(|it| &it.spec)).map(|it| it.object.key()));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(autoscaler @ Autoscaler { spec: Some(spec), .. }) = pass.object() else { return };
    plan.revisit(pass.now.saturating_add(pass.settings.autoscaling.sync_period).unwrap_or(pass.now));
    let history = pass.previous.history.clone().filter(|history| history.is_of(autoscaler)).unwrap_or_default();
    let mut round = Round { pass, autoscaler, spec, history, report: Report::new(autoscaler, pass.now), plan };
    if round.scale().is_ok() {
        round.report.file(round.plan);
        round.plan.history = Some(round.history);
    }
}

/// One pass over one autoscaler.
struct Round<'a> {
    pass: &'a Pass<'a>,
    autoscaler: &'a Autoscaler,
    spec: &'a Spec,
    history: Box<History>,
    report: Report<'a>,
    plan: &'a mut Plan,
}

impl<'a> Round<'a> {
    fn scale(&mut self) -> Result<(), Unanswered> {
        let (target, scale) = match self.read_scale()? {
            Ok(found) => found,
            Err(cause) => {
                self.report.fail(ABLE, "FailedGetScale", format!("cannot read the target's scale: {cause}"));
                return Ok(());
            }
        };
        let current = scale.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(0);
        self.report.status.current_replicas = Some(current);
        self.report.note(ABLE, true, "SucceededGetScale", "the target's scale could be read");
        self.history.observe(self.autoscaler, current, self.pass.now);

        let Some((desired, why)) = self.desire(&scale, current)? else { return Ok(()) };
        self.report.status.desired_replicas = desired;
        if desired != current {
            self.history.note_change(current, desired, self.pass.now);
            let change = format!("New size: {desired}; reason: {why}");
            let patch = json!({"metadata": {"resourceVersion": scale.metadata.resource_version}, "spec": {"replicas": desired}});
            let step = Step::new(target, Action::Scale(patch)).announce(self.autoscaler, "SuccessfulRescale", &change);
            self.plan.push(step.or_warn(self.autoscaler, "FailedRescale", format!("{change}; error: ")));
            self.report.rescale(self.plan, self.pass.previous.refusal.as_ref().map(|(_, message)| message));
        }
        Ok(())
    }

    fn read_scale(&mut self) -> Result<Result<(Key, Scale), String>, Unanswered> {
        let reference = &self.spec.scale_target_ref;
        let Some(target) = locate(self.pass.world, self.autoscaler.namespace(), reference) else {
            return Ok(Err(unknown_kind(reference)));
        };
        let scale = self.pass.ask(self.plan, format!("{}/scale", questions::path(&target)))?;
        Ok(scale.and_then(questions::decode).map(|scale| (target, scale)))
    }

    /// The count to have, and why. `None` if the metrics do not tell.
    fn desire(&mut self, scale: &Scale, current: i32) -> Result<Option<(i32, String)>, Unanswered> {
        let (least, most) = (self.spec.min_replicas.unwrap_or(1), self.spec.max_replicas);
        if current == 0 && least != 0 {
            self.report.note(ACTIVE, false, "ScalingDisabled", "the target has been scaled to zero, and is left there");
            return Ok(Some((0, String::new())));
        }
        if current > most {
            return Ok(Some((most, "Current number of replicas above Spec.MaxReplicas".into())));
        }
        if current < least {
            return Ok(Some((least, "Current number of replicas below Spec.MinReplicas".into())));
        }
        let Some((proposed, metric)) = self.propose(scale, current)? else { return Ok(None) };
        let damped = self.history.damp(self.spec, &self.pass.settings.autoscaling, current, proposed, self.pass.now);
        self.report.damped(&damped);
        let why = if proposed > current { format!("{metric} above target") } else { "All metrics below target".into() };
        Ok(Some((damped.replicas, why)))
    }

    /// The largest count that any metric asks for, and which one does.
    fn propose(&mut self, scale: &Scale, current: i32) -> Result<Option<(i32, String)>, Unanswered> {
        let Some((selector, pods)) = self.select_pods(scale) else { return Ok(None) };
        let (pass, running) = (self.pass, scale.status.as_ref().map_or(0, |status| status.replicas));
        let tuning = &pass.settings.autoscaling;
        let workload =
            Workload { pods, current, running, tolerance: tuning.tolerance(self.spec), tuning, now: pass.now };
        let mut inquiry = Inquiry { pass, plan: self.plan, namespace: self.autoscaler.namespace(), selector, workload };
        // Every metric puts its questions before any waits, so that they are all asked at once.
        let outcomes: Vec<_> = self.spec.metrics.iter().flatten().map(|metric| inquiry.propose(metric)).collect();
        let outcomes = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;

        let statuses =
            outcomes.iter().map(|outcome| outcome.as_ref().map_or(MetricStatus::default(), |it| it.status.clone()));
        self.report.status.current_metrics = Some(statuses.collect());
        let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        let largest = outcomes.iter().flatten().min_by_key(|proposal| std::cmp::Reverse(proposal.replicas));
        // A metric that is missing might have asked for more, so it forbids only scaling down.
        let largest = largest.filter(|proposal| failures.is_empty() || proposal.replicas >= current);
        self.report.measured(largest, &failures, outcomes.len());
        Ok(largest.map(|proposal| (proposal.replicas, proposal.metric.clone())))
    }

    fn select_pods(&mut self, scale: &Scale) -> Option<(String, Vec<&'a Pod>)> {
        let text = scale.status.as_ref().and_then(|status| status.selector.as_deref()).unwrap_or_default();
        let Some(selector) = text.parse::<Selector>().ok().filter(|selector| !selector.is_empty()) else {
            self.report.fail(ACTIVE, "InvalidSelector", format!("the target's scale has no usable selector: {text:?}"));
            return None;
        };
        let pods = self.pass.world.select(self.autoscaler.namespace(), &selector);
        if let Some(rival) = self.rival(&pods) {
            self.report.fail(ACTIVE, "AmbiguousSelector", format!("the autoscaler {rival} controls the same pods"));
            return None;
        }
        Some((text.into(), pods))
    }

    fn rival(&self, pods: &[&Pod]) -> Option<&'a str> {
        let (world, namespace) = (self.pass.world, self.autoscaler.namespace());
        let own = locate(world, namespace, &self.spec.scale_target_ref);
        let overlaps = |other: &&Autoscaler| {
            let target = other.spec.as_ref().and_then(|spec| locate(world, namespace, &spec.scale_target_ref));
            let selector = target.as_ref().and_then(|target| world.object(target)?.selector());
            target == own || selector.is_some_and(|it| pods.iter().any(|pod| it.matches(pod.metadata.labels.as_ref())))
        };
        world
            .within::<Autoscaler>(namespace)
            .filter(|it| it.uid() != self.autoscaler.uid())
            .find(overlaps)
            .map(Object::name)
    }
}

fn locate(world: &World, namespace: &str, reference: &CrossVersionObjectReference) -> Option<Key> {
    let version = reference.api_version.as_deref().unwrap_or_default();
    let group = version.split_once('/').map_or("", |(group, _)| group);
    let kind = world.kinds().find(|kind| kind.name == reference.kind && kind.group == group)?;
    Some(kind.clone().key(namespace, &reference.name))
}

fn unknown_kind(reference: &CrossVersionObjectReference) -> String {
    format!("no matches for kind {:?} in {:?}", reference.kind, reference.api_version.as_deref().unwrap_or_default())
}
