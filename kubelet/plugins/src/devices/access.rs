//! Lets a container reach the devices that it holds.

use keelson_cri::v1;

use super::Devices;
use crate::error::Result;
use crate::ledger::Grant;
use crate::wire::devices::{Access, PreStartContainer};

impl Devices {
    /// Called before each run of the container. Only a plugin that wants to know of it has to be there.
    pub(crate) async fn hand_over(&self, resource: &str, grant: Grant, config: &mut v1::ContainerConfig) -> Result<()> {
        if grant.needs_pre_start {
            self.plugin(resource).await?.call(PreStartContainer { ids: grant.ids.into_iter().collect() }).await?;
        }
        add(grant.access.unwrap_or_default(), config);
        Ok(())
    }
}

/// The pod's own settings, and those of an earlier resource, take precedence.
fn add(access: Access, config: &mut v1::ContainerConfig) {
    let mounts = access.mounts.into_iter().map(|it| v1::Mount {
        container_path: it.container_path,
        host_path: it.host_path,
        readonly: it.read_only,
        ..Default::default()
    });
    add_new(&mut config.mounts, mounts, |it| &it.container_path);
    let devices = access.devices.into_iter().map(|it| v1::Device {
        container_path: it.container_path,
        host_path: it.host_path,
        permissions: it.permissions,
    });
    add_new(&mut config.devices, devices, |it| &it.container_path);
    let described = access.cdi_devices.into_iter().map(|it| v1::CdiDevice { name: it.name });
    add_new(&mut config.cdi_devices, described, |it| &it.name);
    for (key, value) in access.annotations {
        config.annotations.entry(key).or_insert(value);
    }
}

fn add_new<T>(list: &mut Vec<T>, items: impl Iterator<Item = T>, key: fn(&T) -> &String) {
    for item in items {
        if list.iter().all(|present| key(present) != key(&item)) {
            list.push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;

    #[test]
    fn a_plugin_adds_to_a_container_and_overrides_nothing() {
        let own = v1::Mount { container_path: "/own".into(), host_path: "/pod".into(), ..Default::default() };
        let annotations = [("own".into(), "pod".into())].into();
        let mut config = v1::ContainerConfig { mounts: vec![own], annotations, ..Default::default() };
        let mounts = ["/own", "/new"].map(|path| json!({"containerPath": path, "hostPath": "/plugin"}));
        let (node, described) = (json!({"containerPath": "/dev/a"}), json!({"name": "a/b=c"}));
        let access = json!({"mounts": mounts, "annotations": {"own": "plugin", "new": "plugin"},
            "devices": [node, node], "cdiDevices": [described, described]});
        add(from_json(access), &mut config);
        assert_eq!(config.mounts.iter().map(|it| it.host_path.as_str()).collect::<Vec<_>>(), ["/pod", "/plugin"]);
        assert_eq!(json!(config.annotations), json!({"own": "pod", "new": "plugin"}));
        assert_eq!((config.devices.len(), config.cdi_devices.len()), (1, 1));
    }
}
