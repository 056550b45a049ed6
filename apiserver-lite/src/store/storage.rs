//! Where a single server's objects outlive the process.

use std::{
    error::Error,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Contents, Encryption, Key, Object, Revision, overlay::Overlay};

/// The layout of the tables below. Add a format for any change that an older release would misread.
const PLAIN_FORMAT: u64 = 1;
/// The same tables, in which objects may be encrypted.
const ENCRYPTED_FORMAT: u64 = 2;
/// `format`, and the last `revision` written.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// (collection, key) to (revision, JSON).
const OBJECTS: TableDefinition<(&str, &str), (u64, &[u8])> = TableDefinition::new("objects");
/// Reads are served from memory, so redb needs room only for the upper pages of its trees.
const PAGE_CACHE_BYTES: usize = 1 << 20;
const FILE: &str = "store.redb";

type Cause = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error("cannot {step} {}: {cause}", path.display())]
    Failed { step: &'static str, path: PathBuf, cause: Cause },
    #[error("{} is in store format {found}, and this release reads formats up to {ENCRYPTED_FORMAT}", path.display())]
    UnknownFormat { path: PathBuf, found: u64 },
    #[error("{} is in use by a running API server", .0.display())]
    InUse(PathBuf),
    #[error("{} exists already; --replace discards what it holds", .0.display())]
    Exists(PathBuf),
}

/// What one key holds after a commit.
pub(crate) struct Record {
    pub(crate) collection: Arc<str>,
    pub(crate) key: Key,
    pub(crate) object: Option<Arc<Object>>,
}

pub(crate) trait Storage: Send + 'static {
    /// Writes all the records, in order, or none, and returns once they would survive a loss of power. After an
    /// error either may have happened.
    fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError>;
}

/// Storage in one redb file.
pub(super) struct Redb {
    path: PathBuf,
    /// Absent after a failed commit: redb refuses all work after an I/O error until it is opened again.
    database: Option<Database>,
    encryption: Arc<Encryption>,
    /// Locked, since redb's own lock lapses whenever the file is closed or replaced.
    folder: File,
}

impl Redb {
    /// Writes nothing until all of the store has been read.
    pub(super) fn open(folder: &Path, encryption: Arc<Encryption>) -> Result<(Self, Contents), StorageError> {
        let mut redb = Self::lock(folder, encryption)?;
        let Some((contents, stale)) = redb.inspect()? else {
            let empty = Contents { revision: 1, objects: Vec::new() };
            redb.claim()?;
            redb.commit(empty.revision, &[])?;
            redb.folder.sync_all().map_err(failed("sync", folder))?;
            return Ok((redb, empty));
        };
        redb.claim()?;
        if let Err(error) = redb.rewrite_stale(&contents, stale) {
            tracing::error!(%error, objects = stale, "objects still need their former encryption keys");
        }
        Ok((redb, contents))
    }

    /// Rewrites the file if it holds objects that are not encrypted as they would be now.
    pub(super) fn encrypt_anew(&mut self) -> Result<(), StorageError> {
        self.database = None;
        self.inspect()?.map_or(Ok(()), |(contents, stale)| self.rewrite_stale(&contents, stale))
    }

    fn rewrite_stale(&mut self, contents: &Contents, stale: usize) -> Result<(), StorageError> {
        if stale > 0 {
            self.rewrite(contents)?;
            tracing::info!(objects = stale, "rewrote objects with the first encryption provider");
        }
        Ok(())
    }

    pub(super) fn restore(
        folder: &Path,
        encryption: Arc<Encryption>,
        contents: &Contents,
        replace: bool,
    ) -> Result<(), StorageError> {
        let mut redb = Self::lock(folder, encryption)?;
        if redb.path.exists() {
            if !replace {
                return Err(StorageError::Exists(redb.path));
            }
            redb.claim()?;
        }
        redb.rewrite(contents)
    }

    fn lock(path: &Path, encryption: Arc<Encryption>) -> Result<Self, StorageError> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("create", path))?;
        let folder = File::open(path).map_err(failed("open", path))?;
        match folder.try_lock() {
            Ok(()) => Ok(Self { path: path.join(FILE), database: None, encryption, folder }),
            Err(TryLockError::WouldBlock) => Err(StorageError::InUse(path.join(FILE))),
            Err(TryLockError::Error(error)) => Err(failed("lock", path)(error)),
        }
    }

    /// All that was committed, if anything was, and how many objects are not encrypted as they would be now.
    fn inspect(&self) -> Result<Option<(Contents, usize)>, StorageError> {
        let path = &self.path;
        let overlay = match File::open(path).and_then(Overlay::new) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            overlay => overlay.map_err(failed("open", path))?,
        };
        let database = builder().create_with_backend(overlay).map_err(failed("open", path))?;
        match format(&database).map_err(failed("read", path))? {
            None => Ok(None),
            Some(PLAIN_FORMAT | ENCRYPTED_FORMAT) => {
                load(&database, &self.encryption).map(Some).map_err(failed("read", path))
            }
            Some(found) => Err(StorageError::UnknownFormat { path: path.clone(), found }),
        }
    }

    /// Opens the file for writing. On a full disk that can wait for the first commit, and reads are served meanwhile.
    fn claim(&mut self) -> Result<(), StorageError> {
        match private_file().open(&self.path).map_err(Into::into).and_then(|_| builder().create(&self.path)) {
            Ok(database) => self.database = Some(database),
            Err(redb::DatabaseError::DatabaseAlreadyOpen) => return Err(StorageError::InUse(self.path.clone())),
            Err(error) => tracing::warn!(%error, "cannot open {} for writing", self.path.display()),
        }
        Ok(())
    }

    /// Puts a new file in the old one's place, in one step. None of the old bytes stay behind in free pages.
    fn rewrite(&mut self, contents: &Contents) -> Result<(), StorageError> {
        let draft = self.path.with_extension("redb.new");
        let record = |(collection, object): &(Arc<str>, Arc<Object>)| Record {
            collection: Arc::clone(collection),
            key: object.key.clone(),
            object: Some(Arc::clone(object)),
        };
        let records: Vec<_> = contents.objects.iter().map(record).collect();
        let mut write = || -> Result<(), Cause> {
            private_file().truncate(true).open(&draft)?;
            commit(&builder().create(&draft)?, &self.encryption, contents.revision, &records)?;
            fs::rename(&draft, &self.path)?;
            self.database = None;
            Ok(self.folder.sync_all()?)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(failed("write", &draft))
    }
}

impl Storage for Redb {
    fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError> {
        let mut write = || -> Result<(), Cause> {
            let database = self.database.take().map_or_else(|| builder().open(&self.path), Ok)?;
            commit(&database, &self.encryption, revision, records)?;
            self.database = Some(database);
            Ok(())
        };
        write().map_err(failed("write to", &self.path))
    }
}

/// The writer shares the file with whoever changes its keys.
impl Storage for Arc<parking_lot::Mutex<Redb>> {
    fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError> {
        self.lock().commit(revision, records)
    }
}

fn failed<E: Into<Cause>>(step: &'static str, path: &Path) -> impl FnOnce(E) -> StorageError {
    move |cause| StorageError::Failed { step, path: path.to_owned(), cause: cause.into() }
}

/// The store holds Secrets, and a folder that was there before may be open to others.
fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).truncate(false).mode(0o600);
    options
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(PAGE_CACHE_BYTES);
    builder
}

fn format(database: &Database) -> Result<Option<u64>, redb::Error> {
    match database.begin_read()?.open_table(META) {
        Ok(meta) => Ok(meta.get("format")?.map(|format| format.value())),
        Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn load(database: &Database, encryption: &Encryption) -> Result<(Contents, usize), Cause> {
    let transaction = database.begin_read()?;
    let revision = transaction.open_table(META)?.get("revision")?.map_or(1, |revision| revision.value());
    let (mut objects, mut stale) = (Vec::new(), 0);
    for entry in transaction.open_table(OBJECTS)?.iter()? {
        let (key, value) = entry?;
        let ((collection, key), (revision, stored)) = (key.value(), value.value());
        let key = Key::from_encoded(key);
        let opened = encryption.open(collection, &key, stored)?;
        stale += usize::from(opened.stale);
        objects.push((collection.into(), Arc::new(Object::new(key, revision, Bytes::copy_from_slice(&opened.json)))));
    }
    Ok((Contents { revision, objects }, stale))
}

fn commit(database: &Database, encryption: &Encryption, revision: Revision, records: &[Record]) -> Result<(), Cause> {
    let transaction = database.begin_write()?;
    {
        let mut meta = transaction.open_table(META)?;
        meta.insert("format", if encryption.has_keys() { ENCRYPTED_FORMAT } else { PLAIN_FORMAT })?;
        meta.insert("revision", revision)?;
        let mut objects = transaction.open_table(OBJECTS)?;
        for Record { collection, key, object } in records {
            let slot = (&**collection, key.as_str());
            match object {
                Some(object) => {
                    objects.insert(slot, (object.revision, &*encryption.seal(collection, key, &object.json)?))?
                }
                None => objects.remove(slot)?,
            };
        }
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_store_from_a_later_release_is_refused_by_its_format_and_left_untouched() {
        let (folder, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let database = Redb::open(folder.path(), Arc::default()).unwrap().0.database.unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(META).unwrap().insert("format", 7).unwrap();
        transaction.commit().unwrap();
        // Copied while it is open, it needs repair as after a crash.
        let before = fs::read(folder.path().join(FILE)).unwrap();
        fs::write(copy.path().join(FILE), &before).unwrap();
        let error = Redb::open(copy.path(), Arc::default()).err().unwrap().to_string();
        assert!(error.contains("store.redb is in store format 7"), "{error}");
        assert!(fs::read(copy.path().join(FILE)).unwrap() == before);
    }

    /// The fixture is the file of a release 0.1.0 that was killed, and the counts are what its `/metrics` said.
    #[test]
    fn the_first_format_opens_whole_and_stays_the_first() {
        let folder = tempfile::tempdir().unwrap();
        let mut fixture = flate2::read::GzDecoder::new(&include_bytes!("../../tests/fixtures/store-1.redb.gz")[..]);
        io::copy(&mut fixture, &mut File::create(folder.path().join(FILE)).unwrap()).unwrap();
        let (mut redb, contents) = Redb::open(folder.path(), Arc::default()).unwrap();
        let mut counts = BTreeMap::new();
        for (collection, object) in &contents.objects {
            *counts.entry(&**collection).or_insert(0) += 1;
            let metadata = &object.value()["metadata"];
            assert_eq!(metadata["name"], object.key.name());
            assert_eq!(metadata["resourceVersion"], object.revision.to_string());
        }
        let expected = [
            ("boats.example.com", 1),
            ("clusterrolebindings.rbac.authorization.k8s.io", 13),
            ("clusterroles.rbac.authorization.k8s.io", 23),
            ("customresourcedefinitions.apiextensions.k8s.io", 1),
            ("deployments.apps", 1),
            ("endpoints", 1),
            ("endpointslices.discovery.k8s.io", 1),
            ("namespaces", 4),
            ("priorityclasses.scheduling.k8s.io", 2),
            ("roles.rbac.authorization.k8s.io", 1),
            ("secrets", 1),
            ("servicecidrs.networking.k8s.io", 1),
            ("services", 2),
        ];
        assert_eq!(counts, BTreeMap::from(expected));
        let named = |name| contents.objects.iter().find(|(_, object)| object.key.name() == name).unwrap().1.value();
        assert_eq!(named("password")["data"]["word"], "c2VzYW1l");
        assert_eq!(named("skiff")["motto"], "på väg");
        assert!(contents.objects.iter().all(|(_, object)| object.revision < contents.revision), "a deletion came last");
        redb.commit(contents.revision, &[]).unwrap();
        assert_eq!(format(&redb.database.unwrap()).unwrap(), Some(PLAIN_FORMAT));
    }
}
