//! What a restart of the kubelet, or an outage around it, does to a pod: nothing.

use serde_json::json;

use super::*;

fn probed(name: &str) -> Value {
    json!({"name": name, "startupProbe": {}, "readinessProbe": {}, "livenessProbe": {}})
}

#[test]
fn a_ready_pod_keeps_its_whole_status_and_repeats_no_startup_probe() {
    let mut world = World::started(json!({"initContainers": [{"name": "init"}], "containers": [probed("main")]}));
    world.exit("init", 0);
    world.exit("main", 1);
    world.verdict("Startup main", true);
    world.verdict("Readiness main", true);
    let before = world.status.clone();
    world.wait(100);
    world.stalled = vec!["Mount"];
    world.restart_kubelet();
    assert_eq!(world.status, before);
    assert_eq!(world.under_way(), ["Mount", "Liveness main", "Readiness main"]);
}

#[test]
fn a_container_that_had_not_started_still_has_not() {
    let mut world = World::started(json!({"containers": [probed("main")]}));
    world.restart_kubelet();
    assert_eq!((world.container("main").started, world.is_ready()), (Some(false), false));
    assert_eq!(world.under_way(), ["Startup main"]);
}

#[test]
fn an_app_container_is_restarted_behind_a_sidecar_with_a_startup_probe() {
    let sidecar = json!({"name": "side", "restartPolicy": "Always", "startupProbe": {}});
    let mut world = World::started(json!({"initContainers": [sidecar]}));
    world.verdict("Startup side", true);
    world.restart_kubelet();
    world.exit("main", 1);
    assert_eq!((world.did("Start"), world.is_ready()), (vec!["main"], true));
}

#[test]
fn finished_init_containers_that_the_runtime_has_lost_do_not_run_again() {
    for stalled in [vec![], vec!["Fetch main"]] {
        let mut world = World::started(json!({"initContainers": [{"name": "init"}]}));
        world.stalled = stalled;
        world.exit("init", 0);
        world.runs.remove("init-0");
        world.state.doubt();
        world.settle();
        assert_eq!(world.did("Start").iter().filter(|name| **name == "init").count(), 1);
        world.restart_kubelet();
        world.unstall();
        assert!(!world.did("Start").contains(&"init") && world.is_ready());
        assert_eq!(world.shows("init"), "exit 0");
    }
}

#[test]
fn an_exit_during_the_outage_is_reported_with_its_code() {
    let mut world = World::started(json!({"restartPolicy": "Never"}));
    world.end_run("main-0", 5);
    world.restart_kubelet();
    assert_eq!((world.phase(), world.shows("main").as_str()), ("Failed", "exit 5"));
}

#[test]
fn after_a_runtime_is_wiped_counts_go_on_and_a_never_pod_does_not_run_twice() {
    for (policy, phase, restarts) in [("Always", "Running", 1), ("Never", "Failed", 0)] {
        let mut world = World::started(json!({"restartPolicy": policy}));
        (world.sandboxes, world.runs) = Default::default();
        world.restart_kubelet();
        assert_eq!((world.phase(), world.container("main").restart_count), (phase, restarts));
    }
}

#[test]
fn a_crash_loop_keeps_its_back_off() {
    let mut world = World::started(json!({}));
    world.exit("main", 1);
    world.exit("main", 1);
    world.wait(2);
    let before = world.status.clone();
    world.restart_kubelet();
    assert_eq!(world.status, before);
    world.wait(8);
    assert_eq!(world.container("main").restart_count, 2);
}

#[test]
fn a_ready_condition_that_the_control_plane_cleared_is_set_again() {
    let mut world = World::started(json!({"readinessGates": [{"conditionType": "example.com/go"}]}));
    assert!(!world.is_ready());
    let gate = serde_json::from_value(json!({"type": "example.com/go", "status": "True"})).unwrap();
    world.status.conditions.get_or_insert_default().push(gate);
    world.settle();
    let (mut ours, mut stored) = (world.status.clone(), world.status.clone());
    ours.conditions.get_or_insert_default().retain(|it| it.type_ != "example.com/go");
    stored.conditions.iter_mut().flatten().filter(|it| it.type_ == "Ready").for_each(|it| it.status = "False".into());
    assert_eq!(status::merge(&stored, &ours, world.wall), world.status);
    assert!(world.is_ready());
}
