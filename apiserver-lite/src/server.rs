//! The state that all requests share.

use std::{net::SocketAddr, sync::Arc};

use keelson_resources::Cluster;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{
    Options,
    aggregation::Aggregator,
    allocator::Allocator,
    audit::Auditor,
    authn::Authenticator,
    authz::{self, Authorizer},
    catalog::Catalog,
    connect::Dialer,
    housekeeping,
    metrics::Metrics,
    openapi::Documents,
    plugins::Plugins,
    slots::Slots,
    status::{Result, Status, unless_raced},
    store::{Mutation, Object, Store},
    usage::Meter,
};

pub(crate) struct Server {
    /// Where the cluster reaches this server.
    pub(crate) address: SocketAddr,
    pub(crate) store: Store,
    pub(crate) catalog: Catalog,
    pub(crate) authenticator: Authenticator,
    pub(crate) authorizer: Authorizer,
    pub(crate) plugins: Plugins,
    pub(crate) aggregator: Aggregator,
    pub(crate) auditor: Option<Arc<Auditor>>,
    pub(crate) allocator: Allocator,
    pub(crate) dialer: Dialer,
    pub(crate) meter: Meter,
    pub(crate) openapi: Documents,
    pub(crate) metrics: Metrics,
    pub(crate) slots: Slots,
    /// Taken to charge a quota, so that a burst of pods queues up and does not race for it.
    pub(crate) quota_turn: Mutex<()>,
}

impl Server {
    pub(crate) async fn open(options: &Options) -> anyhow::Result<Self> {
        let authenticator = Authenticator::new(options)?;
        let (aggregator, auditor) = (Aggregator::new(options)?, Auditor::new(&options.audit)?);
        let plugins = Plugins::new(options.admission_control_config_file.as_deref())?;
        let authorizers = authz::Chain::new(&options.authorization)?;
        let dialer = Dialer::new(options)?;
        let allocator = Allocator::new(&options.service_cluster_ip_range, options.service_node_port_range.clone())?;
        let (store, stale) = Store::open(&options.store).await?;
        housekeeping::report("retire former encryption keys", housekeeping::encrypt_anew(&store, stale).await);
        Ok(Self {
            address: (options.advertise_address, options.secure_port).into(),
            catalog: Catalog::new(!options.metric_resolution.is_zero()),
            authenticator,
            authorizer: Authorizer::new(authorizers, &store),
            plugins,
            aggregator,
            auditor,
            allocator,
            dialer,
            meter: Meter::new(options.metric_resolution),
            openapi: Documents::default(),
            metrics: Metrics::new(),
            slots: Slots::new(options),
            quota_turn: Mutex::new(()),
            store,
        })
    }

    /// An object as stored, or a 404.
    pub(crate) fn find(&self, collection: &str, namespace: &str, name: &str) -> Result<Arc<Object>> {
        self.store.get(collection, namespace, name).ok_or_else(|| Status::not_found(collection, name))
    }

    /// Changes a stored object on the server's own authority, without admission or validation. `change` runs again
    /// whenever another write comes first.
    pub(crate) async fn edit(
        &self,
        collection: &str,
        namespace: &str,
        name: &str,
        change: &(dyn Fn(&mut Value) -> Result<()> + Sync),
    ) -> Result<()> {
        loop {
            let current = self.find(collection, namespace, name)?;
            let old = current.value();
            let mut new = old.clone();
            change(&mut new)?;
            if new == old {
                return Ok(());
            }
            let written = self.store.write(collection, current.key.clone(), Mutation::Update(current.revision, new));
            if unless_raced(written.await)?.is_some() {
                return Ok(());
            }
        }
    }
}

/// Admission and authorization read the store itself, so they see every write that has been acknowledged.
impl Cluster for Store {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Value>> {
        Store::get(self, resource, namespace, name).map(|object| Arc::new(object.value()))
    }

    fn list(&self, resource: &str, namespace: &str) -> Vec<Arc<Value>> {
        self.snapshot(resource).iter(namespace).map(|object| Arc::new(object.value())).collect()
    }
}
