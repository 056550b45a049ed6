//! What every namespace holds: the default service account and the cluster's root certificate.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, ServiceAccount};
use kube::api::ObjectMeta;

use crate::observe::{Change, Key, Object, Typed};
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::set;

pub(crate) const SERVICE_ACCOUNTS: Controller = Controller {
    names: &["serviceaccount-controller", "serviceaccount"],
    component: "service-account-controller",
    serial: false,
    wake: |change, _, keys| wake::<ServiceAccount>(ACCOUNT_NAME, change, keys),
    plan: plan_account,
};

pub(crate) const ROOT_CA: Controller = Controller {
    names: &["root-ca-certificate-publisher-controller", "root-ca-cert-publisher"],
    component: "root-ca-cert-publisher",
    serial: false,
    wake: |change, _, keys| wake::<ConfigMap>(ROOT_CA_NAME, change, keys),
    plan: plan_root_ca,
};

pub(crate) const ROOT_CA_NAME: &str = "kube-root-ca.crt";
const ACCOUNT_NAME: &str = "default";

fn wake<K: Typed>(name: &str, change: &Change, keys: &mut Vec<Key>) {
    wake_self::<Namespace>(change, keys);
    let changed = change.of::<K>().filter(|changed| changed.object.name() == name);
    keys.extend(changed.map(|changed| Key::of::<Namespace>("", changed.object.namespace())));
}

/// The metadata for a new object in the namespace being planned, unless that is going away.
fn new_metadata(pass: &Pass, name: &str) -> Option<ObjectMeta> {
    let namespace = pass.object::<Namespace>().filter(|namespace| !namespace.is_deleting())?;
    Some(ObjectMeta { name: Some(name.into()), namespace: namespace.metadata.name.clone(), ..Default::default() })
}

fn plan_account(pass: &Pass, plan: &mut Plan) {
    if let (Some(metadata), None) =
        (new_metadata(pass, ACCOUNT_NAME), pass.world.get::<ServiceAccount>(&pass.key.name, ACCOUNT_NAME))
    {
        plan.push(Step::create(&ServiceAccount { metadata, ..Default::default() }));
    }
}

fn plan_root_ca(pass: &Pass, plan: &mut Plan) {
    let (Some(mut metadata), Some(pem)) = (new_metadata(pass, ROOT_CA_NAME), &pass.settings.root_ca) else { return };
    let data = Some(BTreeMap::from([("ca.crt".into(), pem.clone())]));
    if let Some(existing) = pass.world.get::<ConfigMap>(&pass.key.name, ROOT_CA_NAME) {
        return plan.extend(Step::update(existing, &ConfigMap { data, ..existing.clone() }));
    }
    let description = "The certificates with which pods verify this cluster's API server.";
    set(&mut metadata.annotations, "kubernetes.io/description", description);
    plan.push(Step::create(&ConfigMap { metadata, data, ..Default::default() }));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, object};

    #[test]
    fn the_account_and_the_certificate_are_made_and_kept() {
        let mut cluster = Cluster::default();
        cluster.create(object("Namespace", "test", json!({})));
        cluster.delete("ServiceAccount", "default", "Background");
        cluster.patch("ConfigMap", "kube-root-ca.crt", json!({"data": {"ca.crt": "forged", "other": "x"}}));
        assert_eq!(cluster.names("ServiceAccount"), ["default"]);
        assert_eq!(cluster.only("ConfigMap")["data"], json!({"ca.crt": "PEM"}));
    }
}
