//! Builds a container image from files of this machine.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use serde_json::json;
use tar::{Builder, EntryType, Header};

pub(crate) struct Image<'a> {
    pub(crate) name: &'a str,
    /// Each with its path in the image.
    pub(crate) files: Vec<(PathBuf, PathBuf)>,
    pub(crate) command: &'a [&'a str],
}

impl<'a> Image<'a> {
    /// An image of one static program, which lies where `command` starts.
    pub(crate) fn of_program(name: &'a str, program: &Path, command: &'a [&'a str]) -> Self {
        Self {
            name,
            files: command.first().map(|inside| (program.into(), inside.into())).into_iter().collect(),
            command,
        }
    }

    /// In the format of `docker save`.
    pub(crate) fn write(&self, out: impl Write) -> io::Result<()> {
        let mut layer = Builder::new(Vec::new());
        for (source, inside) in &self.files {
            append(&mut layer, inside.strip_prefix("/").unwrap_or(inside), &std::fs::read(source)?)?;
        }
        let layer = layer.into_inner()?;
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let configuration = json!({
            "architecture": architecture,
            "os": "linux",
            "config": {"Entrypoint": self.command},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(digest(&SHA256, &layer)))]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"]}]);

        let mut archive = Builder::new(out);
        append(&mut archive, "layer.tar", &layer)?;
        append(&mut archive, "config.json", configuration.to_string().as_bytes())?;
        append(&mut archive, "manifest.json", manifest.to_string().as_bytes())?;
        archive.finish()
    }
}

fn append(archive: &mut Builder<impl Write>, path: impl AsRef<Path>, content: &[u8]) -> io::Result<()> {
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::Regular);
    header.set_size(content.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, path, content)
}
