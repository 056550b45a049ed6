//! From a pod's spec to the configurations that the runtime takes. Everything here is pure: the steps in
//! [`crate::pod`] gather the inputs and write the files.

pub(crate) mod container;
pub(crate) mod dns;
pub(crate) mod env;
pub(crate) mod layout;
pub(crate) mod sandbox;
mod security;

use std::collections::HashMap;

use keelson_cri::labels;

pub(crate) use self::security::needs_apparmor;
use crate::pod::Spec;

/// The image as the spec named it. The runtime only remembers what that name resolved to.
pub(crate) const IMAGE_ANNOTATION: &str = "keelson.dev/image";
/// Lets a container be stopped gracefully after its pod is gone from the API.
pub(crate) const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";

fn pod_labels(spec: &Spec) -> HashMap<String, String> {
    [(labels::POD_NAME, spec.name()), (labels::POD_NAMESPACE, spec.namespace()), (labels::POD_UID, spec.uid())]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}
