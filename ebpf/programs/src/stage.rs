//! Functions that the verifier checks once.
//!
//! It walks an ordinary function again for each call, each turn of a loop and each way of getting there, which on
//! Linux 6.12 takes the packet programs past its limit of a million steps. An exported function it checks alone, for
//! any arguments. Those must be integers, the packet, or pointers to plain data that the function tests for null.

/// Tests the reference arguments of an exported function for null, which the compiler would otherwise know better
/// than to do.
macro_rules! arguments {
    ($($name:ident),+ else $fallback:expr) => {
        $(let Some($name) = core::hint::black_box(Some($name)) else { return $fallback };)+
    };
}

pub(crate) use arguments;
