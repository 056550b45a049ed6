//! Which sandbox holds which address.
//!
//! A lease is a symbolic link from the address to its holder. The kernel makes one in a single exclusive step, so
//! concurrent plugins need no lock, and one that is killed leaves either a whole lease or none.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use crate::config::Range;
use crate::veth::Attachment;

/// The folder's name is the version of this format.
const FORMAT: &str = "leases-v1";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("no address is free in {0}")]
    Exhausted(IpNet),
    #[error("{} holds leases in a format that this release does not know; it reads only {FORMAT}", .0.display())]
    UnknownFormat(PathBuf),
    #[error("cannot use the address leases in {}: {cause}", folder.display())]
    Io { folder: PathBuf, cause: io::Error },
}

pub(crate) struct Leases {
    folder: PathBuf,
}

impl Leases {
    pub(crate) fn open(state_dir: &Path) -> Result<Self, Error> {
        let leases = Self { folder: state_dir.join(FORMAT) };
        // Leasing beside them would hand out addresses that are in use.
        let names = fs::read_dir(state_dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        if let Some(other) = names.filter(|name| name != FORMAT).find(|name| name.as_bytes().starts_with(b"leases-v")) {
            return Err(Error::UnknownFormat(state_dir.join(other)));
        }
        fs::create_dir_all(&leases.folder).map_err(|cause| leases.error(cause))?;
        Ok(leases)
    }

    /// Leases the next free address. Addresses go round, so that a new pod does not receive the traffic of one just gone.
    pub(crate) fn take(&self, range: Range, holder: &Attachment) -> Result<IpAddr, Error> {
        let cursor = self.folder.join(format!("last-after-{}", range.gateway()));
        let last = fs::read_to_string(&cursor).ok().and_then(|text| text.parse().ok());
        for address in range.after(last) {
            match symlink(holder.to_string(), self.path(address)) {
                Ok(()) => return fs::write(cursor, address.to_string()).map(|()| address).map_err(|e| self.error(e)),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(self.error(error)),
            }
        }
        Err(Error::Exhausted(range.into()))
    }

    pub(crate) fn held_by(&self, holder: &Attachment) -> Result<Vec<IpAddr>, Error> {
        let holder = PathBuf::from(holder.to_string());
        let entries = fs::read_dir(&self.folder).map_err(|cause| self.error(cause))?;
        let addresses = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(addresses.filter(|address| fs::read_link(self.path(*address)).is_ok_and(|to| to == holder)).collect())
    }

    pub(crate) fn release(&self, addresses: &[IpAddr]) -> Result<(), Error> {
        addresses.iter().try_for_each(|address| match fs::remove_file(self.path(*address)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.error(error)),
            _ => Ok(()),
        })
    }

    fn path(&self, address: IpAddr) -> PathBuf {
        self.folder.join(address.to_string())
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Io { folder: self.folder.clone(), cause }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::config::tests::range;

    fn holder(n: usize) -> Attachment {
        Attachment::new(&format!("sandbox-{n}"), "eth0").unwrap()
    }

    #[test]
    fn concurrent_plugins_never_share_an_address() {
        let folder = tempfile::tempdir().unwrap();
        let take = |n| Leases::open(folder.path()).unwrap().take(range("10.0.0.0/26"), &holder(n)).unwrap();
        let taken: BTreeSet<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..61).map(|n| scope.spawn(move || take(n))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(taken.len(), 61);
        let one_more = Leases::open(folder.path()).unwrap().take(range("10.0.0.0/26"), &holder(61));
        assert_eq!(one_more.unwrap_err().to_string(), "no address is free in 10.0.0.0/26");
    }

    #[test]
    fn a_released_address_is_reused_last() {
        let folder = tempfile::tempdir().unwrap();
        let leases = Leases::open(folder.path()).unwrap();
        let take = |n| leases.take(range("10.0.0.0/29"), &holder(n)).unwrap().to_string();
        assert_eq!(take(0), "10.0.0.2");
        leases.release(&leases.held_by(&holder(0)).unwrap()).unwrap();
        assert_eq!([1, 2, 3, 4, 5].map(take), ["10.0.0.3", "10.0.0.4", "10.0.0.5", "10.0.0.6", "10.0.0.2"]);
    }

    #[test]
    fn a_later_format_is_refused_by_name_and_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("leases-v2")).unwrap();
        assert!(Leases::open(folder.path()).err().unwrap().to_string().contains("leases-v2"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn leases_in_the_first_format_are_honoured() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("leases-v1")).unwrap();
        symlink("sandbox-7/eth0", folder.path().join("leases-v1/10.0.0.2")).unwrap();
        fs::write(folder.path().join("leases-v1/last-after-10.0.0.1"), "torn wri").unwrap();
        let leases = Leases::open(folder.path()).unwrap();
        assert_eq!(leases.held_by(&holder(7)).unwrap(), ["10.0.0.2".parse::<IpAddr>().unwrap()]);
        assert_eq!(leases.take(range("10.0.0.0/24"), &holder(8)).unwrap().to_string(), "10.0.0.3");
    }
}
