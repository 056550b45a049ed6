//! What the rest of the kubelet holds of a pod: a way to send it news, and a view of how it is doing.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::state::{Cause, Problem, State};
use super::status;
use crate::sources::manifests::is_static;
use crate::trace::Timeline;

/// What the node has agreed to run.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    /// The pod, with the resources that it has been granted.
    pub pod: Arc<Pod>,
    /// The API object that carries its status: the pod itself, or a static pod's mirror.
    pub stored: Option<Arc<Pod>>,
    /// Why it has not been granted the resources that it now asks for.
    pub resize_pending: Option<Problem>,
}

#[derive(Debug)]
pub(crate) enum Message {
    /// The handle has a new assignment.
    Assigned,
    /// The pod is gone from its source.
    Withdrawn,
    Evict {
        why: Problem,
        grace: std::time::Duration,
    },
    /// The machine is about to shut down.
    Shutdown {
        grace: std::time::Duration,
    },
    /// The pod has finished, and the disk is too full to keep its containers and logs.
    Reclaim,
    /// The main process of this sandbox or container is gone.
    Exited(String),
    /// The runtime's status of this sandbox or container now says that it has stopped.
    Stopped(String),
    /// The runtime may differ from what the pod knows.
    Doubt,
}

pub(crate) struct Handle {
    inbox: UnboundedSender<Message>,
    view: Mutex<View>,
    view_changed: Notify,
    pub timeline: Mutex<Timeline>,
}

struct View {
    assignment: Assignment,
    status: Option<Arc<PodStatus>>,
    /// Whether the pod counts against the node's resources.
    active: bool,
    shut_down: bool,
    released: bool,
    purged: bool,
}

impl View {
    fn is_stored_as_finished(&self) -> bool {
        self.assignment.stored.as_deref().is_some_and(keelson_conventions::is_terminal)
    }
}

impl Handle {
    pub(crate) fn new(assignment: Assignment, active: bool) -> (Arc<Self>, UnboundedReceiver<Message>) {
        let (inbox, messages) = unbounded_channel();
        let timeline = Mutex::new(Timeline::begin(&assignment.pod));
        let view = View { assignment, status: None, active, shut_down: false, released: false, purged: false };
        (Arc::new(Self { inbox, view: Mutex::new(view), view_changed: Notify::new(), timeline }), messages)
    }

    pub(crate) fn send(&self, message: Message) {
        // A task only ends when nothing of its pod is left to tell about.
        let _ = self.inbox.send(message);
    }

    pub(crate) fn assign(&self, assignment: Assignment) {
        self.view.lock().assignment = assignment;
        self.view_changed.notify_waiters();
        self.send(Message::Assigned);
    }

    pub(crate) fn assignment(&self) -> Assignment {
        self.view.lock().assignment.clone()
    }

    pub(crate) fn pod(&self) -> Arc<Pod> {
        self.view.lock().assignment.pod.clone()
    }

    /// The pod with its newest status, which the API may not have yet.
    pub(crate) fn pod_with_status(&self) -> Pod {
        let view = self.view.lock();
        let pod = &view.assignment.pod;
        let status = view.status.as_deref().or(pod.status.as_ref()).cloned();
        Pod { metadata: pod.metadata.clone(), spec: pod.spec.clone(), status }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.view.lock().active
    }

    /// Whether a shutdown of the machine is what ends the pod.
    pub(crate) fn is_shut_down(&self) -> bool {
        self.view.lock().shut_down
    }

    /// Ends when the pod has stopped and given up its volumes.
    pub(crate) async fn released(&self) {
        self.until(|view| view.released).await;
    }

    /// Ends when the API shows that the pod has finished, if it is going to.
    pub(crate) async fn end_reported(&self) {
        self.until(|view| view.is_stored_as_finished() || is_static(&view.assignment.pod)).await;
    }

    /// Removes a finished pod's containers and logs, once the API holds their results. A static pod keeps them: they
    /// are all that stops the next kubelet from running it again.
    pub(crate) async fn reclaim(&self) {
        let is_due = |view: &View| view.is_stored_as_finished() && !view.purged && !is_static(&view.assignment.pod);
        if is_due(&self.view.lock()) {
            self.send(Message::Reclaim);
            self.until(|view| view.purged).await;
        }
    }

    async fn until(&self, holds: fn(&View) -> bool) {
        loop {
            let changed = self.view_changed.notified();
            if holds(&self.view.lock()) {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn set_progress(&self, state: &State) {
        let mut view = self.view.lock();
        view.shut_down = state.ending.as_ref().is_some_and(|ending| ending.cause == Cause::Shutdown);
        (view.released, view.purged) = (state.released, state.purged);
        self.view_changed.notify_waiters();
    }

    pub(super) fn status(&self) -> Option<Arc<PodStatus>> {
        self.view.lock().status.clone()
    }

    /// Returns whether the pod has stopped being active with this status.
    pub(super) fn set_status(&self, status: Arc<PodStatus>) -> bool {
        let mut view = self.view.lock();
        let finished = view.active && status::is_terminal(&status);
        view.active &= !finished;
        view.status = Some(status);
        finished
    }
}
