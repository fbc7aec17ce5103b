//! The command line.

mod compare;
mod contained;
mod describe;
mod environment;
mod health;
mod hub_cache;
mod input;
mod jobs;
mod keys;
mod model;
mod options;
mod output;
mod progress;
mod publish;
mod quantize;
mod remote;
mod resume;
mod terminal;
mod verify;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracing_subscriber::EnvFilter;

use crate::engine::base::contained::SUBCOMMAND;
use crate::server::config::{LogFormat, ServeConfig, StorageConfig, WorkerConfig};
use crate::server::{api, node, serve};

const EXIT_CODES: &str = "Exit codes: 0 success, 1 failure, 2 wrong usage, 3 a limit or target was missed or a result is graded `broken`, 130 interrupted.";

/// Every other failure ends with 1.
#[derive(Debug, thiserror::Error)]
enum Exit {
    #[error("{0}")]
    Missed(String),
    #[error("interrupted")]
    Interrupted,
}

/// A quantization service for model checkpoints.
#[derive(Parser)]
#[command(name = "quantd", version, after_help = EXIT_CODES)]
enum Command {
    /// Quantize a model, here or on a server, and report on the result.
    Quantize(Box<quantize::Arguments>),
    /// Show what `quantize` would do and how large its result would be.
    Plan(Box<describe::PlanArguments>),
    /// List a checkpoint's tensors.
    Inspect(describe::InspectArguments),
    /// Set quantized models beside their originals, or jobs beside each other.
    Compare(compare::Arguments),
    /// List a server's jobs, or act on one.
    Jobs(jobs::Arguments),
    /// Run the HTTP API and its workers.
    Serve(Box<ServeConfig>),
    /// Run only workers, one for each GPU, as part of a cluster.
    Worker(Box<WorkerConfig>),
    /// Bring the database up to this version.
    Migrate(StorageConfig),
    /// Check every stored file, and list those that are damaged.
    Verify(StorageConfig),
    /// Manage API keys and their tenants' quotas.
    Keys(keys::Arguments),
    /// Succeed if the server or worker on this host is ready.
    Health(health::Arguments),
    /// Print the OpenAPI document.
    Openapi,
    /// Print a shell's completions.
    Completions { shell: clap_complete::Shell },
}

/// Runs the `quantd` command with this process's arguments.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == SUBCOMMAND) {
        let served = contained::run(&Vec::from_iter(std::env::args().skip(2)));
        return served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let command = Command::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(&format!("quantd: {error:#}"));
            ExitCode::from(match error.downcast_ref() {
                Some(Exit::Missed(_)) => 3,
                Some(Exit::Interrupted) => 130,
                None => 1,
            })
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Quantize(arguments) => quantize::run(*arguments).await,
        Command::Plan(arguments) => describe::plan(*arguments).await,
        Command::Inspect(arguments) => describe::inspect(arguments).await,
        Command::Compare(arguments) => compare::run(arguments).await,
        Command::Jobs(arguments) => jobs::run(arguments).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "quantd", &mut script);
            terminal::print(&String::from_utf8(script)?)
        }
        Command::Serve(config) => {
            start_logging(&config.node.log, config.node.log_format)?;
            serve::serve(*config).await
        }
        Command::Worker(config) => {
            start_logging(&config.node.log, config.node.log_format)?;
            serve::work(*config).await
        }
        Command::Migrate(config) => {
            start_logging("info", LogFormat::Text)?;
            node::migrate(&config).await?;
            terminal::print("the database is up to date")
        }
        Command::Verify(config) => verify::run(config).await,
        Command::Keys(arguments) => keys::run(arguments).await,
        Command::Health(arguments) => health::run(arguments).await,
        Command::Openapi => terminal::print_json(&api::document()),
    }
}

fn start_logging(filter: &str, format: LogFormat) -> anyhow::Result<()> {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter)?)
        .with_target(false)
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    Ok(())
}
