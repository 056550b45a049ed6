//! Which of the nodes that fit is best. Each score runs from 0 to 100, and has upstream's default weight.

use keelson_conventions::{node_selector_term_matches, tolerates};

use crate::affinity::Domains;
use crate::cluster::{Cluster, Site};
use crate::pod::Candidate;
use crate::spread::crowding;

const BEST: i64 = 100;
const MIB: i128 = 1 << 20;
/// Below this much of a pod's images, having them makes no difference; nor does more than the second for each image.
const IMAGE_BYTES: (i128, i128) = (23 * MIB, 1000 * MIB);

/// One score for each site.
type Score = fn(&Candidate, &Cluster, &[Site]) -> Vec<i64>;

const SCORES: [(Score, i64); 7] = [
    (soft_taints, 3),
    (node_affinity, 2),
    (spread, 2),
    (pod_affinity, 2),
    (least_allocated, 1),
    (balance, 1),
    (image_locality, 1),
];

/// Ties are broken at random.
pub(crate) fn best<'a>(
    candidate: &Candidate,
    cluster: &Cluster,
    sites: &[Site<'a>],
    random: &mut fastrand::Rng,
) -> Option<Site<'a>> {
    if sites.len() < 2 {
        return sites.first().copied();
    }
    let mut totals = vec![0; sites.len()];
    for (score, weight) in SCORES {
        totals.iter_mut().zip(score(candidate, cluster, sites)).for_each(|(total, score)| *total += score * weight);
    }
    sites.iter().zip(totals).max_by_key(|(_, total)| (*total, random.u32(..))).map(|(site, _)| *site)
}

fn share_of_highest(values: impl Iterator<Item = i64>) -> Vec<i64> {
    let values: Vec<_> = values.collect();
    let highest = values.iter().copied().max().unwrap_or(0).max(1);
    values.into_iter().map(|value| BEST * value / highest).collect()
}

fn soft_taints(candidate: &Candidate, _: &Cluster, sites: &[Site]) -> Vec<i64> {
    let untolerated = |site: &Site| {
        let soft = site.machine.taints().iter().filter(|taint| taint.effect == "PreferNoSchedule");
        soft.filter(|taint| !tolerates(candidate.tolerations(), taint)).count() as i64
    };
    share_of_highest(sites.iter().map(untolerated)).into_iter().map(|share| BEST - share).collect()
}

fn node_affinity(candidate: &Candidate, _: &Cluster, sites: &[Site]) -> Vec<i64> {
    share_of_highest(sites.iter().map(|site| {
        let met = candidate
            .preferred_nodes()
            .iter()
            .filter(|term| node_selector_term_matches(&term.preference, &site.machine.node));
        met.map(|term| i64::from(term.weight)).sum()
    }))
}

fn spread(candidate: &Candidate, cluster: &Cluster, sites: &[Site]) -> Vec<i64> {
    let crowding: Vec<_> =
        crowding(candidate, cluster, sites).into_iter().map(|value| value.map(|value| value.round() as i64)).collect();
    let (least, most) = range(crowding.iter().flatten());
    let score = |value| if most == 0 { BEST } else { BEST * (most + least - value) / most };
    crowding.into_iter().map(|value| value.map_or(0, score)).collect()
}

fn pod_affinity(candidate: &Candidate, cluster: &Cluster, sites: &[Site]) -> Vec<i64> {
    let domains = Domains::preferred_for(&candidate.pod, cluster);
    let pulls: Vec<_> = sites.iter().map(|site| domains.total(site.machine)).collect();
    let (least, _) = range(pulls.iter());
    share_of_highest(pulls.into_iter().map(|pull| pull - least))
}

fn range<'a>(values: impl Iterator<Item = &'a i64> + Clone) -> (i64, i64) {
    (values.clone().copied().min().unwrap_or(0), values.copied().max().unwrap_or(0))
}

fn fraction(used: i128, allocatable: i128) -> f64 {
    (used as f64 / allocatable.max(1) as f64).min(1.0)
}

fn least_allocated(candidate: &Candidate, _: &Cluster, sites: &[Site]) -> Vec<i64> {
    let own = &candidate.pod.weight;
    let score = |Site { machine, load, .. }: &Site| {
        let cpu = fraction(load.weight.cpu + own.cpu, machine.allocatable.cpu);
        let memory = fraction(load.weight.memory + own.memory, machine.allocatable.memory);
        (BEST as f64 * (1.0 - cpu.midpoint(memory))) as i64
    };
    sites.iter().map(score).collect()
}

/// Prefers a node whose CPU and memory would be used alike, so that neither is stranded.
fn balance(candidate: &Candidate, _: &Cluster, sites: &[Site]) -> Vec<i64> {
    let own = &candidate.pod.requests;
    let score = |Site { machine, load, .. }: &Site| {
        let cpu = fraction(load.requests.cpu + own.cpu, machine.allocatable.cpu);
        let memory = fraction(load.requests.memory + own.memory, machine.allocatable.memory);
        (BEST as f64 * (1.0 - (cpu - memory).abs() / 2.0)) as i64
    };
    sites.iter().map(|site| if (own.cpu, own.memory) == (0, 0) { 0 } else { score(site) }).collect()
}

fn image_locality(candidate: &Candidate, cluster: &Cluster, sites: &[Site]) -> Vec<i64> {
    let (least, most) = (IMAGE_BYTES.0, IMAGE_BYTES.1 * candidate.images.len().max(1) as i128);
    let score = |site: &Site| {
        // An image that few nodes have counts for less, or those few would get every pod.
        let present = candidate.images.iter().filter_map(|image| {
            let (size, holders) = (*site.machine.images.get(image)?, *cluster.images.0.get(image)?);
            Some(i128::from(size) * i128::from(holders) / cluster.node_count.max(1) as i128)
        });
        (i128::from(BEST) * (present.sum::<i128>().clamp(least, most) - least) / (most - least)) as i64
    };
    sites.iter().map(score).collect()
}
