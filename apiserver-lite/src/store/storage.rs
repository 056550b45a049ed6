//! Where objects outlive the process.

use std::{
    fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Key, Object, Revision};

/// The layout of the tables below. Raise it with any change that an older release would misread.
const FORMAT: u64 = 1;
/// `format`, and the last `revision` written.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// (collection, key) to (revision, JSON).
const OBJECTS: TableDefinition<(&str, &str), (u64, &[u8])> = TableDefinition::new("objects");
/// Reads are served from memory, so redb needs room only for the upper pages of its trees.
const PAGE_CACHE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error("cannot {step} {}: {cause}", path.display())]
    Failed { step: &'static str, path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("{} is in store format {found}, and this release reads only format {FORMAT}", path.display())]
    UnknownFormat { path: PathBuf, found: u64 },
}

/// What one key holds after a commit.
pub(crate) struct Record {
    pub(crate) collection: Arc<str>,
    pub(crate) key: Key,
    pub(crate) object: Option<Arc<Object>>,
}

/// Everything that was committed.
pub(crate) struct Contents {
    pub(crate) revision: Revision,
    pub(crate) objects: Vec<(Arc<str>, Object)>,
}

pub(crate) trait Storage: Send + 'static {
    fn load(&mut self) -> Result<Contents, StorageError>;

    /// Writes all the records, in order, or none, and returns once they would survive a loss of power. After an
    /// error either may have happened.
    fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError>;
}

/// Storage in one redb file.
pub(crate) struct Redb {
    path: PathBuf,
    /// Absent after a failed commit: redb refuses all work after an I/O error until it is opened again.
    database: Option<Database>,
}

impl Redb {
    pub(crate) fn open(folder: &Path) -> Result<Self, StorageError> {
        let path = folder.join("store.redb");
        let sync_folder = || fs::File::open(folder)?.sync_all();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed("create", folder))?;
        let database = open(&path).map_err(failed("open", &path))?;
        match format(&database).map_err(failed("read", &path))? {
            Some(FORMAT) => {}
            Some(found) => return Err(StorageError::UnknownFormat { path, found }),
            None => {
                commit(&database, 1, &[]).map_err(failed("initialize", &path))?;
                sync_folder().map_err(failed("sync", folder))?;
            }
        }
        Ok(Self { path, database: Some(database) })
    }

    fn with<T>(&mut self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, redb::Error> {
        let database = self.database.take().map_or_else(|| open(&self.path), Ok)?;
        let done = work(&database)?;
        self.database = Some(database);
        Ok(done)
    }
}

impl Storage for Redb {
    fn load(&mut self) -> Result<Contents, StorageError> {
        self.with(load).map_err(failed("read", &self.path))
    }

    fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError> {
        self.with(|database| commit(database, revision, records)).map_err(failed("write to", &self.path))
    }
}

fn failed<E>(step: &'static str, path: &Path) -> impl FnOnce(E) -> StorageError
where
    E: std::error::Error + Send + Sync + 'static,
{
    move |cause| StorageError::Failed { step, path: path.to_owned(), cause: Box::new(cause) }
}

fn open(path: &Path) -> Result<Database, redb::Error> {
    Ok(Database::builder().set_cache_size(PAGE_CACHE_BYTES).create(path)?)
}

fn format(database: &Database) -> Result<Option<u64>, redb::Error> {
    match database.begin_read()?.open_table(META) {
        Ok(meta) => Ok(meta.get("format")?.map(|format| format.value())),
        Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn load(database: &Database) -> Result<Contents, redb::Error> {
    let transaction = database.begin_read()?;
    let revision = transaction.open_table(META)?.get("revision")?.map_or(1, |revision| revision.value());
    let mut objects = Vec::new();
    for entry in transaction.open_table(OBJECTS)?.iter()? {
        let (key, value) = entry?;
        let ((collection, key), (revision, json)) = (key.value(), value.value());
        objects.push((collection.into(), Object::new(Key::from_encoded(key), revision, Bytes::copy_from_slice(json))));
    }
    Ok(Contents { revision, objects })
}

fn commit(database: &Database, revision: Revision, records: &[Record]) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    {
        let mut meta = transaction.open_table(META)?;
        meta.insert("format", FORMAT)?;
        meta.insert("revision", revision)?;
        let mut objects = transaction.open_table(OBJECTS)?;
        for record in records {
            let key = (&*record.collection, record.key.as_str());
            match &record.object {
                Some(object) => objects.insert(key, (object.revision, &*object.json))?,
                None => objects.remove(key)?,
            };
        }
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_from_a_later_release_is_refused_by_its_format() {
        let folder = tempfile::tempdir().unwrap();
        let database = Redb::open(folder.path()).unwrap().database.unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(META).unwrap().insert("format", 7).unwrap();
        transaction.commit().unwrap();
        drop(database);
        let error = Redb::open(folder.path()).err().unwrap().to_string();
        assert!(error.contains("store.redb is in store format 7"), "{error}");
    }
}
