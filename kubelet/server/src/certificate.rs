//! Serves the certificate that its file holds now, so that a renewed one needs no restart.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::{Error, tls};

/// An inode and the time of its last change.
type Version = (u64, i64, i64);

#[derive(Debug)]
pub(crate) struct FollowedFiles {
    certificate: PathBuf,
    key: PathBuf,
    loaded: Mutex<Option<(Option<Version>, Arc<CertifiedKey>)>>,
}

impl FollowedFiles {
    pub(crate) fn new(certificate: PathBuf, key: PathBuf) -> Self {
        Self { certificate, key, loaded: Mutex::default() }
    }

    /// After a failure the last good pair stays, since the key may be a second file that has yet to be replaced.
    pub(crate) fn refresh(&self) -> Result<(), Error> {
        let version = self.certificate.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        let mut loaded = self.loaded.lock();
        if loaded.as_ref().is_none_or(|(seen, _)| *seen != version) {
            *loaded = Some((version, Arc::new(tls::certified_key(&self.certificate, &self.key)?)));
        }
        Ok(())
    }
}

impl ResolvesServerCert for FollowedFiles {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.refresh().unwrap_or_else(|error| tracing::warn!("{error}"));
        self.loaded.lock().as_ref().map(|(_, pair)| pair.clone())
    }
}
