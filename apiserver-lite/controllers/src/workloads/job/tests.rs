use serde_json::{Value, json};

use crate::simulation::{Cluster, workload};

fn started(spec: Value) -> Cluster {
    let mut cluster = Cluster::with_nodes(1);
    cluster.create(workload("Job", "j", spec));
    cluster.start_pods();
    cluster
}

fn running(cluster: &Cluster) -> Vec<String> {
    let is_running = |name: &String| cluster.get("Pod", name)["status"]["phase"] == "Running";
    cluster.names("Pod").into_iter().filter(is_running).collect()
}

/// Ends the first running pod whose name starts with `prefix`, and starts any that follow at once.
fn exit(cluster: &mut Cluster, prefix: &str, code: i32) {
    let name = running(cluster).into_iter().find(|name| name.starts_with(prefix)).unwrap();
    let state = json!({"terminated": {"exitCode": code, "finishedAt": cluster.now.to_string()}});
    let phase = if code == 0 { "Succeeded" } else { "Failed" };
    let status = json!({"phase": phase, "conditions": [], "containerStatuses": [{"name": "main", "state": state}]});
    cluster.patch("Pod", &name, json!({"status": status}));
    cluster.start_pods();
}

fn status<'a>(cluster: &'a Cluster, field: &str) -> &'a Value {
    &cluster.only("Job")["status"][field]
}

#[test]
fn successes_are_counted_once_even_if_their_pods_are_deleted() {
    let mut cluster = started(json!({"completions": 3, "parallelism": 2}));
    for expected in [2, 2, 1] {
        assert_eq!(running(&cluster).len(), expected);
        exit(&mut cluster, "j", 0);
        let done = cluster.names("Pod").into_iter().find(|name| !running(&cluster).contains(name)).unwrap();
        cluster.delete("Pod", &done, "Background");
    }
    assert_eq!(cluster.condition("Job", "j", "Complete"), "True CompletionsReached");
    assert_eq!((status(&cluster, "succeeded"), cluster.names("Pod").len()), (&json!(3), 0));
    assert_eq!(cluster.events.iter().filter(|reason| *reason == "Completed").count(), 1);
}

#[test]
fn a_work_queue_starts_nothing_after_its_first_success() {
    let mut cluster = started(json!({"parallelism": 2}));
    exit(&mut cluster, "j", 0);
    assert_eq!((running(&cluster).len(), cluster.condition("Job", "j", "Complete")), (1, String::new()));
    exit(&mut cluster, "j", 0);
    assert_eq!(cluster.condition("Job", "j", "Complete"), "True CompletionsReached");
}

#[test]
fn retries_slow_down_until_the_limit() {
    let mut cluster = started(json!({"backoffLimit": 2}));
    for (pods, pause) in [(1, 10), (2, 20)] {
        exit(&mut cluster, "j", 1);
        cluster.advance(pause - 1);
        assert_eq!(cluster.names("Pod").len(), pods);
        cluster.advance(1);
        cluster.start_pods();
    }
    exit(&mut cluster, "j", 1);
    assert_eq!(cluster.condition("Job", "j", "Failed"), "True BackoffLimitExceeded");
    assert_eq!(status(&cluster, "failed"), 3);
}

#[test]
fn the_failure_policy_decides_what_an_exit_code_means() {
    let rule =
        |action, operator, code| json!({"action": action, "onExitCodes": {"operator": operator, "values": [code]}});
    let rules = [rule("FailJob", "In", 42), rule("Ignore", "NotIn", 1)];
    for (code, expected) in [(42, "True PodFailurePolicy"), (7, ""), (1, "True BackoffLimitExceeded")] {
        let mut cluster = started(json!({"backoffLimit": 0, "podFailurePolicy": {"rules": rules}}));
        exit(&mut cluster, "j", code);
        assert_eq!(cluster.condition("Job", "j", "Failed"), expected);
    }
}

#[test]
fn a_deadline_leaves_out_time_spent_suspended_and_the_end_waits_for_the_pods() {
    let mut cluster = started(json!({"activeDeadlineSeconds": 10}));
    cluster.patch("Job", "j", json!({"spec": {"suspend": true}}));
    cluster.run_pods();
    cluster.advance(60);
    assert!(cluster.names("Pod").is_empty() && status(&cluster, "failed").is_null());

    cluster.patch("Job", "j", json!({"spec": {"suspend": false}}));
    cluster.start_pods();
    cluster.advance(10);
    assert_eq!(["FailureTarget", "Failed"].map(|it| cluster.condition("Job", "j", it)), ["True DeadlineExceeded", ""]);
    cluster.finish_deletions();
    assert_eq!(cluster.condition("Job", "j", "Failed"), "True DeadlineExceeded");
}

#[test]
fn a_deleted_pod_is_replaced_at_once_or_when_it_has_stopped() {
    for (policy, pods) in [("TerminatingOrFailed", 2), ("Failed", 1)] {
        let mut cluster = started(json!({"podReplacementPolicy": policy}));
        cluster.delete("Pod", &running(&cluster)[0], "Background");
        assert_eq!(cluster.names("Pod").len(), pods);
        cluster.run_pods();
        assert_eq!([status(&cluster, "failed"), status(&cluster, "active")], [1, 1]);
    }
}

#[test]
fn each_index_has_its_own_limit() {
    let mut cluster =
        started(json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3, "backoffLimitPerIndex": 1}));
    for (prefix, code) in [("j-0-", 0), ("j-1-", 1), ("j-2-", 1)] {
        exit(&mut cluster, prefix, code);
    }
    cluster.advance(10);
    cluster.start_pods();
    exit(&mut cluster, "j-1-", 1);
    exit(&mut cluster, "j-2-", 0);
    assert_eq!([status(&cluster, "completedIndexes"), status(&cluster, "failedIndexes")], ["0,2", "1"]);
    assert_eq!(
        (cluster.condition("Job", "j", "Failed").as_str(), status(&cluster, "failed")),
        ("True FailedIndexes", &json!(3))
    );
}

#[test]
fn a_success_policy_ends_the_job_and_stops_the_rest() {
    let policy = json!({"rules": [{"succeededIndexes": "0"}]});
    let mut cluster =
        started(json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3, "successPolicy": policy}));
    exit(&mut cluster, "j-1-", 0);
    assert_eq!(running(&cluster).len(), 2);
    exit(&mut cluster, "j-0-", 0);
    cluster.finish_deletions();
    assert_eq!(cluster.condition("Job", "j", "Complete"), "True SuccessPolicy");
    assert!(status(&cluster, "failed").is_null());
}

#[test]
fn no_finalizer_outlives_its_job() {
    for (policy, left) in [("Background", 0), ("Foreground", 0), ("Orphan", 1)] {
        let mut cluster = started(json!({}));
        cluster.delete("Job", "j", policy);
        cluster.finish_deletions();
        assert_eq!((cluster.names("Job").len(), cluster.names("Pod").len()), (0, left));
        assert!(cluster.list("Pod").all(|pod| pod["metadata"]["finalizers"].is_null()));
    }
}

#[test]
fn a_finished_job_expires_with_its_pods() {
    let mut cluster = started(json!({"ttlSecondsAfterFinished": 30}));
    exit(&mut cluster, "j", 0);
    for (seconds, left) in [(29, 2), (1, 0)] {
        cluster.advance(seconds);
        assert_eq!(cluster.list("Job").chain(cluster.list("Pod")).count(), left);
    }
}

#[test]
fn a_job_with_another_manager_is_left_alone() {
    assert!(started(json!({"managedBy": "example.com/queue"})).names("Pod").is_empty());
}
