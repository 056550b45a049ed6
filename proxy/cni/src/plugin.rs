//! The CNI protocol: a verb in the environment, the configuration on standard input, JSON on standard output.

use std::fs::File;
use std::io::Read;
use std::process::ExitCode;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::bandwidth::Bandwidth;
use crate::config::{Network, Plugin, Range, Request, SUPPORTED_VERSIONS};
use crate::leases::{self, Leases};
use crate::netlink::{self, Netlink, Route};
use crate::veth::{self, Assignment, Attachment, InvalidName};

/// The names under which the program acts as a plugin.
pub const NAMES: [&str; 2] = ["keelson", "loopback"];

const LARGEST_REQUEST: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("CNI version {0:?} is not supported")]
    Version(String),
    #[error("CNI_COMMAND {0:?} is not supported")]
    Command(String),
    #[error("{0} is not set")]
    Unset(&'static str),
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error("cannot read the network configuration (at most 1 MiB): {0}")]
    Config(#[from] serde_json::Error),
    #[error("cannot open the network namespace {0}: {1}")]
    Namespace(String, std::io::Error),
    #[error("cannot start: {0}")]
    Start(std::io::Error),
    #[error("{0} lacks an address")]
    Unleased(String),
    #[error(transparent)]
    Leases(#[from] leases::Error),
    #[error(transparent)]
    Netlink(#[from] netlink::Error),
}

impl Error {
    /// The specification's code for this kind of failure; those from 100 on are the plugin's own.
    fn code(&self) -> u32 {
        match self {
            Self::Version(_) => 1,
            Self::Command(_) | Self::Unset(_) | Self::Name(_) | Self::Namespace(..) => 4,
            Self::Start(_) => 5,
            Self::Config(_) => 6,
            Self::Unleased(_) | Self::Leases(_) | Self::Netlink(_) => 100,
        }
    }
}

/// Whether a container runtime started this process as a plugin.
pub fn is_called() -> bool {
    std::env::var_os("CNI_COMMAND").is_some() && std::env::args_os().len() == 1
}

/// Answers one call.
pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(Error::Start);
    match runtime.and_then(|runtime| runtime.block_on(answer())) {
        Ok(result) => {
            result.inspect(|result| println!("{result}"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            println!("{}", json!({"cniVersion": "1.0.0", "code": error.code(), "msg": error.to_string()}));
            ExitCode::FAILURE
        }
    }
}

async fn answer() -> Result<Option<Value>, Error> {
    let command = variable("CNI_COMMAND")?;
    if command == "VERSION" {
        return Ok(Some(json!({"cniVersion": "1.0.0", "supportedVersions": SUPPORTED_VERSIONS})));
    }
    let Request { cni_version: version, runtime_config, plugin } =
        serde_json::from_reader(std::io::stdin().lock().take(LARGEST_REQUEST))?;
    if !SUPPORTED_VERSIONS.contains(&version.as_str()) {
        return Err(Error::Version(version));
    }
    let attachment = Attachment::new(&variable("CNI_CONTAINERID")?, &variable("CNI_IFNAME")?)?;
    match (command.as_str(), plugin) {
        ("ADD", Plugin::Keelson(network)) => {
            let assignments = add(&network, &attachment, runtime_config.bandwidth).await?;
            Ok(Some(result(&version, &attachment, &variable("CNI_NETNS")?, &assignments)))
        }
        ("DEL", Plugin::Keelson(network)) => {
            remove(&Netlink::open()?, &Leases::open(&network.state_dir)?, &attachment).await.map(|()| None)
        }
        ("CHECK", Plugin::Keelson(network)) => check(&network, &attachment).await.map(|()| None),
        ("ADD", Plugin::Loopback) => {
            Netlink::open_in(&sandbox()?)?.bring_up("lo").await?;
            Ok(Some(json!({"cniVersion": version, "interfaces": [{"name": "lo", "sandbox": variable("CNI_NETNS")?}]})))
        }
        // `lo` lives and ends with its namespace.
        ("DEL" | "CHECK", Plugin::Loopback) => Ok(None),
        _ => Err(Error::Command(command)),
    }
}

async fn add(network: &Network, attachment: &Attachment, bandwidth: Bandwidth) -> Result<Vec<Assignment>, Error> {
    let (node, leases, sandbox) = (Netlink::open()?, Leases::open(&network.state_dir)?, sandbox()?);
    // A call that was killed half way is repeated from a clean slate.
    remove(&node, &leases, attachment).await?;
    let added = async {
        let lease =
            |&range: &Range| Ok(Assignment { address: leases.take(range, attachment)?, gateway: range.gateway() });
        let assignments = network.ranges.iter().map(lease).collect::<Result<Vec<_>, Error>>()?;
        veth::connect(&node, &sandbox, attachment, &assignments, network.mtu).await?;
        bandwidth.limit(&node, &sandbox, attachment).await?;
        Ok(assignments)
    }
    .await;
    if added.is_err() {
        remove(&node, &leases, attachment).await?;
    }
    added
}

/// The link goes before its leases, so that an address is never free while something still answers on it.
async fn remove(node: &Netlink, leases: &Leases, attachment: &Attachment) -> Result<(), Error> {
    node.delete_link(&attachment.host_name()).await?;
    Ok(leases.release(&leases.held_by(attachment)?)?)
}

async fn check(network: &Network, attachment: &Attachment) -> Result<(), Error> {
    Netlink::open()?.link(&attachment.host_name()).await?;
    Netlink::open_in(&sandbox()?)?.link(&attachment.interface).await?;
    let held = Leases::open(&network.state_dir)?.held_by(attachment)?;
    let leased = network.ranges.iter().all(|range| held.iter().any(|address| range.contains(*address)));
    if leased { Ok(()) } else { Err(Error::Unleased(attachment.to_string())) }
}

fn result(version: &str, attachment: &Attachment, sandbox: &str, assignments: &[Assignment]) -> Value {
    let ips = assignments.iter().map(|&Assignment { address, gateway }| {
        let mut ip = json!({"interface": 1, "address": IpNet::from(address), "gateway": gateway});
        if version.starts_with("0.") {
            ip["version"] = if address.is_ipv4() { "4" } else { "6" }.into();
        }
        ip
    });
    let routes = assignments.iter().map(|a| json!({"dst": Route::default_via(a.gateway).to, "gw": a.gateway}));
    json!({
        "cniVersion": version,
        "interfaces": [
            {"name": attachment.host_name(), "mac": attachment.host_mac().to_string()},
            {"name": attachment.interface, "mac": attachment.pod_mac().to_string(), "sandbox": sandbox},
        ],
        "ips": Vec::from_iter(ips),
        "routes": Vec::from_iter(routes),
    })
}

fn variable(name: &'static str) -> Result<String, Error> {
    std::env::var(name).map_err(|_| Error::Unset(name))
}

fn sandbox() -> Result<File, Error> {
    let path = variable("CNI_NETNS")?;
    File::open(&path).map_err(|cause| Error::Namespace(path, cause))
}
