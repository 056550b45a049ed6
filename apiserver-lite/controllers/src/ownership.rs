//! How a workload comes to own what its selector matches, and lets go of what it no longer does.

use crate::observe::{Change, Key, Kind, Object, Typed, World};
use crate::plan::{Expectation, Pass, Plan, Step};

/// Wakes the `Owner` that changed.
pub(crate) fn wake_self<Owner: Typed>(change: &Change, keys: &mut Vec<Key>) {
    keys.extend(change.of::<Owner>().map(|changed| changed.object.key()));
}

/// Wakes the `Owner` that controls a changed `Child`, or those that could adopt it.
pub(crate) fn wake_owners<Owner: Typed, Child: Typed>(change: &Change, world: &World, keys: &mut Vec<Key>) {
    for child in change.of::<Child>().iter().flat_map(|changed| changed.sides()) {
        match child.controller() {
            Some(_) => keys.extend(controller_key::<Owner>(child)),
            None => keys.extend(world.selecting::<Owner>(child).into_iter().map(Object::key)),
        }
    }
}

/// The key of an object's controller, if that is an `Owner`.
pub(crate) fn controller_key<Owner: Typed>(child: &dyn Object) -> Option<Key> {
    let controller = child.controller().filter(|controller| Kind::of::<Owner>().describes(controller))?;
    Some(Key::of::<Owner>(child.namespace(), &controller.name))
}

/// Plans adoptions and releases, and returns what `owner` has after them. `belongs` narrows the owner's selector.
pub(crate) fn claim<'w, Child: Typed>(
    pass: &Pass<'w>,
    owner: &'w dyn Object,
    belongs: impl Fn(&Child) -> bool,
    plan: &mut Plan,
) -> Vec<&'w Child> {
    let Some(selector) = owner.selector() else { return Vec::new() };
    let (mut kept, strayed): (Vec<&Child>, Vec<&Child>) = pass
        .world
        .controlled_by::<Child>(owner)
        .partition(|child| selector.matches(child.meta().labels.as_ref()) && belongs(child));
    if owner.is_deleting() {
        return kept;
    }
    plan.extend(strayed.into_iter().map(|child| disown(child, owner.uid())));

    let mut orphans = pass.world.select::<Child>(owner.namespace(), &selector);
    orphans.retain(|child| child.controller().is_none() && !child.is_deleting() && belongs(child));
    if !orphans.is_empty() {
        // They may be orphans because this owner was just deleted with that policy.
        plan.push(Step::expect(owner.key(), Expectation::Alive(owner.uid().into())));
        plan.extend(orphans.iter().map(|orphan| adopt(*orphan, owner)));
        kept.append(&mut orphans);
    }
    kept
}

fn adopt(child: &dyn Object, owner: &dyn Object) -> Step {
    let others = child.owners().iter().filter(|other| other.uid != owner.uid()).cloned();
    Step::set_owners(child, others.chain([owner.as_controller()]).collect())
}

/// Removes the owner with this UID from `child`.
pub(crate) fn disown(child: &dyn Object, uid: &str) -> Step {
    Step::set_owners(child, child.owners().iter().filter(|owner| owner.uid != uid).cloned().collect())
}
