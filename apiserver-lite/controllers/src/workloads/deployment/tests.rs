use serde_json::{Value, json};

use crate::simulation::{Cluster, image, workload};

fn running(spec: Value) -> Cluster {
    let mut cluster = Cluster::with_nodes(1);
    cluster.create(workload("Deployment", "web", spec));
    cluster.run_pods();
    cluster
}

/// `REVISION:REPLICAS` of each set.
fn sets(cluster: &Cluster) -> Vec<String> {
    let describe = |set: &Value| {
        format!("{}:{}", set["metadata"]["annotations"][super::REVISION].as_str().unwrap(), set["spec"]["replicas"])
    };
    let mut sets: Vec<_> = cluster.list("ReplicaSet").map(describe).collect();
    sets.sort();
    sets
}

#[test]
fn a_rollout_finishes_and_an_undo_reuses_the_old_set_under_a_new_revision() {
    let mut cluster = running(json!({"replicas": 4}));
    cluster.patch("Deployment", "web", image("v2"));
    assert_eq!(sets(&cluster), ["1:3", "2:2"]);
    cluster.run_pods();
    assert_eq!(sets(&cluster), ["1:0", "2:4"]);
    assert_eq!(cluster.condition("Deployment", "web", "Progressing"), "True NewReplicaSetAvailable");

    cluster.patch("Deployment", "web", image("v1"));
    cluster.run_pods();
    assert_eq!(sets(&cluster), ["2:0", "3:4"]);
    assert_eq!(cluster.get("Deployment", "web")["metadata"]["annotations"][super::REVISION], "3");
    assert!(cluster.list("ReplicaSet").any(|set| set["metadata"]["annotations"][super::REVISION_HISTORY] == "1"));
}

#[test]
fn recreate_waits_until_the_old_pods_are_gone() {
    let mut cluster = running(json!({"replicas": 2, "strategy": {"type": "Recreate", "rollingUpdate": null}}));
    cluster.patch("Deployment", "web", image("v2"));
    assert_eq!(sets(&cluster), ["1:0"]);
    cluster.finish_deletions();
    assert_eq!(sets(&cluster), ["1:0", "2:2"]);
}

#[test]
fn a_paused_deployment_scales_but_neither_rolls_nor_times_out() {
    let mut cluster = running(json!({"replicas": 2}));
    cluster.patch("Deployment", "web", json!({"spec": {"paused": true, "replicas": 3}}));
    cluster.patch("Deployment", "web", image("v2"));
    cluster.advance(700);
    assert_eq!(sets(&cluster), ["1:3"]);
    assert_eq!(cluster.condition("Deployment", "web", "Progressing"), "Unknown DeploymentPaused");
    cluster.patch("Deployment", "web", json!({"spec": {"paused": null}}));
    cluster.run_pods();
    assert_eq!(sets(&cluster), ["1:0", "2:3"]);
}

#[test]
fn a_stalled_rollout_reports_its_deadline_and_recovers() {
    let mut cluster = running(json!({"progressDeadlineSeconds": 10}));
    cluster.patch("Deployment", "web", image("v2"));
    cluster.advance(10);
    assert_eq!(cluster.condition("Deployment", "web", "Progressing"), "True ReplicaSetUpdated");
    cluster.advance(1);
    assert_eq!(cluster.condition("Deployment", "web", "Progressing"), "False ProgressDeadlineExceeded");
    assert_eq!(cluster.condition("Deployment", "web", "Available"), "True MinimumReplicasAvailable");
    cluster.run_pods();
    assert_eq!(cluster.condition("Deployment", "web", "Progressing"), "True NewReplicaSetAvailable");
}

#[test]
fn history_is_cut_to_its_limit() {
    let mut cluster = running(json!({"revisionHistoryLimit": 1}));
    for version in ["v2", "v3", "v4"] {
        cluster.patch("Deployment", "web", image(version));
        cluster.run_pods();
    }
    assert_eq!(sets(&cluster), ["3:0", "4:1"]);
}

#[test]
fn a_name_taken_by_a_stranger_is_avoided() {
    let mut cluster = running(json!({}));
    let taken = cluster.names("ReplicaSet").remove(0);
    cluster.patch("ReplicaSet", &taken, json!({"metadata": {"labels": null}}));
    assert_eq!(cluster.names("ReplicaSet").len(), 2);
    assert_eq!(cluster.get("Deployment", "web")["status"]["collisionCount"], 1);
}
