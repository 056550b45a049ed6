//! Packets made from nothing, with every checksum computed in full.

use std::net::{IpAddr, SocketAddr};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;

/// An IP packet before its header is written.
#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) protocol: u8,
    pub(crate) payload: Vec<u8>,
}

impl Packet {
    fn between(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[&[u8]]) -> Self {
        let payload = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), &rest.concat()].concat();
        Self { source: from.ip(), destination: to.ip(), protocol, payload }
    }

    pub(crate) fn tcp(from: SocketAddr, to: SocketAddr, flags: u8, [sequence, acknowledged]: [u32; 2]) -> Self {
        let window = if flags & RST == 0 { 0xff } else { 0 };
        let rest =
            [&sequence.to_be_bytes()[..], &acknowledged.to_be_bytes(), &[0x50, flags, window, window, 0, 0, 0, 0]];
        Self::between(from, to, 6, &rest).summed_at(16)
    }

    pub(crate) fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let mut packet =
            Self::between(from, to, 17, &[&(8 + data.len() as u16).to_be_bytes(), &[0, 0], data]).summed_at(6);
        if packet.payload[6..8] == [0, 0] {
            packet.payload[6..8].fill(0xff);
        }
        packet
    }

    pub(crate) fn sctp(from: SocketAddr, to: SocketAddr, chunk_type: u8, data: &[u8]) -> Self {
        let len = (4 + data.len() as u16).to_be_bytes();
        let mut packet = Self::between(from, to, 132, &[&[0; 8], &[chunk_type, 0], &len, data]);
        let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
        let crc = !packet.payload.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
        packet.payload[8..12].copy_from_slice(&crc.to_le_bytes());
        packet
    }

    /// `kinds` is the type and code for IPv4, and then for IPv6.
    fn icmp(source: IpAddr, destination: IpAddr, kinds: [[u8; 2]; 2], word: u32, data: &[u8]) -> Self {
        let (protocol, kind) = if source.is_ipv4() { (1, kinds[0]) } else { (58, kinds[1]) };
        let payload = [&kind[..], &[0, 0], &word.to_be_bytes(), data].concat();
        Self { source, destination, protocol, payload }.summed_at(2)
    }

    pub(crate) fn echo(source: IpAddr, destination: IpAddr, is_reply: bool, identifier: u16) -> Self {
        let kinds = if is_reply { [[0, 0], [129, 0]] } else { [[8, 0], [128, 0]] };
        Self::icmp(source, destination, kinds, u32::from(identifier) << 16 | 1, b"odd")
    }

    /// The error that `reporter` sends when this is too large, quoting `quoted` bytes of its payload.
    pub(crate) fn too_big(&self, reporter: IpAddr, quoted: usize) -> Self {
        let bytes = self.bytes();
        let len = bytes.len() - self.payload.len().saturating_sub(quoted);
        Self::icmp(reporter, self.source, [[3, 4], [2, 0]], 1280, &bytes[..len])
    }

    pub(crate) fn port_unreachable(&self, quoted: usize) -> Self {
        let bytes = self.bytes();
        Self::icmp(self.destination, self.source, [[3, 3], [1, 4]], 0, &bytes[..bytes.len().min(quoted)])
    }

    fn summed_at(mut self, offset: usize) -> Self {
        let len = (self.payload.len() as u16).to_be_bytes();
        let pseudo = [octets(self.source), octets(self.destination), vec![0, self.protocol], len.into()].concat();
        let covered = if self.protocol == 1 { self.payload.clone() } else { [pseudo, self.payload.clone()].concat() };
        self.payload[offset..offset + 2].copy_from_slice(&checksum(&covered));
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.with_header(self.protocol, [0; 4], &[], &self.payload)
    }

    /// With IPv4 options, or an IPv6 header of destination options.
    pub(crate) fn bytes_with_options(&self) -> Vec<u8> {
        if self.source.is_ipv4() {
            self.with_header(self.protocol, [0; 4], &[1; 8], &self.payload)
        } else {
            self.with_header(60, [0; 4], &[self.protocol, 0, 1, 4, 0, 0, 0, 0], &self.payload)
        }
    }

    /// `size` is a multiple of eight.
    pub(crate) fn fragments(&self, identification: u16, size: usize) -> Vec<Vec<u8>> {
        let [id_high, id_low] = identification.to_be_bytes();
        let fragment = |(index, piece): (usize, &[u8])| {
            let (offset, more) = ((index * size) as u16, u16::from((index + 1) * size < self.payload.len()));
            if self.source.is_ipv4() {
                let [high, low] = (more << 13 | (offset / 8)).to_be_bytes();
                self.with_header(self.protocol, [id_high, id_low, high, low], &[], piece)
            } else {
                let [high, low] = (offset | more).to_be_bytes();
                self.with_header(44, [0; 4], &[self.protocol, 0, high, low, 0, 0, id_high, id_low], piece)
            }
        };
        self.payload.chunks(size).enumerate().map(fragment).collect()
    }

    fn with_header(&self, protocol: u8, fragment: [u8; 4], options: &[u8], payload: &[u8]) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let len = (options.len() + payload.len()) as u16;
        if self.source.is_ipv6() {
            return [&[0x60, 0, 0, 0][..], &len.to_be_bytes(), &[protocol, 64], &addresses, options, payload].concat();
        }
        let start = [0x45 + options.len() as u8 / 4, 0];
        let mut header =
            [&start[..], &(20 + len).to_be_bytes(), &fragment, &[64, protocol, 0, 0], &addresses, options].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum);
        [&header, payload].concat()
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0));
    let sum = bytes.chunks(2).map(word).fold(0, |sum, word| (sum + word) % 0x1_0000 + (sum + word) / 0x1_0000);
    (!(sum as u16)).to_be_bytes()
}
