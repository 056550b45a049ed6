//! The kubelet's own certificates: the first from a bootstrap token, and each later one well before the last expires.
//!
//! A certificate is obtained through a `request` and put in the `store`. Whoever uses one follows its file, so a
//! renewal needs no restart and tells nobody.

mod request;
mod store;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use keelson_client::Backoff;
use keelson_kubelet_server::ServerSettings;
use kube::Client;
use kube::config::{AuthInfo, Kubeconfig};
use tokio::time::sleep;

use self::request::Purpose;
use self::store::{Certificate, Store};
use crate::config::{Config, Options};

const AGENT: &str = "kubelet";
/// Expiry goes by the wall clock, which may step while a timer runs.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

#[derive(clap::Args, Debug)]
#[group(id = "certificates")]
pub(crate) struct Flags {
    /// Credentials with which to ask for a certificate and write --kubeconfig, if that is missing or has expired
    #[arg(long, value_name = "FILE", requires = "kubeconfig")]
    bootstrap_kubeconfig: Option<PathBuf>,
    /// Where certificates are kept [default: pki under --root-dir]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
}

impl Flags {
    fn folder(&self, root_dir: &Path) -> anyhow::Result<PathBuf> {
        let folder = self.cert_dir.clone().unwrap_or_else(|| root_dir.join("pki"));
        std::path::absolute(folder).context("cannot resolve --cert-dir")
    }
}

/// Connects to the API, if there is one, and keeps the certificates that `config` asks for from then on. A kubelet
/// that has to bootstrap waits here until its request is approved.
pub(crate) async fn connect(
    options: &Options,
    config: &Config,
    node: &str,
    addresses: &[IpAddr],
) -> anyhow::Result<Option<Client>> {
    let Some(kubeconfig) = &options.kubeconfig else { return Ok(None) };
    let (flags, folder) = (&options.certificates, options.certificates.folder(&options.root_dir)?);
    let keeper =
        |purpose: Purpose| Keeper { store: Store::new(&folder, purpose.file_name()), node: node.into(), purpose };
    let own = keeper(Purpose::Client);
    if let Some(bootstrap) = &flags.bootstrap_kubeconfig
        && !is_usable(kubeconfig)
    {
        own.bootstrap(bootstrap, kubeconfig).await?;
    }
    let client = if config.rotate_certificates {
        own.rotate_from(kubeconfig, &folder, flags.bootstrap_kubeconfig.clone()).await?
    } else {
        keelson_client::connect(Some(kubeconfig), AGENT).await?
    };
    if config.server.server_tls_bootstrap {
        let hosts = addresses.iter().map(ToString::to_string).chain([node.to_owned()]).collect();
        tokio::spawn(keeper(Purpose::Serving(hosts)).rotate(client.clone(), None));
    }
    Ok(Some(client))
}

/// Points the server at the certificate that `serverTLSBootstrap` obtains.
pub(crate) fn for_server(options: &Options, settings: &ServerSettings) -> anyhow::Result<ServerSettings> {
    let mut settings = settings.clone();
    if settings.server_tls_bootstrap {
        anyhow::ensure!(options.kubeconfig.is_some(), "serverTLSBootstrap needs --kubeconfig");
        let folder = options.certificates.folder(&options.root_dir)?;
        let file = Store::new(&folder, Purpose::Serving(Vec::new()).file_name()).current();
        (settings.tls_cert_file, settings.tls_private_key_file) = (file.clone(), file);
    }
    Ok(settings)
}

struct Keeper {
    store: Store,
    node: String,
    purpose: Purpose,
}

impl Keeper {
    /// The stored certificate, unless it has expired or is for another name or other addresses.
    fn usable(&self) -> Option<Certificate> {
        let fits = |it: &Certificate| {
            it.common_name == request::user(&self.node)
                && self.purpose.hosts().iter().all(|host| it.hosts.contains(host))
        };
        self.store.load().filter(|certificate| certificate.is_live() && fits(certificate))
    }

    async fn bootstrap(&self, bootstrap: &Path, kubeconfig: &Path) -> anyhow::Result<()> {
        if self.usable().is_none() {
            tracing::info!("asking for a client certificate with {}", bootstrap.display());
            self.obtain(&keelson_client::connect(Some(bootstrap), AGENT).await?, None).await;
        }
        self.write_kubeconfig(bootstrap, kubeconfig)
    }

    /// The user's kubeconfig may hold its first certificate in itself, so the client reads a copy that names the store.
    async fn rotate_from(self, kubeconfig: &Path, folder: &Path, bootstrap: Option<PathBuf>) -> anyhow::Result<Client> {
        let mut stored = self.usable();
        let given = identity(kubeconfig).and_then(|pem| Some((Certificate::read(&pem)?, pem)));
        match given {
            Some((given, pem)) if stored.as_ref().is_none_or(|stored| stored.start < given.start) => {
                stored = Some(self.store.save(&pem)?);
            }
            _ => {}
        }
        let Some(stored) = stored else {
            tracing::warn!("rotateCertificates has no effect: {} holds no client certificate", kubeconfig.display());
            return Ok(keelson_client::connect(Some(kubeconfig), AGENT).await?);
        };
        tracing::info!("the client certificate expires at {}", stored.end);
        let copy = folder.join("kubelet-client.kubeconfig");
        self.write_kubeconfig(kubeconfig, &copy)?;
        let client = keelson_client::connect(Some(&copy), AGENT).await?;
        tokio::spawn(self.rotate(client.clone(), bootstrap));
        Ok(client)
    }

    /// Writes `model` anew, with the stored certificate in place of its credentials.
    fn write_kubeconfig(&self, model: &Path, path: &Path) -> anyhow::Result<()> {
        let mut kubeconfig = keelson_client::read_kubeconfig(&std::path::absolute(model)?)?;
        let file = Some(self.store.current().to_string_lossy().into_owned());
        for user in &mut kubeconfig.auth_infos {
            user.auth_info =
                Some(AuthInfo { client_certificate: file.clone(), client_key: file.clone(), ..AuthInfo::default() });
        }
        store::write_private(path, &serde_json::to_vec_pretty(&kubeconfig)?)
    }

    async fn rotate(self, client: Client, bootstrap: Option<PathBuf>) {
        let mut due = self.usable().map(|certificate| certificate.renewal(fastrand::f64(), None));
        loop {
            while let Some(Ok(left)) = due.map(|due| Duration::try_from(due.duration_since(Timestamp::now()))) {
                sleep(left.min(CLOCK_CHECK)).await;
            }
            let certificate = self.obtain(&client, bootstrap.as_deref()).await;
            due = Some(certificate.renewal(fastrand::f64(), Some(Timestamp::now())));
        }
    }

    /// Asks until a certificate is issued. Once the stored one has expired, only `bootstrap` can still ask.
    async fn obtain(&self, client: &Client, bootstrap: Option<&Path>) -> Certificate {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(32));
        loop {
            let attempt = async {
                let client = match bootstrap.filter(|path| path.exists() && self.usable().is_none()) {
                    Some(path) => keelson_client::connect(Some(path), AGENT).await?,
                    None => client.clone(),
                };
                self.store.save(Box::pin(request::obtain(client, &self.node, &self.purpose)).await?.as_bytes())
            };
            let name = self.purpose.file_name();
            match attempt.await {
                Ok(certificate) => {
                    tracing::info!("got a new {name} certificate, which expires at {}", certificate.end);
                    return certificate;
                }
                Err(error) => tracing::warn!("cannot get a {name} certificate: {error:#}"),
            }
            sleep(backoff.fail()).await;
        }
    }
}

fn credentials(kubeconfig: &Path) -> Option<AuthInfo> {
    Some(kube::Config::try_from(Kubeconfig::read_from(kubeconfig).ok()?).ok()?.auth_info)
}

/// A kubeconfig's client certificate and key, in PEM.
fn identity(kubeconfig: &Path) -> Option<Vec<u8>> {
    // Only its JSON gives up the embedded key.
    let user = serde_json::to_value(credentials(kubeconfig)?).ok()?;
    let part = |name: &str| match user[format!("{name}-data")].as_str() {
        Some(data) => BASE64_STANDARD.decode(data.trim()).ok(),
        None => std::fs::read(user[name].as_str()?).ok(),
    };
    let (certificate, key) = (part("client-certificate")?, part("client-key")?);
    Some(if certificate == key { key } else { [certificate, key].join(&b'\n') })
}

fn is_usable(kubeconfig: &Path) -> bool {
    credentials(kubeconfig).is_some_and(|user| {
        let has_none = user.client_certificate.is_none() && user.client_certificate_data.is_none();
        has_none || identity(kubeconfig).and_then(|pem| Certificate::read(&pem)).is_some_and(|it| it.is_live())
    })
}
