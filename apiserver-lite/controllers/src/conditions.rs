//! The conditions in objects' statuses, which are alike in all but their Rust type.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DeploymentCondition, ReplicaSetCondition};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscalerCondition;
use k8s_openapi::api::batch::v1::JobCondition;
use k8s_openapi::api::core::v1::{NamespaceCondition, NodeCondition, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub(crate) trait Condition: Sized {
    fn new(kind: &str, status: &str, reason: &str, message: &str, now: Timestamp) -> Self;
    fn kind(&self) -> &str;
    fn status(&self) -> &str;
    fn reason(&self) -> &str;
    fn since(&self) -> Option<Timestamp>;
    fn set_since(&mut self, time: Option<Timestamp>);

    fn is_true(&self) -> bool {
        self.status() == "True"
    }
}

macro_rules! conditions {
    ($($name:ident $(.$stamp:ident)?),*) => {$(
        impl Condition for $name {
            // Some of the types have no further fields.
            #[allow(clippy::needless_update)]
            fn new(kind: &str, status: &str, reason: &str, message: &str, now: Timestamp) -> Self {
                Self {
                    type_: kind.into(),
                    status: status.into(),
                    reason: (!reason.is_empty()).then(|| reason.into()),
                    message: (!message.is_empty()).then(|| message.into()),
                    last_transition_time: Some(Time(now)),
                    $($stamp: Some(Time(now)),)?
                    ..Default::default()
                }
            }

            fn kind(&self) -> &str {
                &self.type_
            }

            fn status(&self) -> &str {
                &self.status
            }

            fn reason(&self) -> &str {
                self.reason.as_deref().unwrap_or_default()
            }

            fn since(&self) -> Option<Timestamp> {
                self.last_transition_time.as_ref().map(|time| time.0)
            }

            fn set_since(&mut self, time: Option<Timestamp>) {
                self.last_transition_time = time.map(Time);
            }
        }
    )*};
}

conditions!(
    DeploymentCondition.last_update_time,
    HorizontalPodAutoscalerCondition,
    JobCondition.last_probe_time,
    NamespaceCondition,
    NodeCondition,
    PodCondition,
    ReplicaSetCondition
);

pub(crate) fn find<'a, C: Condition>(conditions: &'a Option<Vec<C>>, kind: &str) -> Option<&'a C> {
    conditions.iter().flatten().find(|condition| condition.kind() == kind)
}

/// Adds or replaces a condition. Its transition time moves only if its status does.
pub(crate) fn set<C: Condition>(conditions: &mut Option<Vec<C>>, mut new: C) {
    let conditions = conditions.get_or_insert_default();
    let Some(old) = conditions.iter_mut().find(|old| old.kind() == new.kind()) else { return conditions.push(new) };
    if old.status() == new.status() {
        new.set_since(old.since());
    }
    *old = new;
}

pub(crate) fn remove<C: Condition>(conditions: &mut Option<Vec<C>>, kind: &str) {
    conditions.iter_mut().for_each(|conditions| conditions.retain(|condition| condition.kind() != kind));
    conditions.take_if(|conditions| conditions.is_empty());
}
