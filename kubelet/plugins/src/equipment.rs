//! Puts the devices and CPUs that a container holds into the configuration of its next run.

use std::collections::BTreeMap;

use keelson_cri::v1;

use crate::Plugins;
use crate::error::Result;
use crate::ledger::Holding;

/// One container's devices and CPUs.
pub struct Equipment<'a> {
    pub(crate) plugins: &'a Plugins,
    pub(crate) holding: Holding,
}

impl Equipment<'_> {
    /// Adds the variables that come with the devices, which the container's command may refer to. Its own go first.
    pub fn add_variables(&self, own: &mut BTreeMap<String, String>) {
        let accesses = self.holding.devices.values().filter_map(|grant| grant.access.as_ref());
        for (name, value) in accesses.flat_map(|access| &access.envs) {
            own.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }

    /// Adds all the rest, and tells the plugins that want to know of each run.
    pub async fn install(self, config: &mut v1::ContainerConfig) -> Result<()> {
        let Self { plugins, holding } = self;
        for (resource, grant) in holding.devices {
            Box::pin(plugins.devices().hand_over(&resource, grant, config)).await?;
        }
        if let Some(cpus) = plugins.cpus() {
            let resources = config.linux.get_or_insert_default().resources.get_or_insert_default();
            if holding.cpus.0.is_empty() {
                resources.cpuset_cpus = plugins.ledger().read(|book| cpus.shared(book)).to_string();
            } else {
                // The CPUs are the limit. A quota on top of them could only throttle it by mistake.
                (resources.cpuset_cpus, resources.cpu_quota) = (holding.cpus.to_string(), -1);
            }
        }
        Ok(())
    }
}
