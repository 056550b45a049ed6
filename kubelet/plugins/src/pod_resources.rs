//! The pod resources API, by which monitoring agents and network plugins learn who holds which device and CPU.

use std::collections::BTreeSet;
use std::future::ready;
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::error::Result;
use crate::ledger::{Book, Holding, Seat};
use crate::rpc::{self, Call, Status};
use crate::wire::devices::{Device, HEALTHY};
use crate::wire::pod_resources::{
    Allocatable, ContainerResources, Get, GetAllocatableResources, List, OnePod, PodList, PodResources, ResourceDevices,
};
use crate::{Plugins, files};

/// Older monitoring agents know only this. Its messages are those of `v1` with fewer fields.
const OLD_LIST: &str = "/v1alpha1.PodResourcesLister/List";

pub(crate) fn serve(folder: &Path, plugins: Plugins) -> Result<impl Future<Output = ()> + use<>> {
    Ok(rpc::serve(files::listen_in(folder)?, move |method, request| {
        let pods = plugins.active_pods();
        plugins.ledger().read(|book| match method {
            List::METHOD | OLD_LIST => rpc::answer(request, |_: List| {
                ready(Ok(PodList { pods: pods.iter().map(|pod| of_pod(book, pod)).collect() }))
            }),
            Get::METHOD => rpc::answer(request, |Get { pod_name, pod_namespace }: Get| {
                let found = pods
                    .iter()
                    .find(|pod| pod.name_any() == pod_name && pod.namespace().as_ref() == Some(&pod_namespace));
                let absent = || Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found"));
                ready(found.map(|pod| OnePod { pod: Some(of_pod(book, pod)) }).ok_or_else(absent))
            }),
            GetAllocatableResources::METHOD => rpc::answer(request, |_: GetAllocatableResources| {
                ready(Ok(Allocatable { devices: healthy(book), cpu_ids: ids(&plugins.assignable_cpus()) }))
            }),
            other => rpc::unknown(other),
        })
    }))
}

fn of_pod(book: &Book, pod: &Pod) -> PodResources {
    let containers = Seat::all(pod).filter(|(_, lasts)| *lasts).map(|(seat, _)| {
        let holding = book.holding(seat);
        ContainerResources {
            name: seat.container.name.clone(),
            devices: holding.map(|holding| held(book, holding)).unwrap_or_default(),
            cpu_ids: holding.map(|holding| ids(&holding.cpus.0)).unwrap_or_default(),
        }
    });
    PodResources {
        name: pod.name_any(),
        namespace: pod.namespace().unwrap_or_default(),
        containers: containers.collect(),
    }
}

fn held(book: &Book, holding: &Holding) -> Vec<ResourceDevices> {
    let ids = holding.devices.iter().flat_map(|(resource, grant)| grant.ids.iter().map(move |id| (resource, id)));
    let listed = |resource: &str, id: &str| book.devices.get(resource)?.iter().find(|device| device.id == id);
    ids.map(|(resource, id)| entry(resource, id, listed(resource, id))).collect()
}

fn healthy(book: &Book) -> Vec<ResourceDevices> {
    let all = book.devices.iter().flat_map(|(resource, devices)| devices.iter().map(move |device| (resource, device)));
    all.filter(|(_, it)| it.health == HEALTHY).map(|(resource, it)| entry(resource, &it.id, Some(it))).collect()
}

/// Each device has an entry of its own, because each has a topology of its own.
fn entry(resource: &str, id: &str, listed: Option<&Device>) -> ResourceDevices {
    let topology = listed.and_then(|device| device.topology.clone());
    ResourceDevices { resource_name: resource.into(), device_ids: vec![id.into()], topology }
}

fn ids(cpus: &BTreeSet<u32>) -> Vec<i64> {
    cpus.iter().copied().map(i64::from).collect()
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use serde_json::json;

    use super::*;
    use crate::rpc::Peer;
    use crate::testing::{Node, PATIENCE, RESOURCE, pod};

    #[derive(Message)]
    struct OldList {}

    /// Leaves each pod as it came, so that the test can spell out the old field numbers.
    #[derive(Message)]
    struct OldPodList {
        #[prost(bytes = "vec", repeated, tag = "1")]
        pods: Vec<Vec<u8>>,
    }

    impl Call for OldList {
        const METHOD: &'static str = "/v1alpha1.PodResourcesLister/List";
        type Answer = OldPodList;
    }

    fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
        [&[number << 3 | 2, content.as_ref().len() as u8], content.as_ref()].concat()
    }

    #[tokio::test]
    async fn an_agent_that_knows_only_v1alpha1_learns_who_holds_which_device() {
        let book = json!({"pods": {"u": {"app": {"devices": {RESOURCE: {"ids": ["x"]}}}}}});
        let node = Node::start(book, &[pod(&[("init", 0)], &[("app", 1)])]);
        let kubelet = Peer::new(&node.root.path().join("pod-resources/kubelet.sock"), PATIENCE).unwrap();
        let devices = [field(1, RESOURCE), field(2, "x")].concat();
        let container = [field(1, "app"), field(2, devices)].concat();
        let expected = [field(1, "p"), field(2, "ns"), field(3, container)].concat();
        assert_eq!(kubelet.call(OldList {}).await.unwrap().pods, [expected]);
    }
}
