//! The scheduler as a whole, from updates to decisions.

use serde_json::{Value, json};

use super::*;
use crate::observe::Update;

const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn merged(mut base: Value, extra: Value) -> Value {
    match (&mut base, extra) {
        (Value::Object(fields), Value::Object(extra)) => {
            for (key, value) in extra {
                let value = merged(fields.remove(&key).unwrap_or_default(), value);
                fields.insert(key, value);
            }
            base
        }
        (_, extra) => extra,
    }
}

fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> Option<Box<T>> {
    Some(serde_json::from_str(&value.to_string()).unwrap())
}

fn spec(spec: Value) -> Value {
    json!({"spec": spec})
}

fn cpu(amount: &str, rest: Value) -> Value {
    merged(spec(json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": amount}}}]})), spec(rest))
}

fn web(rest: Value) -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": rest})
}

fn web_term(key: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": "web"}}})
}

fn on(node: &str) -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}]})
}

fn uses(claim: &str) -> Value {
    spec(json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]}))
}

impl Scheduler {
    /// Nodes `a` and `b`, with two CPUs each.
    fn of_two() -> Self {
        let mut scheduler = Self::new(fastrand::Rng::with_seed(1));
        (0..WATCHES).for_each(|_| scheduler.observe(Update::Listed));
        scheduler.node("a", json!({}));
        scheduler.node("b", json!({}));
        scheduler
    }

    fn node(&mut self, name: &str, extra: Value) {
        let status = json!({"allocatable": {"cpu": "2", "memory": "4Gi", "pods": "10"}});
        let node = merged(json!({"metadata": {"name": name, "labels": {HOST: name}}, "status": status}), extra);
        self.observe(Update::Node(name.into(), parse(&node)));
    }

    fn pod(&mut self, name: &str, extra: Value) {
        let pod = json!({"metadata": {"name": name, "uid": name, "namespace": "n"}, "spec": {"containers": [{"name": "c", "image": "big"}]}});
        self.observe(Update::Pod(name.into(), parse(&merged(pod, extra))));
    }

    fn claim(&mut self, name: &str, extra: Value) {
        let spec = json!({"storageClassName": "class", "resources": {"requests": {"storage": "2Gi"}}});
        let claim = merged(json!({"metadata": {"name": name, "namespace": "n"}, "spec": spec}), extra);
        self.observe(Update::Claim(format!("n/{name}"), parse(&claim)));
    }

    fn volume(&mut self, name: &str, size: &str, node: &str) {
        let spec =
            json!({"storageClassName": "class", "capacity": {"storage": size}, "nodeAffinity": {"required": on(node)}});
        self.observe(Update::Volume(
            name.into(),
            parse(&json!({"metadata": {"name": name}, "spec": spec, "status": {"phase": "Available"}})),
        ));
    }

    fn class(&mut self, extra: Value) {
        let class = merged(json!({"metadata": {"name": "class"}, "volumeBindingMode": "WaitForFirstConsumer"}), extra);
        self.observe(Update::Class("class".into(), parse(&class)));
    }

    fn delete(&mut self, name: &str) {
        self.observe(Update::Pod(name.into(), None));
    }

    /// Every decision that is due, a line each.
    fn settle(&mut self) -> String {
        let mut lines = Vec::new();
        while self.has_work() {
            let Some(Decision { pod, action }) = self.decide() else { continue };
            let spell = |step: VolumeStep| match step {
                VolumeStep::Reserve { volume, .. } => volume.name.unwrap(),
                VolumeStep::Provision { .. } => "a new volume".into(),
            };
            lines.push(match action {
                Action::Bind { node } => format!("{} on {node}", pod.name),
                Action::PrepareVolumes { node, steps } => {
                    format!("{} gets {} on {node}", pod.name, steps.into_iter().map(spell).collect::<String>())
                }
                Action::Explain { report, victims, .. } if victims.is_empty() => report.message.unwrap(),
                Action::Explain { report, victims, .. } => {
                    let victims: Vec<_> = victims.iter().map(|victim| victim.name.as_str()).collect();
                    format!("{} preempts {} on {}", pod.name, victims.join("+"), report.nominated.unwrap())
                }
            });
            self.finish(&pod.uid, true);
        }
        lines.join("\n")
    }

    fn schedule(&mut self, name: &str, extra: Value) -> String {
        self.pod(name, extra);
        self.settle()
    }

    fn counts(&self) -> Vec<usize> {
        self.cluster.sites().map(|site| site.load.pods.len()).collect()
    }
}

#[test]
fn each_filter_gives_upstreams_reason() {
    let port = |address: &str| json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": 80, "hostIP": address}]}]});
    let spread = merged(web_term(ZONE), json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    let named =
        json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["c"]}]}]});
    let (none, apart) = (|| json!({}), json!({"affinity": {"podAntiAffinity": {REQUIRED: [web_term(HOST)]}}}));
    // The nodes, a pod that is on each of them, the new pod, and the reason.
    let cases = [
        (spec(json!({"unschedulable": true})), none(), none(), "2 node(s) were unschedulable."),
        (
            spec(json!({"taints": [{"key": "k", "effect": "NoExecute"}]})),
            none(),
            none(),
            "2 node(s) had untolerated taint(s).",
        ),
        (
            none(),
            none(),
            spec(json!({"nodeSelector": {"k": "v"}})),
            "2 node(s) didn't match Pod's node affinity/selector.",
        ),
        (
            none(),
            none(),
            spec(json!({"affinity": {"nodeAffinity": {REQUIRED: named}}})),
            "2 node(s) didn't satisfy plugin(s) [NodeAffinity].",
        ),
        (
            none(),
            spec(port("0.0.0.0")),
            spec(port("10.0.0.1")),
            "2 node(s) didn't have free ports for the requested pod ports.",
        ),
        (
            json!({"status": {"allocatable": {"pods": "1"}}}),
            cpu("1", none()),
            cpu("1001m", none()),
            "2 Insufficient cpu, 2 Too many pods.",
        ),
        (none(), none(), uses("data"), "persistentvolumeclaim \"data\" not found."),
        (
            none(),
            none(),
            spec(json!({"topologySpreadConstraints": [spread]})),
            "2 node(s) didn't match pod topology spread constraints (missing required label).",
        ),
        (
            none(),
            none(),
            spec(json!({"affinity": {"podAffinity": {REQUIRED: [web_term(HOST)]}}})),
            "2 node(s) didn't match pod affinity rules.",
        ),
        (none(), web(none()), spec(apart.clone()), "2 node(s) didn't match pod anti-affinity rules."),
        (none(), spec(apart), web(none()), "2 node(s) didn't satisfy existing pods anti-affinity rules."),
    ];
    for (node, resident, pod, reason) in cases {
        let mut scheduler = Scheduler::of_two();
        for name in ["a", "b"] {
            scheduler.node(name, node.clone());
            scheduler.pod(name, merged(resident.clone(), spec(json!({"nodeName": name}))));
        }
        let message = scheduler.schedule("p", pod);
        assert!(message.starts_with(&format!("0/2 nodes are available: {reason}")), "{message}");
    }
}

#[test]
fn each_score_draws_the_pod_to_the_better_node() {
    let prefers =
        |kind: &str| spec(json!({"affinity": {kind: {PREFERRED: [{"weight": 1, "podAffinityTerm": web_term(HOST)}]}}}));
    let to_b = json!({"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": on("b")["nodeSelectorTerms"][0]}]}}});
    let replica = json!({"metadata": {"ownerReferences": [{"kind": "ReplicaSet", "uid": "set", "controller": true}]}});
    let soft = merged(web_term(HOST), json!({"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}));
    let (none, small) = (|| json!({}), json!({"status": {"allocatable": {"cpu": "1"}}}));
    // Node b, a pod on it, the new pod, and where that goes. Without the score under test it would go to the other node.
    let cases = [
        (none(), none(), none(), "a"),
        (
            json!({"status": {"allocatable": {"cpu": "64"}}, "spec": {"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}}),
            none(),
            cpu("1", none()),
            "a",
        ),
        (small.clone(), none(), spec(to_b), "b"),
        (small.clone(), web(none()), prefers("podAffinity"), "b"),
        (small.clone(), prefers("podAffinity"), web(none()), "b"),
        (
            merged(small, json!({"status": {"images": [{"names": ["big:latest"], "sizeBytes": 1 << 30}]}})),
            none(),
            none(),
            "b",
        ),
    ];
    let large = json!({"status": {"allocatable": {"cpu": "64", "memory": "64Gi"}}});
    let repelled = [
        (web(none()), prefers("podAntiAffinity")),
        (replica.clone(), replica),
        (web(none()), web(json!({"topologySpreadConstraints": [soft]}))),
    ];
    for (node, resident, pod, wanted) in
        cases.into_iter().chain(repelled.map(|(resident, pod)| (large.clone(), resident, pod, "a")))
    {
        let mut scheduler = Scheduler::of_two();
        scheduler.node("b", node);
        scheduler.pod("resident", merged(resident, spec(json!({"nodeName": "b"}))));
        assert_eq!(scheduler.schedule("p", pod.clone()), format!("p on {wanted}"), "{pod}");
    }
}

#[test]
fn nothing_is_decided_for_gated_or_foreign_pods_or_before_the_listings() {
    let mut scheduler = Scheduler::of_two();
    assert_eq!(scheduler.schedule("gated", spec(json!({"schedulingGates": [{"name": "g"}]}))), "");
    assert_eq!(scheduler.schedule("foreign", spec(json!({"schedulerName": "other"}))), "");
    assert!(scheduler.schedule("gated", json!({})).starts_with("gated on"));
    assert_eq!(Scheduler::new(fastrand::Rng::new()).schedule("early", json!({})), "");
}

#[test]
fn a_waiting_pod_wakes_only_for_what_could_help() {
    let mut scheduler = Scheduler::of_two();
    for (name, amount, node) in [("big", "1900m", "a"), ("small", "100m", "a"), ("other", "2", "b")] {
        scheduler.pod(name, cpu(amount, json!({"nodeName": node})));
    }
    let wanted = "0/2 nodes are available: 2 Insufficient cpu. preemption: 0/2 nodes are available: 2 No preemption victims found for incoming pod.";
    assert_eq!(scheduler.schedule("p", cpu("1", json!({}))), wanted);
    scheduler.node("a", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    scheduler.delete("small");
    scheduler.pod("new", spec(json!({"nodeName": "b"})));
    assert!(!scheduler.has_work());
    scheduler.delete("big");
    assert_eq!(scheduler.settle(), "p on a");
}

#[test]
fn higher_priority_gets_the_room_first() {
    let mut scheduler = Scheduler::of_two();
    scheduler.observe(Update::Node("b".into(), None));
    scheduler.pod("low", cpu("2", json!({})));
    assert!(scheduler.schedule("high", cpu("2", json!({"priority": 1}))).starts_with("high on a\n0/1 nodes"));
}

#[test]
fn a_pod_follows_the_one_that_it_must_be_near_and_the_first_of_a_group_goes_anywhere() {
    let (mut scheduler, near) =
        (Scheduler::of_two(), json!({"affinity": {"podAffinity": {REQUIRED: [web_term(HOST)]}}}));
    assert!(scheduler.schedule("follower", spec(near.clone())).contains("affinity rules"));
    let first = merged(web(near), spec(json!({"nodeSelector": {HOST: "b"}})));
    assert_eq!(scheduler.schedule("first", first), "first on b\nfollower on b");
}

#[test]
fn hard_spread_evens_out_zones_not_nodes() {
    let mut scheduler = Scheduler::of_two();
    for (name, zone) in [("a", "x"), ("b", "y"), ("c", "y")] {
        scheduler.node(name, json!({"metadata": {"labels": {ZONE: zone}}}));
    }
    let rule = merged(web_term(ZONE), json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    (0..8).for_each(|index| {
        drop(scheduler.schedule(&format!("p{index}"), web(json!({"topologySpreadConstraints": [rule]}))))
    });
    assert_eq!(scheduler.counts(), [4, 2, 2]);
    let three = merged(rule, json!({"minDomains": 3}));
    assert!(
        scheduler
            .schedule("more", web(json!({"topologySpreadConstraints": [three]})))
            .contains("3 node(s) didn't match pod topology")
    );
}

#[test]
fn a_failed_binding_frees_the_room_and_is_tried_again() {
    let mut scheduler = Scheduler::of_two();
    scheduler.pod("p", json!({}));
    let uid = scheduler.decide().unwrap().pod.uid.clone();
    assert!(scheduler.finish(&uid, false).is_some());
    assert_eq!((scheduler.counts(), scheduler.has_work()), (vec![0, 0], false));
    scheduler.resume(&uid);
    assert!(scheduler.settle().starts_with("p on"));
}

#[test]
fn a_pod_is_not_bound_while_its_explanation_is_being_written() {
    let mut scheduler = Scheduler::of_two();
    scheduler.pod("p", spec(json!({"nodeSelector": {HOST: "c"}})));
    let uid = scheduler.decide().unwrap().pod.uid.clone();
    scheduler.node("c", json!({}));
    assert!(!scheduler.has_work());
    scheduler.finish(&uid, true);
    assert_eq!(scheduler.settle(), "p on c");
}

/// Node `a` holds two pods of priority 1 and 2, and node `b` one of priority 3.
fn full() -> Scheduler {
    let mut scheduler = Scheduler::of_two();
    scheduler.pod("one", merged(web(json!({})), cpu("1", json!({"nodeName": "a", "priority": 1}))));
    scheduler.pod("two", cpu("1", json!({"nodeName": "a", "priority": 2})));
    scheduler.pod("three", cpu("2", json!({"nodeName": "b", "priority": 3})));
    scheduler
}

#[test]
fn preemption_takes_the_least_that_makes_room() {
    let cases = [
        ("1", json!({"priority": 9}), "p preempts one on a"),
        ("2", json!({"priority": 9}), "p preempts two+one on a"),
        ("2", json!({"priority": 2}), "1 Insufficient cpu, 1 No preemption victims found for incoming pod."),
        ("3", json!({"priority": 9}), "2 Preemption is not helpful for scheduling."),
        ("1", json!({"priority": 9, "preemptionPolicy": "Never"}), "not eligible due to preemptionPolicy=Never."),
    ];
    for (amount, rest, wanted) in cases {
        let mut scheduler = full();
        let outcome = scheduler.schedule("p", cpu(amount, rest));
        assert!(outcome.ends_with(wanted), "{outcome}");
        assert_eq!(scheduler.counts(), [2, 1]);
    }
}

#[test]
fn preemption_spares_a_pod_whose_budget_is_spent() {
    for (amount, wanted) in [("1", "p preempts two on a"), ("2", "p preempts three on b")] {
        let mut scheduler = full();
        let budget = json!({"metadata": {"namespace": "n"}, "spec": {"selector": {"matchLabels": {"app": "web"}}}, "status": {"disruptionsAllowed": 0}});
        scheduler.observe(Update::Budget("n/web".into(), parse(&budget)));
        assert_eq!(scheduler.schedule("p", cpu(amount, json!({"priority": 9}))), wanted);
    }
}

#[test]
fn a_preemptor_waits_for_its_victims_and_keeps_their_room() {
    let mut scheduler = full();
    assert_eq!(scheduler.schedule("p", cpu("2", json!({"priority": 9}))), "p preempts two+one on a");
    scheduler.delete("one");
    assert!(scheduler.settle().ends_with("not eligible due to a terminating pod on the nominated node."));
    assert!(scheduler.schedule("sneak", cpu("1", json!({}))).contains("2 Insufficient cpu"));
    scheduler.delete("two");
    assert_eq!(scheduler.settle(), "p on a");
}

#[test]
fn a_pod_waits_for_its_claim_and_goes_to_its_volume() {
    let mut scheduler = Scheduler::of_two();
    scheduler.claim("data", json!({}));
    assert!(scheduler.schedule("p", uses("data")).contains("pod has unbound immediate PersistentVolumeClaims"));
    scheduler.volume("disk", "2Gi", "b");
    scheduler.claim(
        "data",
        json!({"spec": {"volumeName": "disk", "accessModes": ["ReadWriteOncePod"]}, "status": {"phase": "Bound"}}),
    );
    assert_eq!(scheduler.settle(), "p on b");
    assert!(scheduler.schedule("second", uses("data")).contains("ReadWriteOncePod"));
    scheduler.delete("p");
    assert_eq!(scheduler.settle(), "second on b");
}

#[test]
fn a_claim_that_waits_for_its_consumer_gets_the_smallest_volume_that_will_do() {
    let mut scheduler = Scheduler::of_two();
    scheduler.class(json!({"provisioner": "kubernetes.io/no-provisioner"}));
    scheduler.claim("data", json!({}));
    scheduler.volume("tiny", "1Gi", "a");
    assert!(
        scheduler.schedule("p", uses("data")).contains("2 node(s) didn't find available persistent volumes to bind")
    );
    scheduler.volume("huge", "9Gi", "b");
    scheduler.volume("snug", "3Gi", "b");
    assert_eq!(scheduler.settle(), "p gets snug on b");
}

#[test]
fn a_pod_is_bound_only_after_its_volume_is_provisioned() {
    let mut scheduler = Scheduler::of_two();
    scheduler.class(
        json!({"provisioner": "x", "allowedTopologies": [{"matchLabelExpressions": [{"key": HOST, "values": ["b"]}]}]}),
    );
    scheduler.claim("data", json!({}));
    assert_eq!(scheduler.schedule("p", uses("data")), "p gets a new volume on b");
    scheduler.claim("data", json!({"metadata": {"annotations": {crate::volumes::SELECTED_NODE: "b"}}}));
    scheduler.volume("new", "2Gi", "b");
    assert_eq!(scheduler.settle(), "");
    scheduler.claim("data", json!({"spec": {"volumeName": "new"}, "status": {"phase": "Bound"}}));
    assert_eq!(scheduler.settle(), "p on b");
}

#[test]
fn a_volume_is_provisioned_only_where_its_driver_has_room() {
    let mut scheduler = Scheduler::of_two();
    scheduler.class(json!({"provisioner": "x"}));
    scheduler.observe(Update::Driver("x".into(), parse(&spec(json!({"storageCapacity": true})))));
    scheduler.claim("data", json!({}));
    let pool = |node: &str, size: &str| {
        let pool =
            json!({"storageClassName": "class", "capacity": size, "nodeTopology": {"matchLabels": {HOST: node}}});
        Update::Capacity(node.into(), parse(&pool))
    };
    scheduler.observe(pool("a", "1Gi"));
    assert!(scheduler.schedule("p", uses("data")).contains("2 node(s) did not have enough free storage"));
    scheduler.observe(pool("b", "2Gi"));
    assert_eq!(scheduler.settle(), "p gets a new volume on b");
}

#[test]
fn a_node_takes_no_more_volumes_than_its_driver_allows_and_a_shared_one_counts_once() {
    let mut scheduler = Scheduler::of_two();
    let drivers = spec(json!({"drivers": [{"name": "x", "nodeID": "b", "allocatable": {"count": 1}}]}));
    scheduler.observe(Update::NodeDrivers("b".into(), parse(&drivers)));
    for name in ["one", "two"] {
        let volume = spec(json!({"csi": {"driver": "x", "volumeHandle": name}, "nodeAffinity": {"required": on("b")}}));
        scheduler.observe(Update::Volume(name.into(), parse(&volume)));
        scheduler.claim(name, json!({"spec": {"volumeName": name}, "status": {"phase": "Bound"}}));
    }
    assert_eq!([scheduler.schedule("p", uses("one")), scheduler.schedule("q", uses("one"))], ["p on b", "q on b"]);
    assert!(scheduler.schedule("r", uses("two")).contains("1 node(s) exceed max volume count"));
    ["p", "q"].into_iter().for_each(|name| scheduler.delete(name));
    assert_eq!(scheduler.settle(), "r on b");
}

#[test]
fn under_churn_no_node_is_overfilled_no_pod_sleeps_through_its_chance_and_nothing_leaks() {
    let (mut scheduler, mut random) = (Scheduler::of_two(), fastrand::Rng::with_seed(3));
    let spread = merged(web_term(HOST), json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    let rules = [
        json!({}),
        json!({"affinity": {"podAntiAffinity": {REQUIRED: [web_term(HOST)]}}}),
        json!({"affinity": {"podAffinity": {REQUIRED: [web_term(HOST)]}}}),
        json!({"topologySpreadConstraints": [spread]}),
    ];
    let mut pods = Vec::new();
    for step in 0..1500 {
        match random.u8(..10) {
            0 => scheduler
                .node(random.choice(["a", "b", "c"]).unwrap(), spec(json!({"unschedulable": random.u8(..4) == 0}))),
            1..5 if !pods.is_empty() => scheduler.delete(&pods.swap_remove(random.usize(..pods.len())) as &String),
            _ if pods.len() < 12 => {
                let rest = merged(random.choice(&rules).unwrap().clone(), json!({"priority": random.u8(..3)}));
                let pod = cpu(&format!("{}m", random.u16(..1500)), rest);
                pods.push(format!("p{step}"));
                scheduler.pod(&format!("p{step}"), if random.bool() { merged(web(json!({})), pod) } else { pod });
            }
            _ => {}
        }
        scheduler.settle();
        assert!(scheduler.cluster.sites().all(|site| site.load.requests.cpu <= 2000));
        for name in &pods {
            let waiting = scheduler.queue.get(name).unwrap().candidate.clone();
            let stuck =
                scheduler.cluster.placed(name).is_some() || matches!(scheduler.search(&waiting), Verdict::Rejected(_));
            assert!(stuck, "{name} fits after step {step}");
        }
    }
    pods.iter().for_each(|name| scheduler.delete(name));
    ["a", "b", "c"].into_iter().for_each(|name| scheduler.observe(Update::Node(name.into(), None)));
    assert!(scheduler.cluster.holds_nothing());
}
