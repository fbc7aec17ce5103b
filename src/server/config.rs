//! The operator's settings. Each is a flag and an environment variable.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct ServeConfig {
    /// The address and port to listen on.
    #[arg(long, env = "QUANTD_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: String,

    /// The directory for the database, uploads and results.
    #[arg(long, env = "QUANTD_DATA_DIR", default_value = "./quantd-data")]
    pub data_dir: PathBuf,

    /// Where to compute.
    #[arg(long, env = "QUANTD_DEVICE", value_enum, ignore_case = true, default_value = "auto")]
    pub device: DeviceChoice,

    /// How many jobs run at once [default: one for each GPU, or one on the CPU].
    #[arg(long, env = "QUANTD_WORKERS", value_parser = clap::value_parser!(u16).range(..=256))]
    pub workers: Option<u16>,

    /// The most bytes that one upload may hold.
    #[arg(long, env = "QUANTD_MAX_UPLOAD_BYTES", default_value_t = 1 << 41)]
    pub max_upload_bytes: u64,

    /// Disk space to leave free. Work that would eat into it is refused.
    #[arg(long, env = "QUANTD_MIN_FREE_BYTES", default_value_t = 32 << 20)]
    pub min_free_bytes: u64,

    #[command(flatten)]
    pub sources: SourceConfig,

    /// What to log: a level such as `debug`, or a `tracing` filter.
    #[arg(long, env = "QUANTD_LOG", default_value = "info")]
    pub log: String,
}

/// Where a job's `source` may be. With none of these set, nothing is fetched.
#[derive(Args)]
pub struct SourceConfig {
    /// A directory or s3://bucket/prefix that jobs may read from. Repeat it for more.
    #[arg(long, env = "QUANTD_SOURCE_ROOT", value_delimiter = ',')]
    pub source_root: Vec<String>,

    /// The URL of the Hugging Face Hub, or of a mirror, for hf:// sources.
    #[arg(long, env = "QUANTD_HF_ENDPOINT")]
    pub hf_endpoint: Option<String>,

    /// The token for private and gated models. Every user of this server can read what it can.
    #[arg(long, env = "QUANTD_HF_TOKEN", hide_env_values = true)]
    pub hf_token: Option<String>,

    /// A domain, with its subdomains, to which the Hub may redirect downloads. Repeat it for more.
    #[arg(long, env = "QUANTD_HF_REDIRECT_DOMAIN", value_delimiter = ',')]
    pub hf_redirect_domain: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    /// The GPUs if there are any, and otherwise the CPU, saying why.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPUs, or fail to start.
    Cuda,
}
