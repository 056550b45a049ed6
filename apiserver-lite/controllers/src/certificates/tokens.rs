//! Keeps `cluster-info` signed with every live bootstrap token, and deletes the tokens that have expired.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelson_resources::bootstrap_token::{NAMESPACE, SECRET_TYPE, SIGNATURE_PREFIX, TokenSecret};
use serde_json::json;

use crate::observe::{Change, Key, Object, World};
use crate::plan::{Controller, Pass, Plan, Step};

pub(crate) const CLUSTER_INFO_SIGNER: Controller = Controller {
    names: &["bootstrap-signer-controller", "bootstrapsigner"],
    component: "bootstrap-signer",
    serial: false,
    wake: wake_signer,
    plan: plan_signatures,
};

pub(crate) const TOKEN_CLEANER: Controller = Controller {
    names: &["token-cleaner-controller", "tokencleaner"],
    component: "token-cleaner",
    serial: false,
    wake: |change, _, keys| keys.extend(changed_token(change).map(Object::key)),
    plan: plan_expiry,
};

pub(crate) const CLUSTER_INFO: &str = "cluster-info";

fn is_token(secret: &&Secret) -> bool {
    secret.type_.as_deref() == Some(SECRET_TYPE)
}

fn changed_token(change: &Change) -> Option<&Secret> {
    change.of::<Secret>()?.sides().find(is_token)
}

fn wake_signer(change: &Change, _: &World, keys: &mut Vec<Key>) {
    if changed_token(change).is_some() || change.of::<ConfigMap>().is_some_and(|it| it.object.name() == CLUSTER_INFO) {
        keys.push(Key::of::<ConfigMap>("kube-public", CLUSTER_INFO));
    }
}

fn plan_signatures(pass: &Pass, plan: &mut Plan) {
    let Some(info) = pass.object::<ConfigMap>() else { return };
    let mut data = info.data.clone().unwrap_or_default();
    let Some(content) = data.get("kubeconfig").cloned() else { return };
    data.retain(|key, _| !key.starts_with(SIGNATURE_PREFIX));
    for secret in pass.world.within::<Secret>(NAMESPACE).filter(is_token).map(|secret| json!(secret)) {
        let Some(secret) = TokenSecret::of(&secret) else { continue };
        let Some(token) = secret.signer(pass.now) else { continue };
        data.insert(format!("{SIGNATURE_PREFIX}{}", token.id()), token.sign(&content));
        secret.expires().into_iter().for_each(|end| plan.revisit(end));
    }
    plan.extend(Step::update(info, &ConfigMap { data: Some(data), ..info.clone() }));
}

fn plan_expiry(pass: &Pass, plan: &mut Plan) {
    let Some(secret) = pass.object::<Secret>().filter(|secret| !secret.is_deleting()) else { return };
    match TokenSecret::of(&json!(secret)).and_then(|token| token.expires()) {
        Some(end) if end <= pass.now => plan.push(Step::delete(secret).if_unchanged(secret)),
        Some(end) => plan.revisit(end),
        None => {}
    }
}
