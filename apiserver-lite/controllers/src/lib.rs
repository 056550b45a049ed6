//! The workload, network and lifecycle controllers.
