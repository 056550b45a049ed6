//! Attaching the programs, through pinned links that a later process adopts.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelson_dataplane::Result;

use crate::Step;
use crate::pins::{self, Pins};
use crate::sys::{self, Link};

/// Each program with the kernel's number for its hook. Those that follow a translation up come before those that make
/// one.
const SOCKET_HOOKS: [(&str, u32); 5] =
    [("release", 34), ("getpeername4", 29), ("getpeername6", 30), ("connect4", 10), ("connect6", 11)];
const PACKET_HOOKS: [(&str, u32); 2] = [("egress", 47), ("ingress", 46)];

pub(crate) fn attach_to_cgroup(pins: &Pins, path: &Path) -> Result<()> {
    let cgroup = File::open(path).step(|| format!("open the cgroup {}", path.display()))?;
    let id = cgroup.metadata().step(|| format!("inspect the cgroup {}", path.display()))?.ino();
    for (name, hook) in SOCKET_HOOKS {
        let place = Place { pin: pins.links().join(name), target: id as u32 };
        let attached = place.attach(pins.open_program(name)?, cgroup.as_raw_fd() as u32, hook);
        attached.step(|| format!("attach `{name}` to the cgroup {}", path.display()))?;
    }
    Ok(())
}

pub(crate) fn is_attached_to_cgroup(pins: &Pins, path: &Path) -> bool {
    let Ok(cgroup) = fs::metadata(path) else { return false };
    SOCKET_HOOKS.iter().all(|(name, _)| Place { pin: pins.links().join(name), target: cgroup.ino() as u32 }.is_held())
}

pub(crate) fn attach_to_link(pins: &Pins, index: u32) -> Result<()> {
    for (name, hook) in PACKET_HOOKS {
        match Place::on_link(pins, name, index).attach(pins.open_program(name)?, index, hook) {
            // The link has just gone, and word of that is on its way.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENOLINK)) => break,
            result => result.step(|| format!("attach `{name}` to link {index}"))?,
        }
    }
    Ok(())
}

pub(crate) fn is_attached_to_link(pins: &Pins, index: u32) -> bool {
    PACKET_HOOKS.iter().all(|(name, _)| Place::on_link(pins, name, index).is_held())
}

pub(crate) fn detach_from_link(pins: &Pins, index: u32) -> Result<()> {
    PACKET_HOOKS.iter().rev().try_for_each(|(name, _)| detach(&Place::on_link(pins, name, index).pin))
}

/// The indices of the links that have a pin, whether or not they still exist.
pub(crate) fn pinned_links(pins: &Pins) -> Result<Vec<u32>> {
    let index = |pin: &PathBuf| pin.file_name()?.to_str()?.split_once('-')?.1.parse().ok();
    Ok(pins::list(&pins.links())?.iter().filter_map(index).collect())
}

/// Removing a pin would detach too, but only some time later.
pub(crate) fn detach_all(pins: &Pins) -> Result<()> {
    for version in pins.versions()? {
        pins::list(&version.join("links"))?.iter().try_for_each(|pin| detach(pin))?;
    }
    Ok(())
}

pub(crate) fn detach(pin: &Path) -> Result<()> {
    let attempt = || sys::open_pinned(pin)?.map_or(Ok(()), |link| unpin(&Link(link), pin));
    attempt().step(|| format!("detach {}", pin.display()))
}

fn unpin(link: &Link, pin: &Path) -> io::Result<()> {
    link.detach()?;
    fs::remove_file(pin)
}

/// Where one attachment is pinned, and what it should be attached to.
struct Place {
    pin: PathBuf,
    target: u32,
}

impl Place {
    fn on_link(pins: &Pins, name: &str, index: u32) -> Self {
        Self { pin: pins.links().join(format!("{name}-{index}")), target: index }
    }

    fn is_held(&self) -> bool {
        let Ok(Some(link)) = sys::open_pinned(&self.pin) else { return false };
        Link(link).target().is_ok_and(|target| target == self.target)
    }

    fn attach(&self, program: impl AsFd, handle: u32, hook: u32) -> io::Result<()> {
        if let Some(link) = sys::open_pinned(&self.pin)?.map(Link) {
            if link.target()? == self.target {
                return link.replace_program(program.as_fd());
            }
            unpin(&link, &self.pin)?;
        }
        sys::pin(&Link::create(program.as_fd(), handle, hook)?.0, &self.pin)
    }
}
