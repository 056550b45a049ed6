//! TokenRequest: a service account's token, bound to a pod, a secret or a node if asked.

use http::StatusCode;
use jiff::Timestamp;
use keelson_resources::{FieldError, admission::Operation};
use serde_json::{Value, json};

use super::{Call, decode::Shape, extensions};
use crate::{
    authn::service_account::{Binding, Reference},
    http::{
        body::Payload,
        response::{self, Response},
    },
    json::{self, Json},
    status::{Result, Status, violation},
};

const DEFAULT_SECONDS: i64 = 3600;
/// The lifetime that marks the token which admission mounts into every pod. The kubelet is told to renew it by then,
/// but many programs read it only once, so it stays good for a year or for as long as its pod exists.
const MOUNTED_SECONDS: i64 = 3607;
const EXTENDED_SECONDS: i64 = 365 * 24 * 3600;

pub(super) async fn request(call: &Call, payload: &Payload) -> Result<Response> {
    let mut request = call.decode(&Shape::builtin("authentication.k8s.io/v1", "TokenRequest")?, payload)?;
    let (issuer, account) = (&call.server.authenticator.issuer, call.current()?.value());
    call.check_precondition("UID", request.uid(), account.uid())?;
    call.consult_extensions(extensions::Operation::Create, &mut request).await?;
    let seconds = lifetime(call, &request)?;
    call.admit(&call.admission(Operation::Create, &call.name, None), Some(&request))?;

    let mut audiences: Vec<_> =
        request["spec"]["audiences"].items().iter().map(|audience| audience.text().to_owned()).collect();
    if audiences.is_empty() {
        audiences.push(issuer.url.clone());
    }
    let binding = binding(call, &account, &request["spec"]["boundObjectRef"])?;
    let now = Timestamp::now();
    let expires = Timestamp::from_second(now.as_second() + seconds).map_err(Status::internal)?;
    let is_mounted = seconds == MOUNTED_SECONDS && binding.pod.is_some() && audiences == [issuer.url.as_str()];
    let valid_until = now.as_second() + if is_mounted { EXTENDED_SECONDS } else { seconds };
    let token = issuer.issue(binding, audiences.clone(), now.as_second(), valid_until).map_err(Status::internal)?;
    request.set(&["metadata", "creationTimestamp"], json::timestamp(now));
    request.set(&["spec", "audiences"], audiences);
    request.set(&["spec", "expirationSeconds"], seconds);
    let token = if call.dry_run { "" } else { &token };
    request.set(&["status"], json!({"token": token, "expirationTimestamp": json::timestamp(expires)}));
    Ok(response::json(StatusCode::CREATED, &request))
}

fn lifetime(call: &Call, request: &Value) -> Result<i64> {
    let seconds = request["spec"]["expirationSeconds"].as_i64().unwrap_or(DEFAULT_SECONDS);
    let why = match seconds {
        ..600 => "may not specify a duration less than 10 minutes",
        600..=0x1_0000_0000 => return Ok(seconds),
        _ => "may not specify a duration larger than 2^32 seconds",
    };
    let error = violation(FieldError::invalid("spec.expirationSeconds", seconds, why));
    Err(Status::invalid("authentication.k8s.io", "TokenRequest", &call.name, vec![error]))
}

fn reference(object: &Value) -> Reference {
    Reference { name: object.name().to_owned(), uid: object.uid().to_owned() }
}

fn binding(call: &Call, account: &Value, bound: &Value) -> Result<Binding> {
    let find = |collection, namespace| {
        let object = call.server.find(collection, namespace, bound["name"].text())?.value();
        call.check_precondition("UID", bound["uid"].text(), object.uid())?;
        Ok::<_, Status>(object)
    };
    let namespace = &call.namespace;
    let mut binding = Binding {
        namespace: namespace.clone(),
        serviceaccount: reference(account),
        pod: None,
        secret: None,
        node: None,
    };
    match bound["kind"].text() {
        _ if bound.is_null() => {}
        "Pod" => {
            let pod = find("pods", namespace)?;
            if pod["spec"]["serviceAccountName"] != *call.name {
                let name = &call.name;
                let message = format!(
                    "cannot bind token for serviceaccount {name:?} to pod running with different serviceaccount name."
                );
                return Err(Status::bad_request(message));
            }
            binding.pod = Some(reference(&pod));
            binding.node =
                pod["spec"]["nodeName"].as_str().map(|name| match call.server.store.get("nodes", "", name) {
                    Some(node) => reference(&node.value()),
                    None => Reference { name: name.to_owned(), uid: String::new() },
                });
        }
        "Secret" => binding.secret = Some(reference(&find("secrets", namespace)?)),
        "Node" => binding.node = Some(reference(&find("nodes", "")?)),
        other => return Err(Status::bad_request(format!("cannot bind token to object of kind {other:?}"))),
    }
    Ok(binding)
}
