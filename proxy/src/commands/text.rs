//! Answers as people read them.

use keelson_dataplane::{Balancing, Client, Frontend, Masquerade, Mode, Target};

use super::explain::Explained;
use crate::model::{Decision, Kind, Outcome};
use crate::query::{Difference, Explanation, LONGEST_LIST, Verification};

fn joined<T: ToString>(items: &[T]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn balancing(balancing: Balancing) -> &'static str {
    match balancing {
        Balancing::Random => "random",
        Balancing::Maglev => "maglev",
        Balancing::LeastConnections => "least-connections",
    }
}

fn frontend(frontend: Option<&Frontend>) -> String {
    let Some(frontend) = frontend else { return "nothing".into() };
    let target = |target: &Target| match target {
        Target::Backends(backends) => format!("to {}", joined(backends)),
        Target::Refuse => "refused".into(),
        Target::Drop => "dropped".into(),
    };
    let masqueraded = match frontend.masquerade {
        Masquerade::Node => "the node",
        Masquerade::NonPod => "all but pods",
        Masquerade::Always => "all",
    };
    let mut parts = vec![target(&frontend.internal)];
    parts.extend(
        (frontend.external != frontend.internal).then(|| format!("from outside {}", target(&frontend.external))),
    );
    parts.extend(frontend.source_ranges.iter().map(|ranges| format!("sources [{}]", joined(ranges))));
    parts.extend(frontend.affinity_seconds.map(|seconds| format!("affinity {seconds} s")));
    parts.extend([format!("masquerading {masqueraded}"), balancing(frontend.balancing).into()]);
    parts.join("; ")
}

pub(super) fn verification(found: &Verification) -> String {
    let Verification { node, mode, frontends, difference_count, .. } = found;
    let verdict = match (found.intact, difference_count) {
        (true, 0) => "the kernel agrees with the API".into(),
        (true, count) => format!("{count} differ"),
        (false, count) => format!("hooks are missing from the kernel, and {count} differ"),
    };
    let mut lines = vec![format!("{node}: {mode} mode, {frontends} frontends, {verdict}")];
    lines
        .extend(found.draining.iter().map(|old| format!("  {} mode is draining; open flows: {}", old.mode, old.flows)));
    lines.extend(found.switch_failure.iter().map(|cause| format!("  not in the wanted mode: {cause}")));
    for Difference { frontend: key, owner, api, kernel } in &found.differences {
        lines.push(format!("  {key} ({})", owner.as_deref().unwrap_or("no service")));
        lines.push(format!("    API:    {}", frontend(api.as_ref())));
        lines.push(format!("    kernel: {}", frontend(kernel.as_ref())));
    }
    let unlisted = difference_count.saturating_sub(found.differences.len());
    lines.extend((unlisted > 0).then(|| format!("  and {unlisted} more")));
    lines.join("\n")
}

pub(super) fn explanation(Explained { service: found, network_policy }: &Explained) -> String {
    let mut lines = vec![format!("{} on {}, in {} mode", found.frontend, found.node, found.mode)];
    match &found.decision {
        Some(decision) => lines.extend(decided(found, decision)),
        None => lines.push("No service or host port is there: the packet is routed as it is.".into()),
    }
    if !network_policy.rulings.is_empty() || !network_policy.caveats.is_empty() {
        lines.push("NetworkPolicy:".into());
        lines.extend(network_policy.rulings.iter().map(|ruling| format!("  {ruling}")));
        lines.extend(network_policy.caveats.iter().map(|caveat| format!("  note: {caveat}")));
    }
    if found.decision.is_some() || !found.kernel.is_empty() {
        lines.push(format!("Kernel:    {} the API", if found.kernel_agrees { "agrees with" } else { "DIFFERS from" }));
        lines.extend(found.kernel.iter().map(|entry| format!("  {}: {}", entry.place, entry.text)));
    }
    lines.extend(found.truncated.then(|| format!("Each list stops after {LONGEST_LIST} entries.")));
    lines.join("\n")
}

fn decided(found: &Explanation, decision: &Decision) -> Vec<String> {
    let kind = match decision.kind {
        Kind::ClusterIp => "cluster IP",
        Kind::NodePort => "node port",
        Kind::HostPort => "host port",
        Kind::LoadBalancer => "load balancer address",
        Kind::ExternalIp => "external IP",
    };
    let client = match decision.client {
        Client::Node => "the node itself",
        Client::Pod => "a pod",
        Client::Outside => "outside this node and the cluster CIDR",
    };
    let affinity = decision.affinity_seconds.map(|seconds| format!(", or the client's last one within {seconds} s"));
    let method = if found.mode == Mode::Ipvs { "by the IPVS scheduler" } else { balancing(decision.balancing) };
    let outcome = match decision.outcome {
        Outcome::Forwarded => {
            format!("forwarded to a backend: {}{}", method, affinity.unwrap_or_default())
        }
        Outcome::Refused => "refused: no endpoint can serve".into(),
        Outcome::Dropped => "dropped: no endpoint on this node can serve".into(),
        Outcome::OutsideSourceRanges => "dropped: the client is outside loadBalancerSourceRanges".into(),
    };
    let mut lines = vec![
        format!("Owner:     {} ({kind})", decision.owner),
        format!("Client:    {client}{}", found.source.map(|ip| format!(" ({ip})")).unwrap_or_default()),
        format!("Policy:    {}", decision.policy),
        format!("Outcome:   {outcome}"),
        format!(
            "Source:    {}: {}",
            if decision.source_rewritten { "rewritten" } else { "kept" },
            decision.source_reason
        ),
        format!("Backends:{}", if decision.backends.is_empty() { "  none" } else { "" }),
    ];
    for one in &decision.backends {
        let counters = found.counters.iter().find(|counters| counters.backend == one.backend);
        let counted = counters.map(|it| format!(" ({} connections, {} open)", it.connections, it.open_connections));
        let (state, node) = (if one.chosen { "in " } else { "out" }, one.node.as_deref().unwrap_or("-"));
        lines.push(format!(
            "  {state}  {}  {node}  {}{}",
            one.backend,
            one.verdict.reason(),
            counted.unwrap_or_default()
        ));
    }
    lines
}
