//! How a command and a node's proxy talk: through annotations on the Node.
//!
//! That needs no route to the node and no port of ours, works with any API server, and leaves it to RBAC who may ask.
//! A command adds a query under a key of its own. The proxy replaces it with the answer, which the command removes.

use std::net::IpAddr;

use keelson_dataplane::{BackendCounters, Frontend, FrontendKey, KernelEntry, Mode};
use serde::{Deserialize, Serialize};

use crate::model::Decision;

/// The mode that carries new flows. The proxy writes it once its first sync is in the kernel.
pub const MODE_ANNOTATION: &str = "keelson.dev/proxy-mode";
/// The earlier modes that still carry flows, separated by commas. The proxy writes it.
pub const DRAINING_ANNOTATION: &str = "keelson.dev/proxy-draining";
/// The mode to use in place of `--proxy-mode`. `switch` writes it.
pub(crate) const WANTED_ANNOTATION: &str = "keelson.dev/proxy-mode-wanted";
pub(crate) const QUERY_PREFIX: &str = "proxy-query.keelson.dev/";
pub(crate) const ANSWER_PREFIX: &str = "proxy-answer.keelson.dev/";

/// A Node's annotations may take 256 KiB in all.
pub(crate) const LONGEST_ANSWER: usize = 96 * 1024;
pub(crate) const LONGEST_LIST: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Query {
    /// Could the node run this mode? Answered with `()`.
    Probe(Mode),
    /// Answered with a [`Verification`].
    Verify,
    /// Answered with an [`Explanation`].
    Explain {
        frontend: FrontendKey,
        /// Without one, the client is the node.
        source: Option<IpAddr>,
        /// The address of the source's node, if the connection leaves that node untranslated.
        behind: Option<IpAddr>,
    },
}

/// Not for the engine, which knows nothing of policies.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum PolicyQuery {
    /// Answered with a [`keelson_policy::Judgement`].
    Judge(Vec<keelson_policy::Leg>),
}

pub(crate) type Answer = Result<serde_json::Value, String>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Verification {
    pub(crate) node: String,
    pub(crate) mode: Mode,
    pub(crate) draining: Vec<Draining>,
    /// Why the mode is not the wanted one.
    pub(crate) switch_failure: Option<String>,
    /// Whether the hooks that lead packets to the frontends are in place.
    pub(crate) intact: bool,
    pub(crate) frontends: usize,
    pub(crate) difference_count: usize,
    /// The first few.
    pub(crate) differences: Vec<Difference>,
}

impl Verification {
    pub(crate) fn agrees(&self) -> bool {
        self.intact && self.difference_count == 0
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Draining {
    pub(crate) mode: Mode,
    pub(crate) flows: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Difference {
    pub(crate) frontend: FrontendKey,
    pub(crate) owner: Option<String>,
    pub(crate) api: Option<Frontend>,
    pub(crate) kernel: Option<Frontend>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Explanation {
    pub(crate) node: String,
    pub(crate) mode: Mode,
    pub(crate) frontend: FrontendKey,
    pub(crate) source: Option<IpAddr>,
    /// `None` if no service or host port is there.
    pub(crate) decision: Option<Decision>,
    pub(crate) kernel_agrees: bool,
    pub(crate) kernel: Vec<KernelEntry>,
    pub(crate) counters: Vec<BackendCounters>,
    /// Whether a list above was cut short.
    pub(crate) truncated: bool,
}
