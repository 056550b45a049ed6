//! May they: the authorizers are asked in turn until one has an opinion. The node authorizer and RBAC read the store as
//! it is now; a [`webhook`]'s answers are remembered for a while.

mod chain;
mod webhook;

use std::sync::Arc;

use anyhow::ensure;
use http::StatusCode;
use keelson_resources::{Access, User, node_access, rbac::Policy};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use serde_json::Value;

use self::chain::Mode;
pub(crate) use self::chain::{Chain, Options};
use crate::{
    authn::MASTERS,
    options::decode_document,
    status::{self, Result, Status},
    store::{Compacted, Cursor, Object, PODS, Store},
};

pub(crate) const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC_RESOURCES: [&str; 4] = ["clusterroles", "clusterrolebindings", "roles", "rolebindings"];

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
    chain: RwLock<Arc<Chain>>,
    index: Mutex<Index>,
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
    pub(crate) fn new(chain: Chain, store: &Store) -> Self {
        Self { chain: Arc::new(chain).into(), index: Mutex::new(Index::load(store)) }
    }

    pub(crate) fn reload(&self, file: &[u8]) -> anyhow::Result<()> {
        let chain = Chain::parse(decode_document(file)?)?;
        let is_alike = chain.builtin_modes() == self.chain.read().builtin_modes();
        ensure!(is_alike, "only webhooks can be added or removed without a restart");
        *self.chain.write() = Arc::new(chain);
        Ok(())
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
        let (chain, mut undecided) = (Arc::clone(&self.chain.read()), Decision::NoOpinion(String::new()));
        for (mode, webhook) in &chain.0 {
            if let Some(reason) = self.grant(*mode, store, user, access) {
                return Decision::Allow(reason);
            }
            let Some(webhook) = webhook else { continue };
            match Box::pin(webhook.decide(store, user, access)).await {
                decided @ (Decision::Allow(_) | Decision::Deny(_)) => return decided,
                failed @ Decision::Failed(_) if webhook.fails_closed => return failed,
                other if matches!(undecided, Decision::Failed(_)) || other.reason().is_empty() => {}
                other => undecided = other,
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
        self.chain.read().modes().filter(|mode| !matches!(mode, Mode::Node | Mode::AlwaysDeny)).eq([Mode::Rbac])
    }
}

fn node_may(store: &Store, user: &User, access: &Access) -> bool {
    if user.node_name().is_none() {
        return false;
    }
    let pods = store.snapshot(PODS);
    let parse = |pod: &Arc<Object>| Arc::new(pod.value());
    // One pod that uses the object is proof enough, and one that mentions its name nearly always does. Trying that
    // first keeps a pod's start from parsing all the other pods of its node.
    let likely = |node: &str| -> Vec<Arc<Value>> {
        let mut candidates = pods.on_node(node, None).filter(|pod| pod.key.namespace() == access.namespace);
        candidates.find(|pod| pod.mentions(access.name)).map(parse).into_iter().collect()
    };
    let all = |node: &str| pods.on_node(node, None).map(parse).collect();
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
