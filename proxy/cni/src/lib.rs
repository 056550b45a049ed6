//! The pod network.
//!
//! The [`agent`] runs on every host. It watches Nodes, writes the runtime's CNI configuration once its own node has pod
//! ranges, and keeps a route to the ranges of every other node, through a `tunnel` where they share no link. The
//! runtime then calls the [`plugin`] for each sandbox,
//! which leases an address and joins the sandbox to the node with a routed veth pair. Both work through [`netlink`].

pub mod agent;
mod bandwidth;
mod config;
mod leases;
pub mod netlink;
pub mod plugin;
mod routes;
mod tunnel;
mod veth;
