//! The kubelet's HTTPS server: logs, streams, statistics and metrics.
