//! The thread that hooks new links and removes idle flows while the dataplane is active.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use keelson_dataplane::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::expiry::Sweeper;
use crate::links::{self, Framing, News, Subscription};
use crate::maps::Maps;
use crate::pins::Pins;
use crate::{Step, hooks};

const ROUND: Duration = Duration::from_secs(3);

/// Attaching holds the kernel's one lock for network configuration through a grace period. A network plugin that has
/// just made a link needs that lock several times more, and its pod would wait.
const SETTLE: Duration = Duration::from_millis(15);

/// Dropping it ends the thread.
pub(crate) struct Keeper {
    running: Option<(UnixStream, JoinHandle<()>)>,
}

impl Keeper {
    /// Returns once every link that exists is hooked.
    pub(crate) fn start(pins: &Pins, maps: &Arc<Maps>) -> Result<Self> {
        let subscription = Subscription::new().step(|| "watch the network links".into())?;
        let mut hooked = Hooked { pins: pins.clone(), maps: maps.clone(), links: BTreeMap::new(), is_current: false };
        hooked.relist()?;
        let (stop, stopped) = UnixStream::pair().step(|| "make a socket pair".into())?;
        let thread = thread::Builder::new().name("ebpf".into()).spawn(move || keep(hooked, &subscription, &stopped));
        Ok(Self { running: Some((stop, thread.step(|| "start a thread".into())?)) })
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            // Closing would not do: a child between fork and exec holds the socket too.
            let _ = stop.shutdown(std::net::Shutdown::Both);
            let _ = thread.join();
        }
    }
}

fn keep(mut hooked: Hooked, subscription: &Subscription, stopped: &UnixStream) {
    let mut sweeper = Sweeper::default();
    let mut next_round = Instant::now() + ROUND;
    loop {
        let mut waits = [stopped.as_fd(), subscription.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let patience = next_round.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        // Whatever ends the wait, looking again does no harm.
        let _ = poll(&mut waits, PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX));
        if waits[0].any() == Some(true) {
            return;
        }
        if waits[1].any() == Some(true) {
            thread::sleep(SETTLE);
            report(hooked.follow(subscription));
        }
        if Instant::now() >= next_round {
            report(hooked.repair());
            report(sweeper.round(&hooked.pins, &hooked.maps));
            next_round = Instant::now() + ROUND;
        }
    }
}

fn report(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error}; trying again");
    }
}

/// The links that have the packet programs.
struct Hooked {
    pins: Pins,
    maps: Arc<Maps>,
    links: BTreeMap<u32, Framing>,
    /// False after any failure, until a full list has been worked through.
    is_current: bool,
}

impl Hooked {
    fn follow(&mut self, subscription: &Subscription) -> Result<()> {
        let Ok(news) = subscription.take() else {
            // The socket overflowed. What it still holds is older than the list will be.
            let _ = subscription.take();
            return self.relist();
        };
        let fresh = |hooked: &Self, news: &News| hooked.links.get(&news.index).copied() != news.framing;
        for news in news {
            if fresh(self, &news) {
                self.take_in(news).inspect_err(|_| self.is_current = false)?;
            }
        }
        Ok(())
    }

    fn repair(&mut self) -> Result<()> {
        let is_whole = self.is_current && self.links.keys().all(|&index| hooks::is_attached_to_link(&self.pins, index));
        if is_whole { Ok(()) } else { self.relist() }
    }

    fn relist(&mut self) -> Result<()> {
        self.is_current = false;
        let known = hooks::pinned_links(&self.pins)?.into_iter().chain(self.links.keys().copied());
        let mut all: BTreeMap<_, _> = known.map(|index| (index, None)).collect();
        all.extend(links::list().step(|| "list the network links".into())?.iter().map(|it| (it.index, it.framing)));
        all.into_iter().try_for_each(|(index, framing)| self.take_in(News { index, framing }))?;
        self.is_current = true;
        Ok(())
    }

    fn take_in(&mut self, News { index, framing }: News) -> Result<()> {
        let Some(framing) = framing else {
            self.links.remove(&index);
            hooks::detach_from_link(&self.pins, index)?;
            return self.maps.bare_links.remove(&index);
        };
        match framing {
            Framing::Bare => self.maps.bare_links.set(&index, &0)?,
            Framing::Ethernet => self.maps.bare_links.remove(&index)?,
        }
        hooks::attach_to_link(&self.pins, index)?;
        self.links.insert(index, framing);
        Ok(())
    }
}
