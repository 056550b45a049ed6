//! Which IP families a Service gets.

use std::net::IpAddr;

use serde_json::Value;

use super::{is_headless, kind};
use crate::FieldError;
use crate::check::{Field, check};
use crate::json::{Json, JsonMut};

const POLICY: &str = "spec.ipFamilyPolicy";
const FAMILIES: &str = "spec.ipFamilies";
const ADDRESSES: &str = "spec.clusterIPs";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// As `spec.ipFamilies` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// Settles `ipFamilyPolicy` and `ipFamilies`, given the cluster's families with its primary one first. After it, each
/// family without an address in `clusterIPs` is owed one.
pub fn settle_families(service: &mut Value, old: Option<&Value>, cluster: &[Family]) -> Result<(), Vec<FieldError>> {
    if kind(service) == "ExternalName" {
        return Ok(());
    }
    // Such a Service only names endpoints that someone else lists, and they may be of any family.
    let unbound = is_headless(service) && service.lacks("spec.selector");
    service.fill(POLICY, old.map(|old| old.at(POLICY).clone()));
    service.fill(POLICY, if unbound { "RequireDualStack" } else { "SingleStack" });
    if let Some(old) = old.filter(|old| kind(old) != "ExternalName") {
        inherit(service, old);
    }
    let cluster: Vec<_> = cluster.iter().map(|family| family.name()).collect();
    let available = if unbound { &["IPv4", "IPv6"][..] } else { &cluster };
    let errors = check(service, None, |service| agree_with_cluster(service, available));
    if !errors.is_empty() {
        return Err(errors);
    }
    let mut families = service.texts(FAMILIES);
    let implied = service.texts(ADDRESSES).into_iter().skip(families.len()).filter_map(|text| text.parse().ok());
    families.extend(implied.map(|address| Family::of(address).name()).collect::<Vec<_>>());
    let wanted = if service.text(POLICY) == "SingleStack" { 1 } else { 2 };
    for family in cluster.iter().chain(available) {
        if families.len() < wanted && !families.contains(family) {
            families.push(family);
        }
    }
    let families = Value::from(families);
    service.set(FAMILIES, families);
    Ok(())
}

/// Going to a single stack gives up the second family, unless the same update insists on it.
fn inherit(service: &mut Value, old: &Value) {
    service.fill(FAMILIES, old.at(FAMILIES).clone());
    for path in [FAMILIES, ADDRESSES] {
        if service.text(POLICY) == "SingleStack" && service.at(path) == old.at(path) {
            service.at_mut(path).and_then(Value::as_array_mut).into_iter().for_each(|list| list.truncate(1));
        }
    }
}

fn agree_with_cluster(service: &Field, available: &[&str]) {
    if service.lacks("spec.clusterIP") && !service.lacks(ADDRESSES) {
        service.field(ADDRESSES).invalid("must be empty when `clusterIP` is not specified");
    }
    let policy = service.field(POLICY);
    for (path, what) in [(ADDRESSES, "cluster IPs"), (FAMILIES, "IP families")] {
        if policy.str() == "SingleStack" && service.items(path).len() == 2 {
            policy.invalid(format_args!(
                "must be 'RequireDualStack' or 'PreferDualStack' when multiple {what} are specified"
            ));
        }
    }
    if policy.str() == "RequireDualStack" && available.len() < 2 {
        policy.invalid("this cluster is not configured for dual-stack services");
    }
    for address in service.each(ADDRESSES).skip(service.items(FAMILIES).len()) {
        let family = address.str().parse().map(|address| Family::of(address).name());
        if let Some(family) = family.ok().filter(|family| !available.contains(family)) {
            address
                .invalid_as(service.at(ADDRESSES).clone(), format_args!("{family} is not configured on this cluster"));
        }
    }
    for family in service.each(FAMILIES).filter(|family| !available.contains(&family.str())) {
        match family.str() {
            "IPv4" | "IPv6" => family.invalid("not configured on this cluster"),
            _ => family.unsupported(&["IPv4", "IPv6"]),
        }
    }
}
