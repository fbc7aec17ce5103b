//! The operator's settings. Each is a flag and an environment variable.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::devices::DeviceChoice;
use crate::transfer::config::{DestinationConfig, SourceConfig};
use crate::transfer::storage_path::{StoragePath, real_path};

/// This is the largest integer that every JSON reader holds exactly.
pub const MAX_QUOTA: i64 = (1 << 53) - 1;
const MIN_MEMORY_BYTES: u64 = 16 << 20;
const MAX_DURATION: Duration = Duration::from_secs(36_500 * 86_400);

#[derive(Args)]
pub struct ServeConfig {
    /// The address and port to listen on.
    #[arg(long, env = "QUANTD_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: String,

    #[command(flatten)]
    pub node: NodeConfig,

    #[command(flatten, next_help_heading = "Access")]
    pub access: AccessConfig,

    #[command(flatten, next_help_heading = "Clean-up")]
    pub retention: RetentionConfig,
}

#[derive(Args)]
pub struct WorkerConfig {
    /// An address at which to serve /healthz, /readyz and /metrics, and nothing else.
    #[arg(long, env = "QUANTD_LISTEN")]
    pub listen: Option<String>,

    #[command(flatten)]
    pub node: NodeConfig,
}

#[derive(Args)]
pub struct DatabaseConfig {
    /// The directory for the database and the files, unless a URL puts them elsewhere.
    #[arg(long, env = "QUANTD_DATA_DIR", default_value = "./quantd-data")]
    pub data_dir: PathBuf,

    /// Keep records in PostgreSQL: postgres://USER:PASSWORD@HOST/DATABASE.
    #[arg(long, env = "QUANTD_DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,
}

impl DatabaseConfig {
    /// Keeps a command from starting a new database in a mistyped place.
    pub fn require_existing(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.database_url.is_some() || self.data_dir.join("quantd.db").exists(),
            "there is no database in {}; set --data-dir or --database-url as for the server",
            self.data_dir.display()
        );
        Ok(())
    }
}

#[derive(Args)]
pub struct StorageConfig {
    #[command(flatten)]
    pub database: DatabaseConfig,

    /// Keep files in an S3-compatible store: s3://BUCKET/PREFIX, with the AWS_* variables.
    #[arg(long, env = "QUANTD_STORE_URL")]
    pub store_url: Option<String>,

    /// Ask the cloud for the store's credentials: web identity, a task's role or the instance's.
    #[arg(long, env = "QUANTD_STORE_INSTANCE_ROLE")]
    pub store_instance_role: bool,
}

impl StorageConfig {
    /// Returns where the service keeps all its tenants' files.
    pub fn storage_paths(&self) -> std::io::Result<Vec<StoragePath>> {
        let data = StoragePath::Path(real_path(&std::path::absolute(&self.database.data_dir)?));
        Ok(self.store_url.as_deref().and_then(StoragePath::of).into_iter().chain([data]).collect())
    }
}

#[derive(Args)]
pub struct NodeConfig {
    #[command(flatten)]
    pub storage: StorageConfig,

    /// Announce work through NATS JetStream: nats://USER:PASSWORD@HOST:PORT/STREAM.
    #[arg(long, env = "QUANTD_QUEUE_URL", hide_env_values = true)]
    pub queue_url: Option<String>,

    /// Where to compute.
    #[arg(long, env = "QUANTD_DEVICE", value_enum, ignore_case = true, default_value = "auto")]
    pub device: DeviceChoice,

    /// How many jobs run at once [default: one for each GPU, or one on the CPU].
    #[arg(long, env = "QUANTD_WORKERS", value_parser = clap::value_parser!(u16).range(..=256))]
    pub workers: Option<u16>,

    /// How long a process may be silent before its work is given to another.
    #[arg(long, env = "QUANTD_LEASE", default_value = "30s", value_parser = at_least::<2>)]
    pub lease: Duration,

    /// How long running jobs and requests may go on after SIGTERM.
    #[arg(long, env = "QUANTD_DRAIN_TIMEOUT", default_value = "25s", value_parser = at_least::<0>)]
    pub drain_timeout: Duration,

    /// What to log: a level such as `debug`, or a `tracing` filter.
    #[arg(long, env = "QUANTD_LOG", default_value = "info")]
    pub log: String,

    /// How to write each line of the log.
    #[arg(long, env = "QUANTD_LOG_FORMAT", value_enum, ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten, next_help_heading = "Limits")]
    pub limits: LimitConfig,

    #[command(flatten, next_help_heading = "Addresses that it may contact")]
    pub sources: SourceConfig,

    #[command(flatten)]
    pub destinations: DestinationConfig,

    /// A HOST or HOST:PORT to which jobs may send webhooks. Repeat it for more.
    #[arg(long, env = "QUANTD_WEBHOOK_HOST", value_delimiter = ',')]
    pub webhook_host: Vec<String>,
}

#[derive(Args, Clone, Copy)]
pub struct LimitConfig {
    /// The most bytes that one upload may hold.
    #[arg(long, env = "QUANTD_MAX_UPLOAD_BYTES", default_value_t = 1 << 41)]
    pub max_upload_bytes: u64,

    /// Disk space to leave free. Work that would eat into it is refused.
    #[arg(long, env = "QUANTD_MIN_FREE_BYTES", default_value_t = 32 << 20)]
    pub min_free_bytes: u64,

    /// The memory that requests share. Past it they wait, and then get 503 [default: a third of the
    /// container's or the machine's].
    #[arg(long, env = "QUANTD_MAX_MEMORY_BYTES", value_parser = clap::value_parser!(u64).range(MIN_MEMORY_BYTES..))]
    pub max_memory_bytes: Option<u64>,

    /// The bytes that each tenant may store [default: no limit].
    #[arg(long, env = "QUANTD_MAX_STORED_BYTES", value_parser = clap::value_parser!(i64).range(0..=MAX_QUOTA))]
    pub max_stored_bytes: Option<i64>,

    /// The jobs and comparisons that each tenant may have queued.
    #[arg(long, env = "QUANTD_MAX_QUEUED_JOBS", default_value_t = 100_000, value_parser = clap::value_parser!(i64).range(0..=MAX_QUOTA))]
    pub max_queued_jobs: i64,

    /// How long a job keeps its worker while no part of its upload arrives. It then goes back to the
    /// queue until the upload is complete.
    #[arg(long, env = "QUANTD_STALL_TIMEOUT", default_value = "60s", value_parser = at_least::<1>)]
    pub stall_timeout: Duration,
}

#[derive(Args, Clone)]
pub struct AccessConfig {
    /// Refuse requests without an API key even before the first key is made.
    #[arg(long, env = "QUANTD_REQUIRE_KEYS")]
    pub require_keys: bool,

    /// Listen beyond loopback although there are no API keys. Whoever can connect can do anything.
    #[arg(long, env = "QUANTD_ALLOW_ANONYMOUS")]
    pub allow_anonymous: bool,

    /// A host name by which the server may be reached while there are no keys. Repeat it for more.
    #[arg(long, env = "QUANTD_ALLOWED_HOST", value_delimiter = ',')]
    pub allowed_host: Vec<String>,

    /// How long a connection may be idle, or take to send its headers or 1 KiB of its body.
    #[arg(long, env = "QUANTD_IDLE_TIMEOUT", default_value = "60s", value_parser = at_least::<1>)]
    pub idle_timeout: Duration,
}

#[derive(Args, Clone, Copy)]
pub struct RetentionConfig {
    /// Delete jobs this long after they finish, and uploads this long after their last use, as in
    /// `30d` [default: never].
    #[arg(long, env = "QUANTD_RETENTION", value_parser = at_least::<1>)]
    pub retention: Option<Duration>,

    /// Delete an open checkpoint that has received nothing for this long.
    #[arg(long, env = "QUANTD_ABANDON_AFTER", default_value = "7d", value_parser = at_least::<1>)]
    pub abandon_after: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn at_least<const SECONDS: u64>(text: &str) -> Result<Duration, String> {
    let span = text.parse::<jiff::Span>().ok();
    let signed =
        span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
    let duration = signed.and_then(|signed| Duration::try_from(signed).ok());
    duration
        .filter(|duration| (Duration::from_secs(SECONDS)..=MAX_DURATION).contains(duration))
        .ok_or_else(|| {
            format!("expected a time from {SECONDS}s to 36500d, such as 90s, 10m, 12h or 30d")
        })
}
