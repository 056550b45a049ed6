//! The filter's maps. The proxy sets the sizes given here as 1.

use aya_ebpf::btf_maps::{Array, LpmTrie, LruHashMap};
use aya_ebpf::helpers::bpf_map_lookup_elem;
use aya_ebpf::macros::btf_map;

use crate::layout::{Address, Prefix, Tuple};
use crate::policy::{Connection, Grant, Subject};

#[btf_map(name = "epoch")]
static EPOCH: Array<u32, 1> = Array::new();

#[btf_map(name = "subjects")]
static SUBJECTS: LpmTrie<[u8; size_of::<Prefix>() - 4], Subject, 65536> = LpmTrie::new();

#[btf_map(name = "grants")]
static GRANTS: LpmTrie<[u8; size_of::<Grant>() - 4], u32, 1> = LpmTrie::new();

#[btf_map(name = "connections")]
pub static CONNECTIONS: LruHashMap<Tuple, Connection, 1> = LruHashMap::new();

/// # Safety
///
/// `map` must have keys laid out as `K`, and values as `V`.
#[inline(always)]
unsafe fn find<M, K, V>(map: &'static M, key: &K) -> *mut V {
    // SAFETY: the helper reads one key.
    unsafe { bpf_map_lookup_elem((&raw const *map).cast_mut().cast(), (&raw const *key).cast()).cast() }
}

#[inline(always)]
pub fn epoch() -> u32 {
    EPOCH.get(0).map_or(0, |epoch| *epoch)
}

#[inline(always)]
pub fn subject_at(address: &Address) -> Option<&'static Subject> {
    // SAFETY: a `Prefix` is a length followed by plain bytes. The kernel keeps the value until the program returns.
    unsafe { find::<_, _, Subject>(&SUBJECTS, &Prefix::new(*address, 128)).as_ref() }
}

#[inline(always)]
pub fn is_granted(grant: &Grant) -> bool {
    // SAFETY: a `Grant` is a length followed by plain bytes.
    !unsafe { find::<_, _, u32>(&GRANTS, grant) }.is_null()
}

#[inline(always)]
pub fn connection(opener: &Tuple) -> Option<&'static mut Connection> {
    // SAFETY: the kernel keeps the memory a value of this map until the program returns. Another processor may write it
    // meanwhile, but it is plain integers, and a lost update does no harm.
    unsafe { find::<_, _, Connection>(&CONNECTIONS, opener).as_mut() }
}
