//! The workers, as a tenant may see them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Service;
use crate::engine::plan::Processor;
use crate::server::error::Result;
use crate::server::store::DeviceClass;

/// A worker stores this in its row.
#[derive(Serialize, Deserialize)]
pub struct WorkerDescription {
    pub host: String,
    pub device: String,
    pub description: String,
    pub reason: Option<String>,
    pub can_run: Vec<String>,
    pub engine_version: String,
    /// The GPU comes first, if there is one.
    #[serde(default)]
    pub processors: Vec<Processor>,
}

/// One worker of the pool.
#[derive(Serialize, ToSchema)]
#[schema(as = Worker)]
pub struct WorkerInfo {
    pub id: String,
    pub host: String,
    /// `cpu` or `cuda:N`.
    pub device: String,
    pub description: String,
    /// Why it runs on the CPU, if the device was chosen automatically.
    pub reason: Option<String>,
    /// The values of a job's `device` that it takes, besides `auto`. Every worker has every scheme.
    pub can_run: Vec<String>,
    pub engine_version: String,
    /// `idle` or `busy`.
    pub state: String,
    /// The job or comparison that it is running, if that is the caller's.
    pub job_id: Option<String>,
}

impl Service {
    /// Predicts what a job for this device would run on: a worker's GPU if it can, or else a worker's CPU.
    pub(super) async fn likely_processor(&self, wanted: DeviceClass) -> Result<Processor> {
        let mut processors = Vec::new();
        for row in self.node.database.workers().await? {
            processors
                .extend(serde_json::from_str::<WorkerDescription>(&row.description)?.processors);
        }
        let cpu = processors.iter().copied().find(|&processor| processor != Processor::Gpu);
        Ok(match wanted {
            DeviceClass::Cuda => Processor::Gpu,
            DeviceClass::Auto if processors.contains(&Processor::Gpu) => Processor::Gpu,
            _ => cpu.unwrap_or_else(Processor::this_cpu),
        })
    }

    pub async fn workers(&self) -> Result<Vec<WorkerInfo>> {
        let rows = self.node.database.workers().await?.into_iter();
        rows.map(|row| {
            let worker: WorkerDescription = serde_json::from_str(&row.description)?;
            let state = if row.task_id.is_some() { "busy" } else { "idle" }.to_owned();
            let job_id =
                row.task_id.filter(|_| row.tenant.as_ref() == Some(&self.records.tenant.name));
            Ok(WorkerInfo {
                id: row.id,
                host: worker.host,
                device: worker.device,
                description: worker.description,
                reason: worker.reason,
                can_run: worker.can_run,
                engine_version: worker.engine_version,
                state,
                job_id,
            })
        })
        .collect()
    }
}
