//! `cargo xtask up` and `down`.

use std::path::PathBuf;

use anyhow::Context;

use crate::{packages, shell};

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Handed to the keelson command of the same name, as in --nodes 3 --proxy-mode nftables
    #[arg(allow_hyphen_values = true, trailing_var_arg = true, value_name = "OPTION")]
    words: Vec<String>,
}

impl Options {
    /// The words that choose the cluster, which every later command needs too.
    fn cluster(&self) -> &[String] {
        match self.words.iter().position(|word| word == "--name" || word.starts_with("--name=")) {
            Some(at) => self.words.get(at..at + if self.words[at] == "--name" { 2 } else { 1 }).unwrap_or_default(),
            None => &[],
        }
    }
}

pub(crate) fn up(options: &Options) -> anyhow::Result<()> {
    let keelson = build()?;
    if !shell::is_root() {
        eprintln!("Starting the cluster with sudo: its hosts are namespaces and cgroups.");
    }
    shell::run(shell::as_root(&keelson)?.arg("up").args(&options.words))?;
    shell::run(shell::as_root(&keelson)?.arg("demo").args(options.cluster()))?;
    let chosen: String = options.cluster().iter().map(|word| format!(" {word}")).collect();
    println!("\nThe program is {}. `cargo xtask down{chosen}` removes the cluster.", keelson.display());
    Ok(())
}

pub(crate) fn down(options: &Options) -> anyhow::Result<()> {
    shell::run(shell::as_root(build()?)?.arg("down").args(&options.words))
}

/// Returns the program's path, wherever cargo is set to put it.
pub(crate) fn build() -> anyhow::Result<PathBuf> {
    packages::install(packages::TO_RUN)?;
    let mut built =
        shell::executables(shell::cargo().args(["build", "--release", "--locked", "--package", "keelson"]))?;
    built.remove("keelson").context("cargo built no program")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_demo_goes_to_the_cluster_that_was_named() {
        for (line, expected) in
            [("--nodes 1", ""), ("--name a --nodes 1", "--name a"), ("--offline --name=b", "--name=b"), ("--name", "")]
        {
            assert_eq!(Options { words: line.split(' ').map(String::from).collect() }.cluster().join(" "), expected);
        }
    }
}
