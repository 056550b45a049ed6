//! Reads a log file in pieces, and goes on into the next file after a rotation. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::format::{Printer, Record};

const PIECE_BYTES: usize = 64 << 10;
/// Runtimes split lines at 16 KiB unless told otherwise.
const MAX_RECORD_BYTES: usize = 16 << 20;
/// Enough of a record to hold its tags.
const HEAD_BYTES: usize = 64;

pub(super) struct Reader {
    /// The name of the file that the runtime writes to.
    log: PathBuf,
    /// The file being read, which may since have been renamed or removed.
    file: File,
    /// A record whose end has not been written yet.
    pending: Vec<u8>,
    pub(super) printer: Printer,
}

impl Reader {
    pub(super) fn open(log: &Path, tail_lines: Option<u64>, printer: Printer) -> io::Result<Self> {
        // In the middle of a rotation, the newest file has its new name and no successor.
        let mut file = File::open(log).or_else(|error| generations(log)?.last().ok_or(error).and_then(File::open))?;
        if let Some(lines) = tail_lines {
            file.seek(SeekFrom::Start(start_of_tail(&file, lines)?))?;
        }
        Ok(Self { log: log.into(), file, pending: Vec::new(), printer })
    }

    /// The next piece of output. It is empty only at the present end of the file, or when the printer is done.
    pub(super) fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        while output.is_empty() && !self.printer.is_done() {
            let searched = self.pending.len();
            if (&self.file).take(PIECE_BYTES as u64).read_to_end(&mut self.pending)? == 0 {
                break;
            }
            if let Some(end) = self.pending[searched..].iter().rposition(|byte| *byte == b'\n') {
                let end = searched + end;
                let records = self.pending[..end].split(|byte| *byte == b'\n');
                records.for_each(|record| self.printer.print(record, &mut output));
                self.pending.drain(..=end);
            } else if self.pending.len() > MAX_RECORD_BYTES {
                return Err(io::Error::new(ErrorKind::InvalidData, "a log record is longer than 16 MiB"));
            }
        }
        Ok(output)
    }

    /// The file that was started after this one, if there is one yet.
    pub(super) fn successor(&self) -> io::Result<Option<File>> {
        let own = self.file.metadata()?.ino();
        let is_own = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.ino() == own);
        if is_own(&self.log) {
            return Ok(None);
        }
        let files = generations(&self.log)?;
        // A reader so slow that its own file has been removed goes on with the oldest that is left.
        let next = files.iter().rposition(is_own).map_or(0, |position| position + 1);
        let opened = files.get(next).and_then(|path| File::open(path).ok());
        // A rotation since the listing would make that the wrong file. The caller asks again.
        Ok(opened.filter(|_| generations(&self.log).is_ok_and(|now| now == files)))
    }

    pub(super) fn go_on_with(&mut self, successor: File) {
        self.file = successor;
        self.pending.clear();
    }
}

/// The rotated files from the oldest to the newest, then the log itself.
fn generations(log: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(log.parent().unwrap_or(log)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let is_generation = |path: &PathBuf| path == log || path.with_extension("") == log;
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_generation).collect();
    files.sort_by_cached_key(|path| (path == log, path.clone()));
    Ok(files)
}

/// The offset of the last `lines` lines. The pieces of a long line count as one.
fn start_of_tail(file: &File, lines: u64) -> io::Result<u64> {
    let mut piece = vec![0; PIECE_BYTES];
    let (mut unread, mut found) = (file.metadata()?.len(), 0);
    // The offset just after the record whose start is being looked for.
    let mut record_end = None;
    let mut is_too_early = |start: u64, end: u64| {
        let mut head = [0; HEAD_BYTES];
        let length = file.read_at(&mut head, start)?.min((end - start - 1) as usize);
        // The last record begins a line even if it is partial.
        found += u64::from(found == 0 || Record::parse(&head[..length]).is_some_and(|record| !record.is_partial));
        io::Result::Ok(found > lines)
    };
    while unread > 0 {
        let piece = &mut piece[..unread.min(PIECE_BYTES as u64) as usize];
        unread -= piece.len() as u64;
        file.read_exact_at(piece, unread)?;
        for (index, _) in piece.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            let start = unread + index as u64 + 1;
            match record_end.replace(start) {
                Some(end) if is_too_early(start, end)? => return Ok(end),
                _ => {}
            }
        }
    }
    match record_end {
        Some(end) if is_too_early(0, end)? => Ok(end),
        _ => Ok(0),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn record(tag: &str, text: &str) -> String {
        format!("2026-01-01T00:00:00Z stdout {tag} {text}\n")
    }

    fn drain(reader: &mut Reader) -> String {
        let pieces = std::iter::from_fn(|| Some(reader.read().unwrap()).filter(|piece| !piece.is_empty()));
        String::from_utf8(pieces.flatten().collect()).unwrap()
    }

    #[test]
    fn a_tail_is_the_last_lines_however_they_were_split() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let log = folder.path().join("0.log");
        for _ in 0..30 {
            let (mut records, mut lines) = (String::new(), Vec::new());
            for number in 0..random.usize(..8) {
                let pieces = vec!["x".repeat(random.usize(..20_000)); random.usize(..3)];
                records.extend(pieces.iter().map(|piece| record("P", piece)).chain([record("F", &number.to_string())]));
                lines.push(format!("{}{number}\n", pieces.concat()));
            }
            fs::write(&log, records + ["", "2026-01-01T00:00:00Z stdout F unfini"][random.usize(..2)]).unwrap();
            let wanted = random.usize(..10);
            let mut reader = Reader::open(&log, Some(wanted as u64), Printer::default()).unwrap();
            assert!(drain(&mut reader) == lines[lines.len().saturating_sub(wanted)..].concat());
        }
    }

    #[test]
    fn a_slow_follower_gets_every_line_once_through_several_rotations() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("0.log");
        let mut writer = File::create(&log).unwrap();
        let mut reader = Reader::open(&log, None, Printer::default()).unwrap();
        for generation in ["1", "2", "3"] {
            fs::rename(&log, log.with_added_extension(generation)).unwrap();
            // The runtime goes on writing to the renamed file until it reopens the log.
            writer.write_all(record("F", generation).as_bytes()).unwrap();
            writer = File::create(&log).unwrap();
        }
        writer.write_all(record("F", "4").as_bytes()).unwrap();
        fs::write(folder.path().join("1.log"), record("F", "another run")).unwrap();

        let mut seen = drain(&mut reader);
        while let Some(successor) = reader.successor().unwrap() {
            reader.go_on_with(successor);
            seen += &drain(&mut reader);
        }
        assert_eq!(seen, "1\n2\n3\n4\n");
    }

    #[test]
    fn fuzz_cri_logs() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let read = |tail, printer| {
            let mut reader = Reader::open(log.path(), tail, printer).unwrap();
            Vec::from_iter(std::iter::from_fn(|| Some(reader.read().unwrap()).filter(|it| !it.is_empty())).flatten())
        };
        let sample = [record("P", "a"), record("F", "b c"), record("F:x", ""), record("F", "d")].concat();
        keelson_fuzz::fuzz(&[sample.into_bytes()], |records| {
            log.as_file().write_all_at(records, 0).and_then(|()| log.as_file().set_len(records.len() as u64)).unwrap();
            let whole = read(None, Printer::default());
            assert!(whole.ends_with(&read(Some(2), Printer::default())));
            assert_eq!(read(None, Printer { bytes_left: Some(3), ..Printer::default() }), whole[..whole.len().min(3)]);
            let since = "2026-01-01T00:00:00Z".parse().ok();
            read(None, Printer { timestamps: true, since, ..Printer::default() }).len() > 64
        });
    }

    #[test]
    fn cost_is_linear_in_a_record_and_in_their_number() {
        for (what, text) in [("one record", "x".repeat(64)), ("many", record("F", &"x".repeat(32)))] {
            let log = |size| {
                let log = tempfile::NamedTempFile::new().unwrap();
                fs::write(&log, record("F", &text.repeat(size))).unwrap();
                log
            };
            keelson_fuzz::assert_linear(what, 4000, log, |log| {
                drain(&mut Reader::open(log.path(), None, Printer::default()).unwrap())
            });
        }
    }
}
