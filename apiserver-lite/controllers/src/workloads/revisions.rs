//! The versions of a pod template: their names, and the ControllerRevisions that `kubectl rollout undo` restores.

use k8s_openapi::api::apps::v1::ControllerRevision;
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::observe::Object;
use crate::ownership::claim;
use crate::plan::{Pass, Plan, Step};
use crate::values::{NAME_ALPHABET, length, set};

/// Says which version a pod was made from.
pub(super) const REVISION_LABEL: &str = "controller-revision-hash";

/// A short name for `content`, stable across restarts. `collisions` moves it off a name that is taken.
pub(super) fn hash(content: &Value, collisions: Option<i32>) -> String {
    let text = content.to_string();
    let bytes = text.bytes().chain(collisions.unwrap_or(0).to_le_bytes());
    let fnv = bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    fnv.to_string().bytes().map(|digit| char::from(NAME_ALPHABET[usize::from(digit) % NAME_ALPHABET.len()])).collect()
}

/// `owner-hash`, within the longest name that the API allows.
pub(super) fn name(owner: &str, hash: &str) -> String {
    let stem: String = owner.chars().take(252 - hash.len()).collect();
    format!("{}-{hash}", stem.trim_end_matches('.'))
}

/// The version of the template that a workload has now, and those that it had before.
pub(super) struct History<'a> {
    pub name: String,
    pub hash: String,
    /// Oldest first.
    earlier: Vec<&'a ControllerRevision>,
}

impl<'a> History<'a> {
    /// Plans to make `template` the newest revision. `hash_label` is the label in which the owner's kind keeps a
    /// revision's hash. If the name is taken it plans to raise `status.collisionCount`, and returns nothing.
    pub(super) fn record(
        pass: &Pass<'a>,
        owner: &'a dyn Object,
        template: &PodTemplateSpec,
        hash_label: &str,
        collisions: Option<i32>,
        plan: &mut Plan,
    ) -> Option<Self> {
        let mut earlier = claim::<ControllerRevision>(pass, owner, |_| true, plan);
        earlier.sort_by_key(|revision| revision.revision);
        let known =
            earlier.iter().rposition(|it| template_of(it).as_ref() == Some(template)).map(|at| earlier.remove(at));
        let number = earlier.last().map_or(1, |newest| newest.revision.saturating_add(1));
        if let Some(known) = known {
            plan.extend((known.revision < number).then(|| Step::patch(known, json!({"revision": number}))));
            let hash = known.label(hash_label).unwrap_or_default().into();
            return Some(Self { name: known.name().into(), hash, earlier });
        }

        // The data is the strategic merge patch that brings this template back.
        let mut data = json!({"spec": {"template": template}});
        data["spec"]["template"]["$patch"] = "replace".into();
        let hash = hash(&data, collisions);
        let name = name(owner.name(), &hash);
        if pass.world.get::<ControllerRevision>(owner.namespace(), &name).is_some() {
            let status = json!({"status": {"collisionCount": collisions.unwrap_or(0).saturating_add(1)}});
            plan.push(Step::patch(owner, status).through_status());
            return None;
        }
        let mut metadata = ObjectMeta {
            name: Some(name.clone()),
            namespace: Some(owner.namespace().into()),
            labels: template.metadata.as_ref().and_then(|meta| meta.labels.clone()),
            annotations: owner.meta().annotations.clone(),
            owner_references: Some(vec![owner.as_controller()]),
            ..Default::default()
        };
        set(&mut metadata.labels, hash_label, &hash);
        if !owner.is_deleting() {
            plan.push(Step::create(&ControllerRevision { metadata, data: Some(RawExtension(data)), revision: number }));
        }
        Some(Self { name, hash, earlier })
    }

    pub(super) fn earlier_template(&self, name: &str) -> Option<PodTemplateSpec> {
        template_of(self.earlier.iter().find(|revision| revision.name() == name)?)
    }

    /// Deletes the oldest revisions beyond `limit`, except `keep` and those that pods still run.
    pub(super) fn prune(&self, limit: Option<i32>, pods: &[&Pod], keep: &str, plan: &mut Plan) {
        let is_in_use = |revision: &ControllerRevision| {
            let names = [Some(revision.name()), revision.label(REVISION_LABEL)];
            revision.name() == keep
                || pods.iter().filter_map(|it| it.label(REVISION_LABEL)).any(|it| names.contains(&Some(it)))
        };
        let unused = self.earlier.iter().rev().filter(|revision| !revision.is_deleting() && !is_in_use(revision));
        plan.extend(unused.skip(length(limit.unwrap_or(10))).map(|revision| Step::delete(*revision)));
    }
}

fn template_of(revision: &ControllerRevision) -> Option<PodTemplateSpec> {
    // Reading from text reuses the watches' decoder; reading from a `Value` would compile a second, very large one.
    serde_json::from_str(&revision.data.as_ref()?.0.pointer("/spec/template")?.to_string()).ok()
}
