//! Webhooks and an aggregated API behind a Service, as the local cluster is set up to reach them; and the API server's
//! flags for OpenID Connect, audit and encryption in a whole cluster.

use std::convert::Infallible;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use nix::sched::{CloneFlags, setns};
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::api::{example, send, with_body};
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{idle, pod};

const ISSUER: &str = "https://127.0.0.1:8443";
const PROVIDER_KEY: &[u8] = include_bytes!("../../apiserver-lite/tests/fixtures/test-provider-rsa.der");

/// Starts a pod behind the examples' Service. Busybox cannot serve TLS, so the test listens in the pod's network.
fn listen_in_pod(cluster: &Cluster) -> TcpListener {
    let mark = format!("extension-of-{}", cluster.name);
    let mut pod = pod("extension", json!({"containers": [idle(&format!(": {mark}"))]}));
    pod["metadata"]["labels"] = json!({"app": "extension"});
    cluster.apply(&pod);
    cluster.ready_pod("extension", |_| true);
    listen_beside(&mark, "0.0.0.0:8443")
}

/// Listens in the network of the process whose command line has a mark.
fn listen_beside(mark: &str, address: &'static str) -> TcpListener {
    // A container counts as started a moment before its command has replaced the runtime's.
    let find = || {
        let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|process| process.path());
        processes.find(|path| fs::read_to_string(path.join("cmdline")).is_ok_and(|words| words.contains(mark)))
    };
    let network = File::open(eventually(find, Option::is_some).unwrap().join("ns/net")).unwrap();
    let bind = move || setns(network, CloneFlags::CLONE_NEWNET).map(|()| TcpListener::bind(address).unwrap());
    std::thread::spawn(bind).join().unwrap().unwrap()
}

/// Takes client certificates from the published front proxy authority only.
fn acceptor(cluster: &Cluster, own: &rcgen::Certificate, key: &rcgen::KeyPair) -> TlsAcceptor {
    let published = cluster.get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication");
    let authority = published["data"]["requestheader-client-ca-file"].as_str().unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), keelson_tls::provider());
    let config = rustls::ServerConfig::builder_with_provider(keelson_tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.allow_unauthenticated().build().unwrap())
        .with_single_cert(vec![own.der().clone()], key.serialize_der().try_into().unwrap());
    Arc::new(config.unwrap()).into()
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
    if head.uri.path().starts_with("/.well-known/") {
        return Ok(http::Response::new(provider().to_string()));
    }
    let (uid, is_harmless) = (&review["request"]["uid"], review["request"]["object"]["data"]["password"].is_null());
    let patch = BASE64_STANDARD.encode(r#"[{"op": "add", "path": "/metadata/labels", "value": {"owner": "nobody"}}]"#);
    review["response"] = match head.uri.path() {
        "/mutate" => json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch}),
        "/validate" => json!({"uid": uid, "allowed": is_harmless}),
        _ => json!({"for": is_proxy.then(|| head.headers["x-remote-user"].to_str().unwrap())}),
    };
    Ok(http::Response::new(review.to_string()))
}

/// The provider's discovery document and its keys, in one.
fn provider() -> Value {
    let public = ring::rsa::PublicKeyComponents::<Vec<u8>>::from(RsaKeyPair::from_der(PROVIDER_KEY).unwrap().public());
    let [n, e] = [public.n, public.e].map(|number| BASE64_URL_SAFE_NO_PAD.encode(number));
    json!({"issuer": ISSUER, "jwks_uri": format!("{ISSUER}/.well-known/keys"), "keys": [{"kty": "RSA", "n": n, "e": e}]})
}

fn token(claims: &Value) -> String {
    let [header, claims] =
        [&json!({"alg": "RS256"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let (signed, mut signature) = (format!("{header}.{claims}"), [0; 256]);
    let (key, random) = (RsaKeyPair::from_der(PROVIDER_KEY).unwrap(), ring::rand::SystemRandom::new());
    key.sign(&RSA_PKCS1_SHA256, &random, signed.as_bytes(), &mut signature).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// Writes the files that the flags name.
fn flags(folder: &Path, provider: &rcgen::Certificate) -> Vec<String> {
    fs::write(folder.join("provider.crt"), provider.pem()).unwrap();
    fs::write(folder.join("encryption.yaml"), example("encryption.yaml")[0].to_string()).unwrap();
    let flags = [
        &format!("oidc-issuer-url={ISSUER}"),
        &format!("oidc-ca-file={}/provider.crt", folder.display()),
        "oidc-client-id=keelson",
        "oidc-username-claim=email",
        concat!("audit-policy-file=", env!("CARGO_MANIFEST_DIR"), "/examples/apiserver/audit-policy.yaml"),
        "audit-log-path=-",
        "audit-log-mode=batch",
        &format!("encryption-provider-config={}/encryption.yaml", folder.display()),
        "encryption-provider-config-automatic-reload=true",
    ];
    flags.map(|flag| format!("--arg=apiserver=--{flag}")).into()
}

fn log_in_and_be_audited(cluster: &Cluster, folder: &Path) {
    let kubeconfig = fs::read(cluster.folder().join("kubeconfig")).unwrap();
    let mut kubeconfig = keelson_conventions::decode_documents(&kubeconfig).unwrap().remove(0);
    let claims = json!({"iss": ISSUER, "aud": "keelson", "email": "bob@example.com", "exp": 1_u64 << 40});
    kubeconfig["users"][0]["user"] = json!({"token": token(&claims)});
    fs::write(folder.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let refusal = send(&folder.join("kubeconfig"), http::Request::get("/api/v1/secrets").body(Vec::new()).unwrap());
    assert_mentions(&keelson_client::describe(&refusal.unwrap_err()), &["bob@example.com", "cannot list"]);
    let events = || {
        let log = cluster.succeeds(&["logs", "apiserver", "--node=control-plane"]);
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter(|event| event["user"]["username"] == "bob@example.com").collect::<Vec<_>>()
    };
    assert_eq!(eventually(events, |events| !events.is_empty())[0]["responseStatus"]["code"], 403);
}

fn rotate_the_key(cluster: &Cluster, folder: &Path) {
    let secrets = "/api/v1/namespaces/default/secrets";
    let secret = cluster.create(secrets, &json!({"metadata": {"name": "s"}, "data": {"word": "b3Blbi1zZXNhbWU="}}));
    let mut configuration = example("encryption.yaml").remove(0);
    let keys = configuration["resources"][0]["providers"][0]["aesgcm"]["keys"].as_array_mut().unwrap();
    keys.insert(0, json!({"name": "second", "secret": BASE64_STANDARD.encode([2; 32])}));
    let log = || {
        cluster
            .succeeds(&["logs", "apiserver", "--node=control-plane"])
            .lines()
            .filter(|line| !line.starts_with('{'))
            .collect::<String>()
    };
    fs::write(folder.join("encryption.yaml"), "resources: [").unwrap();
    eventually(log, |log| log.contains("the last good one holds"));
    fs::write(folder.join("encryption.yaml"), configuration.to_string()).unwrap();
    eventually(log, |log| log.contains("reloaded"));
    let store = fs::read(cluster.folder().join("control-plane/store/store.redb")).unwrap();
    let store = String::from_utf8_lossy(&store);
    assert_eq!(
        [":v1:second:", ":v1:first:", "b3Blbi1zZXNhbWU="].map(|part| store.contains(part)),
        [true, false, false]
    );
    assert_eq!(cluster.get(&format!("{secrets}/s")), secret);
}

#[test]
fn the_examples_work_in_a_whole_cluster() {
    let (files, key) =
        (tempfile::tempdir().unwrap(), rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    let names = ["extension.default.svc", "127.0.0.1"].map(String::from);
    let own = rcgen::CertificateParams::new(names).unwrap().self_signed(&key).unwrap();
    let flags = flags(files.path(), &own);
    let cluster = Cluster::with_busybox(&flags.iter().map(String::as_str).chain(["--nodes=1"]).collect::<Vec<_>>());
    let acceptor = acceptor(&cluster, &own, &key);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.spawn(serve(
        listen_beside(&format!("\0--oidc-ca-file={}", files.path().display()), "127.0.0.1:8443"),
        acceptor.clone(),
    ));
    runtime.spawn(serve(listen_in_pod(&cluster), acceptor));
    log_in_and_be_audited(&cluster, files.path());
    rotate_the_key(&cluster, files.path());
    reach_a_server_in_a_pod_and_name_it_once_it_is_gone(&cluster, runtime, &BASE64_STANDARD.encode(own.pem()));
}

fn reach_a_server_in_a_pod_and_name_it_once_it_is_gone(
    cluster: &Cluster,
    runtime: tokio::runtime::Runtime,
    bundle: &str,
) {
    for mut object in [example("admission-webhooks.yaml"), example("api-service.yaml")].concat() {
        match object["kind"].as_str() {
            Some("Service") => {}
            Some("APIService") => object["spec"]["caBundle"] = bundle.into(),
            _ => object["webhooks"][0]["clientConfig"]["caBundle"] = bundle.into(),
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
