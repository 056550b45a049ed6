//! Sends a plan's steps to the API server.

use futures::future::join_all;
use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use keelson_client::{Recorder, describe, status_code};
use kube::Client;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::observe::Key;
use crate::plan::{Action, Expectation, Notice, Plan, Step};
use crate::questions;

/// Requests in flight over all controllers: enough to share the store's commits, and each needs a connection.
const IN_FLIGHT: usize = 16;

/// What a write did, as its watch will show it.
#[derive(Debug)]
pub(crate) enum Effect {
    Wrote { target: Key, version: u64 },
    Deleted { target: Key, uid: String },
}

#[derive(Debug)]
pub(crate) enum Failure {
    /// The plan was made from a cache that had not caught up. That is routine.
    Stale,
    /// The write may or may not have happened.
    NoAnswer(String),
    Refused {
        reason: Option<String>,
        message: String,
    },
}

#[derive(Default)]
pub(crate) struct Applied {
    pub effects: Vec<Effect>,
    pub failure: Option<Failure>,
}

/// The parts of any answer that matter here.
#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    metadata: ObjectMeta,
    items: Option<Vec<IgnoredAny>>,
}

pub(crate) struct Applier {
    client: Client,
    slots: Semaphore,
}

impl Applier {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, slots: Semaphore::new(IN_FLIGHT) }
    }

    pub(crate) async fn apply(&self, plan: &Plan, recorder: &Recorder) -> Applied {
        plan.notices.iter().for_each(|notice| record(recorder, notice, ""));
        let mut applied = Applied::default();
        for wave in waves(&plan.steps) {
            self.apply_wave(wave, recorder, &mut applied).await;
            if applied.failure.is_some() {
                break;
            }
        }
        self.apply_wave(plan.status.as_slice(), recorder, &mut applied).await;
        applied
    }

    async fn apply_wave(&self, wave: &[Step], recorder: &Recorder, applied: &mut Applied) {
        for (step, result) in wave.iter().zip(join_all(wave.iter().map(|step| self.perform(step))).await) {
            match result {
                Ok(effect) => {
                    applied.effects.extend(effect);
                    step.on_success.iter().for_each(|notice| record(recorder, notice, ""));
                }
                Err(failure) => {
                    if let (Failure::Refused { message, .. }, Some(notice)) = (&failure, &step.on_failure) {
                        record(recorder, notice, message);
                    }
                    applied.failure.get_or_insert(failure);
                }
            }
        }
    }

    async fn perform(&self, step: &Step) -> Result<Option<Effect>, Failure> {
        if let Action::Expect(Expectation::Allowed(reviews)) = &step.action {
            let allowed = self.allows_any(reviews).await.map_err(|error| classify(step, &error))?;
            return allowed.then_some(None).ok_or(Failure::Stale);
        }
        let answer = match self.send(step).await {
            Ok(answer) => Some(answer),
            Err(error) if status_code(&error) == Some(404) => None,
            Err(error) => return Err(classify(step, &error)),
        };
        let target = step.target.clone();
        match &step.action {
            Action::Create(_) | Action::Patch { .. } | Action::Scale(_) | Action::Approve(_) | Action::Finalize(_) => {
                let version = answer.ok_or(Failure::Stale)?.metadata.resource_version;
                Ok(version.and_then(|text| text.parse().ok()).map(|version| Effect::Wrote { target, version }))
            }
            Action::Delete { uid, .. } => Ok(Some(Effect::Deleted { target, uid: uid.clone() })),
            Action::DeleteAll => Ok(None),
            Action::Expect(expectation) => holds(expectation, answer).then_some(None).ok_or(Failure::Stale),
        }
    }

    async fn allows_any(&self, specs: &[Value]) -> kube::Result<bool> {
        let _slot = self.slots.acquire().await;
        for spec in specs {
            let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
            let request = http::Request::post("/apis/authorization.k8s.io/v1/subjectaccessreviews");
            let request = request.header(CONTENT_TYPE, "application/json").body(review.to_string().into_bytes());
            if self.client.request::<Value>(request.map_err(kube::Error::HttpError)?).await?["status"]["allowed"]
                == true
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn send(&self, step: &Step) -> kube::Result<Answer> {
        let _slot = self.slots.acquire().await;
        self.client.request(request(step).map_err(kube::Error::HttpError)?).await
    }
}

/// Splits steps into groups that run together. Groups start at one step and double, so that a template which is
/// always refused costs one request and not hundreds.
fn waves(steps: &[Step]) -> Vec<&[Step]> {
    let alike = |a: &Step, b: &Step| {
        std::mem::discriminant(&a.action) == std::mem::discriminant(&b.action)
            && a.target.kind == b.target.kind
            && a.target != b.target
    };
    let mut waves = Vec::new();
    for mut run in steps.chunk_by(alike) {
        let mut size = 1;
        while !run.is_empty() {
            let (wave, rest) = run.split_at(size.min(run.len()));
            waves.push(wave);
            (run, size) = (rest, IN_FLIGHT.min(size * 2));
        }
    }
    waves
}

fn request(step: &Step) -> http::Result<http::Request<Vec<u8>>> {
    let (collection, object) = (questions::collection(&step.target), questions::path(&step.target));
    let (method, uri, body) = match &step.action {
        Action::Create(body) => (Method::POST, collection, Some(body)),
        Action::Patch { patch, status: false } => (Method::PATCH, object, Some(patch)),
        Action::Patch { patch, status: true } => (Method::PATCH, object + "/status", Some(patch)),
        Action::Delete { options, .. } => (Method::DELETE, object, Some(options)),
        Action::Scale(patch) => (Method::PATCH, object + "/scale", Some(patch)),
        Action::Approve(patch) => (Method::PATCH, object + "/approval", Some(patch)),
        Action::Finalize(body) => (Method::PUT, object + "/finalize", Some(body)),
        Action::DeleteAll => (Method::DELETE, collection, None),
        Action::Expect(Expectation::Empty) => (Method::GET, collection + "?limit=1", None),
        Action::Expect(_) => (Method::GET, object, None),
    };
    let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(uri);
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    request.header(CONTENT_TYPE, content_type).header(ACCEPT, "application/json").body(body)
}

fn holds(expectation: &Expectation, answer: Option<Answer>) -> bool {
    let found = |uid: &String| answer.as_ref().map(|it| &it.metadata).filter(|meta| meta.uid.as_ref() == Some(uid));
    match expectation {
        Expectation::Alive(uid) => found(uid).is_some_and(|meta| meta.deletion_timestamp.is_none()),
        Expectation::Gone(uid) => found(uid).is_none(),
        Expectation::Version(version) => answer.is_none_or(|it| it.metadata.resource_version == *version),
        Expectation::Allowed(_) => false,
        Expectation::Absent => answer.is_none(),
        Expectation::Empty => answer.and_then(|list| list.items).is_none_or(|items| items.is_empty()),
    }
}

fn classify(step: &Step, error: &kube::Error) -> Failure {
    let kube::Error::Api(status) = error else { return Failure::NoAnswer(describe(error)) };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    if status.code == 409 || causes.any(|cause| cause.reason == "NamespaceTerminating") {
        return Failure::Stale;
    }
    Failure::Refused {
        reason: step.on_failure.as_ref().map(|notice| notice.reason.clone()),
        message: status.message.clone(),
    }
}

fn record(recorder: &Recorder, notice: &Notice, detail: &str) {
    let message = format!("{}{detail}", notice.message);
    if notice.is_warning {
        recorder.warning(&notice.about, &notice.reason, message);
    } else {
        recorder.normal(&notice.about, &notice.reason, message);
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1::Pod, rbac::v1::ClusterRole};

    use super::*;

    #[test]
    fn like_steps_start_slowly_and_unlike_ones_keep_their_order() {
        let create = |index: u8| Step::new(Key::of::<Pod>("a", &index.to_string()), Action::Create(json!({})));
        let check = Step::expect(Key::of::<Pod>("a", "x"), Expectation::Absent);
        let steps: Vec<_> = [check].into_iter().chain((0..50).map(create)).collect();
        assert_eq!(waves(&steps).iter().map(|wave| wave.len()).collect::<Vec<_>>(), [1, 1, 2, 4, 8, 16, 16, 3]);
    }

    #[test]
    fn a_name_from_an_owner_reference_stays_one_path_segment() {
        for (key, uri) in [
            (Key::of::<Pod>("a", "../secrets?x"), "/api/v1/namespaces/a/pods/..%2Fsecrets%3Fx"),
            (Key::of::<ClusterRole>("a", "system:a b"), "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:a%20b"),
        ] {
            assert_eq!(request(&Step::expect(key, Expectation::Absent)).unwrap().uri(), uri);
        }
    }
}
