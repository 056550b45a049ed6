//! The store in etcd, which any number of servers share.
//!
//! A write is one transaction ([`layout`]) on one of the [`members`]. It comes back, like every other server's, through
//! the one watch that fills the cache ([`follower`]). Each write also touches a head key, so a server has seen all
//! that any has acknowledged once its cache has reached the head, and every request waits for that.

mod follower;
mod layout;
mod members;
mod restore;

use std::{
    collections::HashMap,
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use etcd_client::{GetOptions, GetResponse, KeyValue, PutOptions, Txn, TxnOpResponse, TxnResponse};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

pub(super) use self::restore::restore;
use self::{
    layout::{Layout, Position, Prefix, Proposal, WriteId},
    members::{ANSWER_TIME, Member, Members},
};
use super::{Encryption, Fence, Key, Mutation, Object, Objects, Options, Unreachable, WriteError, cache::Cache};

/// How often a server makes sure that it is in step, when no request makes it.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long the watch may take to bring a change that is known to exist.
const CATCH_UP_TIME: Duration = Duration::from_secs(8);
/// Longer than usual, as etcd may be starting too.
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(7);
/// How long a server counts as present after it last said so.
const PRESENCE_SECONDS: i64 = 10;
const REPLACED: &str = "the store in etcd has been removed, replaced or rolled back; restart this API server";

pub(super) struct Etcd {
    members: Members,
    layout: Layout,
    encryption: Arc<Encryption>,
    pub(super) cache: Arc<RwLock<Cache>>,
    /// Everything up to here is in the cache.
    applied: watch::Sender<Position>,
    /// The writes in flight, and where each has been seen to land.
    receipts: Mutex<HashMap<WriteId, Option<Position>>>,
    /// How many callers have asked for the head.
    askers: AtomicU64,
    /// The latest reading of the head, and how many had asked before it began.
    head: tokio::sync::Mutex<(u64, Result<Position, String>)>,
    in_step: watch::Sender<bool>,
}

/// An open store, the tasks that tend it until they are dropped, and the objects that want encrypting anew.
pub(super) type Opened = (Arc<Etcd>, JoinSet<Infallible>, Objects);

impl Etcd {
    pub(super) async fn open(options: &Options, encryption: Arc<Encryption>) -> anyhow::Result<Opened> {
        let members = Members::new(options).await?;
        let etcd = Arc::new(Self {
            layout: find_or_found(&members, Prefix::new(&options.etcd_prefix)).await?,
            members,
            encryption,
            cache: Arc::new(RwLock::new(Cache::new(0, []))),
            applied: watch::Sender::new(0),
            receipts: Mutex::default(),
            askers: AtomicU64::new(0),
            head: tokio::sync::Mutex::new((0, Ok(0))),
            in_step: watch::Sender::new(true),
        });
        let loaded = etcd.load().await.context("cannot read the store in etcd")?;
        *etcd.cache.write() = Cache::new(loaded.contents.revision, loaded.contents.objects);
        etcd.applied.send_replace(loaded.position);
        let mut tasks = JoinSet::new();
        tasks.spawn(Arc::clone(&etcd).follow());
        tasks.spawn(Arc::clone(&etcd).check_health());
        if !options.etcd_compaction_interval.is_zero() {
            tasks.spawn(Arc::clone(&etcd).compact(options.etcd_compaction_interval));
        }
        Ok((etcd, tasks, loaded.stale))
    }

    /// The objects that are not encrypted as they would be now.
    pub(super) async fn stale(&self) -> anyhow::Result<Objects> {
        Ok(self.load().await.context("cannot read the store in etcd")?.stale)
    }

    /// Refuses at once during a known outage, so that the client can go to another server.
    pub(super) async fn catch_up(&self) -> Result<(), Unreachable> {
        if !*self.in_step.borrow() {
            return Err(Unreachable);
        }
        self.reach_head().await.map_err(|_| Unreachable)
    }

    pub(super) async fn out_of_step(&self) {
        let _ = self.in_step.subscribe().wait_for(|in_step| !in_step).await;
    }

    /// Callers share a reading of the head, but only one that began after they asked.
    async fn reach_head(&self) -> anyhow::Result<()> {
        let asker = self.askers.fetch_add(1, Ordering::SeqCst) + 1;
        let mut head = self.head.lock().await;
        if head.0 < asker {
            let askers = self.askers.load(Ordering::SeqCst);
            *head = (askers, self.read_head().await.map_err(|error| error.to_string()));
        }
        let position = head.1.clone().map_err(anyhow::Error::msg)?;
        drop(head);
        self.reach(position).await
    }

    async fn read_head(&self) -> anyhow::Result<Position> {
        let applied = *self.applied.borrow();
        let answer = get(&self.members, &self.layout.prefix.own("head"), GetOptions::new().with_keys_only()).await?;
        ensure!(answer.header().is_some_and(|header| header.revision() >= applied), REPLACED);
        self.check_head(answer.kvs().first())
    }

    fn check_head(&self, head: Option<&KeyValue>) -> anyhow::Result<Position> {
        head.filter(|head| head.create_revision() == self.layout.origin).map(KeyValue::mod_revision).context(REPLACED)
    }

    async fn reach(&self, position: Position) -> anyhow::Result<()> {
        let mut applied = self.applied.subscribe();
        let reached = timeout(CATCH_UP_TIME, applied.wait_for(|applied| *applied >= position)).await;
        reached.map(drop).map_err(|_| anyhow!("this server has fallen behind etcd"))
    }

    pub(super) async fn write(
        &self,
        collection: &str,
        key: Key,
        mutation: Mutation,
        fence: &Fence,
    ) -> Result<Arc<Object>, WriteError> {
        let (expected, value, deleted) = mutation.into_parts();
        let (json, receipt) = (crate::json::encode(&value), Receipt::expect(self));
        let stored = self.encryption.seal(collection, &key, &json);
        let stored = stored.map_err(|error| WriteError::Storage(error.to_string()))?;
        let path = self.layout.prefix.object(collection, &key);
        let proposal = Proposal { id: receipt.id, path, expected, stored: &stored, deleted, fence };
        match self.land(self.layout.transaction(proposal), &receipt).await {
            Ok(Some(position)) => Ok(Arc::new(Object::encode(key, self.layout.revision(position), value))),
            Ok(None) => Err(WriteError::Conflict),
            Err(error) => Err(WriteError::Storage(format!("{error:#}"))),
        }
    }

    /// `None` if another write came first, and then the cache shows it.
    async fn land(&self, transaction: Txn, receipt: &Receipt<'_>) -> anyhow::Result<Option<Position>> {
        let answer = transact(&self.members, transaction).await?;
        if answer.succeeded() {
            let position = answer.header().context("etcd sent no header")?.revision();
            // It is durable whatever the cache does, and no later request is served from a cache without it.
            let _ = self.reach(position).await;
            return Ok(Some(position));
        }
        self.reach(self.check_head(first_read(&answer).as_ref())?).await?;
        // The write that came first may be this one, sent to a member that failed before it could answer.
        Ok(receipt.landed())
    }

    /// Says that this server is present, and returns all that are.
    pub(super) async fn attend(&self, address: SocketAddr) -> anyhow::Result<Vec<SocketAddr>> {
        let folder = self.layout.prefix.own("server/");
        let path = &format!("{folder}{address}");
        let announce = |mut member: Member| async move {
            let lease = member.lease.grant(PRESENCE_SECONDS, None).await?.id();
            member.kv.put(path.as_str(), Vec::new(), Some(PutOptions::new().with_lease(lease))).await
        };
        self.members.call(ANSWER_TIME, announce).await?;
        let present = get(&self.members, &folder, GetOptions::new().with_prefix()).await?;
        let address = |entry: &KeyValue| entry.key_str().ok()?.strip_prefix(&folder)?.parse().ok();
        Ok(present.kvs().iter().filter_map(address).collect())
    }

    async fn check_health(self: Arc<Self>) -> Infallible {
        loop {
            sleep(HEARTBEAT).await;
            let outcome = self.reach_head().await;
            if outcome.is_ok() != *self.in_step.borrow() {
                self.in_step.send_replace(outcome.is_ok());
                match outcome {
                    Ok(()) => tracing::info!("in step with etcd again"),
                    Err(error) => tracing::error!("refusing requests: {error:#}"),
                }
            }
        }
    }

    /// etcd keeps every revision until it is told otherwise. Each server leaves it one interval's worth.
    async fn compact(self: Arc<Self>, interval: Duration) -> Infallible {
        loop {
            let position = *self.applied.borrow();
            sleep(interval).await;
            let compact = |mut member: Member| async move { member.kv.compact(position, None).await };
            if let Err(error) = self.members.call(ANSWER_TIME, compact).await {
                // Usually another server has been further.
                tracing::debug!(%error, "cannot compact etcd");
            }
        }
    }
}

/// A write's place among those that the follower looks out for.
struct Receipt<'a> {
    etcd: &'a Etcd,
    id: WriteId,
}

impl<'a> Receipt<'a> {
    fn expect(etcd: &'a Etcd) -> Self {
        let id = uuid::Uuid::new_v4().into_bytes();
        etcd.receipts.lock().insert(id, None);
        Self { etcd, id }
    }

    fn landed(&self) -> Option<Position> {
        self.etcd.receipts.lock().get(&self.id).copied().flatten()
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        self.etcd.receipts.lock().remove(&self.id);
    }
}

/// Founds a store where there is nothing, and leaves alone what is not one.
async fn find_or_found(members: &Members, prefix: Prefix) -> anyhow::Result<Layout> {
    let header = prefix.own("format");
    let path = header.as_str();
    let mut found =
        members.call(FIRST_ANSWER_TIME, |mut member| async move { member.kv.get(path, None).await }).await?;
    if found.kvs().is_empty() {
        transact(members, Txn::new().when([prefix.is_vacant()]).and_then(prefix.founding(1)?)).await?;
        found = get(members, &header, GetOptions::new()).await?;
    }
    let header = found.kvs().first().with_context(|| {
        format!(
            "{} in etcd holds keys but no Keelson store: another program's, or those of an unfinished restore; \
             choose another --etcd-prefix, or restore again",
            prefix.as_str()
        )
    })?;
    Layout::read(prefix, header)
}

async fn get(members: &Members, path: &str, options: GetOptions) -> anyhow::Result<GetResponse> {
    let options = &options;
    members.call(ANSWER_TIME, |mut member| async move { member.kv.get(path, Some(options.clone())).await }).await
}

async fn transact(members: &Members, transaction: Txn) -> anyhow::Result<TxnResponse> {
    let transaction = &transaction;
    members.call(ANSWER_TIME, |mut member| async move { member.kv.txn(transaction.clone()).await }).await
}

/// What the first read of a transaction found.
fn first_read(answer: &TxnResponse) -> Option<KeyValue> {
    match answer.op_responses().first()? {
        TxnOpResponse::Get(found) => found.kvs().first().cloned(),
        _ => None,
    }
}
