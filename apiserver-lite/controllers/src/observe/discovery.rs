//! Which kinds the API server has.

use std::collections::BTreeSet;

use kube::Client;
use kube::client::{APIGroupDiscovery, APIResourceDiscovery};

use super::Kind;

pub(super) struct Discovery {
    /// Each kind that can be watched and deleted, in its preferred version.
    pub kinds: BTreeSet<Kind>,
    /// False if the server could not ask an aggregated API for its kinds.
    pub complete: bool,
}

pub(super) async fn discover(client: &Client) -> kube::Result<Discovery> {
    let (core, named) =
        futures::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())?;
    Ok(read(core.items.iter().chain(&named.items)))
}

fn read<'a>(groups: impl Iterator<Item = &'a APIGroupDiscovery>) -> Discovery {
    let (mut kinds, mut fresh) = (BTreeSet::<Kind>::new(), true);
    for group in groups {
        let name = group.metadata.as_ref().and_then(|meta| meta.name.as_deref()).unwrap_or_default();
        // Versions come in order of preference.
        for version in &group.versions {
            fresh &= version.freshness.as_deref() != Some("Stale");
            for kind in version.resources.iter().filter_map(|row| kind(name, version.version.as_deref()?, row)) {
                if !kinds.iter().any(|known| known.name == kind.name && known.group == kind.group) {
                    kinds.insert(kind);
                }
            }
        }
    }
    Discovery { complete: fresh && !kinds.is_empty(), kinds }
}

fn kind(group: &str, version: &str, row: &APIResourceDiscovery) -> Option<Kind> {
    let plural = row.resource.clone()?;
    // Events are the most frequent writes of all, and they expire by themselves.
    let is_event = plural == "events" && matches!(group, "" | "events.k8s.io");
    let usable = ["list", "watch", "delete"].iter().all(|needed| row.verbs.iter().any(|verb| verb == needed));
    (usable && !is_event).then_some(Kind {
        name: row.response_kind.as_ref()?.kind.clone()?.into(),
        group: group.to_owned().into(),
        version: version.to_owned().into(),
        plural: plural.into(),
        namespaced: row.scope.as_deref() == Some("Namespaced"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_collectable_kind_is_found_once_in_its_preferred_version() {
        let row = |kind: &str, verbs: &[&str]| json!({"resource": kind.to_lowercase() + "s", "responseKind": {"kind": kind}, "scope": "Namespaced", "verbs": verbs});
        let all = ["delete", "list", "watch"];
        let group = json!({"metadata": {"name": "example.com"}, "versions": [
            {"version": "v2", "resources": [row("Widget", &all), row("Review", &["create"])]},
            {"version": "v1", "resources": [row("Widget", &all), row("Event", &all)], "freshness": "Stale"},
        ]});

        let found = read([serde_json::from_value(group).unwrap()].iter());

        let names: Vec<_> = found.kinds.iter().map(|kind| format!("{} {}", kind.api_version(), kind.name)).collect();
        assert_eq!(names, ["example.com/v1 Event", "example.com/v2 Widget"]);
        assert!(!found.complete);
    }
}
