//! Starts pods with the three runtime calls that any kubelet must make, and nothing else.

use std::time::{Duration, Instant};

use keelson_cri::{Runtime, v1};

/// The node's own file system, seen through its first process.
const ENDPOINT: &str = "unix:///proc/1/root/run/containerd/containerd.sock";

pub(super) async fn starts(image: &str, count: u32) -> anyhow::Result<Vec<f64>> {
    let (runtime, mut samples) = (Runtime::new(ENDPOINT)?, Vec::new());
    // Inside the node's own tree, which ends with the node.
    let cgroup = own_cgroup_parent()?;
    for n in 0..count {
        let name = format!("bare-{n}");
        let options = v1::NamespaceOption { pid: v1::NamespaceMode::Container.into(), ..Default::default() };
        let sandbox = v1::PodSandboxConfig {
            metadata: Some(v1::PodSandboxMetadata {
                name: name.clone(),
                uid: name.clone(),
                namespace: "bare".into(),
                attempt: 0,
            }),
            linux: Some(v1::LinuxPodSandboxConfig { cgroup_parent: cgroup.clone(), ..Default::default() }),
            ..Default::default()
        };
        let security_context =
            Some(v1::LinuxContainerSecurityContext { namespace_options: Some(options), ..Default::default() });
        let container = v1::ContainerConfig {
            metadata: Some(v1::ContainerMetadata { name, attempt: 0 }),
            image: Some(v1::ImageSpec { image: image.into(), ..Default::default() }),
            linux: Some(v1::LinuxContainerConfig { security_context, ..Default::default() }),
            ..Default::default()
        };
        let began = Instant::now();
        let id = runtime.run_pod_sandbox(sandbox.clone(), "").await?;
        runtime.start_container(&runtime.create_container(&id, container, sandbox).await?).await?;
        samples.push(began.elapsed().as_secs_f64() * 1e3);
        runtime.stop_pod_sandbox(&id).await?;
        runtime.remove_pod_sandbox(&id).await?;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(samples)
}

/// The cgroup of this pod. A privileged container shares the machine's cgroup namespace, so the path is the true one.
fn own_cgroup_parent() -> anyhow::Result<String> {
    let cgroups = procfs::process::Process::myself()?.cgroups()?;
    let parent =
        cgroups.0.iter().find_map(|cgroup| cgroup.pathname.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()));
    parent.map(|(parent, _)| parent.into()).ok_or_else(|| anyhow::anyhow!("this pod has no cgroup"))
}
