//! A worker owns one device, and runs one task at a time on it.

mod arriving;
mod attempt;
mod batch;
mod comparison;
mod destination;
mod devices;
mod early;
mod job;
mod layers;
mod progress;
mod task;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tracing::Instrument;

pub use devices::{WorkerDevices, open_devices};

use super::error::Result;
use super::node::{Deployment, Node};
use super::service::WorkerDescription;
use super::store::{DeviceClass, new_id};
use crate::engine;
use crate::engine::job::Device;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    node: Arc<Node>,
    id: String,
    description: WorkerDescription,
    classes: Vec<DeviceClass>,
    devices: Arc<Mutex<WorkerDevices>>,
}

impl Worker {
    pub async fn register(node: Arc<Node>, mut devices: WorkerDevices) -> Self {
        let (id, classes, reason) = (new_id(), devices.classes(), devices.reason.clone());
        let main = devices.best_for(DeviceClass::Auto);
        let (device, description) =
            main.map(|main| (main.id.clone(), main.description.clone())).unwrap_or_default();
        tracing::info!("worker {id} runs on {device} ({description})");
        let description = WorkerDescription {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            device,
            description,
            reason,
            can_run: classes.iter().map(DeviceClass::to_string).collect(),
            engine_version: engine::VERSION.to_owned(),
            processors: devices.gpu.iter().chain(&devices.cpu).map(Device::processor).collect(),
        };
        let worker =
            Self { node, id, description, classes, devices: Arc::new(Mutex::new(devices)) };
        worker.renew().await;
        worker
    }

    /// Returns whether it worked.
    async fn renew(&self) -> bool {
        let description = serde_json::json!(self.description).to_string();
        let renewed = self.node.database.renew_worker(&self.id, &description).await;
        renewed.inspect_err(|error| tracing::warn!(%error, "cannot register the worker")).is_ok()
    }

    pub async fn run(self) {
        let done = tokio_util::sync::CancellationToken::new();
        let stay_listed = async {
            // Nothing checks for missed renewals where there can be no other process.
            while !(self.renew().await && self.node.deployment == Deployment::Embedded) {
                if tokio::time::timeout(self.node.heartbeat(), done.cancelled()).await.is_ok() {
                    break;
                }
            }
        };
        tokio::join!(stay_listed, async { (self.take_tasks().await, done.cancel()) });
        _ = self.node.database.remove_worker(&self.id).await;
    }

    async fn take_tasks(&self) {
        let mut changes = self.node.subscribe();
        while !self.node.draining.is_cancelled() {
            changes.mark_unchanged();
            match self.take_one().await {
                Ok(true) => {}
                Ok(false) => self.node.changed(&mut changes).await,
                Err(error) => {
                    tracing::warn!("cannot take a job: {error:#}");
                    self.wait_until_ready().await;
                }
            }
        }
    }

    /// Returns whether there was anything in the queue.
    async fn take_one(&self) -> Result<bool> {
        let database = &self.node.database;
        let next = match database.next_in_turn(&self.classes).await? {
            None => database.next_to_start_early(&self.classes).await?,
            next => next,
        };
        let Some(id) = next else { return Ok(false) };
        // Another worker may be quicker.
        let Some(task) = database.claim(&id, &self.id, &self.description.device).await? else {
            return Ok(true);
        };
        let span = tracing::info_span!("task", job.id = task.id, attempt = task.attempt);
        let outcome = task::run(self, &task).instrument(span).await;
        self.node.dispatch(&id);
        outcome.map(|()| true)
    }

    /// Claiming tasks during an outage would only use up their attempts.
    async fn wait_until_ready(&self) {
        let wait = async {
            tokio::time::sleep(RETRY_INTERVAL).await;
            while self.node.database.ping().await.is_err() || self.node.blobs.check().await.is_err()
            {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        self.node.draining.run_until_cancelled(wait).await;
    }
}
