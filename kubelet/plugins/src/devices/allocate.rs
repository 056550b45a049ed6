//! Gives a container the devices that it asks for.

use std::collections::BTreeSet;

use keelson_conventions::Resources;

use super::{Devices, Plugin};
use crate::error::{Error, Result};
use crate::ledger::{Book, Grant, Holding, Seat, Shortage};
use crate::wire::devices::{Allocate, Choice, DeviceIds, GetPreferredAllocation};

/// The devices from which a container's can be picked. There are enough.
struct Offer {
    count: usize,
    /// What the pod holds already. These go first, or it would hold more than it was admitted with.
    inherited: BTreeSet<String>,
    free: BTreeSet<String>,
}

impl Offer {
    fn of(book: &Book, seat: Seat<'_>, resource: &str, count: usize) -> Result<Self, Shortage> {
        let held: BTreeSet<_> = book.holdings().filter_map(|holding| ids(holding, resource)).flatten().collect();
        let free: BTreeSet<_> = book.healthy(resource).filter(|id| !held.contains(id)).cloned().collect();
        let mut inherited = book.inheritance(seat, |holding| ids(holding, resource));
        inherited.extend(book.holding(seat).and_then(|holding| ids(holding, resource)).into_iter().flatten().cloned());
        let available = inherited.len() + free.len();
        if available < count {
            let error = Error::NoDevices { resource: resource.into(), requested: count, available };
            return Err(Shortage { error, may_pass: book.healthy(resource).count() >= count });
        }
        Ok(Self { count, inherited, free })
    }

    /// A preference is only advice: what is not on offer is passed over.
    fn pick(&self, preferred: &[String]) -> BTreeSet<String> {
        let mut picked = BTreeSet::new();
        let preferred = preferred.iter().filter(|id| self.free.contains(*id));
        for id in self.inherited.iter().chain(preferred).chain(&self.free) {
            if picked.len() < self.count {
                picked.insert(id.clone());
            }
        }
        picked
    }
}

fn ids<'a>(holding: &'a Holding, resource: &str) -> Option<&'a BTreeSet<String>> {
    holding.devices.get(resource).map(|grant| &grant.ids)
}

impl Devices {
    /// How many devices of each resource a container asks for. Other extended resources are only counted.
    pub(crate) fn wanted(&self, seat: Seat<'_>) -> Vec<(String, usize)> {
        self.ledger.read(|book| {
            // A resource whose plugin has long been away is known only from those who hold it.
            let held = book.holding(seat).into_iter().flat_map(|holding| holding.devices.keys());
            let resources: BTreeSet<_> = book.devices.keys().chain(held).collect();
            if resources.is_empty() {
                return Vec::new();
            }
            let limits = Resources::from_api(seat.container.resources.as_ref().and_then(|it| it.limits.as_ref()));
            let amounts = resources.into_iter().map(|name| (name.clone(), limits.amount(name).value()));
            amounts
                .filter_map(|(name, count)| Some((name, count.try_into().ok().filter(|count| *count > 0)?)))
                .collect()
        })
    }

    /// It may be cancelled and repeated. Once it has succeeded, the plugin is asked again only after a reboot.
    pub(crate) async fn allocate(&self, seat: Seat<'_>, resource: &str, count: usize) -> Result<()> {
        let earlier = self.ledger.read(|book| book.holding(seat)?.devices.get(resource).cloned());
        if earlier.as_ref().is_some_and(|grant| grant.access.is_some()) {
            return Ok(());
        }
        let plugin = self.plugin(resource).await?;
        let mut ids = earlier.map(|grant| grant.ids).unwrap_or_default();
        if !ids.is_empty() {
            ids = self.ledger.read(|book| book.healthy(resource).filter(|id| ids.contains(*id)).cloned().collect());
            self.grant(seat, resource, Grant { ids: ids.clone(), ..Grant::default() });
        }
        if ids.len() != count {
            ids = self.reserve(seat, &plugin, count).await?;
        }
        let answer =
            plugin.call(Allocate { containers: vec![DeviceIds { ids: ids.iter().cloned().collect() }] }).await?;
        let empty = || Error::Invalid(format!("the device plugin of {resource} answered Allocate for no container"));
        let access = Some(answer.containers.into_iter().next().ok_or_else(empty)?);
        self.grant(seat, resource, Grant { ids, access, needs_pre_start: plugin.options.pre_start_required });
        Ok(())
    }

    async fn reserve(&self, seat: Seat<'_>, plugin: &Plugin, count: usize) -> Result<BTreeSet<String>> {
        let offer = || self.ledger.wait_for(self.patience, |book| Offer::of(book, seat, &plugin.resource, count));
        let preferred = preference(plugin, offer().await?).await?;
        // Other pods have had their turn meanwhile. From this look to the grant, none has.
        let ids = offer().await?.pick(&preferred);
        self.grant(seat, &plugin.resource, Grant { ids: ids.clone(), ..Grant::default() });
        Ok(ids)
    }

    fn grant(&self, seat: Seat<'_>, resource: &str, grant: Grant) {
        self.ledger.update(|book| {
            book.holding_mut(seat).devices.insert(resource.into(), grant);
            true
        });
    }
}

async fn preference(plugin: &Plugin, offer: Offer) -> Result<Vec<String>> {
    if !plugin.options.get_preferred_allocation_available || offer.inherited.len() >= offer.count {
        return Ok(Vec::new());
    }
    let choice = Choice {
        available: offer.free.union(&offer.inherited).cloned().collect(),
        must_include: offer.inherited.into_iter().collect(),
        size: offer.count.try_into().unwrap_or(i32::MAX),
    };
    let answer = plugin.call(GetPreferredAllocation { containers: vec![choice] }).await?;
    Ok(answer.containers.into_iter().next().unwrap_or_default().ids)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;
    use crate::testing::{Node, RESOURCE, pod, widgets};
    use crate::wire::devices::HEALTHY;

    #[test]
    fn inherited_devices_go_first_then_the_preferred_and_never_the_held_or_unhealthy() {
        let spec = json!({"initContainers": [{"name": "init"}], "containers": [{"name": "app"}]});
        let pod = from_json(json!({"metadata": {"uid": "own"}, "spec": spec}));
        let devices = ["free", "held", "inherited", "liked", "sick"]
            .map(|id| json!({"id": id, "health": if id == "sick" { "Unhealthy" } else { HEALTHY }}));
        let holds = |id| json!({"devices": {"a/b": {"ids": [id]}}});
        let pods = json!({"own": {"init": holds("inherited")}, "other": {"app": holds("held")}});
        let (book, (seat, _)) =
            (from_json(json!({"devices": {"a/b": devices}, "pods": pods})), Seat::all(&pod).last().unwrap());
        let preferred = ["sick", "held", "unknown", "liked", "liked"].map(String::from);
        for (count, expected) in [
            (1, Ok("inherited")),
            (2, Ok("inherited liked")),
            (3, Ok("free inherited liked")),
            (4, Err(true)),
            (5, Err(false)),
        ] {
            let picked = Offer::of(&book, seat, "a/b", count).map(|it| Vec::from_iter(it.pick(&preferred)).join(" "));
            assert_eq!(picked.map_err(|shortage| shortage.may_pass), expected.map(String::from));
        }
    }

    #[tokio::test]
    async fn after_a_reboot_only_the_devices_that_are_gone_are_replaced() {
        for (healthy, expected) in [
            (&["a", "x", "y"][..], ["new=x y", "new=x"]),
            (&["a", "x"], ["new=a x", "new=x"]),
            (&["a", "b", "x"], ["new=a x", "new=x"]),
            (&["a", "b"], ["new=a b", "new=a"]),
        ] {
            let holds = |ids: &[&str]| json!({"devices": {RESOURCE: {"ids": ids, "access": {"envs": {"old": ""}}}}});
            let pods = json!({"u": {"init": holds(&["x", "y"]), "app": holds(&["x"])}});
            let node = Node::start(json!({"boot": "earlier", "pods": pods}), &[]);
            node.plug_in("new", "DevicePlugin", RESOURCE).await.list(healthy);
            node.offers(healthy).await;
            assert_eq!(widgets(&node, &pod(&[("init", 2)], &[("app", 1)])).await.unwrap(), expected, "{healthy:?}");
        }
    }
}
