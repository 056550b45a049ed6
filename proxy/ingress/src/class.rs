//! Which Ingresses are ours.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::{Ingress, IngressClass, IngressClassSpec};
use keelson_client::{Backoff, Name, describe, status_code};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

pub(crate) const CONTROLLER: &str = "keelson.dev/ingress";
const OWN_CLASS: &str = "keelson";
const IS_DEFAULT: &str = "ingressclass.kubernetes.io/is-default-class";
/// What charts wrote before there was a field, and many still do.
const OLD_ANNOTATION: &str = "kubernetes.io/ingress.class";

/// An IngressClass that names this controller.
#[derive(Debug, PartialEq)]
pub(crate) struct Class {
    is_default: bool,
}

impl Class {
    pub(crate) fn parse(class: IngressClass) -> Option<Self> {
        (class.spec.as_ref()?.controller.as_deref() == Some(CONTROLLER))
            .then(|| Self { is_default: is_default(&class) })
    }
}

fn is_default(class: &IngressClass) -> bool {
    class.annotations().get(IS_DEFAULT).is_some_and(|value| value == "true")
}

pub(crate) fn is_ours(ingress: &Ingress, classes: &BTreeMap<Name, Class>) -> bool {
    let field = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
    match field.or_else(|| ingress.annotations().get(OLD_ANNOTATION)) {
        Some(name) => classes.contains_key(&Name::new("", name)),
        None => classes.values().any(|class| class.is_default),
    }
}

/// Creates the class `keelson` unless it exists. It becomes the default only if no other is.
pub(crate) async fn install(client: Client) {
    let (classes, mut backoff) = (Api::all(client), Backoff::default());
    while let Err(error) = create(&classes).await {
        match status_code(&error) {
            None | Some(429 | 500..) => tokio::time::sleep(backoff.fail()).await,
            Some(409) => return,
            Some(_) => return tracing::warn!("cannot create the IngressClass {OWN_CLASS}: {}", describe(&error)),
        }
    }
}

async fn create(classes: &Api<IngressClass>) -> kube::Result<()> {
    let has_default = classes.list(&ListParams::default()).await?.iter().any(is_default);
    let annotations = (!has_default).then(|| [(IS_DEFAULT.into(), "true".into())].into());
    let class = IngressClass {
        metadata: ObjectMeta { name: Some(OWN_CLASS.into()), annotations, ..Default::default() },
        spec: Some(IngressClassSpec { controller: Some(CONTROLLER.into()), parameters: None }),
    };
    classes.create(&PostParams::default(), &class).await.map(drop)
}
