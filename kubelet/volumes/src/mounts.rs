//! Turns a container's `volumeMounts` and `volumeDevices` into the runtime's mounts and devices.

use std::fs;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{VolumeDevice, VolumeMount};
use keelson_cri::v1;

use crate::error::{At, Error, Result};
use crate::layout::{PodDirs, SUB_PATHS, file_name, relative_path};
use crate::{Backing, Placed, sub_path};

/// One mount, decided but not yet prepared.
pub(crate) struct Planned {
    pub(crate) mount: v1::Mount,
    volume: Placed,
    /// The part of the volume, and the path that will stand for it.
    part: Option<(PathBuf, PathBuf)>,
}

pub(crate) struct Planner<'a> {
    pub(crate) container: &'a str,
    pub(crate) dirs: &'a PodDirs,
    pub(crate) placed: &'a [Placed],
    pub(crate) expand: &'a (dyn Fn(&str) -> String + Sync),
}

impl Planner<'_> {
    pub(crate) fn plan(&self, index: usize, wanted: &VolumeMount) -> Result<Planned> {
        let volume = self.placed.iter().find(|volume| volume.name == wanted.name).ok_or_else(|| {
            Error::Invalid(format!("cannot find volume {:?} to mount into container {:?}", wanted.name, self.container))
        })?;
        if volume.backing.is_device() {
            let message = format!("volume {} has volumeMode Block, but is specified in volumeMounts", wanted.name);
            return Err(Error::Invalid(message));
        }
        let sub_path = self.sub_path(wanted).map_err(|cause| in_sub_path(&wanted.name, self.container, cause))?;
        let base = if volume.backing == Backing::MemoryFiles { &self.dirs.memory } else { &self.dirs.disk };
        let pins = base.join(SUB_PATHS).join(&volume.name).join(file_name("container", self.container)?);
        let part = (!sub_path.as_os_str().is_empty()).then(|| (sub_path, pins.join(index.to_string())));
        let propagation = match wanted.mount_propagation.as_deref().unwrap_or("None") {
            "None" => v1::MountPropagation::PropagationPrivate,
            "HostToContainer" => v1::MountPropagation::PropagationHostToContainer,
            "Bidirectional" => v1::MountPropagation::PropagationBidirectional,
            other => return Err(Error::Unsupported(format!("mountPropagation {other:?}"))),
        };
        let mount = v1::Mount {
            container_path: Path::new("/").join(&wanted.mount_path).display().to_string(),
            host_path: part.as_ref().map_or(&volume.path, |(_, pin)| pin).display().to_string(),
            readonly: volume.read_only || wanted.read_only == Some(true),
            // A driver has mounted a read-only volume so that no label can be written.
            selinux_relabel: volume.backing != Backing::HostPath
                && !(volume.backing == Backing::CsiFolder && volume.read_only),
            propagation: propagation.into(),
            recursive_read_only: matches!(wanted.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible")),
            ..Default::default()
        };
        Ok(Planned { mount, volume: volume.clone(), part })
    }

    fn sub_path(&self, wanted: &VolumeMount) -> Result<PathBuf> {
        let Some(expression) = wanted.sub_path_expr.as_deref().filter(|it| !it.is_empty()) else {
            return relative_path(wanted.sub_path.as_deref().unwrap_or_default());
        };
        // A variable without a value would quietly make pods share a folder that should be their own.
        let unescaped = expression.replace("$$", "");
        for (name, _) in unescaped.split("$(").skip(1).filter_map(|rest| rest.split_once(')')) {
            let reference = format!("$({name})");
            let value = (self.expand)(&reference);
            if value.is_empty() || value == reference {
                return Err(Error::Invalid(format!("missing value for {name}")));
            }
        }
        relative_path(&(self.expand)(expression))
    }
}

pub(crate) fn device(placed: &[Placed], wanted: &VolumeDevice) -> Result<v1::Device> {
    let volume = placed.iter().find(|volume| volume.name == wanted.name && volume.backing.is_device());
    let refusal = || format!("volume {} has volumeMode Filesystem, but is specified in volumeDevices", wanted.name);
    let volume = volume.ok_or_else(|| Error::Invalid(refusal()))?;
    Ok(v1::Device {
        container_path: Path::new("/").join(&wanted.device_path).display().to_string(),
        host_path: volume.path.display().to_string(),
        permissions: if volume.read_only { "r" } else { "mrw" }.into(),
    })
}

fn in_sub_path(volume: &str, container: &str, cause: Error) -> Error {
    Error::SubPath { volume: volume.into(), container: container.into(), cause: Box::new(cause) }
}

/// Whether [`prepare`] has anything to do. For most containers it has not.
pub(crate) fn need_preparation(planned: &[Planned]) -> bool {
    planned.iter().any(|it| it.part.is_some()) || nested(planned).next().is_some()
}

/// Pins each subPath and makes the mount points that the runtime could not. It blocks.
pub(crate) fn prepare(planned: &[Planned], container: &str) -> Result<()> {
    for Planned { volume, part, .. } in planned {
        let Some((part, pin)) = part else { continue };
        let pinned = if volume.backing.is_projected() {
            sub_path::snapshot(&volume.path, part, pin)
        } else {
            sub_path::open_inside(&volume.path, part).and_then(|source| sub_path::bind(&source, pin))
        };
        pinned.map_err(|cause| in_sub_path(&volume.name, container, cause))?;
    }
    for (point, inner) in nested(planned).filter(|(point, _)| !point.exists()) {
        let made = match point.parent() {
            Some(parent) if Path::new(&inner.host_path).is_file() => {
                fs::create_dir_all(parent).and_then(|()| fs::write(&point, ""))
            }
            _ => fs::create_dir_all(&point),
        };
        made.at("create the mount point", &point)?;
    }
    Ok(())
}

/// The mounts that lie inside a projected volume, which is read-only by the time the runtime gets to them, each with
/// its mount point on the node.
fn nested(planned: &[Planned]) -> impl Iterator<Item = (PathBuf, &v1::Mount)> {
    planned.iter().filter(|outer| outer.volume.backing.is_projected()).flat_map(move |outer| {
        planned.iter().filter_map(move |inner| {
            let below = Path::new(&inner.mount.container_path).strip_prefix(&outer.mount.container_path).ok()?;
            let below = relative_path(below.to_str()?).ok().filter(|below| !below.as_os_str().is_empty())?;
            Some((Path::new(&outer.mount.host_path).join(below), &inner.mount))
        })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn a_sub_path_expression_needs_every_variable_and_must_stay_relative() {
        let dirs = PodDirs { disk: "/disk".into(), memory: "/memory".into() };
        let expand = |text: &str| text.replace("$(POD)", "web").replace("$(UP)", "..").replace("$(EMPTY)", "");
        let planner = Planner { container: "c", dirs: &dirs, placed: &[], expand: &expand };
        for (expression, expected) in
            [("logs/$(POD)", Some("logs/web")), ("$(UP)/x", None), ("a$(EMPTY)", None), ("$(UNSET)", None)]
        {
            let wanted = from_json(json!({"name": "v", "mountPath": "/m", "subPathExpr": expression}));
            assert_eq!(planner.sub_path(&wanted).ok(), expected.map(PathBuf::from), "{expression}");
        }
    }
}
