//! A KubeProxyConfiguration. Each setting is read as its flag, so the two cannot differ in what they accept.

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches};
use serde_json::Value;

use super::Flags;

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const KIND: &str = "KubeProxyConfiguration";

fn flag_for(setting: &str) -> Option<&'static str> {
    Some(match setting {
        "clientConnection.kubeconfig" => "kubeconfig",
        "hostnameOverride" => "hostname-override",
        "mode" => "proxy-mode",
        "ipvs.scheduler" => "ipvs-scheduler",
        "clusterCIDR" => "cluster-cidr",
        "iptables.masqueradeAll" | "nftables.masqueradeAll" => "masquerade-all",
        "nodePortAddresses" => "nodeport-addresses",
        "iptables.syncPeriod" | "nftables.syncPeriod" | "ipvs.syncPeriod" => "iptables-sync-period",
        "healthzBindAddress" => "healthz-bind-address",
        "metricsBindAddress" => "metrics-bind-address",
        "conntrack.maxPerCore" => "conntrack-max-per-core",
        "conntrack.min" => "conntrack-min",
        "conntrack.tcpEstablishedTimeout" => "conntrack-tcp-timeout-established",
        "conntrack.tcpCloseWaitTimeout" => "conntrack-tcp-timeout-close-wait",
        "conntrack.udpTimeout" => "conntrack-udp-timeout",
        "conntrack.udpStreamTimeout" => "conntrack-udp-timeout-stream",
        _ => return None,
    })
}

/// Lists each value under its dotted path, as a flag would spell it.
fn flatten(path: &str, value: &Value, settings: &mut Vec<(String, String)>) {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                flatten(&if path.is_empty() { name.clone() } else { format!("{path}.{name}") }, value, settings);
            }
        }
        Value::Array(items) => settings.push((path.into(), items.iter().map(text).collect::<Vec<_>>().join(","))),
        Value::Null => {}
        _ => settings.push((path.into(), text(value))),
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Flags> {
    let documents = keelson_conventions::decode_documents(bytes)?;
    let Some(document) = documents.iter().find(|document| document["kind"] == KIND) else {
        bail!("it has no document of kind {KIND}");
    };
    ensure!(document["apiVersion"] == API_VERSION, "its apiVersion is {}, not {API_VERSION}", document["apiVersion"]);
    let mut settings = Vec::new();
    flatten("", document, &mut settings);

    let mut command = Flags::augment_args(clap::Command::new("proxy").no_binary_name(true));
    let mut flags = Flags::default();
    for (setting, value) in settings {
        // kubeadm spells out every setting, with Go's zero for those that nobody chose. Only conntrack's zeros count.
        let is_zero = ["0", "0s", "false"].contains(&value.as_str()) && !setting.starts_with("conntrack.");
        match flag_for(&setting) {
            _ if value.is_empty() || is_zero || ["apiVersion", "kind"].contains(&setting.as_str()) => {}
            Some(flag) => {
                let matches = command.try_get_matches_from_mut([format!("--{flag}={value}")]);
                matches.and_then(|matches| flags.update_from_arg_matches(&matches)).map_err(|error| {
                    let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
                    anyhow!("{setting} cannot be {value:?}{}", cause.unwrap_or_default())
                })?;
            }
            None if value == "false" => {}
            None => flags.without_effect.0.push(setting),
        }
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use keelson_dataplane::Mode;

    use super::*;

    fn with(settings: &str) -> Result<Flags> {
        parse(format!("\u{feff}# ours\r\napiVersion: {API_VERSION}\r\nkind: {KIND}\r\n{settings}").as_bytes())
    }

    #[test]
    fn settings_become_flags_and_the_rest_are_named() {
        let flags = with(
            "mode: nftables\nclusterCIDR: 10.244.0.0/16,fd00::/56\nnodePortAddresses: [primary]\n\
             iptables: {masqueradeAll: true, syncPeriod: 1m0s, minSyncPeriod: 0s, masqueradeBit: null}\n\
             nftables: {masqueradeAll: false, syncPeriod: 0s}\nhealthzBindAddress: ''\n\
             conntrack: {maxPerCore: 0, tcpBeLiberal: false}\noomScoreAdj: -999\nmisspelt: {x: 1}\n",
        )
        .unwrap();
        assert_eq!(flags.proxy_mode, Some(Mode::Nftables));
        assert_eq!(flags.cluster_cidr.map(|cidrs| cidrs.len()), Some(2));
        assert_eq!(flags.nodeport_addresses, Some(vec!["primary".into()]));
        assert_eq!((flags.masquerade_all, flags.conntrack_max_per_core), (Some(true), Some(0)));
        assert_eq!(flags.iptables_sync_period, Some(Duration::from_secs(60)));
        assert!(flags.healthz_bind_address.is_none());
        let mut named = flags.without_effect.0;
        named.sort();
        assert_eq!(named, ["misspelt.x", "oomScoreAdj"]);
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        for (outcome, cause) in [
            (with("mode: userspace"), "mode cannot be \"userspace\""),
            (with("iptables: {syncPeriod: soon}"), "iptables.syncPeriod cannot be \"soon\": expected a duration"),
            (with("clusterCIDR: 10.0.0.0"), "clusterCIDR cannot be"),
            (parse(b"kind: KubeletConfiguration"), "no document of kind"),
            (parse(b"kind: KubeProxyConfiguration\napiVersion: v9"), "apiVersion is \"v9\""),
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
