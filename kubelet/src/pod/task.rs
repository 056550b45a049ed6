//! The task that owns a pod: wait for news, plan, begin and drop steps, publish the status.

use std::sync::Arc;
use std::task::Poll;

use futures::future::{BoxFuture, FutureExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::handle::{Assignment, Handle, Message};
use super::perform::{self, Context};
use super::plan::plan;
use super::report::{self, Report};
use super::spec::{RestartPolicy, Spec};
use super::state::{CRASH_LOOP, Cause, Knowledge, Problem, Reason, State};
use super::status::{self, Surroundings};
use super::step::{Decision, Outcome, Step};
use crate::kubelet::Kubelet;
use crate::sources::manifests::is_static;

/// Runs until the pod is withdrawn and purged. With a `rejection`, nothing of it starts.
pub(crate) async fn run(
    kubelet: Arc<Kubelet>,
    handle: Arc<Handle>,
    mut messages: UnboundedReceiver<Message>,
    rejection: Option<Problem>,
) {
    let mut task = Box::new(Task::new(kubelet, handle));
    if let Some(why) = rejection {
        task.context.warning(&task.spec, None, &why.reason, &why.message);
        task.state.end(Cause::Rejected(why), Instant::now());
    }
    while !(task.state.withdrawn && task.state.purged) {
        let wake = task.advance();
        let mount_failed = task.state.retry(&Step::Mount).is_some();
        tokio::select! {
            biased;
            Some(message) = messages.recv() => task.receive(message),
            (flight, result) = next_result(&mut task.flights) => task.land(flight, result),
            () = task.context.sources.changed() => task.state.retry_now(Instant::now()),
            // Once the volumes are set up, this news belongs to the task that keeps them fresh.
            () = task.context.kubelet.volumes.changed(task.spec.uid()), if mount_failed => {
                task.state.retry_now(Instant::now());
            }
            Some(()) = futures::future::OptionFuture::from(wake.map(sleep_until)) => {}
        }
    }
    task.context.handle.set_progress(&task.state);
    task.context.kubelet.metrics.forget_pod(task.spec.uid());
}

struct Task {
    context: Arc<Context>,
    assignment: Assignment,
    spec: Arc<Spec>,
    state: State,
    flights: Vec<Flight>,
    start_time: Timestamp,
    /// Whether the status that an earlier kubelet reported has been taken in.
    recalled: bool,
    /// The ids whose exits are routed to this task.
    routed: Vec<String>,
    /// Exits that came while a step was under way that may yet tell of their ids as alive.
    early_exits: Vec<String>,
    report: watch::Sender<Report>,
    _reporter: Option<AbortOnDropHandle<()>>,
}

/// A step that is under way.
struct Flight {
    step: Step,
    begun: Instant,
    work: BoxFuture<'static, Result<Outcome, Problem>>,
}

async fn next_result(flights: &mut Vec<Flight>) -> (Flight, Result<Outcome, Problem>) {
    std::future::poll_fn(|context| {
        let done = flights.iter_mut().enumerate().find_map(|(at, flight)| match flight.work.poll_unpin(context) {
            Poll::Ready(result) => Some((at, result)),
            Poll::Pending => None,
        });
        done.map_or(Poll::Pending, |(at, result)| Poll::Ready((flights.remove(at), result)))
    })
    .await
}

impl Task {
    fn new(kubelet: Arc<Kubelet>, handle: Arc<Handle>) -> Self {
        let assignment = handle.assignment();
        let spec = Arc::new(Spec::new(assignment.pod.clone()));
        let earlier = spec.pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        let start_time = earlier.map_or_else(Timestamp::now, |time| time.0);
        let state = State::new(&spec, perform::instant_of(start_time), kubelet.config().crash_backoff());
        let (report, reports) = watch::channel(Report::default());
        let reporter = kubelet.client.clone().map(|client| {
            AbortOnDropHandle::new(tokio::spawn(report::run(client, kubelet.clone(), handle.clone(), reports)))
        });
        let task = Self {
            context: Arc::new(Context::new(kubelet, handle, spec.namespace())),
            assignment,
            spec,
            state,
            flights: Vec::new(),
            start_time,
            recalled: false,
            routed: Vec::new(),
            early_exits: Vec::new(),
            report,
            _reporter: reporter,
        };
        task.complain_of_annotations();
        task
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Assigned => self.reassign(),
            Message::Withdrawn => self.state.withdrawn = true,
            Message::Evict { why, grace } => {
                self.decide(Decision::End { cause: Cause::Evicted(why), kill_at: Instant::now() + grace })
            }
            Message::Shutdown { grace } => self.state.end(Cause::Shutdown, Instant::now() + grace),
            Message::Reclaim => self.state.reclaimed = true,
            Message::Exited(id) => self.state.saw_exit(&id),
            Message::Stopped(id) => {
                self.state.saw_exit(&id);
                self.context.stopped.notify_waiters();
                if self.flights.iter().any(|flight| flight.step.discovers()) {
                    self.early_exits.push(id);
                }
            }
            Message::Doubt => {
                self.state.doubt();
                self.state.retry_now(Instant::now());
            }
        }
    }

    fn reassign(&mut self) {
        self.assignment = self.context.handle.assignment();
        let old = std::mem::replace(&mut self.spec, Arc::new(Spec::new(self.assignment.pod.clone())));
        self.context.kubelet.volumes.update(&self.spec.pod);
        if old.tuning != self.spec.tuning {
            self.complain_of_annotations();
        }
        if self.spec.pod.metadata.deletion_timestamp.is_some() && old.grace() > self.spec.grace() {
            self.state.end(Cause::Deleted, Instant::now() + self.spec.grace());
        }
    }

    fn land(&mut self, flight: Flight, result: Result<Outcome, Problem>) {
        let now = Instant::now();
        match result {
            Ok(outcome) => {
                if let Some(span) = flight.step.span_name() {
                    self.context.record_span(span, flight.step.container(), flight.begun, now);
                }
                self.state.succeeded(&flight.step, outcome, now);
                if flight.step.discovers() {
                    self.early_exits.drain(..).for_each(|id| self.state.saw_exit(&id));
                }
            }
            Err(problem) if crate::plugins::is_rejection(&problem) => {
                self.decide(Decision::End { cause: Cause::Rejected(problem), kill_at: now });
            }
            Err(problem) => {
                if self.state.retry(&flight.step).is_none_or(|retry| retry.problem != problem) {
                    tracing::warn!(pod = %self.spec.describe(), step = ?flight.step, "{}", problem.message);
                }
                for event in flight.step.failure_events(&problem) {
                    self.context.warning(&self.spec, flight.step.container(), &event.reason, &event.message);
                }
                self.state.failed(flight.step, problem, now);
            }
        }
    }

    /// Acts on the present state, and returns when to look again if no news comes.
    fn advance(&mut self) -> Option<Instant> {
        self.recall();
        let plan = loop {
            let plan = plan(&self.spec, &self.state, Instant::now());
            if plan.decisions.is_empty() {
                break plan;
            }
            plan.decisions.into_iter().for_each(|decision| self.decide(decision));
        };
        if self.state.ending.is_some() {
            self.context.ending.cancel();
        }
        self.route_exits();
        self.fly(plan.steps);
        self.context.handle.set_progress(&self.state);
        self.publish();
        plan.wake
    }

    fn recall(&mut self) {
        if !self.recalled
            && self.state.knowledge != Knowledge::None
            && let Some(status) = self.assignment.stored.as_ref().and_then(|stored| stored.status.as_ref())
        {
            // A mirror's status may be that of an earlier pod from the same manifest.
            if !is_static(&self.spec.pod) || self.state.runs().next().is_some() {
                self.state.recall(&self.spec, status, Instant::now());
            }
            self.recalled = true;
        }
    }

    /// Makes the steps under way those in `wanted`.
    fn fly(&mut self, mut wanted: Vec<Step>) {
        self.flights.retain(|flight| wanted.contains(&flight.step) || !flight.step.is_interruptible());
        // A step that cannot be dropped will change the state, so the next change waits to see how.
        let unsettled = self.flights.iter().any(|flight| !wanted.contains(&flight.step));
        wanted.retain(|step| self.flights.iter().all(|flight| flight.step != *step));
        wanted.retain(|step| step.is_interruptible() || !unsettled);
        for step in wanted {
            let work = perform::begin(&step, self.context.clone(), self.spec.clone(), &self.state);
            self.flights.push(Flight { step, begun: Instant::now(), work });
        }
    }

    fn decide(&mut self, decision: Decision) {
        let (context, spec) = (&self.context, &self.spec);
        match &decision {
            Decision::End { cause, .. } if self.state.ending.is_none() => match (cause, status::verdict(cause)) {
                (Cause::DeadlineExceeded, Some(why)) => context.normal(spec, None, &why.reason, &why.message),
                (_, Some(why)) => context.warning(spec, None, &why.reason, &why.message),
                (_, None) => {}
            },
            Decision::End { .. } => {}
            Decision::Halt { name, reason, .. } => {
                let restarts = spec.member(name).is_some_and(|member| member.policy != RestartPolicy::Never);
                context.normal(spec, Some(name), "Killing", &killing(name, *reason, restarts));
            }
            Decision::Hold { name, problem } if problem.reason == CRASH_LOOP => {
                let message = format!("Back-off restarting failed container {name} in pod {}", spec.describe());
                context.warning(spec, Some(name), "BackOff", &message);
            }
            Decision::Hold { name, problem } => {
                let image = spec.member(name).map(|member| member.image()).unwrap_or_default();
                context.normal(spec, Some(name), "BackOff", &format!("Back-off pulling image {image:?}"));
                context.warning(spec, Some(name), "Failed", &format!("Error: {}", problem.reason));
            }
        }
        self.state.decide(decision);
    }

    fn route_exits(&mut self) {
        if !self.state.live_ids().eq(&self.routed) {
            let live: Vec<_> = self.state.live_ids().cloned().collect();
            self.context.kubelet.pods.route(&self.context.handle, &self.routed, &live);
            self.routed = live;
        }
    }

    /// Nothing is published before the runtime has been read, so a restarted kubelet reports no step backwards.
    fn publish(&mut self) {
        if self.state.knowledge == Knowledge::None {
            return;
        }
        let Context { kubelet, handle, .. } = &*self.context;
        let none = PodStatus::default();
        let stored = self.assignment.stored.as_ref().and_then(|pod| pod.status.as_ref()).unwrap_or(&none);
        let last = handle.status();
        let earlier = last.as_deref().unwrap_or(stored);
        // A finished pod's status is history: what the runtime has forgotten since must not rewrite it.
        let current = if status::is_terminal(earlier) && self.state.ending.is_some() {
            earlier.clone()
        } else {
            let around = Surroundings {
                runtime_name: &kubelet.runtime_version.runtime_name,
                node_ips: &kubelet.host_ips(),
                recursive_read_only: kubelet.abilities.borrow().recursive_read_only,
                start_time: self.start_time,
                resize_pending: self.assignment.resize_pending.as_ref(),
                conditions: stored.conditions.as_deref().unwrap_or_default(),
            };
            let ours = status::status(&self.spec, &self.state, around);
            status::timed(ours, earlier, Timestamp::now())
        };
        let current = last.filter(|last| **last == current).unwrap_or_else(|| Arc::new(current));
        if handle.set_status(current.clone()) {
            kubelet.pods.freed.notify_one();
        }
        if kubelet.client.is_none() && status::is_ready(&current) {
            handle.timeline.lock().finish(Instant::now(), true, &kubelet.metrics);
        }
        // A finished mirror stays finished, and its pod is to run again when the machine is back.
        let is_silent = self.state.withdrawn || is_static(&self.spec.pod) && handle.is_shut_down();
        let next = Report {
            status: Some(current),
            stored: self.assignment.stored.clone().filter(|_| !is_silent),
            delete: self.state.released && self.spec.pod.metadata.deletion_timestamp.is_some(),
        };
        self.report.send_if_modified(|report| !std::mem::replace(report, next.clone()).is_same(&next));
    }

    fn complain_of_annotations(&self) {
        for complaint in &self.spec.tuning.complaints {
            self.context.warning(&self.spec, None, "InvalidAnnotation", complaint);
        }
    }
}

fn killing(name: &str, reason: Reason, restarts: bool) -> String {
    match reason {
        Reason::ImageChanged => format!("Container {name} definition changed, will be restarted"),
        Reason::Resized => format!("Container {name} resize requires restart"),
        Reason::ProbeFailed(kind) if restarts => {
            format!("Container {name} failed {} probe, will be restarted", kind.as_str().to_lowercase())
        }
        Reason::PostStartFailed => "FailedPostStartHook".into(),
        Reason::PodEnding | Reason::SandboxLost | Reason::StateUnknown | Reason::ProbeFailed(_) => {
            format!("Stopping container {name}")
        }
    }
}
