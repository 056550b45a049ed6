//! A cluster that a test owns, and that is removed however the test ends.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub(crate) const KEELSON: &str = env!("CARGO_BIN_EXE_keelson");

/// Only a test that is about to fail waits this long. `KEELSON_TEST_PATIENCE` gives other seconds.
fn patience() -> Duration {
    Duration::from_secs(std::env::var("KEELSON_TEST_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap()))
}

pub(crate) struct Cluster {
    pub(crate) name: String,
}

impl Cluster {
    /// A name for a cluster that is not up yet.
    pub(crate) fn reserve() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "these tests need root; `cargo xtask test` runs them with sudo");
        static MADE: AtomicU32 = AtomicU32::new(0);
        // The fixed width keeps one name from being the start of another.
        Self { name: format!("test-{}-{:03}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed)) }
    }

    pub(crate) fn up(options: &[&str]) -> Self {
        let cluster = Self::reserve();
        cluster.succeeds(&[&["up", "--offline"], options].concat());
        cluster
    }

    /// `KEELSON_TEST_PROGRAM` names another build to drive, such as a release.
    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(std::env::var_os("KEELSON_TEST_PROGRAM").unwrap_or_else(|| KEELSON.into()));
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

    /// Runs a shell script on a host.
    pub(crate) fn on(&self, host: &str, script: &str) -> String {
        self.succeeds(&["exec", host, "--", "sh", "-c", script])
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
        assert!(began.elapsed() < patience(), "still {seen:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// A port of the loopback for another process to listen on. No two calls give the same, and it lies below those that
/// the kernel hands out, so nothing takes it meanwhile.
pub(crate) fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed)).take(1000);
    ports.find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
