//! What the node's proxy says of NetworkPolicy, through the folder of its filter: it exists while there is a policy,
//! and is locked until the proxy has put the first one in force.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use tokio::time::{sleep, timeout};

const FILTER: &str = "/sys/fs/bpf/keelson-policy";
/// A proxy that cannot finish must not keep every pod of the node from starting.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// If so, the proxy drops a pod's packets until the API has its address.
pub(super) fn exists() -> bool {
    Path::new(FILTER).exists()
}

/// Waits while policies are known and not in force. False if they still are not after [`PATIENCE`].
pub(super) async fn loaded() -> bool {
    unlocked(Path::new(FILTER)).await
}

async fn unlocked(folder: &Path) -> bool {
    let is_locked = || File::open(folder).is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)));
    let wait = async {
        while is_locked() {
            sleep(POLL_PERIOD).await;
        }
    };
    timeout(PATIENCE, wait).await.is_ok()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    async fn wait_for(folder: &Path) -> (bool, u64) {
        let begun = Instant::now();
        (unlocked(folder).await, begun.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_waits_only_for_a_lock_and_not_for_ever() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(wait_for(&folder.path().join("absent")).await, (true, 0));
        assert_eq!(wait_for(folder.path()).await, (true, 0));

        let lock = File::open(folder.path()).unwrap();
        lock.lock().unwrap();
        assert_eq!(wait_for(folder.path()).await, (false, 10));
        tokio::spawn(async move {
            sleep(Duration::from_secs(3)).await;
            lock.unlock().unwrap();
        });
        assert_eq!(wait_for(folder.path()).await, (true, 3));
    }
}
