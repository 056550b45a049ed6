//! What a component asks of the operating system and the allocator.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Every HTTP/1.1 watch is a socket, and the usual soft limit of 1,024 would be spent by them.
pub fn raise_descriptor_limit() {
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// Gives free memory back to the kernel. A listing or a burst of requests needs several times the memory that stays in
/// use, and glibc would keep all of it.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: these calls take the allocator's own locks, and touch only its settings and memory that is free.
    unsafe {
        // glibc raises these after a large block is freed, and `malloc_trim` leaves the top of a thread's heap to them.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        libc::malloc_trim(0);
    }
}
