//! Reviews: questions to the authenticator and the authorizer, which are answered and never stored.

use http::StatusCode;
use keelson_resources::{Access, User};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, selection::FieldSelector, webhooks::Operation};
use crate::{
    http::{
        body::Payload,
        response::{self, Response},
    },
    json::Json,
    status::{Result, Status},
};

pub(super) async fn answer(call: &Call, payload: &Payload) -> Result<Response> {
    let mut review = call.decode_object(payload)?;
    call.consult_webhooks(Operation::Create, &mut review).await?;
    let errors = call.resource().validate_create(&review);
    if !errors.is_empty() {
        return Err(Status::invalid_fields(call.resource(), "", errors));
    }
    let spec = &review["spec"];
    let status = match call.resource().kind.as_str() {
        "TokenReview" => token(call, spec)?,
        "SelfSubjectReview" => json!({"userInfo": user_info(&call.user)}),
        "SelfSubjectAccessReview" => access(call, &call.user, spec),
        "SubjectAccessReview" | "LocalSubjectAccessReview" => access(call, &subject(spec), spec),
        "SelfSubjectRulesReview" => match spec["namespace"].text() {
            "" => return Err(Status::bad_request("no namespace on request")),
            namespace => call.server.authorizer.policy(&call.server.store).rules_review(&call.user, namespace),
        },
        _ => return Err(Status::method_not_allowed()),
    };
    review.set(&["status"], status);
    Ok(response::json(StatusCode::CREATED, &review))
}

pub(super) fn user_info(user: &User) -> Value {
    let mut info = json!({"username": user.name, "groups": user.groups});
    if !user.uid.is_empty() {
        info.set(&["uid"], user.uid.as_str());
    }
    if !user.extra.is_empty() {
        info.set(&["extra"], json!(user.extra));
    }
    info
}

fn token(call: &Call, spec: &Value) -> Result<Value> {
    let token = spec["token"]
        .as_str()
        .ok_or_else(|| Status::bad_request("token is required for TokenReview in authentication"))?;
    Ok(match call.server.authenticator.review(&call.server.store, token, &spec["audiences"].texts()) {
        Ok((user, audiences)) => json!({"authenticated": true, "user": user_info(&user), "audiences": audiences}),
        Err(error) => json!({"user": {}, "error": error.to_string()}),
    })
}

fn subject(spec: &Value) -> User {
    let extra = Deserialize::deserialize(&spec["extra"]).unwrap_or_default();
    User {
        name: spec["user"].text().to_owned(),
        uid: spec["uid"].text().to_owned(),
        groups: spec["groups"].texts(),
        extra,
    }
}

fn access(call: &Call, user: &User, spec: &Value) -> Value {
    let (resource, other) = (&spec["resourceAttributes"], &spec["nonResourceAttributes"]);
    let fields: FieldSelector = resource["fieldSelector"]["rawSelector"].text().parse().unwrap_or_default();
    let access = if other.is_object() {
        Access { verb: other["verb"].text(), path: Some(other["path"].text()), ..Access::default() }
    } else {
        Access {
            verb: resource["verb"].text(),
            group: resource["group"].text(),
            resource: resource["resource"].text(),
            subresource: resource["subresource"].text(),
            namespace: resource["namespace"].text(),
            name: resource["name"].text(),
            path: None,
            selected_node: fields.exactly("spec.nodeName"),
        }
    };
    match call.server.authorizer.decide(&call.server.store, user, &access) {
        Some(reason) if !reason.is_empty() => json!({"allowed": true, "reason": reason}),
        decision => json!({"allowed": decision.is_some()}),
    }
}
