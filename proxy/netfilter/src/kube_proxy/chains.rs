//! kube-proxy's iptables chains.

use std::io;

use keelson_dataplane::Family;

use crate::iptables::{Script, output};
use crate::netlink::Socket;
use crate::nftables;

/// Every service's chain hangs from this one of the nat table.
const ROOT: &str = "KUBE-SERVICES";
/// Network plugins can be told to mark packets with the first of these, and then need the second too.
const MASQUERADING: [&str; 2] = ["KUBE-MARK-MASQ", "KUBE-POSTROUTING"];
const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// Not every `KUBE-` chain: the kubelet and kube-router have some, and `KUBE-FIREWALL` guards the `route_localnet`
/// that kube-proxy leaves on.
fn is_kube_proxys(chain: &str) -> bool {
    const FIXED: [&str; 13] = [
        "SERVICES",
        "EXTERNAL-SERVICES",
        "NODEPORTS",
        "POSTROUTING",
        "MARK-MASQ",
        "FORWARD",
        "PROXY-FIREWALL",
        "PROXY-CANARY",
        "NODE-PORT",
        "LOAD-BALANCER",
        "SOURCE-RANGES-FIREWALL",
        "IPVS-FILTER",
        "IPVS-OUT-FILTER",
    ];
    const OF_SERVICES: [&str; 6] = ["SVC-", "SVL-", "SEP-", "EXT-", "FW-", "XLB-"];
    let name = chain.strip_prefix("KUBE-");
    name.is_some_and(|name| FIXED.contains(&name) || OF_SERVICES.iter().any(|prefix| name.starts_with(prefix)))
}

/// kube-proxy's image picks either, whichever the node's own `iptables` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    pub(super) const ALL: [Self; 2] = [Self::Nft, Self::Legacy];

    fn program(self, family: Family) -> String {
        format!("{}tables-{}", prefix(family), if self == Self::Nft { "nft" } else { "legacy" })
    }

    /// Asking a legacy program about a table would create it.
    fn has_table(self, family: Family, table: &str) -> bool {
        let loaded = || std::fs::read_to_string(format!("/proc/thread-self/net/{}_tables_names", prefix(family)));
        self == Self::Nft || loaded().is_ok_and(|names| names.lines().any(|name| name == table))
    }

    pub(super) fn has_kube_proxy(self, family: Family, socket: &mut Socket) -> bool {
        match self {
            Self::Nft => nftables::has_chain(socket, family, "nat", ROOT),
            Self::Legacy => {
                self.has_table(family, "nat") && output(&self.program(family), &["-w", "-tnat", "-S", ROOT], "").is_ok()
            }
        }
    }

    /// The nat table comes last, so that an attempt that fails halfway is made again.
    pub(super) fn remove_kube_proxy(self, family: Family) -> io::Result<()> {
        let run = |verb: &str, arguments: &[&str], input: &str| {
            let program = format!("{}-{verb}", self.program(family));
            output(&program, arguments, input).map_err(|error| io::Error::other(format!("{program}: {error}")))
        };
        for table in ["mangle", "filter", "nat"].into_iter().filter(|table| self.has_table(family, table)) {
            if let Some(script) = removal(&run("save", &["-t", table], "")?).text(table) {
                run("restore", &["--noflush", "--wait=5"], &script)?;
            }
        }
        Ok(())
    }
}

fn prefix(family: Family) -> &'static str {
    if family == Family::V4 { "ip" } else { "ip6" }
}

/// What takes kube-proxy out of one table, given all that `iptables-save` printed of it.
fn removal(saved: &str) -> Script {
    let rules = saved.lines().filter_map(|line| line.strip_prefix("-A ")?.split_once(' '));
    let jumps = rules.filter_map(|(chain, rule)| Some((chain, rule, rule.rsplit_once("-j ")?.1)));
    let (hooks, others): (Vec<_>, Vec<_>) =
        jumps.filter(|(chain, ..)| !is_kube_proxys(chain)).partition(|(chain, ..)| BUILT_IN.contains(chain));
    let is_borrowed = others.iter().any(|(.., target)| MASQUERADING.contains(target));
    let goes = |chain: &str| is_kube_proxys(chain) && !(is_borrowed && MASQUERADING.contains(&chain));

    let mut script = Script::default();
    hooks.iter().filter(|(.., target)| goes(target)).for_each(|(chain, rule, _)| script.delete_rule(chain, rule));
    let chains = saved.lines().filter_map(|line| Some(line.strip_prefix(':')?.split_once(' ')?.0));
    chains.filter(|chain| goes(chain)).for_each(|chain| script.delete(chain));
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "*nat\n:OUTPUT ACCEPT [0:0]\n:KUBE-SERVICES - [0:0]\n:KUBE-SVC-A - [0:0]\n\
        :KUBE-MARK-MASQ - [0:0]\n:KUBE-POSTROUTING - [0:0]\n:KUBE-KUBELET-CANARY - [0:0]\n:KEELSON-SERVICES - [0:0]\n\
        -A OUTPUT -j KEELSON-SERVICES\n-A OUTPUT -m comment --comment \"a -j b\" -j KUBE-SERVICES\n\
        -A POSTROUTING -j KUBE-POSTROUTING\n-A KUBE-SERVICES -j KUBE-SVC-A\n-A KUBE-SVC-A -j KUBE-MARK-MASQ\n";

    fn deletions(saved: &str) -> Vec<String> {
        removal(saved).text("nat").unwrap().lines().filter(|line| line.starts_with('-')).map(Into::into).collect()
    }

    #[test]
    fn only_kube_proxys_chains_and_the_jumps_to_them_go() {
        let expected = [
            "-D OUTPUT -m comment --comment \"a -j b\" -j KUBE-SERVICES",
            "-D POSTROUTING -j KUBE-POSTROUTING",
            "-X KUBE-SERVICES",
            "-X KUBE-SVC-A",
            "-X KUBE-MARK-MASQ",
            "-X KUBE-POSTROUTING",
        ];
        assert_eq!(deletions(SAVED), expected);
        assert_eq!(removal("*nat\n:KUBE-FIREWALL - [0:0]\n-A INPUT -j KUBE-FIREWALL\n").text("nat"), None);
    }

    #[test]
    fn masquerading_stays_for_a_network_plugin_that_uses_it() {
        let deleted = deletions(&format!("{SAVED}-A CNI-DN-1 -s 10.244.0.2/32 -j KUBE-MARK-MASQ\n"));
        assert_eq!(deleted[1..], ["-X KUBE-SERVICES", "-X KUBE-SVC-A"]);
    }
}
