//! Admission webhooks.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    harness::{Authority, CONFIG_MAPS, Client, Cluster, Files, PODS, example, named, text},
    peer::{Peer, Reply, Seen, review},
};

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
pub(crate) const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// The path says what to do.
fn answer(seen: &Seen) -> Reply {
    let patch = |operation: Value| {
        let patch = BASE64_STANDARD.encode(json!([operation]).to_string());
        review(seen, json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}))
    };
    let add = |path: &str, value: Value| patch(json!({"op": "add", "path": path, "value": value}));
    let object = &seen.body["request"]["object"];
    match seen.head.uri.path() {
        "/mutate" => add("/metadata/labels", json!({"owner": "nobody"})),
        "/validate" if object["data"]["password"].is_null() => {
            review(seen, json!({"allowed": true, "warnings": ["looked at"]}))
        }
        "/validate" | "/deny" => {
            review(seen, json!({"allowed": false, "status": {"code": 403, "message": "not here"}}))
        }
        "/sidecar" => add("/spec/containers/-", json!({"name": "sidecar", "image": "image", "unknown": 1})),
        "/cap" => add("/spec/replicas", 3.into()),
        "/move" => add("/metadata/namespace", "kube-system".into()),
        "/misfit" => patch(json!({"op": "remove", "path": "/absent/field"})),
        "/hang" => None,
        "/crash" => Some((500, "out of order".into())),
        "/nonsense" => Some((200, json!({"response": {"uid": "another", "allowed": true}}))),
        _ => review(seen, json!({"allowed": true})),
    }
}

/// A webhook named after its path, for every operation on a resource of any version.
pub(crate) fn hook(peer: &Peer, path: &str, resource: &str, more: Value) -> Value {
    let mut hook = json!({
        "name": format!("{path}.example.com"),
        "clientConfig": {"url": peer.url(&format!("/{path}")), "caBundle": peer.bundle()},
        "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]}],
        "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    hook.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    hook
}

/// Replaces the webhooks of one sort.
pub(crate) async fn install(admin: &Client, sort: &str, hooks: &[Value]) {
    admin.delete(&format!("{sort}/test")).await;
    admin.post(sort, json!({"metadata": {"name": "test"}, "webhooks": hooks})).await.ok();
}

#[tokio::test]
async fn the_example_mutates_warns_and_refuses_in_the_namespaces_that_it_selects() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    let [_, mutating, validating] = example("admission-webhooks.yaml");
    for (sort, mut configuration) in [(MUTATING, mutating), (VALIDATING, validating)] {
        peer.stand_behind(&admin, &mut configuration["webhooks"][0]["clientConfig"]).await;
        configuration["webhooks"][0]["timeoutSeconds"] = 30.into();
        admin.post(sort, configuration).await.ok();
    }
    let secret = json!({"metadata": {"generateName": "c-"}, "data": {"password": "x"}});
    admin.post(CONFIG_MAPS, secret.clone()).await.ok();
    assert!(peer.seen().is_empty());

    admin
        .merge("/api/v1/namespaces/default", json!({"metadata": {"labels": {"example.com/reviewed": "true"}}}))
        .await
        .ok();
    let created = admin.post(&format!("{CONFIG_MAPS}?dryRun=All"), json!({"metadata": {"generateName": "c-"}})).await;
    assert_eq!(created.headers["warning"], "299 - \"looked at\"");
    let (created, seen) = (created.ok(), peer.seen());
    assert_eq!(created["metadata"]["labels"]["owner"], "nobody");
    let [first, second] = [&seen[0].body["request"], &seen[1].body["request"]];
    assert_eq!((&first["name"], &second["name"]), (&Value::Null, &created["metadata"]["name"]));
    assert_eq!((&second["object"], &second["dryRun"]), (&created, &json!(true)));
    assert_eq!(second["options"], json!({"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions", "dryRun": ["All"]}));
    assert_eq!((text(&second["userInfo"]["username"]), seen[1].head.uri.query()), ("admin", Some("timeout=30s")));

    admin
        .post(CONFIG_MAPS, secret.clone())
        .await
        .refused(403, r#"admission webhook "policy.example.com" denied the request: not here"#);
    let exempt = admin.with("impersonate-user", "system:someone").with("impersonate-group", "system:masters");
    exempt.post(CONFIG_MAPS, secret).await.ok();
}

#[tokio::test]
async fn what_a_webhook_adds_gets_defaults_and_is_shown_to_those_that_ask() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    let again = json!({"reinvocationPolicy": "IfNeeded"});
    let hooks = [("again", again), ("once", Value::Null), ("sidecar", Value::Null)];
    install(&admin, MUTATING, &hooks.map(|(path, more)| hook(&peer, path, "pods", more))).await;
    let pod = admin.create_pod("p", "node", json!({})).await;
    assert_eq!(peer.paths(), ["/again", "/once", "/sidecar", "/again"]);
    let sidecar = &pod["spec"]["containers"][1];
    assert_eq!((text(&sidecar["imagePullPolicy"]), &sidecar["unknown"]), ("Always", &Value::Null));
    assert_eq!(sidecar["volumeMounts"], pod["spec"]["containers"][0]["volumeMounts"], "it has the account's token");
}

#[tokio::test]
async fn deletions_connections_and_subresources_are_admitted_as_what_they_are() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    let (pod, controllers) =
        (admin.create_pod("p", "node", json!({})).await, "/api/v1/namespaces/default/replicationcontrollers");
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    admin.post(controllers, json!({"metadata": {"name": "r"}, "spec": {"template": template}})).await.ok();
    install(&admin, MUTATING, &[hook(&peer, "cap", "*/scale", Value::Null)]).await;
    let scale = admin.merge(&format!("{controllers}/r/scale"), json!({"spec": {"replicas": 9}})).await.ok();
    assert_eq!(scale["spec"]["replicas"], 3);

    install(&admin, VALIDATING, &[hook(&peer, "deny", "*/*", Value::Null)]).await;
    admin.delete(&format!("{PODS}/p?gracePeriodSeconds=1")).await.refused(403, "not here");
    admin.delete(PODS).await.refused(403, "not here");
    admin.get(&format!("{PODS}/p/exec?command=sh&stdin=true")).await.refused(403, "not here");
    admin.post(&format!("{PODS}/p/eviction"), named("p")).await.refused(403, "not here");
    let requests: Vec<_> = peer.seen().into_iter().map(|seen| seen.body["request"].clone()).collect();
    let summary = |request: &Value| format!("{} {}", text(&request["operation"]), text(&request["kind"]["kind"]));
    let expected = ["UPDATE Scale", "DELETE Pod", "DELETE Pod", "CONNECT PodExecOptions", "CREATE Eviction"];
    assert_eq!(requests.iter().map(summary).collect::<Vec<_>>(), expected);
    assert_eq!((&requests[1]["oldObject"], &requests[1]["options"]["gracePeriodSeconds"]), (&pod, &json!(1)));
    assert_eq!(requests[3]["object"]["command"], json!(["sh"]));
    admin.delete(&format!("{VALIDATING}/test")).await.ok();
}

#[tokio::test]
async fn a_request_through_another_group_is_shown_in_the_form_that_the_webhook_knows() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    let rules = json!([{"operations": ["CREATE"], "apiGroups": ["events.k8s.io"], "apiVersions": ["v1"], "resources": ["events"]}]);
    let exact = hook(&peer, "deny", "", json!({"rules": rules, "matchPolicy": "Exact"}));
    install(&admin, MUTATING, &[exact, hook(&peer, "mutate", "", json!({"rules": rules}))]).await;
    let event = json!({"metadata": {"name": "e"}, "message": "hello", "involvedObject": {"namespace": "default"}});
    let event = admin.post("/api/v1/namespaces/default/events", event).await.ok();
    assert_eq!((text(&event["message"]), text(&event["metadata"]["labels"]["owner"])), ("hello", "nobody"));
    let request = peer.seen()[0].body["request"].clone();
    let shown = [&request["kind"]["group"], &request["requestKind"]["group"], &request["object"]["note"]];
    assert_eq!(shown.map(text), ["events.k8s.io", "", "hello"]);
}

#[tokio::test]
async fn a_webhook_that_is_down_slow_or_wrong_fails_by_name_unless_it_may_be_ignored() {
    let ((_cluster, admin), peer, mut gone) = (Cluster::start(&[]), Peer::start(answer), Peer::start(answer));
    gone.stop().await;
    let reached = |url: String, bundle: String| json!({"clientConfig": {"url": url, "caBundle": bundle}});
    let stranger = BASE64_STANDARD.encode(Authority::new().pem());
    let create = async || admin.post(CONFIG_MAPS, json!({"metadata": {"generateName": "c-"}})).await;
    for (path, more, cause) in [
        ("down", reached(gone.url("/"), gone.bundle()), "refused"),
        ("stranger", reached(peer.url("/"), stranger), "certificate"),
        ("unreadable", reached(peer.url("/"), "bm9uZQ==".into()), "no PEM certificate"),
        (
            "absent",
            json!({"clientConfig": {"service": {"namespace": "default", "name": "absent"}, "caBundle": peer.bundle()}}),
            r#"service "absent" not found"#,
        ),
        ("hang", json!({"timeoutSeconds": 1}), "deadline exceeded"),
        ("crash", Value::Null, "out of order"),
        ("nonsense", Value::Null, "expected response.uid"),
    ] {
        let mut hook = hook(&peer, path, "configmaps", more);
        install(&admin, VALIDATING, std::slice::from_ref(&hook)).await;
        let status = create().await.refused(500, &format!("failed calling webhook \"{path}.example.com\""));
        assert!(text(&status["message"]).contains(cause), "{status}");
        hook["failurePolicy"] = "Ignore".into();
        install(&admin, VALIDATING, &[hook]).await;
        create().await.ok();
    }
    for (path, cause) in [("move", "does not match the namespace"), ("misfit", "/absent/field")] {
        install(&admin, MUTATING, &[hook(&peer, path, "configmaps", json!({"failurePolicy": "Ignore"}))]).await;
        create().await.refused(500, cause);
    }
}

#[tokio::test]
async fn a_request_that_waits_for_a_webhook_keeps_no_other_out() {
    let ((cluster, admin), peer) = (Cluster::start(&["--max-mutating-requests-inflight=1"]), Peer::start(answer));
    install(&admin, VALIDATING, &[hook(&peer, "hang", "configmaps", json!({"timeoutSeconds": 30}))]).await;
    let waiting = tokio::spawn(async move { admin.post(CONFIG_MAPS, named("c")).await.code });
    peer.called().await;
    cluster.bearer("ann").post("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await.ok();
    assert!(!waiting.is_finished());
}

#[tokio::test]
async fn a_match_condition_may_ask_the_authorizer() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    for (expression, holds) in [
        ("authorizer.group('apps').resource('deployments').namespace('a').name('b').check('break').allowed()", true),
        ("authorizer.requestResource.check('get').allowed() && !authorizer.path('/a').check('get').errored()", true),
        ("authorizer.serviceAccount('a', 'b').path('/openid/v1/jwks').check('delete').allowed()", false),
        ("!authorizer.serviceAccount('a', 'b').group('').resource('secrets').check('list').allowed()", true),
    ] {
        let conditions = json!({"matchConditions": [{"name": "a", "expression": expression}]});
        install(&admin, VALIDATING, &[hook(&peer, "allow", "configmaps", conditions)]).await;
        admin.post(CONFIG_MAPS, json!({"metadata": {"generateName": "c-"}})).await.ok();
        assert_eq!(peer.seen().len(), usize::from(holds), "{expression}");
    }
}

#[tokio::test]
async fn a_webhook_is_shown_the_credentials_for_its_host_and_phase() {
    let (files, peer, (certificate, key)) =
        (Files::new(), Peer::start(answer), Authority::new().issue("api", "servers"));
    files.write("client.pem", certificate.pem() + &key.serialize_pem());
    let own = json!({"client-certificate": "client.pem", "client-key": "client.pem", "token": "ours"});
    let users =
        json!([{"name": "*", "user": {"token": "other"}}, {"name": format!("127.0.0.1:{}", peer.port), "user": own}]);
    files.write("kubeconfig", json!({"users": users}).to_string());
    let [mut configuration] = example("apiserver/admission.yaml");
    configuration["plugins"][0]["configuration"]["kubeConfigFile"] = json!(files.path("kubeconfig"));
    let (_cluster, admin) = Cluster::start(&[&files.flag("admission-control-config-file", configuration.to_string())]);
    for sort in [MUTATING, VALIDATING] {
        install(&admin, sort, &[hook(&peer, "allow", "configmaps", Value::Null)]).await;
    }
    admin.post(CONFIG_MAPS, named("c")).await.ok();
    let [mutating, validating] = &peer.seen()[..] else { panic!() };
    assert!(mutating.certificate.is_none() && !mutating.head.headers.contains_key("authorization"));
    assert_eq!(validating.certificate.as_ref(), Some(certificate.der()));
    assert_eq!(validating.head.headers["authorization"], "Bearer ours");
}

#[tokio::test]
async fn a_configuration_that_could_not_work_is_refused() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(answer));
    for (more, cause) in [
        (json!({"name": "short"}), "at least three segments"),
        (json!({"sideEffects": "Some"}), "sideEffects: Unsupported value"),
        (json!({"timeoutSeconds": 31}), "between 1 and 30"),
        (json!({"admissionReviewVersions": ["v2"]}), "at least one of v1, v1beta1"),
        (json!({"clientConfig": {}}), "exactly one of url or service"),
        (json!({"clientConfig": {"url": "http://127.0.0.1/"}}), "only allowed URL scheme"),
        (json!({"clientConfig": {"service": {"namespace": "a", "name": "b", "path": "/a?b"}}}), "segment[0]"),
        (json!({"matchConditions": [{"name": "a", "expression": "1 +"}]}), "compilation failed"),
        (json!({"matchConditions": [{"name": "a", "expression": "objekt.a"}]}), "undeclared reference to 'objekt'"),
    ] {
        let configuration = json!({"metadata": {"name": "test"}, "webhooks": [hook(&peer, "a", "pods", more)]});
        admin.post(VALIDATING, configuration).await.refused(422, cause);
    }
}
