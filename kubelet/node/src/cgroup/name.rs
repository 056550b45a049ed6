//! A cgroup's name under either driver.

use crate::CgroupDriver;
use crate::error::{Error, Result};

const SLICE: &str = ".slice";

#[derive(Clone, Debug)]
pub(super) struct Name {
    driver: CgroupDriver,
    steps: Vec<String>,
}

impl Name {
    pub(super) fn root(driver: CgroupDriver, cgroup_root: &str) -> Result<Self> {
        let mut steps: Vec<_> = cgroup_root.split('/').filter(|step| !step.is_empty()).collect();
        if steps.iter().any(|step| matches!(*step, "." | "..")) {
            return Err(Error::setting("cgroupRoot", "it must not contain \".\" or \"..\""));
        }
        // A slice's name already spells its whole path.
        if let (CgroupDriver::Systemd, Some(slice)) = (driver, steps.last().and_then(|it| it.strip_suffix(SLICE))) {
            steps = slice.split('-').collect();
        }
        Ok(Self { driver, steps: steps.into_iter().map(str::to_owned).collect() })
    }

    pub(super) fn child(&self, step: &str) -> Self {
        Self { driver: self.driver, steps: self.steps.iter().cloned().chain([step.to_owned()]).collect() }
    }

    /// Relative to the root of a hierarchy.
    pub(super) fn path(&self) -> String {
        match self.driver {
            CgroupDriver::Cgroupfs => self.steps.join("/"),
            CgroupDriver::Systemd => {
                (1..=self.steps.len()).map(|depth| self.stem(depth) + SLICE).collect::<Vec<_>>().join("/")
            }
        }
    }

    /// The systemd unit, under that driver.
    pub(super) fn unit(&self) -> Option<String> {
        (self.driver == CgroupDriver::Systemd).then(|| self.stem(self.steps.len()) + SLICE)
    }

    /// The step that gives the child with this folder name.
    pub(super) fn step_to(&self, folder: &str) -> Option<String> {
        match self.driver {
            CgroupDriver::Cgroupfs => Some(folder.into()),
            CgroupDriver::Systemd => {
                let step = folder.strip_prefix(&self.stem(self.steps.len()))?.strip_prefix('-')?.strip_suffix(SLICE)?;
                Some(step.replace('_', "-"))
            }
        }
    }

    /// In a slice's name a dash means nesting, so the dashes of a step become underscores.
    fn stem(&self, depth: usize) -> String {
        self.steps.iter().take(depth).map(|step| step.replace('-', "_")).collect::<Vec<_>>().join("-")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_upstreams_under_both_drivers() {
        for (driver, root, expected) in [
            (CgroupDriver::Cgroupfs, "", "kubepods/poda-1"),
            (CgroupDriver::Cgroupfs, "/k/node-1/", "k/node-1/kubepods/poda-1"),
            (CgroupDriver::Systemd, "/", "kubepods.slice/kubepods-poda_1.slice"),
            (CgroupDriver::Systemd, "/k", "k.slice/k-kubepods.slice/k-kubepods-poda_1.slice"),
            (CgroupDriver::Systemd, "/k.slice", "k.slice/k-kubepods.slice/k-kubepods-poda_1.slice"),
        ] {
            let tier = Name::root(driver, root).unwrap().child("kubepods");
            assert_eq!(tier.child("poda-1").path(), expected);
            assert_eq!(tier.step_to(expected.rsplit('/').next().unwrap()).unwrap(), "poda-1");
        }
    }
}
