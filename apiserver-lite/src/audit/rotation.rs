//! A file that is set aside when it is full, under upstream's names: `audit.log` becomes
//! `audit-2026-01-02T15-04-05.000.log`.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::Offset};

const STAMP: &str = "%Y-%m-%dT%H-%M-%S%.3f";

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) bytes: u64,
    /// These two are for the files that have been set aside.
    pub(super) files: Option<usize>,
    pub(super) age: Option<Duration>,
    pub(super) compress: bool,
}

pub(super) struct Rotating {
    names: Names,
    limits: Limits,
    file: File,
    last_rotation: Timestamp,
    /// Compressing takes seconds, for which requests must not wait.
    tidying: Option<JoinHandle<()>>,
}

impl Rotating {
    pub(super) fn open(path: &Path, limits: Limits) -> io::Result<Self> {
        let names = Names(std::path::absolute(path)?);
        fs::create_dir_all(names.folder())?;
        let mut rotating =
            Self { file: open(path)?, names, limits, last_rotation: Timestamp::UNIX_EPOCH, tidying: None };
        rotating.tidy();
        Ok(rotating)
    }

    /// A line is written whole or not at all, and never split between two files.
    pub(super) fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let mut size = self.file.metadata()?.len();
        if size > 0 && size + line.len() as u64 > self.limits.bytes {
            self.rotate()?;
            size = 0;
        }
        self.file.write_all(line).inspect_err(|_| drop(self.file.set_len(size)))
    }

    fn rotate(&mut self) -> io::Result<()> {
        // Two files must not get one name, whatever the clock does.
        self.last_rotation = Timestamp::now().max(self.last_rotation + SignedDuration::from_millis(1));
        match fs::rename(&self.names.0, self.names.set_aside(self.last_rotation)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.file = open(&self.names.0)?,
        }
        self.tidy();
        Ok(())
    }

    fn tidy(&mut self) {
        let (names, limits, earlier) = (self.names.clone(), self.limits, self.tidying.take());
        let work = move || {
            let _ = earlier.map(JoinHandle::join);
            if let Err(error) = tidy(&names, limits, Timestamp::now()) {
                tracing::warn!(folder = %names.folder().display(), %error, "cannot tidy the old audit logs");
            }
        };
        self.tidying = thread::Builder::new().name("audit-tidy".into()).spawn(work).ok();
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

fn tidy(names: &Names, limits: Limits, now: Timestamp) -> io::Result<()> {
    let paths = fs::read_dir(names.folder())?.flatten().map(|entry| entry.path());
    let mut old: Vec<_> = paths.filter_map(|path| Some((names.time_of(&path)?, path))).collect();
    old.sort_by(|a, b| b.cmp(a));
    // A compression that was cut short has left both files, and is done again.
    old.retain(|(time, path)| *path == names.set_aside(*time) || !names.set_aside(*time).exists());
    for (index, (time, path)) in old.iter().enumerate() {
        let age = Duration::try_from(now.duration_since(*time)).unwrap_or_default();
        if limits.files.is_some_and(|most| index >= most) || limits.age.is_some_and(|most| age > most) {
            fs::remove_file(path)?;
        } else if limits.compress && *path == names.set_aside(*time) {
            compress(path)?;
        }
    }
    Ok(())
}

fn compress(path: &Path) -> io::Result<()> {
    let packed = open(&path.with_added_extension("gz"))?;
    packed.set_len(0)?;
    let mut encoder = GzEncoder::new(packed, Compression::default());
    io::copy(&mut File::open(path)?, &mut encoder)?;
    encoder.finish()?.sync_all()?;
    fs::remove_file(path)
}

/// The absolute path of the current file, from which the others' follow.
#[derive(Clone)]
struct Names(PathBuf);

impl Names {
    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// What stands before and after the time.
    fn ends(&self) -> (String, String) {
        let extension = self.0.extension().map(|extension| format!(".{}", extension.display()));
        (format!("{}-", self.0.file_stem().unwrap_or_default().display()), extension.unwrap_or_default())
    }

    fn set_aside(&self, time: Timestamp) -> PathBuf {
        let (before, after) = self.ends();
        self.0.with_file_name(format!("{before}{}{after}", time.strftime(STAMP)))
    }

    /// `None` for a file that is not one of the old logs.
    fn time_of(&self, path: &Path) -> Option<Timestamp> {
        let ((before, after), name) = (self.ends(), path.file_name()?.to_str()?);
        let stamp = name.strip_suffix(".gz").unwrap_or(name).strip_prefix(&before)?.strip_suffix(&after)?;
        Offset::UTC.to_timestamp(DateTime::strptime(STAMP, stamp).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_the_newest_old_logs_are_kept_and_other_files_are_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["audit-2001-01-01T00-00-00.000.log", "audit-notes.log"] {
            fs::write(folder.path().join(name), name).unwrap();
        }
        let contents = |log: &mut Rotating| {
            log.tidying.take().unwrap().join().unwrap();
            let mut paths: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
            paths.sort();
            let read = |path: PathBuf| {
                let mut text = String::new();
                let unpacked = flate2::read::GzDecoder::new(File::open(&path).unwrap()).read_to_string(&mut text);
                unpacked.map_or_else(|_| fs::read_to_string(path).unwrap(), |_| format!("packed {text}"))
            };
            paths.into_iter().map(read).collect::<Vec<_>>()
        };
        let limits = Limits { bytes: 4, files: Some(2), age: Some(Duration::from_hours(24)), compress: true };
        let mut log = Rotating::open(&folder.path().join("audit.log"), limits).unwrap();
        assert_eq!(contents(&mut log), ["audit-notes.log", ""]);
        ["1\n", "2\n", "3\n", "4\n", "too long\n", "6\n"].iter().for_each(|line| log.append(line.as_bytes()).unwrap());
        assert_eq!(contents(&mut log), ["packed 3\n4\n", "packed too long\n", "audit-notes.log", "6\n"]);
    }
}
