//! Why a connection goes where it goes.

use std::net::IpAddr;

use keelson_client::Name;
use keelson_dataplane::{Backend, Balancing, Client, Frontend, FrontendKey, Mode, Protocol, Target};
use serde::{Deserialize, Serialize};

use super::claims::Kind;
use super::objects::Policy;
use super::selection::{self, Verdict};
use super::{Model, Owner};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Decision {
    /// Such as `service default/web`.
    pub(crate) owner: String,
    pub(crate) kind: Kind,
    pub(crate) client: Client,
    pub(crate) policy: String,
    pub(crate) outcome: Outcome,
    pub(crate) backends: Vec<Judged>,
    pub(crate) affinity_seconds: Option<u32>,
    pub(crate) balancing: Balancing,
    pub(crate) source_rewritten: bool,
    pub(crate) source_reason: String,
    /// Whether it is rewritten whichever backend is picked.
    #[serde(default)]
    pub(crate) masqueraded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Outcome {
    Forwarded,
    Refused,
    Dropped,
    OutsideSourceRanges,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Judged {
    pub(crate) backend: Backend,
    pub(crate) node: Option<String>,
    pub(crate) chosen: bool,
    pub(crate) verdict: Verdict,
}

impl Model {
    /// `None` if nothing is served at `key`. Without a source, the client is this node.
    pub(crate) fn explain(&self, key: &FrontendKey, source: Option<IpAddr>) -> Option<Decision> {
        let (owner, claim) = self.holder(key)?;
        let client = source.map_or(Client::Node, |source| self.settings().client_at(source));
        let (policy, backends) = match owner {
            Owner::Service(name) => self.judge(name, key, claim.kind, client)?,
            Owner::Pod(_) => {
                let node = Some(self.context.node_name.clone());
                let only = |&backend| Judged { backend, node: node.clone(), chosen: true, verdict: Verdict::Ready };
                ("a host port goes to its pod".into(), claim.frontend.internal.backends().iter().map(only).collect())
            }
        };
        let admitted = match source {
            Some(source) => claim.frontend.admits(source),
            None => claim.frontend.admits(key.ip),
        };
        let (source_rewritten, source_reason) = self.source_rewrite(key, &claim.frontend, client, source);
        Some(Decision {
            owner: owner.to_string(),
            kind: claim.kind,
            client,
            policy,
            outcome: match claim.frontend.target(client) {
                _ if !admitted => Outcome::OutsideSourceRanges,
                Target::Backends(_) => Outcome::Forwarded,
                Target::Refuse => Outcome::Refused,
                Target::Drop => Outcome::Dropped,
            },
            backends,
            affinity_seconds: claim.frontend.affinity_seconds,
            balancing: claim.frontend.balancing,
            source_rewritten,
            source_reason: source_reason.into(),
            masqueraded: claim.frontend.masquerade.applies_to(client),
        })
    }

    fn judge(&self, name: &Name, key: &FrontendKey, kind: Kind, client: Client) -> Option<(String, Vec<Judged>)> {
        let service = self.services.get(name)?;
        let (port, _) = service.ports.iter().find(|(port, node_port)| {
            let number = if kind == Kind::NodePort { *node_port } else { Some(port.number) };
            number == Some(key.port) && port.protocol == key.protocol
        })?;
        let (policy, words) = match (kind, service.external_policy) {
            (Kind::ClusterIp, _) => {
                (service.internal_policy, format!("internalTrafficPolicy {:?}", service.internal_policy))
            }
            (_, Policy::Local) if client != Client::Outside => {
                (Policy::Cluster, "externalTrafficPolicy Local, which does not bind clients inside the cluster".into())
            }
            (_, policy) => (policy, format!("externalTrafficPolicy {policy:?}")),
        };
        let candidates = self.context.candidates(&self.slices_of(name), port, key.family());
        let judged = selection::judge(&candidates, policy, self.context.place()).map(|(candidate, verdict)| Judged {
            backend: candidate.backend,
            node: candidate.endpoint.node.as_deref().map(Into::into),
            chosen: verdict.is_chosen(),
            verdict,
        });
        Some((words, judged.collect()))
    }

    fn source_rewrite(
        &self,
        key: &FrontendKey,
        frontend: &Frontend,
        client: Client,
        source: Option<IpAddr>,
    ) -> (bool, &'static str) {
        let options = &self.context.options;
        let leaves_the_pods = |backend: &Backend| {
            !options.cluster_cidrs.iter().any(|cidr| cidr.contains(&backend.ip))
                && !self.context.addresses.contains(&backend.ip)
        };
        let at_socket = (self.context.mode, key.protocol, client) == (Mode::Ebpf, Protocol::Tcp, Client::Node)
            && frontend.source_ranges.is_none();
        match frontend.target(client).backends() {
            [] => (false, "nothing is forwarded"),
            _ if at_socket => (false, "the socket itself is connected to the backend"),
            _ if frontend.masquerade.applies_to(client) => (true, "replies must come back through this node"),
            backends if backends.iter().any(|backend| Some(backend.ip) == source) => {
                (true, "only when the client is picked as its own backend (hairpin)")
            }
            backends if client == Client::Pod && options.masquerade_egress && backends.iter().any(leaves_the_pods) => {
                (true, "only for backends outside the cluster CIDR (pod egress)")
            }
            _ => (false, "the backend sees the client's address"),
        }
    }
}
