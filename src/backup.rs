//! `keelson backup` and `keelson restore`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use keelson_apiserver::backup::{self, Destination, Header};
use kube::client::Body;

use crate::cluster::{self, Layout};

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Save every object of a running cluster, all at one moment
    Backup {
        /// Where to save them
        file: PathBuf,
        /// The cluster [default: the local one]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
    /// Put a backup into the store of stopped API servers or, if no store is given, into the local cluster
    Restore {
        /// What `keelson backup` saved
        file: PathBuf,
        /// Discard the objects that the store holds now
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        destination: Box<Destination>,
    },
}

impl Command {
    pub(crate) async fn run(self, local: &Layout) -> anyhow::Result<()> {
        let (did, Header { objects, revision, taken, .. }) = match self {
            Self::Backup { file, kubeconfig } => {
                let client = match kubeconfig {
                    Some(path) => keelson_client::connect(Some(&path), "keelson").await?,
                    None => local.client().await?,
                };
                let content = download(&client).await.context("cannot get a backup from the API server")?;
                let header = backup::verify(&*content)?;
                save(&file, &content).with_context(|| format!("cannot write {}", file.display()))?;
                ("Saved", header)
            }
            Self::Restore { file, replace, destination } => {
                let restored = restore(&file, &destination, replace, local).await;
                ("Restored", restored.with_context(|| format!("cannot restore {}", file.display()))?)
            }
        };
        eprintln!("{did} {objects} objects, as they were at {taken:.0} (revision {revision}).");
        Ok(())
    }
}

async fn download(client: &kube::Client) -> anyhow::Result<bytes::Bytes> {
    let (head, body) = client.send(http::Request::get(backup::PATH).body(Body::empty())?).await?.into_parts();
    let content = body.collect_bytes().await?;
    if !head.status.is_success() {
        let status: serde_json::Value = serde_json::from_slice(&content).unwrap_or_default();
        bail!("{}: {}", head.status, status["message"].as_str().unwrap_or_default());
    }
    Ok(content)
}

/// As a private file, which takes the place of an earlier one only once it is whole and durable.
fn save(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    ensure!(!path.exists() || path.is_file(), "it is not a regular file");
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(File::open(folder)?.sync_all()?)
}

async fn restore(file: &Path, destination: &Destination, replace: bool, local: &Layout) -> anyhow::Result<Header> {
    if destination.describes_a_store() {
        return backup::restore(File::open(file)?, destination, replace).await;
    }
    let header = backup::verify(File::open(file)?)?;
    ensure!(replace, "give --data-dir or --etcd-servers, or --replace to discard what the local cluster holds now");
    cluster::restore(local, File::open(file)?).await?;
    Ok(header)
}
