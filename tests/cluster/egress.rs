//! Pods reach the machine's network only when asked to. The machine here is a network namespace of the test's own.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::fixture::{Cluster, eventually, success};

const SERVER: &str = "198.51.100.1";

#[test]
fn a_pod_reaches_a_server_on_the_machines_network_only_with_egress() {
    let stand_in = std::thread::spawn(|| {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        success(Command::new("sh").args(["-c", &format!("ip link set lo up && ip address add {SERVER} dev lo")]));
        let server = TcpListener::bind((SERVER, 80)).unwrap();
        std::thread::spawn(move || {
            server.incoming().flatten().for_each(|mut client| drop(client.write_all(b"far away\n")))
        });

        for (option, expected) in [("--egress", "Succeeded"), ("--offline", "Failed")] {
            let cluster = Cluster::reserve();
            cluster.succeeds(&["up", "--nodes", "1", option]);
            cluster.succeeds(&["demo"]);
            let script = format!("/busybox nc -w 3 {SERVER} 80 -e /busybox grep -q far");
            let container = json!({"name": "c", "image": "localhost/keelson/demo:1", "imagePullPolicy": "Never", "args": ["sh", "-c", script]});
            let pod =
                json!({"metadata": {"name": "caller"}, "spec": {"containers": [container], "restartPolicy": "Never"}});
            cluster.create("/api/v1/namespaces/default/pods", &pod);
            let phase = || cluster.get("/api/v1/namespaces/default/pods/caller")["status"]["phase"].clone();
            assert_eq!(eventually(phase, |phase| phase == "Succeeded" || phase == "Failed"), expected, "{option}");
        }
    });
    stand_in.join().unwrap();
}
