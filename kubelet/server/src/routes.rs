//! Which path leads where, and what permission it takes.

use http::{Method, StatusCode};
use k8s_openapi::List;
use k8s_openapi::api::core::v1::Pod;
use keelson_node::stats::{Detail, Snapshot};

use crate::access::{Access, Certified, Permission};
use crate::reply::{self, Query, Refusal, Request, Response, Result};
use crate::streaming::{self, Command};
use crate::{Server, logs, metrics, summary};

pub(crate) struct Routes {
    pub(crate) server: Server,
    pub(crate) access: Access,
}

impl Routes {
    /// Access is checked first, so even a path that does not exist tells a stranger nothing.
    pub(crate) async fn answer(&self, request: Request, certified: Option<Certified>) -> Result {
        let uri = request.uri().clone();
        let steps: Vec<_> = uri.path().split('/').filter(|step| !step.is_empty()).collect();
        let (route, rest) = steps.split_first().map_or(("", &[][..]), |(route, rest)| (route, rest));
        self.access.check(certified, request.headers(), permission(request.method(), route)?).await?;

        let query = Query::of(&uri);
        if (is_interactive(route) || route == "containerLogs") && !self.server.settings.enable_debugging_handlers {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.".into()));
        }
        if is_interactive(route) {
            self.stream(request, route, rest, &query).await
        } else {
            self.read(&steps, &query).await
        }
    }

    async fn read(&self, steps: &[&str], query: &Query) -> Result {
        let Server { kubelet, metrics, runtime, node_name, monitor, .. } = &self.server;
        match *steps {
            ["healthz"] | ["healthz", "ping"] => Ok(healthy()),
            ["pods"] => reply::json(&List { items: kubelet.pods(), metadata: Default::default() }),
            ["configz"] => reply::json(&serde_json::json!({"kubeletconfig": kubelet.configuration()})),
            ["trace", namespace, name] => reply::json(&kubelet.trace(namespace, name).ok_or_else(|| no_pod(name))?),
            ["containerLogs", namespace, name, container] => {
                logs::serve(runtime, &self.pod(namespace, name, None)?, container, query).await
            }
            ["stats", "summary"] => {
                let detail = if query.flag("only_cpu_and_memory") { Detail::CpuAndMemory } else { Detail::Storage };
                Ok(reply::whole("application/json", summary::render(node_name, &self.snapshot(detail).await?, detail)))
            }
            ["metrics"] => {
                let claims = metrics::claims(&monitor.persistent_volumes().await);
                Ok(metrics::reply(claims + &metrics.render(node_name, &kubelet.pods())))
            }
            ["metrics", "probes"] => Ok(metrics::reply(metrics.render_probes())),
            ["metrics", "resource"] => {
                Ok(metrics::reply(metrics::resource(&self.snapshot(Detail::CpuAndMemory).await?)))
            }
            ["metrics", "cadvisor"] => {
                let cores = monitor.node().capacity().amount("cpu").value();
                Ok(metrics::reply(metrics::cadvisor(&self.snapshot(Detail::Counters).await?, cores)))
            }
            _ => Err(no_route()),
        }
    }

    async fn stream(&self, request: Request, route: &str, rest: &[&str], query: &Query) -> Result {
        let runtime = &self.server.runtime;
        match (route, rest) {
            ("portForward", [namespace, name, uid @ ..]) if uid.len() <= 1 => {
                streaming::port_forward(runtime, request, &self.pod(namespace, name, uid.first().copied())?, query)
                    .await
            }
            ("exec" | "attach", [namespace, name, uid @ .., container]) if uid.len() <= 1 => {
                let command = if route == "exec" { Command::Exec } else { Command::Attach };
                let pod = self.pod(namespace, name, uid.first().copied())?;
                streaming::run(runtime, request, command, &pod, container, query).await
            }
            _ => Err(no_route()),
        }
    }

    fn pod(&self, namespace: &str, name: &str, uid: Option<&str>) -> Result<Pod> {
        let pod = self.server.kubelet.pod(namespace, name);
        pod.filter(|pod| uid.is_none() || pod.metadata.uid.as_deref() == uid).ok_or_else(|| no_pod(name))
    }

    async fn snapshot(&self, detail: Detail) -> Result<Snapshot> {
        self.server.monitor.snapshot(detail).await.map_err(Refusal::internal)
    }
}

fn is_interactive(route: &str) -> bool {
    matches!(route, "exec" | "attach" | "portForward")
}

fn permission(method: &Method, route: &str) -> Result<Permission> {
    let verb = match *method {
        // A WebSocket opens with GET, but someone who may only read must not get a shell.
        Method::GET | Method::POST if is_interactive(route) => "create",
        Method::GET | Method::HEAD if !is_interactive(route) => "get",
        _ => return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed".into())),
    };
    let subresources: &[_] = match route {
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "pods" => &["pods", "proxy"],
        "healthz" => &["healthz", "proxy"],
        "configz" => &["configz", "proxy"],
        _ => &["proxy"],
    };
    Ok(Permission { verb, subresources })
}

/// Pods are run by the thread that answers, so an answer shows that the kubelet is not stuck.
pub(crate) fn healthy() -> Response {
    reply::whole(reply::TEXT, "ok")
}

pub(crate) fn no_route() -> Refusal {
    Refusal::not_found("404 page not found")
}

fn no_pod(name: &str) -> Refusal {
    Refusal::not_found(format!("pod {name:?} does not exist"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn monitoring_needs_no_more_than_its_subresource_and_a_shell_needs_create() {
        for (method, route, expected) in [
            (Method::GET, "metrics", "get metrics"),
            (Method::GET, "pods", "get pods proxy"),
            (Method::GET, "containerLogs", "get proxy"),
            (Method::GET, "unknown", "get proxy"),
            (Method::GET, "exec", "create proxy"),
            (Method::POST, "portForward", "create proxy"),
            (Method::HEAD, "exec", ""),
            (Method::DELETE, "pods", ""),
        ] {
            let needed = permission(&method, route).map(|it| format!("{} {}", it.verb, it.subresources.join(" ")));
            assert_eq!(needed.unwrap_or_default(), expected, "{method} {route}");
        }
    }
}
