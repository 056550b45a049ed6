//! The server as clients meet it: a real store, real TLS and HTTP, on loopback.
#![allow(clippy::unwrap_used, clippy::panic)]

mod aggregation;
mod audit;
mod conversion;
mod custom;
mod etcd;
mod harness;
mod identity;
mod objects;
mod peer;
mod policies;
mod port;
mod security;
mod servers;
mod streams;
mod webhooks;
