//! `kubectl logs`: picks the run of a container, and streams its log file through the client's options.

mod follow;
mod format;
mod reader;

use std::io;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use keelson_cri::{Runtime, v1};

use self::follow::Writer;
use self::format::Printer;
use self::reader::Reader;
use crate::reply::{self, Query, Refusal, Result};

/// The last `max_bytes` of the last `lines` lines of a container's log.
pub async fn log_tail(path: &Path, lines: u64, max_bytes: usize) -> io::Result<Vec<u8>> {
    let reader = open(path.into(), Some(lines), Printer::default()).await?;
    let keep_end = |mut tail: Vec<u8>, piece| {
        tail.extend(piece);
        tail.drain(..tail.len().saturating_sub(max_bytes));
        std::future::ready(Ok(tail))
    };
    follow::pieces(reader, None).try_fold(Vec::new(), keep_end).await
}

pub(crate) async fn serve(runtime: &Runtime, pod: &Pod, container: &str, query: &Query) -> Result {
    let (printer, tail_lines) = (printer(query, Timestamp::now())?, query.parse("tailLines")?);
    let id = container_id(pod, container, query.flag("previous"))?;
    let unavailable =
        |cause: String| Refusal::bad_request(format!("unable to retrieve container logs for {id}: {cause}"));
    let bare_id = id.split_once("://").map_or(id, |(_, bare)| bare);
    let status = runtime.container_status(bare_id).await.map_err(|error| unavailable(error.message()))?;

    let follows = query.flag("follow") && status.state() != v1::ContainerState::ContainerExited;
    let writer = follows.then(|| Writer::new(runtime.clone(), bare_id, Path::new(&status.log_path)));
    let reader =
        open(status.log_path.into(), tail_lines, printer).await.map_err(|error| unavailable(error.to_string()))?;
    let frames = follow::pieces(reader, writer).map_ok(|piece| Frame::data(piece.into()));
    Ok(reply::with_body("text/plain", StreamBody::new(frames).boxed_unsync()))
}

async fn open(path: PathBuf, tail_lines: Option<u64>, printer: Printer) -> io::Result<Reader> {
    tokio::task::spawn_blocking(move || Reader::open(&path, tail_lines, printer)).await?
}

fn printer(query: &Query, now: Timestamp) -> Result<Printer> {
    let since = match (query.parse::<NonZeroU64>("sinceSeconds")?, query.parse("sinceTime")?) {
        (Some(_), Some(_)) => {
            return Err(Refusal::bad_request("at most one of sinceTime and sinceSeconds may be given"));
        }
        // An age beyond the calendar means the whole log.
        (Some(age), None) => {
            age.get().try_into().ok().and_then(|age| now.checked_sub(SignedDuration::from_secs(age)).ok())
        }
        (None, time) => time,
    };
    let only_stream = match query.all("stream").next() {
        None | Some("" | "All") => None,
        Some("Stdout") => Some("stdout"),
        Some("Stderr") => Some("stderr"),
        Some(other) => return Err(Refusal::bad_request(format!("invalid stream: {other:?}"))),
    };
    let bytes_left = query.parse("limitBytes")?.map(NonZeroUsize::get);
    Ok(Printer { timestamps: query.flag("timestamps"), since, only_stream, bytes_left, is_mid_line: false })
}

/// The run whose log is meant. Clients match the wording of the refusals.
fn container_id<'a>(pod: &'a Pod, container: &str, previous: bool) -> Result<&'a str> {
    let subject = format!("container {container:?} in pod {:?}", pod.metadata.name.as_deref().unwrap_or_default());
    let lists = pod
        .status
        .iter()
        .flat_map(|it| [&it.container_statuses, &it.init_container_statuses, &it.ephemeral_container_statuses]);
    let status = lists.flatten().flatten().find(|status| status.name == container);
    let status = status.ok_or_else(|| Refusal::bad_request(format!("{subject} is not available")))?;

    let last = status.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.container_id.as_deref());
    let last = last.filter(|id| !id.is_empty());
    if previous {
        return last.ok_or_else(|| Refusal::bad_request(format!("previous terminated {subject} not found")));
    }
    let state = status.state.as_ref();
    let running = state.and_then(|state| state.running.as_ref()).and(status.container_id.as_deref());
    let terminated = state.and_then(|state| state.terminated.as_ref());
    let current = running.or(terminated.and_then(|it| it.container_id.as_deref())).filter(|id| !id.is_empty());
    current.or(last).ok_or_else(|| {
        let reason = match state.and_then(|state| state.waiting.as_ref()?.reason.as_deref()) {
            _ if terminated.is_some() => return Refusal::bad_request(format!("{subject} is terminated")),
            Some("ErrImagePull") => "image can't be pulled",
            Some("ImagePullBackOff") => "trying and failing to pull image",
            reason => reason.unwrap_or("no logs yet"),
        };
        Refusal::bad_request(format!("{subject} is waiting to start: {reason}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_state_of_the_container_decides_which_run_is_read() {
        let (running, ended) = (json!({"running": {}}), json!({"terminated": {"containerID": "old"}}));
        let waiting = json!({"waiting": {"reason": "ContainerCreating"}});
        for (state, last, previous, expected) in [
            (&running, &ended, false, "new"),
            (&running, &ended, true, "old"),
            (&waiting, &ended, false, "old"),
            (&ended, &json!({}), false, "old"),
            (&running, &json!({}), true, r#"previous terminated container "c" in pod "p" not found"#),
            (&waiting, &json!({}), false, r#"container "c" in pod "p" is waiting to start: ContainerCreating"#),
        ] {
            let status = json!({"name": "c", "containerID": "new", "state": state, "lastState": last});
            let pod = json!({"metadata": {"name": "p"}, "status": {"initContainerStatuses": [status]}});
            let pod = serde_json::from_value(pod).unwrap();
            assert_eq!(container_id(&pod, "c", previous).map_or_else(|refusal| refusal.1, Into::into), expected);
        }
    }

    #[test]
    fn senseless_options_are_refused() {
        for query in
            ["limitBytes=0", "sinceSeconds=-1", "sinceTime=noon", "sinceSeconds=1&sinceTime=2026-01-01T00:00:00Z"]
        {
            let query = Query::of(&format!("/?{query}").parse().unwrap());
            assert!(printer(&query, Timestamp::UNIX_EPOCH).is_err());
        }
    }
}
