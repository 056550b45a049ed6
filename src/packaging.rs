//! What goes into a package beside the program: shell completions, and an image of the proxy.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::CommandFactory;

use crate::arguments::Arguments;
use crate::image::Image;

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  source <(keelson completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Write an image that runs this program's service proxy, in the format of `docker save`
    #[command(after_help = "Example:\n  keelson proxy-image proxy.tar && sudo ctr -n k8s.io images import proxy.tar")]
    ProxyImage {
        archive: PathBuf,
        /// The image's name
        #[arg(long, value_name = "NAME", default_value = concat!("localhost/keelson/proxy:", env!("CARGO_PKG_VERSION")))]
        tag: String,
    },
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Completions { shell } => {
                // The generator panics if a write fails, as it does into `head`.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "keelson", &mut script);
                std::io::stdout().write_all(&script).context("cannot write the completions")
            }
            Self::ProxyImage { archive, tag } => {
                let program = std::env::current_exe().context("cannot find this program's file")?;
                let mut image = Image::of_program(&tag, &program, &["/usr/bin/keelson", "proxy"]);
                image.files.extend(libraries(&program)?.into_iter().map(|library| (library.clone(), library)));
                let written = File::create(&archive).and_then(|file| image.write(file));
                written.with_context(|| format!("cannot write {}", archive.display()))
            }
        }
    }
}

/// The loader and the shared libraries, under the paths by which they are looked for.
fn libraries(program: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let listing = std::process::Command::new("ldd").arg(program).output().context("cannot run ldd")?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}
