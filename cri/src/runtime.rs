//! One method for each CRI call.

use std::time::Duration;

use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use crate::v1::image_service_client::ImageServiceClient;
use crate::v1::runtime_service_client::RuntimeServiceClient;
use crate::{Error, Result, v1};

/// The default of `runtimeRequestTimeout`.
const DEADLINE: Duration = Duration::from_secs(120);
/// The list of a full node is larger than gRPC's usual 4 MiB.
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// A handle on the container runtime. Clones share one connection, and dropping a call's future cancels the call.
#[derive(Clone, Debug)]
pub struct Runtime {
    pub(crate) channel: Channel,
    deadline: Duration,
}

impl Runtime {
    /// Takes `unix:///path` or a bare absolute path. Nothing is dialled until the first call.
    pub fn new(endpoint: &str) -> Result<Self> {
        let invalid = || Error::Endpoint(endpoint.to_owned());
        let path = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
        if !path.starts_with('/') {
            return Err(invalid());
        }
        let channel = Endpoint::from_shared(format!("unix://{path}")).map_err(|_| invalid())?.connect_lazy();
        Ok(Self { channel, deadline: DEADLINE })
    }

    /// A handle on the same connection whose calls have another deadline.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { channel: self.channel.clone(), deadline }
    }

    pub async fn version(&self) -> Result<v1::VersionResponse> {
        self.call("Version", self.pods().version(v1::VersionRequest { version: "v1".into() })).await
    }

    /// With `verbose`, `info["config"]` holds the runtime's configuration as JSON.
    pub async fn status(&self, verbose: bool) -> Result<v1::StatusResponse> {
        self.call("Status", self.pods().status(v1::StatusRequest { verbose })).await
    }

    /// The runtime's cgroup driver, if it tells: containerd does from 2.0.
    pub async fn cgroup_driver(&self) -> Result<Option<v1::CgroupDriver>> {
        match self.call("RuntimeConfig", self.pods().runtime_config(v1::RuntimeConfigRequest {})).await {
            Ok(config) => Ok(config.linux.map(|linux| linux.cgroup_driver())),
            Err(error) if error.is_unimplemented() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Tells the runtime the node's pod CIDRs, joined by commas.
    pub async fn update_pod_cidr(&self, pod_cidr: &str) -> Result<()> {
        let network_config = Some(v1::NetworkConfig { pod_cidr: pod_cidr.into() });
        let request = v1::UpdateRuntimeConfigRequest { runtime_config: Some(v1::RuntimeConfig { network_config }) };
        self.call("UpdateRuntimeConfig", self.pods().update_runtime_config(request)).await.map(drop)
    }

    /// Returns the sandbox's id. The deadline is doubled, since the call may pull the sandbox image.
    pub async fn run_pod_sandbox(&self, config: v1::PodSandboxConfig, runtime_handler: &str) -> Result<String> {
        let request = v1::RunPodSandboxRequest { config: Some(config), runtime_handler: runtime_handler.into() };
        let deadline = self.deadline.saturating_mul(2);
        Ok(within(deadline, "RunPodSandbox", self.pods().run_pod_sandbox(request)).await?.pod_sandbox_id)
    }

    /// Succeeds if the sandbox is already gone, as every stop and remove call does.
    pub async fn stop_pod_sandbox(&self, id: &str) -> Result<()> {
        let request = v1::StopPodSandboxRequest { pod_sandbox_id: id.into() };
        unless_gone(self.call("StopPodSandbox", self.pods().stop_pod_sandbox(request)).await)
    }

    pub async fn remove_pod_sandbox(&self, id: &str) -> Result<()> {
        let request = v1::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        unless_gone(self.call("RemovePodSandbox", self.pods().remove_pod_sandbox(request)).await)
    }

    pub async fn pod_sandbox_status(&self, id: &str) -> Result<v1::PodSandboxStatus> {
        let request = v1::PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: false };
        let response = self.call("PodSandboxStatus", self.pods().pod_sandbox_status(request)).await?;
        response.status.ok_or_else(|| empty_answer("PodSandboxStatus"))
    }

    pub async fn list_pod_sandboxes(&self, filter: v1::PodSandboxFilter) -> Result<Vec<v1::PodSandbox>> {
        let request = v1::ListPodSandboxRequest { filter: Some(filter) };
        Ok(self.call("ListPodSandbox", self.pods().list_pod_sandbox(request)).await?.items)
    }

    /// Returns the container's id.
    pub async fn create_container(
        &self,
        sandbox_id: &str,
        config: v1::ContainerConfig,
        sandbox_config: v1::PodSandboxConfig,
    ) -> Result<String> {
        let request = v1::CreateContainerRequest {
            pod_sandbox_id: sandbox_id.into(),
            config: Some(config),
            sandbox_config: Some(sandbox_config),
        };
        Ok(self.call("CreateContainer", self.pods().create_container(request)).await?.container_id)
    }

    pub async fn start_container(&self, id: &str) -> Result<()> {
        let request = v1::StartContainerRequest { container_id: id.into() };
        self.call("StartContainer", self.pods().start_container(request)).await.map(drop)
    }

    /// Sends the stop signal, and SIGKILL after `grace` (rounded up to seconds; zero kills at once).
    pub async fn stop_container(&self, id: &str, grace: Duration) -> Result<()> {
        let request = v1::StopContainerRequest { container_id: id.into(), timeout: whole_seconds(grace) };
        let deadline = self.deadline.saturating_add(grace);
        unless_gone(within(deadline, "StopContainer", self.pods().stop_container(request)).await)
    }

    pub async fn remove_container(&self, id: &str) -> Result<()> {
        let request = v1::RemoveContainerRequest { container_id: id.into() };
        unless_gone(self.call("RemoveContainer", self.pods().remove_container(request)).await)
    }

    pub async fn list_containers(&self, filter: v1::ContainerFilter) -> Result<Vec<v1::Container>> {
        let request = v1::ListContainersRequest { filter: Some(filter) };
        Ok(self.call("ListContainers", self.pods().list_containers(request)).await?.containers)
    }

    pub async fn container_status(&self, id: &str) -> Result<v1::ContainerStatus> {
        let request = v1::ContainerStatusRequest { container_id: id.into(), verbose: false };
        let response = self.call("ContainerStatus", self.pods().container_status(request)).await?;
        response.status.ok_or_else(|| empty_answer("ContainerStatus"))
    }

    pub async fn update_container_resources(&self, id: &str, resources: v1::LinuxContainerResources) -> Result<()> {
        let request = v1::UpdateContainerResourcesRequest {
            container_id: id.into(),
            linux: Some(resources),
            ..Default::default()
        };
        self.call("UpdateContainerResources", self.pods().update_container_resources(request)).await.map(drop)
    }

    pub async fn reopen_container_log(&self, id: &str) -> Result<()> {
        let request = v1::ReopenContainerLogRequest { container_id: id.into() };
        self.call("ReopenContainerLog", self.pods().reopen_container_log(request)).await.map(drop)
    }

    pub async fn list_container_stats(&self, filter: v1::ContainerStatsFilter) -> Result<Vec<v1::ContainerStats>> {
        let request = v1::ListContainerStatsRequest { filter: Some(filter) };
        Ok(self.call("ListContainerStats", self.pods().list_container_stats(request)).await?.stats)
    }

    /// Runs a command to its end. The runtime kills it after `timeout` (rounded up to seconds), which gives an error
    /// that [`Error::is_timeout`]. A zero timeout sets no limit.
    pub async fn exec_sync(&self, id: &str, command: Vec<String>, timeout: Duration) -> Result<v1::ExecSyncResponse> {
        let request = v1::ExecSyncRequest { container_id: id.into(), cmd: command, timeout: whole_seconds(timeout) };
        let deadline = if timeout.is_zero() { Duration::MAX } else { self.deadline.saturating_add(timeout) };
        within(deadline, "ExecSync", self.pods().exec_sync(request)).await
    }

    /// Returns a one-time URL on the runtime's streaming server, as `attach` and `port_forward` do.
    pub async fn exec(&self, request: v1::ExecRequest) -> Result<String> {
        Ok(self.call("Exec", self.pods().exec(request)).await?.url)
    }

    pub async fn attach(&self, request: v1::AttachRequest) -> Result<String> {
        Ok(self.call("Attach", self.pods().attach(request)).await?.url)
    }

    pub async fn port_forward(&self, sandbox_id: &str, ports: Vec<i32>) -> Result<String> {
        let request = v1::PortForwardRequest { pod_sandbox_id: sandbox_id.into(), port: ports };
        Ok(self.call("PortForward", self.pods().port_forward(request)).await?.url)
    }

    pub async fn list_images(&self) -> Result<Vec<v1::Image>> {
        Ok(self.call("ListImages", self.images().list_images(v1::ListImagesRequest { filter: None })).await?.images)
    }

    /// `None` if the image is not on the node.
    pub async fn image_status(&self, image: &str) -> Result<Option<v1::Image>> {
        let request = v1::ImageStatusRequest { image: Some(image_spec(image)), verbose: false };
        Ok(self.call("ImageStatus", self.images().image_status(request)).await?.image)
    }

    /// Returns the image's id. A pull has no deadline: it takes as long as the image is large.
    pub async fn pull_image(
        &self,
        image: &str,
        auth: Option<v1::AuthConfig>,
        sandbox_config: Option<v1::PodSandboxConfig>,
    ) -> Result<String> {
        let request = v1::PullImageRequest { image: Some(image_spec(image)), auth, sandbox_config };
        Ok(within(Duration::MAX, "PullImage", self.images().pull_image(request)).await?.image_ref)
    }

    pub async fn remove_image(&self, image: &str) -> Result<()> {
        let request = v1::RemoveImageRequest { image: Some(image_spec(image)) };
        unless_gone(self.call("RemoveImage", self.images().remove_image(request)).await)
    }

    pub async fn image_fs_info(&self) -> Result<v1::ImageFsInfoResponse> {
        self.call("ImageFsInfo", self.images().image_fs_info(v1::ImageFsInfoRequest {})).await
    }

    pub(crate) fn pods(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn call<T>(
        &self,
        call: &'static str,
        answer: impl Future<Output = Result<Response<T>, Status>>,
    ) -> impl Future<Output = Result<T>> {
        within(self.deadline, call, answer)
    }
}

/// Boxes the call, so that its kilobytes are not part of every idle task that may make it one day.
fn within<T>(
    deadline: Duration,
    call: &'static str,
    answer: impl Future<Output = Result<Response<T>, Status>>,
) -> impl Future<Output = Result<T>> {
    let answer = Box::pin(answer);
    async move {
        match tokio::time::timeout(deadline, answer).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(Error::from_status(call, &status)),
            Err(_) => Err(Error::Deadline { call, deadline }),
        }
    }
}

fn unless_gone<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

fn empty_answer(call: &'static str) -> Error {
    Error::Call { call, code: Code::Internal, message: "the runtime's answer holds no status".into() }
}

fn image_spec(image: &str) -> v1::ImageSpec {
    v1::ImageSpec { image: image.into(), ..Default::default() }
}

fn whole_seconds(duration: Duration) -> i64 {
    // The runtime multiplies this into signed nanoseconds.
    const LONGEST: i64 = i64::MAX / 1_000_000_000;
    i64::try_from(duration.as_millis().div_ceil(1000)).unwrap_or(LONGEST).min(LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_absolute_unix_endpoints_are_accepted() {
        for (endpoint, valid) in [("unix:///a.sock", true), ("/a.sock", true), ("a.sock", false), ("tcp://a:1", false)]
        {
            assert_eq!(Runtime::new(endpoint).is_ok(), valid, "{endpoint}");
        }
    }

    #[tokio::test]
    async fn an_absent_runtime_is_unavailable_and_is_dialled_again() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("cri.sock");
        let runtime = Runtime::new(socket.to_str().unwrap()).unwrap().with_deadline(Duration::from_millis(200));
        let error = runtime.version().await.unwrap_err();
        assert!(error.is_unavailable(), "{error}");

        let _silent = tokio::net::UnixListener::bind(&socket).unwrap();
        let error = runtime.version().await.unwrap_err();
        assert!(error.is_timeout(), "{error}");
    }

    #[test]
    fn a_part_of_a_second_never_becomes_no_grace_at_all() {
        for (millis, seconds) in [(0, 0), (1, 1), (1000, 1), (1001, 2)] {
            assert_eq!(whole_seconds(Duration::from_millis(millis)), seconds);
        }
    }
}
