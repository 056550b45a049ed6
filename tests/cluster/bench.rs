//! The benchmarks run, and clean up. What they find is never asserted on: that is for a quiet machine.

use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::fixture::{Cluster, assert_mentions, eventually, success};

fn results(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("results.json")).unwrap()).unwrap()
}

#[test]
fn a_small_run_yields_every_kind_of_figure_and_compares_equal_to_itself() {
    let (machine, folder) = (Cluster::reserve(), tempfile::tempdir().unwrap());
    let small =
        ["--rounds=1", "--pods=2", "--burst=2", "--hold=1", "--services=2,4", "--changes=2", "--cluster=k=--offline"];
    let table = success(machine.command(&["bench", "all"]).args(small).arg("-o").arg(folder.path()));
    let figures = [
        "Pod start (",
        "bare runtime",
        "Exit report",
        "Kubelet CPU",
        "Control plane memory",
        "Cold sync, 4",
        "Throughput",
        "live switch",
    ];
    assert_mentions(&table, &figures);
    assert!(!table.contains("Not measured"), "{table}");
    assert_eq!(results(folder.path())["complete"], true);
    assert_mentions(&std::fs::read_to_string(folder.path().join("report.html")).unwrap(), &["<svg", "start on k"]);
    success(machine.command(&["bench", "compare"]).args([folder.path(); 2]));
    assert!(!Path::new("/var/lib/keelson/bench").exists());
}

#[test]
fn an_interrupted_run_on_an_existing_cluster_keeps_its_samples_and_removes_its_namespace() {
    let (cluster, folder) = (Cluster::up(&["--nodes", "1"]), tempfile::tempdir().unwrap());
    let archive = folder.path().join("image.tar");
    success(cluster.command(&["bench", "image"]).arg(&archive));
    success(cluster.command(&["image", "load"]).arg(&archive));
    let mut bench = cluster.command(&["bench", "pods", "--hold=1", "--pods=1000", "--image=localhost/keelson/bench:1"]);
    bench.arg("--kubeconfig").arg(cluster.folder().join("kubeconfig")).arg("-o").arg(folder.path());
    let bench = bench.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();

    eventually(|| cluster.get("/api/v1/pods").to_string(), |pods| pods.contains("single-"));
    kill(Pid::from_raw(bench.id().try_into().unwrap()), Signal::SIGINT).unwrap();
    assert_mentions(
        &String::from_utf8(bench.wait_with_output().unwrap().stderr).unwrap(),
        &["one namespace", "interrupted"],
    );
    assert_eq!(results(folder.path())["complete"], false);
    assert!(!cluster.get("/api/v1/namespaces").to_string().contains("keelson-bench"));
}
