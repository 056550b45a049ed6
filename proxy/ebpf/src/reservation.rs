//! Keeping the programs off the source ports that conntrack has given out.
//!
//! Both masquerade from the node's address, and neither sees the other's table. A new connection that took an open one's
//! port would reset it. So each of conntrack's flows is entered in `flows`, as one that needs no change.

use std::time::Duration;

use keelson_dataplane::Result;
use keelson_dataplane_netfilter::masqueraded_flows;
use keelson_ebpf::{Flow, Tuple};

use crate::maps::Maps;
use crate::{encode, expiry};

/// Reservations may take a quarter of `flows`, at two entries each.
const ENTRIES_FOR_EACH: usize = 8;

/// Makes or renews a reservation for each flow that conntrack masquerades now.
pub(crate) fn renew(maps: &Maps) -> Result<()> {
    let now = expiry::now()?;
    for flow in masqueraded_flows()?.iter().take(maps.flows.capacity() / ENTRIES_FOR_EACH) {
        let entries = entries(encode::leaving(flow), now);
        if entries.iter().try_fold(true, |all, entry| Ok(all && is_free(maps, &entry.to)?))? {
            entries.iter().try_for_each(|entry| maps.flows.set(&entry.to, entry))?;
        }
    }
    Ok(())
}

/// They are entered as unanswered, so they soon lapse if the flow has ended since it was listed.
fn entries(leaving: Tuple, now: Duration) -> [Flow; 2] {
    let seen = now.as_nanos() as u64;
    [(leaving, 0), (leaving.reply(), Flow::REPLY)].map(|(to, flags)| Flow { to, seen, flags, ..Flow::default() })
}

/// A flow of conntrack's that took a port of the programs' is translated once more, and that must stay.
fn is_free(maps: &Maps, key: &Tuple) -> Result<bool> {
    Ok(maps.flows.get(key)?.is_none_or(|flow| flow.to == *key))
}
