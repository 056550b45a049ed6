//! `keelson demo`: a Deployment behind a Service, called from a node. It needs no registry and no kubectl.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use kube::Client;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::layout::Layout;
use super::progress::step;
use super::spec::Spec;
use super::topology::Host;
use super::{exec, image, preflight};
use crate::image::Image;

const IMAGE: &str = "localhost/keelson/demo:1";
const REPLICAS: u64 = 2;
const SERVER: &str = "/busybox mkdir -p /www; echo \"Hello from pod $HOSTNAME on $NODE\" >/www/index.html; exec /busybox httpd -f -p 8080 -h /www";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/default/deployments/demo";
const SERVICE: &str = "/api/v1/namespaces/default/services/demo";
const PATIENCE: Duration = Duration::from_secs(120);
const CALLER: Host = Host::Node(1);

pub(super) async fn run(layout: &Layout) -> anyhow::Result<()> {
    let (spec, busybox) = (Spec::load(layout)?, preflight::program("busybox", "busybox-static")?);
    let api = layout.client().await?;
    let address = step("Deploying the demo", "Deployment and Service \"demo\"", async {
        image::install(layout, &spec, Image::of_program(IMAGE, &busybox, &["/busybox"])).await?;
        let address = deploy(&api).await?;
        let ready = timeout(PATIENCE, rolled_out(&api)).await;
        ready
            .context("the demo's pods are not ready; see `kubectl describe pods` (busybox must be the static one)")??;
        Ok(address)
    })
    .await?;
    let answer = timeout(PATIENCE, call(layout, &busybox, &address)).await;
    let answer =
        answer.with_context(|| format!("the service does not answer; see {}", layout.command("logs proxy")))??;

    let node: Value = api.request(http::Request::get(format!("/api/v1/nodes/{CALLER}")).body(Vec::new())?).await?;
    let mode = node["metadata"]["annotations"][keelson_proxy::MODE_ANNOTATION].as_str().unwrap_or("kube-proxy");
    println!("\nhttp://{address}/ from {CALLER}, through the {mode} dataplane:\n\n    {answer}\n");
    println!(
        "To look around:\n\n    export KUBECONFIG={}\n    kubectl get nodes,pods,services",
        layout.kubeconfig().display()
    );
    Ok(())
}

/// Returns the Service's address.
async fn deploy(api: &Client) -> anyhow::Result<String> {
    let labels = json!({"app": "demo"});
    let container = json!({
        "name": "web",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "args": ["sh", "-c", SERVER],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "readinessProbe": {"tcpSocket": {"port": 8080}},
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 1}});
    let deployment = json!({"replicas": REPLICAS, "selector": {"matchLabels": labels}, "template": template});
    apply(api, DEPLOYMENT, "apps/v1", "Deployment", deployment).await?;
    let service = json!({"selector": labels, "ports": [{"port": 80, "protocol": "TCP", "targetPort": 8080}]});
    let service = apply(api, SERVICE, "v1", "Service", service).await?;
    Ok(service["spec"]["clusterIP"].as_str().context("the demo's service has no address")?.into())
}

async fn apply(api: &Client, path: &str, version: &str, kind: &str, spec: Value) -> anyhow::Result<Value> {
    let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "demo"}, "spec": spec});
    let request = http::Request::patch(format!("{path}?fieldManager=keelson-demo"))
        .header(http::header::CONTENT_TYPE, "application/apply-patch+yaml");
    api.request(request.body(serde_json::to_vec(&object)?)?).await.with_context(|| format!("cannot apply the {kind}"))
}

async fn rolled_out(api: &Client) -> anyhow::Result<()> {
    loop {
        let deployment: Value = api.request(http::Request::get(DEPLOYMENT).body(Vec::new())?).await?;
        if deployment["status"]["readyReplicas"] == REPLICAS {
            return Ok(());
        }
        sleep(Duration::from_millis(30)).await;
    }
}

/// The pods' readiness reaches the proxy a moment after it reaches us, so the first calls may be refused.
async fn call(layout: &Layout, busybox: &Path, address: &str) -> anyhow::Result<String> {
    loop {
        let mut wget = Command::new(busybox);
        wget.args(["wget", "-qO-", &format!("http://{address}/")]).env_clear().kill_on_drop(true);
        let output = exec::spawn(layout, CALLER, wget.stdout(Stdio::piped()).stderr(Stdio::null()))
            .await?
            .wait_with_output()
            .await?;
        if output.status.success() {
            ensure!(!output.stdout.is_empty(), "the demo's answer is empty");
            return Ok(String::from_utf8_lossy(&output.stdout).trim().into());
        }
        sleep(Duration::from_millis(30)).await;
    }
}
