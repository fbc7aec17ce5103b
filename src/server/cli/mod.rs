//! The command line.

mod health;
mod keys;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use super::config::{DatabaseConfig, LogFormat, NodeConfig, ServeConfig, WorkerConfig};
use super::{api, node, serve};

/// A quantization service for model checkpoints.
#[derive(Parser)]
#[command(name = "quantd", version)]
enum Command {
    /// Run the HTTP API and its workers.
    Serve(Box<ServeConfig>),
    /// Run only workers, one for each GPU, as part of a cluster.
    Worker(Box<WorkerConfig>),
    /// Bring the database up to this version.
    Migrate(DatabaseConfig),
    /// Manage API keys and their tenants' quotas.
    Keys(keys::Arguments),
    /// Succeed if the server or worker on this host is ready.
    Health(health::Arguments),
    /// Print the OpenAPI document.
    Openapi,
}

/// Runs the `quantd` command with this process's arguments.
pub fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("quantd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(config) => {
            start_logging(&config.node)?;
            serve::serve(*config).await
        }
        Command::Worker(config) => {
            start_logging(&config.node)?;
            serve::work(*config).await
        }
        Command::Migrate(config) => {
            node::connect(&config).await?.migrate().await?;
            Ok(writeln!(std::io::stdout(), "the database is up to date")?)
        }
        Command::Keys(arguments) => keys::run(arguments).await,
        Command::Health(arguments) => health::run(arguments).await,
        Command::Openapi => {
            Ok(writeln!(std::io::stdout(), "{}", api::document().to_pretty_json()?)?)
        }
    }
}

fn start_logging(config: &NodeConfig) -> anyhow::Result<()> {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&config.log)?)
        .with_target(false)
        .with_writer(std::io::stderr);
    match config.log_format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}
