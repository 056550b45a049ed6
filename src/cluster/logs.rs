//! Reads the components' logs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use super::component::Component;
use super::layout::Layout;
use super::topology::Host;

const ENDING_LINES: usize = 8;

/// The last lines of a log, indented for an error message.
pub(crate) fn ending(path: &Path) -> String {
    let bytes = std::fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
    lines[lines.len().saturating_sub(ENDING_LINES)..].join("\n")
}

struct Source {
    prefix: String,
    file: BufReader<File>,
    /// A line that its writer has not finished yet.
    line: Vec<u8>,
}

impl Source {
    fn copy_whole_lines(&mut self, out: &mut impl Write) -> io::Result<()> {
        while self.file.read_until(b'\n', &mut self.line)? > 0 && self.line.ends_with(b"\n") {
            out.write_all(self.prefix.as_bytes())?;
            out.write_all(&self.line)?;
            self.line.clear();
        }
        Ok(())
    }
}

/// With several hosts, each line starts with its host's name.
pub(super) async fn print(layout: &Layout, hosts: &[Host], component: Component, follow: bool) -> anyhow::Result<()> {
    let open = |&host| {
        let file = File::open(layout.log(host, component))
            .with_context(|| format!("cannot read the log of {component} on {host}"))?;
        let prefix = if hosts.len() > 1 { format!("{host} ") } else { String::new() };
        Ok(Source { prefix, file: BufReader::new(file), line: Vec::new() })
    };
    let mut sources = hosts.iter().map(open).collect::<anyhow::Result<Vec<_>>>()?;
    loop {
        match sources.iter_mut().try_for_each(|source| source.copy_whole_lines(&mut io::stdout())) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            copied => copied?,
        }
        if !follow || !layout.root.exists() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
