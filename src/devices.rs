//! Opens the devices that `--device` asks for.

use anyhow::Context;
use clap::ValueEnum;

use crate::engine::job::Device;
use crate::engine::kernels::cuda;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// The GPUs if there are any, and otherwise the CPU, saying why.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPUs, or fail to start.
    Cuda,
}

pub struct Devices {
    pub opened: Vec<Device>,
    /// If `auto` fell back to the CPU, this says why.
    pub fallback_reason: Option<String>,
}

impl DeviceChoice {
    /// Opens `count` devices, or by default one for each GPU, or one CPU. If the count exceeds the
    /// GPUs, the cards are used in turn.
    pub fn open(self, count: Option<usize>) -> anyhow::Result<Devices> {
        let gpus = || {
            let cards = cuda::device_count().map_err(anyhow::Error::msg)?;
            let opened = (0..count.unwrap_or(cards)).map(|index| Device::cuda(index % cards));
            anyhow::Ok(Devices { opened: opened.collect::<Result<_, _>>()?, fallback_reason: None })
        };
        let cpus = |fallback_reason| {
            let count = count.unwrap_or(1);
            Devices { opened: (0..count).map(|_| Device::cpu(count)).collect(), fallback_reason }
        };
        match self {
            _ if count == Some(0) => Ok(cpus(None)),
            Self::Cpu => Ok(cpus(None)),
            Self::Cuda => gpus().context("--device cuda cannot be used"),
            Self::Auto => {
                gpus().or_else(|why| Ok(cpus(Some(format!("no GPU can be used: {why}")))))
            }
        }
    }
}
