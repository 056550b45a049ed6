//! Parts of a pod that only a real kernel, server or client can show to work.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::{SinkExt, StreamExt};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};

use super::node::{NODE, Node, mounting};
use crate::fixture::{assert_mentions, eventually};
use crate::pods::{PODS, idle, main_status};

pub(super) fn mounts_probes_and_old_clients_work_as_upstreams_do(node: &Node) {
    mounts_propagate_only_the_way_that_was_asked(node);
    a_recursive_read_only_mount_needs_a_runtime_that_has_it(node);
    https_probes_take_any_certificate_and_judge_the_answer(node);
    a_local_volume_is_handed_to_the_pods_group(node);
    the_older_websocket_protocols_carry_exec_and_port_forward(node);
}

fn mounts_propagate_only_the_way_that_was_asked(node: &Node) {
    let mut spec = mounting(idle("true"), "/run/shared", "DirectoryOrCreate");
    let mount = |way: &str| json!({"name": "v", "mountPath": format!("/{way}"), "mountPropagation": way});
    spec["containers"][0]["volumeMounts"] = json!(["None", "HostToContainer", "Bidirectional"].map(mount));
    spec["containers"][0]["securityContext"] = json!({"privileged": true});
    node.run("propagating", spec);
    let mount_at = |busybox: &str, path: &str| {
        format!("{busybox} mkdir {path} && {busybox} mount -t tmpfs none {path} && : >{path}/mark")
    };
    node.sh(&mount_at("busybox", "/run/shared/of-node"));
    for way in ["None", "HostToContainer", "Bidirectional"] {
        let script = mount_at("/busybox", &format!("/{way}/of-{way}"));
        assert_eq!(node.exec_in("propagating", &script), "");
    }
    let in_pod = node.exec_in("propagating", "echo /*/of-node/mark");
    assert_eq!(in_pod, "/Bidirectional/of-node/mark /HostToContainer/of-node/mark\n");
    assert_eq!(node.sh("cd /run/shared; LC_ALL=C ls */mark"), "of-Bidirectional/mark\nof-node/mark\n");
}

fn a_recursive_read_only_mount_needs_a_runtime_that_has_it(node: &Node) {
    let spec = |mode: &str| {
        let mut spec = mounting(idle("true"), "/run/shared", "Directory");
        spec["containers"][0]["volumeMounts"] =
            json!([{"name": "v", "mountPath": "/v", "readOnly": true, "recursiveReadOnly": mode}]);
        spec
    };
    let has_it = node.get(NODE)["status"]["runtimeHandlers"][0]["features"]["recursiveReadOnlyMounts"] == true;
    node.place("insisting", spec("Enabled"));
    let pod = node.run("willing", spec("IfPossible"));
    assert_eq!(main_status(&pod)["volumeMounts"][0]["recursiveReadOnly"], if has_it { "Enabled" } else { "Disabled" });
    for (path, is_read_only) in [("/v/new", true), ("/v/of-node/new", has_it)] {
        assert_eq!(node.exec_in("willing", &format!("/busybox touch {path}")).contains("Read-only"), is_read_only);
    }
    let outcome = if has_it { "running" } else { "which the runtime does not support" };
    eventually(|| main_status(&node.find_pod("insisting"))["state"].to_string(), |state| state.contains(outcome));
}

fn https_probes_take_any_certificate_and_judge_the_answer(node: &Node) {
    let api = node.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes");
    let probing = |path: &str| {
        let (host, port) = (&api["endpoints"][0]["addresses"][0], &api["ports"][0]["port"]);
        let mut main = idle("true");
        main["readinessProbe"] =
            json!({"periodSeconds": 1, "httpGet": {"scheme": "HTTPS", "host": host, "port": port, "path": path}});
        json!({"containers": [main]})
    };
    node.place("refused", probing("/api/v1/secrets"));
    node.run("answered", probing("/livez"));
    node.event("refused", "Unhealthy", "HTTP probe failed with statuscode: 40");
    assert_eq!(main_status(&node.find_pod("refused"))["ready"], false);
}

fn a_local_volume_is_handed_to_the_pods_group(node: &Node) {
    node.sh("mkdir -m 700 /var/lib/disk && echo kept >/var/lib/disk/old");
    node.apply_example("kubelet/local-volume.yaml");
    node.ready_pod("local-reader", |_| true);
    assert_eq!(node.exec_in("local-reader", "/busybox cp /data/old /data/new"), "");
    assert_eq!(node.sh("cd /var/lib/disk; cat new; stat -c %g old new"), "kept\n2000\n2000\n");
}

fn the_older_websocket_protocols_carry_exec_and_port_forward(node: &Node) {
    node.run("server", json!({"containers": [idle("echo served >/index.html; /busybox httpd -p 8080 -h /")]}));
    let script = "read word; echo $word; echo warned >&2; exit 3";
    let exec = format!(
        "exec?stdin=true&stdout=true&stderr=true&command=/busybox&command=sh&command=-c&command={}",
        url::form_urlencoded::byte_serialize(script.as_bytes()).collect::<String>()
    );
    for (protocol, ending) in [
        ("channel.k8s.io", "non-zero exit code"),
        ("base64.channel.k8s.io", "non-zero exit code"),
        ("v4.channel.k8s.io", "NonZeroExitCode"),
        ("v4.base64.channel.k8s.io", "NonZeroExitCode"),
    ] {
        let [_, output, errors, status] = converse(node, &exec, protocol, "echoed\n");
        assert_eq!((output.as_str(), errors.as_str()), ("echoed\n", "warned\n"), "{protocol}");
        assert_mentions(&status, &[ending]);
    }
    let fetch = || converse(node, "portforward?ports=8080", "v4.channel.k8s.io", "GET / HTTP/1.0\r\n\r\n");
    eventually(fetch, |[data, ..]| data.ends_with("served\n"));
}

/// Sends `input` on the first channel, and returns all that comes on each.
fn converse(node: &Node, route: &str, protocol: &str, input: &str) -> [String; 4] {
    let request = http::Request::get(format!("{PODS}/server/{route}"))
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", generate_key())
        .header("sec-websocket-protocol", protocol);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let api = keelson_client::connect(Some(&node.folder().join("kubeconfig")), "test").await.unwrap();
        let answer = api.send(request.body(Vec::new().into()).unwrap()).await.unwrap();
        assert_eq!(answer.status(), 101, "{route} over {protocol}");
        assert_eq!(answer.headers()["sec-websocket-protocol"], protocol);
        let upgraded = TokioIo::new(hyper::upgrade::on(answer).await.unwrap());
        let mut socket = WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await;
        let is_text = protocol.contains("base64");
        let first = if is_text {
            Message::text(format!("0{}", STANDARD.encode(input)))
        } else {
            Message::binary([&[0], input.as_bytes()].concat())
        };
        socket.send(first).await.unwrap();
        let mut channels = <[String; 4]>::default();
        while let Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) = socket.next().await {
            let bytes = message.into_data();
            let (channel, data) = bytes.split_first().unwrap();
            let (channel, data) =
                if is_text { (channel - b'0', STANDARD.decode(data).unwrap()) } else { (*channel, data.into()) };
            channels[usize::from(channel)] += &String::from_utf8_lossy(&data);
        }
        channels
    })
}
