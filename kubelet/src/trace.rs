//! The timed steps of a pod's start: recorded by its kubelet, and drawn by `keelson trace pod`.

use std::fmt::Write;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keelson_kubelet_server::Metrics;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::pod::pod_spec;

/// A pod that never becomes ready must not collect spans for ever.
const MOST_SPANS: usize = 128;
const BAR_WIDTH: f64 = 48.0;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Trace {
    /// These two come from the API, which keeps whole seconds.
    created: Option<Timestamp>,
    scheduled: Option<Timestamp>,
    /// When the kubelet first saw the pod. Spans count from here.
    seen: Timestamp,
    /// Whether an earlier kubelet started the pod, and took its trace with it.
    adopted: bool,
    spans: Vec<Span>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Span {
    step: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    container: Option<String>,
    start_ms: f64,
    duration_ms: f64,
}

/// A trace while it is being recorded.
pub(crate) struct Timeline {
    pub trace: Trace,
    seen: Instant,
    open: bool,
}

impl Timeline {
    pub(crate) fn begin(pod: &Pod) -> Self {
        let status = pod.status.as_ref();
        let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
        let scheduled =
            conditions.find(|it| it.type_ == "PodScheduled").and_then(|it| it.last_transition_time.as_ref());
        let trace = Trace {
            created: pod.metadata.creation_timestamp.as_ref().map(|time| time.0),
            scheduled: scheduled.map(|time| time.0),
            seen: Timestamp::now(),
            adopted: status.is_some_and(|status| status.start_time.is_some()),
            spans: Vec::new(),
        };
        Self { open: !trace.adopted, trace, seen: Instant::now() }
    }

    pub(crate) fn record(
        &mut self,
        step: &'static str,
        container: Option<&str>,
        begun: Instant,
        ended: Instant,
        metrics: &Metrics,
    ) {
        if self.open && self.trace.spans.len() < MOST_SPANS {
            let milliseconds = |from: Instant, to: Instant| to.duration_since(from).as_micros() as f64 / 1000.0;
            let (start_ms, duration_ms) = (milliseconds(self.seen, begun), milliseconds(begun, ended));
            self.trace.spans.push(Span {
                step: step.into(),
                container: container.map(str::to_owned),
                start_ms,
                duration_ms,
            });
            metrics.start_step(step, ended.duration_since(begun));
        }
    }

    /// Ends the trace with the write, begun at `begun`, that reported the pod as ready or as over.
    pub(crate) fn finish(&mut self, begun: Instant, ready: bool, metrics: &Metrics) {
        if self.open && ready {
            self.record("ready", None, self.seen, begun, metrics);
            metrics.pod_started(self.seen.elapsed());
        }
        self.record("reported", None, begun, Instant::now(), metrics);
        self.open = false;
    }
}

/// Shows where the time of a start went.
#[derive(clap::Args, Debug)]
pub struct TraceOptions {
    /// What to trace
    #[arg(value_parser = ["pod"])]
    kind: String,
    /// The pod's name
    name: String,
    /// The pod's namespace [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Print JSON in place of the waterfall
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
}

/// Fetches a pod's trace from its kubelet, through the API server, and prints it.
pub async fn trace(client: kube::Client, options: TraceOptions) -> anyhow::Result<()> {
    let namespace = options.namespace.unwrap_or_else(|| client.default_namespace().into());
    let name = &options.name;
    let described = |error: kube::Error| anyhow!(keelson_client::describe(&error));
    let pod = kube::Api::<Pod>::namespaced(client.clone(), &namespace).get(name).await.map_err(described)?;
    let node = pod_spec(&pod).node_name.as_deref().with_context(|| format!("pod {name} has not been scheduled"))?;
    let request = http::Request::get(format!("/api/v1/nodes/{node}/proxy/trace/{namespace}/{name}")).body(Vec::new())?;
    let fetched = client.request::<Trace>(request).await.map_err(described);
    let trace = fetched.with_context(|| format!("the kubelet of {node} gave no trace of pod {name}"))?;
    let text = match options.output {
        Some(_) => serde_json::to_string_pretty(&trace)? + "\n",
        None => format!("pod {namespace}/{name} on {node}\n\n{}", waterfall(&trace)),
    };
    Ok(std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes())?)
}

fn waterfall(trace: &Trace) -> String {
    let mut text = String::new();
    for (label, time) in [("created", trace.created), ("scheduled", trace.scheduled)] {
        text.extend(time.map(|time| format!("{label:<10} {time}\n")));
    }
    let _ = writeln!(text, "{:<10} {:.3}\n", "seen", trace.seen);
    if trace.adopted {
        return text + "The pod started before its kubelet did, so its steps are not known.\n";
    }
    let mut spans: Vec<_> = trace.spans.iter().collect();
    let is_summary = |span: &Span| matches!(span.step.as_str(), "ready" | "reported");
    spans.sort_by(|one, other| is_summary(one).cmp(&is_summary(other)).then(one.start_ms.total_cmp(&other.start_ms)));
    let label = |span: &Span| span.container.as_ref().map_or(span.step.clone(), |name| format!("{} {name}", span.step));
    let width = spans.iter().map(|span| label(span).len()).max().unwrap_or(0).max("STEP".len());
    let total = spans.iter().map(|span| span.start_ms + span.duration_ms).fold(f64::EPSILON, f64::max);
    let columns = |milliseconds: f64| (milliseconds / total * BAR_WIDTH).round() as usize;
    let _ = writeln!(text, "{:<width$}  {:>10}  {:>10}", "STEP", "START", "TOOK");
    for span in spans {
        let bar = " ".repeat(columns(span.start_ms)) + &"█".repeat(columns(span.duration_ms).max(1));
        let _ =
            writeln!(text, "{:<width$}  {:>7.1} ms  {:>7.1} ms  {bar}", label(span), span.start_ms, span.duration_ms);
    }
    text
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_trace_ends_with_the_first_report_and_draws_to_scale() {
        let (mut timeline, metrics) = (Timeline::begin(&Pod::default()), Metrics::default());
        let at = |milliseconds| Instant::now() + Duration::from_millis(milliseconds);
        timeline.record("start", Some("main"), at(24), at(48), &metrics);
        timeline.record("sandbox", None, at(0), at(24), &metrics);
        tokio::time::advance(Duration::from_millis(48)).await;
        timeline.finish(Instant::now(), true, &metrics);
        timeline.record("start", Some("again"), at(0), at(1), &metrics);
        let drawn = waterfall(&timeline.trace);
        let rows: Vec<_> = drawn.lines().skip_while(|line| !line.starts_with("STEP")).skip(1).collect();
        let shape: Vec<_> =
            rows.iter().map(|row| (row.split("  ").next().unwrap(), row.matches('█').count())).collect();
        assert_eq!(shape, [("sandbox", 24), ("start main", 24), ("ready", 48), ("reported", 1)]);
    }
}
