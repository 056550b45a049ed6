//! The machine under the kubelet: capacity, cgroups, statistics and pressure.
