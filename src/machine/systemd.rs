//! The units of a machine: one instance of `keelson@.service` for each component, under `keelson.target`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

use super::record::Record;

const TARGET: &str = "keelson.target";
const UNITS: [(&str, &str); 2] = [
    (TARGET, include_str!("../../packaging/systemd/keelson.target")),
    ("keelson@.service", include_str!("../../packaging/systemd/keelson@.service")),
];
const LOCAL_UNITS: &str = "/etc/systemd/system";
const PACKAGED_UNITS: &str = "/usr/lib/systemd/system";
const PACKAGED_PROGRAM: &str = "/usr/bin/keelson";

pub(super) fn is_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

pub(super) fn start(record: &Record) -> anyhow::Result<()> {
    for (name, text) in UNITS {
        // A copy would hide the unit that the next package brings.
        if record.program != Path::new(PACKAGED_PROGRAM) || !Path::new(PACKAGED_UNITS).join(name).exists() {
            let path = Path::new(LOCAL_UNITS).join(name);
            fs::write(&path, for_program(text, &record.program)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    systemctl(&["daemon-reload"], &[])?;
    systemctl(&["enable", "--now"], &names(record))
}

pub(super) fn remove(record: &Record) -> anyhow::Result<()> {
    let is_installed = |folder| UNITS.iter().all(|(name, _)| Path::new(folder).join(name).exists());
    if is_installed(LOCAL_UNITS) || is_installed(PACKAGED_UNITS) {
        systemctl(&["disable", "--now"], &names(record))?;
    }
    for (name, _) in UNITS {
        super::reset::remove(&Path::new(LOCAL_UNITS).join(name))?;
    }
    systemctl(&["daemon-reload"], &[])
}

pub(super) fn log_ending() -> String {
    let output = Command::new("journalctl").args(["--no-pager", "--lines=20", "--unit=keelson@*"]).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim_end().into()).unwrap_or_default()
}

fn names(record: &Record) -> Vec<String> {
    record.components().iter().map(|component| format!("keelson@{component}.service")).chain([TARGET.into()]).collect()
}

fn for_program(unit: &str, program: &Path) -> anyhow::Result<String> {
    let is_plain = |path: &&str| !path.contains(|letter: char| letter.is_control() || "\"'\\$".contains(letter));
    let path = program.to_str().filter(is_plain);
    let path = path.with_context(|| format!("systemd cannot run {program:?}; move the program to /usr/local/bin"))?;
    Ok(unit.replace(PACKAGED_PROGRAM, &format!("\"{}\"", path.replace('%', "%%"))))
}

fn systemctl(words: &[&str], units: &[String]) -> anyhow::Result<()> {
    let output = Command::new("systemctl").args(words).args(units).output().context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", words.join(" "), complaint.trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_path_stays_one_word_of_the_unit() {
        let unit = for_program(UNITS[1].1, "/opt/my 100%/keelson".as_ref()).unwrap();
        assert!(unit.contains("\nExecStart=\"/opt/my 100%%/keelson\" run %i\n"), "{unit}");
        assert!(for_program(UNITS[1].1, "/a\nUser=x".as_ref()).is_err());
    }
}
