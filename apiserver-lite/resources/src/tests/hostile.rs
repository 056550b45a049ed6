//! Objects that are damaged, or merely large.

use keelson_fuzz::{assert_linear, fuzz};

use super::*;

/// All that the API server asks about an object that has been decoded. Returns whether it may be created.
fn handle(row: &Resource, object: &Value) -> bool {
    let (mut created, mut updated) = (object.clone(), object.clone());
    row.prepare_create(&mut created, &User::default(), now());
    row.warnings(&created);
    // With a status, as its subresource can give it one.
    row.cells(object, now());
    let parts = row.subresources.iter().copied();
    let written = parts.filter(|part| matches!(part, Subresource::Status | Subresource::EphemeralContainers));
    for part in written.map(Some).chain([None]) {
        row.prepare_update(&mut updated, object, part, now());
        FieldError::summary(&row.validate_update(&updated, object, part));
    }
    verdict(&row.validate_create(&created), Value::Null).is_ok()
}

#[test]
fn fuzz_objects_of_every_kind() {
    fuzz(samples(), |object| {
        let Some(schema) = Schema::builtin(object.text("apiVersion"), object.text("kind")) else { return false };
        let is_its_row = |row: &&Resource| object["apiVersion"] == row.api_version() && object["kind"] == row.kind;
        let (Some(row), mut object) = (builtin().iter().find(is_its_row), object.clone()) else { return false };
        if schema.normalize(&mut object).is_err() {
            return false;
        }
        row.default(&mut object);
        object.fill("metadata.namespace", row.namespaced.then_some("default"));
        handle(row, &object)
    });
}

/// Fills each list with `size` items. A `#` in an item stands for its number.
fn grown(kind: &str, lists: &[(&str, &str)], size: usize) -> Value {
    let mut object = sample(kind);
    for (path, item) in lists {
        let item = yaml(&format!("[{item}]"))[0].to_string();
        let numbered = |number: usize| serde_json::from_str(&item.replace('#', &number.to_string())).unwrap();
        object.set(path, Vec::<Value>::from_iter((0..size).map(numbered)));
    }
    decoded(object)
}

#[test]
fn lists_that_refer_to_each_other_cost_no_more_than_their_sum() {
    let containers = ("spec.containers", "{name: c#, image: i}");
    let cases: [(&str, &[(&str, &str)]); 10] = [
        ("Pod", &[containers, ("spec.ephemeralContainers", "{name: e#, image: i, targetContainerName: c#}")]),
        (
            "Pod",
            &[
                ("spec.resourceClaims", "{name: r#, resourceClaimName: r}"),
                ("spec.containers", "{name: c#, image: i, resources: {claims: [{name: r#}]}}"),
            ],
        ),
        (
            "Pod",
            &[
                ("spec.initContainers", "{name: s#, image: i, restartPolicy: Always}"),
                ("status.initContainerStatuses", "{name: s#, started: true}"),
            ],
        ),
        ("Pod", &[("spec.readinessGates", "{conditionType: g#}"), ("status.conditions", "{type: g#, status: 'True'}")]),
        ("Service", &[("spec.ports", "{name: p#, port: 80}")]),
        ("CSINode", &[("spec.drivers", "{name: d#, nodeID: here}")]),
        (
            "CustomResourceDefinition",
            &[("spec.versions", "{name: v#, served: true, storage: false}"), ("status.storedVersions", "v#")],
        ),
        (
            "Job",
            &[
                ("spec.template.spec.containers", containers.1),
                ("spec.podFailurePolicy.rules", "{action: Ignore, onExitCodes: {containerName: x, operator: In}}"),
            ],
        ),
        ("Deployment", &[("spec.template.spec.volumes", "{name: Not_A_Name}"), ("metadata.finalizers", "'?'")]),
        ("StatefulSet", &[("spec.volumeClaimTemplates", "{metadata: {name: v#}}")]),
    ];
    for (kind, lists) in cases {
        let what = format!("{kind} with {lists:?}");
        assert_linear(&what, 200, |size| grown(kind, lists, size), |object| handle(row(object), object));
    }
}

#[test]
fn a_table_does_not_spell_out_every_address_with_every_port() {
    let endpoints = |size| {
        let subset =
            json!({"addresses": vec![json!({"ip": "192.0.2.1"}); size], "ports": vec![json!({"port": 1}); size]});
        json!({"apiVersion": "v1", "kind": "Endpoints", "subsets": [subset]})
    };
    assert_linear("columns", 100, endpoints, |object| row(object).cells(object, now()));
    let cells = row(&endpoints(0)).cells(&endpoints(100), now());
    assert_eq!(cells[1], "192.0.2.1:1,192.0.2.1:1,192.0.2.1:1 + 9997 more...");
}
