//! The whole product, driven through its command line: real hosts, real containers, real packets. These need root.

#![cfg(test)]

mod bad_input;
mod bench;
mod egress;
mod fixture;
mod kubelet;
mod lifecycle;
mod pulls;
