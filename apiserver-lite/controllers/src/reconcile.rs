//! The one loop that runs every controller.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, StreamExt};
use jiff::Timestamp;
use keelson_client::{Recorder, WorkQueue};
use kube::Client;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Settings;
use crate::apply::{Applied, Applier, Effect, Failure};
use crate::observe::{Key, Observation, Watches, World};
use crate::plan::{Controller, Outcome, Pass, Plan};
use crate::questions::{self, Answers};

/// Keys that one controller works on at once.
const WORKERS: usize = 8;
/// How long a key waits to see its own writes. Longer than a stalled watch takes to be renewed.
const ECHO_TIMEOUT: Duration = Duration::from_secs(120);
/// A write that got no answer may still have happened. This outlasts a watch's back-off, so that it shows if it did.
const UNCERTAIN_PAUSE: Duration = Duration::from_millis(1500);
/// A plan that takes this long is for an owner of hundreds of objects.
const COSTLY_PLAN: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_secs(2);

struct Runner {
    controller: &'static Controller,
    queue: WorkQueue<Key>,
    recorder: Recorder,
    outcomes: RefCell<HashMap<Key, Outcome>>,
}

/// A pass that is over, and whose key is still held.
struct Finished {
    key: Key,
    outcome: Outcome,
    failed: bool,
    rests_until: Option<Instant>,
}

/// Lives on one thread. No borrow of `world` is held across an `await`.
struct Reconciler {
    world: RefCell<World>,
    world_changed: Notify,
    settings: Settings,
    applier: Applier,
    client: Client,
    runners: Vec<Runner>,
}

/// Runs `controllers` for ever.
pub(crate) async fn run(client: Client, controllers: Vec<&'static Controller>, settings: Settings) {
    let reconciler = Reconciler::new(&client, controllers, settings);
    tokio::join!(reconciler.observe(Watches::start(client)), reconciler.work());
}

impl Reconciler {
    fn new(client: &Client, controllers: Vec<&'static Controller>, settings: Settings) -> Self {
        let runner = |controller: &'static Controller| Runner {
            controller,
            queue: WorkQueue::new(),
            recorder: Recorder::new(client.clone(), controller.component, None),
            outcomes: RefCell::default(),
        };
        Self {
            world: RefCell::new(World::new(Watches::typed_kinds())),
            world_changed: Notify::new(),
            settings,
            applier: Applier::new(client.clone()),
            client: client.clone(),
            runners: controllers.into_iter().map(runner).collect(),
        }
    }

    async fn observe(&self, mut watches: Watches) {
        while let Some(observation) = watches.next().await {
            self.absorb(observation);
        }
    }

    fn absorb(&self, observation: Observation) {
        let changes = self.world.borrow_mut().apply(observation, Timestamp::now());
        let (world, mut keys) = (self.world.borrow(), Vec::new());
        for runner in &self.runners {
            changes.iter().for_each(|change| (runner.controller.wake)(change, &world, &mut keys));
            keys.drain(..).for_each(|key| runner.queue.add(key));
        }
        self.world_changed.notify_waiters();
    }

    async fn until(&self, condition: impl Fn(&World) -> bool) {
        while !condition(&self.world.borrow()) {
            self.world_changed.notified().await;
        }
    }

    async fn work(&self) {
        let kinds = Watches::typed_kinds();
        self.until(|world| kinds.iter().all(|kind| world.is_listed(kind))).await;
        self.world.borrow_mut().last_outage = Timestamp::now();
        tracing::info!("running {} controllers", self.runners.len());
        join_all(self.runners.iter().map(|runner| {
            let keys = stream::repeat(()).then(|()| runner.queue.next());
            let workers = if runner.controller.serial { 1 } else { WORKERS };
            let finished = keys.map(|key| self.reconcile(runner, key)).buffer_unordered(workers);
            finished.for_each_concurrent(None, |finished| runner.release(finished))
        }))
        .await;
    }

    async fn reconcile(&self, runner: &Runner, key: Key) -> Finished {
        let (plan, cost) = self.decide(runner, &key).await;
        let rests_until = rest_after(cost).map(|rest| Instant::now() + rest);
        let Applied { effects, failure } = self.applier.apply(&plan, &runner.recorder).await;
        self.await_echo(&effects).await;

        let mut outcome = Outcome { revisit: plan.revisit, refusal: None, history: plan.history };
        match &failure {
            None | Some(Failure::Stale) => {}
            Some(Failure::NoAnswer(cause)) => {
                tracing::debug!("{}: cannot reconcile {key}: {cause}", runner.controller.component);
                self.world.borrow_mut().last_outage = Timestamp::now();
                tokio::time::sleep(UNCERTAIN_PAUSE).await;
            }
            Some(Failure::Refused { reason, message }) => {
                tracing::warn!("{}: cannot reconcile {key}: {message}", runner.controller.component);
                outcome.refusal = reason.clone().map(|reason| (reason, message.clone()));
            }
        }
        Finished { key, outcome, failed: failure.is_some(), rests_until }
    }

    /// Also returns how long the thread was busy with the last round of planning.
    async fn decide(&self, runner: &Runner, key: &Key) -> (Plan, Duration) {
        let previous = runner.outcomes.borrow_mut().remove(key).unwrap_or_default();
        let mut answers = Answers::new();
        loop {
            let began = Instant::now();
            let plan = self.plan(runner, key, &previous, &answers);
            if plan.questions.is_empty() {
                return (plan, began.elapsed());
            }
            answers.extend(Box::pin(questions::answer(&self.client, plan)).await);
        }
    }

    fn plan(&self, runner: &Runner, key: &Key, previous: &Outcome, answers: &Answers) -> Plan {
        let (world, settings) = (&self.world.borrow(), &self.settings);
        let pass =
            Pass { world, settings, key, now: Timestamp::now(), previous, answers, names_generated: Cell::new(0) };
        let mut plan = Plan::default();
        (runner.controller.plan)(&pass, &mut plan);
        plan
    }

    /// Holds a key until the caches show its writes. This is what keeps a controller from creating a pod twice.
    async fn await_echo(&self, effects: &[Effect]) {
        for effect in effects {
            let echo = async {
                match effect {
                    Effect::Wrote { target, version } => {
                        let Some(progress) = self.world.borrow().progress(&target.kind, *version) else { return };
                        self.until(|world| world.has_passed(&target.kind, progress)).await;
                    }
                    Effect::Deleted { target, uid } => {
                        self.until(|world| world.object(target).is_none_or(|it| it.uid() != uid || it.is_deleting()))
                            .await;
                    }
                }
            };
            if tokio::time::timeout(ECHO_TIMEOUT, echo).await.is_err() {
                return tracing::warn!("no watch showed {effect:?}");
            }
        }
    }
}

/// Planning anew for each change of each of a large owner's objects would cost the square of their number. So such a key
/// gets a tenth of the thread's time, and the changes that come meanwhile share one plan.
fn rest_after(cost: Duration) -> Option<Duration> {
    (cost >= COSTLY_PLAN).then(|| (cost * 9).min(LONGEST_REST))
}

impl Runner {
    /// A key that rests takes up no worker.
    async fn release(&self, Finished { key, outcome, failed, rests_until }: Finished) {
        if let Some(time) = rests_until {
            sleep_until(time).await;
        }
        self.queue.cancel(&key);
        if let Some(time) = outcome.revisit {
            let delay = time.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            // A time that has passed must not cut short the back-off after a failure.
            if !(failed && delay == Duration::ZERO) {
                self.queue.add_after(key.clone(), delay);
            }
        }
        if outcome != Outcome::default() {
            self.outcomes.borrow_mut().insert(key.clone(), outcome);
        }
        if failed { self.queue.retry(key) } else { self.queue.done(&key) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering};

    use kube::client::Body;
    use kube::runtime::watcher::Event;
    use serde_json::{Value, json};

    use super::*;
    use crate::observe::decode;
    use crate::simulation::{Cluster, merged, pod, workload};
    use crate::workloads::REPLICA_SETS;

    /// Gives the Nth pod the resource version N, and takes every other write as changing nothing.
    fn server(pods: Arc<AtomicU64>) -> Client {
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let version =
                if request.uri().path().ends_with("/pods") { pods.fetch_add(1, Ordering::SeqCst) + 1 } else { 0 };
            let body = json!({"metadata": {"resourceVersion": version.to_string()}}).to_string();
            std::future::ready(http::Response::builder().body(Body::from(body.into_bytes())))
        });
        Client::new(service, "test")
    }

    /// Delivers a watch event, and then lets the workers do all that they will.
    async fn show(reconciler: &Reconciler, object: Value, version: u8) {
        let metadata = json!({"uid": object["metadata"]["name"], "resourceVersion": version.to_string()});
        let object = decode(&merged(object, &json!({"metadata": metadata})));
        reconciler.absorb(Observation::Event(object.kind(), Event::Apply(object)));
        tokio::time::sleep(Duration::from_secs(10)).await;
    }

    #[test]
    fn only_a_costly_plan_is_followed_by_a_rest_and_never_by_a_long_one() {
        let rests = [1, 2, 40, 5000].map(|cost| rest_after(Duration::from_millis(cost)).map(|rest| rest.as_millis()));
        assert_eq!(rests, [None, Some(18), Some(360), Some(2000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_is_not_planned_again_until_the_cache_shows_its_writes() {
        let created = Arc::new(AtomicU64::new(0));
        let reconciler = Reconciler::new(&server(created.clone()), vec![&REPLICA_SETS], Cluster::default().settings);
        for kind in Watches::typed_kinds() {
            reconciler.absorb(Observation::Event(kind.clone(), Event::Init));
            reconciler.absorb(Observation::Event(kind, Event::InitDone));
        }
        let set = |replicas: u8| workload("ReplicaSet", "web", json!({"replicas": replicas}));
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
        let owned = |name| merged(pod(name, json!({})), &json!({"metadata": {"ownerReferences": [owner]}}));

        let script = async {
            for (object, version, expected) in [(set(2), 1, 2), (set(3), 2, 2), (owned("a"), 1, 2), (owned("b"), 2, 3)]
            {
                show(&reconciler, object, version).await;
                assert_eq!(created.load(Ordering::SeqCst), expected);
            }
        };
        tokio::select! {
            () = reconciler.work() => panic!("the workers stopped"),
            () = script => {}
        }
    }
}
