//! `quantd quantize`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::Ending;
use super::input::{self, Input};
use super::model::{Model, named_base};
use super::options::JobOptions;
use super::output::Output;
use super::remote::Remote;
use super::resume::LayerFolder;
use super::terminal::{self, Interrupt};
use crate::engine::base::{Progress, names};
use crate::engine::io::{LayerStore, WrittenFile};
use crate::engine::job::{Device, Work};
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::engine::report::{Check, Report};
use crate::server::config::DeviceChoice;
use crate::server::rendering::ReportFormat;
use crate::server::service::FileInfo;
use crate::server::store::DeviceClass;
use crate::server::worker;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    input: Model,

    /// A new or empty folder for the result. A name such as `small.safetensors` takes a lone file.
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,

    /// Also save the whole report, as .html, .json, .md, .csv or .txt. Repeat it for more.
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

    #[command(flatten)]
    options: JobOptions,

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

#[derive(Serialize)]
struct Finished {
    /// Null unless a server did the work.
    job_id: Option<String>,
    device: Option<String>,
    files: Vec<FileInfo>,
    #[serde(flatten)]
    report: Report,
    #[serde(skip)]
    layers: Option<LayerFolder>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let (interrupt, JobOptions(options)) = (Interrupt::catch()?, &arguments.options);
    let name = arguments.name.clone().unwrap_or_else(|| input::label(&arguments.input.model));
    ensure!(
        arguments.resume.is_none() || options.is_calibrated(),
        "--resume applies to a job that is calibrated"
    );
    let output = Output::prepare(&arguments.output)?;
    let mut finished = match &arguments.server {
        Some(url) => {
            on_server(
                &Remote::new(url, arguments.api_key.as_deref())?,
                &arguments,
                &name,
                &output,
                &interrupt,
            )
            .await?
        }
        None => in_process(&arguments, &output, &interrupt).await?,
    };
    output.commit()?;
    for (path, format) in &arguments.report {
        let text = format.report(&finished.report, Some(&name), options);
        let written = std::fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| std::fs::File::create_new(path)?.write_all(text.as_bytes()));
        written.with_context(|| {
            format!("the result is saved, but `{}` cannot be written", path.display())
        })?;
    }
    finished.layers.take().map(LayerFolder::remove).transpose()?;
    if arguments.json {
        terminal::print_json(&finished)?;
    } else {
        terminal::print(&finished.report.render_brief())?;
        terminal::note(&format!("Wrote {}", arguments.output.display()));
    }
    let missed: Vec<_> =
        finished.report.checks.iter().filter(|check| !check.passed).map(Check::describe).collect();
    if !missed.is_empty() {
        bail!(Ending::Missed(format!("the result misses its limits: {}", missed.join("; "))));
    }
    Ok(())
}

async fn checked_plan(
    input: &Input,
    options: &Options,
    output: &Output,
    interrupt: &Interrupt,
) -> anyhow::Result<Plan> {
    let plan = input.plan(options, interrupt).await?.runnable()?;
    let files: Vec<_> =
        plan.files.iter().map(|file| (file.path.as_str(), plan.bounded(file.bytes()))).collect();
    output.check(&files).map(|()| plan)
}

async fn in_process(
    arguments: &Arguments,
    output: &Output,
    interrupt: &Interrupt,
) -> anyhow::Result<Finished> {
    let mut devices = worker::open_devices(arguments.device, Some(1), false)?.remove(0);
    let (model, JobOptions(options)) = (&arguments.input, &arguments.options);
    if input::is_on_hub(&model.model) {
        // What the headers can reveal is worth knowing before a long download.
        let headers = model.open(false, output.scratch(), interrupt).await?;
        checked_plan(&headers, options, output, interrupt).await?;
    }
    let input = model.open(true, output.scratch(), interrupt).await?;
    let input = input.with_imatrix(arguments.imatrix.as_deref())?;
    let plan = checked_plan(&input, options, output, interrupt).await?;
    devices
        .reason
        .iter()
        .for_each(|reason| terminal::note(&format!("Using the CPU, since {reason}")));
    let (draft, scratch) = (output.draft(), output.scratch().to_owned());
    let bar = terminal::bar("Quantizing", input.bytes());
    let (resume, options) = (arguments.resume.clone(), options.clone());
    let compute = move |progress: &Progress| {
        let device: &mut Device =
            devices.best_for(DeviceClass::Auto).context("there is no device")?;
        let open = |parent: PathBuf| {
            LayerFolder::open(&parent, &input, &options, &device.kind(), progress)
        };
        let layers = resume.map(open).transpose()?;
        let outcome = device.run(Work {
            plan: &plan,
            destination: &draft,
            scratch: &scratch,
            progress,
            notes: None,
            shared: None,
            layers: layers.as_ref().map(|folder| folder as &dyn LayerStore),
        })?;
        let files = outcome.files.into_iter().map(|WrittenFile { path, bytes, sha256 }| FileInfo {
            path,
            bytes,
            sha256,
        });
        Ok(Finished {
            job_id: None,
            device: Some(device.id.clone()),
            files: files.collect(),
            report: outcome.report,
            layers,
        })
    };
    interrupt.blocking(bar, compute).await
}

async fn on_server(
    remote: &Remote,
    arguments: &Arguments,
    name: &str,
    output: &Output,
    interrupt: &Interrupt,
) -> anyhow::Result<Finished> {
    let (Model { model, adapter }, JobOptions(options)) = (&arguments.input, &arguments.options);
    let mut request = json!(options);
    (request["name"], request["priority"]) = (json!(name), json!(arguments.priority));
    (request["cache"], request["device"]) = (json!(!arguments.no_cache), json!(arguments.device));
    let open = async |name: &str| Input::open(name, true, output.scratch(), interrupt).await;
    let upload = async |name: &str, input: &Input| {
        if !input.ignored.is_empty() {
            terminal::note(&format!("Not sending {}", names::list(&input.ignored)));
        }
        interrupt.during(remote.upload(&input::label(name), &input.files)).await
    };
    match adapter {
        Some(adapter) if input::is_on_hub(adapter) => request["adapter_source"] = json!(adapter),
        Some(adapter) => {
            request["adapter_id"] = json!(upload(adapter, &open(adapter).await?).await?)
        }
        None => {}
    }
    if input::is_on_hub(model) && arguments.imatrix.is_none() {
        request["source"] = json!(model);
    } else {
        let input = open(model).await?.with_imatrix(arguments.imatrix.as_deref())?;
        // Only the server has both a base and its adapter.
        if adapter.is_none() && named_base(input.files.clone()).await?.is_none() {
            checked_plan(&input, options, output, interrupt).await?;
        }
        request["checkpoint_id"] = json!(upload(model, &input).await?);
    }
    let job = interrupt.during(remote.submit(&request)).await?;
    let job = remote.follow(job, interrupt).await?;
    let fetch = async {
        remote.download(&job, output).await?;
        remote.get(&["jobs", &job.id, "report"], &[]).await
    };
    let report = interrupt.during(fetch).await?;
    Ok(Finished {
        job_id: Some(job.id),
        device: job.device,
        files: job.files,
        report,
        layers: None,
    })
}
