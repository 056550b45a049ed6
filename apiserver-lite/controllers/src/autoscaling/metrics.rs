//! The five kinds of metric: where each is read, and how it shows in the status.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::autoscaling::v2::{
    ContainerResourceMetricSource, ContainerResourceMetricStatus, ExternalMetricSource, ExternalMetricStatus,
    MetricIdentifier, MetricSpec, MetricStatus, MetricTarget, MetricValueStatus, ObjectMetricSource,
    ObjectMetricStatus, PodsMetricSource, PodsMetricStatus, ResourceMetricSource, ResourceMetricStatus,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use keelson_conventions::{Quantity, Selector};
use serde_json::Value;

use super::replicas::{Estimate, Goal, Sample, Samples, Workload};
use super::{locate, unknown_kind};
use crate::plan::{Pass, Plan};
use crate::questions::{Unanswered, escape};

const RESOURCE_API: &str = "/apis/metrics.k8s.io/v1beta1";
const CUSTOM_GROUP: &str = "/apis/custom.metrics.k8s.io";
const EXTERNAL_API: &str = "/apis/external.metrics.k8s.io/v1beta1";

/// What one metric asks for.
pub(super) struct Proposal {
    pub replicas: i32,
    /// As events name it.
    pub metric: String,
    pub status: MetricStatus,
}

pub(super) struct Failure {
    pub reason: String,
    pub message: String,
}

/// Why a metric has no proposal.
enum Halt {
    Unanswered,
    Failed(String),
}

impl From<String> for Halt {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

pub(super) struct Inquiry<'a> {
    pub pass: &'a Pass<'a>,
    pub plan: &'a mut Plan,
    pub namespace: &'a str,
    /// Of the target's pods.
    pub selector: String,
    pub workload: Workload<'a>,
}

impl<'a> Inquiry<'a> {
    pub(super) fn propose(&mut self, metric: &MetricSpec) -> Result<Result<Proposal, Failure>, Unanswered> {
        let status = MetricStatus { type_: metric.type_.clone(), ..Default::default() };
        let proposed = match metric {
            MetricSpec { resource: Some(source), .. } => self.resource(source, status),
            MetricSpec { container_resource: Some(source), .. } => self.container_resource(source, status),
            MetricSpec { pods: Some(source), .. } => self.pods(source, status),
            MetricSpec { object: Some(source), .. } => self.object(source, status),
            MetricSpec { external: Some(source), .. } => self.external(source, status),
            _ => Err(Halt::Failed("the metric has no source".into())),
        };
        match proposed {
            Ok(proposal) => Ok(Ok(proposal)),
            Err(Halt::Failed(message)) => {
                Ok(Err(Failure { reason: format!("FailedGet{}Metric", metric.type_), message }))
            }
            Err(Halt::Unanswered) => Err(Unanswered),
        }
    }

    fn resource(&mut self, source: &ResourceMetricSource, status: MetricStatus) -> Result<Proposal, Halt> {
        let estimate = self.usage(&source.name, None, &source.target)?;
        let resource = Some(ResourceMetricStatus { name: source.name.clone(), current: averages(&estimate) });
        let metric = format!("{} resource{}", source.name, measure(&estimate));
        Ok(Proposal { replicas: estimate.replicas, metric, status: MetricStatus { resource, ..status } })
    }

    fn container_resource(
        &mut self,
        source: &ContainerResourceMetricSource,
        status: MetricStatus,
    ) -> Result<Proposal, Halt> {
        let ContainerResourceMetricSource { name, container, target } = source.clone();
        let estimate = self.usage(&name, Some(&container), &target)?;
        let metric = format!("{name} container resource{}", measure(&estimate));
        let container_resource = Some(ContainerResourceMetricStatus { name, container, current: averages(&estimate) });
        Ok(Proposal { replicas: estimate.replicas, metric, status: MetricStatus { container_resource, ..status } })
    }

    fn usage(&mut self, resource: &str, container: Option<&str>, target: &MetricTarget) -> Result<Estimate, Halt> {
        let utilization = target.average_utilization.map(|percent| Goal::Utilization { percent, resource, container });
        let goal = positive(&target.average_value).map(Goal::Value).or(utilization);
        let goal = goal.ok_or_else(|| lacks("averageValue or averageUtilization"))?;
        let path =
            format!("{RESOURCE_API}/namespaces/{}/pods?labelSelector={}", self.namespace, escape(&self.selector));
        let pods = self.items(path, resource)?.iter();
        let samples =
            pods.filter_map(|pod| Some((pod["metadata"]["name"].as_str()?, sample(pod, resource, container)?)));
        Ok(self.workload.per_pod(&samples.collect(), goal)?)
    }

    fn pods(
        &mut self,
        PodsMetricSource { metric, target }: &PodsMetricSource,
        status: MetricStatus,
    ) -> Result<Proposal, Halt> {
        let goal = Goal::Value(positive(&target.average_value).ok_or_else(|| lacks("averageValue"))?);
        let path = format!("{}&labelSelector={}", self.custom("pods/*", metric)?, escape(&self.selector));
        let samples = self.items(path, &metric.name)?.iter().filter_map(|item| {
            Some((item["describedObject"]["name"].as_str()?, Sample { value: milli(&item["value"])?, cpu_since: None }))
        });
        let estimate = self.workload.per_pod(&samples.collect::<Samples>(), goal)?;
        let pods = Some(PodsMetricStatus { metric: metric.clone(), current: averages(&estimate) });
        let metric = format!("pods metric {}", metric.name);
        Ok(Proposal { replicas: estimate.replicas, metric, status: MetricStatus { pods, ..status } })
    }

    fn object(&mut self, source: &ObjectMetricSource, status: MetricStatus) -> Result<Proposal, Halt> {
        let ObjectMetricSource { described_object, metric, target } = source.clone();
        let key = locate(self.pass.world, self.namespace, &described_object)
            .ok_or_else(|| unknown_kind(&described_object))?;
        let subject = match (&*key.kind.plural, &*key.kind.group) {
            // An autoscaler may see only its own namespace, whichever it names.
            ("namespaces", "") => "metrics".into(),
            (plural, "") => format!("{plural}/{}", escape(&key.name)),
            (plural, group) => format!("{plural}.{group}/{}", escape(&key.name)),
        };
        let path = self.custom(&subject, &metric)?;
        let (replicas, current) = self.total(path, &metric, &target)?;
        let name = format!("{} metric {}", described_object.kind, metric.name);
        let object = Some(ObjectMetricStatus { described_object, metric, current });
        Ok(Proposal { replicas, metric: name, status: MetricStatus { object, ..status } })
    }

    fn external(&mut self, source: &ExternalMetricSource, status: MetricStatus) -> Result<Proposal, Halt> {
        let ExternalMetricSource { metric, target } = source;
        let (name, series) = (escape(&metric.name), series(metric)?);
        let path = format!("{EXTERNAL_API}/namespaces/{}/{name}?labelSelector={series}", self.namespace);
        let (replicas, current) = self.total(path, metric, target)?;
        let external = Some(ExternalMetricStatus { metric: metric.clone(), current });
        Ok(Proposal {
            replicas,
            metric: format!("external metric {}", metric.name),
            status: MetricStatus { external, ..status },
        })
    }

    /// For a metric that is one figure for the whole workload: the sum of its series.
    fn total(
        &mut self,
        path: String,
        metric: &MetricIdentifier,
        target: &MetricTarget,
    ) -> Result<(i32, MetricValueStatus), Halt> {
        let mut values = self.items(path, &metric.name)?.iter().map(|item| milli(&item["value"]));
        let total = values.try_fold(0, |sum: i64, value| Some(sum.saturating_add(value?)));
        let total = total.ok_or_else(|| format!("a value of {} is not a quantity", metric.name))?;
        if let Some(share) = positive(&target.average_value) {
            let estimate = self.workload.for_total(total, share);
            return Ok((estimate.replicas, averages(&estimate)));
        }
        let replicas =
            self.workload.for_value(total, positive(&target.value).ok_or_else(|| lacks("value or averageValue"))?)?;
        Ok((replicas, MetricValueStatus { value: Some(Quantity::from_milli(total).into()), ..Default::default() }))
    }

    /// The path of a custom metric, in whichever version its adapter prefers: what is read here is alike in all.
    fn custom(&mut self, subject: &str, metric: &MetricIdentifier) -> Result<String, Halt> {
        let version =
            self.ask(CUSTOM_GROUP.into(), &metric.name)?["preferredVersion"]["version"].as_str().unwrap_or("v1beta2");
        let (version, name, series) = (escape(version), escape(&metric.name), series(metric)?);
        Ok(format!(
            "{CUSTOM_GROUP}/{version}/namespaces/{}/{subject}/{name}?metricLabelSelector={series}",
            self.namespace
        ))
    }

    fn items(&mut self, path: String, metric: &str) -> Result<&'a [Value], Halt> {
        let items = self.ask(path, metric)?["items"].as_array().filter(|items| !items.is_empty());
        Ok(items.ok_or_else(|| format!("no metrics returned for {metric}"))?)
    }

    fn ask(&mut self, path: String, metric: &str) -> Result<&'a Value, Halt> {
        let group = path.split('/').nth(2).unwrap_or_default().to_owned();
        let answer = self.pass.ask(self.plan, path).map_err(|Unanswered| Halt::Unanswered)?;
        Ok(answer.map_err(|cause| format!("unable to get {metric} from {group}: {cause}"))?)
    }
}

fn lacks(fields: &str) -> String {
    format!("the metric's target has no {fields}")
}

fn positive(quantity: &Option<ApiQuantity>) -> Option<i64> {
    Some(Quantity::try_from(quantity.as_ref()?).ok()?.milli_value()).filter(|milli| *milli > 0)
}

fn milli(value: &Value) -> Option<i64> {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    Some(text.parse::<Quantity>().ok()?.milli_value())
}

/// The selector among a metric's series, ready for a query.
fn series(metric: &MetricIdentifier) -> Result<String, String> {
    let selector = metric.selector.as_ref().map(Selector::try_from).transpose().map_err(|error| error.to_string())?;
    Ok(selector.map(|selector| escape(&selector.to_string())).unwrap_or_default())
}

/// What a PodMetrics says of a resource. `None` if it leaves out a container that matters.
fn sample(pod: &Value, resource: &str, container: Option<&str>) -> Option<Sample> {
    let containers = pod["containers"].as_array()?.iter().filter(|it| container.is_none_or(|name| it["name"] == name));
    let amounts: Vec<_> = containers.map(|it| milli(&it["usage"][resource])).collect::<Option<_>>()?;
    let (time, window): (Timestamp, SignedDuration) =
        (pod["timestamp"].as_str()?.parse().ok()?, pod["window"].as_str()?.parse().ok()?);
    let cpu_since = time.checked_sub(window).ok().filter(|_| resource == "cpu");
    Some(Sample { value: amounts.into_iter().reduce(i64::saturating_add)?, cpu_since })
}

fn averages(estimate: &Estimate) -> MetricValueStatus {
    let average_value = Some(Quantity::from_milli(estimate.average).into());
    MetricValueStatus { average_value, average_utilization: estimate.utilization, value: None }
}

fn measure(estimate: &Estimate) -> &'static str {
    if estimate.utilization.is_some() { " utilization (percentage of request)" } else { "" }
}
