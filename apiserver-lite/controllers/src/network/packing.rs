//! Fits endpoints into slices with as few writes as possible, since every node receives each one.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use kube::api::ObjectMeta;

use super::backends::{Family, Port};
use crate::observe::{Change, Key, Object, Term, Typed, World};
use crate::plan::{Pass, Plan, Step};
use crate::pods;
use crate::values::{non_empty, set};

pub(super) const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// Endpoints by what all those in one slice must share. A group with none still gets a slice.
pub(super) type Groups = BTreeMap<(Family, Vec<Port>), Vec<Endpoint>>;

/// A controller that writes slices.
pub(super) struct Packer {
    pub manager: &'static str,
    pub slice_size: usize,
}

impl Packer {
    /// Wakes the `Owner` of one of our slices that changed.
    pub(super) fn wake<Owner: Typed>(&self, change: &Change, keys: &mut Vec<Key>) {
        let slices = change.of::<EndpointSlice>().into_iter().flat_map(|changed| changed.sides());
        let ours = slices.filter(|slice| slice.label(MANAGER_LABEL) == Some(self.manager));
        keys.extend(ours.filter_map(|slice| Some(Key::of::<Owner>(slice.namespace(), slice.label(SERVICE_LABEL)?))));
    }

    fn slices<'w>(&self, world: &'w World, key: &Key) -> Vec<&'w EndpointSlice> {
        let slices = world.find::<EndpointSlice>(Term::Labelled(&key.namespace, (SERVICE_LABEL, &key.name)));
        slices.filter(|slice| slice.label(MANAGER_LABEL) == Some(self.manager) && !slice.is_deleting()).collect()
    }

    pub(super) fn remove_all(&self, pass: &Pass, plan: &mut Plan) {
        plan.extend(self.slices(pass.world, pass.key).into_iter().map(|slice| Step::delete(slice)));
    }

    /// Makes the slices of `owner` hold exactly `groups`, with the labels and annotations of `meta`.
    pub(super) fn pack(&self, pass: &Pass, owner: &dyn Object, mut meta: ObjectMeta, groups: Groups, plan: &mut Plan) {
        set(&mut meta.labels, SERVICE_LABEL, owner.name());
        set(&mut meta.labels, MANAGER_LABEL, self.manager);
        let (mut unused, foreign): (Vec<_>, Vec<_>) =
            self.slices(pass.world, pass.key).into_iter().partition(|slice| slice.is_controlled_by(owner));

        let (mut filled, mut homeless) = (Vec::new(), Vec::new());
        for ((family, mut ports), endpoints) in groups {
            let blank = blank_slice(family, &ports);
            ports.sort();
            let fits = |slice: &mut &EndpointSlice| slice.address_type == family.name() && sorted_ports(slice) == ports;
            let existing: Vec<_> = unused.extract_if(.., fits).collect();
            let mut contents = self.distribute(&existing, endpoints).into_iter();
            for slice in existing {
                match contents.next().flatten() {
                    Some(endpoints) => filled.push((slice, EndpointSlice { endpoints, ..slice.clone() })),
                    None => unused.push(slice),
                }
            }
            homeless.extend(contents.flatten().map(|endpoints| EndpointSlice { endpoints, ..blank.clone() }));
        }

        // New slices come first and deletions last, so that no endpoint is missing in between.
        for wanted in homeless {
            if let Some(index) = unused.iter().position(|slice| slice.address_type == wanted.address_type) {
                let slice = unused.remove(index);
                filled.push((slice, EndpointSlice { metadata: slice.metadata.clone(), ..wanted }));
            } else {
                plan.push(Step::create(&EndpointSlice { metadata: new_metadata(pass, owner, &meta), ..wanted }));
            }
        }
        for (slice, mut wanted) in filled {
            wanted.metadata.labels.clone_from(&meta.labels);
            meta.annotations
                .iter()
                .flatten()
                .for_each(|(name, value)| set(&mut wanted.metadata.annotations, name, value));
            stamp_trigger_time(pass, slice, &mut wanted);
            plan.extend(Step::update(slice, &wanted));
        }
        plan.extend(unused.into_iter().chain(foreign).map(|slice| Step::delete(slice)));
    }

    /// The endpoints of each existing slice (`None` if it is no longer needed), then those of any new ones.
    fn distribute(&self, existing: &[&EndpointSlice], endpoints: Vec<Endpoint>) -> Vec<Option<Vec<Endpoint>>> {
        let identity = |it: &Endpoint| (it.addresses.clone(), it.target_ref.as_ref().and_then(|pod| pod.name.clone()));
        if endpoints.is_empty() {
            return vec![Some(Vec::new())];
        }
        let mut unplaced: BTreeMap<_, _> = endpoints.into_iter().map(|it| (identity(&it), it)).collect();
        let mut contents: Vec<Vec<_>> = existing
            .iter()
            .map(|slice| slice.endpoints.iter().filter_map(|it| unplaced.remove(&identity(it))).collect())
            .collect();

        // Slices that must be written anyway take newcomers first.
        let rewritten = |index: &usize| contents[*index] != existing[*index].endpoints;
        let (rewritten, intact): (BTreeSet<_>, BTreeSet<_>) = (0..existing.len()).partition(rewritten);
        let mut unplaced = unplaced.into_values();
        for index in rewritten.into_iter().chain(intact) {
            let room = self.slice_size.saturating_sub(contents[index].len());
            contents[index].extend(unplaced.by_ref().take(room));
        }
        contents.extend(std::iter::from_fn(|| non_empty(unplaced.by_ref().take(self.slice_size).collect())));
        contents.into_iter().map(non_empty).collect()
    }
}

/// Says when the readiness behind a change of endpoints changed: proxies measure their latency from then.
fn stamp_trigger_time(pass: &Pass, old: &EndpointSlice, new: &mut EndpointSlice) {
    if new.endpoints == old.endpoints {
        return;
    }
    let serving = |endpoint: &Endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.serving);
    let known: BTreeSet<_> = old.endpoints.iter().map(|endpoint| (&endpoint.addresses, serving(endpoint))).collect();
    let changed = new.endpoints.iter().filter(|endpoint| !known.contains(&(&endpoint.addresses, serving(endpoint))));
    let times = changed.filter_map(|endpoint| {
        let pod = pass.world.get::<Pod>(old.namespace(), endpoint.target_ref.as_ref()?.name.as_deref()?)?;
        Some(pods::condition(pod, "Ready")?.last_transition_time.as_ref()?.0)
    });
    match (times.min(), &mut new.metadata.annotations) {
        (Some(time), annotations) => set(annotations, TRIGGER_TIME, time),
        (None, Some(annotations)) => drop(annotations.remove(TRIGGER_TIME)),
        (None, None) => {}
    }
}

fn new_metadata(pass: &Pass, owner: &dyn Object, meta: &ObjectMeta) -> ObjectMeta {
    let prefix = format!("{}-", owner.name());
    ObjectMeta {
        name: Some(pass.generate_name(&prefix)),
        generate_name: Some(prefix),
        namespace: Some(owner.namespace().into()),
        owner_references: Some(vec![owner.as_controller()]),
        ..meta.clone()
    }
}

fn blank_slice(family: Family, ports: &[Port]) -> EndpointSlice {
    let convert = |Port { name, number, protocol, app_protocol }| EndpointPort {
        name: Some(name),
        port: Some(number),
        protocol: Some(protocol),
        app_protocol,
    };
    let ports = non_empty(ports.iter().cloned().map(convert).collect());
    EndpointSlice { address_type: family.name().into(), ports, ..Default::default() }
}

fn sorted_ports(slice: &EndpointSlice) -> Vec<Port> {
    let convert = |EndpointPort { name, port, protocol, app_protocol }| Port {
        name: name.unwrap_or_default(),
        number: port.unwrap_or_default(),
        protocol: protocol.unwrap_or_default(),
        app_protocol,
    };
    let mut ports: Vec<_> = slice.ports.iter().flatten().cloned().map(convert).collect();
    ports.sort();
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoints(letters: &str) -> Vec<Endpoint> {
        letters.chars().map(|letter| Endpoint { addresses: vec![letter.into()], ..Default::default() }).collect()
    }

    #[test]
    fn endpoints_stay_where_they_are_and_newcomers_cost_the_fewest_writes() {
        let cases: [(&[&str], _, &[_]); 6] = [
            (&[], "abcd", &[Some("abc"), Some("d")]),
            (&["ca", "b"], "abc", &[Some("ca"), Some("b")]),
            (&["a", "bc"], "abd", &[Some("a"), Some("bd")]),
            (&["a", "b"], "b", &[None, Some("b")]),
            (&["ab", "b"], "ab", &[Some("ab"), None]),
            (&["a", "b"], "", &[Some("")]),
        ];
        for (existing, wanted, expected) in cases {
            let slice = |letters: &&str| EndpointSlice { endpoints: endpoints(letters), ..Default::default() };
            let existing: Vec<_> = existing.iter().map(slice).collect();
            let packer = Packer { manager: "test", slice_size: 3 };
            let contents = packer.distribute(&existing.iter().collect::<Vec<_>>(), endpoints(wanted));
            assert_eq!(contents, expected.iter().map(|letters| letters.map(endpoints)).collect::<Vec<_>>());
        }
    }
}
