//! Each failure names its cause and its remedy, and leaves nothing half made.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::fixture::{Cluster, KEELSON, assert_mentions, eventually, failure};

#[test]
fn up_needs_root() {
    let (cluster, folder) = (Cluster::reserve(), tempfile::tempdir().unwrap());
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    // By another process, so that no child of this one can hold the copy open for writing when it is run.
    assert!(Command::new("cp").arg(KEELSON).arg(folder.path()).status().unwrap().success());
    let mut nobody = Command::new(folder.path().join("keelson"));
    assert_mentions(&failure(nobody.args(["up", "--name", &cluster.name]).uid(65534)), &["root", "sudo"]);
    cluster.assert_gone();
}

#[test]
fn what_is_missing_or_taken_is_named_before_anything_is_made() {
    let cluster = Cluster::reserve();
    assert_mentions(&failure(cluster.command(&["up"]).env("PATH", "/nowhere")), &["containerd", "apt-get install"]);
    assert_mentions(&cluster.fails(&["up", "--kubelet", "/nowhere/kubelet"]), &["--kubelet", "/nowhere/kubelet"]);
    assert_mentions(&cluster.fails(&["up", "--nodes", "0"]), &["--nodes"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_mentions(&cluster.fails(&["up", "--api-port", &port]), &[&port, "in use", "--api-port"]);
    for words in [&["kubeconfig"][..], &["status"], &["logs", "kubelet"], &["exec", "node-1", "--", "true"]] {
        assert_mentions(&cluster.fails(words), &["is not up"]);
    }
    cluster.assert_gone();
}

#[test]
fn a_second_up_and_a_bad_archive_leave_the_cluster_as_it_was() {
    let cluster = Cluster::up(&["--nodes", "1"]);
    assert_mentions(&cluster.fails(&["up"]), &["already up", " down"]);
    assert_mentions(&cluster.fails(&["image", "load", "/nowhere.tar"]), &["/nowhere.tar"]);
    assert_mentions(&cluster.fails(&["image", "load", "/etc/passwd"]), &["/etc/passwd", "OCI archive"]);
    cluster.succeeds(&["status"]);
}

#[test]
fn a_component_that_dies_while_starting_is_quoted() {
    let cluster = Cluster::reserve();
    let message = cluster.fails(&["up", "--offline", "--nodes", "1", "--arg", "kubelet=--no-such-flag"]);
    assert_mentions(&message, &["kubelet on node-1 exited", "--no-such-flag", "removed"]);
    cluster.assert_gone();
}

#[test]
fn an_interrupted_up_cleans_up_and_a_killed_one_is_cleared_by_down() {
    let (cluster, folder) = (Cluster::reserve(), tempfile::tempdir().unwrap());
    // With this for a kubelet no node ever registers, so `up` is still waiting when the signal comes.
    let idle = folder.path().join("idle");
    std::fs::write(&idle, "#!/bin/sh\nexec sleep 600\n").unwrap();
    std::fs::set_permissions(&idle, PermissionsExt::from_mode(0o755)).unwrap();
    for (signal, once_there_is) in [
        (Signal::SIGINT, "node-1/proxy.log"),
        (Signal::SIGKILL, "node-1/proxy.log"),
        (Signal::SIGKILL, "node-1/init.log"),
    ] {
        let mut up =
            cluster.command(&["up", "--offline", "--kubelet"]).arg(&idle).stderr(Stdio::null()).spawn().unwrap();
        eventually(|| cluster.folder().join(once_there_is).exists(), |exists| *exists);
        kill(Pid::from_raw(up.id().try_into().unwrap()), signal).unwrap();
        assert!(!up.wait().unwrap().success());
        if signal == Signal::SIGKILL {
            assert_ne!(cluster.remains(), Vec::<String>::new());
            cluster.succeeds(&["down"]);
        }
        cluster.assert_gone();
    }
}
