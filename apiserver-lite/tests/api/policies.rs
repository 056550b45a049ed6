//! ValidatingAdmissionPolicies.

use serde_json::{Value, json};

use crate::{
    audit::{self, EVERYTHING},
    custom::DEFINITIONS,
    harness::{CONFIG_MAPS, Client, Cluster, Files, example, named, text},
};

const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

fn rule(resource: &str) -> Value {
    json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]})
}

fn object(defaults: Value, more: Value) -> Value {
    let mut spec = defaults;
    spec.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    json!({"metadata": {"name": "test"}, "spec": spec})
}

/// Unless told otherwise, it refuses every write of a Secret.
fn policy(more: Value) -> Value {
    object(
        json!({"matchConstraints": {"resourceRules": [rule("secrets")]}, "validations": [{"expression": "false"}]}),
        more,
    )
}

fn binding(more: Value) -> Value {
    object(json!({"policyName": "test", "validationActions": ["Deny"]}), more)
}

/// Replaces the policy and its binding.
async fn install(admin: &Client, policy_spec: Value, binding_spec: Value) {
    for (collection, object) in [(POLICIES, policy(policy_spec)), (BINDINGS, binding(binding_spec))] {
        admin.delete(&format!("{collection}/test")).await;
        admin.post(collection, object).await.ok();
    }
}

async fn grant(admin: &Client, user: &str, verb: &str, resource: &str) {
    const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
    let name = format!("{user}-{verb}-{resource}");
    let rules = [json!({"verbs": [verb], "apiGroups": ["*"], "resources": [resource]})];
    admin.post(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": name}, "rules": rules})).await.ok();
    let (role, subject) = (json!({"kind": "ClusterRole", "name": name}), json!({"kind": "User", "name": user}));
    let binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": [subject]});
    admin.post(&format!("{RBAC}/clusterrolebindings"), binding).await.ok();
}

#[tokio::test]
async fn the_example_caps_replicas_by_its_parameters_in_the_namespace_that_it_is_bound_to() {
    let (_cluster, admin) = Cluster::start(&[]);
    let [limit, policy, binding] = example("admission-policy.yaml");
    let create = async |namespace: &str, replicas: u32| {
        let labels = json!({"app": "web"});
        let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "image"}]}});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod});
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments");
        admin.post(&path, json!({"metadata": {"name": format!("web-{replicas}")}, "spec": spec})).await
    };
    admin.post(POLICIES, policy).await.ok();
    create("default", 9).await.ok();
    admin.post(BINDINGS, binding).await.ok();
    create("default", 1).await.refused(422, "failed to configure binding: no params found");
    admin.post(CONFIG_MAPS, limit).await.ok();
    create("default", 5).await.ok();
    create("kube-system", 6).await.ok();

    let why = "ValidatingAdmissionPolicy 'replica-limit' with binding 'replica-limit' denied request: at most 5 replicas in default";
    let refusal = create("default", 6).await.refused(403, &format!(r#"deployments.apps "web-6" is forbidden: {why}"#));
    assert_eq!((text(&refusal["reason"]), &refusal["details"]["causes"]), ("Forbidden", &json!([{"message": why}])));
    let scale = "/apis/apps/v1/namespaces/default/deployments/web-5/scale";
    admin.merge(scale, json!({"spec": {"replicas": 6}})).await.refused(403, why);
    admin.merge(&format!("{CONFIG_MAPS}/replica-limit"), json!({"data": {"most": "6"}})).await.ok();
    admin.merge(scale, json!({"spec": {"replicas": 6}})).await.ok();
}

#[tokio::test]
async fn a_request_must_match_both_the_policy_and_its_binding() {
    let (_cluster, admin) = Cluster::start(&[]);
    let mut by_name = rule("secrets");
    by_name["resourceNames"] = json!(["a"]);
    let only_a = [("a", 422), ("b", 201)];
    for (policy, binding, expected) in [
        (json!({"matchConstraints": {"resourceRules": [by_name]}}), Value::Null, only_a),
        (json!({"matchConditions": [{"name": "a", "expression": "request.name == 'a'"}]}), Value::Null, only_a),
        (Value::Null, json!({"matchResources": {"objectSelector": {"matchLabels": {"name": "a"}}}}), only_a),
        (Value::Null, json!({"matchResources": {"excludeResourceRules": [by_name]}}), [("a", 201), ("b", 422)]),
        (Value::Null, json!({"matchResources": {"resourceRules": [rule("pods")]}}), [("a", 201), ("b", 201)]),
        (Value::Null, json!({"policyName": "absent"}), [("a", 201), ("b", 201)]),
    ] {
        install(&admin, policy.clone(), binding.clone()).await;
        for (name, code) in expected {
            let secret = json!({"metadata": {"name": name, "labels": {"name": name}}});
            assert_eq!(admin.post(&format!("{SECRETS}?dryRun=All"), secret).await.code, code, "{policy} {binding}");
        }
    }
}

#[tokio::test]
async fn a_policy_that_refuses_everything_can_still_be_removed() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.post(SECRETS, named("s")).await.ok();
    install(&admin, json!({"matchConstraints": {"resourceRules": [rule("*/*")]}}), Value::Null).await;
    admin.delete(&format!("{SECRETS}/s")).await.refused(422, "failed expression: false");
    assert_eq!(admin.whoami().await["username"], "admin");
    admin.delete(&format!("{BINDINGS}/test")).await.ok();
    admin.delete(&format!("{SECRETS}/s")).await.ok();
}

#[tokio::test]
async fn a_binding_may_only_warn_and_audit() {
    let files = Files::new();
    let (_cluster, admin) = audit::start(&files, EVERYTHING, &[]);
    let spec = json!({
        "validations": [{"expression": "true"}, {"expression": "false", "message": "not so"}],
        "auditAnnotations": [{"key": "by", "valueExpression": "request.userInfo.username"}],
    });
    install(&admin, spec, json!({"validationActions": ["Warn", "Audit"]})).await;
    let created = admin.post(SECRETS, named("s")).await;
    let warning = r#"299 - "Validation failed for ValidatingAdmissionPolicy 'test' with binding 'test': not so""#;
    assert_eq!((created.code, created.headers["warning"].to_str().unwrap()), (201, warning));

    let annotations = audit::events(&files).pop().unwrap()["annotations"].take();
    let failures: Value = text(&annotations["validation.policy.admission.k8s.io/validation_failure"]).parse().unwrap();
    let failure = json!({
        "message": "not so", "policy": "test", "binding": "test", "expressionIndex": 1,
        "validationActions": ["Warn", "Audit"],
    });
    assert_eq!((failures, text(&annotations["test/by"])), (json!([failure]), "admin"));
}

#[tokio::test]
async fn each_selected_parameter_must_agree_and_an_unknown_kind_is_for_the_failure_policy() {
    let (_cluster, admin) = Cluster::start(&[]);
    let spec = |failure_policy: &str| {
        json!({
            "paramKind": {"apiVersion": "example.com/v1", "kind": "Ban"}, "failurePolicy": failure_policy,
            "validations": [{"expression": "object.metadata.name != params.metadata.name"}],
        })
    };
    let active =
        json!({"paramRef": {"selector": {"matchLabels": {"active": "yes"}}, "parameterNotFoundAction": "Allow"}});
    let create = async |name| admin.post(&format!("{SECRETS}?dryRun=All"), named(name)).await;
    install(&admin, spec("Ignore"), active.clone()).await;
    create("a").await.ok();
    install(&admin, spec("Fail"), active).await;
    create("a").await.refused(422, "'test' denied request: failed to configure policy: failed to find resource");

    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "Ban", "plural": "bans"});
    let definition = json!({"group": "example.com", "scope": "Cluster", "names": names, "versions": [version]});
    admin.post(DEFINITIONS, json!({"metadata": {"name": "bans.example.com"}, "spec": definition})).await.ok();
    create("a").await.ok();
    for (name, active) in [("a", "yes"), ("b", "yes"), ("c", "no")] {
        let metadata = json!({"name": name, "labels": {"active": active}});
        let ban = json!({"apiVersion": "example.com/v1", "kind": "Ban", "metadata": metadata});
        admin.post("/apis/example.com/v1/bans", ban).await.ok();
    }
    assert_eq!([create("a").await.code, create("b").await.code, create("c").await.code], [422, 422, 201]);
}

#[tokio::test]
async fn an_expression_can_ask_the_authorizer() {
    let (_cluster, admin) = Cluster::start(&[]);
    let variable = json!({"name": "may", "expression": "authorizer.requestResource.check('approve').allowed()"});
    install(&admin, json!({"variables": [variable], "validations": [{"expression": "variables.may"}]}), Value::Null)
        .await;
    let bob = admin.with("impersonate-user", "bob");
    grant(&admin, "bob", "create", "secrets").await;
    bob.post(SECRETS, named("s")).await.refused(422, "failed expression: variables.may");
    grant(&admin, "bob", "approve", "secrets").await;
    bob.post(SECRETS, named("s")).await.ok();
}

#[tokio::test]
async fn nobody_gives_a_policy_parameters_that_they_may_not_read() {
    let (_cluster, admin) = Cluster::start(&[]);
    let bob = admin.with("impersonate-user", "bob");
    grant(&admin, "bob", "create", "*").await;
    let policy = policy(json!({"paramKind": {"apiVersion": "v1", "kind": "Secret"}}));
    let binding = binding(json!({"paramRef": {"name": "s", "parameterNotFoundAction": "Allow"}}));
    bob.post(POLICIES, policy.clone()).await.refused(403, r#"must have "get" permission"#);
    grant(&admin, "bob", "get", "secrets").await;
    bob.post(BINDINGS, binding.clone()).await.refused(403, r#"must have "get" permission"#);
    bob.post(POLICIES, policy).await.ok();
    bob.post(BINDINGS, binding).await.ok();
}

#[tokio::test]
async fn a_faulty_policy_or_binding_is_refused_with_the_field() {
    let (_cluster, admin) = Cluster::start(&[]);
    for (collection, object, cause) in [
        (POLICIES, policy(json!({"matchConstraints": {}})), "spec.matchConstraints.resourceRules: Required"),
        (POLICIES, policy(json!({"validations": []})), "spec.validations: Required"),
        (POLICIES, policy(json!({"validations": [{"expression": "1 +"}]})), "compilation failed"),
        (POLICIES, policy(json!({"variables": [{"name": "a.b", "expression": "1"}]})), "valid CEL identifier"),
        (POLICIES, policy(json!({"matchConditions": [{"name": "a", "expression": "variables.a"}]})), "'variables'"),
        (POLICIES, policy(json!({"validations": [{"expression": "has(variables.a)"}]})), "undefined field 'a'"),
        (POLICIES, policy(json!({"variables": [{"name": "a", "expression": "variables.a"}]})), "undefined field 'a'"),
        (POLICIES, policy(json!({"auditAnnotations": [{"key": "a/b", "valueExpression": "''"}]})), "[0].key: Invalid"),
        (BINDINGS, binding(json!({"validationActions": ["Deny", "Warn"]})), "both Deny and Warn"),
        (BINDINGS, binding(json!({"paramRef": {"parameterNotFoundAction": "Deny"}})), "one of name or selector"),
    ] {
        admin.post(collection, object).await.refused(422, cause);
    }
}
