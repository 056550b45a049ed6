//! The service proxy: the service model and the loop that feeds a dataplane.
