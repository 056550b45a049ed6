//! `keelson doctor`: what a machine lacks to be a node, and the remedy for each thing.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use clap::ValueEnum;
use itertools::Itertools;
use keelson_proxy::Mode;

use super::probes::{self, Outcome};
use super::record::Record;

#[derive(clap::Args, Debug)]
#[group(id = "doctor")]
pub(crate) struct Options {
    /// The dataplane that must work; any other that does not is a warning [default: this machine's, or ebpf]
    #[arg(long, value_name = "MODE")]
    proxy_mode: Option<Mode>,
    /// The OCI runtime, such as runc or crun
    #[arg(long, value_name = "PROGRAM", default_value = "runc")]
    runtime: PathBuf,
}

struct Finding {
    subject: String,
    /// Whether a node cannot do without it.
    is_needed: bool,
    outcome: Outcome,
}

impl Finding {
    fn new(subject: impl Into<String>, is_needed: bool, outcome: Outcome) -> Self {
        Self { subject: subject.into(), is_needed, outcome }
    }

    fn is_failure(&self) -> bool {
        self.is_needed && self.outcome.is_err()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.outcome {
            Ok(seen) => write!(f, "ok    {:16}{seen}", self.subject),
            Err(lack) => {
                let verdict = if self.is_needed { "FAIL" } else { "warn" };
                write!(f, "{verdict}  {:16}{}\n{:22}Remedy: {}", self.subject, lack.problem, "", lack.remedy)
            }
        }
    }
}

pub(super) fn run(options: &Options) -> ExitCode {
    let enrolled = Record::load().ok();
    let mode = options.proxy_mode.or(enrolled.as_ref().map(|record| record.network.proxy_mode)).unwrap_or_default();
    let mut findings = examine(mode, Mode::value_variants(), &options.runtime);
    // A node's ports are taken by its own components.
    if enrolled.is_none() {
        findings.extend(ports(Some(6443), false));
    }
    findings.iter().for_each(|finding| println!("{finding}"));
    match findings.iter().filter(|finding| finding.is_failure()).count() {
        0 => {
            println!("\nThis machine can be a node, in {mode} mode.");
            ExitCode::SUCCESS
        }
        failures => {
            println!("\n{failures} of {} checks failed.", findings.len());
            ExitCode::FAILURE
        }
    }
}

pub(super) fn require_fit(mode: Mode, runtime: &Path, api_port: Option<u16>) -> anyhow::Result<()> {
    let findings = examine(mode, &[mode], runtime).into_iter().chain(ports(api_port, true));
    let failures = findings.filter(Finding::is_failure).join("\n");
    ensure!(failures.is_empty(), "this machine cannot be a node yet:\n{failures}");
    Ok(())
}

fn examine(chosen: Mode, modes: &[Mode], runtime: &Path) -> Vec<Finding> {
    let mut findings = vec![
        Finding::new("cgroups", true, probes::cgroups()),
        Finding::new("containerd", true, probes::containerd()),
        Finding::new("OCI runtime", true, probes::program(runtime, "runc")),
        Finding::new("sandbox", true, probes::program("catatonit".as_ref(), "catatonit")),
        Finding::new("clock", true, probes::clock()),
        Finding::new("time service", false, probes::time_service()),
    ];
    let in_kernel = probes::apart(|| {
        let mut findings = vec![
            Finding::new("overlayfs", true, probes::overlay()),
            Finding::new("veth", true, probes::veth()),
            Finding::new("VXLAN", false, probes::vxlan()),
        ];
        findings
            .extend(modes.iter().map(|&mode| Finding::new(format!("{mode} mode"), mode == chosen, probes::mode(mode))));
        findings
    });
    match in_kernel {
        Ok(more) => findings.extend(more),
        Err(lack) => findings.push(Finding::new("namespaces", true, Err(lack))),
    }
    findings
}

fn ports(api: Option<u16>, needs_api: bool) -> Vec<Finding> {
    let node = [
        (10250, "the kubelet"),
        (10248, "the kubelet's health"),
        (10256, "the proxy's health"),
        (10249, "the proxy's metrics"),
    ];
    let wanted = api.map(|port| (port, "the API server", needs_api)).into_iter();
    let wanted = wanted.chain(node.map(|(port, user)| (port, user, true)));
    let mut findings: Vec<_> = wanted
        .map(|(port, user, needed)| Finding::new(format!("port {port}"), needed, probes::port(port, user)))
        .collect();
    findings.push(Finding::new("port 53", true, probes::dns_port()));
    findings
}
