//! `quantd compare`.

use anyhow::{bail, ensure};
use clap::Args;
use serde_json::json;

use super::input::{self, Input};
use super::remote::{Remote, ServerArguments};
use super::terminal::{self, Interrupt};
use super::{Exit, options};
use crate::devices::DeviceChoice;
use crate::engine::base::{Progress, names};
use crate::engine::compare::{ROW_PROGRESS, Row};
use crate::engine::options::{FromField, Options, Size, Text};
use crate::render::ReportFormat;
use crate::server::service::Comparison;
use crate::transfer::texts::Purpose;

#[derive(Args)]
pub struct Arguments {
    /// Each original, and then its quantized copy.
    #[arg(value_name = "ORIGINAL QUANTIZED", value_hint = clap::ValueHint::AnyPath, required_unless_present = "job", value_parser = input::named)]
    models: Vec<String>,

    /// A job on the server, instead of files. Repeat it for more.
    #[arg(long, value_name = "ID", conflicts_with = "models")]
    job: Vec<String>,

    /// The size target: one for all rows, or one for each. A miss exits with 3.
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = size)]
    max_bytes: Vec<u64>,

    /// Run both models of each row, and report how their predictions differ.
    #[arg(long)]
    evaluate: bool,

    /// A text to evaluate on, in place of the built-in one. It implies --evaluate.
    #[arg(long, value_name = "FILE", value_parser = text_file)]
    evaluation_text: Option<Text>,

    /// Where to run models that are files.
    #[arg(long, value_enum, ignore_case = true, default_value = "auto", conflicts_with = "job")]
    device: DeviceChoice,

    /// `text`, `json`, `markdown`, `csv` or `html`.
    #[arg(long, default_value = "text", value_parser = names::parse::<ReportFormat>)]
    format: ReportFormat,

    /// Print JSON, as --format json does.
    #[arg(long, conflicts_with = "format")]
    json: bool,

    #[command(flatten)]
    server: ServerArguments,
}

fn size(text: &str) -> anyhow::Result<u64> {
    Ok(Size::from_field("max_bytes", text.into())?.0)
}

fn text_file(path: &str) -> anyhow::Result<Text> {
    Ok(Text::from_field("evaluation_text", options::read_text(path, Purpose::Evaluation)?.into())?)
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let (interrupt, Arguments { models, job, max_bytes, .. }) = (Interrupt::catch()?, &arguments);
    ensure!(
        models.len() % 2 == 0,
        "name the models in pairs: each original, and then its quantized copy"
    );
    let count = job.len() + models.len() / 2;
    ensure!(
        max_bytes.len() <= 1 || max_bytes.len() == count,
        "give one --max-bytes, or one for each of the {count} rows"
    );
    let targets = max_bytes.iter().copied().map(Some).cycle().chain(std::iter::repeat(None));
    let mut rows = Vec::new();
    if job.is_empty() {
        for (pair, target) in models.chunks(2).zip(targets) {
            rows.push(of_pair(&pair[0], &pair[1], target, &arguments, &interrupt).await?);
        }
    } else {
        let requests =
            job.iter().zip(targets).map(|(id, target)| json!({"job_id": id, "max_bytes": target}));
        let Arguments { evaluate, evaluation_text, .. } = &arguments;
        let mut request = json!({"rows": Vec::from_iter(requests)});
        if *evaluate || evaluation_text.is_some() {
            (request["evaluate"], request["evaluation_text"]) =
                (true.into(), json!(evaluation_text));
        }
        rows = interrupt.during(of_jobs(&arguments.server.connect()?, &request)).await?;
    }
    let format = if arguments.json { ReportFormat::Json } else { arguments.format };
    terminal::print(&format.comparison(&rows, None))?;
    let failed: Vec<_> =
        rows.iter().filter(|row| row.passed == Some(false)).map(|row| &row.name).collect();
    if !failed.is_empty() {
        bail!(Exit::Missed(format!("these rows fail: {}", names::list(&failed))));
    }
    Ok(())
}

async fn of_pair(
    original: &str,
    quantized: &str,
    max_bytes: Option<u64>,
    arguments: &Arguments,
    interrupt: &Interrupt,
) -> anyhow::Result<Row> {
    let open = async |name| {
        let input = Input::open(name, true, &std::env::temp_dir(), interrupt).await?;
        anyhow::Ok((input.checkpoint(interrupt).await?, input))
    };
    let ((before, _original), (after, _quantized)) =
        (open(original).await?, open(quantized).await?);
    let row = Row {
        name: input::label(quantized),
        original_path: Some(original.to_owned()),
        max_bytes,
        ..Row::default()
    };
    let options =
        Options { evaluation_text: arguments.evaluation_text.clone(), ..Options::default() };
    let evaluates = arguments.evaluate || options.evaluation_text.is_some();
    let devices = evaluates.then(|| arguments.device.open(Some(1))).transpose()?;
    let measure = move |progress: &Progress| {
        progress.expect(ROW_PROGRESS);
        let row = row.measured(Some(&before), Some(&after), progress)?.judged();
        let Some(mut device) = devices.and_then(|mut it| it.opened.pop()) else { return Ok(row) };
        Ok(row.evaluated([&before, &after], &options, |pair| device.evaluate(pair, progress))?)
    };
    interrupt.blocking(terminal::percent_bar("Comparing"), measure).await
}

async fn of_jobs(remote: &Remote, request: &serde_json::Value) -> anyhow::Result<Vec<Row>> {
    let mut comparison: Comparison = remote.post(&["comparisons"], request).await?;
    while !comparison.state.is_final() {
        comparison = remote.get(&["comparisons", &comparison.id], &[("wait", "30")]).await?;
    }
    remote.delete(&["comparisons", &comparison.id]).await?;
    match comparison.error {
        Some(failure) => bail!("the comparison failed: {}", failure.detail),
        None => Ok(comparison.rows),
    }
}
