//! A watch that never fails.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{Backoff, describe, status_code};

/// A watch is renewed this often, in seconds, which bounds how long a peer that only acknowledges packets can stall it.
const RENEWAL: std::ops::Range<u32> = 45..75;
/// Failures further apart than this belong to different outages.
const OUTAGE_GAP: Duration = Duration::from_secs(10);
/// Shorter outages are routine: components start together with the API server.
const QUIET_PERIOD: Duration = Duration::from_secs(2);

/// Lists and then watches `api` for ever, dropping managed fields.
///
/// A listing is `Init`, an `InitApply` for each object, then `InitDone`. It happens at the start and whenever the
/// watch cannot be resumed; one that fails half way starts again with another `Init`.
pub fn watch<K>(api: Api<K>, mut config: watcher::Config) -> BoxStream<'static, Event<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    config.timeout.get_or_insert_with(|| fastrand::u32(RENEWAL));
    let outage = Outage { url: api.resource_url().into(), backoff: Backoff::default(), span: None, reported: false };
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();
    futures::stream::unfold((start(), start, outage), |(mut events, start, mut outage)| async move {
        loop {
            let error = match events.next().await? {
                Ok(event) => break Some((event.modify(drop_managed_fields), (events, start, outage))),
                Err(error) => error,
            };
            if needs_listing(&error) {
                events = start();
            }
            tokio::time::sleep(outage.note(&error, Instant::now())).await;
        }
    })
    .boxed()
}

/// For an object that is kept. Decoding leaves room for at least four items in each list, which is most of a pod's size,
/// and a copy has none to spare.
pub fn shrink<K: Clone>(object: &mut K) {
    *object = object.clone();
}

fn drop_managed_fields<K: Resource>(object: &mut K) {
    object.meta_mut().managed_fields = None;
}

/// Whether resuming can never succeed: the resource version has expired, or belongs to a store that was replaced.
fn needs_listing(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::WatchStartFailed(error) => matches!(status_code(error), Some(410 | 504)),
        watcher::Error::WatchError(status) => status.code == 504,
        _ => false,
    }
}

/// Paces the retries of one watch, and logs each outage once.
struct Outage {
    url: String,
    backoff: Backoff,
    /// The times of the first and the latest failure.
    span: Option<(Instant, Instant)>,
    reported: bool,
}

impl Outage {
    fn note(&mut self, error: &watcher::Error, now: Instant) -> Duration {
        let began = match self.span {
            Some((began, latest)) if now - latest < OUTAGE_GAP => began,
            _ => {
                self.backoff.reset();
                self.reported = false;
                now
            }
        };
        self.span = Some((began, now));
        let (cause, skipped_an_object) = match error {
            watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => {
                (describe(error), false)
            }
            watcher::Error::WatchFailed(error) => (describe(error), matches!(error, kube::Error::SerdeError(_))),
            other => (other.to_string(), false),
        };
        if !self.reported && (skipped_an_object || now - began >= QUIET_PERIOD) {
            self.reported = true;
            tracing::warn!("cannot watch {}, retrying: {cause}", self.url);
        } else {
            tracing::debug!("cannot watch {}: {cause}", self.url);
        }
        self.backoff.fail()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::coordination::v1::Lease;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn lists_again_after_a_refusal_and_after_an_expired_version() {
        let list = |name: &str| {
            let item = json!({"metadata": {"name": name, "managedFields": [{"manager": "m"}]}});
            (200, json!({"metadata": {"resourceVersion": "1"}, "items": [item]}))
        };
        let refusal = |code: u16| (code, json!({"status": "Failure", "code": code}));
        let mut answers = [refusal(503), list("a"), refusal(410), list("b")].into_iter();
        let server = tower::service_fn(move |_| {
            let (code, body) = answers.next().unwrap();
            std::future::ready(http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes())))
        });
        let api = Api::<Lease>::all(kube::Client::new(server, "default"));

        let events: Vec<_> = watch(api, watcher::Config::default()).take(7).collect().await;

        let names: Vec<_> = events.iter().map(ToString::to_string).collect();
        assert_eq!(names, ["Init", "Init", "InitApply(a)", "InitDone", "Init", "InitApply(b)", "InitDone"]);
        assert!(matches!(&events[2], Event::InitApply(lease) if lease.metadata.managed_fields.is_none()));
    }
}
