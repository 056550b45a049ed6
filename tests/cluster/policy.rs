//! NetworkPolicy and bandwidth limits, between real pods.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{container, idle, pod};

const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/shop/networkpolicies";
const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node-proxier";
const PINS: &str = "/sys/fs/bpf/keelson-policy";

/// The shell stays, since the first process of a container would ignore the signal that ends the wait.
fn fetch(address: &str, seconds: u32) -> String {
    format!("/busybox timeout {seconds} /busybox wget -qO- {address}; exit $?")
}

#[track_caller]
fn assert_reaches(cluster: &Cluster, client: &str, address: &str) {
    eventually(|| cluster.exec_in(client, &fetch(address, 2)), |answer| answer.contains("rows"));
}

#[track_caller]
fn assert_dropped(cluster: &Cluster, client: &str, address: &str) {
    let answer = cluster.exec_in(client, &fetch(address, 1));
    assert!(is_silence(&answer), "{client} to {address}: {answer}");
}

/// Neither the page nor a refusal.
fn is_silence(answer: &str) -> bool {
    !answer.contains("rows") && !answer.contains("wget:")
}

fn is_filtering(cluster: &Cluster, node: &str) -> bool {
    cluster.on(node, "ls /sys/fs/bpf").contains("keelson-policy")
}

/// Returns the patch that gives the resource back.
fn keep_from_proxies(cluster: &Cluster, resource: &str) -> Value {
    let rules = json!({"rules": cluster.get(ROLE)["rules"]});
    cluster.patch(ROLE, &rules.to_string().replace(resource, "ipaddresses").parse().unwrap());
    rules
}

#[test]
fn policies_hold_from_a_pods_first_packet_and_across_a_switch() {
    let cluster = Cluster::with_busybox(&[]);
    let open = cluster.run_pod("open", json!({"containers": [idle("echo rows >/index.html; /busybox httpd -p 80")]}));
    let open = open["status"]["podIP"].as_str().unwrap();
    assert!(!is_filtering(&cluster, "node-1"), "nothing is loaded without a policy");

    cluster.apply_example("network-policy.yaml");
    // The database is ready only if the node's probes pass its policy.
    for name in ["shop/db", "shop/web", "shop/stranger"] {
        cluster.ready_pod(name, |_| true);
    }
    let service = cluster.get("/api/v1/namespaces/shop/services/db");
    let db = format!("{}:80", service["spec"]["clusterIP"].as_str().unwrap());
    assert_reaches(&cluster, "shop/web", "db");
    assert_reaches(&cluster, "shop/stranger", open);
    assert_dropped(&cluster, "shop/stranger", &db);

    let explain = |client| cluster.succeeds(&["proxy", "explain", &db, "--from", client]);
    assert_mentions(&explain("shop/stranger"), &["DROPPED", "ingress of pod shop/db is isolated by shop/db"]);
    assert_mentions(&explain("shop/web"), &["egress of pod shop/web is allowed by shop/web"]);

    assert_eq!(phase_of_a_web_pod_that_only_runs(&cluster, "shop/forbidden", &fetch(open, 2)), "Failed");
    a_new_pod_need_not_repeat_its_first_packet(&cluster, &db);

    let node = cluster.find_pod("shop/db")["spec"]["nodeName"].as_str().unwrap().to_owned();
    let guard = Guard { cluster: &cluster, node: &node, db: &db };
    guard.changes_nothing_without_the_right_to_read_policies();
    guard.closes_isolated_pods_while_the_filter_cannot_be_loaded();
    guard.leaves_nothing_when_turned_off();

    cluster.succeeds(&["proxy", "switch", "nftables"]);
    assert_reaches(&cluster, "shop/web", "db");
    assert_dropped(&cluster, "shop/stranger", &db);
    cluster.patch("/api/v1/namespaces/shop/pods/stranger", &json!({"metadata": {"labels": {"app": "web"}}}));
    assert_reaches(&cluster, "shop/stranger", &db);

    reports_a_policy_that_does_not_fit(&cluster);
    cluster.delete(POLICIES);
    eventually(|| is_filtering(&cluster, "node-1"), |&is_filtering| !is_filtering);
    assert_reaches(&cluster, "open", &db);
    containers_wait_for_the_first_policy_but_not_for_ever(&cluster);
}

fn containers_wait_for_the_first_policy_but_not_for_ever(cluster: &Cluster) {
    let rules = keep_from_proxies(cluster, "namespaces");
    cluster.create(POLICIES, &json!({"metadata": {"name": "first"}, "spec": {"podSelector": {}}}));
    eventually(|| is_filtering(cluster, "node-1"), |&is_filtering| is_filtering);
    cluster.run_pod("late", json!({"nodeName": "node-1", "containers": [idle("true")]}));
    let events = || cluster.get("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=late").to_string();
    eventually(events, |events| events.contains("NetworkPolicyNotLoaded"));
    cluster.patch(ROLE, &rules);
    let unlocked = format!("flock --shared --nonblock {PINS} echo free || true");
    eventually(|| cluster.on("node-1", &unlocked), |answer| answer.contains("free"));
}

fn phase_of_a_web_pod_that_only_runs(cluster: &Cluster, name: &str, script: &str) -> Value {
    let mut pod = pod(name, json!({"containers": [container("main", script)], "restartPolicy": "Never"}));
    pod["metadata"]["labels"] = json!({"app": "web"});
    cluster.apply(&pod);
    eventually(|| cluster.find_pod(name)["status"]["phase"].clone(), |phase| phase == "Succeeded" || phase == "Failed")
}

/// On a busy machine a pod may be faster than its status, but without haste in reporting that, every pod is.
fn a_new_pod_need_not_repeat_its_first_packet(cluster: &Cluster, db: &str) {
    let repeats = "/busybox awk '/^Tcp:/ {repeated = $13} END {exit repeated}' /proc/net/snmp";
    let script = format!("({}) && {repeats}", fetch(db, 60));
    let name = || format!("shop/prompt-{}", uuid::Uuid::new_v4().simple());
    eventually(|| phase_of_a_web_pod_that_only_runs(cluster, &name(), &script), |phase| phase == "Succeeded");
}

/// The proxy on the database's node.
struct Guard<'a> {
    cluster: &'a Cluster,
    node: &'a str,
    db: &'a str,
}

impl Guard<'_> {
    fn order(&self, verb: &str) -> String {
        self.cluster.succeeds(&[verb, "proxy", "--node", self.node])
    }

    fn restart(&self) {
        self.order("stop");
        self.order("start");
    }

    #[track_caller]
    fn explains(&self, caveat: &str) {
        let explain = || self.cluster.command(&["proxy", "explain", self.db, "--node", self.node]).output().unwrap();
        eventually(|| String::from_utf8(explain().stdout).unwrap(), |text| text.contains(caveat));
    }

    /// The program that is attached stays, so whatever is then dropped that it allows is the barrier's doing.
    fn break_filter(&self) {
        self.cluster.on(self.node, &format!("mkdir {PINS}/v99 && rm {PINS}/v1/maps/epoch"));
    }

    fn changes_nothing_without_the_right_to_read_policies(&self) {
        let rules = keep_from_proxies(self.cluster, "networkpolicies");
        self.restart();
        self.explains("may not list and watch networkpolicies");
        assert_mentions(&self.order("logs"), &["NetworkPolicy is not enforced"]);
        self.cluster.succeeds(&["proxy", "verify", "--node", self.node]);
        assert_dropped(self.cluster, "shop/stranger", self.db);
        self.cluster.patch(ROLE, &rules);
    }

    fn closes_isolated_pods_while_the_filter_cannot_be_loaded(&self) {
        self.break_filter();
        self.restart();
        let events =
            || self.cluster.get("/api/v1/namespaces/shop/events?fieldSelector=reason=NotProgrammed").to_string();
        assert_mentions(&eventually(events, |events| events.contains("closed instead")), &["v99"]);
        assert_dropped(self.cluster, "shop/web", self.db);
        assert_mentions(&self.cluster.on(self.node, &format!("busybox wget -qO- {}", self.db)), &["rows"]);
        self.cluster.on(self.node, &format!("rmdir {PINS}/v99"));
        assert_reaches(self.cluster, "shop/web", self.db);
    }

    fn leaves_nothing_when_turned_off(&self) {
        self.break_filter();
        self.explains("closed instead");
        let processes = self.cluster.on(self.node, "for it in /proc/[0-9]*; do xargs -0 <$it/cmdline; done; true");
        let usual = processes.lines().find(|line| line.split(' ').nth(1) == Some("proxy")).unwrap();
        self.order("stop");
        let mut command = self.cluster.command(&["exec", self.node, "--"]);
        let mut proxy = command.args(usual.split(' ')).arg("--network-policy=false").spawn().unwrap();
        eventually(|| is_filtering(self.cluster, self.node), |&is_filtering| !is_filtering);
        assert_reaches(self.cluster, "shop/stranger", self.db);
        self.explains("--network-policy=false");
        kill(Pid::from_raw(proxy.id().cast_signed()), Signal::SIGTERM).unwrap();
        proxy.wait().unwrap();
        self.order("start");
        eventually(|| self.cluster.exec_in("shop/stranger", &fetch(self.db, 1)), |answer| is_silence(answer));
    }
}

fn reports_a_policy_that_does_not_fit(cluster: &Cluster) {
    let rules = Vec::from_iter((1..=200).map(|port| json!({"ports": [{"port": port}]})));
    cluster.create(POLICIES, &json!({"metadata": {"name": "vast"}, "spec": {"podSelector": {}, "ingress": rules}}));
    let events =
        || cluster.get("/api/v1/namespaces/shop/events?fieldSelector=involvedObject.name=vast")["items"].clone();
    let events = eventually(events, |events: &Value| !events[0].is_null());
    assert_mentions(&events[0].to_string(), &["NotProgrammed", "more than 128 rules"]);
}

#[test]
fn bandwidth_annotations_limit_each_direction() {
    let cluster = Cluster::with_busybox(&["--nodes", "1"]);
    cluster.apply_example("bandwidth.yaml");
    let limited = cluster.ready_pod("limited", |_| true);
    let download = format!("busybox wget -qO- {}:8080 | wc -c", limited["status"]["podIP"].as_str().unwrap());
    assert_eq!(cluster.on("node-1", &download).trim(), "500000");
    assert_mentions(&cluster.on("node-1", "tc qdisc show"), &["tbf", "rate 8Mbit"]);
    let inside = cluster.on("node-1", "nsenter --net=$(ls /run/netns/cni-*) tc -s qdisc show dev eth0");
    assert_mentions(&inside, &["tbf", "rate 16Mbit"]);
    assert!(!inside.contains("overlimits 0"), "no packet had to wait: {inside}");
}
