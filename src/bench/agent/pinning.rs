//! Brings both ends of a timed exchange onto one core.
//!
//! Waking a thread on another core takes about as long as a packet's whole path, and whether that happens is up to the
//! kernel's scheduler. On one core a round trip is the cost of the path alone.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Runs `work` on the last core that this thread may use. Pods that ask for no CPU all may use the same ones.
pub(super) fn on_shared_core<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (allowed, mut one) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
    one.set((0..CpuSet::count()).rfind(|&core| allowed.is_set(core) == Ok(true)).unwrap_or_default())?;
    sched_setaffinity(THIS_THREAD, &one)?;
    let outcome = work();
    sched_setaffinity(THIS_THREAD, &allowed)?;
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
