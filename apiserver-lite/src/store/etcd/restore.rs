//! Writes a whole store into etcd. Its header comes last, so no server opens half of one.

use std::mem;

use anyhow::ensure;
use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, Txn, TxnOp};

use super::{get, layout::Prefix, members::Members, transact};
use crate::store::{Contents, Encryption, Options};

/// Both are well inside what etcd allows in a transaction by default.
const BATCH_OBJECTS: usize = 100;
const BATCH_BYTES: usize = 512 << 10;

pub(in crate::store) async fn restore(
    options: &Options,
    encryption: &Encryption,
    contents: &Contents,
    replace: bool,
) -> anyhow::Result<()> {
    let (members, prefix) = (Members::new(options).await?, Prefix::new(&options.etcd_prefix));
    let id = uuid::Uuid::new_v4().to_string();
    clear(&members, &prefix, &id, replace).await?;
    let ours = Compare::value(prefix.own("restoring"), CompareOp::Equal, id);
    let write = async |changes: Vec<TxnOp>| {
        let answer = transact(&members, Txn::new().when([ours.clone()]).and_then(changes)).await?;
        ensure!(answer.succeeded(), "this restore was interrupted, or another has begun; restore again");
        Ok(())
    };
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for (collection, object) in &contents.objects {
        if batch.len() == BATCH_OBJECTS || bytes + object.json.len() > BATCH_BYTES {
            write(mem::take(&mut batch)).await?;
            bytes = 0;
        }
        bytes += object.json.len();
        let stored = encryption.seal(collection, &object.key, &object.json)?;
        batch.push(TxnOp::put(prefix.object(collection, &object.key), stored, None));
    }
    write(batch).await?;
    let mut founding = prefix.founding(contents.revision)?;
    founding.push(TxnOp::delete(prefix.own("restoring"), None));
    write(founding).await
}

/// Leaves only the mark of this restore. Keys that are not Keelson's are never removed.
async fn clear(members: &Members, prefix: &Prefix, id: &str, replace: bool) -> anyhow::Result<()> {
    let count = async |path: &str, options: GetOptions| {
        get(members, path, options.with_count_only()).await.map(|found| found.count())
    };
    let (name, mark) = (prefix.as_str(), prefix.own("restoring"));
    let is_store = count(&prefix.own("format"), GetOptions::new()).await? > 0;
    ensure!(!is_store || replace, "{name} in etcd holds a store already; --replace discards what it holds");
    let is_ours = is_store || count(&mark, GetOptions::new()).await? > 0;
    ensure!(
        is_ours || count(name, GetOptions::new().with_prefix()).await? == 0,
        "{name} in etcd holds another program's keys; choose another --etcd-prefix"
    );
    // One transaction cannot delete and put the same key, so it deletes on either side of the mark.
    let delete = |from: &str, to: String| TxnOp::delete(from, Some(DeleteOptions::new().with_range(to)));
    let changes = [delete(name, mark.clone()), delete(&format!("{mark}\0"), prefix.end()), TxnOp::put(mark, id, None)];
    transact(members, Txn::new().and_then(changes)).await.map(drop)
}
