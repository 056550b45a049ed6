use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use keelson_client::{Name, Update};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::backends::{SERVICE_LABEL, Service, Slice};
use crate::class::{CONTROLLER, Class};
use crate::observe::Change;

fn typed<K: DeserializeOwned>(value: Value) -> K {
    serde_json::from_str(&value.to_string()).unwrap()
}

fn backend(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

/// Each rule is `HOST TYPE PATH`, with `-` for no host, and leads to a Service whose name is the rule itself.
fn rules(rules: &[&str]) -> Value {
    let rule = |text: &&str| {
        let [host, kind, path] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
        let paths = json!([{"pathType": kind, "path": path, "backend": backend(text)}]);
        json!({"host": (host != "-").then_some(host), "http": {"paths": paths}})
    };
    json!({"rules": rules.iter().map(rule).collect::<Value>()})
}

/// A listed cluster with our class as the default, and these Ingresses, the oldest first.
fn model(specs: &[Value]) -> Model {
    let annotations = json!({"ingressclass.kubernetes.io/is-default-class": "true"});
    let class =
        Class::parse(typed(json!({"metadata": {"annotations": annotations}, "spec": {"controller": CONTROLLER}})));
    let ingresses = specs.iter().zip(1..).map(|(spec, day)| {
        let (name, created) = ((9 - day).to_string(), format!("2030-01-0{day}T00:00:00Z"));
        let metadata = json!({"namespace": "test", "name": name, "creationTimestamp": created});
        (Name::new("test", &name), typed(json!({"metadata": metadata, "spec": spec})))
    });
    let mut model = Model::default();
    model.absorb(Change::Ingresses(Update::All(ingresses.collect())));
    model.absorb(Change::Classes(Update::All([(Name::new("", "keelson"), class.unwrap())].into())));
    model.absorb(Change::Secrets(Update::All(BTreeMap::new())));
    model.absorb(Change::Services(Update::All(BTreeMap::new())));
    assert!(model.settle().is_none() && model.routes.is_none(), "slices are not listed yet");
    model.absorb(Change::Slices(Update::All(BTreeMap::new())));
    model.settle().unwrap();
    model
}

fn service_at(model: &Model, host: &str, path: &str) -> String {
    let route = model.routes.as_ref().unwrap().find(host, path);
    route.map(|route| route.backend.as_ref().unwrap().service.name.to_string()).unwrap_or_default()
}

fn problems(model: &Model, reason: &str) -> Vec<String> {
    let all = model.routes.as_ref().unwrap().problems.iter();
    all.filter(|problem| problem.reason == reason).map(|problem| problem.message.clone()).collect()
}

#[test]
fn the_most_specific_host_and_then_the_longest_path_wins() {
    let all = ["a.test Prefix /app/", "a.test Exact /app", "a.test Prefix /app/v2", "*.test Prefix /", "- Prefix /any"];
    let model = model(&[rules(&all)]);
    for (host, path, expected) in [
        ("a.test", "/app", all[1]),
        ("A.Test.", "/app/", all[0]),
        ("a.test", "/app/v2", all[2]),
        ("a.test", "/app/v2/x", all[2]),
        ("a.test", "/app/v22", all[0]),
        ("a.test", "/application", all[3]),
        ("a.test", "/App", all[3]),
        ("a.test", "/x/..//%61pp/./v2", all[2]),
        ("a.test", "/app/%2e%2e/x", all[3]),
        ("b.test", "/any", all[3]),
        ("b.b.test", "/any/", all[4]),
        ("test", "/", ""),
    ] {
        assert_eq!(service_at(&model, host, path), expected, "{host}{path}");
    }
}

#[test]
fn the_older_ingress_keeps_a_path_and_a_hosts_own_default_comes_before_the_clusters() {
    let mut newer = rules(&["a.test Prefix /x/", "a.test Prefix /y"]);
    newer["defaultBackend"] = backend("own");
    let mut foreign = rules(&["b.test Prefix /"]);
    foreign["ingressClassName"] = "nginx".into();
    let model = model(&[json!({"defaultBackend": backend("general")}), rules(&["a.test Prefix /x"]), newer, foreign]);
    let found = [("a.test", "/x"), ("a.test", "/y"), ("a.test", "/"), ("b.test", "/")];
    let found = found.map(|(host, path)| service_at(&model, host, path));
    assert_eq!(found, ["a.test Prefix /x", "a.test Prefix /y", "own", "general"]);
    assert_eq!(problems(&model, "RuleConflict"), ["a.test/x/ is already routed by the Ingress test/7"]);
}

#[test]
fn a_certificate_serves_its_hosts_however_its_file_was_saved_and_a_bad_one_is_reported() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["*.test".into()]).unwrap());
    let mut model = model(&[json!({"tls": [{"hosts": ["*.test"], "secretName": "tls"}]})]);
    assert_eq!(problems(&model, "BadCertificate"), ["there is no kubernetes.io/tls Secret test/tls"]);
    for (key, problem) in [
        (own.signing_key.serialize_pem(), None),
        (other.signing_key.serialize_pem(), Some("the Secret test/tls: tls.key is not the key of tls.crt")),
        ("-----BEGIN".into(), Some("the Secret test/tls: tls.key holds no PEM private key")),
    ] {
        let saved = |pem: String| ByteString(format!("\u{feff}{}", pem.replace('\n', "\r\n")).into());
        let data = [("tls.crt".into(), saved(own.cert.pem())), ("tls.key".into(), saved(key))];
        let certificate = certificates::parse(&Secret { data: Some(data.into()), ..Default::default() });
        model.absorb(Change::Secrets(Update::One(Name::new("test", "tls"), Some(certificate))));
        assert_eq!(model.settle().unwrap().first().map(|it| it.message.as_str()), problem);
        let served = ["a.test", "a.b.test", ""].map(|name| model.routes.as_ref().unwrap().certificate(name).is_some());
        assert_eq!(served, [problem.is_none(), false, false]);
    }
}

#[test]
fn our_address_is_written_to_our_ingresses_and_only_it_is_taken_from_others() {
    let own = [typed(json!({"ip": "192.0.2.1"}))];
    for (shown, is_ours, written) in [
        ("192.0.2.1", true, None),
        ("192.0.2.2", true, Some(1)),
        ("192.0.2.1", false, Some(0)),
        ("192.0.2.2", false, None),
    ] {
        let ingress = typed(json!({"status": {"loadBalancer": {"ingress": [{"ip": shown}]}}}));
        assert_eq!(controller::status_change(&ingress, is_ours, &own).map(<[_]>::len), written);
    }
}

/// Puts each endpoint, with its conditions, in a slice of its own behind the Service `web`.
fn behind_web(app_protocol: &str, endpoints: &[(SocketAddr, Value)]) -> Model {
    let mut model = model(&[json!({"defaultBackend": backend("web")})]);
    let service = Service::parse(typed(json!({"spec": {"ports": [{"port": 80, "appProtocol": app_protocol}]}})));
    model.absorb(Change::Services(Update::One(Name::new("test", "web"), service)));
    for (address, conditions) in endpoints {
        let slice = Slice::parse(typed(json!({
            "metadata": {"namespace": "test", "labels": {SERVICE_LABEL: "web"}},
            "addressType": "IPv4",
            "ports": [{"port": address.port()}],
            "endpoints": [{"addresses": [address.ip()], "conditions": conditions}],
        })));
        model.absorb(Change::Slices(Update::One(Name::new("test", &address.to_string()), slice)));
    }
    model.settle();
    model
}

#[test]
fn terminating_endpoints_are_used_only_when_no_ready_one_is_left() {
    let states = [json!({"ready": false}), json!({"ready": false, "serving": true, "terminating": true}), json!({})];
    let all: Vec<_> = (1..).map(|port| SocketAddr::from(([192, 0, 2, 1], port))).zip(states).collect();
    for (count, expected) in [(1, None), (2, Some(vec![all[1].0])), (3, Some(vec![all[2].0]))] {
        let model = behind_web("http", &all[..count]);
        let backend = model.routes.as_ref().unwrap().find("", "/").unwrap().backend.as_ref().unwrap();
        assert_eq!(model.backends.endpoints(backend).map(|it| it.addresses), expected);
    }
}

/// Answers with the request's version, target and body, or never if that target is `/hang`.
async fn echo(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        let service = service_fn(|request: Request<Incoming>| async move {
            if request.uri().path() == "/hang" {
                std::future::pending::<()>().await;
            }
            let head = format!("{:?} {}", request.version(), request.uri().path_and_query().unwrap());
            let body = request.into_body().collect().await.unwrap().to_bytes();
            Ok::<_, Infallible>(Response::new(format!("{head} {}", String::from_utf8_lossy(&body))))
        });
        let builder = auto::Builder::new(TokioExecutor::new());
        tokio::spawn(async move { builder.serve_connection(TokioIo::new(stream), service).await.ok() });
    }
}

async fn open_door(model: Model, patience: Duration) -> SocketAddr {
    let door = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = door.local_addr().unwrap();
    tokio::spawn(listen::serve(door, None, Forwarder::new(Arc::new(RwLock::new(model)), patience)));
    address
}

/// `rest` is the last headers, the empty line and the body.
async fn call(door: SocketAddr, method_and_target: &str, rest: &str) -> String {
    let (mut client, mut answer) = (TcpStream::connect(door).await.unwrap(), String::new());
    let request = format!("{method_and_target} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{rest}");
    client.write_all(request.as_bytes()).await.unwrap();
    client.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn a_request_that_got_no_answer_is_repeated_only_if_that_is_safe() {
    for (start, rest, status) in
        [("GET /", "\r\n", "200"), ("POST /", "\r\n", "502"), ("GET /", "Content-Length: 1\r\n\r\n!", "502")]
    {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let model = behind_web("http", &[(server.local_addr().unwrap(), json!({}))]);
        tokio::spawn(async move {
            server.accept().await.unwrap().0.read_u8().await.unwrap();
            echo(server).await;
        });
        let answer = call(open_door(model, Duration::from_secs(60)).await, start, rest).await;
        assert_eq!(answer.split(' ').nth(1), Some(status), "{start} {rest}");
    }
}

#[tokio::test]
async fn a_request_reaches_a_live_endpoint_whole_or_fails_with_the_right_status() {
    let (server, closed) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), tokio::net::TcpSocket::new_v4().unwrap());
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let [live, dead] = [server.local_addr(), closed.local_addr()].map(|address| (address.unwrap(), json!({})));
    tokio::spawn(echo(server));
    for (protocol, endpoints, target, expected) in [
        ("http", vec![dead.clone(), live.clone()], "/a/../%62?c", "HTTP/1.1 /a/../%62?c body"),
        ("kubernetes.io/h2c", vec![dead.clone(), live.clone()], "/", "HTTP/2.0 / body"),
        ("http", vec![live], "/hang", "504 Gateway Timeout\n"),
        ("http", vec![dead], "/", "502 Bad Gateway\n"),
        ("http", vec![], "/", "503 Service Unavailable\n"),
    ] {
        let patience = Duration::from_millis(if target == "/hang" { 10 } else { 60_000 });
        let door = open_door(behind_web(protocol, &endpoints), patience).await;
        // The first endpoint is drawn by lot.
        let framings = [
            ("POST", "Content-Length: 4\r\n\r\nbody"),
            ("GET", "Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n"),
        ];
        for (method, rest) in framings.into_iter().cycle().take(10) {
            let answer = call(door, &format!("{method} {target}"), rest).await;
            assert!(answer.ends_with(expected), "{answer}");
        }
    }
}
