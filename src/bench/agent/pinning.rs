//! Brings both ends of a timed exchange onto one core.
//!
//! Waking a thread on another core takes about as long as a packet's whole path, and whether that happens is up to the
//! kernel's scheduler. On one core a round trip is the cost of the path alone.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Core {
    Any,
    /// The last that a thread may use. Pods that ask for no CPU all may use the same ones.
    Shared,
}

/// Where the thread that made it runs.
pub(super) struct Seat {
    allowed: CpuSet,
    core: Core,
}

impl Seat {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { allowed: sched_getaffinity(THIS_THREAD)?, core: Core::Any })
    }

    /// Costs nothing if the thread is there already.
    pub(super) fn move_to(&mut self, core: Core) -> io::Result<()> {
        if core != self.core {
            sched_setaffinity(THIS_THREAD, &if core == Core::Any { self.allowed } else { last_of(&self.allowed)? })?;
            self.core = core;
        }
        Ok(())
    }
}

fn last_of(cores: &CpuSet) -> nix::Result<CpuSet> {
    let mut one = CpuSet::new();
    one.set((0..CpuSet::count()).rfind(|&core| cores.is_set(core) == Ok(true)).unwrap_or_default())?;
    Ok(one)
}

pub(super) fn on_shared_core<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut seat = Seat::new()?;
    seat.move_to(Core::Shared)?;
    let outcome = work();
    seat.move_to(Core::Any)?;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_has_one_core_meanwhile_and_all_of_its_own_afterwards() {
        let cores = || {
            let allowed = sched_getaffinity(THIS_THREAD).unwrap();
            Vec::from_iter((0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()))
        };
        let before = cores();
        assert_eq!(on_shared_core(|| Ok(cores())).unwrap(), before[before.len() - 1..]);
        assert_eq!(cores(), before);
    }
}
