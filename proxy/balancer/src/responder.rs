//! Answers for the addresses that this node holds, and tells the link when one arrives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use tracing::info;

use crate::duties::Duties;
use crate::frames::Message;
use crate::heartbeat::Heartbeat;
use crate::link::{Link, Membership};

/// A neighbour that misses every announcement sends to the old node until its cache expires.
const REPEATS: u8 = 3;
const REPEAT_PERIOD: Duration = Duration::from_secs(1);

struct Held {
    repeats_left: u8,
    _membership: Option<Membership>,
}

struct Responder<'a> {
    link: &'a Link,
    held: BTreeMap<IpAddr, Held>,
}

pub(crate) async fn run(link: &Link, mut duties: watch::Receiver<Duties>, lease: &Heartbeat<'_>) -> anyhow::Result<()> {
    let mut responder = Responder { link, held: BTreeMap::new() };
    let mut repeat = interval(REPEAT_PERIOD);
    repeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    duties.mark_changed();
    loop {
        tokio::select! {
            changed = duties.changed() => {
                changed?;
                responder.hold(&duties.borrow_and_update().addresses)?;
            }
            received = link.receive() => {
                if let Some(message) = received.with_context(|| format!("cannot read from {}", link.name))? {
                    responder.hear(message, lease.has_lapsed());
                }
            }
            _ = repeat.tick(), if responder.held.values().any(|held| held.repeats_left > 0) => responder.repeat(),
        }
    }
}

impl Responder<'_> {
    fn hold(&mut self, wanted: &BTreeSet<IpAddr>) -> anyhow::Result<()> {
        for (address, _) in self.held.extract_if(.., |address, _| !wanted.contains(address)) {
            info!("no longer announcing {address}");
        }
        for &address in wanted {
            if self.held.contains_key(&address) {
                continue;
            }
            let membership = match address {
                IpAddr::V4(_) => None,
                IpAddr::V6(ip) => Some(self.link.subscribe(ip).with_context(|| format!("cannot listen for {ip}"))?),
            };
            info!("announcing {address} on {}", self.link.name);
            self.link.claim(address, None);
            self.held.insert(address, Held { repeats_left: REPEATS, _membership: membership });
        }
        Ok(())
    }

    /// A node that is cut off from the API keeps its addresses until it hears that another has them. So they survive
    /// an outage of the control plane, and yet two nodes never go on answering for one.
    fn hear(&mut self, message: Message, is_cut_off: bool) {
        match message {
            Message::Question { about, asker } if self.held.contains_key(&about) => self.link.claim(about, Some(asker)),
            Message::Claim { about, by } if by != self.link.mac => match self.held.get_mut(&about) {
                Some(_) if is_cut_off => {
                    info!("leaving {about} to the node that has taken it over");
                    self.held.remove(&about);
                }
                Some(held) => held.repeats_left = held.repeats_left.max(1),
                None => {}
            },
            _ => {}
        }
    }

    fn repeat(&mut self) {
        for (address, held) in self.held.iter_mut().filter(|(_, held)| held.repeats_left > 0) {
            held.repeats_left -= 1;
            self.link.claim(*address, None);
        }
    }
}
