//! How pods start, and start again.

use serde_json::json;

use super::*;

#[test]
fn volumes_sandbox_and_image_are_prepared_side_by_side() {
    let mut world = World::new(json!({}));
    world.stalled = vec!["Mount", "RunSandbox", "Fetch main"];
    world.settle();
    assert_eq!(world.under_way(), world.stalled);
    assert_eq!((world.phase(), world.shows("main").as_str()), ("Pending", "ContainerCreating"));
    world.unstall();
    assert_eq!((world.phase(), world.is_ready()), ("Running", true));
    assert_eq!((world.settle(), world.pending.len()), (None, 0), "an idle pod has no timer and no work");
}

#[test]
fn a_pod_without_its_volumes_shows_no_address() {
    let mut world = World::new(json!({}));
    world.failing = vec![("Mount", "FailedMount")];
    world.settle();
    assert!(world.state.ready_sandbox().is_some() && world.status.pod_ip.is_none() && world.did("Create").is_empty());
}

#[test]
fn init_containers_and_sidecars_hold_up_what_follows() {
    let sidecar = json!({"name": "side", "restartPolicy": "Always", "startupProbe": {}});
    let mut world = World::started(json!({"initContainers": [{"name": "a"}, sidecar, {"name": "b"}]}));
    assert_eq!(world.did("Start"), ["a"]);
    world.exit("a", 0);
    assert_eq!((world.did("Start"), world.shows("main")), (vec!["a", "side"], "PodInitializing".into()));
    world.verdict("Startup side", true);
    world.exit("b", 0);
    assert_eq!((world.did("Start"), world.is_ready()), (vec!["a", "side", "b", "main"], true));
}

#[test]
fn a_post_start_hook_holds_back_later_containers_but_a_failure_does_not() {
    let hooked = json!({"name": "proxy", "lifecycle": {"postStart": {}}});
    let mut world = World::new(json!({"containers": [{"name": "broken"}, hooked, {"name": "app"}]}));
    (world.stalled, world.failing) = (vec!["PostStart proxy"], vec![("Fetch broken", "ErrImagePull")]);
    world.settle();
    assert_eq!((world.did("Start"), world.shows("proxy")), (vec!["proxy"], "ContainerCreating".into()));
    world.verdict("PostStart proxy", true);
    assert_eq!(world.did("Start"), ["proxy", "app"]);
}

#[test]
fn a_failed_post_start_hook_kills_its_container() {
    let hooked = json!({"name": "main", "lifecycle": {"postStart": {}}});
    let mut world = World::new(json!({"restartPolicy": "Never", "containers": [hooked]}));
    world.stalled = vec!["PostStart main"];
    world.settle();
    world.verdict("PostStart main", false);
    assert_eq!((world.phase(), world.shows("main").as_str()), ("Failed", "exit 143"));
}

#[test]
fn restart_policies_decide_what_follows_an_exit() {
    for (policy, code, phase, runs) in [
        ("Always", 0, "Running", 2),
        ("OnFailure", 0, "Succeeded", 1),
        ("OnFailure", 1, "Running", 2),
        ("Never", 0, "Succeeded", 1),
        ("Never", 1, "Failed", 1),
    ] {
        let mut world = World::started(json!({"restartPolicy": policy}));
        world.exit("main", code);
        assert_eq!((world.phase(), world.did("Start").len()), (phase, runs), "{policy} {code}");
    }
}

#[test]
fn a_restart_rule_overrides_the_policy_for_its_exit_codes() {
    let rules = json!([{"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}]);
    let main = json!({"name": "main", "restartPolicy": "Never", "restartPolicyRules": rules});
    let mut world = World::started(json!({"containers": [main]}));
    world.exit("main", 42);
    world.exit("main", 1);
    assert_eq!((world.phase(), world.did("Start").len()), ("Failed", 2));
}

#[test]
fn readiness_is_withdrawn_before_the_runtime_has_the_result() {
    let mut world = World::started(json!({"restartPolicy": "Never"}));
    world.stalled = vec!["Collect main"];
    world.exit("main", 1);
    assert_eq!((world.phase(), world.is_ready()), ("Running", false));
    world.stalled = vec!["StopSandbox"];
    world.settle();
    assert_eq!(world.phase(), "Failed", "the phase does not wait for the tear-down");
}

#[test]
fn crashes_back_off_on_the_monotonic_clock_whatever_the_wall_clock_does() {
    let mut world = World::started(json!({}));
    world.exit("main", 1);
    for (restarts, delay, step) in [(1, 10, -3600), (2, 20, 7200), (3, 40, -3600)] {
        world.exit("main", 1);
        world.wall += jiff::SignedDuration::from_secs(step);
        assert_eq!(world.shows("main"), "exit 1");
        world.wait(delay - 1);
        assert_eq!(
            (world.shows("main").as_str(), world.container("main").restart_count),
            ("CrashLoopBackOff", restarts)
        );
        world.wait(1);
        assert_eq!((world.shows("main").as_str(), world.container("main").restart_count), ("running", restarts + 1));
    }
    assert_eq!((world.sandboxes.len(), world.runs.len()), (1, 2), "only the last two runs are kept");
    world.wait(600);
    world.exit("main", 1);
    assert_eq!(world.shows("main"), "running", "a long run clears the back-off");
}

#[test]
fn a_failed_pull_backs_off_until_the_image_is_changed() {
    let mut world = World::new(json!({}));
    world.failing = vec![("Fetch main", "ErrImagePull")];
    world.settle();
    assert_eq!(world.shows("main"), "ErrImagePull");
    world.wait(29);
    assert_eq!((world.shows("main").as_str(), world.did("Fetch").len()), ("ImagePullBackOff", 2));
    world.failing.clear();
    world.edit(|pod| pod.spec.as_mut().unwrap().containers[0].image = Some("other".into()));
    assert!(world.is_ready());
}

#[test]
fn a_new_image_replaces_the_container_even_under_never() {
    let mut world = World::started(json!({"restartPolicy": "Never"}));
    world.edit(|pod| pod.spec.as_mut().unwrap().containers[0].image = Some("other".into()));
    assert_eq!((world.container("main").image.as_str(), world.container("main").restart_count), ("other", 1));
}

#[test]
fn a_resize_restarts_only_where_its_policy_says() {
    let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let mut world = World::started(json!({"containers": [{"name": "main", "resizePolicy": policy}]}));
    for (limits, restarts) in [(json!({"cpu": "1"}), 0), (json!({"cpu": "1", "memory": "1Gi"}), 1)] {
        let resources = serde_json::from_value(json!({"limits": limits})).ok();
        world.edit(|pod| pod.spec.as_mut().unwrap().containers[0].resources.clone_from(&resources));
        assert_eq!((&world.container("main").resources, world.container("main").restart_count), (&resources, restarts));
        assert!(!world.state.is_resizing(&world.spec));
    }
}

#[test]
fn liveness_waits_for_startup_and_its_failure_restarts_with_its_own_grace() {
    let main = json!({"name": "main", "startupProbe": {}, "livenessProbe": {"terminationGracePeriodSeconds": 3}});
    let mut world = World::started(json!({"containers": [main]}));
    assert_eq!((world.under_way(), world.is_ready()), (vec!["Startup main".into()], false));
    world.verdict("Startup main", true);
    world.stalled = vec!["Stop main"];
    world.verdict("Liveness main", false);
    assert_eq!(world.grace_left("main"), Some(3));
    world.unstall();
    assert_eq!((world.under_way(), world.container("main").restart_count), (vec!["Startup main".into()], 1));
}

#[test]
fn an_ephemeral_container_runs_once_and_does_not_affect_its_pod() {
    let mut world = World::started(json!({}));
    world.edit(|pod| {
        pod.spec.as_mut().unwrap().ephemeral_containers = serde_json::from_value(json!([{"name": "debug"}])).ok()
    });
    world.exit("debug", 1);
    assert_eq!((world.did("Start"), world.is_ready()), (vec!["main", "debug"], true));
}

#[test]
fn a_lost_sandbox_runs_init_containers_and_sidecars_again_in_order() {
    let mut world =
        World::started(json!({"initContainers": [{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]}));
    world.exit("init", 0);
    world.done.clear();
    world.lose_sandbox();
    world.settle();
    assert_eq!((world.did("Start"), world.phase()), (vec!["init"], "Running"));
    world.exit("init", 0);
    assert_eq!((world.did("Start"), world.is_ready()), (vec!["init", "side", "main"], true));
}

#[test]
fn a_never_pod_that_loses_its_sandbox_before_starting_runs_exactly_once() {
    let mut world = World::new(json!({"restartPolicy": "Never"}));
    world.stalled = vec!["Start main"];
    world.settle();
    world.lose_sandbox();
    world.unstall();
    assert_eq!((world.did("Start").len(), world.container("main").restart_count), (1, 0));
    assert_eq!(world.sandboxes.iter().map(|sandbox| sandbox.attempt).collect::<Vec<_>>(), [1]);
    world.lose_sandbox();
    world.settle();
    assert_eq!((world.did("Start").len(), world.phase()), (1, "Failed"));
}

#[test]
fn a_half_made_sandbox_is_stopped_until_that_succeeds_and_only_then_removed() {
    let mut world = World::new(json!({}));
    world.stalled = vec!["RunSandbox"];
    world.settle();
    world.add_sandbox(SandboxPhase::Lost);
    world.state.failed(Step::RunSandbox, Problem::new("FailedCreatePodSandBox", ""), world.now);
    (world.stalled, world.failing) = (vec![], vec![("StopSandbox", "FailedKillPod")]);
    world.done.clear();
    world.wait(60);
    assert!(world.done.len() > 5 && world.done[1..].iter().all(|step| step == "StopSandbox"), "{:?}", world.done);
    world.unstall();
    world.wait(10);
    assert!(world.is_ready() && world.sandboxes.len() == 1);
}
