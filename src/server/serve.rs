//! Starts and stops a process: a server, or only its workers.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::config::{NodeConfig, ServeConfig, WorkerConfig};
use super::node::{Deployment, Node};
use super::worker::{self, Worker, WorkerDevices};
use super::{api, listen, publisher, upkeep, webhooks};

/// Stopped work may take this long to requeue itself, in case the database does not answer.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(config: ServeConfig) -> anyhow::Result<()> {
    let (mut signals, deployment) = (Signals::catch()?, Deployment::of(&config.node)?);
    // A huge page stays whole for as long as one buffer in it is alive, which the budget cannot count.
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::thread::disable_transparent_huge_pages(true) {
        tracing::warn!(%error, "cannot turn off huge pages, so load may take more memory");
    }
    let access = config.access;
    ensure!(
        !(access.require_keys && access.allow_anonymous),
        "--require-keys and --allow-anonymous contradict each other"
    );
    let devices = worker::open_devices(&config.node, deployment != Deployment::Cluster)?;
    let listener = bind(&config.listen).await?;
    let Some(node) = signals.unless_received(Node::open(&config.node)).await? else {
        return Ok(());
    };
    let address = listener.local_addr()?;
    let is_private = address.ip().is_loopback() || access.require_keys || access.allow_anonymous;
    ensure!(
        is_private || node.database.has_keys().await?,
        "there are no API keys, so anyone who reaches {address} could use the server; make one with \
         `quantd keys create`, or pass --require-keys or --allow-anonymous"
    );
    upkeep::recover(&node).await.context("cannot recover from the last shutdown")?;
    if let Some(device) = devices.first().filter(|_| deployment != Deployment::Cluster) {
        _ = node.only_devices.set(device.classes());
    }
    if let Some(sender) = webhooks::Sender::new(&node)? {
        node.background.spawn(sender.run());
    }
    node.background.spawn(publisher::run(node.clone()));
    start_workers(&node, devices).await;
    tracing::info!("listening on http://{address}; the API is described at /docs");
    let (idle_timeout, router) = (access.idle_timeout, api::router(node.clone(), access));
    let (connections, stop) = (node.admission.max_connections, node.draining.clone());
    node.background.spawn(listen::accept(listener, router, idle_timeout, connections, stop));
    tokio::join!(
        upkeep::run(node.clone(), config.retention),
        run_until_stopped(&node, &config.node, signals)
    );
    restart_if_asked(&node)
}

pub async fn work(config: WorkerConfig) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    ensure!(
        Deployment::of(&config.node)? == Deployment::Cluster && config.node.queue_url.is_some(),
        "a worker needs --database-url, --store-url and --queue-url; on one machine, `quantd serve` has its own workers"
    );
    ensure!(config.node.workers != Some(0), "with --workers 0 a worker would do nothing");
    let devices = worker::open_devices(&config.node, false)?;
    let Some(node) = signals.unless_received(Node::open(&config.node)).await? else {
        return Ok(());
    };
    if let Some(address) = &config.listen {
        let (listener, router) = (bind(address).await?, api::probes(node.clone()));
        tracing::info!("listening on http://{}; for probes and metrics", listener.local_addr()?);
        // The probes have to answer while jobs drain, or the process would be taken for dead.
        let (connections, stop) = (node.admission.max_connections, node.stopping.clone());
        tokio::spawn(listen::accept(listener, router, PROBE_TIMEOUT, connections, stop));
    }
    start_workers(&node, devices).await;
    tracing::info!("waiting for jobs");
    run_until_stopped(&node, &config.node, signals).await;
    restart_if_asked(&node)
}

/// The process keeps its id, so that a supervisor notices nothing.
fn restart_if_asked(node: &Node) -> anyhow::Result<()> {
    if !node.restarting.is_cancelled() {
        return Ok(());
    }
    let mut again = Command::new(std::env::current_exe()?);
    Err(again.args(std::env::args_os().skip(1)).exec()).context("cannot restart")
}

async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

async fn start_workers(node: &Arc<Node>, devices: Vec<WorkerDevices>) {
    for device in devices {
        node.background.spawn(Worker::register(node.clone(), device).await.run());
    }
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Opening the storage may take long, since it finishes any migration.
    async fn unless_received<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<Option<T>> {
        tokio::select! {
            done = work => done.map(Some),
            _ = self.next() => Ok(None),
        }
    }

    /// Returns whether the signal leaves time to drain.
    async fn next(&mut self) -> bool {
        tokio::select! {
            _ = self.interrupt.recv() => false,
            _ = self.terminate.recv() => true,
        }
    }
}

async fn run_until_stopped(node: &Arc<Node>, config: &NodeConfig, mut signals: Signals) {
    let stop = async {
        node.background.close();
        if node.restarting.run_until_cancelled(signals.next()).await.unwrap_or(true) {
            tracing::info!("finishing what is under way, for up to {:?}", config.drain_timeout);
            node.draining.cancel();
            tokio::select! {
                _ = tokio::time::timeout(config.drain_timeout, node.background.wait()) => {}
                _ = signals.next() => {}
            }
        }
        tracing::info!("stopping; a job that is still running will start again");
        node.stopping.cancel();
        let close = async { (node.background.wait().await, node.database.close().await) };
        if tokio::time::timeout(STOP_TIMEOUT, close).await.is_err() {
            tracing::warn!("leaving work that did not stop in time");
        }
    };
    tokio::join!(stop, upkeep::renew_blobs(node.clone()));
}
