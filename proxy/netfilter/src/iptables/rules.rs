//! The rules, spelled exactly as `iptables-save` prints them, so that equal text means nothing to rewrite.

use std::collections::BTreeMap;

use ipnet::IpNet;
use keelson_dataplane::{Backend, Family, Frontend, FrontendKey, Masquerade, Settings, Target};

use crate::{FORMAT, MASQUERADE_MARK};

/// Each chain's rules, without the leading `-A CHAIN`.
pub(super) type Chains = BTreeMap<String, Vec<String>>;

pub(super) const PREFIX: &str = "KEELSON-";
pub(super) const FORMAT_PREFIX: &str = "KEELSON-FORMAT-";
pub(super) const SERVICES: &str = "KEELSON-SERVICES";
pub(super) const DRAINING: &str = "KEELSON-DRAINING";
pub(super) const REFUSE: &str = "KEELSON-REFUSE";
pub(super) const DROP: &str = "KEELSON-DROP";
const POSTROUTING: &str = "KEELSON-POSTROUTING";
const FILTER: &str = "KEELSON-FILTER";
const FORWARD: &str = "KEELSON-FORWARD";

/// The nat table can neither drop nor reject, so it marks the packet for the filter table. Both bits are reserved for
/// Kubernetes, and a refused packet has no use for the masquerade bit's usual meaning.
const DROP_MARK: u32 = 0x8000;
const REFUSE_MARK: u32 = DROP_MARK | MASQUERADE_MARK;

pub(super) const FROM_NODE: &str = "-m addrtype --src-type LOCAL";

/// What we want of one table.
#[derive(Default)]
pub(super) struct TableRules {
    pub(super) chains: Chains,
    /// Rules in built-in chains, each inserted at the top in this order.
    pub(super) hooks: Vec<(&'static str, String)>,
}

/// A chain's name has room for 28 characters.
pub(super) fn chain_name(kind: char, subject: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, subject.as_bytes());
    format!("{PREFIX}{kind}-{}", hex::encode_upper(&digest.as_ref()[..9]))
}

pub(super) fn frontend_chain(key: &FrontendKey) -> String {
    chain_name('F', &key.to_string())
}

pub(super) fn matcher(FrontendKey { ip, port, protocol }: &FrontendKey) -> String {
    format!("-d {} -p {protocol} -m {protocol} --dport {port}", IpNet::from(*ip))
}

pub(super) fn masquerade_chain(masquerade: Masquerade) -> &'static str {
    match masquerade {
        Masquerade::Node => "KEELSON-MASQ-NODE",
        Masquerade::NonPod => "KEELSON-MASQ-NONPOD",
        Masquerade::Always => "KEELSON-MASQ-ALL",
    }
}

/// Conntrack picks up connections in mid-stream, such as those of a draining dataplane, and shows them to NAT as new.
pub(super) fn pass_open_connections() -> [String; 2] {
    [
        "-p tcp -m tcp ! --tcp-flags SYN,ACK SYN -j RETURN".into(),
        "-p sctp -m sctp ! --chunk-types any INIT -j RETURN".into(),
    ]
}

fn from(network: &IpNet, action: &str) -> String {
    if network.prefix_len() == 0 { action.into() } else { format!("-s {network} {action}") }
}

fn format_marker() -> (String, Vec<String>) {
    (format!("{FORMAT_PREFIX}{FORMAT}"), Vec::new())
}

/// The rule does nothing, but a rule that asks about flows keeps conntrack running.
pub(super) fn draining() -> TableRules {
    let keep = (DRAINING.into(), vec!["-m conntrack --ctstate DNAT -j RETURN".into()]);
    TableRules { chains: [format_marker(), keep].into(), hooks: vec![("POSTROUTING", format!("-j {DRAINING}"))] }
}

/// Writes the rules of one family.
pub(super) struct Layout {
    family: Family,
    pods: Vec<IpNet>,
    masquerade_egress: bool,
}

impl Layout {
    pub(super) fn new(family: Family, settings: &Settings) -> Self {
        let pods = settings.cluster_cidrs.iter().filter(|cidr| Family::of(cidr.addr()) == family);
        Self { family, pods: pods.map(IpNet::trunc).collect(), masquerade_egress: settings.masquerade_egress }
    }

    fn by_family<T>(&self, v4: T, v6: T) -> T {
        if self.family == Family::V4 { v4 } else { v6 }
    }

    /// The part of the nat table that names no frontend.
    pub(super) fn nat(&self) -> TableRules {
        let mark = format!("-j MARK --set-xmark {MASQUERADE_MARK:#x}/{MASQUERADE_MARK:#x}");
        let mark_node = format!("{FROM_NODE} {mark}");
        let spare_pods = self.pods.iter().map(|cidr| from(cidr, "-j RETURN"));
        let non_pod = [mark_node.clone()].into_iter().chain(spare_pods).chain([mark.clone()]).collect();
        let doom = |mark: u32| vec![format!("-j MARK --set-xmark {mark:#x}/{REFUSE_MARK:#x}"), "-j ACCEPT".into()];
        let chains = [
            format_marker(),
            (masquerade_chain(Masquerade::Node).into(), vec![mark_node]),
            (masquerade_chain(Masquerade::NonPod).into(), non_pod),
            (masquerade_chain(Masquerade::Always).into(), vec![mark]),
            (REFUSE.into(), doom(REFUSE_MARK)),
            (DROP.into(), doom(DROP_MARK)),
            (POSTROUTING.into(), self.postrouting()),
            ("KEELSON-MASQUERADE".into(), Self::masquerade()),
        ];
        let hooks = vec![
            ("PREROUTING", format!("-j {SERVICES}")),
            ("PREROUTING", format!("-d {} -j {DROP}", self.by_family("127.0.0.0/8", "::1/128"))),
            ("OUTPUT", format!("-j {SERVICES}")),
            ("POSTROUTING", format!("-j {POSTROUTING}")),
        ];
        TableRules { chains: chains.into(), hooks }
    }

    /// A tunnel would inherit the mark, and be masqueraded too.
    fn masquerade() -> Vec<String> {
        vec![format!("-j MARK --set-xmark 0x0/{MASQUERADE_MARK:#x}"), "-j MASQUERADE --random-fully".into()]
    }

    fn postrouting(&self) -> Vec<String> {
        const MASQUERADE: &str = "-j KEELSON-MASQUERADE";
        let mut rules = vec![
            format!("-m mark --mark {MASQUERADE_MARK:#x}/{MASQUERADE_MARK:#x} {MASQUERADE}"),
            format!("-m conntrack --ctstate DNAT -m bpf --bytecode \"{}\" {MASQUERADE}", self.source_is_destination()),
        ];
        if self.masquerade_egress {
            rules.extend(pass_open_connections());
            rules.push(format!("-d {} -j RETURN", self.by_family("224.0.0.0/4", "ff00::/8")));
            rules.extend(self.pods.iter().map(|cidr| format!("-d {cidr} -j RETURN")));
            rules.extend(self.pods.iter().map(|cidr| from(cidr, MASQUERADE)));
        }
        rules
    }

    /// A classic BPF filter that finds every hairpin, where otherwise each backend would need a rule.
    fn source_is_destination(&self) -> String {
        const LOAD_WORD: u8 = 0x20;
        const COPY_TO_X: u8 = 0x07;
        const JUMP_IF_X: u8 = 0x1d;
        const RETURN: u8 = 0x06;
        let (source, words) = self.by_family((12, 1), (8, 4));
        let compare = |word| {
            let (at, to_mismatch) = (source + 4 * word, 4 * (words - word) - 3);
            let other = at + 4 * words;
            format!("{LOAD_WORD} 0 0 {at},{COPY_TO_X} 0 0 0,{LOAD_WORD} 0 0 {other},{JUMP_IF_X} 0 {to_mismatch} 0,")
        };
        format!("{},{}{RETURN} 0 0 1,{RETURN} 0 0 0", 4 * words + 2, (0..words).map(compare).collect::<String>())
    }

    pub(super) fn filter(&self) -> TableRules {
        let marked = |mark: u32| format!("-m mark --mark {mark:#x}/{REFUSE_MARK:#x}");
        let unreachable = self.by_family("icmp-port-unreachable", "icmp6-port-unreachable");
        let verdicts = vec![
            format!("-p tcp {} -j REJECT --reject-with tcp-reset", marked(REFUSE_MARK)),
            format!("{} -j REJECT --reject-with {unreachable}", marked(REFUSE_MARK)),
            format!("{} -j DROP", marked(DROP_MARK)),
        ];
        // For nodes whose FORWARD policy is DROP, as Docker leaves it.
        let forward = vec![
            format!("{} -j ACCEPT", marked(MASQUERADE_MARK)),
            "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".into(),
        ];
        // The reset that refuses a packet may inherit its mark.
        let doomed = format!("-m mark --mark {DROP_MARK:#x}/{DROP_MARK:#x} -m conntrack --ctstate NEW -j {FILTER}");
        let mut hooks = vec![("FORWARD", format!("-j {FORWARD}"))];
        hooks.extend(["INPUT", "FORWARD", "OUTPUT"].map(|chain| (chain, doomed.clone())));
        TableRules { chains: [(FILTER.into(), verdicts), (FORWARD.into(), forward)].into(), hooks }
    }

    /// One chain; another behind it if source ranges guard it; and another if internal clients have their own target.
    pub(super) fn frontend(&self, key: &FrontendKey, frontend: &Frontend) -> Chains {
        let mut chains = Chains::new();
        let mut name = frontend_chain(key);
        if let Some(ranges) = &frontend.source_ranges {
            let admitted = chain_name('A', &key.to_string());
            let gate = ranges.iter().map(|range| from(range, &format!("-g {admitted}"))).chain([format!("-g {DROP}")]);
            chains.insert(name, gate.collect());
            name = admitted;
        }
        let mut rules = vec![format!("-j {}", masquerade_chain(frontend.masquerade))];
        if frontend.internal != frontend.external {
            let internal = chain_name('I', &key.to_string());
            rules.push(format!("{FROM_NODE} -g {internal}"));
            rules.extend(self.pods.iter().map(|cidr| from(cidr, &format!("-g {internal}"))));
            chains.insert(internal, self.target(key, &frontend.internal, frontend.affinity_seconds));
        }
        rules.extend(self.target(key, &frontend.external, frontend.affinity_seconds));
        chains.insert(name, rules);
        chains
    }

    fn target(&self, key: &FrontendKey, target: &Target, affinity_seconds: Option<u32>) -> Vec<String> {
        // Without backends no rule needs the timeout, but `read` does.
        let note = affinity_seconds.map(|seconds| format!("-m comment --comment {seconds} ")).unwrap_or_default();
        let backends = match target {
            Target::Backends(backends) => backends,
            Target::Refuse => return vec![format!("{note}-g {REFUSE}")],
            Target::Drop => return vec![format!("{note}-g {DROP}")],
        };
        let translate =
            |tests: String, backend| format!("-p {} {tests}-j DNAT --to-destination {backend}", key.protocol);
        let mut rules = Vec::new();
        if let Some(seconds) = affinity_seconds {
            let renew = format!("--update --seconds {seconds} --reap");
            rules.extend(backends.iter().map(|backend| translate(self.recent(&renew, key, backend), backend)));
        }
        for (left, backend) in (1..=backends.len()).rev().zip(backends.iter()) {
            let mut tests = one_in(left);
            tests.extend(affinity_seconds.map(|_| self.recent("--set", key, backend)));
            rules.push(translate(tests, backend));
        }
        rules
    }

    /// The kernel keeps a backend's list of clients for as long as some rule names it.
    fn recent(&self, operation: &str, key: &FrontendKey, backend: &Backend) -> String {
        let list = chain_name('R', &format!("{key} {backend}"));
        let mask = self.by_family("255.255.255.255", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff");
        format!("-m recent {operation} --name {list} --mask {mask} --rsource ")
    }
}

fn one_in(count: usize) -> String {
    // The kernel keeps a probability as a fraction of this.
    const WHOLE: f64 = 2_147_483_648.0;
    match count {
        1 => String::new(),
        _ => format!("-m statistic --mode random --probability {:.11} ", (WHOLE / count as f64).round() / WHOLE),
    }
}
