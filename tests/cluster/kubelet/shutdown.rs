//! Graceful shutdown, over a bus that only the node has. The test answers there for logind, so nothing shuts down.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use zbus::blocking::Connection;
use zbus::blocking::connection::Builder;
use zbus::zvariant::OwnedFd;

use super::node::{Node, condition, mounting};
use crate::fixture::{assert_mentions, eventually};
use crate::pods::{container, idle, main_status};

#[derive(Default)]
struct Machine {
    has_reloaded: bool,
    is_shutting_down: bool,
    /// Each is held for as long as its other end is open.
    locks: Vec<UnixStream>,
}

struct Login(Arc<Mutex<Machine>>);

#[zbus::interface(name = "org.freedesktop.login1.Manager")]
impl Login {
    fn inhibit(&self, what: &str, _who: &str, _why: &str, mode: &str) -> OwnedFd {
        assert_eq!((what, mode), ("shutdown", "delay"));
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        self.0.lock().locks.push(ours);
        std::os::fd::OwnedFd::from(theirs).into()
    }

    #[zbus(property, name = "InhibitDelayMaxUSec")]
    fn longest_delay(&self) -> u64 {
        if self.0.lock().has_reloaded { u64::MAX } else { 5_000_000 }
    }

    #[zbus(property)]
    fn preparing_for_shutdown(&self) -> bool {
        self.0.lock().is_shutting_down
    }
}

struct Systemd(Arc<Mutex<Machine>>);

#[zbus::interface(name = "org.freedesktop.systemd1.Manager")]
impl Systemd {
    fn kill_unit(&self, unit: &str, _whom: &str, signal: i32) {
        self.0.lock().has_reloaded = (unit, signal) == ("systemd-logind.service", 1);
    }
}

struct Logind {
    bus: Connection,
    machine: Arc<Mutex<Machine>>,
}

impl Logind {
    fn start(node: &Node) -> Self {
        let (settings, address) = (node.shared("bus.xml"), format!("unix:path={}", node.shared("bus").display()));
        let open = r#"<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>"#;
        let listen = format!("<listen>unix:path=/run/dbus/system_bus_socket</listen><listen>{address}</listen>");
        fs::write(&settings, format!(r#"<busconfig>{listen}<policy context="default">{open}</policy></busconfig>"#))
            .unwrap();
        // The node's /run is its own, but its /etc is the machine's.
        node.sh(&format!(
            "set -e; mount -t tmpfs none /etc/systemd; mkdir /run/dbus; dbus-daemon --fork --config-file={}",
            settings.display()
        ));
        let machine = Arc::<Mutex<Machine>>::default();
        let bus = || {
            Builder::address(address.as_str())?
                .serve_at("/org/freedesktop/login1", Login(machine.clone()))?
                .serve_at("/org/freedesktop/systemd1", Systemd(machine.clone()))?
                .name("org.freedesktop.login1")?
                .name("org.freedesktop.systemd1")?
                .build()
        };
        Self { bus: bus().unwrap(), machine }
    }

    fn announce(&self, shutdown: bool) {
        self.machine.lock().is_shutting_down = shutdown;
        let (path, interface) = ("/org/freedesktop/login1", "org.freedesktop.login1.Manager");
        self.bus.emit_signal(None::<&str>, path, interface, "PrepareForShutdown", &shutdown).unwrap();
    }

    /// Whether each lock that was ever taken is still held.
    fn locks(&self) -> Vec<bool> {
        self.machine.lock().locks.iter_mut().map(|lock| lock.read(&mut [0]).is_err()).collect()
    }

    #[track_caller]
    fn has_locks(&self, held: &[bool]) {
        eventually(|| self.locks(), |locks| locks == held);
    }
}

#[test]
fn a_shutdown_waits_for_the_pods_and_stops_the_least_important_first() {
    let node = Node::up(&[]);
    let logind = Logind::start(&node);
    node.configure_by_example("20-shutdown.conf");
    logind.has_locks(&[true]);
    assert_mentions(&node.sh("cat /etc/systemd/logind.conf.d/99-kubelet.conf"), &["InhibitDelayMaxSec=90"]);

    let patient = "trap 'until [ -e /v/go ]; do /busybox usleep 20000; done; exit 1' TERM; /busybox sleep 3600 & wait";
    let mut spec = mounting(container("main", patient), "/run/signs", "DirectoryOrCreate");
    spec["terminationGracePeriodSeconds"] = 60.into();
    node.place("ordinary", spec);
    let clean = container("main", "trap 'exit 0' TERM; /busybox sleep 3600 & wait");
    node.place("critical", json!({"priorityClassName": "system-node-critical", "containers": [clean]}));
    let of_node = node.run_static("own", json!({"containers": [idle("true")]}));
    let [_, critical] = ["ordinary", "critical"].map(|name| node.ready_pod(name, |_| true));

    logind.announce(true);
    assert_eq!(node.condition("Ready", "False")["message"], "node is shutting down");
    node.place("late", json!({"containers": [idle("true")]}));
    assert_eq!(node.reaches("late", "Failed")["reason"], "NodeShutdown");
    eventually(|| node.find_pod("ordinary")["status"]["reason"].take(), |reason| reason == "Terminated");
    assert_eq!((main_status(&node.find_pod("critical")), logind.locks()), (main_status(&critical), vec![true]));
    assert!(node.find_pod("critical")["status"]["reason"].is_null());

    node.sh("touch /run/signs/go");
    logind.has_locks(&[false]);
    for (name, phase) in [("ordinary", "Failed"), ("critical", "Succeeded")] {
        let status = node.reaches(name, phase);
        assert_eq!(status["message"], "Pod was terminated in response to imminent node shutdown.");
        assert_eq!(condition(&status, "DisruptionTarget")["reason"], "TerminationByKubelet");
    }

    logind.announce(false);
    logind.has_locks(&[false, true]);
    node.condition("Ready", "True");
    node.ready_pod("own-node-1", |pod| main_status(pod)["containerID"] != main_status(&of_node)["containerID"]);
    a_pod_gets_no_longer_than_its_stage_and_a_static_one_is_back_with_the_machine(&node, &logind);
}

fn a_pod_gets_no_longer_than_its_stage_and_a_static_one_is_back_with_the_machine(node: &Node, logind: &Logind) {
    let stages = json!([{"priority": 0, "shutdownGracePeriodSeconds": 1}]);
    node.configure("20-shutdown", json!({"shutdownGracePeriodByPodPriority": stages}));
    let deaf = container("main", "exec /busybox sleep 3600");
    node.run("deaf", json!({"terminationGracePeriodSeconds": 3600, "containers": [deaf]}));
    logind.has_locks(&[false, false, true]);

    logind.announce(true);
    logind.has_locks(&[false, false, false]);
    let status: Value = node.reaches("deaf", "Failed");
    assert_eq!(status["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);

    logind.machine.lock().is_shutting_down = false;
    node.restart("kubelet");
    node.ready_pod("own-node-1", |pod| main_status(pod)["restartCount"] == 1);
    assert_eq!(node.find_pod("deaf")["status"], status);
}
