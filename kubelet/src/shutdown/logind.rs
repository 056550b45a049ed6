//! systemd's login manager on the system bus: it announces a shutdown, and delays it for whoever holds a lock.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::stream::{BoxStream, StreamExt};
use nix::sys::signal::Signal;
use zbus::proxy::{Builder, CacheProperties};
use zbus::zvariant::OwnedFd;
use zbus::{Connection, Proxy};

use crate::backoff::Backoff;

const CALL_LIMIT: Duration = Duration::from_secs(10);
/// The name that upstream's kubelet uses, so that the two never leave files that disagree.
const DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";
/// How often logind is asked whether it has read that file, over about three seconds.
const RELOAD_CHECKS: u32 = 7;

pub(super) struct Logind(Proxy<'static>);

impl Logind {
    pub(super) async fn connect() -> anyhow::Result<Self> {
        let bus = async { zbus::connection::Builder::system()?.method_timeout(CALL_LIMIT).build().await };
        let bus = bus.await.context("cannot connect to the system bus")?;
        Ok(Self(manager(&bus, "login1").await?))
    }

    /// `true` when a shutdown begins, and `false` when it is called off.
    pub(super) async fn announcements(&self) -> anyhow::Result<BoxStream<'static, bool>> {
        let signals = self.0.receive_signal("PrepareForShutdown").await.context("cannot listen to logind")?;
        Ok(signals.filter_map(|signal| std::future::ready(signal.body().deserialize::<bool>().ok())).boxed())
    }

    pub(super) async fn is_shutting_down(&self) -> anyhow::Result<bool> {
        self.0.get_property("PreparingForShutdown").await.context("cannot ask logind whether a shutdown has begun")
    }

    /// A shutdown waits until the result is dropped, or until logind's longest delay has passed.
    pub(super) async fn inhibit(&self) -> anyhow::Result<OwnedFd> {
        let lock = ("shutdown", "kubelet", "The pods of this node have to stop first", "delay");
        self.0.call("Inhibit", &lock).await.context("cannot take logind's inhibitor lock")
    }

    /// Raises logind's longest delay, which is 5 s unless it is configured.
    pub(super) async fn allow_delay(&self, wanted: Duration) -> anyhow::Result<()> {
        if self.longest_delay().await? >= wanted {
            return Ok(());
        }
        let seconds = wanted.as_millis().div_ceil(1000);
        let text = format!(
            "# Written by the kubelet, for its shutdown grace period.\n[Login]\nInhibitDelayMaxSec={seconds}\n"
        );
        let written = async {
            tokio::fs::create_dir_all(Path::new(DROP_IN).with_file_name("")).await?;
            tokio::fs::write(DROP_IN, text).await
        };
        written.await.with_context(|| format!("cannot write {DROP_IN}"))?;
        let (systemd, reload) = (manager(self.0.connection(), "systemd1").await?, Signal::SIGHUP as i32);
        let told = systemd.call_method("KillUnit", &("systemd-logind.service", "all", reload)).await;
        told.context("cannot have logind read its configuration")?;
        for check in 0..RELOAD_CHECKS {
            tokio::time::sleep(Backoff::RECONNECT.delay(check)).await;
            if self.longest_delay().await? >= wanted {
                return Ok(());
            }
        }
        bail!("logind's InhibitDelayMaxSec stays below {seconds}; a file that sorts after {DROP_IN} may set it")
    }

    async fn longest_delay(&self) -> anyhow::Result<Duration> {
        let micros = self.0.get_property("InhibitDelayMaxUSec").await;
        micros.map(Duration::from_micros).context("cannot ask logind for its longest delay")
    }
}

async fn manager(bus: &Connection, service: &str) -> zbus::Result<Proxy<'static>> {
    Builder::<Proxy<'static>>::new(bus)
        .destination(format!("org.freedesktop.{service}"))?
        .path(format!("/org/freedesktop/{service}"))?
        .interface(format!("org.freedesktop.{service}.Manager"))?
        .cache_properties(CacheProperties::No)
        .build()
        .await
}
