//! A packet in the kernel's hands. The kernel checks the bounds of every access made here.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;

use aya_ebpf::bindings::{self, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;

use crate::checksum::Sum;
use crate::layout::{Expiry, Hook, TCP, Tuple};

pub const LOOPBACK: u32 = 1;
pub const ETHERNET_HEADER: u32 = 14;

/// Put in a packet that a program sends on, so that the next hook leaves it alone. Unlike the firewall mark, this field
/// carries nothing of anybody else's from one link to another.
const TRANSLATED: u32 = 0x6b6c;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Verdict {
    /// On to other programs on the link, and then the kernel.
    Next = -1,
    Drop = 2,
    Redirect = 7,
}

/// A type without padding, for which any bytes are a value.
///
/// # Safety
///
/// The type must be that.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($name:ty),*) => {
        // SAFETY: each is an integer, or made of integers without a gap.
        $(unsafe impl Plain for $name {})*
    };
}
plain!(u8, u16, u32, u64, Expiry);
// SAFETY: an array has no gaps.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// The verifier refuses reads of the context that the compiler has merged or split, so each is volatile.
macro_rules! field {
    ($skb:expr, $name:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$skb.raw()).$name).read_volatile() }
    };
}

/// The verifier knows a function's packet argument by this name.
#[allow(non_camel_case_types)]
#[repr(transparent)]
pub struct __sk_buff(UnsafeCell<bindings::__sk_buff>);

pub type Skb = &'static __sk_buff;

pub fn of(context: &TcContext) -> Skb {
    // SAFETY: the context is valid while the program runs, and is only reached through the cell.
    unsafe { &*context.skb.skb.cast() }
}

impl __sk_buff {
    pub fn raw(&self) -> *mut bindings::__sk_buff {
        self.0.get()
    }

    pub fn len(&self) -> u32 {
        field!(self, len)
    }

    pub fn link(&self) -> u32 {
        field!(self, ifindex)
    }

    pub fn ether_type(&self) -> u16 {
        u16::from_be(field!(self, protocol) as u16)
    }

    pub fn has_vlan_tag(&self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// Whether a process of the node sent it.
    pub fn is_local(&self) -> bool {
        field!(self, ingress_ifindex) == 0
    }

    /// Whether a program has translated it already. Only the first hook to ask is told so.
    pub fn take_translated(&self) -> bool {
        let translated = field!(self, tc_index) == TRANSLATED;
        if translated {
            self.set_index(0);
        }
        translated
    }

    fn set_index(&self, index: u32) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.raw()).tc_index).write_volatile(index) }
    }

    #[inline(always)]
    pub fn load<T: Plain>(&self, at: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: on success the helper has filled the whole value, and any bytes are a `T`.
        unsafe {
            let failed =
                helpers::bpf_skb_load_bytes(self.raw().cast(), at, value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (failed == 0).then(|| value.assume_init())
        }
    }

    /// Fills the first `len` bytes of `buffer`.
    #[inline(always)]
    pub fn load_part<T: Plain>(&self, at: u32, buffer: &mut T, len: u32) -> Option<()> {
        let len = within::<T>(len)?;
        // SAFETY: `len` bytes fit, and any bytes are a `T`.
        ok(unsafe { helpers::bpf_skb_load_bytes(self.raw().cast(), at, (&raw mut *buffer).cast(), len) })
    }

    /// Writes bytes whose change a checksum in the packet makes up for.
    #[inline(always)]
    pub fn store_balanced<T: Plain>(&self, at: u32, value: &T) -> Option<()> {
        // SAFETY: the helper reads one `T`.
        ok(unsafe {
            helpers::bpf_skb_store_bytes(self.raw(), at, (&raw const *value).cast(), size_of::<T>() as u32, 0)
        })
    }

    /// Writes bytes, and corrects the sum that the network card may have taken over the whole packet.
    #[inline(always)]
    pub fn store<T: Plain>(&self, at: u32, value: &T) -> Option<()> {
        self.store_unchecked(at, value, size_of::<T>() as u32)
    }

    #[inline(always)]
    pub fn store_part<T: Plain>(&self, at: u32, value: &T, len: u32) -> Option<()> {
        self.store_unchecked(at, value, within::<T>(len)?)
    }

    #[inline(always)]
    fn store_unchecked<T: Plain>(&self, at: u32, value: &T, len: u32) -> Option<()> {
        let flags = BPF_F_RECOMPUTE_CSUM.into();
        // SAFETY: both callers keep `len` within a `T`.
        ok(unsafe { helpers::bpf_skb_store_bytes(self.raw(), at, (&raw const *value).cast(), len, flags) })
    }

    #[inline(always)]
    pub fn adjust_ip_checksum(&self, at: u32, change: Sum) -> Option<()> {
        // SAFETY: the helper takes only numbers.
        ok(unsafe { helpers::bpf_l3_csum_replace(self.raw(), at, 0, change.folded().into(), 0) })
    }

    /// Also right for a checksum that the network card has yet to finish.
    #[inline(always)]
    pub fn adjust_transport_checksum(&self, at: u32, change: Sum, flags: u32) -> Option<()> {
        // SAFETY: the helper takes only numbers.
        ok(unsafe { helpers::bpf_l4_csum_replace(self.raw(), at, 0, change.folded().into(), flags.into()) })
    }

    pub fn resize(&self, len: u32) -> Option<()> {
        // SAFETY: the helper takes only numbers.
        ok(unsafe { helpers::bpf_skb_change_tail(self.raw(), len, 0) })
    }

    pub fn add_link_header(&self) -> Option<()> {
        // SAFETY: the helper takes only numbers.
        ok(unsafe { helpers::bpf_skb_change_head(self.raw(), ETHERNET_HEADER, 0) })
    }

    /// Sends a copy through this link's `hook`.
    pub fn repeat(&self, hook: Hook) {
        let flags = if hook == Hook::INGRESS { BPF_F_INGRESS.into() } else { 0 };
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_clone_redirect(self.raw(), self.link(), flags) };
    }

    /// Sends the packet, as it is, to its next hop on `link`.
    pub fn redirect(&self, link: u32) -> Verdict {
        const PACKET_HOST: u32 = 0;
        self.set_index(TRANSLATED);
        // On a bridge's port a packet for the node counts as another host's, and loopback would leave it so.
        // SAFETY: the helper takes only a number.
        unsafe { helpers::bpf_skb_change_type(self.raw(), PACKET_HOST) };
        // SAFETY: the helper takes no next hop with a length of zero.
        let verdict = unsafe { helpers::bpf_redirect_neigh(link, core::ptr::null_mut(), 0, 0) };
        if verdict == Verdict::Redirect as i64 { Verdict::Redirect } else { Verdict::Drop }
    }

    /// Whether a TCP or UDP socket of the node would take a packet like this.
    #[inline(never)]
    pub fn has_socket_for(&self, tuple: &Tuple) -> bool {
        const THIS_NAMESPACE: u64 = u64::MAX;
        let ports = u32::from(tuple.source_port) | u32::from(tuple.destination_port) << 16;
        let short = [tuple.source.v4(), tuple.destination.v4(), ports];
        let lookup = |key: *const u32, len| {
            let key = key.cast_mut().cast();
            // SAFETY: each key is `len` bytes of a `bpf_sock_tuple`, and a socket that was found is released once.
            unsafe {
                let socket = if tuple.protocol == TCP {
                    helpers::bpf_skc_lookup_tcp(self.raw().cast(), key, len, THIS_NAMESPACE, 0)
                } else {
                    helpers::bpf_sk_lookup_udp(self.raw().cast(), key, len, THIS_NAMESPACE, 0)
                };
                if socket.is_null() {
                    return false;
                }
                helpers::bpf_sk_release(socket.cast());
                true
            }
        };
        if tuple.source.is_v4() { lookup(short.as_ptr(), 12) } else { lookup((&raw const *tuple).cast(), 36) }
    }
}

#[inline(always)]
fn ok(result: i64) -> Option<()> {
    (result == 0).then_some(())
}

/// Checks that `len` is from one to the size of `T`, in a form that the verifier can follow.
#[inline(always)]
fn within<T>(len: u32) -> Option<u32> {
    let last = core::hint::black_box(u64::from(len).wrapping_sub(1));
    (last < size_of::<T>() as u64).then(|| (last + 1) as u32)
}
