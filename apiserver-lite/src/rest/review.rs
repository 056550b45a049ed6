//! Reviews: questions to the authenticator and the authorizer, which are answered and never stored.

use http::StatusCode;
use keelson_resources::{Access, User};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, extensions::Operation, selection::FieldSelector};
use crate::{
    authn::user_info,
    authz::Decision,
    http::{
        body::Payload,
        response::{self, Response},
    },
    json::Json,
    status::{Result, Status},
};

pub(super) async fn answer(call: &Call, payload: &Payload) -> Result<Response> {
    let mut review = call.decode_object(payload)?;
    call.consult_extensions(Operation::Create, &mut review).await?;
    let errors = call.resource().validate_create(&review);
    if !errors.is_empty() {
        return Err(Status::invalid_fields(call.resource(), "", errors));
    }
    // The answer may have to come from a webhook.
    call.slot.release();
    let spec = &review["spec"];
    let status = match call.resource().kind.as_str() {
        "TokenReview" => token(call, spec).await?,
        "SelfSubjectReview" => json!({"userInfo": user_info(&call.user)}),
        "SelfSubjectAccessReview" => access(call, &call.user, spec).await,
        "SubjectAccessReview" | "LocalSubjectAccessReview" => access(call, &subject(spec), spec).await,
        "SelfSubjectRulesReview" => match spec["namespace"].text() {
            "" => return Err(Status::bad_request("no namespace on request")),
            namespace => rules(call, namespace),
        },
        _ => return Err(Status::method_not_allowed()),
    };
    review.set(&["status"], status);
    Ok(response::json(StatusCode::CREATED, &review))
}

async fn token(call: &Call, spec: &Value) -> Result<Value> {
    let token = spec["token"]
        .as_str()
        .ok_or_else(|| Status::bad_request("token is required for TokenReview in authentication"))?;
    Ok(match call.server.authenticator.review(&call.server.store, token, &spec["audiences"].texts()).await {
        Ok((user, audiences)) => json!({"authenticated": true, "user": user_info(&user), "audiences": audiences}),
        Err(error) => json!({"user": {}, "error": error.to_string()}),
    })
}

fn rules(call: &Call, namespace: &str) -> Value {
    let authorizer = &call.server.authorizer;
    let mut rules = authorizer.policy(&call.server.store).rules_review(&call.user, namespace);
    if !authorizer.is_all_rbac() {
        rules.set(&["incomplete"], true);
    }
    rules
}

pub(super) fn subject(spec: &Value) -> User {
    let extra = Deserialize::deserialize(&spec["extra"]).unwrap_or_default();
    User {
        name: spec["user"].text().to_owned(),
        uid: spec["uid"].text().to_owned(),
        groups: spec["groups"].texts(),
        extra,
    }
}

pub(super) async fn access(call: &Call, user: &User, spec: &Value) -> Value {
    let (resource, other) = (&spec["resourceAttributes"], &spec["nonResourceAttributes"]);
    let fields: FieldSelector = resource["fieldSelector"]["rawSelector"].text().parse().unwrap_or_default();
    let access = if other.is_object() {
        Access { verb: other["verb"].text(), path: Some(other["path"].text()), ..Access::default() }
    } else {
        Access {
            verb: resource["verb"].text(),
            group: resource["group"].text(),
            version: resource["version"].text(),
            resource: resource["resource"].text(),
            subresource: resource["subresource"].text(),
            namespace: resource["namespace"].text(),
            name: resource["name"].text(),
            path: None,
            selected_node: fields.exactly("spec.nodeName"),
        }
    };
    match call.server.authorizer.decide(&call.server.store, user, &access).await {
        Decision::Failed(cause) => json!({"allowed": false, "evaluationError": cause}),
        Decision::Deny(reason) => json!({"allowed": false, "denied": true, "reason": reason}),
        decision if decision.reason().is_empty() => json!({"allowed": matches!(decision, Decision::Allow(_))}),
        decision => json!({"allowed": matches!(decision, Decision::Allow(_)), "reason": decision.reason()}),
    }
}
