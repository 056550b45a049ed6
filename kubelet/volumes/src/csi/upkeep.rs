//! What a published volume still needs: to be published again, and to grow.

use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::publication::Publication;
use crate::error::Error;

/// A node may not watch claims, so it looks at them as often as upstream's does.
const PERIOD: Duration = Duration::from_secs(60);

impl Publication {
    pub(super) fn keep_up(self) {
        let (csi, key) = (self.csi.clone(), self.volume.record.key());
        csi.uses.send_modify(|uses| {
            if let Some(used) = uses.get_mut(&key).filter(|used| used.upkeep.is_none()) {
                let wake = Arc::new(Notify::new());
                used.upkeep = Some((tokio::spawn(self.run(wake.clone())).abort_handle(), wake));
            }
        });
    }

    async fn run(mut self, wake: Arc<Notify>) {
        loop {
            let _ = timeout(PERIOD, wake.notified()).await;
            if self.driver.requires_republish == Some(true)
                && let Err(error) = Box::pin(self.publish_again()).await
            {
                self.warn("FailedMount", &error.in_volume(&self.volume.record.name).to_string());
            }
            Box::pin(self.expand()).await;
        }
    }

    async fn publish_again(&self) -> Result<(), Error> {
        let (driver, able) = self.reach_driver().await?;
        self.publish(&driver, &able).await
    }

    /// Reports a failure that leaves the pod running.
    pub(super) fn warn(&self, reason: &str, message: &str) {
        tracing::warn!(pod = self.pod.metadata.name, "{message}");
        if let Some(recorder) = self.csi.recorder() {
            recorder.warning(&self.pod.object_ref(&()), reason, message);
        }
    }
}
