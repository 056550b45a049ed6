//! gRPC over Unix sockets, in both directions.
//!
//! Messages cross tonic as plain bytes, so its machinery is compiled once rather than once for each method.

mod authority;
mod client;
mod server;

use bytes::{Buf, BufMut, Bytes};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
pub use tonic::{Code, Status};

pub use self::client::{Failure, Peer};
pub use self::server::{Answers, answer, serve, unknown};

/// A request, which knows where it goes and what comes back.
pub trait Call: prost::Message + Default + 'static {
    const METHOD: &'static str;
    type Answer: prost::Message + Default + 'static;
}

struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        let length = buffer.remaining();
        Ok(Some(buffer.copy_to_bytes(length)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::StreamExt;
    use tokio::net::UnixListener;

    use super::*;
    use crate::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
    use crate::wire::{csi, pod_resources};

    #[tokio::test]
    async fn only_a_refusal_proves_that_nothing_was_done() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        tokio::spawn(serve(UnixListener::bind(&socket).unwrap(), |method, request| match method {
            GetInfo::METHOD => {
                answer(request, |_: GetInfo| async { Ok(PluginInfo { name: "a".into(), ..Default::default() }) })
            }
            NotifyRegistrationStatus::METHOD => futures::stream::pending().boxed(),
            csi::NodeGetInfo::METHOD => futures::stream::iter([Ok(vec![0xff])]).boxed(),
            other => unknown(other),
        }));
        let peer = Peer::new(&socket, Duration::from_secs(60)).unwrap();
        assert_eq!(peer.call(GetInfo {}).await.unwrap().name, "a");

        let refused = peer.call(pod_resources::List {}).await.unwrap_err();
        assert!(refused.is_final() && refused.to_string().contains("List failed: rpc error: code = Unimplemented"));
        assert!(!peer.call(csi::NodeGetInfo {}).await.unwrap_err().is_final(), "an answer that makes no sense");

        let hasty = Peer::new(&socket, Duration::from_millis(10)).unwrap();
        let silent = hasty.call(NotifyRegistrationStatus::default()).await.unwrap_err();
        assert!(!silent.is_final() && silent.to_string().ends_with("no answer within 10ms"), "{silent}");
    }
}
