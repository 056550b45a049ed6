//! How the machine's CPUs share cores and sockets, and which of them fit together best.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::CpuSet;
use crate::error::{At, Error, Result};

type Cpus = BTreeSet<u32>;

pub(super) struct Topology {
    pub all: Cpus,
    sockets: Vec<Cpus>,
    cores: Vec<Cpus>,
}

impl Topology {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let text = |name: &str| {
            let path = folder.join(name);
            std::fs::read_to_string(&path).at("read", &path)
        };
        let online: CpuSet = text("online")?.parse().map_err(Error::Invalid)?;
        let place = |cpu: u32| {
            let [socket, core] = ["physical_package_id", "thread_siblings_list"];
            Ok((cpu, text(&format!("cpu{cpu}/topology/{socket}"))?, text(&format!("cpu{cpu}/topology/{core}"))?))
        };
        Ok(Self::new(online.0.into_iter().map(place).collect::<Result<_>>()?))
    }

    /// Takes each CPU with anything that names its socket, and anything that names its core.
    pub(super) fn new<K: Ord>(places: Vec<(u32, K, K)>) -> Self {
        let (mut all, mut sockets, mut cores) = (Cpus::new(), BTreeMap::<_, Cpus>::new(), BTreeMap::<_, Cpus>::new());
        for (cpu, socket, core) in places {
            all.insert(cpu);
            sockets.entry(socket).or_default().insert(cpu);
            cores.entry(core).or_default().insert(cpu);
        }
        Self { all, sockets: sockets.into_values().collect(), cores: cores.into_values().collect() }
    }

    pub(super) fn threads_per_core(&self) -> usize {
        self.cores.iter().map(Cpus::len).max().unwrap_or(1)
    }

    /// Up to `count` of the `free` CPUs: whole sockets, then whole cores, then single threads if those may be taken.
    pub(super) fn take(&self, free: &Cpus, count: usize, splits_cores: bool) -> Cpus {
        let threads: Vec<_> = free.iter().filter(|_| splits_cores).map(|cpu| Cpus::from([*cpu])).collect();
        let (mut left, mut taken) = (free.clone(), Cpus::new());
        for units in [&self.sockets, &self.cores, &threads] {
            loop {
                let missing = count - taken.len();
                let fitting = units.iter().filter(|unit| unit.len() <= missing && unit.is_subset(&left));
                let Some(unit) = fitting.min_by_key(|unit| self.rank(unit, &left, &taken, missing)) else { break };
                (left, taken) = (&left - unit, &taken | unit);
            }
        }
        taken
    }

    /// A container stays on one socket if it can, and fills gaps so that whole cores and sockets remain for others.
    fn rank(&self, unit: &Cpus, left: &Cpus, taken: &Cpus, missing: usize) -> (bool, bool, usize, usize, Option<u32>) {
        let around = |groups: &[Cpus], among: &Cpus| {
            groups.iter().find(|group| !group.is_disjoint(unit)).map_or(0, |group| group.intersection(among).count())
        };
        let (is_apart, room) = (around(&self.sockets, taken) == 0, around(&self.sockets, left));
        (is_apart, room < missing, room, around(&self.cores, left), unit.first().copied())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Two sockets of three cores. CPU n and CPU n + 6 are the threads of one core.
    pub(in crate::cpus) fn two_sockets() -> Topology {
        Topology::new((0..12).map(|cpu| (cpu, cpu % 6 / 3, cpu % 6)).collect())
    }

    #[test]
    fn cpus_are_taken_close_together_and_leave_the_largest_units_whole() {
        for (free, count, splits_cores, expected) in [
            ("0-11", 2, true, "0,6"),
            ("1-11", 1, true, "6"),
            ("1-11", 3, true, "1,6-7"),
            ("1-11", 6, true, "3-5,9-11"),
            ("2-5,8-11", 4, true, "3-4,9-10"),
            ("0-3", 2, true, "0-1"),
            ("0-3,9", 4, false, "3,9"),
        ] {
            let taken = two_sockets().take(&free.parse::<CpuSet>().unwrap().0, count, splits_cores);
            assert_eq!(CpuSet(taken).to_string(), expected, "{count} of {free}");
        }
    }

    #[test]
    fn as_many_are_taken_as_asked_for_and_only_free_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (free, count): (Cpus, _) = ((0..12).filter(|_| random.bool()).collect(), random.usize(..13));
            let taken = two_sockets().take(&free, count, true);
            assert!(taken.is_subset(&free) && taken.len() == count.min(free.len()), "{count} of {free:?}");
        }
    }
}
