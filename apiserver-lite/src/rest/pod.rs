//! Binding a pod to a node, and evicting it within its disruption budget.

use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_conventions::Selector;
use keelson_resources::{admission::Operation, pod};
use serde::Deserialize;
use serde_json::Value;

use super::{Call, decode::Shape, delete, extensions};
use crate::{
    http::{
        body::Payload,
        response::{self, Response},
    },
    json::{self, Json},
    status::{self, Result, Status},
};

const BUDGETS: &str = "poddisruptionbudgets.policy";
/// Evictions that the budget's controller has yet to confirm; a bound on the size of the budget's status.
const MAX_UNCONFIRMED: usize = 2000;

fn created() -> Response {
    let mut status = status::success();
    status.set(&["code"], StatusCode::CREATED.as_u16());
    response::json(StatusCode::CREATED, &status)
}

pub(super) async fn bind(call: &Call, payload: &Payload) -> Result<Response> {
    let mut binding = call.decode(&Shape::builtin("v1", "Binding")?, payload)?;
    call.consult_extensions(extensions::Operation::Create, &mut binding).await?;
    let (name, bindings) = (binding.name(), keelson_resources::find("", "bindings").ok_or_else(Status::no_such_path)?);
    let errors = bindings.validate_create(&binding);
    if !errors.is_empty() {
        return Err(Status::invalid_fields(bindings, name, errors));
    }
    let bind = |pod: &mut Value| {
        pod::bind(pod, &binding, Timestamp::now()).map_err(|why| Status::conflict(call.resource(), name, why))
    };
    if call.dry_run {
        bind(&mut call.server.find("pods", &call.namespace, name)?.value())?;
    } else {
        call.server.edit("pods", &call.namespace, name, &bind).await?;
    }
    Ok(created())
}

pub(super) async fn evict(call: &Call, payload: &Payload) -> Result<Response> {
    let (mut eviction, duplicates) = payload.decode()?;
    // Upstream still takes this version's body, which has the same fields.
    if eviction["apiVersion"] == "policy/v1beta1" {
        eviction.set(&["apiVersion"], "policy/v1");
    }
    let mut eviction = call.normalize(&Shape::builtin("policy/v1", "Eviction")?, eviction, &duplicates)?;
    call.consult_extensions(extensions::Operation::Create, &mut eviction).await?;
    let mut options = delete::Options::from_value(eviction["deleteOptions"].clone())?;
    let pod = call.current()?.value();
    call.check_preconditions(&options.preconditions, &pod)?;
    call.admit(&call.admission(Operation::Create, &call.name, None), Some(&eviction))?;
    if let Some(mut budget) = budget_of(call, &pod)? {
        let name = budget.name().to_owned();
        let spend = |budget: &mut Value| spend(budget, &pod, Timestamp::now());
        if options.is_dry_run(call) {
            spend(&mut budget)?;
        } else {
            call.server.edit(BUDGETS, &call.namespace, &name, &spend).await?;
        }
    }
    // The budget was asked about this pod, not about a later one of the same name.
    options.preconditions.set(&["uid"], pod.uid());
    call.delete(&call.name, &options, pod::mark_evicted).await?;
    Ok(created())
}

/// The budget that has a say. None has for a pod that does not run or is already on its way out.
fn budget_of(call: &Call, pod: &Value) -> Result<Option<Value>> {
    if matches!(pod["status"]["phase"].text(), "Pending" | "Succeeded" | "Failed") || pod.is_being_deleted() {
        return Ok(None);
    }
    let covers = |budget: &Value| {
        let selector = Option::<LabelSelector>::deserialize(&budget["spec"]["selector"]).ok().flatten();
        let selector = selector.and_then(|selector| Selector::try_from(&selector).ok());
        selector.is_some_and(|selector| selector.matches_with(|key| pod["metadata"]["labels"][key].as_str()))
    };
    let budgets = call.server.store.snapshot(BUDGETS);
    let mut covering = budgets.iter(&call.namespace).map(|budget| budget.value()).filter(covers);
    match (covering.next(), covering.next()) {
        (budget, None) => Ok(budget),
        _ => {
            let message =
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
            Err(Status::new(StatusCode::INTERNAL_SERVER_ERROR, "", message))
        }
    }
}

/// Takes one disruption from the budget, unless the pod's going costs it nothing.
fn spend(budget: &mut Value, pod: &Value, now: Timestamp) -> Result<()> {
    let count = |field: &str| budget["status"][field].as_i64().unwrap_or(0);
    let (allowed, healthy, desired) = (count("disruptionsAllowed"), count("currentHealthy"), count("desiredHealthy"));
    let ready = pod["status"]["conditions"]
        .items()
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
    if !ready && (budget["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow" || (healthy >= desired && desired > 0))
    {
        return Ok(());
    }
    let refuse = |why: String| {
        let status = Status::too_many_requests("Cannot evict pod as it would violate the pod's disruption budget.");
        status.cause("DisruptionBudget", format!("The disruption budget {} {why}", budget.name()), "")
    };
    let unconfirmed = budget["status"]["disruptedPods"].as_object().map_or(0, serde_json::Map::len);
    if count("observedGeneration") < budget["metadata"]["generation"].as_i64().unwrap_or(0)
        || unconfirmed > MAX_UNCONFIRMED
    {
        return Err(refuse("is still being processed by the server.".into()).retry_after(10));
    }
    if allowed <= 0 {
        return Err(refuse(format!("needs {desired} healthy pods and has {healthy} currently")));
    }
    budget.set(&["status", "disruptionsAllowed"], allowed - 1);
    budget.set(&["status", "disruptedPods", pod.name()], json::timestamp(now));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(ready: &str) -> Value {
        json!({"metadata": {"name": "p"}, "status": {"conditions": [{"type": "Ready", "status": ready}]}})
    }

    #[test]
    fn a_budget_is_spent_once_and_then_spares_only_ready_pods() {
        let status =
            json!({"observedGeneration": 1, "disruptionsAllowed": 1, "currentHealthy": 2, "desiredHealthy": 1});
        let mut budget = json!({"metadata": {"name": "b", "generation": 1}, "status": status});
        spend(&mut budget, &pod("True"), Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(budget["status"]["disruptedPods"], json!({"p": "1970-01-01T00:00:00Z"}));
        assert_eq!(spend(&mut budget, &pod("True"), Timestamp::UNIX_EPOCH).unwrap_err().code(), 429);
        spend(&mut budget, &pod("False"), Timestamp::UNIX_EPOCH).unwrap();
    }

    #[test]
    fn a_budget_with_a_stale_status_allows_nothing() {
        let mut budget =
            json!({"metadata": {"generation": 2}, "status": {"observedGeneration": 1, "disruptionsAllowed": 5}});
        assert_eq!(spend(&mut budget, &pod("True"), Timestamp::UNIX_EPOCH).unwrap_err().retry_seconds(), Some(10));
    }
}
