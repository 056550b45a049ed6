//! Admission and conversion webhooks: which ones a request concerns, what they are sent, and what their answers mean.
//!
//! A stored configuration is parsed into its [`Hook`]s once for each version, and they hang on that version with their
//! connections. So there is no registry to keep in step, and a webhook holds as soon as its write is acknowledged.

mod conversion;
mod hook;
mod keyring;
mod verdict;

use std::sync::Arc;

pub(crate) use self::{conversion::Converter, hook::Hook, keyring::Keyring, verdict::Verdict};
use crate::{json::Json, store::Store};

pub(crate) const GROUP: &str = "admissionregistration.k8s.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    Mutating,
    Validating,
}

/// The webhooks of a phase in the order of their calls: by configuration's name, then as listed.
pub(crate) fn hooks(store: &Store, keyring: &Keyring, phase: Phase) -> Vec<Arc<Hook>> {
    let configurations = store.snapshot(match phase {
        Phase::Mutating => "mutatingwebhookconfigurations.admissionregistration.k8s.io",
        Phase::Validating => "validatingwebhookconfigurations.admissionregistration.k8s.io",
    });
    let mut hooks = Vec::new();
    for stored in configurations.iter("") {
        let parsed: Arc<Vec<_>> = stored.derived(|stored| {
            let parse = |source| Arc::new(Hook::new(phase, stored.key.name(), source, keyring));
            stored.value()["webhooks"].items().iter().map(parse).collect()
        });
        hooks.extend(parsed.iter().cloned());
    }
    hooks
}

/// The `apiVersion` of a review: the first of the versions that a webhook speaks which this server speaks too.
fn review_version(group: &str, spoken: &serde_json::Value) -> String {
    let known = spoken.items().iter().map(Json::text).find(|version| matches!(*version, "v1" | "v1beta1"));
    format!("{group}/{}", known.unwrap_or("v1"))
}
