//! A cluster that a test owns, and that is removed however the test ends.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

pub(crate) const KEELSON: &str = env!("CARGO_BIN_EXE_keelson");

/// Only a test that is about to fail waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

static MACHINE: Mutex<()> = Mutex::new(());

pub(crate) struct Cluster {
    pub(crate) name: String,
    _alone: MutexGuard<'static, ()>,
}

impl Cluster {
    /// A name for a cluster that is not up yet.
    pub(crate) fn reserve() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "these tests need root; `cargo xtask test` runs them with sudo");
        Self { name: format!("test-{}", std::process::id()), _alone: MACHINE.lock() }
    }

    pub(crate) fn up(options: &[&str]) -> Self {
        let cluster = Self::reserve();
        cluster.succeeds(&[&["up", "--offline"], options].concat());
        cluster
    }

    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(KEELSON);
        command.args(["--name", &self.name]).args(words);
        command
    }

    pub(crate) fn succeeds(&self, words: &[&str]) -> String {
        success(&mut self.command(words))
    }

    pub(crate) fn fails(&self, words: &[&str]) -> String {
        failure(&mut self.command(words))
    }

    pub(crate) fn folder(&self) -> PathBuf {
        PathBuf::from("/var/lib/keelson").join(&self.name)
    }

    pub(crate) fn get(&self, path: &str) -> Value {
        self.request(http::Request::get(path).body(Vec::new()).unwrap())
    }

    pub(crate) fn create(&self, path: &str, object: &Value) -> Value {
        let request = http::Request::post(path).header("content-type", "application/json");
        self.request(request.body(object.to_string().into_bytes()).unwrap())
    }

    pub(crate) fn request(&self, request: http::Request<Vec<u8>>) -> Value {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let api = keelson_client::connect(Some(&self.folder().join("kubeconfig")), "test").await.unwrap();
            api.request(request).await.unwrap()
        })
    }

    /// Whatever of this cluster is still on the machine.
    pub(crate) fn remains(&self) -> Vec<String> {
        let cgroup = format!("keelson-{}", self.name);
        let cgroups = walkdir::WalkDir::new("/sys/fs/cgroup").max_depth(2).into_iter().flatten();
        let cgroups = cgroups.filter(|entry| entry.file_name() == cgroup.as_str()).map(|entry| entry.into_path());
        let mentions = |path: &PathBuf| std::fs::read_to_string(path).is_ok_and(|text| text.contains(&self.name));
        let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("cgroup"));
        let listings = processes.chain(["/proc/self/mountinfo".into()]).filter(mentions);
        let folder = Some(self.folder()).filter(|folder| folder.exists());
        cgroups.chain(listings).chain(folder).map(|path| path.display().to_string()).collect()
    }

    pub(crate) fn assert_gone(&self) {
        assert_eq!(self.remains(), Vec::<String>::new());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for component in ["apiserver", "controllers", "scheduler", "kubelet", "proxy", "relay"] {
                self.command(&["logs", component])
                    .output()
                    .inspect(|log| eprintln!("{component}:\n{}", text(log)))
                    .ok();
            }
        }
        self.command(&["down"]).output().ok();
    }
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

pub(crate) fn success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", text(&output));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded: {}", text(&output));
    text(&output)
}

/// Waits for `look` to see something that `holds` accepts.
#[track_caller]
pub(crate) fn eventually<T: std::fmt::Debug>(look: impl Fn() -> T, holds: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(began.elapsed() < PATIENCE, "still {seen:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

pub(crate) fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
