//! The storage suite. What is in [`suite`] runs on both stores.

#[path = "../../../tests/api/etcd.rs"]
mod etcd;
mod full_disk;
#[path = "../../../tests/api/port.rs"]
mod port;
mod shared;
mod suite;

use std::fs;

use clap::Parser;
use serde_json::json;
use tempfile::TempDir;

use self::etcd::Etcd;
use super::{encryption::tests::configuration, *};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// Where a store is kept.
pub(crate) struct Place {
    folder: TempDir,
    etcd: Option<Etcd>,
}

impl Place {
    pub(crate) fn file() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), etcd: None }
    }

    fn etcd() -> Self {
        Self { etcd: Some(Etcd::start()), ..Self::file() }
    }

    fn options(&self, providers: &[(&str, u8)]) -> Options {
        let mut words = vec![String::new()];
        words.push(match &self.etcd {
            Some(etcd) => format!("--etcd-servers={}", etcd.url),
            None => format!("--data-dir={}", self.folder.path().display()),
        });
        if !providers.is_empty() {
            let file = self.folder.path().join("encryption.json");
            fs::write(&file, configuration(providers)).unwrap();
            words.push(format!("--encryption-provider-config={}", file.display()));
        }
        Arguments::parse_from(words).options
    }

    pub(crate) async fn open(&self) -> Store {
        self.open_with(&[]).await.unwrap()
    }

    /// As a server starts.
    async fn open_with(&self, providers: &[(&str, u8)]) -> Result<Store, String> {
        let (store, stale) = Store::open(&self.options(providers)).await.map_err(|error| format!("{error:#}"))?;
        crate::housekeeping::encrypt_anew(&store, stale).await.unwrap();
        Ok(store)
    }

    async fn etcd_client(&self) -> etcd_client::Client {
        etcd_client::Client::connect([&self.etcd.as_ref().unwrap().url], None).await.unwrap()
    }

    /// What somebody who has the disk, or etcd's keys, can read.
    async fn raw(&self) -> String {
        if self.etcd.is_none() {
            return fs::read(self.folder.path().join("store.redb")).unwrap().escape_ascii().to_string();
        }
        let everything = etcd_client::GetOptions::new().with_prefix();
        let found = self.etcd_client().await.get("/", Some(everything)).await.unwrap();
        found.kvs().iter().map(|entry| format!("{}@{}", entry.value().escape_ascii(), entry.mod_revision())).collect()
    }
}

fn body(text: &str) -> Value {
    json!({"metadata": {}, "text": text})
}

async fn create(store: &Store, name: &str) -> Result<Arc<Object>, WriteError> {
    store.write("secrets", Key::new("ns", name), Mutation::Create(body("sesame"))).await
}

async fn update(store: &Store, object: &Object, text: &str) -> Result<Arc<Object>, WriteError> {
    store.write("secrets", object.key.clone(), Mutation::Update(object.revision, body(text))).await
}

async fn delete(store: &Store, object: &Object) -> Result<Arc<Object>, WriteError> {
    store.write("secrets", object.key.clone(), Mutation::Delete(object.revision, body("last"))).await
}

fn names(store: &Store) -> Vec<String> {
    store.snapshot("secrets").iter("").map(|object| object.key.name().to_owned()).collect()
}
