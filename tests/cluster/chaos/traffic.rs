//! No established connection breaks while its path is up, and the servers behind them are never restarted.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::load::{Counter, Shift};
use super::session::name;
use crate::fixture::{Cluster, eventually};
use crate::pods::{container, main_status, pod};

pub(super) const NODES: [&str; 2] = ["node-1", "node-2"];
const PAUSE: Duration = Duration::from_millis(20);
/// A connection is closed after so many answers. That is several faults, and has some opened in each mode.
const LIFE: std::ops::Range<u32> = 50..500;

pub(super) struct Traffic {
    /// An echo server on each node.
    servers: [Value; 2],
    pub(super) routes: Vec<Route>,
}

/// One client's way to one server.
pub(super) struct Route {
    pub(super) name: String,
    /// The words after `keelson` that join standard input and output to the server.
    dial: String,
    /// The nodes whose dataplanes it crosses.
    through: [&'static str; 2],
    /// Counts each loss and each return of the path, so it is odd while the path is down.
    outages: Counter,
    pub(super) connections: Counter,
    pub(super) answers: Counter,
}

impl Traffic {
    pub(super) fn prepare(cluster: &Cluster) -> Self {
        let services = NODES.map(|node| serve(cluster, node));
        let servers = NODES.map(|node| cluster.ready_pod(&format!("echo-{node}"), |_| true));
        let mut routes = Vec::new();
        for (place, node) in NODES.into_iter().enumerate() {
            let (far, near) = (1 - place, place);
            let address = servers[near]["status"]["hostIP"].as_str().unwrap();
            let node_port = |to: usize| format!("{address} {}", services[to]["spec"]["ports"][0]["nodePort"]);
            let cluster_ip = |to: usize| format!("{} 7", services[to]["spec"]["clusterIP"].as_str().unwrap());
            let in_pod = format!("{node} -- nsenter --net=/proc/{}/ns/net", process_of(cluster, node, &servers[near]));
            for (client, place, target, to) in [
                ("outside", "outside --".to_owned(), node_port(far), far),
                ("the node", format!("{node} --"), cluster_ip(near), near),
                ("a pod", in_pod, cluster_ip(far), far),
            ] {
                routes.push(Route {
                    name: format!("from {client} through {node} to {}", NODES[to]),
                    dial: format!("exec {place} busybox nc {target}"),
                    through: [node, NODES[to]],
                    outages: Counter::default(),
                    connections: Counter::default(),
                    answers: Counter::default(),
                });
            }
        }
        for route in &routes {
            eventually(|| (&route.name, Connection::dial(cluster, &route.dial).echoes(0, || true)), |(_, up)| *up);
        }
        Self { servers, routes }
    }

    /// Whatever crosses `node` may break until `outage` returns.
    pub(super) fn excuse<T>(&self, node: &str, outage: impl FnOnce() -> T) -> T {
        let mark = || self.routes.iter().filter(|it| it.through.contains(&node)).for_each(|it| it.outages.add());
        mark();
        let outcome = outage();
        mark();
        outcome
    }

    pub(super) fn assert_servers_never_restarted(&self, cluster: &Cluster) {
        for server in &self.servers {
            assert_eq!(cluster.find_pod(name(server))["status"], server["status"]);
        }
    }
}

/// Returns the server's Service.
fn serve(cluster: &Cluster, node: &str) -> Value {
    let (name, echo) = (format!("echo-{node}"), container("main", "exec /busybox nc -ll -p 7 -e /busybox cat"));
    let mut server = pod(&name, json!({"nodeName": node, "containers": [echo]}));
    server["metadata"]["labels"] = json!({"echo": node});
    cluster.apply(&server);
    let spec = json!({"type": "NodePort", "selector": {"echo": node}, "ports": [{"port": 7}]});
    cluster.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": name}, "spec": spec}))
}

fn process_of(cluster: &Cluster, node: &str, pod: &Value) -> String {
    let id = main_status(pod)["containerID"].as_str().unwrap().trim_start_matches("containerd://");
    let tasks = cluster.on(node, "ctr -n k8s.io tasks ls");
    tasks.split_whitespace().skip_while(|word| *word != id).nth(1).unwrap().into()
}

impl Route {
    pub(super) fn run(&self, cluster: &Cluster, shift: &Shift) {
        while shift.lasts() {
            let outages = self.outages.get();
            let unchanged = || shift.lasts() && self.outages.get() == outages;
            let mut connection = Connection::dial(cluster, &self.dial);
            for sent in (0..fastrand::u32(LIFE)).take_while(|_| unchanged()) {
                if !connection.echoes(sent as u8, unchanged) {
                    let is_excused = sent == 0 || outages % 2 == 1 || !unchanged();
                    assert!(is_excused, "the connection {} broke after {sent} answers", self.name);
                    break;
                }
                if sent == 0 {
                    self.connections.add();
                }
                self.answers.add();
                sleep(PAUSE);
            }
            sleep(PAUSE);
        }
    }
}

/// The client is a process of its host, since only those get the host's socket programs.
struct Connection {
    client: Child,
    stream: UnixStream,
}

impl Connection {
    fn dial(cluster: &Cluster, words: &str) -> Self {
        let (stream, theirs) = UnixStream::pair().unwrap();
        stream.set_read_timeout(Some(PAUSE)).unwrap();
        let mut command = cluster.command(&Vec::from_iter(words.split(' ')));
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
        Self { client: command.spawn().unwrap(), stream }
    }

    fn echoes(&mut self, byte: u8, is_wanted: impl Fn() -> bool) -> bool {
        let mut answer = [0];
        if self.stream.write_all(&[byte]).is_err() {
            return false;
        }
        while is_wanted() {
            match self.stream.read(&mut answer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                read => return matches!(read, Ok(1)) && answer == [byte],
            }
        }
        false
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // `keelson exec` passes this signal on.
        let _ = kill(Pid::from_raw(self.client.id().cast_signed()), Signal::SIGTERM);
        let _ = self.client.wait();
    }
}
