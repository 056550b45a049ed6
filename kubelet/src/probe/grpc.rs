//! The gRPC health checking protocol: one call, over HTTP/2 without TLS.

use std::error::Error;

use bytes::{BufMut, Bytes};
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;

use super::handler::{Check, OUTPUT_LIMIT, authority, connect, drive};

/// A compression flag and a length come before each message.
const FRAME_HEADER: usize = 5;
const UNIMPLEMENTED: &str = "12";

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub(super) async fn check(host: &str, port: u16, service: &str) -> Check {
    match call(host, port, service).await {
        Ok((headers, body)) => judge(&headers, &body),
        Err(error) => Check::Failed(format!("failed to connect service {:?}: {error}", authority(host, port))),
    }
}

/// Returns the headers and trailers together, and the body.
async fn call(host: &str, port: u16, service: &str) -> Result<(HeaderMap, Bytes), Box<dyn Error + Send + Sync>> {
    let message = HealthCheckRequest { service: service.into() }.encode_to_vec();
    let mut frame = vec![0];
    frame.put_u32(message.len().try_into()?);
    frame.extend(message);
    let request = Request::post(format!("http://{}/grpc.health.v1.Health/Check", authority(host, port)))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("user-agent", "kube-probe/1.34")
        .body(Full::new(Bytes::from(frame)))?;
    let stream = TokioIo::new(connect(host, port).await?);
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
    let (mut head, body) = drive(connection, sender.send_request(request)).await?.into_parts();
    let body = Limited::new(body, OUTPUT_LIMIT).collect().await?;
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    Ok((head.headers, body.to_bytes()))
}

fn judge(headers: &HeaderMap, body: &[u8]) -> Check {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let response = body.get(FRAME_HEADER..).and_then(|message| HealthCheckResponse::decode(message).ok());
    Check::Failed(match (header("grpc-status"), response) {
        ("0", Some(HealthCheckResponse { status: 1 })) => return Check::Passed,
        ("0", Some(HealthCheckResponse { status })) => {
            let status = match status {
                2 => "NOT_SERVING",
                3 => "SERVICE_UNKNOWN",
                _ => "UNKNOWN",
            };
            format!("service unhealthy (responded with {status:?})")
        }
        (UNIMPLEMENTED, _) => "this server does not implement the grpc health protocol (grpc.health.v1.Health)".into(),
        (code, _) => format!("health rpc probe failed with status {code:?}: {}", header("grpc-message")),
    })
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use hyper::body::{Frame, Incoming};

    use super::*;

    /// Serving for the service `up`, and not for any other.
    async fn health(
        request: Request<Incoming>,
    ) -> Result<http::Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>, Infallible> {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        let status = if HealthCheckRequest::decode(&body[FRAME_HEADER..]).unwrap().service == "up" { 1 } else { 2 };
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let frames = [Frame::data(Bytes::from(vec![0, 0, 0, 0, 2, 8, status])), Frame::trailers(trailers)];
        Ok(http::Response::new(http_body_util::StreamBody::new(futures::stream::iter(frames.map(Ok)))))
    }

    #[tokio::test]
    async fn only_a_serving_service_passes() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), hyper::service::service_fn(health)));
            }
        });
        assert_eq!(check("127.0.0.1", port, "up").await, Check::Passed);
        let unhealthy = Check::Failed("service unhealthy (responded with \"NOT_SERVING\")".into());
        assert_eq!(check("127.0.0.1", port, "down").await, unhealthy);
    }
}
