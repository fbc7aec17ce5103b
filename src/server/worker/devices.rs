//! Chooses the devices of the pool.

use anyhow::Context;

use crate::engine::kernels::cuda;
use crate::engine::run::Device;
use crate::server::config::DeviceChoice;

pub struct ChosenDevice {
    pub device: Device,
    /// Why `auto` took the CPU.
    pub reason: Option<String>,
}

/// One device for each worker. More workers than GPUs take the cards in turn.
pub fn open_devices(
    choice: DeviceChoice,
    workers: Option<usize>,
) -> anyhow::Result<Vec<ChosenDevice>> {
    let reason = match choice {
        DeviceChoice::Cpu => None,
        DeviceChoice::Cuda => return open_gpus(workers).context("--device cuda cannot be used"),
        DeviceChoice::Auto => match open_gpus(workers) {
            Ok(gpus) => return Ok(gpus),
            Err(error) => Some(format!("no GPU can be used: {error}")),
        },
    };
    reason.iter().for_each(|reason| tracing::info!("using the CPU, since {reason}"));
    let workers = workers.unwrap_or(1);
    Ok((0..workers)
        .map(|_| ChosenDevice { device: Device::cpu(workers), reason: reason.clone() })
        .collect())
}

fn open_gpus(workers: Option<usize>) -> anyhow::Result<Vec<ChosenDevice>> {
    let cards = cuda::device_count().map_err(anyhow::Error::msg)?;
    let open = |worker| Ok(ChosenDevice { device: Device::cuda(worker % cards)?, reason: None });
    (0..workers.unwrap_or(cards)).map(open).collect()
}
