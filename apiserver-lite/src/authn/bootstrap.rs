//! The two ways in for a machine that is joining: a bootstrap token, and one ConfigMap that needs no credentials.

use std::sync::Arc;

use jiff::Timestamp;
use keelson_resources::User;
use keelson_resources::bootstrap_token::{CLUSTER_INFO_PATH, NAMESPACE, Token, TokenSecret};

use super::Identity;
use crate::{http::Request, store::Store};

pub(super) fn bearer(store: &Store, token: &str) -> Option<User> {
    let token: Token = token.parse().ok()?;
    let secret = store.get("secrets", NAMESPACE, &token.secret_name())?.value();
    let (name, groups) = TokenSecret::of(&secret)?.bearer(&token, Timestamp::now())?;
    Some(User::authenticated(&name, groups.iter().map(String::as_str)))
}

/// The user of a request without credentials, if it reads `cluster-info`. RBAC must still allow that.
pub(crate) fn stranger(request: &Request) -> Option<Arc<User>> {
    (request.method() == http::Method::GET && request.uri().path() == CLUSTER_INFO_PATH).then(|| {
        let groups = vec!["system:unauthenticated".into()];
        Arc::new(User { name: "system:anonymous".into(), groups, ..User::default() })
    })
}
