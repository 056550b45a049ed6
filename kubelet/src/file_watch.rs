//! Waits until files may have changed.

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use tokio::time::sleep;

/// Editors save by removing and writing. Waiting this long makes that one change.
pub(crate) const SETTLE: Duration = Duration::from_millis(100);

/// Made anew before each reading: that drops the events which the reading covers, and follows what was replaced.
#[derive(Default)]
pub(crate) struct FileWatch(Option<EventStream<Vec<u8>>>);

impl FileWatch {
    /// A path that does not exist is looked out for in its folder.
    pub(crate) fn new<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let Ok(inotify) = Inotify::init() else { return Self(None) };
        let changes = WatchMask::CLOSE_WRITE | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        let add = |path: &Path| inotify.watches().add(path, changes | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF);
        let watched = paths.into_iter().filter(|path| path.ancestors().take(2).any(|path| add(path).is_ok())).count();
        Self(inotify.into_event_stream(vec![0; 1024]).ok().filter(|_| watched > 0))
    }

    /// Ends when the kernel reports a change, or after `period` for the changes that it cannot see.
    pub(crate) async fn changed(mut self, period: Duration) {
        let event = async { self.0.as_mut()?.next().await };
        tokio::select! {
            Some(_) = event => sleep(SETTLE).await,
            () = sleep(period) => {}
        }
    }
}
