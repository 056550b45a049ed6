//! Stands between a kubelet and its real containerd: records calls, holds some back, or poses as another runtime.

use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelson_cri::{Event, Runtime, v1};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::node::Node;

const OK: u16 = 0;
const UNIMPLEMENTED: u16 = 12;

type Response = http::Response<UnsyncBoxBody<Bytes, hyper::Error>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Guise {
    #[default]
    Containerd,
    WithEvents,
    WithoutEvents,
}

pub(crate) struct Relay {
    shared: Arc<Shared>,
    _tasks: tokio::runtime::Runtime,
}

#[derive(Default)]
struct Shared {
    socket: PathBuf,
    guise: Mutex<Guise>,
    /// Methods, each with a text that picks among its calls.
    held: watch::Sender<Vec<(&'static str, String)>>,
    calls: Mutex<Vec<(String, Bytes)>>,
}

impl Relay {
    /// Restarts the kubelet, with this as its runtime.
    pub(crate) fn insert(node: &Node) -> Self {
        let control = StdStream::connect(node.folder().join("node-1/init.sock")).unwrap();
        let init = getsockopt(&control, PeerCredentials).unwrap().pid();
        drop(control);
        let socket = format!("/proc/{init}/root/run/containerd/containerd.sock").into();
        let shared = Arc::new(Shared { socket, ..Shared::default() });
        let tasks = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = tasks.block_on(async { UnixListener::bind(node.shared("cri.sock")).unwrap() });
        let accepting = shared.clone();
        tasks.spawn(async move {
            while let Ok((kubelet, _)) = listener.accept().await {
                tokio::spawn(accepting.clone().serve(kubelet));
            }
        });
        node.configure("runtime", json!({"containerRuntimeEndpoint": node.shared("cri.sock")}));
        node.restart("kubelet");
        Self { shared, _tasks: tasks }
    }

    pub(super) fn pose_as(&self, guise: Guise) {
        *self.shared.guise.lock() = guise;
    }

    pub(super) fn hold(&self, method: &'static str, mention: &str) {
        self.shared.held.send_modify(|held| held.push((method, mention.into())));
    }

    pub(super) fn release(&self) {
        self.shared.held.send_replace(Vec::new());
    }

    /// The request of the last such call.
    pub(crate) fn seen<T: Message + Default>(&self, method: &str, mention: &str) -> Option<T> {
        let calls = self.shared.calls.lock();
        let (_, request) = calls.iter().rfind(|(called, request)| called == method && mentions(request, mention))?;
        Some(T::decode(&request[5..]).unwrap())
    }
}

fn mentions(request: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(request).contains(text)
}

impl Shared {
    async fn serve(self: Arc<Self>, kubelet: UnixStream) {
        let containerd = TokioIo::new(UnixStream::connect(&self.socket).await.unwrap());
        let (containerd, connection) = handshake(TokioExecutor::new(), containerd).await.unwrap();
        tokio::spawn(connection);
        let service = hyper::service::service_fn(move |request| self.clone().answer(request, containerd.clone()));
        Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(kubelet), service).await.ok();
    }

    async fn answer(
        self: Arc<Self>,
        request: http::Request<Incoming>,
        mut containerd: SendRequest<Full<Bytes>>,
    ) -> hyper::Result<Response> {
        let (head, body) = request.into_parts();
        let (method, body) = (head.uri.path().rsplit('/').next().unwrap().to_owned(), body.collect().await?.to_bytes());
        self.calls.lock().push((method.clone(), body.clone()));
        let is_held = |(held, mention): &(&str, String)| *held == method && mentions(&body, mention);
        drop(self.held.subscribe().wait_for(|held| !held.iter().any(is_held)).await);

        let (guise, real) = (*self.guise.lock(), || Runtime::new(self.socket.to_str().unwrap()).unwrap());
        Ok(match (method.as_str(), guise) {
            ("Version", Guise::WithEvents | Guise::WithoutEvents) => {
                let version = v1::VersionResponse { runtime_name: "other".into(), ..real().version().await.unwrap() };
                reply(stream::iter([version]), OK)
            }
            ("Status", Guise::WithEvents) => {
                let features = v1::RuntimeHandlerFeatures { recursive_read_only_mounts: true, user_namespaces: false };
                let runtime_handlers = vec![v1::RuntimeHandler { name: String::new(), features: Some(features) }];
                let status = v1::StatusResponse { runtime_handlers, ..real().status(false).await.unwrap() };
                reply(stream::iter([status]), OK)
            }
            ("GetContainerEvents", Guise::WithEvents) => reply(real().events().filter_map(as_cri_event), OK),
            ("GetContainerEvents" | "Subscribe", Guise::WithEvents | Guise::WithoutEvents) => {
                reply(stream::empty::<()>(), UNIMPLEMENTED)
            }
            _ => containerd
                .send_request(http::Request::from_parts(head, Full::new(body)))
                .await?
                .map(BodyExt::boxed_unsync),
        })
    }
}

async fn as_cri_event(event: Event) -> Option<v1::ContainerEventResponse> {
    let Event::Stopped { id, pod_uid } = event else { return None };
    let metadata = Some(v1::PodSandboxMetadata { uid: pod_uid, ..Default::default() });
    Some(v1::ContainerEventResponse {
        container_id: id,
        container_event_type: v1::ContainerEventType::ContainerStoppedEvent.into(),
        pod_sandbox_status: Some(v1::PodSandboxStatus { metadata, ..Default::default() }),
        ..Default::default()
    })
}

/// gRPC's framing: each message after its length, and then the status.
fn reply<T: Message>(messages: impl Stream<Item = T> + Send + 'static, status: u16) -> Response {
    let frames = messages.map(|message| {
        let length = u32::try_from(message.encoded_len()).unwrap().to_be_bytes();
        Frame::data(Bytes::from([&[0], &length[..], &message.encode_to_vec()].concat()))
    });
    let trailers = [(http::HeaderName::from_static("grpc-status"), http::HeaderValue::from(status))];
    let frames = frames.chain(stream::iter([Frame::trailers(trailers.into_iter().collect())]));
    let body = StreamBody::new(frames.map(Ok)).boxed_unsync();
    http::Response::builder().header("content-type", "application/grpc").body(body).unwrap()
}
