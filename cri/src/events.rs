//! Exits and OOM kills as they happen: from containerd's own stream, else the CRI stream, else by listing.

use std::collections::HashMap;
use std::time::Duration;

use containerd_client::events::{TaskExit, TaskOom};
use containerd_client::services::v1::SubscribeRequest;
use containerd_client::services::v1::events_client::EventsClient;
use containerd_client::types::Envelope;
use futures::stream::{self, BoxStream, StreamExt};
use prost::Message;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};
use tonic::{Response, Status, Streaming};

use crate::{Error, Result, Runtime, labels, v1};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
const LIST_PERIOD: Duration = Duration::from_secs(1);
/// How long an exit may take to show in the CRI status. containerd first drains the output, for 10 s at most.
const SETTLE_LIMIT: Duration = Duration::from_secs(30);

const EXIT_TOPIC: &str = "/tasks/exit";
const OOM_TOPIC: &str = "/tasks/oom";

/// News from the runtime.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    /// The stream is up, for the first time or again. Whatever happened before is unknown: list everything.
    Reconnected,
    /// The main process of a container or sandbox has ended (`exited_at` is in Unix nanoseconds, like CRI's times).
    /// The CRI status may still say that it runs. Only containerd sends this; `Stopped` follows.
    Exited { id: String, exit_code: i32, exited_at: i64 },
    /// The CRI status of a container or sandbox now says that it has stopped.
    Stopped { id: String, pod_uid: String },
    /// The kernel killed a process of this container for lack of memory. Only containerd sends this.
    OutOfMemory { id: String },
}

impl Runtime {
    /// An endless stream that outlives restarts of the runtime. Its first item is [`Event::Reconnected`].
    pub fn events(&self) -> BoxStream<'static, Event> {
        let (sender, mut receiver) = unbounded_channel();
        let relay = Relay { runtime: self.clone(), sender };
        tokio::spawn(async move {
            tokio::select! {
                () = relay.sender.closed() => {}
                () = relay.run() => {}
            }
        });
        stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
    }
}

#[derive(Clone)]
struct Relay {
    runtime: Runtime,
    sender: UnboundedSender<Event>,
}

impl Relay {
    async fn run(&self) {
        let mut pause = FIRST_RETRY;
        loop {
            if let Ok(version) = self.runtime.version().await {
                let started = tokio::time::Instant::now();
                if let Err(error) = self.follow(&version.runtime_name).await {
                    tracing::warn!(%error, "lost the container runtime's events");
                }
                if started.elapsed() > LONGEST_RETRY {
                    pause = FIRST_RETRY;
                }
            }
            sleep(pause).await;
            pause = LONGEST_RETRY.min(pause + pause / 4);
        }
    }

    /// Follows the best source that the runtime has, until the connection breaks.
    async fn follow(&self, runtime_name: &str) -> Result<()> {
        let streamed =
            if runtime_name == "containerd" { self.follow_containerd().await } else { self.follow_cri().await };
        match streamed {
            Err(error) if error.is_unimplemented() => self.follow_lists().await,
            other => other,
        }
    }

    async fn follow_containerd(&self) -> Result<()> {
        let filters = [EXIT_TOPIC, OOM_TOPIC].map(|topic| format!(r#"namespace=="k8s.io",topic=="{topic}""#)).into();
        let mut client = EventsClient::new(self.runtime.channel.clone());
        self.relay("Subscribe", client.subscribe(SubscribeRequest { filters }), |envelope| {
            let Some(event) = decode(&envelope) else { return };
            if let Event::Exited { id, .. } = &event {
                // A task each: a status call that hangs for one container must not delay the others.
                tokio::spawn(self.clone().confirm(id.clone()));
            }
            self.send(event);
        })
        .await
    }

    async fn follow_cri(&self) -> Result<()> {
        let mut client = self.runtime.pods();
        self.relay("GetContainerEvents", client.get_container_events(v1::GetEventsRequest {}), |event| {
            if event.container_event_type() == v1::ContainerEventType::ContainerStoppedEvent
                && let Some(metadata) = event.pod_sandbox_status.and_then(|sandbox| sandbox.metadata)
            {
                self.send(Event::Stopped { id: event.container_id, pod_uid: metadata.uid });
            }
        })
        .await
    }

    async fn relay<T>(
        &self,
        call: &'static str,
        subscription: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
        mut handle: impl FnMut(T),
    ) -> Result<()> {
        let messages = async {
            let failed = |status| Error::from_status(call, &status);
            let mut stream = subscription.await.map_err(failed)?.into_inner();
            while let Some(message) = stream.message().await.map_err(failed)? {
                handle(message);
            }
            Ok(())
        };
        // A Go server acknowledges a subscription only with its first event. The answer to a later call on the same
        // connection shows that the subscription has arrived.
        let announcement = async {
            self.runtime.version().await?;
            self.send(Event::Reconnected);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            ended = messages => ended,
            failed = announcement => failed,
        }
    }

    async fn follow_lists(&self) -> Result<()> {
        let mut before = self.list().await?;
        self.send(Event::Reconnected);
        loop {
            sleep(LIST_PERIOD).await;
            let now = self.list().await?;
            exits(&before, &now).for_each(|event| self.send(event));
            before = now;
        }
    }

    async fn list(&self) -> Result<HashMap<String, Seen>> {
        let sandboxes = self.runtime.list_pod_sandboxes(Default::default()).await?;
        let containers = self.runtime.list_containers(Default::default()).await?;
        let sandboxes = sandboxes.iter().map(|it| (it.id.clone(), Seen::sandbox(&it.labels, it.state())));
        let containers = containers.iter().map(|it| (it.id.clone(), Seen::container(&it.labels, it.state())));
        Ok(sandboxes.chain(containers).collect())
    }

    /// Waits for the CRI status: containerd publishes the task's exit first, and updates the status only when it has
    /// deleted the task.
    async fn confirm(self, id: String) {
        let Ok(mut seen) = self.look_up(&id).await else { return };
        let settle = async {
            let mut waited = Duration::ZERO;
            while !seen.stopped {
                // Each pause is a quarter of the wait so far, which bounds both the added delay and the calls.
                let pause = (waited / 4).clamp(Duration::from_millis(4), LONGEST_RETRY);
                sleep(pause).await;
                waited += pause;
                seen.stopped = self.look_up(&id).await.map_or(true, |now| now.stopped);
            }
        };
        if timeout(SETTLE_LIMIT, settle).await.is_err() {
            tracing::warn!(id, "the container has exited, but the runtime still reports it as running");
        }
        self.send(Event::Stopped { id, pod_uid: seen.pod_uid });
    }

    async fn look_up(&self, id: &str) -> Result<Seen> {
        match self.runtime.container_status(id).await {
            Ok(status) => Ok(Seen::container(&status.labels, status.state())),
            Err(error) if error.is_not_found() => {
                self.runtime.pod_sandbox_status(id).await.map(|status| Seen::sandbox(&status.labels, status.state()))
            }
            Err(error) => Err(error),
        }
    }

    fn send(&self, event: Event) {
        // With the receiver gone, the task that runs this relay is about to end.
        let _ = self.sender.send(event);
    }
}

fn decode(envelope: &Envelope) -> Option<Event> {
    let payload = envelope.event.as_ref()?.value.as_slice();
    match envelope.topic.as_str() {
        EXIT_TOPIC => {
            // Processes started by exec, probes among them, exit under ids of their own.
            let exit = TaskExit::decode(payload).ok().filter(|exit| exit.id == exit.container_id)?;
            let at = exit.exited_at.unwrap_or_default();
            let exited_at = at.seconds.saturating_mul(1_000_000_000).saturating_add(at.nanos.into());
            Some(Event::Exited { id: exit.id, exit_code: exit.exit_status.cast_signed(), exited_at })
        }
        OOM_TOPIC => Some(Event::OutOfMemory { id: TaskOom::decode(payload).ok()?.container_id }),
        _ => None,
    }
}

/// The part of a CRI status that events are made from.
struct Seen {
    pod_uid: String,
    stopped: bool,
}

impl Seen {
    fn container(labels: &HashMap<String, String>, state: v1::ContainerState) -> Self {
        Self::new(labels, matches!(state, v1::ContainerState::ContainerExited | v1::ContainerState::ContainerUnknown))
    }

    fn sandbox(labels: &HashMap<String, String>, state: v1::PodSandboxState) -> Self {
        Self::new(labels, state == v1::PodSandboxState::SandboxNotready)
    }

    fn new(labels: &HashMap<String, String>, stopped: bool) -> Self {
        Self { pod_uid: labels.get(labels::POD_UID).cloned().unwrap_or_default(), stopped }
    }
}

/// Everything that stopped or vanished between two lists, also if its whole life lay between them.
fn exits<'a>(before: &'a HashMap<String, Seen>, now: &'a HashMap<String, Seen>) -> impl Iterator<Item = Event> + 'a {
    let stopped = now.iter().filter(|(id, seen)| seen.stopped && before.get(*id).is_none_or(|old| !old.stopped));
    let vanished = before.iter().filter(|(id, old)| !old.stopped && !now.contains_key(*id));
    stopped.chain(vanished).map(|(id, seen)| Event::Stopped { id: id.clone(), pod_uid: seen.pod_uid.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn envelope(topic: &str, event: &impl Message) -> Envelope {
        let event = prost_types::Any { type_url: String::new(), value: event.encode_to_vec() };
        Envelope { topic: topic.into(), event: Some(event), ..Default::default() }
    }

    #[test]
    fn the_exit_of_an_exec_process_is_not_the_exit_of_its_container() {
        let exit =
            |id: &str| TaskExit { container_id: "c".into(), id: id.into(), exit_status: 3, ..Default::default() };
        assert_eq!(
            decode(&envelope(EXIT_TOPIC, &exit("c"))),
            Some(Event::Exited { id: "c".into(), exit_code: 3, exited_at: 0 })
        );
        assert_eq!(decode(&envelope(EXIT_TOPIC, &exit("probe"))), None);
        let oom = TaskOom { container_id: "c".into() };
        assert_eq!(decode(&envelope(OOM_TOPIC, &oom)), Some(Event::OutOfMemory { id: "c".into() }));
    }

    #[test]
    fn listing_reports_each_exit_once() {
        let list = |stopped: Option<bool>| -> HashMap<_, _> {
            stopped.map(|stopped| ("c".to_owned(), Seen { pod_uid: "p".into(), stopped })).into_iter().collect()
        };
        let (absent, running, stopped) = (None, Some(false), Some(true));
        for (before, now, count) in [
            (running, running, 0),
            (running, stopped, 1),
            (running, absent, 1),
            (absent, stopped, 1),
            (absent, running, 0),
            (stopped, stopped, 0),
            (stopped, absent, 0),
        ] {
            assert_eq!(exits(&list(before), &list(now)).count(), count, "{before:?} to {now:?}");
        }
    }
}
