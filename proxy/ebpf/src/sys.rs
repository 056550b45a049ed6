//! The `bpf` system call, for objects known only by their pins. aya loads the dataplane's programs; it cannot read a
//! map in batches, change the program behind every kind of pinned link, or load a netfilter program.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::bpf_insn;
use keelson_ebpf as layout;

#[derive(Clone, Copy)]
enum Command {
    MapCreate = 0,
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    MapNextKey = 4,
    ProgramLoad = 5,
    Pin = 6,
    OpenPinned = 7,
    Run = 10,
    Describe = 15,
    MapLookupBatch = 24,
    LinkCreate = 28,
    LinkUpdate = 29,
    LinkDetach = 34,
}

/// # Safety
///
/// Each address in `attributes` must be valid for what the command reads or writes there.
unsafe fn bpf(command: Command, attributes: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the kernel stays within `attributes` itself, and the caller answers for what it points to.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as i32, attributes.as_mut_ptr(), size_of_val(attributes)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Two adjacent 32-bit attributes. The programs are little-endian, so the machine is too.
fn both(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn number(fd: &impl AsRawFd) -> u32 {
    fd.as_raw_fd() as u32
}

fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) fn open_pinned(path: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string, and the result is a new descriptor.
    unless_absent(unsafe { bpf(Command::OpenPinned, &mut [address(path.as_ptr())]).map(|fd| OwnedFd::from_raw_fd(fd)) })
}

pub(crate) fn pin(object: &OwnedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    unsafe { bpf(Command::Pin, &mut [address(path.as_ptr()), number(object).into()]) }.map(drop)
}

/// The start of the kernel's description of a map or a link.
fn describe(object: &OwnedFd) -> io::Result<[u32; 6]> {
    let mut words = [0; 6];
    let mut attributes = [both(number(object), size_of_val(&words) as u32), address(&raw mut words)];
    // SAFETY: the kernel writes at most the size given.
    unsafe { bpf(Command::Describe, &mut attributes) }?;
    Ok(words)
}

/// Runs a packet program once, on `packet`.
pub(crate) fn run<T: Plain>(program: &OwnedFd, packet: &T) -> io::Result<()> {
    // The kernel writes its results into the words that follow.
    let mut attributes = [0; 10];
    attributes[..3].copy_from_slice(&[number(program).into(), size_of::<T>() as u64, address(packet)]);
    // SAFETY: the kernel reads one `T`.
    unsafe { bpf(Command::Run, &mut attributes) }.map(drop)
}

pub(crate) fn create_map(map: &aya_obj::Map) -> io::Result<OwnedFd> {
    let mut attributes =
        [both(map.map_type(), map.key_size()), both(map.value_size(), map.max_entries()), map.map_flags().into()];
    // SAFETY: there is no address, and the result is a new descriptor.
    unsafe { bpf(Command::MapCreate, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

const NETFILTER_ATTACHMENT: u32 = 45;

/// If the verifier refuses the program, the error has the end of what it says.
pub(crate) fn load_netfilter_program(instructions: &[bpf_insn], license: &CStr) -> io::Result<OwnedFd> {
    const NETFILTER_PROGRAM: u32 = 32;
    let load = |log: &mut [u8]| {
        let mut attributes = [
            both(NETFILTER_PROGRAM, instructions.len() as u32),
            address(instructions.as_ptr()),
            address(license.as_ptr()),
            both((!log.is_empty()).into(), log.len() as u32),
            if log.is_empty() { 0 } else { address(log.as_mut_ptr()) },
            0,
            u64::from_le_bytes(*b"keelson_"),
            u64::from_le_bytes(*b"policy\0\0"),
            both(0, NETFILTER_ATTACHMENT),
        ];
        // SAFETY: the kernel reads the instructions and a C string, and writes within `log`. The result is a new
        // descriptor.
        unsafe { bpf(Command::ProgramLoad, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
    };
    load(&mut []).or_else(|error| {
        let mut log = [0; 1024];
        load(&mut log).map_err(|_| {
            let said = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            io::Error::new(error.kind(), format!("{error} {}", said.trim()))
        })
    })
}

/// A program's attachment to a hook.
pub(crate) struct Link(pub(crate) OwnedFd);

impl Link {
    /// `target` is a cgroup's descriptor or a network link's index.
    pub(crate) fn create(program: BorrowedFd, target: u32, attach_type: u32) -> io::Result<Self> {
        let mut attributes = [both(number(&program), target), attach_type.into()];
        // SAFETY: there is no address, and the result is a new descriptor.
        unsafe { bpf(Command::LinkCreate, &mut attributes).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    /// In the calling thread's network namespace. The kernel puts fragments together for as long as the link lasts.
    pub(crate) fn to_netfilter(program: &OwnedFd, family: u32, hook: u32, priority: u32) -> io::Result<Self> {
        const DEFRAGMENT: u32 = 1;
        let mut attributes =
            [number(program).into(), NETFILTER_ATTACHMENT.into(), both(family, hook), both(priority, DEFRAGMENT)];
        // SAFETY: there is no address, and the result is a new descriptor.
        unsafe { bpf(Command::LinkCreate, &mut attributes).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    /// Changes the program with no moment in which there is none.
    pub(crate) fn replace_program(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: there is no address.
        unsafe { bpf(Command::LinkUpdate, &mut [both(number(&self.0), number(&program))]) }.map(drop)
    }

    pub(crate) fn detach(&self) -> io::Result<()> {
        // SAFETY: there is no address.
        unsafe { bpf(Command::LinkDetach, &mut [number(&self.0).into()]) }.map(drop)
    }

    /// The network link's index or the low half of the cgroup's id. Zero once detached.
    pub(crate) fn target(&self) -> io::Result<u32> {
        Ok(describe(&self.0)?[4])
    }
}

/// A type without padding, for which any bytes are a value.
///
/// # Safety
///
/// The type must be that.
pub(crate) unsafe trait Plain: Copy + Default {}

macro_rules! plain {
    ($($name:ident),*) => {
        // SAFETY: `keelson_ebpf` promises this of its types.
        $(unsafe impl Plain for layout::$name {})*
    };
}
plain!(
    Clients, Endpoint, Expiry, Flow, Member, Node, Pair, Prefix, Range, Service, Slot, Totals, Tuple, Visit, Visitor
);
// SAFETY: `keelson_ebpf` promises this of its types.
unsafe impl Plain for layout::policy::Grant {}
// SAFETY: as above.
unsafe impl Plain for layout::policy::Subject {}
// SAFETY: an integer.
unsafe impl Plain for u32 {}

/// A map of any kind that has one value for a key.
pub(crate) struct RawMap<K, V> {
    fd: OwnedFd,
    capacity: u32,
    is_hash: bool,
    entry: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> RawMap<K, V> {
    /// Checks the sizes on which the soundness of all other methods rests.
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        const HASH: u32 = 1;
        const ARRAY: u32 = 2;
        const PREFIX_TRIE: u32 = 11;
        let [kind, _, key_size, value_size, capacity, _] = describe(&fd)?;
        let fits = (key_size as usize, value_size as usize) == (size_of::<K>(), size_of::<V>());
        if !fits || !matches!(kind, HASH | ARRAY | PREFIX_TRIE) {
            return Err(io::Error::other("it has another layout: run `keelson proxy cleanup`"));
        }
        Ok(Self { fd, capacity, is_hash: kind == HASH, entry: PhantomData })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity as usize
    }

    pub(crate) fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::default();
        let mut attributes = [number(&self.fd).into(), address(key), address(&raw mut value)];
        // SAFETY: the kernel reads one key and writes one value.
        Ok(unless_absent(unsafe { bpf(Command::MapLookup, &mut attributes) })?.map(|_| value))
    }

    pub(crate) fn set(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the kernel reads one key and one value.
        unsafe { bpf(Command::MapUpdate, &mut [number(&self.fd).into(), address(key), address(value)]) }.map(drop)
    }

    pub(crate) fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: the kernel reads one key.
        unless_absent(unsafe { bpf(Command::MapDelete, &mut [number(&self.fd).into(), address(key)]) }).map(drop)
    }

    pub(crate) fn for_each(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        if self.is_hash { self.for_each_batch(visit) } else { self.for_each_key(visit) }
    }

    /// Unlike a walk by key, this does not start over when a program deletes the entry that it stands on.
    fn for_each_batch(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        const BATCH: usize = 1024;
        let (mut keys, mut values, mut bucket) = (vec![K::default(); BATCH], vec![V::default(); BATCH], 0_u32);
        loop {
            let (cursor, sizes) = (address(&raw mut bucket), both(BATCH as u32, number(&self.fd)));
            let mut attributes = [cursor, cursor, address(keys.as_mut_ptr()), address(values.as_mut_ptr()), sizes];
            // SAFETY: a hash map's cursor is 32 bits, and the kernel writes at most `BATCH` keys and values.
            let more = unless_absent(unsafe { bpf(Command::MapLookupBatch, &mut attributes) })?.is_some();
            let filled = attributes[4] as u32 as usize;
            keys.iter().zip(&values).take(filled).for_each(|(key, value)| visit(*key, *value));
            if !more {
                return Ok(());
            }
        }
    }

    fn for_each_key(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        let mut last: Option<K> = None;
        loop {
            let mut key = K::default();
            let after = last.as_ref().map_or(0, |last| address(last));
            // SAFETY: the kernel reads one key or none, and writes one.
            let found =
                unsafe { bpf(Command::MapNextKey, &mut [number(&self.fd).into(), after, address(&raw mut key)]) };
            if unless_absent(found)?.is_none() {
                return Ok(());
            }
            if let Some(value) = self.get(&key)? {
                visit(key, value);
            }
            last = Some(key);
        }
    }
}

/// The number by which a program knows the calling thread's network namespace.
pub(crate) fn namespace_cookie() -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0_u64, 8);
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &raw mut len)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(cookie) }
}
