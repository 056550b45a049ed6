//! Requests that are passed on: logs, exec, attach and port-forward to a kubelet, and proxying to a node, a pod or a
//! service. [`locate`] decides where a request goes, and [`tunnel`] carries it there without reading it.

mod locate;
mod tunnel;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Empty, Limited};
use keelson_resources::Subresource;

pub(crate) use self::{
    locate::{SLICES, backend},
    tunnel::{Dialer, Relay, Relayed},
};
use crate::{
    http::{
        Request,
        response::{self, Response},
    },
    rest::Call,
    server::Server,
    status::{Result, Status},
};

/// How much of a kubelet's refusal is quoted.
const MAX_REFUSAL_BYTES: usize = 64 << 10;
const MAX_PAGE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Log,
    Exec,
    Attach,
    PortForward,
    Proxy,
}

impl Kind {
    pub(crate) fn of(subresource: Option<Subresource>) -> Option<Self> {
        Some(match subresource? {
            Subresource::Log => Self::Log,
            Subresource::Exec => Self::Exec,
            Subresource::Attach => Self::Attach,
            Subresource::PortForward => Self::PortForward,
            Subresource::Proxy => Self::Proxy,
            _ => return None,
        })
    }
}

/// `rest` is what follows the subresource in the URL.
pub(crate) async fn serve(call: &Call, kind: Kind, rest: &str, mut request: Request) -> Result<Response> {
    if kind == Kind::Proxy {
        return proxy(call, rest, request).await;
    }
    let pod = call.current()?.value();
    let path = locate::kubelet_path(kind, &pod, &call.query)?;
    let Some(kubelet) = locate::kubelet_of(&call.server, &pod)? else {
        return match kind {
            // A pod that has no node yet has an empty log.
            Kind::Log => Ok(response::bytes(StatusCode::NO_CONTENT, "text/plain", "")),
            _ => Err(Status::bad_request(format!("pod {} does not have a host assigned", call.name))),
        };
    };
    if kind == Kind::Log {
        request.headers_mut().clear();
    } else if !is_upgrade(&request) {
        return Err(Status::bad_request("Upgrade request required"));
    }
    let response = call.server.dialer.forward(&kubelet, &path, request).await?;
    if response.status().is_client_error() || response.status().is_server_error() {
        return Err(refusal(response).await);
    }
    Ok(response)
}

/// Reads a page of a node's kubelet, for the server's own use.
pub(crate) async fn read_from_kubelet(server: &Server, node: &str, path: &str) -> Result<Bytes> {
    let request = http::Request::new(Empty::<Bytes>::new().map_err(|never| -> hyper::Error { match never {} }));
    let response = server.dialer.forward(&locate::kubelet(server, node)?, path, request).await?;
    if !response.status().is_success() {
        return Err(refusal(response).await);
    }
    Ok(Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await.map_err(Status::internal)?.to_bytes())
}

fn is_upgrade(request: &Request) -> bool {
    request.headers().contains_key(header::UPGRADE)
}

/// A kubelet refuses in plain text, and clients show only a `Status`.
async fn refusal(response: Response) -> Status {
    let code = response.status();
    let body = Limited::new(response.into_body(), MAX_REFUSAL_BYTES).collect().await;
    let body = body.map(|body| body.to_bytes()).unwrap_or_default();
    let text = String::from_utf8_lossy(&body);
    match code {
        StatusCode::BAD_REQUEST => Status::bad_request(text.trim()),
        StatusCode::NOT_FOUND => Status::new(code, "NotFound", text.trim()),
        _ => Status::internal(format!("the kubelet answered {code}: {}", text.trim())),
    }
}

async fn proxy(call: &Call, rest: &str, request: Request) -> Result<Response> {
    let destination = locate::proxied(call)?;
    let uri = request.uri();
    let prefix = uri.path().strip_suffix(rest).unwrap_or_default().trim_end_matches('/').to_owned();
    let path = uri.query().map_or_else(|| format!("/{rest}"), |query| format!("/{rest}?{query}"));
    if rest.is_empty() && !uri.path().ends_with('/') && request.method() == Method::GET && !is_upgrade(&request) {
        // Without the slash a browser would resolve the page's relative links outside the proxy.
        let mut redirect = response::bytes(StatusCode::MOVED_PERMANENTLY, "text/plain", "");
        redirect
            .headers_mut()
            .insert(header::LOCATION, format!("{prefix}{path}").parse().map_err(Status::bad_request)?);
        return Ok(redirect);
    }
    let mut response = call.server.dialer.forward(&destination, &path, request).await?;
    // A redirect within the site must lead back through the proxy.
    let location = response.headers().get(header::LOCATION).and_then(|location| location.to_str().ok());
    if let Some(location) = location.filter(|location| location.starts_with('/') && !location.starts_with("//"))
        && let Ok(location) = HeaderValue::try_from(format!("{prefix}{location}"))
    {
        response.headers_mut().insert(header::LOCATION, location);
    }
    Ok(response)
}
