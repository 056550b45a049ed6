//! A packet at a netfilter hook. It begins with its IP header.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::bpf_dynptr_read;

use crate::kernel::View;

/// The kernel's `bpf_nf_ctx`.
#[repr(C)]
pub struct Context {
    state: *const State,
    buffer: *const Buffer,
}

/// The start of the kernel's `nf_hook_state`.
#[repr(C)]
struct State {
    hook: u8,
    family: u8,
}

/// The start of the kernel's `sk_buff`, which no build option changes.
#[repr(C)]
struct Buffer {
    queue: [usize; 3],
    socket: usize,
}

/// What a packet is to the node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    Received,
    Forwarded,
    Sent,
}

/// The verifier refuses reads of kernel memory that the compiler has merged or split, so each is volatile.
macro_rules! field {
    ($pointer:expr, $name:ident) => {{
        let pointer = $pointer;
        // SAFETY: the context and what it points to are valid while the program runs.
        unsafe { (&raw const (*pointer).$name).read_volatile() }
    }};
}

impl Context {
    #[inline(always)]
    pub fn is_v6(&self) -> bool {
        const IPV6: u8 = 10;
        field!(field!(self, state), family) == IPV6
    }

    #[inline(always)]
    pub fn passage(&self) -> Passage {
        const LOCAL_IN: u8 = 1;
        const LOCAL_OUT: u8 = 3;
        match field!(field!(self, state), hook) {
            LOCAL_IN => Passage::Received,
            // IPVS forwards through this hook, and what it forwards has no socket.
            LOCAL_OUT if field!(field!(self, buffer), socket) != 0 => Passage::Sent,
            _ => Passage::Forwarded,
        }
    }

    #[inline(always)]
    pub fn open<'a>(&self, view: &'a mut View) -> Option<Skb<'a>> {
        let buffer = field!(self, buffer);
        // SAFETY: it is the program's own.
        unsafe { view.open(buffer.cast()) }.then_some(Skb(view))
    }
}

/// A type without padding, for which any bytes are a value.
///
/// # Safety
///
/// The type must be that.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($name:ty),*) => {
        // SAFETY: each is an integer.
        $(unsafe impl Plain for $name {})*
    };
}
plain!(u8, u16, u32, u64);
// SAFETY: an array has no gaps.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Skb<'a>(&'a View);

impl Skb<'_> {
    #[inline(always)]
    pub fn load<T: Plain>(self, at: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: on success the helper has filled the whole value, and any bytes are a `T`.
        unsafe {
            let (into, view) = (value.as_mut_ptr().cast(), (&raw const *self.0).cast());
            (bpf_dynptr_read(into, size_of::<T>() as _, view, at as _, 0) == 0).then(|| value.assume_init())
        }
    }
}
