//! Leader election over a Lease, compatible with upstream's components.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::describe;

/// The times of an election, as flags.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Election {
    /// How long the others wait for a silent leader
    #[arg(long = "leader-elect-lease-duration", value_name = "DURATION", default_value = "15s", value_parser = duration)]
    lease: Duration,
    /// How long a leader that cannot renew its lease goes on; less than the lease, so that no two act at once
    #[arg(long = "leader-elect-renew-deadline", value_name = "DURATION", default_value = "10s", value_parser = duration)]
    renew_deadline: Duration,
    /// The pause between attempts to take or renew the lease
    #[arg(long = "leader-elect-retry-period", value_name = "DURATION", default_value = "2s", value_parser = duration)]
    retry_period: Duration,
}

fn duration(text: &str) -> Result<Duration, jiff::Error> {
    text.parse::<jiff::SignedDuration>()?.try_into()
}

#[derive(Debug, thiserror::Error)]
pub enum LeadershipError {
    /// The process should exit, as another copy may now be acting.
    #[error("lost the lease kube-system/{0}")]
    Lost(String),
    #[error(
        "--leader-elect-retry-period, --leader-elect-renew-deadline and --leader-elect-lease-duration must each be \
         longer than the one before, and the first longer than zero"
    )]
    Times,
}

impl Election {
    /// Waits to hold the Lease `name` in `kube-system`, then runs `work` for as long as it stays held.
    pub async fn lead<T>(
        self,
        client: Client,
        name: &str,
        work: impl Future<Output = T>,
    ) -> Result<T, LeadershipError> {
        if ![Duration::ZERO, self.retry_period, self.renew_deadline, self.lease].is_sorted_by(|a, b| a < b) {
            return Err(LeadershipError::Times);
        }
        let host = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}_{:032x}", host.to_string_lossy(), fastrand::u128(..));
        let ballot = Ballot { identity, seconds: self.lease.as_secs_f64().ceil() as i32, seen: None };
        let mut candidate = Candidate { leases: Api::namespaced(client, "kube-system"), name, times: self, ballot };
        let acquired = candidate.acquire().await;
        tracing::info!("holding the lease kube-system/{name}");
        tokio::select! {
            biased;
            () = candidate.keep(acquired) => Err(LeadershipError::Lost(name.into())),
            output = work => Ok(output),
        }
    }
}

struct Candidate<'a> {
    leases: Api<Lease>,
    name: &'a str,
    times: Election,
    ballot: Ballot,
}

impl Candidate<'_> {
    /// Returns when the winning attempt began: the lease may have been running since then.
    async fn acquire(&mut self) -> Instant {
        loop {
            let began = Instant::now();
            // Short enough to leave time for another attempt, which may go to another server.
            match timeout(self.times.renew_deadline * 2 / 5, self.attempt()).await {
                Ok(Ok(true)) => return began,
                Ok(Err(error)) => tracing::warn!("cannot take the lease {}: {}", self.name, describe(&error)),
                Ok(Ok(false)) | Err(_) => {}
            }
            sleep(self.times.retry_period).await;
        }
    }

    /// Returns when the lease is lost.
    async fn keep(&mut self, mut renewed: Instant) {
        let Election { renew_deadline, retry_period, .. } = self.times;
        loop {
            let renewal = async {
                sleep(retry_period).await;
                self.acquire().await
            };
            match timeout_at(renewed + renew_deadline, renewal).await {
                Ok(began) if Instant::now() < renewed + renew_deadline => renewed = began,
                _ => return,
            }
        }
    }

    async fn attempt(&mut self) -> kube::Result<bool> {
        let found = self.leases.get_opt(self.name).await?;
        let held = found.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let Some(claim) = self.ballot.claim(held, Instant::now(), Timestamp::now()) else { return Ok(false) };
        let params = PostParams::default();
        match found {
            Some(lease) => self.leases.replace(self.name, &params, &Lease { spec: Some(claim), ..lease }).await?,
            None => {
                let metadata = ObjectMeta { name: Some(self.name.into()), ..Default::default() };
                self.leases.create(&params, &Lease { metadata, spec: Some(claim) }).await?
            }
        };
        Ok(true)
    }
}

struct Ballot {
    identity: String,
    /// The term that it asks for.
    seconds: i32,
    /// The lease as last seen, and since when. Expiry is judged by this, because the holder's clock may be wrong.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Ballot {
    /// What to write in order to hold the lease, unless a live rival has it.
    fn claim(&mut self, held: LeaseSpec, now: Instant, wall_clock: Timestamp) -> Option<LeaseSpec> {
        let since = self.seen.take().filter(|(seen, _)| *seen == held).map_or(now, |(_, since)| since);
        self.seen = Some((held.clone(), since));
        let holder = held.holder_identity.as_deref().unwrap_or_default();
        let ours = holder == self.identity;
        let term = Duration::from_secs(held.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0));
        if !ours && !holder.is_empty() && now - since < term {
            return None;
        }
        Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.seconds),
            acquire_time: if ours { held.acquire_time } else { Some(MicroTime(wall_clock)) },
            renew_time: Some(MicroTime(wall_clock)),
            lease_transitions: Some(held.lease_transitions.map_or(0, |count| count.saturating_add((!ours).into()))),
            ..Default::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_changes_hands_only_after_a_whole_term_without_renewal() {
        let start = Instant::now();
        let claim = |ballot: &mut Ballot, held: &LeaseSpec, second: u16| {
            let wall_clock = Timestamp::from_second(second.into()).unwrap();
            ballot.claim(held.clone(), start + Duration::from_secs(second.into()), wall_clock)
        };
        let [mut a, mut b] = ["a", "b"].map(|name| Ballot { identity: name.into(), seconds: 15, seen: None });

        let first = claim(&mut a, &LeaseSpec::default(), 0).unwrap();
        assert_eq!(claim(&mut b, &first, 1), None);
        let renewed = claim(&mut a, &first, 10).unwrap();
        assert_eq!((&renewed.acquire_time, renewed.lease_transitions), (&first.acquire_time, Some(0)));
        assert_eq!(claim(&mut b, &renewed, 20), None);
        assert_eq!(claim(&mut b, &renewed, 34), None);
        let taken = claim(&mut b, &renewed, 35).unwrap();
        assert_eq!((taken.holder_identity.as_deref(), taken.lease_transitions), (Some("b"), Some(1)));
    }
}
