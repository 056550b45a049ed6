//! Charging a write to its namespace's quotas before it is stored.

use std::collections::HashSet;

use keelson_resources::{admission, quota};
use serde_json::Value;

use super::Call;
use crate::{
    json::Json,
    status::{Result, Status, unless_raced},
    store::{Key, Mutation},
};

const QUOTAS: &str = "resourcequotas";

impl Call {
    /// If the write then fails, the quota is too high until the controller recounts it, and never too low.
    pub(super) async fn charge_quota(&self, request: &admission::Request<'_>, object: &Value) -> Result<()> {
        let store = &self.server.store;
        let charges = || quota::charge(request, object, store).map_err(self.denied(request.name));
        if self.namespace.is_empty() || charges()?.is_empty() || self.dry_run {
            return Ok(());
        }
        let _turn = self.server.quota_turn.lock().await;
        let mut charged = HashSet::new();
        'recount: loop {
            for quota in charges()? {
                let key = Key::new(&self.namespace, quota.name());
                if charged.contains(&key) {
                    continue;
                }
                let revision = quota["metadata"]["resourceVersion"].text().parse().map_err(Status::internal)?;
                match unless_raced(store.write(QUOTAS, key.clone(), Mutation::Update(revision, quota)).await)? {
                    Some(_) => charged.insert(key),
                    None => continue 'recount,
                };
            }
            return Ok(());
        }
    }
}
