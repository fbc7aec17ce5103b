//! Has a server make the results, and publish them or hand them back.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Arguments, Finished, OutputTarget, RequestedResult};
use crate::cli::input::{self, Input};
use crate::cli::model::{ModelArguments, named_base};
use crate::cli::remote::{EarlyFiles, Remote, can_start_early};
use crate::cli::terminal::{self, Interrupt};
use crate::engine::base::names;
use crate::engine::checkpoint::{IMATRIX, SAMPLES};
use crate::engine::options::Unstated;
use crate::engine::plan::Hardware;
use crate::server::error::Refusal;
use crate::server::service::{Batch, Job};
use crate::transfer::texts::Purpose;

/// A command that is on its way out waits so long to learn which job it has started.
const LATE_ANSWER: Duration = Duration::from_secs(5);

/// Adds to `to_keep` each result that has been downloaded.
pub(super) async fn run(
    remote: &Remote,
    arguments: &Arguments,
    all: Vec<RequestedResult>,
    to_keep: &mut Vec<OutputTarget>,
    interrupt: &Interrupt,
) -> anyhow::Result<Vec<Finished>> {
    let samples = arguments.input.samples.as_deref().map(|path| input::local_file(SAMPLES, path));
    let samples = samples.transpose()?;
    let (mut request, unsent) = send_inputs(remote, arguments, &all, interrupt).await?;
    if let Some(samples) = samples {
        request["samples_id"] =
            json!(interrupt.during(remote.upload("samples", &[samples])).await?);
    }
    (request["name"], request["priority"]) = (json!(arguments.name()), json!(arguments.priority));
    (request["cache"], request["device"]) = (json!(!arguments.no_cache), json!(arguments.device));
    let mut early = None;
    let (jobs, owner) = if let [only] = &all[..] {
        let request = merged([request, own_options(only)]);
        let job: Job;
        (job, early) = match unsent {
            Some(input) => {
                let label = input::label(&arguments.input.model);
                upload_and_submit(remote, &label, &input, request, &only.target, interrupt).await?
            }
            None => (interrupt.during(remote.submit("jobs", &request)).await?, None),
        };
        let id = job.id.clone();
        (vec![job], ("jobs", id))
    } else {
        let mut jobs = Vec::from_iter(all.iter().map(own_options));
        // A text is sent once, since all the options together have a limit.
        for key in Purpose::ALL.map(Purpose::key) {
            jobs.iter_mut()
                .filter_map(|job| job.as_object_mut()?.remove(key))
                .for_each(|text| request[key] = text);
        }
        request["jobs"] = jobs.into();
        let Batch { id, jobs, .. } = interrupt.during(remote.submit("batches", &request)).await?;
        (jobs, ("batches", id))
    };
    let (mut results, mut failures) = (Vec::new(), Vec::new());
    for (job, RequestedResult { target, .. }) in jobs.into_iter().zip(all) {
        let early = early.take().unwrap_or_else(|| fetch_early(remote, &job, &target));
        let job = remote.follow(job, [owner.0, &owner.1], interrupt).await?;
        // A job that has failed is no reason to leave the others' results on the server.
        let collected = async { Ok(collect(remote, job, target, early, to_keep).await) };
        match interrupt.during(collected).await? {
            Ok(finished) => results.push(finished),
            Err(failure) => failures.push(format!("{failure:#}")),
        }
    }
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(results)
}

fn fetch_early(remote: &Remote, job: &Job, target: &OutputTarget) -> EarlyFiles {
    if target.is_published() || job.state.is_final() {
        return EarlyFiles::default();
    }
    EarlyFiles::start(remote, &job.id, target.scratch())
}

/// Submits the job during the model's upload, and begins to fetch its files. If the server will not take the
/// job so early, it is asked again once the upload is complete.
async fn upload_and_submit(
    remote: &Remote,
    label: &str,
    input: &Input,
    mut request: Value,
    target: &OutputTarget,
    interrupt: &Interrupt,
) -> anyhow::Result<(Job, Option<EarlyFiles>)> {
    let lengths = BTreeMap::from_iter(input.files.iter().map(|it| (&it.path, it.source.size())));
    let mut submission = None;
    // The request has a task of its own, so that an interruption cannot lose the id of the job to cancel.
    let submit = |id: &str| {
        let request = merged([request.clone(), json!({"checkpoint_id": id, "lengths": lengths})]);
        let (remote, scratch) = (remote.clone(), target.scratch().to_owned());
        submission = Some(tokio::spawn(async move {
            let job: Job = remote.submit("jobs", &request).await.ok()?;
            let early = EarlyFiles::start(&remote, &job.id, &scratch);
            Some((job, Some(early)))
        }));
    };
    let sent = interrupt.during(remote.upload_and_start(label, &input.files, submit)).await;
    let mut answer = pin!(async { submission?.await.ok()? });
    let ended = interrupt.during(async { Ok((sent?, answer.as_mut().await)) }).await;
    if ended.is_err()
        && let Ok(Some((job, _))) = timeout(LATE_ANSWER, answer).await
    {
        remote.try_cancel(["jobs", &job.id]).await;
    }
    let (checkpoint_id, started) = ended?;
    request["checkpoint_id"] = json!(checkpoint_id);
    match started {
        Some(started) => Ok(started),
        None => Ok((interrupt.during(remote.submit("jobs", &request)).await?, None)),
    }
}

async fn collect(
    remote: &Remote,
    job: Job,
    target: OutputTarget,
    early: EarlyFiles,
    to_keep: &mut Vec<OutputTarget>,
) -> anyhow::Result<Finished> {
    job.require_success(Refusal::NoResult)?;
    let report = remote.get(&["jobs", &job.id, "report"], &[]).await?;
    if !target.is_published() {
        remote.download(&job, &target.output, early).await?;
        to_keep.push(target);
    } else if job.require_passed().is_ok() {
        job.require_published()?;
        job.publications
            .iter()
            .for_each(|it| terminal::note(&format!("Published {}", it.destination)));
    }
    Ok(Finished {
        job_id: Some(job.id),
        device: job.device,
        files: job.files,
        report,
        layers: None,
    })
}

fn merged(objects: [Value; 2]) -> Value {
    Value::Object(objects.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

/// Leaves out the defaults that the model may still change, since the server would take them as chosen.
fn own_options(RequestedResult { options, target, .. }: &RequestedResult) -> Value {
    let mut own = merged([json!(options), json!(target.publishing)]);
    let Unstated { format, effort, scheme } = options.unstated;
    let defaults = [("format", format), ("effort", effort), ("scheme", scheme)];
    for (key, _) in defaults.into_iter().filter(|it| it.1) {
        own[key] = Value::Null;
    }
    own
}

/// Uploads what the server cannot fetch. Returns the fields of a request that name the inputs, and the model
/// if it is left to be uploaded beside its job.
async fn send_inputs(
    remote: &Remote,
    arguments: &Arguments,
    all: &[RequestedResult],
    interrupt: &Interrupt,
) -> anyhow::Result<(Value, Option<Input>)> {
    let (ModelArguments { model, adapter, samples }, mut request) = (&arguments.input, json!({}));
    let open = async |name: &str| Input::open(name, true, all[0].target.scratch(), interrupt).await;
    let prepare = |input: &Input| {
        // The server cannot know where an upload is from, and may be on this machine.
        all.iter()
            .try_for_each(|wanted| wanted.target.publishing.check_inputs(&input.storage_paths))?;
        if !input.ignored.is_empty() {
            terminal::note(&format!("Not sending {}", names::list(&input.ignored)));
        }
        anyhow::Ok(())
    };
    let upload = async |name: &str, input: &Input| {
        prepare(input)?;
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
        return Ok((request, None));
    }
    let input = open(model).await?.with_file(IMATRIX, arguments.imatrix.as_deref())?;
    let base = if adapter.is_none() { named_base(input.files.clone()).await? } else { None };
    if let Some(base) = base.as_ref().and_then(|base| arguments.input.local_base(base)) {
        request["adapter_id"] = json!(upload(model, &input).await?);
        request["checkpoint_id"] = json!(upload(&base, &open(&base).await?).await?);
        return Ok((request, None));
    }
    // Only the server has both a base and its adapter.
    if adapter.is_none() && base.is_none() {
        let whole = input.clone().with_file(SAMPLES, samples.as_deref())?;
        for wanted in all {
            wanted.checked_plan(&whole, Hardware::default(), interrupt).await?;
        }
        // A killed command leaves its early job, which must not publish once another finishes the upload.
        let is_plain =
            |it: &RequestedResult| it.options.can_start_early() && !it.target.is_published();
        if matches!(all, [only] if is_plain(only))
            && samples.is_none()
            && can_start_early(&input.files)
        {
            return prepare(&input).map(|()| (request, Some(input)));
        }
    }
    request["checkpoint_id"] = json!(upload(model, &input).await?);
    Ok((request, None))
}
