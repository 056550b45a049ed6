//! The dataplane's folder in the BPF file system, which keeps it at work while no proxy runs.
//!
//! ```text
//! v1/maps/NAME               kept by every release that has this layout
//! v1/programs/DIGEST/NAME    replaced when the object differs
//! v1/links/NAME[-INDEX]      kept; the program behind each is replaced in place
//! ```

use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use aya::programs::{Program, ProgramError};
use aya::{EbpfLoader, VerifierLogLevel};
use keelson_dataplane::{Error, Result};
use keelson_ebpf::{LAYOUT_VERSION, OBJECT};

use crate::{Capacity, Step, sys};

const MAPS: [&str; 13] = [
    "affinity",
    "bare_links",
    "clients",
    "datagrams",
    "flows",
    "frontends",
    "held",
    "members",
    "node",
    "ranges",
    "slots",
    "sockets",
    "totals",
];

const PROGRAMS: [&str; 8] =
    ["connect4", "connect6", "getpeername4", "getpeername6", "release", "ingress", "egress", "expire"];

#[derive(Clone)]
pub(crate) struct Pins {
    root: PathBuf,
    version: PathBuf,
    programs: PathBuf,
}

impl Pins {
    pub(crate) fn new(root: &Path) -> Self {
        let mut digest = DefaultHasher::new();
        digest.write(OBJECT);
        let version = root.join(format!("v{LAYOUT_VERSION}"));
        let programs = version.join(format!("programs/{:016x}", digest.finish()));
        Self { root: root.to_owned(), version, programs }
    }

    pub(crate) fn links(&self) -> PathBuf {
        self.version.join("links")
    }

    fn map(&self, name: &str) -> PathBuf {
        self.version.join("maps").join(name)
    }

    pub(crate) fn exist(&self) -> bool {
        self.root.exists()
    }

    pub(crate) fn has_maps(&self) -> bool {
        MAPS.iter().all(|name| self.map(name).exists())
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.has_maps() && PROGRAMS.iter().all(|name| self.programs.join(name).exists())
    }

    /// The folder of every layout, this release's or not.
    pub(crate) fn versions(&self) -> Result<Vec<PathBuf>> {
        list(&self.root)
    }

    pub(crate) fn check_version(&self) -> Result<()> {
        let Some(other) = self.versions()?.into_iter().find(|folder| *folder != self.version) else { return Ok(()) };
        let cause = format!("this release knows only layout v{LAYOUT_VERSION}; `keelson proxy cleanup` removes any");
        Err(Error::failed(format!("adopt the maps in {}", other.display()), cause))
    }

    pub(crate) fn open_map(&self, name: &str) -> Result<OwnedFd> {
        open(&self.map(name))
    }

    /// Any release's program, since all that share the maps can work on them.
    pub(crate) fn open_program(&self, name: &str) -> Result<OwnedFd> {
        let own = self.programs.join(name);
        if own.exists() {
            return open(&own);
        }
        open(&list(&self.version.join("programs"))?.first().map_or(own, |folder| folder.join(name)))
    }

    /// Makes the maps that are missing, and loads the programs unless this very object is pinned already.
    pub(crate) fn load(&self, capacity: Capacity) -> Result<()> {
        self.check_version()?;
        make(&self.links())?;
        if !self.is_loaded() {
            remove(&self.version.join("programs"))?;
            make(&self.programs)?;
            make(&self.version.join("maps"))?;
            self.load_object(capacity)?;
            keelson_process::trim_heap();
        }
        Ok(())
    }

    fn load_object(&self, capacity: Capacity) -> Result<()> {
        let mut loader = EbpfLoader::new();
        loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
        for name in MAPS {
            loader.map_pin_path(name, self.map(name));
        }
        let Capacity { frontends, backends, flow_entries } = capacity;
        loader.map_max_entries("frontends", frontends).map_max_entries("affinity", frontends);
        loader.map_max_entries("slots", backends).map_max_entries("members", backends);
        loader.map_max_entries("ranges", backends).map_max_entries("flows", flow_entries);
        let mut object = loader.load(OBJECT).step(|| "make the BPF maps".into())?;
        // The verifier takes most of a first start, and works on each program alone.
        thread::scope(|scope| {
            let start = |(name, program)| scope.spawn(move || self.load_program(name, program));
            let loads: Vec<_> = object.programs_mut().map(start).collect();
            loads.into_iter().try_for_each(|load| load.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    fn load_program(&self, name: &str, program: &mut Program) -> Result<()> {
        verify(program).step(|| format!("load the BPF program `{name}`"))?;
        let path = self.programs.join(name);
        program.pin(&path).step(|| format!("pin {}", path.display()))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        remove(&self.root)
    }

    /// The bytes that the kernel has allocated for the maps.
    pub(crate) fn memory(&self) -> Result<u64> {
        let of = |name| -> Result<u64> {
            let map = self.open_map(name)?;
            let path = format!("/proc/self/fdinfo/{}", map.as_raw_fd());
            let text = fs::read_to_string(&path).step(|| format!("read {path}"))?;
            Ok(text.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok()).unwrap_or(0))
        };
        MAPS.into_iter().map(of).sum()
    }
}

fn verify(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::SchedClassifier(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

pub(crate) fn open(path: &Path) -> Result<OwnedFd> {
    let found = sys::open_pinned(path).and_then(|fd| fd.ok_or_else(|| io::ErrorKind::NotFound.into()));
    found.step(|| format!("open {}", path.display()))
}

pub(crate) fn make(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).step(|| format!("make {}", folder.display()))
}

pub(crate) fn remove(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.step(|| format!("remove {}", folder.display())),
    }
}

/// Empty if the folder does not exist.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        result => result.step(|| format!("list {}", folder.display())),
    }
}
