//! The server as clients meet it: a real store, real TLS and HTTP, on loopback.
#![allow(clippy::unwrap_used, clippy::panic)]

mod custom;
mod harness;
mod objects;
mod security;
mod streams;
