//! exec, attach and port-forward.
//!
//! The runtime's streaming server speaks SPDY and the WebSocket protocols up to v4; those are passed through byte for
//! byte. kubectl's current two are translated here: `v5.channel.k8s.io` to SPDY streams, and SPDY tunnelled in
//! WebSocket messages to plain SPDY.

mod channels;
mod spdy;
mod upgrade;
mod websocket;

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;
use keelson_cri::{Runtime, labels, v1};

use self::channels::Wanted;
use crate::reply::{Query, Refusal, Request, Result};

const CHANNELS_V5: &str = "v5.channel.k8s.io";
const CHANNELS_V4: &str = "v4.channel.k8s.io";
const PORT_FORWARD: &str = "portforward.k8s.io";
const TUNNELLED_PORT_FORWARD: &str = "SPDY/3.1+portforward.k8s.io";

#[derive(Clone, Copy)]
pub(crate) enum Command {
    Exec,
    Attach,
}

pub(crate) async fn run(
    runtime: &Runtime,
    request: Request,
    command: Command,
    pod: &Pod,
    container: &str,
    query: &Query,
) -> Result {
    upgrade::require(&request)?;
    let wanted @ Wanted { stdin, stdout, stderr, tty } = wanted(query)?;
    let container_id = running_container(runtime, pod, container).await?;
    let url = match command {
        Command::Exec => {
            let cmd: Vec<_> = query.all("command").map(str::to_owned).collect();
            if cmd.is_empty() {
                return Err(Refusal::bad_request("you must specify at least one command for the container"));
            }
            runtime.exec(v1::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr }).await?
        }
        Command::Attach => runtime.attach(v1::AttachRequest { container_id, tty, stdin, stdout, stderr }).await?,
    };
    if !websocket::offers(&request, CHANNELS_V5) {
        return upgrade::pass_through(request, &url).await;
    }
    let backend = upgrade::dial_spdy(&url, CHANNELS_V4).await?;
    websocket::accept(request, CHANNELS_V5, move |client| channels::translate(client, backend, wanted))
}

pub(crate) async fn port_forward(runtime: &Runtime, request: Request, pod: &Pod, query: &Query) -> Result {
    upgrade::require(&request)?;
    let parse = |port: &str| {
        let number = port.parse::<std::num::NonZeroU16>();
        number.map(|number| number.get().into()).map_err(|_| Refusal::bad_request(format!("invalid port: {port:?}")))
    };
    let ports = query.all("port").flat_map(|ports| ports.split(',')).map(parse).collect::<Result<_>>()?;
    let url = runtime.port_forward(&ready_sandbox(runtime, pod).await?, ports).await?;
    if !websocket::offers(&request, TUNNELLED_PORT_FORWARD) {
        return upgrade::pass_through(request, &url).await;
    }
    let backend = upgrade::dial_spdy(&url, PORT_FORWARD).await?;
    websocket::accept(request, TUNNELLED_PORT_FORWARD, move |client| websocket::tunnel(client, backend))
}

fn wanted(query: &Query) -> Result<Wanted> {
    let tty = query.flag("tty");
    // A terminal has only one output.
    let wanted =
        Wanted { stdin: query.flag("input"), stdout: query.flag("output"), stderr: query.flag("error") && !tty, tty };
    if !(wanted.stdin || wanted.stdout || wanted.stderr) {
        return Err(Refusal::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    Ok(wanted)
}

fn labelled(pod: &Pod) -> HashMap<String, String> {
    [(labels::POD_UID.to_owned(), pod.metadata.uid.clone().unwrap_or_default())].into()
}

/// From the runtime rather than the pod's status, which shows a container only after its postStart hook.
async fn running_container(runtime: &Runtime, pod: &Pod, name: &str) -> Result<String> {
    let mut label_selector = labelled(pod);
    label_selector.insert(labels::CONTAINER_NAME.into(), name.into());
    let state = Some(v1::ContainerStateValue { state: v1::ContainerState::ContainerRunning.into() });
    let running = runtime.list_containers(v1::ContainerFilter { state, label_selector, ..Default::default() }).await?;
    let newest = running.into_iter().max_by_key(|it| it.metadata.as_ref().map(|metadata| metadata.attempt));
    newest.map(|container| container.id).ok_or_else(|| Refusal::internal(format!("container not found ({name:?})")))
}

async fn ready_sandbox(runtime: &Runtime, pod: &Pod) -> Result<String> {
    let state = Some(v1::PodSandboxStateValue { state: v1::PodSandboxState::SandboxReady.into() });
    let filter = v1::PodSandboxFilter { state, label_selector: labelled(pod), ..Default::default() };
    let ready = runtime.list_pod_sandboxes(filter).await?;
    let newest = ready.into_iter().max_by_key(|it| it.metadata.as_ref().map(|metadata| metadata.attempt));
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    newest.map(|sandbox| sandbox.id).ok_or_else(|| Refusal::internal(format!("pod not found ({name:?})")))
}
