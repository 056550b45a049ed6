//! A volume as the API describes it, and what follows for the calls to its driver. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{CSIVolumeSource, PersistentVolumeSpec, Pod, SecretReference};
use k8s_openapi::api::storage::v1::CSIDriverSpec;
use keelson_plugins::wire::csi::{AccessMode, Capabilities, Feature, Mode, MountVolume, VolumeCapability};
use kube::ResourceExt;

use super::record::{Form, Lifecycle, Progress, Record, hash};
use crate::error::{Error, Result};
use crate::payload::fs_group;

#[derive(Default)]
pub(crate) struct Volume {
    pub(super) record: Record,
    pub(super) claim: Option<String>,
    pub(crate) read_only: bool,
    fs_type: String,
    mount_options: Vec<String>,
    access_modes: Vec<String>,
    pub(super) attributes: BTreeMap<String, String>,
    pub(super) stage_secret: Option<SecretReference>,
    pub(super) publish_secret: Option<SecretReference>,
    pub(super) expand_secret: Option<SecretReference>,
}

impl Volume {
    pub(crate) fn inline(pod: &Pod, name: &str, source: CSIVolumeSource) -> Self {
        let pod_uid = pod.uid().unwrap_or_default();
        let record = Record {
            handle: format!("csi-{}", hash(&[&pod_uid, name])),
            pod_uid,
            name: name.into(),
            driver: source.driver,
            lifecycle: Lifecycle::Ephemeral,
            progress: Progress::Reserved,
            ..Record::default()
        };
        let secret = source.node_publish_secret_ref;
        Self {
            record,
            read_only: source.read_only == Some(true),
            fs_type: source.fs_type.unwrap_or_default(),
            access_modes: vec!["ReadWriteOnce".into()],
            attributes: source.volume_attributes.unwrap_or_default(),
            publish_secret: secret.map(|it| SecretReference { name: Some(it.name), namespace: pod.namespace() }),
            ..Self::default()
        }
    }

    /// `None` if no CSI driver provides it.
    pub(crate) fn persistent(pod: &Pod, claim: &str, name: &str, spec: &PersistentVolumeSpec) -> Option<Self> {
        let source = spec.csi.clone()?;
        let record = Record {
            pod_uid: pod.uid().unwrap_or_default(),
            name: name.into(),
            driver: source.driver,
            handle: source.volume_handle,
            form: if spec.volume_mode.as_deref() == Some("Block") { Form::Block } else { Form::Filesystem },
            progress: Progress::Reserved,
            ..Record::default()
        };
        // A pod that names the claim twice gets one publication, which must serve both.
        let named = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let mentions = named.filter_map(|it| it.persistent_volume_claim.as_ref()).filter(|it| it.claim_name == claim);
        Some(Self {
            record,
            claim: Some(claim.into()),
            read_only: source.read_only == Some(true) || mentions.map(|it| it.read_only).min() == Some(Some(true)),
            fs_type: source.fs_type.unwrap_or_default(),
            mount_options: spec.mount_options.clone().unwrap_or_default(),
            access_modes: spec.access_modes.clone().unwrap_or_default(),
            attributes: source.volume_attributes.unwrap_or_default(),
            stage_secret: source.node_stage_secret_ref,
            publish_secret: source.node_publish_secret_ref,
            expand_secret: source.node_expand_secret_ref,
        })
    }

    /// Any pod may write an inline volume, so a driver gets none unless its CSIDriver object says that it expects them.
    pub(super) fn check_lifecycle(&self, driver: &CSIDriverSpec) -> Result<()> {
        let (name, mode) = (&self.record.driver, format!("{:?}", self.record.lifecycle));
        let why = match driver.volume_lifecycle_modes.as_deref().unwrap_or_default() {
            modes if modes.contains(&mode) => return Ok(()),
            [] if self.record.lifecycle == Lifecycle::Persistent => return Ok(()),
            [] => "no CSIDriver object".into(),
            modes => format!("only supports {modes:?}"),
        };
        Err(Error::Invalid(format!("volume mode {mode:?} not supported by driver {name} ({why})")))
    }

    pub(super) fn needs_attachment(&self, driver: &CSIDriverSpec) -> bool {
        self.record.lifecycle == Lifecycle::Persistent && driver.attach_required != Some(false)
    }

    pub(super) fn is_for_one_pod(&self) -> bool {
        self.access_modes.iter().any(|mode| mode == "ReadWriteOncePod")
    }

    pub(super) fn needs_staging(&self, able: &Capabilities) -> bool {
        self.record.lifecycle == Lifecycle::Persistent && able.has(Feature::StageUnstageVolume)
    }

    pub(super) fn capability(&self, pod: &Pod, able: &Capabilities) -> VolumeCapability {
        let mode = match (self.access_modes.first().map(String::as_str), able.has(Feature::SingleNodeMultiWriter)) {
            (Some("ReadOnlyMany"), _) => Mode::MultiNodeReaderOnly,
            (Some("ReadWriteMany"), _) => Mode::MultiNodeMultiWriter,
            (Some("ReadWriteOncePod"), true) => Mode::SingleNodeSingleWriter,
            (_, true) => Mode::SingleNodeMultiWriter,
            (_, false) => Mode::SingleNodeWriter,
        };
        let group = pod.spec.as_ref().and_then(fs_group).filter(|_| able.has(Feature::VolumeMountGroup));
        let mount = MountVolume {
            fs_type: self.fs_type.clone(),
            mount_flags: self.mount_options.clone(),
            volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
        };
        let is_block = self.record.form == Form::Block;
        let access_mode = Some(AccessMode { mode: mode.into() });
        VolumeCapability { block: is_block.then_some(()), mount: (!is_block).then_some(mount), access_mode }
    }

    /// The group to which the kubelet itself must give the files.
    pub(super) fn group(&self, pod: &Pod, driver: &CSIDriverSpec, able: &Capabilities) -> Option<u32> {
        let is_ownable = match driver.fs_group_policy.as_deref() {
            Some("None") => false,
            Some("File") => true,
            _ => !self.fs_type.is_empty() && self.access_modes.iter().any(|mode| mode.starts_with("ReadWriteOnce")),
        };
        let is_ours = !self.read_only && self.record.form == Form::Filesystem && !able.has(Feature::VolumeMountGroup);
        pod.spec.as_ref().and_then(fs_group).filter(|_| is_ownable && is_ours)
    }

    /// The volume's attributes, and who the pod is if the driver wants to know. A pod cannot write the latter itself.
    pub(super) fn context(
        &self,
        pod: &Pod,
        driver: &CSIDriverSpec,
        tokens: Option<String>,
    ) -> BTreeMap<String, String> {
        let identity = [
            ("pod.name", pod.name_any()),
            ("pod.namespace", pod.namespace().unwrap_or_default()),
            ("pod.uid", self.record.pod_uid.clone()),
            (
                "serviceAccount.name",
                pod.spec.as_ref().and_then(|it| it.service_account_name.clone()).unwrap_or_default(),
            ),
            ("ephemeral", (self.record.lifecycle == Lifecycle::Ephemeral).to_string()),
        ];
        let identity = identity.into_iter().filter(|_| driver.pod_info_on_mount == Some(true));
        let added = identity.chain(tokens.map(|tokens| ("serviceAccount.tokens", tokens)));
        let mut context = self.attributes.clone();
        context.extend(added.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value)));
        context
    }
}

#[cfg(test)]
mod tests {
    use keelson_plugins::wire::csi::{Capability, Rpc};
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from_json;

    fn pod(volumes: Value) -> Pod {
        from_json(json!({"metadata": {"name": "p"}, "spec": {"securityContext": {"fsGroup": 7}, "volumes": volumes}}))
    }

    fn volume(pod: &Pod, mode: &str, fs_type: &str) -> Volume {
        let spec =
            from_json(json!({"accessModes": [mode], "csi": {"driver": "d", "volumeHandle": "h", "fsType": fs_type}}));
        Volume::persistent(pod, "c", "pv", &spec).unwrap()
    }

    fn able(feature: Feature) -> Capabilities {
        Capabilities { capabilities: vec![Capability { rpc: Some(Rpc { feature: feature.into() }) }] }
    }

    #[test]
    fn fs_group_is_applied_by_the_kubelet_by_the_driver_or_not_at_all() {
        let pod = pod(json!([]));
        for (policy, mode, fs_type, feature, expected) in [
            (None, "ReadWriteOnce", "ext4", Feature::Unknown, (Some(7), "")),
            (None, "ReadWriteOnce", "", Feature::Unknown, (None, "")),
            (None, "ReadWriteMany", "nfs", Feature::Unknown, (None, "")),
            (Some("File"), "ReadWriteMany", "", Feature::Unknown, (Some(7), "")),
            (Some("None"), "ReadWriteOnce", "ext4", Feature::Unknown, (None, "")),
            (Some("File"), "ReadWriteOnce", "ext4", Feature::VolumeMountGroup, (None, "7")),
        ] {
            let (volume, driver) = (volume(&pod, mode, fs_type), from_json(json!({"fsGroupPolicy": policy})));
            let passed = volume.capability(&pod, &able(feature)).mount.unwrap().volume_mount_group;
            assert_eq!((volume.group(&pod, &driver, &able(feature)), passed.as_str()), expected, "{policy:?} {mode}");
        }
    }

    #[test]
    fn single_writer_modes_are_only_told_apart_for_a_driver_that_knows_them() {
        let pod = pod(json!([]));
        for (mode, feature, expected) in [
            ("ReadWriteOncePod", Feature::Unknown, Mode::SingleNodeWriter),
            ("ReadWriteOncePod", Feature::SingleNodeMultiWriter, Mode::SingleNodeSingleWriter),
            ("ReadWriteOnce", Feature::SingleNodeMultiWriter, Mode::SingleNodeMultiWriter),
            ("ReadOnlyMany", Feature::Unknown, Mode::MultiNodeReaderOnly),
        ] {
            assert_eq!(volume(&pod, mode, "").capability(&pod, &able(feature)).access_mode.unwrap().mode(), expected);
        }
    }

    #[test]
    fn a_claim_is_published_read_only_if_no_mention_of_it_writes() {
        for (mentions, expected) in [(&[][..], false), (&[true], true), (&[true, false], false)] {
            let claims = mentions.iter().map(|it| json!({"persistentVolumeClaim": {"claimName": "c", "readOnly": it}}));
            assert_eq!(volume(&pod(claims.collect()), "ReadWriteOnce", "").read_only, expected, "{mentions:?}");
        }
    }

    #[test]
    fn an_inline_volume_needs_the_drivers_consent_and_cannot_name_another_pod() {
        let pod = pod(json!([]));
        let source = json!({"driver": "d", "volumeAttributes": {"csi.storage.k8s.io/pod.name": "other"}});
        let inline = Volume::inline(&pod, "v", from_json(source));
        for (modes, is_allowed) in [(json!(null), false), (json!(["Persistent"]), false), (json!(["Ephemeral"]), true)]
        {
            assert_eq!(inline.check_lifecycle(&from_json(json!({"volumeLifecycleModes": modes}))).is_ok(), is_allowed);
        }
        let context = inline.context(&pod, &from_json(json!({"podInfoOnMount": true})), None);
        assert_eq!(context["csi.storage.k8s.io/pod.name"], "p");
    }
}
