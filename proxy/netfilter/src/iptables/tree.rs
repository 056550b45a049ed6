//! The dispatch tree: how a packet finds its frontend's chain in a few dozen rules, however many frontends there are.
//!
//! Each chain splits its keys by the next hexadecimal digit in which their addresses differ. Keys that share an
//! address, as node ports do, are split by protocol and then by the digits of the port.

use std::net::IpAddr;

use ipnet::IpNet;
use keelson_dataplane::{FrontendKey, Protocol};

use super::rules::{SERVICES, chain_name, frontend_chain, matcher, pass_open_connections};

/// A chain with no more keys than this lists them all.
const LEAF: usize = 16;
/// nf_tables allows sixteen nested chains, and a frontend needs some of them.
const DEEPEST: usize = 8;

/// A set of keys that one rule can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Branch {
    Root,
    Network(IpNet),
    Ports { ip: IpAddr, protocol: Protocol, first: u16, last: u16 },
    Frontend(FrontendKey),
}

impl Branch {
    pub(super) fn chain(&self) -> String {
        match self {
            Self::Root => SERVICES.into(),
            Self::Frontend(key) => frontend_chain(key),
            _ => chain_name('T', &self.matcher()),
        }
    }

    fn matcher(&self) -> String {
        match *self {
            Self::Root => String::new(),
            Self::Network(network) => format!("-d {network}"),
            Self::Ports { ip, protocol, first: 0, last: u16::MAX } => format!("-d {} -p {protocol}", IpNet::from(ip)),
            Self::Ports { ip, protocol, first, last } => {
                format!("-d {} -p {protocol} -m {protocol} --dport {first}:{last}", IpNet::from(ip))
            }
            Self::Frontend(key) => matcher(&key),
        }
    }

    /// The rules of this branch's chain.
    pub(super) fn rules(&self, children: &[Self]) -> Vec<String> {
        let first = (*self == Self::Root).then(pass_open_connections).into_iter().flatten();
        first.chain(children.iter().map(|child| format!("{} -j {}", child.matcher(), child.chain()))).collect()
    }
}

pub(super) type Tree = std::collections::BTreeMap<Branch, Vec<Branch>>;

pub(super) fn build(keys: impl Iterator<Item = FrontendKey>) -> Tree {
    let mut keys: Vec<_> = keys.collect();
    keys.sort_by_key(|key| (key.ip, key.protocol, key.port));
    let mut tree = Tree::new();
    grow(&mut tree, Branch::Root, &keys, 0);
    tree
}

fn grow(tree: &mut Tree, branch: Branch, keys: &[FrontendKey], depth: usize) {
    let children = match keys {
        [first, .., last] if keys.len() > LEAF && depth < DEEPEST => {
            let branch_of = |key: &FrontendKey| split(first, last, key);
            let child = |group: &[FrontendKey]| match group {
                [only] => Branch::Frontend(*only),
                _ => {
                    let child = branch_of(&group[0]);
                    grow(tree, child, group, depth + 1);
                    child
                }
            };
            keys.chunk_by(|a, b| branch_of(a) == branch_of(b)).map(child).collect()
        }
        _ => keys.iter().copied().map(Branch::Frontend).collect(),
    };
    tree.insert(branch, children);
}

/// The branch that `key` takes among sorted keys that run from `first` to `last`.
fn split(first: &FrontendKey, last: &FrontendKey, key: &FrontendKey) -> Branch {
    let through_next_digit = |shared_bits: u32| shared_bits / 4 * 4 + 4;
    if first.ip != last.ip {
        let shared_bits = (left_aligned(first.ip) ^ left_aligned(last.ip)).leading_zeros();
        let network = IpNet::new(key.ip, through_next_digit(shared_bits) as u8);
        return Branch::Network(network.map_or(key.ip.into(), |network| network.trunc()));
    }
    let fixed_bits =
        if first.protocol == last.protocol { through_next_digit((first.port ^ last.port).leading_zeros()) } else { 0 };
    let free = u16::MAX.checked_shr(fixed_bits).unwrap_or(0);
    Branch::Ports { ip: key.ip, protocol: key.protocol, first: key.port & !free, last: key.port | free }
}

fn left_aligned(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use keelson_dataplane::Family;

    use super::*;
    use crate::samples;

    /// Walks the tree as a packet would, and counts the rules that it meets.
    fn trace(tree: &Tree, key: &FrontendKey) -> Option<usize> {
        let matches = |branch: &Branch| match *branch {
            Branch::Root => true,
            Branch::Network(network) => network.contains(&key.ip),
            Branch::Ports { ip, protocol, first, last } => {
                (ip, protocol) == (key.ip, key.protocol) && (first..=last).contains(&key.port)
            }
            Branch::Frontend(found) => found == *key,
        };
        let (mut at, mut met) = (Branch::Root, 0);
        while let Some(children) = tree.get(&at) {
            let position = children.iter().position(matches)?;
            (at, met) = (children[position], met + position + 1);
        }
        (at == Branch::Frontend(*key)).then_some(met)
    }

    #[test]
    fn every_frontend_is_a_few_dozen_rules_from_the_root() {
        for family in Family::ALL {
            let frontends = samples::frontends(&mut fastrand::Rng::with_seed(3), family, 5000);
            let tree = build(frontends.keys().copied());
            for key in frontends.keys() {
                assert!(trace(&tree, key).is_some_and(|met| met <= 100), "{key}");
            }
        }
    }

    #[test]
    fn a_new_frontend_changes_one_path() {
        let frontends = samples::frontends(&mut fastrand::Rng::with_seed(4), Family::V4, 2000);
        let (before, after) = (build(frontends.keys().copied().skip(1)), build(frontends.keys().copied()));
        let changed = after.iter().filter(|(branch, children)| before.get(branch) != Some(children)).count();
        assert!((1..=LEAF / 2 + 1).contains(&changed), "{changed}");
    }
}
