//! Creating, reading, changing and deleting.

use serde_json::{Value, json};

use crate::harness::{CONFIG_MAPS, Cluster, PODS, named, names, text, version};

#[tokio::test]
async fn a_new_cluster_has_its_built_in_objects_and_describes_itself() {
    let (_cluster, admin) = Cluster::start(&[]);
    let namespaces = admin.get("/api/v1/namespaces").await.ok();
    assert_eq!(names(&namespaces), ["default", "kube-node-lease", "kube-public", "kube-system"]);
    assert_eq!(admin.get("/api/v1/namespaces/default/services/kubernetes").await.ok()["spec"]["clusterIP"], "10.0.0.1");
    let aggregated = admin.with("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList");
    for group in aggregated.get("/apis").await.ok()["items"].as_array().unwrap() {
        for version in group["versions"].as_array().unwrap() {
            let root = format!("/apis/{}/{}", text(&group["metadata"]["name"]), text(&version["version"]));
            for resource in admin.get(&root).await.ok()["resources"].as_array().unwrap() {
                if resource["verbs"].as_array().unwrap().contains(&json!("list")) {
                    admin.get(&format!("{root}/{}", text(&resource["name"]))).await.ok();
                }
            }
        }
    }
    assert!(text(&admin.get("/metrics").await.ok()).contains(r#"apiserver_storage_objects{resource="namespaces"} 4"#));
}

#[tokio::test]
async fn stale_writes_conflict_and_empty_ones_store_nothing() {
    let (_cluster, admin) = Cluster::start(&[]);
    let (path, first) = (format!("{CONFIG_MAPS}/c"), admin.post(CONFIG_MAPS, named("c")).await.ok());
    admin.post(CONFIG_MAPS, named("c")).await.refused(409, r#"configmaps "c" already exists"#);
    let second = admin.merge(&path, json!({"data": {"k": "v"}})).await.ok();
    admin.send("PUT", &path, &first).await.refused(409, "the object has been modified");
    assert_eq!(admin.send("PUT", &path, &second).await.ok(), second);
    admin.merge(&format!("{path}?dryRun=All"), json!({"data": null})).await.ok();
    admin.delete(&format!("{path}?dryRun=All")).await.ok();
    admin.send("DELETE", &path, json!({"preconditions": {"uid": "other"}})).await.refused(409, "Precondition failed");
    assert_eq!(admin.get(&path).await.ok(), second);
}

#[tokio::test]
async fn concurrent_patches_all_take_effect() {
    let (_cluster, admin) = Cluster::start(&[]);
    let path = format!("{CONFIG_MAPS}/c");
    admin.post(CONFIG_MAPS, named("c")).await.ok();
    futures::future::join_all((0..16).map(|key| admin.merge(&path, json!({"data": {key.to_string(): "v"}})))).await;
    assert_eq!(admin.get(&path).await.ok()["data"].as_object().unwrap().len(), 16);
}

#[tokio::test]
async fn malformed_requests_get_a_status() {
    let (_cluster, admin) = Cluster::start(&[]);
    let strict = format!("{CONFIG_MAPS}?fieldValidation=Strict");
    for (path, body, code, message) in [
        (CONFIG_MAPS, "{".to_owned(), 400, ""),
        (CONFIG_MAPS, "[]".to_owned(), 400, "must be a ConfigMap"),
        (CONFIG_MAPS, "[".repeat(100_000), 400, ""),
        (CONFIG_MAPS, " ".repeat(4 << 20), 413, "limit is 3145728"),
        (CONFIG_MAPS, json!({"metadata": 1}).to_string(), 400, "cannot be handled as a ConfigMap"),
        (CONFIG_MAPS, json!({"kind": "Secret"}).to_string(), 400, "does not match the expected kind"),
        (CONFIG_MAPS, json!({"metadata": {"name": "c", "namespace": "other"}}).to_string(), 400, "namespace"),
        (CONFIG_MAPS, named("a/b").to_string(), 422, "metadata.name"),
        (CONFIG_MAPS, "{}".to_owned(), 422, "metadata.name"),
        (&strict, json!({"dta": {}}).to_string(), 400, r#"unknown field "dta""#),
        ("/api/v1/namespaces/absent/configmaps", named("c").to_string(), 404, r#"namespaces "absent" not found"#),
        ("/api/v1/configmaps", named("c").to_string(), 405, ""),
        ("/api/v1/things", "{}".to_owned(), 404, "could not find"),
    ] {
        admin.send("POST", path, body).await.refused(code, message);
    }
    let lenient = admin.post(CONFIG_MAPS, json!({"metadata": {"generateName": "c-"}, "dta": {}})).await;
    assert_eq!(lenient.headers["warning"], r#"299 - "unknown field \"dta\"""#);
}

#[tokio::test]
async fn a_list_is_one_snapshot_in_any_number_of_pages_and_any_form() {
    let (_cluster, admin) = Cluster::start(&[]);
    for name in ["a", "b", "c"] {
        admin.post(CONFIG_MAPS, named(name)).await.ok();
    }
    let first = admin.get(&format!("{CONFIG_MAPS}?limit=2")).await.ok();
    assert_eq!((names(&first), &first["metadata"]["remainingItemCount"]), (vec!["a", "b"], &json!(1)));
    assert_eq!(names(&admin.delete(&format!("{CONFIG_MAPS}?fieldSelector=metadata.name!=a")).await.ok()), ["b", "c"]);
    let rest = admin.get(&format!("{CONFIG_MAPS}?continue={}", text(&first["metadata"]["continue"]))).await.ok();
    assert_eq!((names(&rest), version(&rest)), (vec!["c"], version(&first)));
    let metadata = admin.with("accept", "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io");
    let item = json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": first["items"][0]["metadata"]});
    assert_eq!(metadata.get(CONFIG_MAPS).await.ok()["items"], json!([item]));
    let yaml = admin.with("accept", "application/yaml").get(&format!("{CONFIG_MAPS}/a")).await.ok();
    assert_eq!(keelson_conventions::decode_documents(text(&yaml).as_bytes()).unwrap(), [first["items"][0].clone()]);
    admin.with("accept", "application/vnd.kubernetes.protobuf").get(CONFIG_MAPS).await.refused(406, "application/json");
    let table = admin.with("accept", "application/json;as=Table;v=v1;g=meta.k8s.io").get(CONFIG_MAPS).await.ok();
    assert_eq!((&table["columnDefinitions"][0]["name"], &table["rows"][0]["cells"][0]), (&json!("Name"), &json!("a")));
}

#[tokio::test]
async fn a_finalizer_holds_an_object_and_its_address() {
    let (_cluster, admin) = Cluster::start(&[]);
    let services = "/api/v1/namespaces/default/services";
    let service =
        |metadata: Value| json!({"metadata": metadata, "spec": {"clusterIP": "10.0.0.9", "ports": [{"port": 80}]}});
    admin.post(services, service(json!({"name": "a", "finalizers": ["example.com/hold"]}))).await.ok();
    assert!(admin.delete(&format!("{services}/a")).await.ok()["metadata"]["deletionTimestamp"].is_string());
    admin.post(services, service(json!({"name": "b"}))).await.refused(422, "already allocated");
    admin.merge(&format!("{services}/a"), json!({"metadata": {"finalizers": null}})).await.ok();
    admin.get(&format!("{services}/a")).await.refused(404, "not found");
    admin.post(services, service(json!({"name": "b"}))).await.ok();
}

#[tokio::test]
async fn a_namespace_goes_when_it_is_finalized() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.post("/api/v1/namespaces", named("n")).await.ok();
    let mut namespace = admin.delete("/api/v1/namespaces/n").await.ok();
    assert_eq!(namespace["status"]["phase"], "Terminating");
    let refusal = admin.post("/api/v1/namespaces/n/configmaps", named("c")).await.refused(403, "being terminated");
    assert_eq!(refusal["details"]["causes"][0]["reason"], "NamespaceTerminating");
    namespace["spec"] = json!({});
    admin.send("PUT", "/api/v1/namespaces/n/finalize", namespace).await.ok();
    admin.get("/api/v1/namespaces/n").await.refused(404, "not found");
}

#[tokio::test]
async fn a_pod_is_bound_once_and_evicted_within_its_budget() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.create_pod("p", "", json!({})).await;
    let binding = json!({"target": {"name": "node"}});
    admin.post(&format!("{PODS}/p/binding"), binding.clone()).await.ok();
    admin.post(&format!("{PODS}/p/binding"), binding).await.refused(409, "already assigned");
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    admin.merge(&format!("{PODS}/p/status"), json!({"status": running})).await.ok();

    let budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
    admin.post(budgets, json!({"metadata": {"name": "b"}, "spec": {"minAvailable": 1, "selector": {}}})).await.ok();
    admin.post(&format!("{PODS}/p/eviction"), named("p")).await.refused(429, "disruption budget");
    let status = json!({"status": {"observedGeneration": 1, "disruptionsAllowed": 1}});
    admin.merge(&format!("{budgets}/b/status"), status).await.ok();
    admin.post(&format!("{PODS}/p/eviction"), named("p")).await.ok();
    assert_eq!(admin.get(&format!("{PODS}/p")).await.ok()["metadata"]["deletionGracePeriodSeconds"], 30);
    admin.delete(&format!("{PODS}/p?gracePeriodSeconds=0")).await.ok();
    admin.get(&format!("{PODS}/p")).await.refused(404, "not found");
}

#[tokio::test]
async fn a_burst_cannot_overrun_a_quota() {
    let (_cluster, admin) = Cluster::start(&[]);
    let (quotas, hard) = ("/api/v1/namespaces/default/resourcequotas", json!({"configmaps": "3"}));
    admin.post(quotas, json!({"metadata": {"name": "q"}, "spec": {"hard": hard}})).await.ok();
    admin
        .merge(&format!("{quotas}/q/status"), json!({"status": {"hard": hard, "used": {"configmaps": "0"}}}))
        .await
        .ok();
    futures::future::join_all((0..10).map(|index| admin.post(CONFIG_MAPS, named(&format!("c{index}"))))).await;
    assert_eq!(names(&admin.get(CONFIG_MAPS).await.ok()).len(), 3);
}

#[tokio::test]
async fn applying_creates_and_scaling_takes_over_the_replicas() {
    let (_cluster, admin) = Cluster::start(&[]);
    let path = "/apis/apps/v1/namespaces/default/deployments/d";
    let manifest = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: d}\nspec:\n  replicas: 1\n  \
        selector: {matchLabels: {a: b}}\n  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}";
    let (applier, apply) =
        (admin.with("content-type", "application/apply-patch+yaml"), format!("{path}?fieldManager=me"));
    assert_eq!(applier.send("PATCH", &apply, manifest).await.code, 201);
    let scale = admin.merge(&format!("{path}/scale"), json!({"spec": {"replicas": 3}})).await.ok();
    assert_eq!((&scale["spec"]["replicas"], &scale["status"]["selector"]), (&json!(3), &json!("a=b")));
    applier.send("PATCH", &apply, manifest).await.refused(409, ".spec.replicas");
}

#[tokio::test]
async fn both_event_apis_show_the_same_events_until_they_expire() {
    let (_cluster, admin) = Cluster::start(&["--event-ttl=1s"]);
    let mut events = admin.watch("/apis/events.k8s.io/v1/events", "fieldSelector=regarding.name=p").await;
    let about = json!({"kind": "Pod", "namespace": "default", "name": "p"});
    let event = json!({"metadata": {"name": "e"}, "involvedObject": about, "message": "hello"});
    admin.post("/api/v1/namespaces/default/events", event).await.ok();
    assert_eq!(events.next().await.unwrap()["object"]["note"], "hello");
    assert_eq!(events.summary().await, "DELETED e");
}

#[tokio::test]
async fn an_openapi_document_is_cached_for_ever_under_its_hash() {
    let (_cluster, admin) = Cluster::start(&[]);
    let index = admin.get("/openapi/v3").await.ok();
    let url = text(&index["paths"]["apis/coordination.k8s.io/v1"]["serverRelativeURL"]);
    let document = admin.get(url).await;
    assert!(document.headers["cache-control"].to_str().unwrap().contains("immutable"));
    assert_eq!(admin.with("if-none-match", document.headers["etag"].to_str().unwrap()).get(url).await.code, 304);
    assert!(document.ok()["components"]["schemas"]["io.k8s.api.coordination.v1.Lease"].is_object());
}

/// Real objects with junk in place of one field, through each door that takes a body.
#[tokio::test]
async fn no_mangled_object_makes_the_server_fail() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.create_pod("p", "node", json!({})).await;
    let junk = [json!(null), json!(-1), json!(u64::MAX), json!(""), json!("\u{0}/é"), json!([null]), json!({"": {}})];
    let mut random = fastrand::Rng::with_seed(3);
    for path in [&format!("{PODS}/p"), "/api/v1/namespaces/default/services/kubernetes", "/api/v1/namespaces/default"] {
        let object = admin.get(path).await.ok();
        for _ in 0..40 {
            let mut mangled = object.clone();
            *any_field(&mut mangled, &mut random) = random.choice(&junk).unwrap().clone();
            let doors = [
                ("PUT", "json"),
                ("PATCH", "strategic-merge-patch+json"),
                ("PATCH", "apply-patch+yaml"),
                ("DELETE", "json"),
            ];
            let (method, media_type) = random.choice(doors).unwrap();
            let client = admin.with("content-type", &format!("application/{media_type}"));
            let answer = client.send(method, &format!("{path}?dryRun=All&fieldManager=test"), &mangled).await;
            assert!(answer.code < 500, "{method} {mangled}: {}", answer.body);
        }
    }
}

fn any_field<'a>(value: &'a mut Value, random: &mut fastrand::Rng) -> &'a mut Value {
    let children = value.as_object().map(|fields| fields.len()).or(value.as_array().map(Vec::len)).unwrap_or(0);
    if children == 0 || random.u8(..8) == 0 {
        return value;
    }
    let index = random.usize(..children);
    match value {
        Value::Object(fields) => any_field(fields.values_mut().nth(index).unwrap(), random),
        items => any_field(&mut items[index], random),
    }
}
