//! The CRI log format: one record a line, `TIME STREAM TAGS TEXT`. The tag `P` marks a piece of a longer line.

use jiff::Timestamp;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Record<'a> {
    time: &'a [u8],
    stream: &'a [u8],
    pub(super) is_partial: bool,
    text: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes a record without its newline, or any prefix of it that reaches the text.
    pub(super) fn parse(record: &'a [u8]) -> Option<Self> {
        let mut fields = record.splitn(4, |byte| *byte == b' ');
        let (time, stream, tags) = (fields.next()?, fields.next()?, fields.next()?);
        let is_partial = tags.split(|byte| *byte == b':').next() == Some(b"P");
        let text = fields.next().unwrap_or_default();
        matches!(stream, b"stdout" | b"stderr").then_some(Self { time, stream, is_partial, text })
    }

    fn time(&self) -> Option<Timestamp> {
        str::from_utf8(self.time).ok()?.parse().ok()
    }
}

/// Turns records into what the client asked to see.
#[derive(Clone, Debug, Default)]
pub(super) struct Printer {
    pub(super) timestamps: bool,
    pub(super) since: Option<Timestamp>,
    /// `stdout` or `stderr`.
    pub(super) only_stream: Option<&'static str>,
    pub(super) bytes_left: Option<usize>,
    pub(super) is_mid_line: bool,
}

impl Printer {
    /// A damaged record is skipped.
    pub(super) fn print(&mut self, record: &[u8], output: &mut Vec<u8>) {
        let Some(record) = Record::parse(record) else { return };
        let is_too_old = self.since.is_some() && record.time() < self.since;
        if is_too_old || self.only_stream.is_some_and(|stream| stream.as_bytes() != record.stream) {
            return;
        }
        let start = output.len();
        if self.timestamps && !self.is_mid_line {
            output.extend(format!("{:.9} ", record.time().unwrap_or_default()).bytes());
        }
        output.extend(record.text);
        output.extend((!record.is_partial).then_some(b'\n'));
        self.is_mid_line = record.is_partial;
        if let Some(left) = &mut self.bytes_left {
            output.truncate(start.saturating_add(*left));
            *left -= output.len() - start;
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.bytes_left == Some(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_option_shapes_the_output() {
        let log = "2026-01-01T01:00:01+01:00 stdout P a\n2026-01-01T00:00:02Z stdout F b c\ndamaged\n\
                   2026-01-01T00:00:03.5Z stderr F \n2026-01-01T00:00:04Z stdout F d";
        let stamped =
            "2026-01-01T00:00:01.000000000Z ab c\n2026-01-01T00:00:03.500000000Z \n2026-01-01T00:00:04.000000000Z d\n";
        for (mut printer, expected) in [
            (Printer::default(), "ab c\n\nd\n"),
            (Printer { timestamps: true, ..Default::default() }, stamped),
            (Printer { since: "2026-01-01T00:00:04Z".parse().ok(), ..Default::default() }, "d\n"),
            (Printer { only_stream: Some("stderr"), ..Default::default() }, "\n"),
            (Printer { bytes_left: Some(3), ..Default::default() }, "ab "),
        ] {
            let mut output = Vec::new();
            log.lines().for_each(|record| printer.print(record.as_bytes(), &mut output));
            assert_eq!(String::from_utf8(output).unwrap(), expected);
        }
    }
}
