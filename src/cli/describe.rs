//! `quantd plan` and `quantd inspect`. They read only headers, also from the Hub.

use anyhow::ensure;
use clap::Args;
use serde_json::json;

use super::input::{self, Input};
use super::model::ModelArguments;
use super::options::JobOptions;
use super::progress::duration;
use super::terminal::{self, Interrupt};
use crate::devices::DeviceChoice;
use crate::engine::kernels::cuda;
use crate::engine::plan::{Hardware, PlanSummary, Processor, RuntimeFit, TensorDecision};
use crate::render::{self, Cell, Style, Table};
use crate::server::service::TensorInfo;
use crate::transfer::publish::Publishing;

#[derive(Args)]
pub struct InspectArguments {
    /// A weight file, a model's folder, a tar or zip of one, or hf://org/name@revision.
    #[arg(value_hint = clap::ValueHint::AnyPath)]
    #[arg(value_parser = input::named)]
    model: String,

    /// Print JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    model: ModelArguments,

    /// Print JSON.
    #[arg(long)]
    json: bool,

    /// What the job would run on, which decides its tokens and its time.
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: DeviceChoice,

    #[command(flatten)]
    options: JobOptions,
}

pub async fn plan(
    PlanArguments { model, json, device, options }: PlanArguments,
) -> anyhow::Result<()> {
    let [options] = &options.0[..] else { anyhow::bail!("a plan is of one --scheme") };
    let interrupt = Interrupt::catch()?;
    let input = model.open(false, &std::env::temp_dir(), &interrupt).await?;
    let processor = match device {
        DeviceChoice::Cuda => Processor::Gpu,
        DeviceChoice::Auto if cuda::device_count().is_ok() => Processor::Gpu,
        _ => Processor::this_cpu(),
    };
    let plan = input
        .plan(options, &Publishing::default(), Hardware::any(processor), &interrupt)
        .await?
        .summary();
    if json { terminal::print_json(&plan) } else { terminal::print(&describe(&plan)) }?;
    ensure!(plan.runnable, "the job would be refused");
    Ok(())
}

/// The totals come last, where a terminal leaves them in sight.
fn describe(plan: &PlanSummary) -> String {
    let row = |tensor: &TensorDecision| {
        let sizes = [tensor.sizes.original_bytes, tensor.sizes.output_bytes]
            .map(|bytes| Cell::bytes(Some(bytes)));
        [Cell::text(&tensor.name), Cell::shape(&tensor.shape), Cell::text(tensor.outcome())]
            .into_iter()
            .chain(sizes)
            .collect()
    };
    let headings = vec!["Tensor", "Shape", "Result", "Before", "After"];
    let table =
        Table { headings, rows: plan.tensors.iter().map(row).collect() }.render(Style::Text);
    let before = render::bytes(plan.sizes.original_bytes);
    let after = render::bytes(plan.sizes.output_bytes);
    let bits = Cell::fixed(plan.sizes.bits_per_weight, 2, "").render(Style::Text);
    let warnings = plan.warnings.iter().map(|warning| format!("Warning: {}", warning.message));
    let blockers = plan.blockers.iter().map(|blocker| format!("Blocker: {}", blocker.message));
    let notes: String =
        warnings.chain(blockers).map(|line| Style::Text.escape(&line) + "\n").collect();
    let bound = if plan.sizes_are_upper_bounds { "at most " } else { "" };
    let memory = plan
        .memory_bytes
        .map(|bytes| format!("Running the model needs {}\n", render::bytes(bytes)));
    let memory = memory.unwrap_or_default();
    let loading =
        plan.runnable.then(|| format!("Loads in: {}\n", RuntimeFit::loading(&plan.runtimes)));
    let loading = loading.unwrap_or_default();
    let text = plan.calibration.as_ref().zip(plan.calibration_tokens);
    let text = text
        .map(|(text, tokens)| format!(" on {tokens} tokens of {text} text"))
        .unwrap_or_default();
    let (effort, time, device) =
        (plan.effort, duration(plan.estimated_seconds), &plan.estimated_for);
    let time = plan.runnable.then(|| format!("Effort {effort}{text}: about {time} on {device}\n"));
    let adapter = plan.adapter.as_ref().map(|words| format!("Adapter: {words}\n"));
    let carried = plan.tensors.iter().filter(|tensor| tensor.is_carried_over()).count();
    let carried = (carried > 0)
        .then(|| format!("Carried over: {carried} tensors keep the release's codes\n"));
    let facts = String::from_iter([adapter, carried, time].into_iter().flatten());
    format!(
        "{table}\n{before} -> {bound}{after}, {bits} bits a weight\n{loading}{facts}{memory}{notes}"
    )
}

pub async fn inspect(InspectArguments { model, json }: InspectArguments) -> anyhow::Result<()> {
    let interrupt = Interrupt::catch()?;
    let input = Input::open(&model, false, &std::env::temp_dir(), &interrupt).await?;
    let checkpoint = input.checkpoint(&interrupt).await?;
    let (bytes, tool) = (checkpoint.weight_bytes(), checkpoint.quantization.tool());
    let weights: u64 = checkpoint.tensors.iter().map(|tensor| tensor.elements()).sum();
    let tensors: Vec<TensorInfo> = checkpoint.tensors.into_iter().map(Into::into).collect();
    if json {
        let files: Vec<_> = input
            .files
            .iter()
            .map(|file| json!({"path": file.path, "bytes": file.source.size()}))
            .collect();
        return terminal::print_json(
            &json!({"bytes": input.bytes(), "files": files, "quantization": tool, "tensors": tensors}),
        );
    }
    let row = |tensor: &TensorInfo| {
        let stored_as = Cell::text(tensor.scheme.as_ref().unwrap_or(&tensor.dtype));
        vec![
            Cell::text(&tensor.name),
            Cell::shape(&tensor.shape),
            stored_as,
            Cell::bytes(Some(tensor.bytes)),
        ]
    };
    let table = Table {
        headings: vec!["Tensor", "Shape", "Type", "Size"],
        rows: tensors.iter().map(row).collect(),
    };
    let tool = tool
        .map(|tool| format!(", quantized with {}", Style::Text.escape(tool)))
        .unwrap_or_default();
    let totals =
        format!("{} tensors, {weights} weights, {}{tool}", tensors.len(), render::bytes(bytes));
    terminal::print(&format!("{}\n{totals}", table.render(Style::Text)))
}
