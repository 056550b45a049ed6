use keelson_balancer::record::{ANNOUNCER, CONDITION, LEASE_NAMESPACE};
use serde_json::{Value, json};

use crate::simulation::{Cluster, merged, object, pod, service};

fn cluster(pool: &str) -> Cluster {
    let mut cluster = Cluster::with_nodes(2);
    cluster.settings.load_balancer_pool = pool.split_whitespace().map(|range| range.parse().unwrap()).collect();
    cluster
}

fn balancer(name: &str, spec: Value) -> Value {
    merged(service(merged(json!({"type": "LoadBalancer"}), &spec)), &json!({"metadata": {"name": name}}))
}

/// Its addresses, or why it has none.
fn state(cluster: &Cluster, name: &str) -> String {
    let status = &cluster.get("Service", name)["status"];
    let entries = status["loadBalancer"]["ingress"].as_array().into_iter().flatten().map(|entry| &entry["ip"]);
    let words = entries.chain([&status["conditions"][0]["message"]]).filter_map(Value::as_str);
    words.collect::<Vec<_>>().join(" ").trim().into()
}

fn announcer(cluster: &Cluster) -> String {
    cluster.get("Service", "web")["metadata"]["annotations"][ANNOUNCER].as_str().unwrap_or_default().into()
}

fn begin_tenure(cluster: &mut Cluster, node: &str) {
    let now = format!("{:.6}", cluster.now);
    let spec = json!({"leaseDurationSeconds": 5, "acquireTime": now, "renewTime": now});
    cluster.create(object("Lease", node, json!({"metadata": {"namespace": LEASE_NAMESPACE}, "spec": spec})));
}

/// Lets time pass, in which only these nodes renew their Leases.
fn renew(cluster: &mut Cluster, nodes: &[&str], seconds: u8) {
    for _ in 0..seconds {
        cluster.advance(1);
        for node in nodes {
            let renewal = json!({"spec": {"renewTime": format!("{:.6}", cluster.now)}});
            cluster.patch_in(LEASE_NAMESPACE, "Lease", node, renewal);
        }
    }
}

#[test]
fn a_service_gets_what_it_asks_for_or_is_told_why_not() {
    let both = json!({"ipFamilies": ["IPv6", "IPv4"]});
    for (pool, spec, expected) in [
        ("192.0.2.0/24", json!({}), "192.0.2.1"),
        ("192.0.2.0/24 2001:db8::/64", both.clone(), "2001:db8::1 192.0.2.1"),
        ("192.0.2.0/24", both.clone(), "192.0.2.1"),
        ("192.0.2.0/24", merged(both, &json!({"ipFamilyPolicy": "RequireDualStack"})), "the pool has no free"),
        ("192.0.2.0/24", json!({"loadBalancerIP": "192.0.2.9"}), "192.0.2.9"),
        ("192.0.2.0/24", json!({"loadBalancerIP": "192.0.3.9"}), "the requested 192.0.3.9 is not in the pool"),
        ("192.0.2.0/24", json!({"loadBalancerIP": "nine"}), "the requested \"nine\" is not"),
        ("2001:db8::/64", json!({"loadBalancerIP": "2001:db8::9"}), "the requested 2001:db8::9 must be"),
        ("192.0.2.0/24", json!({"loadBalancerClass": "example.com/other"}), ""),
        ("", json!({}), ""),
    ] {
        let mut cluster = cluster(pool);
        cluster.create(balancer("web", spec));
        let state = state(&cluster, "web");
        assert!(state.starts_with(expected) && state.is_empty() == expected.is_empty(), "{state} for {expected}");
    }
}

#[test]
fn an_address_has_one_owner_and_goes_to_whoever_waits_for_it() {
    let mut cluster = cluster("192.0.2.1-192.0.2.2");
    ["a", "b", "c"].into_iter().for_each(|name| cluster.create(balancer(name, json!({}))));
    cluster.create(balancer("d", json!({"loadBalancerIP": "192.0.2.1"})));
    assert_eq!(state(&cluster, "d"), "the requested 192.0.2.1 is in use");
    assert_eq!(cluster.condition("Service", "c", CONDITION), "False NoAddress");

    cluster.delete("Service", "a", "Background");
    cluster.patch("Service", "b", json!({"spec": {"type": "ClusterIP"}}));
    assert_eq!(["b", "c", "d"].map(|name| state(&cluster, name)), ["", "192.0.2.2", "192.0.2.1"]);
}

#[test]
fn an_address_that_another_controller_wrote_is_left_alone_and_not_announced() {
    let mut cluster = cluster("192.0.2.0/24");
    begin_tenure(&mut cluster, "node-1");
    cluster.create(balancer("web", json!({"loadBalancerIP": "198.51.100.1"})));
    cluster.patch("Service", "web", json!({"status": {"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}]}}}));
    assert_eq!([state(&cluster, "web"), announcer(&cluster)], ["198.51.100.1", ""]);
}

#[test]
fn an_address_leaves_a_silent_node_but_stays_through_an_outage_and_when_a_node_returns() {
    let mut cluster = cluster("192.0.2.0/24");
    cluster.create(balancer("web", json!({})));
    ["node-1", "node-2"].into_iter().for_each(|node| begin_tenure(&mut cluster, node));
    renew(&mut cluster, &["node-1", "node-2"], 9);
    assert_eq!(announcer(&cluster), "node-1");

    renew(&mut cluster, &["node-2"], 6);
    assert_eq!(announcer(&cluster), "node-2");

    renew(&mut cluster, &[], 20);
    let now = format!("{:.6}", cluster.now);
    cluster.patch_in(LEASE_NAMESPACE, "Lease", "node-1", json!({"spec": {"acquireTime": now, "renewTime": now}}));
    renew(&mut cluster, &["node-1"], 2);
    renew(&mut cluster, &["node-2", "node-1"], 9);
    assert_eq!(announcer(&cluster), "node-2");
}

#[test]
fn with_the_local_policy_only_a_node_with_an_endpoint_announces() {
    let mut cluster = cluster("192.0.2.0/24");
    ["node-1", "node-2"].into_iter().for_each(|node| begin_tenure(&mut cluster, node));
    cluster.create(balancer("web", json!({"externalTrafficPolicy": "Local"})));
    assert_eq!(announcer(&cluster), "");
    for node in ["node-2", "node-1"] {
        cluster.create(pod(node, json!({"nodeName": node})));
        cluster.start_pods();
        assert_eq!(announcer(&cluster), "node-2");
    }
    cluster.delete("Pod", "node-2", "Background");
    assert_eq!(announcer(&cluster), "node-1");
}
