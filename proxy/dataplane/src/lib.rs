//! The contract between the service model and the kernel.
