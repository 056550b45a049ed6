//! A survey of everything on the node: the net under the event stream, and the way to pods that nobody wants.

use std::collections::BTreeMap;
use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_cri::{labels, v1};

use crate::kubelet::Kubelet;
use crate::runtime_config::GRACE_ANNOTATION;

#[derive(Default)]
pub(crate) struct Survey {
    sandboxes: Vec<v1::PodSandbox>,
    containers: Vec<v1::Container>,
    /// The pods that have a folder, a cgroup, or devices or CPUs of their own.
    leftovers: Vec<String>,
}

impl Survey {
    pub(crate) async fn take(kubelet: &Kubelet) -> anyhow::Result<Self> {
        let sandboxes = kubelet.runtime.list_pod_sandboxes(Default::default()).await?;
        let containers = kubelet.runtime.list_containers(Default::default()).await?;
        let mut leftovers = kubelet.volumes.pod_uids().await?;
        leftovers.extend(kubelet.node.pod_cgroup_uids().await?);
        leftovers.extend(kubelet.plugins.pod_uids());
        Ok(Self { sandboxes, containers, leftovers })
    }

    /// The id and the pod's uid of each sandbox and container that has not ended.
    pub(crate) fn alive(&self) -> impl Iterator<Item = (&str, &str)> {
        let sandboxes = self.sandboxes.iter().filter(|it| it.state() == v1::PodSandboxState::SandboxReady);
        let containers = self.containers.iter().filter(|it| it.state() != v1::ContainerState::ContainerExited);
        let labelled = sandboxes.map(|it| (&it.id, &it.labels)).chain(containers.map(|it| (&it.id, &it.labels)));
        labelled.filter_map(|(id, labels)| Some((id.as_str(), pod_uid(labels)?)))
    }

    /// Rebuilds enough of each unknown pod for the planner to stop it gracefully and remove it.
    pub(crate) fn strays(&self, is_known: impl Fn(&str) -> bool) -> Vec<Pod> {
        let mut strays = BTreeMap::<&str, Pod>::new();
        let unknown = |labels| pod_uid(labels).filter(|uid| !is_known(uid));
        for sandbox in &self.sandboxes {
            let Some(uid) = unknown(&sandbox.labels) else { continue };
            let pod = strays.entry(uid).or_insert_with(|| skeleton(uid, &sandbox.labels));
            pod.metadata.annotations = Some(sandbox.annotations.clone().into_iter().collect());
        }
        for container in &self.containers {
            let Some(uid) = unknown(&container.labels) else { continue };
            let spec =
                strays.entry(uid).or_insert_with(|| skeleton(uid, &container.labels)).spec.get_or_insert_default();
            let name = container.metadata.clone().unwrap_or_default().name;
            spec.termination_grace_period_seconds =
                container.annotations.get(GRACE_ANNOTATION).and_then(|it| it.parse().ok());
            if spec.containers.iter().all(|known| known.name != name) {
                spec.containers.push(Container { name, ..Container::default() });
            }
        }
        for uid in self.leftovers.iter().filter(|uid| !is_known(uid)) {
            strays.entry(uid).or_insert_with(|| skeleton(uid, &HashMap::new()));
        }
        strays.into_values().collect()
    }
}

/// The uid and the names become parts of paths that are deleted, so a label that could lead elsewhere counts as absent.
fn label<'a>(labels: &'a HashMap<String, String>, key: &str) -> Option<&'a str> {
    labels.get(key).map(String::as_str).filter(|value| value.starts_with(char::is_alphanumeric) && !value.contains('/'))
}

fn pod_uid(labels: &HashMap<String, String>) -> Option<&str> {
    label(labels, labels::POD_UID)
}

fn skeleton(uid: &str, of: &HashMap<String, String>) -> Pod {
    let metadata = ObjectMeta {
        uid: Some(uid.into()),
        name: label(of, labels::POD_NAME).map(str::to_owned),
        namespace: label(of, labels::POD_NAMESPACE).map(str::to_owned),
        ..ObjectMeta::default()
    };
    Pod { metadata, spec: Some(PodSpec::default()), status: None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::{pod_spec, uid};

    fn container(uid: &str, name: &str) -> v1::Container {
        v1::Container {
            labels: [(labels::POD_UID.into(), uid.into())].into(),
            annotations: [(GRACE_ANNOTATION.into(), "7".into())].into(),
            metadata: Some(v1::ContainerMetadata { name: name.into(), attempt: 0 }),
            ..Default::default()
        }
    }

    #[test]
    fn unknown_pods_are_rebuilt_from_whatever_is_left_of_them() {
        let containers = [("gone", "a"), ("gone", "a"), ("gone", "b"), ("known", "a"), ("../up", "a")];
        let survey = Survey {
            containers: containers.map(|(uid, name)| container(uid, name)).into(),
            leftovers: vec!["known".into(), "folder".into(), "gone".into()],
            ..Survey::default()
        };
        let strays = survey.strays(|uid| uid == "known");
        assert_eq!(strays.iter().map(uid).collect::<Vec<_>>(), ["folder", "gone"]);
        let gone = pod_spec(&strays[1]);
        assert_eq!((gone.containers.len(), gone.termination_grace_period_seconds), (2, Some(7)));
    }

    /// The fixture is what release 0.1.0 left for one running pod.
    #[test]
    fn a_pod_in_the_first_format_is_found_with_its_files() {
        let state: serde_json::Value = serde_json::from_str(include_str!("state-v1.json")).unwrap();
        let map = |kind: &str, field: &str| serde_json::from_value(state[kind][field].clone()).unwrap();
        let (labels, annotations) = (map("sandbox", "labels"), map("sandbox", "annotations"));
        let sandboxes = vec![v1::PodSandbox { labels, annotations, ..Default::default() }];
        let (labels, annotations) = (map("container", "labels"), map("container", "annotations"));
        let containers = vec![v1::Container { labels, annotations, ..container("", "web") }];
        assert!(containers[0].annotations.contains_key(crate::runtime_config::IMAGE_ANNOTATION));

        let found = Survey { sandboxes, containers, ..Survey::default() }.strays(|_| false).remove(0);
        assert_eq!(pod_spec(&found).termination_grace_period_seconds, Some(1));
        let folder = std::path::Path::new("/var/lib/kubelet/pods").join(uid(&found));
        let spec = crate::pod::Spec::new(found.into());
        let layout = crate::runtime_config::layout::Layout::new(&spec, folder, "/var/log/pods".as_ref());
        let link = layout.log_link("web", state["container"]["id"].as_str().unwrap()).unwrap();
        let files = [layout.termination_log("web", 0), layout.hosts(), link, layout.log("web", 0)];
        assert_eq!(serde_json::json!(files), state["files"]);
    }
}
