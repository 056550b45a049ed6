//! What the store's keys in etcd are, and how etcd's revisions become resource versions.
//!
//! | Key, after the prefix | Value |
//! | --- | --- |
//! | `COLLECTION/[NAMESPACE/]NAME` | An object |
//! | `@format` | The [`Header`] |
//! | `@head` | The id of the latest write and, for a deletion, the object's last state |
//! | `@fence/N` | Nothing: its revision says when a value with that number was last claimed |
//! | `@server/ADDRESS` | Nothing: it lasts while that API server renews it |
//! | `@restoring` | The id of a restore that has not finished |

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp};
use serde::{Deserialize, Serialize};

use crate::store::{Fence, Key, Revision};

const FORMAT: u64 = 1;
/// Claims share this many fences, which bounds the keys. Two that share one only make a write try again.
const FENCES: u64 = 4096;
/// etcd allows 128 operations in a transaction. A write with more claims than this takes the fence around all.
const MOST_CLAIMS: usize = 100;

/// A revision of etcd's own.
pub(super) type Position = i64;
pub(super) type WriteId = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
    /// The resource version at which the store began: 1, or a higher one after a restore.
    #[serde(default)]
    floor: Revision,
}

#[derive(Clone)]
pub(super) struct Prefix(String);

impl Prefix {
    pub(super) fn new(flag: &str) -> Self {
        Self(flag.split('/').filter(|part| !part.is_empty()).fold("/".into(), |path, part| path + part + "/"))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// The first key after all that have the prefix.
    pub(super) fn end(&self) -> String {
        format!("{}0", self.0.trim_end_matches('/'))
    }

    pub(super) fn own(&self, name: &str) -> String {
        format!("{}@{name}", self.0)
    }

    pub(super) fn object(&self, collection: &str, key: &Key) -> String {
        format!("{}{collection}/{}", self.0, key.as_str().trim_start_matches('/'))
    }

    /// The inverse of [`Prefix::object`].
    pub(super) fn parse<'a>(&self, path: &'a [u8]) -> Option<(&'a str, Key)> {
        let path = str::from_utf8(path).ok()?.strip_prefix(&self.0).filter(|path| !path.starts_with('@'))?;
        let (collection, key) = path.split_once('/')?;
        Some((collection, if key.contains('/') { Key::from_encoded(key) } else { Key::new("", key) }))
    }

    pub(super) fn is_vacant(&self) -> Compare {
        Compare::create_revision(self.as_str(), CompareOp::Equal, 0).with_prefix()
    }

    /// Makes a store of whatever objects have the prefix.
    pub(super) fn founding(&self, floor: Revision) -> anyhow::Result<Vec<TxnOp>> {
        let header = serde_json::to_vec(&Header { format: FORMAT, floor })?;
        Ok(vec![TxnOp::put(self.own("format"), header, None), TxnOp::put(self.own("head"), Vec::new(), None)])
    }
}

pub(super) struct Layout {
    pub(super) prefix: Prefix,
    floor: Revision,
    /// Where the store was founded. A store with another origin has replaced this one.
    pub(super) origin: Position,
}

/// One change, as etcd is asked for it.
pub(super) struct Proposal<'a> {
    pub(super) id: WriteId,
    pub(super) path: String,
    pub(super) expected: Option<Revision>,
    pub(super) stored: &'a [u8],
    pub(super) deleted: bool,
    pub(super) fence: &'a Fence,
}

impl Layout {
    pub(super) fn read(prefix: Prefix, header: &KeyValue) -> anyhow::Result<Self> {
        let Header { format, floor } = serde_json::from_slice(header.value())
            .with_context(|| format!("cannot read {} in etcd", prefix.own("format")))?;
        ensure!(
            format == FORMAT,
            "{} in etcd is in store format {format}, and this release reads only format {FORMAT}",
            prefix.as_str()
        );
        Ok(Self { prefix, floor, origin: header.create_revision() })
    }

    pub(super) fn revision(&self, position: Position) -> Revision {
        self.floor.saturating_add_signed(position - self.origin)
    }

    fn position(&self, revision: Revision) -> Position {
        self.origin.saturating_add_unsigned(revision.saturating_sub(self.floor))
    }

    /// If it does not hold, it answers with the head, which says how far to read to learn why.
    pub(super) fn transaction(&self, proposal: Proposal) -> Txn {
        let Proposal { id, path, expected, stored, deleted, fence } = proposal;
        let head = self.prefix.own("head");
        let mut conditions = self.still_at(&path, expected);
        conditions.push(Compare::create_revision(&*head, CompareOp::Equal, self.origin));
        let mut changes = match deleted {
            true => vec![TxnOp::delete(path, None), TxnOp::put(&*head, [&id, stored].concat(), None)],
            false => vec![TxnOp::put(path, stored, None), TxnOp::put(&*head, id, None)],
        };
        self.add_fence(fence, &mut conditions, &mut changes);
        let otherwise = [TxnOp::get(head, Some(GetOptions::new().with_keys_only()))];
        Txn::new().when(conditions).and_then(changes).or_else(otherwise)
    }

    fn still_at(&self, path: &str, expected: Option<Revision>) -> Vec<Compare> {
        let written = |how, position| Compare::mod_revision(path, how, position);
        match expected {
            None => vec![written(CompareOp::Equal, 0)],
            // A restored object keeps the version that it had in the backup until it is first written.
            Some(revision) if revision <= self.floor => {
                vec![written(CompareOp::Greater, 0), written(CompareOp::Less, self.origin)]
            }
            Some(revision) => vec![written(CompareOp::Equal, self.position(revision))],
        }
    }

    fn add_fence(&self, fence: &Fence, conditions: &mut Vec<Compare>, changes: &mut Vec<TxnOp>) {
        let unclaimed = |path: &str| Compare::mod_revision(path, CompareOp::Less, self.position(fence.since) + 1);
        let around_all = self.prefix.own("fence/all");
        if fence.claims.len() > MOST_CLAIMS {
            conditions.push(unclaimed(&self.prefix.own("fence/")).with_prefix());
            changes.push(TxnOp::put(around_all, Vec::new(), None));
        } else if !fence.claims.is_empty() {
            conditions.push(unclaimed(&around_all));
            for number in fence.claims.iter().map(|claim| claim % FENCES).collect::<BTreeSet<_>>() {
                let path = self.prefix.own(&format!("fence/{number}"));
                conditions.push(unclaimed(&path));
                changes.push(TxnOp::put(path, Vec::new(), None));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_its_object_and_the_stores_own_keys_name_none() {
        let prefix = Prefix::new("registry/");
        for (key, path) in [(Key::new("ns", "a:b"), "/registry/c/ns/a:b"), (Key::new("", "a"), "/registry/c/a")] {
            assert_eq!(prefix.object("c", &key), path);
            assert_eq!(prefix.parse(path.as_bytes()), Some(("c", key)));
        }
        for path in ["/registry/@fence/1", "/registry/stray", "/registry2/c/a"] {
            assert_eq!(prefix.parse(path.as_bytes()), None);
        }
        assert_eq!([prefix.end(), Prefix::new("").end()], ["/registry0", "0"]);
    }
}
