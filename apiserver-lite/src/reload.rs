//! The configuration files whose changes hold without a restart. A change that cannot be used changes nothing.

use std::{convert::Infallible, future, path::PathBuf, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{Options, housekeeping, server::Server, store::Store};

/// A file is used once it has stayed the same for this long, so never while it is half written. Reading it follows
/// whatever way it is replaced in, as by the links of a mounted volume.
const PERIOD: Duration = Duration::from_millis(500);
/// What was refused may have lacked a file that it names, or etcd.
const RETRY: Duration = Duration::from_secs(30);

pub(crate) struct Files {
    authentication: Option<File>,
    authorization: Option<File>,
    encryption: Option<File>,
}

impl Files {
    /// Comes before the server reads them, so that no change falls in between.
    pub(crate) fn note(options: &Options) -> Self {
        let note = |path: &PathBuf| File { used: std::fs::read(path).ok(), path: path.clone() };
        let encryption = options.store.encryption_provider_config.as_ref();
        Self {
            authentication: options.oidc.authentication_config.as_ref().map(note),
            authorization: options.authorization.authorization_config.as_ref().map(note),
            encryption: encryption.filter(|_| options.encryption_provider_config_automatic_reload).map(note),
        }
    }

    pub(crate) async fn follow(self, server: &Server) -> Infallible {
        let (providers, authorizer) = (&server.authenticator.providers, &server.authorizer);
        tokio::select! {
            never = follow(self.authentication, |file| future::ready(providers.reload(&file))) => never,
            never = follow(self.authorization, |file| future::ready(authorizer.reload(&file))) => never,
            never = follow(self.encryption, |file| change_keys(&server.store, file)) => never,
        }
    }
}

pub(crate) async fn change_keys(store: &Store, file: Vec<u8>) -> anyhow::Result<()> {
    let encryption = store.encryption();
    let successor = encryption.successor(&file)?;
    if !encryption.is_kept_by(&successor) {
        // The last rewriting may have failed, or a write that began before it may have landed after it.
        rewrite(store).await?;
    }
    encryption.replace(successor);
    if let Err(cause) = rewrite(store).await {
        tracing::error!(cause = format!("{cause:#}"), "objects still need their former encryption keys");
    }
    Ok(())
}

async fn rewrite(store: &Store) -> anyhow::Result<()> {
    let stale = store.renew_encryption().await?;
    Ok(housekeeping::encrypt_anew(store, stale).await?)
}

struct File {
    path: PathBuf,
    used: Option<Vec<u8>>,
}

async fn follow<F>(file: Option<File>, apply: impl Fn(Vec<u8>) -> F) -> Infallible
where
    F: Future<Output = anyhow::Result<()>>,
{
    let Some(File { path, used }) = file else { return future::pending().await };
    let mut used = used.ok_or(std::io::ErrorKind::NotFound);
    let (mut seen, mut due) = (used.clone(), Instant::now());
    loop {
        sleep(PERIOD).await;
        let read = tokio::fs::read(&path).await.map_err(|error| error.kind());
        if read != seen {
            (seen, due) = (read, Instant::now());
        } else if seen != used && Instant::now() >= due {
            let applied = async { apply(read.map_err(std::io::Error::from)?).await };
            match applied.await {
                Ok(()) => {
                    tracing::info!("reloaded {}", path.display());
                    used.clone_from(&seen);
                }
                Err(cause) => {
                    tracing::error!("cannot reload {}, so the last good one holds: {cause:#}", path.display());
                    due = Instant::now() + RETRY;
                }
            }
        }
    }
}
