//! What a frontend's entries become at a change: a new generation, or a long backend list edited where it lies.

use std::collections::HashSet;

use keelson_dataplane::{Frontend, FrontendKey};
use keelson_ebpf::Service;

use crate::encode::Entries;

/// A list up to this long is cheap to write again, and then changes in one step.
const LONGEST_REWRITTEN: usize = 100;

/// `None` if `old` is that frontend already.
pub(crate) fn successor(old: &Entries, key: &FrontendKey, frontend: &Frontend) -> Option<Entries> {
    if let Some(service) = old.service {
        let mut edited = Entries::new(key, frontend, service.generation);
        if is_editable(old) && is_editable(&edited) && old.ranges == edited.ranges {
            keep_places(&mut edited, old);
            return (edited != *old).then_some(edited);
        }
        if edited == *old {
            return None;
        }
    }
    Some(Entries::new(key, frontend, old.next_generation()))
}

/// Whether the slots are one long list with no leftovers, in an order that means nothing.
fn is_editable(entries: &Entries) -> bool {
    let Entries { service: Some(service), slots, .. } = entries else { return false };
    slots.len() > LONGEST_REWRITTEN
        && !service.has(Service::MAGLEV)
        && service.internal == service.external
        && (service.internal.first, service.internal.len as usize) == (0, slots.len())
        && slots.iter().zip(0..).all(|((slot, _), index)| (slot.generation, slot.index) == (service.generation, index))
}

/// Leaves each backend in the slot that it has in `old`, if the list still reaches there. The others fill the gaps.
fn keep_places(new: &mut Entries, old: &Entries) {
    let wanted = Vec::from_iter(new.slots.iter().map(|(_, backend)| *backend));
    let mut unplaced = HashSet::<_>::from_iter(&wanted);
    let mut gaps = Vec::new();
    for (index, (_, place)) in new.slots.iter_mut().enumerate() {
        match old.slots.get(index).filter(|(_, backend)| unplaced.remove(backend)) {
            Some((_, backend)) => *place = *backend,
            None => gaps.push(place),
        }
    }
    let rest = wanted.iter().filter(|backend| unplaced.contains(backend));
    gaps.into_iter().zip(rest).for_each(|(place, backend)| *place = *backend);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::net::{IpAddr, Ipv4Addr};

    use fastrand::Rng;
    use keelson_dataplane::{Backend, Balancing, Protocol, Target};

    use super::*;

    const KEY: FrontendKey =
        FrontendKey { ip: IpAddr::V4(Ipv4Addr::new(10, 96, 0, 1)), port: 80, protocol: Protocol::Tcp };

    fn on_ports(ports: impl IntoIterator<Item = u16>) -> Frontend {
        let backends = ports.into_iter().map(|port| Backend { ip: [10, 244, 0, 1].into(), port });
        Frontend::new(Target::backends_or(backends, Target::Refuse))
    }

    #[test]
    fn a_change_to_a_long_list_writes_no_more_slots_than_backends_change() {
        let (mut rng, mut ports) = (Rng::with_seed(1), BTreeSet::from_iter(0..300));
        let mut held = Entries::new(&KEY, &on_ports(ports.clone()), 7);
        for _ in 0..200 {
            let toggled = BTreeSet::from_iter((0..rng.usize(1..8)).map(|_| rng.u16(..500)));
            ports = &ports ^ &toggled;
            let wanted = on_ports(ports.clone());
            let new = successor(&held, &KEY, &wanted).unwrap();
            assert!(new.slots_beyond(&held).count() <= toggled.len());
            assert_eq!(successor(&new, &KEY, &wanted), None);
            assert_eq!((new.slots.len(), new.frontend()), (ports.len(), Some(wanted)));
            held = new;
        }
    }

    #[test]
    fn an_edit_that_was_cut_short_is_made_good() {
        let whole = Entries::new(&KEY, &on_ports(0..200), 0);
        let (mut moved, mut appended) = (whole.clone(), whole.clone());
        moved.slots[3].1 = moved.slots[199].1;
        appended.slots = Entries::new(&KEY, &on_ports(0..201), 0).slots;
        for held in [moved, appended] {
            let new = successor(&held, &KEY, &on_ports(0..200)).unwrap();
            assert_eq!((new.slots.len(), new.frontend()), (200, whole.frontend()));
        }
    }

    #[test]
    fn any_other_change_makes_a_new_generation() {
        let long = on_ports(0..200);
        let held = Entries::new(&KEY, &long, 7);
        for wanted in [
            on_ports(0..100),
            Frontend { balancing: Balancing::Maglev, ..long.clone() },
            Frontend { external: Target::Drop, ..long.clone() },
            Frontend { source_ranges: Some(["10.0.0.0/8".parse().unwrap()].into()), ..long },
        ] {
            assert_eq!(successor(&held, &KEY, &wanted), Some(Entries::new(&KEY, &wanted, 8)));
        }
    }
}
