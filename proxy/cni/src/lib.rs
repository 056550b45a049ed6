//! The pod network: a CNI plugin over netlink.
