//! The maps, and the few kernel services that every program uses. The proxy sets the sizes given here as 1.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, MapDef, SkStorage};
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_map_lookup_elem};
use aya_ebpf::macros::btf_map;

use crate::fragment::{HELD_FRAGMENTS, Held};
use crate::layout::{
    Address, Clients, Endpoint, Flow, Member, Node, Pair, Prefix, Range, Service, Slot, Totals, Tuple, Visit, Visitor,
};

/// A hash map whose entries take memory only while they exist.
type Table<K, V> = HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map(name = "node")]
static NODE: Array<Node, 1> = Array::new();

#[btf_map(name = "totals")]
static TOTALS: Array<Totals, 1> = Array::new();

#[btf_map(name = "clients")]
static CLIENTS: LpmTrie<[u8; size_of::<Prefix>() - 4], Clients, 65536> = LpmTrie::new();

/// The links whose packets begin with the IP header, such as tunnels.
#[btf_map(name = "bare_links")]
pub static BARE_LINKS: HashMap<u32, u32, 1024, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map(name = "frontends")]
pub static FRONTENDS: Table<Endpoint, Service> = Table::new();

#[btf_map(name = "slots")]
pub static SLOTS: Table<Slot, Endpoint> = Table::new();

#[btf_map(name = "ranges")]
static RANGES: LpmTrie<[u8; size_of::<Range>() - 4], u32, 1> = LpmTrie::new();

#[btf_map(name = "members")]
pub static MEMBERS: Table<Pair, Member> = Table::new();

#[btf_map(name = "affinity")]
pub static AFFINITY: Table<Visitor, Visit> = Table::new();

#[btf_map(name = "flows")]
pub static FLOWS: Table<Tuple, Flow> = Table::new();

/// What became of the first fragment of each recent datagram.
#[btf_map(name = "datagrams")]
pub static DATAGRAMS: LruHashMap<Tuple, Flow, 4096> = LruHashMap::new();

#[btf_map(name = "held")]
pub static HELD: Array<Held, HELD_FRAGMENTS> = Array::new();

#[btf_map(name = "sockets")]
pub static SOCKETS: SkStorage<Pair> = SkStorage::new();

/// Looks a value up in place.
#[allow(clippy::mut_from_ref, reason = "the value lies in the kernel, not in `map`")]
#[inline(always)]
pub fn find<K, V>(map: &'static impl MapDef<Key = K, Value = V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps the memory a value of this map until the program returns. Another processor may write it
    // meanwhile, but it is plain integers, and those that must not lose an update change only through `add`.
    unsafe { bpf_map_lookup_elem((&raw const *map).cast_mut().cast(), (&raw const *key).cast()).cast::<V>().as_mut() }
}

/// Adds atomically, and returns the value before.
#[inline(always)]
pub fn add(counter: &mut u64, amount: i64) -> u64 {
    // With a relaxed ordering LLVM 22 picks the instruction that returns nothing, and goes on as if it had.
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(counter, amount as u64) }
}

#[inline(always)]
pub fn count(counter: impl FnOnce(&mut Totals) -> &mut u64, amount: i64) -> u64 {
    find(&TOTALS, &0).map_or(0, |totals| add(counter(totals), amount))
}

/// The node's settings, if it takes new flows.
#[inline(always)]
pub fn active_node() -> Option<&'static Node> {
    NODE.get(0).filter(|node| node.active != 0)
}

#[inline(never)]
pub fn client_at(address: &Address) -> Clients {
    let prefix = Prefix::new(*address, 128);
    // SAFETY: a `Prefix` is a length followed by that many plain bytes, as the map's key is.
    let key = unsafe { &*(&raw const prefix).cast::<Key<_>>() };
    CLIENTS.get(key).map_or(Clients::OUTSIDE, |client| *client)
}

#[inline(never)]
pub fn in_range(frontend: &Endpoint, generation: u32, source: &Address) -> bool {
    let range = Range { bits: Range::FIXED_BITS + 128, generation, frontend: *frontend, source: *source };
    // SAFETY: a `Range` is a length followed by that many plain bytes, as the map's key is.
    RANGES.get(unsafe { &*(&raw const range).cast::<Key<_>>() }).is_some()
}

pub const SECOND: u64 = 1_000_000_000;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { bpf_get_prandom_u32() }
}
