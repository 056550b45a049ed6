//! The compiled kernel programs and the map types that they share with the proxy.
//!
//! `cargo xtask bpf` builds [`OBJECT`] and [`POLICY_OBJECT`] from `programs/`. They are committed, so that using
//! Keelson takes no BPF toolchain.

#![no_std]

mod layout;
pub mod policy;

pub use layout::*;

/// An ELF parser reads its headers in place.
#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../programs.o"));

/// The programs and the definitions of their maps, as one ELF object.
pub static OBJECT: &[u8] = &ALIGNED.0;

static ALIGNED_POLICY: &Aligned<[u8]> = &Aligned(*include_bytes!("../policy.o"));

/// The same for the policy filter, which a node loads only when the cluster has a NetworkPolicy.
pub static POLICY_OBJECT: &[u8] = &ALIGNED_POLICY.0;
