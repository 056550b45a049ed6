//! The cgroup tree above the containers: `kubepods`, a tier for each lower class of service, and one cgroup a pod.

mod hierarchy;
mod limits;
mod name;
mod systemd;
mod usage;

use std::collections::{BTreeSet, HashMap};

use keelson_conventions::QosClass;
use parking_lot::Mutex;

pub(crate) use self::hierarchy::Hierarchy;
pub use self::limits::SandboxSize;
pub(crate) use self::limits::{Limits, Policy};
use self::name::Name;
use crate::CgroupDriver;
use crate::error::{Error, Result};

const CLASSES: [QosClass; 3] = [QosClass::BestEffort, QosClass::Burstable, QosClass::Guaranteed];

/// Every method but `parent` blocks.
pub(crate) struct Tree {
    pub(crate) hierarchy: Hierarchy,
    all_pods: Name,
    pods: Mutex<HashMap<String, (QosClass, Limits)>>,
}

impl Tree {
    /// The names alone.
    pub(crate) fn planned(hierarchy: Hierarchy, driver: CgroupDriver, root: &str) -> Result<Self> {
        Ok(Self { hierarchy, all_pods: Name::root(driver, root)?.child("kubepods"), pods: Mutex::default() })
    }

    pub(crate) fn create(hierarchy: Hierarchy, driver: CgroupDriver, root: &str, limits: &Limits) -> Result<Self> {
        let tree = Self::planned(hierarchy, driver, root)?;
        tree.apply(&tree.all_pods, limits)?;
        tree.apply(&tree.tier(QosClass::BestEffort), &Limits::default())?;
        // After a restart, its pods keep their weight until they are adopted.
        if !tree.hierarchy.exists(&tree.tier(QosClass::Burstable).path()) {
            tree.apply(&tree.tier(QosClass::Burstable), &Limits::default())?;
        }
        Ok(tree)
    }

    pub(crate) fn parent(&self, uid: &str, qos: QosClass) -> String {
        format!("/{}", self.pod(uid, qos).path())
    }

    pub(crate) fn all_pods(&self) -> String {
        format!("/{}", self.all_pods.path())
    }

    /// A memory limit below what the pods hold is refused, as the kernel would kill some to meet it.
    pub(crate) fn limit_all_pods(&self, limits: &Limits) -> Result<()> {
        let used = self.hierarchy.memory(&self.all_pods()).map_or(0, |memory| memory.working_set);
        if let Some(limit) = limits.memory.filter(|limit| *limit < used) {
            let problem = format!("it leaves {limit} bytes of memory to pods that use {used}");
            return Err(Error::setting("kubeReserved or systemReserved", problem));
        }
        self.apply(&self.all_pods, limits)
    }

    pub(crate) fn ensure_pod(&self, uid: &str, qos: QosClass, limits: Limits) -> Result<()> {
        check_uid(uid)?;
        let mut pods = self.pods.lock();
        self.apply(&self.pod(uid, qos), &limits)?;
        pods.insert(uid.into(), (qos, limits));
        self.weigh_tier(qos, &pods)
    }

    pub(crate) fn widen_pod(&self, uid: &str, qos: QosClass, limits: Limits) -> Result<()> {
        let present = self.pods.lock().get(uid).map(|(_, present)| present.clone());
        self.ensure_pod(uid, qos, present.map_or_else(|| limits.clone(), |present| limits.widened_to(&present)))
    }

    pub(crate) fn remove_pod(&self, uid: &str) -> Result<()> {
        check_uid(uid)?;
        {
            let mut pods = self.pods.lock();
            if let Some((qos, _)) = pods.remove(uid) {
                self.weigh_tier(qos, &pods)?;
            }
        }
        // The class of an orphan is unknown.
        for name in CLASSES.map(|qos| self.pod(uid, qos)) {
            if let Some(unit) = name.unit().filter(|_| self.hierarchy.exists(&name.path())) {
                systemd::stop(&unit)?;
            }
            self.hierarchy.destroy(&name.path())?;
        }
        Ok(())
    }

    pub(crate) fn pod_uids(&self) -> Vec<String> {
        let mut uids = BTreeSet::new();
        for tier in CLASSES.map(|qos| self.tier(qos)) {
            let children = self.hierarchy.children_anywhere(&tier.path());
            uids.extend(children.iter().filter_map(|child| Some(tier.step_to(child)?.strip_prefix("pod")?.to_owned())));
        }
        uids.into_iter().collect()
    }

    fn tier(&self, qos: QosClass) -> Name {
        match qos {
            QosClass::Guaranteed => self.all_pods.clone(),
            QosClass::Burstable => self.all_pods.child("burstable"),
            QosClass::BestEffort => self.all_pods.child("besteffort"),
        }
    }

    fn pod(&self, uid: &str, qos: QosClass) -> Name {
        self.tier(qos).child(&format!("pod{uid}"))
    }

    /// The burstable tier competes with the guaranteed pods beside it by the sum of its own pods' requests.
    fn weigh_tier(&self, changed: QosClass, pods: &HashMap<String, (QosClass, Limits)>) -> Result<()> {
        if changed != QosClass::Burstable {
            return Ok(());
        }
        let requests = pods.values().filter(|(qos, _)| *qos == changed).map(|(_, limits)| limits.milli_cpu);
        self.apply(
            &self.tier(changed),
            &Limits { milli_cpu: requests.fold(0, u64::saturating_add), ..Limits::default() },
        )
    }

    fn apply(&self, name: &Name, limits: &Limits) -> Result<()> {
        // systemd must know the limits or it resets them, but it acts later, so they are also written directly.
        if let Some(unit) = name.unit() {
            systemd::ensure(&unit, limits, self.hierarchy.is_v2())?;
        }
        self.hierarchy.apply(&name.path(), limits)
    }
}

fn check_uid(uid: &str) -> Result<()> {
    let is_plain = !uid.is_empty() && uid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if is_plain { Ok(()) } else { Err(Error::Uid(uid.into())) }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::process::ExitStatusExt;
    use std::path::Path;
    use std::process::Command;

    use super::*;

    /// A tree in the kernel under a root of its own, removed when the test ends.
    struct Scratch(Tree, Name);

    impl Scratch {
        fn new(driver: CgroupDriver) -> Option<Self> {
            if driver == CgroupDriver::Systemd && !Path::new("/run/systemd/system").exists() {
                eprintln!("skipped: this test needs a running systemd");
                return None;
            }
            let root = format!("keelson-test-{:x}", fastrand::u64(..));
            match Tree::create(Hierarchy::detect().ok()?, driver, &root, &Limits::default()) {
                Ok(tree) => Some(Self(tree, Name::root(driver, &root).unwrap())),
                Err(error) => {
                    eprintln!("skipped: this test makes cgroups, which needs root ({error})");
                    None
                }
            }
        }
    }

    impl Drop for Scratch {
        fn drop(&mut self) {
            self.1.unit().inspect(|unit| systemd::stop(unit).unwrap());
            self.0.hierarchy.destroy(&self.1.path()).unwrap();
        }
    }

    #[test]
    fn removal_kills_a_stray_process_in_a_child_cgroup() {
        let Some(Scratch(tree, _)) = &Scratch::new(CgroupDriver::Cgroupfs) else { return };
        tree.ensure_pod("a-1", QosClass::BestEffort, Limits::default()).unwrap();
        let child = tree.hierarchy.folder("memory", &tree.parent("a-1", QosClass::BestEffort)).join("child");
        fs::create_dir(&child).unwrap();
        let mut stray = Command::new("sleep").arg("60").spawn().unwrap();
        fs::write(child.join("cgroup.procs"), stray.id().to_string()).unwrap();
        assert_eq!(tree.pod_uids(), ["a-1"]);

        tree.remove_pod("a-1").unwrap();

        assert_eq!(stray.wait().unwrap().signal(), Some(9));
        assert!(tree.pod_uids().is_empty());
    }

    #[test]
    fn systemd_knows_a_pods_slice_and_its_limits_until_the_pod_is_removed() {
        let Some(Scratch(tree, _)) = &Scratch::new(CgroupDriver::Systemd) else { return };
        let unit = tree.pod("a-1", QosClass::Burstable).unit().unwrap();
        let show = |property| {
            let shown = Command::new("systemctl").args(["show", "--value", "-p", property, &unit]).output().unwrap();
            String::from_utf8(shown.stdout).unwrap()
        };
        for (time, expected) in [(20_000, "200ms\n"), (30_000, "300ms\n")] {
            let quota = Some(limits::Quota { time, period: 100_000 });
            tree.ensure_pod("a-1", QosClass::Burstable, Limits { quota, ..Limits::default() }).unwrap();
            assert_eq!(show("CPUQuotaPerSecUSec"), expected);
            assert_eq!(tree.hierarchy.cpu(&tree.parent("a-1", QosClass::Burstable)).unwrap().quota_micros, Some(time));
        }
        assert_eq!(tree.pod_uids(), ["a-1"]);

        tree.remove_pod("a-1").unwrap();

        assert!(tree.pod_uids().is_empty());
    }

    #[test]
    fn a_resize_never_narrows_the_pod_before_its_containers() {
        let Some(Scratch(tree, _)) = &Scratch::new(CgroupDriver::Cgroupfs) else { return };
        let limits = |mebibytes: u64| Limits { memory: Some(mebibytes << 20), ..Limits::default() };
        let limit = || tree.hierarchy.memory(&tree.parent("a", QosClass::Burstable)).unwrap().limit;
        tree.ensure_pod("a", QosClass::Burstable, limits(64)).unwrap();

        tree.widen_pod("a", QosClass::Burstable, limits(32)).unwrap();
        assert_eq!(limit(), Some(64 << 20));
        tree.ensure_pod("a", QosClass::Burstable, limits(32)).unwrap();
        assert_eq!(limit(), Some(32 << 20));
    }
}
