//! Static pods: read from a folder of manifests, and read again when it changes.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Pod, Toleration};
use keelson_conventions::{Resources, names};
use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::mirror::full_name;
use crate::document;
use crate::file_watch::FileWatch;
use crate::kubelet::Kubelet;
use crate::pod::{annotation, pod_spec, uid};
use crate::resize::containers_mut;

pub(crate) const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
const HASH_ANNOTATION: &str = "kubernetes.io/config.hash";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StaticPods {
    pub pods: Vec<Arc<Pod>>,
    /// Whether the folder has been looked at.
    pub read: bool,
    /// Whether these are all: no file is broken whose pod, which may be running, is unknown.
    pub complete: bool,
}

impl StaticPods {
    pub(crate) fn has(&self, wanted: &str) -> bool {
        self.pods.iter().any(|pod| uid(pod) == wanted)
    }
}

/// A pod from the API cannot pose as a static one, because it always has a resource version.
pub(crate) fn is_static(pod: &Pod) -> bool {
    pod.metadata.resource_version.is_none() && annotation(pod, SOURCE_ANNOTATION) == Some("file")
}

/// Yields the static pods at once, and again after each change.
pub(crate) fn follow(kubelet: &Kubelet) -> BoxStream<'static, StaticPods> {
    let node_name = kubelet.node_name.clone();
    let folder = Folder { path: PathBuf::new(), node_name, files: BTreeMap::new(), complaints: HashSet::new() };
    let start = (folder, StaticPods::default(), FileWatch::default(), kubelet.config.subscribe());
    let changes = stream::unfold(start, move |(mut folder, last, mut watch, mut configs)| async move {
        loop {
            if last.read {
                let period = configs.borrow().file_check_frequency.0;
                tokio::select! {
                    () = watch.changed(period), if !folder.path.as_os_str().is_empty() => {}
                    changed = configs.changed() => changed.ok()?,
                }
            }
            folder.path.clone_from(&configs.borrow_and_update().static_pod_path);
            watch = FileWatch::new([folder.path.as_path()]);
            let pods;
            (pods, folder) = tokio::task::spawn_blocking(move || (folder.read(), folder)).await.ok()?;
            if pods != last {
                return Some((pods.clone(), (folder, pods, watch, configs)));
            }
        }
    });
    changes.fuse().boxed()
}

struct Folder {
    path: PathBuf,
    node_name: String,
    /// The last good content of each file, if it has had any.
    files: BTreeMap<PathBuf, Option<Vec<Arc<Pod>>>>,
    /// What the last reading logged, so that the next does not repeat it.
    complaints: HashSet<String>,
}

impl Folder {
    fn read(&mut self) -> StaticPods {
        let mut complaints = HashSet::new();
        let listed = list(&self.path);
        match &listed {
            Ok(paths) => self.files.retain(|path, _| paths.contains(path)),
            Err(error) => drop(complaints.insert(format!("{}: {error}", self.path.display()))),
        }
        for path in listed.iter().flatten() {
            let known = self.files.entry(path.clone()).or_default();
            match document::read(path).and_then(|text| parse(&text, &self.node_name)) {
                Ok(pods) => *known = Some(pods),
                Err(error) => drop(complaints.insert(format!("{}: {error}", path.display()))),
            }
        }
        let mut pods: Vec<Arc<Pod>> = Vec::new();
        for (path, pod) in self.files.iter().flat_map(|(path, pods)| pods.iter().flatten().map(move |pod| (path, pod)))
        {
            if pods.iter().any(|other| full_name(other) == full_name(pod)) {
                complaints.insert(format!(
                    "{}: an earlier manifest already has the pod {}",
                    path.display(),
                    full_name(pod).1
                ));
            } else {
                pods.push(pod.clone());
            }
        }
        for complaint in complaints.difference(&self.complaints) {
            tracing::error!("ignoring the static pod manifest {complaint}");
        }
        self.complaints = complaints;
        StaticPods { pods, read: true, complete: listed.is_ok() && self.files.values().all(Option::is_some) }
    }
}

/// The files in a folder but the hidden ones, or the one file that `path` is.
fn list(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    match fs::read_dir(path) {
        Ok(entries) => {
            let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
            paths.retain(|path| {
                path.is_file() && !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            });
            Ok(paths)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(vec![path.into()]),
        Err(error) => Err(error),
    }
}

fn parse(bytes: &[u8], node_name: &str) -> Result<Vec<Arc<Pod>>, String> {
    let documents = keelson_conventions::decode_documents(bytes).map_err(|error| error.to_string())?;
    if documents.is_empty() {
        return Err("it holds no pod".into());
    }
    let text = String::from_utf8_lossy(bytes);
    let pods = documents.into_iter().map(|document| {
        if document["kind"] != "Pod" || document["apiVersion"] != "v1" {
            return Err("expected apiVersion v1 and kind Pod".into());
        }
        if document["metadata"]["name"].is_null() {
            return Err("metadata.name: it is required".into());
        }
        if let Some(field) = api_reference(&document["spec"]) {
            return Err(format!("a static pod cannot refer to objects in the API, as {field} does"));
        }
        // Layout and comments are no part of the uid, so changing them restarts nothing.
        let hash = digest(&SHA256, format!("{node_name} {document}").as_bytes());
        let parsed = document::parse::<Pod>(document, &text)?;
        if let Some(field) = parsed.unknown.first() {
            return Err(format!("unknown field {field}"));
        }
        let pod = bind(parsed.value, hex::encode(hash.as_ref().get(..16).unwrap_or_default()), node_name);
        validate(&pod).map(|()| Arc::new(pod))
    });
    pods.collect()
}

fn api_reference(value: &Value) -> Option<&str> {
    const FIELDS: [&str; 11] = [
        "serviceAccountName",
        "imagePullSecrets",
        "configMap",
        "configMapRef",
        "configMapKeyRef",
        "secret",
        "secretRef",
        "secretKeyRef",
        "serviceAccountToken",
        "persistentVolumeClaim",
        "ephemeral",
    ];
    match value {
        Value::Array(items) => items.iter().find_map(api_reference),
        Value::Object(fields) => fields.iter().filter(|(key, _)| *key != "nodeSelector").find_map(|(key, value)| {
            if FIELDS.contains(&key.as_str()) && !value.is_null() { Some(key.as_str()) } else { api_reference(value) }
        }),
        _ => None,
    }
}

/// Makes the pod this node's, and fills in the defaults that the rest of the kubelet does not assume.
fn bind(mut pod: Pod, uid: String, node_name: &str) -> Pod {
    let metadata = std::mem::take(&mut pod.metadata);
    let own = [(SOURCE_ANNOTATION.into(), "file".into()), (HASH_ANNOTATION.into(), uid.clone())];
    pod.metadata.name = Some(format!("{}-{node_name}", metadata.name.unwrap_or_default()));
    pod.metadata.namespace = metadata.namespace.filter(|name| !name.is_empty()).or(Some("default".into()));
    pod.metadata.labels = metadata.labels;
    pod.metadata.annotations = Some(metadata.annotations.into_iter().flatten().chain(own).collect());
    pod.metadata.uid = Some(uid);
    pod.status = None;
    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(node_name.into());
    let stays =
        Toleration { operator: Some("Exists".into()), effect: Some("NoExecute".into()), ..Toleration::default() };
    spec.tolerations.get_or_insert_default().push(stays);
    let host_network = spec.host_network == Some(true);
    for container in containers_mut(&mut pod) {
        if let Some(resources) = container.resources.as_mut().filter(|resources| resources.limits.is_some()) {
            let requests = resources.requests.take().into_iter().flatten();
            resources.requests = Some(resources.limits.clone().into_iter().flatten().chain(requests).collect());
        }
        for port in container.ports.iter_mut().flatten().filter(|_| host_network) {
            port.host_port.get_or_insert(port.container_port);
        }
    }
    pod
}

/// No API server has checked this pod, and its names become paths.
fn validate(pod: &Pod) -> Result<(), String> {
    let check = |field: &str, value: &str, check: names::Check| {
        check(value).first().map_or(Ok(()), |why| Err(format!("{field}: invalid value {value:?}: {why}")))
    };
    let (spec, (namespace, name)) = (pod_spec(pod), full_name(pod));
    check("metadata.name", name, names::dns_subdomain)?;
    check("metadata.namespace", namespace, names::dns_label)?;
    if spec.containers.is_empty() {
        return Err("spec.containers: at least one is required".into());
    }
    if !matches!(spec.restart_policy.as_deref(), None | Some("Always" | "OnFailure" | "Never")) {
        return Err("spec.restartPolicy: expected Always, OnFailure or Never".into());
    }
    for (field, value) in [("spec.hostname", &spec.hostname), ("spec.subdomain", &spec.subdomain)] {
        value.iter().try_for_each(|value| check(field, value, names::dns_label))?;
    }
    spec.volumes.iter().flatten().try_for_each(|volume| check("spec.volumes.name", &volume.name, names::dns_label))?;
    if spec.ephemeral_containers.as_ref().is_some_and(|containers| !containers.is_empty()) {
        return Err("spec.ephemeralContainers: a static pod cannot have any".into());
    }
    let mut seen = HashSet::new();
    for container in spec.init_containers.iter().flatten().chain(&spec.containers) {
        check("spec.containers.name", &container.name, names::dns_label)?;
        if !seen.insert(&container.name) {
            return Err(format!("spec.containers.name: duplicate value {:?}", container.name));
        }
        let mut lists = container.resources.iter().flat_map(|it| it.requests.iter().chain(&it.limits));
        if lists.any(|list| Resources::from_api(Some(list)).len() != list.len()) {
            return Err(format!("the resources of container {} hold a malformed quantity", container.name));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEB: &str =
        "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  containers:\n  - name: main\n    image: a\n";

    fn folder(path: &Path) -> Folder {
        Folder { path: path.into(), node_name: "node".into(), files: BTreeMap::new(), complaints: HashSet::new() }
    }

    #[test]
    fn only_a_change_of_meaning_makes_a_new_pod() {
        let uid_of = |text: &str| uid(&parse(text.as_bytes(), "node").unwrap()[0]).to_owned();
        assert_eq!(uid_of(WEB), uid_of(&format!("\u{feff}# note\n{WEB}").replace('\n', "\r\n")));
        assert_ne!(uid_of(WEB), uid_of(&WEB.replace("image: a", "image: b")));
        let pod = &parse(WEB.as_bytes(), "node").unwrap()[0];
        assert!(is_static(pod) && full_name(pod) == ("default", "web-node"));
        let mut from_api = Pod::clone(pod);
        from_api.metadata.resource_version = Some("1".into());
        assert!(!is_static(&from_api));
    }

    #[test]
    fn a_fault_is_named_with_its_place() {
        for (addition, expected) in [
            ("    ports: 80\n", "line 8: spec.containers.0.ports: "),
            ("    imagee: b\n", "unknown field spec.containers.0.imagee"),
            ("    envFrom: [{secretRef: {name: s}}]\n", "as secretRef does"),
            ("    resources: {limits: {cpu: lots}}\n", "malformed quantity"),
            ("  - name: ../up\n", "invalid value \"../up\""),
            ("  - name: main\n", "duplicate value"),
            ("    args: [open\n", "line "),
        ] {
            let error = parse(format!("{WEB}{addition}").as_bytes(), "node").unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        let nameless = parse(WEB.replace("name: web", "name: ").as_bytes(), "node");
        assert_eq!(nameless.unwrap_err(), "metadata.name: it is required");
    }

    #[test]
    fn a_broken_manifest_keeps_its_pod_and_a_removed_one_does_not() {
        let scratch = tempfile::tempdir().unwrap();
        let (file, mut folder) = (scratch.path().join("web.yaml"), folder(scratch.path()));
        fs::write(&file, WEB).unwrap();
        fs::write(scratch.path().join(".web.yaml.swp"), "junk").unwrap();
        let good = folder.read();
        assert!(good.complete && good.pods.len() == 1);
        fs::write(&file, "spec: [").unwrap();
        assert_eq!(folder.read(), good);
        assert!(!self::folder(scratch.path()).read().complete, "after a restart, the file's pod may still be running");
        fs::remove_file(&file).unwrap();
        assert!(folder.read().pods.is_empty());
    }
}
