//! `quantd jobs`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::output::Output;
use super::remote::{EarlyFiles, Remote, ServerArguments};
use super::terminal::{self, Interrupt};
use crate::engine::base::names::{self, Named};
use crate::engine::report::{Grade, Report};
use crate::render::{self, Cell, Style, Table};
use crate::server::service::{Job, Publication};
use crate::server::store::State;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,

    /// List only jobs that are `queued`, `running`, `succeeded`, `failed` or `cancelled`.
    #[arg(long, value_parser = names::parse::<State>)]
    state: Option<State>,

    /// How many to list, newest first.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,

    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    server: ServerArguments,
}

#[derive(Subcommand)]
enum Action {
    /// Show a job and, if it has one, its report.
    Show { id: String },
    /// Save a job's result, and check it.
    Download {
        id: String,
        /// A new or empty folder.
        #[arg(short, long, value_name = "PATH")]
        output: PathBuf,
    },
    /// Stop a job.
    Cancel { id: String },
    /// Delete a finished job with its result.
    Delete { id: String },
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    Interrupt::catch()?.during(act(&arguments.server.connect()?, &arguments)).await
}

async fn act(
    remote: &Remote,
    Arguments { action, state, limit, json, .. }: &Arguments,
) -> anyhow::Result<()> {
    let job: Job = match action {
        None => {
            let state = state.map(|state| state.to_string()).unwrap_or_default();
            let limit = limit.to_string();
            let items: Vec<Job> =
                remote.list("jobs", &[("state", &state), ("limit", &limit)]).await?;
            return if *json {
                terminal::print_json(&items)
            } else {
                terminal::print(&table(&items))
            };
        }
        Some(Action::Delete { id }) => return remote.delete(&["jobs", id]).await,
        Some(Action::Cancel { id }) => remote.post(&["jobs", id, "cancel"], &json!({})).await?,
        Some(Action::Show { id }) => remote.get(&["jobs", id], &[]).await?,
        Some(Action::Download { id, output }) => {
            let (output, job) = (Output::prepare(output)?, remote.get(&["jobs", id], &[]).await?);
            remote.download(&job, &output, EarlyFiles::default()).await?;
            output.commit().map(|_| job)?
        }
    };
    if *json {
        return terminal::print_json(&job);
    }
    terminal::print(&table(std::slice::from_ref(&job)))?;
    for Publication { destination, state, error, .. } in &job.publications {
        let cause = error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        terminal::print(&Style::Text.escape(&format!("{destination}: {state}{cause}")))?;
    }
    if let Some(failure) = &job.error {
        terminal::print(&format!("\n{}: {}", failure.code, Style::Text.escape(&failure.detail)))?;
    } else if job.state == State::Succeeded && matches!(action, Some(Action::Show { .. })) {
        let report: Report = remote.get(&["jobs", &job.id, "report"], &[]).await?;
        terminal::print(&format!("\n{}", render::report::brief(&report)))?;
    }
    Ok(())
}

fn table(jobs: &[Job]) -> String {
    let row = |job: &Job| {
        let state = match job.state {
            State::Running => {
                let stage = job.stage.map(|stage| format!(" ({stage})")).unwrap_or_default();
                format!("running{stage}, {:.0}%", 100.0 * job.progress)
            }
            _ if job.checks.iter().any(|check| !check.passed && check.is_of_a_limit()) => {
                "missed limits".to_owned()
            }
            state => state.to_string(),
        };
        let grade = job.output_quality.as_ref().map(|quality| quality.grade);
        let grade = grade.or(job.embedding_quality.as_ref().map(|quality| quality.grade));
        let texts = [
            job.id.as_str(),
            job.name.as_deref().unwrap_or_default(),
            job.options["scheme"].as_str().unwrap_or_default(),
            &state,
            grade.or(job.model_quality.as_ref().and_then(|it| it.grade)).map_or("", Grade::name),
            &job.created_at,
        ];
        let summary = job.summary.as_ref();
        let figures = [
            Cell::bytes(summary.map(|summary| summary.sizes.output_bytes)),
            Cell::fixed(summary.and_then(|summary| summary.errors.sqnr_db), 1, " dB"),
            Cell::precise(job.model_quality.as_ref().map(|quality| quality.kl_divergence)),
        ];
        texts.into_iter().map(Cell::text).chain(figures).collect()
    };
    let headings =
        vec!["Id", "Name", "Scheme", "State", "Grade", "Created", "Size", "SQNR", "KL divergence"];
    Table { headings, rows: jobs.iter().map(row).collect() }.render(Style::Text)
}
