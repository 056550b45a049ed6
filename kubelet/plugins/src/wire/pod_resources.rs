//! The pod resources API, version 1.

use prost::Message;

use super::devices::Topology;

service!("v1.PodResourcesLister": List -> PodList, Get -> OnePod, GetAllocatableResources -> Allocatable);

#[derive(Clone, Message)]
pub struct List {}

#[derive(Clone, Message)]
pub struct PodList {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodResources>,
}

#[derive(Clone, Message)]
pub struct Get {
    #[prost(string, tag = "1")]
    pub pod_name: String,
    #[prost(string, tag = "2")]
    pub pod_namespace: String,
}

#[derive(Clone, Message)]
pub struct OnePod {
    #[prost(message, optional, tag = "1")]
    pub pod: Option<PodResources>,
}

#[derive(Clone, Message)]
pub struct GetAllocatableResources {}

#[derive(Clone, Message)]
pub struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<ResourceDevices>,
    #[prost(int64, repeated, tag = "2")]
    pub cpu_ids: Vec<i64>,
}

#[derive(Clone, Message)]
pub struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

#[derive(Clone, Message)]
pub struct ContainerResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<ResourceDevices>,
    #[prost(int64, repeated, tag = "3")]
    pub cpu_ids: Vec<i64>,
}

#[derive(Clone, Message)]
pub struct ResourceDevices {
    #[prost(string, tag = "1")]
    pub resource_name: String,
    #[prost(string, repeated, tag = "2")]
    pub device_ids: Vec<String>,
    #[prost(message, optional, tag = "3")]
    pub topology: Option<Topology>,
}
