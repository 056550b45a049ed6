//! All of a frontend but its addresses. Frontends of one shape share a chain, whose name spells the shape.

use keelson_dataplane::{Frontend, Masquerade, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pick {
    Among(u32),
    Refuse,
    Drop,
}

impl Pick {
    fn of(target: &Target) -> Self {
        match target {
            Target::Backends(backends) => Self::Among(backends.len() as u32),
            Target::Refuse => Self::Refuse,
            Target::Drop => Self::Drop,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Among(count) => count.to_string(),
            Self::Refuse => "refuse".into(),
            Self::Drop => "drop".into(),
        }
    }

    fn parse(name: &str) -> Option<Self> {
        [Self::Refuse, Self::Drop].into_iter().find(|pick| pick.name() == name).or(name.parse().ok().map(Self::Among))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub(super) internal: Pick,
    /// `None` when outside clients go where the others go.
    pub(super) outside: Option<Pick>,
    pub(super) masquerade: Masquerade,
    pub(super) ranged: bool,
    pub(super) affinity_seconds: Option<u32>,
}

fn masquerade_name(masquerade: Masquerade) -> &'static str {
    match masquerade {
        Masquerade::Node => "node",
        Masquerade::NonPod => "nonpod",
        Masquerade::Always => "all",
    }
}

impl Shape {
    pub(super) fn of(frontend: &Frontend) -> Self {
        Self {
            internal: Pick::of(&frontend.internal),
            outside: (frontend.external != frontend.internal).then(|| Pick::of(&frontend.external)),
            masquerade: frontend.masquerade,
            ranged: frontend.source_ranges.is_some(),
            affinity_seconds: frontend.affinity_seconds,
        }
    }

    /// Such as `to-3/masq-node/outside-drop/source-ranges/affinity-10800`.
    pub(super) fn chain(&self) -> String {
        let mut name = format!("to-{}/masq-{}", self.internal.name(), masquerade_name(self.masquerade));
        name.extend(self.outside.map(|pick| format!("/outside-{}", pick.name())));
        name.extend(self.ranged.then_some("/source-ranges"));
        name.extend(self.affinity_seconds.map(|seconds| format!("/affinity-{seconds}")));
        name
    }

    pub(super) fn from_chain(name: &str) -> Option<Self> {
        let part = |prefix| name.split('/').find_map(|part| part.strip_prefix(prefix));
        Some(Self {
            internal: Pick::parse(part("to-")?)?,
            outside: part("outside-").and_then(Pick::parse),
            masquerade: Masquerade::ALL.into_iter().find(|kind| part("masq-") == Some(masquerade_name(*kind)))?,
            ranged: part("source-ranges").is_some(),
            affinity_seconds: part("affinity-").and_then(|seconds| seconds.parse().ok()),
        })
    }
}
