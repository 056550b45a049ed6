//! Keelson's parts beside upstream's own programs, which `KEELSON_TEST_UPSTREAM` names the folder of.

use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use crate::fixture::{Cluster, KEELSON, eventually};
use crate::pods::{container, pod};

fn upstream(program: &str) -> Option<String> {
    let folder = std::env::var_os("KEELSON_TEST_UPSTREAM").map(PathBuf::from);
    if folder.is_none() {
        writeln!(std::io::stderr(), "skipped a test with upstream's {program}: KEELSON_TEST_UPSTREAM is not set")
            .unwrap();
    }
    Some(folder?.join(program).display().to_string())
}

#[test]
fn the_proxy_takes_over_from_a_running_kube_proxy_and_breaks_no_connection() {
    let Some(kube_proxy) = upstream("kube-proxy") else { return };
    for (theirs, ours) in [("iptables", "ebpf"), ("nftables", "iptables")] {
        let cluster = Cluster::with_busybox(&["--nodes", "1", "--kube-proxy", &kube_proxy, "--proxy-mode", theirs]);
        let targets = serve_echoes(&cluster);
        for (host, target) in &targets {
            eventually(|| call(&cluster, host, target, 1), |answer| answer == "new\n");
            let said = cluster.folder().join(host);
            let talk = format!("busybox tail -f {0}/say | busybox nc {target} >{0}/heard", said.display());
            cluster.on(host, &format!("touch {}/say; ({talk}) >/dev/null 2>&1 &", said.display()));
        }
        let converse = |word: &str| {
            for (host, _) in &targets {
                let folder = cluster.folder().join(host).display().to_string();
                cluster.on(host, &format!("echo {word} >>{folder}/say"));
                eventually(|| cluster.on(host, &format!("cat {folder}/heard || true")), |heard| heard.contains(word));
            }
        };
        converse("before");

        start_keelsons_proxy(&cluster, ours);
        eventually(|| cluster.get("/api/v1/events?fieldSelector=reason=TookOver"), |it| !it["items"][0].is_null());
        converse("beside");
        cluster.succeeds(&["stop", "proxy"]);
        let rules = || cluster.on("node-1", "iptables-save | grep -v KUBE-FIREWALL; nft list tables");
        eventually(rules, |rules| !rules.contains("KUBE-") && !rules.contains("kube-proxy"));
        converse("after");
        for (host, target) in &targets {
            assert_eq!(call(&cluster, host, target, 60), "new\n");
        }
        cluster.succeeds(&["proxy", "verify"]);
    }
}

/// Returns each client's host, and the address and port that it dials.
fn serve_echoes(cluster: &Cluster) -> [(&'static str, String); 2] {
    let mut server = pod("echo", json!({"containers": [container("main", "/busybox nc -ll -p 7 -e /busybox cat")]}));
    server["metadata"]["labels"] = json!({"app": "echo"});
    cluster.apply(&server);
    let spec = json!({"type": "NodePort", "selector": {"app": "echo"}, "ports": [{"port": 7, "nodePort": 30007}]});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "echo"}, "spec": spec});
    let address = cluster.apply(&service)["spec"]["clusterIP"].as_str().unwrap().to_owned();
    [("node-1", format!("{address} 7")), ("outside", "10.99.0.11 30007".into())]
}

fn call(cluster: &Cluster, host: &str, target: &str, seconds: u32) -> String {
    cluster.on(host, &format!("echo new | busybox nc -w {seconds} {target} || true"))
}

fn start_keelsons_proxy(cluster: &Cluster, mode: &str) {
    let cgroup = format!("$(findmnt -fnt cgroup2 -o TARGET)/keelson-{}/node-1", cluster.name);
    let kubeconfig = cluster.folder().join("pki/system-kube-proxy.kubeconfig");
    let flags = format!("--kubeconfig {} --cgroup-path {cgroup} --cluster-cidr 10.244.0.0/16", kubeconfig.display());
    cluster.on("node-1", &format!("{KEELSON} proxy {flags} --proxy-mode {mode} >/var/log/ours 2>&1 &"));
}
