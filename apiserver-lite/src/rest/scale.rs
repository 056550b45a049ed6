//! The scale subresource: an update of the parent that speaks of replicas only.

use http::StatusCode;
use serde_json::{Value, json};

use super::{
    Call,
    decode::Shape,
    patch::{self, Method, Patch},
};
use crate::{
    http::{
        body::Payload,
        response::{self, Response},
    },
    status::{Result, Status, violation},
    store::Object,
};

fn shape() -> Result<Shape> {
    Shape::builtin("autoscaling/v1", "Scale")
}

pub(super) fn respond(call: &Call, parent: &Object) -> Response {
    response::json(StatusCode::OK, &call.resource().scale(&call.kind.value(parent)))
}

pub(super) async fn replace(call: &Call, payload: &Payload) -> Result<Response> {
    let scale = call.decode(&shape()?, payload)?;
    update(call, &|old| tracked(call, old, &scale)).await
}

pub(super) async fn patch(call: &Call, payload: &Payload) -> Result<Response> {
    let (Patch { method, body, duplicates }, shape) = (Patch::decode(call, payload)?, shape()?);
    let change = |old: &Value| match method {
        Method::Patch(kind) => {
            let patched = shape.schema.patch(kind, call.resource().scale(old), body.clone())?;
            tracked(call, old, &call.normalize(&shape, patched, &duplicates)?)
        }
        Method::Apply { force } => {
            let scale = call.normalize(&shape, body.clone(), &duplicates)?;
            let mut config =
                json!({"apiVersion": old["apiVersion"], "kind": old["kind"], "metadata": {"name": call.name}});
            if !body["spec"]["replicas"].is_null() {
                config = scaled(call, config, &scale)?;
            }
            call.complete(patch::apply(call, Some(old), config, force)?, &[])
        }
    };
    update(call, &change).await
}

async fn update(call: &Call, change: &(dyn Fn(&Value) -> Result<Value> + Sync)) -> Result<Response> {
    let written = call.update(false, &|old| change(old.ok_or_else(|| call.not_found(&call.name))?)).await?;
    Ok(respond(call, &*call.served(written.object).await?))
}

fn tracked(call: &Call, old: &Value, scale: &Value) -> Result<Value> {
    let mut new = scaled(call, old.clone(), scale)?;
    call.track(Some(old), &mut new)?;
    Ok(new)
}

/// The parent with the scale's replicas, and with its preconditions.
pub(super) fn scaled(call: &Call, mut parent: Value, scale: &Value) -> Result<Value> {
    let invalid = |errors: Vec<_>| {
        Status::invalid("autoscaling", "Scale", &call.name, errors.into_iter().map(violation).collect())
    };
    call.resource().set_scale(&mut parent, scale).map_err(invalid)?;
    Ok(parent)
}
