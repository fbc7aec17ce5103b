//! Chooses the devices of the pool.

use std::sync::{Arc, Mutex};

use crate::devices::Devices;
use crate::engine::base::error::{Error as EngineError, Result as EngineResult};
use crate::engine::base::lock;
use crate::engine::job::Device;
use crate::engine::plan::Processor;
use crate::server::config::NodeConfig;
use crate::server::node::Node;
use crate::server::store::DeviceClass;

/// A worker has a GPU, a CPU or both.
pub struct WorkerDevices {
    pub gpu: Option<Device>,
    pub cpu: Option<Device>,
    /// This says why `auto` took the CPU.
    pub reason: Option<String>,
}

impl WorkerDevices {
    pub fn classes(&self) -> Vec<DeviceClass> {
        let gpu = self.gpu.iter().map(|_| DeviceClass::Cuda);
        gpu.chain(self.cpu.iter().map(|_| DeviceClass::Cpu)).collect()
    }

    pub fn best_for(&mut self, wanted: DeviceClass) -> Option<&mut Device> {
        self.gpu.as_mut().filter(|_| wanted != DeviceClass::Cpu).or(self.cpu.as_mut())
    }
}

/// Opens the devices of each worker. If no other process can take the jobs that ask for the CPU, the
/// workers with a GPU take them too.
pub fn open_devices(config: &NodeConfig, is_alone: bool) -> anyhow::Result<Vec<WorkerDevices>> {
    let Devices { opened, fallback_reason } =
        config.device.open(config.workers.map(usize::from))?;
    fallback_reason.iter().for_each(|reason| tracing::info!("using the CPU, since {reason}"));
    let workers = opened.len();
    let for_worker = |device: Device| {
        let (gpu, cpu) = match device.processor() {
            Processor::Gpu => (Some(device), is_alone.then(|| Device::cpu(workers))),
            _ => (None, Some(device)),
        };
        WorkerDevices { gpu, cpu, reason: fallback_reason.clone() }
    };
    Ok(opened.into_iter().map(for_worker).collect())
}

/// A task runs on the best of its worker's devices that it allows.
#[derive(Clone)]
pub struct TaskDevice {
    pub devices: Arc<Mutex<WorkerDevices>>,
    pub node: Arc<Node>,
    pub wanted: DeviceClass,
}

impl TaskDevice {
    /// Blocks. A GPU that is lost restarts the process.
    pub fn with<T>(&self, work: impl FnOnce(&mut Device) -> EngineResult<T>) -> EngineResult<T> {
        let mut devices = lock(&self.devices);
        let lacking = || EngineError::Device(format!("this worker has no {}", self.wanted));
        let device = devices.best_for(self.wanted).ok_or_else(lacking)?;
        match work(device) {
            Err(EngineError::Device(cause)) if device.is_lost() => {
                self.node.restart();
                Err(EngineError::Device(format!("{cause}; the worker is restarting, so try again")))
            }
            outcome => outcome,
        }
    }
}
