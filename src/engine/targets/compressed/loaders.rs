//! Which loader reads a result, as the tests find with the versions in `tested.toml`.

use std::collections::BTreeSet;

use super::config::needs_bf16;
use super::serving::input_formats;
use super::{Eligibility, LoaderView, layout};
use crate::engine::base::Reason;
use crate::engine::base::error::Fault;
use crate::engine::base::names::excerpt;
use crate::engine::families::fusion::{is_followed_when_fused, is_interleaved};
use crate::engine::options::{Options, Runtime, Scheme};
use crate::engine::ports::serving::ExpertLayout;
use crate::engine::recipe::{Findings, PlannedTensor, Recipe, dropped_by_rule, names_where};
use crate::engine::runtimes::tested::{self, Limit};
use crate::engine::scheme::ValueType;
use crate::engine::spec::Purpose;
use crate::engine::targets::Request;
use crate::engine::tensor::Tensor;

/// How a quantized expert is stored and run.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ExpertScheme {
    scheme: Scheme,
    zero_point: bool,
    quantizes_activations: bool,
}

impl ExpertScheme {
    fn suits_transformers(&self) -> bool {
        match self.scheme {
            Scheme::Nvfp4 | Scheme::Fp8Block | Scheme::Mxfp8 => false,
            Scheme::Int8 if self.quantizes_activations => false,
            _ => !self.zero_point,
        }
    }

    fn suits_vllm(&self) -> bool {
        match self.scheme {
            Scheme::Fp8 | Scheme::Fp8Block => self.quantizes_activations,
            Scheme::Int2 | Scheme::Int3 | Scheme::Int5 | Scheme::Int6 => false,
            _ => true,
        }
    }

    /// vLLM adds experts' biases only with this kind of scheme.
    fn is_packed_integers(&self) -> bool {
        self.scheme.is_integer() && !self.zero_point && !self.quantizes_activations
    }
}

const LOADERS: [Runtime; 2] = [Runtime::Vllm, Runtime::Transformers];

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
        let message = "the folder lacks a tower that its `config.json` calls for, so the result is right for text alone. \
                       transformers fills that tower at random, and vLLM needs --language-model-only";
        findings.warn("tower_missing", message);
    }
    if tensors.iter().any(|planned| planned.tensor.name.starts_with("layers.")) {
        let reason = "the tensors' names lack the `model.` that its text generation needs; save the model with its head's class";
        findings.mark_unsupported(Runtime::Vllm, reason);
    }
    let is_needed =
        |name: &String| !matches!(model.purpose(name), Some(Purpose::Draft | Purpose::Derived));
    if let Some(name) = dropped_by_rule(tensors).into_iter().find(is_needed) {
        let reason = format!("a rule drops `{}`, which would be left random", excerpt(&name));
        findings.mark_all_unsupported(&LOADERS, &reason);
    }
}

fn check_architecture(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let model_type = excerpt(model.model_type());
    let schemes =
        tensors.iter().filter(|planned| model.eligibility(&planned.tensor) == Eligibility::Always);
    let schemes =
        BTreeSet::from_iter(schemes.map(|planned| planned.recipe().map(|recipe| recipe.scheme)));
    let Some(row) = model.tested_in(Runtime::Transformers) else {
        return warn_of_untested(model, findings);
    };
    let problem = match row.limit {
        Some(Limit::OneScheme) if schemes.len() > 1 => {
            "renames its layers, so all of them need one scheme; leave out the rules and `target_bytes`"
        }
        Some(Limit::OnlyFp8) if schemes.iter().flatten().any(|&scheme| scheme != Scheme::Fp8) => {
            "loads it only with scheme=fp8; for any other, use runtime=pytorch"
        }
        Some(Limit::Fails) => "fails to load it in this format; use runtime=pytorch",
        _ => return,
    };
    let message = format!("this is a `{model_type}` model, and transformers {problem}");
    findings.block(Fault::UnsupportedArchitecture, message);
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
            "the architecture `{model_type}` is not known to load from compressed-tensors; check that your loader reports no missing or unexpected weights"
        )
    };
    findings.warn("untested_architecture", message);
}

/// Returns the row count that tiles have to divide in a fused matrix: that of its narrowest part.
fn rows_of_part(Tensor { name, shape, .. }: &Tensor, model: LoaderView) -> Option<u64> {
    let size = |keys: &[&str]| keys.iter().find_map(|key| model.setting(key).as_u64());
    match name.strip_suffix(".weight")?.rsplit('.').next()? {
        "gate_up_proj" | "input_linear" => Some(shape[0] / 2),
        "qkv_proj" => {
            let heads = size(&["num_attention_heads"])?;
            let key_heads = size(&["num_key_value_heads"])?;
            let all = key_heads.checked_mul(2)?.checked_add(heads)?;
            Some(shape[0].checked_div(all)? * key_heads)
        }
        "in_proj" => {
            let state_size = size(&["mamba_d_state", "ssm_state_size", "state_size"])?;
            size(&["mamba_n_groups", "n_groups"])?.checked_mul(state_size)
        }
        _ => None,
    }
}

/// vLLM concatenates the tiles of fused matrices, so each but the last must end on a whole tile.
fn check_tiles(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let is_tiled = |planned: &&PlannedTensor| {
        planned.recipe().is_some_and(|recipe| recipe.scheme == Scheme::Fp8Block)
    };
    for PlannedTensor { tensor, .. } in tensors.iter().filter(is_tiled) {
        let name = excerpt(&tensor.name);
        let reason = if name.ends_with("lm_head.weight") {
            "it cannot load a head in fp8_block".to_owned()
        } else if is_followed_when_fused(&tensor.name) && !tensor.shape[0].is_multiple_of(128) {
            format!(
                "in fp8_block it needs the rows of `{name}` to be a multiple of 128; use scheme=fp8"
            )
        } else if rows_of_part(tensor, model).is_some_and(|rows| !rows.is_multiple_of(128)) {
            format!(
                "in fp8_block it needs each part of `{name}` to have a multiple of 128 rows; use scheme=fp8"
            )
        } else {
            continue;
        };
        findings.mark_unsupported(Runtime::Vllm, &reason);
    }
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

/// Experts in int8 keep a scale for each row only where no group is safe.
fn check_row_scales(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let has_rows = |recipe: &Recipe| {
        recipe.scheme == Scheme::Int8 && layout::has_row_scales(recipe, true, model.options)
    };
    let mut experts = tensors.iter().filter(|planned| model.is_expert(&planned.tensor));
    if !model.options.quantizes_activations(Scheme::Int8)
        && experts.any(|it| it.recipe().is_some_and(has_rows))
    {
        let reason = "it starts with experts in int8 only if they have groups, and none that it runs right fits their rows";
        findings.mark_unsupported(Runtime::Vllm, reason);
    }
}

pub fn check(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    check_architecture(tensors, model, findings);
    check_model(tensors, model, findings);
    check_tiles(tensors, model, findings);
    check_quantized_by_rule(tensors, model, findings);
    check_row_scales(tensors, model, findings);
    let is_bf16 = ["dtype", "torch_dtype"].iter().any(|key| model.config[key] == "bfloat16");
    if needs_bf16(tensors) && !is_bf16 {
        findings.warn(
            "dtype_changed",
            "loaders run NVFP4 and MX weights only in BF16, so config.json now asks for that type",
        );
    }
    let message = "a loader fills any dropped tensor that the model needs with random values";
    findings.warn_of("dropped_weights", message, dropped_by_rule(tensors));
    let schemes = expert_schemes(tensors, model);
    if model.interleaves_experts() {
        check_interleaved(tensors, &schemes, model, findings);
    }
    check_loaders(tensors, &schemes, model, findings);
}

/// `None` stands for experts that are left in floats.
type ExpertSchemes = BTreeSet<Option<ExpertScheme>>;

fn expert_schemes(tensors: &[PlannedTensor], model: LoaderView) -> ExpertSchemes {
    let inputs_of = input_formats(tensors, model);
    let scheme_of = |planned: &PlannedTensor| {
        planned.recipe().map(|recipe| ExpertScheme {
            scheme: recipe.scheme,
            zero_point: recipe.layout.zero_point,
            quantizes_activations: inputs_of(planned).is_some(),
        })
    };
    tensors.iter().filter(|planned| model.is_expert(&planned.tensor)).map(scheme_of).collect()
}

/// Returns the warning's code and the reason, if transformers does not load the result.
fn why_transformers_fails(
    tensors: &[PlannedTensor],
    schemes: &ExpertSchemes,
    model: LoaderView,
) -> Option<(&'static str, String)> {
    let of_experts = |reason: &str| Some(("experts_need_vllm", reason.to_owned()));
    let of_model = |reason| Some(("needs_vllm", reason));
    // transformers mistakes every tensor that it joins from several for an expert's codes. Only
    // with FP8 does it let floats through.
    let is_fp8 = |planned: &PlannedTensor| {
        planned.recipe().is_none_or(|recipe| recipe.layout.value == ValueType::E4M3)
    };
    let joins_floats = tensors.iter().all(is_fp8)
        || schemes.iter().flatten().any(|expert| expert.scheme == Scheme::Fp8);
    let is_stored = |module: &&str| {
        let shard = format!(".{module}.shard_");
        tensors.iter().any(|planned| planned.tensor.name.contains(&shard))
    };
    let is_packed = |module: &&str| {
        let weight = format!(".{module}.weight");
        let matrices = tensors.iter().filter(|planned| planned.tensor.name.ends_with(&weight));
        let mut layouts = matrices.filter_map(PlannedTensor::recipe).map(|recipe| &recipe.layout);
        layouts.any(|layout| layout.packing.offset_binary || layout.value.bits() < 8)
    };
    if !schemes.is_empty() && model.transformers_needs_stacks() {
        of_experts(
            "reads this model's experts only as stacks of floats, and runs with random ones otherwise",
        )
    } else if schemes.len() > 1 || !schemes.iter().flatten().all(ExpertScheme::suits_transformers) {
        of_experts(
            "cannot load experts in this scheme or in several, and with some, such as nvfp4, it loads \
             them wrong without an error",
        )
    } else if schemes.contains(&None) && !joins_floats {
        of_experts("loads experts in floats only beside FP8, and runs with random ones otherwise")
    } else if let Some(module) = model.port().sharded_module.filter(is_stored)
        && !joins_floats
    {
        of_model(format!("loads `{module}` only beside FP8, and runs with a random one otherwise"))
    } else {
        let module = model.port().unpacked_module.filter(is_packed)?;
        of_model(format!("fails to load this model's `{module}` in a scheme that packs its codes"))
    }
}

fn check_loaders(
    tensors: &[PlannedTensor],
    schemes: &ExpertSchemes,
    model: LoaderView,
    findings: &mut Findings,
) {
    let [vllm, transformers] = LOADERS.map(tested::version);
    let vllm_limit = format!(
        "vLLM {vllm} cannot load experts in int2, int3, int5 or int6, or in FP8 with activations=none"
    );
    let suits_vllm = schemes.iter().flatten().all(ExpertScheme::suits_vllm);
    let failure = why_transformers_fails(tensors, schemes, model);
    if let Some((_, reason)) = &failure {
        findings.mark_unsupported(Runtime::Transformers, &format!("it {reason}"));
    }
    if !suits_vllm {
        findings.mark_unsupported(Runtime::Vllm, &vllm_limit);
    }
    match failure {
        None if suits_vllm => {}
        None => {
            let message = format!("load this folder with transformers: {vllm_limit}");
            findings.warn("experts_need_transformers", message);
        }
        Some((code, reason)) if suits_vllm => {
            let message =
                format!("serve this folder with vLLM: transformers {transformers} {reason}");
            findings.warn(code, message);
        }
        Some((_, reason)) => {
            let message = format!("{vllm_limit}, and transformers {transformers} {reason}");
            if model.transformers_needs_stacks() {
                findings.block(Fault::UnsupportedArchitecture, message);
            } else {
                findings.warn("experts_do_not_load", message);
            }
        }
    }
}

fn check_interleaved(
    tensors: &[PlannedTensor],
    schemes: &ExpertSchemes,
    model: LoaderView,
    findings: &mut Findings,
) {
    let limit = format!(
        "vLLM loads a `{}` model's experts with their biases only as symmetric int4 or int8 with \
                 no quantized activations",
        model.model_type()
    );
    if !schemes.iter().all(|expert| expert.as_ref().is_some_and(ExpertScheme::is_packed_integers)) {
        let message = format!("{limit}; to leave all of them in floats, `keep` `*.experts.*`");
        return findings.block(Fault::UnsupportedArchitecture, message);
    }
    let replaced = names_where(tensors, |planned| {
        let is_budgeted =
            planned.reason == Some(Reason::Budget) && !model.options.scheme.is_integer();
        is_interleaved(&planned.tensor.name)
            && (is_budgeted || planned.reason == Some(Reason::NeedsIntegers))
    });
    if model.options.strict && !replaced.is_empty() {
        let message = format!("{limit}; `strict` refuses another scheme, so give them a rule");
        findings.block_for(Fault::StrictFallback, message, replaced);
    } else {
        let message = format!("{limit}, so they take integers of the same width");
        findings.warn_of("experts_as_integers", message, replaced);
    }
}
