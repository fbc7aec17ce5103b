//! Makes the results in this process, one after the other.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::series::Series;
use super::{Arguments, Finished, OutputTarget, RequestedResult};
use crate::cli::environment;
use crate::cli::input::{self, Input};
use crate::cli::progress::{ProgressDisplay, stage_name};
use crate::cli::publish::publish;
use crate::cli::resume::LayerFolder;
use crate::cli::terminal::{self, Interrupt};
use crate::devices::Devices;
use crate::engine::base::{Forecast, Progress, lock};
use crate::engine::checkpoint::IMATRIX;
use crate::engine::io::{LayerStore, Scratch, WrittenFile};
use crate::engine::job::{Device, Work};
use crate::engine::plan::{Hardware, Plan};
use crate::transfer::digests::{FileInfo, take_texts};
use crate::transfer::publish::{Address, Card, Origin, PackagedFile, Publisher};

#[derive(Clone)]
struct Runner {
    device: Arc<Mutex<Device>>,
    input: Input,
    resume: Option<PathBuf>,
    /// Several results share their sampled text and the original's predictions here.
    batch_cache: Option<Arc<Scratch>>,
}

/// Adds to `to_keep` each result that is finished, and is to stay on this machine.
pub(super) async fn run(
    arguments: &Arguments,
    all: Vec<RequestedResult>,
    to_keep: &mut Vec<OutputTarget>,
    interrupt: &Interrupt,
) -> anyhow::Result<Vec<Finished>> {
    let open_destinations = |wanted: &RequestedResult| {
        let open = |address| environment::publisher(&address).map(|publisher| (address, publisher));
        wanted.target.publishing.addresses()?.into_iter().map(open).collect()
    };
    let destinations: Vec<Vec<_>> =
        all.iter().map(open_destinations).collect::<anyhow::Result<_>>()?;
    let Devices { mut opened, fallback_reason } = arguments.device.open(Some(1))?;
    let device = opened.remove(0);
    let hardware = device.hardware()?;
    // The last result's folder outlasts the others.
    let (model, scratch) = (&arguments.input, all[all.len() - 1].target.scratch().to_owned());
    if input::is_on_hub(&model.model) {
        // The headers may reveal a blocker, which would spare a long download.
        let hardware = Hardware { reads_weights: false, ..hardware };
        checked_plans(&all, &model.open(false, &scratch, interrupt).await?, hardware, interrupt)
            .await?;
    }
    let input = model.open(true, &scratch, interrupt).await?;
    let input = input.with_file(IMATRIX, arguments.imatrix.as_deref())?;
    let mut plans = checked_plans(&all, &input, hardware, interrupt).await?;
    anyhow::ensure!(
        arguments.resume.is_none() || plans.iter().all(|plan| plan.graph.is_none()),
        "--resume applies to a language model; a job on an ONNX model starts again"
    );
    fallback_reason.inspect(|reason| terminal::note(&format!("Using the CPU, since {reason}")));
    let runner = Runner {
        device: Arc::new(Mutex::new(device)),
        input,
        resume: arguments.resume.clone(),
        batch_cache: (all.len() > 1).then(|| Arc::new(Scratch::new(&scratch))),
    };
    let (series, mut display, count) =
        (Series::new(&mut plans), ProgressDisplay::new(), plans.len());
    let mut results = Vec::new();
    for ((wanted, plan), destinations) in all.into_iter().zip(plans).zip(destinations) {
        let (number, scheme) = (results.len(), wanted.options.scheme);
        let which = if count > 1 {
            format!(" ({scheme}, {} of {count})", number + 1)
        } else {
            String::new()
        };
        let show = |own: Forecast| {
            let activity = own.stage.map_or("Starting", stage_name);
            display.show(format!("{activity}{which}"), series.forecast(number, own));
        };
        let finished = runner.clone().make(&wanted, plan, show, interrupt).await?;
        display.clear();
        if wanted.target.is_published() && finished.report.checks.iter().all(|check| check.passed) {
            let published =
                runner.publish(&destinations, &wanted, &finished, &model.model, interrupt).await;
            if published.is_err() {
                wanted.target.keep()?;
            }
            published?;
        } else {
            to_keep.push(wanted.target);
        }
        results.push(finished);
    }
    Ok(results)
}

async fn checked_plans(
    all: &[RequestedResult],
    input: &Input,
    hardware: Hardware,
    interrupt: &Interrupt,
) -> anyhow::Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for wanted in all {
        plans.push(wanted.checked_plan(input, hardware, interrupt).await?);
    }
    Ok(plans)
}

impl Runner {
    async fn make(
        self,
        wanted: &RequestedResult,
        plan: Plan,
        show: impl FnMut(Forecast),
        interrupt: &Interrupt,
    ) -> anyhow::Result<Finished> {
        let (draft, scratch) = (wanted.target.output.draft(), wanted.target.scratch().to_owned());
        let mut options = wanted.options.clone();
        // Saved layers belong to one choice of what is carried over.
        if plan.tensors.iter().any(|planned| planned.tensor.has_narrow_codes()) {
            options.settle_for_release();
        }
        let compute = move |progress: &Progress| {
            let mut device = lock(&self.device);
            let open = |(parent, key): (&PathBuf, String)| {
                LayerFolder::open(parent, &self.input, &options, &key, progress)
            };
            let key = plan.calibration_key(&device.kind());
            let layers = self.resume.as_ref().zip(key).map(open).transpose()?;
            let outcome = device.run(Work {
                plan: &plan,
                destination: &draft,
                scratch: &scratch,
                progress,
                calibration_cache: None,
                layers: layers.as_ref().map(|folder| folder as &dyn LayerStore),
                batch_cache: self.batch_cache.as_deref().map(|files| files as &dyn LayerStore),
            })?;
            let files = outcome
                .files
                .into_iter()
                .map(|WrittenFile { path, bytes, sha256 }| FileInfo { path, bytes, sha256 });
            Ok(Finished {
                job_id: None,
                device: Some(device.id.clone()),
                files: files.collect(),
                report: outcome.report,
                layers,
            })
        };
        interrupt.watching(show, compute).await
    }

    /// `source` is the model as the user named it.
    async fn publish(
        &self,
        destinations: &[(Address, Publisher)],
        RequestedResult { name, options, target }: &RequestedResult,
        Finished { files, report, .. }: &Finished,
        source: &str,
        interrupt: &Interrupt,
    ) -> anyhow::Result<()> {
        let origin = Origin::of(
            self.input.files.clone(),
            &self.input.adapter_files(),
            target.publishing.base_model.as_deref(),
            source,
        )?;
        let packaged = |FileInfo { path, sha256, .. }: &FileInfo| {
            anyhow::Ok(PackagedFile {
                path: path.clone(),
                sha256: sha256.clone(),
                source: target.output.draft().open_file(path)?,
            })
        };
        let files = files.iter().map(packaged).collect::<anyhow::Result<Vec<_>>>()?;
        let options = &mut options.clone();
        take_texts(options);
        for destination @ (address, _) in destinations {
            let card =
                Card { title: name, origin: &origin, options, report, files: &files, address };
            publish(destination, &card.package()?, target.publishing.overwrite, interrupt).await?;
        }
        Ok(())
    }
}
