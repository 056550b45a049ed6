//! A real etcd of one member, on loopback, for as long as a test holds it.

use std::{
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::port::Port;

/// Where `cargo xtask test` unpacks the distribution's package, unless `etcd` is on the path.
const UNPACKED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/etcd-server/usr/bin/etcd");

pub(crate) struct Etcd {
    pub(crate) url: String,
    peer_url: String,
    folder: TempDir,
    process: Option<Child>,
    _ports: [Port; 2],
}

impl Etcd {
    /// Returns before it answers, which its clients wait for.
    pub(crate) fn start() -> Self {
        let ports = [Port::reserve(), Port::reserve()];
        let [url, peer_url] = ports.each_ref().map(|port| format!("http://{}", port.address));
        let mut etcd = Self { url, peer_url, folder: tempfile::tempdir().unwrap(), process: None, _ports: ports };
        etcd.resume();
        etcd
    }

    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub(crate) fn resume(&mut self) {
        let mut command = Command::new(if Path::new(UNPACKED).exists() { UNPACKED } else { "etcd" });
        command.args(["--heartbeat-interval=10", "--election-timeout=100", "--data-dir"]).arg(self.folder.path());
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &self.peer_url, "--initial-advertise-peer-urls", &self.peer_url]);
        command.arg(format!("--initial-cluster=default={}", self.peer_url)).stderr(Stdio::null());
        self.process = Some(command.spawn().unwrap_or_else(|error| panic!("no etcd; run `cargo xtask test`: {error}")));
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}
