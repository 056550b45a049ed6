//! Functions of the kernel that are not helpers. Rust cannot declare one, so each is called by a number that the loader
//! replaces. The verifier knows their state by its place on the stack, so that is never moved once filled.

use core::ffi::c_void;
use core::mem::{MaybeUninit, transmute};

use crate::policy::KernelFunction;

macro_rules! call {
    ($function:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(KernelFunction::$function as usize)($($argument),*)
    };
}

/// The kernel's `bpf_dynptr`.
#[repr(C)]
pub struct View(MaybeUninit<[u64; 2]>);

impl View {
    pub const EMPTY: Self = Self(MaybeUninit::uninit());

    /// # Safety
    ///
    /// `buffer` must be the `sk_buff` that the program was given.
    #[inline(always)]
    pub unsafe fn open(&mut self, buffer: *const c_void) -> bool {
        // SAFETY: the function has this signature, and fills `self`.
        unsafe { call!(OpenPacket(buffer => *const c_void, 0 => u64, self => *mut Self) -> i32) == 0 }
    }
}

/// Whether `holds` for an index below `len`. The verifier walks each turn of an ordinary loop, but not of this one.
#[inline(always)]
pub fn any_below(len: u32, mut holds: impl FnMut(u32) -> bool) -> bool {
    let mut state = MaybeUninit::<u64>::uninit();
    let state = state.as_mut_ptr();
    // SAFETY: the functions have these signatures. A loop that fails to begin is empty, and is ended like any other.
    unsafe {
        call!(BeginLoop(state => *mut u64, 0 => i32, len.cast_signed() => i32) -> i32);
        let found = loop {
            match call!(NextTurn(state => *mut u64) -> *const u32).as_ref() {
                Some(&index) if holds(index) => break true,
                Some(_) => {}
                None => break false,
            }
        };
        call!(EndLoop(state => *mut u64) -> ());
        found
    }
}
