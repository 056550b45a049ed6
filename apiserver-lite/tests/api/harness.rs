//! Starts a server of its own for a test, and talks to it.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use clap::Parser;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keelson_tls::{KeyHolder, provider};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use rustls::{ClientConfig, RootCertStore, ServerConfig, pki_types::PrivateKeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpStream, sync::Notify, task::JoinHandle, time::timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// What every certificate is good for: loopback, and the Service of the examples.
const NAMES: [&str; 2] = ["127.0.0.1", "extension.default.svc"];

pub(crate) const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";

#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    #[command(flatten)]
    options: keelson_apiserver::Options,
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn issue(&self, name: &str, group: &str) -> (Certificate, KeyPair) {
        let (mut params, key) = (CertificateParams::new(NAMES.map(String::from)).unwrap(), new_key());
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, group);
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        let (certificate, key) = self.issue("server", "servers");
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_client_cert_verifier(KeyHolder::new(Vec::new()));
        let config = config.with_single_cert(vec![certificate.into()], der(&key));
        Arc::new(config.unwrap()).into()
    }
}

pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn der(key: &KeyPair) -> PrivateKeyDer<'static> {
    key.serialize_der().try_into().unwrap()
}

/// A folder for the files that flags name.
pub(crate) struct Files(TempDir);

impl Files {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn flag(&self, flag: &str, content: impl AsRef<[u8]>) -> String {
        self.write(flag, content);
        format!("--{flag}={}", self.path(flag).display())
    }
}

pub(crate) struct Cluster {
    address: SocketAddr,
    pub(crate) authority: Authority,
    stop: Arc<Notify>,
    serving: JoinHandle<()>,
    _folder: TempDir,
}

impl Cluster {
    /// The server and its administrator. The token `ann` is a user without any grant.
    pub(crate) fn start(flags: &[&str]) -> (Self, Client) {
        let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::new());
        let (certificate, key) = authority.issue("apiserver", "servers");
        let mut words = vec!["apiserver".to_owned(), "--advertise-address=192.0.2.1".to_owned()];
        if !flags.iter().any(|flag| flag.starts_with("--etcd-servers")) {
            words.push(format!("--data-dir={}", folder.path().join("data").display()));
        }
        for (flag, content) in [
            ("tls-cert-file", certificate.pem()),
            ("tls-private-key-file", key.serialize_pem()),
            ("client-ca-file", authority.0.pem()),
            ("kubelet-certificate-authority", authority.0.pem()),
            ("service-account-signing-key-file", new_key().serialize_pem()),
            ("token-auth-file", "ann,ann,1,staff".into()),
        ] {
            fs::write(folder.path().join(flag), content).unwrap();
            words.push(format!("--{flag}={}", folder.path().join(flag).display()));
        }
        words.extend(flags.iter().map(|flag| flag.to_string()));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, options) = (listener.local_addr().unwrap(), Arguments::parse_from(words).options);
        let stop = Arc::new(Notify::new());
        let serving = keelson_apiserver::serve(options, vec![listener], Arc::clone(&stop).notified_owned());
        let serving = tokio::spawn(async { serving.await.unwrap() });
        let cluster = Self { address, authority, stop, serving, _folder: folder };
        let admin = cluster.certified(&cluster.authority, "admin", "system:masters");
        (cluster, admin)
    }

    /// As a signal would.
    pub(crate) async fn stop(self) {
        self.stop.notify_one();
        timeout(PATIENCE, self.serving).await.unwrap().unwrap();
    }

    fn client(&self, identity: Option<(Certificate, KeyPair)>) -> Client {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let config = match identity {
            Some((certificate, key)) => builder.with_client_auth_cert(vec![certificate.into()], der(&key)).unwrap(),
            None => builder.with_no_client_auth(),
        };
        Client { address: self.address, tls: Arc::new(config).into(), headers: HeaderMap::new() }
    }

    pub(crate) fn anonymous(&self) -> Client {
        self.client(None)
    }

    pub(crate) fn bearer(&self, token: &str) -> Client {
        self.anonymous().with("authorization", &format!("Bearer {token}"))
    }

    pub(crate) fn certified(&self, by: &Authority, name: &str, group: &str) -> Client {
        self.client(Some(by.issue(name, group)))
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    address: SocketAddr,
    tls: TlsConnector,
    headers: HeaderMap,
}

pub(crate) struct Answer {
    pub(crate) code: u16,
    pub(crate) headers: HeaderMap,
    /// A string where the body is not JSON.
    pub(crate) body: Value,
}

impl Answer {
    #[track_caller]
    pub(crate) fn ok(self) -> Value {
        assert!(self.code < 300, "{}: {}", self.code, self.body);
        self.body
    }

    #[track_caller]
    pub(crate) fn refused(self, code: u16, message: &str) -> Value {
        assert_eq!((self.code, &self.body["kind"]), (code, &json!("Status")), "{}", self.body);
        assert!(self.body["message"].as_str().unwrap().contains(message), "{}", self.body);
        self.body
    }
}

impl Client {
    pub(crate) fn with(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.insert(name, value.parse().unwrap());
        client
    }

    pub(crate) async fn connect(&self) -> TlsStream<TcpStream> {
        let stream = TcpStream::connect(self.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        self.tls.connect(self.address.ip().into(), stream).await.unwrap()
    }

    pub(crate) async fn open(&self, method: &str, path: &str, body: String) -> Response<Incoming> {
        let stream = self.connect().await;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        let mut request = Request::builder().method(method).uri(path).body(Full::new(Bytes::from(body))).unwrap();
        *request.headers_mut() = self.headers.clone();
        timeout(PATIENCE, sender.send_request(request)).await.unwrap().unwrap()
    }

    pub(crate) async fn send(&self, method: &str, path: &str, body: impl ToString) -> Answer {
        let (head, body) = self.open(method, path, body.to_string()).await.into_parts();
        let bytes = body.collect().await.unwrap().to_bytes();
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        Answer { code: head.status.as_u16(), headers: head.headers, body }
    }

    pub(crate) async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "").await
    }

    pub(crate) async fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, body).await
    }

    pub(crate) async fn merge(&self, path: &str, patch: Value) -> Answer {
        self.with("content-type", "application/merge-patch+json").send("PATCH", path, patch).await
    }

    pub(crate) async fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, "").await
    }

    pub(crate) async fn whoami(&self) -> Value {
        self.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await.ok()["status"]["userInfo"]
            .take()
    }

    pub(crate) async fn watch(&self, path: &str, query: &str) -> Events {
        let response = self.open("GET", &format!("{path}?watch=1&{query}"), String::new()).await;
        assert_eq!(response.status(), 200);
        Events { body: response.into_body(), unread: Vec::new() }
    }

    /// A pod on a node, with the service account that admission wants for it.
    pub(crate) async fn create_pod(&self, name: &str, node: &str, mut spec: Value) -> Value {
        self.post("/api/v1/namespaces/default/serviceaccounts", named("default")).await;
        spec["containers"] = json!([{"name": "main", "image": "image"}]);
        spec["nodeName"] = node.into();
        self.post(PODS, json!({"metadata": {"name": name, "labels": {"app": "web"}}, "spec": spec})).await.ok()
    }
}

pub(crate) struct Events {
    body: Incoming,
    unread: Vec<u8>,
}

impl Events {
    /// `None` once the server has ended the watch.
    pub(crate) async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return Some(serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap());
            }
            let frame = timeout(PATIENCE, self.body.frame()).await.unwrap()?;
            self.unread.extend(frame.unwrap().into_data().unwrap());
        }
    }

    /// The next event, as in `ADDED web`.
    pub(crate) async fn summary(&mut self) -> String {
        let event = self.next().await.unwrap();
        format!("{} {}", text(&event["type"]), text(&event["object"]["metadata"]["name"]))
    }
}

/// For what no answer or event announces.
pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, waiting).await.unwrap();
}

pub(crate) fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

/// The documents of a file in `examples/`.
pub(crate) fn example<const COUNT: usize>(name: &str) -> [Value; COUNT] {
    let text = fs::read(format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    keelson_conventions::decode_documents(&text).unwrap().try_into().unwrap()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn version(object: &Value) -> &str {
    text(&object["metadata"]["resourceVersion"])
}

pub(crate) fn names(list: &Value) -> Vec<&str> {
    list["items"].as_array().unwrap().iter().map(|item| text(&item["metadata"]["name"])).collect()
}
