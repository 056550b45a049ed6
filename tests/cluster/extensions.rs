//! Webhooks and an aggregated API behind a Service, as the local cluster is set up to reach them.

use std::convert::Infallible;
use std::fs::File;
use std::net::TcpListener;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use nix::sched::{CloneFlags, setns};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::api::{example, with_body};
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{idle, pod};

/// Starts a pod behind the examples' Service. Busybox cannot serve TLS, so the test listens in the pod's network.
fn listen_in_pod(cluster: &Cluster) -> TcpListener {
    let mark = format!("extension-of-{}", cluster.name);
    let mut pod = pod("extension", json!({"containers": [idle(&format!(": {mark}"))]}));
    pod["metadata"]["labels"] = json!({"app": "extension"});
    cluster.apply(&pod);
    cluster.ready_pod("extension", |_| true);
    let mut processes = std::fs::read_dir("/proc").unwrap().flatten().map(|process| process.path());
    let shell =
        processes.find(|path| std::fs::read_to_string(path.join("cmdline")).is_ok_and(|words| words.contains(&mark)));
    let network = File::open(shell.unwrap().join("ns/net")).unwrap();
    let bind = move || setns(network, CloneFlags::CLONE_NEWNET).map(|()| TcpListener::bind("0.0.0.0:8443").unwrap());
    std::thread::spawn(bind).join().unwrap().unwrap()
}

/// Takes client certificates from the published front proxy authority only. Returns the server's own, in base64.
fn acceptor(cluster: &Cluster) -> (TlsAcceptor, String) {
    let published = cluster.get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication");
    let authority = published["data"]["requestheader-client-ca-file"].as_str().unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), keelson_tls::provider());
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let own = rcgen::CertificateParams::new(["extension.default.svc".into()]).unwrap().self_signed(&key).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(keelson_tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.allow_unauthenticated().build().unwrap())
        .with_single_cert(vec![own.der().clone()], key.serialize_der().try_into().unwrap());
    (Arc::new(config.unwrap()).into(), BASE64_STANDARD.encode(own.pem()))
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let Ok(stream) = acceptor.accept(stream).await else { continue };
        let is_proxy = stream.get_ref().1.peer_certificates().is_some();
        let service = hyper::service::service_fn(move |request| answer(request, is_proxy));
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(request: http::Request<Incoming>, is_proxy: bool) -> Result<http::Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let mut review: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or(json!({}));
    let (uid, is_harmless) = (&review["request"]["uid"], review["request"]["object"]["data"]["password"].is_null());
    let patch = BASE64_STANDARD.encode(r#"[{"op": "add", "path": "/metadata/labels", "value": {"owner": "nobody"}}]"#);
    review["response"] = match head.uri.path() {
        "/mutate" => json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch}),
        "/validate" => json!({"uid": uid, "allowed": is_harmless}),
        _ => json!({"for": is_proxy.then(|| head.headers["x-remote-user"].to_str().unwrap())}),
    };
    Ok(http::Response::new(review.to_string()))
}

#[test]
fn the_examples_reach_a_server_in_a_pod_and_name_it_once_it_is_gone() {
    let cluster = Cluster::with_busybox(&["--nodes", "1"]);
    let (acceptor, bundle) = acceptor(&cluster);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.spawn(serve(listen_in_pod(&cluster), acceptor));
    for mut object in [example("admission-webhooks.yaml"), example("api-service.yaml")].concat() {
        match object["kind"].as_str() {
            Some("Service") => {}
            Some("APIService") => object["spec"]["caBundle"] = bundle.as_str().into(),
            _ => object["webhooks"][0]["clientConfig"]["caBundle"] = bundle.as_str().into(),
        }
        cluster.apply(&object);
    }
    let service = || cluster.get("/apis/apiregistration.k8s.io/v1/apiservices/v1.weather.example.com");
    let await_reason = |reason| eventually(service, |service| service["status"]["conditions"][0]["reason"] == reason);
    await_reason("Passed");
    assert_eq!(cluster.get("/apis/weather.example.com/v1/forecasts")["response"]["for"], "keelson-admin");

    cluster.patch("/api/v1/namespaces/default", &json!({"metadata": {"labels": {"example.com/reviewed": "true"}}}));
    let create = |data: Value| {
        let request = http::Request::post("/api/v1/namespaces/default/configmaps");
        let object = json!({"metadata": {"generateName": "c-"}, "data": data});
        cluster
            .try_request(with_body(request, "application/json", &object))
            .map_err(|error| keelson_client::describe(&error))
    };
    assert_eq!(create(json!({})).unwrap()["metadata"]["labels"]["owner"], "nobody");
    assert_mentions(&create(json!({"password": "x"})).unwrap_err(), &["policy.example.com", "denied the request"]);

    drop(runtime);
    cluster.delete("/api/v1/namespaces/default/pods/extension");
    await_reason("MissingEndpoints");
    assert_mentions(&create(json!({})).unwrap_err(), &["policy.example.com", "no endpoints available"]);
}
