//! Leader election over a Lease, compatible with upstream's components.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::describe;

const LEASE_SECONDS: i32 = 15;
/// Shorter than the lease, so that a leader stops before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

/// The lease could not be renewed in time. The process should exit, as another copy may now be acting.
#[derive(Debug, thiserror::Error)]
#[error("lost the lease kube-system/{0}")]
pub struct LeadershipLost(String);

/// Waits to hold the Lease `lease_name` in `kube-system`, then runs `work` for as long as it stays held.
pub async fn lead<T>(client: Client, lease_name: &str, work: impl Future<Output = T>) -> Result<T, LeadershipLost> {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let identity = format!("{}_{:032x}", host.to_string_lossy(), fastrand::u128(..));
    let leases = Api::namespaced(client, "kube-system");
    let mut candidate = Candidate { leases, name: lease_name, ballot: Ballot { identity, seen: None } };
    let acquired = candidate.acquire().await;
    tracing::info!("holding the lease kube-system/{lease_name}");
    tokio::select! {
        biased;
        () = candidate.keep(acquired) => Err(LeadershipLost(lease_name.into())),
        output = work => Ok(output),
    }
}

struct Candidate<'a> {
    leases: Api<Lease>,
    name: &'a str,
    ballot: Ballot,
}

impl Candidate<'_> {
    /// Returns when the winning attempt began: the lease may have been running since then.
    async fn acquire(&mut self) -> Instant {
        loop {
            let began = Instant::now();
            match timeout(ATTEMPT_TIMEOUT, self.attempt()).await {
                Ok(Ok(true)) => return began,
                Ok(Err(error)) => tracing::warn!("cannot take the lease {}: {}", self.name, describe(&error)),
                Ok(Ok(false)) | Err(_) => {}
            }
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Returns when the lease is lost.
    async fn keep(&mut self, mut renewed: Instant) {
        loop {
            let renewal = async {
                sleep(RETRY_PERIOD).await;
                self.acquire().await
            };
            match timeout_at(renewed + RENEW_DEADLINE, renewal).await {
                Ok(began) if Instant::now() < renewed + RENEW_DEADLINE => renewed = began,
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
            lease_duration_seconds: Some(LEASE_SECONDS),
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
        let [mut a, mut b] = ["a", "b"].map(|name| Ballot { identity: name.into(), seen: None });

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
