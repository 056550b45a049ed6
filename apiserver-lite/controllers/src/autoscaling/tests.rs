use serde_json::{Value, json};

use crate::simulation::{Cluster, merged, object, workload};

const KIND: &str = "HorizontalPodAutoscaler";
const USAGE: &str = "/apis/metrics.k8s.io/v1beta1/namespaces/test/pods?labelSelector=app%3Dweb";
const QUEUE: &str = "/apis/external.metrics.k8s.io/v1beta1/namespaces/test/queue?labelSelector=";

/// A Deployment whose pods request 100m of CPU, and have long been ready.
fn cluster(replicas: usize) -> Cluster {
    let mut cluster = Cluster::with_nodes(1);
    let container = json!({"name": "main", "image": "v1", "resources": {"requests": {"cpu": "100m"}}});
    cluster.create(workload(
        "Deployment",
        "web",
        json!({"replicas": replicas, "template": {"spec": {"containers": [container]}}}),
    ));
    cluster.run_pods();
    for name in cluster.names("Pod") {
        cluster.patch("Pod", &name, json!({"status": {"startTime": cluster.now.to_string()}}));
    }
    cluster.advance(30);
    cluster
}

fn autoscale(cluster: &mut Cluster, name: &str, spec: Value) {
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let base = json!({"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 100});
    cluster.create(object(KIND, name, json!({"spec": merged(base, &spec)})));
}

/// Has these metrics, and holds nothing back.
fn eager(metrics: Value) -> Value {
    json!({"metrics": metrics, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}})
}

fn cpu() -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 50}}})
}

/// Wants one replica for each job in the queue.
fn queue() -> Value {
    json!({"type": "External", "external": {"metric": {"name": "queue"}, "target": {"type": "AverageValue", "averageValue": "1"}}})
}

fn enqueue(cluster: &mut Cluster, jobs: u32) {
    cluster.answers.insert(QUEUE.into(), json!({"items": [{"value": jobs.to_string()}]}));
}

/// One word for each pod: its millicores, with `~` if it was sampled while it started, or `-` for no sample.
fn burn(cluster: &mut Cluster, loads: &str) {
    let pods = cluster.names("Pod").into_iter().zip(loads.split(' ')).filter(|(_, load)| *load != "-");
    let items = pods.map(|(name, load)| {
        let (load, window) = load.strip_prefix('~').map_or((load, "15.5s"), |load| (load, "1m0s"));
        let containers = json!([{"name": "main", "usage": {"cpu": format!("{load}m")}}]);
        json!({"metadata": {"name": name}, "timestamp": cluster.now.to_string(), "window": window, "containers": containers})
    });
    let list = json!({"items": items.collect::<Value>()});
    cluster.answers.insert(USAGE.into(), list);
}

fn replicas(cluster: &Cluster) -> u64 {
    cluster.get("Deployment", "web")["spec"]["replicas"].as_u64().unwrap()
}

#[test]
fn replicas_follow_utilization_but_doubtful_pods_only_hold_a_change_back() {
    for (loads, expected) in [
        ("100 100", 4),
        ("54 55", 2),
        ("10 10 10 10", 1),
        ("10 10 10 -", 3),
        ("40 40 -", 3),
        ("200 - -", 4),
        ("60 60 -", 3),
        ("60 ~900", 2),
        ("10 10 ~900", 1),
        ("~900", 1),
    ] {
        let mut cluster = cluster(loads.split(' ').count());
        burn(&mut cluster, loads);
        autoscale(&mut cluster, "web", eager(json!([cpu()])));
        assert_eq!(replicas(&cluster), expected, "{loads}");
    }
}

#[test]
fn each_kind_of_metric_is_read_from_its_own_api_and_shown_in_the_status() {
    let custom = "/apis/custom.metrics.k8s.io/v1beta1/namespaces/test";
    let (average, value) =
        (json!({"type": "AverageValue", "averageValue": "10"}), json!({"type": "Value", "value": "10"}));
    let metric = json!({"name": "hits", "selector": {"matchLabels": {"verb": "GET"}}});
    let about = |version: &str, kind: &str| json!({"apiVersion": version, "kind": kind, "name": "web"});
    for (kind, field, source, path, expected, current) in [
        (
            "ContainerResource",
            "containerResource",
            json!({"name": "cpu", "container": "main", "target": cpu()["resource"]["target"]}),
            String::new(),
            3,
            json!({"averageUtilization": 75, "averageValue": "75m"}),
        ),
        (
            "Pods",
            "pods",
            json!({"metric": metric, "target": average}),
            format!("{custom}/pods/*/hits?metricLabelSelector=verb%3DGET&labelSelector=app%3Dweb"),
            4,
            json!({"averageValue": "20"}),
        ),
        (
            "Object",
            "object",
            json!({"metric": metric, "target": value, "describedObject": about("apps/v1", "Deployment")}),
            format!("{custom}/deployments.apps/web/hits?metricLabelSelector=verb%3DGET"),
            8,
            json!({"value": "40"}),
        ),
        (
            "Object",
            "object",
            json!({"metric": metric, "target": average, "describedObject": about("v1", "Namespace")}),
            format!("{custom}/metrics/hits?metricLabelSelector=verb%3DGET"),
            4,
            json!({"averageValue": "20"}),
        ),
        (
            "External",
            "external",
            json!({"metric": metric, "target": value}),
            QUEUE.replace("queue", "hits") + "verb%3DGET",
            8,
            json!({"value": "40"}),
        ),
    ] {
        let mut cluster = cluster(2);
        burn(&mut cluster, "50 100");
        let items =
            cluster.names("Pod").into_iter().map(|name| json!({"describedObject": {"name": name}, "value": "20"}));
        cluster.answers.insert(path, json!({"items": items.collect::<Value>()}));
        cluster
            .answers
            .insert("/apis/custom.metrics.k8s.io".into(), json!({"preferredVersion": {"version": "v1beta1"}}));
        autoscale(&mut cluster, "web", eager(json!([{"type": kind, field: source}])));
        let shown = &cluster.get(KIND, "web")["status"]["currentMetrics"][0][field]["current"];
        assert_eq!((replicas(&cluster), shown), (expected, &current), "{kind}");
    }
}

#[test]
fn a_metric_that_fails_forbids_scaling_down_but_not_up() {
    for (jobs, expected, active) in [(1, 3, "False FailedGetResourceMetric"), (5, 5, "True ValidMetricFound")] {
        let mut cluster = cluster(3);
        enqueue(&mut cluster, jobs);
        autoscale(&mut cluster, "web", eager(json!([cpu(), queue()])));
        assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "web", "ScalingActive")), (expected, active));
        assert!(cluster.events.contains(&"FailedGetResourceMetric".into()));
    }
}

#[test]
fn with_no_behavior_replicas_at_most_double_and_fall_only_after_five_calm_minutes() {
    let mut cluster = cluster(1);
    enqueue(&mut cluster, 30);
    autoscale(&mut cluster, "web", json!({"metrics": [queue()], "maxReplicas": 10}));
    for (expected, limit) in [(4, "True ScaleUpLimit"), (8, "True ScaleUpLimit"), (10, "True TooManyReplicas")] {
        assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "web", "ScalingLimited")), (expected, limit));
        cluster.advance(15);
    }
    enqueue(&mut cluster, 0);
    cluster.advance(285);
    assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "web", "AbleToScale")), (10, "True ScaleDownStabilized"));
    cluster.advance(15);
    assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "web", "ScalingLimited")), (1, "True TooFewReplicas"));
}

#[test]
fn a_behavior_paces_each_direction() {
    let policies = json!([{"type": "Pods", "value": 2, "periodSeconds": 30}, {"type": "Percent", "value": 45, "periodSeconds": 30}]);
    for (jobs, direction, rules, expected) in [
        (30, "scaleUp", json!({"policies": policies}), [15, 15, 22, 22]),
        (30, "scaleUp", json!({"policies": policies, "selectPolicy": "Min"}), [12, 12, 14, 14]),
        (30, "scaleUp", json!({"stabilizationWindowSeconds": 20}), [10, 10, 30, 30]),
        (12, "scaleUp", json!({"tolerance": "0.25"}), [10; 4]),
        (1, "scaleDown", json!({"policies": policies}), [5, 5, 2, 2]),
        (1, "scaleDown", json!({"policies": policies, "selectPolicy": "Min"}), [8, 8, 6, 6]),
        (1, "scaleDown", json!({"policies": policies, "selectPolicy": "Disabled"}), [10; 4]),
    ] {
        let mut cluster = cluster(10);
        enqueue(&mut cluster, jobs);
        autoscale(&mut cluster, "web", merged(eager(json!([queue()])), &json!({"behavior": {direction: rules}})));
        let seen = expected.map(|_| {
            let before = replicas(&cluster);
            cluster.run_pods();
            cluster.advance(15);
            before
        });
        assert_eq!(seen, expected, "{direction} {rules}");
    }
}

#[test]
fn what_cannot_be_scaled_says_why_and_bounds_need_no_metrics() {
    for (start, spec, expected, condition, state) in [
        (0, json!({}), 0, "ScalingActive", "False ScalingDisabled"),
        (1, json!({"minReplicas": 2}), 2, "AbleToScale", "True SucceededRescale"),
        (3, json!({"maxReplicas": 2}), 2, "AbleToScale", "True SucceededRescale"),
        (1, json!({"scaleTargetRef": {"name": "absent"}}), 1, "AbleToScale", "False FailedGetScale"),
        (1, json!({"scaleTargetRef": {"kind": "Absent"}}), 1, "AbleToScale", "False FailedGetScale"),
    ] {
        let mut cluster = cluster(start);
        autoscale(&mut cluster, "web", merged(json!({"metrics": [cpu()]}), &spec));
        assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "web", condition)), (expected, state), "{spec}");
    }
}

#[test]
fn two_autoscalers_of_one_workload_both_stand_still() {
    let mut cluster = cluster(1);
    ["a", "b"].into_iter().for_each(|name| autoscale(&mut cluster, name, eager(json!([queue()]))));
    enqueue(&mut cluster, 5);
    cluster.advance(15);
    assert_eq!((replicas(&cluster), &*cluster.condition(KIND, "a", "ScalingActive")), (1, "False AmbiguousSelector"));
}
