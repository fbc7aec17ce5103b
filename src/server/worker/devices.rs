//! Chooses the devices of the pool.

use std::sync::Mutex;

use anyhow::Context;

use crate::engine::base::error::Error as EngineError;
use crate::engine::base::lock;
use crate::engine::job::Device;
use crate::engine::kernels::cuda;
use crate::server::config::DeviceChoice;
use crate::server::node::Node;
use crate::server::store::DeviceClass;

/// What one worker computes on. It has at least one of the two.
pub struct ChosenDevice {
    pub gpu: Option<Device>,
    pub cpu: Option<Device>,
    /// Why `auto` took the CPU.
    pub reason: Option<String>,
}

impl ChosenDevice {
    pub fn classes(&self) -> Vec<DeviceClass> {
        let gpu = self.gpu.iter().map(|_| DeviceClass::Cuda);
        gpu.chain(self.cpu.iter().map(|_| DeviceClass::Cpu)).collect()
    }

    pub fn best_for(&mut self, wanted: DeviceClass) -> Option<&mut Device> {
        self.gpu.as_mut().filter(|_| wanted != DeviceClass::Cpu).or(self.cpu.as_mut())
    }
}

/// One for each worker. More workers than GPUs take the cards in turn. With no other process to
/// leave them to, workers with a GPU also take the jobs that ask for the CPU.
pub fn open_devices(
    choice: DeviceChoice,
    workers: Option<u16>,
    is_alone: bool,
) -> anyhow::Result<Vec<ChosenDevice>> {
    let workers = workers.map(usize::from);
    let reason = match choice {
        _ if workers == Some(0) => return Ok(Vec::new()),
        DeviceChoice::Cpu => None,
        DeviceChoice::Cuda => {
            return open_gpus(workers, is_alone).context("--device cuda cannot be used");
        }
        DeviceChoice::Auto => match open_gpus(workers, is_alone) {
            Ok(gpus) => return Ok(gpus),
            Err(error) => Some(format!("no GPU can be used: {error}")),
        },
    };
    reason.iter().for_each(|reason| tracing::info!("using the CPU, since {reason}"));
    let workers = workers.unwrap_or(1);
    let open =
        |_| ChosenDevice { gpu: None, cpu: Some(Device::cpu(workers)), reason: reason.clone() };
    Ok((0..workers).map(open).collect())
}

fn open_gpus(workers: Option<usize>, with_cpu: bool) -> anyhow::Result<Vec<ChosenDevice>> {
    let cards = cuda::device_count().map_err(anyhow::Error::msg)?;
    let workers = workers.unwrap_or(cards);
    let open = |worker| {
        let (gpu, cpu) = (Device::cuda(worker % cards)?, with_cpu.then(|| Device::cpu(workers)));
        Ok(ChosenDevice { gpu: Some(gpu), cpu, reason: None })
    };
    (0..workers).map(open).collect()
}

/// Blocks. A GPU that is lost restarts the process.
pub(super) fn on_device<T>(
    devices: &Mutex<ChosenDevice>,
    node: &Node,
    wanted: DeviceClass,
    work: impl FnOnce(&mut Device) -> Result<T, EngineError>,
) -> Result<T, EngineError> {
    let mut devices = lock(devices);
    let lacking = || EngineError::Device(format!("this worker has no {wanted}"));
    let device = devices.best_for(wanted).ok_or_else(lacking)?;
    match work(device) {
        Err(EngineError::Device(cause)) if device.is_lost() => {
            node.restart();
            Err(EngineError::Device(format!("{cause}; the worker is restarting, so try again")))
        }
        outcome => outcome,
    }
}
