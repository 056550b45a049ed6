//! The eBPF dataplane.
