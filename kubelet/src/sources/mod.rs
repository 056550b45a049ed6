//! What the kubelet follows besides the API's pods: static pod manifests, their mirror pods, and services.

pub(crate) mod manifests;
pub(crate) mod mirror;
pub(crate) mod services;
