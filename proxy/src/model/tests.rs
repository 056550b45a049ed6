//! The model, from objects as the API sends them.

use keelson_dataplane::{Balancing, Client, Frontend, Masquerade, Protocol, Target};
use serde_json::{Value, from_value, json};

use super::*;

const CLUSTER_IP: &str = "10.96.0.1:80";
const NODE_PORT: &str = "10.99.0.11:30080";
const BALANCER: &str = "198.18.0.1:80";

fn name(name: &str) -> Name {
    Name { namespace: "shop".into(), name: name.into() }
}

fn key(address: &str) -> FrontendKey {
    FrontendKey::new(address.parse().unwrap(), Protocol::Tcp)
}

/// Lays the fields of `extra` over those of `base`.
fn with(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

fn service(spec: Value) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": with(json!({"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80, "nodePort": 30080}]}), spec),
        "status": {"loadBalancer": {"ingress": [{"ip": "198.18.0.1"}, {"ip": "198.18.0.2", "ipMode": "Proxy"}]}},
    })
}

/// Such as `3 here terminating zone=a`, for the endpoint 10.244.0.3.
fn endpoint(description: &str) -> Value {
    let words: Vec<_> = description.split(' ').collect();
    let has = |word| words.contains(&word);
    let hints =
        |prefix| Vec::from_iter(words.iter().filter_map(|word| Some(json!({"name": word.strip_prefix(prefix)?}))));
    json!({
        "addresses": [format!("10.244.0.{}", words[0])],
        "nodeName": if has("here") { "node-1" } else { "node-2" },
        "conditions": {
            "ready": !has("terminating") && !has("unready"),
            "serving": !has("unready"),
            "terminating": has("terminating"),
        },
        "hints": {"forZones": hints("zone="), "forNodes": hints("node=")},
    })
}

fn slice(endpoints: &[&str]) -> Value {
    json!({
        "metadata": {"namespace": "shop", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}],
        "endpoints": Vec::from_iter(endpoints.iter().copied().map(endpoint)),
    })
}

struct Cluster(Model);

impl Cluster {
    fn with_options(options: Options) -> Self {
        let mut model = Model::new("node-1".into(), options, Mode::Ebpf);
        model.set_addresses(["10.99.0.11", "192.168.0.11", "fd00:99::11"].map(|ip| ip.parse().unwrap()).into());
        model.set_node(NodeFacts { zone: Some("a".into()), primary_ips: vec!["10.99.0.11".parse().unwrap()] });
        Self(model)
    }

    fn new(spec: Value, endpoints: &[&str]) -> Self {
        let mut cluster =
            Self::with_options(Options { cluster_cidrs: vec!["10.244.0.0/16".parse().unwrap()], ..Options::default() });
        cluster.service("web", service(spec));
        cluster.slice("one", slice(endpoints));
        cluster
    }

    fn service(&mut self, called: &str, service: Value) -> Settled {
        self.0.update_services(Update::One(name(called), Service::parse(&from_value(service).unwrap()).unwrap()));
        self.0.settle()
    }

    fn slice(&mut self, called: &str, slice: Value) -> Settled {
        self.0.update_slices(Update::One(name(called), Slice::parse(&from_value(slice).unwrap()).unwrap()));
        self.0.settle()
    }

    fn pod(&mut self, port: Value, phase: &str) {
        let pod = json!({
            "metadata": {},
            "spec": {"containers": [{"name": "main", "ports": [with(json!({"containerPort": 8080, "hostPort": 81}), port)]}]},
            "status": {"phase": phase, "podIPs": [{"ip": "10.244.0.9"}, {"ip": "fd00:244::9"}]},
        });
        self.0.update_pods(Update::One(name("pod"), Pod::parse(&from_value(pod).unwrap()).unwrap()));
        self.0.settle();
    }

    fn frontend(&self, address: &str) -> &Frontend {
        &self.0.table()[&key(address)]
    }

    /// The last part of each backend's address, or what happens instead.
    fn target(&self, address: &str, client: Client) -> String {
        match self.frontend(address).target(client) {
            Target::Backends(backends) => {
                Vec::from_iter(backends.iter().map(|one| one.ip.to_string().replace("10.244.0.", ""))).join(" ")
            }
            other => format!("{other:?}"),
        }
    }

    fn addresses(&self) -> String {
        Vec::from_iter(self.0.table().keys().map(|key| key.address().to_string())).join(" ")
    }
}

#[test]
fn endpoints_are_chosen_by_condition_policy_and_hints() {
    for (case, policy, endpoints, expected) in [
        ("ready ones only", "Cluster", &["1", "2 unready", "3 terminating", "4 here"][..], "1 4"),
        ("terminating as a last resort", "Cluster", &["2 unready", "3 terminating"], "3"),
        ("terminating and no longer serving", "Cluster", &["3 terminating unready"], "Refuse"),
        ("none", "Cluster", &[], "Refuse"),
        ("local", "Local", &["1", "2 here"], "2"),
        ("local terminating before remote ready", "Local", &["1", "2 here terminating"], "2"),
        ("none local", "Local", &["1"], "Drop"),
        ("none anywhere", "Local", &["1 unready"], "Refuse"),
        ("zone hints", "Cluster", &["1 zone=a", "2 zone=b", "3 unready"], "1"),
        ("an endpoint lacks its hint", "Cluster", &["1 zone=a", "2 zone=b", "3"], "1 2 3"),
        ("no hint for this zone", "Cluster", &["1 zone=b", "2 zone=c"], "1 2"),
        ("the hinted one is unready", "Cluster", &["1 zone=a unready", "2 zone=b"], "2"),
        ("node before zone", "Cluster", &["1 zone=a node=node-1", "2 zone=a node=node-2"], "1"),
        ("zone when no hint for this node", "Cluster", &["1 zone=a node=node-2", "2 zone=b node=node-3"], "1"),
        ("hints do not narrow Local", "Local", &["1 here zone=a", "2 here zone=b"], "1 2"),
        ("ready, then terminating", "Cluster", &["1", "1 terminating", "2"], "1 2"),
        ("terminating, then ready", "Cluster", &["1 terminating here", "1", "2"], "1 2"),
    ] {
        let cluster = Cluster::new(json!({"internalTrafficPolicy": policy}), endpoints);
        assert_eq!(cluster.target(CLUSTER_IP, Client::Pod), expected, "{case}");
        let explained = cluster.0.explain(&key(CLUSTER_IP), None).unwrap().backends;
        let chosen = Vec::from_iter(explained.iter().filter(|one| one.chosen).map(|one| one.backend));
        assert_eq!(chosen, cluster.frontend(CLUSTER_IP).internal.backends(), "{case}");
    }
}

#[test]
fn removing_the_terminating_copy_of_a_ready_endpoint_changes_nothing() {
    let mut cluster = Cluster::new(json!({}), &["1", "2"]);
    assert_eq!(cluster.slice("another", slice(&["1 terminating"])).changes, []);
    assert_eq!(cluster.slice("another", slice(&[])).changes, []);
}

#[test]
fn the_local_external_policy_binds_outside_clients_only() {
    let cluster = Cluster::new(json!({"externalTrafficPolicy": "Local"}), &["1"]);
    for address in [NODE_PORT, BALANCER] {
        let targets = [Client::Pod, Client::Node, Client::Outside].map(|client| cluster.target(address, client));
        assert_eq!(targets, ["1", "1", "Drop"]);
        assert_eq!(cluster.frontend(address).masquerade, Masquerade::Node);
    }
    let outcome = |source: &str| cluster.0.explain(&key(BALANCER), source.parse().ok()).unwrap().outcome;
    assert_eq!([outcome("10.244.0.7"), outcome("203.0.113.1")], [Outcome::Forwarded, Outcome::Dropped]);
}

#[test]
fn the_local_internal_policy_leaves_node_ports_alone() {
    let cluster = Cluster::new(json!({"internalTrafficPolicy": "Local"}), &["1"]);
    assert_eq!(cluster.target(NODE_PORT, Client::Pod), "1");
}

#[test]
fn terminating_local_endpoints_serve_while_the_health_check_fails() {
    let mut cluster = Cluster::new(json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 30999}), &[]);
    for (endpoints, target, healthy) in
        [(["1", "2 here terminating"], "2", 0), (["2 here terminating", "3 here"], "3", 1)]
    {
        let checks = cluster.slice("one", slice(&endpoints)).health_checks;
        assert_eq!(checks[0].1.as_ref().map(|check| (check.port, check.local_endpoints)), Some((30999, healthy)));
        assert_eq!(cluster.target(NODE_PORT, Client::Outside), target);
    }
}

#[test]
fn a_named_port_keeps_each_pods_number_even_on_one_address() {
    let mut cluster = Cluster::new(json!({"ports": [{"name": "http", "port": 80}]}), &[]);
    for (called, port) in [("one", 8080), ("two", 8081)] {
        let ports = json!([{"name": "http", "port": 53, "protocol": "UDP"}, {"name": "other", "port": 1}, {"name": "http", "port": port}]);
        cluster.slice(called, with(slice(&["1"]), json!({"ports": ports})));
    }
    assert_eq!(
        Vec::from_iter(cluster.frontend(CLUSTER_IP).internal.backends().iter().map(|one| one.port)),
        [8080, 8081]
    );
}

#[test]
fn each_family_gets_its_own_addresses_and_backends() {
    let mut cluster =
        Cluster::new(json!({"clusterIPs": ["10.96.0.1", "fd00:96::1"], "externalIPs": ["2001:db8::1"]}), &["1"]);
    cluster
        .slice("six", with(slice(&[]), json!({"addressType": "IPv6", "endpoints": [{"addresses": ["fd00:244::1"]}]})));
    assert_eq!(
        cluster.addresses(),
        "10.96.0.1:80 10.99.0.11:30080 192.168.0.11:30080 198.18.0.1:80 [2001:db8::1]:80 [fd00:96::1]:80 [fd00:99::11]:30080"
    );
    assert_eq!(
        [CLUSTER_IP, "[fd00:96::1]:80"].map(|address| cluster.target(address, Client::Pod)),
        ["1", "fd00:244::1"]
    );
}

#[test]
fn options_choose_node_port_addresses_and_masquerade() {
    let within = NodePortAddresses::Within(vec!["192.168.0.0/24".parse().unwrap()]);
    for (node_port_addresses, masquerade_all, node_port, masquerade) in [
        (NodePortAddresses::Primary, true, NODE_PORT, Masquerade::Always),
        (within, false, "192.168.0.11:30080", Masquerade::Node),
    ] {
        let mut cluster = Cluster::with_options(Options { node_port_addresses, masquerade_all, ..Options::default() });
        cluster.service("web", service(json!({})));
        assert_eq!(cluster.addresses(), format!("{CLUSTER_IP} {node_port} {BALANCER}"));
        assert_eq!(cluster.frontend(CLUSTER_IP).masquerade, masquerade);
    }
}

#[test]
fn source_ranges_guard_load_balancer_addresses_only() {
    for (ranges, expected) in [
        (json!([" 192.0.2.7/25", "192.0.2.128/25"]), "[192.0.2.0/24]"),
        (json!(["10.99.0.0/24"]), "[10.99.0.0/24, 198.18.0.1/32]"),
        (json!(["2001:db8::/32"]), "[]"),
    ] {
        let cluster = Cluster::new(json!({"loadBalancerSourceRanges": ranges}), &["1"]);
        assert_eq!(format!("{:?}", cluster.frontend(BALANCER).source_ranges.as_ref().unwrap()), expected);
        assert_eq!(cluster.frontend(NODE_PORT).source_ranges, None);
    }
}

#[test]
fn an_external_ip_cannot_take_a_cluster_ip_and_gets_it_when_free() {
    let mut cluster = Cluster::new(json!({}), &["1"]);
    let rival = json!({"metadata": {}, "spec": {"clusterIP": "10.96.0.2", "externalIPs": ["10.96.0.1"], "ports": [{"port": 80}]}});
    let warnings = cluster.service("a-rival", rival).warnings;
    assert_eq!(
        warnings,
        [(Owner::Service(name("a-rival")), "10.96.0.1:80/tcp is already taken by service shop/web".into())]
    );
    assert_eq!(cluster.target(CLUSTER_IP, Client::Pod), "1");
    cluster.service("web", service(json!({"clusterIPs": ["None"]})));
    assert_eq!(cluster.target(CLUSTER_IP, Client::Pod), "Refuse");
}

#[test]
fn host_ports_are_served_on_the_nodes_addresses_only() {
    for (port, phase, expected) in [
        (json!({}), "Running", "10.99.0.11:81 192.168.0.11:81 [fd00:99::11]:81"),
        (json!({"hostIP": "0.0.0.0"}), "Running", "10.99.0.11:81 192.168.0.11:81"),
        (json!({"hostIP": "192.168.0.11"}), "Running", "192.168.0.11:81"),
        (json!({"hostIP": "127.0.0.1"}), "Running", "127.0.0.1:81"),
        (json!({"hostIP": "198.18.0.1"}), "Running", ""),
        (json!({}), "Succeeded", ""),
    ] {
        let mut cluster = Cluster::with_options(Options::default());
        cluster.pod(port.clone(), phase);
        assert_eq!(cluster.addresses(), expected, "{port}");
    }
}

#[test]
fn a_listing_removes_what_went_while_the_watch_was_broken() {
    let mut cluster = Cluster::new(json!({}), &["1"]);
    cluster.0.update_slices(Update::All(BTreeMap::new()));
    cluster.0.settle();
    assert_eq!(cluster.target(CLUSTER_IP, Client::Pod), "Refuse");
    cluster.0.update_services(Update::All(BTreeMap::new()));
    assert_eq!(cluster.0.settle().changes.len(), 4);
    let Model { table, claims, keys_by_owner, slices_by_service, .. } = &cluster.0;
    assert_eq!([table.len(), claims.len(), keys_by_owner.len(), slices_by_service.len()], [0; 4]);
}

#[test]
fn balancing_that_the_mode_lacks_is_reported() {
    let mut cluster = Cluster::new(json!({}), &["1"]);
    let metadata = json!({"annotations": {"keelson.dev/balancing": "maglev"}});
    cluster.service("web", with(service(json!({})), json!({"metadata": metadata})));
    assert_eq!(cluster.frontend(CLUSTER_IP).balancing, Balancing::Maglev);
    cluster.0.set_mode(Mode::Nftables);
    assert_eq!(cluster.0.settle().warnings.len(), 1);
    assert_eq!(cluster.frontend(CLUSTER_IP).balancing, Balancing::Random);
}

#[test]
fn invalid_objects_are_refused_with_the_cause() {
    let of_service = |spec| Service::parse(&from_value(service(spec)).unwrap()).unwrap_err();
    let of_slice = |ip| {
        Slice::parse(&from_value(with(slice(&[]), json!({"endpoints": [{"addresses": [ip]}]}))).unwrap()).unwrap_err()
    };
    for (error, cause) in [
        (of_service(json!({"externalIPs": ["1.2.3.4 -j ACCEPT"]})), "is not an IP address"),
        (of_service(json!({"ports": [{"port": 70000}]})), "70000 is not a port"),
        (of_service(json!({"ports": [{"port": 1, "protocol": "QUIC"}]})), "is not a protocol"),
        (of_service(json!({"loadBalancerSourceRanges": ["all"]})), "is not a CIDR"),
        (of_slice("127.0.0.1"), "is not the address of a host"),
        (of_slice("fd00::1"), "is not an IPv4 address"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn any_run_of_updates_leaves_what_a_fresh_start_would() {
    let mut rng = fastrand::Rng::with_seed(6);
    let (mut cluster, mut kernel) = (Cluster::with_options(Options::default()), Frontends::new());
    let (mut services, mut slices) = (BTreeMap::new(), BTreeMap::new());
    for _ in 0..150 {
        let [called, other] = [(); 2].map(|()| rng.choice(["a", "b", "c"]).unwrap());
        let settled = if rng.bool() {
            let ip = rng.choice(["None", "10.96.0.1", "10.96.0.2"]);
            services.insert(called, service(json!({"clusterIPs": [ip], "externalIPs": ["10.96.0.2"]})));
            cluster.service(called, services[called].clone())
        } else {
            let metadata = json!({"namespace": "shop", "labels": {"kubernetes.io/service-name": other}});
            slices.insert(called, with(slice(&["1", "2", "3"][rng.usize(..=3)..]), json!({"metadata": metadata})));
            cluster.slice(called, slices[called].clone())
        };
        for Change { key, frontend } in settled.changes {
            assert_ne!(kernel.remove(&key), frontend, "{key} did not change");
            kernel.extend(frontend.map(|frontend| (key, frontend)));
        }
        let mut fresh = Cluster::with_options(Options::default());
        services.iter().for_each(|(called, service)| _ = fresh.service(called, service.clone()));
        slices.iter().for_each(|(called, slice)| _ = fresh.slice(called, slice.clone()));
        assert_eq!(&kernel, fresh.0.table());
    }
}
