//! A pod's bandwidth annotations, which the runtime passes on, as a token bucket at each end of its link.

use std::fs::File;

use rtnetlink::packet_core::DefaultNla;
use serde::Deserialize;

use crate::netlink::{Error, Netlink};
use crate::veth::Attachment;

/// Rates are in bits a second and bursts in bits, with zero for none. containerd begins each name with a capital.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Bandwidth {
    #[serde(alias = "IngressRate")]
    ingress_rate: u64,
    #[serde(alias = "IngressBurst")]
    ingress_burst: u64,
    #[serde(alias = "EgressRate")]
    egress_rate: u64,
    #[serde(alias = "EgressBurst")]
    egress_burst: u64,
}

impl Bandwidth {
    /// Each end limits what it sends, so a pod's sockets are slowed and lose no packets.
    pub(crate) async fn limit(&self, node: &Netlink, sandbox: &File, attachment: &Attachment) -> Result<(), Error> {
        if self.ingress_rate != 0 {
            shape(node, &attachment.host_name(), self.ingress_rate, self.ingress_burst).await?;
        }
        if self.egress_rate != 0 {
            shape(&Netlink::open_in(sandbox)?, &attachment.interface, self.egress_rate, self.egress_burst).await?;
        }
        Ok(())
    }
}

async fn shape(netlink: &Netlink, name: &str, rate: u64, burst: u64) -> Result<(), Error> {
    let link = netlink.link(name).await?;
    netlink.add_root_queue(&link, "tbf", Bucket::new(rate, burst, link.mtu).options()).await
}

/// In bytes.
#[derive(Debug, PartialEq)]
struct Bucket {
    rate: u64,
    burst: u32,
    queue: u32,
}

impl Bucket {
    fn new(rate_bits: u64, burst_bits: u64, mtu: u32) -> Self {
        /// No annotation sets a burst, so runtimes pass this or more. Taken at its word, it would let the first
        /// hundreds of megabytes through at any speed.
        const UNSET: u64 = i32::MAX as u64;
        let (rate, packet) = (rate_bits.div_ceil(8), u64::from(mtu));
        let burst = if (1..UNSET).contains(&burst_bits) { burst_bits / 8 } else { rate / 10 };
        // A packet larger than the bucket would never be sent.
        let burst = burst.max(2 * packet);
        let fitted = |bytes: u64| bytes.try_into().unwrap_or(u32::MAX);
        Self { rate, burst: fitted(burst), queue: fitted(rate / 20 + 32 * packet) }
    }

    fn options(&self) -> Vec<DefaultNla> {
        const PARAMETERS: u16 = 1;
        const RATE_64: u16 = 4;
        const BURST: u16 = 6;
        const ETHERNET: u8 = 1;
        let short_rate = u32::try_from(self.rate).unwrap_or(u32::MAX).to_ne_bytes();
        // The kernel's `tc_tbf_qopt`: the rate, no peak rate, the queue's length, and sizes that `BURST` replaces.
        let parameters =
            [&[0, ETHERNET, 0, 0, 0, 0, 0, 0][..], &short_rate, &[0; 12], &self.queue.to_ne_bytes(), &[0; 8]];
        vec![
            DefaultNla::new(PARAMETERS, parameters.concat()),
            DefaultNla::new(RATE_64, self.rate.to_ne_bytes().into()),
            DefaultNla::new(BURST, self.burst.to_ne_bytes().into()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_spelling_is_read() {
        for text in [r#"{"IngressRate": 1, "EgressBurst": 2}"#, r#"{"ingressRate": 1, "egressBurst": 2}"#] {
            let expected = Bandwidth { ingress_rate: 1, egress_burst: 2, ..Bandwidth::default() };
            assert_eq!(serde_json::from_str::<Bandwidth>(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_bucket_holds_a_tenth_of_a_second_unless_told_otherwise_and_always_a_packet() {
        for (rate, burst, expected) in [
            (8_000_000, u32::MAX.into(), 100_000),
            (8_000_000, 0, 100_000),
            (8_000_000, 80_000, 10_000),
            (1000, 8, 3000),
            (u64::MAX, 0, u32::MAX),
        ] {
            assert_eq!(Bucket::new(rate, burst, 1500).burst, expected, "{rate} {burst}");
        }
    }
}
