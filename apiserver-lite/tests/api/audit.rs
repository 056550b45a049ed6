//! The audit log.

use std::{fs, time::Duration};

use serde_json::{Value, json};

use crate::{
    harness::{CONFIG_MAPS, Client, Cluster, Files, named, text},
    peer::{Peer, review},
    webhooks::{VALIDATING, hook, install},
};

fn start(files: &Files, policy: &str, more: &[&str]) -> (Cluster, Client) {
    let flags = [
        files.flag("audit-policy-file", policy),
        format!("--audit-log-path={}", files.path("log/audit.log").display()),
    ];
    Cluster::start(&[&flags.each_ref().map(String::as_str), more].concat())
}

fn events(files: &Files) -> Vec<Value> {
    let log = fs::read_to_string(files.path("log/audit.log")).unwrap();
    log.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// For a stage that no answer follows.
async fn await_events(files: &Files, count: usize) -> Vec<String> {
    for _ in 0..6000 {
        if events(files).len() >= count {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    events(files).iter().map(summary).collect()
}

fn summary(event: &Value) -> String {
    let [verb, level, stage] = ["verb", "level", "stage"].map(|field| text(&event[field]));
    format!("{verb} {level} {stage} {}", event["responseStatus"]["code"])
}

const EVERYTHING: &str = "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Request, resources: [{}]}]}";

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
    for (mode, code) in [("blocking", 200), ("blocking-strict", 500)] {
        let (files, mode) = (Files::new(), format!("--audit-log-mode={mode}"));
        let (_cluster, admin) =
            Cluster::start(&[&files.flag("audit-policy-file", EVERYTHING), "--audit-log-path=/dev/full", &mode]);
        assert_eq!(admin.get(CONFIG_MAPS).await.code, code);
    }
}
