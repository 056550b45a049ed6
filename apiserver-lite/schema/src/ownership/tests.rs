use serde_json::json;

use super::*;

fn writer(manager: &str) -> Writer<'_> {
    Writer { manager, subresource: "", separate_status: true, time: "2025-01-01T00:00:00Z" }
}

fn schema() -> Schema {
    Schema::builtin("v1", "Pod").unwrap()
}

fn pod(spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
}

fn try_apply(live: Option<&Value>, manager: &str, spec: Value, force: bool) -> Result<Value, PatchError> {
    let mut object = schema().apply(live, pod(spec), writer(manager), force)?;
    schema().normalize(&mut object).unwrap();
    Ok(object)
}

fn applied(live: Option<&Value>, manager: &str, spec: Value) -> Value {
    try_apply(live, manager, spec, false).unwrap()
}

fn updated(old: Option<&Value>, mut new: Value, writer: Writer) -> Value {
    schema().normalize(&mut new).unwrap();
    schema().track(old, &mut new, writer);
    new
}

fn owned(object: &Value) -> Value {
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries.map(|entry| (entry["manager"].as_str().unwrap(), entry["fieldsV1"].clone())).collect()
}

fn containers(names: &str) -> Value {
    json!({"containers": names.chars().map(|name| json!({"name": name, "resources": {}})).collect::<Value>()})
}

#[test]
fn an_applier_owns_what_it_states_with_keys_defaulted() {
    let live =
        applied(None, "a", json!({"containers": [{"name": "c", "args": ["x"], "ports": [{"containerPort": 80}]}]}));
    let ports = json!({r#"k:{"containerPort":80,"protocol":"TCP"}"#: {".": {}, "f:containerPort": {}}});
    let container = json!({".": {}, "f:name": {}, "f:args": {}, "f:ports": ports});
    assert_eq!(owned(&live), json!({"a": {"f:spec": {"f:containers": {r#"k:{"name":"c"}"#: container}}}}));
}

#[test]
fn a_creator_owns_the_lists_that_it_adds_but_not_those_that_every_object_has() {
    let live = updated(None, pod(json!({"containers": [{"name": "c"}], "volumes": [{"name": "v"}]})), writer("a"));
    let spec = &owned(&live)["a"]["f:spec"];
    assert_eq!(
        [spec, &spec["f:containers"], &spec["f:volumes"]].map(|set| set.get(".").is_some()),
        [false, false, true]
    );
}

#[test]
fn a_changed_value_conflicts_until_forced_and_an_equal_one_is_shared() {
    let live = applied(None, "first", json!({"hostname": "a", "subdomain": "s"}));
    let refusal = try_apply(Some(&live), "second", json!({"hostname": "b"}), false).unwrap_err();
    assert_eq!(refusal.to_string(), r#"Apply failed with 1 conflict: conflict with "first": .spec.hostname"#);

    let live = try_apply(Some(&live), "second", json!({"hostname": "b", "subdomain": "s"}), true).unwrap();
    let wanted =
        json!({"first": {"f:spec": {"f:subdomain": {}}}, "second": {"f:spec": {"f:hostname": {}, "f:subdomain": {}}}});
    assert_eq!(owned(&live), wanted);
}

#[test]
fn conflicts_name_list_items_and_the_version_of_an_updater() {
    let spec = |image| json!({"hostname": image, "containers": [{"name": "c", "image": image}]});
    let live = updated(None, pod(spec("one")), writer("editor"));
    let wanted = "Apply failed with 2 conflicts: conflicts with \"editor\" using v1:\n- .spec.containers[name=\"c\"].image\n- .spec.hostname";
    assert_eq!(try_apply(Some(&live), "a", spec("two"), false).unwrap_err().to_string(), wanted);
}

#[test]
fn what_is_left_out_goes_unless_another_owns_it() {
    let live = applied(None, "first", containers("abc"));
    let live = applied(Some(&live), "second", containers("b"));
    assert_eq!(applied(Some(&live), "first", containers("c"))["spec"], containers("bc"));
}

#[test]
fn applied_items_take_the_applied_order_and_others_keep_their_places() {
    let live = applied(None, "other", containers("axb"));
    for (config, wanted) in [("n", "axbn"), ("ba", "xba"), ("anb", "axnb"), ("na", "naxb")] {
        assert_eq!(applied(Some(&live), "a", containers(config))["spec"], containers(wanted), "{config}");
    }
}

#[test]
fn applying_again_later_changes_nothing() {
    let live = applied(Some(&applied(None, "a", containers("a"))), "b", containers("b"));
    let later = Writer { time: "2026-01-01T00:00:00Z", ..writer("a") };
    assert!(is_unchanged(&live, &schema().apply(Some(&live), pod(containers("a")), later, false).unwrap()));
    assert!(!is_unchanged(&live, &applied(Some(&live), "c", containers("a"))));
}

#[test]
fn an_update_takes_what_it_changes_within_its_door() {
    let live = applied(None, "a", json!({"hostname": "a", "subdomain": "s", "nodeName": "n"}));
    let mut new = pod(json!({"hostname": "b", "subdomain": "s"}));
    new["status"] = json!({"phase": "Running"});
    let wanted = json!({"a": {"f:spec": {"f:subdomain": {}}}, "b": {"f:spec": {"f:hostname": {}}}});
    assert_eq!(owned(&updated(Some(&live), new.clone(), writer("b"))), wanted);

    let by_status = owned(&updated(Some(&live), new, Writer { subresource: "status", ..writer("b") }));
    assert_eq!(by_status, json!({"a": owned(&live)["a"], "b": {"f:status": {"f:phase": {}}}}));
}

#[test]
fn a_cleared_record_stays_clear_until_the_next_apply() {
    let mut live = applied(None, "a", json!({"hostname": "a"}));
    let mut cleared = live.clone();
    cleared["metadata"]["managedFields"] = json!([{}]);
    live = updated(Some(&live), cleared, writer("b"));
    live = updated(Some(&live), pod(json!({"hostname": "b"})), writer("b"));
    assert_eq!(owned(&live), json!({}));
    assert!(
        try_apply(Some(&live), "a", json!({"hostname": "c"}), false)
            .unwrap_err()
            .to_string()
            .contains("before-first-apply")
    );
}

#[test]
fn old_updaters_are_folded_into_one() {
    let mut live = updated(None, pod(json!({"hostname": "a"})), writer("creator"));
    for round in 10..30 {
        let (name, time, mut new) = (format!("m{round}"), format!("2025-01-01T00:00:{round}Z"), live.clone());
        new["metadata"]["labels"][&name] = "x".into();
        live = updated(Some(&live), new, Writer { time: &time, ..writer(&name) });
    }
    assert_eq!(owned(&live).as_object().unwrap().len(), 10);
    assert_eq!(owned(&live)["ancient-changes"]["f:spec"], json!({"f:hostname": {}}));
}

#[test]
fn kubectl_takes_over_from_its_client_side_apply() {
    let mut created = pod(json!({"hostname": "a"}));
    created["metadata"]["annotations"] =
        json!({"kubectl.kubernetes.io/last-applied-configuration": created.to_string()});
    let live = updated(None, created, writer("kubectl-client-side-apply"));
    assert!(try_apply(Some(&live), "other", json!({"hostname": "b"}), false).is_err());
    let live = applied(Some(&live), "kubectl", json!({"hostname": "b"}));
    assert!(live.pointer(LAST_APPLIED).unwrap().as_str().unwrap().contains(r#""hostname":"b""#));
}

#[test]
fn a_configuration_that_cannot_be_owned_is_refused() {
    for (spec, cause) in [
        (containers("aa"), ".spec.containers: duplicate entries"),
        (json!({"hots": 1}), ".spec.hots: field not declared"),
    ] {
        let error = try_apply(None, "a", spec, false).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
