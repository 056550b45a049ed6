//! Maglev hashing: a table in which each backend has an equal share, and few places change hands when one leaves.

use keelson_ebpf::Endpoint;

/// Primes. A pool takes the first that gives each backend ten places, so most flows move when it crosses to the next.
const SIZES: [usize; 3] = [1021, 16_381, 65_537];

/// Depends on nothing but `backends`, so that all nodes build the same table.
pub(crate) fn table(backends: &[Endpoint]) -> Vec<Endpoint> {
    let size = SIZES.into_iter().find(|size| backends.len() * 10 <= *size).unwrap_or(SIZES[2]);
    if backends.len() <= 1 || backends.len() > size {
        return backends.to_vec();
    }
    // Each backend walks the table from a place and by a step of its own, and they take the next free place in turn.
    let walk = |backend| (hash(backend, 1) % size, hash(backend, 2) % (size - 1) + 1);
    let mut walks: Vec<_> = backends.iter().map(walk).collect();
    let mut places = vec![None; size];
    for turn in (0..backends.len()).cycle().take(size) {
        let (place, step) = &mut walks[turn];
        while places[*place].is_some() {
            *place = (*place + *step) % size;
        }
        places[*place] = Some(backends[turn]);
    }
    places.into_iter().flatten().collect()
}

/// Written out because the standard library's hash may change between releases.
fn hash(backend: &Endpoint, seed: u64) -> usize {
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    ([backend.address.head, backend.address.tail, backend.port.into()].into_iter().fold(seed, mix) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use keelson_ebpf::{Address, TCP};

    use super::*;

    fn backends(count: u32) -> Vec<Endpoint> {
        (0..count).map(|n| Endpoint::new(Address::from_v4((0x0af4_0000 + n).to_be()), 80, TCP)).collect()
    }

    #[test]
    fn shares_differ_by_at_most_one_place() {
        for count in [2, 7, 102, 103] {
            let (backends, table) = (backends(count), table(&backends(count)));
            let share = table.len() / backends.len();
            let places = |backend| table.iter().filter(|place| *place == backend).count();
            assert!(backends.iter().all(|backend| (share..=share + 1).contains(&places(backend))), "{count}");
        }
    }

    #[test]
    fn few_places_of_others_move_when_a_backend_leaves() {
        let all = backends(10);
        let (before, after) = (table(&all), table(&all[1..]));
        let moved = before.iter().zip(&after).filter(|(old, new)| old != new && **old != all[0]).count();
        assert!(moved < before.len() / 20, "{moved} moved");
    }
}
