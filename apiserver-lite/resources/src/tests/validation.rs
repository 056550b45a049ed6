use super::*;
use crate::Storage;

#[test]
fn every_stored_kind_has_a_valid_sample() {
    for sample in samples() {
        create(sample.clone()).unwrap_or_else(|errors| panic!("{}: {errors}", sample["kind"]));
    }
    let stored = builtin().iter().filter(|row| row.storage != Storage::Review);
    let mut lacking = stored.filter(|own| !samples().iter().any(|sample| std::ptr::eq(row(sample), *own)));
    assert_eq!(lacking.next().map(|row| row.kind.as_str()), Some("CertificateSigningRequest"));
    assert!(lacking.next().is_none());
}

#[test]
fn a_faulty_container_is_refused_with_the_path_to_its_fault() {
    let cases = [
        ("image: null", "image: Required value"),
        (
            "ports: [{containerPort: 70000}]",
            "ports[0].containerPort: Invalid value: 70000: must be between 1 and 65535",
        ),
        ("volumeMounts: [{name: v, mountPath: /v}]", r#"volumeMounts[0].name: Not found: "v""#),
        ("volumeMounts: [{name: v, mountPath: /v, subPath: a/../..}]", "volumeMounts.subPath: Invalid value"),
        (
            "resources: {requests: {cpu: 2}, limits: {cpu: 1}}",
            r#"resources.requests: Invalid value: "2": must be less"#,
        ),
        ("resources: {requests: {example.com/gpu: 1}}", "resources.limits: Required value"),
        ("resources: {limits: {cpu: 1, hugepages-2Mi: 3Mi}}", "resources.limits[hugepages-2Mi]: Invalid value"),
        ("env: [{name: a=b}]", "env[0].name: Invalid value"),
        (
            "env: [{name: a, valueFrom: {fieldRef: {fieldPath: status.phase}}}]",
            "env[0].valueFrom.fieldRef.fieldPath: Unsupported",
        ),
        ("livenessProbe: {}", "livenessProbe: Required value: must specify a handler type"),
        (
            "startupProbe: {grpc: {port: 1}, successThreshold: 2}",
            "startupProbe.successThreshold: Invalid value: 2: must be 1",
        ),
        ("securityContext: {privileged: true, allowPrivilegeEscalation: false}", "securityContext: Invalid value"),
    ];
    for (fields, cause) in cases {
        assert_refused(create(pod_running(fields)), &format!("spec.containers[0].{cause}"));
    }
}

#[test]
fn a_faulty_object_is_refused_with_the_path_to_its_fault() {
    let cases = [
        ("ConfigMap", "{metadata: {name: Not_A_Name}}", r#"metadata.name: Invalid value: "Not_A_Name""#),
        ("ConfigMap", "{metadata: {labels: {a: b c}}}", "metadata.labels: Invalid value"),
        ("ConfigMap", "{metadata: {finalizers: [mine]}}", "metadata.finalizers[0]: Invalid value"),
        ("ConfigMap", "{data: {..data: x}}", "data[..data]: Invalid value"),
        ("Secret", "{stringData: null}", "data[tls.key]: Required value"),
        ("Pod", "{spec: {initContainers: [{name: main, image: a}]}}", r#"name: Duplicate value: "main""#),
        ("Pod", "{spec: {volumes: [{name: host, hostPath: {path: /a/../b}}]}}", "hostPath.path: Invalid value"),
        ("Pod", "{spec: {nodeName: a}}", "spec.nodeName: Forbidden"),
        ("Pod", "{spec: {hostnameOverride: a b}}", "spec.hostnameOverride: Invalid value"),
        ("Deployment", "{spec: {selector: {matchLabels: {app: x}}}}", "`selector` does not match template `labels`"),
        (
            "Deployment",
            "{spec: {strategy: {rollingUpdate: {maxUnavailable: 0%}}}}",
            "may not be 0 when `maxSurge` is 0",
        ),
        (
            "Deployment",
            "{spec: {template: {spec: {restartPolicy: Never}}}}",
            r#"Unsupported value: "Never": supported values: "Always""#,
        ),
        ("StatefulSet", "{spec: {volumeClaimTemplates: null}}", r#"volumeMounts[0].name: Not found: "data""#),
        ("Job", "{spec: {completions: 3}}", "succeededIndexes: Invalid value"),
        ("Job", "{spec: {selector: {matchLabels: {app: job}}}}", "`selector` not auto-generated"),
        ("CronJob", "{spec: {timeZone: Mars/Olympus}}", "spec.timeZone: Invalid value"),
        ("Service", "{spec: {type: ClusterIP}}", "spec.ports[0].nodePort: Forbidden"),
        ("Service", "{spec: {externalIPs: ['::ffff:127.0.0.1']}}", "loopback"),
        ("EndpointSlice", "{addressType: IPv6}", "endpoints[0].addresses[0]: Invalid value"),
        ("PersistentVolume", "{spec: {nodeAffinity: null}}", "spec.nodeAffinity: Required value"),
        ("PriorityClass", "{metadata: {name: system-mine}}", "metadata.name: Forbidden"),
        ("Role", "{rules: [{verbs: [get], nonResourceURLs: [/]}]}", "namespaced rules cannot apply"),
        (
            "Namespace",
            "{metadata: {labels: {pod-security.kubernetes.io/enforce: strict}}}",
            "must be one of privileged",
        ),
        ("CustomResourceDefinition", "{spec: {group: other.example.com}}", "metadata.name: Invalid value"),
    ];
    for (kind, change, cause) in cases {
        assert_refused(create(patched(&sample(kind), change)), cause);
    }
}

#[test]
fn an_autoscaler_has_only_metrics_that_can_be_followed() {
    let with =
        |metric: &str| patched(&sample("HorizontalPodAutoscaler"), &format!("{{spec: {{metrics: [{{{metric}}}]}}}}"));
    for (kind, field, amounts, fault) in [
        ("Pods", "pods", "value: 1", "pods.target.averageValue: Required"),
        ("External", "external", "value: 1, averageValue: 1", "external.target.value: Forbidden"),
        ("External", "external", "averageUtilization: 1", "external.target.averageValue: Required"),
        ("Object", "object", "value: 1", "object.describedObject.kind: Required"),
        ("Resource", "resource", "value: 1", "resource.target.averageUtilization: Required"),
        ("Resource", "resource", "averageValue: 1, averageUtilization: 1", "resource.target.averageValue: Forbidden"),
        ("ContainerResource", "containerResource", "averageValue: 1", "containerResource.container: Required"),
    ] {
        let name = if kind.ends_with("Resource") { "name: cpu" } else { "metric: {name: hits}" };
        let faulty = with(&format!("type: {kind}, {field}: {{{name}, target: {{type: Value, {amounts}}}}}"));
        assert_refused(create(faulty.clone()), fault);
        update(&decoded(faulty), "{metadata: {labels: {stored: earlier}}}", None).unwrap();
    }
}

#[test]
fn data_is_limited_to_a_mebibyte() {
    let mut map = sample("ConfigMap");
    map.set("data.big", "x".repeat(1 << 20));
    assert_refused(create(map), "Too long: may not be more than 1048576 bytes");
}

#[test]
fn what_is_fixed_cannot_be_updated() {
    let cases = [
        ("Pod", "{spec: {hostname: other}}", "pod updates may not change fields other than"),
        ("Pod", "{spec: {activeDeadlineSeconds: 601}}", "must be less than or equal to previous value"),
        ("Pod", "{spec: {tolerations: null}}", "existing toleration can not be modified"),
        ("Pod", "{spec: {nodeSelector: {disk: slow}}}", "only additions to spec.nodeSelector"),
        ("Pod", "{spec: {schedulingGates: [{name: more}]}}", "only deletion is allowed"),
        ("Deployment", "{spec: {selector: {matchLabels: {a: b}}}}", "field is immutable"),
        ("StatefulSet", "{spec: {serviceName: other}}", "updates to statefulset spec"),
        ("Job", "{spec: {template: {spec: {hostname: other}}}}", "field is immutable"),
        ("ConfigMap", "{data: {a.txt: other}}", "field is immutable when `immutable` is set"),
        ("Secret", "{type: Opaque}", r#"type: Invalid value: "Opaque": field is immutable"#),
        ("Service", "{spec: {clusterIP: 10.96.8.8}}", "may not change once set"),
        ("Node", "{spec: {podCIDR: 10.244.78.0/24}}", "node updates may not change podCIDR"),
        ("PersistentVolumeClaim", "{spec: {resources: {requests: {storage: 2Gi}}}}", "spec is immutable"),
        ("RoleBinding", "{roleRef: {name: other}}", "cannot change roleRef"),
        ("Lease", "{metadata: {uid: other}}", "metadata.uid: Invalid value"),
        (
            "Lease",
            "{metadata: {deletionTimestamp: '2026-01-01T00:00:00Z'}}",
            "metadata.deletionTimestamp: Invalid value",
        ),
    ];
    for (kind, change, cause) in cases {
        assert_refused(update(&create(sample(kind)).unwrap(), change, None), cause);
    }
}

#[test]
fn the_exceptions_to_what_is_fixed_can_be_updated() {
    let cases = [
        ("Pod", "{spec: {containers: [{name: main, image: new}], activeDeadlineSeconds: 5, schedulingGates: null}}"),
        ("Pod", "{spec: {nodeSelector: {zone: a}}}"),
        ("Job", "{spec: {completions: 5, parallelism: 5, template: {spec: {nodeSelector: {zone: a}}}}}"),
        ("PersistentVolumeClaim", "{spec: {volumeName: disk}}"),
    ];
    for (kind, change) in cases {
        assert_eq!(update(&create(sample(kind)).unwrap(), change, None).err(), None, "{change}");
    }
}

#[test]
fn an_object_that_is_going_takes_no_new_finalizer() {
    let mut old = create(sample("Pod")).unwrap();
    old.set("metadata.deletionTimestamp", "2026-01-02T00:00:00Z");
    assert_refused(update(&old, "{metadata: {finalizers: [example.com/more]}}", None), "no new finalizers");
    assert!(!row(&old).is_held(&update(&old, "{metadata: {finalizers: null}}", None).unwrap()));
}

/// Replaces one value somewhere in the object.
fn damage(value: &mut Value, rng: &mut fastrand::Rng) {
    let children: Vec<_> = match &mut *value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(entries) => entries.values_mut().collect(),
        _ => Vec::new(),
    };
    match rng.choice(children).filter(|_| rng.u8(..8) > 0) {
        Some(child) => damage(child, rng),
        None => {
            *value = rng
                .choice(yaml("[null, '', é/.., '-9e99', -1, 9223372036854775807, [], {}, [{}], true]").items(""))
                .unwrap()
                .clone()
        }
    }
}

#[test]
fn a_damaged_object_still_gets_a_verdict_and_a_row() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for sample in samples() {
        let (row, old) = (row(sample), create(sample.clone()).unwrap());
        for _ in 0..40 {
            let mut object = old.clone();
            damage(&mut object, &mut rng);
            row.default(&mut object);
            row.prepare_update(&mut object, &old, rng.choice(&row.subresources).copied().filter(|_| rng.bool()), now());
            refused += usize::from(!row.validate_update(&object, &old, None).is_empty());
            row.prepare_create(&mut object, &User::default(), now());
            assert_eq!(row.cells(&row.from_stored(row.to_stored(object)), now()).len(), row.columns().len());
        }
    }
    assert!(refused > samples().len() * 10, "{refused}");
}
