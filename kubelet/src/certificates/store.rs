//! Certificates on disk, as upstream keeps them: `NAME-DATE.pem` holds one with its key, and `NAME-current.pem` links
//! to the newest. So kubeadm finds them, and either kubelet can take over from the other.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::parse_x509_certificate;

pub(super) struct Certificate {
    pub common_name: String,
    pub hosts: Vec<String>,
    pub public_key: Vec<u8>,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Certificate {
    /// The first one in `pem`.
    pub(super) fn read(pem: &[u8]) -> Option<Self> {
        let der = CertificateDer::from_pem_slice(pem).ok()?;
        let (_, parsed) = parse_x509_certificate(&der).ok()?;
        let names = parsed.subject_alternative_name().ok()?;
        let common_name = parsed.subject().iter_common_name().next()?.as_str().ok()?.into();
        Some(Self {
            common_name,
            hosts: names.iter().flat_map(|names| &names.value.general_names).filter_map(keelson_tls::host).collect(),
            public_key: parsed.public_key().subject_public_key.data.to_vec(),
            start: Timestamp::from_second(parsed.validity().not_before.timestamp()).ok()?,
            end: Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
        })
    }

    pub(super) fn is_live(&self) -> bool {
        Timestamp::now() < self.end
    }

    /// When to renew it: after 70 to 90% of its life, by `jitter` from 0 to 1, so that nodes that joined together do
    /// not all ask at once. Signers backdate, so a short one may be past that when it is `obtained`.
    pub(super) fn renewal(&self, jitter: f64, obtained: Option<Timestamp>) -> Timestamp {
        let part = |from: Timestamp, share: f64| {
            let span: SignedDuration = self.end.duration_since(from);
            from.checked_add(span.mul_f64(share)).unwrap_or(self.end)
        };
        let usual = part(self.start, 0.7 + 0.2 * jitter);
        obtained.map_or(usual, |obtained| usual.max(part(obtained, 0.5)))
    }
}

pub(super) struct Store {
    folder: PathBuf,
    name: &'static str,
}

impl Store {
    pub(super) fn new(folder: &Path, name: &'static str) -> Self {
        Self { folder: folder.into(), name }
    }

    fn file(&self, version: impl std::fmt::Display) -> PathBuf {
        self.folder.join(format!("{}-{version}.pem", self.name))
    }

    pub(super) fn current(&self) -> PathBuf {
        self.file("current")
    }

    pub(super) fn load(&self) -> Option<Certificate> {
        Certificate::read(&fs::read(self.current()).ok()?)
    }

    /// At every moment, a crash included, the link leads to a whole pair. The key that it led to is deleted.
    pub(super) fn save(&self, pem: &[u8]) -> anyhow::Result<Certificate> {
        let certificate = Certificate::read(pem).context("there is no certificate to store")?;
        let (file, draft) = (self.file(Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S")), self.file("updated"));
        write_private(&file, pem)?;
        let previous = fs::read_link(self.current()).ok();
        // One may be left from a crash.
        let _ = fs::remove_file(&draft);
        let linked = std::os::unix::fs::symlink(&file, &draft)
            .and_then(|()| fs::rename(&draft, self.current()))
            .and_then(|()| File::open(&self.folder)?.sync_all());
        linked.with_context(|| format!("cannot link {}", self.current().display()))?;
        previous.filter(|previous| *previous != file && previous.parent() == Some(&self.folder)).map(fs::remove_file);
        Ok(certificate)
    }
}

pub(super) fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        keelson_plugins::write_durably(&path, content)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn pem(host: &str) -> String {
        let signed = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
        signed.signing_key.serialize_pem() + &signed.cert.pem()
    }

    #[test]
    fn the_link_leads_to_the_newest_pair_which_is_private_and_the_only_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(&folder.path().join("pki"), "kubelet-server");
        assert!(store.load().is_none() && store.save(b"no certificate").is_err());
        for host in ["node", "fd00::1"] {
            store.save(pem(host).as_bytes()).unwrap();
            assert_eq!(store.load().unwrap().hosts, [host]);
        }
        assert_eq!(store.current().metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&store.folder).unwrap().count(), 2);
    }

    #[test]
    fn renewal_comes_late_in_life_but_never_at_once() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let certificate =
            Certificate { start: at(0), end: at(1000), ..Certificate::read(pem("a").as_bytes()).unwrap() };
        for (jitter, obtained, expected) in [(0.0, None, 700.0), (1.0, Some(300), 900.0), (0.5, Some(980), 990.0)] {
            assert_eq!(certificate.renewal(jitter, obtained.map(at)).as_duration().as_secs_f64().round(), expected);
        }
    }
}
