//! The table of built-in resources.

use std::sync::LazyLock;

use crate::Subresource::{
    self, Approval, Attach, Binding, EphemeralContainers, Eviction, Exec, Finalize, Log, PortForward, Proxy, Resize,
    Scale, Status, Token,
};
use crate::kinds::{
    admission_policy, api_service, apps, autoscaler, batch, certificate, config, definition, endpoints, event,
    flow_control, limits, namespace, networking, node, pod, review, role, scheduling, service, storage, volume,
    webhook,
};
use crate::resource::View;
use crate::rules::Rules;
use crate::{Resource, Storage};

/// Every built-in resource, in the order of discovery: a group's preferred version comes first.
pub fn builtin() -> &'static [Resource] {
    static TABLE: LazyLock<Vec<Resource>> = LazyLock::new(|| core().into_iter().chain(named_groups()).collect());
    &TABLE
}

/// A built-in resource in its preferred version.
pub fn find(group: &str, plural: &str) -> Option<&'static Resource> {
    builtin().iter().find(|resource| resource.plural == plural && resource.group == group)
}

#[rustfmt::skip]
fn core() -> Vec<Resource> {
    let pod_parts = [Attach, Binding, EphemeralContainers, Eviction, Exec, Log, PortForward, Proxy, Resize, Status];
    vec![
        row("v1", "Binding", &review::BINDING).review(),
        row("v1", "ConfigMap", &config::CONFIG_MAP).short("cm"),
        row("v1", "Endpoints", &endpoints::ENDPOINTS).short("ep").put_creates(),
        row("v1", "Event", &event::CORE).short("ev").put_creates(),
        row("v1", "LimitRange", &limits::LIMIT_RANGE).short("limits").put_creates(),
        row("v1", "Namespace", &namespace::NAMESPACE).short("ns").global().with(&[Finalize, Status]).echoes_delete(),
        row("v1", "Node", &node::NODE).short("no").global().with(&[Proxy, Status]),
        row("v1", "PersistentVolumeClaim", &volume::CLAIM).short("pvc").with(&[Status]).echoes_delete(),
        row("v1", "PersistentVolume", &volume::VOLUME).short("pv").global().with(&[Status]).echoes_delete(),
        row("v1", "Pod", &pod::POD).short("po").category("all").with(&pod_parts).echoes_delete(),
        row("v1", "PodTemplate", &pod::TEMPLATE).echoes_delete(),
        row("v1", "ReplicationController", &apps::REPLICATION_CONTROLLER).short("rc").category("all").with(&[Scale, Status]),
        row("v1", "ResourceQuota", &limits::QUOTA).short("quota").with(&[Status]).echoes_delete(),
        row("v1", "Secret", &config::SECRET),
        row("v1", "ServiceAccount", &config::SERVICE_ACCOUNT).short("sa").with(&[Token]).echoes_delete(),
        row("v1", "Service", &service::SERVICE).short("svc").category("all").with(&[Proxy, Status]).put_creates().echoes_delete(),
    ]
}

#[rustfmt::skip]
fn named_groups() -> Vec<Resource> {
    const ADMISSION: &str = "admissionregistration.k8s.io/v1";
    const AUTHENTICATION: &str = "authentication.k8s.io/v1";
    const AUTHORIZATION: &str = "authorization.k8s.io/v1";
    const FLOW_CONTROL: &str = "flowcontrol.apiserver.k8s.io/v1";
    const NETWORKING: &str = "networking.k8s.io/v1";
    const RBAC: &str = "rbac.authorization.k8s.io/v1";
    const STORAGE: &str = "storage.k8s.io/v1";
    vec![
        row("apiregistration.k8s.io/v1", "APIService", &api_service::API_SERVICE).category("api-extensions").global().with(&[Status]).needs_version(),
        row("apps/v1", "ControllerRevision", &apps::CONTROLLER_REVISION),
        row("apps/v1", "DaemonSet", &apps::DAEMON_SET).short("ds").category("all").with(&[Status]),
        row("apps/v1", "Deployment", &apps::DEPLOYMENT).short("deploy").category("all").with(&[Scale, Status]),
        row("apps/v1", "ReplicaSet", &apps::REPLICA_SET).short("rs").category("all").with(&[Scale, Status]),
        row("apps/v1", "StatefulSet", &apps::STATEFUL_SET).short("sts").category("all").with(&[Scale, Status]),
        row("events.k8s.io/v1", "Event", &event::EVENTS).short("ev").put_creates().view(event::VIEW),
        row(AUTHENTICATION, "SelfSubjectReview", &Rules::PLAIN).global().review(),
        row(AUTHENTICATION, "TokenReview", &Rules::PLAIN).global().review(),
        row(AUTHORIZATION, "LocalSubjectAccessReview", &review::LOCAL_ACCESS).review(),
        row(AUTHORIZATION, "SelfSubjectAccessReview", &review::OWN_ACCESS).global().review(),
        row(AUTHORIZATION, "SelfSubjectRulesReview", &Rules::PLAIN).global().review(),
        row(AUTHORIZATION, "SubjectAccessReview", &review::ACCESS).global().review(),
        row("autoscaling/v2", "HorizontalPodAutoscaler", &autoscaler::V2).short("hpa").category("all").with(&[Status]),
        row("autoscaling/v1", "HorizontalPodAutoscaler", &autoscaler::V1).short("hpa").category("all").with(&[Status]).view(autoscaler::VIEW),
        row("batch/v1", "CronJob", &batch::CRON_JOB).short("cj").category("all").with(&[Status]),
        row("batch/v1", "Job", &batch::JOB).category("all").with(&[Status]),
        row("certificates.k8s.io/v1", "CertificateSigningRequest", &certificate::REQUEST).short("csr").global().with(&[Approval, Status]),
        row(NETWORKING, "IngressClass", &networking::INGRESS_CLASS).global(),
        row(NETWORKING, "Ingress", &networking::INGRESS).short("ing").with(&[Status]),
        row(NETWORKING, "NetworkPolicy", &networking::POLICY).short("netpol"),
        row(NETWORKING, "ServiceCIDR", &networking::SERVICE_CIDR).global().with(&[Status]),
        row("policy/v1", "PodDisruptionBudget", &scheduling::DISRUPTION_BUDGET).short("pdb").with(&[Status]).needs_version(),
        row(RBAC, "ClusterRoleBinding", &role::CLUSTER_ROLE_BINDING).global().put_creates(),
        row(RBAC, "ClusterRole", &role::CLUSTER_ROLE).global().put_creates(),
        row(RBAC, "RoleBinding", &role::ROLE_BINDING).put_creates(),
        row(RBAC, "Role", &role::ROLE).put_creates(),
        row(STORAGE, "CSIDriver", &storage::DRIVER).global().needs_version().echoes_delete(),
        row(STORAGE, "CSINode", &storage::CSI_NODE).global().needs_version().echoes_delete(),
        row(STORAGE, "CSIStorageCapacity", &storage::CAPACITY).needs_version(),
        row(STORAGE, "StorageClass", &storage::CLASS).short("sc").global().echoes_delete(),
        row(STORAGE, "VolumeAttachment", &storage::ATTACHMENT).global().with(&[Status]).needs_version().echoes_delete(),
        row(STORAGE, "VolumeAttributesClass", &storage::ATTRIBUTES_CLASS).short("vac").global().echoes_delete(),
        row(ADMISSION, "MutatingWebhookConfiguration", &webhook::MUTATING).category("api-extensions").global().needs_version(),
        row(ADMISSION, "ValidatingAdmissionPolicy", &admission_policy::POLICY).category("api-extensions").global().with(&[Status]).needs_version(),
        row(ADMISSION, "ValidatingAdmissionPolicyBinding", &admission_policy::BINDING).category("api-extensions").global().needs_version(),
        row(ADMISSION, "ValidatingWebhookConfiguration", &webhook::VALIDATING).category("api-extensions").global().needs_version(),
        row("apiextensions.k8s.io/v1", "CustomResourceDefinition", &definition::DEFINITION).short("crd").short("crds").category("api-extensions").global().with(&[Status]).needs_version(),
        row("scheduling.k8s.io/v1", "PriorityClass", &scheduling::PRIORITY_CLASS).short("pc").global(),
        row("coordination.k8s.io/v1", "Lease", &node::LEASE).put_creates().needs_version(),
        row("node.k8s.io/v1", "RuntimeClass", &node::RUNTIME_CLASS).global().put_creates().needs_version(),
        row("discovery.k8s.io/v1", "EndpointSlice", &endpoints::SLICE),
        row(FLOW_CONTROL, "FlowSchema", &flow_control::SCHEMA).global().with(&[Status]),
        row(FLOW_CONTROL, "PriorityLevelConfiguration", &flow_control::PRIORITY_LEVEL).global().with(&[Status]),
    ]
}

fn row(api_version: &str, kind: &str, rules: &'static Rules) -> Resource {
    let singular = kind.to_lowercase();
    let plural = match singular.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if singular.ends_with("ss") => format!("{singular}es"),
        None if singular.ends_with('s') => singular,
        None => format!("{singular}s"),
    };
    Resource::new(api_version, kind, &plural, rules)
}

impl Resource {
    fn short(mut self, name: &str) -> Self {
        self.short_names.push(name.into());
        self
    }

    fn category(mut self, name: &str) -> Self {
        self.categories.push(name.into());
        self
    }

    fn with(mut self, subresources: &[Subresource]) -> Self {
        self.subresources = subresources.into();
        self
    }

    fn global(mut self) -> Self {
        self.namespaced = false;
        self
    }

    fn review(mut self) -> Self {
        self.storage = Storage::Review;
        self
    }

    fn view(mut self, view: View) -> Self {
        (self.storage, self.view) = (Storage::View, Some(view));
        self
    }

    fn put_creates(mut self) -> Self {
        self.create_on_update = true;
        self
    }

    fn needs_version(mut self) -> Self {
        self.unconditional_update = false;
        self
    }

    fn echoes_delete(mut self) -> Self {
        self.returns_deleted_object = true;
        self
    }
}
