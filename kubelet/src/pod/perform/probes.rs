//! Runs a container's probes and lifecycle hooks, and tells users of those that fail.

use std::time::Duration;

use k8s_openapi::api::core::v1::LifecycleHandler;
use tokio::time::Instant;

use super::{Job, Result, lacks};
use crate::pod::spec::Member;
use crate::pod::state::Run;
use crate::pod::step::Outcome;
use crate::probe::{Check, Handler, ProbeKind, Schedule, Target};

/// A hook has no limit of its own. The planner drops it when its container's time is up.
const HOOK_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);

impl Job {
    pub(super) async fn probe(&self, member: Member<'_>, run: &Run, kind: ProbeKind, last: Option<bool>) -> Result {
        let probe = member.probe(kind).ok_or_else(|| lacks("probe"))?;
        let handler = &Handler::of_probe(probe, self.target(member, run));
        let started = run.running_since.unwrap_or_else(Instant::now);
        let schedule = Schedule::new(probe, self.spec.tuning.probe_period(kind), started, kind == ProbeKind::Startup);
        let check = |extra: bool| async move {
            let begun = Instant::now();
            let check = handler.check(self.runtime(), schedule.timeout).await;
            if !extra || check == Check::Passed {
                self.note(member, kind, &check, begun.elapsed());
            }
            check
        };
        Ok(Outcome::Verdict(schedule.next_verdict(last, check).await))
    }

    fn note(&self, member: Member<'_>, kind: ProbeKind, check: &Check, took: Duration) {
        let kind = kind.as_str();
        let (result, warning) = match check {
            Check::Passed => ("successful", None),
            Check::Warned(output) => ("successful", Some(("ProbeWarning", "warning", output))),
            Check::Failed(output) => ("failed", Some(("Unhealthy", "failed", output))),
            Check::Unknown(why) => ("unknown", Some(("Unhealthy", "errored and resulted in unknown state", why))),
        };
        self.kubelet().metrics.probe(&self.spec.pod, member.name(), kind, result, took);
        if let Some((reason, what, detail)) = warning {
            self.warning(Some(member), reason, &format!("{kind} probe {what}: {detail}"));
        }
    }

    pub(super) async fn post_start(&self, member: Member<'_>, run: &Run) -> Result {
        let hook = member.container.lifecycle.as_ref().and_then(|hooks| hooks.post_start.as_ref());
        self.hook(member, run, "PostStartHook", hook).await
    }

    pub(super) async fn pre_stop(&self, member: Member<'_>, run: &Run) -> Result {
        let hook = member.container.lifecycle.as_ref().and_then(|hooks| hooks.pre_stop.as_ref());
        self.hook(member, run, "PreStopHook", hook).await
    }

    /// A hook's output may hold secrets, and events are widely readable, so it stays out of them.
    async fn hook(&self, member: Member<'_>, run: &Run, name: &str, hook: Option<&LifecycleHandler>) -> Result {
        let handler = Handler::of_hook(hook.ok_or_else(|| lacks("hook"))?, self.target(member, run));
        let passed = matches!(handler.check(self.runtime(), HOOK_LIMIT).await, Check::Passed | Check::Warned(_));
        if !passed {
            self.warning(Some(member), &format!("Failed{name}"), &format!("{name} failed"));
        }
        Ok(Outcome::Verdict(passed))
    }

    fn target<'a>(&self, member: Member<'a>, run: &'a Run) -> Target<'a> {
        Target { container: member.container, id: &run.id, ip: self.ips().first().copied() }
    }
}
