//! The cluster's certificate authority, and a certificate and kubeconfig for each identity.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use serde_json::json;

use super::layout::Layout;
use super::spec::Spec;
use super::topology::{API_PORT, CLUSTER_DOMAIN, Family, Host};

/// Someone who calls an API. Each has the least rights that its job needs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Identity {
    Admin,
    /// The API server, when it calls a kubelet.
    Apiserver,
    Controllers,
    Scheduler,
    Dns,
    Ingress,
    Network,
    Proxy,
    Kubelet(Host),
    /// An administrator, since it impersonates each hollow node.
    Hollow,
}

pub(crate) struct Files {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

impl Files {
    fn named(layout: &Layout, name: &str) -> Self {
        Self::within(&layout.secrets(), name)
    }

    pub(crate) fn within(folder: &Path, name: &str) -> Self {
        let path = |extension| folder.join(format!("{name}.{extension}"));
        Self { certificate: path("crt"), key: path("key") }
    }

    pub(crate) fn write(&self, issued: &Issued) -> anyhow::Result<()> {
        write_private(&self.certificate, &issued.certificate)?;
        write_private(&self.key, &issued.key)
    }
}

impl Identity {
    fn user_and_group(self) -> (String, Option<&'static str>) {
        match self {
            Self::Admin => ("keelson-admin".into(), Some("system:masters")),
            Self::Apiserver => ("kube-apiserver-kubelet-client".into(), None),
            Self::Controllers => ("system:kube-controller-manager".into(), None),
            Self::Scheduler => ("system:kube-scheduler".into(), None),
            Self::Dns => ("system:kube-dns".into(), None),
            Self::Ingress => ("system:keelson-ingress".into(), None),
            Self::Network => ("system:keelson-network".into(), None),
            Self::Proxy => ("system:kube-proxy".into(), None),
            Self::Hollow => ("keelson-hollow".into(), Some("system:masters")),
            Self::Kubelet(node) => (format!("system:node:{node}"), Some("system:nodes")),
        }
    }

    fn file_name(self) -> String {
        self.user_and_group().0.replace(':', "-")
    }

    pub(super) fn files(self, layout: &Layout) -> Files {
        Files::named(layout, &self.file_name())
    }

    pub(super) fn kubeconfig(self, layout: &Layout) -> PathBuf {
        match self {
            Self::Admin => layout.kubeconfig(),
            _ => layout.secrets().join(format!("{}.kubeconfig", self.file_name())),
        }
    }
}

pub(super) fn authority(layout: &Layout) -> PathBuf {
    layout.secrets().join("ca.crt")
}

/// The authority with its key, for the controller that signs approved requests.
pub(super) fn signer(layout: &Layout) -> Files {
    Files::named(layout, "ca")
}

pub(super) const FRONT_PROXY: &str = "front-proxy-client";

/// The front proxy's authority, and its one client.
pub(super) fn front_proxy(folder: &Path) -> (PathBuf, Files) {
    (folder.join("front-proxy-ca.crt"), Files::within(folder, FRONT_PROXY))
}

/// The API server shows `front-proxy-client` to aggregated servers, which then believe whom it says it speaks for. So
/// its authority signs nothing else.
pub(crate) fn write_front_proxy(folder: &Path) -> anyhow::Result<()> {
    let (authority, client) = front_proxy(folder);
    if authority.exists() {
        return Ok(());
    }
    let (ca, name) = (Authority::new("keelson-front-proxy-ca")?, subject(FRONT_PROXY, None));
    client.write(&ca.issue(CertificateParams::default(), name, ExtendedKeyUsagePurpose::ClientAuth)?)?;
    write_private(&authority, &ca.0.pem())
}

pub(super) fn serving(layout: &Layout, host: Host) -> Files {
    Files::named(layout, &format!("{host}-serving"))
}

pub(super) fn etcd_authority(layout: &Layout) -> PathBuf {
    layout.secrets().join("etcd-ca.crt")
}

pub(super) fn etcd_member(layout: &Layout, host: Host) -> Files {
    Files::named(layout, &format!("{host}-etcd"))
}

pub(super) fn etcd_client(layout: &Layout) -> Files {
    Files::named(layout, "apiserver-etcd-client")
}

pub(super) fn token_signing_key(layout: &Layout) -> PathBuf {
    layout.secrets().join("service-accounts.key")
}

pub(super) fn relay_password(layout: &Layout) -> PathBuf {
    layout.secrets().join("relay.password")
}

pub(super) fn write(layout: &Layout, spec: &Spec) -> anyhow::Result<()> {
    DirBuilder::new().mode(0o700).create(layout.secrets()).context("cannot make the folder for keys")?;
    let ca = Authority::new("keelson-ca")?;
    signer(layout).write(&ca.own())?;
    write_front_proxy(&layout.secrets())?;
    write_private(&token_signing_key(layout), &new_key()?.serialize_pem())?;
    write_private(&relay_password(layout), &uuid::Uuid::new_v4().simple().to_string())?;
    for host in spec.control_plane_hosts().chain(spec.node_hosts()) {
        serving(layout, host).write(&ca.server(&host.to_string(), server_names(spec, host))?)?;
    }
    Identity::Apiserver.files(layout).write(&ca.client(Identity::Apiserver)?)?;

    if spec.is_replicated() {
        write_for_etcd(layout, spec)?;
    }

    let components = [
        Identity::Controllers,
        Identity::Scheduler,
        Identity::Dns,
        Identity::Ingress,
        Identity::Network,
        Identity::Proxy,
    ];
    let hollow = (spec.hollow_nodes > 0).then_some(Identity::Hollow);
    for identity in components.into_iter().chain(hollow).chain(spec.node_hosts().map(Identity::Kubelet)) {
        write_private(&identity.kubeconfig(layout), &ca.kubeconfig(layout, identity, &servers(spec, identity))?)?;
    }
    let outside = (Ipv4Addr::LOCALHOST, spec.api_port).into();
    write_private(&layout.kubeconfig(), &ca.kubeconfig(layout, Identity::Admin, &[outside])?)?;
    // Whoever ran `sudo keelson up` can then run kubectl without sudo.
    let id = |variable| std::env::var(variable).ok()?.parse().ok();
    std::os::unix::fs::chown(layout.kubeconfig(), id("SUDO_UID"), id("SUDO_GID"))
        .context("cannot hand over the kubeconfig")
}

/// etcd lets in whoever its authority has signed, so it has one of its own.
fn write_for_etcd(layout: &Layout, spec: &Spec) -> anyhow::Result<()> {
    let ca = Authority::new("keelson-etcd-ca")?;
    write_private(&etcd_authority(layout), &ca.0.pem())?;
    for host in spec.control_plane_hosts() {
        // Members call each other.
        let mut request = CertificateParams::new([host.ip(Family::V4).to_string()])?;
        request.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        let issued = ca.issue(request, subject(&host.to_string(), None), ExtendedKeyUsagePurpose::ServerAuth)?;
        etcd_member(layout, host).write(&issued)?;
    }
    let client = subject("kube-apiserver-etcd-client", None);
    etcd_client(layout).write(&ca.issue(CertificateParams::default(), client, ExtendedKeyUsagePurpose::ClientAuth)?)
}

/// The API servers in the order in which a component tries them. A leader begins with the one beside it.
fn servers(spec: &Spec, identity: Identity) -> Vec<SocketAddr> {
    let mut servers: Vec<_> = spec.api_servers().collect();
    match identity {
        Identity::Controllers | Identity::Scheduler if spec.is_replicated() => {
            servers.insert(0, (Ipv4Addr::LOCALHOST, API_PORT).into());
        }
        Identity::Kubelet(Host::Node(number)) => servers.rotate_left(((number - 1) % spec.control_planes).into()),
        _ => {}
    }
    servers
}

fn server_names(spec: &Spec, host: Host) -> Vec<String> {
    let mut names = vec![host.to_string()];
    names.extend(spec.ip_family.each().map(|family| host.ip(family).to_string()));
    if host.is_control_plane() {
        let usual = ["localhost", "127.0.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc"];
        names.extend(usual.map(String::from));
        names.push(format!("kubernetes.default.svc.{CLUSTER_DOMAIN}"));
        names.extend(Family::V4.services().hosts().next().map(|service| service.to_string()));
    }
    names
}

pub(crate) struct Issued {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new(name: &str) -> Result<Self, rcgen::Error> {
        let mut request = CertificateParams::default();
        request.distinguished_name = subject(name, None);
        request.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        request.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        CertifiedIssuer::self_signed(request, new_key()?).map(Self)
    }

    pub(crate) fn own(&self) -> Issued {
        Issued { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    pub(crate) fn server(&self, name: &str, names: Vec<String>) -> Result<Issued, rcgen::Error> {
        self.issue(CertificateParams::new(names)?, subject(name, None), ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub(crate) fn client(&self, identity: Identity) -> Result<Issued, rcgen::Error> {
        let (user, group) = identity.user_and_group();
        self.issue(CertificateParams::default(), subject(&user, group), ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(
        &self,
        mut request: CertificateParams,
        to: DistinguishedName,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<Issued, rcgen::Error> {
        request.distinguished_name = to;
        request.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        request.extended_key_usages.push(purpose);
        request.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        Ok(Issued { certificate: request.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }

    fn kubeconfig(&self, layout: &Layout, identity: Identity, servers: &[SocketAddr]) -> anyhow::Result<String> {
        let (issued, name) = (self.client(identity)?, format!("keelson-{}", layout.name));
        let urls: Vec<_> = servers.iter().map(|server| format!("https://{server}")).collect();
        let mut cluster = json!({
            "server": urls.first(),
            "certificate-authority-data": BASE64_STANDARD.encode(self.0.pem()),
        });
        if urls.len() > 1 {
            cluster["extensions"] =
                json!([{"name": keelson_client::FAILOVER_EXTENSION, "extension": {"servers": urls}}]);
        }
        let user = json!({
            "client-certificate-data": BASE64_STANDARD.encode(issued.certificate),
            "client-key-data": BASE64_STANDARD.encode(issued.key),
        });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        });
        Ok(format!("{kubeconfig:#}\n"))
    }
}

/// P-256 is what every client speaks, and many times faster in a handshake than the larger curves.
pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn subject(user: &str, group: Option<&str>) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    group.inspect(|group| name.push(DnType::OrganizationName, *group));
    name.push(DnType::CommonName, user);
    name
}

pub(crate) fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}
