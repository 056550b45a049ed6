//! Lets a node pull images although it has no route out.
//!
//! The relay runs on the machine's network but listens on the node's loopback. containerd uses it as an HTTPS proxy, so
//! TLS and registry credentials stay between containerd and the registry. A password keeps pods from using it.

use std::convert::Infallible;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::PROXY_AUTHORIZATION;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA256, digest};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tracing::warn;

use super::layout::Layout;
use super::pki;
use super::spec::Spec;
use super::topology::Host;

const PORT: u16 = 10281;
const DIAL_PATIENCE: Duration = Duration::from_secs(20);

fn credentials(layout: &Layout) -> anyhow::Result<String> {
    let password = std::fs::read_to_string(pki::relay_password(layout)).context("cannot read the relay's password")?;
    Ok(format!("containerd:{password}"))
}

/// The variables that send containerd's pulls here, but for those from a registry inside the cluster.
pub(super) fn client_environment(layout: &Layout, spec: &Spec) -> anyhow::Result<[(&'static str, String); 2]> {
    let inside =
        |family| format!("{},{},{}", Host::ControlPlane.address(family).trunc(), family.pods(), family.services());
    Ok([
        ("HTTPS_PROXY", format!("http://{}@127.0.0.1:{PORT}", credentials(layout)?)),
        ("NO_PROXY", spec.ip_family.list(inside)),
    ])
}

/// Standard input is the node's network namespace.
pub(super) async fn run(layout: &Layout) -> anyhow::Result<()> {
    let node = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    for port in Spec::load(layout)?.registry_ports {
        tokio::spawn(serve(listen(&node, port)?, move |client| forward(client, (Ipv4Addr::LOCALHOST, port).into())));
    }
    let expected: Arc<str> = format!("Basic {}", BASE64_STANDARD.encode(credentials(layout)?)).into();
    match serve(listen(&node, PORT)?, move |client| proxy(client, expected.clone())).await {}
}

/// Listens on the loopback of another network namespace.
pub(super) fn listen(namespace: &File, port: u16) -> anyhow::Result<TcpListener> {
    let listener = keelson_cni::netlink::within(namespace, || std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listener = listener.with_context(|| format!("cannot listen on 127.0.0.1:{port}"))?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

pub(super) async fn serve<F>(listener: TcpListener, handle: impl Fn(TcpStream) -> F) -> Infallible
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                let handled = handle(client);
                tokio::spawn(async { handled.await.unwrap_or_else(|error| warn!("{error:#}")) });
            }
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn forward(mut client: TcpStream, registry: SocketAddr) -> anyhow::Result<()> {
    let mut server =
        TcpStream::connect(registry).await.with_context(|| format!("cannot reach {registry} on the machine"))?;
    copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

async fn proxy(client: TcpStream, expected: Arc<str>) -> anyhow::Result<()> {
    let service = service_fn(|request| {
        let expected = expected.clone();
        async move { Response::builder().status(tunnel(request, &expected).await).body(String::new()) }
    });
    Ok(http1::Builder::new().serve_connection(TokioIo::new(client), service).with_upgrades().await?)
}

async fn tunnel(request: Request<Incoming>, expected: &str) -> StatusCode {
    // Comparing digests takes the same time however much of a guess is right.
    let given = request.headers().get(PROXY_AUTHORIZATION).map(|value| digest(&SHA256, value.as_bytes()));
    if given.is_none_or(|given| given.as_ref() != digest(&SHA256, expected.as_bytes()).as_ref()) {
        return StatusCode::PROXY_AUTHENTICATION_REQUIRED;
    }
    let Some(target) = request.uri().authority().filter(|_| request.method() == Method::CONNECT) else {
        return StatusCode::METHOD_NOT_ALLOWED;
    };
    match tokio::time::timeout(DIAL_PATIENCE, TcpStream::connect(target.as_str())).await {
        Ok(Ok(mut server)) => {
            tokio::spawn(async move {
                let client = hyper::upgrade::on(request).await.ok()?;
                copy_bidirectional(&mut TokioIo::new(client), &mut server).await.ok()
            });
            StatusCode::OK
        }
        Ok(Err(error)) => {
            warn!("cannot reach {target} from the machine: {error}");
            StatusCode::BAD_GATEWAY
        }
        Err(_) => StatusCode::GATEWAY_TIMEOUT,
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn only_a_connect_request_with_the_password_reaches_the_registry() {
        let (registry, relay) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (target, address) = (registry.local_addr().unwrap(), relay.local_addr().unwrap());
        tokio::spawn(serve(registry, async |mut client| Ok(client.write_all(b"layers").await?)));
        tokio::spawn(serve(relay, |client| proxy(client, "Basic right".into())));
        for (line, password, expected) in [
            (format!("CONNECT {target}"), "right", "layers"),
            (format!("CONNECT {target}"), "wrong", " 407 "),
            (format!("GET http://{target}/"), "right", " 405 "),
        ] {
            let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
            let close = if expected == "layers" { "" } else { "Connection: close\r\n" };
            let request = format!("{line} HTTP/1.1\r\n{close}Proxy-Authorization: Basic {password}\r\n\r\n");
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_to_string(&mut answer).await.unwrap();
            assert!(answer.contains(expected), "{answer}");
        }
    }
}
