//! The controls of the baseline and restricted Pod Security Standards.

use itertools::Itertools;
use serde_json::Value;

use crate::json::Json;
use crate::kinds::pod::{APP_ARMOR_ANNOTATION, containers};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Level {
    Privileged,
    Baseline,
    Restricted,
}

impl Level {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Privileged => "privileged",
            Self::Baseline => "baseline",
            Self::Restricted => "restricted",
        }
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        [Self::Privileged, Self::Baseline, Self::Restricted].into_iter().find(|level| level.name() == name)
    }
}

pub(super) struct Violation {
    pub(super) reason: &'static str,
    pub(super) detail: String,
}

/// A pod, or a template of one, under one standard.
struct Subject<'a> {
    pod: &'a Value,
    spec: &'a Value,
    level: Level,
    minor: u32,
}

/// The level that a control belongs to, the minor release that brought it, its name, and the faults that it finds.
type Control = (Level, u32, &'static str, fn(&Subject) -> Vec<String>);

const CONTROLS: [Control; 18] = [
    (Level::Baseline, 0, "forbidden AppArmor profile", app_armor),
    (Level::Baseline, 0, "non-default capabilities", baseline_capabilities),
    (Level::Baseline, 0, "host namespaces", host_namespaces),
    (Level::Baseline, 0, "hostPath volumes", host_paths),
    (Level::Baseline, 0, "hostPort", host_ports),
    (Level::Baseline, 34, "probe or lifecycle host", probe_hosts),
    (Level::Baseline, 0, "privileged", |pod| pod.must_not_set("privileged", true)),
    (Level::Baseline, 0, "procMount", proc_mount),
    (Level::Baseline, 0, "seLinuxOptions", se_linux),
    (Level::Baseline, 0, "seccompProfile", baseline_seccomp),
    (Level::Baseline, 0, "forbidden sysctls", sysctls),
    (Level::Baseline, 0, "hostProcess", |pod| pod.must_not_set("windowsOptions.hostProcess", true)),
    (Level::Restricted, 8, "allowPrivilegeEscalation != false", privilege_escalation),
    (Level::Restricted, 22, "unrestricted capabilities", restricted_capabilities),
    (Level::Restricted, 0, "restricted volume types", volume_types),
    (Level::Restricted, 0, "runAsNonRoot != true", non_root),
    (Level::Restricted, 23, "runAsUser=0", |pod| pod.must_not_set("runAsUser", 0)),
    (Level::Restricted, 19, "seccompProfile", restricted_seccomp),
];

#[rustfmt::skip]
const DEFAULT_CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "SETFCAP", "SETGID",
    "SETPCAP", "SETUID", "SYS_CHROOT",
];

/// With the minor release from which each is allowed.
const SAFE_SYSCTLS: [(&str, u32); 12] = [
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
];

pub(super) fn violations(level: Level, minor: u32, pod: &Value) -> Vec<Violation> {
    let subject = Subject { pod, spec: &pod["spec"], level, minor };
    let applicable = CONTROLS.iter().filter(|(from, since, ..)| *from <= level && *since <= minor);
    let found = applicable.map(|(_, _, reason, control)| Violation { reason, detail: control(&subject).join("; ") });
    found.filter(|violation| !violation.detail.is_empty()).collect()
}

fn quoted<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    texts.into_iter().map(|text| format!("{text:?}")).join(", ")
}

/// As in `container "a"` or `containers "a", "b"`; nothing for no items.
fn naming(noun: &str, items: &[&Value]) -> Option<String> {
    let names = quoted(items.iter().map(|item| item.text("name")));
    (!items.is_empty()).then(|| format!("{noun}{} {names}", if items.len() > 1 { "s" } else { "" }))
}

/// As in `container "a" uses hostPort 80`.
fn using(noun: &str, items: &[&Value], what: &str, values: &[String]) -> Vec<String> {
    let verb = if items.len() > 1 { "use" } else { "uses" };
    let values = values.iter().sorted().dedup().collect_vec();
    let plural = if values.len() > 1 { "s" } else { "" };
    naming(noun, items)
        .map(|who| format!("{who} {verb} {what}{plural} {}", values.iter().join(", ")))
        .into_iter()
        .collect()
}

fn fault(who: Option<String>, what: &str) -> Vec<String> {
    who.map(|who| format!("{who} {what}")).into_iter().collect()
}

impl<'a> Subject<'a> {
    /// Whether the restricted level, from that release on, has a stricter control in this one's place.
    fn is_restricted_since(&self, minor: u32) -> bool {
        self.level == Level::Restricted && self.minor >= minor && !self.is_windows()
    }

    fn is_windows(&self) -> bool {
        self.minor >= 25 && self.spec.text("os.name") == "windows"
    }

    /// The containers whose security context is `bad`.
    fn containers(&self, bad: impl Fn(&Value) -> bool) -> Option<String> {
        naming("container", &containers(self.spec).filter(|container| bad(&container["securityContext"])).collect_vec())
    }

    /// The pod and the containers whose security context is `bad`.
    fn holders(&self, bad: impl Fn(&Value) -> bool) -> Option<String> {
        let pod = bad(&self.spec["securityContext"]).then(|| "pod".to_owned());
        [pod, self.containers(bad)].into_iter().flatten().reduce(|pod, containers| format!("{pod} and {containers}"))
    }

    fn contexts(&self) -> impl Iterator<Item = &'a Value> {
        [self.spec].into_iter().chain(containers(self.spec)).map(|holder| &holder["securityContext"])
    }

    fn must_not_set(&self, path: &str, value: impl Into<Value>) -> Vec<String> {
        let value = value.into();
        let prefix = if path == "runAsUser" { "" } else { "securityContext." };
        fault(self.holders(|context| *context.at(path) == value), &format!("must not set {prefix}{path}={value}"))
    }

    fn must_be_among(&self, path: &str, allowed: &[&str]) -> Vec<String> {
        self.setting_must_be_among(&format!("securityContext.{path}"), path, allowed)
    }

    fn setting_must_be_among(&self, setting: &str, path: &str, allowed: &[&str]) -> Vec<String> {
        let bad = |context: &Value| !context.lacks(path) && !allowed.contains(&context.text(path));
        let values = self.contexts().filter(|context| bad(context)).map(|context| context.text(path));
        fault(self.holders(bad), &format!("must not set {setting} to {}", quoted(values.sorted().dedup())))
    }

    fn must_not_add(&self, allowed: &[&str]) -> Vec<String> {
        let is_extra = |capability: &&str| !allowed.contains(capability);
        let extra = self.contexts().flat_map(|context| context.texts("capabilities.add")).filter(is_extra);
        let who = self.containers(|context| context.texts("capabilities.add").iter().any(is_extra));
        fault(who, &format!("must not include {} in securityContext.capabilities.add", quoted(extra.sorted().dedup())))
    }

    /// The containers that neither set a field nor inherit it from the pod.
    fn must_set(&self, path: &str, what: &str) -> Vec<String> {
        let who = self.containers(|context| !context.has(path) && !self.spec["securityContext"].has(path));
        fault(who.map(|who| format!("pod or {who}")), &format!("must set securityContext.{path}{what}"))
    }

    fn containers_using(&self, what: &str, values: impl Fn(&Value) -> Vec<String>) -> Vec<String> {
        let users = containers(self.spec).filter(|container| !values(container).is_empty()).collect_vec();
        using("container", &users, what, &users.iter().flat_map(|container| values(container)).collect_vec())
    }
}

fn app_armor(subject: &Subject) -> Vec<String> {
    let mut faults = subject.setting_must_be_among(
        "AppArmor profile type",
        "appArmorProfile.type",
        &["RuntimeDefault", "Localhost"],
    );
    for (key, profile) in subject.pod.entries("metadata.annotations") {
        let allowed = matches!(profile.text(""), "" | "runtime/default") || profile.text("").starts_with("localhost/");
        if key.starts_with(APP_ARMOR_ANNOTATION) && !allowed {
            faults.push(format!("{key}={profile}"));
        }
    }
    faults
}

fn baseline_capabilities(subject: &Subject) -> Vec<String> {
    if subject.is_restricted_since(22) { Vec::new() } else { subject.must_not_add(&DEFAULT_CAPABILITIES) }
}

fn host_namespaces(subject: &Subject) -> Vec<String> {
    let shared = ["hostNetwork", "hostPID", "hostIPC"].into_iter().filter(|field| subject.spec.flag(field));
    vec![shared.map(|field| format!("{field}=true")).join(", ")]
}

fn host_paths(subject: &Subject) -> Vec<String> {
    let volumes = subject.spec.items("volumes").iter().filter(|volume| volume.has("hostPath")).collect_vec();
    naming("volume", &volumes).filter(|_| subject.level < Level::Restricted).into_iter().collect()
}

fn host_ports(subject: &Subject) -> Vec<String> {
    subject.containers_using("hostPort", |container| {
        let ports = container.items("ports").iter().filter(|port| port.int("hostPort") != 0);
        ports.map(|port| port.shown("hostPort")).collect()
    })
}

fn probe_hosts(subject: &Subject) -> Vec<String> {
    let handlers = ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop"];
    subject.containers_using("probe or lifecycle host", |container| {
        let hosts = handlers
            .iter()
            .flat_map(|path| ["httpGet.host", "tcpSocket.host"].map(|host| container.at(path).text(host)));
        hosts.filter(|host| !host.is_empty()).map(|host| format!("{host:?}")).collect()
    })
}

fn proc_mount(subject: &Subject) -> Vec<String> {
    subject.must_be_among("procMount", &["Default"])
}

fn se_linux(subject: &Subject) -> Vec<String> {
    let types = ["container_t", "container_init_t", "container_kvm_t", "container_engine_t"];
    let types = if subject.minor >= 31 { &types[..] } else { &types[..3] };
    let fields = [("seLinuxOptions.type", types), ("seLinuxOptions.user", &[]), ("seLinuxOptions.role", &[])];
    fields.into_iter().flat_map(|(path, allowed)| subject.must_be_among(path, allowed)).collect()
}

fn unconfined_seccomp(subject: &Subject) -> Vec<String> {
    subject.must_be_among("seccompProfile.type", &["RuntimeDefault", "Localhost"])
}

fn baseline_seccomp(subject: &Subject) -> Vec<String> {
    if subject.is_restricted_since(19) { Vec::new() } else { unconfined_seccomp(subject) }
}

fn sysctls(subject: &Subject) -> Vec<String> {
    let is_safe = |name: &str| SAFE_SYSCTLS.iter().any(|(safe, since)| *safe == name && *since <= subject.minor);
    let names = subject.spec.items("securityContext.sysctls").iter().map(|sysctl| sysctl.text("name"));
    vec![names.filter(|name| !is_safe(name)).join(", ")]
}

fn privilege_escalation(subject: &Subject) -> Vec<String> {
    let who = subject.containers(|context| context["allowPrivilegeEscalation"] != false && !subject.is_windows());
    fault(who, "must set securityContext.allowPrivilegeEscalation=false")
}

fn restricted_capabilities(subject: &Subject) -> Vec<String> {
    if subject.is_windows() {
        return Vec::new();
    }
    let keeping = subject.containers(|context| !context.lists("capabilities.drop", "ALL"));
    [
        fault(keeping, r#"must set securityContext.capabilities.drop=["ALL"]"#),
        subject.must_not_add(&["NET_BIND_SERVICE"]),
    ]
    .concat()
}

fn volume_types(subject: &Subject) -> Vec<String> {
    let allowed = "name configMap csi downwardAPI emptyDir ephemeral image persistentVolumeClaim projected secret";
    let source = |volume: &Value| {
        let mut fields = volume.entries("").into_iter();
        fields.find(|(field, _)| !allowed.split(' ').contains(field)).map(|(field, _)| format!("{field:?}"))
    };
    let volumes = subject.spec.items("volumes").iter().filter(|volume| source(volume).is_some()).collect_vec();
    using(
        "volume",
        &volumes,
        "restricted volume type",
        &volumes.iter().filter_map(|volume| source(volume)).collect_vec(),
    )
}

fn non_root(subject: &Subject) -> Vec<String> {
    let explicit = subject.must_not_set("runAsNonRoot", false);
    if explicit.is_empty() { subject.must_set("runAsNonRoot", "=true") } else { explicit }
}

fn restricted_seccomp(subject: &Subject) -> Vec<String> {
    match unconfined_seccomp(subject) {
        _ if subject.is_windows() => Vec::new(),
        explicit if !explicit.is_empty() => explicit,
        _ => subject.must_set("seccompProfile.type", r#" to "RuntimeDefault" or "Localhost""#),
    }
}
