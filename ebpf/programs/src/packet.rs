//! Reading a packet's headers.

use crate::layout::{Address, Phase, SCTP, TCP, Tuple, UDP};
use crate::skb::Skb;
use crate::stage::arguments;

pub const ICMP: u16 = 1;
pub const ICMP6: u16 = 58;

const EXTENSION_HEADERS: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    /// TCP, UDP or SCTP.
    #[default]
    Ports,
    /// An ICMP echo. Its identifier stands for the port of the side that asks.
    Echo,
    /// An ICMP error, which belongs to the flow of the packet that it quotes.
    Error,
    /// Another protocol, known by its addresses alone.
    Portless,
    /// A fragment other than the first, which has no transport header.
    Continuation,
}

#[derive(Default)]
pub struct Packet {
    pub tuple: Tuple,
    /// Where the IP header begins.
    pub network: u32,
    /// Where the transport header begins.
    pub transport: u32,
    /// Where the IP packet ends, by its own header.
    pub end: u32,
    /// The identification that the fragments of a datagram share.
    pub datagram: u32,
    /// What the packet says of its connection.
    pub phase: Phase,
    pub kind: Kind,
    pub is_v6: bool,
    pub is_fragment: bool,
    /// Whether it may start a flow. The middle of a connection may not: that may be another dataplane's.
    pub opens: bool,
}

/// Fills in the rest from `network` and `is_v6`. Fails for a packet that is never translated.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn read_packet(skb: Skb, packet: &mut Packet) -> bool {
    arguments!(packet else false);
    packet.read(skb).is_some()
}

impl Packet {
    #[inline(always)]
    fn read(&mut self, skb: Skb) -> Option<()> {
        if self.is_v6 {
            self.read_v6(skb)?
        } else {
            self.read_v4(skb)?
        }
        if self.kind == Kind::Continuation {
            return Some(());
        }
        self.phase = Phase::OPEN;
        match self.tuple.protocol {
            TCP | UDP | SCTP => self.read_ports(skb),
            ICMP if !self.is_v6 => self.read_icmp(skb),
            ICMP6 if self.is_v6 => self.read_icmp(skb),
            _ => {
                (self.kind, self.opens) = (Kind::Portless, true);
                Some(())
            }
        }
    }

    #[inline(always)]
    fn read_v4(&mut self, skb: Skb) -> Option<()> {
        let [first, second, third, source, destination] = skb.load::<[u32; 5]>(self.network)?;
        let (first, second) = (u32::from_be(first), u32::from_be(second));
        let header_len = (first >> 24 & 0xf) * 4;
        if first >> 28 != 4 || header_len < 20 {
            return None;
        }
        self.tuple.source = Address::from_v4(source);
        self.tuple.destination = Address::from_v4(destination);
        self.tuple.protocol = (third >> 8 & 0xff) as u16;
        self.transport = self.network + header_len;
        self.end = self.network + (first & 0xffff);
        self.datagram = second >> 16;
        self.is_fragment = second & 0x3fff != 0;
        if second & 0x1fff != 0 {
            self.kind = Kind::Continuation;
        }
        Some(())
    }

    #[inline(always)]
    fn read_v6(&mut self, skb: Skb) -> Option<()> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const DESTINATION_OPTIONS: u8 = 60;
        let header = skb.load::<[u64; 5]>(self.network)?;
        self.tuple.source = Address { head: header[1], tail: header[2] };
        self.tuple.destination = Address { head: header[3], tail: header[4] };
        // On the wire a mapped address is a forgery, and would match the entries of IPv4.
        if self.tuple.source.is_v4() || self.tuple.destination.is_v4() {
            return None;
        }
        self.transport = self.network + 40;
        self.end = self.transport + u32::from(u16::from_be((header[0] >> 32) as u16));
        let mut next = (header[0] >> 48) as u8;
        for _ in 0..=EXTENSION_HEADERS {
            if !matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS) {
                self.tuple.protocol = next.into();
                return Some(());
            }
            let [first, identification] = skb.load::<[u32; 2]>(self.transport)?;
            if next == FRAGMENT {
                (self.is_fragment, self.datagram) = (true, identification);
                if u32::from_be(first) & 0xfff8 != 0 {
                    self.kind = Kind::Continuation;
                    return Some(());
                }
            } else {
                self.transport += (first >> 8 & 0xff) * 8;
            }
            self.transport += 8;
            next = first as u8;
        }
        None
    }

    #[inline(always)]
    fn read_ports(&mut self, skb: Skb) -> Option<()> {
        [self.tuple.source_port, self.tuple.destination_port] = skb.load(self.transport)?;
        // A quoted header may stop short of these bytes.
        self.phase = match self.tuple.protocol {
            TCP => skb.load(self.transport + 13).map_or(Phase::OPEN, tcp_phase),
            SCTP => skb.load(self.transport + 12).map_or(Phase::OPEN, sctp_phase),
            _ => Phase::OPEN,
        };
        self.opens = self.tuple.protocol == UDP || self.phase == Phase::OPENING;
        Some(())
    }

    #[inline(always)]
    fn read_icmp(&mut self, skb: Skb) -> Option<()> {
        let [type_and_code, _, identifier, _] = skb.load::<[u16; 4]>(self.transport)?;
        match (self.is_v6, type_and_code as u8) {
            (false, 8) | (true, 128) => {
                (self.kind, self.opens, self.tuple.source_port) = (Kind::Echo, true, identifier)
            }
            (false, 0) | (true, 129) => (self.kind, self.tuple.destination_port) = (Kind::Echo, identifier),
            (false, 3 | 11 | 12) | (true, 1..=4) => self.kind = Kind::Error,
            _ => return None,
        }
        Some(())
    }
}

#[inline(always)]
fn tcp_phase(flags: u8) -> Phase {
    const FIN: u8 = 0x01;
    const SYN: u8 = 0x02;
    const RST: u8 = 0x04;
    const ACK: u8 = 0x10;
    if flags & RST != 0 {
        Phase::RESET
    } else if flags & FIN != 0 {
        Phase::FINISHED
    } else if flags & (SYN | ACK) == SYN {
        Phase::OPENING
    } else {
        Phase::OPEN
    }
}

#[inline(always)]
fn sctp_phase(first_chunk: u8) -> Phase {
    const INIT: u8 = 1;
    const ABORT: u8 = 6;
    const SHUTDOWN_ACK: u8 = 8;
    const SHUTDOWN_COMPLETE: u8 = 14;
    match first_chunk {
        INIT => Phase::OPENING,
        SHUTDOWN_ACK | SHUTDOWN_COMPLETE => Phase::FINISHED,
        ABORT => Phase::RESET,
        _ => Phase::OPEN,
    }
}
