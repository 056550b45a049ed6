//! Gives each pod a task, and routes to it what the API, the manifests, the runtime and the node have to say.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::{BoxFuture, Fuse, FutureExt};
use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_conventions::is_terminal;
use keelson_cri::Event;
use keelson_node::{Eviction, Verdict};
use kube::runtime::watcher;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::admission::{self, Admitted};
use crate::backoff::until_success;
use crate::kubelet::Kubelet;
use crate::orphans::Survey;
use crate::pod::{self, Assignment, Handle, Message, Problem, Spec, uid};
use crate::resize;
use crate::sources::manifests::{self, StaticPods, is_static};
use crate::sources::mirror::{self, Mirrors, full_name};

const SURVEY_PERIOD: Duration = Duration::from_secs(60);
/// How long other pods' news may wait while a rejection is checked against a fresh Node.
const RECHECK_LIMIT: Duration = Duration::from_millis(500);

struct Dispatcher {
    kubelet: Arc<Kubelet>,
    /// Every pod that has a task, by uid.
    entries: HashMap<String, Entry>,
    /// Each task returns its pod's uid.
    tasks: JoinSet<String>,
    /// The API's pods, while they are being listed.
    listing: Vec<Pod>,
    api_listed: bool,
    statics: StaticPods,
    mirrors: watch::Sender<Mirrors>,
    survey: Fuse<BoxFuture<'static, Survey>>,
    surveyed: bool,
}

struct Entry {
    handle: Arc<Handle>,
    /// The pod as its source has it, or `None` once the source has withdrawn it.
    wanted: Option<Arc<Pod>>,
}

/// Returns only if a pod's task has panicked. A restart, which disturbs no pod, is then the safest way on.
pub(crate) async fn run(kubelet: Arc<Kubelet>, mut verdicts: UnboundedReceiver<Verdict>) -> anyhow::Result<()> {
    let mut api = api_pods(&kubelet);
    let mut runtime = if kubelet.simulation.is_some() { stream::pending().boxed() } else { kubelet.runtime.events() };
    let mut statics = manifests::follow(&kubelet);
    let mut shutting_down = kubelet.shutting_down.subscribe();
    let mut surveys = interval(SURVEY_PERIOD);
    surveys.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut dispatcher = Dispatcher::new(kubelet.clone());
    loop {
        tokio::select! {
            Some(event) = runtime.next() => dispatcher.on_runtime(event),
            Some(event) = api.next() => dispatcher.on_api(event).await,
            Some(pods) = statics.next() => dispatcher.on_manifests(pods).await,
            Some(verdict) = verdicts.recv() => dispatcher.on_verdict(verdict),
            Some(ended) = dispatcher.tasks.join_next() => dispatcher.on_gone(&ended.context("a pod's task failed")?).await,
            survey = &mut dispatcher.survey => dispatcher.on_survey(&survey).await,
            () = kubelet.pods.freed.notified() => dispatcher.retry_resizes(),
            Ok(()) = shutting_down.changed() => dispatcher.revive_statics().await,
            _ = surveys.tick() => dispatcher.begin_survey(),
        }
    }
}

/// Admission needs the Node's labels and taints, so pods are not listed before it is registered.
fn api_pods(kubelet: &Kubelet) -> BoxStream<'static, watcher::Event<Pod>> {
    let Some(client) = kubelet.client.clone() else { return stream::pending().boxed() };
    let pods = kubelet.watch(kube::Api::all(client), &format!("spec.nodeName={}", kubelet.node_name));
    let mut node = kubelet.node_object.subscribe();
    let registered = async move {
        let _ = node.wait_for(|node| node.metadata.uid.is_some()).await;
        pods.map(|event| event.modify(keelson_client::shrink))
    };
    registered.flatten_stream().boxed()
}

impl Dispatcher {
    fn new(kubelet: Arc<Kubelet>) -> Self {
        let (mirrors, changes) = watch::channel(Mirrors::default());
        if let Some(client) = &kubelet.client {
            tokio::spawn(mirror::maintain(client.clone(), kubelet.node_object.subscribe(), changes));
        }
        Self {
            api_listed: kubelet.client.is_none(),
            kubelet,
            entries: HashMap::new(),
            tasks: JoinSet::new(),
            listing: Vec::new(),
            statics: StaticPods::default(),
            mirrors,
            survey: Fuse::terminated(),
            surveyed: false,
        }
    }

    fn on_runtime(&mut self, event: Event) {
        match event {
            Event::Exited { id, .. } => {
                if let Some(handle) = self.kubelet.pods.owner(&id) {
                    handle.send(Message::Exited(id));
                }
            }
            Event::Stopped { id, pod_uid } => self.tell(&pod_uid, Message::Stopped(id)),
            // If that ends the container, the runtime gives OOMKilled as the reason.
            Event::OutOfMemory { id } => tracing::info!(container = id, "a process was killed for lack of memory"),
            Event::Reconnected => {
                self.entries.values().for_each(|entry| entry.handle.send(Message::Doubt));
                self.begin_survey();
            }
        }
    }

    fn on_verdict(&self, verdict: Verdict) {
        match verdict {
            Verdict::Pressure(pressure) => drop(self.kubelet.pressure.send_replace(pressure)),
            Verdict::Evict(Eviction { uid, message, grace }) => {
                self.tell(&uid, Message::Evict { why: Problem::new("Evicted", message), grace });
            }
        }
    }

    fn tell(&self, uid: &str, message: Message) {
        if let Some(entry) = self.entries.get(uid) {
            entry.handle.send(message);
        }
    }

    async fn on_api(&mut self, event: watcher::Event<Pod>) {
        match event {
            watcher::Event::Apply(pod) if mirror::is_mirror(&pod) => self.change_mirrors(|mirrors| mirrors.insert(pod)),
            watcher::Event::Delete(pod) if mirror::is_mirror(&pod) => {
                self.change_mirrors(|mirrors| mirrors.remove(&pod))
            }
            watcher::Event::Apply(pod) => self.want(Arc::new(pod)).await,
            watcher::Event::Delete(pod) => self.on_deleted(Arc::new(pod)),
            watcher::Event::Init => self.listing.clear(),
            watcher::Event::InitApply(pod) => self.listing.push(pod),
            watcher::Event::InitDone => self.on_listed().await,
        }
    }

    /// The object's last version matters: it holds the grace period of a forced deletion.
    fn on_deleted(&mut self, pod: Arc<Pod>) {
        if let Some(entry) = self.entries.get(uid(&pod)) {
            grant(&self.kubelet, &entry.handle, pod.clone());
        }
        self.withdraw(uid(&pod));
    }

    async fn on_listed(&mut self) {
        let (mirrors, mut pods): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.listing).into_iter().partition(mirror::is_mirror);
        self.change_mirrors(|known| known.replace(mirrors));
        let listed: HashSet<_> = pods.iter().map(uid).collect();
        self.withdraw_where(|pod| !is_static(pod) && !listed.contains(uid(pod)));
        // The pods that already run keep their resources, and the others are admitted oldest first.
        pods.sort_by_key(|pod| (!was_admitted(pod), pod.metadata.creation_timestamp.clone()));
        for pod in pods {
            self.want(Arc::new(pod)).await;
        }
        self.api_listed = true;
        self.begin_survey();
    }

    async fn on_manifests(&mut self, statics: StaticPods) {
        self.withdraw_where(|pod| is_static(pod) && !statics.has(uid(pod)));
        self.mirrors.send_modify(|mirrors| mirrors.wanted = statics.clone());
        self.statics = statics;
        self.start_statics().await;
        self.begin_survey();
    }

    /// A static pod waits until nothing is left of an earlier one of its name, so that the two never run together.
    async fn start_statics(&mut self) {
        if *self.kubelet.shutting_down.borrow() {
            return;
        }
        for pod in self.statics.pods.clone() {
            let is_namesake = |other: Arc<Pod>| is_static(&other) && full_name(&other) == full_name(&pod);
            if self.surveyed && !self.entries.values().any(|entry| is_namesake(entry.handle.pod())) {
                self.want(pod).await;
            }
        }
    }

    /// No controller replaces the static pods that a shutdown stopped before it was called off.
    async fn revive_statics(&mut self) {
        if !*self.kubelet.shutting_down.borrow() {
            let stopped = self.entries.iter().filter(|(_, entry)| entry.handle.is_shut_down());
            let stopped: HashSet<_> = stopped.map(|(uid, _)| uid.clone()).collect();
            self.withdraw_where(|pod| is_static(pod) && stopped.contains(uid(pod)));
            self.start_statics().await;
        }
    }

    fn change_mirrors(&self, change: impl FnOnce(&mut Mirrors)) {
        self.mirrors.send_modify(change);
        for entry in self.statics.pods.iter().filter_map(|pod| self.entries.get(uid(pod))) {
            let assignment = entry.handle.assignment();
            entry.handle.assign(Assignment { stored: self.mirrors.borrow().of(&assignment.pod), ..assignment });
        }
    }

    async fn on_gone(&mut self, uid: &str) {
        if self.entries.remove(uid).is_some_and(|entry| is_static(&entry.handle.pod())) {
            self.start_statics().await;
        }
    }

    async fn want(&mut self, pod: Arc<Pod>) {
        match self.entries.get_mut(uid(&pod)) {
            Some(Entry { handle, wanted: Some(wanted) }) => {
                *wanted = pod.clone();
                if grant(&self.kubelet, handle, pod) {
                    self.retry_resizes();
                }
            }
            Some(Entry { wanted: None, .. }) => {}
            None => self.take_on(pod).await,
        }
    }

    async fn take_on(&mut self, pod: Arc<Pod>) {
        let is_settled = was_admitted(&pod) || is_terminal(&pod) || pod.metadata.deletion_timestamp.is_some();
        let decision = if is_settled { Ok(Admitted::default()) } else { Box::pin(self.admit(&pod)).await };
        for victim in decision.iter().flat_map(|admitted| &admitted.victims) {
            let why = Problem::new("Preempting", "Preempted in order to admit critical pod");
            self.tell(uid(victim), Message::Evict { why, grace: Spec::new(victim.clone()).grace() });
        }
        let stored = if is_static(&pod) { self.mirrors.borrow().of(&pod) } else { Some(pod.clone()) };
        let (granted, resize_pending) = resize::recall(&pod);
        let active = decision.is_ok() && !is_terminal(&pod);
        let handle = self.spawn(Assignment { pod: granted, stored, resize_pending }, active, decision.err());
        // An earlier kubelet admitted it, and the shutdown has not heard of it.
        if active && *self.kubelet.shutting_down.borrow() {
            handle.send(Message::Shutdown { grace: Spec::new(pod.clone()).grace() });
        }
        self.kubelet.pods.insert(handle.clone());
        self.entries.insert(uid(&pod).into(), Entry { handle, wanted: Some(pod) });
    }

    /// The scheduler may have seen a change to the Node that our watch has yet to deliver, so a rejection is checked.
    async fn admit(&self, pod: &Pod) -> Result<Admitted, Problem> {
        let kubelet = &self.kubelet;
        let against = |node: &Node| {
            let situation = admission::Situation {
                node,
                pods: &kubelet.pods.active(),
                pressure: *kubelet.pressure.borrow(),
                shutting_down: *kubelet.shutting_down.borrow(),
                allowed_sysctls: &kubelet.config().allowed_unsafe_sysctls,
                has_apparmor: kubelet.has_apparmor,
            };
            admission::admit(pod, &situation).map_err(|problem| kubelet.reword_lack_of_devices(problem))
        };
        let decision = against(&kubelet.node_object.borrow());
        let Some(client) = kubelet.client.clone().filter(|_| decision.is_err()) else { return decision };
        match timeout(RECHECK_LIMIT, kube::Api::<Node>::all(client).get(&kubelet.node_name)).await {
            Ok(Ok(node)) => against(&node),
            _ => decision,
        }
    }

    fn spawn(&mut self, assignment: Assignment, active: bool, rejection: Option<Problem>) -> Arc<Handle> {
        let uid = uid(&assignment.pod).to_owned();
        let (handle, messages) = Handle::new(assignment, active);
        self.tasks.spawn(pod::run(self.kubelet.clone(), handle.clone(), messages, rejection).map(|()| uid));
        handle
    }

    fn withdraw(&mut self, uid: &str) {
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.wanted = None;
            entry.handle.send(Message::Withdrawn);
            self.kubelet.pods.remove(uid);
        }
    }

    fn withdraw_where(&mut self, is_unwanted: impl Fn(&Pod) -> bool) {
        let wanted = self.entries.values().filter_map(|entry| entry.wanted.clone());
        for pod in wanted.filter(|pod| is_unwanted(pod)).collect::<Vec<_>>() {
            self.withdraw(uid(&pod));
        }
    }

    fn retry_resizes(&self) {
        for entry in self.entries.values().filter(|entry| entry.handle.assignment().resize_pending.is_some()) {
            if let Some(wanted) = &entry.wanted {
                grant(&self.kubelet, &entry.handle, wanted.clone());
            }
        }
    }

    fn begin_survey(&mut self) {
        if self.kubelet.simulation.is_some() {
            return;
        }
        let kubelet = self.kubelet.clone();
        self.survey =
            async move { until_success("surveying the node", || Survey::take(&kubelet)).await }.boxed().fuse();
    }

    async fn on_survey(&mut self, survey: &Survey) {
        self.kubelet.pods.doubt_all_but(&survey.alive().map(|(id, _)| id).collect());
        for (_, uid) in survey.alive().filter(|(id, _)| self.kubelet.pods.owner(id).is_none()) {
            self.tell(uid, Message::Doubt);
        }
        for stray in survey.strays(|uid| self.entries.contains_key(uid) || self.statics.has(uid)) {
            if self.is_surely_unwanted(&stray) {
                let (uid, pod) = (uid(&stray).to_owned(), Arc::new(stray));
                tracing::info!(uid, name = pod.metadata.name, "removing a pod that no source has");
                let handle = self.spawn(Assignment { pod, stored: None, resize_pending: None }, false, None);
                handle.send(Message::Withdrawn);
                self.entries.insert(uid, Entry { handle, wanted: None });
            }
        }
        self.surveyed = self.statics.read;
        self.start_statics().await;
    }

    /// A pod is only an orphan once the source that it could have come from has been heard in full.
    fn is_surely_unwanted(&self, stray: &Pod) -> bool {
        let is_replaced = || self.statics.pods.iter().any(|pod| full_name(pod) == full_name(stray));
        match &stray.metadata.annotations {
            Some(_) if is_static(stray) => self.statics.complete || is_replaced(),
            Some(_) => self.api_listed,
            None => self.api_listed && self.statics.complete,
        }
    }
}

/// Hands a pod its new spec, with the resources that the node can grant. Returns whether those changed.
fn grant(kubelet: &Kubelet, handle: &Handle, wanted: Arc<Pod>) -> bool {
    let (granted, stored) = (handle.pod(), Some(wanted.clone()));
    let resized = resize::differs(&granted, &wanted);
    let fits = |()| resize::check(&wanted, &kubelet.pods.active(), &kubelet.node.allocatable());
    let check = || kubelet.check_not_pinned(&wanted).and_then(fits).err();
    let resize_pending = resized.then(check).flatten();
    let pod = if resize_pending.is_some() { Arc::new(resize::with_resources_of(&wanted, &granted)) } else { wanted };
    let changed = resized && resize_pending.is_none();
    handle.assign(Assignment { pod, stored, resize_pending });
    changed
}

/// Whether an earlier kubelet took the pod on. It is not judged again: a restart must disturb nothing.
fn was_admitted(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
}
