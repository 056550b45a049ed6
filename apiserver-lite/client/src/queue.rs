//! A queue of keys that need work.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Backoff;

/// Keeps deadlines that come from users' numbers within what an `Instant` can hold.
const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// Hands out each key once however often it was added, and never to two workers at a time.
///
/// A worker takes a key with [`next`](Self::next) and gives it back with [`done`](Self::done) or
/// [`retry`](Self::retry). A key added in between is then handed out again. Clones share the queue.
pub struct WorkQueue<K>(Arc<Shared<K>>);

struct Shared<K> {
    state: Mutex<State<K>>,
    changed: Notify,
    backoff: Backoff,
}

/// A deadline, and a serial number that keeps equal deadlines apart.
type Timer = (Instant, u64);

struct State<K> {
    ready: VecDeque<K>,
    wanted: HashSet<K>,
    taken: HashSet<K>,
    timers: BTreeMap<Timer, K>,
    timer_of: HashMap<K, Timer>,
    serial: u64,
    failing: HashMap<K, Backoff>,
}

impl<K> Clone for WorkQueue<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K: Clone + Eq + Hash> Default for WorkQueue<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Clone + Eq + Hash> WorkQueue<K> {
    /// A queue whose retries start at 5 ms and grow to 30 s.
    pub fn new() -> Self {
        Self::with_backoff(Backoff::new(Duration::from_millis(5), Duration::from_secs(30)))
    }

    /// A queue that paces each key's retries with its own copy of `backoff`.
    pub fn with_backoff(backoff: Backoff) -> Self {
        let state = State {
            ready: VecDeque::new(),
            wanted: HashSet::new(),
            taken: HashSet::new(),
            timers: BTreeMap::new(),
            timer_of: HashMap::new(),
            serial: 0,
            failing: HashMap::new(),
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new(), backoff }))
    }

    /// Asks for work on `key` now.
    pub fn add(&self, key: K) {
        self.update(|state| state.add(key));
    }

    /// Asks for work on `key` after `delay`. A key has one timer: the earliest asked for.
    pub fn add_after(&self, key: K, delay: Duration) {
        self.update(|state| state.add_at(key, Instant::now() + delay.min(LONGEST_DELAY)));
    }

    /// Waits for a key. Cancelling the wait loses nothing.
    pub async fn next(&self) -> K {
        loop {
            // Made before looking, so that no change falls between the look and the wait.
            let changed = self.0.changed.notified();
            let taken = self.0.state.lock().take(Instant::now());
            match taken {
                Ok(key) => return key,
                Err(Some(deadline)) => drop(tokio::time::timeout_at(deadline, changed).await),
                Err(None) => changed.await,
            }
        }
    }

    /// Gives back a key whose work succeeded, which resets its back-off.
    pub fn done(&self, key: &K) {
        self.update(|state| {
            state.failing.remove(key);
            state.release(key);
        });
    }

    /// Gives back a key whose work failed. It returns after its back-off, or sooner if it is added.
    pub fn retry(&self, key: K) {
        self.update(|state| {
            let delay = state.failing.entry(key.clone()).or_insert(self.0.backoff).fail();
            state.release(&key);
            state.add_at(key, Instant::now() + delay);
        });
    }

    /// Drops the timer of a key that no longer needs it.
    pub fn cancel(&self, key: &K) {
        self.0.state.lock().cancel(key);
    }

    fn update(&self, change: impl FnOnce(&mut State<K>)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_waiters();
    }
}

impl<K: Clone + Eq + Hash> State<K> {
    fn add(&mut self, key: K) {
        if self.wanted.insert(key.clone()) && !self.taken.contains(&key) {
            self.ready.push_back(key);
        }
    }

    fn add_at(&mut self, key: K, deadline: Instant) {
        if self.timer_of.get(&key).is_some_and(|(set, _)| *set <= deadline) {
            return;
        }
        self.cancel(&key);
        self.serial += 1;
        self.timers.insert((deadline, self.serial), key.clone());
        self.timer_of.insert(key, (deadline, self.serial));
    }

    fn cancel(&mut self, key: &K) {
        if let Some(timer) = self.timer_of.remove(key) {
            self.timers.remove(&timer);
        }
    }

    fn release(&mut self, key: &K) {
        if self.taken.remove(key) && self.wanted.contains(key) {
            self.ready.push_back(key.clone());
        }
    }

    /// A key, or else the time at which one is next due.
    fn take(&mut self, now: Instant) -> Result<K, Option<Instant>> {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let key = timer.remove();
            self.timer_of.remove(&key);
            self.add(key);
        }
        let key = self.ready.pop_front().ok_or_else(|| self.timers.keys().next().map(|timer| timer.0))?;
        self.wanted.remove(&key);
        self.taken.insert(key.clone());
        Ok(key)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::advance;

    use super::*;

    fn drain(queue: &WorkQueue<char>) -> String {
        std::iter::from_fn(|| queue.next().now_or_never()).collect()
    }

    #[tokio::test]
    async fn a_key_added_while_taken_returns_once_when_done() {
        let queue = WorkQueue::new();
        "aba".chars().for_each(|key| queue.add(key));
        assert_eq!(drain(&queue), "ab");
        "aa".chars().for_each(|key| queue.add(key));
        assert_eq!(drain(&queue), "");
        "ab".chars().for_each(|key| queue.done(&key));
        assert_eq!(drain(&queue), "a");
    }

    #[tokio::test(start_paused = true)]
    async fn the_earliest_timer_wins_and_a_cancelled_one_never_fires() {
        let queue = WorkQueue::new();
        for (key, seconds) in [('a', 5), ('b', 2), ('a', 1), ('a', 9), ('c', 1), ('d', u64::MAX)] {
            queue.add_after(key, Duration::from_secs(seconds));
        }
        queue.cancel(&'c');
        assert_eq!([queue.next().await, queue.next().await], ['a', 'b']);
        queue.done(&'a');
        advance(Duration::from_secs(60)).await;
        assert_eq!(drain(&queue), "");
    }

    #[tokio::test(start_paused = true)]
    async fn retries_slow_down_until_a_success() {
        let second = Duration::from_secs(1);
        let queue = WorkQueue::with_backoff(Backoff::new(second, 60 * second));
        for expected in ["a", ""] {
            queue.retry('a');
            advance(second).await;
            assert_eq!(drain(&queue), expected);
        }
        queue.done(&queue.next().await);
        queue.retry('a');
        advance(second).await;
        assert_eq!(drain(&queue), "a");
    }
}
