//! What one process holds for all tenants: its connections, its settings and its signals.

mod backends;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use backends::{Deployment, connect, migrate, open_storage};

use super::admission::Admission;
use super::config::{DatabaseConfig, LimitConfig, NodeConfig};
use super::error::{Refusal, Result};
use super::metrics::Metrics;
use super::queue::JetStream;
use super::store::{Blobs, Database, DeviceClass, Digests, Reserve};
use super::webhook_hosts::AllowedHosts;
use crate::engine::base::{lock, memory};
use crate::transfer::publish::Destinations;
use crate::transfer::sources::AllowedSources;

/// The rest of the memory is for jobs, connections and one request that overdraws.
const MEMORY_SHARES: u64 = 3;
/// The records are read this often if another process may change them, since its notification may be lost.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Node {
    pub deployment: Deployment,
    pub database: Database,
    pub blobs: Blobs,
    pub queue: Option<JetStream>,
    /// Only SQLite needs a reserve.
    reserve: Option<Reserve>,
    pub sources: AllowedSources,
    pub destinations: Destinations,
    pub webhook_hosts: AllowedHosts,
    pub limits: LimitConfig,
    pub lease: Duration,
    pub metrics: Metrics,
    pub digests: Arc<Digests>,
    /// If this process has the only workers, jobs can ask for no other devices than these.
    pub only_devices: OnceLock<Vec<DeviceClass>>,
    pub admission: Arc<Admission>,
    /// This tracks work that has to go on if its client leaves, and that stopping waits for.
    pub background: TaskTracker,
    /// Once this is cancelled, nothing new is started.
    pub draining: CancellationToken,
    /// Once this is cancelled, running work is given up.
    pub stopping: CancellationToken,
    /// This is cancelled when the process has to drain and then start anew.
    pub restarting: CancellationToken,
    /// This fires when any task changes state. It is only a hint to read the records again.
    changes: watch::Sender<()>,
    /// This process has to keep renewing the unfinished blobs of these uploads and attempts.
    blob_owners: Mutex<HashSet<String>>,
    /// Recovery takes all running work for a leftover, so outside a cluster it has to be alone.
    _lock: Option<std::fs::File>,
}

/// Fails if the threads that read and write files are all stuck.
pub async fn check_progress() -> Result<()> {
    let ran = tokio::time::timeout(CHECK_TIMEOUT, tokio::task::spawn_blocking(|| ())).await;
    Ok(ran.map_err(|_| Refusal::NotReady.because("no thread is free to read or write a file"))??)
}

impl Node {
    pub async fn open(config: &NodeConfig) -> anyhow::Result<Arc<Self>> {
        let (deployment, storage) = (Deployment::of(config)?, config.storage.storage_paths()?);
        let sources = AllowedSources::new(&config.sources, &storage)?;
        let destinations = Destinations::new(&config.destinations, &config.sources, &storage)?;
        let webhook_hosts = AllowedHosts::new(&config.webhook_host)?;
        let DatabaseConfig { data_dir, database_url } = &config.storage.database;
        let lock = (deployment != Deployment::Cluster).then(|| backends::lock(data_dir));
        let lock = lock.transpose().with_context(|| backends::unusable(data_dir))?;
        let reserve = database_url.is_none().then(|| Reserve::open(data_dir));
        let reserve = reserve.transpose().with_context(|| backends::unusable(data_dir))?;
        let (database, blobs) = open_storage(&config.storage).await?;
        let changes = watch::Sender::new(());
        let mut queue = None;
        if let Some(url) = &config.queue_url {
            let opened = JetStream::open(url, database.installation().await?, config.lease).await?;
            queue.insert(opened).relay_hints(changes.clone()).await?;
        }
        let memory_bytes =
            config.limits.max_memory_bytes.unwrap_or(memory::total() / MEMORY_SHARES);
        let stopping = CancellationToken::new();
        Ok(Arc::new(Self {
            deployment,
            database,
            blobs,
            queue,
            reserve,
            sources,
            destinations,
            webhook_hosts,
            limits: config.limits,
            lease: config.lease,
            metrics: Metrics::default(),
            digests: Arc::default(),
            only_devices: OnceLock::new(),
            admission: Arc::new(Admission::new(memory_bytes)),
            background: TaskTracker::new(),
            draining: stopping.child_token(),
            stopping,
            restarting: CancellationToken::new(),
            changes,
            blob_owners: Mutex::default(),
            _lock: lock,
        }))
    }

    /// Names each dependency that does not answer. The queue is not one: every replica would fail at once,
    /// although jobs are accepted and results are served without it.
    pub async fn check_ready(&self) -> Result<()> {
        async fn failed<E: Display>(
            name: &str,
            check: impl Future<Output = Result<(), E>>,
        ) -> Option<&str> {
            let error = match tokio::time::timeout(CHECK_TIMEOUT, check).await {
                Ok(checked) => checked.err()?.to_string(),
                Err(elapsed) => elapsed.to_string(),
            };
            tracing::warn!(error, "{name} is not ready");
            Some(name)
        }
        let disk = async { self.reserve.iter().try_for_each(Reserve::check) };
        let (database, store, disk) = tokio::join!(
            failed("the database", self.database.ping()),
            failed("the store", self.blobs.check()),
            failed("the disk, which is full", disk)
        );
        match [database, store, disk].into_iter().flatten().collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => Ok(()),
            names => Err(Refusal::NotReady.because(format!("not working: {names}"))),
        }
    }

    /// Comes before a write that frees space, or that ends a job.
    pub fn make_room(&self) {
        if let Err(error) = self.reserve.iter().try_for_each(Reserve::make_room) {
            tracing::warn!(%error, "cannot free the reserve of disk space");
        }
    }

    pub fn refill_reserve(&self) {
        if let Err(error) = self.reserve.iter().try_for_each(Reserve::refill) {
            tracing::debug!(%error, "cannot reserve disk space");
        }
    }

    /// Leases are renewed and checked at this interval.
    pub fn heartbeat(&self) -> Duration {
        self.lease / 4
    }

    pub fn blob_owners(&self) -> MutexGuard<'_, HashSet<String>> {
        lock(&self.blob_owners)
    }

    /// CUDA takes no more work from a process after some faults, and only a new one can go on.
    pub fn restart(&self) {
        tracing::error!("the GPU has failed; restarting the process");
        self.restarting.cancel();
        self.draining.cancel();
    }

    /// Subscribe before reading the records, or a change between the two would be missed.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns when the records are worth reading again, or the process begins to stop.
    pub async fn changed(&self, changes: &mut watch::Receiver<()>) {
        tokio::select! {
            _ = changes.changed() => {}
            () = self.draining.cancelled() => {}
            () = tokio::time::sleep(POLL_INTERVAL), if self.deployment != Deployment::Embedded => {}
        }
    }

    pub fn announce_change(&self) {
        self.changes.send_replace(());
        self.queue.iter().for_each(JetStream::hint);
    }

    /// Announces that a task has changed, and queues it or those that waited for it. If that fails,
    /// upkeep makes it good.
    pub fn dispatch(self: &Arc<Self>, id: &str) {
        self.announce_change();
        let (node, id) = (self.clone(), id.to_owned());
        self.background.spawn(async move {
            let Some(queue) = &node.queue else { return };
            let waiting = node.database.waiting_since(&id).await.unwrap_or_default();
            if !waiting.is_empty() {
                queue.publish(&waiting).await;
                node.announce_change();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_whose_threads_are_all_stuck_is_not_healthy() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().max_blocking_threads(1).build().unwrap().block_on(async {
            let (release, released) = std::sync::mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || released.recv());
            assert!(check_progress().await.is_err());
            drop(release);
            check_progress().await.unwrap();
        });
    }
}
