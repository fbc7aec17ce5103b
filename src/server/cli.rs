//! The command line.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use super::config::ServeConfig;
use super::{api, serve};

/// A quantization service for model checkpoints.
#[derive(Parser)]
#[command(name = "quantd", version)]
enum Command {
    /// Run the HTTP API and its workers.
    Serve(Box<ServeConfig>),
    /// Print the OpenAPI document.
    Openapi,
}

/// Runs the `quantd` command with this process's arguments.
pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(config) => run_server(*config),
        Command::Openapi => print_openapi(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("quantd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_server(config: ServeConfig) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&config.log)?)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
    tokio::runtime::Runtime::new()?.block_on(serve::serve(config))
}

fn print_openapi() -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", api::document().to_pretty_json()?)?)
}
