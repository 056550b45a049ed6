//! What is kept on disk of one pod's use of a volume, and where the volume's paths are.
//!
//! The paths, the file's name and its first keys are upstream's, because drivers rely on them. They also expect every
//! value to be a string.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::Key;
use crate::error::{At, Error, Result};
use crate::layout::{VOLUMES, create_dirs};

const PLUGIN: &str = "kubernetes.io~csi";
const FILE: &str = "vol_data.json";
const VERSION: &str = "1";

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Record {
    #[serde(skip)]
    pub pod_uid: String,
    /// That of the PersistentVolume, or that of an inline volume in its pod.
    #[serde(rename = "specVolID")]
    pub name: String,
    #[serde(rename = "driverName")]
    pub driver: String,
    #[serde(rename = "volumeHandle")]
    pub handle: String,
    #[serde(rename = "volumeLifecycleMode")]
    pub lifecycle: Lifecycle,
    /// The name of the VolumeAttachment. Empty if the driver needs none.
    #[serde(rename = "attachmentID")]
    pub attachment: String,
    #[serde(rename = "volumeMode")]
    pub form: Form,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Lifecycle {
    #[default]
    Persistent,
    Ephemeral,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Form {
    #[default]
    Filesystem,
    Block,
}

/// The most that the driver may have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(super) enum Progress {
    Reserved,
    Staged,
    /// All that can be said of a volume that upstream's kubelet set up.
    #[default]
    Publishing,
    /// It has said so, and the pod's `fsGroup` has been applied.
    Published,
}

pub(super) fn hash(parts: &[&str]) -> String {
    hex::encode(digest(&SHA256, parts.concat().as_bytes()))
}

impl Record {
    pub(super) fn key(&self) -> Key {
        (self.pod_uid.clone(), self.name.clone())
    }

    pub(super) fn is_same_volume(&self, other: &Self) -> bool {
        self.driver == other.driver && self.handle == other.handle
    }

    /// The volume's name in the node's status.
    pub(super) fn unique_name(&self) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver, self.handle)
    }

    pub(super) fn attachment_to(&self, node: &str) -> String {
        format!("csi-{}", hash(&[&self.handle, &self.driver, node]))
    }

    pub(super) fn file(&self, root: &Path) -> PathBuf {
        root.join("pods").join(&self.pod_uid).join(VOLUMES).join(PLUGIN).join(&self.name).join(FILE)
    }

    /// Where the driver prepares the volume for all the pods of the node.
    pub(super) fn staging(&self, root: &Path) -> PathBuf {
        let shared = root.join("plugins/kubernetes.io/csi");
        match self.form {
            Form::Filesystem => shared.join(&self.driver).join(hash(&[&self.handle])).join("globalmount"),
            Form::Block => shared.join("volumeDevices/staging").join(&self.name),
        }
    }

    /// Where the driver puts the folder or the device for this pod.
    pub(super) fn target(&self, root: &Path) -> PathBuf {
        match self.form {
            Form::Filesystem => self.file(root).with_file_name("mount"),
            Form::Block => {
                root.join("plugins/kubernetes.io/csi/volumeDevices/publish").join(&self.name).join(&self.pod_uid)
            }
        }
    }

    /// Where upstream's kubelet, and some drivers, look up which volume a staging folder belongs to.
    pub(super) fn file_beside_staging(&self, root: &Path) -> Option<PathBuf> {
        (self.form == Form::Filesystem).then(|| self.staging(root).with_file_name(FILE))
    }

    pub(super) fn write_beside_staging(&self, root: &Path) -> Result<()> {
        let Some(file) = self.file_beside_staging(root) else { return Ok(()) };
        let content = serde_json::json!({"driverName": self.driver, "volumeHandle": self.handle});
        keelson_plugins::write_durably(&file, content.to_string().as_bytes()).at("write", &file)
    }

    pub(super) fn write(&self, root: &Path) -> Result<()> {
        let (file, mut content) = (self.file(root), serde_json::json!(self));
        content["version"] = VERSION.into();
        file.parent().map_or(Ok(()), create_dirs)?;
        keelson_plugins::write_durably(&file, content.to_string().as_bytes()).at("write", &file)
    }
}

/// It enters no volume, so none that hangs can keep the kubelet from starting.
pub(super) fn read_all(root: &Path) -> Result<Vec<Record>> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut records = Vec::new();
    for pod in entries(root.join("pods")) {
        for file in entries(pod.path().join(VOLUMES).join(PLUGIN)).map(|volume| volume.path().join(FILE)) {
            let content = match fs::read(&file) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                content => content.at("read", &file)?,
            };
            let content: serde_json::Value = serde_json::from_slice(&content).unwrap_or_default();
            if let Some(version) = content.get("version").filter(|version| *version != VERSION) {
                let file = file.display();
                return Err(Error::Invalid(format!(
                    "{file} has version {version}, and this release reads version {VERSION}"
                )));
            }
            let pod_uid = pod.file_name().to_string_lossy().into_owned();
            let record = Record::deserialize(content).ok().map(|record| Record { pod_uid, ..record });
            match record.filter(|record| record.file(root) == file && !record.handle.is_empty()) {
                Some(record) => records.push(record),
                None => {
                    tracing::warn!("{} is damaged; its volume will be unmounted without its driver", file.display())
                }
            }
        }
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_records_and_upstreams_are_read_and_a_later_version_is_refused_by_name() {
        let root = tempfile::tempdir().unwrap();
        let plain = Record {
            pod_uid: "u".into(),
            name: "pv".into(),
            driver: "d".into(),
            handle: "h".into(),
            ..Record::default()
        };
        let block = Record { form: Form::Block, progress: Progress::Staged, ..plain.clone() };
        block.write(root.path()).unwrap();
        assert_eq!(read_all(root.path()).unwrap(), std::slice::from_ref(&block));

        let read = |content: &str| {
            fs::write(plain.file(root.path()), content).unwrap();
            read_all(root.path()).map_err(|error| error.to_string())
        };
        let common =
            r#""specVolID": "pv", "driverName": "d", "volumeHandle": "h", "volumeLifecycleMode": "Persistent""#;
        let first = format!(r#"{{{common}, "version": "1", "volumeMode": "Block", "progress": "Staged"}}"#);
        assert_eq!(read(&first), Ok(vec![block]));
        assert_eq!(read(&format!(r#"{{{common}, "nodeName": "n"}}"#)), Ok(vec![plain.clone()]));
        assert_eq!(read("{"), Ok(Vec::new()));
        assert!(read(r#"{"version": "2"}"#).unwrap_err().contains(r#"vol_data.json has version "2""#));
    }
}
