//! A log as a stream of pieces: up to its present end, or until its container exits.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use futures::{Stream, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use keelson_cri::{Runtime, v1};
use tokio::time::{sleep, timeout};

use super::reader::Reader;

/// After a write or a close the container's state is checked this soon, and then ever less often.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long the runtime may go on flushing to a file after it has opened the next one or reported the exit.
const FLUSH_TIME: Duration = Duration::from_millis(100);

/// The container whose exit ends the stream.
pub(super) struct Writer {
    runtime: Runtime,
    id: String,
    /// `None` when the kernel has no inotify instance to spare; the pauses alone then drive the reads.
    changes: Option<EventStream<[u8; 1024]>>,
    pause: Duration,
    has_exited: bool,
}

impl Writer {
    pub(super) fn new(runtime: Runtime, id: &str, log: &Path) -> Self {
        let watch = || {
            let inotify = Inotify::init()?;
            let mask = WatchMask::MODIFY | WatchMask::CREATE | WatchMask::CLOSE_WRITE;
            inotify.watches().add(log.parent().unwrap_or(log), mask)?;
            inotify.into_event_stream([0; 1024])
        };
        Self { runtime, id: id.into(), changes: watch().ok(), pause: SHORTEST_PAUSE, has_exited: false }
    }

    /// Ends when there may be more to read.
    async fn wait(&mut self) {
        let change = async {
            match &mut self.changes {
                // All the events that have piled up count as one.
                Some(changes) => drop(changes.ready_chunks(1024).next().await),
                None => std::future::pending().await,
            }
        };
        if timeout(self.pause, change).await.is_ok() {
            self.pause = SHORTEST_PAUSE;
            return;
        }
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        // While the runtime restarts, the container runs on.
        self.has_exited = match self.runtime.container_status(&self.id).await {
            Ok(status) => status.state() == v1::ContainerState::ContainerExited,
            Err(error) => error.is_not_found(),
        };
        if self.has_exited {
            sleep(FLUSH_TIME).await;
        }
    }
}

struct Follower {
    writer: Option<Writer>,
    /// To be read once the present file has been read to its end one last time.
    successor: Option<File>,
}

/// Without a writer, the stream ends at the end of the file. Nothing is read ahead of the client.
pub(super) fn pieces(reader: Reader, writer: Option<Writer>) -> impl Stream<Item = io::Result<Vec<u8>>> {
    futures::stream::try_unfold((reader, Follower { writer, successor: None }), |(reader, mut follower)| async {
        Ok(follower.next(reader).await?.map(|(piece, reader)| (piece, (reader, follower))))
    })
}

impl Follower {
    async fn next(&mut self, mut reader: Reader) -> io::Result<Option<(Vec<u8>, Reader)>> {
        loop {
            let (piece, successor);
            (piece, successor, reader) = tokio::task::spawn_blocking(move || {
                let piece = reader.read()?;
                let successor = if piece.is_empty() { reader.successor()? } else { None };
                io::Result::Ok((piece, successor, reader))
            })
            .await??;
            if !piece.is_empty() {
                return Ok(Some((piece, reader)));
            }
            let Some(writer) = self.writer.as_mut().filter(|_| !reader.printer.is_done()) else { return Ok(None) };
            if let Some(successor) = self.successor.take() {
                reader.go_on_with(successor);
            } else if successor.is_some() {
                self.successor = successor;
                sleep(FLUSH_TIME).await;
            } else if writer.has_exited {
                return Ok(None);
            } else {
                writer.wait().await;
            }
        }
    }
}
