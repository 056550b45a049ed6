//! The iptables, nftables and IPVS dataplanes.
