//! Removes the images that have gone unused for longest, when the disk fills up or they grow old.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use keelson_cri::v1;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep};

use crate::error::{At, Result, blocking};
use crate::monitor::NodeEvents;
use crate::stats::FileSystem;
use crate::{Node, Settings, machine};

const PERIOD: Duration = Duration::from_secs(300);
const STORE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Collector {
    node: Node,
    events: NodeEvents,
    store: OnceCell<PathBuf>,
    history: Mutex<History>,
}

impl Collector {
    pub(crate) fn new(node: Node, events: NodeEvents) -> Self {
        Self { node, events, store: OnceCell::new(), history: Mutex::default() }
    }

    pub(crate) async fn run(self: std::sync::Arc<Self>) {
        let mut changes = self.node.0.terms.subscribe();
        loop {
            let settings = changes.borrow_and_update().settings.clone();
            let is_on = settings.image_gc_high_threshold_percent < 100 || !settings.image_maximum_gc_age.0.is_zero();
            if is_on {
                while self.store().await.is_err() {
                    sleep(STORE_PATIENCE).await;
                }
                if let Err(error) = self.keep_below_threshold().await {
                    self.events.warn("ImageGCFailed", error.to_string());
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep(PERIOD), if is_on => {}
            }
        }
    }

    /// The folder in which the runtime keeps images.
    pub(crate) async fn store(&self) -> Result<PathBuf> {
        let ask = || async {
            let info = self.node.0.runtime.with_deadline(STORE_PATIENCE).image_fs_info().await?;
            let store = info.image_filesystems.into_iter().find_map(|it| Some(PathBuf::from(it.fs_id?.mountpoint)));
            store.ok_or("the runtime names none").at("find the file system of", "images")
        };
        self.store.get_or_try_init(ask).await.cloned()
    }

    /// For disk pressure, before any pod is evicted.
    pub(crate) async fn remove_all_unused(&self) {
        if let Err(error) = self.free(u64::MAX).await {
            self.events.warn("ImageGCFailed", error.to_string());
        }
    }

    async fn keep_below_threshold(&self) -> Result<()> {
        let store = self.store().await?;
        let wanted = excess(blocking(move || machine::file_system(&store)).await?, &self.node.settings());
        let freed = self.free(wanted).await?;
        if freed < wanted {
            let message =
                format!("The image file system is {wanted} bytes too full, and unused images took only {freed}");
            self.events.warn("FreeDiskSpaceFailed", message);
        }
        Ok(())
    }

    async fn free(&self, wanted: u64) -> Result<u64> {
        let runtime = &self.node.0.runtime;
        let mut history = self.history.lock().await;
        let images = runtime.list_images().await?;
        let needed = self.needed().await?;
        let mut freed = 0;
        for image in history.choose(&images, &needed, wanted, &self.node.settings(), Instant::now()) {
            match runtime.remove_image(&image.id).await {
                Ok(()) => freed += image.size,
                Err(error) => tracing::warn!(image = image.id, %error, "cannot remove an unused image"),
            }
        }
        if freed > 0 {
            tracing::info!(bytes = freed, "removed unused images");
        }
        Ok(freed)
    }

    /// The ids and names of the images of all containers, dead ones too, and of the sandbox.
    async fn needed(&self) -> Result<HashSet<String>> {
        let runtime = &self.node.0.runtime;
        let containers = runtime.list_containers(Default::default()).await?.into_iter();
        let mut needed: HashSet<_> =
            containers.flat_map(|it| [it.image_ref, it.image_id, it.image.unwrap_or_default().image]).collect();
        // containerd before 1.7 does not pin its sandbox image, and names it only in its configuration.
        let configuration = runtime.status(true).await?.info.remove("config").unwrap_or_default();
        let configuration: serde_json::Value = serde_json::from_str(&configuration).unwrap_or_default();
        if let Some(name) = configuration["sandboxImage"].as_str().filter(|name| !name.is_empty()) {
            needed.extend(runtime.image_status(name).await?.map(|image| image.id));
        }
        Ok(needed)
    }
}

/// The bytes to free: none below the high threshold, and above it enough to reach the low one.
fn excess(disk: FileSystem, settings: &Settings) -> u64 {
    let share = |percent: u8| disk.capacity_bytes / 100 * u64::from(percent);
    let used = disk.capacity_bytes.saturating_sub(disk.available_bytes);
    let high = settings.image_gc_high_threshold_percent;
    if high < 100 && used >= share(high) { used - share(settings.image_gc_low_threshold_percent) } else { 0 }
}

/// What is known about each image, by id. It is `None` until the first look.
#[derive(Default)]
struct History(Option<HashMap<String, Record>>);

#[derive(Clone, Copy)]
struct Record {
    /// `None` if it was there before the kubelet.
    arrived: Option<Instant>,
    last_needed: Instant,
}

impl History {
    /// Notes what is in use now, and picks the images that are too old, and more until `wanted` bytes are reached.
    fn choose<'a>(
        &mut self,
        images: &'a [v1::Image],
        needed: &HashSet<String>,
        wanted: u64,
        settings: &Settings,
        now: Instant,
    ) -> Vec<&'a v1::Image> {
        let previous = self.0.take();
        let (mut records, mut unused) = (HashMap::new(), Vec::new());
        for image in images {
            let known = previous.as_ref().and_then(|previous| previous.get(&image.id)).copied();
            let mut record = known.unwrap_or(Record { arrived: previous.is_some().then_some(now), last_needed: now });
            let mut names = [&image.id].into_iter().chain(&image.repo_tags).chain(&image.repo_digests);
            if image.pinned || names.any(|name| needed.contains(name)) {
                record.last_needed = now;
            } else if record.arrived.is_none_or(|arrived| now - arrived >= settings.image_minimum_gc_age.0) {
                unused.push((record.last_needed, image));
            }
            records.insert(image.id.clone(), record);
        }
        self.0 = Some(records);

        unused.sort_by_key(|(last_needed, _)| *last_needed);
        let (maximum_age, mut planned) = (settings.image_maximum_gc_age.0, 0);
        let goes = |(last_needed, image): &(Instant, &v1::Image)| {
            let goes = planned < wanted || (!maximum_age.is_zero() && now - *last_needed > maximum_age);
            planned += image.size;
            goes
        };
        unused.into_iter().take_while(goes).map(|(_, image)| image).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GoDuration;

    /// Looks at images of 10 bytes each, named by letters. `p` is pinned.
    fn look(
        history: &mut History,
        settings: &Settings,
        at: Instant,
        present: &str,
        needed: &str,
        wanted: u64,
    ) -> String {
        let image = |id: char| v1::Image { id: id.into(), size: 10, pinned: id == 'p', ..Default::default() };
        let (images, needed): (Vec<_>, _) =
            (present.chars().map(image).collect(), needed.chars().map(Into::into).collect());
        history.choose(&images, &needed, wanted, settings, at).iter().map(|image| image.id.as_str()).collect()
    }

    #[test]
    fn a_full_disk_spares_needed_pinned_and_just_pulled_images() {
        let (mut history, settings, now) = (History::default(), Settings::default(), Instant::now());
        assert_eq!(look(&mut history, &settings, now, "apu", "u", 0), "");
        assert_eq!(look(&mut history, &settings, now, "anpu", "u", u64::MAX), "a");
        assert_eq!(look(&mut history, &settings, now + PERIOD, "npu", "u", u64::MAX), "n");
    }

    #[test]
    fn the_longest_unused_go_first_and_only_as_many_as_needed_or_too_old() {
        let settings = Settings { image_maximum_gc_age: GoDuration(PERIOD * 3), ..Settings::default() };
        let (mut history, now) = (History::default(), Instant::now());
        look(&mut history, &settings, now, "abc", "abc", 0);
        look(&mut history, &settings, now + PERIOD, "abc", "ab", 0);
        look(&mut history, &settings, now + PERIOD * 2, "abc", "a", 0);
        assert_eq!(look(&mut history, &settings, now + PERIOD * 3, "abc", "", 11), "cb");
        assert_eq!(look(&mut history, &settings, now + PERIOD * 4, "abc", "", 0), "c");
    }

    #[test]
    fn collection_starts_at_the_high_threshold_and_aims_at_the_low_one() {
        for (available_bytes, expected) in [(151, 0), (150, 50), (0, 200)] {
            let disk = FileSystem { capacity_bytes: 1000, available_bytes, ..Default::default() };
            assert_eq!(excess(disk, &Settings::default()), expected);
        }
    }
}
