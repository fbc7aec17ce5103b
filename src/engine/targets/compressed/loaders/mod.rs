//! Which loader reads a result, as the tests find with the versions in `tested.toml`.
//!
//! Neither loader minds a missing weight in a quantized model. So a result that transformers would
//! misread gets a guard, and one that vLLM would misread is refused.

mod transformers;
pub mod vllm;

use super::{Eligibility, LoaderView};
use crate::engine::base::Reason;
use crate::engine::base::error::Fault;
use crate::engine::base::names::{self, excerpt};
use crate::engine::options::{Options, Runtime};
use crate::engine::ports::serving::ExpertLayout;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::runtimes::tested;
use crate::engine::spec::Purpose;
use crate::engine::targets::Request;

const LOADERS: [Runtime; 2] = [Runtime::Vllm, Runtime::Transformers];

/// Returns the reason if `check` finds that transformers does not load a result.
pub fn why_guarded(check: impl FnOnce(&mut Findings)) -> Option<String> {
    let mut findings = Findings::default();
    check(&mut findings);
    findings.unsupported.remove(&Runtime::Transformers)
}

/// Checks a result in quantd's own format against vLLM and transformers.
pub fn check_own_layout(request: &Request, tensors: &[PlannedTensor], findings: &mut Findings) {
    let model = LoaderView::of(request);
    let Options { scheme, runtime, .. } = request.options;
    if tensors.iter().any(PlannedTensor::is_quantized) {
        findings.mark_all_unsupported(&LOADERS, "it does not read quantd's own layout; use format=compressed-tensors and one of its schemes");
    } else if model.config["model_type"].is_null() {
        findings.mark_all_unsupported(&LOADERS, "there is no `config.json` with a `model_type`");
    }
    check_model(tensors, model, findings);
    let is_split = || request.checkpoint.tensors.iter().any(|tensor| model.is_expert(tensor));
    if scheme.float().is_some() && model.transformers_needs_stacks() && is_split() {
        let is_interleaved = model.stated_port().experts == ExpertLayout::Interleaved;
        let (failing, message) = match is_interleaved {
            true => (&LOADERS[..], "neither transformers nor vLLM reads"),
            false => (&[Runtime::Transformers][..], "transformers does not read"),
        };
        let message = format!("the experts remain one matrix each, which {message} for this model");
        findings.mark_all_unsupported(failing, &message);
        findings.warn("experts_stay_split", message);
    } else if model.is_tested() && scheme.fits_compressed_tensors() && runtime.is_none() {
        let message = "vLLM and transformers cannot load this format; for them, use format=compressed-tensors";
        findings.warn("compressed_tensors_available", message);
    }
}

/// Runs the checks that do not depend on the scheme.
fn check_model(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let model_type = excerpt(model.model_type());
    if let Some(why) = model.why_unloadable() {
        findings.mark_all_unsupported(&LOADERS, why);
    } else if let Some(why) = model.why_incomplete() {
        findings.mark_unsupported(Runtime::Vllm, why);
    } else if model.tested_in(Runtime::Vllm).is_none() {
        let reason = format!("no `{model_type}` model has been tried in its loader");
        findings.mark_unsupported(Runtime::Vllm, &reason);
    }
    if !model.absent_towers(tensors).is_empty() {
        let message = "the folder lacks a tower that its `config.json` calls for, so the result is for text alone, \
                       and has no processor for images or audio. vLLM needs --language-model-only";
        findings.warn("tower_missing", message);
        if model.config["vision_config"].is_null() {
            let reason =
                "it needs a `vision_config` for this class; save the language model by itself";
            findings.mark_unsupported(Runtime::Vllm, reason);
        }
    }
    if tensors.iter().any(|planned| planned.tensor.name.starts_with("layers.")) {
        let reason = "the tensors' names lack the `model.` that its text generation needs; save the model with its head's class";
        findings.mark_unsupported(Runtime::Vllm, reason);
    }
    if let Some(name) = dropped_and_needed(tensors, model).first() {
        let reason = format!("a rule drops `{}`, which would be left random", excerpt(name));
        findings.mark_all_unsupported(&LOADERS, &reason);
    }
}

/// A model of no known family may need any of its tensors.
fn dropped_and_needed(tensors: &[PlannedTensor], model: LoaderView) -> Vec<String> {
    let absent = model.absent_towers(tensors);
    let mut dropped = dropped_by_rule(tensors);
    dropped.retain(|name| match model.purpose(name) {
        Some(Purpose::Draft | Purpose::Derived) => false,
        Some(Purpose::Head) => !model.spec().is_some_and(|spec| spec.ties_head),
        _ => !absent.iter().flat_map(|words| words.split('|')).any(|word| name.contains(word)),
    });
    dropped
}

fn check_dropped(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let dropped = dropped_and_needed(tensors, model);
    if !dropped.is_empty() && model.tested_in(Runtime::Vllm).is_some() {
        let message = format!(
            "a rule drops {}, and vLLM would run the model without them; use `keep`",
            names::list(&dropped)
        );
        findings.block_for(Fault::MissingTensors, message, dropped);
    } else {
        let message =
            "the model may need the dropped tensors, so transformers is told to refuse the folder";
        findings.warn_of("dropped_weights", message, dropped);
    }
}

fn warn_of_untested(model: LoaderView, findings: &mut Findings) {
    let model_type = excerpt(model.model_type());
    let message = if let Some(why) = model.why_incomplete() {
        findings.mark_all_unsupported(&LOADERS, why);
        format!("the result may not load, since {why}")
    } else {
        let untested = LOADERS.into_iter().filter(|&runtime| model.tested_in(runtime).is_none());
        let reason = format!(
            "no `{model_type}` model has been tried in it; use runtime=pytorch, or leave out `runtime` and check the result"
        );
        findings.mark_all_unsupported(&Vec::from_iter(untested), &reason);
        format!(
            "the architecture `{model_type}` is not known to load from compressed-tensors, so transformers is told to refuse the folder. \
             To try it, pass transformers_weights=None, and check that no weight is reported missing or unexpected"
        )
    };
    findings.warn("untested_architecture", message);
}

/// Loaders often fail on the tensors that only a rule quantizes.
fn check_quantized_by_rule(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    for PlannedTensor { tensor, .. } in tensors.iter().filter(|planned| planned.is_quantized()) {
        let failing: &[_] = match model.eligibility(tensor) {
            Eligibility::ByRule(Reason::OutputHead) if !model.port().loads_quantized_head => {
                &[Runtime::Vllm]
            }
            Eligibility::ByRule(Reason::Sensitive | Reason::DraftLayer) => &[Runtime::Vllm],
            Eligibility::ByRule(Reason::VisionTower | Reason::NotLinear) => &LOADERS,
            _ => continue,
        };
        let name = excerpt(&tensor.name);
        let reason = format!("a rule quantizes `{name}`, which it is not known to load that way");
        findings.mark_all_unsupported(failing, &reason);
    }
}

pub fn check(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    match model.tested_in(Runtime::Transformers) {
        Some(row) => transformers::check_limit(row, tensors, model, findings),
        None => warn_of_untested(model, findings),
    }
    check_model(tensors, model, findings);
    check_dropped(tensors, model, findings);
    check_quantized_by_rule(tensors, model, findings);
    vllm::check_substitutes(tensors, model, findings);
    check_schemes(tensors, model, findings);
}

fn check_schemes(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let [vllm, transformers] = LOADERS.map(tested::version);
    let failure = transformers::why_fails(tensors, model);
    if let Some((_, reason)) = &failure {
        let is_tested_in = |runtime| model.tested_in(runtime).is_some();
        if is_tested_in(Runtime::Transformers) && !is_tested_in(Runtime::Vllm) {
            let message = format!(
                "transformers {transformers} {reason}, and no `{}` model has been tried in vLLM; use runtime=pytorch",
                excerpt(model.model_type())
            );
            return findings.block(Fault::UnsupportedArchitecture, message);
        }
        findings.mark_unsupported(Runtime::Transformers, &format!("it {reason}"));
    }
    let cards = vllm::unsupported_cards(tensors, model);
    if let Err(limit) = &cards {
        findings.mark_unsupported(Runtime::Vllm, &format!("it {}", limit.reason));
    }
    match (cards, failure) {
        (Ok(cards), failure) => {
            findings.unsupported_cards.insert(Runtime::Vllm, cards);
            if let Some((code, reason)) = failure {
                let message = format!(
                    "serve this folder with vLLM. It tells transformers to refuse it, since version {transformers} {reason}"
                );
                findings.warn(code, message);
            }
        }
        (Err(limit), None) if limit.is_of_experts => {
            let message =
                format!("load this folder with transformers: vLLM {vllm} {}", limit.reason);
            findings.warn("experts_need_transformers", message);
        }
        (Err(_), None) => {}
        (Err(limit), Some((_, reason))) => {
            let message = format!(
                "nothing would load the result: transformers {transformers} {reason}, and vLLM {vllm} {}",
                limit.reason
            );
            findings.block(Fault::UnsupportedArchitecture, message);
        }
    }
}
