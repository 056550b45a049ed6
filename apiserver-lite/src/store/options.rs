//! Which store to use, and how to encrypt it: the flags that `apiserver` and `restore` share.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::Encryption;

#[derive(clap::Args, Debug)]
#[group(id = "store")]
pub struct Options {
    /// Folder of the store, for a single server
    #[arg(long, value_name = "DIR", conflicts_with = "etcd_servers")]
    pub(super) data_dir: Option<PathBuf>,
    /// Members of the etcd that holds the store, which several servers can share; the first is tried first
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub(super) etcd_servers: Vec<String>,
    /// Authority of etcd's serving certificates
    #[arg(long, value_name = "FILE", requires = "etcd_servers")]
    pub(super) etcd_cafile: Option<PathBuf>,
    /// Certificate to show to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_keyfile", "etcd_cafile"])]
    pub(super) etcd_certfile: Option<PathBuf>,
    /// Key of the certificate shown to etcd
    #[arg(long, value_name = "FILE", requires = "etcd_certfile")]
    pub(super) etcd_keyfile: Option<PathBuf>,
    /// What every key in etcd begins with
    #[arg(long, value_name = "PREFIX", default_value = "/registry")]
    pub(super) etcd_prefix: String,
    /// How often etcd is told to forget old revisions; 0s for never
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = crate::options::duration)]
    pub(super) etcd_compaction_interval: Duration,
    /// An EncryptionConfiguration: which resources to encrypt in the store, and with which keys
    #[arg(long, value_name = "FILE")]
    pub(crate) encryption_provider_config: Option<PathBuf>,
}

impl Options {
    /// Whether the flags say where a store is, or how it is encrypted.
    pub fn describes_a_store(&self) -> bool {
        self.data_dir.is_some() || !self.etcd_servers.is_empty() || self.encryption_provider_config.is_some()
    }

    pub(crate) fn encryption(&self) -> anyhow::Result<Arc<Encryption>> {
        let configured = self.encryption_provider_config.as_deref().map(Encryption::load).transpose()?;
        Ok(Arc::new(configured.unwrap_or_default()))
    }
}
