//! A file as redb sees it, with every write kept in memory.
//!
//! redb repairs and marks a file as it opens it. Through this, a store is read and judged first, so one that is
//! refused stays as it was, byte for byte.

use std::{fs::File, io, os::unix::fs::FileExt};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

#[derive(Debug)]
pub(super) struct Overlay {
    file: File,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    length: u64,
    /// How much of the file has never been cut off.
    kept: u64,
    /// By offset, the oldest first. A repair makes only a few.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub(super) fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self { file, changes: Mutex::new(Changes { length, kept: length, writes: Vec::new() }) })
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes.lock();
        let (stored, beyond) = out.split_at_mut(out.len().min(changes.kept.saturating_sub(offset) as usize));
        self.file.read_exact_at(stored, offset)?;
        beyond.fill(0);
        for (at, written) in &changes.writes {
            let from = written.iter().skip(offset.saturating_sub(*at) as usize);
            out.iter_mut().skip(at.saturating_sub(offset) as usize).zip(from).for_each(|(to, from)| *to = *from);
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut changes = self.changes.lock();
        (changes.length, changes.kept) = (length, changes.kept.min(length));
        changes.writes.iter_mut().for_each(|(at, written)| written.truncate(length.saturating_sub(*at) as usize));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.changes.lock().writes.push((offset, data.into()));
        Ok(())
    }
}
