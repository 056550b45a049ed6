//! What a socket in `plugins_registry` speaks.

use prost::Message;

service!("pluginregistration.Registration": GetInfo -> PluginInfo, NotifyRegistrationStatus -> ());

#[derive(Message)]
pub struct GetInfo {}

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// The plugin's own socket. Empty if it is the one that was asked.
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct NotifyRegistrationStatus {
    #[prost(bool, tag = "1")]
    pub plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}
