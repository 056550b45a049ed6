//! The proxy suite: one client pod and one server pod on one node, among a growing number of services.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use itertools::Itertools;
use keelson_proxy::Mode;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::agent::{ECHO_PORTS, Task};
use super::figure::{Figure, Part};
use super::rounds::Visit;
use super::workspace::{PATIENCE, Workspace};

const CLIENT: &str = "client";
const SERVER: &str = "server";
const SLICES: &str = "discovery.k8s.io";
const PORT: u16 = 80;
const ENDPOINTS_EACH: u32 = 5;
/// The services that nobody dials list addresses from the range that is reserved for benchmarks.
const UNUSED_ADDRESSES: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const ROUND_TRIPS: u32 = 300;
/// Longer than kube-proxy's minimum sync period, so that its rate limit is not what is measured.
const BETWEEN_CHANGES: Duration = Duration::from_millis(1200);

#[derive(clap::Args, Debug)]
#[group(id = "proxy-options")]
pub(crate) struct Options {
    /// The numbers of services to measure at
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "100,1000", value_parser = clap::value_parser!(u32).range(1..=25_000))]
    services: Vec<u32>,
    /// Measure a Keelson cluster in each of these modes
    #[arg(long, value_name = "MODE,...", value_delimiter = ',')]
    pub(super) modes: Vec<Mode>,
    /// How many endpoint changes to time at each number of services
    #[arg(long, value_name = "N", default_value_t = 6)]
    changes: u32,
}

impl Options {
    pub(super) fn footprint(&self) -> String {
        format!(
            "up to {} services, which every node's proxy has to carry, with six pods",
            self.services.iter().max().unwrap_or(&0) + 1
        )
    }
}

/// A service that really leads to the server.
struct Witness {
    number: u32,
    address: SocketAddr,
}

struct Scene<'a> {
    space: &'a Workspace,
    server: IpAddr,
}

pub(super) async fn measure(visit: &mut Visit<'_>, options: &Options) -> anyhow::Result<()> {
    let space = visit.space;
    tokio::try_join!(space.start_pod(CLIENT), space.start_pod(SERVER))?;
    tokio::try_join!(space.greet(CLIENT), space.greet(SERVER))?;
    let server = space.call(Method::GET, &space.path("", &format!("pods/{SERVER}")), &Value::Null).await?;
    let scene = Scene { space, server: address(&server["status"]["podIP"])? };

    let mut present = 0;
    for count in options.services.iter().copied().sorted().dedup() {
        visit.now(&format!("growing to {count} services"));
        // Meanwhile the proxy is stopped if it can be, so that its start is a cold sync of all that are new.
        let restartable =
            visit.managed.map(|cluster| async move |verb| cluster.run(&[verb, "proxy", "--node", &space.node]).await);
        if let Some(proxy) = &restartable {
            proxy("stop").await?;
        }
        let witnesses = scene.add_services(present..count).await?;
        present = count;
        sleep(Duration::from_secs(1)).await;
        let reachable = Vec::from_iter(witnesses.iter().map(|witness| witness.address));
        if let Some(proxy) = &restartable {
            let took = scene.until_answered(&reachable, ECHO_PORTS[0], proxy("start")).await?;
            visit.observed.record(Figure::ColdSync.at(count), [took.as_secs_f64()]);
        } else {
            scene.until_answered(&reachable, ECHO_PORTS[0], async { Ok(()) }).await?;
            visit.skip(Figure::ColdSync, "it needs the proxy restarted");
        }

        visit.now(&format!("changes and traffic at {count} services"));
        let last = witnesses.last().context("no service was made")?;
        visit.observed.record(Figure::Change.at(count), scene.changes(last, options.changes).await?);
        visit.observed.record(
            Figure::ProxyMemory.at(count),
            space.usage().await?.get(&Part::Proxy).map(|usage| usage.memory_mib),
        );
        traffic(visit, &scene, &reachable, count).await?;
    }
    visit.now("a rollout and a live switch");
    disruptions(visit, &scene).await
}

fn address(text: &Value) -> anyhow::Result<IpAddr> {
    text.as_str().and_then(|text| text.parse().ok()).with_context(|| format!("{text} is no address"))
}

async fn traffic(visit: &mut Visit<'_>, scene: &Scene<'_>, services: &[SocketAddr], count: u32) -> anyhow::Result<()> {
    let (to, direct) = (services.to_vec(), vec![SocketAddr::new(scene.server, ECHO_PORTS[0])]);
    let mut connections = [(Figure::ConnectDirect, direct, Vec::new()), (Figure::Connect, to.clone(), Vec::new())];
    // In short turns, so that both meet the same weather. The first turn warms up.
    for turn in 0..=3 {
        for (_, to, samples) in &mut connections {
            let taken: Vec<f64> =
                scene.space.ask(CLIENT, &Task::Connections { to: to.clone(), count: ROUND_TRIPS / 3 }).await?;
            samples.extend(taken.into_iter().filter(|_| turn > 0));
        }
    }
    connections.into_iter().for_each(|(figure, _, samples)| visit.observed.record(figure.at(count), samples));
    let to = *to.last().context("no service was made")?;
    for (figure, task) in [
        (Figure::ConnectionRate, Task::ConnectionRate { to }),
        (Figure::Request, Task::Requests { to, count: ROUND_TRIPS }),
        (Figure::Datagram, Task::Datagrams { to, count: ROUND_TRIPS }),
        (Figure::Throughput, Task::Throughput { to }),
    ] {
        visit.observed.record(figure.at(count), scene.space.ask::<Vec<f64>>(CLIENT, &task).await?);
    }
    Ok(())
}

async fn disruptions(visit: &mut Visit<'_>, scene: &Scene<'_>) -> anyhow::Result<()> {
    let space = visit.space;
    let (labels, mut pod) = (json!({"app": "rolling"}), space.pod_spec());
    pod["restartPolicy"] = "Always".into();
    pod["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": ECHO_PORTS[0]}, "periodSeconds": 1});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
    let deployment =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "rolling"}, "spec": spec});
    space.call(Method::POST, &space.path("apps", "deployments"), &deployment).await?;
    let to = scene.add_service("rolling", &labels).await?;
    scene.rolled_out().await?;
    scene.until_answered(&[to], ECHO_PORTS[0], async { Ok(()) }).await?;

    let rollout = async {
        let change = json!({"spec": {"template": {"metadata": {"annotations": {"keelson.dev/rollout": "2"}}}}});
        space.call(Method::PATCH, &space.path("apps", "deployments/rolling"), &change).await?;
        scene.rolled_out().await
    };
    visit.observed.record(Figure::RolloutFailures, [scene.failures_during(to, rollout).await?]);

    let switchable = match visit.managed {
        Some(cluster) => cluster
            .run(&["proxy", "mode"])
            .await
            .ok()
            .and_then(|mode| Mode::from_name(&mode))
            .map(|mode| (cluster, mode)),
        None => None,
    };
    let Some((cluster, mode)) = switchable else {
        visit.skip(Figure::SwitchFailures, "it needs a Keelson proxy that the benchmark started");
        return Ok(());
    };
    let there_and_back = async {
        let other = if mode == Mode::Nftables { Mode::Iptables } else { Mode::Nftables };
        cluster.run(&["proxy", "switch", other.name()]).await?;
        cluster.run(&["proxy", "switch", mode.name()]).await.map(drop)
    };
    visit.observed.record(Figure::SwitchFailures, [scene.failures_during(to, there_and_back).await?]);
    Ok(())
}

impl Scene<'_> {
    /// The first, the middle and the last of the new services are witnesses.
    async fn add_services(&self, numbers: std::ops::Range<u32>) -> anyhow::Result<Vec<Witness>> {
        let witnesses = [numbers.start, numbers.start.midpoint(numbers.end - 1), numbers.end - 1];
        let added = stream::iter(numbers).map(async |number| {
            let slice = self.slice(number, witnesses.contains(&number).then_some(ECHO_PORTS[0]));
            self.space.call(Method::POST, &self.space.path(SLICES, "endpointslices"), &slice).await?;
            let address = self.add_service(&format!("s{number}"), &Value::Null).await?;
            Ok(witnesses.contains(&number).then_some(Witness { number, address }))
        });
        added.buffered(8).try_filter_map(async |witness| Ok(witness)).try_collect().await
    }

    /// A service that gets traffic has both protocols; so that all weigh the same, the others do too.
    async fn add_service(&self, name: &str, selector: &Value) -> anyhow::Result<SocketAddr> {
        let ports = ["TCP", "UDP"].map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT, "targetPort": ECHO_PORTS[0]}));
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"selector": selector, "ports": ports}});
        let made = self.space.call(Method::POST, &self.space.path("", "services"), &service).await?;
        Ok(SocketAddr::new(address(&made["spec"]["clusterIP"])?, PORT))
    }

    /// Leads to a port of the server, or else nowhere.
    fn slice(&self, number: u32, server_port: Option<u16>) -> Value {
        let unused = (0..ENDPOINTS_EACH)
            .map(|n| IpAddr::V4((UNUSED_ADDRESSES.to_bits() + number * ENDPOINTS_EACH + n + 1).into()));
        let addresses = if server_port.is_some() { vec![self.server] } else { unused.collect() };
        let port = server_port.unwrap_or(ECHO_PORTS[0]);
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": format!("s{number}"), "labels": {"kubernetes.io/service-name": format!("s{number}")}},
            "addressType": if addresses.iter().all(IpAddr::is_ipv4) { "IPv4" } else { "IPv6" },
            "ports": (["TCP", "UDP"].map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": port}))),
            "endpoints": Vec::from_iter(addresses.iter().map(|address| json!({"addresses": [address]}))),
        })
    }

    /// Moves a service between the server's two ports, and leaves it on the first.
    async fn changes(&self, witness: &Witness, count: u32) -> anyhow::Result<Vec<f64>> {
        let (path, mut samples) = (self.space.path(SLICES, &format!("endpointslices/s{}", witness.number)), Vec::new());
        for port in ECHO_PORTS.into_iter().rev().cycle().take(count.next_multiple_of(2) as usize) {
            sleep(BETWEEN_CHANGES).await;
            let slice = self.slice(witness.number, Some(port));
            let took =
                self.until_answered(&[witness.address], port, self.space.call(Method::PUT, &path, &slice)).await?;
            samples.push(took.as_secs_f64() * 1e3);
        }
        Ok(samples)
    }

    /// The time from the start of `cause` until the client has reached `port` through each service.
    async fn until_answered<T>(
        &self,
        services: &[SocketAddr],
        port: u16,
        cause: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<Duration> {
        let answered = async {
            // One request must not last so long that something on its way gives up on it.
            while !self.space.ask::<bool>(CLIENT, &Task::Await { services: services.into(), port }).await? {}
            anyhow::Ok(Instant::now())
        };
        let (answered, began) = timeout(PATIENCE, futures::future::try_join(answered, after_head_start(cause)))
            .await
            .context("the services do not answer")??;
        Ok(answered.saturating_duration_since(began))
    }

    async fn failures_during(
        &self,
        to: SocketAddr,
        disruption: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<f64> {
        self.space.ask::<()>(CLIENT, &Task::BeginLoad { to }).await?;
        disruption.await?;
        sleep(Duration::from_secs(1)).await;
        self.space.ask(CLIENT, &Task::EndLoad).await
    }

    async fn rolled_out(&self) -> anyhow::Result<()> {
        let done = async {
            loop {
                let deployment =
                    self.space.call(Method::GET, &self.space.path("apps", "deployments/rolling"), &Value::Null).await?;
                let (status, wanted) = (&deployment["status"], &deployment["spec"]["replicas"]);
                let all =
                    ["replicas", "updatedReplicas", "availableReplicas"].iter().all(|count| status[count] == *wanted);
                if all && status["observedGeneration"] == deployment["metadata"]["generation"] {
                    return Ok(());
                }
                sleep(Duration::from_millis(100)).await;
            }
        };
        timeout(PATIENCE, done).await.context("the rollout does not finish")?
    }
}

/// Lets the client begin to look before `cause` starts, and returns when that was.
async fn after_head_start<T>(cause: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<Instant> {
    sleep(Duration::from_millis(100)).await;
    let began = Instant::now();
    cause.await.map(|_| began)
}
