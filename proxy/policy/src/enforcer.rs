//! The task that keeps the kernel's filter in step with the model, and closes the isolated pods when it cannot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use keelson_client::{Backoff, Name, Recorder};
use keelson_dataplane_ebpf::filter::{Filter, Hold, RuleId, Table};
use keelson_dataplane_netfilter::set_barrier;
use kube::api::ListParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Options;
use crate::model::{Input, Leg, Model, Ruling};
use crate::observe::{self, Inputs};

/// How often the filter is checked for damage, and offered again what it had no room for.
const ROUND: Duration = Duration::from_secs(3);
const PERMISSION_RETRY: Duration = Duration::from_secs(10);

/// A node's answer about some connections.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Judgement {
    /// What the policies say.
    pub rulings: Vec<Ruling>,
    /// Where this node does otherwise.
    pub caveats: Vec<String>,
}

/// The enforcement on this node. Its clones share it.
#[derive(Clone)]
pub struct Policies {
    options: Arc<Options>,
    state: Arc<Mutex<State>>,
}

struct State {
    model: Model,
    problem: Option<Problem>,
    /// What was last reported of each policy.
    faults: BTreeMap<Name, String>,
}

/// Why the filter as a whole is not in step, and what becomes of the isolated pods meanwhile.
#[derive(PartialEq)]
enum Problem {
    Closed(String),
    Unenforced(String),
}

impl Problem {
    fn on(&self, node: &str) -> String {
        match self {
            Self::Closed(cause) => format!("not programmed on {node}, where isolated pods are closed instead: {cause}"),
            Self::Unenforced(cause) => format!("not enforced on {node}: {cause}"),
        }
    }
}

/// Removes all that enforces policies on this node, whichever process put it there.
pub fn cleanup() -> keelson_dataplane::Result<()> {
    let (filter, barrier) = (Filter::default().remove(), set_barrier(&BTreeMap::new()));
    filter.and(barrier)
}

impl Policies {
    pub fn new(options: Options) -> Self {
        let state = State {
            model: Model::new(&options.node_name, &options.cluster_dns),
            problem: Some(Problem::Unenforced("the policies, pods and namespaces are not all listed yet".into())),
            faults: BTreeMap::new(),
        };
        Self { options: options.into(), state: Arc::new(Mutex::new(state)) }
    }

    pub fn judge(&self, legs: &[Leg]) -> Judgement {
        let state = self.state.lock();
        let caveats = match &state.problem {
            Some(problem) => vec![format!("policies are {}", problem.on(&self.options.node_name))],
            None => state.faults.iter().map(|(name, fault)| format!("{name} {fault}")).collect(),
        };
        Judgement { rulings: legs.iter().filter_map(|leg| state.model.rule_on(leg)).collect(), caveats }
    }

    /// Nothing is undone on the way out: the kernel carries on, and the next process adopts what it holds.
    pub async fn run(self, client: Client, recorder: Recorder) {
        let enforcer = Enforcer {
            policies: self,
            client,
            recorder,
            filter: Arc::default(),
            cluster: None,
            is_listed: false,
            hold: None,
            refused: BTreeSet::new(),
            backoff: Backoff::new(Duration::from_millis(100), ROUND),
            is_failing: false,
            may_have_barrier: true,
            next_round: None,
        };
        enforcer.run().await;
    }
}

struct Enforcer {
    policies: Policies,
    client: Client,
    recorder: Recorder,
    filter: Arc<Mutex<Filter>>,
    /// `None` while there is no policy, which then costs a node one idle watch.
    cluster: Option<Inputs>,
    is_listed: bool,
    /// From the first policy until the first attempt to enforce it.
    hold: Option<Hold>,
    refused: BTreeSet<RuleId>,
    backoff: Backoff,
    /// The filter needs a sync.
    is_failing: bool,
    /// An earlier process may have left one.
    may_have_barrier: bool,
    /// `None` if the next change is to begin with a round, as the first one must.
    next_round: Option<Instant>,
}

impl Enforcer {
    async fn run(mut self) {
        if !self.policies.options.enabled {
            let removed = self.in_kernel(|_| cleanup()).await;
            removed.unwrap_or_else(|error| tracing::warn!("{error:#}"));
            let problem = Problem::Unenforced("its proxy runs with --network-policy=false".into());
            self.policies.state.lock().problem = Some(problem);
            return;
        }
        let probed = self.filter.lock().probe();
        probed.unwrap_or_else(|error| tracing::warn!("{error}; a pod that a policy isolates will be closed"));
        self.await_permission().await;
        let mut policies = observe::policies(&self.client);
        loop {
            let round = self.next_round;
            tokio::select! {
                Some(inputs) = policies.next() => self.take(inputs),
                Some(inputs) = async { self.cluster.as_mut()?.next().await } => {
                    self.is_listed = true;
                    self.take(inputs);
                }
                () = sleep_until(round.unwrap_or_else(Instant::now)), if round.is_some() => self.next_round = None,
            }
            self.act().await;
        }
    }

    /// kube-proxy's usual role may not read policies, and a watch would ask again every second.
    async fn await_permission(&mut self) {
        const PROBLEM: &str = "the proxy may not list and watch networkpolicies";
        let (api, one) = (Api::<NetworkPolicy>::all(self.client.clone()), ListParams::default().limit(1));
        let (mut backoff, mut is_reported) = (Backoff::default(), false);
        while let Err(error) = api.list(&one).await {
            let is_forbidden = keelson_client::status_code(&error) == Some(403);
            if is_forbidden && !std::mem::replace(&mut is_reported, true) {
                self.policies.state.lock().problem = Some(Problem::Unenforced(PROBLEM.into()));
                tracing::warn!("NetworkPolicy is not enforced: {PROBLEM}");
            }
            sleep(if is_forbidden { PERMISSION_RETRY } else { backoff.fail() }).await;
        }
    }

    fn take(&self, inputs: Vec<Input>) {
        let mut state = self.policies.state.lock();
        inputs.into_iter().for_each(|input| state.model.take(input));
    }

    async fn act(&mut self) {
        let has_policies = self.policies.state.lock().model.has_policies();
        if has_policies && !self.is_listed {
            // Half a list would close pods that are open.
            return self.begin_listing();
        }
        let (change, is_round) = (self.policies.state.lock().model.settle(), self.next_round.is_none());
        // The barrier knows nothing but subjects, and the sync that ends a failure brings the rest.
        if self.is_failing && !is_round && change.subjects.is_none() {
            return;
        }
        let outcome = if has_policies { self.program(change, is_round).await } else { self.stand_down().await };
        self.is_failing = outcome.is_err();
        let problem = self.fail_closed(outcome).await;
        self.hold = None;
        if problem.is_some() {
            self.next_round = Some(Instant::now() + self.backoff.fail());
        } else {
            self.backoff.reset();
            self.next_round = has_policies.then(|| self.next_round.unwrap_or_else(|| Instant::now() + ROUND));
        }
        self.report(problem);
    }

    /// Listing and loading can take longer than a pod's start, so one that came with the first policy has to wait.
    fn begin_listing(&mut self) {
        if self.cluster.is_none() {
            let hold = self.filter.lock().hold_containers();
            self.hold = hold.inspect_err(|error| tracing::warn!("{error}; a new pod may start open")).ok();
            self.cluster = Some(observe::cluster(&self.client, &self.policies.options.node_name));
        }
    }

    /// Keeps the barrier up for as long as the filter fails.
    async fn fail_closed(&mut self, programmed: Result<()>) -> Option<Problem> {
        let subjects = match &programmed {
            Ok(()) if !self.may_have_barrier => return None,
            Ok(()) => BTreeMap::new(),
            Err(_) => self.policies.state.lock().model.isolation(),
        };
        let barred = self.in_kernel(move |_| set_barrier(&subjects)).await;
        self.may_have_barrier = programmed.is_err() || barred.is_err();
        match (programmed, barred) {
            (Ok(()), Ok(())) => None,
            (Err(cause), Ok(())) | (Ok(()), Err(cause)) => Some(Problem::Closed(format!("{cause:#}"))),
            (Err(first), Err(second)) => Some(Problem::Unenforced(format!("{first:#}, and {second:#}"))),
        }
    }

    async fn stand_down(&mut self) -> Result<()> {
        let Options { node_name, cluster_dns, .. } = &*self.policies.options;
        self.policies.state.lock().model = Model::new(node_name, cluster_dns);
        (self.cluster, self.is_listed) = (None, false);
        self.in_kernel(Filter::remove).await
    }

    async fn program(&mut self, change: Table, is_round: bool) -> Result<()> {
        if self.is_failing || is_round && !self.filter.lock().is_intact() {
            let table = self.policies.state.lock().model.table();
            self.refused = self.in_kernel(move |filter| filter.sync(&table)).await?;
            tracing::info!("enforcing NetworkPolicy");
        } else if !change.is_empty() || is_round && !self.refused.is_empty() {
            self.refused = self.in_kernel(move |filter| filter.apply(&change)).await?;
        }
        Ok(())
    }

    async fn in_kernel<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Filter) -> keelson_dataplane::Result<T> + Send + 'static,
    ) -> Result<T> {
        let filter = self.filter.clone();
        Ok(tokio::task::spawn_blocking(move || work(&mut filter.lock())).await??)
    }

    /// Tells of each fault once, in the log and in an event on its policy.
    fn report(&self, problem: Option<Problem>) {
        let (state, node) = (&mut *self.policies.state.lock(), &self.policies.options.node_name);
        if let Some(problem) = problem.as_ref().filter(|_| problem != state.problem) {
            tracing::warn!("policies are {}; trying again", problem.on(node));
        }
        let mut faults = BTreeMap::new();
        for (name, policy) in state.model.active() {
            let fault = match (&problem, state.model.fault(name, &self.refused)) {
                (Some(problem), _) => format!("is {}", problem.on(node)),
                (None, Some(fault)) => format!("allows less than it says on {node}: {fault}"),
                (None, None) => continue,
            };
            if state.faults.get(name) != Some(&fault) {
                tracing::warn!("the NetworkPolicy {name} {fault}");
                self.recorder.warning(
                    &reference(name, policy.uid.clone()),
                    "NotProgrammed",
                    format!("The policy {fault}"),
                );
            }
            faults.insert(name.clone(), fault);
        }
        (state.problem, state.faults) = (problem, faults);
    }
}

fn reference(name: &Name, uid: Option<String>) -> ObjectReference {
    ObjectReference {
        api_version: Some("networking.k8s.io/v1".into()),
        kind: Some("NetworkPolicy".into()),
        namespace: Some(name.namespace.to_string()),
        name: Some(name.name.to_string()),
        uid,
        ..ObjectReference::default()
    }
}
