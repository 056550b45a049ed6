//! Real queries on loopback, against a zone fed with watch events.

use std::net::SocketAddr;
use std::sync::Arc;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::RecordType::{self, A, AAAA, CNAME, PTR, SRV, TXT};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher::Event;
use parking_lot::RwLock;
use serde_json::{Value, json};
use tokio::net::{TcpStream, UdpSocket};

use crate::catalog::Catalog;
use crate::domain;
use crate::server::{Server, read_framed, write_framed};
use crate::zone::Zone;

struct Fixture {
    catalog: Catalog,
    zone: Arc<RwLock<Zone>>,
    address: SocketAddr,
}

fn service(name: &str, spec: Value) -> Service {
    serde_json::from_value(json!({"metadata": {"name": name, "namespace": "ns"}, "spec": spec})).unwrap()
}

fn slice(name: &str, endpoints: Value) -> EndpointSlice {
    let metadata = json!({"name": name, "namespace": "ns", "labels": {"kubernetes.io/service-name": "db"}});
    let ports = json!([{"name": "sql", "port": 5432}]);
    serde_json::from_value(json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": ports}))
        .unwrap()
}

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    Message::query().add_query(Query::query(domain(name).unwrap(), kind)).to_vec().unwrap()
}

impl Fixture {
    async fn unlisted(zone: &str, resolvers: Vec<SocketAddr>) -> Self {
        let zone = Arc::new(RwLock::new(Zone::new(domain(zone).unwrap())));
        // The port that TCP was given may happen to be taken in UDP.
        let server = loop {
            if let Ok(server) = Server::bind(([127, 0, 0, 1], 0).into(), zone.clone(), resolvers.clone()).await {
                break server;
            }
        };
        let address = server.udp.local_addr().unwrap();
        tokio::spawn(server.serve());
        Self { catalog: Catalog::default(), zone, address }
    }

    async fn new(services: Vec<Service>, slices: Vec<EndpointSlice>) -> Self {
        let mut fixture = Self::unlisted("cluster.local", Vec::new()).await;
        fixture.list(services, slices);
        fixture
    }

    fn list(&mut self, services: Vec<Service>, slices: Vec<EndpointSlice>) {
        fn listing<K>(objects: Vec<K>) -> impl Iterator<Item = Event<K>> {
            [Event::Init].into_iter().chain(objects.into_iter().map(Event::InitApply)).chain([Event::InitDone])
        }
        listing(slices).for_each(|event| self.catalog.observe_slice(event, &mut self.zone.write()));
        listing(services).for_each(|event| self.catalog.observe_service(event, &mut self.zone.write()));
    }

    async fn udp(&self, name: &str, kind: RecordType) -> Message {
        let (socket, mut buffer) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), Vec::with_capacity(4096));
        socket.send_to(&query(name, kind), self.address).await.unwrap();
        socket.recv_buf(&mut buffer).await.unwrap();
        Message::from_vec(&buffer).unwrap()
    }

    async fn tcp(&self, name: &str, kind: RecordType) -> Message {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        write_framed(&mut stream, &query(name, kind)).await.unwrap();
        Message::from_vec(&read_framed(&mut stream).await.unwrap()).unwrap()
    }

    /// The answers, sorted and joined, or the error's code.
    async fn ask(&self, name: &str, kind: RecordType) -> String {
        let reply = self.udp(name, kind).await;
        let mut answers: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
        answers.sort();
        match reply.metadata.response_code {
            ResponseCode::NoError => answers.join(", "),
            code => format!("{code:?}"),
        }
    }
}

fn web() -> Service {
    service(
        "web",
        json!({"clusterIPs": ["10.96.0.5", "fd00::5"], "ports": [{"name": "http", "port": 80}, {"port": 81}]}),
    )
}

fn headless() -> Service {
    service("db", json!({"clusterIP": "None", "clusterIPs": ["None"]}))
}

fn alias(name: &str, target: &str) -> Service {
    service(name, json!({"type": "ExternalName", "externalName": target}))
}

#[tokio::test]
async fn every_kind_of_record_in_the_specification_is_served() {
    let endpoints = json!([
        {"addresses": ["10.1.0.1"], "hostname": "first"},
        {"addresses": ["10.1.0.2"]},
        {"addresses": ["10.1.0.3"], "conditions": {"ready": false}},
    ]);
    let aliases = [
        alias("near", "web.ns.svc.cluster.local"),
        alias("far", "example.com"),
        alias("loop", "loop.ns.svc.cluster.local"),
    ];
    let dns = Fixture::new([&[web(), headless()][..], &aliases].concat(), vec![slice("one", endpoints)]).await;
    for (name, kind, expected) in [
        ("web.ns.svc.cluster.local", A, "10.96.0.5"),
        ("WEB.Ns.svc.Cluster.local", AAAA, "fd00::5"),
        ("web.ns.svc.cluster.local", TXT, ""),
        ("_http._tcp.web.ns.svc.cluster.local", SRV, "0 100 80 web.ns.svc.cluster.local."),
        ("5.0.96.10.in-addr.arpa", PTR, "web.ns.svc.cluster.local."),
        ("db.ns.svc.cluster.local", A, "10.1.0.1, 10.1.0.2"),
        ("first.db.ns.svc.cluster.local", A, "10.1.0.1"),
        ("10-1-0-2.db.ns.svc.cluster.local", A, "10.1.0.2"),
        ("10-1-0-3.db.ns.svc.cluster.local", A, "NXDomain"),
        (
            "_sql._tcp.db.ns.svc.cluster.local",
            SRV,
            "0 100 5432 10-1-0-2.db.ns.svc.cluster.local., 0 100 5432 first.db.ns.svc.cluster.local.",
        ),
        ("1.0.1.10.in-addr.arpa", PTR, "first.db.ns.svc.cluster.local."),
        ("near.ns.svc.cluster.local", A, "10.96.0.5, web.ns.svc.cluster.local."),
        ("near.ns.svc.cluster.local", CNAME, "web.ns.svc.cluster.local."),
        ("far.ns.svc.cluster.local", A, "example.com."),
        ("loop.ns.svc.cluster.local", A, "ServFail"),
        ("10-2-3-4.ns.pod.cluster.local", A, "10.2.3.4"),
        ("fd00--7.ns.pod.cluster.local", AAAA, "fd00::7"),
        ("dns-version.cluster.local", TXT, "1.1.0"),
        ("ns.svc.cluster.local", A, ""),
        ("nothing.ns.svc.cluster.local", A, "NXDomain"),
        ("example.com", A, "Refused"),
    ] {
        assert_eq!(dns.ask(name, kind).await, expected, "{name} {kind}");
    }
}

#[tokio::test]
async fn nothing_is_denied_before_the_first_list_and_a_later_list_forgets_what_it_lacks() {
    let mut dns = Fixture::unlisted("cluster.local", Vec::new()).await;
    assert_eq!(dns.ask("web.ns.svc.cluster.local", A).await, "ServFail");
    let both = json!([{"addresses": ["10.1.0.1"]}, {"addresses": ["10.1.0.2"]}]);
    let one = || slice("one", json!([{"addresses": ["10.1.0.1"]}]));
    dns.list(vec![web(), headless()], vec![one(), slice("two", both)]);
    assert_eq!(dns.ask("db.ns.svc.cluster.local", A).await, "10.1.0.1, 10.1.0.2");
    dns.list(vec![headless()], vec![one()]);
    assert_eq!(dns.ask("db.ns.svc.cluster.local", A).await, "10.1.0.1");
    assert_eq!(dns.ask("web.ns.svc.cluster.local", A).await, "NXDomain");
}

#[tokio::test]
async fn a_large_answer_is_cut_over_udp_whole_over_tcp_and_whole_when_forwarded() {
    let endpoints: Value = (1..=200).map(|n| json!({"addresses": [format!("10.1.0.{n}")]})).collect();
    let resolver = Fixture::new(vec![headless()], vec![slice("one", endpoints)]).await;
    let cut = resolver.udp("db.ns.svc.cluster.local", A).await;
    assert!(cut.metadata.truncation && (1..200).contains(&cut.answers.len()));
    assert_eq!(resolver.tcp("db.ns.svc.cluster.local", A).await.answers.len(), 200);

    let closed = UdpSocket::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    let mut dns = Fixture::unlisted("other.test", vec![closed, resolver.address]).await;
    dns.list(vec![alias("far", "db.ns.svc.cluster.local")], Vec::new());
    assert_eq!(dns.tcp("far.ns.svc.other.test", A).await.answers.len(), 201);
    assert_eq!(dns.ask("nothing.cluster.local", A).await, "NXDomain");
}

#[tokio::test]
async fn damaged_queries_leave_the_server_answering() {
    let dns = Fixture::new(vec![web()], Vec::new()).await;
    let (socket, mut random) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), fastrand::Rng::with_seed(53));
    for _ in 0..40 {
        for _ in 0..20 {
            let mut bytes = query("web.ns.svc.cluster.local", A);
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            bytes.truncate(random.usize(at..2 * bytes.len()));
            socket.send_to(&bytes, dns.address).await.unwrap();
        }
        assert_eq!(dns.ask("web.ns.svc.cluster.local", A).await, "10.96.0.5");
    }
}
