//! Backups: the whole store at one revision, in a file that restores to either kind of store.
//!
//! The file is gzip, whose checksum covers it, around lines of JSON: a [`Header`], and an [`Entry`] for each object.
//! What is encrypted in the store is encrypted in the backup.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http::StatusCode;
use jiff::Timestamp;
use keelson_resources::{Access, User};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use crate::store::Options as Destination;
use crate::{
    http::response::{self, Response},
    limits,
    server::Server,
    status::{Result, Status},
    store::{self, Contents, Encryption, Key, Object, Revision},
};

/// Where an API server hands out a backup.
pub const PATH: &str = "/keelson/backup";
const KIND: &str = "KeelsonBackup";
const FORMAT: u64 = 1;
/// Room for the largest object in base64, and for what the server adds to it.
const MAX_LINE: u64 = 4 * limits::BODY_BYTES as u64;
/// More revisions than a cluster makes between a backup and its loss.
const REVISION_LEAP: Revision = 1_000_000_000;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    kind: String,
    format: u64,
    pub taken: Timestamp,
    pub revision: u64,
    pub objects: usize,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    resource: Arc<str>,
    key: String,
    revision: Revision,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    object: Option<Box<RawValue>>,
    /// In place of `object`, and in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encrypted: Option<String>,
}

/// A backup shows everything, so it takes the right to list everything as well as the right to its path.
pub(crate) async fn serve(server: &Server, user: &User) -> Result<Response> {
    let everything = Access { verb: "list", group: "*", resource: "*", ..Access::default() };
    server.authorizer.require(&server.store, user, &everything).await?;
    let (contents, encryption) = (server.store.contents(), server.store.encryption());
    let file = tokio::task::spawn_blocking(move || write(&contents, &encryption)).await.map_err(Status::internal)?;
    Ok(response::bytes(StatusCode::OK, "application/gzip", file.map_err(Status::internal)?))
}

pub(crate) fn write(contents: &Contents, encryption: &Encryption) -> anyhow::Result<Vec<u8>> {
    fn line(file: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        file.write_all(&line)
    }
    let mut file = GzEncoder::new(Vec::new(), Compression::fast());
    let (revision, objects) = (contents.revision, contents.objects.len());
    line(&mut file, &Header { kind: KIND.into(), format: FORMAT, taken: Timestamp::now(), revision, objects })?;
    for (resource, object) in &contents.objects {
        let stored = encryption.seal(resource, &object.key, &object.json)?;
        let encrypted = store::is_sealed(&stored).then(|| BASE64_STANDARD.encode(&stored));
        let entry = Entry {
            resource: Arc::clone(resource),
            key: object.key.as_str().into(),
            revision: object.revision,
            object: encrypted.is_none().then(|| serde_json::from_slice(&stored)).transpose()?,
            encrypted,
        };
        line(&mut file, &entry)?;
    }
    Ok(file.finish()?)
}

/// Checks that a backup is whole. This needs no encryption keys.
pub fn verify(file: impl Read) -> anyhow::Result<Header> {
    read(file, |_| Ok(()))
}

/// Makes a store of a backup. Nothing is written until all of the backup has been read and decrypted.
pub async fn restore(file: impl Read, destination: &Destination, replace: bool) -> anyhow::Result<Header> {
    let (encryption, mut objects) = (destination.encryption()?, Vec::new());
    let header = read(file, |entry| {
        let key = Key::from_encoded(&entry.key);
        let json = match (entry.object, entry.encrypted) {
            (Some(object), None) => object.get().as_bytes().to_vec(),
            (None, Some(text)) => encryption.open(&entry.resource, &key, &BASE64_STANDARD.decode(text)?)?.json.into(),
            _ => bail!("the entry for {} {} holds no object", entry.resource, entry.key),
        };
        objects.push((entry.resource, Arc::new(Object::new(key, entry.revision, json.into()))));
        Ok(())
    })?;
    let contents = Contents { revision: first_revision(header.revision, Timestamp::now()), objects };
    store::restore(destination, encryption, &contents, replace).await?;
    Ok(header)
}

/// Clients have seen revisions after the backup's, and perhaps those of an earlier restore of it. Starting beyond
/// them all tells each client that its version has expired, so it lists again.
fn first_revision(backup: Revision, now: Timestamp) -> Revision {
    backup.saturating_add(REVISION_LEAP).max(now.as_microsecond().try_into().unwrap_or(0))
}

fn read(file: impl Read, mut take: impl FnMut(Entry) -> anyhow::Result<()>) -> anyhow::Result<Header> {
    const DAMAGED: &str = "the backup is damaged or cut short";
    let mut file = BufReader::new(GzDecoder::new(file));
    let mut next_line = || {
        let mut line = Vec::new();
        (&mut file).take(MAX_LINE).read_until(b'\n', &mut line).map(|_| line)
    };
    let header = next_line().ok().and_then(|line| serde_json::from_slice::<Header>(&line).ok());
    let header = header.filter(|header| header.kind == KIND).context("this is not a Keelson backup")?;
    let format = header.format;
    ensure!(format == FORMAT, "the backup has format {format}, and this release reads only format {FORMAT}");
    for _ in 0..header.objects {
        // The parser's own message could quote a Secret.
        take(serde_json::from_slice(&next_line().context(DAMAGED)?).ok().context(DAMAGED)?)?;
    }
    // Reading to the end is what checks the checksum.
    ensure!(next_line().context(DAMAGED)?.is_empty(), DAMAGED);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_backup_is_refused() {
        let object = Object::new(Key::new("ns", "a"), 2, r#"{"data":"text"}"#.into());
        let contents = Contents { revision: 2, objects: vec![("c".into(), Arc::new(object))] };
        let file = write(&contents, &Encryption::default()).unwrap();
        assert_eq!(verify(file.as_slice()).unwrap().objects, 1);
        for length in 0..file.len() {
            assert!(verify(&file[..length]).is_err(), "cut to {length} bytes");
        }
        let mut flipped = file.clone();
        flipped[file.len() - 5] ^= 1;
        assert!(verify(flipped.as_slice()).is_err());
    }

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused_by_its_number() {
        let file = |format: u64| {
            let header = r#""kind":"KeelsonBackup","taken":"2026-01-01T00:00:00Z","revision":9,"objects":2"#;
            let plain = r#"{"resource":"nodes","key":"/a","revision":8,"object":{}}"#;
            let encrypted = r#"{"resource":"secrets","key":"ns/b","revision":9,"encrypted":"azhz"}"#;
            let mut file = GzEncoder::new(Vec::new(), Compression::fast());
            writeln!(file, "{{\"format\":{format},{header}}}\n{plain}\n{encrypted}").unwrap();
            file.finish().unwrap()
        };
        assert_eq!(verify(file(1).as_slice()).unwrap().revision, 9);
        assert!(verify(file(2).as_slice()).unwrap_err().to_string().contains("has format 2"));
    }
}
