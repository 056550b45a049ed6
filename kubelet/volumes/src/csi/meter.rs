//! How full a published volume is. A slow driver holds up no scrape of the node, and is asked one question at a time.

use std::path::Path;
use std::time::Duration;

use keelson_plugins::wire::csi::{Feature, NodeGetCapabilities, NodeGetVolumeStats, Unit, VolumeStats};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::{Csi, Driver, of_pod, text};
use crate::{Fullness, Gauge};

/// After this, a driver's previous answer stands in for the one that is awaited.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(super) struct Meter(watch::Sender<Reading>);

#[derive(Default)]
struct Reading {
    /// When the question was asked that is still open.
    asked: Option<Instant>,
    last: Option<Fullness>,
}

impl Meter {
    async fn read(&self, question: impl Future<Output = Option<Fullness>> + Send + 'static) -> Option<Fullness> {
        let (mut readings, mut asked) = (self.0.subscribe(), Instant::now());
        let is_new = self.0.send_if_modified(|reading| {
            let is_new = reading.asked.is_none();
            asked = *reading.asked.get_or_insert(asked);
            is_new
        });
        if is_new {
            let answers = self.0.clone();
            tokio::spawn(async move {
                let last = question.await;
                answers.send_replace(Reading { asked: None, last });
            });
        }
        drop(timeout_at(asked + PATIENCE, readings.wait_for(|reading| reading.asked != Some(asked))).await);
        self.0.borrow().last
    }
}

impl Csi {
    /// `None` if the driver does not tell.
    pub(crate) async fn fullness(&self, uid: &str, target: &Path) -> Option<Fullness> {
        let (record, meter) = of_pod(&self.uses.borrow(), uid)
            .find(|it| it.record.target(&self.root) == target)
            .map(|it| (it.record.clone(), it.meter.clone()))?;
        let driver = Driver { peer: self.drivers.find(&record.driver)?, name: record.driver };
        meter.read(measure(driver, NodeGetVolumeStats { volume_id: record.handle, volume_path: text(target) })).await
    }
}

async fn measure(driver: Driver, request: NodeGetVolumeStats) -> Option<Fullness> {
    driver.call(NodeGetCapabilities {}).await.ok().filter(|able| able.has(Feature::GetVolumeStats))?;
    let stats =
        driver.call(request).await.inspect_err(|error| tracing::debug!("cannot measure a volume: {error}")).ok()?;
    Some(Fullness { bytes: gauge(&stats, Unit::Bytes)?, inodes: gauge(&stats, Unit::Inodes).unwrap_or_default() })
}

fn gauge(stats: &VolumeStats, unit: Unit) -> Option<Gauge> {
    let usage = stats.usage.iter().find(|usage| usage.unit() == unit)?;
    let [total, available, used] = [usage.total, usage.available, usage.used].map(|it| u64::try_from(it).unwrap_or(0));
    Some(Gauge { total, available, used })
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    async fn answer(seconds: u64, used: Option<u64>) -> Option<Fullness> {
        sleep(Duration::from_secs(seconds)).await;
        used.map(|used| Fullness { bytes: Gauge { used, ..Gauge::default() }, inodes: Gauge::default() })
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_is_awaited_once_and_serves_the_next_reader() {
        let meter = Meter::default();
        for (pause, takes, used, expected, waited) in [
            (0, 0, Some(1), Some(1), 0),
            (0, 30, Some(2), Some(1), 1),
            (5, 0, Some(9), Some(1), 0),
            (60, 30, None, Some(2), 1),
            (60, 30, Some(3), None, 1),
        ] {
            sleep(Duration::from_secs(pause)).await;
            let begun = Instant::now();
            let seen = meter.read(answer(takes, used)).await.map(|it| it.bytes.used);
            assert_eq!((seen, begun.elapsed().as_secs()), (expected, waited), "{used:?}");
        }
    }
}
