//! Queueing disciplines with options, which rtnetlink has no request for.

use futures::StreamExt;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};

use super::{Error, Link, Netlink, failed};

impl Netlink {
    /// Has all that `link` sends pass a queue of this kind.
    pub(crate) async fn add_root_queue(&self, link: &Link, kind: &str, options: Vec<DefaultNla>) -> Result<(), Error> {
        let step = || format!("add a {kind} queue to {}", link.name);
        let mut queue = TcMessage::with_index(link.index.cast_signed());
        queue.header.parent = TcHandle::ROOT;
        let options = options.into_iter().map(TcOption::Other).collect();
        queue.attributes = vec![TcAttribute::Kind(kind.into()), TcAttribute::Options(options)];
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewQueueDiscipline(queue));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE;
        let mut answers = self.0.clone().request(request).map_err(failed(step()))?;
        while let Some(answer) = answers.next().await {
            if let NetlinkPayload::Error(error) = answer.payload {
                return Err(failed(step())(rtnetlink::Error::NetlinkError(error)));
            }
        }
        Ok(())
    }
}
