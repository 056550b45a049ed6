//! The kernel half of the eBPF dataplane.
//!
//! A TCP socket is pointed at a backend once, in [`socket`]. All else is translated packet by packet in [`path`]:
//! [`packet`] reads the headers, [`flow`] finds the translation or has [`open`] plan one, and [`rewrite`] applies it.
//! Destinations change at ingress and sources at egress, so the kernel still routes, filters and fragments in between.
//!
//! A program has 512 bytes of stack for all its frames, and a function that is not inlined can return only an integer.
//! That is why large values are filled in through `&mut`, and why `#[inline(never)]` marks off the large frames.
//! [`stage`] says why some functions are exported.

#![no_std]
#![no_main]
// The target offers no atomic read-modify-write through `core::sync`, although the instruction exists.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod balance;
mod checksum;
mod flow;
mod fragment;
mod icmp;
#[allow(dead_code, reason = "some of it is for the proxy")]
#[path = "../../src/layout.rs"]
mod layout;
mod maps;
mod open;
mod packet;
mod path;
mod refuse;
mod rewrite;
mod route;
mod skb;
mod socket;
mod stage;

use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr, classifier};
use aya_ebpf::programs::{SockAddrContext, SockContext, TcContext};

use crate::layout::{Expiry, Hook};
use crate::skb::Verdict;
use crate::socket::Call;

#[cgroup_sock_addr(connect4)]
pub fn connect4(context: SockAddrContext) -> i32 {
    Call::<false>::new(&context).connect()
}

#[cgroup_sock_addr(connect6)]
pub fn connect6(context: SockAddrContext) -> i32 {
    Call::<true>::new(&context).connect()
}

#[cgroup_sock_addr(getpeername4)]
pub fn getpeername4(context: SockAddrContext) -> i32 {
    Call::<false>::new(&context).name_peer()
}

#[cgroup_sock_addr(getpeername6)]
pub fn getpeername6(context: SockAddrContext) -> i32 {
    Call::<true>::new(&context).name_peer()
}

#[cgroup_sock(sock_release)]
pub fn release(context: SockContext) -> i32 {
    socket::release(&context)
}

#[classifier]
pub fn ingress(context: TcContext) -> i32 {
    path::handle(skb::of(&context), Hook::INGRESS) as i32
}

#[classifier]
pub fn egress(context: TcContext) -> i32 {
    path::handle(skb::of(&context), Hook::EGRESS) as i32
}

/// Attached nowhere. The proxy runs it to end an idle flow, since only a program can lower a counter atomically.
#[classifier]
pub fn expire(context: TcContext) -> i32 {
    if let Some(expiry) = skb::of(&context).load::<Expiry>(0) {
        flow::expire(&expiry);
    }
    Verdict::Drop as i32
}

/// The kernel keeps its route lookup for programs under a licence compatible with its own.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
