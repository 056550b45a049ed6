//! A pod's host name, its `/etc/hosts` and its resolver.

use std::fmt::Write;
use std::net::IpAddr;

use keelson_cri::v1::DnsConfig;

use crate::pod::Spec;

const LONGEST_LABEL: usize = 63;
const LONGEST_KERNEL_NAME: usize = 64;
const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const MOST_SEARCH_BYTES: usize = 2048;

/// The cluster's DNS service.
#[derive(Clone, Copy)]
pub(crate) struct ClusterDns<'a> {
    pub servers: &'a [IpAddr],
    pub domain: &'a str,
}

/// The short host name, and the full one if the pod has a subdomain.
fn names(spec: &Spec, domain: &str) -> (String, Option<String>) {
    let set = |field: &Option<String>| field.clone().filter(|value| !value.is_empty());
    if let Some(name) = set(&spec.spec().hostname_override) {
        return (name, None);
    }
    let name = set(&spec.spec().hostname).unwrap_or_else(|| spec.name().into());
    let short = name.get(..LONGEST_LABEL).unwrap_or(&name).trim_end_matches(['-', '.']).to_owned();
    let full = set(&spec.spec().subdomain).map(|sub| format!("{short}.{sub}.{}.svc.{domain}", spec.namespace()));
    (short, full)
}

/// The name that the pod's kernel reports. A pod on the host's network keeps the host's.
pub(crate) fn hostname(spec: &Spec, domain: &str) -> Result<String, String> {
    match names(spec, domain) {
        _ if spec.host_network() => Ok(String::new()),
        (_, Some(full)) if spec.spec().set_hostname_as_fqdn == Some(true) => match full.len() {
            ..=LONGEST_KERNEL_NAME => Ok(full),
            length => Err(format!(
                "FQDN {full} is too long ({LONGEST_KERNEL_NAME} characters is the max, {length} characters requested)"
            )),
        },
        (short, _) => Ok(short),
    }
}

/// `node_hosts` is the node's own file, which a pod on the host's network starts from.
pub(crate) fn hosts(spec: &Spec, domain: &str, ips: &[IpAddr], node_hosts: &str) -> String {
    let mut file = if spec.host_network() {
        format!("# Kubernetes-managed hosts file (host network).\n{node_hosts}")
    } else {
        let mut file = String::from(
            "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
             fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n",
        );
        let (short, full) = names(spec, domain);
        let full = full.map(|full| full + "\t").unwrap_or_default();
        for ip in ips {
            let _ = writeln!(file, "{ip}\t{full}{short}");
        }
        file
    };
    if let Some(aliases) = spec.spec().host_aliases.as_ref().filter(|aliases| !aliases.is_empty()) {
        file.push_str("\n# Entries added by HostAliases.\n");
        for alias in aliases {
            let _ = writeln!(file, "{}\t{}", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t"));
        }
    }
    file
}

/// The resolver's settings, and the reason and message of each warning about them.
///
/// `node` is the text of the node's `resolv.conf`, if the kubelet is configured with one.
pub(crate) fn resolver(
    spec: &Spec,
    cluster: ClusterDns<'_>,
    node: Option<&str>,
) -> (DnsConfig, Vec<(&'static str, String)>) {
    let mut warnings = Vec::new();
    let policy = spec.spec().dns_policy.as_deref().unwrap_or("ClusterFirst");
    let mut in_cluster = policy == "ClusterFirstWithHostNet" || policy == "ClusterFirst" && !spec.host_network();
    if in_cluster && cluster.servers.is_empty() {
        let message =
            format!("kubelet does not have ClusterDNS IP configured, so policy {policy:?} falls back to \"Default\"");
        warnings.push(("MissingClusterDNS", message));
        in_cluster = false;
    }
    let mut config = match node.map(parse) {
        _ if policy == "None" => DnsConfig::default(),
        of_node if in_cluster => {
            let domain = cluster.domain;
            let own = [format!("{}.svc.{domain}", spec.namespace()), format!("svc.{domain}"), domain.to_owned()];
            let mut searches = if domain.is_empty() { Vec::new() } else { own.to_vec() };
            add_new(&mut searches, of_node.unwrap_or_default().searches);
            let servers = cluster.servers.iter().map(IpAddr::to_string).collect();
            DnsConfig { servers, searches, options: vec!["ndots:5".into()] }
        }
        Some(of_node) => of_node,
        // With nothing at all, the runtime would copy a file that the configuration says not to use.
        None => DnsConfig { servers: vec!["127.0.0.1".into()], searches: vec![".".into()], options: Vec::new() },
    };
    if let Some(own) = &spec.spec().dns_config {
        add_new(&mut config.servers, own.nameservers.clone().unwrap_or_default());
        add_new(&mut config.searches, own.searches.clone().unwrap_or_default());
        for option in own.options.iter().flatten() {
            let name = option.name.as_deref().unwrap_or_default();
            config.options.retain(|old| old.split(':').next() != Some(name));
            config.options.push(option.value.as_ref().map_or(name.into(), |value| format!("{name}:{value}")));
        }
    }
    warnings.extend(fit_limits(&mut config).into_iter().map(|message| ("DNSConfigForming", message)));
    (config, warnings)
}

fn fit_limits(config: &mut DnsConfig) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.servers.len() > MOST_SERVERS {
        config.servers.truncate(MOST_SERVERS);
        warnings.push(format!("Nameserver limits were exceeded; the applied line is: {}", config.servers.join(" ")));
    }
    let before = config.searches.len();
    config.searches.truncate(MOST_SEARCHES);
    while config.searches.join(" ").len() > MOST_SEARCH_BYTES {
        config.searches.pop();
    }
    if config.searches.len() < before {
        warnings.push(format!("Search Line limits were exceeded; the applied line is: {}", config.searches.join(" ")));
    }
    warnings
}

fn parse(resolv_conf: &str) -> DnsConfig {
    let mut config = DnsConfig::default();
    for line in resolv_conf.trim_start_matches('\u{feff}').lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        match words.next() {
            Some("nameserver") => config.servers.extend(words.next().map(str::to_owned)),
            Some("search") => {
                let domains = words.map(|domain| domain.trim_end_matches('.')).filter(|domain| !domain.is_empty());
                config.searches = domains.map(str::to_owned).collect();
            }
            Some("options") => add_new(&mut config.options, words.map(str::to_owned).collect()),
            _ => {}
        }
    }
    config
}

fn add_new(list: &mut Vec<String>, more: Vec<String>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::example::spec;

    const NODE: &str =
        "\u{feff}# note\r\nnameserver 127.0.0.53 # stub\r\nsearch old\r\nsearch corp. .\r\noptions edns0\r\n";

    fn lines(fields: serde_json::Value, node: Option<&str>) -> String {
        let cluster = ClusterDns { servers: &["10.96.0.10".parse().unwrap()], domain: "cluster.local" };
        let (config, _) = resolver(&spec(fields), cluster, node);
        [config.servers, config.searches, config.options].map(|words| words.join(" ")).join(" | ")
    }

    #[test]
    fn each_policy_picks_its_resolver() {
        let in_cluster = "10.96.0.10 | ns.svc.cluster.local svc.cluster.local cluster.local corp | ndots:5";
        let of_node = "127.0.0.53 | corp | edns0";
        for (fields, expected) in [
            (json!({}), in_cluster),
            (json!({"hostNetwork": true}), of_node),
            (json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), in_cluster),
            (json!({"dnsPolicy": "Default"}), of_node),
            (json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.9"]}}), "127.0.0.9 |  | "),
        ] {
            assert_eq!(lines(fields, Some(NODE)), expected);
        }
    }

    #[test]
    fn the_pods_own_settings_are_merged_in_and_cut_to_the_limits() {
        let own = json!({"nameservers": ["::1", "::2", "::3"], "options": [{"name": "ndots", "value": "1"}, {"name": "rotate"}]});
        let merged = lines(json!({"dnsConfig": own}), None);
        assert!(merged.starts_with("10.96.0.10 ::1 ::2 | ") && merged.ends_with(" | ndots:1 rotate"), "{merged}");
    }

    #[test]
    fn a_full_host_name_must_fit_the_kernel() {
        let named = |sub: &str| hostname(&spec(json!({"subdomain": sub, "setHostnameAsFQDN": true})), "local");
        assert_eq!(named("s"), Ok("p.s.ns.svc.local".into()));
        assert!(named(&"s".repeat(60)).unwrap_err().contains("too long"));
    }
}
