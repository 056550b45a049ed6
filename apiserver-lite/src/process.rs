//! What the server asks of the operating system and the allocator.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Every HTTP/1.1 watch is a socket, and the usual soft limit of 1,024 would be spent by them.
pub(crate) fn raise_descriptor_limit() {
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// glibc keeps the pages that a burst of requests has freed, unless it is told to give them back.
pub(crate) fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: the call has no preconditions. It locks each arena itself, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
