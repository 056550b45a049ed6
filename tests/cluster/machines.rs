//! `init`, `join` and `reset` on hosts that share no state folder and no link, and a cluster that is kept.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::api::{send, with_body};
use crate::fixture::{Cluster, KEELSON, assert_mentions, eventually, failure, success};
use crate::pods::{PODS, container, main_status, pod};

const DATA: &str = "/var/lib/keelson-machine";
const SERVER: &str = "https://10.50.1.2:6443";
/// The first process of a host. With a `/run` of its own the host has no systemd, and so writes nothing in `/etc`.
const BOOT: &str = r#"set -e
mount -t tmpfs none /run; mount --bind "$1/lib" /var/lib; mount --bind "$1/log" /var/log
mount -t bpf none /sys/fs/bpf; mount --make-rshared /; hostname "$2"; ip link set lo up
echo booted; exec catatonit -P"#;

/// Namespaces that stand for a machine. They and all in them end with this value.
struct Machine {
    unshare: Child,
    init: String,
    cgroup: String,
    files: tempfile::TempDir,
}

impl Machine {
    fn boot(name: &str) -> Self {
        let files = tempfile::tempdir_in("/var/tmp").unwrap();
        ["lib", "log"].iter().for_each(|folder| fs::create_dir(files.path().join(folder)).unwrap());
        let mut command = Command::new("unshare");
        command.args([
            "--net",
            "--mount",
            "--uts",
            "--ipc",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            BOOT,
            "boot",
        ]);
        let mut unshare = command.arg(files.path()).arg(name).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(unshare.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "booted");
        let all = procfs::process::all_processes().unwrap().flatten().filter_map(|process| process.stat().ok());
        let init =
            all.into_iter().find(|stat| stat.ppid == i32::try_from(unshare.id()).unwrap()).unwrap().pid.to_string();
        Self { cgroup: format!("keelson-machine-{init}"), unshare, init, files }
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init, "--net", "--mount", "--uts", "--ipc", "--pid", "sh", "-ec", script]);
        command.env("keelson", KEELSON).stdin(Stdio::null());
        command
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        success(&mut self.shell(script))
    }

    /// `init` or `join`, kept to this host's own cgroup. The disk is the whole machine's, and may be nearly full.
    fn enrol(&self, words: &str) -> Command {
        let words = format!("{words} --arg 'kubelet=--eviction-hard=memory.available<100Mi'");
        let words = format!("{words} --arg kubelet=--image-gc-high-threshold=100");
        self.shell(&format!(
            r#""$keelson" {words} --cgroup-root /{} --timeout ${{KEELSON_TEST_PATIENCE:-120}}"#,
            self.cgroup
        ))
    }

    fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    fn ask(&self, request: http::Request<Vec<u8>>) -> Result<String, String> {
        let (network, kubeconfig) =
            (File::open(format!("/proc/{}/ns/net", self.init)), self.file(DATA).join("admin.conf"));
        let answer = keelson_cni::netlink::within(&network.unwrap(), || Ok(send(&kubeconfig, request)));
        answer.unwrap().map_err(|error| error.to_string())
    }

    fn read(&self, path: &str) -> Result<String, String> {
        self.ask(http::Request::get(path).body(Vec::new()).unwrap())
    }

    fn create(&self, path: &str, object: &Value) {
        self.ask(with_body(http::Request::post(path), "application/json", object)).unwrap();
    }

    fn cgroups(&self) -> Vec<PathBuf> {
        let all = walkdir::WalkDir::new("/sys/fs/cgroup").contents_first(true).into_iter().flatten();
        let folders = all.filter(|entry| entry.file_type().is_dir()).map(|entry| entry.into_path());
        folders.filter(|path| path.iter().any(|step| step == self.cgroup.as_str())).collect()
    }

    /// All that `reset` must put back.
    fn state(&self) -> String {
        self.run(
            "ip -br address | cut -d' ' -f1; ip -o -4 address; ip route; nft list ruleset; cut -d' ' -f2 /proc/mounts | grep -v /run/netns
            find /var/lib /var/log /sys/fs/bpf -mindepth 1 | sort; cat /proc/[0-9]*/comm | grep -e keelson -e containerd -e busybox || true",
        )
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.files.path().join("log/keelson.log")).unwrap_or_default());
        }
        self.unshare.kill().and_then(|()| self.unshare.wait()).unwrap();
        eventually(
            || self.cgroups().iter().filter(|folder| fs::remove_dir(folder).is_err()).count(),
            |left| *left == 0,
        );
    }
}

/// A router that knows nothing of pods, between a network for each machine.
fn route_between(machines: [&Machine; 2]) -> Machine {
    let router = Machine::boot("router");
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward");
    for (number, machine) in (1..).zip(machines) {
        let [port, peer] = [format!("port{number}"), machine.init.clone()];
        let link = ["ip", "link", "add", &port, "type", "veth", "peer", "name", "eth0", "netns", &peer];
        success(Command::new("nsenter").args(["--target", &router.init, "--net"]).args(link));
        router.run(&format!("ip address add 10.50.{number}.1/24 dev {port}; ip link set {port} up"));
        machine.run(&format!("ip address add 10.50.{number}.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.50.{number}.1"));
    }
    router
}

/// Every node has the sandbox image, so with the machine's busybox mounted into it nothing has to be loaded.
fn busybox_pod(name: &str, node: &str, script: &str) -> Value {
    let busybox = success(Command::new("sh").args(["-c", "command -v busybox"]));
    let container = json!({
        "name": "main", "image": "localhost/keelson/sandbox:1", "command": ["/busybox", "sh", "-c", script],
        "volumeMounts": [{"name": "busybox", "mountPath": "/busybox", "readOnly": true}],
    });
    let volumes = json!([{"name": "busybox", "hostPath": {"path": busybox.trim()}}]);
    let mut pod = pod(name, json!({"nodeName": node, "containers": [container], "volumes": volumes}));
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

#[test]
fn a_machine_on_another_network_joins_renews_its_certificates_and_is_reset() {
    let [first, second] = ["first", "second"].map(Machine::boot);
    let router = route_between([&first, &second]);
    let before = [first.state(), second.state()];
    assert_mentions(&second.run(r#""$keelson" doctor"#), &["ok    ebpf mode", "ok    port 10250", "can be a node"]);
    let lacking = failure(&mut second.shell(r#""$keelson" doctor --runtime no-such-runc"#));
    assert_mentions(&lacking, &["FAIL  OCI runtime", "Remedy: apt-get install runc"]);

    let news = success(&mut first.enrol("init --arg controllers=--cluster-signing-duration=20s"));
    assert_mentions(&failure(&mut first.enrol("init")), &["in a cluster already"]);
    let join = news.lines().find_map(|line| line.trim().strip_prefix("keelson ")).unwrap();
    let ["join", SERVER, "--token", token, "--ca-hash", hash] = join.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{join}")
    };
    for (wrong, complaint) in [
        (join.replace(hash, &"0".repeat(64)), "--ca-hash"),
        (join.replace(&token[7..], "0123456789abcdef"), "--token"),
        (format!("{join} --node-name first"), "ready node named first"),
    ] {
        assert_mentions(&failure(&mut second.enrol(&wrong)), &[complaint]);
    }
    assert_eq!(second.state(), before[1]);
    assert_mentions(&success(&mut second.enrol(join)), &["joined as second"]);
    first.run(&format!(r#""$keelson" token delete {}"#, &token[..6]));

    // From here on only renewed certificates work: a request is cleared away when its certificate has expired.
    let requests = || first.read("/apis/certificates.k8s.io/v1/certificatesigningrequests").unwrap();
    assert_mentions(&requests(), &["AutoApproved", "kubernetes.io/kubelet-serving"]);
    let names: Value = serde_json::from_str(&requests()).unwrap();
    let names =
        Vec::from_iter(names["items"].as_array().unwrap().iter().map(|it| it["metadata"]["name"].as_str().unwrap()));
    eventually(requests, |now| !names.iter().any(|name| now.contains(name)));

    let serve =
        "/busybox mkdir /www; /busybox head -c 200000 /dev/zero >/www/index.html; exec /busybox httpd -f -h /www";
    first.create(PODS, &busybox_pod("web", "first", serve));
    let ports = json!([{"port": 80, "nodePort": 30080}]);
    let service =
        json!({"metadata": {"name": "web"}, "spec": {"type": "NodePort", "selector": {"app": "web"}, "ports": ports}});
    first.create("/api/v1/namespaces/default/services", &service);
    let call = "until /busybox wget -qO /page http://web; do /busybox sleep 0.2; done; /busybox wc -c /page; exec /busybox sleep 600";
    first.create(PODS, &busybox_pod("client", "second", call));
    eventually(
        || first.read(&format!("{PODS}/client/log")),
        |log| log.as_ref().is_ok_and(|log| log.contains("200000")),
    )
    .unwrap();
    assert_mentions(&second.run("ip route"), &["10.244.0.0/24 via 10.244.0.0 dev keelson-vxlan"]);
    assert_eq!(router.run("busybox timeout 10 busybox wget -Y off -qO- http://10.50.2.2:30080 | wc -c"), "200000\n");

    for machine in [&first, &second] {
        let log = fs::read_to_string(machine.file("/var/log/keelson.log")).unwrap();
        assert!(!log.contains(token) && !log.contains("starting it again"), "{log}");
    }
    let secrets = format!("{DATA}/pki/ca.key {DATA}/admin.conf /var/lib/kubelet/pki/kubelet-client-current.pem");
    assert_eq!(first.run(&format!("stat -L -c %a {secrets}")), "600\n".repeat(3));

    // As in an upgrade: the components end and start again, and the pod notices nothing.
    let pods_process = || second.run("grep -lx busybox /proc/[0-9]*/comm || true");
    let running = eventually(pods_process, |found| !found.is_empty());
    second.run("kill $(cat /run/keelson/run.pid); flock /run/keelson/run.pid true");
    assert!(first.read(&format!("{PODS}/client/log")).is_err());
    let mut foreground = second.shell(r#"exec "$keelson" run 2>>/var/log/keelson.log"#).spawn().unwrap();
    eventually(|| first.read(&format!("{PODS}/client/log")), Result::is_ok).unwrap();
    assert_eq!(pods_process(), running);

    for (machine, before) in [&second, &first].into_iter().zip(before.iter().rev()) {
        machine.run(r#""$keelson" reset; "$keelson" reset"#);
        eventually(|| machine.state(), |state| state == before);
        assert_eq!(machine.cgroups(), Vec::<PathBuf>::new());
    }
    assert!(foreground.wait().unwrap().success());
}

#[test]
fn a_kept_cluster_comes_back_with_its_objects_volumes_and_options() {
    let cluster = Cluster::with_busybox(&["--nodes", "1", "--proxy-mode", "nftables"]);
    let mut main = container("main", "echo boot >>/data/boots; /busybox sleep 3600");
    main["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    let before = cluster.run_pod("diary", json!({"containers": [main], "volumes": [{"name": "data", "emptyDir": {}}]}));
    eventually(|| cluster.exec_in("diary", "/busybox cat /data/boots"), |boots| boots == "boot\n");

    cluster.succeeds(&["down", "--keep"]);
    assert_eq!(cluster.remains(), [cluster.folder().display().to_string()]);
    assert_mentions(&cluster.fails(&["up", "--nodes", "2"]), &["kept with nodes: 1"]);
    assert_mentions(&cluster.fails(&["up", "--timeout", "0"]), &["its data kept"]);
    let _would_take_its_port = Cluster::up(&["--nodes", "1"]);
    cluster.succeeds(&["up", "--offline"]);

    assert_eq!(cluster.succeeds(&["proxy", "mode"]), "nftables\n");
    let after = cluster.ready_pod("diary", |pod| main_status(pod)["restartCount"] == 1);
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    eventually(|| cluster.exec_in("diary", "/busybox cat /data/boots"), |boots| boots == "boot\nboot\n");
    cluster.succeeds(&["down"]);
    cluster.assert_gone();
}
