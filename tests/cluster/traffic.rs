//! Traffic from outside: load balancer addresses, Ingresses and published ports.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::fixture::{Cluster, assert_mentions, eventually, free_port};
use crate::pods::container;

const SERVICES: &str = "/api/v1/namespaces/default/services";
const CURL: &str = "curl --silent --noproxy * --max-time 0.5 --write-out %{http_code}";

fn service(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn announcer(cluster: &Cluster, service: &str) -> String {
    let service = cluster.get(&format!("{SERVICES}/{service}"));
    service["metadata"]["annotations"]["keelson.dev/announced-by"].as_str().unwrap_or_default().into()
}

/// The body and then the status code.
fn output(command: &mut Command) -> String {
    String::from_utf8_lossy(&command.output().unwrap().stdout).into()
}

#[track_caller]
fn answers_outside(cluster: &Cluster, url: &str, expected: &str) {
    let call = || output(cluster.command(&["exec", "outside", "--"]).args(CURL.split(' ')).arg(url));
    eventually(call, |answer| answer.contains(expected));
}

/// Waits until `outside`, without asking, has learnt that both addresses of the example are at `node`.
#[track_caller]
fn moves_to(cluster: &Cluster, node: &str) {
    let link = cluster.on(node, "ip -brief link show eth0");
    let mac = link.split_whitespace().nth(2).unwrap();
    let neighbours = || cluster.on("outside", "ip neighbour show 10.99.0.150; ip neighbour show fd00:99::100");
    eventually(neighbours, |listed| listed.matches(mac).count() == 2);
    answers_outside(cluster, "http://10.99.0.150/", "Hello from balanced-");
}

#[test]
fn a_load_balancer_address_is_reached_from_outside_and_moves_when_its_node_fails() {
    let cluster = Cluster::with_busybox(&["--ip-family=dual", "--arg=network=--announce-lease-seconds=2"]);
    cluster.apply_example("load-balancer.yaml");
    answers_outside(&cluster, "http://10.99.0.150/", "Hello from balanced-");
    answers_outside(&cluster, "http://[fd00:99::100]/", "Hello from balanced-");

    let first = announcer(&cluster, "balanced");
    let second = if first == "node-1" { "node-2" } else { "node-1" };
    let server = container("main", "echo near >/index.html; exec /busybox httpd -fvv -p 0.0.0.0:80");
    cluster.run_pod("near", json!({"nodeName": second, "containers": [server]}));
    cluster.patch("/api/v1/namespaces/default/pods/near", &json!({"metadata": {"labels": {"app": "near"}}}));
    let ports = json!([{"port": 80}]);
    let class = json!({"type": "LoadBalancer", "loadBalancerClass": "example.com/other", "ports": ports});
    cluster.apply(&service("foreign", class));
    let local =
        json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "selector": {"app": "near"}, "ports": ports});
    cluster.apply(&service("local", local));
    answers_outside(&cluster, "http://10.99.0.128/", "near");
    assert_eq!(announcer(&cluster, "local"), second);
    eventually(
        || cluster.get("/api/v1/namespaces/default/pods/near/log").to_string(),
        |log| log.contains("10.99.0.200"),
    );
    assert_eq!(cluster.get(&format!("{SERVICES}/foreign"))["status"], json!({"loadBalancer": {}}));

    // A node that has lost only the API still hears the link, and must give way.
    let first_ip = if first == "node-1" { "10.99.0.11" } else { "10.99.0.12" };
    cluster.on("control-plane", &format!("ip route add blackhole {first_ip}"));
    moves_to(&cluster, second);
    eventually(|| cluster.succeeds(&["logs", "network", "--node", &first]), |log| log.contains("leaving 10.99.0.150"));
    cluster.on("control-plane", &format!("ip route delete blackhole {first_ip}"));

    cluster.on(second, "ip link set eth0 down");
    moves_to(&cluster, &first);
    for mode in ["iptables", "nftables"] {
        cluster.succeeds(&["proxy", "switch", mode, "--node", &first]);
        answers_outside(&cluster, "http://10.99.0.150/", "Hello from balanced-");
    }
}

/// Listens on the host `outside`, as the one endpoint of a new Service with the port `port`.
pub(crate) fn listen_behind(cluster: &Cluster, name: &str, port: u16) -> TcpListener {
    let init = format!("host-init\0outside\0--name\0{}\0", cluster.name);
    let mut processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let process =
        processes.find(|it| std::fs::read_to_string(it.join("cmdline")).is_ok_and(|line| line.ends_with(&init)));
    let namespace = File::open(process.unwrap().join("ns/net")).unwrap();
    let listener = keelson_cni::netlink::within(&namespace, || TcpListener::bind("10.99.0.200:0")).unwrap();
    let subset =
        json!({"addresses": [{"ip": "10.99.0.200"}], "ports": [{"port": listener.local_addr().unwrap().port()}]});
    cluster.apply(&service(name, json!({"ports": [{"port": port}]})));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": name}, "subsets": [subset]}));
    listener
}

/// Greets one client with its request's headers, and then echoes.
fn serve_websocket(listener: TcpListener) {
    std::thread::spawn(move || {
        let mut headers = String::new();
        #[allow(clippy::result_large_err)]
        let note = |request: &Request, response: Response| {
            headers = format!("{:?}", request.headers());
            Ok(response)
        };
        let mut socket = tungstenite::accept_hdr(listener.accept().unwrap().0, note).unwrap();
        socket.send(headers.into()).unwrap();
        let message = socket.read().unwrap();
        socket.send(message).unwrap();
    });
}

#[test]
fn an_ingress_routes_http_tls_and_websockets_from_the_machines_loopback() {
    let [http, https, node_port] = [(); 3].map(|()| free_port());
    let cluster = Cluster::with_busybox(&["--nodes=1", &format!("--publish={http}:80,{https}:443,{node_port}:30080")]);
    let answers = |url: String, options: &[&str], expected: &str| {
        let call = || {
            output(
                Command::new("env")
                    .args(CURL.split(' '))
                    .args(["--connect-to", "::127.0.0.1:"])
                    .args(options)
                    .arg(&url),
            )
        };
        eventually(call, |answer| answer.contains(expected));
    };
    answers(format!("http://shop.example:{http}/"), &[], "404 Not Found");
    cluster.apply_example("ingress.yaml");
    answers(format!("http://shop.example:{http}/"), &[], "Hello from shop-");
    answers(format!("http://other.example:{http}/"), &[], "404 Not Found");
    let status = || cluster.get("/apis/networking.k8s.io/v1/namespaces/default/ingresses/shop")["status"].clone();
    eventually(status, |status| status["loadBalancer"]["ingress"] == json!([{"ip": "10.99.0.1"}]));

    let warnings = || cluster.get("/api/v1/namespaces/default/events?fieldSelector=reason=BadCertificate").to_string();
    eventually(warnings, |events| events.contains("default/shop-tls"));
    answers(
        format!("https://127.0.0.1:{https}/"),
        &["--insecure", "--header", "Host: shop.example"],
        "Hello from shop-",
    );
    // The second certificate renews the first.
    for _ in 0..2 {
        let issued = rcgen::generate_simple_self_signed(["shop.example".into()]).unwrap();
        let files = json!({"tls.crt": issued.cert.pem(), "tls.key": issued.signing_key.serialize_pem()});
        let name = json!({"name": "shop-tls"});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": name, "type": "kubernetes.io/tls", "stringData": files}));
        let trusted = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&trusted, issued.cert.pem()).unwrap();
        for version in ["--http1.1", "--http2"] {
            let options = ["--cacert", trusted.path().to_str().unwrap(), version];
            answers(format!("https://shop.example:{https}/"), &options, "Hello from shop-");
        }
    }

    let ports = json!([{"port": 8080, "nodePort": 30080}]);
    cluster.apply(&service("direct", json!({"type": "NodePort", "selector": {"app": "shop"}, "ports": ports})));
    answers(format!("http://127.0.0.1:{node_port}/"), &[], "Hello from shop-");

    serve_websocket(listen_behind(&cluster, "chat", 80));
    let to = |name: &str| json!({"service": {"name": name, "port": {"number": 80}}});
    let rule = json!({"host": "*.example", "http": {"paths": [{"path": "/chat", "pathType": "Exact", "backend": to("chat")}]}});
    let spec = json!({"defaultBackend": to("shop"), "rules": [rule]});
    cluster.apply(
        &json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "chat"}, "spec": spec}),
    );
    answers(format!("http://other.example:{http}/"), &[], "Hello from shop-");
    let connect =
        || tungstenite::client("ws://any.example/chat", TcpStream::connect(("127.0.0.1", http)).unwrap()).ok();
    let (mut socket, _) = eventually(connect, Option::is_some).unwrap();
    let forwarded =
        [r#""host": "any.example""#, r#""x-forwarded-for": "10.99.0.200""#, r#""x-forwarded-proto": "http""#];
    assert_mentions(socket.read().unwrap().to_text().unwrap(), &forwarded);
    socket.send("there and back".into()).unwrap();
    assert_eq!(socket.read().unwrap(), Message::from("there and back"));
}

#[test]
fn a_published_port_that_is_taken_is_refused_by_its_number() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, cluster) = (taken.local_addr().unwrap().port(), Cluster::reserve());
    let refusal = cluster.fails(&["up", "--offline", &format!("--publish={port}:80")]);
    assert_mentions(&refusal, &[&format!("port {port} of 127.0.0.1"), "--publish LOCAL:80"]);
    cluster.assert_gone();
}
