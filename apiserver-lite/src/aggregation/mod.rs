//! APIServices: versions of API groups that other servers answer for.
//!
//! A request for one is authenticated and authorized here, and passed on with its user in the headers ([`proxy`]). A
//! task for each asks its server what it serves ([`availability`]), and discovery is answered from what was last heard,
//! so a server that is down or hangs delays no other request. The server's own APIs are listed beside them ([`local`]).

mod availability;
mod local;
mod offer;
mod proxy;

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use keelson_resources::api_service;
use keelson_tls::KeyHolder;
use parking_lot::Mutex;
use rustls::sign::SingleCertAndKey;
use serde_json::Value;

pub(crate) use self::{local::builtin_services, offer::Offer};
use crate::{
    Options,
    http::tls,
    json::Json,
    remote::{self, Address, Remote},
    server::Server,
    store::{Object, Store},
};

const API_SERVICES: &str = "apiservices.apiregistration.k8s.io";

pub(crate) struct Aggregator {
    /// The certificate for which other servers believe the user in the headers.
    identity: Option<Arc<SingleCertAndKey>>,
    /// By the APIService's name.
    heard: Mutex<HashMap<String, Arc<Offer>>>,
}

/// An APIService that names a Service.
pub(crate) struct Extension {
    name: String,
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) priority: Priority,
    /// Why it is not available, if it is not.
    outage: Option<String>,
    remote: Remote,
}

/// Discovery lists the higher first, and clients prefer what it lists first.
#[derive(Clone, Copy)]
pub(crate) struct Priority {
    pub(crate) group: i64,
    pub(crate) version: i64,
}

impl Priority {
    pub(crate) const BUILTIN: Self = Self { group: 18_000, version: 15 };
    pub(crate) const CUSTOM: Self = Self { group: 1000, version: 100 };
}

impl Aggregator {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        let files = options.proxy_client_cert_file.as_deref().zip(options.proxy_client_key_file.as_deref());
        let identity = files.map(|(certificate, key)| tls::read_identity(certificate, key)).transpose()?;
        Ok(Self { identity, heard: Mutex::default() })
    }

    pub(crate) fn find(&self, store: &Store, group: &str, version: &str) -> Option<Arc<Extension>> {
        if group.is_empty() {
            return None;
        }
        let stored = store.get(API_SERVICES, "", &format!("{version}.{group}"))?;
        self.extension(&stored).filter(|extension| extension.group == group)
    }

    /// The server whose discovery or OpenAPI document a path names.
    pub(crate) fn describer(&self, store: &Store, path: &str) -> Option<Arc<Extension>> {
        let below = path.strip_prefix("/openapi/v3").unwrap_or(path).strip_prefix("/apis/")?;
        let (group, version) = below.trim_end_matches('/').split_once('/')?;
        self.find(store, group, version)
    }

    pub(crate) fn all(&self, store: &Store) -> Vec<Arc<Extension>> {
        store.snapshot(API_SERVICES).iter("").filter_map(|stored| self.extension(stored)).collect()
    }

    /// `None` unless the server is available and has been heard from.
    pub(crate) fn offer(&self, extension: &Extension) -> Option<Arc<Offer>> {
        self.heard.lock().get(&extension.name).filter(|_| extension.outage.is_none()).cloned()
    }

    /// Hangs on the stored version, so a change holds as soon as it is acknowledged.
    fn extension(&self, stored: &Object) -> Option<Arc<Extension>> {
        Option::clone(&stored.derived(|stored| self.parse(&stored.value()).map(Arc::new)))
    }

    fn parse(&self, service: &Value) -> Option<Extension> {
        let (spec, condition) = (&service["spec"], api_service::availability(service));
        let address = Address::service(spec.get("service")?);
        let tls = || -> anyhow::Result<_> {
            let builder = match spec["insecureSkipTLSVerify"].as_bool() {
                Some(true) => keelson_tls::client(KeyHolder::new(Vec::new()))?,
                _ => keelson_tls::client(remote::trust_bundle(&spec["caBundle"])?)?,
            };
            Ok(match self.identity.clone() {
                Some(identity) => builder.with_client_cert_resolver(identity),
                None => builder.with_no_client_auth(),
            })
        };
        let why = condition["reason"].as_str().unwrap_or("it has not been checked yet");
        Some(Extension {
            name: service.name().to_owned(),
            group: spec["group"].text().to_owned(),
            version: spec["version"].text().to_owned(),
            priority: Priority {
                group: spec["groupPriorityMinimum"].as_i64().unwrap_or(0),
                version: spec["versionPriority"].as_i64().unwrap_or(0),
            },
            outage: (condition["status"] != "True").then(|| why.to_owned()),
            remote: Remote::new(address, tls()),
        })
    }
}

/// Keeps the APIServices and their conditions true.
pub(crate) async fn run(server: &Arc<Server>) -> Infallible {
    tokio::select! {
        never = availability::supervise(server) => never,
        never = local::list_definitions(server) => never,
    }
}
