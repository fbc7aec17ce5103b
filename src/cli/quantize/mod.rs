//! `quantd quantize`.

mod in_process;
mod on_server;
mod series;
mod target;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use self::target::OutputTarget;
use super::Exit;
use super::input::{self, Input};
use super::model::ModelArguments;
use super::options::JobOptions;
use super::remote::Remote;
use super::resume::LayerFolder;
use super::terminal::{self, Interrupt};
use crate::devices::DeviceChoice;
use crate::engine::compare::Row;
use crate::engine::options::Options;
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::{Check, Location, Report};
use crate::render::{self, ReportFormat, code_block};
use crate::transfer::digests::FileInfo;
use crate::transfer::publish::labels;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    input: ModelArguments,

    // Parsing the options reads `output`, which clap removes once that field is parsed, so they come first.
    #[command(flatten)]
    options: JobOptions,

    /// A new or empty folder for the result. A name such as `small.safetensors` takes a lone file, and
    /// `small.gguf` or `small.onnx` implies its --runtime. Or where to publish it: s3://bucket/prefix, hf://org/name or ollama://name, or several between
    /// commas. With several schemes, each result gets a place of its own there.
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,

    /// Replace the model that is published at --output.
    #[arg(long)]
    overwrite: bool,

    /// The original's id on the Hub, for a published model card [default: that of an hf:// model].
    #[arg(long, value_name = "ORG/NAME")]
    base_model: Option<String>,

    /// Also save the whole report, or the comparison of several schemes, as .html, .json, .md, .csv or .txt. Repeat it for more.
    #[arg(long, value_name = "FILE", value_parser = report_file)]
    report: Vec<(PathBuf, ReportFormat)>,

    /// An importance matrix from llama.cpp, for GGUF's schemes.
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,

    /// Keep a calibration's finished layers in this folder. If it is stopped, the same command goes
    /// on from there. A server does this by itself.
    #[arg(long, value_name = "FOLDER", conflicts_with = "server")]
    resume: Option<PathBuf>,

    /// Print the files and the whole report as JSON.
    #[arg(long)]
    json: bool,

    /// Where to compute.
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: DeviceChoice,

    /// A label for the report and the job [default: the model's name].
    #[arg(long)]
    name: Option<String>,

    /// Have this server do the work. An upload that was cut off goes on where it stopped.
    #[arg(long, env = "QUANTD_SERVER", value_name = "URL", help_heading = "Server")]
    server: Option<String>,

    /// The server's API key.
    #[arg(long, env = "QUANTD_API_KEY", hide_env_values = true, help_heading = "Server")]
    api_key: Option<String>,

    /// The job's place in the server's queue.
    #[arg(long, requires = "server", value_parser = ["high", "normal", "low"], ignore_case = true, help_heading = "Server")]
    priority: Option<String>,

    /// Compute the result even if the server has it already.
    #[arg(long, requires = "server", help_heading = "Server")]
    no_cache: bool,
}

fn report_file(text: &str) -> Result<(PathBuf, ReportFormat), &'static str> {
    let path = Path::new(text);
    let format =
        match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "html" | "htm" => ReportFormat::Html,
            "json" => ReportFormat::Json,
            "md" => ReportFormat::Markdown,
            "csv" => ReportFormat::Csv,
            "txt" => ReportFormat::Text,
            _ => return Err("expected a name that ends in .html, .json, .md, .csv or .txt"),
        };
    if path.symlink_metadata().is_ok() {
        return Err("the file exists; remove it, or choose another name");
    }
    Ok((path.to_owned(), format))
}

struct RequestedResult {
    name: String,
    options: Options,
    target: OutputTarget,
}

#[derive(Serialize)]
struct Finished {
    /// This is null unless a server did the work.
    job_id: Option<String>,
    device: Option<String>,
    files: Vec<FileInfo>,
    #[serde(flatten)]
    report: Report,
    #[serde(skip)]
    layers: Option<LayerFolder>,
}

impl Finished {
    /// Has the report's command name the place where the result now is.
    fn locate(&mut self, options: &Options, location: &Location) {
        let paths = Vec::from_iter(self.files.iter().map(|file| file.path.as_str()));
        self.report.command = self.report.command_at(options.runtime, &paths, location);
    }

    fn row(&self, name: String, options: &Options) -> Row {
        let Report { summary, model_quality, output_quality, checks, warnings, .. } = &self.report;
        let row = Row {
            name,
            job_id: self.job_id.clone(),
            scheme: Some(options.scheme.to_string()),
            output_quality: output_quality.clone(),
            embedding_quality: self.report.embedding_quality.clone(),
            // All results have the one original.
            original_path: Some(String::new()),
            ..Row::default()
        };
        row.of_result(summary, model_quality.clone(), checks, warnings).judged()
    }
}

impl Arguments {
    fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| input::label(&self.input.model))
    }

    fn wanted(&self) -> anyhow::Result<Vec<RequestedResult>> {
        let JobOptions(all) = &self.options;
        let labels = labels(&Vec::from_iter(all.iter().map(|options| options.scheme)));
        let wanted = |(options, label): (&Options, String)| {
            let label = (all.len() > 1).then_some(label);
            let name =
                label.as_ref().map_or(self.name(), |label| format!("{} ({label})", self.name()));
            Ok(RequestedResult {
                name,
                options: options.clone(),
                target: OutputTarget::prepare(self, label.as_deref())?,
            })
        };
        all.iter().zip(labels).map(wanted).collect()
    }
}

impl RequestedResult {
    async fn checked_plan(
        &self,
        input: &Input,
        hardware: Hardware,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Plan> {
        self.target.publishing.check_inputs(&input.storage_paths)?;
        let plan = input
            .plan(&self.options, &self.target.publishing, hardware, interrupt)
            .await?
            .runnable()?;
        self.target.check(&plan).map(|()| plan)
    }
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let (interrupt, JobOptions(options)) = (Interrupt::catch()?, &arguments.options);
    ensure!(
        arguments.resume.is_none() || options.iter().all(|it| it.is_calibrated() && !it.smallest),
        "--resume applies to a job that is calibrated, and does not search for the --smallest mix"
    );
    let wanted = arguments.wanted()?;
    let (names, locations): (Vec<_>, Vec<_>) =
        wanted.iter().map(|it| (it.name.clone(), it.target.location())).unzip();
    let mut to_keep = Vec::new();
    let ending = match &arguments.server {
        Some(url) => {
            let remote = Remote::new(url, arguments.api_key.as_deref())?;
            on_server::run(&remote, &arguments, wanted, &mut to_keep, &interrupt).await
        }
        None => in_process::run(&arguments, wanted, &mut to_keep, &interrupt).await,
    };
    let mut finished = target::keep_all(to_keep, ending)?;
    let mut rows = Vec::new();
    for (((finished, options), name), location) in
        finished.iter_mut().zip(options).zip(names).zip(locations)
    {
        location.inspect(|location| finished.locate(options, location));
        rows.push(finished.row(name, options));
    }
    for (path, format) in &arguments.report {
        let text = match &finished[..] {
            [only] => format.report(&only.report, Some(&arguments.name()), &options[0]),
            _ => format.comparison(&rows, Some(&arguments.name())),
        };
        let written = std::fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| std::fs::File::create_new(path)?.write_all(text.as_bytes()));
        written.with_context(|| {
            format!("the result is saved, but `{}` cannot be written", path.display())
        })?;
    }
    finished.iter_mut().filter_map(|it| it.layers.take()).try_for_each(LayerFolder::remove)?;
    match (&finished[..], arguments.json) {
        ([only], true) => terminal::print_json(only)?,
        ([only], false) => terminal::print(&render::report::brief(&only.report))?,
        (all, true) => terminal::print_json(&json!({"results": all, "rows": rows}))?,
        (all, false) => {
            let commands = all.iter().filter_map(|it| it.report.command.as_deref());
            let commands = String::from_iter(commands.map(code_block));
            let heading = if commands.is_empty() { "" } else { "\nRun them\n\n" };
            terminal::print(&(ReportFormat::Text.comparison(&rows, None) + heading + &commands))?
        }
    }
    let checks = finished.iter().flat_map(|finished| &finished.report.checks);
    let missed: Vec<_> = checks.filter(|check| !check.passed).map(Check::describe).collect();
    if !missed.is_empty() {
        bail!(Exit::Missed(format!("the result misses its limits: {}", missed.join("; "))));
    }
    Ok(())
}
