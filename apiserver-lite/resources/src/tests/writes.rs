use super::*;
use crate::definition;
use crate::pod::bind;
use crate::service::{Family, settle_families};

#[test]
fn defaults_are_upstreams() {
    let cases = [
        ("Deployment", "spec.revisionHistoryLimit", "10"),
        ("Deployment", "spec.template.spec.dnsPolicy", "ClusterFirst"),
        ("Pod", "status.qosClass", "Burstable"),
        ("Pod", "spec.enableServiceLinks", "true"),
        ("PodTemplate", "template.spec.enableServiceLinks", ""),
        ("StatefulSet", "spec.persistentVolumeClaimRetentionPolicy.whenScaled", "Retain"),
        ("Job", "spec.selector.matchLabels", r#"{"batch.kubernetes.io/controller-uid":"1"}"#),
        ("Job", "spec.podReplacementPolicy", "Failed"),
        ("Secret", "data", r#"{"tls.crt":"AAEC","tls.key":"dGV4dA=="}"#),
        ("Secret", "stringData", ""),
        ("Namespace", "spec.finalizers", r#"["example.com/hold","kubernetes"]"#),
        ("Node", "spec.podCIDRs", r#"["10.244.77.0/24"]"#),
        ("Node", "status.allocatable.cpu", "2"),
        ("NetworkPolicy", "spec.policyTypes", r#"["Ingress","Egress"]"#),
        ("CustomResourceDefinition", "status.storedVersions", r#"["v1"]"#),
    ];
    for (kind, path, expected) in cases {
        assert_eq!(create(sample(kind)).unwrap().shown(path), expected, "{kind} {path}");
    }
}

#[test]
fn writing_an_object_back_changes_nothing() {
    for sample in samples() {
        let stored = decoded(create(sample.clone()).unwrap());
        assert_eq!(update(&stored, "{}", None), Ok(stored));
    }
}

#[test]
fn the_generation_counts_changes_to_what_is_wanted() {
    let old = create(sample("Deployment")).unwrap();
    let cases = [
        ("{metadata: {labels: {a: b}, generation: 9}}", None, 1),
        ("{metadata: {annotations: {a: b}}}", None, 2),
        ("{metadata: {annotations: {a: b}}}", Some(Subresource::Status), 1),
        ("{spec: {replicas: 2}}", None, 2),
        ("{status: {replicas: 2}}", Some(Subresource::Status), 1),
    ];
    for (change, part, generation) in cases {
        assert_eq!(update(&old, change, part).unwrap().int("metadata.generation"), generation, "{change}");
    }
}

#[test]
fn spec_and_status_each_have_their_own_door() {
    let old = create(patched(&sample("ReplicaSet"), "{status: {replicas: 7}}")).unwrap();
    let counts = |part| {
        let new = update(&old, "{spec: {replicas: 1}, status: {replicas: 2}}", part).unwrap();
        (new.int("spec.replicas"), new.int("status.replicas"))
    };
    assert_eq!((counts(None), counts(Some(Subresource::Status))), ((1, 0), (0, 2)));
}

#[test]
fn a_resize_changes_only_cpu_and_memory() {
    let old = create(pod_running("resources: {requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 2}}")).unwrap();
    let resize = |fields| {
        update(&old, &format!("{{spec: {{containers: [{{name: main, {fields}}}]}}}}"), Some(Subresource::Resize))
    };
    let resized = resize("image: other, resources: {requests: {cpu: 2}}").unwrap();
    let container = &resized["spec"]["containers"][0];
    assert_eq!((container.text("image"), container.text("resources.requests.cpu")), ("web", "2"));
    assert_refused(resize("resources: {limits: null}"), "resource limits cannot be removed");
    assert_refused(resize("resources: {requests: {ephemeral-storage: 1}}"), "only cpu and memory");
    assert_refused(resize("resources: {requests: {cpu: 2}, limits: {memory: 1Gi}}"), "QOS Class may not change");
}

#[test]
fn ephemeral_containers_are_only_ever_added() {
    let (old, part) = (create(pod("{}")).unwrap(), Some(Subresource::EphemeralContainers));
    let add = "{spec: {hostPID: true, ephemeralContainers: [{name: debug, image: tools}]}}";
    let debugged = update(&old, add, part).unwrap();
    assert_eq!((debugged.items("spec.ephemeralContainers").len(), debugged.has("spec.hostPID")), (1, false));
    assert_refused(update(&old, add, None), "pod updates may not change");
    assert_refused(update(&debugged, "{spec: {ephemeralContainers: null}}", part), "may not be removed");
}

#[test]
fn an_app_armor_annotation_becomes_its_containers_field() {
    let annotated =
        pod("{metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/main: localhost/web}}}");
    let profile = create(annotated).unwrap()["spec"]["containers"][0].remove("securityContext.appArmorProfile");
    assert_eq!(profile, json!({"type": "Localhost", "localhostProfile": "web"}));
    assert!(!create(pod("{}")).unwrap()["spec"]["containers"][0].has("securityContext"));
}

#[test]
fn only_a_pod_that_may_be_running_gets_time_to_stop() {
    let cases = [
        ("{}", None, 0),
        ("{spec: {nodeName: a}}", None, 30),
        ("{spec: {nodeName: a}}", Some(-5), 1),
        ("{spec: {nodeName: a}, status: {phase: Failed}}", Some(9), 0),
    ];
    for (change, requested, granted) in cases {
        let pod = decoded(pod(change));
        assert_eq!(row(&pod).grace_period(&pod, requested), Some(granted), "{change}");
    }
}

#[test]
fn a_pod_is_bound_once_and_never_while_gated() {
    let (binding, mut pod) = (yaml("{target: {name: a}}"), create(pod("{}")).unwrap());
    bind(&mut pod, &binding, now()).unwrap();
    assert!(pod.is("PodScheduled"));
    assert_refused(bind(&mut pod, &binding, now()), r#"already assigned to node "a""#);
    let mut gated = create(sample("Pod")).unwrap();
    assert_eq!(gated.condition("PodScheduled")["reason"], "SchedulingGated");
    assert_refused(bind(&mut gated, &binding, now()), "schedulingGates");
}

#[test]
fn a_service_keeps_its_allocations_until_its_type_has_no_use_for_them() {
    let old = create(sample("Service")).unwrap();
    let forgetful =
        "{spec: {clusterIP: null, clusterIPs: null, healthCheckNodePort: null, ports: [{port: 80, nodePort: null}]}}";
    assert_eq!(update(&old, forgetful, None).unwrap()["spec"], old["spec"]);
    let retyped =
        |fields| update(&old, &format!("{{spec: {{loadBalancerSourceRanges: null, {fields}}}}}"), None).unwrap();
    let internal = retyped("type: ClusterIP");
    assert!(internal.has("spec.clusterIP") && !internal.has("spec.healthCheckNodePort"));
    assert!(internal.items("spec.ports").iter().all(|port| !port.has("nodePort")));
    assert!(!retyped("type: ExternalName, externalName: example.com").has("spec.clusterIPs"));
}

#[test]
fn a_service_gets_the_families_that_its_policy_and_the_cluster_allow() {
    let (single, dual) = (&[Family::V4][..], &[Family::V4, Family::V6][..]);
    let cases = [
        ("", dual, Ok("IPv4")),
        ("ipFamilyPolicy: PreferDualStack", single, Ok("IPv4")),
        ("ipFamilyPolicy: PreferDualStack", dual, Ok("IPv4 IPv6")),
        ("ipFamilyPolicy: RequireDualStack, clusterIP: 'fd00::1'", dual, Ok("IPv6 IPv4")),
        ("clusterIP: None", single, Ok("IPv4 IPv6")),
        ("clusterIP: None, selector: {a: b}", dual, Ok("IPv4")),
        ("ipFamilyPolicy: RequireDualStack", single, Err("spec.ipFamilyPolicy")),
        ("ipFamilies: [IPv6]", single, Err("spec.ipFamilies[0]")),
        ("ipFamilies: [IPv4, IPv6]", dual, Err("spec.ipFamilyPolicy")),
    ];
    for (fields, cluster, expected) in cases {
        let mut service =
            create(object("v1", "Service", "s", &format!("{{spec: {{ports: [{{port: 80}}], {fields}}}}}"))).unwrap();
        let settled = settle_families(&mut service, None, cluster).map_err(|errors| errors[0].field.clone());
        let families = settled.map(|()| service.texts("spec.ipFamilies").join(" "));
        assert_eq!(families.as_deref().map_err(String::as_str), expected, "{fields}");
    }
}

#[test]
fn a_view_loses_nothing_on_the_way_there_and_back() {
    for view in builtin().iter().filter(|row| row.storage == crate::Storage::View) {
        let stored = decoded(create(sample(&view.kind)).unwrap());
        let served = view.from_stored(stored.clone());
        assert_eq!(schema(&served).normalize(&mut served.clone()).unwrap(), []);
        assert_eq!(view.to_stored(served), stored);
    }
}

#[test]
fn a_definition_is_established_only_if_its_names_are_free() {
    let mut first = create(sample("CustomResourceDefinition")).unwrap();
    let mut second = patched(&first, "{metadata: {name: gadgets.example.com}, spec: {names: {plural: gadgets}}}");
    definition::establish(&mut first, &[], now());
    definition::establish(&mut second, &[Arc::new(first.clone())], now());
    assert!(definition::is_established(&first) && !definition::is_established(&second));
    assert_eq!(second.condition("NamesAccepted")["reason"], "SingularConflict");
}
