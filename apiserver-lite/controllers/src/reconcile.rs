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

use crate::Settings;
use crate::apply::{Applied, Applier, Effect, Failure};
use crate::observe::{Key, Observation, Watches, World};
use crate::plan::{Controller, Outcome, Pass, Plan};

/// Keys that one controller works on at once.
const WORKERS: usize = 8;
/// How long a key waits to see its own writes. Longer than a stalled watch takes to be renewed.
const ECHO_TIMEOUT: Duration = Duration::from_secs(120);
/// A write that got no answer may still have happened. This outlasts a watch's back-off, so that it shows if it did.
const UNCERTAIN_PAUSE: Duration = Duration::from_millis(1500);

struct Runner {
    controller: &'static Controller,
    queue: WorkQueue<Key>,
    recorder: Recorder,
    outcomes: RefCell<HashMap<Key, Outcome>>,
}

/// Lives on one thread. No borrow of `world` is held across an `await`.
struct Reconciler {
    world: RefCell<World>,
    world_changed: Notify,
    settings: Settings,
    applier: Applier,
    runners: Vec<Runner>,
}

/// Runs `controllers` for ever.
pub(crate) async fn run(client: Client, controllers: Vec<&'static Controller>, settings: Settings) {
    let runner = |controller: &'static Controller| Runner {
        controller,
        queue: WorkQueue::new(),
        recorder: Recorder::new(client.clone(), controller.component, None),
        outcomes: RefCell::default(),
    };
    let reconciler = Reconciler {
        world: RefCell::default(),
        world_changed: Notify::new(),
        settings,
        applier: Applier::new(client.clone()),
        runners: controllers.into_iter().map(runner).collect(),
    };
    tokio::join!(reconciler.observe(Watches::start(client)), reconciler.work());
}

impl Reconciler {
    async fn observe(&self, mut watches: Watches) {
        self.absorb(Observation::Kinds { kinds: Watches::typed_kinds(), complete: false });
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
            keys.for_each_concurrent(workers, |key| self.reconcile(runner, key))
        }))
        .await;
    }

    async fn reconcile(&self, runner: &Runner, key: Key) {
        let plan = self.decide(runner, &key);
        let Applied { effects, failure } = self.applier.apply(&plan, &runner.recorder).await;
        self.await_echo(&effects).await;

        let mut outcome = Outcome { revisit: plan.revisit, refusal: None };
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
        runner.finish(key, outcome, failure.is_some());
    }

    fn decide(&self, runner: &Runner, key: &Key) -> Plan {
        let pass = Pass {
            world: &self.world.borrow(),
            settings: &self.settings,
            key,
            now: Timestamp::now(),
            previous: &runner.outcomes.borrow_mut().remove(key).unwrap_or_default(),
            names_generated: Cell::new(0),
        };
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

impl Runner {
    fn finish(&self, key: Key, outcome: Outcome, failed: bool) {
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
