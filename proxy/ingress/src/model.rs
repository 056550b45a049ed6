//! All that is known of the cluster, and the routes that follow from it.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::Ingress;
use keelson_client::{Name, Update};

use crate::backends::Backends;
use crate::certificates::Certificate;
use crate::class::{self, Class};
use crate::observe::Change;
use crate::routes::{Problem, Routes};

#[derive(Default)]
pub(crate) struct Model {
    /// `None` until everything has been listed, since half a table would send requests to the wrong place.
    pub(crate) routes: Option<Routes>,
    pub(crate) backends: Backends,
    pub(crate) ingresses: BTreeMap<Name, Box<Ingress>>,
    classes: BTreeMap<Name, Class>,
    secrets: BTreeMap<Name, Certificate>,
    /// For each kind of [`Change`], in order.
    listed: [bool; 5],
    is_stale: bool,
}

impl Model {
    /// Endpoints are looked up for each request, so the most frequent change of all rebuilds nothing.
    pub(crate) fn absorb(&mut self, change: Change) {
        let [ingresses, classes, secrets, services, slices] = &mut self.listed;
        self.is_stale |= match change {
            Change::Ingresses(update) => store(&mut self.ingresses, ingresses, update, |_| true),
            Change::Classes(update) => store(&mut self.classes, classes, update, |_| true),
            Change::Secrets(update) => store(&mut self.secrets, secrets, update, |_| true),
            Change::Services(update) => {
                let is_used = |name: &Name| self.routes.as_ref().is_some_and(|routes| routes.services.contains(name));
                store(&mut self.backends.services, services, update, is_used)
            }
            Change::Slices(update) => {
                let is_whole = matches!(update, Update::All(_));
                self.backends.update_slices(update);
                *slices |= is_whole;
                is_whole
            }
        };
    }

    /// Brings the routes up to date. If they were not, returns the problems that are new.
    pub(crate) fn settle(&mut self) -> Option<Vec<Problem>> {
        let [has_ingresses, rest @ ..] = self.listed;
        let is_complete = has_ingresses && (self.ingresses.is_empty() || !rest.contains(&false));
        if !is_complete || !std::mem::take(&mut self.is_stale) {
            return None;
        }
        let ours = self.ingresses.values().map(Box::as_ref).filter(|ingress| self.is_ours(ingress));
        let new = Routes::build(ours.collect(), &self.secrets, &self.backends);
        let known = self.routes.take().unwrap_or_default().problems;
        Some(self.routes.insert(new).problems.difference(&known).cloned().collect())
    }

    pub(crate) fn is_ours(&self, ingress: &Ingress) -> bool {
        class::is_ours(ingress, &self.classes)
    }
}

/// Returns whether the routes may be affected.
fn store<T>(
    known: &mut BTreeMap<Name, T>,
    listed: &mut bool,
    update: Update<T>,
    matters: impl Fn(&Name) -> bool,
) -> bool {
    match update {
        Update::All(all) => {
            (*known, *listed) = (all, true);
            true
        }
        Update::One(name, None) => known.remove(&name).is_some() && matters(&name),
        Update::One(name, Some(object)) => {
            let matters = matters(&name);
            known.insert(name, object);
            matters
        }
    }
}
