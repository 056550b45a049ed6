//! Named amounts: what a container asks for, a node offers or a quota allows.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Deref, DerefMut, SubAssign};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;

use crate::Quantity;

/// Amounts by resource name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources(pub BTreeMap<String, Quantity>);

impl Resources {
    /// Reads a resource list. The API server admits no malformed quantity, so one found here is left out.
    pub fn from_api(list: Option<&BTreeMap<String, ApiQuantity>>) -> Self {
        list.into_iter().flatten().filter_map(|(name, amount)| Some((name.clone(), amount.try_into().ok()?))).collect()
    }

    pub fn to_api(&self) -> BTreeMap<String, ApiQuantity> {
        self.iter().map(|(name, amount)| (name.clone(), (*amount).into())).collect()
    }

    /// The amount of one resource, zero if it is not named.
    pub fn amount(&self, name: &str) -> Quantity {
        self.get(name).copied().unwrap_or_default()
    }

    /// Raises each amount to at least the one in `other`.
    pub fn raise_to(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.entry(name.clone()).and_modify(|own| *own = (*amount).max(*own)).or_insert(*amount);
        }
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            *self.entry(name.clone()).or_default() += *amount;
        }
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            *self.entry(name.clone()).or_default() -= *amount;
        }
    }
}

impl FromIterator<(String, Quantity)> for Resources {
    fn from_iter<I: IntoIterator<Item = (String, Quantity)>>(amounts: I) -> Self {
        Self(amounts.into_iter().collect())
    }
}

impl Deref for Resources {
    type Target = BTreeMap<String, Quantity>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Resources {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
