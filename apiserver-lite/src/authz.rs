//! May they: the node authorizer, then RBAC, both over the store as it is now.

use std::sync::Arc;

use http::StatusCode;
use keelson_resources::{Access, User, node_access, rbac::Policy};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::Value;

use crate::{
    authn::MASTERS,
    rest::selection,
    status::{self, Result, Status},
    store::{Compacted, Cursor, Object, Store},
};

pub(crate) const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC_RESOURCES: [&str; 4] = ["clusterroles", "clusterrolebindings", "roles", "rolebindings"];

pub(crate) struct Authorizer(Mutex<Index>);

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
    pub(crate) fn new(store: &Store) -> Self {
        Self(Mutex::new(Index::load(store)))
    }

    /// Brought up to date by whoever asks, so a grant or a revocation holds from the moment it is acknowledged.
    pub(crate) fn policy(&self, store: &Store) -> MappedMutexGuard<'_, Policy> {
        let mut index = self.0.lock();
        if index.catch_up().is_err() {
            *index = Index::load(store);
        }
        MutexGuard::map(index, |index| &mut index.policy)
    }

    /// The reason to allow, if there is one.
    pub(crate) fn decide(&self, store: &Store, user: &User, access: &Access) -> Option<String> {
        if user.is_in(MASTERS) || node_may(store, user, access) {
            return Some(String::new());
        }
        self.policy(store).authorize(user, access)
    }

    pub(crate) fn require(&self, store: &Store, user: &User, access: &Access) -> Result<()> {
        let decision = self.decide(store, user, access).map(drop).ok_or_else(|| refusal(user, access));
        decision.inspect_err(|status| tracing::info!(status = ?status.to_string(), "request forbidden"))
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
