//! Validation of security contexts.

use std::collections::HashSet;

use serde_json::Value;

use super::volumes::descending_path;
use crate::check::Field;
use crate::json::Json;

const MAX_SYSCTL_BYTES: usize = 253;

pub(super) fn of_pod(spec: &Field) {
    let context = spec.field("securityContext");
    identities_and_profiles(&context);
    context.each("supplementalGroups").for_each(|group| id(&group));
    context.field("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    context.field("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    context.field("seLinuxChangePolicy").one_of(&["MountOption", "Recursive"]);
    let mut seen = HashSet::new();
    for sysctl in context.each("sysctls") {
        sysctl.field("name").require_shaped(sysctl_name);
        sysctl.field("name").unique(&mut seen);
        forbid_host_sysctl(&sysctl.field("name"), spec);
    }
    if spec.flag("shareProcessNamespace") && spec.flag("hostPID") {
        spec.aliased("shareProcessNamespace", "securityContext.shareProcessNamespace")
            .invalid("ShareProcessNamespace and HostPID cannot both be enabled");
    }
    for shared in ["hostNetwork", "hostPID", "hostIPC"] {
        if *spec.at("hostUsers") == false && spec.flag(shared) {
            spec.field(shared).forbidden("when `hostUsers` is false");
        }
    }
}

pub(super) fn of_container(context: &Field, spec: &Value) {
    identities_and_profiles(context);
    context.field("procMount").one_of(&["Default", "Unmasked"]);
    if context.text("procMount") == "Unmasked" && spec["hostUsers"] != false {
        context.field("procMount").invalid("`hostUsers` must be false to use `Unmasked`");
    }
    if *context.at("allowPrivilegeEscalation") == false {
        if context.flag("privileged") {
            context.invalid("cannot set `allowPrivilegeEscalation` to false and `privileged` to true");
        }
        if context.lists("capabilities.add", "CAP_SYS_ADMIN") {
            context.invalid("cannot set `allowPrivilegeEscalation` to false and `capabilities.Add` CAP_SYS_ADMIN");
        }
    }
}

fn id(id: &Field) {
    id.between(0, i32::MAX.into());
}

fn identities_and_profiles(context: &Field) {
    ["fsGroup", "runAsUser", "runAsGroup"].iter().for_each(|path| id(&context.field(path)));
    for (path, what) in [("seccompProfile", "seccomp"), ("appArmorProfile", "AppArmor")] {
        let Some(profile) = context.present(path) else { continue };
        profile.field("type").require_one_of(&["Localhost", "RuntimeDefault", "Unconfined"]);
        let local = profile.field("localhostProfile");
        match (profile.text("type") == "Localhost", local.is_set()) {
            (true, false) => local.required(format_args!("must be set when {what} type is Localhost")),
            (false, true) => local.invalid(format_args!("can only be set when {what} type is Localhost")),
            (true, true) if what == "seccomp" => descending_path(&local),
            _ => {}
        }
    }
}

fn sysctl_name(name: &str) -> Vec<String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_segment = |segment: &str| {
        segment.starts_with(is_plain)
            && segment.ends_with(is_plain)
            && segment.chars().all(|c| is_plain(c) || "-_".contains(c))
    };
    if name.len() <= MAX_SYSCTL_BYTES && name.split(['.', '/']).all(is_segment) {
        return Vec::new();
    }
    let segment = "[a-z0-9]([-_a-z0-9]*[a-z0-9])?";
    vec![format!(r"must have at most {MAX_SYSCTL_BYTES} characters and match regex ^({segment}[\./])*{segment}$")]
}

/// In a namespace shared with the host, a sysctl would change the host.
fn forbid_host_sysctl(name: &Field, spec: &Value) {
    let dotted = name.str().replace('/', ".");
    let namespaces =
        [("hostNetwork", &["net."][..]), ("hostIPC", &["kernel.sem", "kernel.shm", "kernel.msg", "fs.mqueue."])];
    for (shared, prefixes) in namespaces {
        if spec.flag(shared) && prefixes.iter().any(|prefix| dotted.starts_with(prefix)) {
            name.invalid(format_args!("may not be specified when '{shared}' is true"));
        }
    }
}
