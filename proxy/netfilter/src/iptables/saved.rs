//! What `iptables-save` printed, and the frontends that it amounts to.

use std::net::SocketAddr;

use ipnet::IpNet;
use keelson_dataplane::{Balancing, Frontend, FrontendKey, Frontends, KernelEntry, Masquerade, Protocol, Target};

use super::rules::{Chains, FROM_NODE, PREFIX, REFUSE, SERVICES, frontend_chain, masquerade_chain};

/// Our part of one table.
#[derive(Default)]
pub(super) struct Saved {
    pub(super) chains: Chains,
    /// Rules in others' chains that lead to ours.
    pub(super) hooks: Vec<(String, String)>,
}

fn value_of<'a>(rule: &'a str, option: &str) -> Option<&'a str> {
    rule.split(' ').skip_while(|word| *word != option).nth(1)
}

/// The chain of ours that a rule leads to.
fn next_chain(rule: &str) -> Option<&str> {
    let mut words = rule.rsplit(' ');
    let (chain, option) = (words.next()?, words.next()?);
    (matches!(option, "-j" | "-g") && chain.starts_with(PREFIX)).then_some(chain)
}

fn key_of(rule: &str) -> Option<FrontendKey> {
    Some(FrontendKey {
        ip: value_of(rule, "-d")?.parse::<IpNet>().ok()?.addr(),
        port: value_of(rule, "--dport")?.parse().ok()?,
        protocol: Protocol::from_name(value_of(rule, "-p")?)?,
    })
}

fn target_of(rules: &[String]) -> Target {
    let refuses = rules.iter().any(|rule| next_chain(rule) == Some(REFUSE));
    let backends = rules.iter().filter_map(|rule| value_of(rule, "--to-destination")?.parse::<SocketAddr>().ok());
    Target::backends_or(backends.map(Into::into), if refuses { Target::Refuse } else { Target::Drop })
}

impl Saved {
    pub(super) fn parse(text: &str) -> Self {
        let mut saved = Self::default();
        for line in text.lines() {
            if let Some((chain, _)) = line.strip_prefix(':').and_then(|rest| rest.split_once(' ')) {
                saved.chains.extend(chain.starts_with(PREFIX).then(|| (chain.to_owned(), Vec::new())));
            } else if let Some((chain, rule)) = line.strip_prefix("-A ").and_then(|rest| rest.split_once(' ')) {
                match saved.chains.get_mut(chain) {
                    Some(rules) => rules.push(rule.into()),
                    None => saved.hooks.extend(next_chain(rule).map(|_| (chain.into(), rule.into()))),
                }
            }
        }
        saved
    }

    fn rules(&self, chain: &str) -> &[String] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }

    /// Visits each rule that leads to a frontend's chain, with the rules of the tree before it. The kernel allows no
    /// loop among chains.
    fn walk<'a>(&'a self, chain: &'a str, path: &mut Vec<(&'a str, &'a str)>, visit: &mut Visit<'a, '_>) {
        for rule in self.rules(chain) {
            let Some(next) = next_chain(rule) else { continue };
            path.push((chain, rule));
            match key_of(rule) {
                Some(key) => visit(key, next, path),
                None => self.walk(next, path, visit),
            }
            path.pop();
        }
    }

    pub(super) fn frontends(&self) -> Frontends {
        let mut frontends = Frontends::new();
        self.walk(SERVICES, &mut Vec::new(), &mut |key, chain, _| {
            frontends.extend(self.frontend(&key, chain).map(|frontend| (key, frontend)));
        });
        frontends
    }

    fn frontend(&self, key: &FrontendKey, chain: &str) -> Option<Frontend> {
        let masquerade_of = |rules: &[String]| {
            let first = next_chain(rules.first()?)?;
            Masquerade::ALL.into_iter().find(|masquerade| masquerade_chain(*masquerade) == first)
        };
        let (mut rules, mut source_ranges) = (self.rules(chain), None);
        if masquerade_of(rules).is_none() {
            let everyone = IpNet::new(key.ip, 0).ok()?.trunc();
            let range = |rule: &String| value_of(rule, "-s").map_or(Some(everyone), |range| range.parse().ok());
            source_ranges = Some(rules.split_last()?.1.iter().filter_map(range).collect());
            // By its name, since a gate that admits nobody has no rule that leads there.
            rules = self.rules(&chain.replacen("-F-", "-A-", 1));
        }
        let internal = rules.iter().find(|rule| rule.starts_with(FROM_NODE)).and_then(|rule| next_chain(rule));
        let timeout = |rule: &String| value_of(rule, "--seconds").or(value_of(rule, "--comment"))?.parse().ok();
        let external = target_of(rules);
        Some(Frontend {
            internal: internal.map_or_else(|| external.clone(), |chain| target_of(self.rules(chain))),
            external,
            masquerade: masquerade_of(rules)?,
            source_ranges,
            affinity_seconds: rules.iter().find_map(timeout),
            balancing: Balancing::Random,
        })
    }

    pub(super) fn entries(&self, wanted: &FrontendKey) -> Vec<KernelEntry> {
        let entry = |chain: &str, rule: &str| KernelEntry { place: format!("chain {chain}"), text: rule.into() };
        let mut entries = Vec::new();
        self.walk(SERVICES, &mut Vec::new(), &mut |key, _, path| {
            if key == *wanted {
                entries.extend(path.iter().map(|(chain, rule)| entry(chain, rule)));
            }
        });
        for kind in ["-F-", "-A-", "-I-"] {
            let chain = frontend_chain(wanted).replacen("-F-", kind, 1);
            entries.extend(self.rules(&chain).iter().map(|rule| entry(&chain, rule)));
        }
        entries
    }
}

type Visit<'a, 'f> = dyn FnMut(FrontendKey, &'a str, &[(&'a str, &'a str)]) + 'f;

#[cfg(test)]
mod tests {
    use keelson_dataplane::{Family, Settings};

    use super::super::rules::Layout;
    use super::super::tree;
    use super::*;
    use crate::samples;

    #[test]
    fn frontends_come_back_from_their_rules() {
        let cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap(), "fd00:244::/56".parse().unwrap()];
        let settings = Settings { cluster_cidrs, ..Settings::default() };
        for family in Family::ALL {
            let frontends = samples::frontends(&mut fastrand::Rng::with_seed(5), family, 300);
            let layout = Layout::new(family, &settings);
            let mut chains: Chains = frontends.iter().flat_map(|(key, found)| layout.frontend(key, found)).collect();
            let tree = tree::build(frontends.keys().copied());
            chains.extend(tree.iter().map(|(branch, children)| (branch.chain(), branch.rules(children))));
            assert_eq!(Saved { chains, hooks: Vec::new() }.frontends(), frontends);
        }
    }

    #[test]
    fn rules_of_other_programs_are_not_ours() {
        let saved = Saved::parse(
            "*nat\n:OUTPUT ACCEPT [0:0]\n:DOCKER - [0:0]\n:KEELSON-SERVICES - [0:0]\n\
             -A OUTPUT -m comment --comment \"before -j KEELSON-SERVICES\" -j DOCKER\n\
             -A OUTPUT -j KEELSON-SERVICES\n-A DOCKER -j RETURN\nCOMMIT\n",
        );
        assert_eq!(Vec::from_iter(saved.chains.keys()), [SERVICES]);
        assert_eq!(saved.hooks, [("OUTPUT".into(), "-j KEELSON-SERVICES".into())]);
    }
}
