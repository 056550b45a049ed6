//! The parts of an object, and the actions on it, that have a path of their own.

use crate::Resource;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subresource {
    Status,
    Scale,
    Finalize,
    Approval,
    Resize,
    EphemeralContainers,
    Binding,
    Eviction,
    Token,
    Log,
    Exec,
    Attach,
    PortForward,
    Proxy,
}

impl Subresource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Scale => "scale",
            Self::Finalize => "finalize",
            Self::Approval => "approval",
            Self::Resize => "resize",
            Self::EphemeralContainers => "ephemeralcontainers",
            Self::Binding => "binding",
            Self::Eviction => "eviction",
            Self::Token => "token",
            Self::Log => "log",
            Self::Exec => "exec",
            Self::Attach => "attach",
            Self::PortForward => "portforward",
            Self::Proxy => "proxy",
        }
    }

    pub fn verbs(self) -> &'static [&'static str] {
        match self {
            Self::Status | Self::Scale | Self::Approval | Self::Resize | Self::EphemeralContainers => {
                &["get", "patch", "update"]
            }
            Self::Finalize => &["update"],
            Self::Binding | Self::Eviction | Self::Token => &["create"],
            Self::Log => &["get"],
            Self::Exec | Self::Attach | Self::PortForward => &["create", "get"],
            Self::Proxy => &["create", "delete", "get", "patch", "update"],
        }
    }

    /// The group, version and kind that it exchanges.
    pub fn kind(self, parent: &Resource) -> (&str, &str, &str) {
        match (self, parent.kind.as_str()) {
            (Self::Scale, _) => ("autoscaling", "v1", "Scale"),
            (Self::Binding, _) => ("", "v1", "Binding"),
            (Self::Eviction, _) => ("policy", "v1", "Eviction"),
            (Self::Token, _) => ("authentication.k8s.io", "v1", "TokenRequest"),
            (Self::Exec, _) => ("", "v1", "PodExecOptions"),
            (Self::Attach, _) => ("", "v1", "PodAttachOptions"),
            (Self::PortForward, _) => ("", "v1", "PodPortForwardOptions"),
            (Self::Proxy, "Node") => ("", "v1", "NodeProxyOptions"),
            (Self::Proxy, "Service") => ("", "v1", "ServiceProxyOptions"),
            (Self::Proxy, _) => ("", "v1", "PodProxyOptions"),
            (_, kind) => (&parent.group, &parent.version, kind),
        }
    }
}
