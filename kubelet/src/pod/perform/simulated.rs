//! The steps of a pod on a hollow node. Each asks of the API what a real one would, and touches nothing: no image,
//! file or process exists.

use jiff::Timestamp;

use super::{Job, Result, because, lacks};
use crate::hollow::Simulation;
use crate::pod::handle::Message;
use crate::pod::spec::{Member, Role};
use crate::pod::state::{BAD_CONFIG, Exit, Image, Problem, Run, Sandbox, SandboxPhase};
use crate::pod::step::{Action, Observation, Outcome, Step, UNMOUNT_FAILED};
use crate::probe::ProbeKind;

impl Job {
    pub(super) async fn simulate(&self, simulation: &Simulation, step: &Step) -> Result {
        Ok(match step {
            Step::Observe => Outcome::Observed(self.as_believed()),
            Step::Mount => {
                self.kubelet().volumes.set_up(&self.spec.pod).await.map_err(because("FailedMount"))?;
                Outcome::Done
            }
            Step::RunSandbox => Outcome::Sandbox(self.simulated_sandbox(simulation)?),
            Step::Resize => {
                let resized =
                    |member: Member<'_>| Some((self.state.run(member.name())?.id.clone(), member.resources().clone()));
                let runs = self.spec.members().filter_map(resized).collect();
                Outcome::Resized { pod: self.spec.sizes().cloned().collect(), runs }
            }
            Step::StopSandbox => {
                simulation.release_address(self.spec.uid());
                Outcome::Done
            }
            Step::Release | Step::Purge => {
                simulation.release_address(self.spec.uid());
                self.kubelet().volumes.release(self.spec.uid()).await.map_err(because(UNMOUNT_FAILED))?;
                Outcome::Done
            }
            Step::On(name, action) => {
                self.simulate_on(self.spec.member(name).ok_or_else(|| lacks("container"))?, action).await?
            }
            Step::RemoveSandbox(_) | Step::RemoveContainer(_) => Outcome::Done,
        })
    }

    /// Nothing happens behind a hollow kubelet's back, so its runtime holds just what it thinks.
    fn as_believed(&self) -> Observation {
        let run = |member: Member<'_>| Some((member.name().to_owned(), self.state.run(member.name())?.clone()));
        let runs = self.spec.members().filter_map(run).collect();
        Observation { sandboxes: self.state.sandbox.iter().cloned().collect(), runs, ..Observation::default() }
    }

    fn simulated_sandbox(&self, simulation: &Simulation) -> Result<Sandbox> {
        let address = simulation.lease_address(self.spec.uid());
        Ok(Sandbox {
            id: new_id(),
            attempt: self.state.sandbox.as_ref().map_or(0, |last| last.attempt.saturating_add(1)),
            phase: SandboxPhase::Ready,
            created_at: Timestamp::now(),
            ips: vec![address.ok_or_else(|| Problem::new("FailedCreatePodSandBox", "no address is free"))?],
        })
    }

    /// The events are those of a real start, since they are much of what a node writes.
    async fn simulate_on(&self, member: Member<'_>, action: &Action) -> Result {
        let (name, run) = (member.name(), self.state.run(member.name()).ok_or_else(|| lacks("run")));
        Ok(match action {
            Action::Fetch { image } => {
                self.normal(Some(member), "Pulled", &format!("Container image {image:?} is simulated"));
                Outcome::Image(Image { wanted: image.clone(), name: image.clone(), ..Image::default() })
            }
            Action::Create => {
                Box::pin(self.environment(member)).await.map_err(because(BAD_CONFIG))?;
                self.normal(Some(member), "Created", &format!("Created container: {name}"));
                let attempt = self.state.container(name).next_attempt();
                Outcome::Created(Box::new(Run::created(new_id(), self.sandbox()?.id.clone(), attempt, member)))
            }
            Action::Start => {
                self.normal(Some(member), "Started", &format!("Started container {name}"));
                if member.role == Role::Init {
                    self.context.handle.send(Message::Exited(run?.id.clone()));
                }
                Outcome::Started(Timestamp::now())
            }
            // A probe ends only when its verdict changes, and these never fail.
            Action::Probe { kind: ProbeKind::Liveness, .. } | Action::Probe { last: Some(true), .. } => {
                std::future::pending().await
            }
            Action::Probe { .. } | Action::PostStart | Action::PreStop => Outcome::Verdict(true),
            Action::Stop { .. } | Action::Collect => {
                let (started_at, finished_at) = (run?.started_at, Some(Timestamp::now()));
                Outcome::Exited(Exit { reason: "Completed".into(), started_at, finished_at, ..Exit::default() })
            }
            Action::Discard => Outcome::Done,
        })
    }
}

fn new_id() -> String {
    format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..))
}
