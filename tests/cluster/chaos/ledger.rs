//! No acknowledged write is lost, and no watch skips or reorders an event.
//!
//! One thread creates, updates and deletes a few ConfigMaps, and reads each back before it writes it again. Every write
//! carries its serial number and that of the one before, so a watcher can tell by itself that one is missing.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::load::{Counter, Shift};
use super::session::{Failure, Session, items, name};
use crate::fixture::Cluster;

pub(super) const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const PAGES: usize = 8;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) writes: Counter,
    pub(super) events: Counter,
    /// The revisions that creations and updates were answered with.
    acknowledged: Mutex<BTreeSet<u64>>,
    watched: Mutex<Vec<Watched>>,
}

/// A listing, and the watches that followed on from it.
struct Watched {
    listed_at: u64,
    revisions: BTreeSet<u64>,
    /// The serial number of each page, as the events have it.
    pages: HashMap<String, u64>,
}

/// What a page may hold: the last acknowledged write, or a later one that got no clear answer. `None` is a deletion.
type Possible = Vec<Option<u64>>;

fn revision(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn number(page: &Value, key: &str) -> Option<u64> {
    page["data"][key].as_str()?.parse().ok()
}

impl Ledger {
    pub(super) fn write(&self, cluster: &Cluster, shift: &Shift) {
        let (api, mut pages) = (Session::open(cluster), vec![vec![None]; PAGES]);
        for serial in (0..).take_while(|_| shift.lasts()) {
            let page = serial as usize % PAGES;
            // A failure is the faults' doing. The waits notice if it lasts.
            let _ = self.write_page(&api, &format!("ledger-{page}"), serial, &mut pages[page]);
            sleep(PAUSE);
        }
        for (page, possible) in pages.iter().enumerate() {
            let _ = read_back(&api, &format!("ledger-{page}"), possible);
        }
    }

    fn write_page(&self, api: &Session, name: &str, serial: u64, possible: &mut Possible) -> Result<(), Failure> {
        let (found, path) = (read_back(api, name, possible)?, format!("{CONFIG_MAPS}/{name}"));
        let deletes = !found.is_null() && serial.is_multiple_of(5);
        let written = Some(serial).filter(|_| !deletes);
        let page = json!({
            "metadata": {"name": name, "labels": {"ledger": ""}, "resourceVersion": found["metadata"]["resourceVersion"]},
            "data": {"serial": serial.to_string(), "after": found["data"]["serial"].as_str().unwrap_or_default()},
        });
        possible.push(written);
        let answer = match found {
            _ if deletes => api.delete(&path)?,
            Value::Null => api.post(CONFIG_MAPS, &page)?,
            _ => api.put(&path, &page)?,
        };
        *possible = vec![written];
        if !deletes {
            let mut acknowledged = self.acknowledged.lock();
            assert!(acknowledged.last() < Some(&revision(&answer)), "the revision went back: {answer}");
            acknowledged.insert(revision(&answer));
        }
        self.writes.add();
        Ok(())
    }

    pub(super) fn watch(&self, cluster: &Cluster, shift: &Shift) {
        let (api, pages) = (Session::open(cluster), format!("{CONFIG_MAPS}?labelSelector=ledger"));
        while shift.lasts() {
            if let Ok(list) = api.get(&pages) {
                let mut watched = Watched::from(&list);
                while shift.lasts() && self.follow(&api, &pages, &mut watched, shift) {
                    sleep(PAUSE);
                }
                self.watched.lock().push(watched);
            }
            sleep(PAUSE);
        }
    }

    /// Returns whether another watch can go on from where this one ended.
    fn follow(&self, api: &Session, pages: &str, watched: &mut Watched, shift: &Shift) -> bool {
        let mut expired = false;
        let ended = api.watch(&format!("{pages}&watch=1&resourceVersion={}", watched.span().end()), |event| {
            match event {
                Some(event) if event["type"] == "ERROR" => expired = true,
                Some(event) => {
                    watched.take(&event);
                    self.events.add();
                }
                None => {}
            }
            shift.lasts() && !expired
        });
        !expired && !ended.is_err_and(|failure| failure.code == Some(410))
    }

    pub(super) fn assert_watches_were_whole(&self) {
        let acknowledged = self.acknowledged.lock();
        for watched in self.watched.lock().iter() {
            let mut due = acknowledged.range(watched.span()).filter(|revision| **revision != watched.listed_at);
            assert_eq!(due.find(|revision| !watched.revisions.contains(revision)), None, "a watch skipped a write");
        }
    }
}

/// Null if there is no such page.
fn read_back(api: &Session, name: &str, possible: &Possible) -> Result<Value, Failure> {
    let found = match api.get(&format!("{CONFIG_MAPS}/{name}")) {
        Err(Failure { code: Some(404), .. }) => Value::Null,
        answer => answer?,
    };
    assert!(possible.contains(&number(&found, "serial")), "a write is lost: {name} is {found}, not {possible:?}");
    Ok(found)
}

impl From<&Value> for Watched {
    fn from(list: &Value) -> Self {
        let pages = items(list).iter().map(|page| (name(page).to_owned(), number(page, "serial").unwrap()));
        Self { listed_at: revision(list), revisions: BTreeSet::new(), pages: pages.collect() }
    }
}

impl Watched {
    fn span(&self) -> RangeInclusive<u64> {
        self.listed_at..=self.revisions.last().copied().unwrap_or(self.listed_at)
    }

    fn take(&mut self, event: &Value) {
        let page = &event["object"];
        assert!(revision(page) > *self.span().end(), "out of order after {:?}: {event}", self.span());
        self.revisions.insert(revision(page));
        let (known, expected) = match event["type"].as_str() {
            Some("DELETED") => (self.pages.remove(name(page)), number(page, "serial")),
            _ => (self.pages.insert(name(page).into(), number(page, "serial").unwrap()), number(page, "after")),
        };
        assert_eq!(known, expected, "an event is missing before {event}");
    }
}

#[test]
#[should_panic = "an event is missing"]
fn a_skipped_event_is_noticed() {
    let page = json!({"metadata": {"name": "a", "resourceVersion": "9"}, "data": {"serial": "2", "after": "1"}});
    Watched::from(&json!({"metadata": {"resourceVersion": "5"}})).take(&json!({"type": "MODIFIED", "object": page}));
}
