use std::collections::HashSet;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use keelson_dataplane::{FrontendKey, Protocol};
use keelson_dataplane_ebpf::filter::Grant;
use serde_json::{Value, from_value, json};

use super::*;

/// Each with its namespace, its label `app`, its address and the number of its port `http`. Those in 10.0.1.0/24 are
/// on this node.
const PODS: [(&str, &str, &str, u16); 4] = [
    ("shop", "db", "10.0.1.2", 80),
    ("shop", "web", "10.0.2.2", 81),
    ("tools", "web", "10.0.2.3", 82),
    ("tools", "db", "10.0.1.3", 81),
];
const DB: &str = "10.0.1.2";
const DNS: &str = "192.0.2.53";

fn name(namespace: &str, name: &str) -> Name {
    Name { namespace: namespace.into(), name: name.into() }
}

fn pod_object(app: &str, ip: &str, http: u16) -> Value {
    let container = json!({"name": "c", "ports": [{"name": "http", "containerPort": http}]});
    let spec = json!({"nodeName": if ip.starts_with("10.0.1.") { "here" } else { "there" }, "containers": [container]});
    json!({"metadata": {"labels": {"app": app}}, "spec": spec, "status": {"podIP": ip}})
}

fn pod(namespace: &str, called: &str, object: Value) -> Input {
    Input::Pods(Update::One(name(namespace, called), Pod::parse(&from_value::<core::Pod>(object).unwrap())))
}

fn namespace(called: &str, team: &str) -> Input {
    Input::Namespaces(Update::One(name("", called), Some([("team".into(), team.into())].into())))
}

fn policy(called: &str, spec: &Value) -> Input {
    let object: NetworkPolicy = from_value(json!({"metadata": {"namespace": "shop"}, "spec": spec})).unwrap();
    Input::Policies(Update::One(name("shop", called), Some(Policy::parse(&object))))
}

/// A model, and a filter that is only ever given its changes.
struct Node {
    model: Model,
    subjects: BTreeMap<IpNet, Access>,
    grants: HashSet<(RuleId, Grant)>,
}

impl Node {
    fn new() -> Self {
        let model = Model::new("here", &[DNS.parse().unwrap()]);
        let mut node = Self { model, subjects: BTreeMap::new(), grants: HashSet::new() };
        node.take([Input::Ranges(vec!["10.0.1.0/24".parse().unwrap()])]);
        node.take(["shop", "tools", "kube-system"].map(|called| namespace(called, called)));
        node.take(PODS.map(|(namespace, app, ip, http)| pod(namespace, app, pod_object(app, ip, http))));
        node
    }

    fn take(&mut self, inputs: impl IntoIterator<Item = Input>) -> Table {
        inputs.into_iter().for_each(|input| self.model.take(input));
        let change = self.model.settle();
        change.subjects.iter().for_each(|subjects| self.subjects.clone_from(subjects));
        assert!(change.granted.iter().all(|&grant| self.grants.insert(grant)));
        assert!(change.revoked.iter().all(|grant| self.grants.remove(grant)));
        change
    }

    /// Decides as the kernel program does.
    fn filter_passes(&self, leg: &Leg) -> bool {
        let to = leg.destination;
        let is_ingress = leg.direction == Direction::Ingress;
        let (own, peer) = if is_ingress { (to.ip, leg.source) } else { (leg.source, to.ip) };
        let subject = self.subjects.iter().filter(|(net, _)| net.contains(&own)).max_by_key(|it| it.0.prefix_len());
        let rules = subject.and_then(|(_, access)| if is_ingress { &access.ingress } else { &access.egress }.as_ref());
        let allows = |&rule: &RuleId| {
            let has = |wanted: &dyn Fn(Grant) -> bool| self.grants.iter().any(|it| it.0 == rule && wanted(it.1));
            let is_port = |grant| match grant {
                Grant::Ports { protocol, first, last } => protocol == to.protocol && (first..=last).contains(&to.port),
                other => other == Grant::AnyPort || other == Grant::PortAt(to),
            };
            has(&|grant| matches!(grant, Grant::Peer(net) if net.contains(&peer))) && has(&is_port)
                || has(&|grant| grant == Grant::Endpoint(to))
        };
        own == peer || rules.is_none_or(|rules| rules.iter().any(allows))
    }

    /// For the pod at [`DB`], and a connection such as `in 10.0.2.2 80/tcp`. The table and the explanation must agree.
    #[track_caller]
    fn passes(&self, connection: &str) -> bool {
        let words = Vec::from_iter(connection.split([' ', '/']));
        let (own, peer) = (DB.parse().unwrap(), words[1].parse().unwrap());
        let (direction, source, ip) =
            if words[0] == "in" { (Direction::Ingress, peer, own) } else { (Direction::Egress, own, peer) };
        let protocol = Protocol::from_name(words[3]).unwrap();
        let destination = FrontendKey { ip, port: words[2].parse().unwrap(), protocol };
        let leg = Leg { direction, source, destination, opened_by: None };
        let explained = self.model.rule_on(&leg).is_none_or(|ruling| ruling.allowed);
        assert_eq!(self.filter_passes(&leg), explained, "{connection}");
        explained
    }
}

/// A behaviour, a policy, and connections that it passes and that it drops.
fn cases() -> Vec<(&'static str, Value, &'static str, &'static str)> {
    let (web, tools) = (json!({"matchLabels": {"app": "web"}}), json!({"matchLabels": {"team": "tools"}}));
    let from = |peers: Value| json!({"ingress": [{"from": peers}]});
    let egress = |rule: Value| json!({"policyTypes": ["Egress"], "egress": [rule]});
    let dns = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}}});
    vec![
        ("no rule closes ingress only", json!({}), "out 8.8.8.8 1/tcp,in 10.0.1.2 1/tcp", "in 10.0.2.2 80/tcp"),
        ("an unselected pod is open", json!({"podSelector": web}), "in 8.8.8.8 1/udp", ""),
        ("an empty rule allows all", json!({"ingress": [{}]}), "in 8.8.8.8 1/sctp,in fd00::1 1/tcp", ""),
        ("egress rules imply their type", json!({"egress": [{"ports": [{"port": 1}]}]}), "", "out 8.8.8.8 2/tcp"),
        ("rules of an unlisted type are idle", json!({"policyTypes": ["Egress"], "ingress": []}), "in ::2 1/tcp", ""),
        ("pods are of its namespace", from(json!([{"podSelector": web}])), "in 10.0.2.2 1/tcp", "in 10.0.2.3 1/tcp"),
        (
            "selectors in one peer must both hold",
            from(json!([{"podSelector": web, "namespaceSelector": tools}])),
            "in 10.0.2.3 1/tcp",
            "in 10.0.2.2 1/tcp,in 10.0.1.3 1/tcp",
        ),
        (
            "either of two peers will do",
            from(json!([{"podSelector": web}, {"namespaceSelector": tools}])),
            "in 10.0.2.2 1/tcp,in 10.0.1.3 1/tcp",
            "in 8.8.8.8 1/tcp",
        ),
        (
            "an exception binds only its own block",
            from(json!([{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}, {"podSelector": web}])),
            "in 8.8.8.8 1/tcp,in 10.0.2.2 1/tcp",
            "in 10.0.2.3 1/tcp,in fd00::1 1/tcp",
        ),
        (
            "ports have a protocol and may have a range",
            egress(json!({"ports": [{"port": 10, "endPort": 20}, {"protocol": "SCTP"}]})),
            "out 8.8.8.8 10/tcp,out 8.8.8.8 20/tcp,out 8.8.8.8 99/sctp",
            "out 8.8.8.8 21/tcp,out 8.8.8.8 10/udp",
        ),
        (
            "an ingress port is named by the pod itself",
            json!({"ingress": [{"ports": [{"port": "http"}]}]}),
            "in 10.0.2.2 80/tcp",
            "in 10.0.2.2 81/tcp,in 10.0.2.2 80/udp",
        ),
        (
            "an egress port is named by each peer",
            egress(json!({"ports": [{"port": "http"}]})),
            "out 10.0.2.2 81/tcp,out 10.0.2.3 82/tcp",
            "out 10.0.2.2 82/tcp,out 8.8.8.8 81/tcp",
        ),
        (
            "the DNS server stands in for its pods on one port",
            egress(json!({"to": [dns]})),
            "out 192.0.2.53 53/udp,out 192.0.2.53 53/tcp",
            "out 192.0.2.53 6443/tcp",
        ),
        (
            "an invalid rule allows nothing, and the others still count",
            json!({"ingress": [{"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["x"]}}]},
                {"ports": [{"port": 1}]}]}),
            "in 8.8.8.8 1/tcp",
            "in 8.8.8.8 2/tcp",
        ),
        (
            "an invalid selector closes the namespace",
            json!({"podSelector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}, "ingress": [{}]}),
            "",
            "in 8.8.8.8 1/tcp",
        ),
    ]
}

#[test]
fn a_policy_means_what_the_api_says() {
    for (behaviour, spec, passed, dropped) in cases() {
        let mut node = Node::new();
        node.take([policy("p", &spec)]);
        passed
            .split_terminator(',')
            .for_each(|connection| assert!(node.passes(connection), "{behaviour}: {connection}"));
        dropped.split_terminator(',').for_each(|it| assert!(!node.passes(it), "{behaviour}: {it}"));
        let is_reported = node.model.fault(&name("shop", "p"), &BTreeSet::new()).is_some();
        assert_eq!(is_reported, behaviour.contains("invalid"), "{behaviour}");
    }
}

#[test]
fn the_table_follows_any_changes_and_ends_empty() {
    let (mut rng, mut node, cases) = (fastrand::Rng::with_seed(1), Node::new(), cases());
    let connections = Vec::from_iter(cases.iter().flat_map(|case| case.2.split(',').chain(case.3.split(','))));
    let change = |rng: &mut fastrand::Rng| {
        let (called, (own_namespace, own_name, ip, _)) = (rng.char('a'..='c').to_string(), PODS[rng.usize(..4)]);
        match rng.u8(..5) {
            0 => policy(&called, &cases[rng.usize(..cases.len())].1),
            1 => Input::Policies(Update::One(name("shop", &called), None)),
            2 => namespace(rng.choice(["shop", "tools", "kube-system"]).unwrap(), PODS[rng.usize(..4)].0),
            3 if !ip.starts_with("10.0.1.") => Input::Pods(Update::One(name(own_namespace, own_name), None)),
            _ => pod(own_namespace, own_name, pod_object(PODS[rng.usize(..4)].1, ip, rng.u16(80..83))),
        }
    };
    for _ in 0..500 {
        node.take(Vec::from_iter((0..rng.usize(1..4)).map(|_| change(&mut rng))));
        connections.iter().filter(|it| !it.is_empty()).for_each(|connection| _ = node.passes(connection));
        assert_eq!(node.grants, HashSet::from_iter(node.model.table().granted));
    }
    node.take([Input::Policies(Update::All(BTreeMap::new()))]);
    assert_eq!(node.grants, HashSet::new());
}

#[test]
fn a_distant_pod_costs_one_entry_or_none() {
    let mut node = Node::new();
    node.take([policy("p", &json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}))]);
    assert!(node.take([pod("shop", "other", pod_object("other", "10.0.2.8", 80))]).is_empty());
    let change = node.take([pod("shop", "new", pod_object("web", "10.0.2.9", 80))]);
    assert_eq!((change.subjects, change.granted.len(), change.revoked.len()), (None, 1, 0));
}

#[test]
fn an_address_is_closed_unless_a_running_pod_has_it() {
    let access = |node: &Node, net: &str| node.subjects.get(&net.parse().unwrap()).cloned();
    let mut node = Node::new();
    assert_eq!(access(&node, "10.0.1.0/24"), Some(Access::CLOSED));
    for (part, field, value, expected) in [
        ("status", "phase", json!("Pending"), Some(Access::default())),
        ("status", "phase", json!("Succeeded"), None),
        ("spec", "hostNetwork", json!(true), None),
        ("spec", "nodeName", json!("there"), Some(Access::default())),
    ] {
        let mut object = pod_object("new", "10.0.1.9", 80);
        object[part][field] = value;
        node.take([pod("shop", "new", object)]);
        assert_eq!(access(&node, "10.0.1.9/32"), expected, "{field}");
    }
}

#[test]
fn the_younger_of_two_pods_has_their_address() {
    let (mut node, mut younger) = (Node::new(), pod_object("new", DB, 80));
    younger["metadata"]["creationTimestamp"] = "2025-01-01T00:00:00Z".into();
    node.take([policy("p", &json!({"podSelector": {"matchLabels": {"app": "new"}}})), pod("shop", "a", younger)]);
    assert!(!node.passes("in 8.8.8.8 1/tcp"));
}

#[test]
fn rules_beyond_the_limit_are_left_out_and_reported() {
    let mut node = Node::new();
    let rules =
        |ports: std::ops::RangeInclusive<usize>| Vec::from_iter(ports.map(|it| json!({"ports": [{"port": it}]})));
    node.take([
        policy("a", &json!({"ingress": rules(1..=MOST_RULES)})),
        policy("b", &json!({"ingress": rules(999..=999)})),
    ]);
    let faults = ["a", "b"].map(|called| node.model.fault(&name("shop", called), &BTreeSet::new()));
    assert_eq!(faults, [None, Some("a pod would have more than 128 rules in one direction".into())]);
    assert_eq!(
        node.subjects[&"10.0.1.2/32".parse::<IpNet>().unwrap()].ingress.as_ref().map(Vec::len),
        Some(MOST_RULES)
    );
}
