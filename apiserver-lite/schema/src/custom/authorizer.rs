//! The `authorizer` of match conditions. The interpreter cannot wait, so a check that has no answer yet fails and leaves
//! its question behind. The caller finds the answer, and evaluates again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

/// About as many as upstream's cost budget has room for.
const MAX_REVIEWS: usize = 8;

/// The `spec` of each SubjectAccessReview that expressions have asked for, with its `status` once that is known.
#[derive(Clone, Debug, Default)]
pub struct AccessReviews(Arc<Mutex<Vec<Review>>>);

type Review = (Value, Option<Value>);

impl AccessReviews {
    pub fn unanswered(&self) -> Option<Value> {
        self.all().iter().find(|(_, status)| status.is_none()).map(|(spec, _)| spec.clone())
    }

    pub fn answer(&self, question: &Value, answer: Value) {
        if let Some((_, status)) = self.all().iter_mut().find(|(spec, _)| spec == question) {
            *status = Some(answer);
        }
    }

    fn status(&self, question: Value) -> Option<Value> {
        let mut all = self.all();
        match all.iter().position(|(spec, _)| *spec == question) {
            Some(index) => return all.get(index)?.1.clone(),
            None if all.len() < MAX_REVIEWS => all.push((question, None)),
            None => {}
        }
        None
    }

    fn all(&self) -> MutexGuard<'_, Vec<Review>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PartialEq for AccessReviews {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for AccessReviews {}

/// A review that a chain of calls such as `authorizer.group('apps').resource('deployments')` is putting together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Question {
    reviews: AccessReviews,
    subject: Value,
    attributes: Value,
}

/// A review's `status`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Decision(pub(super) Value);

impl Question {
    /// About the user of an `AdmissionRequest`.
    pub(super) fn new(reviews: &AccessReviews, request: &Value) -> Self {
        let user = &request["userInfo"];
        let subject =
            json!({"user": user["username"], "uid": user["uid"], "groups": user["groups"], "extra": user["extra"]});
        Self { reviews: reviews.clone(), subject, attributes: json!({}) }
    }

    pub(super) fn about_resource_of(&self, request: &Value) -> Self {
        let attributes = json!({
            "group": request["requestResource"]["group"], "resource": request["requestResource"]["resource"],
            "subresource": request["subResource"], "namespace": request["namespace"], "name": request["name"],
        });
        Self { attributes, ..self.clone() }
    }

    pub(super) fn about_service_account(&self, namespace: &str, name: &str) -> Self {
        let groups = ["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")];
        let subject = json!({"user": format!("system:serviceaccount:{namespace}:{name}"), "groups": groups});
        Self { subject, ..self.clone() }
    }

    pub(super) fn with(&self, attribute: &str, value: impl Into<Value>) -> Self {
        let mut question = self.clone();
        question.attributes[attribute] = value.into();
        question
    }

    pub(super) fn with_selector(&self, attribute: &str, selector: &str) -> Self {
        self.with(attribute, json!({"rawSelector": selector}))
    }

    pub(super) fn check(&self, verb: &str) -> Option<Decision> {
        let Self { reviews, subject: mut spec, attributes } = self.with("verb", verb);
        let field = if attributes["path"].is_null() { "resourceAttributes" } else { "nonResourceAttributes" };
        spec[field] = attributes;
        reviews.status(spec).map(Decision)
    }
}
