//! May they: the authorizers are asked in turn until one has an opinion. The node authorizer and RBAC read the store as
//! it is now; a [`webhook`]'s answers are remembered for a while.

mod webhook;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::ensure;
use http::StatusCode;
use keelson_resources::{Access, User, node_access, rbac::Policy};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::Value;

use self::webhook::Webhook;
use crate::{
    authn::MASTERS,
    options::duration,
    rest::selection,
    status::{self, Result, Status},
    store::{Compacted, Cursor, Object, Store},
};

pub(crate) const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC_RESOURCES: [&str; 4] = ["clusterroles", "clusterrolebindings", "roles", "rolebindings"];

#[derive(clap::Args, Debug)]
#[group(id = "authorization")]
pub(crate) struct Options {
    /// Authorizers, in the order in which they are asked
    #[arg(long, value_delimiter = ',', default_value = "Node,RBAC")]
    authorization_mode: Vec<Mode>,
    /// Kubeconfig of the webhook that the mode Webhook asks
    #[arg(long)]
    authorization_webhook_config_file: Option<PathBuf>,
    /// Version of the SubjectAccessReviews that it is sent
    #[arg(long, default_value = "v1beta1", value_parser = ["v1", "v1beta1"])]
    authorization_webhook_version: String,
    /// How long it is remembered that the webhook allowed a request
    #[arg(long, default_value = "5m", value_parser = duration)]
    authorization_webhook_cache_authorized_ttl: Duration,
    /// How long it is remembered that it did not
    #[arg(long, default_value = "30s", value_parser = duration)]
    authorization_webhook_cache_unauthorized_ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
enum Mode {
    AlwaysAllow,
    AlwaysDeny,
    Node,
    #[value(name = "RBAC")]
    Rbac,
    Webhook,
}

/// With its reason, which may be empty.
#[derive(Clone)]
pub(crate) enum Decision {
    Allow(String),
    Deny(String),
    NoOpinion(String),
    /// An authorizer could not be asked, and no other allowed the request.
    Failed(String),
}

impl Decision {
    pub(crate) fn reason(&self) -> &str {
        let (Self::Allow(reason) | Self::Deny(reason) | Self::NoOpinion(reason) | Self::Failed(reason)) = self;
        reason
    }

    pub(crate) fn enforce(self, user: &User, access: &Access) -> Result<()> {
        let status = match self {
            Self::Allow(_) => return Ok(()),
            Self::Failed(cause) => return Err(Status::internal(cause)),
            _ if self.reason().is_empty() => refusal(user, access),
            _ => refusal(user, access).because(self.reason()),
        };
        tracing::info!(status = ?status.to_string(), "request forbidden");
        Err(status)
    }
}

pub(crate) struct Authorizer {
    modes: Vec<Mode>,
    index: Mutex<Index>,
    webhook: Option<Webhook>,
}

/// The policy, and how far into each RBAC collection it reaches.
struct Index {
    policy: Policy,
    cursors: Vec<Cursor>,
}

impl Index {
    fn load(store: &Store) -> Self {
        let mut policy = Policy::default();
        let cursors = RBAC_RESOURCES.map(|resource| {
            let collection = format!("{resource}.{RBAC_GROUP}");
            let snapshot = store.snapshot(&collection);
            snapshot.iter("").for_each(|object| policy.insert(&object.value()));
            store.follow(&collection, snapshot.revision)
        });
        Self { policy, cursors: cursors.into() }
    }

    fn catch_up(&mut self) -> Result<(), Compacted> {
        for cursor in &mut self.cursors {
            while let changes @ [_, ..] = cursor.poll()?.as_slice() {
                for change in changes {
                    if let Some(previous) = &change.previous {
                        self.policy.remove(&previous.value());
                    }
                    if !change.deleted {
                        self.policy.insert(&change.object.value());
                    }
                }
            }
        }
        Ok(())
    }
}

impl Authorizer {
    pub(crate) fn new(options: &Options, store: &Store) -> anyhow::Result<Self> {
        let modes = options.authorization_mode.clone();
        let webhook = modes.contains(&Mode::Webhook).then(|| Webhook::new(options)).transpose()?;
        let is_unused = webhook.is_none() && options.authorization_webhook_config_file.is_some();
        ensure!(!is_unused, "--authorization-webhook-config-file needs Webhook in --authorization-mode");
        Ok(Self { modes, index: Mutex::new(Index::load(store)), webhook })
    }

    /// Brought up to date by whoever asks, so a grant or a revocation holds from the moment it is acknowledged.
    pub(crate) fn policy(&self, store: &Store) -> MappedMutexGuard<'_, Policy> {
        let mut index = self.index.lock();
        if index.catch_up().is_err() {
            *index = Index::load(store);
        }
        MutexGuard::map(index, |index| &mut index.policy)
    }

    pub(crate) async fn decide(&self, store: &Store, user: &User, access: &Access<'_>) -> Decision {
        if user.is_in(MASTERS) {
            return Decision::Allow(String::new());
        }
        let mut undecided = Decision::NoOpinion(String::new());
        for mode in &self.modes {
            if let Some(reason) = self.grant(*mode, store, user, access) {
                return Decision::Allow(reason);
            }
            if let (Mode::Webhook, Some(webhook)) = (mode, &self.webhook) {
                match Box::pin(webhook.decide(store, user, access)).await {
                    decided @ (Decision::Allow(_) | Decision::Deny(_)) => return decided,
                    other => undecided = other,
                }
            }
        }
        undecided
    }

    /// The reason for which one of the server's own authorizers allows a request. They never deny one.
    fn grant(&self, mode: Mode, store: &Store, user: &User, access: &Access) -> Option<String> {
        match mode {
            Mode::AlwaysAllow => Some(String::new()),
            Mode::Node => node_may(store, user, access).then(String::new),
            Mode::Rbac => self.policy(store).authorize(user, access),
            Mode::AlwaysDeny | Mode::Webhook => None,
        }
    }

    pub(crate) async fn require(&self, store: &Store, user: &User, access: &Access<'_>) -> Result<()> {
        self.decide(store, user, access).await.enforce(user, access)
    }

    /// Whether RBAC's rules are all that a user who is not a node may do.
    pub(crate) fn is_all_rbac(&self) -> bool {
        self.modes.iter().filter(|mode| !matches!(mode, Mode::Node | Mode::AlwaysDeny)).eq([&Mode::Rbac])
    }
}

fn node_may(store: &Store, user: &User, access: &Access) -> bool {
    if user.node_name().is_none() {
        return false;
    }
    let pods = store.snapshot("pods");
    let parse = |pod: &Arc<Object>| Arc::new(pod.value());
    // One pod that uses the object is proof enough, and one that mentions its name nearly always does. Trying that
    // first keeps a pod's start from parsing all the other pods of its node.
    let likely = |node: &str| -> Vec<Arc<Value>> {
        let mut candidates = pods.iter(access.namespace).filter(|pod| selection::node_of(pod) == node);
        candidates.find(|pod| pod.mentions(access.name)).map(parse).into_iter().collect()
    };
    let all = |node: &str| pods.iter("").filter(|pod| selection::node_of(pod) == node).map(parse).collect();
    node_access::authorize(user, access, store, &likely) || node_access::authorize(user, access, store, &all)
}

fn refusal(user: &User, access: &Access) -> Status {
    let Access { verb, group, resource, subresource, namespace, name, .. } = *access;
    let forbidden = |message| Status::new(StatusCode::FORBIDDEN, "Forbidden", message);
    let user = &user.name;
    if let Some(path) = access.path {
        return forbidden(format!("forbidden: User {user:?} cannot {verb} path {path:?}"));
    }
    let joined = |first, separator, second: &str| match second {
        "" => String::from(first),
        second => format!("{first}{separator}{second}"),
    };
    let subject = status::subject(&joined(resource, ".", group), name);
    let target = joined(resource, "/", subresource);
    let scope = match namespace {
        "" => "at the cluster scope".to_owned(),
        namespace => format!("in the namespace {namespace:?}"),
    };
    forbidden(format!(
        "{subject} is forbidden: User {user:?} cannot {verb} resource {target:?} in API group {group:?} {scope}"
    ))
    .details(group, resource, name)
}
