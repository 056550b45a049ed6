//! Remembers what another server has answered. Those who ask the same at the same time share one call.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::{sync::OnceCell, time::Instant};

const CAPACITY: usize = 8192;

/// Empty while the call is under way.
type Entry<T> = Arc<OnceCell<(T, Instant, Duration)>>;

/// Keyed by digest, so that it holds no token and no entry is large.
pub(crate) struct Cache<T>(Mutex<HashMap<Vec<u8>, Entry<T>>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Cache<T> {
    /// `ask` gives the answer, and for how long it holds.
    pub(crate) async fn get(&self, question: &[u8], ask: impl Future<Output = (T, Duration)>) -> T {
        let entry = self.entry(question);
        let timed = async {
            let (answer, life) = ask.await;
            (answer, Instant::now(), life)
        };
        entry.get_or_init(|| timed).await.0.clone()
    }

    fn entry(&self, question: &[u8]) -> Entry<T> {
        let holds = |entry: &Entry<T>| entry.get().is_none_or(|(_, given, life)| given.elapsed() < *life);
        let (key, mut entries) = (digest(&SHA256, question).as_ref().to_vec(), self.0.lock());
        if entries.len() >= CAPACITY {
            // Chance evicts nearly as well as recency, and keeps no books.
            entries.retain(|_, entry| holds(entry) && fastrand::bool());
        }
        let entry = entries.entry(key).or_default();
        if !holds(entry) {
            *entry = Entry::default();
        }
        Arc::clone(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_shared_while_it_is_awaited_and_for_as_long_as_it_holds() {
        let cache = Cache::default();
        let ask = async |answer, life| {
            tokio::time::sleep(MINUTE).await;
            (answer, life)
        };
        let both = tokio::join!(cache.get(b"q", ask(1, Duration::ZERO)), cache.get(b"q", ask(2, MINUTE)));
        assert_eq!(both, (1, 1));
        assert_eq!(cache.get(b"q", ask(3, MINUTE)).await, 3);
        assert_eq!(cache.get(b"q", ask(4, MINUTE)).await, 3);
        tokio::time::advance(MINUTE).await;
        assert_eq!(cache.get(b"q", ask(5, MINUTE)).await, 5);
    }

    #[tokio::test]
    async fn new_questions_cannot_make_it_grow_without_bound() {
        let cache = Cache::default();
        for question in 0..3 * CAPACITY {
            cache.get(&question.to_be_bytes(), async { ((), MINUTE) }).await;
        }
        assert!(cache.0.lock().len() <= CAPACITY);
    }
}
