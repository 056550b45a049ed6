//! One check of a container, by any of the means that probes and hooks offer.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, LifecycleHandler, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use keelson_cri::Runtime;
use tokio::net::TcpStream;

use super::grpc;
use super::http::{self, Purpose};
use crate::duration;
use crate::pod::seconds;
use crate::runtime_config::env;

/// How much of a check's output is kept for its event.
pub(super) const OUTPUT_LIMIT: usize = 10 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    Passed,
    /// Passed, with something that the user should know.
    Warned(String),
    Failed(String),
    /// The check could not be made, which says nothing about the container.
    Unknown(String),
}

/// The container that is checked.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub container: &'a Container,
    pub id: &'a str,
    pub ip: Option<IpAddr>,
}

#[derive(Debug)]
pub(crate) enum Handler {
    Exec {
        id: String,
        command: Vec<String>,
    },
    Http(http::Get),
    Tcp {
        host: String,
        port: u16,
    },
    Grpc {
        host: String,
        port: u16,
        service: String,
    },
    Sleep(Duration),
    /// Fails each time, for this reason.
    Invalid(String),
}

impl Handler {
    pub(crate) fn of_probe(probe: &Probe, target: Target<'_>) -> Self {
        let resolved = if let Some(exec) = &probe.exec {
            let command = exec.command.iter().flatten().map(|word| env::expand_literals(word, target.container));
            Ok(Self::Exec { id: target.id.into(), command: command.collect() })
        } else if let Some(get) = &probe.http_get {
            target.http(get, Purpose::Probe)
        } else if let Some(tcp) = &probe.tcp_socket {
            target.address(tcp.host.as_deref(), &tcp.port).map(|(host, port)| Self::Tcp { host, port })
        } else if let Some(grpc) = &probe.grpc {
            let service = grpc.service.clone().unwrap_or_default();
            target.address(None, &IntOrString::Int(grpc.port)).map(|(host, port)| Self::Grpc { host, port, service })
        } else {
            Err("the probe has no handler".into())
        };
        resolved.unwrap_or_else(Self::Invalid)
    }

    pub(crate) fn of_hook(hook: &LifecycleHandler, target: Target<'_>) -> Self {
        if let Some(exec) = &hook.exec {
            Self::Exec { id: target.id.into(), command: exec.command.clone().unwrap_or_default() }
        } else if let Some(get) = &hook.http_get {
            target.http(get, Purpose::Hook).unwrap_or_else(Self::Invalid)
        } else if let Some(sleep) = &hook.sleep {
            Self::Sleep(seconds(sleep.seconds))
        } else {
            Self::Invalid("a hook needs exec, httpGet or sleep".into())
        }
    }

    pub(crate) async fn check(&self, runtime: &Runtime, limit: Duration) -> Check {
        let network = async {
            match self {
                Self::Http(get) => Box::pin(get.check()).await,
                Self::Grpc { host, port, service } => Box::pin(grpc::check(host, *port, service)).await,
                Self::Tcp { host, port } => connect(host, *port).await.map_or_else(Check::Failed, |_| Check::Passed),
                _ => Check::Passed,
            }
        };
        match self {
            // The runtime enforces this limit itself, so that the command is dead before the next one starts.
            Self::Exec { id, command } => Box::pin(exec(runtime, id, command, limit)).await,
            Self::Sleep(duration) => {
                tokio::time::sleep(*duration).await;
                Check::Passed
            }
            Self::Invalid(why) => Check::Unknown(why.clone()),
            _ => tokio::time::timeout(limit, network).await.unwrap_or_else(|_| {
                Check::Failed(format!("context deadline exceeded: no answer in {}", duration::display(limit)))
            }),
        }
    }
}

impl Target<'_> {
    fn http(self, get: &HTTPGetAction, purpose: Purpose) -> Result<Handler, String> {
        let (host, port) = self.address(get.host.as_deref(), &get.port)?;
        http::Get::new(get, &host, port, purpose).map(Handler::Http)
    }

    fn address(self, host: Option<&str>, port: &IntOrString) -> Result<(String, u16), String> {
        let host = host.filter(|host| !host.is_empty()).map(str::to_owned);
        let host = host.or_else(|| self.ip.map(|ip| ip.to_string())).ok_or("the pod has no address")?;
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let named = self.container.ports.iter().flatten().find(|port| port.name.as_ref() == Some(name));
                let number = named.map(|port| port.container_port).or_else(|| name.parse().ok());
                number.ok_or_else(|| format!("port {name:?} not found"))?
            }
        };
        Ok((host, u16::try_from(number).map_err(|_| format!("invalid port number: {number}"))?))
    }
}

async fn exec(runtime: &Runtime, id: &str, command: &[String], limit: Duration) -> Check {
    match runtime.exec_sync(id, command.to_vec(), limit).await {
        Ok(done) if done.exit_code == 0 => Check::Passed,
        Ok(done) => {
            let output: Vec<u8> = done.stdout.into_iter().chain(done.stderr).take(OUTPUT_LIMIT).collect();
            Check::Failed(String::from_utf8_lossy(&output).into_owned())
        }
        Err(error) if error.is_timeout() => Check::Failed(format!(
            "command timed out: {:?} timed out after {}",
            command.join(" "),
            duration::display(limit)
        )),
        Err(error) => Check::Unknown(error.message()),
    }
}

/// The connection ends with a reset, so it leaves no socket in TIME_WAIT to use up the node's ports.
pub(super) async fn connect(host: &str, port: u16) -> Result<TcpStream, String> {
    let attempt = async {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        Ok(stream)
    };
    attempt.await.map_err(|error: io::Error| {
        let cause = error.to_string().to_lowercase();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        format!("dial tcp {}: connect: {cause}", authority(host, port))
    })
}

pub(super) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Runs an exchange while driving the connection that carries it.
pub(super) async fn drive<T>(connection: impl Future, exchange: impl Future<Output = T>) -> T {
    let mut exchange = std::pin::pin!(exchange);
    tokio::select! {
        result = &mut exchange => result,
        _ = connection => exchange.await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_tcp_probe_leaves_no_socket_in_time_wait() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut connections = Vec::new();
        for _ in 0..20 {
            let probe = connect("127.0.0.1", port).await.unwrap();
            let (accepted, client) = listener.accept().await.unwrap();
            drop((probe, accepted));
            // Both ports, since the clients of an earlier server on this one may still be waiting.
            connections.push(format!("0100007F:{:04X} 0100007F:{port:04X} 06 ", client.port()));
        }
        let table = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
        assert_eq!(connections.iter().find(|waiting| table.contains(*waiting)), None);
    }

    #[test]
    fn a_port_is_found_by_name_or_reported() {
        let container = serde_json::json!({"name": "c", "ports": [{"name": "web", "containerPort": 80}]});
        let container = serde_json::from_value(container).unwrap();
        let target = Target { container: &container, id: "", ip: "fd00::1".parse().ok() };
        let named = |name: &str| target.address(None, &IntOrString::String(name.into()));
        assert_eq!(named("web"), Ok(("fd00::1".into(), 80)));
        assert_eq!(named("db"), Err("port \"db\" not found".into()));
    }
}
