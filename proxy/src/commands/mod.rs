//! `keelson proxy mode`, `switch`, `explain`, `verify` and `cleanup`.

mod explain;
mod proxies;
mod switch;
mod text;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use keelson_dataplane::{FrontendKey, Mode, Protocol};
use kube::ResourceExt;
use serde_json::json;

use self::proxies::Proxies;
use crate::config::Config;
use crate::dataplanes::Dataplanes;
use crate::query::{MODE_ANNOTATION, Query, Verification};

const NODES_AT_ONCE: usize = 16;

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Print the mode: one word if all the nodes agree, otherwise a line for each
    Mode {
        /// Only this node
        #[arg(long)]
        node: Option<String>,
    },
    /// Change the mode, node by node, without breaking a connection
    Switch {
        mode: Mode,
        /// Only this node
        #[arg(long)]
        node: Option<String>,
    },
    /// Show where a connection would go, why, the policies that allow or drop it, and the kernel's entries
    Explain {
        #[arg(value_name = "ADDRESS:PORT")]
        address: SocketAddr,
        /// The client [default: the node]
        #[arg(long, value_name = "[NAMESPACE/]POD|NODE|IP")]
        from: Option<String>,
        /// The namespace of the pod in --from
        #[arg(long, short, default_value = "default")]
        namespace: String,
        #[arg(long, default_value = "tcp", ignore_case = true)]
        protocol: Protocol,
        /// The node to ask [default: the one that the connection meets first]
        #[arg(long)]
        node: Option<String>,
        #[arg(long, short, default_value = "text")]
        output: Format,
    },
    /// Compare the API with the kernel, and fail if they differ
    Verify {
        /// Only this node
        #[arg(long)]
        node: Option<String>,
        #[arg(long, short, default_value = "text")]
        output: Format,
    },
    /// Remove all that any mode left in this machine's kernel. Stop the proxy first
    Cleanup,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) async fn run(command: Command, config: Config, local_kubeconfig: PathBuf) -> Result<()> {
    let kubeconfig = config.kubeconfig.clone().or(Some(local_kubeconfig).filter(|path| path.exists()));
    let connect = async { anyhow::Ok(Proxies::new(keelson_client::connect(kubeconfig.as_deref(), "keelson").await?)) };
    match command {
        Command::Mode { node } => print(&modes(&connect.await?.nodes(node.as_deref()).await?)),
        Command::Switch { mode, node } => {
            let proxies = connect.await?;
            switch::run(&proxies, mode, &proxies.nodes(node.as_deref()).await?).await
        }
        Command::Explain { address, from, namespace, protocol, node, output } => {
            let frontend = FrontendKey { ip: address.ip().to_canonical(), port: address.port(), protocol };
            let found = explain::run(&connect.await?, frontend, from.as_deref(), &namespace, node.as_deref()).await?;
            print(&if output == Format::Json {
                serde_json::to_string_pretty(&found)?
            } else {
                text::explanation(&found)
            })
        }
        Command::Verify { node, output } => verify(&connect.await?, node.as_deref(), output).await,
        Command::Cleanup => cleanup(&config),
    }
}

pub(crate) fn cleanup(config: &Config) -> Result<()> {
    let (modes, filter) = (Dataplanes::of_this_node(config).cleanup(), keelson_policy::cleanup());
    modes.and(filter.context("cannot clean up the policy filter"))
}

fn modes(nodes: &[Node]) -> String {
    let mode = |node: &Node| node.annotations().get(MODE_ANNOTATION).cloned().unwrap_or_default();
    match nodes {
        [first, rest @ ..] if rest.iter().all(|node| mode(node) == mode(first)) => mode(first),
        _ => nodes.iter().map(|node| format!("{} {}", node.name_any(), mode(node))).collect::<Vec<_>>().join("\n"),
    }
}

async fn verify(proxies: &Proxies, node: Option<&str>, output: Format) -> Result<()> {
    let names: Vec<_> = proxies.nodes(node).await?.iter().map(ResourceExt::name_any).collect();
    let asked = futures::stream::iter(&names).map(|name| proxies.ask::<Verification>(name, &Query::Verify));
    let found: Vec<_> = asked.buffered(NODES_AT_ONCE).collect().await;
    if output == Format::Json {
        let entry = |(name, found): (&String, &Result<Verification>)| {
            found
                .as_ref()
                .map_or_else(|error| json!({"node": name, "error": format!("{error:#}")}), |found| json!(found))
        };
        print(&serde_json::to_string_pretty(&Vec::from_iter(names.iter().zip(&found).map(entry)))?)?;
    } else {
        for found in &found {
            print(&found.as_ref().map_or_else(|error| format!("{error:#}"), text::verification))?;
        }
    }
    let failed = found.iter().filter(|found| !found.as_ref().is_ok_and(Verification::agrees)).count();
    ensure!(failed == 0, "{failed} of {} nodes did not verify", found.len());
    Ok(())
}

fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        // A reader such as `head` has seen enough, which must not stop a switch halfway.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write the output"),
    }
}
