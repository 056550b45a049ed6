//! The audit log.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};

use crate::{
    harness::{CONFIG_MAPS, Client, Cluster, Files, named, text, until},
    identity::kubeconfig,
    peer::{Peer, review},
    webhooks::{VALIDATING, hook, install},
};

pub(crate) fn start(files: &Files, policy: &str, more: &[&str]) -> (Cluster, Client) {
    let flags = [
        files.flag("audit-policy-file", policy),
        format!("--audit-log-path={}", files.path("log/audit.log").display()),
    ];
    Cluster::start(&[&flags.each_ref().map(String::as_str), more].concat())
}

pub(crate) fn events(files: &Files) -> Vec<Value> {
    let log = fs::read_to_string(files.path("log/audit.log")).unwrap();
    log.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// For a stage that no answer follows.
async fn await_events(files: &Files, count: usize) -> Vec<String> {
    until(async || events(files).len() >= count).await;
    events(files).iter().map(summary).collect()
}

fn summary(event: &Value) -> String {
    let [verb, level, stage] = ["verb", "level", "stage"].map(|field| text(&event[field]));
    format!("{verb} {level} {stage} {}", event["responseStatus"]["code"])
}

pub(crate) const EVERYTHING: &str =
    "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Request, resources: [{}]}]}";

#[tokio::test]
async fn the_example_policy_records_changes_and_refusals_but_no_secret() {
    let files = Files::new();
    let (cluster, admin) = start(&files, include_str!("../../../examples/apiserver/audit-policy.yaml"), &[]);
    let created = admin.with("user-agent", "test").post(CONFIG_MAPS, named("c")).await;
    admin.get("/readyz").await.ok();
    let secret = json!({"metadata": {"name": "s"}, "stringData": {"key": "hidden"}});
    admin.post("/api/v1/namespaces/default/secrets", secret).await.ok();
    admin.with("impersonate-user", "bob").get(CONFIG_MAPS).await.refused(403, "cannot list");
    cluster.bearer("hidden").get(CONFIG_MAPS).await.refused(401, "Unauthorized");

    let events = events(&files);
    let expected = [
        "create RequestResponse ResponseComplete 201",
        "create Metadata ResponseComplete 201",
        "list Metadata ResponseComplete 403",
        "list Metadata ResponseStarted 401",
    ];
    assert_eq!(events.iter().map(summary).collect::<Vec<_>>(), expected);
    assert!(!json!(events).to_string().contains("hidden") && !json!(events).to_string().contains("managedFields"));
    let [change, secret, refusal, _] = &events[..] else { panic!() };
    assert_eq!(created.headers["audit-id"], text(&change["auditID"]));
    assert_eq!((&change["requestObject"], &change["responseObject"]["kind"]), (&named("c"), &json!("ConfigMap")));
    assert_eq!((&change["sourceIPs"], text(&change["userAgent"])), (&json!(["127.0.0.1"]), "test"));
    assert_eq!(
        secret["objectRef"],
        json!({"apiVersion": "v1", "resource": "secrets", "namespace": "default", "name": "s"})
    );
    let shown = [
        &refusal["user"]["username"],
        &refusal["impersonatedUser"]["username"],
        &refusal["annotations"]["authorization.k8s.io/decision"],
        &refusal["responseStatus"]["reason"],
    ];
    assert_eq!(shown.map(text), ["admin", "bob", "forbid", "Forbidden"]);
}

#[tokio::test]
async fn a_watch_is_recorded_when_it_begins_and_when_it_ends() {
    let files = Files::new();
    let (_cluster, admin) = start(&files, EVERYTHING, &[]);
    let watch = admin.watch(CONFIG_MAPS, "").await;
    assert_eq!(
        await_events(&files, 0).await,
        ["watch Request RequestReceived null", "watch Request ResponseStarted 200"]
    );
    drop(watch);
    assert_eq!(await_events(&files, 3).await[2..], ["watch Request ResponseComplete 200"]);
}

#[tokio::test]
async fn a_write_is_recorded_with_its_outcome_though_its_client_hangs_up() {
    let annotate = json!({"allowed": true, "auditAnnotations": {"note": "seen"}});
    let peer = Peer::start(move |seen| review(seen, annotate.clone()).filter(|_| seen.head.uri.path() != "/hang"));
    let files = Files::new();
    let (_cluster, admin) = start(&files, EVERYTHING, &[]);
    let patient = json!({"timeoutSeconds": 1, "failurePolicy": "Ignore"});
    install(
        &admin,
        VALIDATING,
        &[hook(&peer, "hang", "configmaps", patient), hook(&peer, "a", "configmaps", Value::Null)],
    )
    .await;
    tokio::select! {
        _ = admin.post(CONFIG_MAPS, named("c")) => {}
        () = peer.called() => {}
    }
    assert_eq!(await_events(&files, 2).await[1], "create Request ResponseComplete 201");
    assert_eq!(events(&files)[1]["annotations"]["a.example.com/note"], "seen");
}

#[tokio::test]
async fn pod_security_notes_the_standard_that_it_enforces_and_what_it_audits() {
    let files = Files::new();
    let (_cluster, admin) = start(&files, EVERYTHING, &[]);
    admin.post("/api/v1/namespaces/default/serviceaccounts", named("default")).await.ok();
    let notes = async |resource: &str, object: Value| {
        let code = admin.post(&format!("/api/v1/namespaces/default/{resource}"), object).await.code;
        let annotations = events(&files).pop().unwrap()["annotations"].take();
        let note = |key| text(&annotations[format!("pod-security.kubernetes.io/{key}")]).to_owned();
        (code, note("enforce-policy"), note("audit-violations"))
    };
    let label = async |mode: &str| {
        let labels = json!({format!("pod-security.kubernetes.io/{mode}"): "baseline"});
        admin.merge("/api/v1/namespaces/default", json!({"metadata": {"labels": labels}})).await.ok();
    };
    let spec = json!({"hostPID": true, "containers": [{"name": "main", "image": "busybox"}]});
    let pod = json!({"metadata": {"generateName": "p"}, "spec": spec});
    let violation = r#"would violate PodSecurity "baseline:latest": host namespaces (hostPID=true)"#;

    assert_eq!(notes("pods", pod.clone()).await, (201, "privileged:latest".into(), String::new()));
    label("audit").await;
    assert_eq!(notes("pods", pod.clone()).await, (201, "privileged:latest".into(), violation.into()));
    label("enforce").await;
    assert_eq!(notes("pods", pod).await, (403, "baseline:latest".into(), violation.into()));
    let template = json!({"metadata": {"name": "t"}, "template": {"spec": spec}});
    assert_eq!(notes("podtemplates", template).await, (201, String::new(), violation.into()));
    assert_eq!(notes("configmaps", named("c")).await, (201, String::new(), String::new()));
}

#[tokio::test]
async fn pod_security_defaults_hold_in_all_but_an_exempt_namespace() {
    let files = Files::new();
    let file =
        files.flag("admission-control-config-file", include_str!("../../../examples/apiserver/pod-security.yaml"));
    let (_cluster, admin) = start(&files, EVERYTHING, &[&file]);
    let create = async |namespace: &str| {
        let path = format!("/api/v1/namespaces/{namespace}");
        admin.post(&format!("{path}/serviceaccounts"), named("default")).await.ok();
        let spec = json!({"hostPID": true, "containers": [{"name": "main", "image": "busybox"}]});
        admin.post(&format!("{path}/pods"), json!({"metadata": {"name": "p"}, "spec": spec})).await
    };
    create("default").await.refused(403, r#"violates PodSecurity "baseline:latest""#);
    create("kube-system").await.ok();
    assert_eq!(events(&files).pop().unwrap()["annotations"]["pod-security.kubernetes.io/exempt"], "namespace");
}

#[tokio::test]
async fn a_full_log_is_set_aside() {
    let files = Files::new();
    let (_cluster, admin) = start(&files, EVERYTHING, &["--audit-log-maxsize=1"]);
    for name in ["a", "b"] {
        admin.post(CONFIG_MAPS, json!({"metadata": {"name": name}, "data": {"key": "x".repeat(600_000)}})).await.ok();
    }
    assert_eq!((fs::read_dir(files.path("log")).unwrap().count(), events(&files).len()), (2, 1));
}

#[tokio::test]
async fn a_log_that_cannot_be_written_stops_requests_only_in_strict_mode() {
    for (mode, code) in [("batch", 200), ("blocking", 200), ("blocking-strict", 500)] {
        let (files, mode) = (Files::new(), format!("--audit-log-mode={mode}"));
        let (_cluster, admin) =
            Cluster::start(&[&files.flag("audit-policy-file", EVERYTHING), "--audit-log-path=/dev/full", &mode]);
        assert_eq!(admin.get(CONFIG_MAPS).await.code, code);
    }
}

#[tokio::test]
async fn a_webhook_gets_in_batches_what_the_log_gets_though_it_fails_at_first() {
    let (files, is_up) = (Files::new(), AtomicBool::new(false));
    let peer = Peer::start(move |_| Some((if is_up.swap(true, Ordering::Relaxed) { 200 } else { 503 }, Value::Null)));
    let flags = [
        &kubeconfig(&files, &peer, "audit-webhook-config-file"),
        "--audit-webhook-batch-max-size=2",
        "--audit-webhook-batch-max-wait=1h",
        "--audit-webhook-initial-backoff=1ms",
        "--audit-log-mode=batch",
    ];
    let (_cluster, admin) = start(&files, EVERYTHING, &flags);
    admin.post(CONFIG_MAPS, named("c")).await.ok();
    admin.get(CONFIG_MAPS).await.ok();
    let mut lists = Vec::new();
    while lists.len() < 3 {
        peer.called().await;
        lists.extend(peer.seen().into_iter().map(|seen| seen.body));
    }
    await_events(&files, 4).await;
    let list = |items| json!({"kind": "EventList", "apiVersion": "audit.k8s.io/v1", "metadata": {}, "items": items});
    let events = events(&files);
    assert_eq!(lists, [&events[..2], &events[..2], &events[2..]].map(list));
}

#[tokio::test]
async fn a_webhook_that_is_down_stops_requests_only_in_strict_mode() {
    for (mode, code) in [("batch", 200), ("blocking", 200), ("blocking-strict", 500)] {
        let (files, mut peer) = (Files::new(), Peer::start(|_| Some((200, Value::Null))));
        let (_cluster, admin) = Cluster::start(&[
            &files.flag("audit-policy-file", EVERYTHING),
            &kubeconfig(&files, &peer, "audit-webhook-config-file"),
            &format!("--audit-webhook-mode={mode}"),
        ]);
        admin.get(CONFIG_MAPS).await.ok();
        assert!(mode == "batch" || peer.seen().len() == 2, "an answer waits for both stages");
        peer.stop().await;
        assert_eq!(admin.get(CONFIG_MAPS).await.code, code);
    }
}

/// Its webhook gets two events in a call, and would keep an odd one, or one that it has refused, for an hour.
fn start_unhurried(files: &Files, peer: &Peer) -> (Cluster, Client) {
    let flags = [
        &kubeconfig(files, peer, "audit-webhook-config-file"),
        "--audit-webhook-batch-max-size=2",
        "--audit-webhook-batch-max-wait=1h",
        "--audit-webhook-initial-backoff=1h",
        "--audit-log-mode=batch",
    ];
    start(files, &EVERYTHING.replace("rules:", "omitStages: [RequestReceived], rules:"), &flags)
}

#[tokio::test]
async fn a_server_that_stops_first_delivers_the_events_that_wait() {
    let (files, is_up) = (Files::new(), AtomicBool::new(false));
    let peer = Peer::start(move |_| Some((if is_up.swap(true, Ordering::Relaxed) { 200 } else { 503 }, Value::Null)));
    let (cluster, admin) = start_unhurried(&files, &peer);
    for _ in 0..5 {
        admin.get(CONFIG_MAPS).await.ok();
    }
    peer.called().await;
    assert_eq!(peer.seen().len(), 1, "the call that is refused");
    cluster.stop().await;
    let (batches, events) = (peer.seen().into_iter().map(|mut seen| seen.body["items"].take()), events(&files));
    assert_eq!(events.len(), 5);
    assert_eq!(batches.collect::<Vec<_>>(), events.chunks(2).map(Value::from).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_webhook_that_hangs_cannot_keep_a_server_from_stopping() {
    let (files, peer) = (Files::new(), Peer::start(|_| None));
    let (cluster, admin) = start_unhurried(&files, &peer);
    // The attempts at two batches would outlast the patience of `stop`.
    for _ in 0..4 {
        admin.get(CONFIG_MAPS).await.ok();
    }
    peer.called().await;
    await_events(&files, 4).await;
    tokio::time::pause();
    cluster.stop().await;
}
