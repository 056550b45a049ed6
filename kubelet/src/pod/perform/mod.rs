//! Carries out the planner's steps. Each is safe to repeat, and tells what happened instead of changing the state.

mod container;
mod image;
mod observe;
mod probes;
mod sandbox;
mod simulated;

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use jiff::Timestamp;
use keelson_cri::Runtime;
use keelson_volumes::PodSources;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::handle::Handle;
use super::spec::{Member, Spec};
use super::state::{Problem, Run, Sandbox, State};
use super::step::{Action, Outcome, Step};
use crate::kubelet::Kubelet;
use crate::runtime_config::layout::Layout;

type Result<T = Outcome, E = Problem> = std::result::Result<T, E>;

/// How long a pod that is ending waits for a call that was to get it running. A cancelled call leaves the runtime more
/// to undo than a finished one, so one that is merely slow is let be.
const ENDING_PATIENCE: Duration = Duration::from_secs(4);

/// What all the steps of one pod share.
pub(super) struct Context {
    pub kubelet: Arc<Kubelet>,
    pub handle: Arc<Handle>,
    /// Told whenever the runtime has finished recording an exit.
    pub stopped: Notify,
    pub ending: CancellationToken,
    /// The ConfigMaps and Secrets that environments and pulls have read.
    pub sources: PodSources,
}

/// One step's view of its pod, as of when the step began.
struct Job {
    context: Arc<Context>,
    spec: Arc<Spec>,
    state: State,
}

pub(super) fn begin(step: &Step, context: Arc<Context>, spec: Arc<Spec>, state: &State) -> BoxFuture<'static, Result> {
    let (job, step) = (Job { context, spec, state: state.clone() }, step.clone());
    async move {
        let work = job.perform(&step)?;
        let Some(reason) = step.reason_if_abandoned() else { return work.await };
        tokio::select! {
            result = work => result,
            () = job.context.overdue().boxed() => Err(Problem::new(reason, "the pod ended before the runtime answered")),
        }
    }
    .boxed()
}

impl Job {
    /// Boxed one by one, so that a probe that runs for months does not hold the memory of the largest step.
    fn perform<'a>(&'a self, step: &'a Step) -> Result<BoxFuture<'a, Result>> {
        if let Some(simulation) = &self.kubelet().simulation {
            return Ok(self.simulate(simulation, step).boxed());
        }
        Ok(match step {
            Step::Observe => self.observe().boxed(),
            Step::Mount => self.mount().boxed(),
            Step::RunSandbox => self.run_sandbox().boxed(),
            Step::Resize => self.resize().boxed(),
            Step::StopSandbox => self.stop_sandbox().boxed(),
            Step::Release => self.release().boxed(),
            Step::Purge => self.purge().boxed(),
            Step::RemoveSandbox(id) => self.remove_sandbox(id).boxed(),
            Step::RemoveContainer(id) => self.remove_container(id).boxed(),
            Step::On(name, action) => self.act(self.spec.member(name).ok_or_else(|| lacks("container"))?, action)?,
        })
    }

    fn act<'a>(&'a self, member: Member<'a>, action: &Action) -> Result<BoxFuture<'a, Result>> {
        let run: Result<&Run> = self.state.run(member.name()).ok_or_else(|| lacks("run"));
        Ok(match *action {
            Action::Fetch { .. } => self.fetch(member).boxed(),
            Action::Create => self.create(member).boxed(),
            Action::Discard => self.remove_container(&run?.id).boxed(),
            Action::Start => self.start(member, run?).boxed(),
            Action::PostStart => self.post_start(member, run?).boxed(),
            Action::Probe { kind, last } => self.probe(member, run?, kind, last).boxed(),
            Action::PreStop => self.pre_stop(member, run?).boxed(),
            Action::Stop { kill_at } => self.stop(member, run?, kill_at).boxed(),
            Action::Collect => self.collect(member, run?).boxed(),
        })
    }

    fn kubelet(&self) -> &Kubelet {
        &self.context.kubelet
    }

    fn runtime(&self) -> &Runtime {
        &self.kubelet().runtime
    }

    fn sandbox(&self) -> Result<&Sandbox> {
        self.state.sandbox.as_ref().ok_or_else(|| lacks("sandbox"))
    }

    fn layout(&self) -> Layout {
        let kubelet = self.kubelet();
        Layout::new(&self.spec, kubelet.volumes.pod_dir(self.spec.uid()), &kubelet.node.settings().pod_logs_dir)
    }

    fn normal(&self, member: Option<Member<'_>>, reason: &str, message: &str) {
        self.context.normal(&self.spec, member.map(Member::name), reason, message);
    }

    fn warning(&self, member: Option<Member<'_>>, reason: &str, message: &str) {
        self.context.warning(&self.spec, member.map(Member::name), reason, message);
    }
}

impl Context {
    pub(super) fn new(kubelet: Arc<Kubelet>, handle: Arc<Handle>, namespace: &str) -> Self {
        let sources = kubelet.sources.for_pod(namespace);
        Self { kubelet, handle, stopped: Notify::new(), ending: CancellationToken::new(), sources }
    }

    async fn overdue(&self) {
        self.ending.cancelled().await;
        tokio::time::sleep(ENDING_PATIENCE).await;
    }

    pub(super) fn record_span(&self, name: &'static str, container: Option<&str>, begun: Instant, ended: Instant) {
        self.handle.timeline.lock().record(name, container, begun, ended, &self.kubelet.metrics);
    }

    pub(super) fn normal(&self, spec: &Spec, container: Option<&str>, reason: &str, message: &str) {
        if let Some(recorder) = &self.kubelet.recorder {
            recorder.normal(&spec.reference(container), reason, message);
        }
    }

    pub(super) fn warning(&self, spec: &Spec, container: Option<&str>, reason: &str, message: &str) {
        match &self.kubelet.recorder {
            Some(recorder) => recorder.warning(&spec.reference(container), reason, message),
            None => tracing::warn!(pod = %spec.describe(), container, reason, "{message}"),
        }
    }
}

/// The instant of a past wall-clock time. A time that a stepped clock puts in the future counts as now.
pub(super) fn instant_of(time: Timestamp) -> Instant {
    let age = Timestamp::now().duration_since(time).try_into().unwrap_or_default();
    Instant::now().checked_sub(age).unwrap_or_else(Instant::now)
}

/// The planner asks only for steps whose inputs exist, so this marks a fault in it.
fn lacks(what: &str) -> Problem {
    Problem::new("InternalError", format!("a step was planned without its {what}"))
}

/// For `map_err`: a problem with this reason, in the error's own words.
fn because<E: std::fmt::Display>(reason: &'static str) -> impl Fn(E) -> Problem {
    move |error| Problem::new(reason, format!("{error:#}"))
}

/// Runs file operations off the kubelet's one thread, so that a stuck disk holds up this step only.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Removing what is already gone is a success.
fn gone(result: std::io::Result<()>) -> std::io::Result<()> {
    result.or_else(|error| if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
