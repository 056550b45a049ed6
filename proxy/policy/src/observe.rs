//! Watches, reduced to inputs for the model as they arrive, so that no whole object is kept.

use futures::StreamExt;
use futures::stream::{BoxStream, select_all};
use k8s_openapi::api::core::v1 as core;
use keelson_client::{Update, follow};
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use crate::model::Input;
use crate::pod::Pod;
use crate::policy::Policy;

/// Each item is all that has come since the last.
pub(crate) type Inputs = BoxStream<'static, Vec<Input>>;

/// Bounds a batch, so that inputs which never pause cannot starve the kernel.
const LARGEST_BATCH: usize = 1024;

/// Nothing comes before the first full list.
pub(crate) fn policies(client: &Client) -> Inputs {
    let updates = follow(Api::all(client.clone()), Config::default(), |policy| Some(Policy::parse(&policy)));
    updates.map(Input::Policies).ready_chunks(LARGEST_BATCH).boxed()
}

/// The pods, the namespaces and this node's ranges. The first item has the full list of each.
pub(crate) fn cluster(client: &Client, node_name: &str) -> Inputs {
    let ranges = |node: core::Node| {
        let spec = node.spec.as_ref()?;
        let listed = spec.pod_cidrs.iter().flatten().chain(&spec.pod_cidr);
        Some(Vec::from_iter(listed.filter_map(|range| range.parse().ok()).map(|range: ipnet::IpNet| range.trunc())))
    };
    let own_node =
        follow(Api::all(client.clone()), Config::default().fields(&format!("metadata.name={node_name}")), ranges);
    let own_ranges = own_node.map(|update| match update {
        Update::All(nodes) => Input::Ranges(nodes.into_values().next().unwrap_or_default()),
        Update::One(_, ranges) => Input::Ranges(ranges.unwrap_or_default()),
    });
    let labels = |namespace: core::Namespace| Some(namespace.metadata.labels.unwrap_or_default());
    let watches = [
        follow(Api::all(client.clone()), Config::default(), |pod| Pod::parse(&pod)).map(Input::Pods).boxed(),
        follow(Api::all(client.clone()), Config::default(), labels).map(Input::Namespaces).boxed(),
        own_ranges.boxed(),
    ];
    let listed = futures::future::join_all(watches.map(StreamExt::into_future));
    let lists_then_changes = |listed: Vec<(Option<Input>, BoxStream<'static, Input>)>| {
        let (lists, watches): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
        let lists = Vec::from_iter(lists.into_iter().flatten());
        futures::stream::iter([lists]).chain(select_all(watches).ready_chunks(LARGEST_BATCH))
    };
    futures::stream::once(listed).flat_map(lists_then_changes).boxed()
}
