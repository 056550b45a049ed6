//! Loading and attaching the filter, and the folder in the BPF file system that keeps it at work while no proxy runs.
//!
//! ```text
//! v1/maps/NAME                    kept by every release that has this layout
//! v1/links/DIGEST-FAMILY-HOOK     replaced when the object differs
//! ```

use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use aya::util::KernelVersion;
use aya_obj::Object;
use aya_obj::generated::bpf_insn;
use keelson_dataplane::{Error, Result};
use keelson_ebpf::POLICY_OBJECT;
use keelson_ebpf::policy::{KernelFunction, LAYOUT_VERSION};
use nix::sys::statfs::BPF_FS_MAGIC;

use super::{Capacity, btf};
use crate::maps::Map;
use crate::sys::{self, Link, Plain};
use crate::{Step, hooks, pins, probe};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
const MAPS: [&str; 4] = ["connections", "epoch", "grants", "subjects"];

/// Each hook with the kernel's number for it and a priority. Destinations are translated at -100 and firewalls run at
/// 0. IPVS takes its packets at 99 of `input`, and gives answers their service's address at 100 of `forward`.
const HOOKS: [(&str, u32, u32); 3] = [("input", 1, 150), ("output", 3, 50), ("forward", 2, 50)];

/// Two BPF programs cannot share a priority, and another release's stays until this one is attached.
const PRIORITIES_TO_TRY: u32 = 16;

struct Attachment {
    pin: PathBuf,
    family: u32,
    hook: u32,
    priority: u32,
}

pub(super) struct Folder {
    root: PathBuf,
    version: PathBuf,
}

impl Folder {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), version: root.join(format!("v{LAYOUT_VERSION}")) }
    }

    pub(super) fn probe(&self) -> Result<()> {
        let missing = |reason: String| Err(Error::failed("enforce NetworkPolicy", reason));
        // Netfilter programs came with 6.4, and their reassembly of fragments with 6.6.
        if let Ok(running) = KernelVersion::current()
            && running < KernelVersion::new(6, 6, 0)
        {
            return missing(format!("it needs Linux 6.6, and this is {running}"));
        }
        if !Path::new(KERNEL_TYPES).exists() {
            return missing(format!("the kernel has no {KERNEL_TYPES}"));
        }
        let mount = self.root.parent().unwrap_or(&self.root);
        if !probe::lies_on(mount, BPF_FS_MAGIC) {
            return missing(format!("{0} is not a BPF file system; run `mount -t bpf bpf {0}`", mount.display()));
        }
        let Some(other) = pins::list(&self.root)?.into_iter().find(|it| *it != self.version) else { return Ok(()) };
        missing(format!(
            "this release does not know the layout {}; `keelson proxy cleanup` removes it",
            other.display()
        ))
    }

    /// Never waits, since whoever else has the lock would then keep the policies from being enforced.
    pub(super) fn lock(&self) -> Result<fs::File> {
        pins::make(&self.root)?;
        let locked = fs::File::open(&self.root).and_then(|folder| Ok(folder.try_lock().map(|()| folder)?));
        locked.step(|| format!("lock {}", self.root.display()))
    }

    fn map_pin(&self, name: &str) -> PathBuf {
        self.version.join("maps").join(name)
    }

    pub(super) fn map<K: Plain, V: Plain>(&self, name: &'static str) -> Result<Map<K, V>> {
        Map::new(name, pins::open(&self.map_pin(name))?)
    }

    fn attachments(&self) -> Vec<Attachment> {
        let mut digest = DefaultHasher::new();
        digest.write(POLICY_OBJECT);
        let mut families = vec![("ipv4", libc::NFPROTO_IPV4)];
        families.extend(Path::new("/proc/sys/net/ipv6").exists().then_some(("ipv6", libc::NFPROTO_IPV6)));
        let of_family = |(family_name, family): (&str, i32)| {
            HOOKS.map(|(name, hook, priority)| {
                let pin = self.version.join(format!("links/{:016x}-{family_name}-{name}", digest.finish()));
                Attachment { pin, family: family as u32, hook, priority }
            })
        };
        families.into_iter().flat_map(of_family).collect()
    }

    pub(super) fn is_whole(&self) -> bool {
        let mut links = self.attachments().into_iter().map(|attachment| attachment.pin);
        MAPS.iter().all(|name| self.map_pin(name).exists())
            && links.all(|pin| pin.exists())
            && pins::list(&self.version.join("links")).is_ok_and(|pinned| pinned.len() == self.attachments().len())
    }

    /// Makes the maps that are missing. Returns the program, unless this very one is attached already.
    pub(super) fn load(&self, capacity: Capacity) -> Result<Option<OwnedFd>> {
        if self.is_whole() {
            return Ok(None);
        }
        let mut object = Object::parse(POLICY_OBJECT).step(|| "read the policy program".into())?;
        pins::make(&self.version.join("maps"))?;
        let mut maps = Vec::new();
        for (name, mut map) in std::mem::take(&mut object.maps) {
            match name.as_str() {
                "grants" => map.set_max_entries(capacity.grants),
                "connections" => map.set_max_entries(capacity.connections),
                _ => {}
            }
            let fd = open_or_create(&self.map_pin(&name), &map).step(|| format!("make the map `{name}`"))?;
            maps.push((name, fd, map));
        }
        let instructions = link(&mut object, &maps)?;
        let program = sys::load_netfilter_program(&instructions, &object.license);
        keelson_process::trim_heap();
        program.map(Some).step(|| "load the policy program".into())
    }

    /// A netfilter link cannot change its program, so each is made anew before the earlier ones go.
    pub(super) fn attach(&self, program: &OwnedFd) -> Result<()> {
        let (folder, attachments) = (self.version.join("links"), self.attachments());
        pins::make(&folder)?;
        for attachment in &attachments {
            attachment.make(program).step(|| format!("attach {}", attachment.pin.display()))?;
        }
        let is_earlier = |pin: &&PathBuf| attachments.iter().all(|attachment| attachment.pin != **pin);
        pins::list(&folder)?.iter().filter(is_earlier).try_for_each(|pin| hooks::detach(pin))
    }

    pub(super) fn remove(&self) -> Result<()> {
        for version in pins::list(&self.root)? {
            pins::list(&version.join("links"))?.iter().try_for_each(|pin| hooks::detach(pin))?;
        }
        pins::remove(&self.root)
    }
}

impl Attachment {
    fn make(&self, program: &OwnedFd) -> io::Result<()> {
        let attempt = |step| Link::to_netfilter(program, self.family, self.hook, self.priority + step);
        let is_taken =
            |link: &io::Result<Link>| matches!(link, Err(error) if error.kind() == io::ErrorKind::ResourceBusy);
        let link = (0..PRIORITIES_TO_TRY).map(attempt).find(|link| !is_taken(link));
        let link = link.unwrap_or_else(|| Err(io::ErrorKind::ResourceBusy.into()))?;
        // An earlier link of this name may read a map that has lost its pin.
        if let Some(earlier) = sys::open_pinned(&self.pin)? {
            Link(earlier).detach()?;
            fs::remove_file(&self.pin)?;
        }
        sys::pin(&link.0, &self.pin)
    }
}

fn open_or_create(pin: &Path, map: &aya_obj::Map) -> io::Result<OwnedFd> {
    if let Some(pinned) = sys::open_pinned(pin)? {
        return Ok(pinned);
    }
    let created = sys::create_map(map)?;
    sys::pin(&created, pin).map(|()| created)
}

/// The program's instructions, joined with its functions, its maps and this kernel.
fn link(object: &mut Object, maps: &[(String, OwnedFd, aya_obj::Map)]) -> Result<Vec<bpf_insn>> {
    const CALL: u8 = 0x85;
    const OF_HELPER: u8 = 0;
    const OF_KERNEL_FUNCTION: u8 = 2;
    let step = || String::from("link the policy program");
    let sections = object.functions.keys().map(|(section, _)| *section).collect();
    let maps = maps.iter().map(|(name, fd, map)| (name.as_str(), fd.as_raw_fd(), map));
    object.relocate_maps(maps, &sections).step(step)?;
    object.relocate_calls(&sections).step(step)?;
    let entry = object.programs.get("filter").and_then(|program| object.functions.remove(&program.function_key()));
    let mut instructions = entry.ok_or("it has no entry").step(step)?.instructions;

    let types = fs::read(KERNEL_TYPES).step(|| format!("read {KERNEL_TYPES}"))?;
    let names = KernelFunction::ALL.map(|(_, name)| name);
    let ids =
        btf::function_ids(&types, names).ok_or_else(|| format!("the kernel lacks one of {names:?}")).step(step)?;
    for call in instructions.iter_mut().filter(|it| (it.code, it.src_reg()) == (CALL, OF_HELPER)) {
        if let Some((_, id)) =
            KernelFunction::ALL.iter().zip(ids).find(|((function, _), _)| *function as i32 == call.imm)
        {
            call.set_src_reg(OF_KERNEL_FUNCTION);
            call.imm = id;
        }
    }
    Ok(instructions)
}
