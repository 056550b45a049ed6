use serde_json::{Value, json};

use crate::simulation::{Cluster, image, workload};

fn created(spec: Value) -> Cluster {
    let mut cluster = Cluster::with_nodes(1);
    cluster.create(workload("StatefulSet", "db", spec));
    cluster
}

fn images(cluster: &Cluster) -> Vec<&Value> {
    cluster.list("Pod").map(|pod| &pod["spec"]["containers"][0]["image"]).collect()
}

#[test]
fn pods_come_and_go_one_at_a_time_unless_the_policy_is_parallel() {
    let cases: [(_, &[_], &[_]); 2] =
        [("OrderedReady", &["db-5"], &["db-5", "db-6"]), ("Parallel", &["db-5", "db-6", "db-7"], &[])];
    for (policy, at_first, after_one_stop) in cases {
        let mut cluster = created(json!({"replicas": 3, "podManagementPolicy": policy, "ordinals": {"start": 5}}));
        assert_eq!(cluster.names("Pod"), at_first);
        cluster.run_pods();
        cluster.patch("StatefulSet", "db", json!({"spec": {"replicas": 0}}));
        cluster.finish_deletions();
        assert_eq!(cluster.names("Pod"), after_one_stop);
    }
}

#[test]
fn pods_below_the_partition_keep_the_old_template_even_when_replaced() {
    let mut cluster = created(json!({"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": 1}}}));
    cluster.run_pods();
    cluster.patch("StatefulSet", "db", image("v2"));
    cluster.finish_deletions();
    assert_eq!(images(&cluster), ["v1", "v1", "v2"]);
    cluster.delete("Pod", "db-0", "Background");
    cluster.run_pods();
    assert_eq!(images(&cluster), ["v1", "v2", "v2"]);

    cluster.patch("StatefulSet", "db", json!({"spec": {"updateStrategy": null}}));
    cluster.run_pods();
    let status = &cluster.only("StatefulSet")["status"];
    assert_eq!((&status["currentRevision"], &status["currentReplicas"]), (&status["updateRevision"], &json!(3)));
}

#[test]
fn on_delete_waits_for_the_user() {
    let mut cluster = created(json!({"replicas": 2, "updateStrategy": {"type": "OnDelete"}}));
    cluster.run_pods();
    cluster.patch("StatefulSet", "db", image("v2"));
    cluster.delete("Pod", "db-0", "Background");
    cluster.run_pods();
    assert_eq!(images(&cluster), ["v2", "v1"]);
}

#[test]
fn an_undo_renumbers_the_old_revision_and_history_is_cut_to_its_limit() {
    let mut cluster = created(json!({"revisionHistoryLimit": 1}));
    for version in ["v2", "v3", "v2"] {
        cluster.run_pods();
        cluster.patch("StatefulSet", "db", image(version));
    }
    cluster.run_pods();
    let mut numbers: Vec<_> = cluster.list("ControllerRevision").map(|it| it["revision"].to_string()).collect();
    numbers.sort();
    assert_eq!(numbers, ["3", "4"]);
}

#[test]
fn claims_outlive_their_pods_only_as_the_retention_policy_says() {
    for (when_scaled, when_deleted, after_scaling, after_deleting) in
        [("Retain", "Retain", 2, 2), ("Delete", "Retain", 1, 1), ("Retain", "Delete", 2, 0), ("Delete", "Delete", 1, 0)]
    {
        let mut cluster = created(json!({
            "replicas": 2,
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {}}],
            "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled, "whenDeleted": when_deleted},
        }));
        cluster.run_pods();
        assert_eq!(cluster.get("Pod", "db-1")["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"], "data-db-1");
        cluster.patch("StatefulSet", "db", json!({"spec": {"replicas": 1}}));
        cluster.run_pods();
        assert_eq!(cluster.names("PersistentVolumeClaim").len(), after_scaling);
        cluster.delete("StatefulSet", "db", "Background");
        cluster.run_pods();
        assert_eq!(cluster.names("PersistentVolumeClaim").len(), after_deleting);
    }
}

#[test]
fn a_failed_pod_is_replaced() {
    let mut cluster = created(json!({}));
    cluster.run_pods();
    cluster.patch("Pod", "db-0", json!({"status": {"phase": "Failed"}}));
    assert!(cluster.get("Pod", "db-0")["status"].is_null());
}
