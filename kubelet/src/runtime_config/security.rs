//! Security contexts. A container's settings override its pod's, field by field.

use std::path::Path;

use k8s_openapi::api::core::v1::{Container, Pod, SELinuxOptions, SeccompProfile, SecurityContext};
use keelson_cri::v1::security_profile::ProfileType;
use keelson_cri::v1::{self, Int64Value, NamespaceMode, SecurityProfile};

use crate::pod::{Image, Member, Spec, annotation, pod_spec};

const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// The node's part in seccomp.
#[derive(Clone, Copy)]
pub(crate) struct Seccomp<'a> {
    pub root_dir: &'a Path,
    /// Whether a container that names no profile gets the runtime's.
    pub by_default: bool,
}

pub(super) fn of_sandbox(spec: &Spec) -> v1::LinuxSandboxSecurityContext {
    let pod = spec.security();
    let privileged = |member: Member<'_>| member.container.security_context.as_ref()?.privileged;
    v1::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(spec, None)),
        selinux_options: pod.se_linux_options.as_ref().map(selinux),
        run_as_user: pod.run_as_user.map(number),
        // The runtime refuses a group without a user, and the sandbox's process needs neither.
        run_as_group: pod.run_as_user.and(pod.run_as_group).map(number),
        supplemental_groups: groups(spec),
        supplemental_groups_policy: groups_policy(spec).into(),
        privileged: spec.members().any(|member| privileged(member) == Some(true)),
        seccomp: Some(profile(ProfileType::RuntimeDefault, "")),
        ..Default::default()
    }
}

/// `debug_target` is the id of the container whose processes this one is to see.
pub(super) fn of_container(
    spec: &Spec,
    member: Member<'_>,
    image: &Image,
    seccomp: Seccomp<'_>,
    debug_target: Option<&str>,
) -> Result<v1::LinuxContainerSecurityContext, String> {
    let none = SecurityContext::default();
    let (pod, own) = (spec.security(), member.container.security_context.as_ref().unwrap_or(&none));
    let user = own.run_as_user.or(pod.run_as_user);
    if own.run_as_non_root.or(pod.run_as_non_root) == Some(true) {
        let subject = format!("(pod: {:?}, container: {})", spec.describe(), member.name());
        check_non_root(user, image).map_err(|why| format!("{why} {subject}"))?;
    }
    let by_name = user.or(image.uid).is_none() && !image.username.is_empty();
    let paths = |paths: &[&str]| match own.proc_mount.as_deref() {
        Some("Unmasked") => Vec::new(),
        _ => paths.iter().map(ToString::to_string).collect(),
    };
    Ok(v1::LinuxContainerSecurityContext {
        capabilities: own.capabilities.as_ref().map(|capabilities| v1::Capability {
            add_capabilities: capabilities.add.clone().unwrap_or_default(),
            drop_capabilities: capabilities.drop.clone().unwrap_or_default(),
            add_ambient_capabilities: Vec::new(),
        }),
        privileged: own.privileged == Some(true),
        namespace_options: Some(namespaces(spec, debug_target)),
        selinux_options: own.se_linux_options.as_ref().or(pod.se_linux_options.as_ref()).map(selinux),
        run_as_user: (!by_name).then(|| number(user.or(image.uid).unwrap_or(0))),
        run_as_username: if by_name { image.username.clone() } else { String::new() },
        run_as_group: own.run_as_group.or(pod.run_as_group).map(number),
        readonly_rootfs: own.read_only_root_filesystem == Some(true),
        supplemental_groups: groups(spec),
        supplemental_groups_policy: groups_policy(spec).into(),
        no_new_privs: own.allow_privilege_escalation == Some(false),
        masked_paths: paths(&MASKED_PATHS),
        readonly_paths: paths(&READ_ONLY_PATHS),
        seccomp: Some(seccomp.profile(own.seccomp_profile.as_ref().or(pod.seccomp_profile.as_ref()))?),
        apparmor: apparmor(&spec.pod, member.container),
        ..Default::default()
    })
}

fn check_non_root(user: Option<i64>, image: &Image) -> Result<(), String> {
    match (user, image.uid) {
        (Some(0), _) => Err("container's runAsUser breaks non-root policy".into()),
        (Some(_), _) | (None, Some(1..)) => Ok(()),
        (None, None) if !image.username.is_empty() => Err(format!(
            "container has runAsNonRoot and image has non-numeric user ({}), cannot verify user is non-root",
            image.username
        )),
        (None, _) => Err("container has runAsNonRoot and image will run as root".into()),
    }
}

impl Seccomp<'_> {
    fn profile(self, asked: Option<&SeccompProfile>) -> Result<SecurityProfile, String> {
        let default = if self.by_default { "RuntimeDefault" } else { "Unconfined" };
        match asked.map_or(default, |asked| &asked.type_) {
            "RuntimeDefault" => Ok(profile(ProfileType::RuntimeDefault, "")),
            "Unconfined" => Ok(profile(ProfileType::Unconfined, "")),
            "Localhost" => {
                let name = asked.and_then(|asked| asked.localhost_profile.as_deref()).unwrap_or_default();
                if name.split('/').any(|part| part == "..") || name.starts_with('/') || name.is_empty() {
                    return Err(format!("the seccomp profile {name:?} is not a path inside the seccomp folder"));
                }
                Ok(profile(ProfileType::Localhost, &self.root_dir.join("seccomp").join(name).to_string_lossy()))
            }
            other => Err(format!("the seccomp profile type {other:?} is not supported")),
        }
    }
}

/// Whether a container of the pod asks to be confined.
pub(crate) fn needs_apparmor(pod: &Pod) -> bool {
    let spec = pod_spec(pod);
    let mut profiles = spec.init_containers.iter().flatten().chain(&spec.containers).filter_map(|it| apparmor(pod, it));
    profiles.any(|profile| profile.profile_type() != ProfileType::Unconfined)
}

fn apparmor(pod: &Pod, container: &Container) -> Option<SecurityProfile> {
    let own = container.security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
    let annotated = annotation(pod, &format!("container.apparmor.security.beta.kubernetes.io/{}", container.name));
    let of_pod = pod_spec(pod).security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
    let (kind, name) = match (own, annotated, of_pod) {
        (Some(field), ..) | (None, None, Some(field)) => (field.type_.as_str(), field.localhost_profile.as_deref()),
        (None, Some(text), _) => (text, text.strip_prefix("localhost/")),
        (None, None, None) => return None,
    };
    Some(match (kind, name) {
        (_, Some(name)) => profile(ProfileType::Localhost, name),
        ("Unconfined" | "unconfined", _) => profile(ProfileType::Unconfined, ""),
        _ => profile(ProfileType::RuntimeDefault, ""),
    })
}

fn namespaces(spec: &Spec, debug_target: Option<&str>) -> v1::NamespaceOption {
    let pod = spec.spec();
    let shared =
        |with_host: Option<bool>| if with_host == Some(true) { NamespaceMode::Node } else { NamespaceMode::Pod };
    let pid = match debug_target {
        _ if pod.host_pid == Some(true) || pod.share_process_namespace == Some(true) => shared(pod.host_pid),
        Some(_) => NamespaceMode::Target,
        None => NamespaceMode::Container,
    };
    v1::NamespaceOption {
        network: shared(pod.host_network).into(),
        ipc: shared(pod.host_ipc).into(),
        pid: pid.into(),
        target_id: debug_target.filter(|_| pid == NamespaceMode::Target).unwrap_or_default().into(),
        userns_options: None,
    }
}

fn groups(spec: &Spec) -> Vec<i64> {
    let pod = spec.security();
    pod.fs_group.iter().chain(pod.supplemental_groups.iter().flatten()).copied().collect()
}

fn groups_policy(spec: &Spec) -> v1::SupplementalGroupsPolicy {
    match spec.security().supplemental_groups_policy.as_deref() {
        Some("Strict") => v1::SupplementalGroupsPolicy::Strict,
        _ => v1::SupplementalGroupsPolicy::Merge,
    }
}

fn selinux(options: &SELinuxOptions) -> v1::SeLinuxOption {
    let SELinuxOptions { user, role, type_, level } = options.clone();
    let [user, role, r#type, level] = [user, role, type_, level].map(Option::unwrap_or_default);
    v1::SeLinuxOption { user, role, r#type, level }
}

fn profile(kind: ProfileType, localhost_ref: &str) -> SecurityProfile {
    SecurityProfile { profile_type: kind.into(), localhost_ref: localhost_ref.into() }
}

fn number(value: i64) -> Int64Value {
    Int64Value { value }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::example::spec;

    fn context(of_pod: Value, own: Value, image: &Image) -> Result<v1::LinuxContainerSecurityContext, String> {
        let spec = spec(json!({"securityContext": of_pod, "containers": [{"name": "main", "securityContext": own}]}));
        let seccomp = Seccomp { root_dir: Path::new("/kubelet"), by_default: false };
        of_container(&spec, spec.member("main").unwrap(), image, seccomp, None)
    }

    #[test]
    fn non_root_needs_a_number_that_is_not_zero() {
        for (user, uid, username, allowed) in [
            (None, None, "", false),
            (None, Some(0), "", false),
            (None, None, "app", false),
            (Some(0), Some(5), "", false),
            (None, Some(5), "", true),
            (Some(5), None, "root", true),
        ] {
            let image = Image { uid, username: username.into(), ..Image::default() };
            let result = context(json!({"runAsNonRoot": true}), json!({"runAsUser": user}), &image);
            assert_eq!(result.is_ok(), allowed, "{user:?} {uid:?} {username}");
        }
    }

    #[test]
    fn a_container_overrides_its_pod_field_by_field() {
        let of_pod = json!({"runAsUser": 1, "runAsGroup": 2, "fsGroup": 3, "supplementalGroups": [4]});
        let merged = context(of_pod, json!({"runAsUser": 9}), &Image::default()).unwrap();
        assert_eq!((merged.run_as_user, merged.run_as_group), (Some(number(9)), Some(number(2))));
        assert_eq!(merged.supplemental_groups, [3, 4]);
    }

    #[test]
    fn a_containers_apparmor_profile_overrides_its_pods() {
        let (usual, local) = (json!({"type": "RuntimeDefault"}), json!({"type": "Localhost", "localhostProfile": "p"}));
        for (of_pod, own, expected) in [
            (&Value::Null, &Value::Null, None),
            (&usual, &Value::Null, Some(profile(ProfileType::RuntimeDefault, ""))),
            (&usual, &local, Some(profile(ProfileType::Localhost, "p"))),
        ] {
            let merged =
                context(json!({"appArmorProfile": of_pod}), json!({"appArmorProfile": own}), &Image::default());
            assert_eq!(merged.unwrap().apparmor, expected);
        }
    }

    #[test]
    fn a_local_seccomp_profile_stays_in_its_folder() {
        let local = |name| json!({"seccompProfile": {"type": "Localhost", "localhostProfile": name}});
        let resolved = context(local("a/b.json"), json!({}), &Image::default()).unwrap();
        assert_eq!(resolved.seccomp.unwrap().localhost_ref, "/kubelet/seccomp/a/b.json");
        for outside in ["../b.json", "/b.json", ""] {
            assert!(context(local(outside), json!({}), &Image::default()).is_err());
        }
    }
}
