//! The programs that run on the hosts, and the command line of each.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::pki::{self, Identity};
use super::spec::Spec;
use super::topology::{API_PORT, CLUSTER_DOMAIN, Family, Host};
use super::{egress, etcd, settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Component {
    Etcd,
    Door,
    Apiserver,
    Controllers,
    Scheduler,
    Dns,
    Egress,
    Containerd,
    Relay,
    Network,
    Kubelet,
    Proxy,
    Publish,
    Hollow,
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// A program and its arguments.
#[derive(Debug)]
pub(crate) struct Invocation {
    pub(crate) program: PathBuf,
    pub(crate) arguments: Vec<OsString>,
}

impl Invocation {
    pub(crate) fn of(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), arguments: Vec::new() }
    }

    pub(crate) fn word(mut self, word: impl AsRef<OsStr>) -> Self {
        self.arguments.push(word.as_ref().into());
        self
    }

    pub(crate) fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut word = OsString::from(format!("--{name}="));
        word.push(value);
        self.word(word)
    }

    /// Lets an API server speak for its users to aggregated servers, unless its keys date from before it could.
    pub(crate) fn front_proxy(self, keys: &Path) -> Self {
        let (authority, client) = pki::front_proxy(keys);
        if !authority.exists() {
            return self;
        }
        self.flag("proxy-client-cert-file", client.certificate)
            .flag("proxy-client-key-file", client.key)
            .flag("requestheader-client-ca-file", authority)
            .flag("requestheader-allowed-names", pki::FRONT_PROXY)
            .flag("requestheader-username-headers", "X-Remote-User")
            .flag("requestheader-uid-headers", "X-Remote-Uid")
            .flag("requestheader-group-headers", "X-Remote-Group")
            .flag("requestheader-extra-headers-prefix", "X-Remote-Extra-")
    }
}

/// A host of a cluster: all that a component's command line depends on.
pub(super) struct Site<'a> {
    pub(super) layout: &'a Layout,
    pub(super) spec: &'a Spec,
    pub(super) host: Host,
    /// The host's folder in the cgroup2 hierarchy, if the machine has one.
    pub(super) unified_cgroup: Option<&'a Path>,
}

impl Site<'_> {
    pub(super) fn invocation(&self, component: Component) -> Invocation {
        let own = Invocation::of(self.layout.program()).word(component.to_string());
        let usual = match component {
            Component::Etcd => etcd::member(self),
            Component::Door => {
                Invocation::of(self.layout.program()).word("host-door").flag("name", self.layout.name.to_string())
            }
            Component::Apiserver => self.apiserver(own),
            Component::Controllers => self
                .as_identity(self.with_signer(own), Identity::Controllers)
                .flag("root-ca-file", pki::authority(self.layout))
                .flag("cluster-cidr", self.spec.ip_family.list(Family::pods))
                .flag("load-balancer-pool", self.spec.ip_family.list(Family::load_balancers))
                .flag("leader-elect", self.spec.is_replicated().to_string())
                .flag("local-path-dir", "/var/lib/keelson-volumes"),
            Component::Scheduler => {
                self.as_identity(own, Identity::Scheduler).flag("leader-elect", self.spec.is_replicated().to_string())
            }
            Component::Dns => self.dns(own),
            Component::Egress => egress::ARGUMENTS.iter().fold(Invocation::of(egress::PROGRAM), Invocation::word),
            Component::Network if self.host == self.spec.hub() => {
                self.ingress(self.as_identity(own, Identity::Network))
            }
            Component::Network if self.host.is_control_plane() => self.as_identity(own, Identity::Network),
            Component::Network => self
                .as_identity(own, Identity::Network)
                .flag("node", self.host.to_string())
                .flag("plugins", if self.spec.cni.is_some() { "standard" } else { "keelson" })
                .flag("cni-conf-dir", settings::cni_folder(self.layout, self.host)),
            Component::Containerd => {
                Invocation::of("containerd").flag("config", settings::containerd_file(self.layout, self.host))
            }
            Component::Relay => {
                Invocation::of(self.layout.program()).word("host-relay").flag("name", self.layout.name.to_string())
            }
            Component::Kubelet => self.kubelet(self.spec.kubelet.as_ref().map_or(own, Invocation::of)),
            Component::Proxy => self.proxy(own),
            Component::Hollow => {
                self.as_identity(own, Identity::Hollow).flag("nodes", self.spec.hollow_nodes.to_string())
            }
            Component::Publish => {
                Invocation::of(self.layout.program()).word("host-publish").flag("name", self.layout.name.to_string())
            }
        };
        let extra = self.spec.extra_arguments.iter().filter(|extra| extra.component == component);
        extra.fold(usual, |invocation, extra| invocation.word(&extra.word))
    }

    fn as_identity(&self, invocation: Invocation, identity: Identity) -> Invocation {
        invocation.flag("kubeconfig", identity.kubeconfig(self.layout))
    }

    /// A cluster from the first release has no key to sign with.
    fn with_signer(&self, controllers: Invocation) -> Invocation {
        let pki::Files { certificate, key } = pki::signer(self.layout);
        if !key.exists() {
            return controllers;
        }
        controllers.flag("cluster-signing-cert-file", certificate).flag("cluster-signing-key-file", key)
    }

    fn apiserver(&self, own: Invocation) -> Invocation {
        let (serving, to_kubelets) = (pki::serving(self.layout, self.host), Identity::Apiserver.files(self.layout));
        let everywhere = if self.spec.ip_family.each().any(|family| family == Family::V6) { "::" } else { "0.0.0.0" };
        let stored = match self.spec.is_replicated() {
            true => etcd::as_client(self, own),
            false => own.flag("data-dir", self.layout.host(self.host).join("store")),
        };
        stored
            .front_proxy(&self.layout.secrets())
            .flag("bind-address", everywhere)
            .flag("secure-port", API_PORT.to_string())
            .flag("advertise-address", self.host.ip(Family::V4).to_string())
            .flag("tls-cert-file", serving.certificate)
            .flag("tls-private-key-file", serving.key)
            .flag("client-ca-file", pki::authority(self.layout))
            .flag("enable-bootstrap-token-auth", "true")
            .flag("service-account-signing-key-file", pki::token_signing_key(self.layout))
            .flag("service-cluster-ip-range", self.spec.ip_family.list(Family::services))
            .flag("kubelet-client-certificate", to_kubelets.certificate)
            .flag("kubelet-client-key", to_kubelets.key)
            .flag("kubelet-certificate-authority", pki::authority(self.layout))
    }

    fn dns(&self, own: Invocation) -> Invocation {
        let dns = self
            .as_identity(own, Identity::Dns)
            .flag("listen", self.host.ip(Family::V4).to_string())
            .flag("cluster-domain", CLUSTER_DOMAIN);
        if self.spec.egress { dns.flag("forward", egress::RESOLVER.to_string()) } else { dns }
    }

    fn ingress(&self, network: Invocation) -> Invocation {
        let is_dual = self.spec.ip_family.each().any(|family| family == Family::V6);
        network
            .flag("ingress", "true")
            .flag("ingress-kubeconfig", Identity::Ingress.kubeconfig(self.layout))
            .flag("ingress-bind-address", if is_dual { "::" } else { "0.0.0.0" })
            .flag("ingress-status-address", self.spec.ip_family.list(|family| self.host.ip(family)))
    }

    fn kubelet(&self, program: Invocation) -> Invocation {
        self.as_identity(program, Identity::Kubelet(self.host))
            .flag("config", settings::kubelet_file(self.layout, self.host))
            .flag("hostname-override", self.host.to_string())
            .flag("node-ip", self.spec.ip_family.list(|family| self.host.ip(family)))
            .flag("root-dir", "/var/lib/kubelet")
    }

    fn proxy(&self, own: Invocation) -> Invocation {
        let own = own.flag("cluster-dns", Host::ControlPlane.ip(Family::V4).to_string());
        let program = match (&self.spec.kube_proxy, self.unified_cgroup) {
            // The size of the conntrack table is the whole machine's, and so not the cluster's to set.
            (Some(upstream), _) => {
                Invocation::of(upstream).flag("conntrack-max-per-core", "0").flag("oom-score-adj", "0")
            }
            (None, Some(cgroup)) => own.flag("cgroup-path", cgroup),
            (None, None) => own,
        };
        self.as_identity(program, Identity::Proxy)
            .flag("hostname-override", self.host.to_string())
            .flag("proxy-mode", self.spec.proxy_mode.to_string())
            .flag("cluster-cidr", self.spec.ip_family.list(Family::pods))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::arguments::Arguments;
    use crate::cluster::spec::tests::example;

    #[test]
    fn every_component_understands_the_command_line_that_it_is_given() {
        let (layout, specs) = (Layout::new("t".parse().unwrap()), [example(), Spec { control_planes: 3, ..example() }]);
        for (spec, host) in specs.iter().flat_map(|spec| spec.hosts().map(move |host| (spec, host))) {
            let site = Site { layout: &layout, spec, host, unified_cgroup: Some(Path::new("/cgroup")) };
            for &component in spec
                .components(host)
                .iter()
                .filter(|c| !matches!(c, Component::Containerd | Component::Egress | Component::Etcd))
            {
                let Invocation { program, arguments } = site.invocation(component);
                let parsed = Arguments::try_parse_from([program.into()].into_iter().chain(arguments));
                let parsed = parsed.unwrap_or_else(|error| panic!("{component} on {host}: {error}"));
                assert_eq!(parsed.log_level == tracing::Level::DEBUG, component == Component::Kubelet);
            }
        }
    }
}
