//! The messages of the plugin protocols, with the fields that the kubelet uses. A request is named for its method.

/// Declares which service each request goes to, and what answers it.
macro_rules! service {
    ($name:literal: $($request:ident -> $answer:ty),+ $(,)?) => {
        $(impl crate::rpc::Call for $request {
            const METHOD: &'static str = concat!("/", $name, "/", stringify!($request));
            type Answer = $answer;
        })+
    };
}

pub mod csi;
pub mod devices;
pub mod pod_resources;
pub mod registration;
