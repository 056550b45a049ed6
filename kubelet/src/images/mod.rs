//! Getting images: their names, the credentials for their registries, and the turns that pulls take.

mod credentials;
mod reference;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

pub(crate) use credentials::Keyring;
pub(crate) use reference::Reference;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

/// Lets pulls run side by side, up to a limit, but never two of the same image.
pub(crate) struct PullQueue {
    slots: parking_lot::Mutex<Arc<Semaphore>>,
    by_image: parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl PullQueue {
    pub(crate) fn new(limit: Option<usize>) -> Self {
        Self { slots: slots(limit).into(), by_image: Default::default() }
    }

    /// The pulls that run or wait already keep to the earlier limit.
    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        *self.slots.lock() = slots(limit);
    }

    /// Waits for the turn to pull `image`, which lasts until the result is dropped.
    pub(crate) async fn turn(&self, image: &str) -> (OwnedMutexGuard<()>, Option<OwnedSemaphorePermit>) {
        let lock = {
            let mut by_image = self.by_image.lock();
            by_image.retain(|_, lock| lock.strong_count() > 0);
            let lock = by_image.get(image).and_then(Weak::upgrade).unwrap_or_default();
            by_image.insert(image.into(), Arc::downgrade(&lock));
            lock
        };
        let slots = self.slots.lock().clone();
        (lock.lock_owned().await, slots.acquire_owned().await.ok())
    }
}

fn slots(limit: Option<usize>) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(limit.unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS)))
}
