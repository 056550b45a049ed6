//! A pod as its node reads it: every container with its role, and the defaults filled in.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EphemeralContainer, ObjectReference, Pod, PodSecurityContext, PodSpec, Probe, ResourceRequirements,
};

use super::tuning::Tuning;
use crate::probe::ProbeKind;

const DEFAULT_GRACE_SECONDS: i64 = 30;

/// The part a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Runs to completion before anything listed after it.
    Init,
    /// Starts in the order of the init containers, and outlives the app containers.
    Sidecar,
    App,
    /// Added later for debugging, and never restarted.
    Ephemeral,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

impl RestartPolicy {
    fn parse(text: Option<&str>) -> Option<Self> {
        match text? {
            "Always" => Some(Self::Always),
            "OnFailure" => Some(Self::OnFailure),
            "Never" => Some(Self::Never),
            _ => None,
        }
    }
}

/// One container of a pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member<'a> {
    pub role: Role,
    pub policy: RestartPolicy,
    pub container: &'a Container,
}

impl<'a> Member<'a> {
    pub(crate) fn name(self) -> &'a str {
        &self.container.name
    }

    pub(crate) fn image(self) -> &'a str {
        self.container.image.as_deref().unwrap_or_default()
    }

    pub(crate) fn resources(self) -> &'a ResourceRequirements {
        static NONE: ResourceRequirements = ResourceRequirements { claims: None, limits: None, requests: None };
        self.container.resources.as_ref().unwrap_or(&NONE)
    }

    pub(crate) fn probe(self, kind: ProbeKind) -> Option<&'a Probe> {
        match kind {
            ProbeKind::Startup => self.container.startup_probe.as_ref(),
            ProbeKind::Readiness => self.container.readiness_probe.as_ref(),
            ProbeKind::Liveness => self.container.liveness_probe.as_ref(),
        }
    }

    pub(crate) fn has_post_start(self) -> bool {
        self.container.lifecycle.as_ref().is_some_and(|hooks| hooks.post_start.is_some())
    }

    pub(crate) fn has_pre_stop(self) -> bool {
        self.container.lifecycle.as_ref().is_some_and(|hooks| hooks.pre_stop.is_some())
    }

    /// Whether the restart policy and its rules ask for another run after this exit code.
    pub(crate) fn restarts_after(self, code: i32) -> bool {
        let ruled = self.container.restart_policy_rules.iter().flatten().any(|rule| {
            rule.action == "Restart"
                && rule.exit_codes.as_ref().is_some_and(|codes| {
                    codes.values.iter().flatten().any(|value| *value == code) == (codes.operator == "In")
                })
        });
        match self.policy {
            _ if self.role == Role::Init && code == 0 => false,
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => ruled || code != 0,
            RestartPolicy::Never => ruled,
        }
    }

    /// Whether going from `current` to the specified resources takes a restart.
    pub(crate) fn resize_needs_restart(self, current: &ResourceRequirements) -> bool {
        let amounts = |resources: &ResourceRequirements, name: &str| {
            [&resources.requests, &resources.limits].map(|list| list.as_ref().and_then(|list| list.get(name)).cloned())
        };
        self.container.resize_policy.iter().flatten().any(|policy| {
            policy.restart_policy == "RestartContainer"
                && amounts(current, &policy.resource_name) != amounts(self.resources(), &policy.resource_name)
        })
    }

    /// How an event refers to this container.
    fn field_path(self) -> String {
        let list = match self.role {
            Role::Init | Role::Sidecar => "initContainers",
            Role::App => "containers",
            Role::Ephemeral => "ephemeralContainers",
        };
        format!("spec.{list}{{{}}}", self.name())
    }
}

/// What is wanted of one pod.
#[derive(Debug)]
pub(crate) struct Spec {
    pub pod: Arc<Pod>,
    pub tuning: Tuning,
    ephemeral: Vec<Container>,
}

impl Spec {
    pub(crate) fn new(pod: Arc<Pod>) -> Self {
        let ephemeral = pod_spec(&pod).ephemeral_containers.iter().flatten().map(as_container).collect();
        Self { tuning: Tuning::of(&pod.metadata), ephemeral, pod }
    }

    pub(crate) fn uid(&self) -> &str {
        uid(&self.pod)
    }

    pub(crate) fn name(&self) -> &str {
        self.pod.metadata.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn namespace(&self) -> &str {
        self.pod.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(crate) fn spec(&self) -> &PodSpec {
        pod_spec(&self.pod)
    }

    pub(crate) fn security(&self) -> &PodSecurityContext {
        static NONE: LazyLock<PodSecurityContext> = LazyLock::new(PodSecurityContext::default);
        self.spec().security_context.as_ref().unwrap_or(&NONE)
    }

    pub(crate) fn host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    /// Every container, in the order in which they start.
    pub(crate) fn members(&self) -> impl DoubleEndedIterator<Item = Member<'_>> {
        let spec = self.spec();
        let of_pod = RestartPolicy::parse(spec.restart_policy.as_deref()).unwrap_or(RestartPolicy::Always);
        let own = |container: &Container| RestartPolicy::parse(container.restart_policy.as_deref());
        let inits = spec.init_containers.iter().flatten().map(move |container| {
            let role = if own(container) == Some(RestartPolicy::Always) { Role::Sidecar } else { Role::Init };
            Member { role, policy: own(container).unwrap_or(of_pod), container }
        });
        let apps = spec.containers.iter().map(move |container| Member {
            role: Role::App,
            policy: own(container).unwrap_or(of_pod),
            container,
        });
        let ephemeral = self.ephemeral.iter().map(|container| Member {
            role: Role::Ephemeral,
            policy: RestartPolicy::Never,
            container,
        });
        inits.chain(apps).chain(ephemeral)
    }

    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = Member<'_>> {
        self.members().filter(move |member| member.role == role)
    }

    /// The init containers and sidecars, in order.
    pub(crate) fn initializers(&self) -> impl Iterator<Item = Member<'_>> {
        self.members().take_while(|member| matches!(member.role, Role::Init | Role::Sidecar))
    }

    pub(crate) fn member(&self, name: &str) -> Option<Member<'_>> {
        self.members().find(|member| member.name() == name)
    }

    /// The container whose processes the ephemeral container `name` asks to see.
    pub(crate) fn debug_target(&self, name: &str) -> Option<&str> {
        let mut ephemeral = self.spec().ephemeral_containers.iter().flatten();
        ephemeral.find(|container| container.name == name)?.target_container_name.as_deref()
    }

    /// The resources of the containers that can have any.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = &ResourceRequirements> {
        self.members().filter(|member| member.role != Role::Ephemeral).map(Member::resources)
    }

    /// The time that containers get to stop: the deletion's if there is one, or else the pod's own.
    pub(crate) fn grace(&self) -> Duration {
        let asked = self.pod.metadata.deletion_grace_period_seconds.or(self.spec().termination_grace_period_seconds);
        seconds(asked.unwrap_or(DEFAULT_GRACE_SECONDS))
    }

    /// `name_namespace(uid)`, as messages name a pod.
    pub(crate) fn describe(&self) -> String {
        format!("{}_{}({})", self.name(), self.namespace(), self.uid())
    }

    /// The subject of an event about the pod, or about one of its containers.
    pub(crate) fn reference(&self, container: Option<&str>) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            name: self.pod.metadata.name.clone(),
            namespace: self.pod.metadata.namespace.clone(),
            uid: self.pod.metadata.uid.clone(),
            field_path: container.and_then(|name| self.member(name)).map(Member::field_path),
            resource_version: None,
        }
    }
}

pub(crate) fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

pub(crate) fn pod_spec(pod: &Pod) -> &PodSpec {
    static NONE: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
    pod.spec.as_ref().unwrap_or(&NONE)
}

pub(crate) fn annotation<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

/// A count of seconds from the API, bounded so that adding it to an instant cannot overflow.
pub(crate) fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(count.into().clamp(0, i32::MAX.into()).unsigned_abs())
}

/// The fields that validation lets an ephemeral container set.
fn as_container(ephemeral: &EphemeralContainer) -> Container {
    let ephemeral = ephemeral.clone();
    Container {
        name: ephemeral.name,
        image: ephemeral.image,
        image_pull_policy: ephemeral.image_pull_policy,
        command: ephemeral.command,
        args: ephemeral.args,
        working_dir: ephemeral.working_dir,
        env: ephemeral.env,
        env_from: ephemeral.env_from,
        security_context: ephemeral.security_context,
        stdin: ephemeral.stdin,
        stdin_once: ephemeral.stdin_once,
        tty: ephemeral.tty,
        termination_message_path: ephemeral.termination_message_path,
        termination_message_policy: ephemeral.termination_message_policy,
        volume_devices: ephemeral.volume_devices,
        volume_mounts: ephemeral.volume_mounts,
        ..Container::default()
    }
}
