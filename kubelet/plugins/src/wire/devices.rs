//! The device plugin API. The messages that can be serialized are also part of the stored assignments.

use std::collections::BTreeMap;

use prost::Message;
use serde::{Deserialize, Serialize};

pub const VERSION: &str = "v1beta1";
pub const HEALTHY: &str = "Healthy";
pub const UNHEALTHY: &str = "Unhealthy";

service!("v1beta1.Registration": Register -> ());

service! {
    "v1beta1.DevicePlugin":
    GetDevicePluginOptions -> Options,
    ListAndWatch -> DeviceList,
    GetPreferredAllocation -> Preferences,
    Allocate -> Allocations,
    PreStartContainer -> (),
}

#[derive(Clone, Message)]
pub struct Register {
    #[prost(string, tag = "1")]
    pub version: String,
    /// The name of the plugin's socket, which lies beside the kubelet's.
    #[prost(string, tag = "2")]
    pub endpoint: String,
    #[prost(string, tag = "3")]
    pub resource_name: String,
}

#[derive(Clone, Message)]
pub struct GetDevicePluginOptions {}

#[derive(Clone, Message)]
pub struct Options {
    #[prost(bool, tag = "1")]
    pub pre_start_required: bool,
    #[prost(bool, tag = "2")]
    pub get_preferred_allocation_available: bool,
}

#[derive(Clone, Message)]
pub struct ListAndWatch {}

#[derive(Clone, Message)]
pub struct DeviceList {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
}

#[derive(Clone, PartialEq, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub health: String,
    #[prost(message, optional, tag = "3")]
    pub topology: Option<Topology>,
}

#[derive(Clone, PartialEq, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Topology {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<NumaNode>,
}

#[derive(Clone, PartialEq, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NumaNode {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Clone, Message)]
pub struct GetPreferredAllocation {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Choice>,
}

#[derive(Clone, Message)]
pub struct Choice {
    #[prost(string, repeated, tag = "1")]
    pub available: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub must_include: Vec<String>,
    #[prost(int32, tag = "3")]
    pub size: i32,
}

#[derive(Clone, Message)]
pub struct Preferences {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<DeviceIds>,
}

#[derive(Clone, Message)]
pub struct DeviceIds {
    #[prost(string, repeated, tag = "1")]
    pub ids: Vec<String>,
}

#[derive(Clone, Message)]
pub struct Allocate {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<DeviceIds>,
}

#[derive(Clone, Message)]
pub struct Allocations {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Access>,
}

/// What a container needs in order to use its devices.
#[derive(Clone, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    #[prost(btree_map = "string, string", tag = "1")]
    pub envs: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "3")]
    pub devices: Vec<DeviceNode>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Clone, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(bool, tag = "3")]
    pub read_only: bool,
}

#[derive(Clone, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceNode {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

#[derive(Clone, Message, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct PreStartContainer {
    #[prost(string, repeated, tag = "1")]
    pub ids: Vec<String>,
}
