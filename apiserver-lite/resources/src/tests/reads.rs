use itertools::Itertools;

use super::*;

fn line(row: &Resource, object: &Value) -> String {
    row.cells(object, now()).iter().map(|cell| cell.shown("")).join(" | ")
}

#[test]
fn each_kind_has_upstreams_columns() {
    let cases = [
        ("Pod", "sample | 0/2 | SchedulingGated | 0 | 2d | <none> | <none> | <none> | 0/1"),
        ("Deployment", "sample | 0/0 | 0 | 0 | 2d | main | web | app=deployment"),
        ("Service", "sample | LoadBalancer | 10.96.7.7 | 192.0.2.7 | 80:30701/TCP,53:30702/UDP | 2d | app=none"),
        ("Endpoints", "listed | 192.0.2.1:80,192.0.2.1:443 | 2d"),
        (
            "Event",
            "<unknown> | Normal | Started | pod/sample | spec.containers{main} | kubelet, node | Started container | <unknown> | 2 | sample",
        ),
        ("PersistentVolume", "sample | 1Gi | RWO,ROX | Retain | Pending |  | local | <unset> |  | 2d | Filesystem"),
        ("HorizontalPodAutoscaler", "sample | Deployment/absent | <unknown>/10, cpu: <unknown>/50% | 2 | 4 | 0 | 2d"),
    ];
    for (kind, expected) in cases {
        let object = create(sample(kind)).unwrap();
        assert_eq!(line(row(&object), &object), expected);
    }
}

#[test]
fn a_pods_status_names_what_holds_it_up() {
    let crashed = "restartCount: 3, lastState: {terminated: {finishedAt: '2026-01-02T23:59:00Z'}}";
    let cases = [
        ("initContainerStatuses: [{state: {running: {}}}]".into(), "0/1 | Init:0/1 | 0"),
        ("initContainerStatuses: [{state: {terminated: {exitCode: 3}}}]".into(), "0/1 | Init:ExitCode:3 | 0"),
        ("phase: Running, containerStatuses: [{ready: true, state: {running: {}}}]".into(), "1/1 | Running | 0"),
        (
            format!("containerStatuses: [{{state: {{waiting: {{reason: CrashLoopBackOff}}}}, {crashed}}}]"),
            "CrashLoopBackOff | 3 (60s ago)",
        ),
        ("phase: Failed, reason: Evicted".into(), "0/1 | Evicted | 0"),
    ];
    for (status, expected) in cases {
        let pod = pod(&format!("{{spec: {{initContainers: [{{name: setup}}]}}, status: {{{status}}}}}"));
        assert!(line(row(&pod), &pod).contains(expected), "{}", line(row(&pod), &pod));
    }
}

#[test]
fn an_absent_field_is_selected_as_its_zero() {
    let pod = decoded(pod("{}"));
    let fields = ["spec.nodeName", "spec.hostNetwork", "metadata.name"].map(|field| row(&pod).field(&pod, field));
    assert_eq!(fields, ["", "false", "p"]);
    assert!(!row(&pod).selects_on("spec.hostname"));
}

#[test]
fn a_scale_shows_and_sets_the_replicas() {
    for (kind, selector) in [("ReplicaSet", "app in (set)"), ("ReplicationController", "app=controller")] {
        let mut object = create(sample(kind)).unwrap();
        let row = row(&object);
        row.set_scale(&mut object, &yaml("{spec: {replicas: 3}}")).unwrap();
        let scale = row.scale(&object);
        assert_eq!((scale.int("spec.replicas"), scale.text("status.selector")), (3, selector));
        assert!(row.set_scale(&mut object, &yaml("{spec: {replicas: -1}}")).is_err());
    }
}

#[test]
fn a_custom_resource_is_a_row_like_any_other() {
    let widgets = Resource::from_definition(&create(sample("CustomResourceDefinition")).unwrap()).remove(0);
    let old = yaml("{metadata: {name: w, generation: 1}, spec: {size: 3}}");
    assert_eq!((widgets.qualified_name(), line(&widgets, &old).as_str()), ("widgets.example.com", "w | 3"));
    assert!(widgets.selects_on("spec.size") && widgets.field(&old, "spec.size") == "3");
    assert_eq!(widgets.scale(&old).int("spec.replicas"), 3);
    let mut new = yaml("{metadata: {name: w, labels: {a: b}}, spec: {size: 4}, status: {size: 2}}");
    widgets.prepare_update(&mut new, &old, Some(Subresource::Status), now());
    assert_eq!(new, yaml("{metadata: {name: w, generation: 1}, spec: {size: 3}, status: {size: 2}}"));
}
