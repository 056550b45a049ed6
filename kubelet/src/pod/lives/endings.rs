//! How pods end.

use serde_json::json;

use super::super::state::Cause;
use super::*;

#[test]
fn deletion_cancels_whatever_a_pod_is_stuck_on() {
    for (stalled, failing) in [
        (vec!["Fetch main"], vec![]),
        (vec!["Mount"], vec![]),
        (vec![], vec![("Mount", "FailedMount")]),
        (vec![], vec![("Create main", "CreateContainerError")]),
        (vec![], vec![("Start main", "RunContainerError")]),
    ] {
        let mut world = World::new(json!({}));
        (world.stalled, world.failing) = (stalled, failing);
        world.settle();
        assert!(world.pending.iter().all(Step::is_interruptible));
        world.delete();
        assert!(world.state.released && world.pending.is_empty() && world.phase() == "Failed", "{:?}", world.done);
        world.state.withdrawn = true;
        world.settle();
        assert!(world.state.purged && world.sandboxes.is_empty());
    }
}

#[test]
fn a_hanging_hook_uses_up_the_grace_period_once() {
    let mut world = World::started(json!({"containers": [{"name": "main", "lifecycle": {"preStop": {}}}]}));
    world.stalled = vec!["PreStop main", "Stop main"];
    world.delete();
    world.wait(29);
    assert_eq!(world.under_way(), ["PreStop main"]);
    world.wait(1);
    assert_eq!((world.under_way().len(), world.grace_left("main")), (1, Some(0)));
}

#[test]
fn a_second_deletion_can_shorten_the_grace_period_but_not_extend_it() {
    let mut world = World::started(json!({}));
    world.stalled = vec!["Stop main"];
    world.delete();
    for (asked, left) in [(60, 30), (5, 5)] {
        world.state.end(Cause::Deleted, world.now + Duration::from_secs(asked));
        world.settle();
        assert_eq!(world.grace_left("main"), Some(left));
    }
}

fn with_sidecars() -> World {
    let sidecar = |name: &str| json!({"name": name, "restartPolicy": "Always"});
    World::started(json!({"restartPolicy": "Never", "initContainers": [sidecar("first"), sidecar("second")]}))
}

#[test]
fn sidecars_stop_last_and_in_reverse_until_time_runs_out() {
    let mut world = with_sidecars();
    world.delete();
    assert_eq!(world.did("Stop"), ["main", "second", "first"]);

    let mut world = with_sidecars();
    world.stalled = vec!["Stop main"];
    world.delete();
    world.wait(29);
    assert!(world.did("Stop").is_empty());
    world.wait(1);
    assert_eq!(world.did("Stop").len(), 2);
}

#[test]
fn a_job_succeeds_once_its_sidecars_have_stopped() {
    let mut world = with_sidecars();
    world.stalled = vec!["Stop first"];
    world.exit("main", 0);
    assert_eq!(world.phase(), "Running");
    world.unstall();
    assert_eq!((world.phase(), world.status.pod_ip.as_deref()), ("Succeeded", Some("10.244.0.2")));
    assert!(world.state.released && !world.state.purged, "its logs stay until it is deleted");
}

#[test]
fn a_failed_init_container_fails_a_never_pod() {
    let mut world = World::started(json!({"restartPolicy": "Never", "initContainers": [{"name": "init"}]}));
    world.exit("init", 2);
    assert_eq!([world.phase(), &world.shows("init"), &world.shows("main")], ["Failed", "exit 2", "PodInitializing"]);
}

#[test]
fn a_terminating_pod_keeps_its_readiness_probe_and_loses_its_liveness_probe() {
    let mut world =
        World::started(json!({"containers": [{"name": "main", "readinessProbe": {}, "livenessProbe": {}}]}));
    world.verdict("Readiness main", true);
    world.stalled = vec!["Stop main"];
    world.delete();
    assert_eq!((world.under_way(), world.is_ready()), (vec!["Readiness main".into(), "Stop main".into()], true));
    world.verdict("Readiness main", false);
    assert_eq!((world.is_ready(), world.grace_left("main"), world.state.released), (false, Some(30), false));
}

#[test]
fn the_active_deadline_fails_a_pod() {
    let mut world = World::started(json!({"activeDeadlineSeconds": 5}));
    world.wait(4);
    assert!(world.is_ready());
    world.wait(1);
    assert_eq!((world.phase(), world.status.reason.as_deref()), ("Failed", Some("DeadlineExceeded")));
}

#[test]
fn an_eviction_outlives_a_restart_of_the_kubelet() {
    let mut world = World::started(json!({}));
    world.stalled = vec!["Stop main"];
    world.state.end(Cause::Evicted(Problem::new("Evicted", "low on memory")), world.now);
    world.settle();
    world.stalled.clear();
    world.restart_kubelet();
    assert_eq!((world.phase(), world.status.message.as_deref()), ("Failed", Some("low on memory")));
    assert!(status::find(world.status.conditions.as_ref().unwrap(), "DisruptionTarget").is_some());
}

#[test]
fn a_shutdown_outlives_a_restart_of_the_kubelet_and_keeps_the_logs() {
    for (code, phase) in [(143, "Failed"), (0, "Succeeded")] {
        let mut world = World::started(json!({}));
        world.stalled = vec!["Stop main"];
        world.state.end(Cause::Shutdown, world.now + Duration::from_secs(5));
        world.settle();
        world.restart_kubelet();
        let id = world.state.run("main").unwrap().id.clone();
        world.end_run(&id, code);
        world.restart_kubelet();
        assert_eq!((world.phase(), world.status.reason.as_deref()), (phase, Some("Terminated")));
        assert!(status::find(world.status.conditions.as_ref().unwrap(), "DisruptionTarget").is_some());
        assert!(world.state.released && !world.state.purged);
    }
}

#[test]
fn a_finished_pod_keeps_its_result_when_its_containers_make_room() {
    let mut world = World::started(json!({"restartPolicy": "Never"}));
    world.exit("main", 0);
    world.state.reclaimed = true;
    world.settle();
    assert!(world.runs.is_empty() && world.sandboxes.is_empty());
    world.restart_kubelet();
    assert_eq!((world.phase(), world.shows("main").as_str(), world.did("Start").len()), ("Succeeded", "exit 0", 0));
}

#[test]
fn nothing_of_a_rejected_pod_runs() {
    let mut world = World::new(json!({}));
    world.state.end(Cause::Rejected(Problem::new("OutOfcpu", "full")), world.now);
    world.settle();
    assert_eq!((world.done.clone(), world.phase()), (vec!["Observe".into(), "Release".into()], "Failed"));
}

#[test]
fn whatever_happens_a_deleted_pod_leaves_nothing_and_no_container_runs_twice_at_once() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let policy = random.choice(["Always", "OnFailure", "Never"]);
        let inits = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
        let mut world = World::started(json!({"restartPolicy": policy, "initContainers": inits}));
        for _ in 0..20 {
            let name = random.choice(["init", "side", "main"]).unwrap();
            world.stalled = random.choice(["Start main", "Stop side", "RunSandbox", "Mount", ""]).into_iter().collect();
            match random.u8(..6) {
                0 if world.state.ready_sandbox().is_some() => world.lose_sandbox(),
                1 => world.restart_kubelet(),
                2 => world.state.doubt(),
                _ if world.state.run(name).is_some_and(|run| run.phase == Phase::Running) => {
                    world.exit(name, random.i32(0..2))
                }
                _ => {}
            }
            world.wait(random.u64(..30));
            assert!(world.runs.values().filter(|(of, run)| of == name && !run.is_over()).count() <= 1, "seed {seed}");
            assert!(policy != Some("Never") || world.container("main").restart_count == 0, "seed {seed}");
        }
        world.delete();
        world.unstall();
        assert!(world.state.released && world.runs.values().all(|(_, run)| run.is_over()), "seed {seed}");
        assert!(world.sandboxes.iter().all(|sandbox| sandbox.phase != SandboxPhase::Ready), "seed {seed}");
    }
}
