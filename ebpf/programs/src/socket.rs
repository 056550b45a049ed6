//! Translating a TCP connection once, at its socket. Whatever is left alone here still meets the packet path.

use core::ffi::c_void;
use core::ptr::null_mut;

use aya_ebpf::bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock_addr};
use aya_ebpf::helpers::generated::{bpf_get_netns_cookie, bpf_set_retval, bpf_sk_storage_delete, bpf_sk_storage_get};
use aya_ebpf::programs::{SockAddrContext, SockContext};

use crate::balance::{self, Choice, Request};
use crate::layout::{Address, Clients, Endpoint, Pair, Service, TCP};
use crate::maps::{FRONTENDS, SOCKETS, active_node, count, find, random};

const PROCEED: i32 = 1;
const FAIL: i32 = 0;
const ECONNREFUSED: i32 = 111;

/// The verifier refuses reads of the context that the compiler has merged or split, so each is volatile.
macro_rules! get {
    ($call:expr, $($field:tt)*) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$call.0).$($field)*).read_volatile() }
    };
}

macro_rules! set {
    ($call:expr, $value:expr, $($field:tt)*) => {{
        let value = $value;
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*$call.0).$($field)*).write_volatile(value) }
    }};
}

/// A system call that passes or returns an address.
pub struct Call<const V6: bool>(*mut bpf_sock_addr);

impl<const V6: bool> Call<V6> {
    pub fn new(context: &SockAddrContext) -> Self {
        Self(context.sock_addr)
    }

    #[inline(always)]
    pub fn connect(&self) -> i32 {
        if get!(self, protocol) != TCP.into() {
            return PROCEED;
        }
        let socket = self.socket();
        // A socket whose connection failed can be used again.
        socket.forget();
        let mut pair = Pair { frontend: self.address(), backend: Endpoint::default() };
        let Some(request) = self.request(&pair.frontend) else { return PROCEED };
        match balance::choose(&request, &mut pair) {
            Choice::Backend if socket.remember(&pair) => self.set_address(&pair.backend),
            Choice::Backend | Choice::Drop => {}
            Choice::Refuse => {
                // SAFETY: the helper takes only a number.
                unsafe { bpf_set_retval(-ECONNREFUSED) };
                return FAIL;
            }
        }
        PROCEED
    }

    #[inline(always)]
    fn request(&self, frontend: &Endpoint) -> Option<Request> {
        let service = find(&FRONTENDS, frontend)?;
        // SAFETY: the context is valid while the program runs.
        let namespace = unsafe { bpf_get_netns_cookie(self.0.cast()) };
        let client = if namespace == active_node()?.namespace { Clients::NODE } else { Clients::POD };
        // The source is not chosen yet, so it can be neither checked nor replaced here. A pod's loopback is its own.
        let needs_packets = service.has(Service::RESTRICTED)
            || client == Clients::POD && (service.masquerade.contains(client) || frontend.address.is_loopback());
        // For affinity the namespace stands in for the source, in the multicast range where no real source lies.
        (!needs_packets).then(|| Request { source: Address { head: 0xff, tail: namespace }, client, hash: random() })
    }

    #[inline(always)]
    pub fn name_peer(&self) -> i32 {
        if let Some(pair) = self.socket().recall() {
            self.set_address(&pair.frontend);
        }
        PROCEED
    }

    #[inline(always)]
    fn socket(&self) -> Socket {
        Socket(get!(self, __bindgen_anon_1.sk).cast())
    }

    #[inline(always)]
    fn address(&self) -> Endpoint {
        let join = |first: u32, second: u32| u64::from(first) | u64::from(second) << 32;
        let address = if V6 {
            let head = join(get!(self, user_ip6[0]), get!(self, user_ip6[1]));
            Address { head, tail: join(get!(self, user_ip6[2]), get!(self, user_ip6[3])) }
        } else {
            Address::from_v4(get!(self, user_ip4))
        };
        Endpoint::new(address, get!(self, user_port) as u16, TCP)
    }

    #[inline(always)]
    fn set_address(&self, endpoint: &Endpoint) {
        let address = endpoint.address;
        if V6 {
            set!(self, address.head as u32, user_ip6[0]);
            set!(self, (address.head >> 32) as u32, user_ip6[1]);
            set!(self, address.tail as u32, user_ip6[2]);
            set!(self, address.v4(), user_ip6[3]);
        } else {
            set!(self, address.v4(), user_ip4);
        }
        set!(self, endpoint.port.into(), user_port);
    }
}

#[inline(always)]
pub fn release(context: &SockContext) -> i32 {
    Socket(context.sock.cast()).uncount();
    PROCEED
}

/// A socket, for the translation that is stored with it and freed with it.
struct Socket(*mut c_void);

impl Socket {
    #[inline(always)]
    fn storage(&self, initial: *mut Pair, flags: u32) -> Option<&Pair> {
        let map = (&raw const SOCKETS).cast_mut().cast();
        // SAFETY: the helper only reads `initial`, which is null or a `Pair`, and returns null or a `Pair`.
        unsafe { bpf_sk_storage_get(map, self.0, initial.cast(), flags.into()).cast::<Pair>().as_ref() }
    }

    #[inline(always)]
    fn recall(&self) -> Option<&Pair> {
        self.storage(null_mut(), 0)
    }

    #[inline(always)]
    fn remember(&self, pair: &Pair) -> bool {
        let stored = self.storage((&raw const *pair).cast_mut(), BPF_SK_STORAGE_GET_F_CREATE).is_some();
        if stored {
            balance::connection_opened(pair);
            count(|totals| &mut totals.sockets, 1);
        }
        stored
    }

    #[inline(always)]
    fn uncount(&self) -> bool {
        let Some(pair) = self.recall() else { return false };
        balance::connection_closed(pair);
        count(|totals| &mut totals.sockets, -1);
        true
    }

    #[inline(always)]
    fn forget(&self) {
        if self.uncount() {
            // SAFETY: the socket is the call's own, and no reference to its storage is left.
            unsafe { bpf_sk_storage_delete((&raw const SOCKETS).cast_mut().cast(), self.0) };
        }
    }
}
