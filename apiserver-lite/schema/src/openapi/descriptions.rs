//! The text of `kubectl explain`, taken from `k8s-openapi` for the kinds that a document needs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration;
use k8s_openapi::{Resource, api};
use schemars::SchemaGenerator;
use serde_json::Value;

use crate::Schema;

pub(super) struct Descriptions(SchemaGenerator);

impl Descriptions {
    pub(super) fn of<'a>(schemas: impl Iterator<Item = &'a Schema>) -> Self {
        let mut generator = SchemaGenerator::default();
        for schema in schemas {
            generator.subschema_for::<ObjectMeta>();
            add_kind(&mut generator, schema.api_version(), schema.kind());
        }
        Self(generator)
    }

    pub(super) fn of_type(&self, name: &str) -> Option<&Value> {
        self.0.definitions().get(name)?.get("description")
    }

    pub(super) fn of_field(&self, name: &str, field: &str) -> Option<&Value> {
        self.0.definitions().get(name)?["properties"][field].get("description")
    }
}

fn add_kind(generator: &mut SchemaGenerator, api_version: &str, kind: &str) {
    macro_rules! kinds {
        ($($($module:ident)::+ { $($name:ident)+ })+) => {$({
            use $($module)::+ as module;
            $(if (module::$name::API_VERSION, module::$name::KIND) == (api_version, kind) {
                generator.subschema_for::<module::$name>();
            })+
        })+};
    }
    kinds! {
        api::admissionregistration::v1 {
            MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding
            ValidatingWebhookConfiguration
        }
        apiextensions::v1 { CustomResourceDefinition }
        apiregistration::v1 { APIService }
        api::apps::v1 { ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet }
        api::authentication::v1 { SelfSubjectReview TokenRequest TokenReview }
        api::authorization::v1 {
            LocalSubjectAccessReview SelfSubjectAccessReview SelfSubjectRulesReview SubjectAccessReview
        }
        api::autoscaling::v1 { HorizontalPodAutoscaler Scale }
        api::autoscaling::v2 { HorizontalPodAutoscaler }
        api::batch::v1 { CronJob Job }
        api::certificates::v1 { CertificateSigningRequest }
        api::coordination::v1 { Lease }
        api::core::v1 {
            Binding ComponentStatus ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume
            PersistentVolumeClaim Pod PodTemplate ReplicationController ResourceQuota Secret Service ServiceAccount
        }
        api::discovery::v1 { EndpointSlice }
        api::events::v1 { Event }
        api::flowcontrol::v1 { FlowSchema PriorityLevelConfiguration }
        api::networking::v1 { IPAddress Ingress IngressClass NetworkPolicy ServiceCIDR }
        api::node::v1 { RuntimeClass }
        api::policy::v1 { Eviction PodDisruptionBudget }
        api::rbac::v1 { ClusterRole ClusterRoleBinding Role RoleBinding }
        api::scheduling::v1 { PriorityClass }
        api::storage::v1 { CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass }
    }
}
