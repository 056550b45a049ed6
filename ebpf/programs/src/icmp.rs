//! Translating an ICMP error along with the flow of the packet that it quotes.

use crate::checksum::Sum;
use crate::layout::Flow;
use crate::maps::{FLOWS, find};
use crate::packet::{Kind, Packet, read_packet};
use crate::rewrite::rewrite;
use crate::skb::Skb;
use crate::stage::arguments;

/// Rewrites the quoted packet, and sets `outer` to the translation of the error itself.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn translate_quote(skb: Skb, error: &Packet, outer: &mut Flow) -> bool {
    arguments!(error, outer else false);
    translate(skb, error, outer).is_some()
}

#[inline(always)]
fn translate(skb: Skb, error: &Packet, outer: &mut Flow) -> Option<()> {
    let mut quote = Packet { network: error.transport + 8, is_v6: error.is_v6, ..Packet::default() };
    quote.tuple.hook = error.tuple.hook;
    read_packet(skb, &mut quote).then_some(())?;
    if matches!(quote.kind, Kind::Error | Kind::Continuation) || quote.tuple.source != error.tuple.destination {
        return None;
    }
    // An error travels against the packet that caused it.
    let flow = find(&FLOWS, &quote.tuple.reversed())?;
    let (to, flags) = (flow.to.reversed(), flow.flags);

    let mut before = transport_sum(skb, &quote);
    rewrite(skb, &quote, &to).then_some(())?;
    let mut after = transport_sum(skb, &quote);
    // An IPv4 header's own checksum makes up for its addresses.
    if quote.is_v6 {
        before = before.plus_address(&quote.tuple.source).plus_address(&quote.tuple.destination);
        after = after.plus_address(&to.source).plus_address(&to.destination);
    }
    let checksum = skb.load::<u16>(error.transport + 2)?;
    skb.store(error.transport + 2, &after.plus((!checksum).into()).minus(before).checksum())?;

    outer.flags = flags;
    outer.to.destination = to.source;
    if to.destination != quote.tuple.destination {
        outer.to.source = to.destination;
    }
    Some(())
}

/// Covers each place where a transport header has a port or a checksum.
#[inline(never)]
fn transport_sum(skb: Skb, quote: &Packet) -> Sum {
    let start = skb.load::<u64>(quote.transport).unwrap_or(0);
    Sum::default().plus_long(start).plus(skb.load::<u16>(quote.transport + 16).unwrap_or(0).into())
}
