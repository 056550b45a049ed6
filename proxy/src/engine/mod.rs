//! The thread that owns the model and the dataplanes.
//!
//! It takes all the inputs that are waiting and then programs the kernel once. A lone change is therefore applied at
//! once, and a storm of them in batches, with no timer in between.

mod answers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use keelson_client::{Name, Update};
use keelson_dataplane::{Change, FrontendKey, Mode, Rejected, Settings, diff};
use keelson_process::trim_heap;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use crate::config::Config;
use crate::dataplanes::Dataplanes;
use crate::health::Health;
use crate::metrics::Metrics;
use crate::model::{HealthCheck, Model, NodeFacts, Owner, Pod, Service, Slice};
use crate::node::Report;
use crate::query::Query;

/// How often the engine looks for damage, retries what failed, and counts draining flows.
const TICK: Duration = Duration::from_secs(1);
/// Bounds a batch, so that inputs which never pause cannot starve the kernel.
const LARGEST_BATCH: usize = 4096;

pub(crate) enum Input {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Pods(Update<Pod>),
    Node { facts: NodeFacts, wanted_mode: Option<String> },
    Addresses(Vec<IpAddr>),
    Query { id: String, query: Query },
    Scrape(oneshot::Sender<String>),
}

pub(crate) enum Output {
    Report(Report),
    HealthChecks(Vec<(Name, Option<HealthCheck>)>),
    /// About the node, without a subject.
    Event {
        subject: Option<(Owner, Option<String>)>,
        warning: bool,
        reason: &'static str,
        message: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    /// It holds the table, but for the rejected keys.
    InStep,
    NeedsSync,
    /// It needs a sync, but not before the next tick.
    Failing,
}

pub(crate) struct Engine {
    config: Config,
    model: Model,
    dataplanes: Dataplanes,
    kernel: Kernel,
    /// As last synced. `None` until then.
    settings: Option<Settings>,
    rejected: BTreeSet<FrontendKey>,
    wanted_mode: Option<String>,
    wanted_mode_is_new: bool,
    switch_failure: Option<String>,
    queries: Vec<(String, Query)>,
    health_checks: BTreeMap<Name, HealthCheck>,
    published: Option<(Mode, Vec<Mode>)>,
    health: Arc<Health>,
    metrics: Metrics,
    outputs: UnboundedSender<Output>,
}

impl Engine {
    pub(crate) fn new(
        config: Config,
        dataplanes: Dataplanes,
        health: Arc<Health>,
        outputs: UnboundedSender<Output>,
    ) -> Self {
        Self {
            model: Model::new(config.node_name.clone(), config.model.clone(), config.mode),
            config,
            dataplanes,
            kernel: Kernel::NeedsSync,
            settings: None,
            rejected: BTreeSet::new(),
            wanted_mode: None,
            wanted_mode_is_new: true,
            switch_failure: None,
            queries: Vec::new(),
            health_checks: BTreeMap::new(),
            published: None,
            metrics: Metrics::new(&health),
            health,
            outputs,
        }
    }

    /// Ends when the inputs do, or if the node can run no mode that it was given.
    pub(crate) fn run(mut self, inputs: &Receiver<Input>) -> Result<()> {
        let (mut next_tick, mut next_audit) = (Instant::now() + TICK, Instant::now() + self.config.audit_period);
        loop {
            match inputs.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                Ok(first) => {
                    [first].into_iter().chain(inputs.try_iter()).take(LARGEST_BATCH).for_each(|one| self.take(one))
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.act()?;
            if Instant::now() >= next_tick {
                let audit = next_tick >= next_audit;
                self.tick(audit)?;
                next_tick = Instant::now() + TICK;
                if audit {
                    next_audit = next_tick + self.config.audit_period;
                    trim_heap();
                }
            }
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Services(update) => {
                self.metrics.service_changes.inc();
                self.model.update_services(update);
            }
            Input::Slices(update) => {
                self.metrics.endpoint_changes.inc();
                self.model.update_slices(update);
            }
            Input::Pods(update) => self.model.update_pods(update),
            Input::Node { facts, wanted_mode } => {
                self.model.set_node(facts);
                self.wanted_mode_is_new |= wanted_mode != self.wanted_mode;
                self.wanted_mode = wanted_mode;
            }
            Input::Addresses(addresses) => self.model.set_addresses(addresses),
            Input::Query { id, query } => {
                // Whoever asks about a mode may have remedied what made it fail.
                self.wanted_mode_is_new |= matches!(query, Query::Probe(_)) && self.switch_failure.is_some();
                self.queries.push((id, query));
            }
            Input::Scrape(reply) => _ = reply.send(self.scrape()),
        }
    }

    fn act(&mut self) -> Result<()> {
        if !self.model.is_complete() {
            return Ok(());
        }
        let first = self.settings.is_none();
        if first && std::mem::take(&mut self.wanted_mode_is_new) {
            self.choose_first_mode()?;
        }
        self.program();
        if self.settings.is_some() && std::mem::take(&mut self.wanted_mode_is_new) {
            self.switch();
        }
        if first && self.settings.is_some() {
            self.retire();
            self.take_over(true);
            trim_heap();
        }
        self.publish();
        for (id, query) in std::mem::take(&mut self.queries) {
            let answer = self.answer(&query).map_err(|error| format!("{error:#}"));
            self.send(Output::Report(Report::Answer { id, answer }));
        }
        Ok(())
    }

    fn tick(&mut self, audit: bool) -> Result<()> {
        if self.kernel == Kernel::InStep {
            match self.is_whole(audit) {
                Ok(true) => self.retry_rejected(),
                outcome => {
                    let cause = outcome.err().map(|error| format!(" ({error})")).unwrap_or_default();
                    self.warn(
                        None,
                        "Repairing",
                        format!("the kernel's service rules were changed{cause}; restoring them"),
                    );
                    self.metrics.repairs.inc();
                    self.kernel = Kernel::NeedsSync;
                }
            }
            self.take_over(audit);
            self.retire();
        } else {
            self.kernel = Kernel::NeedsSync;
        }
        self.act()
    }

    fn is_whole(&mut self, audit: bool) -> Result<bool> {
        let active = self.dataplanes.active()?;
        let expected = |change: &Change| self.rejected.contains(&change.key);
        Ok(active.is_intact()?
            && (!audit || active.is_untouched() || diff(&active.read()?, self.model.table()).iter().all(expected)))
    }

    /// Brings the kernel up to date with the model.
    fn program(&mut self) {
        let started = Instant::now();
        let settled = self.model.settle();
        self.warn_owners(settled.warnings);
        let settings = self.model.settings();
        let outcome = match self.kernel {
            Kernel::Failing => None,
            Kernel::InStep if self.settings.as_ref() == Some(&settings) => {
                (!settled.changes.is_empty()).then(|| self.apply(settled.changes))
            }
            _ => Some(self.sync(settings)),
        };
        if let Some(outcome) = outcome {
            self.record(outcome, started);
        }
        if self.kernel == Kernel::InStep {
            self.metrics.programmed(&settled.triggers);
        }
        self.update_health_checks(settled.health_checks);
    }

    fn sync(&mut self, settings: Settings) -> Result<()> {
        self.health.begin_sync();
        let rejected = self.dataplanes.sync(&settings, self.model.table())?;
        if self.settings.replace(settings).is_none() {
            tracing::info!("serving {} frontends in {} mode", self.model.table().len(), self.dataplanes.mode());
            self.tune();
        }
        let before = std::mem::take(&mut self.rejected);
        self.note_rejected(rejected, &before);
        Ok(())
    }

    fn apply(&mut self, changes: Vec<Change>) -> Result<()> {
        self.health.begin_sync();
        let before = changes.iter().filter_map(|change| self.rejected.take(&change.key)).collect();
        match self.dataplanes.apply(changes) {
            Ok(rejected) => self.note_rejected(rejected, &before),
            Err(error) => {
                // Mostly because another program removed what the change builds on, which a sync mends.
                tracing::warn!("{error:#}; syncing everything");
                self.sync(self.model.settings())?;
            }
        }
        Ok(())
    }

    fn retry_rejected(&mut self) {
        let again = |&key| Change { key, frontend: self.model.table().get(&key).cloned() };
        let changes: Vec<_> = self.rejected.iter().map(again).collect();
        if !changes.is_empty() {
            let (started, outcome) = (Instant::now(), self.apply(changes));
            self.record(outcome, started);
        }
    }

    fn record(&mut self, outcome: Result<()>, started: Instant) {
        match outcome {
            Ok(()) => {
                self.kernel = Kernel::InStep;
                self.health.end_sync();
                self.metrics.synced(started.elapsed(), self.model.table().len(), self.rejected.len());
            }
            Err(error) => {
                self.kernel = Kernel::Failing;
                self.metrics.failures.inc();
                self.warn(None, "SyncFailed", format!("{error:#}; the last good state stays, and the sync is retried"));
            }
        }
    }

    fn note_rejected(&mut self, rejected: Vec<Rejected>, reported: &BTreeSet<FrontendKey>) {
        for Rejected { key, reason } in rejected {
            self.rejected.insert(key);
            if !reported.contains(&key) {
                let message = format!("the kernel does not take {key}, which is retried: {reason}");
                self.warn(self.model.owner(&key).cloned(), "NotProxied", message);
            }
        }
    }

    fn wanted_mode(&self) -> Result<Mode> {
        let Some(name) = &self.wanted_mode else { return Ok(self.config.mode) };
        Mode::from_name(name).with_context(|| format!("{name:?} is not a proxy mode"))
    }

    fn choose_first_mode(&mut self) -> Result<()> {
        match self.wanted_mode().and_then(|mode| self.dataplanes.start_in(mode)) {
            Err(error) if self.wanted_mode.is_some() => {
                self.dataplanes.start_in(self.config.mode)?;
                self.note_switch_failure(&error);
            }
            outcome => outcome?,
        }
        self.model.set_mode(self.dataplanes.mode());
        Ok(())
    }

    fn switch(&mut self) {
        self.switch_failure = None;
        let (old, mut warnings) = (self.dataplanes.mode(), Vec::new());
        let outcome = match self.wanted_mode() {
            Ok(mode) if mode == old => return,
            Ok(mode) => {
                // The new mode gets the whole table, so what its choice changes in there is of no interest.
                self.model.set_mode(mode);
                warnings = self.model.settle().warnings;
                self.dataplanes.switch(mode, &self.model.settings(), self.model.table())
            }
            Err(error) => Err(error),
        };
        let mode = self.dataplanes.mode();
        self.model.set_mode(mode);
        self.model.settle();
        self.retire();
        match outcome {
            Ok(()) => {
                self.warn_owners(warnings);
                self.rejected.clear();
                self.settings = Some(self.model.settings());
                self.kernel = Kernel::InStep;
                self.health.end_sync();
                self.tune();
                self.announce("SwitchedMode", format!("switched from {old} to {mode} mode"));
            }
            Err(error) => self.note_switch_failure(&error),
        }
    }

    fn note_switch_failure(&mut self, error: &anyhow::Error) {
        self.warn(None, "SwitchFailed", format!("staying in {} mode: {error:#}", self.dataplanes.mode()));
        self.switch_failure = Some(format!("{error:#}"));
    }

    fn tune(&self) {
        if self.dataplanes.mode() != Mode::Ebpf {
            self.config.conntrack.apply();
        }
    }

    fn take_over(&mut self, is_audit: bool) {
        if self.kernel != Kernel::InStep || !self.rejected.is_empty() {
            return;
        }
        match self.dataplanes.take_over(is_audit) {
            Ok(true) => self.announce("TookOver", "removed kube-proxy's rules; stop it if it still runs".into()),
            Ok(false) => {}
            Err(error) => self.warn(None, "TakeoverFailed", format!("{error:#}")),
        }
    }

    fn retire(&mut self) {
        if let Err(error) = self.dataplanes.retire() {
            self.warn(None, "DrainFailed", format!("{error:#}"));
        }
    }

    fn update_health_checks(&mut self, mut checks: Vec<(Name, Option<HealthCheck>)>) {
        checks.retain(|(name, check)| match check {
            Some(check) => self.health_checks.insert(name.clone(), check.clone()).as_ref() != Some(check),
            None => self.health_checks.remove(name).is_some(),
        });
        if !checks.is_empty() {
            self.send(Output::HealthChecks(checks));
        }
    }

    fn publish(&mut self) {
        let (mode, draining) = (self.dataplanes.mode(), Vec::from_iter(self.dataplanes.draining().keys().copied()));
        let status = Some((mode, draining.clone()));
        if self.settings.is_some() && self.published != status {
            self.published = status;
            self.health.set_mode(mode);
            self.send(Output::Report(Report::Status { mode, draining }));
        }
    }

    fn warn_owners(&self, warnings: Vec<(Owner, String)>) {
        warnings.into_iter().for_each(|(owner, message)| self.warn(Some(owner), "PartlyProxied", message));
    }

    fn announce(&self, reason: &'static str, message: String) {
        tracing::info!("{message}");
        self.send(Output::Event { subject: None, warning: false, reason, message });
    }

    fn warn(&self, owner: Option<Owner>, reason: &'static str, message: String) {
        tracing::warn!("{}{message}", owner.as_ref().map(|owner| format!("{owner}: ")).unwrap_or_default());
        let subject = owner.map(|owner| {
            let uid = if let Owner::Service(name) = &owner { self.model.service_uid(name) } else { None };
            (owner, uid.map(Into::into))
        });
        self.send(Output::Event { subject, warning: true, reason, message });
    }

    fn send(&self, output: Output) {
        // Nobody listens only while the process ends.
        _ = self.outputs.send(output);
    }
}
