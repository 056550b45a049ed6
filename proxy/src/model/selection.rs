//! Which endpoints get new connections, and why. Every mode and `explain` go by this one function.

use keelson_dataplane::Backend;
use serde::{Deserialize, Serialize};

use super::objects::{Endpoint, Policy};

/// Where this proxy runs.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) node: &'a str,
    pub(super) zone: Option<&'a str>,
}

impl Place<'_> {
    pub(super) fn holds(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(self.node)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub(super) backend: Backend,
    pub(super) endpoint: &'a Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Verdict {
    Ready,
    HintedHere,
    LastResort,
    NotReady,
    Terminating,
    OnAnotherNode,
    HintedElsewhere,
}

impl Verdict {
    pub(crate) fn is_chosen(self) -> bool {
        matches!(self, Self::Ready | Self::HintedHere | Self::LastResort)
    }

    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::HintedHere => "ready, and hinted for this node or zone",
            Self::LastResort => "terminating but serving, and no ready endpoint is left",
            Self::NotReady => "not ready",
            Self::Terminating => "terminating, and ready endpoints remain",
            Self::OnAnotherNode => "on another node, and the policy is Local",
            Self::HintedElsewhere => "hinted for another node or zone",
        }
    }
}

/// Sorts by backend, and keeps the most useful copy of each that several slices list.
pub(super) fn distinct<'a>(mut candidates: Vec<Candidate<'a>>, place: Place) -> Vec<Candidate<'a>> {
    candidates.sort_by_key(|Candidate { backend, endpoint }| {
        (*backend, !endpoint.ready, !(endpoint.serving && endpoint.terminating), !place.holds(endpoint))
    });
    candidates.dedup_by_key(|candidate| candidate.backend);
    candidates
}

pub(super) fn judge<'a>(
    candidates: &'a [Candidate<'a>],
    policy: Policy,
    place: Place<'a>,
) -> impl Iterator<Item = (Candidate<'a>, Verdict)> {
    let in_scope = move |endpoint: &Endpoint| policy == Policy::Cluster || place.holds(endpoint);
    let ready = candidates.iter().map(|candidate| candidate.endpoint).filter(move |one| one.ready && in_scope(one));
    let any_ready = ready.clone().next().is_some();
    let hint = usable_hint(ready, place).filter(|_| policy == Policy::Cluster);
    candidates.iter().map(move |&candidate| {
        let verdict = match (candidate.endpoint, hint) {
            (endpoint, _) if !in_scope(endpoint) => Verdict::OnAnotherNode,
            (Endpoint { ready: true, .. }, None) => Verdict::Ready,
            (endpoint @ Endpoint { ready: true, .. }, Some(hint)) if hint.points_here(endpoint) => Verdict::HintedHere,
            (Endpoint { ready: true, .. }, Some(_)) => Verdict::HintedElsewhere,
            (Endpoint { serving: true, terminating: true, .. }, _) if any_ready => Verdict::Terminating,
            (Endpoint { serving: true, terminating: true, .. }, _) => Verdict::LastResort,
            _ => Verdict::NotReady,
        };
        (candidate, verdict)
    })
}

#[derive(Clone, Copy)]
struct Hint<'a> {
    names: fn(&Endpoint) -> &[Box<str>],
    here: &'a str,
}

impl Hint<'_> {
    fn points_here(&self, endpoint: &Endpoint) -> bool {
        (self.names)(endpoint).iter().any(|name| **name == *self.here)
    }
}

/// Hints count only if every ready endpoint has one, since otherwise their controller is halfway through, and only if
/// one of them points here. A node's come before a zone's.
fn usable_hint<'a>(ready: impl Iterator<Item = &'a Endpoint> + Clone, place: Place<'a>) -> Option<Hint<'a>> {
    let by_node = Hint { names: |endpoint| &endpoint.for_nodes, here: place.node };
    let by_zone = place.zone.map(|here| Hint { names: |endpoint| &endpoint.for_zones, here });
    [by_node].into_iter().chain(by_zone).find(|hint| {
        ready.clone().all(|one| !(hint.names)(one).is_empty()) && ready.clone().any(|one| hint.points_here(one))
    })
}
