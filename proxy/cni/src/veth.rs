//! The routed link between a sandbox and its node.
//!
//! There is no bridge: each end knows one neighbour, so every packet of a pod passes the node's routing and its proxy.

use std::fmt;
use std::fs::File;
use std::net::IpAddr;

use ring::digest::{SHA256, digest};

use crate::netlink::{End, Error, Mac, Netlink, Route};

/// One interface of one sandbox. Everything on the node is named after it, so deletion needs no other record.
#[derive(Debug)]
pub(crate) struct Attachment {
    sandbox: String,
    pub(crate) interface: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{0} holds {1:?}, which is not a valid name")]
pub(crate) struct InvalidName(&'static str, String);

impl Attachment {
    pub(crate) fn new(sandbox: &str, interface: &str) -> Result<Self, InvalidName> {
        let checked = |variable, name: &str, longest| {
            let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
            let valid = plain && name.len() <= longest && name.starts_with(|first: char| first.is_alphanumeric());
            if valid { Ok(name.to_owned()) } else { Err(InvalidName(variable, name.into())) }
        };
        Ok(Self {
            sandbox: checked("CNI_CONTAINERID", sandbox, 255)?,
            interface: checked("CNI_IFNAME", interface, 15)?,
        })
    }

    pub(crate) fn host_name(&self) -> String {
        format!("kl{}", hex::encode(self.fingerprint()))
    }

    pub(crate) fn host_mac(&self) -> Mac {
        self.mac(0x02)
    }

    pub(crate) fn pod_mac(&self) -> Mac {
        self.mac(0x06)
    }

    /// `first` makes it a locally administered unicast address.
    fn mac(&self, first: u8) -> Mac {
        let mut bytes = self.fingerprint();
        bytes[0] = first;
        Mac(bytes)
    }

    fn fingerprint(&self) -> [u8; 6] {
        digest(&SHA256, self.to_string().as_bytes()).as_ref().first_chunk().copied().unwrap_or_default()
    }
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.sandbox, self.interface)
    }
}

/// A pod's address, and the node's address that it sends everything to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub(crate) address: IpAddr,
    pub(crate) gateway: IpAddr,
}

pub(crate) async fn connect(
    node: &Netlink,
    namespace: &File,
    attachment: &Attachment,
    assignments: &[Assignment],
    mtu: u32,
) -> Result<(), Error> {
    let pod = Netlink::open_in(namespace)?;
    let outer = End { name: &attachment.host_name(), mac: attachment.host_mac() };
    let inner = End { name: &attachment.interface, mac: attachment.pod_mac() };
    let outer_link = node.add_veth(outer, inner, namespace, mtu).await?;
    let inner_link = pod.bring_up(inner.name).await?;
    for &Assignment { address, gateway } in assignments {
        pod.add_address(&inner_link, address.into()).await?;
        pod.add_neighbour(&inner_link, gateway, outer.mac).await?;
        pod.route_on_link(&inner_link, gateway).await?;
        pod.add_route(Route::default_via(gateway)).await?;
        node.add_address(&outer_link, gateway.into()).await?;
        node.add_neighbour(&outer_link, address, inner.mac).await?;
        node.route_on_link(&outer_link, address).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_end_keeps_its_name_so_that_any_release_can_delete_it() {
        assert_eq!(Attachment::new("abc", "eth0").unwrap().host_name(), "kl538f587a2365");
    }

    #[test]
    fn names_that_could_leave_the_lease_folder_or_overflow_a_link_name_are_refused() {
        for (sandbox, interface) in
            [("../x", "eth0"), ("", "eth0"), ("a", "a/b"), ("a", "sixteen-letters!"), (".", "e")]
        {
            assert!(Attachment::new(sandbox, interface).is_err(), "{sandbox} {interface}");
        }
    }
}
