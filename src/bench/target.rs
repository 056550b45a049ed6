//! The clusters that a run measures.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, ensure};
use tokio::process::Command;

/// A cluster that is started afresh for each visit, by a program that has Keelson's verbs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Managed {
    pub(super) label: String,
    /// Keelson itself, unless given.
    program: Option<PathBuf>,
    pub(super) up_options: Vec<String>,
}

/// A cluster that is up already, and someone's own.
#[derive(Clone, Debug)]
pub(super) struct Existing {
    pub(super) label: String,
    pub(super) kubeconfig: PathBuf,
}

#[derive(Clone, Debug)]
pub(super) enum Target {
    Managed(Managed),
    Existing(Existing),
}

impl Target {
    pub(super) fn label(&self) -> &str {
        match self {
            Self::Managed(Managed { label, .. }) | Self::Existing(Existing { label, .. }) => label,
        }
    }
}

impl FromStr for Managed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (label, line) = text.split_once('=').unwrap_or((text, ""));
        if label.is_empty() || label.starts_with('-') || label.contains(':') {
            return Err("start with a label that has no colon, as in 'fast=--runtime crun'");
        }
        let mut up_options = shlex::split(line).ok_or("a quotation mark is not closed")?;
        let has_program = up_options.first().is_some_and(|word| !word.starts_with('-'));
        Ok(Self { label: label.into(), program: has_program.then(|| up_options.remove(0).into()), up_options })
    }
}

impl FromStr for Existing {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (label, path) = text.split_once('=').unwrap_or(("cluster", text));
        Ok(Self { label: label.into(), kubeconfig: path.into() })
    }
}

impl Managed {
    pub(super) fn keelson(label: &str, up_options: &[&str]) -> Self {
        Self { label: label.into(), program: None, up_options: up_options.iter().map(|word| (*word).into()).collect() }
    }

    /// Runs one verb, and returns what it printed.
    pub(super) async fn run(&self, words: &[impl AsRef<OsStr>]) -> anyhow::Result<String> {
        let program = self.program.clone().map_or_else(std::env::current_exe, Ok)?;
        let mut command = Command::new(&program);
        // A name of its own keeps the user's cluster out of it; a group of its own lets it finish after a Ctrl-C.
        command.args(words).env("KEELSON_CLUSTER", "bench").process_group(0).stdin(std::process::Stdio::null());
        let output = command.output().await.with_context(|| format!("cannot run {}", program.display()))?;
        let verb = words.first().map(|verb| verb.as_ref().to_string_lossy()).unwrap_or_default();
        ensure!(output.status.success(), "`{verb}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    pub(super) async fn up(&self) -> anyhow::Result<()> {
        let one_node =
            ["--nodes", "1"].into_iter().filter(|_| !self.up_options.iter().any(|word| word.starts_with("--nodes")));
        self.run(&Vec::from_iter(["up"].into_iter().chain(one_node).chain(self.up_options.iter().map(String::as_str))))
            .await
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_a_label_then_perhaps_a_program_then_options() {
        assert_eq!("plain".parse(), Ok(Managed::keelson("plain", &[])));
        assert_eq!(
            "x=--kubelet '/a b' --arg=a=b".parse(),
            Ok(Managed::keelson("x", &["--kubelet", "/a b", "--arg=a=b"]))
        );
        assert_eq!(
            "x=./other --y".parse(),
            Ok(Managed { program: Some("./other".into()), ..Managed::keelson("x", &["--y"]) })
        );
        for text in ["--proxy-mode=ebpf", "=x", "a:b", "x='open"] {
            assert!(text.parse::<Managed>().is_err(), "{text}");
        }
    }
}
