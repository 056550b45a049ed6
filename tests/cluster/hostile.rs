//! Input at and past the stated limits, text that wants to be more than text, and secrets that must stay secret.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::panic::catch_unwind;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::api::with_body;
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{PODS, idle, pod};

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const JSON: &str = "application/json";
const YAML: &str = "application/yaml";
const JSON_PATCH: &str = "application/json-patch+json";

/// Would end a quoted word, a line, a rule or a command, if anything took it for more than text.
const TRAP: &str =
    "\"'; $(touch /run/sprung) `touch /run/sprung`\nCOMMIT\n-A PREROUTING -j sprung\n../../sprung %n {{x}}";

/// The cases share one node, whose proxy mode is the one that writes its rules as text.
#[test]
fn hostile_input_is_refused_or_stays_text_and_no_secret_gets_out() {
    let verbose = ["apiserver", "controllers", "scheduler", "dns", "network", "kubelet", "proxy"];
    let verbose = verbose.map(|component| format!("--arg={component}=--log-level=debug"));
    let options = ["--nodes=1", "--proxy-mode=iptables"].into_iter().chain(verbose.iter().map(String::as_str));
    let cluster = Cluster::with_busybox(&Vec::from_iter(options));
    cap(&cluster, "control-plane", "apiserver");
    cap(&cluster, "node-1", "kubelet");
    let cases: [fn(&Cluster); 5] = [
        requests_past_a_limit_are_refused,
        history_is_bounded,
        manifests_past_a_limit_or_out_of_their_folder_are_refused,
        what_users_write_stays_text,
        keys_are_private_and_secrets_reach_no_log,
    ];
    let passed = cases.map(|case| catch_unwind(|| case(&cluster)).is_ok());
    assert_eq!(passed, [true; 5]);
    cluster.succeeds(&["status"]);
}

/// From now on the component dies if it takes more than 768 MiB of memory or a minute of processor time.
fn cap(cluster: &Cluster, host: &str, component: &str) {
    let process = format!("$(grep -lzxs {component} /proc/[0-9]*/cmdline | sort -t/ -k3n | head -1 | cut -d/ -f3)");
    cluster.on(host, &format!("prlimit --data={} --cpu=60 --pid {process}", 768 << 20));
}

#[track_caller]
fn assert_refused(cluster: &Cluster, request: http::Request<Vec<u8>>, code: u16, cause: &str) {
    let error = cluster.try_request(request).map(drop).expect_err(cause);
    let message = keelson_client::describe(&error);
    assert_eq!(keelson_client::status_code(&error), Some(code), "{cause}: {message:.500}");
    assert!(message.contains(cause), "{cause}: {message:.500}");
}

fn requests_past_a_limit_are_refused(cluster: &Cluster) {
    let nested = |levels| format!("{}{}", "[".repeat(levels), "]".repeat(levels));
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let aliases = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    let revision = format!(r#"{{"metadata": {{"name": "deep"}}, "revision": 1, "data": {{"a": {}}}}}"#, nested(110));
    let crowd =
        format!(r#"{{"metadata": {{"name": "p"}}, "spec": {{"containers": [{}{{}}]}}}}"#, "{},".repeat(1_000_000));
    for (path, media_type, body, code, cause) in [
        (CONFIG_MAPS, JSON, " ".repeat((3 << 20) + 1), 413, "limit is 3145728"),
        (CONFIG_MAPS, JSON, nested(1 << 20), 400, "recursion limit"),
        ("/apis/apps/v1/namespaces/default/controllerrevisions", JSON, revision, 400, "100 levels"),
        (CONFIG_MAPS, YAML, format!("a: {}", nested(65)), 400, "YAML"),
        (CONFIG_MAPS, YAML, aliases, 400, "YAML"),
        (PODS, JSON, crowd, 400, "more than 100000 objects"),
    ] {
        let request = http::Request::post(path).header("content-type", media_type);
        assert_refused(cluster, request.body(body.into_bytes()).unwrap(), code, cause);
    }

    cluster.create(CONFIG_MAPS, &json!({"metadata": {"name": "patched"}, "data": {"a": "x".repeat(512 << 10)}}));
    let copy = |number| json!({"op": "copy", "from": "/data", "path": format!("/data/{number}")});
    for (operations, code, cause) in [
        (Value::from(vec![json!({"op": "remove", "path": "/x"}); 10_001]), 413, "10000"),
        ((0..64).map(copy).collect(), 400, "copies more than"),
    ] {
        let request = with_body(http::Request::patch(format!("{CONFIG_MAPS}/patched")), JSON_PATCH, &operations);
        assert_refused(cluster, request, code, cause);
    }
}

fn history_is_bounded(cluster: &Cluster) {
    let (path, filler) = (format!("{CONFIG_MAPS}/busy"), "x".repeat(1000 << 10));
    let first = cluster.create(CONFIG_MAPS, &json!({"metadata": {"name": "busy"}, "data": {"a": filler}}));
    for round in 0..18 {
        let change = json!({"data": {"round": round.to_string()}});
        let only_metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let request = http::Request::patch(&path).header("accept", only_metadata);
        cluster.request(with_body(request, "application/merge-patch+json", &change));
    }
    let version = first["metadata"]["resourceVersion"].as_str().unwrap();
    let list = http::Request::get(format!("{CONFIG_MAPS}?resourceVersionMatch=Exact&resourceVersion={version}"));
    assert_refused(cluster, list.body(Vec::new()).unwrap(), 410, "too old");
}

fn manifests_past_a_limit_or_out_of_their_folder_are_refused(cluster: &Cluster) {
    let plain = pod("p", json!({"containers": [idle("true")], "volumes": [{"name": "v", "emptyDir": {}}]}));
    let mut manifests = vec![("large".to_owned(), " ".repeat(2 << 20)), ("deep".to_owned(), "[".repeat(1 << 19))];
    for pointer in ["/metadata/name", "/metadata/namespace", "/spec/containers/0/name", "/spec/volumes/0/name"] {
        let mut manifest = plain.clone();
        *manifest.pointer_mut(pointer).unwrap() = "../../sprung".into();
        assert_refused_by_the_api(cluster, &manifest, pointer);
        manifests.push((pointer.replace('/', "_"), manifest.to_string()));
    }
    for (name, text) in &manifests {
        fs::write(cluster.folder().join(format!("node-1/manifests/{name}.json")), text).unwrap();
    }
    let unnoticed = || {
        let log = cluster.succeeds(&["logs", "kubelet"]);
        Vec::from_iter(manifests.iter().map(|(name, _)| name).filter(|name| !log.contains(&format!("{name}.json: "))))
    };
    eventually(unnoticed, Vec::is_empty);
}

fn assert_refused_by_the_api(cluster: &Cluster, pod: &Value, pointer: &str) {
    let (code, cause) = if pointer.ends_with("namespace") { (400, "namespace") } else { (422, "../../sprung") };
    assert_refused(cluster, with_body(http::Request::post(PODS), JSON, pod), code, cause);
}

fn what_users_write_stays_text(cluster: &Cluster) {
    let keys = ["note", "keelson.dev/balancing", "keelson.dev/crash-backoff-max", "kubernetes.io/config.hash"];
    let annotations = Value::from_iter(keys.map(|key| (key, TRAP)));
    let note = json!({"fieldPath": "metadata.annotations['note']"});
    let mut main = idle("true");
    main["env"] = json!([{"name": "NOTE", "valueFrom": {"fieldRef": note}}]);
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    main["ports"] = json!([{"containerPort": 80, "hostPort": 8080}]);
    let volumes = json!([{"name": "v", "downwardAPI": {"items": [{"path": "note", "fieldRef": note}]}}]);
    let mut trapped = pod("trapped", json!({"containers": [main], "volumes": volumes}));
    trapped["metadata"]["annotations"] = annotations.clone();
    trapped["metadata"]["labels"] = json!({"app": TRAP});
    assert_refused(cluster, with_body(http::Request::post(PODS), JSON, &trapped), 422, "metadata.labels");
    trapped["metadata"]["labels"] = json!({"app": "trapped"});
    cluster.create(PODS, &trapped);
    let spec = json!({"selector": {"app": "trapped"}, "ports": [{"port": 80}]});
    let service = json!({"metadata": {"name": "trapped", "annotations": annotations}, "spec": spec});
    cluster.create("/api/v1/namespaces/default/services", &service);

    let running = cluster.ready_pod("trapped", |_| true);
    assert_eq!(cluster.exec_in("trapped", r#"printf %s "$NOTE"; /busybox cat /v/note"#), TRAP.repeat(2));
    let address = running["status"]["podIP"].as_str().unwrap();
    let rules = eventually(|| cluster.on("node-1", "iptables-save"), |rules| rules.matches(address).count() > 1);
    assert!(!rules.contains("sprung"), "{rules}");
    cluster.succeeds(&["proxy", "verify"]);
    assert_eq!(cluster.on("node-1", "find /run /var/log /var/lib -name 'sprung*' 2>/dev/null; true"), "");
}

fn keys_are_private_and_secrets_reach_no_log(cluster: &Cluster) {
    let (secrets, secret) = ("/api/v1/namespaces/default/secrets", uuid::Uuid::new_v4().simple().to_string());
    cluster.create(secrets, &json!({"metadata": {"name": "s"}, "stringData": {"key": secret}}));
    let broken = json!({"metadata": {"name": "bad"}, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": secret}});
    assert!(cluster.try_request(with_body(http::Request::post(secrets), JSON, &broken)).is_err());
    let mut main = idle("true");
    main["envFrom"] = json!([{"secretRef": {"name": "s"}}]);
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    cluster
        .run_pod("knowing", json!({"containers": [main], "volumes": [{"name": "v", "secret": {"secretName": "s"}}]}));
    let token = cluster.exec_in("knowing", "/busybox cat /var/run/secrets/kubernetes.io/serviceaccount/token");

    let kubeconfig = fs::read_to_string(cluster.folder().join("kubeconfig")).unwrap();
    let user = &keelson_conventions::decode_documents(kubeconfig.as_bytes()).unwrap()[0]["users"][0]["user"];
    let key = user["client-key-data"].as_str().unwrap();
    let damaged = tempfile::NamedTempFile::new().unwrap();
    fs::write(&damaged, format!("users:\n- name: u\n  user:\n    client-key-data: {key}\n   token: [{secret}\n"))
        .unwrap();
    let complaint = cluster.fails(&["scheduler", "--kubeconfig", damaged.path().to_str().unwrap()]);
    assert_mentions(&complaint, &["kubeconfig", "line 5"]);

    let mut public =
        vec![("the complaint".to_owned(), complaint), ("events".into(), cluster.get("/api/v1/events").to_string())];
    let mut keys = 0;
    for file in walkdir::WalkDir::new(cluster.folder()).max_depth(3).into_iter().flatten() {
        let (path, metadata) = (file.path().display().to_string(), file.metadata().unwrap());
        if !metadata.is_file() || path.contains("/bin/") {
            continue;
        }
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
        if path.ends_with(".log") {
            public.push((path, text));
        } else if text.contains("PRIVATE KEY-----")
            || text.contains("client-key-data")
            || text.contains(&STANDARD.encode(&secret))
        {
            keys += 1;
            assert_eq!(metadata.permissions().mode() & 0o077, 0, "others may read {path}");
        }
    }
    assert!(keys > 5 && public.len() > 5);
    for (place, text) in &public {
        for hidden in
            [secret.as_str(), &STANDARD.encode(&secret), &token, &key[..24], &key[key.len() - 24..], "PRIVATE KEY"]
        {
            assert_eq!(text.lines().find(|line| line.contains(hidden)), None, "in {place}");
        }
    }
}
