//! A cluster in memory, for tests: every controller runs against a small store until none has anything left to do.
//!
//! Controllers are woken only by their own `wake` functions and timers, so a test also fails if a wake-up is missing
//! or if two controllers never agree.

mod fixtures;
mod store;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

pub(crate) use self::fixtures::{image, merged, node, object, pod, service, workload};
use self::store::Store;
use crate::Settings;
use crate::catalog::ALL;
use crate::network::PodRange;
use crate::observe::{Key, Observation, Watches, World, decode};
use crate::plan::{Action, Expectation, Outcome, Pass, Plan, Step};
use crate::questions::{self, Answers};
use crate::values::after;

/// A controller's position in the catalog, and one of its keys.
type Task = (usize, Key);

pub(crate) struct Cluster {
    pub settings: Settings,
    pub now: Timestamp,
    /// The reason of every event so far.
    pub events: Vec<String>,
    /// By path, what controllers get when they ask for metrics.
    pub answers: BTreeMap<String, Value>,
    store: Store,
    world: World,
    queue: VecDeque<Task>,
    outcomes: BTreeMap<Task, Outcome>,
    refused_kind: Option<&'static str>,
    refused_tasks: BTreeSet<Task>,
    silent_nodes: Vec<String>,
}

impl Default for Cluster {
    fn default() -> Self {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let mut world = World::new([]);
        let mut kinds = Watches::typed_kinds();
        kinds.insert(decode(&object("Widget", "", json!({}))).kind());
        world.apply(Observation::Kinds { kinds: kinds.clone(), complete: true }, now);
        for (kind, event) in kinds.iter().flat_map(|kind| [(kind, Event::Init), (kind, Event::InitDone)]) {
            world.apply(Observation::Event(kind.clone(), event), now);
        }
        let cidrs = ["10.244.0.0/16", "fd00:244::/56"].map(|cidr| cidr.parse().unwrap());
        let settings = Settings {
            signers: Default::default(),
            root_ca: Some("PEM".into()),
            pod_ranges: PodRange::all(&cidrs, 24, 64).unwrap(),
            load_balancer_pool: Vec::new(),
            autoscaling: Default::default(),
            node_grace_seconds: 50,
            finished_pod_limit: 0,
            local_path_dir: Some("/volumes".into()),
            local_path_helper_image: None,
        };
        Self {
            settings,
            now,
            events: Vec::new(),
            answers: BTreeMap::new(),
            store: Store::default(),
            world,
            queue: VecDeque::new(),
            outcomes: BTreeMap::new(),
            refused_kind: None,
            refused_tasks: BTreeSet::new(),
            silent_nodes: Vec::new(),
        }
    }
}

/// What a user does and sees.
impl Cluster {
    pub(crate) fn with_nodes(count: usize) -> Self {
        let mut cluster = Self::default();
        (1..=count).for_each(|index| cluster.create(node(&format!("node-{index}"))));
        cluster
    }

    pub(crate) fn create(&mut self, object: Value) {
        self.request(decode(&object).key(), Action::Create(object));
    }

    pub(crate) fn patch(&mut self, kind: &str, name: &str, patch: Value) {
        self.request(decode(self.get(kind, name)).key(), Action::Patch { patch, status: false });
    }

    pub(crate) fn patch_in(&mut self, namespace: &str, kind: &str, name: &str, patch: Value) {
        let key = decode(self.get(kind, name)).kind().key(namespace, name);
        self.request(key, Action::Patch { patch, status: false });
    }

    pub(crate) fn delete(&mut self, kind: &str, name: &str, policy: &str) {
        let step = Step::delete(&*decode(self.get(kind, name))).with_option("propagationPolicy", policy);
        self.request(step.target, step.action);
    }

    pub(crate) fn list(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.store.objects.iter().filter(move |(key, _)| key.kind.name == kind).map(|(_, object)| object)
    }

    pub(crate) fn names(&self, kind: &str) -> Vec<String> {
        self.list(kind).map(|object| object["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    pub(crate) fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.store.objects.iter().find(|(key, _)| key.kind.name == kind && key.name == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}")).1
    }

    #[track_caller]
    pub(crate) fn only(&self, kind: &str) -> &Value {
        let names = self.names(kind);
        assert_eq!(names.len(), 1, "{kind}: {names:?}");
        self.get(kind, &names[0])
    }

    /// `STATUS REASON`, or nothing if the object has no such condition.
    pub(crate) fn condition(&self, kind: &str, name: &str, condition: &str) -> String {
        let conditions = self.get(kind, name)["status"]["conditions"].as_array().into_iter().flatten();
        let describe = |it: &Value| ["status", "reason"].map(|field| it[field].as_str().unwrap_or_default()).join(" ");
        conditions.filter(|it| it["type"] == condition).map(describe).collect()
    }
}

/// What the scheduler, the kubelets, admission and the clock do.
impl Cluster {
    /// Makes every pod that has not started running and ready.
    pub(crate) fn start_pods(&mut self) {
        let is_new = |pod: &&Value| pod["status"]["phase"].is_null() && pod["metadata"]["deletionTimestamp"].is_null();
        for pod in self.list("Pod").filter(is_new).cloned().collect::<Vec<_>>() {
            let pinned = pod.pointer("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0");
            let node = pod.pointer("/spec/nodeName").or(pinned).cloned().unwrap_or("node-1".into());
            let serial: u32 = pod["metadata"]["uid"].as_str().unwrap()[4..].parse().unwrap();
            let ips = [format!("10.244.{}.{}", serial / 256, serial % 256), format!("fd00:244::{serial:x}")];
            let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": self.now.to_string()});
            let status = json!({"phase": "Running", "podIPs": ips.map(|ip| json!({"ip": ip})), "conditions": [ready]});
            let patch = json!({"spec": {"nodeName": node}, "status": status});
            self.store.perform(&decode(&pod).key(), &Action::Patch { patch, status: false }, self.now);
        }
        self.settle();
    }

    /// Stops every pod that is being deleted.
    pub(crate) fn finish_deletions(&mut self) {
        let stopping = self.list("Pod").filter(|pod| pod["metadata"]["deletionGracePeriodSeconds"] == 30);
        for key in stopping.map(|pod| decode(pod).key()).collect::<Vec<_>>() {
            let patch =
                json!({"metadata": {"deletionGracePeriodSeconds": 0}, "status": {"phase": "Failed", "conditions": []}});
            self.store.perform(&key, &Action::Patch { patch, status: false }, self.now);
        }
        self.settle();
    }

    /// Starts and stops pods until no more come or go.
    pub(crate) fn run_pods(&mut self) {
        for _ in 0..100 {
            let before = self.store.objects.clone();
            self.start_pods();
            self.finish_deletions();
            if self.store.objects == before {
                return;
            }
        }
        panic!("pods keep coming and going");
    }

    /// Refuses to create objects of one kind, or of none.
    pub(crate) fn refuse(&mut self, kind: Option<&'static str>) {
        self.refused_kind = kind;
        self.queue.extend(std::mem::take(&mut self.refused_tasks));
        self.settle();
    }

    /// Stops the heartbeats of these nodes, and of no others.
    pub(crate) fn silence(&mut self, nodes: &[&str]) {
        self.silent_nodes = nodes.iter().map(ToString::to_string).collect();
    }

    pub(crate) fn advance(&mut self, seconds: i64) {
        let end = after(self.now, seconds);
        while self.now < end {
            self.now = self
                .outcomes
                .values()
                .filter_map(|outcome| outcome.revisit)
                .fold(end, Ord::min)
                .max(after(self.now, 1));
            for name in self.names("Node").iter().filter(|name| !self.silent_nodes.contains(name)) {
                let (metadata, renewed) = (json!({"namespace": "kube-node-lease"}), format!("{:.6}", self.now));
                self.store.put(object("Lease", name, json!({"metadata": metadata, "spec": {"renewTime": renewed}})));
            }
            self.settle();
        }
    }
}

impl Cluster {
    fn request(&mut self, key: Key, action: Action) {
        assert!(self.store.perform(&key, &action, self.now), "cannot write {key}");
        self.settle();
    }

    fn settle(&mut self) {
        for _ in 0..5000 {
            self.deliver();
            let mut due = self.outcomes.iter().filter(|(_, it)| it.revisit.is_some_and(|time| time <= self.now));
            match self.queue.pop_front().or_else(|| Some(due.next()?.0.clone())) {
                Some(task) => self.reconcile(task),
                None => return,
            }
        }
        panic!("the controllers do not settle: {:?}", self.outcomes.keys().chain(&self.queue).collect::<Vec<_>>());
    }

    fn deliver(&mut self) {
        for (object, is_gone) in std::mem::take(&mut self.store.log) {
            let object = decode(&object);
            let (kind, event) = (object.kind(), if is_gone { Event::Delete(object) } else { Event::Apply(object) });
            for change in self.world.apply(Observation::Event(kind, event), self.now) {
                for (index, controller) in ALL.iter().enumerate() {
                    let mut keys = Vec::new();
                    (controller.wake)(&change, &self.world, &mut keys);
                    keys.into_iter().for_each(|key| self.enqueue((index, key)));
                }
            }
        }
    }

    fn enqueue(&mut self, task: Task) {
        if !self.queue.contains(&task) {
            self.queue.push_back(task);
        }
    }

    fn decide(&self, (index, key): &Task, previous: &Outcome, mut answers: Answers) -> Plan {
        let (world, settings, mut plan) = (&self.world, &self.settings, Plan::default());
        // The clock stands still, so generated names need another source of variety.
        let names_generated = Cell::new(self.events.len() as u32 * 1000 + self.store.objects.len() as u32 * 7);
        let pass = Pass { world, settings, key, now: self.now, previous, answers: &answers, names_generated };
        (ALL[*index].plan)(&pass, &mut plan);
        if plan.questions.is_empty() {
            return plan;
        }
        answers.extend(plan.questions.iter().map(|path| (path.clone(), self.answer(path).ok_or("not found".into()))));
        self.decide(&(*index, key.clone()), previous, answers)
    }

    fn answer(&self, path: &str) -> Option<Value> {
        let Some(parent) = path.strip_suffix("/scale") else { return self.answers.get(path).cloned() };
        let (_, parent) = self.store.objects.iter().find(|(key, _)| questions::path(key) == parent)?;
        let status = json!({"replicas": parent["status"]["replicas"].as_i64().unwrap_or(0), "selector": "app=web"});
        Some(
            json!({"metadata": parent["metadata"], "spec": {"replicas": parent["spec"]["replicas"]}, "status": status}),
        )
    }

    fn reconcile(&mut self, task: Task) {
        let previous = self.outcomes.remove(&task).unwrap_or_default();
        let plan = self.decide(&task, &previous, Answers::new());

        let mut outcome = Outcome { revisit: plan.revisit, refusal: None, history: plan.history };
        self.events.extend(plan.notices.iter().map(|notice| notice.reason.clone()));
        for steps in [&plan.steps, plan.status.as_slice()] {
            for step in steps {
                if matches!(step.action, Action::Create(_)) && self.refused_kind == Some(&step.target.kind.name) {
                    outcome.refusal = step.on_failure.as_ref().map(|notice| (notice.reason.clone(), "refused".into()));
                    if self.refused_tasks.insert(task.clone()) {
                        self.enqueue(task.clone());
                    }
                    break;
                }
                if !self.store.perform(&step.target, &step.action, self.now) {
                    // A refused review would only be refused again.
                    if !matches!(step.action, Action::Expect(Expectation::Allowed(_))) {
                        self.enqueue(task.clone());
                    }
                    break;
                }
                self.events.extend(step.on_success.as_ref().map(|notice| notice.reason.clone()));
            }
        }
        if outcome != Outcome::default() {
            self.outcomes.insert(task, outcome);
        }
    }
}
