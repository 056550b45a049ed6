//! The instructions of the nftables virtual machine that our rules use, and their wire form.
//!
//! Attribute numbers are those of <linux/netfilter/nf_tables.h>, in the order that each expression declares them.

use ipnet::IpNet;
use keelson_dataplane::{Family, Protocol};

use super::elements::Set;
use crate::conntrack::DESTINATION_NAT;
use crate::netlink::{Writer, family_number, octets};

const VERDICT_REGISTER: u32 = 0;
/// The first of sixteen four-byte registers.
const FIRST_REGISTER: u32 = 8;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const META_MARK: u32 = 3;
const META_PROTOCOL: u32 = 16;
const RANDOM_FULLY: u32 = 0x10;

/// Something that can be loaded into registers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    /// The destination before translation.
    DialledAddress,
    DialledPort,
    Mark,
    TcpFlags,
    UdpLength,
    FirstSctpChunk,
    IcmpType,
    FlowState,
    FlowStatus,
    SourceType,
    /// One of `count` numbers from `first` on.
    Random {
        first: u32,
        count: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// A rule is a list of these. It ends early at a test that fails or a map that lacks the key.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Test {
        field: Field,
        mask: Option<Vec<u8>>,
        value: Vec<u8>,
        equal: bool,
    },
    Member {
        key: Vec<Field>,
        set: Set,
        expected: bool,
    },
    /// Takes the verdict that the map holds.
    Dispatch {
        key: Vec<Field>,
        map: Set,
    },
    /// Sends the flow to the address and port that the map holds.
    Translate {
        key: Vec<Field>,
        map: Set,
    },
    /// Stores the packet's destination under the key, or renews the entry.
    Remember {
        key: Vec<Field>,
        map: Set,
        seconds: u32,
    },
    SetMark {
        bit: u32,
        on: bool,
    },
    /// Gives a reply the source that its flow was opened to.
    RestoreSource,
    Masquerade,
    Reset,
    PortUnreachable,
    Verdict(Verdict),
}

impl Step {
    pub(super) fn within(field: Field, network: IpNet) -> Self {
        Self::Test { field, mask: Some(octets(network.netmask())), value: octets(network.network()), equal: true }
    }

    pub(super) fn protocol(protocol: Protocol) -> Self {
        Self::Test { field: Field::Protocol, mask: None, value: vec![protocol.number()], equal: true }
    }

    pub(super) fn from_node() -> Self {
        let value = u32::from(libc::RTN_LOCAL).to_ne_bytes().into();
        Self::Test { field: Field::SourceType, mask: None, value, equal: true }
    }

    pub(super) fn has_bit(field: Field, bit: u32) -> Self {
        Self::Test { field, mask: Some(bit.to_ne_bytes().into()), value: vec![0; 4], equal: false }
    }

    pub(super) fn translated() -> Self {
        Self::has_bit(Field::FlowStatus, DESTINATION_NAT)
    }

    /// Holds for a flow from its first answer on, and for ICMP errors about any flow.
    pub(super) fn answered() -> Self {
        const ESTABLISHED: u32 = 2;
        const RELATED: u32 = 4;
        Self::has_bit(Field::FlowState, ESTABLISHED | RELATED)
    }

    pub(super) fn negated(mut self) -> Self {
        if let Self::Test { equal, .. } = &mut self {
            *equal = !*equal;
        }
        self
    }
}

pub(super) fn write_value<'a>(writer: &'a mut Writer, kind: u16, value: &[u8]) -> &'a mut Writer {
    writer.nest(kind, |data| data.bytes(DATA_VALUE, value))
}

pub(super) fn write_verdict<'a>(writer: &'a mut Writer, kind: u16, verdict: &Verdict) -> &'a mut Writer {
    let (code, chain) = match verdict {
        Verdict::Drop => (libc::NF_DROP, None),
        Verdict::Return => (libc::NFT_RETURN, None),
        Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
        Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
    };
    writer.nest(kind, |data| {
        data.nest(DATA_VERDICT, |verdict| match chain {
            Some(chain) => verdict.u32(1, code as u32).text(2, chain),
            None => verdict.u32(1, code as u32),
        })
    })
}

/// Writes steps as the kernel's expressions.
pub(super) struct Assembler<'a> {
    pub(super) writer: &'a mut Writer,
    pub(super) family: Family,
}

impl Assembler<'_> {
    pub(super) fn step(&mut self, step: &Step) {
        const R: u32 = FIRST_REGISTER;
        let family = self.family;
        match step {
            Step::Test { field, mask, value, equal } => {
                self.load(R, &[*field]);
                if let Some(mask) = mask {
                    self.and_xor(mask, &vec![0; mask.len()]);
                }
                self.emit("cmp", |e| write_value(e.u32(1, R).u32(2, u32::from(!equal)), 3, value));
            }
            Step::Member { key, set, expected } => {
                self.load(R, key);
                self.emit("lookup", |e| e.text(1, set.name()).u32(2, R).u32(5, u32::from(!expected)));
            }
            Step::Dispatch { key, map } => self.look_up(key, *map, VERDICT_REGISTER),
            Step::Translate { key, map } => {
                self.look_up(key, *map, R);
                let (kind, port) = (libc::NFT_NAT_DNAT as u32, R + self.address_length() / 4);
                self.emit("nat", |e| e.u32(1, kind).u32(2, family_number(family).into()).u32(3, R).u32(5, port));
            }
            Step::Remember { key, map, seconds } => {
                let data = self.load(R, key);
                self.load(data, &[Field::Destination, Field::Port]);
                let (update, timeout) = (libc::NFT_DYNSET_OP_UPDATE as u32, (u64::from(*seconds) * 1000).to_be_bytes());
                self.emit("dynset", |e| e.text(1, map.name()).u32(3, update).u32(4, R).u32(5, data).bytes(6, &timeout));
            }
            Step::SetMark { bit, on } => {
                self.load(R, &[Field::Mark]);
                self.and_xor(&(!bit).to_ne_bytes(), &(if *on { *bit } else { 0 }).to_ne_bytes());
                self.emit("meta", |e| e.u32(2, META_MARK).u32(3, R));
            }
            Step::RestoreSource => {
                let (source, length) = (self.source_offset(), self.address_length());
                self.overwrite(Field::DialledPort, TRANSPORT_HEADER, 0, 2);
                self.overwrite(Field::DialledAddress, NETWORK_HEADER, source, length);
            }
            Step::Masquerade => self.emit("masq", |e| e.u32(1, RANDOM_FULLY)),
            Step::Reset => self.emit("reject", |e| e.u32(1, libc::NFT_REJECT_TCP_RST as u32)),
            Step::PortUnreachable => {
                let code = if family == Family::V4 { 3 } else { 4 };
                self.emit("reject", |e| e.u32(1, libc::NFT_REJECT_ICMP_UNREACH as u32).bytes(2, &[code]));
            }
            Step::Verdict(verdict) => self.emit("immediate", |e| write_verdict(e.u32(1, VERDICT_REGISTER), 2, verdict)),
        }
    }

    fn look_up(&mut self, key: &[Field], map: Set, into: u32) {
        self.load(FIRST_REGISTER, key);
        self.emit("lookup", |e| e.text(1, map.name()).u32(2, FIRST_REGISTER).u32(3, into));
    }

    fn and_xor(&mut self, mask: &[u8], xor: &[u8]) {
        self.emit("bitwise", |e| {
            e.u32(1, FIRST_REGISTER).u32(2, FIRST_REGISTER).u32(3, mask.len() as u32);
            write_value(write_value(e, 4, mask), 5, xor)
        });
    }

    /// Loads the fields side by side, and returns the next free register.
    fn load(&mut self, first: u32, fields: &[Field]) -> u32 {
        fields.iter().fold(first, |register, field| {
            self.load_one(register, *field);
            let is_address = matches!(field, Field::Source | Field::Destination | Field::DialledAddress);
            register + if is_address { self.address_length() / 4 } else { 1 }
        })
    }

    fn load_one(&mut self, register: u32, field: Field) {
        const ORIGINAL: [u8; 1] = [0];
        const CT_STATE: u32 = 0;
        const CT_STATUS: u32 = 2;
        const CT_PORT: u32 = 12;
        const FIB_ADDRESS_TYPE: u32 = 3;
        const FIB_OF_SOURCE: u32 = 1;
        const NUMGEN_RANDOM: u32 = 1;
        let length = self.address_length();
        let (source, ct_destination) = (self.source_offset(), if self.family == Family::V4 { 20 } else { 22 });
        match field {
            Field::Source => self.payload(register, NETWORK_HEADER, source, length),
            Field::Destination => self.payload(register, NETWORK_HEADER, source + length, length),
            Field::Port => self.payload(register, TRANSPORT_HEADER, 2, 2),
            Field::UdpLength => self.payload(register, TRANSPORT_HEADER, 4, 2),
            Field::TcpFlags => self.payload(register, TRANSPORT_HEADER, 13, 1),
            Field::FirstSctpChunk => self.payload(register, TRANSPORT_HEADER, 12, 1),
            Field::IcmpType => self.payload(register, TRANSPORT_HEADER, 0, 1),
            Field::Protocol => self.emit("meta", |e| e.u32(1, register).u32(2, META_PROTOCOL)),
            Field::Mark => self.emit("meta", |e| e.u32(1, register).u32(2, META_MARK)),
            Field::DialledAddress => self.emit("ct", |e| e.u32(1, register).u32(2, ct_destination).bytes(3, &ORIGINAL)),
            Field::DialledPort => self.emit("ct", |e| e.u32(1, register).u32(2, CT_PORT).bytes(3, &ORIGINAL)),
            Field::FlowState => self.emit("ct", |e| e.u32(1, register).u32(2, CT_STATE)),
            Field::FlowStatus => self.emit("ct", |e| e.u32(1, register).u32(2, CT_STATUS)),
            Field::SourceType => {
                self.emit("fib", |e| e.u32(1, register).u32(2, FIB_ADDRESS_TYPE).u32(3, FIB_OF_SOURCE))
            }
            Field::Random { first, count } => {
                self.emit("numgen", |e| e.u32(1, register).u32(2, count).u32(3, NUMGEN_RANDOM).u32(4, first));
            }
        }
    }

    fn payload(&mut self, register: u32, header: u32, offset: u32, length: u32) {
        self.emit("payload", |e| e.u32(1, register).u32(2, header).u32(3, offset).u32(4, length));
    }

    fn overwrite(&mut self, with: Field, header: u32, offset: u32, length: u32) {
        const IPV4_CHECKSUM_AT: u32 = 10;
        const MEND_TRANSPORT_CHECKSUM: u32 = 1;
        let has_checksum = u32::from(header == NETWORK_HEADER && self.family == Family::V4);
        self.load(FIRST_REGISTER, &[with]);
        self.emit("payload", |e| {
            e.u32(2, header).u32(3, offset).u32(4, length).u32(5, FIRST_REGISTER);
            e.u32(6, has_checksum).u32(7, has_checksum * IPV4_CHECKSUM_AT).u32(8, MEND_TRANSPORT_CHECKSUM)
        });
    }

    fn source_offset(&self) -> u32 {
        if self.family == Family::V4 { 12 } else { 8 }
    }

    fn address_length(&self) -> u32 {
        if self.family == Family::V4 { 4 } else { 16 }
    }

    fn emit(&mut self, name: &str, attributes: impl FnOnce(&mut Writer) -> &mut Writer) {
        self.writer.nest(1, |expression| expression.text(1, name).nest(2, attributes));
    }
}
