//! What the rest of the kubelet holds of a pod: a way to send it news, and a view of how it is doing.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::state::Problem;
use super::status;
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
    pub timeline: Mutex<Timeline>,
}

struct View {
    assignment: Assignment,
    status: Option<Arc<PodStatus>>,
    /// Whether the pod counts against the node's resources.
    active: bool,
}

impl Handle {
    pub(crate) fn new(assignment: Assignment, active: bool) -> (Arc<Self>, UnboundedReceiver<Message>) {
        let (inbox, messages) = unbounded_channel();
        let timeline = Mutex::new(Timeline::begin(&assignment.pod));
        (Arc::new(Self { inbox, view: Mutex::new(View { assignment, status: None, active }), timeline }), messages)
    }

    pub(crate) fn send(&self, message: Message) {
        // A task only ends when nothing of its pod is left to tell about.
        let _ = self.inbox.send(message);
    }

    pub(crate) fn assign(&self, assignment: Assignment) {
        self.view.lock().assignment = assignment;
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
