//! Events for users, written in the background.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::{Backoff, describe, status_code};

/// Events beyond this many waiting are dropped: they must never hold up the work that they describe.
const BACKLOG: usize = 1000;
/// Each object gets this many writes of each type at once, then one for each `REFILL`.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// How many objects are remembered for counting repeats, and how many distinct events of each.
const OBJECTS: usize = 1024;
const SERIES: usize = 32;
const ATTEMPTS: usize = 12;

/// Writes Events on behalf of one component. Recording never blocks, and a repeat raises the first event's count.
#[derive(Clone, Debug)]
pub struct Recorder(mpsc::Sender<Box<Occurrence>>);

#[derive(Debug)]
struct Occurrence {
    object: ObjectReference,
    severity: &'static str,
    reason: String,
    message: String,
    time: Timestamp,
}

impl Recorder {
    /// Starts the writing task on the current tokio runtime. It ends with the last clone.
    pub fn new(client: Client, component: &str, host: Option<&str>) -> Self {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        tokio::spawn(Writer { client, component: component.into(), host: host.map(Into::into) }.run(receiver));
        Self(sender)
    }

    /// Records something that went as it should.
    pub fn normal(&self, object: &ObjectReference, reason: &str, message: impl Into<String>) {
        self.record(object, "Normal", reason, message.into());
    }

    /// Records something that the object's owner may need to act on.
    pub fn warning(&self, object: &ObjectReference, reason: &str, message: impl Into<String>) {
        self.record(object, "Warning", reason, message.into());
    }

    fn record(&self, object: &ObjectReference, severity: &'static str, reason: &str, message: String) {
        let time = Timestamp::now();
        let occurrence = Occurrence { object: object.clone(), severity, reason: reason.into(), message, time };
        if self.0.try_send(Box::new(occurrence)).is_err() {
            tracing::debug!("dropped a {reason} event: too many are waiting");
        }
    }
}

/// One Event object: the occurrences that differ only in their time.
#[derive(Clone, Debug)]
struct Series {
    name: String,
    first: Timestamp,
    count: u32,
}

/// What was said lately about one object, at one severity.
struct Subject {
    /// By field path, reason and message; the most recent is last.
    series: Vec<([String; 3], Series)>,
    /// The allowance is whole again at this time, and each write moves it on by `REFILL`.
    refilled: Instant,
    touched: Instant,
}

#[derive(Default)]
struct History {
    subjects: HashMap<String, Subject>,
    last_serial: i128,
}

impl History {
    /// Counts an occurrence, and returns its series unless its object has used up its allowance.
    fn count(&mut self, occurrence: &Occurrence, now: Instant) -> Option<Series> {
        let Occurrence { object, severity, reason, message, time } = occurrence;
        self.forget_oldest();
        // Names must differ even where the clock is coarse or steps back.
        self.last_serial = time.as_nanosecond().max(self.last_serial + 1);
        let subject = self
            .subjects
            .entry(format!("{:?}", (&object.kind, &object.namespace, &object.name, &object.uid, severity)))
            .or_insert_with(|| Subject { series: Vec::new(), refilled: now, touched: now });
        subject.touched = now;

        let key = [object.field_path.clone().unwrap_or_default(), reason.clone(), message.clone()];
        let mut series = match subject.series.iter().position(|(known, _)| *known == key) {
            Some(index) => subject.series.remove(index).1,
            None => Series { name: event_name(object, self.last_serial), first: *time, count: 0 },
        };
        series.count = series.count.saturating_add(1);
        if subject.series.len() == SERIES {
            subject.series.remove(0);
        }
        subject.series.push((key, series.clone()));

        let refilled = subject.refilled.max(now) + REFILL;
        (refilled <= now + REFILL * BURST).then(|| {
            subject.refilled = refilled;
            series
        })
    }

    /// Halves a full history, so that the cost of forgetting is spread over many events.
    fn forget_oldest(&mut self) {
        if self.subjects.len() >= OBJECTS {
            let mut times: Vec<_> = self.subjects.values().map(|subject| subject.touched).collect();
            let median = *times.select_nth_unstable(OBJECTS / 2).1;
            self.subjects.retain(|_, subject| subject.touched > median);
        }
    }
}

/// `NAME.SERIAL`, kept a valid DNS subdomain whatever the object's name is.
fn event_name(object: &ObjectReference, serial: i128) -> String {
    let name = object.name.as_deref().unwrap_or_default().chars().take(230);
    let stem: String = name.map(|c| if matches!(c, 'a'..='z' | '0'..='9' | '.') { c } else { '-' }).collect();
    let labels = stem.split('.').map(|label| label.trim_matches('-')).filter(|label| !label.is_empty());
    labels.map(|label| format!("{label}.")).collect::<String>() + &format!("{serial:x}")
}

struct Writer {
    client: Client,
    component: String,
    host: Option<String>,
}

impl Writer {
    async fn run(self, mut occurrences: mpsc::Receiver<Box<Occurrence>>) {
        let mut history = History::default();
        while let Some(occurrence) = occurrences.recv().await {
            let Some(series) = history.count(&occurrence, Instant::now()) else { continue };
            let mut backoff = Backoff::default();
            for _ in 0..ATTEMPTS {
                let Err(error) = self.write(&occurrence, &series).await else { break };
                tracing::debug!("cannot write the event {}: {}", series.name, describe(&error));
                if !matches!(status_code(&error), None | Some(429 | 500..)) {
                    break;
                }
                tokio::time::sleep(backoff.fail()).await;
            }
        }
    }

    async fn write(&self, occurrence: &Occurrence, series: &Series) -> kube::Result<()> {
        let namespace = occurrence.object.namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or("default");
        let events = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
        if series.count > 1 {
            let patch = json!({"count": series.count, "lastTimestamp": format!("{:.0}", occurrence.time)});
            let request = events.patch(&series.name, &PatchParams::default(), &Patch::Merge(patch));
            match self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await {
                // It has expired, or its first write was held back.
                Err(error) if status_code(&error) == Some(404) => {}
                result => return result.map(drop),
            }
        }
        let request = events.create(&PostParams::default(), self.event(occurrence, series).to_string().into_bytes());
        self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
    }

    fn event(&self, occurrence: &Occurrence, series: &Series) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": series.name},
            "involvedObject": occurrence.object,
            "type": occurrence.severity,
            "reason": occurrence.reason,
            "message": occurrence.message,
            "count": series.count,
            "firstTimestamp": format!("{:.0}", series.first),
            "lastTimestamp": format!("{:.0}", occurrence.time),
            "source": {"component": self.component, "host": self.host},
            "reportingComponent": self.component,
            "reportingInstance": self.host.as_deref().unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn occurrence(name: &str, message: &str) -> Occurrence {
        let object = ObjectReference { name: Some(name.into()), ..Default::default() };
        Occurrence {
            object,
            severity: "Normal",
            reason: "Pulled".into(),
            message: message.into(),
            time: Timestamp::UNIX_EPOCH,
        }
    }

    #[test]
    fn a_repeat_raises_the_count_of_the_same_event() {
        let (mut history, now) = (History::default(), Instant::now());
        let [first, other, repeat] = ["x", "y", "x"].map(|text| history.count(&occurrence("web", text), now).unwrap());
        assert_eq!((&repeat.name, repeat.count), (&first.name, 2));
        assert_ne!(other.name, first.name);
    }

    #[test]
    fn a_noisy_object_is_held_back_but_still_counted() {
        let (mut history, now) = (History::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| history.count(&occurrence("web", "x"), now)).count(), 25);
        assert!(history.count(&occurrence("quiet", "x"), now).is_some());
        assert_eq!(history.count(&occurrence("web", "x"), now + REFILL).unwrap().count, 101);
    }

    #[test]
    fn the_history_is_bounded() {
        let (mut history, now) = (History::default(), Instant::now());
        for index in 0..3 * OBJECTS {
            history.count(&occurrence(&index.to_string(), "x"), now);
            assert!(history.subjects.len() <= OBJECTS);
        }
    }

    #[test]
    fn any_object_name_gives_a_valid_event_name() {
        for (name, expected) in
            [("web-0", "web-0.ff"), ("system:node", "system-node.ff"), ("a..B:", "a.ff"), ("", "ff")]
        {
            assert_eq!(event_name(&occurrence(name, "").object, 255), expected);
        }
    }
}
